"""Reads the goals that a proof sets itself, and checks that they rule out every unsafe case.

A *goal* says that in every run from some box of inputs, one of a few *margins* `a · output + c` is
above 0. It rules out a case if its box holds the case's, and each of its margins, where it is above
0, breaks one of the case's conditions.
"""

from collections import defaultdict
from fractions import Fraction

import numpy as np

from glassfold_check.kernel.intervals import Floats, Ints
from glassfold_check.onnx_proofs.network import Network
from glassfold_check.onnx_proofs.unsafe import Ends, Unsafe, rounded
from glassfold_check.onnx_proofs.vnnlib import Inequality, Terms
from glassfold_check.reading import Allowance, Arrays, require

_MOST_NUMBERS, _MOST_CLAUSES, _LARGEST = 2**23, 2**12, 1e100
_IN_PYTHON = 1024  # how many comparisons in NumPy a step in Python counts as


class Goals:
    """Goal number `box · clauses + clause` has the margins `coefficients[clause]`, with the
    constants `constants[box, clause]`. A constant of −∞ stands for no margin. If it `allows_ties`,
    a margin need only reach 0."""

    def __init__(self, net: Network, arrays: Arrays, number: int, allows_ties: bool) -> None:
        given = [arrays[f"{number}.{name}"] for name in ("boxes", "coefficients", "constants")]
        boxes, coefficients, constants = given
        require(
            all(array.dtype == np.float64 and 0 < array.size <= _MOST_NUMBERS for array in given)
            and constants.ndim == 3
            and len(coefficients) <= _MOST_CLAUSES
            and boxes.shape == (2, len(constants), net.inputs)
            and coefficients.shape == (*constants.shape[1:], net.outputs)
            and np.all(abs(boxes) < net.graph.nodes[0].rounding.most)
            and np.all(abs(coefficients) < _LARGEST)
            and np.all((abs(constants) < _LARGEST) | (constants == -np.inf))
            # Then an input that the network rounds stays in its box.
            and np.array_equal(boxes, boxes.astype(net.dtype)),
            "the goals of a proof are malformed",
        )
        self.boxes, self.coefficients, self.constants = given
        self.allows_ties, self.size = allows_ties, sum(array.size for array in given)
        self._by_terms: dict[Terms, list[tuple[tuple[int, ...], Fraction]]] = defaultdict(list)
        for at in np.ndindex(*constants.shape[1:]):
            a = coefficients[at]
            terms = {net.inputs + i: Fraction(a[i]) for i in np.flatnonzero(a).tolist()}
            margin = Inequality.of(terms, Fraction(1), False)
            self._by_terms[margin.terms].append((at, 1 / margin.constant))

    def margins(self, goals: Ints, margins: Ints) -> tuple[Floats, Floats]:
        """Return the `a` and the `c` of one margin of each goal. A negative goal has none."""
        box, clause = np.divmod(np.maximum(goals, 0), len(self.coefficients))
        constants = np.where(goals >= 0, self.constants[box, clause, margins], -np.inf)
        return self.coefficients[clause, margins], constants

    def rule_out(self, case: Unsafe, boxes: Ints | list[int], work: Allowance) -> bool:
        """Tell whether a goal on one of these boxes breaks a case's conditions."""
        greatest = np.full(self.constants.shape[1:], -np.inf)  # of the constants that would do
        work.spend(_IN_PYTHON * (1 + len(case.conditions)) + (1 + len(boxes)) * greatest.size)
        for terms, (constant, is_strict) in case.conditions.items():
            for at, scale in self._by_terms.get(terms, ()):
                work.spend(_IN_PYTHON)
                limit = max(Fraction(-2 * _LARGEST), min(constant * scale, Fraction(_LARGEST)))
                greatest[at] = rounded(limit, -1, greatest.dtype)
                if self.allows_ties and not is_strict and float(greatest[at]) == limit:
                    greatest[at] = np.nextafter(greatest[at], -np.inf)
        return bool((self.constants[boxes] <= greatest).all(2).any())


def require_ruled_out(net: Network, shared: Ends, cases: list[Unsafe], each: list[Goals]) -> None:
    def outer_box(ends: Ends, box: Floats) -> Floats:
        for (i, sign), (constant, _) in ends.items():
            box[int(sign > 0), i] = rounded(-sign * constant, sign, net.dtype) + 0.0
        return box

    size = len(cases) + sum(len(case.conditions) for case in cases) + sum(x.size for x in each)
    work = Allowance(2**24 + 4 * _IN_PYTHON * size, "the proof has too many goals")
    common = outer_box(shared, np.zeros((2, net.inputs)))
    by_box = defaultdict[bytes, list[tuple[Goals, int]]](list)
    for goals in each:
        for i, box in enumerate(goals.boxes.swapaxes(0, 1)):
            by_box[(box + 0.0).tobytes()].append((goals, i))

    def is_ruled_out(case: Unsafe) -> bool:
        """A goal usually has the case's very box, so those are tried first."""
        box = outer_box(case.ends, common.copy())
        if any(goals.rule_out(case, [i], work) for goals, i in by_box.get(box.tobytes(), ())):
            return True
        for goals in each:
            work.spend(goals.boxes.size)
            holds = ((goals.boxes[0] <= box[0]) & (goals.boxes[1] >= box[1])).all(1)
            if goals.rule_out(case, np.flatnonzero(holds), work):
                return True
        return False

    for number, case in enumerate(cases, 1):
        require(is_ruled_out(case), f"no goal of the proof rules out the property's case {number}")
