"""Puts a log's requests to a model again, and finds where its answers differ from the log's."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, final

from glassfold.data.conventions import assuming, reading
from glassfold.errors import GlassfoldError, aligned, counted, in_prose
from glassfold.files import PathLike, source_name
from glassfold.serve import documents, log
from glassfold.serve.answers import Answers, reworded
from glassfold.serve.messages import Settings
from glassfold.tasks.variation import amount

_NOT_COMPARED = "checksum", "id", "notes"
_MOST_KEPT, _MOST_SHOWN = 100, 10  # of the differences under a key other than the predictions


@final
@dataclass(repr=False)
class Replay:
    """The result of `Model.replay`.

    Each of the `differences` has its `line` of the log, the request's `id` and `time`, the `row`
    and the `key` of the answer, and what that `was` and is `now`.
    """

    checksum: str
    requests: int = 0
    predictions: int = 0
    logged_checksums: dict[str, int] = field(default_factory=dict)  # with the requests of each
    counts: dict[str, int] = field(default_factory=dict)  # of the differences under each key
    differences: list[dict[str, Any]] = field(default_factory=list)
    refused: list[dict[str, Any]] = field(default_factory=list)  # each with its line and error
    damaged: list[int] = field(default_factory=list)  # the lines that could not be read

    @property
    def same(self) -> bool:
        """Whether every line was read, and got the same answer again."""
        return not (self.counts or self.refused or self.damaged)

    def to_dict(self) -> dict[str, Any]:
        """Return what `glassfold replay --json` prints."""
        return {"same": self.same, **asdict(self)}

    def __repr__(self) -> str:
        others = self.requests - self.logged_checksums.get(self.checksum, 0)
        lines = [
            f"Replayed {counted(self.requests, 'request')}, with "
            f"{counted(self.predictions, 'prediction')}."
            + f" Another model had answered {others:,} of the requests."
            * bool(others)
        ]
        if self.same:
            lines.append("Every answer is the same.")
        if self.counts:
            lines.append(f"Changed: {counted(self.counts.get('predictions', 0), 'prediction')}.")
        if rest := [f"{k} ({n:,})" for k, n in self.counts.items() if k != "predictions"]:
            lines.append(f"Other differences, which --json lists: {in_prose(rest)}.")
            if not others:
                lines.append("To allow for the last digits of numbers, add --within 1e-5.")
        if changed := [d for d in self.differences if d["key"] == "predictions"][:_MOST_SHOWN]:
            keys = ["line", *["id"] * any(d["id"] for d in changed), "row", "was", "now"]
            table = [["" if d[k] is None else str(d[k])[:60] for k in keys] for d in changed]
            lines += ["", aligned([keys, *table], left=len(keys)), ""]
        if self.refused:
            lines.append(
                f"This model refuses {counted(len(self.refused), 'request')}, such as line "
                f"{self.refused[0]['line']}: {self.refused[0]['error']}"
            )
        if self.damaged:
            lines.append(
                f"Could not read {counted(len(self.damaged), 'line')}, such as line "
                f"{self.damaged[0]}."
            )
        return "\n".join(lines).strip()


def _agree(was: Any, now: Any, within: float) -> bool:
    if isinstance(was, float) and isinstance(now, float):
        return abs(was - now) <= within
    if isinstance(was, list) and isinstance(now, list) and len(was) == len(now):
        return all(_agree(a, b, within) for a, b in zip(was, now, strict=True))
    if isinstance(was, dict) and isinstance(now, dict) and was.keys() == now.keys():
        return all(_agree(was[key], now[key], within) for key in was)
    return bool(was == now)


def _differences(
    logged: dict[str, Any], answer: dict[str, Any], within: float
) -> Iterator[dict[str, Any]]:
    rows = len(logged["predictions"])
    for key in (key for key in logged if key not in _NOT_COMPARED):
        if (was := logged[key]) == (now := answer.get(key)):
            continue
        has_rows = all(isinstance(side, list) and len(side) == rows for side in (was, now))
        pairs: Any = [(None, (was, now))]
        if has_rows and key != "classes":
            pairs = enumerate(zip(was, now, strict=True), 1)  # type: ignore[arg-type]
        for row, (before, after) in pairs:
            if not _agree(before, after, within):
                yield {"row": row, "key": key, "was": before, "now": after}


def replay(model: Any, checksum: str, path: PathLike, within: float) -> Replay:
    answers, within = Answers(model, Settings("model", checksum)), amount("within", within)
    result, counts, checksums = Replay(checksum), Counter[str](), Counter[str]()
    for line, entry in log.entries(path):
        if entry is None:
            result.damaged.append(line)
            continue
        request, logged = entry["request"], entry["answer"]
        place = {"line": line, "id": request.get("id"), "time": entry.get("time")}
        checksums[str(logged.get("checksum"))] += 1
        result.predictions += len(logged["predictions"])
        try:
            with (  # as the service read it, whatever the caller has declared
                assuming(decimal=None, day_first=None),
                reading(decimal=entry.get("decimal"), dates=entry.get("dates")),
            ):
                decided = answers.decide(answers.checked(request))
            answer = documents.parse(documents.written(decided))
        except GlassfoldError as error:
            result.refused.append(place | {"error": reworded(str(error))})
            continue
        for difference in _differences(logged, answer, within):
            counts[key := difference["key"]] += 1
            if key == "predictions" or counts[key] <= _MOST_KEPT:
                result.differences.append(place | difference)
    if result.damaged and not checksums:
        raise GlassfoldError(f"{source_name(path)} is not a log from glassfold serve --log.")
    if not checksums:
        raise GlassfoldError(f"{source_name(path)} has no decision to replay. Name another log.")
    result.requests, result.logged_checksums = checksums.total(), dict(checksums)
    result.counts = dict(counts)
    return result
