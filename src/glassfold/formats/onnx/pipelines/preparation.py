"""Runs an ONNX file's preprocessing as a black box, to measure what it does to each column."""

from collections.abc import Mapping, Sequence
from typing import Any, final

import numpy as np
import pandas as pd
from onnx import ModelProto, numpy_helper

from glassfold.formats.folding import measure_crossings
from glassfold.formats.onnx.importing.views import UnsupportedGraph
from glassfold.formats.onnx.pipelines.origins import find_origins
from glassfold.formats.onnx.pipelines.parts import Feeds, part_of, runner_of
from glassfold.formats.onnx.runtime import declared_inputs, inputs_of
from glassfold.formats.probing import GRID, find_cuts
from glassfold.formats.shares import ColumnEffect
from glassfold.ndarrays import Floats

_BLANK_TEXTS = "", "nan", "None"  # a tensor of text has no blank, so a file lists one of these
_MOST_PROBES, _MOST_CUTS = 2048, 2**14
_FAR = 2.0**40  # where a line's slope is measured


@final
class OnnxPreparation:
    """The part of a file that acts on one column at a time, and the features that it gives.

    Attributes:
        tensors: The tensors that hold the features, with the column that each entry comes from.
        owners: The column of each feature. A constant one is counted with the first that is read.
    """

    def __init__(self, model: ModelProto) -> None:
        self.inputs, (self.tensors, keys) = inputs_of(model), find_origins(model)
        self.dtypes = [given.dtype for given in self.inputs for _ in range(given.size)]
        self._is_text = [dtype.kind == "O" for dtype in self.dtypes]
        owners = np.concatenate([[], *self.tensors.values()], None).astype(int)
        if owners.max(initial=-1) < 0:
            raise UnsupportedGraph(
                "it has no trees, linear model or network after its preprocessing"
            )
        self.owners = np.where(owners < 0, owners[owners >= 0].min(), owners)
        self._keys = {i: [*dict.fromkeys(keys.get(i, []))] for i in range(len(self.dtypes))}
        # An imputer comes before an encoder, so the last key is one that the encoder takes.
        self._base = [keys.get(i) or ["" if t else 1] for i, t in enumerate(self._is_text)]
        first = part_of(model, declared_inputs(model), [*self.tensors])
        self._run, self._stored = runner_of(first), _stored_numbers(first)

    def blank_as(self, i: int) -> Any:
        if not self._is_text[i]:
            return np.nan
        return next((text for text in _BLANK_TEXTS if text in self._keys[i]), "")

    def feeds(self, given: Mapping[int, Any]) -> Feeds:
        """Return the file's inputs, with these cells in some columns and fixed ones in the rest."""
        rows, places = len(next(iter(given.values()))), iter(range(len(self.dtypes)))

        def column(i: int) -> np.ndarray:
            if i not in given:
                return np.full(rows, self._base[i][-1], self.dtypes[i])
            if self._is_text[i]:
                return np.array(
                    [self.blank_as(i) if pd.isna(v) else str(v) for v in given[i]], object
                )
            numbers = np.asarray(given[i], float)
            if self.dtypes[i].kind == "f":
                return numbers.astype(self.dtypes[i])
            if np.isnan(numbers).any():
                raise ValueError("An input of whole numbers takes no blank.")
            most = np.iinfo(self.dtypes[i]).max // 2
            return numbers.round().clip(-most, most).astype(self.dtypes[i])

        stacks = {i: [column(next(places)) for _ in range(i.size)] for i in self.inputs}
        return {i.name: np.column_stack(s).reshape(-1, *i.shape[1:]) for i, s in stacks.items()}

    def features(self, given: Mapping[int, Any]) -> Floats:
        rows = len(next(iter(given.values())))
        return np.hstack(
            [np.reshape(x, (rows, -1)) for x in self._run(self.feeds(given))], dtype=float
        )

    def _vary(self, i: int, cells: Any) -> Floats:
        """Return the features that come from column i, for each of these cells."""
        return self.features({i: cells})[:, self.owners == i]

    def _if_taken(self, i: int, cell: Any) -> Floats | None:
        try:
            return self._vary(i, [cell])[0]
        except (UnsupportedGraph, ValueError):
            return None

    def effect(
        self, i: int, name: str, numbers: Floats, edges: Sequence[Floats] | None
    ) -> ColumnEffect:
        """Return the features that come from one column, as a function of its cell.

        `numbers` are some of its values. `edges` has the cuts of each feature if only trees read
        them, and the features of a numeric column are then right only as far as those can tell.
        """
        keys, blank = self._keys[i], self._if_taken(i, self.blank_as(i))
        blank = None if edges is None and blank is not None and np.isnan(blank).any() else blank
        effect = ColumnEffect(name, blank=blank, blank_as=self.blank_as(i))
        if self._is_text[i]:
            keys, others = (
                [k for k in keys if k not in _BLANK_TEXTS[:2]],
                ["".join(keys[:64]) + "?"],
            )
        else:
            others = [max(keys) + 1, min(keys) - 1] if keys else []
        unseen = [self._if_taken(i, other) for other in others]
        if keys and (unseen[0] is None or np.array_equal(unseen[0], unseen[-1], equal_nan=True)):  # type: ignore[arg-type]
            return effect._replace(
                categories=tuple(keys), rows=self._vary(i, keys), unseen=unseen[0]
            )
        if self._is_text[i]:
            raise UnsupportedGraph(f"it lists no categories for its column of text, {name!r}")
        numbers = np.unique(numbers[np.abs(numbers) < GRID[-1]])
        probes = np.unique(
            np.r_[GRID, self._stored, keys, numbers[:: len(numbers) // _MOST_PROBES + 1]]
        )
        if edges is None:
            found = self._lines_and_steps(i, name, probes[np.abs(probes) <= _FAR])
        else:
            its_edges = [edges[at] for at in np.flatnonzero(self.owners == i).tolist()]
            found = measure_crossings(lambda xs: self._vary(i, xs), probes, its_edges)
        return effect._replace(slope=found.slope, rows=found.rows, cuts=found.cuts)

    def _lines_and_steps(self, i: int, name: str, probes: Floats) -> ColumnEffect:
        """Measure each of a numeric column's features as a line or a staircase."""
        xs = (
            probes
            if self.dtypes[i].kind == "f"
            else np.unique(probes.round().clip(-(2**29), 2**29))
        )
        ys, at_zero = self._vary(i, xs), self._vary(i, [0.0])
        slope = (ys[-1] - ys[0]) / (xs[-1] - xs[0])
        lines = np.outer(xs, slope)
        is_line = np.all(
            np.abs(lines + at_zero - ys) <= 1e-5 * (np.abs(lines) + np.abs(at_zero) + 1), 0
        )
        is_line &= slope != 0

        def steps(values: Floats) -> Floats:
            return np.where(is_line, at_zero, self._vary(i, values))

        if not np.isfinite(ys).all() or (cuts := find_cuts(steps, xs, _MOST_CUTS)) is None:
            raise UnsupportedGraph(
                f"before a model that is not trees it bends column {name!r}, as a power or a "
                "logarithm does. Give the fitted pipeline itself to gf.import_model"
            )
        return ColumnEffect(name, slope * is_line, rows=steps(np.append(cuts, xs[-1])), cuts=cuts)


def _stored_numbers(model: ModelProto) -> Floats:
    """Return the numbers in a graph, at any of which a step may change."""
    arrays = [numpy_helper.to_array(t) for t in model.graph.initializer]
    numbers = [[*a.floats, a.f, a.i] for node in model.graph.node for a in node.attribute]
    found = np.unique(
        np.concatenate([[0.0], *numbers, *(a for a in arrays if a.dtype != object)], None)
    )
    return found[np.abs(found) < GRID[-1]]
