"""Sorts a property into cases: boxes of inputs, each with conditions that make a run unsafe."""

from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from glassfold_check.onnx_proofs.vnnlib import Conjunction, Property, Terms
from glassfold_check.reading import require

# A sum with a constant, and whether it must be below 0 and not only at most 0. The greater of two
# limits is the tighter, and a sum of 0 meets a limit that is at most `MET`.
Limit: TypeAlias = tuple[Fraction, bool]
MET: Limit = Fraction(0), False
Ends: TypeAlias = dict[tuple[int, int], Limit]  # on each input times 1, and times −1


class Unsafe(NamedTuple):
    """One case of a property: its own bounds on inputs, and its conditions on the outputs."""

    ends: Ends
    conditions: dict[Terms, Limit]


def rounded(x: Fraction, way: int, dtype: Any) -> float:
    """Return the first float from `x` on, upward if `way` is 1 and downward if it is −1."""
    near = dtype.type(float(x))
    is_past = (Fraction(float(near)) - x) * way >= 0
    return float(near if is_past else np.nextafter(near, dtype.type(way * np.inf)))


def _sorted(inequalities: Conjunction, inputs: int, shared: Unsafe) -> Unsafe:
    """Keep the tightest limit on each sum. The shared conditions are copied, but not the ends."""
    ends, conditions = Ends(), dict(shared.conditions)
    for terms, constant, is_strict in inequalities:
        limit = constant, is_strict
        if terms and terms[0][0] < inputs:
            key = terms[0][0], int(terms[0][1])
            ends[key] = max(limit, ends.get(key) or shared.ends.get(key, limit))
        else:
            conditions[terms] = max(limit, conditions.get(terms, limit))
    return Unsafe(ends, conditions)


def unsafe_cases(prop: Property, inputs: int) -> tuple[Ends, list[Unsafe]]:
    """Return the bounds that all cases share, and the cases that some input lies in."""
    shared = _sorted(prop.shared, inputs, Unsafe({}, {}))

    def is_empty(ends: Ends) -> bool:
        for (i, sign), (constant, is_strict) in ends.items():
            facing = ends.get((i, -sign)) or shared.ends.get((i, -sign))
            if facing and (constant + facing[0], is_strict or facing[1]) > MET:
                return True
        return False

    prop.room.spend(len(prop.cases) * (inputs + len(shared.conditions)))
    cases = [_sorted(case, inputs, shared) for case in prop.cases]
    for ends, _ in cases:
        count = len(shared.ends) + sum(key not in shared.ends for key in ends)
        require(count == 2 * inputs, "an input of the property lacks a bound")
    cases = [case for case in cases if not is_empty(case.ends)]
    require(cases and not is_empty(shared.ends), "no input satisfies the property's bounds")
    return shared.ends, cases
