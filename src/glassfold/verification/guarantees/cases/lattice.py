"""Proves claims about a network that ends in maxima and minima, by taking their operands in turn.

`max(a, b) ≤ c` holds if both `a ≤ c` and `b ≤ c`, and `min(a, b) ≤ c` if either does. That is
Whitman's (1941) test for an order in a lattice. A maximum is monotone if each operand is. What two
runs share cancels, however large a network it is. A case that intervals do not settle goes to
branch and bound. These functions never refute: False only says that no proof was found.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import ParamSpec, final

import numpy as np
import scipy  # its `special` is slow to import, and is loaded on first use

from glassfold.flat_graph.boxes import Box
from glassfold.ndarrays import Bools, Floats
from glassfold.verification import specifications
from glassfold.verification.clock import OutOfTime
from glassfold.verification.domain import Domain
from glassfold.verification.guarantees.bounds.encoded import EncodedNet
from glassfold.verification.guarantees.cases.forms import Form, Forms, greatest, joint_grid
from glassfold.verification.guarantees.cases.numbering import MOST_CELLS, NumberedNet, Numbers
from glassfold.verification.guarantees.jobs import ProofJob, prove_holds
from glassfold.verification.guarantees.pairs import on_variables, product_net, prove_monotone
from glassfold.verification.region import Region
from glassfold.verification.result import PROVED

P = ParamSpec("P")
_TINY = 1e-30  # a number below this may be flushed to zero, which an exact step does not allow for

_NEAR = 1e-4  # log-odds this far from a threshold stay on their side when it is added to a logit


class _MayOverflow(Exception):
    """Raised if a network's outputs have no bounds, so that nothing can be proved of them."""


def _or_false(prove: Callable[P, bool]) -> Callable[P, bool]:
    @functools.wraps(prove)
    def guarded(*unnamed: P.args, **named: P.kwargs) -> bool:
        try:
            return prove(*unnamed, **named)
        except (OutOfTime, _MayOverflow, RecursionError):
            return False

    return guarded


def _forms(job: ProofJob, domain: Domain, *networks: EncodedNet) -> list[Forms]:
    known = Numbers()
    nets = [NumberedNet(domain, network, known, job.clock) for network in networks]
    if not all(np.isfinite(net.boxes[-1].radius).all() for net in nets):
        raise _MayOverflow
    keys = [*known]  # a constant's is its value
    shared = nets[0].places.keys() & nets[1].places.keys() if nets[1:] else ()
    varying = (number for number in shared if not isinstance(keys[number - 1], float))
    atoms = frozenset((number,) for number in varying)
    return [Forms(net, atoms) for net in nets]


@final
class _Comparison:
    """Proves that a form in one network's values exceeds a form in another's by at most `amount`.
    If they `are_odds`, their probabilities are compared. With a `threshold`, it is also enough that
    the first is below it, or that the second is above it."""

    def __init__(
        self,
        job: ProofJob,
        sides: Sequence[Forms],
        amount: float = 0.0,
        are_odds: bool = False,
        threshold: float = np.nan,
    ) -> None:
        self.threshold = threshold
        self.job, self.sides, self.amount, self.are_odds = job, sides, amount, are_odds
        self._holds = functools.cache(self._decide)

    def holds(self, upper: Form, lower: Form, may_search: bool = True) -> bool:
        return self._holds(upper, lower, may_search)

    def _decide(self, u: Form, v: Form, may_search: bool) -> bool:
        """`may_search` allows branch and bound, which is tried only if all else fails."""
        self.job.clock.check()
        if self._holds(u, v, False) if may_search else self._in_cells(u, v)[1].all():
            return True
        (first, second), kept = self.sides, self.sides[0].shared
        while True:
            (u, ups), (v, downs) = first.simplified(u, kept), second.simplified(v, kept)
            if self._in_cells(u, v)[1].all():
                return True
            if ups or downs:
                break
            # Open what the networks share one value at a time, so that the sides meet and cancel.
            unmatched = (dict(u.terms).keys() ^ dict(v.terms).keys()) & kept
            if not unmatched:
                return may_search and self._search(u, v)
            kept -= {max(unmatched, key=first.position)}

        def decided(u: Form, v: Form, excess: float = 0.0) -> bool:
            return self._holds(u.plus(excess, Form((), 1.0)), v, may_search)

        if ups and ups.is_greatest and not ups.is_smooth:
            return all(decided(case, v) for case in ups.cases)
        if downs and not downs.is_greatest and not downs.is_smooth:
            return all(decided(u, case) for case in downs.cases)
        ways = list[Callable[[], bool]]()
        is_paired = ups and downs and ups[1:] == downs[1:] and len(ups.cases) == len(downs.cases)
        if ups and downs and is_paired and ups.is_smooth and not self.are_odds:
            ways.append(lambda: all(map(decided, ups.cases, downs.cases)))
        if ups:
            test, more = (all, ups.excess) if ups.is_greatest else (any, 0.0)
            ways.append(lambda: test(decided(case, v, more) for case in ups.cases))
        if downs:
            check, less = (any, 0.0) if downs.is_greatest else (all, downs.excess)
            ways.append(lambda: check(decided(u, case, less) for case in downs.cases))
        return any(way() for way in ways)

    def _in_cells(self, u: Form, v: Form) -> tuple[dict[int, Floats], Bools, Floats, Floats]:
        """Compare by intervals, in each cell of the small trees that the forms read. Return the
        grid, where the claim is proved, the greatest `u` and the least `v`."""
        pairs = list(zip(self.sides, (u, v), strict=True))
        tables = (side.net.tables.get(n) for side, f in pairs for atom, _ in f.terms for n in atom)
        starts = joint_grid(table.starts for table in tables if table)
        starts = starts if math.prod(map(len, starts.values())) <= 8 * MOST_CELLS else {}
        ends = pairs[0][0].terms_on(u, starts) | pairs[1][0].terms_on(v, starts)
        most, least = greatest(u, ends), -greatest(Form().plus(-1, v), ends)
        if not self.are_odds:
            holds = (most < self.threshold - _NEAR) | (least > self.threshold + _NEAR)
            return starts, holds | (greatest(u.plus(-1, v), ends) <= self.amount), most, least
        holds = scipy.special.expit(most) - scipy.special.expit(least) <= self.amount - 1e-14
        ratios = (c / dict(v.terms)[atom] for atom, c in u.terms if atom in dict(v.terms))
        for tilt in {1.0, *(ratio for ratio in ratios if ratio > 0)}:
            room = specifications.log_odds_room(tilt, self.amount)
            holds = holds | (greatest(u.plus(-tilt, v), ends) <= room)
        return starts, holds, most, least

    def _search(self, u: Form, v: Form) -> bool:
        if any(len(atom) > 1 for form in (u, v) for atom, _ in form.terms):
            return False
        (first, second), domain = self.sides, self.sides[0].net.domain
        if first.is_tabulated(u) and second.is_tabulated(v):
            return False
        above, below = (
            f._replace(constant=f.constant + way * f.error) for f, way in ((u, 1), (v, -1))
        )
        if not first.is_tabulated(u) and not second.is_tabulated(v):
            both = product_net(second.network_of(below), first.network_of(above))
            claim = specifications.within(np.ones((1, 1)), self.amount, True, self.are_odds)
            return self._is_proved(both, claim, domain.box)
        starts, holds, most, least = self._in_cells(u, v)
        if second.is_tabulated(v):
            network, limits = first.network_of(above), self._raised(least)
        else:
            network, limits = second.network_of(Form().plus(-1, below)), self._raised(-most)
        shape = [*map(len, starts.values())]
        holds, limits = np.broadcast_to(holds, shape), np.broadcast_to(limits, shape)
        claims = (
            (specifications.score_between(np.ones(1), -np.inf, limit), ~holds & (limits == limit))
            for limit in np.unique(limits[~holds]).tolist()
        )
        return all(self._is_proved(network, c, _boxes(domain, starts, at)) for c, at in claims)

    def _raised(self, levels: Floats) -> Floats:
        if not self.are_odds:
            return levels + self.amount
        return scipy.special.logit(np.minimum(scipy.special.expit(levels) + self.amount, 1)) - 1e-9

    def _is_proved(
        self, network: EncodedNet, claim: specifications.Specification, boxes: Box
    ) -> bool:
        region = Region.of_variables(self.sides[0].net.domain, boxes, boxes.lower[:0])
        job = ProofJob(region, network, self.job.clock.share(0.7, False), self.job.seed, True)
        return prove_holds(job, claim).verdict == PROVED


def _boxes(domain: Domain, starts: dict[int, Floats], is_chosen: Bools) -> Box:
    """Return the chosen cells of a grid, as boxes of the domain."""
    cells = np.argwhere(is_chosen)
    boxes = domain.box.mapped(lambda end: end.repeat(len(cells), 0))
    for (variable, firsts), at in zip(starts.items(), cells.T, strict=True):
        lasts = np.append(np.nextafter(firsts[1:], -np.inf), boxes.upper[0, variable])
        boxes.lower[:, variable], boxes.upper[:, variable] = firsts[at], lasts[at]
    boxes = domain.narrow(boxes)
    return boxes[(boxes.lower <= boxes.upper).all(1)]


def _is_at_most(job: ProofJob, forms: Forms, form: Form, limit: float) -> bool:
    if -_TINY < limit < 0:
        return False
    return limit == np.inf or _Comparison(job, [forms, forms]).holds(form, Form((), limit))


@_or_false
def stays_in_range(job: ProofJob, label: int, low: float, high: float) -> bool:
    """Prove that a class's log-odds, or the only output, are always from `low` to `high`."""
    (forms,) = _forms(job, job.domain, job.network)
    score = forms.log_odds(label)
    return _is_at_most(job, forms, score, high) and _is_at_most(
        job, forms, Form().plus(-1, score), -low
    )


@_or_false
def always_chooses(job: ProofJob, label: int) -> bool:
    """Prove that one output is always greater than each other."""
    (forms,) = _forms(job, job.domain, job.network)
    own, rivals = Form.of(forms.outputs[label]), np.delete(forms.outputs, label).tolist()
    return all(_is_at_most(job, forms, Form.of(n).plus(-1, own), -_TINY) for n in rivals)


@_or_false
def never_falls(job: ProofJob, variables: Sequence[int], label: int, sign: int) -> bool:
    """Prove that `sign` times a class's log-odds, or the only output, never falls as any one of
    the variables rises."""
    (forms,) = _forms(job, job.domain, job.network)

    @functools.cache
    def rises(form: Form) -> bool:
        job.clock.check()
        form, split = forms.simplified(form)
        if split:
            return all(rises(Form(case.terms)) for case in split.cases)
        if len(form.terms) == 1 and form != (
            plain := Form().plus(np.sign(form.terms[0][1]), Form.of(*form.terms[0][0]))
        ):
            return rises(plain)
        if not forms.is_tabulated(form):
            part = job._replace(network=forms.network_of(form), is_part=True)
            return prove_monotone(part, variables, np.ones(1)).verdict == PROVED
        tables = [(forms.net.tables[number], c) for (number,), c in form.terms]
        axes = (
            (c * t.values, [*t.starts].index(i))
            for t, c in tables
            for i in variables
            if i in t.starts
        )
        return all((np.diff(values, axis=axis) >= 0).all() for values, axis in axes)

    return rises(Form().plus(sign, forms.log_odds(label)))


def _stay_close(job: ProofJob, sides: list[Forms], amount: float) -> bool:
    """Prove that the first network's prediction is at most `amount` above the second's. Of over
    two classes, no logit may be more than twice that above."""
    first, second = sides
    if first.outputs == second.outputs:
        return True
    if (count := len(first.outputs)) > 2:
        pairs = zip(map(Form.of, first.outputs), map(Form.of, second.outputs), strict=True)
        comparison = _Comparison(job, sides, 2 * amount)
        return all(comparison.holds(*pair) for pair in pairs)
    comparison = _Comparison(job, sides, amount, count == 2 and amount > 0)
    return comparison.holds(first.log_odds(count - 1), second.log_odds(count - 1))


@_or_false
def keeps_decision(job: ProofJob, variables: Sequence[int], threshold: float) -> bool:
    """Prove that changing these variables never changes the class. Of two classes, the second is
    chosen where its log-odds are above the threshold."""
    first, second = sides = _two_runs(job, variables)
    if first.outputs == second.outputs or len(first.outputs) != 2:
        return first.outputs == second.outputs
    comparison = _Comparison(job, sides, threshold=threshold)
    return comparison.holds(first.log_odds(1), second.log_odds(1), may_search=False)


def _two_runs(job: ProofJob, variables: Sequence[int]) -> list[Forms]:
    domain, second = job.domain.with_copies(variables)
    runs = (on_variables(job.network, run) for run in (np.arange(len(job.domain)), second))
    return _forms(job, domain, *runs)


@_or_false
def hardly_moves(job: ProofJob, variables: Sequence[int], amount: float) -> bool:
    """Prove that changing these variables moves the only output, or each class's probability, by
    at most `amount`. If that is 0, every output stays exactly as it is."""
    sides = _two_runs(job, variables)
    return sides[0].outputs == sides[1].outputs or (amount > 0 and _stay_close(job, sides, amount))


@_or_false
def stays_near(job: ProofJob, other: EncodedNet, amount: float) -> bool:
    """Prove that two networks' only outputs, or their probabilities of each class, differ by at
    most `amount`."""
    sides = _forms(job, job.domain, job.network, other)
    return _stay_close(job, sides, amount) and _stay_close(job, sides[::-1], amount)
