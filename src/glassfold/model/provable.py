"""Verifying, for whatever can read a file as the rows of a network."""

import abc
import os
from typing import Any

import numpy as np

from glassfold.errors import GlassfoldError
from glassfold.model.explainable import Explainable
from glassfold.review.proofs import Proofs
from glassfold.review.proving import prove_file, prove_rows
from glassfold.tasks.variation import Perturbation, Variation

NOTHING_VARIES = "Say what may vary: --vary COLUMN=AMOUNT, --vary COLUMN=any or --radius AMOUNT."


class Provable(Explainable):
    @abc.abstractmethod
    def _perturbation(self, variation: Variation | None) -> Perturbation: ...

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

        Args:
            data: A file, a folder or a DataFrame like the training data. It may be a VNN-LIB file
                instead, which states its own region and property.
            row: The row to verify, counted from 1. By default every row is.
            vary: Maps a column to the amount that it may move by, or to "any" for a category.
            radius: How far every other number may move. By default, `vary` and `radius` are what
                the model was trained for.
            within: For a numeric output, the claim that it moves by at most this much. With or
                without it, the result gives the output's range.
            timeout: The time limit in seconds, for all the rows.
            seed: The seed of the search for counterexamples.

        Returns:
            A result whose `verdict` is "proved", "refuted" or "unknown", or None if nothing was
            claimed. `rows` has each row's verdict, `counts` sums them up, and `counterexample` is
            the first that was found, in the data's own terms. For a numeric output, `proved_range`
            holds every output, and `found_range` is what search reached.

        Example:
            >>> import pandas as pd
            >>> data = pd.DataFrame({"kg": np.arange(60) / 4, "pet": ["cat"] * 30 + ["dog"] * 30})
            >>> model = gf.train(data, target="pet", epochs=30)
            >>> proofs = model.verify(data, row=1, vary={"kg": 0.1})
            >>> proofs.region, proofs.verdict
            (['kg moves by up to 0.1'], 'proved')
        """
        variation = Variation.of(vary, radius)
        if isinstance(data, str | os.PathLike) and ".vnnlib" in os.fspath(data).lower()[-10:]:
            if (row, variation, within) != (None, None, None):
                raise GlassfoldError("A VNN-LIB file states its own region and property.")
            return prove_file(self.net, data, timeout, seed)
        perturbation = self._perturbation(variation)
        with self._reading():
            subject = self._subject(data)
            positions = subject.usable() if row is None else np.array([subject.position_of(row)])
            truths = self._truths(data) if row is None and subject.outputs.labels else None
        return prove_rows(self.net, subject, positions, perturbation, within, timeout, seed, truths)
