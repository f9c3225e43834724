"""Computes a table's usual scores, for its reasons and its explanations, without JAX.

A network gets DeepLIFT's, from its embeddings onward if it has any. Trees get their Shapley values,
a blend gets the sum of its two parts' scores, and each step that keeps a claim gets what it adds.
"""

from collections.abc import Sequence
from typing import final

import numpy as np

from glassfold.attribution.scorers import DeepLiftScorer, TreeScorer
from glassfold.attribution.tree_stages import TreeStages
from glassfold.core.semantics.direct import direct_runner
from glassfold.core.term import Network
from glassfold.data.schema.targets import Classes
from glassfold.errors import GlassfoldError
from glassfold.ndarrays import Floats, Ints
from glassfold.tasks.outputs import as_explained, check_finite, decisions, threshold_offsets
from glassfold.tasks.subject import Adjusted, Explained
from glassfold.tasks.table.explainable import (
    ROWS_FOR_TABLES,
    Explainable,
    cache_per_model,
    parts_of_blend,
)
from glassfold.tasks.table.layout import Layout
from glassfold.tasks.table.step_scores import step_scores
from glassfold.tasks.table.steps import base_of


@final
class TableScores:
    """Scores a table's rows, given as the flattened inputs of its network.

    `backgrounds` has any rows to compare with in place of the usual ones, for each part of a blend.
    """

    def __init__(self, task: Explainable, net: Network, backgrounds: Sequence[Floats] = ()) -> None:
        base, self.target = base_of(net, task.steps), task.target
        self.readouts = as_explained(np.eye(task.target.outputs))
        named = {} if task.average is None else parts_of_blend(base)
        parts = [named["network"], named["trees"]] if named else [base]
        others = backgrounds or [np.hstack(task.stand_ins)] * len(parts)
        average = None if backgrounds or task.average is None else task.average.array
        self.scorers = [
            self._scorer(task.layout, *each)
            for each in zip(parts, others, [average, None], strict=False)
        ]
        self.trees = next((s.stages for s in self.scorers if isinstance(s, TreeScorer)), None)
        self.baseline_output = as_explained(np.sum([s.baseline_output for s in self.scorers], 0))
        # What the explained outputs have, and the network's leave out.
        shift = (
            threshold_offsets(task.target)
            if isinstance(task.target, Classes)
            else [task.target.origin]
        )
        self.shift = as_explained(np.array(shift, float))
        self.steps = step_scores(task, net) if task.steps else None
        self.run, self.run_base = (direct_runner(each).graph.predict for each in (net, base))

    def __call__(self, points: Floats, outputs: Ints, is_tabulated: bool = True) -> Adjusted:
        """Return the scores of the columns, and after them those of any steps that keep claims."""
        first, *rest = (
            s(points, outputs, is_tabulated) if isinstance(s, TreeScorer) else s(points, outputs)
            for s in self.scorers
        )
        if not np.isfinite(scores := sum(rest, first)).all():
            raise GlassfoldError(
                "A row has scores that are NaN or infinite, as from a division by 0 or overflow in "
                "the network. Check the data for a mistyped or huge value."
            )
        if self.steps:
            return self.steps.adjust(points, outputs, scores)
        return Adjusted(scores, np.zeros(len(points)), np.full(len(points), -1))

    def explain(self, points: Floats, output: int | None, first_row: int) -> Explained:
        """Score one output, or else each row's decision, and give what the scores add up to."""
        ys, outputs = self.run(points), np.full(len(points), output or 0)
        ends = check_finite(ys, first_row)
        if output is None and isinstance(self.target, Classes):
            outputs = decisions(self.target, ys)
        scores, change, deciding = self(points, outputs, len(points) >= ROWS_FOR_TABLES)
        if self.steps:
            ends = check_finite(self.run_base(points), first_row)
        end = as_explained(ends)[np.arange(len(ys)), outputs] + change
        start, shift = self.baseline_output[outputs], self.shift[outputs]
        residual = end - start - scores.sum(1)
        return Explained(scores, outputs, end + shift, start + shift, residual, deciding)

    def _scorer(
        self, layout: Layout, net: Network, background: Floats, average: Floats | None
    ) -> DeepLiftScorer | TreeScorer:
        owners = layout.flat_owners
        if average is not None:  # the mean embedding
            graph = direct_runner(net[1:]).graph
            owners, embed = owners.repeat(average.shape[1]), direct_runner(net[0]).graph
            return DeepLiftScorer(graph, average.reshape(1, -1), owners, self.readouts, embed)
        if stages := TreeStages.of(net, owners):
            return TreeScorer(stages, background, len(layout.columns), self.readouts)
        return DeepLiftScorer(direct_runner(net).graph, background, owners, self.readouts)


table_scores = cache_per_model(TableScores)
