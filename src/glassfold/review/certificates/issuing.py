"""Gives a model's answers their certificates, or says why they can have none."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from glassfold.files import PathLike, check_writable
from glassfold.review.certificates import status
from glassfold.tasks.capabilities import Tabular
from glassfold.tasks.protocol import Task
from glassfold.verification.guarantees.trails import keeping_trails

if TYPE_CHECKING:
    from glassfold_check.reading import ModelFile

R = TypeVar("R")
_PATIENCE = 10  # seconds for a certificate, for each second of its proof


def why_not(task: Task) -> str | None:
    """Say why a kind of model has no certificates."""
    if isinstance(task, Tabular):
        return None
    if task.target is None:
        return "a bare network has one only as an ONNX file, for a VNN-LIB property"
    return f"the checker covers models of tables, but this model's task is {task.name}"


class Issuer(NamedTuple):
    task: Task
    model_file: Callable[[], bytes]
    source: Path | None  # where that file is, if anywhere

    def checked_file(self) -> "ModelFile":
        """Read the model's file, and refuse a model that the checker does not cover."""
        if why := why_not(self.task):
            raise status.refusal(why)
        from glassfold.review.certificates import writing

        return writing.read_covered(self.model_file())

    def answer(self, work: Callable[[], R], path: PathLike | None, inputs: Iterable[object]) -> R:
        """Do some work whose result is a verdict, and write its certificate to any `path`. That is
        refused before the work, if there can be none or if it would replace one of the `inputs`."""
        result: Any
        if path is None:
            result, why = work(), why_not(self.task)
            has_verdict = getattr(result, "verdict", True) is not None
            note = status.without_certificate(why) if why and has_verdict else None
            return replace(result, certificate=note) if note else result
        check_writable(
            path, [x for x in (*inputs, self.source) if isinstance(x, str | os.PathLike)]
        )
        file = self.checked_file()
        started = monotonic()
        with keeping_trails():
            result = work()
        return replace(result, certificate=write_for(result, file, path, monotonic() - started))


def write_for(
    result: Any, model_file: "ModelFile", path: PathLike, proving: float = 0.0
) -> status.Status:
    """Write a result's certificate. One whose `proving` took many seconds gets more time."""
    from glassfold.review.certificates import writing

    seconds = max(writing.SECONDS, _PATIENCE * proving)
    data, left_out = writing.certify(model_file, result, seconds)
    return status.write_certificate(path, data or None, left_out)
