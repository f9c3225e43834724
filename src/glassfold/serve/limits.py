"""What the service accepts, and how it refuses the rest."""

from http import HTTPStatus

from glassfold.errors import GlassfoldError

HEADER_BYTES, BODY_BYTES = 2**16, 2**24
BYTES_IN_HAND = 2**28  # of all the bodies that are arriving, waiting or being answered
ROWS, CELLS = 100_000, 2_000_000
NAME_CHARACTERS = 500_000  # of all its columns, which a model remembers for the next request
PIXELS = 50_000_000  # of all the pictures in a request
BEST, COUNT = 32, 10  # translations of a sentence, and counterfactuals of a row
TOKENS = 4096  # that a language model writes for one row
HEADER_SECONDS, PAUSE_SECONDS, BODY_SECONDS = 10.0, 5.0, 60.0
# How many requests of each kind may wait for a worker.
WAITING = {"small": 2048, "large": 512, "question": 8}
WAIT_SECONDS = 30.0  # for a worker, unless the time limit of a request is longer
GRACE_SECONDS = 5.0  # after a search's own time limit, before its worker is killed


class Refusal(GlassfoldError):
    """An error that has an HTTP status of its own. Any other `GlassfoldError` is a 422."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


def check_size(amount: int, most: int, unit: str) -> None:
    if amount > most:
        raise Refusal(
            HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
            f"The request has over {most:,} {unit}, which is the limit. Send it in parts.",
        )
