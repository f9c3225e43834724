"""Checks that the run on one input is unsafe, by the bounds on a box of one point."""

from fractions import Fraction

import numpy as np

from glassfold_check.kernel.intervals import Box, Floats
from glassfold_check.kernel.trees import start
from glassfold_check.onnx_proofs.network import Network
from glassfold_check.onnx_proofs.unsafe import MET, Ends, Unsafe, rounded
from glassfold_check.onnx_proofs.wording import shortened
from glassfold_check.reading import Rejected, require


def _moved_into(ends: Ends, given: np.ndarray) -> list[Fraction] | None:
    """Return an input in exact fractions, if it is within some bounds. No float is 0.1, so an input
    that is the float nearest to a bound stands for it."""
    xs = [*map(Fraction, given.tolist())]
    for (i, sign), (constant, _) in ends.items():
        if sign * xs[i] + constant > 0 and float(-sign * constant) == given[i]:
            xs[i] = -sign * constant
    excess = ((sign * xs[i] + c, is_strict) for (i, sign), (c, is_strict) in ends.items())
    return xs if all(pair <= MET for pair in excess) else None


def _outputs_if_unsafe(net: Network, xs: list[Fraction], case: Unsafe) -> Floats | None:
    """Return about what the outputs are at an input, if they surely meet a case's conditions."""
    inputs = np.array([[[rounded(x, way, net.dtype) for x in xs]] for way in (-1, 1)])
    parts = start(net.graph, Box(*inputs), np.zeros(1, int))
    require(parts.forward().all(), "the counterexample has no outputs")
    box = parts.box[0, net.output_ids]
    for terms, (constant, is_strict) in case.conditions.items():
        ends = ((c, (box.upper if c > 0 else box.lower)[i - net.inputs]) for i, c in terms)
        if (sum((c * Fraction(end) for c, end in ends), constant), is_strict) <= MET:
            continue
        ids = net.output_ids[[i - net.inputs for i, _ in terms]]
        a = np.array([[[-float(c) for _, c in terms]]])
        least = parts.backward(net.graph.route(ids), a).bound.least.item()
        least -= net.graph.slack * np.sum(abs(a) * parts.box[:, ids].size)  # for rounding `a`
        if not constant < float(least) < np.inf:
            return None
    return box.centre


def check_counterexample(
    net: Network, names: list[str], shared: Ends, cases: list[Unsafe], given: np.ndarray
) -> str:
    is_input = given.shape == (net.inputs,) and given.dtype in (net.dtype, np.float64)
    require(is_input and np.all(abs(given) < 1e38), "the counterexample is no input")
    runs = {f"any order of {net.dtype.name}'s sums": net, "exact arithmetic": net.in_float64()}
    reason = "the counterexample is outside the property's bounds"
    for words, run in runs.items():
        for case in cases:
            if (xs := _moved_into(shared | case.ends, given)) is None:
                continue
            reason = "the counterexample's outputs are not shown to be unsafe"
            if (outputs := _outputs_if_unsafe(run, xs, case)) is not None:
                values = [*zip(names, [*map(float, xs), *outputs], strict=True)]
                lines = [f"Refuted (sat): the run on this input is unsafe, in {words}."]
                lines += shortened(values[: net.inputs], lambda pair: "{} = {!r}".format(*pair))
                lines += shortened(values[net.inputs :], lambda pair: "{} = {:.9g}".format(*pair))
                return "\n  ".join(lines)
    raise Rejected(reason)
