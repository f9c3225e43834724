"""Connecting an imported network or estimator to the columns of the user's table."""

import json
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from glassfold.core.composition import identity
from glassfold.core.primitives.families import Move, Primitive
from glassfold.core.primitives.weighted import precision_of
from glassfold.core.recursion import nodes, rewrite
from glassfold.core.term import Network
from glassfold.core.types import Array, Type, atoms, map_atoms
from glassfold.core.wiring import Wire, Wires, graph
from glassfold.data.notes import note
from glassfold.data.readers.cells import FLAGS, Cells, category_key, plain_number, text_key
from glassfold.data.readers.tables import Table
from glassfold.data.schema.columns import CategoryColumn, Column, Matching, NumberColumn, are_flags
from glassfold.data.schema.inference import infer_column
from glassfold.data.schema.targets import Classes, Quantity, Target
from glassfold.errors import GlassfoldError, counted, listed
from glassfold.formats.onnx.checked import CheckedImport
from glassfold.formats.shares import ColumnEffect
from glassfold.layers.activations import activation
from glassfold.layers.shapes import concat, flatten, reshape
from glassfold.model.importing.table_inputs import TableInputs
from glassfold.ndarrays import Floats
from glassfold.tasks.outputs import probabilities


class RowEncoding(NamedTuple):
    """An imported model of a table, split into its preprocessing and the network after that.

    The network, `body`, takes the sum of `constant` and one vector for each column. `shares` says
    how each column's cell becomes its vector.
    """

    shares: list[ColumnEffect]
    constant: Floats
    body: Network

    def network(self, inputs: TableInputs) -> Network:
        first = inputs.sum_of(self.shares, self.constant)
        return first.astype(precision_of(self.body)) >> self.body


def encoding_by_position(file: CheckedImport, table: Table, names: list[str]) -> RowEncoding:
    """Match a table's columns to the inputs of a network that takes numbers.

    The network may also take a flag for each number that is blank.
    """
    net, codes, flags = file.net, file.codes, file.blanks
    if not all(isinstance(atom, Array) for atom in atoms(net.dom)):
        raise GlassfoldError(
            "To be imported as a model of a table, a network must take one row of numbers, but "
            f"this one takes {net.dom}. If it looks columns up in embeddings, import its ONNX file."
        )
    units = np.eye(sum(atom.size for atom in atoms(net.dom)))
    size = len(units) - len(flags)
    ours = [*json.loads(file.metadata.get("inputs", "{}")).values()]
    own_names = [each["column"] for each in ours] or [*getattr(net, "inputs", ())][:size]
    if ours or (len(own_names) == size > 1 and any(map(table.matches, own_names))):
        table.require(names := own_names)
    elif len(names) != size:
        raise GlassfoldError(
            f"The network takes {counted(size, 'number')}, but {table.source} has "
            f"{counted(len(names), 'column')} beside the target: {listed(names)}. Give the table "
            "as the network reads it, in the same order, and name any other column with --ignore."
        )
    elif size > 1:
        note(f"The network's inputs were taken to be {listed(names, most=12)}, in this order.")
    shares = []
    for i, (name, unit) in enumerate(zip(names, units, strict=False)):
        if ours and "levels" in ours[i]:
            *levels, _ = ours[i]["levels"]
            rows = np.outer(range(len(levels) + 1), unit)
            share = ColumnEffect(name, None, tuple(levels), rows[:-1], rows[-1], rows[-1])
            shares.append(share._replace(matching=ours[i].get("matching", "loose")))
        elif i in codes:
            rows = np.outer(range(codes[i]), unit)
            shares.append(ColumnEffect(name, None, tuple(range(codes[i])), rows, unseen=-unit))
        else:
            shares.append(ColumnEffect(name, unit, blank=units[flags[i]] if i in flags else None))
    return RowEncoding(shares, 0 * units[0], (_split_row(net.dom) >> net).init(Array(len(units))))


def _split_row(dom: Type) -> Any:
    def inputs(row: Wire) -> Wires:
        ends = np.cumsum([0, *(atom.size for atom in atoms(dom))]).tolist()
        cuts = iter(map(slice, ends, ends[1:]))
        return map_atoms(lambda atom: reshape(*atom.shape)(row[next(cuts)]), dom)

    return identity() if isinstance(dom, Array) and len(dom.shape) == 1 else graph(inputs)


def column_of(
    share: ColumnEffect, cells: Cells, whole: Cells, is_categorical: bool
) -> tuple[Column, ColumnEffect]:
    """Return the schema of one input column, and its effect on the imported model's first layer.

    If the column is categorical but the model reads it as a number, the effect is tabulated for
    each value. `cells` holds the column in the baselines' training rows, and `whole` in all rows.
    """
    if share.slope is None:
        return _categories(share, whole), share
    is_word = ~whole.are_numbers() & ~whole.blank()
    if is_categorical or (is_word.any() and are_flags(whole.keys())):
        numbers = np.unique(whole.numbers()[whole.are_numbers()])
        values = [0.0, 1.0] if is_word.any() else numbers.tolist()
        if is_word.any():
            note(f"In column {cells.name!r}, yes was taken to be 1 to the model, and no 0.")
        share = share.tabulated(values)
        return _categories(share, whole), share
    if is_word.mean() > 0.5:
        raise GlassfoldError(
            f"The network takes a number for column {cells.name!r}, which has "
            f"{whole.example(is_word)}. Nothing says how such words were turned into numbers. Give "
            "the table as the network reads it, or import the pipeline that encodes it."
        )
    column = infer_column(cells, False, "numeric")
    if not isinstance(column, NumberColumn):  # it never varies, but the network reads it
        value = float(np.nan_to_num(cells.numbers()[0]))
        column = NumberColumn(cells.name, value, 0.0, False, range=(value, value))
    # The domain has blanks only if the data has them, though the source may take them anyway.
    takes_blank = share.blank is not None
    return replace(column.covering(whole), has_missing=takes_blank, keeps_blank=takes_blank), share


def _categories(share: ColumnEffect, cells: Cells) -> CategoryColumn:
    """Return a categorical column that maps cells to categories as the original model does.

    A differently spelt cell is matched to a category only if the original model would reject it.
    """
    spelt = [_spelling(value) for value in share.categories]
    levels = [
        category_key(text) or text_key(text) for text in spelt
    ]  # to the source, "?" is no blank
    is_flag = are_flags(levels) and len([*filter(None, levels)]) == 2
    matching = share.matching or _matching(share, len(set(levels)) < len(levels))
    if matching == "exact":
        levels = list(spelt)
    else:
        spelt = [text.strip() for text in spelt]
        levels = [FLAGS.get(level, level) if is_flag else level for level in levels]
    if alike := [text for text, count in Counter(map(str.strip, levels)).items() if count > 1]:
        raise GlassfoldError(
            f"The model tells apart values of column {cells.name!r} that differ only in their type "
            f"or the spaces around them: {listed(alike)}. In a data file they would look the same. "
            "Spell them alike in the training data, and fit the model again."
        )
    has_blanks = share.blank is not None and "" in cells.keys()  # noqa: SIM118
    blank = [""] * ("" not in levels and (has_blanks or not _is_blank_unknown(share)))
    is_new_word = cells.typed is None and "none" not in levels and "None" in cells.texts()
    if is_new_word and matching == "loose" and not _is_blank_unknown(share):
        note(f"In column {cells.name!r}, 'None' was taken as a blank, as pandas reads it.")
        blank.append("None")
    levels += map(text_key, blank)
    names = (*spelt, *blank)
    column = CategoryColumn(cells.name, tuple(levels), is_flag, False, names, matching=matching)
    is_unknown = (column.places(cells) < 0) & ~cells.blank()
    if is_unknown.mean() > 0.5:  # then it is more likely another column
        raise GlassfoldError(
            f"For column {cells.name!r} the model takes one of {listed(spelt, most=4)}, but "
            f"{cells.source} has {cells.example(is_unknown)}. Are the columns in the model's order?"
        )
    allows_blank = bool(np.any(column.places(cells) == column.place_of("")))
    return replace(column.covering(cells), allows_blank=allows_blank)


def _spelling(category: Any) -> str:
    """Return a category as text. A float32 gets only its significant digits, as in a CSV file."""
    is_float = isinstance(category, float | np.floating)
    return plain_number(float(str(category))) if is_float else str(category)


def _matching(share: ColumnEffect, has_lookalikes: bool) -> Matching:
    if not any(isinstance(value, str) for value in share.categories):
        return "loose" if isinstance(share.categories[0], bool | np.bool_) else "number"
    return "exact" if has_lookalikes or share.unseen is not None else "loose"


def _is_blank_unknown(share: ColumnEffect) -> bool:
    """Tell whether the original model rejects a blank cell, or treats it as an unknown category."""
    return share.blank is None or np.array_equal(share.blank, share.unseen)  # type: ignore[arg-type]


def first_output(net: Network) -> Network:
    """Return the network with only its first output, flattened to a vector."""
    if not isinstance(first := next(atoms(net.cod)), Array):
        raise GlassfoldError(
            f"This network gives {net.cod}, and not a prediction for a row. To be imported as a "
            "model of a table, its first output must be an array of numbers."
        )
    if isinstance(net.cod, tuple):
        net = (net >> graph(lambda ys: next(atoms(ys)))).init()
    return net if len(first.shape) == 1 else (net >> flatten()).init()


def fit_outputs_to_target(
    net: Network, target: Target, run: Callable[[Network], Floats]
) -> Network:
    """Adapt an imported network's outputs to the form that glassfold uses for the target.

    That is a logit for each class, or the predicted number minus the constant `target.origin`.
    `run` tries a network on some rows, to tell probabilities from logits.
    """
    count = math.prod(net.cod.shape)  # type: ignore[union-attr]
    if count != target.outputs and (count, target.outputs) != (1, 2):
        raise GlassfoldError(
            f"The network gives {counted(count, 'number')}, but the target is {target.describe()}."
            + " If that is a quantity, give --kind regression." * isinstance(target, Classes)
        )
    if isinstance(target, Quantity):
        return (net >> graph(lambda y: y - target.origin)).init() if target.origin else net
    ys, pair = run(net), graph(lambda logit: concat(logit * 0.0, logit))
    chances = np.column_stack([1 - ys, ys]) if count == 1 else ys
    are_chances = chances.min() >= 0 and np.allclose(chances.sum(1), 1, atol=1e-4)
    logits = _without_final_squash(net) if are_chances else net
    logits = (logits >> pair).init() if count == 1 else logits
    if are_chances and not np.allclose(probabilities(run(logits)), chances, atol=1e-4):
        if count == 1:
            raise GlassfoldError(
                "Cannot tell whether the network's output is a probability or a logit: it stays "
                "between 0 and 1, but the network does not end in a sigmoid. To import the output "
                "as a plain number, give --kind regression."
            )
        logits = (net >> graph(lambda p: activation("log")(p + 1e-30))).init()
    what = "probability" if are_chances else "logit"
    order = f"of {target.labels[1]!r}" if count == 1 else f"of {listed(target.labels)}, in turn"
    note(f"The network's output was taken as the {what} {order}.")
    return logits


def _without_final_squash(net: Network) -> Network:
    """Return the network without the softmax or sigmoid that it ends in, if it does."""
    computing = [
        (p, n) for p, n in nodes(net) if isinstance(n, Primitive) and not isinstance(n, Move)
    ]
    if not computing or computing[-1][1].label not in ("softmax", "sigmoid"):
        return net
    return rewrite(net, lambda path, n: identity(n.dom) if path == computing[-1][0] else n)
