"""The table task: predict one column from the others."""

from dataclasses import dataclass
from typing import Any, final

import numpy as np

from glassfold.core.term import Architecture, Network
from glassfold.core.types import Array, Token, Type
from glassfold.core.values import Value
from glassfold.data.columns import CategoryColumn, Column, infer_column
from glassfold.data.notes import note
from glassfold.data.tables import Table, read_table
from glassfold.errors import GlassfoldError
from glassfold.layers.dense import dense, dropout
from glassfold.tasks import baselines, outputs
from glassfold.tasks.base import Examples, Options, Setup, Task
from glassfold.tasks.features import bin_edges, features
from glassfold.tasks.networks import chosen_network
from glassfold.tasks.predictions import Predictions
from glassfold.tasks.recipe import Recipe
from glassfold.tasks.rows import labelled, three_parts


def mlp(outputs: int) -> Architecture:
    hidden = dense(128, "silu") >> dropout(0.3)
    return hidden >> hidden >> dense(outputs)


RECIPE = Recipe(
    rate=1e-3,
    weight_decay=0.1,
    batch_size=128,
    epochs=100,
    fewest_steps=3000,
    patience=10,
    average=0.99,
)


@final
@dataclass(frozen=True)
class TableTask(Task):
    """The network's input is `(numbers, token, token, …)`, with the numbers in their own units."""

    name = "table"
    options = ("target", "kind", "validation")

    columns: tuple[Column, ...]

    @classmethod
    def set_up(cls, data: Any, options: Options) -> Setup:
        target, *tables = three_parts(data, options)
        task = cls(target, _usable_columns(tables[0], target.name))
        head = chosen_network(options.net, {"mlp": mlp}, target.outputs, cls.name)
        train, validation, test = map(task._examples, tables)
        numbers = train.xs[0] if isinstance(task._dom()[0], Array) else np.zeros((0, 0))
        edges = [bin_edges(column, train.ys, target) for column in numbers.T]
        prepared = features(numbers, edges, task._known_tokens()).init(task._dom())
        plain = features(numbers, [], task._known_tokens()).init(task._dom())
        net = (prepared >> head).init(seed=options.seed)
        rivals = baselines.trivial(target, net.dom, train.ys)
        rivals |= baselines.linear(target, plain, train, validation)
        return Setup(task, train, validation, test, {head.name: net}, RECIPE, rivals)

    def examples(self, data: Any) -> Examples:
        return self._examples(labelled(self.target, data))

    def predict(self, net: Network, data: Any) -> Predictions:
        return outputs.predictions(self.target, net.batch(self._encode(read_table(data))))

    def inputs(self) -> list[tuple[str, str]]:
        return [(column.name, column.describe()) for column in self.columns]

    def _examples(self, table: Table) -> Examples:
        return Examples(self._encode(table), self.target.encode(table.column(self.target.name)))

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

    def _known_tokens(self) -> list[int]:
        """For each token, how many of its values training can see: "unknown" is not one."""
        return [
            count - (isinstance(column, CategoryColumn) and not column.pools_rare)
            for column in self.columns
            for count in column.token_counts
        ]


def _usable_columns(train: Table, target: str) -> tuple[Column, ...]:
    names = [name for name in train.frame.columns if name != target]
    columns = []
    for name in names:
        column = infer_column(train.column(name), may_be_key=len(names) > 1)
        if isinstance(column, str):
            note(f"Left out column {name!r}: {column}.")
        else:
            columns.append(column)
    if not columns:
        raise GlassfoldError(
            f"{train.source} has no column to predict {target!r} from. "
            "To learn from free text, name its column as the text."
        )
    return tuple(columns)
