"""Measures one step of a pipeline as curves, each of one input.

A curve is cut into pieces at the numbers that the step stores, such as its knots. Each piece is a
polynomial, a logarithm, a power or an exponential, and the curve may jump between pieces.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from glassfold.formats.estimators.trials import differ
from glassfold.formats.folding import Staircase
from glassfold.formats.probing import GRID, BlackBox, within_domain
from glassfold.ndarrays import Floats

_TOLERANCE = 1e-11  # of a piece's fit, relative to the size of its values
_MOST_DEGREE = 5
_NODES = (1 - np.cos(np.pi * (np.arange(12) + 0.5) / 12)) / 2  # Chebyshev's, from 0 to 1
_MOST_KNOTS = 2**14
_WITH_POLES = {"log": np.log, "sqrt": np.sqrt, "reciprocal": np.reciprocal}
_NUMPY = _WITH_POLES | {"exp": np.exp, "tanh": np.tanh}


class _Shape(NamedTuple):
    """A function of a number: `function(scale · x + shift)`, or else a power of that."""

    function: str  # "whole" for a whole power, "power" for any other, or an activation's name
    exponent: float = 1
    scale: float = 1.0
    shift: float = 0.0

    def at(self, xs: Floats) -> Floats:
        xs = self.scale * xs + self.shift
        return _NUMPY[self.function](xs) if self.function in _NUMPY else xs**self.exponent


class CurveTerm(NamedTuple):
    """A shape of one input, after that is clipped to the piece from `low` to `high`."""

    input: int
    low: float
    high: float
    shape: _Shape


def _fit(shapes: list[_Shape], xs: Floats, ys: Floats, size: float) -> Floats | None:
    """Return the weights of the shapes that, with a constant, give `ys` to rounding, if any do."""
    sizes = np.abs(ys) + size
    basis = (
        np.column_stack([np.ones(len(xs)), *(shape.at(xs) for shape in shapes)]) / sizes[:, None]
    )
    if not np.isfinite(basis).all() or not (norms := np.abs(basis).max(0)).all():
        return None
    weights = np.linalg.lstsq(basis / norms, ys / sizes, rcond=None)[0] / norms
    is_close = np.abs(basis @ weights - ys / sizes).max() <= _TOLERANCE
    return weights[1:] if is_close and (np.abs(basis) @ np.abs(weights)).max() < 1e5 else None


def _polynomial(degree: int, low: float, high: float) -> list[_Shape]:
    """Return the powers of the distance from a piece's end, which are far from alike on it."""
    start = next((end for end in (low, high) if abs(end) < GRID[-1]), 0.0)
    start = 0.0 if low <= 0 <= high else start
    return [_Shape("whole", power, 1.0, -start) for power in range(1, degree + 1)]


def _bent_shapes(curve: BlackBox, xs: Floats, stored: Floats) -> Iterator[_Shape]:
    """Yield the exponentials, logarithms and powers that a piece with these samples may be."""
    by_size = xs[np.argsort(np.abs(np.log(np.abs(xs) + 1e-300)))]  # those nearest to ±1 first
    near, nearest = (np.sort(by_size[:count])[[0, -1]] for count in (24, 3))

    def growth(points: Floats) -> float:
        first, second = np.diff(curve(points))
        return float(np.log(second / first))

    rate = growth(np.linspace(nearest[0], nearest[1], 3)) / float(np.ptp(nearest) / 2)
    yield from (_Shape("exp", scale=scale) for scale in (1.0, rate) if np.isfinite(scale))
    yield from (_Shape("tanh", scale=scale) for scale in (1.0, 0.5))  # the second is a sigmoid
    stored = stored[:32]
    for pole in np.r_[0, -1, 1, stored, -stored, -1 / stored, 1 / (2 - stored)].tolist():
        if np.isfinite(pole) and not xs[0] <= pole <= xs[-1]:
            sign = 1.0 if pole <= xs[0] else -1.0
            yield from (_Shape(name, 1, sign, -sign * pole) for name in _WITH_POLES)
            distances = np.geomspace(abs(near[0] - pole), abs(near[1] - pole), 3)
            exponent = growth(pole + sign * distances) / np.log(distances[1] / distances[0])
            if np.isfinite(exponent):
                scale = sign / (abs(pole) or 1)  # so that a high power does not overflow
                yield _Shape("power", exponent, scale, -scale * pole)


def _pieces(
    curve: BlackBox, knots: Floats, samples: list[Floats], ys: list[Floats], stored: Floats
) -> list[tuple[float, float, list[_Shape], Floats]]:
    """Return the longest pieces that one formula fits, with its shapes and their weights."""
    moderate = np.concatenate(ys)[np.abs(np.log10(np.abs(np.concatenate(samples)) + 1e-9)) < 1]
    size = np.abs(moderate if len(moderate) else np.concatenate(ys)).min() + 1.0

    def fit(start: int, stop: int, form: int | _Shape) -> tuple[list[_Shape], Floats] | None:
        shapes = _polynomial(form, knots[start], knots[stop]) if isinstance(form, int) else [form]
        weights = _fit(shapes, np.hstack(samples[start:stop]), np.hstack(ys[start:stop]), size)
        return None if weights is None else (shapes, weights)

    def longest(start: int, form: int | _Shape) -> tuple[int, Any]:
        stop, found, stride = start, None, 1
        while stride and stop < len(samples):
            longer = fit(start, end := min(stop + stride, len(samples)), form)
            stop, found, stride = (
                (end, longer, 2 * stride) if longer else (stop, found, stride // 2)
            )
        return stop, found

    start, bent, pieces = 0, list[_Shape](), list[Any]()
    while start < len(samples):
        if not len(samples[start]):  # too narrow to be more than a jump
            start += 1
            continue
        # A short piece of a smooth curve looks like a polynomial, so known shapes are tried too.
        fits = [longest(start, form) for form in bent]
        for degree in range(_MOST_DEGREE + 1):
            fits.append(longest(start, degree))
            if degree and fits[-1][0] == fits[-2][0] > start:
                break
        if not any(found for _, found in fits):
            shapes = _bent_shapes(curve, samples[start], stored)
            if not (shape := next((s for s in shapes if fit(start, start + 1, s)), None)):
                raise ValueError("no shape fits")
            start, bent, pieces = 0, [*bent, shape], []
            continue
        stop, (shapes, weights) = max(fits, key=lambda each: each[0])
        pieces.append((knots[start], knots[stop], shapes, weights))
        start = stop
    return pieces


def _measure_curve(
    curve: BlackBox,
    place: int,
    knots: Floats,
    samples: list[Floats],
    ys: list[Floats],
    stored: Floats,
) -> tuple[dict[CurveTerm, float], Staircase]:
    """Return the weighted terms of a curve of one input, and the steps that they leave over."""
    terms: dict[CurveTerm, float] = {}
    for low, high, shapes, weights in _pieces(curve, knots, samples, ys, stored):
        # The outermost pieces run on, so a logarithm has no answer where the step has none.
        ends = -np.inf if low == knots[0] else low, np.inf if high == knots[-1] else high
        terms |= {CurveTerm(place, *ends, s): w for s, w in zip(shapes, weights, strict=True)}
    inner = knots[1:-1]
    middles = [
        xs[np.abs(y).argmin()] if len(xs) else low / 2 + high / 2
        for xs, y, low, high in zip(samples, ys, knots, knots[1:], strict=False)
    ]
    points = np.insert(middles, range(1, len(middles)), inner)
    values = curve(points)
    rest = values - sum(w * t.shape.at(points.clip(t.low, t.high)) for t, w in terms.items())
    jumps = np.diff(rest)
    jumps[np.abs(jumps) <= 100 * _TOLERANCE * (1 + np.abs(values[1:]) + np.abs(values[:-1]))] = 0
    levels, anchor = np.append(0, np.cumsum(jumps)), np.abs(values).argmin()
    cuts = np.column_stack([np.nextafter(inner, -np.inf), inner]).ravel()
    is_kept = np.diff(cuts, append=np.inf) > 0
    levels = (levels - levels[anchor] + rest[anchor])[np.append(is_kept, True)]
    return terms, Staircase(place, cuts[is_kept], np.append(levels, 0))


def _samples(low: float, high: float) -> Floats:
    """Return numbers strictly inside a piece, with some of every size that it spans."""
    if high - low <= 1e-12 * max(abs(low), abs(high)):
        return np.zeros(0)
    xs = low + (high - low) * _NODES
    if high - low > 4 * min(abs(low), abs(high)):
        near = low if abs(low) < abs(high) else high
        xs = np.r_[xs, GRID * 1.1, near + GRID[np.abs(GRID) > 1e-3 * abs(near)] * 1.1]
    return np.unique(xs[(low < xs) & (xs < high)])


def measure_input(
    run: BlackBox, place: int, base: float, stored: Floats
) -> Iterator[tuple[int, dict[CurveTerm, float], Staircase]]:
    """Yield each output that changes with one input of a step, and its curve."""

    def accepts(xs: Floats) -> bool:
        try:
            return bool(np.all(np.abs(run(xs)) < 1e300))
        except Exception:  # each step has errors of its own
            return False

    probes = within_domain(accepts, np.union1d(GRID, stored[:_MOST_KNOTS]), base)
    inner = np.union1d(stored[:_MOST_KNOTS], [0.0])
    margin = 1e-9 * np.abs(probes[[0, -1]]) + 1e-300
    inner = inner[(probes[0] + margin[0] < inner) & (inner < probes[-1] - margin[1])]
    knots = np.r_[probes[0], inner, probes[-1]]
    samples = [*map(_samples, knots, knots[1:])]
    results = run(np.concatenate([*samples, inner, [base]]))
    for output in np.flatnonzero(differ(results, results[-1]).any(0)).tolist():
        ys = np.split(results[:, output], np.cumsum([*map(len, samples)]))[:-1]
        curve = lambda xs, output=output: run(xs)[:, output]  # noqa: E731
        terms, stairs = _measure_curve(curve, place, knots, samples, ys, stored)
        yield output, terms, stairs._replace(rows=stairs.rows - results[-1, output])
