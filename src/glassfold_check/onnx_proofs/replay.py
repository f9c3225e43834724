"""Replays a proof by branch and bound, whose steps are one compressed stream of numbers.

A part here also has the goals that are still open in it. At first each box is a part. No step loses
a run in which an open goal fails, so the goals hold if no part is left.
"""

import math
import zlib
from collections import Counter
from typing import NamedTuple, cast

import numpy as np

from glassfold_check.kernel.graph import Planes
from glassfold_check.kernel.intervals import OWN_ERROR, TINY, Bools, Box, Floats, Ints
from glassfold_check.kernel.parts import BackwardPass
from glassfold_check.kernel.trees import DEEPEST, start
from glassfold_check.onnx_proofs.goals import Goals
from glassfold_check.onnx_proofs.network import Network
from glassfold_check.reading import Allowance, Rejected, require

CLOSE, STAY = -1, -2  # what becomes of a part that is not split
MOST_GROWTH, SMALL_STREAM = 16, 2**16  # a stream may unzip so many times, and so many bytes more
_MOST_BYTES, _MOST_AT_ONCE, _MOST_ROWS, _IN_CACHE = 2**29, 2**23, 2**18, 2**19
_CLIPS = 3


class _Stream:
    """Unzips only as much as is read, so a small file cannot fill the memory."""

    def __init__(self, zipped: bytes) -> None:
        self.zipped, self.unzipper, self.unread = memoryview(zipped), zlib.decompressobj(), b""
        most = MOST_GROWTH * len(zipped) + SMALL_STREAM
        self.room = Allowance(most, f"it unzips to over {MOST_GROWTH} times its size")

    def read(self, dtype: str, *shape: int) -> np.ndarray:
        require(min(shape) >= 0 and math.prod(shape) <= _MOST_AT_ONCE, "it is too large")
        pieces, wanted = [], math.prod(shape) * np.dtype(dtype).itemsize
        self.room.spend(wanted)
        while wanted:
            if not self.unread:
                self.unread, self.zipped = bytes(self.zipped[: 2**14]), self.zipped[2**14 :]
            try:
                pieces.append(self.unzipper.decompress(self.unread, wanted))
            except zlib.error:
                raise Rejected("it is damaged") from None
            require(pieces[-1] or (self.unread and not self.unzipper.eof), "the proof ends early")
            self.unread, wanted = self.unzipper.unconsumed_tail, wanted - len(pieces[-1])
        return np.frombuffer(b"".join(pieces), dtype).reshape(shape)

    def bits(self, *shape: int) -> Bools:
        count = math.prod(shape)
        return np.unpackbits(self.read("u1", -(-count // 8)), count=count).view(bool).reshape(shape)

    def fill(self, usual: Floats, is_given: Bools, least: float, most: float) -> Floats:
        """Return `usual`, with numbers from the stream in the places that are marked."""
        values = np.array(np.broadcast_to(usual, is_given.shape), float)
        values[is_given] = given = self.read("<f4", int(is_given.sum()))
        require(np.all((least <= given) & (given <= most)), "a slope or a multiplier is not valid")
        return values


class OpenPart(NamedTuple):
    """A part that waits for a step."""

    goals: frozenset[int]
    ends: Floats  # 2 × the first entries: the lower and the upper. Several parts may share them
    cuts: tuple[tuple[int, int, float], ...] = ()  # further ends: 0 or 1, an entry, a number


class _OpenParts:
    """The parts that wait, by their numbers, in a bounded amount of memory."""

    def __init__(self) -> None:
        self.parts, self.made = dict[int, OpenPart](), 0
        self.room = Allowance(_MOST_BYTES, "too many parts are open at once")
        self.holders = Counter[int]()  # of each array of ends

    def _bytes(self, part: OpenPart) -> int:
        ends = 0 if id(part.ends) in self.holders else part.ends.nbytes
        return ends + 64 * (8 + len(part.cuts) + len(part.goals))

    def put(self, part: OpenPart, number: int | None = None) -> None:
        """Without a `number`, the part takes the next one."""
        self.room.spend(self._bytes(part))
        self.holders[id(part.ends)] += 1
        self.parts[self.made if number is None else number] = part
        self.made += number is None

    def take(self, number: int) -> OpenPart:
        require(number in self.parts, f"there is no open part {number}")
        part = self.parts.pop(number)
        self.holders[id(part.ends)] -= 1
        if not self.holders[id(part.ends)]:
            del self.holders[id(part.ends)]
        self.room.spend(-self._bytes(part))
        return part


def replay_steps(net: Network, goals: Goals, steps: bytes) -> int:
    """Check that some steps prove every goal. Return how many parts they close."""
    stream, waiting, clauses = _Stream(steps), _OpenParts(), len(goals.coefficients)
    for i, box in enumerate(goals.boxes.swapaxes(0, 1)):
        waiting.put(OpenPart(frozenset(range(i * clauses, (i + 1) * clauses)), box))
    number = 0
    while waiting.parts:
        number += 1
        try:
            _step(net, goals, stream, waiting)
        except Rejected as error:
            raise Rejected(f"step {number:,} of the proof fails: {error}") from None
    return waiting.made


def _step(net: Network, goals: Goals, stream: _Stream, waiting: _OpenParts) -> None:
    forks, rows, queries, narrows, clips = stream.read("<i4", 5).tolist()
    require(rows > 0 <= queries, "it has no parts")
    require(max(forks, rows) <= _MOST_ROWS, "it is too large")
    for number, goal in stream.read("<i4", forks, 2).tolist():  # one goal gets a part of its own
        part = waiting.take(number)
        waiting.put(part._replace(goals=part.goals - {goal}), number)
        waiting.put(part._replace(goals=part.goals & {goal}))
    numbers = stream.read("<i4", rows).tolist()
    parts, least = [*map(waiting.take, numbers)], np.full(rows, -np.inf)
    if queries or narrows:
        bounds = _Bounds(net, stream, parts, bool(narrows))
        left, least = bounds.open_goals(goals, [part.goals for part in parts], queries, bool(clips))
        for row, is_kept in enumerate(stream.bits(rows)):
            parts[row] = bounds.part(row) if is_kept and left[row] else parts[row]
            parts[row] = parts[row]._replace(goals=left[row])
    fates = stream.read("<i4", rows).tolist(), stream.read("<f8", rows).tolist()
    for number, part, entry, point, bound in zip(numbers, parts, *fates, least, strict=True):
        if entry == CLOSE:
            reached = f", where the bound is only {bound:.6g}" * bool(bound > -np.inf)
            require(not part.goals, f"part {number} is left open{reached}")
        elif entry == STAY:
            waiting.put(part, number)
        else:
            is_valid = 0 <= entry < len(net.entries) and abs(point) < 1e100
            require(is_valid, f"part {number} is split at no value of the network")
            require(len(part.cuts) < DEEPEST, f"part {number} is split too often")
            waiting.put(part._replace(cuts=(*part.cuts, (1, entry, point))), number)
            waiting.put(part._replace(cuts=(*part.cuts, (0, entry, point))))


class _Bounds:
    """The bounds of one step. Making them narrows its parts, with the hints that it reads. A hint
    for some queries is read as queries × rows × units."""

    def __init__(self, net: Network, stream: _Stream, given: list[OpenPart], narrows: bool) -> None:
        self.net, self.stream, rows = net, stream, len(given)
        require(rows * len(net.graph) <= _MOST_AT_ONCE, "it is too large")
        self.at_once = max(1, _IN_CACHE // (rows * len(net.graph)))  # queries
        ends = np.full((2, rows, len(net.entries)), [[[-np.inf]], [[np.inf]]])
        for row, part in enumerate(given):
            ends[:, row, : part.ends.shape[1]] = part.ends
            for end, entry, point in part.cuts:
                ends[end, row, entry] = (max, min)[end](ends[end, row, entry], point)
        self.parts = parts = start(net.graph, Box(*ends[..., : net.inputs]), np.arange(rows))
        parts.box.lower[:, net.entries], parts.box.upper[:, net.entries] = ends
        flags = stream.bits(5, rows, len(net.entries) - net.inputs)
        self.usual, self.is_free, self.has_multiplier = 1.0 * flags[0], flags[1], flags[2]
        *inner, (self.reach, _) = stream.read("<i4", len(net.units_of) + 1, 2).tolist()
        settings, self._planes = dict(zip(net.units_of, inner, strict=True)), dict[int, Planes]()
        for i in range(1, len(net.graph.nodes)):
            parts.compute(i)
            if units := net.units_of.get(i):
                if not narrows:
                    box = parts.box[:, net.graph.span(i)]
                    box.lower[:], box.upper[:] = ends[..., net.inputs :][..., units]
                if (is_chosen := np.hstack([*flags[3:, :, units]])).any():
                    self._tighten(i, is_chosen, *settings[i])
                    parts.compute(i)  # a smaller sum rounds less
        self.is_open = parts.are_open()

    def part(self, row: int) -> OpenPart:
        box = self.parts.box[row, self.net.entries]
        return OpenPart(frozenset(), np.array([box.lower, box.upper]))

    def _backward(self, ids: Ints, a: Floats, slopes: Floats, reach: int) -> BackwardPass:
        """Bound `a · values` from below. Past `reach` layers of ReLUs, intervals stand in."""

        def planes_of(i: int) -> Planes | None:
            nonlocal reach
            if i not in self.net.sources or not reach:
                return None
            reach -= 1
            if i not in self._planes:  # its lower plane's offset then holds for any slope
                self._planes[i] = cast(Planes, self.parts.planes(i, np.ones((1, 1))))
            own = slopes[..., self.net.units_of[self.net.sources[i]]]
            return self._planes[i]._replace(below=[own.swapaxes(0, 1)])

        return self.parts.backward(self.net.graph.route(ids), a.swapaxes(0, 1), None, planes_of)

    def _tighten(self, i: int, is_chosen: Bools, reach: int, has_slopes: int) -> None:
        """Narrow a layer by a backward pass for each end that is chosen. The lower ends of a row
        come first. An upper end is the negated lower end of the negated unit."""
        span, size, rows = self.net.graph.span(i), is_chosen.shape[1] // 2, self.parts.tags
        is_given = self.is_free & (np.arange(self.is_free.shape[1]) < self.net.units_of[i].start)
        chosen = np.argsort(~is_chosen, 1, "stable")[:, : is_chosen.sum(1).max()].T
        ends = np.full(is_chosen.shape, -np.inf)
        for some in np.split(chosen, range(self.at_once, len(chosen), self.at_once)):
            a, slopes = np.zeros((len(rows), len(some), size)), self.usual[None]
            a[rows, np.arange(len(some))[:, None], some % size] = np.where(some < size, 1, -1)
            if has_slopes:
                slopes = self.stream.fill(slopes, is_given & is_chosen[rows, some, None], 0, 1)
            least = _least(self._backward(np.r_[span], a.swapaxes(0, 1), slopes, reach))
            ends[rows, some] = np.where(is_chosen[rows, some], least, -np.inf)
        box = self.parts.box[:, span]
        np.maximum(box.lower, ends[:, :size], out=box.lower)
        np.minimum(box.upper, -ends[:, size:], out=box.upper)

    def open_goals(
        self, goals: Goals, given: list[frozenset[int]], queries: int, clips: bool
    ) -> tuple[list[frozenset[int]], Floats]:
        """Bound the margins that the step asks for. Return which of each row's goals stay open,
        and the row's best bound."""
        asked, margins = self.stream.read("<i4", 2, queries, len(given))
        require(not clips or asked.size * self.net.inputs <= _MOST_AT_ONCE, "it is too large")
        only = [min(each) if len(each) == 1 else -1 for each in given]
        met, best, lines = [set[int]() for _ in given], np.full(len(given), -np.inf), []
        for first in range(0, queries, self.at_once):
            goal, margin = (each[first : first + self.at_once] for each in (asked, margins))
            a, constants = goals.margins(goal, margin)
            slopes, least = self._margins(a, constants, goal >= 0)
            best = np.maximum(best, least.max(0))
            is_met = (least > 0) | self._meets(a, constants, goals.allows_ties)
            for query, row in np.argwhere(is_met).tolist():
                met[row].add(int(goal[query, row]))
            if clips:  # a line cuts a part only if it settles the one goal that is open there
                lines.append((slopes, np.where(goal == only, least, -np.inf)))
        if lines:
            self.is_open &= _clip(self.parts.inputs, *map(np.concatenate, zip(*lines, strict=True)))
        each = zip(given, met, self.is_open, strict=True)
        return [before - now if is_open else frozenset() for before, now, is_open in each], best

    def _margins(self, a: Floats, constants: Floats, is_asked: Bools) -> tuple[Floats, Floats]:
        """Bound each margin from below by a line in the inputs. Return its slopes, and its least
        value. A multiplier adds a multiple of a unit, less the most that its interval allows."""
        net, parts, slopes, multipliers = self.net, self.parts, [], []
        is_used = self.has_multiplier.any(0)
        for in_query in is_asked[..., None]:
            slopes.append(self.stream.fill(self.usual, self.is_free & in_query, 0, 1))
            is_given = self.has_multiplier[:, is_used] & in_query
            multipliers.append(self.stream.fill(np.zeros(1), is_given, -1e38, 1e38))
        ids = np.append(net.output_ids, net.entries[net.inputs :][is_used])
        a = np.concatenate([a, multipliers], 2)
        found = self._backward(ids, a, np.array(slopes), self.reach)
        own = parts.least_in_box(ids[net.outputs :], -a[..., net.outputs :].swapaxes(0, 1))
        sizes = np.vecdot(abs(a), parts.box[:, ids].size) + abs(constants)
        found.bound.constant += own + (constants - net.graph.slack * sizes).T
        none = np.zeros((len(parts), len(a), net.inputs))
        return found.coefficients.get(0, none)[..., : net.inputs].swapaxes(0, 1), _least(found)

    def _meets(self, a: Floats, constants: Floats, allows_ties: bool) -> Bools:
        """Tell which margins the outputs' intervals settle. That is exact for one output with the
        coefficient ±1, so then a tie may do."""
        box = self.parts.box[:, self.net.output_ids]
        terms = a * np.where(a > 0, box.lower, box.upper)
        least, is_exact = terms.sum(2) + constants, np.count_nonzero(a, 2) == 1
        is_exact &= abs(a).sum(2) == 1
        error = self.net.graph.slack * (abs(terms).sum(2) + abs(constants)) + TINY
        return np.where(is_exact, (least >= 0) if allows_ties else (least > 0), least > error)


def _least(found: BackwardPass) -> Floats:
    """Return a pass's bounds as queries × rows. One that has overflowed is no bound."""
    return np.where(np.isfinite(found.bound.constant), found.bound.constant, -np.inf).T


def _clip(box: Box, slopes: Floats, least: Floats) -> Bools:
    """Cut off each box's inputs at which some line is above 0, and tell which boxes have any left.
    A line is `least` at a corner, and rises by its slope's size as each input moves from there."""
    before, rates = box.mapped(np.copy), abs(slopes)
    for _ in range(_CLIPS):
        moves = np.where(slopes > 0, box.lower - before.lower, before.upper - box.upper)
        room = -least - np.vecdot(rates, moves) * (1 - 1e-9)
        reach = room[..., None] / rates * (1 + OWN_ERROR) + OWN_ERROR * before.size + TINY
        reach = np.where(np.isfinite(reach), reach, np.inf)
        lower = np.where(slopes < 0, box.upper - reach, -np.inf).max(0)
        upper = np.where(slopes > 0, box.lower + reach, np.inf).min(0)
        np.maximum(box.lower, lower, out=box.lower)
        np.minimum(box.upper, upper, out=box.upper)
    return np.asarray((box.lower <= box.upper).all(1))
