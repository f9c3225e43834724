"""The domain of a proof: the values that each input variable may take.

A point has one coordinate for each variable. A *part* of the domain is all its points in some box.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, final

import numpy as np
from numpy.typing import ArrayLike

from glassfold.flat_graph.boxes import Box
from glassfold.ndarrays import Bools, Floats, Ints

ABSENT = 2.0**1000  # the coordinate of a missing number, which lies past all others
_CONTINUUM = 1000  # the values that an unbroken interval counts as, in a share of the domain


class Variable(NamedTuple):
    """The values that one variable may take, as sorted intervals. Each category of a categorical
    variable is an interval of zero width."""

    starts: Floats
    stops: Floats
    is_whole: bool = False  # whether an interval that has a width holds only whole numbers

    @staticmethod
    def span(low: float, high: float, is_whole: bool = False) -> "Variable":
        return Variable(np.array([low], float), np.array([high], float), is_whole)

    @staticmethod
    def among(values: ArrayLike) -> "Variable":
        distinct = np.unique(np.asarray(values, float))
        return Variable(distinct, distinct)

    @property
    def is_empty(self) -> bool:
        return not len(self.starts)

    @property
    def ends(self) -> Floats:
        return np.union1d(self.starts, self.stops)

    @property
    def has_spans(self) -> bool:
        return bool(np.any(self.starts < self.stops))

    def holds(self, values: Floats) -> Bools:
        """Tell which values lie in one of the variable's intervals. A fraction may pass even if the
        variable is an integer."""
        return values <= np.append(-np.inf, self.stops)[self.starts.searchsorted(values, "right")]

    def contains(self, values: Floats) -> Bools:
        """Tell which of these values the variable may take. Unlike `holds`, this rejects fractions
        if the variable is an integer."""
        is_allowed = (not self.is_whole) | (values % 1 == 0) | np.isin(values, self.starts)
        return self.holds(values) & is_allowed

    def between(self, low: float, high: float) -> "Variable":
        starts, stops = np.maximum(self.starts, low), np.minimum(self.stops, high)
        is_rounded = self.is_whole & (self.starts < self.stops)
        starts, stops = (
            np.ceil(starts, starts, where=is_rounded),
            np.floor(stops, stops, where=is_rounded),
        )
        return Variable(starts[starts <= stops], stops[starts <= stops], self.is_whole)

    def joined(self, *others: "Variable") -> "Variable":
        """Return the union of variables whose intervals are disjoint or identical."""
        both = np.vstack([np.column_stack(each[:2]) for each in (self, *others)])
        starts, stops = np.unique(both, axis=0).T
        return Variable(starts, stops, self.is_whole)

    def including(self, value: float) -> "Variable":
        if not self.between(value, value).is_empty:
            return self
        return self.between(-np.inf, value).joined(
            Variable.among([value]), self.between(value, np.inf)
        )

    def covering(self, values: Floats) -> "Variable":
        """Return a variable that allows all these values. It allows the whole range from the least
        to the greatest if `self` has an interval of nonzero width, and otherwise only the values
        given."""
        present = values[values != ABSENT]
        if not self.has_spans or not len(present):
            return Variable.among(values)
        absent = Variable.among(values[values == ABSENT])
        return Variable.span(present.min(), present.max()).joined(absent)


class Tie(NamedTuple):
    """A constraint that one input variable is a function of others (its `parents`), as a month is
    of a date.

    Bounds ignore the constraint until each parent's range is at most `reach` wide. Over such a
    range the function must not decrease, except to wrap around once, as from December to January.
    """

    variable: int
    parents: tuple[int, ...]
    function: Callable[..., Floats]
    reach: float = 0.0


def to_keys(variables: Ints, coordinates: Floats) -> np.ndarray:
    """Pack (variable, coordinate) into complex numbers. These sort by their real part first, so one
    binary search serves all variables."""
    keys = np.empty(coordinates.shape, complex)
    keys.real, keys.imag = variables, coordinates
    return keys


class _Intervals(NamedTuple):
    """The intervals of all the variables, concatenated."""

    owners: Ints
    starts: Floats
    stops: Floats
    is_whole: Bools
    scales: Floats  # ranks for each unit
    before: Floats  # the rank of the start, within its variable


@final
@dataclass(frozen=True, eq=False)
class Domain:
    variables: tuple[Variable, ...]
    ties: tuple[Tie, ...] = ()

    def __len__(self) -> int:
        return len(self.variables)

    @cached_property
    def _intervals(self) -> _Intervals:
        def columns(i: int, variable: Variable) -> _Intervals:
            widths = variable.stops - variable.starts
            is_whole = variable.is_whole & (widths > 0)
            scales = np.where(is_whole | (widths == 0), 1, _CONTINUUM / (widths + (widths == 0)))
            before = np.cumsum(np.append(0, widths * scales + 1))[:-1]
            return _Intervals(np.full(len(widths), i), *variable[:2], is_whole, scales, before)

        each = (columns(i, variable) for i, variable in enumerate(self.variables))
        return _Intervals(*map(np.concatenate, zip(*each, strict=True)))

    @cached_property
    def _keys(self) -> list[np.ndarray]:
        ivs = self._intervals
        return [to_keys(ivs.owners, a) for a in (ivs.starts, ivs.stops, ivs.before)]

    @cached_property
    def is_tied(self) -> Bools:
        return np.isin(np.arange(len(self)), [tie.variable for tie in self.ties])

    @cached_property
    def is_whole(self) -> Bools:
        return np.array([each.is_whole for each in self.variables])

    @cached_property
    def sets(self) -> dict[int, Ints]:
        """The allowed values of each integer variable whose values have gaps, by variable index."""
        whole = ((i, self.variables[i]) for i in np.flatnonzero(self.is_whole).tolist())
        return {i: each.starts.astype(int) for i, each in whole if len(each.starts) > 1}

    @cached_property
    def _whole_part(self) -> "Domain":
        return Domain(tuple(each for each in self.variables if each.is_whole))

    def round_inward(self, box: Box) -> Box:
        """Shrink the box so that each integer variable's bounds are values that it may take."""
        if not self.is_whole.any():
            return box
        lower = box.lower.copy()
        lower[:, self.is_whole] = self._whole_part._up(lower[:, self.is_whole])
        return Box(lower, self.round_down(box.upper))

    def round_down(self, points: Floats) -> Floats:
        """Round each integer variable of these points down to a value that it may take."""
        if not self.is_whole.any():
            return points
        points = points.copy()
        points[:, self.is_whole] = self._whole_part._down(points[:, self.is_whole])
        return points

    @cached_property
    def _is_continuous(self) -> Bools:
        return np.array([each.has_spans and not each.is_whole for each in self.variables])

    @property
    def box(self) -> Box:
        """The box around the whole domain."""
        ends = np.array([(each.starts[0], each.stops[-1]) for each in self.variables])
        return self.narrow(Box(*ends.T[:, None]))

    def within(self, boxes: Box, is_token: Bools) -> "Domain":
        """Return the domain cut down to the hull of some boxes, with each token's ids listed."""
        variables = []
        ends = zip(self.variables, boxes.lower.min(0), boxes.upper.max(0), is_token, strict=True)
        for variable, low, high, is_listed in ends:
            if is_listed and variable.has_spans:
                variable = Variable.among(np.arange(low, high + 1))
            variables.append(variable.between(low, high))
        return Domain(tuple(variables))

    def with_copies(self, variables: Sequence[int]) -> tuple["Domain", Ints]:
        """Extend the domain so that one point describes two inputs that differ only in `variables`.
        Those variables, and any derived from them, are duplicated. Return the new domain, and the
        index in it of each variable of the second input."""
        ties = [tie for tie in self.ties if not set(tie.parents).isdisjoint(variables)]
        copied, second = [*variables, *(tie.variable for tie in ties)], np.arange(len(self))
        second[copied] = len(self) + np.arange(len(copied))
        more = (
            tie._replace(variable=second[tie.variable], parents=tuple(second[[*tie.parents]]))
            for tie in ties
        )
        variables_ = (*self.variables, *(self.variables[i] for i in copied))
        return Domain(variables_, (*self.ties, *more)), second

    def _last_start(self, points: Floats, by: int = 0) -> Ints:
        return self._keys[by].searchsorted(to_keys(np.arange(len(self)), points), "right") - 1

    def _up(self, points: Floats) -> Floats:
        ivs, variables = self._intervals, np.arange(len(self))[None]
        at = np.minimum(self._keys[1].searchsorted(to_keys(variables, points)), len(ivs.owners) - 1)
        up = np.maximum(np.where(ivs.is_whole[at], np.ceil(points), points), ivs.starts[at])
        return np.where((ivs.owners[at] == variables) & (up <= ivs.stops[at]), up, np.inf)

    def _down(self, points: Floats) -> Floats:
        ivs, at = self._intervals, self._last_start(points)
        down = np.minimum(np.where(ivs.is_whole[at], np.floor(points), points), ivs.stops[at])
        return np.where((at >= 0) & (ivs.owners[at] == np.arange(len(self))), down, -np.inf)

    def narrow(self, box: Box) -> Box:
        """Shrink each box until its bounds are values that the variables may take. A box with no
        point of the domain gets a lower bound above its upper bound."""
        lower, upper = self._up(box.lower), self._down(box.upper)
        for variable, parents, function, reach in self.ties:
            widths = upper[:, parents] - lower[:, parents]
            near = np.flatnonzero(((widths >= 0) & (widths <= reach)).all(1))
            first, last = (function(*end[near][:, parents].T) for end in (lower, upper))
            is_rising = first <= last
            rows, first, last = near[is_rising], first[is_rising], last[is_rising]
            lower[rows, variable] = np.maximum(lower[rows, variable], first)
            upper[rows, variable] = np.minimum(upper[rows, variable], last)
        return Box(lower, upper)

    def snap(self, points: Floats, parts: Box, is_up: Bools | bool = False) -> Floats:
        """Clip each point to its box in `parts`, and round each coordinate to a value that its
        variable may take: up where `is_up`, and otherwise down."""
        inside = np.minimum(np.maximum(points, parts.lower), parts.upper)
        return self.tied(np.where(is_up, self._up(inside), self._down(inside)))

    def tied(self, points: Floats) -> Floats:
        points = points.copy()
        for variable, parents, function, _ in self.ties:
            points[:, variable] = function(*points[:, parents].T)
        return points

    def broken_ties(self, points: Floats) -> Bools:
        """Mark the coordinates that disagree with a variable derived from them, such as a date in a
        point whose month is not that date's month."""
        broken, is_off = np.zeros(points.shape, bool), self.tied(points) != points
        for variable, parents, *_ in self.ties:
            broken[:, parents] |= is_off[:, [variable]]
        return broken

    def ranks(self, points: Floats) -> Floats:
        """Count, for each coordinate, the values of its variable that lie below it."""
        ivs, at = self._intervals, self._last_start(points)
        return ivs.before[at] + (points - ivs.starts[at]) * ivs.scales[at]

    def at_ranks(self, ranks: Floats) -> Floats:
        ivs, at = self._intervals, self._last_start(ranks, by=2)
        return np.minimum(ivs.starts[at] + (ranks - ivs.before[at]) / ivs.scales[at], ivs.stops[at])

    def sizes(self, parts: Box) -> Floats:
        """Count the values that each variable may take in each box. A variable derived from others
        counts as 1, and the full range of a continuous one as a large number, about
        `_CONTINUUM`."""
        sizes = self.ranks(parts.upper) - self.ranks(parts.lower) + 1
        return np.where(self.is_tied[None], 1, sizes)

    def counts(self, parts: Box) -> Floats:
        """Count the domain's points in each box, which is ∞ if a continuous variable varies
        there."""
        is_endless = (self._is_continuous[None] & (parts.lower < parts.upper)).any(1)
        with np.errstate(over="ignore"):
            return np.where(is_endless, np.inf, self.sizes(parts).prod(1))

    def all_points(self, part: Box) -> Floats:
        """List all the domain's points in one box, which must hold finitely many."""
        sizes = np.rint(self.sizes(part)[0]).astype(int)
        free, steps = np.flatnonzero(sizes > 1), np.zeros((sizes.prod(), len(self)))
        steps[:, free] = np.indices(sizes[free]).reshape(len(free), len(steps)).T
        points = self.at_ranks(self.ranks(part.lower) + steps)
        return self.tied(np.where(sizes[None] > 1, points, part.lower))

    def sample(self, parts: Box, random: np.random.Generator) -> Floats:
        first, last = self.ranks(parts.lower), self.ranks(parts.upper)
        # A whole value takes up one rank, where a number that is not whole takes up none.
        widths = last - first + ~self._is_continuous[None]
        return self.snap(self.at_ranks(first + widths * random.random(first.shape)), parts)
