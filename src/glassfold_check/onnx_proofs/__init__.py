"""Checks a verdict on a VNN-LIB property of a piecewise-linear ONNX network.

The certificate holds the property's own text, which is read here. A proof lists goals of its own,
so each unsafe case of the property is first matched with a goal that rules it out.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from glassfold_check.onnx_proofs.bounds import Bounds
from glassfold_check.onnx_proofs.layers import Array, Network
from glassfold_check.onnx_proofs.operators import read_network
from glassfold_check.onnx_proofs.replay import Goals, Replay
from glassfold_check.onnx_proofs.vnnlib import Conjunction, Inequality, Property, read_property
from glassfold_check.reading import Rejected, require

_MOST_LINES, _MOST_TEXT, _MOST_NUMBERS = 24, 2**26, 2**23
_ZERO = Fraction(0), False  # a sum meets its limit if, with its strictness, it is at most this
Ends = dict[tuple[int, int], tuple[Fraction, bool]]  # by input and sign: ±x + constant ≤ 0, or < 0
Margins = dict[tuple[tuple[int, Fraction], ...], tuple[Fraction, bool]]  # likewise, by their terms


class Unsafe(NamedTuple):
    """One case of a property: its own bounds on inputs, and its conditions on the outputs."""

    ends: Ends
    conditions: Conjunction


def _tightest(inequalities: Conjunction) -> Margins:
    found: Margins = {}
    for terms, constant, is_strict in inequalities:
        found[terms] = max(found.get(terms, limit := (constant, is_strict)), limit)
    return found


def _parted(case: Conjunction, inputs: int) -> Unsafe:
    on_inputs = _tightest([each for each in case if each.terms and each.terms[0][0] < inputs])
    ends = {(terms[0][0], int(terms[0][1])): limit for terms, limit in on_inputs.items()}
    return Unsafe(ends, [each for each in case if each.terms not in on_inputs])


def _unsafe_cases(prop: Property, inputs: int) -> tuple[Ends, list[Unsafe]]:
    """Return the bounds that all cases share, and the cases that some input lies in."""
    shared, cases = _parted(prop.shared, inputs), []

    def is_empty(ends: Ends) -> bool:
        for (i, sign), (constant, is_strict) in ends.items():
            facing = ends.get((i, -sign)) or shared.ends.get((i, -sign))
            if facing and (constant + facing[0], is_strict or facing[1]) > _ZERO:
                return True
        return False

    size = len(prop.cases) * (inputs + len(shared.conditions))
    require(size <= _MOST_NUMBERS and not is_empty(shared.ends), "the property is empty or huge")
    for ends, conditions in (_parted(case, inputs) for case in prop.cases):
        ends = {key: max(limit, shared.ends.get(key, limit)) for key, limit in ends.items()}
        count = len(shared.ends) + len(ends.keys() - shared.ends.keys())
        require(count == 2 * inputs, "an input of the property lacks a bound")
        cases += [] if is_empty(ends) else [Unsafe(ends, shared.conditions + conditions)]
    return shared.ends, cases


def _rounded(x: Fraction, way: int, dtype: Any = np.float64) -> float:
    """Return the first float from `x` on, upward if `way` is 1 and downward if it is −1."""
    near = dtype(float(x))
    return float(
        near if (Fraction(float(near)) - x) * way >= 0 else np.nextafter(near, way * dtype("inf"))
    )


def _outer_box(ends: Ends, into: Array) -> Array:
    for (i, sign), (constant, _) in ends.items():
        into[int(sign > 0), i] = _rounded(-sign * constant, sign)
    return into


def _goals(net: Network, arrays: Mapping[str, Array], number: int, allows_ties: object) -> Goals:
    names = "boxes", "coefficients", "constants"
    boxes, coefficients, constants = given = [arrays[f"{number}.{name}"] for name in names]
    require(
        all(array.dtype == np.float64 and 0 < array.size <= _MOST_NUMBERS for array in given)
        and constants.ndim == 3
        and boxes.shape == (2, len(constants), net.inputs)
        and coefficients.shape == (*constants.shape[1:], net.outputs)
        and np.all(abs(boxes) < 1e100) & np.all(abs(coefficients) < 1e100)
        and np.all((abs(constants) < 1e100) | (constants == -np.inf))
        # Then an input that the network rounds stays in its box.
        and np.array_equal(boxes, boxes.astype(net.dtype)),
        "the goals of a proof are malformed",
    )
    return Goals(boxes, coefficients, constants, allows_ties is True)


def _rules_out(goals: Goals, box: Array, conditions: Conjunction, inputs: int) -> bool:
    """Tell whether some goal's box holds this one, and each of its margins, where it is above 0,
    breaks one of these conditions."""
    require(
        goals.coefficients.size * len(conditions) <= 32 * _MOST_NUMBERS, "it has too many goals"
    )
    wanted, scaled = _tightest(conditions), np.zeros((len(conditions), goals.coefficients.shape[2]))
    for row, (terms, _, _) in zip(scaled, conditions, strict=True):
        row[[i - inputs for i, _ in terms]] = [np.sign(float(c)) for _, c in terms]
    # Only to save time, the signs of the coefficients are compared first.
    is_alike = (np.sign(goals.coefficients)[:, :, None] == scaled).all(-1).any(-1)
    holding = np.flatnonzero(((goals.boxes[0] <= box[0]) & (goals.boxes[1] >= box[1])).all(1))
    is_absent = goals.constants[holding] == -np.inf

    def breaks_one(coefficients: Array, constant: float) -> bool:
        terms = {inputs + int(i): Fraction(coefficients[i]) for i in np.flatnonzero(coefficients)}
        margin = Inequality.of(terms, Fraction(constant), goals.allows_ties)
        return margin.terms in wanted and margin[1:] <= wanted[margin.terms]

    for row, clause in np.argwhere((is_alike | is_absent).all(-1)):
        margins = zip(
            goals.coefficients[clause], goals.constants[holding[row], clause], strict=True
        )
        if all(constant == -np.inf or breaks_one(a, constant) for a, constant in margins):
            return True
    return False


def _check_proofs(
    net: Network, shared: Ends, cases: list[Unsafe], proofs: list[Any], arrays: Mapping[str, Array]
) -> str:
    each = [_goals(net, arrays, i, proof["allows_ties"]) for i, proof in enumerate(proofs)]
    common, closed = _outer_box(shared, np.zeros((2, net.inputs))), 0
    for number, (ends, conditions) in enumerate(cases, 1):
        box = _outer_box(ends, common.copy())
        is_covered = any(_rules_out(goals, box, conditions, net.inputs) for goals in each)
        require(is_covered, f"no goal of the proof rules out the property's case {number}")
    for i, goals in enumerate(each):
        (replay := Replay(net, goals, arrays[f"{i}.steps"].tobytes())).run()
        closed += replay.closed
    return (
        "Proved (unsat): no run is unsafe. That holds in exact arithmetic, and for "
        f"every run in {net.dtype.name}, in any order of its sums. Parts closed: {closed:,}."
    )


def _check_counterexample(
    net: Network, names: list[str], shared: Ends, cases: list[Unsafe], given: Array
) -> str:
    require(given.shape == (net.inputs,) and np.all(abs(given) < 1e38), "there is no input")
    point = [*map(Fraction, given.tolist())]

    def moved_into(ends: Ends, xs: list[Fraction]) -> list[Fraction] | None:
        """No float is 0.1, so an input that is the float nearest to a bound stands for it."""
        xs = xs.copy()
        for (i, sign), (constant, _) in ends.items():
            if sign * xs[i] + constant > 0 and float(-sign * constant) == given[i]:
                xs[i] = -sign * constant
        excess = ((sign * xs[i] + c, is_strict) for (i, sign), (c, is_strict) in ends.items())
        return xs if all(pair <= _ZERO for pair in excess) else None

    runs = {f"any order of {net.dtype.name}'s sums": net.dtype, "exact arithmetic": np.dtype(float)}
    inside = [(moved_into(shared | ends, point), conditions) for ends, conditions in cases]
    require(any(xs for xs, _ in inside), "the counterexample is outside the property's bounds")
    for run, precision in runs.items():
        for xs, conditions in inside:
            if xs and (outputs := _outputs_if_unsafe(net, xs, conditions, precision)) is not None:
                values = [*zip(names, [*given, *outputs], strict=True)]
                lines = [f"Refuted (sat): the run on this input is unsafe, in {run}."]
                for side in values[: net.inputs], values[net.inputs :]:
                    lines += _shortened(side, lambda pair: "{} = {:.9g}".format(*pair))
                return "\n  ".join(lines)
    raise Rejected("the counterexample's outputs are not shown to be unsafe")


def _outputs_if_unsafe(
    net: Network, xs: list[Fraction], conditions: Conjunction, precision: np.dtype[Any]
) -> Array | None:
    """Return about what the outputs are at an input, if they surely meet all the conditions."""
    known = np.full((2, 1, net.inputs + net.units), [[[-np.inf]], [[np.inf]]])
    known[:, 0, : net.inputs] = [[_rounded(x, way, precision.type) for x in xs] for way in (-1, 1)]
    bounds, last = Bounds(net, known, precision), len(net.layers) - 1
    list(bounds.forward(narrows=True))
    slopes, ends = 1.0 * (known.sum(0)[None, :, net.inputs :] > 0), bounds.boxes[last][:, 0]
    for terms, constant, is_strict in conditions:
        a = np.zeros((1, 1, net.outputs))
        a[..., [i - net.inputs for i, _ in terms]] = [-float(c) for _, c in terms]
        least = bounds.lowest(*bounds.backward(last, a, slopes)).item()
        most = sum((c * Fraction(ends[int(c > 0), i - net.inputs]) for i, c in terms), constant)
        if not (least > constant or (most, is_strict) <= _ZERO):
            return None
    return ends.mean(0)


def _shortened(items: Sequence[Any], write: Callable[[Any], str]) -> list[str]:
    rest = [f"… and {len(items) - _MOST_LINES:,} more"] * (len(items) > _MOST_LINES)
    return [*map(write, items[:_MOST_LINES]), *rest]


def _in_words(inequality: Inequality, names: list[str]) -> str:
    terms, constant, is_strict = inequality
    sign = -1 if terms and terms[0][1] < 0 else 1
    factors = ((names[i], sign * c) for i, c in terms)
    words = (f"{'-+'[c > 0]} {f'{_exact(abs(c))} ' * (abs(c) != 1)}{name}" for name, c in factors)
    relation = "<>"[sign < 0] + "=" * (not is_strict)
    return f"{' '.join(words).removeprefix('+ ') or 0} {relation} {_exact(-sign * constant)}"


def _exact(x: Fraction) -> str:
    """Write a number as a decimal, with "~" if that is not exact."""
    return "~" * (Fraction(text := repr(float(x))) != x) + text.removesuffix(".0")


def _described(prop: Property, inputs: int) -> str:
    """Write a property out, with its conditions on the outputs first."""

    def listed(case: Conjunction) -> list[str]:
        in_order = sorted(case, key=lambda each: all(i < inputs for i, _ in each.terms))
        return _shortened(in_order, lambda each: _in_words(each, prop.names))

    groups = [["all of these:", *listed(prop.shared)]] * bool(prop.shared)
    if prop.cases != [[]]:
        groups.append(["one of these:", *_shortened(prop.cases, lambda c: ", ".join(listed(c)))])
    return "\nand ".join(map("\n  ".join, groups))


def _parsed(model: bytes) -> Any:
    try:
        import onnx
    except ImportError:
        raise Rejected("to read an ONNX file, the checker needs: pip install onnx") from None
    try:
        return onnx.load_from_string(model)
    except Exception:  # protobuf's errors have no class in common
        raise Rejected("the model is not an ONNX file") from None


def check_verdict(net: Network, header: Mapping[str, Any], arrays: Mapping[str, Array]) -> str:
    text = arrays["property"].tobytes()
    require(len(text) <= _MOST_TEXT, "the property is too long")
    with np.errstate(all="ignore"):
        prop = read_property(text, net.inputs, net.outputs, net.dtype.name)
        shared, cases = _unsafe_cases(prop, net.inputs)
        require(cases, "no input satisfies the property's bounds")
        if header["verdict"] == "refuted":
            point = arrays["counterexample"]
            verdict = _check_counterexample(net, prop.names, shared, cases, point)
        else:
            require(header["verdict"] == "proved", "the certificate has no verdict")
            verdict = _check_proofs(net, shared, cases, header["proofs"], arrays)
    return (
        f"Property: the VNN-LIB file with the SHA-256 {hashlib.sha256(text).hexdigest()}.\n"
        f"It calls a run unsafe if it meets {_described(prop, net.inputs)}\n{verdict}"
    )


def check_onnx(model: bytes, header: Mapping[str, Any], arrays: Mapping[str, Array]) -> str:
    """Return the statement that a certificate proves of an ONNX file, or raise `Rejected`."""
    checksum = hashlib.sha256(model).hexdigest()
    require(header["model"] == checksum, "the certificate is about another network")
    statement = check_verdict(read_network(_parsed(model)), header, arrays)
    return f"Network: the ONNX file with the SHA-256 {checksum}.\n{statement}"
