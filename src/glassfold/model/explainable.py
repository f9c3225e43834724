"""Explaining and drawing, for whatever can read a file as the rows of a network."""

import abc
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np

from glassfold.attribution.scoring import check_baseline, method_for
from glassfold.core.term import Network
from glassfold.data.notes import keeping_notes
from glassfold.drawing.diagram import Diagram, drawn
from glassfold.errors import GlassfoldError
from glassfold.tasks.origin import name_of
from glassfold.tasks.reasons import Explainer, Reasons, with_background
from glassfold.tasks.subject import Subject


class Explainable(abc.ABC):
    net: Network

    @abc.abstractmethod
    def _subject(self, data: Any) -> Subject: ...

    def _reading(self) -> AbstractContextManager[list[str]]:
        """The block in which data is read. It gives the notes that are made."""
        return keeping_notes()

    def explain(
        self,
        data: Any,
        *,
        row: int | None = None,
        method: str = "deeplift",
        output: Any = None,
        baseline: Any = None,
        sample: int | None = None,
        check: bool = False,
        seed: int = 0,
        progress: bool | None = None,
        **options: Any,
    ) -> Reasons:
        """The score of each feature in one `row`, counted from 1; or a ranking over all the rows.

        `output` is a class to explain in place of the predicted one. `baseline` is data whose rows
        to compare with, `sample` limits the ranking to that many random rows, and `check` adds a
        deletion curve and a randomisation test. The `options` are the method's, as in `gf.explain`.
        """
        if row is not None and sample is not None:
            raise GlassfoldError("Give a row or a sample, not both.")
        check_baseline(method, method_for(method, **options), baseline)
        with self._reading():
            subject = self._subject(data)
            if baseline is not None:
                subject = with_background(subject, self._subject(baseline), name_of(baseline))
            explainer = Explainer(
                subject, method, options, output, seed, progress if row is None else False
            )
            if row is None:
                positions = subject.usable()
                positions = positions if sample is None else explainer.sampled(positions, sample)
                reasons = explainer.overall(positions)
            else:
                positions = np.array([subject.position_of(row)])
                reasons = explainer.one(int(positions[0]))
            return replace(reasons, checks=explainer.checked(positions)) if check else reasons

    def draw(
        self,
        data: Any = None,
        *,
        row: int | None = None,
        depth: int | None = None,
        unroll: int | None = None,
    ) -> Diagram:
        """The network as a diagram. With `data` and a `row`, wires are coloured by relevance."""
        if (data is None) != (row is None):
            raise GlassfoldError("Colouring the wires needs both the data and a row of it.")
        if row is None:
            return drawn(self.net, None, depth, unroll)
        with self._reading():
            explainer = Explainer(self._subject(data))
            inside = explainer.inside(explainer.subject.position_of(row))
        return drawn(explainer.subject.outputs.net, inside, depth, unroll)
