"""Reads and splits the labelled rows of a table, for the table and text tasks."""

import abc
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from glassfold.core.term import Network
from glassfold.core.values import Value
from glassfold.data.kinds import Data
from glassfold.data.notes import note
from glassfold.data.readers.tables import Table, read_parts, read_table
from glassfold.data.schema import targets
from glassfold.data.schema.columns import read_times
from glassfold.data.schema.splits import Rows, assign_folds, split
from glassfold.data.schema.targets import Classes, Quantity, Target
from glassfold.errors import GlassfoldError, counted, listed
from glassfold.tasks import outputs
from glassfold.tasks.capabilities import HasGroups
from glassfold.tasks.column_features import unread_feature
from glassfold.tasks.features import FeatureValues
from glassfold.tasks.options import Options, names_in
from glassfold.tasks.predictions import Predictions, concatenate_predictions
from glassfold.tasks.protocol import Examples, Trainable


class RowByRow(Trainable, HasGroups):
    """A task in which each row of a table is an example."""

    def _examples(self, table: Table) -> Examples:
        xs, cells = self._encode(table), table.column(self.target.name)
        return Examples(xs, self.target.encode(cells), table.index.to_numpy())

    @abc.abstractmethod
    def _encode(self, table: Table) -> Value: ...

    def examples(self, data: Data) -> Examples:
        return self._examples(read_labelled(self.target, data))

    def unlabelled_examples(self, data: Data) -> Examples:
        table = read_table(data)
        return Examples(self._encode(table), None, table.index.to_numpy())

    def protected_features(
        self, examples: Examples, data: Data, more: Sequence[str]
    ) -> list[FeatureValues]:
        table, named = rows_of(examples, data), self._protected
        if absent := [name for name in named if not table.matches(name)]:
            note(
                f"{table.source} lacks {listed(absent)}, which training named as protected, so "
                "those groups were not compared for fairness."
            )
        columns = map(table.column, [*filter(table.matches, named), *more])
        return [*map(unread_feature, {cells.name: cells for cells in columns}.values())]

    @property
    def _protected(self) -> Sequence[str]:
        return ()

    def predict(self, net: Network, data: Data) -> Predictions:
        return concatenate_predictions(self.predict_in_parts(net, data), data)

    def predict_in_parts(self, net: Network, data: Data) -> Iterator[Predictions]:
        for table in read_parts(data):
            ys = outputs.check_finite(net.batch(self._encode(table)), first_row=table.index[0])
            yield outputs.predictions(self.target, ys)


def rows_of(examples: Examples, data: Data) -> Table:
    table = read_table(data)
    return table.rows(table.index.get_indexer(pd.Index(examples.keys)))


def target_column(table: Table, options: Options) -> str:
    if options.target is None:
        raise GlassfoldError(
            f"Name the column to predict, with --target. {table.source} has "
            f"{listed(table.names, most=25)}."
        )
    return table.column(options.target).name


def texts_in(table: Table, column: str, trims: bool, advice: str) -> list[str]:
    """Return each row's text. A cell that holds a list is an error, which ends with `advice`.

    With `trims`, a text from Python loses the spaces at its ends, as a file's cell does.
    """
    cells = table.column(column)
    if cells.typed is None:
        return list(cells.texts())
    for row, cell in cells.typed.items():
        if not pd.api.types.is_scalar(cell):
            raise GlassfoldError(
                f"Row {row} of {table.source} holds a {type(cell).__name__} where a text should "
                f"be. {advice}".rstrip()
            )
    pairs = zip(cells.typed, cells.texts(), strict=True)
    return [cell if isinstance(cell, str) and not trims else text for cell, text in pairs]


def split_table(data: Data, options: Options) -> tuple[Target, Table, Table, Table]:
    """Return the target, and the labelled training, validation and test rows."""
    table = read_table(data)
    name = target_column(table, options)
    if options.text is not None:
        _note_unread_columns(
            table, name, [table.column(each).name for each in names_in(options.text)]
        )
    as_classes = targets.is_classification(table.column(name), options.kind)
    labels = targets.classes_like_missing(table.column(name)) if as_classes else []
    table = table.rows(targets.labelled_rows(table.column(name), as_classes, labels))
    classes = targets.infer_classes(table.column(name)) if as_classes else None
    groups = None if classes is None else classes.encode(table.column(name))
    needs = {"test": options.test is None, "validation": options.validation is None}
    parts = split(len(table), groups, options.seed, assign_blocks(table, options), **needs)
    train, validation, test = map(table.rows, parts)
    target = classes or Quantity.of(name, train.column(name).numbers())
    if options.validation is not None:
        validation = read_labelled(target, options.validation)
    test = test if options.test is None else read_labelled(target, options.test)
    return target, train, validation, test


def _note_unread_columns(table: Table, target: str, texts: list[str]) -> None:
    others = [name for name in table.names if name not in (target, *texts)]
    if others and target not in texts:
        read = f"column{'s' * (len(texts) > 1)} {' and '.join(map(repr, texts))}"
        note(
            f"A text model reads only the {read}, so it leaves out "
            f"{counted(len(others), 'column')}: {listed(others, most=100)}."
        )


def assign_blocks(table: Table, options: Options) -> Rows | None:
    """Return each row's block number, for `split_by` or `split_in_time`, or None for neither.

    Rows of one block are never split apart. Blocks are numbered in time order, or at random.
    """
    if options.split_by is not None and options.split_in_time is not None:
        raise GlassfoldError(
            "The rows are split either by a column or in time, so give only one of --split-by and "
            "--split-in-time."
        )
    if options.split_in_time is not None:
        return np.unique(read_times(table.column(options.split_in_time)), return_inverse=True)[1]
    if options.split_by is None:
        return None
    codes, values = pd.factorize(table.column(options.split_by).keys(), sort=True)
    return np.random.default_rng(options.seed).permutation(len(values))[codes]


def cross_validation_rounds(data: Data, options: Options) -> Iterator[tuple[Table, Table]]:
    """Yield the training and held-out rows of each cross-validation fold, leaving out test rows.

    With a split in time, each fold trains only on rows earlier than its held-out ones.
    """
    target, table, validation, _ = split_table(data, options)
    table = table.merged(validation) if options.validation is None else table
    is_timed, count = options.split_in_time is not None, options.folds or 0
    classes = target.encode(table.column(target.name)) if isinstance(target, Classes) else None
    fold = assign_folds(
        len(table), classes, options.seed, count + is_timed, assign_blocks(table, options)
    )
    if fold.max() + 1 < count + is_timed:
        raise GlassfoldError(
            f"These rows make at most {fold.max() + 1 - is_timed} folds, not {count}. Lower "
            "--folds, or give more rows."
        )
    for held in range(is_timed, count + is_timed):
        learnt = fold < held if is_timed else fold != held
        yield table.rows(np.flatnonzero(learnt)), table.rows(np.flatnonzero(fold == held))


def read_labelled(target: Target, data: Data, is_part: bool = False) -> Table:
    table = read_table(data)
    table.require([target.name])
    labels = target.labels if isinstance(target, Classes) else ()
    cells = table.column(target.name)
    return table.rows(targets.labelled_rows(cells, bool(labels), labels, is_part))
