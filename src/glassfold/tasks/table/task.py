"""The table task: predict one column from the others.

Some methods import their module only when they are called: `learning` and `setting_up` bring in
Optax and the layers, and `perturbation` and `space` bring in the verifier. A first `predict` should
wait for none of them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, final

import numpy as np

from glassfold.core.precision import DOUBLE, SINGLE
from glassfold.core.semantics.direct import direct_runner
from glassfold.core.term import Network
from glassfold.core.types import Array, map_atoms
from glassfold.core.values import Fixed, Value
from glassfold.data.kinds import Data
from glassfold.data.notes import adding_up
from glassfold.data.readers.tables import Table, read_table
from glassfold.data.schema.columns import Column
from glassfold.data.schema.inference import MOST_LEVELS
from glassfold.data.schema.targets import Classes, Quantity
from glassfold.drawing.shapes import ShapeFunction
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.tasks import rows
from glassfold.tasks.calibration import apply_calibration, fit_calibration
from glassfold.tasks.capabilities import (
    Annotations,
    GivesReasons,
    HasDomain,
    HasShapes,
    Perturbable,
    Tabular,
    WritesSql,
)
from glassfold.tasks.column_features import as_frame, feature_of
from glassfold.tasks.deployment import Deployment
from glassfold.tasks.features import FeatureValues
from glassfold.tasks.options import Options
from glassfold.tasks.outputs import Band, Outcomes, check_finite
from glassfold.tasks.predictions import Predictions
from glassfold.tasks.protocol import Examples, Learnt, Setup
from glassfold.tasks.subject import Subject, positions_of
from glassfold.tasks.table import onnx_inputs
from glassfold.tasks.table.intervals import ConformalIntervals
from glassfold.tasks.table.layout import Entries, Layout
from glassfold.tasks.table.predicting import predict_table
from glassfold.tasks.table.roles import NO_ROLES, Roles, with_decision
from glassfold.tasks.table.shapes import Terms, shapes_of
from glassfold.tasks.table.subject import subjects_of_parts, table_subject
from glassfold.tasks.table.typical import typical_features
from glassfold.tasks.variation import Perturbation, Variation

if TYPE_CHECKING:
    import pandas as pd

    from glassfold.tasks.spaces.space import Space
    from glassfold.tasks.table.steps import Step
    from glassfold.tasks.table.trees.forests import TableTrees


@final
@dataclass(frozen=True)
class TableTask(rows.RowByRow, Tabular, GivesReasons, HasShapes, HasDomain, Perturbable, WritesSql):
    """The task of predicting one column of a table from the others.

    The network's input is `(numbers, token, token, …)`: a vector of numbers in their own units, and
    then the index of each category.
    """

    name = "table"
    reads_tables = True

    columns: tuple[Column, ...]
    stand_ins: tuple[tuple[tuple[float, ...], ...], ...] = ()  # made-up rows, by input part
    roles: Roles = NO_ROLES
    intervals: ConformalIntervals | None = None
    average: Fixed | None = None  # the mean embedding, if the network has embeddings
    terms: Terms | None = None  # if the network is additive
    is_exact: bool = False  # whether examples are float64, since imported cuts need every digit
    steps: tuple[Step, ...] = ()  # that follow the base network, to make it keep some claims

    @functools.cached_property
    def layout(self) -> Layout:
        return Layout(self.columns)

    @classmethod
    def set_up(cls, data: Data, options: Options, others: Sequence[Layout] = ()) -> Setup:
        """`others` are the layouts of any models that this one must agree with. Its columns are
        then encoded so that their inputs can be computed from its own."""
        from glassfold.tasks.table import learning, recoding, setting_up

        table, bagged = read_table(data), learning.bagged_name(options)
        roles = Roles.of(table, rows.target_column(table, options), options)
        target, train_rows, validation_rows, test_rows = rows.split_table(
            roles.drop_zero_weights(table), options
        )
        target, validation_rows = (
            with_decision(target, options),
            roles.drop_zero_weights(validation_rows),
        )
        # Members hold out a fold each, so a bagged network needs no validation rows of its own.
        learns_from_all = bool(bagged) and options.validation is None
        learnt = train_rows.merged(validation_rows) if learns_from_all else train_rows
        unused_rows = validation_rows.rows(np.arange(0)) if learns_from_all else validation_rows
        most_levels = learning.MOST_EMBEDDED if bagged else MOST_LEVELS
        layout = Layout.of(learnt, unused_rows, target.name, roles, most_levels).covering(table)
        layout = recoding.read_like(layout, others).covering(table) if others else layout
        task = cls(target, (layout.binned() if bagged else layout).columns, roles=roles)
        head = None if bagged else setting_up.choose_head(target, options)
        # One note from the layout covers the rare categories of all the columns.
        with adding_up(expected=[("unseen", name, learnt.source) for name in layout.names]):
            train = task._examples(learnt)
        # Claims may need a network in float64, which must be tested on every digit.
        exact = replace(task, is_exact=options.claims is not None)
        test = exact._examples(roles.drop_zero_weights(test_rows))
        if learns_from_all:
            is_held, validation = np.isin(train.keys, validation_rows.index), train.at(np.arange(0))
            fitted, chosen_by = (train.at(np.flatnonzero(mask)) for mask in (~is_held, is_held))
        else:
            fitted, chosen_by = train, (validation := task._examples(validation_rows))
        blocks, seed = rows.assign_blocks(learnt, options) if bagged else None, options.seed
        trees = learning.table_trees(target, layout, train, validation, blocks, seed)
        task, rivals = task.with_baselines(layout, fitted, chosen_by, train, seed, trees)
        if head is not None:
            net = (setting_up.preprocessing_layer(target, layout, train) >> head).init(
                seed=options.seed
            )
            return Setup(task, train, validation, test, {head.name: net}, setting_up.RECIPE, rivals)
        learn = functools.partial(task._train_bagged, trees, options)
        return Setup(task, train, validation, test, {}, setting_up.RECIPE, rivals, learn, trees)

    def with_baselines(
        self,
        layout: Layout,
        fitted: Examples,
        chosen_by: Examples,
        train: Examples,
        seed: int,
        trees: TableTrees | None = None,
    ) -> tuple[TableTask, Mapping[str, Network]]:
        """Return the task with synthetic rows that stand in for `train`, and the baselines.

        Without `trees`, boosting stops by `chosen_by`, and then learns from those rows too.
        """
        from glassfold.tasks.table import learning, setting_up

        if trees is None:
            trees = learning.table_trees(self.target, layout, fitted, chosen_by, None, seed)
            trees = replace(trees, may_learn_held=True)
        given = self.target, layout, fitted, chosen_by, train, trees
        rivals = setting_up.DeferredBaselines(functools.partial(setting_up.fit_baselines, *given))
        return replace(self, stand_ins=layout.stand_ins(train.xs)), rivals

    def _train_bagged(
        self, trees: TableTrees, options: Options, roles: Roles | None = None
    ) -> Learnt:
        from glassfold.tasks.table import learning

        ensemble = learning.train_bagged(trees, roles := roles or self.roles, options)
        terms = None if ensemble.pairs is None else Terms.of(ensemble.knots, ensemble.pairs)
        average = None if ensemble.average is None else Fixed(ensemble.average)
        task = replace(self, average=average, terms=terms, roles=roles)
        guesses, held = ensemble.held_out
        task = task.with_intervals(guesses, trees.rows.at(held), ensemble.ambiguity)
        return Learnt(task, ensemble.net, ensemble.history)

    def finish_training(
        self, chosen: Mapping[str, Network], setup: Setup
    ) -> tuple[TableTask, Network]:
        _, net = super().finish_training(chosen, setup)
        held = setup.validation.known_to(self.target)
        answers = self.answers(net, held)
        if not isinstance(self.target, Classes):
            return self.with_intervals(answers, held), net
        weights = np.ones(len(held.ys)) if held.weights is None else held.weights
        return self, apply_calibration(net, fit_calibration(answers, held.ys, weights))

    def with_intervals(
        self, answers: Floats, held: Examples, ambiguity: Callable[[Ints], Floats] | None = None
    ) -> TableTask:
        if not isinstance(self.target, Quantity):
            return self
        given = Entries.of(held.xs), answers[:, 0], held.ys, self.target.origin
        return replace(self, intervals=ConformalIntervals.of(*given, ambiguity))

    def examples(self, data: Data) -> Examples:
        return self._examples(self.roles.drop_zero_weights(rows.read_labelled(self.target, data)))

    def answers(self, net: Network, examples: Examples) -> Floats:
        first_row = examples.keys[0] if len(examples.keys) else 1
        return check_finite(direct_runner(net)(examples.xs), first_row)

    def labels(self, part: Table) -> Examples:
        table = rows.read_labelled(self.target, part, is_part=True)
        table = self.roles.drop_zero_weights(table, is_part=True)
        ys = self.target.encode(table.column(self.target.name), is_part=True)
        return Examples(None, ys, table.index.to_numpy(), weights=self.roles.weights(table))

    def _examples(self, table: Table) -> Examples:
        weights = self.roles.weights(table)
        weights = None if weights is None else weights / weights.mean()
        return replace(super()._examples(table), weights=weights)

    def _encode(self, table: Table) -> Value:
        return self.layout.encode(table, DOUBLE if self.is_exact else SINGLE)

    def example_identity(self, examples: Examples) -> Value:
        """A row is the same row in float64, which a repair may need, as it was in training."""
        xs = map_atoms(lambda x: x.astype(SINGLE) if x.dtype.kind == "f" else x, examples.xs)
        return xs, examples.ys

    def features(self, examples: Examples, data: Data) -> list[FeatureValues]:
        cells = self.layout.cells(rows.rows_of(examples, data))
        return [feature_of(*pair) for pair in zip(self.layout.columns, cells, strict=True)]

    def warm_up_inputs(self, data: Data | None) -> Iterator[Data]:
        yield as_frame(self.typical_features()) if data is None else data

    def typical_features(self) -> list[FeatureValues]:
        return typical_features(self.layout, np.hstack(self.stand_ins))

    @property
    def _protected(self) -> Sequence[str]:
        return self.roles.protected

    def id_columns(self, examples: Examples, data: Data) -> dict[str, list[Any]]:
        return self.roles.ids(rows.rows_of(examples, data))

    def mix_columns(self, xs: Value, others: Value, is_taken: Bools) -> Value:
        return self.layout.mix(xs, others, is_taken)

    def outcomes(self, answers: Floats, examples: Examples) -> Outcomes:
        outcomes = super().outcomes(answers, examples)
        if (intervals := self.intervals) is None:
            return outcomes
        ends = intervals.around(Entries.of(examples.xs), answers[:, 0], intervals.usual_coverage)
        lower, upper = (end + self.target.origin for end in ends)
        return replace(outcomes, band=Band(lower, upper, intervals.usual_coverage))

    def cross_validation_rounds(self, data: Data, options: Options) -> Iterator[tuple[Data, Data]]:
        return rows.cross_validation_rounds(self.roles.drop_zero_weights(read_table(data)), options)

    def predict_in_parts(self, net: Network, data: Data) -> Iterator[Predictions]:
        return self.predict_annotated(net, data, Annotations())

    def predict_annotated(
        self, net: Network, data: Data, asked: Annotations
    ) -> Iterator[Predictions]:
        return predict_table(self, net, data, asked)

    def subject(self, net: Network, data: Data) -> Subject:
        return table_subject(self, net, read_table(data))

    def subjects(self, net: Network, data: Data, row: int | None = None) -> Iterator[Subject]:
        return subjects_of_parts(self, net, data, row)

    def shapes(self, net: Network) -> list[ShapeFunction]:
        if self.terms is None or self.average is None:
            return []
        from glassfold.tasks.table.steps import base_of

        base, claims = base_of(net, self.steps), tuple(c for s in self.steps for c in s.claims)
        shapes = shapes_of(base, self.target, self.layout, self.terms, self.average.array)
        return [replace(shape, claims=tuple(dict.fromkeys(claims))) for shape in shapes]

    def tabulate(self, net: Network) -> pd.DataFrame:
        from glassfold.tasks.table.spreadsheet import spreadsheet

        average = None if self.average is None else self.average.array
        return spreadsheet(net, self.steps, self.target, self.layout, self.terms, average)

    def as_sql(self, net: Network, dialect: str) -> str:
        from glassfold.tasks.table.sql.answers import write_sql

        return write_sql(self, net, dialect)

    def perturbation(self, variation: Variation) -> Perturbation:
        from glassfold.tasks.table.perturbation import table_perturbation

        layout = self.layout
        return table_perturbation(layout.columns, layout.owners, layout.known_sizes, variation)

    def input_space(self, data: Data | None, row: int | None, other: Any = None) -> Space:
        from glassfold.tasks.table.space import Inputs, table_space

        models = [Inputs(task.layout, np.hstack(task.stand_ins)) for task in (self, other) if task]
        if data is None:
            return table_space(models, None)
        ids = self.roles.ids(table := read_table(data))
        space = table_space(models, table).at(positions_of(row, len(table)))
        return replace(
            space,
            ids=lambda row: {
                name: values[table.index.searchsorted(row)] for name, values in ids.items()
            },
        )

    @property
    def schema(self) -> object:
        return self.target, self.columns

    def trained_claims(self) -> dict[str, Any]:
        roles = self.roles
        monotone = {"increasing": roles.increasing, "decreasing": roles.decreasing}
        kept = {
            direction: [n for n in names if n in self.layout.names]
            for direction, names in monotone.items()
        }
        return {**kept, "ignores": roles.protected}

    def default_variation(self) -> Variation | None:
        from glassfold.tasks.table.perturbation import usual_table_variation

        return usual_table_variation(self.columns, self.stand_ins[0])

    def deployment(self, net: Network) -> Deployment:
        inputs = {
            onnx_inputs.input_name(column): onnx_inputs.described(column) for column in self.columns
        }
        raw = onnx_inputs.trial_inputs(self.columns, self.background()[0])
        sample = list(raw.values()), self._encode(onnx_inputs.as_table(self.columns, raw))
        prepare = functools.partial(onnx_inputs.from_columns, columns=self.columns)
        return Deployment(net, {"inputs": inputs}, self.target, prepare, sample)

    def describe_inputs(self) -> list[tuple[str, str]]:
        promises = {1: "; increasing", -1: "; decreasing", 0: ""}
        return [
            (c.name, c.describe() + promises[self.roles.direction(c.name)]) for c in self.columns
        ]

    @property
    def default_depth(self) -> int | None:
        return None if self.average is None else 0

    def describe_left_out(self) -> list[tuple[str, str]]:
        return self.roles.described()

    def background(self) -> Value:
        parts = zip(map(np.array, self.stand_ins), self.layout.dom, strict=True)
        return tuple(part if isinstance(type_, Array) else part[:, 0] for part, type_ in parts)
