"""Replays a proof by branch and bound, whose steps are one compressed stream of numbers.

A *goal* says that in every run from some box of inputs, one of a few *margins* `a · output + c` is
above 0. A *part* is a set of runs, with the goals that are still open in it. At first each box is
a part. No step loses a run in which an open goal fails, so the goals hold if no part is left.
"""

import zlib
from typing import Any, NamedTuple

import numpy as np

from glassfold_check.onnx_proofs.bounds import Bounds
from glassfold_check.onnx_proofs.layers import Array, Network
from glassfold_check.reading import Rejected, require

CLOSE, STAY = -1, -2  # what becomes of a part that is not split
_MOST_BYTES, _MOST_AT_ONCE, _IN_CACHE = 2**31, 2**24, 2**19
_CLIPS = 3


class Goals(NamedTuple):
    """Goal number `box · clauses + clause` has the margins `coefficients[clause]`, with the
    constants `constants[box, clause]`. A constant of −∞ stands for no margin."""

    boxes: Array  # 2 × boxes × inputs
    coefficients: Array  # clauses × margins × outputs
    constants: Array  # boxes × clauses × margins
    allows_ties: bool  # whether a margin need only reach 0


class OpenPart(NamedTuple):
    goals: frozenset[int]
    known: Array  # as in `Bounds`, for one row. Several parts may share it
    cuts: tuple[tuple[int, int, float], ...] = ()  # further ends: 0 or 1, an entry, a number
    sharers: int = 1

    @property
    def bytes(self) -> int:
        return self.known.nbytes // self.sharers + 64 * (8 + len(self.cuts) + len(self.goals))


class _Stream:
    """Unzips only as much as is read, so a small file cannot fill the memory."""

    def __init__(self, zipped: bytes) -> None:
        self.zipped, self.unzipper, self.unread = memoryview(zipped), zlib.decompressobj(), b""

    def read(self, dtype: str, *shape: int) -> Array:
        count = int(np.prod(shape, dtype=object))
        require(min(shape) >= 0 and count <= _MOST_AT_ONCE, "it is too large")
        pieces, wanted = [], count * np.dtype(dtype).itemsize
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

    def bits(self, *shape: int) -> Array:
        count = int(np.prod(shape, dtype=object))
        return (
            np.unpackbits(self.read("u1", (count + 7) // 8), count=count).view(bool).reshape(shape)
        )

    def fill(self, usual: Array, is_given: Array, least: float, most: float) -> Array:
        """Return `usual`, with numbers from the stream in the places that are marked."""
        values = np.array(np.broadcast_to(usual, is_given.shape), float)
        values[is_given] = given = self.read("<f4", int(is_given.sum()))
        require(np.all((least <= given) & (given <= most)), "a slope or a multiplier is not valid")
        return values


class Replay:
    def __init__(self, net: Network, goals: Goals, steps: bytes) -> None:
        self.net, self.goals, self.stream = net, goals, _Stream(steps)
        self.parts: dict[int, OpenPart] = {}
        self.made = self.bytes = self.closed = 0
        clauses, unknown = len(goals.coefficients), np.full((2, net.units), [[-np.inf], [np.inf]])
        for i, box in enumerate(goals.boxes.swapaxes(0, 1)):
            own = frozenset(range(i * clauses, (i + 1) * clauses))
            self._put(OpenPart(own, np.hstack([box, unknown])))

    def run(self) -> None:
        number = 0
        while self.parts:
            number += 1
            try:
                self._step()
            except Rejected as error:
                raise Rejected(f"step {number:,} of the proof fails: {error}") from None

    def _put(self, part: OpenPart, number: int | None = None) -> None:
        self.parts[self.made if number is None else number] = part
        self.made, self.bytes = self.made + (number is None), self.bytes + part.bytes
        require(self.bytes <= _MOST_BYTES, "too many parts are open at once")

    def _take(self, number: int) -> OpenPart:
        require(number in self.parts, f"there is no open part {number}")
        self.bytes -= self.parts[number].bytes
        return self.parts.pop(number)

    def _step(self) -> None:
        read, net = self.stream.read, self.net
        forks, rows, queries, narrows, clips = read("<i4", 5).tolist()
        require(rows > 0 <= queries, "it has no parts")
        for number, goal in read("<i4", forks, 2).tolist():  # one goal gets a part of its own
            part = self._take(number)
            self._put(part._replace(goals=part.goals - {goal}), number)
            self._put(part._replace(goals=part.goals & {goal}))
        numbers = read("<i4", rows).tolist()
        parts, least = [*map(self._take, numbers)], np.full(rows, -np.inf)
        if queries or narrows:
            require(rows * net.entries <= _MOST_AT_ONCE, "it is too large")
            parts, least = self._bound(parts, queries, bool(narrows), bool(clips))
        fates = numbers, parts, read("<i4", rows).tolist(), read("<f8", rows).tolist(), least
        for number, part, entry, point, bound in zip(*fates, strict=True):
            if entry == CLOSE:
                reached = f", where the bound is only {bound:.6g}" * bool(bound > -np.inf)
                require(not part.goals, f"part {number} is left open{reached}")
                self.closed += 1
            elif entry == STAY:
                self._put(part, number)
            else:
                is_valid = 0 <= entry < net.inputs + net.units and abs(point) < 1e100
                require(is_valid, f"part {number} is split at no value of the network")
                part = part._replace(sharers=min(2 * part.sharers, 2**30))
                self._put(part._replace(cuts=(*part.cuts, (1, entry, point))), number)
                self._put(part._replace(cuts=(*part.cuts, (0, entry, point))))

    def _bound(
        self, parts: list[OpenPart], queries: int, narrows: bool, clips: bool
    ) -> tuple[list[OpenPart], Array]:
        """Return the parts, narrowed and without the goals that are met, and their best bounds."""
        net, stream, rows = self.net, self.stream, len(parts)
        known = np.stack([part.known for part in parts], 1)
        for row, part in enumerate(parts):
            for end, entry, point in part.cuts:
                known[end, row, entry] = (max, min)[end](known[end, row, entry], point)
        usual, is_free, has_beta, *_ = flags = stream.bits(5, rows, net.units)
        *inner, (reach, _) = stream.read("<i4", len(net.units_of) + 1, 2).tolist()
        # Rows that are alike in all are narrowed as one, which only saves time.
        firsts, has_slopes = dict[object, int](), any(given for _, given in inner)
        keys = (known[:, row].tobytes() + flags[:, row].tobytes() for row in range(rows))
        alike = [firsts.setdefault(row if has_slopes else key, row) for row, key in enumerate(keys)]
        if len(firsts) < rows:
            own = [*firsts.values()]
            shared = self._narrowed(known[:, own], flags[:, own], inner, narrows)
            bounds = Bounds(net, shared.known[:, np.searchsorted(own, alike)], net.dtype)
            bounds.is_empty |= shared.is_empty[np.searchsorted(own, alike)]
            list(bounds.forward(narrows))
        else:
            bounds = self._narrowed(known, flags, inner, narrows)
        known, usual = bounds.known, usual.astype(float)
        goals, margins = stream.read("<i4", 2, queries, rows)
        met, least, lines = [set[int]() for _ in parts], np.full(rows, -np.inf), []
        only = [min(part.goals) if len(part.goals) == 1 else -2 for part in parts]
        for piece in self._pieces(queries, rows):
            goal, slopes, betas = goals[piece], [], []
            for is_real in goal[..., None] >= 0:
                slopes.append(stream.fill(usual, is_free & is_real, 0, 1))
                if has_beta.any():
                    betas.append(stream.fill(0 * usual, has_beta & is_real, -1e38, 1e38))
            hints = np.array(slopes), np.array(betas) if betas else None, reach
            b, c, bound, is_met = self._margins(bounds, goal, margins[piece], *hints)
            least = np.maximum(least, bound.max(0))
            for query, row in np.argwhere(is_met).tolist():
                met[row].add(int(goal[query, row]))
            if clips:  # a line cuts a part only if it settles the one goal that is open there
                lines.append((b, np.where(goal == only, c, -np.inf)))
                require(len(lines) * b.size <= _MOST_AT_ONCE, "it is too large")
        if lines:
            _clip(bounds, *map(np.concatenate, zip(*lines, strict=True)))
        is_kept, narrowed = stream.bits(rows), []
        for row, part in enumerate(parts):
            left = frozenset[int]() if bounds.is_empty[row] else part.goals - met[row]
            new = (
                OpenPart(left, known[:, row].copy()) if is_kept[row] else part._replace(goals=left)
            )
            narrowed.append(new)
        return narrowed, least

    def _narrowed(self, known: Array, flags: Array, settings: Any, narrows: bool) -> Bounds:
        net, (usual, is_free, _, *ends) = self.net, flags
        bounds, by_layer = (
            Bounds(net, known, net.dtype),
            dict(zip(net.units_of, settings, strict=True)),
        )
        for i in bounds.forward(narrows):
            units, (reach, has_slopes) = net.units_of[i], by_layer[i]
            is_given = is_free & (np.arange(net.units) < units.start) if has_slopes else None
            if (is_chosen := np.hstack([end[:, units] for end in ends])).any():
                self._tighten(bounds, i, is_chosen, usual.astype(float), is_given, reach)
        return bounds

    def _pieces(self, queries: int, rows: int) -> list[slice]:
        most = max(1, _IN_CACHE // (rows * self.net.entries))
        return [slice(first, first + most) for first in range(0, queries, most)]

    def _tighten(
        self, bounds: Bounds, i: int, is_chosen: Array, usual: Array, is_given: Any, reach: int
    ) -> None:
        """Narrow a layer's box, by a backward pass for each end that is chosen. The lower ends of
        a row come first. An upper end is the negated lower end of the negated entry."""
        rows, size, count = len(is_chosen), self.net.layers[i].size, int(is_chosen.sum(1).max())
        ends, row = np.full(is_chosen.shape, -np.inf), np.arange(rows)
        chosen = np.argsort(~is_chosen, 1, "stable")[:, :count].T
        for some in (chosen[piece] for piece in self._pieces(count, rows)):
            a, is_real, slopes = (
                np.zeros((len(some), rows, size)),
                is_chosen[row, some],
                usual[None],
            )
            a[np.arange(len(some))[:, None], row, some % size] = np.where(some < size, 1, -1)
            if is_given is not None:
                slopes = self.stream.fill(usual, is_given & is_real[..., None], 0, 1)
            least = bounds.lowest(*bounds.backward(i, a, slopes, None, reach))
            ends[row, some] = np.where(is_real, least, -np.inf)
        bounds.narrow(i, ends[:, :size], -ends[:, size:])

    def _margins(
        self, bounds: Bounds, goal: Array, margin: Array, *hints: Any
    ) -> tuple[Array, ...]:
        """Return a line `b · input + c` below each margin, a lower bound on the margin, and whether
        that meets its goal."""
        goals, last = self.goals, len(self.net.layers) - 1
        box, clause = np.divmod(np.maximum(goal, 0), len(goals.coefficients))
        a = goals.coefficients[clause, margin]
        constant = np.where(goal >= 0, goals.constants[box, clause, margin], -np.inf)
        b, c = bounds.backward(last, a, *hints)
        c += constant - bounds.slack * (abs(c) + abs(constant))
        least = np.maximum(bounds.lowest(b, c), bounds.least(last, a) + constant)
        # One output with the coefficient ±1 is compared with the constant exactly.
        is_plain = (np.count_nonzero(a, -1) == 1) & (abs(a).sum(-1) == 1)
        plain = np.vecdot(a, np.where(a > 0, *bounds.boxes[last])) + constant
        is_met = (least > 1e-200) | (
            is_plain & ((plain >= 0) if goals.allows_ties else (plain > 0))
        )
        return b, c, least, is_met & (least < np.inf)


def _clip(bounds: Bounds, b: Array, c: Array) -> None:
    """Cut off each box's inputs at which one of the lines `b · input + c` is above 0. A line is
    least at a corner, and rises by |b| for each unit that an input moves from there."""
    for _ in range(_CLIPS):
        least, (lower, upper) = bounds.lowest(b, c), bounds.boxes[0]
        bounds.is_empty |= (least > 0).any(0)
        reach = abs(least)[..., None] / abs(b) * (1 + 1e-12) + 1e-15 * np.maximum(-lower, upper)
        reach = np.where(reach < np.inf, reach + 1e-300, np.inf)
        ends = np.where(b < 0, upper - reach, -np.inf), np.where(b > 0, lower + reach, np.inf)
        bounds.narrow(0, ends[0].max(0), ends[1].min(0))
