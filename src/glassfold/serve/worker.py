"""A worker process. It is sent a model, and then answers one request at a time, over its pipes."""

import gc
import os
import pickle
import signal
import warnings
from typing import Any, BinaryIO

from glassfold.errors import GlassfoldError, GlassfoldWarning
from glassfold.serve.answers import Answers
from glassfold.serve.messages import LENGTH_BYTES, Description, framed
from glassfold.serve.openapi import openapi
from glassfold.serve.what_if import describe_page


def describe(answers: Answers) -> Description:
    page = describe_page(answers.task) if "/what-if" in answers.routes else None
    about = answers.task.name, list(answers.routes), answers.form.small_bytes
    return Description(*about, openapi(answers), answers.metadata, page)


def _receive(pipe: BinaryIO) -> Any:
    return pickle.loads(pipe.read(int.from_bytes(pipe.read(LENGTH_BYTES))))


def _work(requests: BinaryIO, replies: BinaryIO) -> None:
    def send(message: object) -> None:
        replies.write(framed(message))
        replies.flush()

    model, (settings, purpose) = _receive(requests), _receive(requests)
    try:
        answers = Answers(model, settings)
    except GlassfoldError as error:
        return send(GlassfoldError(str(error)))
    description = None
    if purpose == "questions":
        answers.warm_up_search()
    else:
        description = describe(answers)  # which also warms the model up
    gc.freeze()
    send(description)
    while True:
        send(answers.reply(*_receive(requests)))


def main() -> None:
    # A service manager signals every process. A worker ends only when its pipes are closed.
    for each in signal.SIGINT, signal.SIGTERM:
        signal.signal(each, signal.SIG_IGN)
    warnings.simplefilter("ignore", GlassfoldWarning)
    requests, replies = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that nothing that a library prints gets among the replies
    try:
        _work(requests, replies)
    except (EOFError, BrokenPipeError, pickle.UnpicklingError):
        os._exit(0)


if __name__ == "__main__":
    main()
