"""Proves a VNN-LIB property of two runs of one network, where it follows from monotonicity.

As two ordered inputs meet, the gap between their outputs goes to 0, so no bound on that gap can
settle its sign. The sign of the network's slope does.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import final

import numpy as np

from glassfold.flat_graph.boxes import Box, round_toward
from glassfold.flat_graph.exact_ends import is_short
from glassfold.formats.vnnlib import Property
from glassfold.formats.vnnlib.unsafe import Unsafe
from glassfold.ndarrays import Floats
from glassfold.review.joint_runs import JointRuns
from glassfold.verification.bounding.alpha_crown import Effort, tighten_bounds
from glassfold.verification.clock import Clock, OutOfTime
from glassfold.verification.guarantees.bounds.derivatives import tangents
from glassfold.verification.guarantees.bounds.encoded import EncodedNet
from glassfold.verification.guarantees.jobs import ProofJob
from glassfold.verification.guarantees.pairs import prove_monotone
from glassfold.verification.region import Region
from glassfold.verification.result import PROVED


@final
class OrderProof:
    """A proof that each unsafe case needs some score to fall from the first run to the second,
    though it never falls in the direction in which the inputs differ."""

    def __init__(self, joint: JointRuns, prop: Property, clock: Clock, seed: int) -> None:
        self.joint, self.prop, self.clock, self.seed = joint, prop, clock, seed
        self.graph = joint.graphs[0]
        self.ignores_rounding = False  # whether some slope's sign holds only in exact arithmetic

    def holds(self) -> bool:
        if self.graph.steps:
            return False
        with contextlib.suppress(OutOfTime), np.errstate(all="ignore"):
            return all(map(self._holds_in, self.prop.boxes))
        return False

    def _holds_in(self, unsafe: Unsafe) -> bool:
        count, links = self.graph.inputs, self.joint.links
        second = links.origins[count:]
        box, shifts = (
            Box(*unsafe.outer[:, :count]),
            Box(*unsafe.outer[:, second] * (second >= count)),
        )
        if ((shifts.lower < 0) & (shifts.upper > 0)).any():
            return False
        reach = Box(box.lower + shifts.lower, box.upper + shifts.upper)
        reach = reach.widened(1e-15 * reach.magnitude).cut(Box(*links.limits[:, second]))
        both = Box(np.minimum(box.lower, reach.lower), np.maximum(box.upper, reach.upper))[None]
        directions = np.sign(shifts.centre)
        return all(
            any(self._never_falls(scores, both, directions) for scores in self._scores(unsafe, i))
            for i in range(len(unsafe.cases))
        )

    def _scores(self, unsafe: Unsafe, case: int) -> Iterator[Floats]:
        """Yield each score that must fall for a case to hold, by one of its conditions or by the
        sum of two."""
        count, rows = self.graph.outputs, unsafe.coefficients[case]
        exact = [
            (i, c)
            for i, c in enumerate(unsafe.cases[case])
            if not c.error and not rows[i, 2 * count :].any()
        ]
        pairs = itertools.combinations([each for each in exact if is_short(rows[each[0]]).all()], 2)
        for chosen in itertools.chain(zip(exact), pairs):
            places = [i for i, _ in chosen]
            first, second = np.split(rows[places, : 2 * count].sum(0), 2)
            room, is_strict = (
                unsafe.constants[case, places].sum(),
                any(c.is_strict for _, c in chosen),
            )
            if np.array_equal(first, -second) and (room > 0 or (room == 0 and is_strict)):
                yield second

    def _never_falls(self, scores: Floats, box: Box, directions: Floats) -> bool:
        graph = self.graph
        if graph.is_piecewise_linear:
            # If no path through the network lowers the score, rounding cannot lower it either.
            ends = (
                round_toward(box.lower, graph.dtype, -1),
                round_toward(box.upper, graph.dtype, 1),
            )
            relaxed = tighten_bounds(graph, Box(*np.array(ends, float)), {}, Effort(), self.clock)
            moves = Box(np.minimum(directions, 0), np.maximum(directions, 0))[None]
            if np.all(scores * tangents(relaxed, moves)[-1].corner(scores) >= 0):
                return True
        if any(self.prop.variables.float_types()):
            return False
        region = Region.of_entries(box, box, graph.dtype)
        region = Region.of_variables(region.domain, box, box.centre)
        net = EncodedNet.of_entries(graph, region.domain, graph.evaluate)
        job = ProofJob(region, net, self.clock.share(1, is_chosen=False), self.seed, is_part=True)
        for sign in 1, -1:
            variables = np.flatnonzero(directions == sign).tolist()
            if variables and prove_monotone(job, variables, sign * scores).verdict != PROVED:
                return False
        self.ignores_rounding = True
        return True
