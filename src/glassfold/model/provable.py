"""Verifying, for whatever can read a file as the rows of a network."""

import abc
import math
import os
from dataclasses import replace
from typing import Any

import numpy as np

from glassfold.errors import GlassfoldError
from glassfold.model.explainable import Explainable
from glassfold.tasks.proofs import Proofs
from glassfold.tasks.proving import prove_file, prove_rows
from glassfold.tasks.variation import Leeway, Variation

NOTHING_VARIES = "Say what may vary: --vary COLUMN=AMOUNT, --vary COLUMN=any or --radius AMOUNT."


class Provable(Explainable):
    @abc.abstractmethod
    def _leeway(self, variation: Variation | None) -> Leeway: ...

    @property
    def _spread(self) -> float:
        return math.inf

    def _truths(self, data: Any) -> dict[Any, int] | None:
        return None

    def verify(
        self,
        data: Any,
        *,
        row: int | None = None,
        vary: Any = None,
        radius: float | None = None,
        within: float | None = None,
        timeout: float = 120.0,
        seed: int = 0,
    ) -> Proofs:
        """Prove that the class of one `row`, or of each, does not change when its inputs vary.

        `vary` maps a column to the amount that it may move by, or to "any" for a category, and
        `radius` moves every other number. By default they are what the model was trained for. For
        a numeric output this gives its range, and `within` claims that it moves by at most that.
        `timeout` is in seconds, for all the rows. `data` may be a VNN-LIB file instead.
        """
        variation = Variation.of(vary, radius)
        if isinstance(data, str | os.PathLike) and ".vnnlib" in os.fspath(data).lower()[-10:]:
            if (row, variation, within) != (None, None, None):
                raise GlassfoldError("A VNN-LIB file states its own region and property.")
            return prove_file(self.net, data, timeout, seed)
        leeway = self._leeway(variation)
        with self._reading():
            subject = self._subject(data)
            positions = subject.usable() if row is None else np.array([subject.position_of(row)])
            truths = self._truths(data) if row is None and subject.outputs.labels else None
        proofs = prove_rows(self.net, subject, positions, leeway, within, timeout, seed, truths)
        return replace(proofs, _spread=self._spread)
