"""Writes down the steps of a proof about a ReLU network, for `glassfold_check` to replay.

The stream is described in the manual's "Certificates of ONNX networks". A *part* there is a
subproblem here, and the network's *units* are the entries of its sites, in another order.
"""

import itertools
import math
import threading
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, final

import numpy as np

from glassfold.flat_graph.graph import FlatGraph
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.verification.bounding.crown import RelaxedGraph
from glassfold.verification.bounding.trace import Lines, Trace
from glassfold.verification.branch_and_bound import Splits, Step
from glassfold.verification.pool import Subproblems

_CLOSE, _STAY = -1, -2


class Bounding(NamedTuple):
    """The bounds of one step, as they are written. If only some of its subproblems were bounded,
    and all of those closed, `leaves` says which. `further` has the splits of its halves that follow
    with no bound in between."""

    content: bytes = b""
    queries: int = 0
    narrows: bool = False
    clips: bool = False
    leaves: Ints | None = None
    further: Sequence[Splits] = ()


def _ints(*values: object) -> bytes:
    return b"".join(np.asarray(each, "<i4").tobytes() for each in values)


def _keys(parts: Subproblems) -> list[tuple[int, int]]:
    return [*zip(parts["row"].tolist(), parts["id"].tolist(), strict=True)]


def _reach(reach: float) -> int:
    return int(reach) if reach < math.inf else -1


@final
class Recorder:
    """`positions` has the place among the graph's sites of each input, and then of each unit."""

    def __init__(self, graph: FlatGraph, positions: Ints, rows: int, clauses: int) -> None:
        self.graph, self.units, self.places = (
            graph,
            positions[graph.inputs :],
            np.argsort(positions),
        )
        self.rows, self.clauses, self.made = rows, clauses, rows
        self.written = 0  # bytes, before they are zipped
        self.parts: dict[tuple[int, int], int] = {}  # by the row and the id of an open subproblem
        self._zipper, self._zipped, self._lock = zlib.compressobj(1), [b""], threading.Lock()

    def checkpoint(self) -> Callable[[], None]:
        """Return a function that forgets whatever is recorded from now on."""
        state = self._zipper.copy(), self._zipped.copy(), self.parts.copy(), self.made

        def undo() -> None:
            self._zipper, self._zipped, self.parts, self.made = state

        return undo

    def bounding(
        self, relaxed: RelaxedGraph, rows: Ints, is_kept: bool, clips: bool = False
    ) -> Bounding:
        """Encode the `trace` of a round of bounds on these rows. If it `is_kept`, they pass their
        boxes on."""
        known, trace = relaxed.known, relaxed.trace
        assert trace is not None
        usual, is_free = known.upper > -known.lower, (known.lower < 0) & (known.upper > 0)
        queries = sum(len(each.clauses) for each in trace.lines)
        return Bounding(self.encode(trace, rows, usual, is_free, is_kept), queries, True, clips)

    def encode(
        self, trace: Trace, rows: Ints, usual: Bools, is_free: Bools, is_kept: bool
    ) -> bytes:
        """Encode a trace whose slopes are the `usual` ones, but where they are marked as free."""
        graph, units, lines = self.graph, self.units, trace.lines
        flags = np.zeros((5, len(rows), graph.site_entries), bool)
        flags[0], flags[1], settings, stream = usual, is_free, list[tuple[int, bool]](), []
        for each in lines:
            flags[2] |= False if each.betas is None else each.betas.any(0)
        for i, site in [*graph.sites.items()][1:]:
            settings.append((_reach(trace.reach), i in trace.slopes))
            if i in trace.ends:
                flags[3:, :, site.entries] = np.split(trace.ends[i], 2, 1)
            if i in trace.slopes:
                stream.append(self._inner_slopes(trace, i, is_free))
        flags = flags.take(units, -1)
        goals = (np.where(x.clauses < 0, -1, rows * self.clauses + x.clauses) for x in lines)
        stream.append(_ints(*goals, *(each.margins for each in lines)))
        for clauses, _, slopes, betas, _ in lines:
            numbers = np.stack([slopes] if betas is None else [slopes, betas], 1).take(units, -1)
            is_given = flags[1 : 1 + numbers.shape[1]] & (clauses[:, None, :, None] >= 0)
            stream.append(numbers[is_given].astype("<f4").tobytes())
        settings.append((_reach(lines[0].reach if lines else math.inf), True))
        kept = np.packbits(np.full(len(rows), is_kept)).tobytes()
        return b"".join([np.packbits(flags).tobytes(), _ints(settings), *stream, kept])

    def _inner_slopes(self, trace: Trace, i: int, is_free: Bools) -> bytes:
        """Return the slopes for each tightened end of a site, in the checker's order of those."""
        own = self.graph.sites[i].entries
        units = self.units[: own.start - self.graph.inputs]  # the earlier ones
        ends, slopes = (np.concatenate(each) for each in zip(*trace.slopes[i], strict=True))
        size, row = own.stop - own.start, np.arange(len(is_free))
        is_real, (is_upper, entries) = trace.ends[i][row, ends], np.divmod(ends, size)
        ranks = self.places[own][entries] + len(self.places) * np.where(is_real, is_upper, 2)
        order = np.argsort(ranks, 0)[: is_real.sum(0).max()]
        is_given = is_real[order, row][..., None] & is_free[:, units]
        return slopes[order, row].take(units, -1)[is_given].astype("<f4").tobytes()

    def _write(
        self, parts: Ints, bounding: Bounding, fates: Ints | int, points: Any = 0, forks: Any = ()
    ) -> None:
        head = len(forks), len(parts), bounding.queries, bounding.narrows, bounding.clips
        content = _ints(head, forks, parts), bounding.content, _ints(np.full(len(parts), fates))
        step = b"".join([*content, np.full(len(parts), points, "<f8").tobytes()])
        with self._lock:
            self._zipped.append(self._zipper.compress(step))
            self.written += len(step)

    def at_roots(self, rows: Ints, bounding: Bounding) -> None:
        """Record a round of bounds on whole boxes."""
        self._write(rows, bounding, _STAY)

    def add(self, step: Step) -> None:
        """Record a step of branch and bound, once its children have their ids."""
        parents, children, splits = step.parents, step.children, step.splits
        assert splits is not None
        keys, roots = _keys(parents), np.flatnonzero(parents["parent"] < 0)
        rows = parents["row"][roots]
        forks = np.column_stack([rows, rows * self.clauses + parents["clause"][roots]])
        self.parts.update(zip((keys[i] for i in roots), self._new(len(roots)), strict=True))
        parts, bounding = np.array([*map(self.parts.pop, keys)]), step.evidence or Bounding()
        places = dict(zip(parents["id"].tolist(), itertools.count()))
        split = np.array([*map(places.get, splits.ids.tolist())], int)
        whole = np.array([*map(places.get, children["parent"].tolist())], int)
        whole = whole[~np.isin(whole, split)]  # those that are bounded again
        fates, points = np.full(len(keys), _CLOSE), np.zeros(len(keys))
        fates[whole], fates[split], points[split] = (
            _STAY,
            self.places[splits.entries],
            splits.points,
        )
        if bounding.leaves is None:
            self._write(parts, bounding, fates, points, forks)
        else:
            fates[bounding.leaves] = _STAY
            self._write(parts, Bounding(), fates, points, forks)
            self._write(parts[bounding.leaves], bounding, _CLOSE)
        # A lower half keeps its parent's number, and the upper halves get new ones, in turn.
        halves = np.append(
            parts[split], np.array(self._new(len(split)), int)[split.argsort().argsort()]
        )
        for at, entries, cuts in (each for each in bounding.further if len(each.ids)):
            self._write(halves[at], Bounding(), self.places[entries], cuts)
            halves = np.hstack([np.delete(halves, at), halves[at], self._new(len(at))])
        numbers = np.append(halves, parts[whole]).tolist()
        self.parts.update(zip(_keys(children), numbers, strict=True))

    def _new(self, count: int) -> range:
        self.made += count
        return range(self.made - count, self.made)

    def finish(self) -> bytes:
        """Close the whole boxes, whose goals are all met or passed on, and return the stream."""
        self._write(np.arange(self.rows), Bounding(), _CLOSE)
        return b"".join([*self._zipped, self._zipper.flush()])


def proving_lines(clauses: Ints, bounds: Floats, is_proved: Bools, slopes: Floats) -> Lines:
    """Return the line of the best margin of each clause that is proved. `bounds` is margins × the
    shape of `clauses`, and the `slopes` have a query for each of its numbers."""
    best = np.nan_to_num(bounds, nan=-np.inf).argmax(0)
    chosen = np.take_along_axis(slopes.reshape(*bounds.shape, -1), best[None, ..., None], 0)[0]
    return Lines(np.where(is_proved, clauses, -1), best, chosen)
