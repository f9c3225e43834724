"""Writes down the steps of a proof about a ReLU network, for `glassfold_check` to replay.

The stream of steps is described in the manual's page on certificates. A *part* there is a
subproblem here, and the network's *units* are the entries of its sites, in another order.
"""

import math
import threading
import zlib
from typing import final

import numpy as np

from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.verification.bounding.crown import RelaxedGraph
from glassfold.verification.bounding.trace import Lines, Trace
from glassfold.verification.branch_and_bound import Step

_CLOSE, _STAY = -1, -2
Bounding = tuple[tuple[int, int, int], bytes]  # a step's queries, narrows and clips; and the rest
NO_BOUNDING: Bounding = (0, 0, 0), b""


def _ints(*values: object) -> bytes:
    return b"".join(np.asarray(each, "<i4").tobytes() for each in values)


def _reach(reach: float) -> int:
    return int(reach) if reach < math.inf else -1


@final
class Recorder:
    """`positions` has the place among the graph's sites of each input, and then of each unit."""

    def __init__(self, positions: Ints, rows: int, clauses: int) -> None:
        self.positions, self.places = positions, np.argsort(positions)
        self.rows, self.clauses, self.made = rows, clauses, rows
        self.parts: dict[int, int] = {}  # by the id of each open subproblem
        self._zipper, self._zipped, self._lock = zlib.compressobj(1), [b""], threading.Lock()

    def bounding(
        self, relaxed: RelaxedGraph, rows: Ints, is_kept: Bools | bool, clips: bool = False
    ) -> Bounding:
        """Encode the `trace` of a round of bounds on these rows. `is_kept` tells which rows pass
        their boxes on."""
        known, trace = relaxed.known, relaxed.trace
        assert trace is not None
        is_free = (known.lower < 0) & (known.upper > 0)
        return self.encode(
            relaxed, trace, rows, known.upper > -known.lower, is_free, is_kept, clips
        )

    def encode(
        self,
        relaxed: RelaxedGraph,
        trace: Trace,
        rows: Ints,
        usual: Bools,
        is_free: Bools,
        is_kept: Bools | bool,
        clips: bool = False,
        narrows: bool = True,
    ) -> Bounding:
        """Encode a trace whose slopes are the `usual` ones, but where they are marked as free."""
        graph, lines, stream = relaxed.graph, trace.lines, list[bytes]()
        inputs, settings = graph.inputs, list[tuple[int, bool]]()
        units, flags = self.positions[inputs:], np.zeros((5, len(rows), graph.site_entries), bool)
        flags[0], flags[1] = usual, is_free
        for each in lines:
            flags[2] |= False if each.betas is None else each.betas.any(0)
        for i, site in [*graph.sites.items()][1:]:
            settings.append((_reach(trace.reach), i in trace.slopes))
            if i in trace.ends:
                flags[3:, :, site.entries] = np.split(trace.ends[i], 2, 1)
            if i in trace.slopes:
                earlier = units[: site.entries.start - inputs]
                stream.append(self._inner_slopes(trace, i, site.entries, earlier, is_free))
        flags = flags.take(units, -1)
        goals = [
            np.where(each.clauses < 0, -1, rows * self.clauses + each.clauses) for each in lines
        ]
        stream.append(_ints(*goals, *(each.margins for each in lines)))
        for each in lines:
            numbers, is_given = each.slopes.take(units, -1)[:, None], flags[1:2]
            if each.betas is not None:
                numbers, is_given = (
                    np.hstack([numbers, each.betas[:, None][..., units]]),
                    flags[1:3],
                )
            is_real = each.clauses[:, None, :, None] >= 0
            stream.append(numbers[is_given & is_real].astype("<f4").tobytes())
        settings.append((_reach(lines[0].reach if lines else math.inf), True))
        kept = np.packbits(np.broadcast_to(is_kept, len(rows))).tobytes()
        content = b"".join([np.packbits(flags).tobytes(), _ints(settings), *stream, kept])
        return (sum(map(len, goals)), narrows, clips), content

    def _inner_slopes(self, trace: Trace, i: int, own: slice, units: Ints, is_free: Bools) -> bytes:
        """Return the slopes for each tightened end of a site, in the checker's order of those."""
        ends, slopes = (np.concatenate(each) for each in zip(*trace.slopes[i], strict=True))
        size, row = own.stop - own.start, np.arange(len(is_free))
        is_real, (is_upper, entries) = trace.ends[i][row, ends], np.divmod(ends, size)
        ranks = self.places[own][entries] + len(self.places) * np.where(is_real, is_upper, 2)
        order = np.argsort(ranks, 0)[: is_real.sum(0).max()]
        is_given = is_real[order, row][..., None] & is_free[:, units]
        return slopes[order, row].take(units, -1)[is_given].astype("<f4").tobytes()

    def _write(
        self, forks: object, parts: Ints, bounding: Bounding, entries: Ints, points: Floats
    ) -> None:
        head = _ints([np.size(forks) // 2, len(parts), *bounding[0]], forks, parts)
        fates = _ints(entries) + points.astype("<f8").tobytes()
        with self._lock:
            self._zipped.append(self._zipper.compress(head + bounding[1] + fates))

    def at_roots(self, rows: Ints, bounding: Bounding, fate: int = _STAY) -> None:
        """Record a round of bounds on whole boxes."""
        self._write([], rows, bounding, np.full(len(rows), fate), np.zeros(len(rows)))

    def add(self, step: Step) -> None:
        """Record a step of branch and bound, once its children have their ids."""
        parents, children, splits = step.parents, step.children, step.splits
        assert splits is not None
        ids, is_root = parents["id"].tolist(), parents["parent"] < 0
        rows = parents["row"][is_root]
        forks = np.column_stack([rows, rows * self.clauses + parents["clause"][is_root]])
        self.parts.update(zip(parents["id"][is_root].tolist(), self._new(len(rows)), strict=True))
        place, parts = (
            {id_: at for at, id_ in enumerate(ids)},
            np.array([*map(self.parts.pop, ids)]),
        )
        at = np.array([place[parent] for parent in children["parent"].tolist()], int)
        entries, points, count = np.full(len(ids), _CLOSE), np.zeros(len(ids)), len(splits.ids)
        entries[at] = _STAY
        entries[at[:count]], points[at[:count]] = self.places[splits.entries], splits.points
        # A lower half keeps its parent's number, and the upper halves get new ones, in turn.
        numbers = parts[at]
        numbers[count + np.argsort(at[:count])] = self._new(count)
        self.parts.update(zip(children["id"].tolist(), numbers.tolist(), strict=True))
        self._write(forks, parts, step.evidence or NO_BOUNDING, entries, points)

    def _new(self, count: int) -> range:
        self.made += count
        return range(self.made - count, self.made)

    def finish(self) -> bytes:
        """Close the whole boxes, whose goals are all met or passed on, and return the stream."""
        self.at_roots(np.arange(self.rows), NO_BOUNDING, _CLOSE)
        return b"".join([*self._zipped, self._zipper.flush()])


def proving_lines(clauses: Ints, bounds: Floats, is_proved: Bools, slopes: Floats) -> Lines:
    """Return the line of the best margin of each clause that is proved. `bounds` is margins × the
    shape of `clauses`, and the `slopes` have a query for each of its numbers."""
    best = np.nan_to_num(bounds, nan=-np.inf).argmax(0)
    chosen = np.take_along_axis(slopes.reshape(*bounds.shape, -1), best[None, ..., None], 0)[0]
    return Lines(np.where(is_proved, clauses, -1), best, chosen)
