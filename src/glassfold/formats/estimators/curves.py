"""Measures one step of a pipeline as a sum of curves, each of one input, and builds its layers.

A curve is cut into pieces at the numbers that the step stores, such as its knots. Each piece is a
polynomial, a logarithm, a power or an exponential, and the curve may jump between pieces.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn import preprocessing

from glassfold.core.wiring import Wire
from glassfold.formats.estimators.trials import differ, quietly
from glassfold.formats.estimators.uses import unsupported_error
from glassfold.formats.folding import Staircase, forest_of_staircases
from glassfold.formats.probing import GRID, BlackBox, stored_values, within_domain
from glassfold.layers.activations import activation
from glassfold.layers.dense import layer
from glassfold.layers.shapes import concat
from glassfold.ndarrays import Floats

_TOLERANCE = 1e-11  # of a piece's fit, relative to the size of its values
_MOST_DEGREE = 5
_NODES = (1 - np.cos(np.pi * (np.arange(12) + 0.5) / 12)) / 2  # Chebyshev's, from 0 to 1
_MOST_KNOTS = 2**14
_NUMPY = {"log": np.log, "exp": np.exp, "sqrt": np.sqrt, "reciprocal": np.reciprocal}


class _Shape(NamedTuple):
    """A function of a number: `function(scale · x + shift)`, or else a power of that."""

    function: str  # "whole" for a whole power, "power" for any other, or an activation's name
    exponent: float = 1
    scale: float = 1.0
    shift: float = 0.0

    def at(self, xs: Floats) -> Floats:
        xs = self.scale * xs + self.shift
        return _NUMPY[self.function](xs) if self.function in _NUMPY else xs**self.exponent


class _Term(NamedTuple):
    """A shape of one input, after that is clipped to the piece from `low` to `high`."""

    input: int
    low: float
    high: float
    shape: _Shape


def as_floats(values: Any) -> Floats:
    """Return what a step gave as a matrix, with zeros for the columns that are not numbers."""
    values = values.toarray() if hasattr(values, "toarray") else values
    if np.ndim(values) == 2 and getattr(values, "dtype", None) == np.dtype(float):
        return np.asarray(values)
    columns = [cells for _, cells in pd.DataFrame(values).infer_objects().items()]
    is_numeric = pd.api.types.is_numeric_dtype
    columns = [c.astype(object).infer_objects() if c.dtype == "category" else c for c in columns]
    numbers = [
        c.to_numpy(float, na_value=np.nan) if is_numeric(c) else np.zeros(len(c)) for c in columns
    ]
    return np.column_stack(numbers)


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
    near = np.sort(xs[np.argsort(np.abs(np.log(np.abs(xs) + 1e-300)))[:24]])[[0, -1]]

    def growth(points: Floats) -> float:
        first, second = np.diff(curve(points))
        return float(np.log(second / first))

    rate = growth(np.linspace(*near, 3)) / (np.ptp(near) / 2)
    yield from (_Shape("exp", scale=scale) for scale in (1.0, rate) if np.isfinite(scale))
    stored = stored[:32]
    for pole in np.r_[0, -1, 1, stored, -stored, -1 / stored, 1 / (2 - stored)].tolist():
        if np.isfinite(pole) and not xs[0] < pole < xs[-1]:
            sign = 1.0 if pole <= xs[0] else -1.0
            yield from (_Shape(name, 1, sign, -sign * pole) for name in _NUMPY if name != "exp")
            distances = np.geomspace(*np.abs(near - pole) + 1e-300, 3)
            exponent = growth(pole + sign * distances) / np.log(distances[1] / distances[0])
            if np.isfinite(exponent):
                yield _Shape("power", exponent, sign, -sign * pole)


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
                raise ValueError(f"between {knots[start]:.6g} and {knots[start + 1]:.6g}")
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
) -> tuple[dict[_Term, float], Staircase]:
    """Return the weighted terms of a curve of one input, and the steps that they leave over."""
    terms: dict[_Term, float] = {}
    for low, high, shapes, weights in _pieces(curve, knots, samples, ys, stored):
        # The outermost pieces run on, so a logarithm has no answer where the step has none.
        ends = -np.inf if low == knots[0] else low, np.inf if high == knots[-1] else high
        terms |= {_Term(place, *ends, s): w for s, w in zip(shapes, weights, strict=True)}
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


def _measure_input(
    run: BlackBox, place: int, base: float, stored: Floats
) -> Iterator[tuple[int, dict[_Term, float], Staircase]]:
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


def _clipped(x: Wire, terms: list[_Term]) -> Wire:
    """Return the argument of each term's shape. Their pieces must all have the same ends open."""
    low, high = np.array([(term.low, term.high) for term in terms]).T
    scale, shift = np.array([term.shape[2:] for term in terms]).T
    x = x[[term.input for term in terms]]
    if np.isfinite(low[0]) and np.isfinite(high[0]):
        return activation("ramp")((x - low) / (high - low)) * (scale * (high - low)) + (
            scale * low + shift
        )
    if np.isfinite(low[0]) or np.isfinite(high[0]):
        sign, end = (1.0, low) if np.isfinite(low[0]) else (-1.0, high)
        return activation("relu")((x - end) * sign) * (scale * sign) + (scale * end + shift)
    return x * scale + shift


def _features(x: Wire, terms: list[_Term]) -> Wire:
    shape, x = terms[0].shape, _clipped(x, terms)
    if shape.function == "whole":
        return x ** int(shape.exponent)
    if shape.function == "power":
        exponents = np.array([term.shape.exponent for term in terms])
        return activation("exp")(activation("log")(x + 1e-300) * exponents)
    return activation(shape.function)(x)


def curve_layers(function: Callable[[Any], Any], step: Any, given: Any) -> Callable[[Wire], Wire]:
    """Return layers that compute `function`, which `step` does, from the numbers of its input.

    `given` has some rows of that input.
    """
    given = given.toarray() if hasattr(given, "toarray") else given
    given = given.to_frame() if isinstance(given, pd.Series) else given
    numbers, name = as_floats(given), " ".join(repr(step).split())
    row = int(np.argmax(np.isfinite(numbers).all(1)))

    def run(place: int, xs: Floats) -> Floats:
        rows = pd.DataFrame(given).iloc[[row] * len(xs)].reset_index(drop=True)
        rows.isetitem(place, xs)  # type: ignore[arg-type]
        return as_floats(quietly(function, rows if hasattr(given, "iloc") else rows.to_numpy()))

    results = as_floats(quietly(function, given.copy()))
    bias, count = results[row].copy(), numbers.shape[1]
    weights, staircases = dict[_Term, Floats](), list[Staircase]()
    for place in np.flatnonzero(numbers.any(0) | pd.DataFrame(given).dtypes.eq(float)).tolist():
        stored, _ = stored_values(step, (place, count))
        read = lambda xs, place=place: run(place, xs)  # noqa: E731
        try:
            with np.errstate(all="ignore"):
                curves = [*_measure_input(read, place, numbers[row, place], stored)]
        except ValueError as where:
            raise unsupported_error(
                f"{where}, its step {name} is no polynomial, logarithm, power or exponential. Only "
                "before trees may a step be any function of a column"
            ) from None
        for output, terms, stairs in curves:
            unit = np.arange(len(bias)) == output
            for term, weight in terms.items():
                weights[term] = weights.get(term, 0) + weight * unit
            bias[output] += stairs.rows[0]
            if np.diff(stairs.rows[:-1]).any():
                staircases.append(
                    stairs._replace(rows=np.outer(stairs.rows - stairs.rows[0], unit))
                )
    groups: dict[Any, list[_Term]] = {}
    for term in weights:
        kind, exponent, *_ = term.shape
        key = np.isfinite(term.low), np.isfinite(term.high), kind, exponent * (kind == "whole")
        groups.setdefault(key, []).append(term)
    matrix = np.array([*(weights[term] for group in groups.values() for term in group), bias]).T

    def layers(x: Wire) -> Wire:
        parts = [forest_of_staircases(staircases, 0 * bias, count)(x)] if staircases else []
        if not groups:
            return sum(parts, layer(np.c_[np.zeros((len(bias), count)), bias])(x))
        return sum(parts, layer(matrix)(concat(tuple(_features(x, g) for g in groups.values()))))

    return layers


def _polynomial_layers(powers: Any) -> Callable[[Wire], Wire]:
    """Return layers that multiply each row of `powers`' powers of the inputs."""
    degree, one = max(1, powers.sum(1).max()), powers.shape[1]
    factors = np.array(
        [[*np.repeat(range(one), row), *[one] * (degree - row.sum())] for row in powers]
    )

    def layers(x: Wire) -> Wire:
        x = concat((x, x[:1] * 0.0 + 1.0))
        product, *others = (x[places.tolist()] for places in factors.T)
        for other in others:
            product = product * other
        return product

    return layers


def step_layers(step: Any, given: Any) -> Callable[[Wire], Wire]:
    """Return layers that do what a fitted step does. `given` has some rows of its input."""
    if type(step) is preprocessing.PolynomialFeatures:
        return _polynomial_layers(step.powers_)
    return curve_layers(step.transform, step, given)


def inverse_layers(step: Any, outputs: Floats) -> Callable[[Wire], Wire]:
    """Return layers that undo a fitted step of one column, which gave `outputs`."""
    if type(step) is preprocessing.PowerTransformer and step.standardize:
        scale, mean, bare = step._scaler.scale_, step._scaler.mean_, copy.copy(step)
        bare.standardize = False
        rest = inverse_layers(bare, outputs * scale + mean)
        return lambda y: rest(y * scale + mean)
    return curve_layers(step.inverse_transform, step, outputs)
