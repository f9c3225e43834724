"""The table task: predict one column from the others."""

import functools
from dataclasses import dataclass, replace
from typing import Any, final

import numpy as np

from glassfold.core.term import Network
from glassfold.core.types import Array, Token, Type
from glassfold.core.values import Value
from glassfold.data.kinds import Data
from glassfold.data.notes import note
from glassfold.data.readers.tables import Table, read_table
from glassfold.data.schema.columns import CategoryColumn, Column, NumberColumn, infer_column
from glassfold.drawing.pictures import Columns, Feature
from glassfold.errors import GlassfoldError
from glassfold.tasks import baselines, outputs
from glassfold.tasks.architectures import chosen_network
from glassfold.tasks.deployment import Deployment
from glassfold.tasks.options import Options
from glassfold.tasks.protocol import Setup
from glassfold.tasks.rows import RowByRow, three_parts
from glassfold.tasks.subject import Subject, picked
from glassfold.tasks.table import onnx_inputs
from glassfold.tasks.table.features import bin_edges, features
from glassfold.tasks.table.networks import RECIPE, mlp
from glassfold.tasks.table.perturbation import MISSING, table_perturbation, usual_table_variation
from glassfold.tasks.variation import Perturbation, Variation

STAND_INS = 32


@final
@dataclass(frozen=True)
class TableTask(RowByRow):
    """The network's input is `(numbers, token, token, …)`, with the numbers in their own units."""

    name = "table"
    reads_tables = True

    columns: tuple[Column, ...]
    stand_ins: tuple[tuple[tuple[float, ...], ...], ...] = ()  # by part of the input, by row

    @classmethod
    def set_up(cls, data: Data, options: Options) -> Setup:
        target, *tables = three_parts(data, options)
        task = cls(target, _usable_columns(tables[0], tables[1], target.name))
        head = chosen_network(options.net, {"mlp": mlp}, target.outputs, cls.name)
        train, validation, test = map(task._examples, tables)
        task = replace(task, stand_ins=task._stand_ins(train.xs))
        numbers = train.xs[0] if isinstance(task._dom()[0], Array) else np.zeros((0, 0))
        edges = [bin_edges(column, train.ys, target) for column in numbers.T]
        prepared = features(numbers, edges, task._known_tokens(), task._wild()).init(task._dom())
        plain = features(numbers, [], task._known_tokens(), task._wild()).init(task._dom())
        net = (prepared >> head).init(seed=options.seed)
        rivals = baselines.trivial(target, net.dom, train.ys)
        rivals |= baselines.linear(target, plain, train, validation)
        return Setup(task, train, validation, test, {head.name: net}, RECIPE, rivals)

    def subject(self, net: Network, data: Data) -> Subject:
        table, names = read_table(data), [column.name for column in self.columns]
        xs, cells = self._encode(table), [table.column(name).texts() for name in names]

        def substitutes(row: int) -> list[str]:
            return [column.substitutes(table.column(column.name))[row] for column in self.columns]

        named = list(zip(names, cells, strict=True))
        return Subject(
            outputs.explained(self.target, net),
            table.frame.index.to_numpy(),
            lambda rows: (picked(xs, rows), self._owners()),
            lambda row: Columns([Feature(name, texts[row] or MISSING) for name, texts in named]),
            f"the average over {STAND_INS} rows that mimic the training data, column by column",
            self._background(),
            Columns([Feature(name) for name in names], is_signed=False),
            substitutes=substitutes,
        )

    def perturbation(self, variation: Variation) -> Perturbation:
        return table_perturbation(self.columns, self._owners(), self._known_tokens(), variation)

    def usual_variation(self) -> Variation | None:
        return usual_table_variation(self.columns, self.stand_ins[0])

    def deployment(self, net: Network) -> Deployment:
        inputs = {
            onnx_inputs.input_name(column): onnx_inputs.described(column) for column in self.columns
        }
        raw = onnx_inputs.made_up(self.columns, self._background()[0])
        sample = list(raw.values()), self._encode(onnx_inputs.as_table(self.columns, raw))
        prepare = functools.partial(onnx_inputs.from_columns, columns=self.columns)
        return Deployment(net, {"inputs": inputs}, self.target, prepare, sample)

    def inputs(self) -> list[tuple[str, str]]:
        return [(column.name, column.describe()) for column in self.columns]

    def _encode(self, table: Table) -> Value:
        table.require([column.name for column in self.columns])
        encoded = [column.encode(table.column(column.name)) for column in self.columns]
        numbers = [array for numbers, _ in encoded for array in numbers]
        tokens = [array.astype(np.int32) for _, tokens in encoded for array in tokens]
        return (*([np.column_stack(numbers).astype(np.float32)] if numbers else []), *tokens)

    def _dom(self) -> tuple[Type, ...]:
        numbers = sum(not isinstance(column, CategoryColumn) for column in self.columns)
        tokens = [Token(count) for column in self.columns for count in column.token_counts]
        return (*([Array(numbers)] if numbers else []), *tokens)

    def _owners(self) -> Value:
        """The column that each entry of the input comes from."""
        numbers = [i for i, c in enumerate(self.columns) if not isinstance(c, CategoryColumn)]
        tokens = [i for i, column in enumerate(self.columns) for _ in column.token_counts]
        return (*([np.array(numbers)] if numbers else []), *tokens)

    def _stand_ins(self, xs: Value) -> Any:
        """Each column's quantiles, shuffled apart, so that the model file holds no real row."""
        owners = [np.atleast_1d(owner) for owner in self._owners()]
        entries, owner = np.column_stack(xs), np.concatenate(owners)
        ranks = ((np.arange(STAND_INS) + 0.5) / STAND_INS * len(entries)).astype(int)
        rows, random = np.zeros((STAND_INS, len(owner))), np.random.default_rng(0)
        for column in range(len(self.columns)):
            own = entries[:, owner == column]
            rows[:, owner == column] = own[np.lexsort(own.T[::-1])[random.permutation(ranks)]]
        parts = np.split(rows, np.cumsum([len(part) for part in owners])[:-1], axis=1)
        return tuple(tuple(map(tuple, part.tolist())) for part in parts)

    def _background(self) -> Value:
        parts = zip(map(np.array, self.stand_ins), self._dom(), strict=True)
        return tuple(part if isinstance(type_, Array) else part[:, 0] for part, type_ in parts)

    def _wild(self) -> dict[int, tuple[float, float]]:
        """By its place among the numbers, the usual values of each column that has wild ones."""
        numbers = [column for column in self.columns if not isinstance(column, CategoryColumn)]
        return {
            i: (column.usual[0] - column.origin, column.usual[1])
            for i, column in enumerate(numbers)
            if isinstance(column, NumberColumn) and column.usual and column.has_wild
        }

    def _known_tokens(self) -> list[int]:
        """For each token, how many of its values training can see: "unknown" is not one."""
        return [
            count - (isinstance(column, CategoryColumn) and not column.pools_rare)
            for column in self.columns
            for count in column.token_counts
        ]


def _usable_columns(train: Table, validation: Table, target: str) -> tuple[Column, ...]:
    names = [name for name in train.frame.columns if name != target]
    columns: list[Column] = []
    for name in names:
        column = infer_column(train.column(name), may_be_key=len(names) > 1)
        if isinstance(column, str):
            note(f"Left out column {name!r}: {column}.")
        elif isinstance(column, NumberColumn):
            validation.require([name])  # a wild value there would decide when training stops
            held_out = column.read(validation.column(name))
            columns.append(column.knowing(np.append(train.column(name).numbers(), held_out)))
        else:
            columns.append(column)
    if not columns:
        raise GlassfoldError(
            f"{train.source} has no column to predict {target!r} from. "
            "To learn from free text, name its column as the text."
        )
    return tuple(columns)
