"""Builds the layers for one step of a pipeline that bends or multiplies its inputs."""

import copy
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from scipy.special import ndtri
from sklearn import preprocessing

from glassfold.core.wiring import Wire
from glassfold.formats.estimators.curves import CurveTerm, measure_input
from glassfold.formats.estimators.trials import quietly
from glassfold.formats.estimators.uses import unsupported_error
from glassfold.formats.folding import Staircase, forest_of_staircases
from glassfold.formats.probing import stored_values
from glassfold.layers.activations import activation
from glassfold.layers.dense import layer
from glassfold.layers.shapes import concat
from glassfold.ndarrays import Floats

Layers: TypeAlias = Callable[[Wire], Wire]
_SLACK = 1e-13  # relative; above the rounding of the layers before a step
_MARGIN = 1e-7  # how near to either end a normal QuantileTransformer takes a number to be there


def as_floats(values: Any) -> Floats:
    """Return what a step gave as a matrix, with zeros for the columns that are not numbers."""
    values = values.toarray() if hasattr(values, "toarray") else values
    if isinstance(values, np.ndarray) and values.ndim == 2 and values.dtype == float:
        return values
    columns = [cells for _, cells in pd.DataFrame(values).infer_objects().items()]
    is_numeric = pd.api.types.is_numeric_dtype
    columns = [c.astype(object).infer_objects() if c.dtype == "category" else c for c in columns]
    numbers = [
        c.to_numpy(float, na_value=np.nan) if is_numeric(c) else np.zeros(len(c)) for c in columns
    ]
    return np.column_stack(numbers)


def _clipped(x: Wire, terms: list[CurveTerm]) -> Wire:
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


def _features(x: Wire, terms: list[CurveTerm]) -> Wire:
    shape, x = terms[0].shape, _clipped(x, terms)
    if shape.function == "whole":
        return x ** int(shape.exponent)
    if shape.function == "power":
        exponents = np.array([term.shape.exponent for term in terms])
        return activation("exp")(activation("log")(x + 1e-300) * exponents)
    return activation(shape.function)(x)


def _curve_layers(
    function: Callable[[Any], Any], step: Any, given: Any, knots: Any = None, is_exact: bool = True
) -> Layers:
    """Return layers that compute `function`, which `step` does, from the numbers of its input.

    `given` has some rows of that input. `knots` holds numbers at which the curves may change their
    form, besides those that the step stores. Unless the input `is_exact`, a number within rounding
    of a jump counts as being at it, since many rows may be tied there.
    """
    given = given.toarray() if hasattr(given, "toarray") else given
    given = given.to_frame() if isinstance(given, pd.Series) else given
    numbers, name = as_floats(given), " ".join(repr(step).split())
    row = int(np.argmax(np.isfinite(numbers).all(1)))

    def run(place: int, xs: Floats) -> Floats:
        rows = pd.DataFrame(given).iloc[[row] * len(xs)].reset_index(drop=True)
        rows.isetitem(place, xs)
        return as_floats(quietly(function, rows if hasattr(given, "iloc") else rows.to_numpy()))

    results = as_floats(quietly(function, given.copy()))
    bias, count = results[row].copy(), numbers.shape[1]
    weights, staircases = dict[CurveTerm, Floats](), list[Staircase]()
    is_float = np.array([dtype.kind == "f" for dtype in pd.DataFrame(given).dtypes])
    for place in np.flatnonzero(numbers.any(0) | is_float).tolist():
        stored, _ = stored_values((step, knots), (place, count))
        read = lambda xs, place=place: run(place, xs)  # noqa: E731
        try:
            with np.errstate(all="ignore"):
                curves = [*measure_input(read, place, numbers[row, place], stored)]
        except ValueError:
            raise unsupported_error(
                f"its step {name} is not made of polynomials, logarithms, powers or exponentials. "
                "Only before trees may a step be any function of a column"
            ) from None
        for output, terms, stairs in curves:
            unit = np.arange(len(bias)) == output
            for term, weight in terms.items():
                weights[term] = weights.get(term, 0) + weight * unit
            bias[output] += stairs.rows[0]
            if np.diff(stairs.rows[:-1]).any():
                cuts, rows = stairs.cuts, np.outer(stairs.rows - stairs.rows[0], unit)
                slack = _SLACK * (not is_exact) * (np.abs(cuts) + abs(numbers[row, place]) + 1)
                cuts = cuts + np.where(np.isin(cuts, [*stored, 0]), slack, -slack)
                staircases.append(Staircase(place, np.maximum.accumulate(cuts), rows))
    groups: dict[Any, list[CurveTerm]] = {}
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


def _polynomial_layers(powers: Any) -> Layers:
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


def _power_layers(step: Any) -> Layers:
    """Return the layers of a `PowerTransformer`, whose exponents may be too steep to measure."""

    def box_cox(x: Wire, exponents: Floats) -> Wire:
        exponents = np.where(np.abs(exponents) < 1e-9, 1e-9, exponents)  # close to a logarithm
        return (activation("exp")(activation("log")(x) * exponents) - 1.0) / exponents

    def layers(x: Wire) -> Wire:
        if step.method == "box-cox":
            y = box_cox(x, step.lambdas_)
        else:
            above, below = (activation("relu")(side) + 1.0 for side in (x, -x))
            y = box_cox(above, step.lambdas_) - box_cox(below, 2 - step.lambdas_)
        return (y - step._scaler.mean_) / step._scaler.scale_ if step.standardize else y

    return layers


def step_layers(step: Any, given: Any, is_exact: bool = True) -> Layers:
    """Return layers that do what a fitted step does. `given` has some rows of its input, and
    `is_exact` says that the layers will get that input with no rounding."""
    if type(step) is preprocessing.PowerTransformer:
        return _power_layers(step)
    if type(step) is preprocessing.PolynomialFeatures:
        return _polynomial_layers(step.powers_)
    if not _is_normal_quantiles(step):
        return _curve_layers(step.transform, step, given, None, is_exact)
    uniform, (lowest, highest) = copy.copy(step), step.quantiles_[[0, -1]]
    uniform.output_distribution = "uniform"

    def shares(table: Any) -> Floats:
        xs, ps = as_floats(table), as_floats(uniform.transform(table))
        return np.select([xs - _MARGIN < lowest, xs + _MARGIN > highest], [0.0, 1.0], ps)

    first = _curve_layers(shares, step, given, (lowest + _MARGIN, highest - _MARGIN), is_exact)
    return lambda x: _probit(first(x))


def _is_normal_quantiles(step: Any) -> bool:
    return type(step) is preprocessing.QuantileTransformer and step.output_distribution == "normal"


def _probit(shares: Wire) -> Wire:
    """Return the normal quantiles of some shares. Each half is smooth in its logarithm."""
    low, high = np.log([_MARGIN - np.spacing(1), 0.5])
    knots = (*np.interp(np.linspace(0, 1, 97) ** 2, [0, 1], [high, low]).tolist(),)
    lower_half = _curve_layers(
        lambda logs: ndtri(np.exp(logs.clip(low, high))), None, np.ones((1, *shares.shape)), knots
    )
    below, above = (activation("log")(activation("relu")(p) + 1e-30) for p in (shares, 1 - shares))
    return lower_half(below) - lower_half(above)


def inverse_layers(step: Any, outputs: Floats) -> Layers:
    """Return layers that undo a fitted step of one column, which gave `outputs`."""
    if type(step) is preprocessing.PowerTransformer and step.standardize:
        scale, mean, bare = step._scaler.scale_, step._scaler.mean_, copy.copy(step)
        bare.standardize = False
        rest = inverse_layers(bare, outputs * scale + mean)
        return lambda y: rest(y * scale + mean)
    if _is_normal_quantiles(step):
        rest = _curve_layers(
            lambda shares: step.inverse_transform(ndtri(shares.clip(0, 1)).clip(-9, 9)),
            step,
            np.full((1, 1), 0.5),
            (_MARGIN, 1 - _MARGIN),
        )
        return lambda y: rest(activation("erf")(y * 0.5**0.5) * 0.5 + 0.5)
    return _curve_layers(step.inverse_transform, step, outputs)
