"""Import rules for `ai.onnx.ml`, the operators of trees, linear models and their preprocessing."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from glassfold.core.precision import Float
from glassfold.core.wiring import Wire
from glassfold.formats.onnx.importing import ensembles
from glassfold.formats.onnx.importing.ensembles import OF_LOGIT, OF_MARGIN, OF_PROBABILITY, Ensemble
from glassfold.formats.onnx.importing.growth import check_entries
from glassfold.formats.onnx.importing.lifting import lift_operator
from glassfold.formats.onnx.importing.operators import NodeCall, operator, require_integers
from glassfold.formats.onnx.importing.ops.arithmetic import elementwise, reduce_axes
from glassfold.formats.onnx.importing.ops.logic import impute
from glassfold.formats.onnx.importing.ops.moving import concat as join
from glassfold.formats.onnx.importing.ops.norms import lp_norm
from glassfold.formats.onnx.importing.ops.products import matmul
from glassfold.formats.onnx.importing.piecewise import equals, recode, step_function
from glassfold.formats.onnx.importing.splits import just_below
from glassfold.formats.onnx.importing.views import (
    DISPUTED,
    Operand,
    UnsupportedGraph,
    View,
    move_entries,
    reshape_wire,
)
from glassfold.layers.activations import activation, softmax
from glassfold.layers.shapes import concat, reduce
from glassfold.layers.transformer import MASKED_SCORE
from glassfold.ndarrays import Floats

ML = "ai.onnx.ml."


def _rounded_to(keys: Any) -> tuple[Floats, Floats]:
    """Return the run of numbers that a cast to integers, which rounds towards 0, takes to each."""
    keys = np.array(keys, float)
    starts = np.where(keys > 0, just_below(keys), keys - 1)
    return starts, np.where(keys < 0, keys, just_below(keys + 1))


def transformed(scores: Wire, transform: str, dtype: Float) -> Wire:
    """Apply a classifier's or a regressor's `post_transform` to one example's scores."""

    def flags(start: float, end: float) -> Wire:
        flag = step_function([start], [end], [1], [0], dtype)
        return concat(tuple(flag(scores[i : i + 1]) for i in range(scores.shape[0])))

    if transform in (OF_PROBABILITY, OF_MARGIN):
        return concat((1 - scores if transform == OF_PROBABILITY else -scores, scores))
    if transform == OF_LOGIT:
        return softmax()(concat((scores * 0.0, scores)))
    if transform == "SOFTMAX_ZERO":
        return softmax()(scores + flags(-1e-7, 1e-7) * MASKED_SCORE)
    if transform == "PROBIT":  # by Winitzki's approximation of the inverse of erf, as runtimes do
        log, sqrt = activation("log")(4 * scores * (1 - scores)), activation("sqrt")
        middle = 2 / (math.pi * 0.147) + log / 2
        size = sqrt(2 * activation("relu")(sqrt(middle**2 - log / 0.147) - middle))
        return (2 * flags(0.5, np.inf) - 1) * size
    if transform not in ("NONE", "SOFTMAX", "LOGISTIC"):
        raise UnsupportedGraph(f"its post_transform {transform} is unknown")
    last = softmax() if transform == "SOFTMAX" else activation("sigmoid")
    return scores if transform == "NONE" else last(scores)


def scores_of(sums: Wire, ensemble: Ensemble, dtype: Float) -> Wire:
    """Return a tree operator's scores, from the outputs of its forest."""
    if ensemble.aggregate in ("MIN", "MAX"):
        sign, count = 1.0 if ensemble.aggregate == "MAX" else -1.0, len(ensemble.trees)
        by_tree = reshape_wire(sums * sign, count, sums.shape[0] // count)
        sums = reduce("max", axis=0)(by_tree) * sign
    return transformed(sums, ensemble.transform, dtype)


def _rows(x: View) -> View:
    return move_entries(x, np.atleast_2d)


def _after_label(call: NodeCall, scores: View) -> list[Any]:
    """Return a classifier's outputs, of which only the scores may be read."""
    if len(call.wanted) > 1 and call.wanted[0]:
        raise UnsupportedGraph("the file needs its label, and a network gives only scores")
    return [None, scores][-len(call.wanted) :]


def _trees(call: NodeCall, x: View, *blanks: Any, **attributes: Any) -> list[Any]:
    """Import a tree operator. `blanks` are from a Where that makes large numbers NaN for it."""
    ensemble, dtype = ensembles.read_ensemble(attributes), call.trace.dtype
    if blanks:
        if not np.isnan(blanks[1].item()):
            raise UnsupportedGraph("comparing numbers before it is not supported")
        ensemble = ensemble._replace(trees=replace(ensemble.trees, largest=blanks[0].item()))
    forest = ensemble.forest(x.shape[-1], dtype)
    scores = lift_operator(
        call.trace, lambda x: scores_of(forest(x), ensemble, dtype), [_rows(x)], [1]
    )
    return _after_label(call, scores)


for _name in ensembles.TREE_OPERATORS:
    operator(_name)(_trees)


@operator(ML + "LinearRegressor")
def _linear(
    call: NodeCall,
    x: View,
    *,
    coefficients: Any,
    intercepts: Any = None,
    targets: int = 1,
    post_transform: str = "NONE",
) -> View:
    if targets == 1 and post_transform in ("LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"):
        raise UnsupportedGraph(f"{post_transform} of one output {DISPUTED}")
    weights = np.reshape(coefficients, (targets, x.shape[-1])).T
    y = matmul(call, _rows(x), weights, np.array(intercepts) if intercepts else None)
    return lift_operator(
        call.trace, lambda y: transformed(y, post_transform, call.trace.dtype), [y], [1]
    )


@operator(ML + "LinearClassifier")
def _linear_classifier(call: NodeCall, x: View, **given: Any) -> list[Any]:
    weights, transform = given["coefficients"], given.get("post_transform", "NONE")
    if (count := len(weights) // x.shape[-1]) == 1:
        if transform != "LOGISTIC":
            raise UnsupportedGraph(f"one score for two classes, without LOGISTIC, {DISPUTED}")
        transform = OF_LOGIT
    options = {"intercepts": given.get("intercepts"), "post_transform": transform}
    return _after_label(call, _linear(call, x, coefficients=weights, targets=count, **options))


@operator(ML + "Scaler")
def _scaler(call: NodeCall, x: View, *, offset: Any, scale: Any) -> View:
    return elementwise(call, lambda x, a, b: (x - a) * b, x, np.array(offset), np.array(scale))


@operator(ML + "Imputer")
def _imputer(call: NodeCall, x: View, **given: Any) -> View:
    kind = "int64" if given.get("imputed_value_int64s") else "float"
    fill, old = (
        np.array(given[f"imputed_value_{kind}s"], float),
        given.get(f"replaced_value_{kind}", 0),
    )
    if math.isnan(old):
        return impute(call, x, fill)
    if math.isinf(old):
        raise UnsupportedGraph("replacing infinity is not supported")
    is_old = equals(call.trace, x, old)
    return elementwise(
        call, lambda x, is_old, fill: x * (1 - is_old) + is_old * fill, x, is_old, fill
    )


@operator(ML + "Normalizer", norm=lambda norm: norm in ("MAX", "L1", "L2"))
def _normalizer(call: NodeCall, x: View, *, norm: str = "MAX") -> View:
    if norm != "MAX":
        return lp_norm(call, x, p=int(norm[1]))
    largest = reduce_axes(call, "max", x, [-1])
    is_zero = equals(call.trace, largest, 0)
    return elementwise(call, lambda x, a, b: x / (a + b), x, largest, is_zero)


@operator(ML + "Binarizer")
def _binarizer(call: NodeCall, x: View, *, threshold: float = 0.0) -> View:
    return recode(call.trace, x, [threshold], [np.inf], [1], 0)


@operator(ML + "OneHotEncoder", takes_tokens=True)
def _one_hot(call: NodeCall, x: View, *, cats_int64s: Any, zeros: int = 1) -> View:
    check_entries((count := len(cats_int64s)) ** 2)
    return recode(call.trace, x, *_rounded_to(cats_int64s), np.eye(count), np.zeros(count))


@operator(ML + "LabelEncoder", takes_tokens=True)
def _label_encoder(call: NodeCall, x: View, **given: Any) -> View:
    kind = "float" if "values_floats" in given else "int64"
    keys, values = (
        given.get("keys_int64s") or given.get("keys_floats"),
        given.get(f"values_{kind}s"),
    )
    if not (keys and values and np.isfinite(keys).all()):
        raise UnsupportedGraph("only a list of finite numbers is recoded, and only as numbers")
    starts, ends = _rounded_to(keys) if "keys_int64s" in given else (just_below(keys), keys)
    other = given.get(f"default_{kind}", -1 if kind == "int64" else 0)
    return replace(recode(call.trace, x, starts, ends, values, other), is_whole=kind == "int64")


@operator(ML + "ArrayFeatureExtractor", takes_tokens=True)
def _extract(call: NodeCall, x: View, indices: Operand) -> View:
    return move_entries(_rows(x), lambda ids: ids[..., require_integers(indices, "indices")])


@operator(ML + "FeatureVectorizer")
def _vectorize(call: NodeCall, *xs: View, inputdimensions: Any) -> View:
    parts = [move_entries(_rows(x), lambda ids: ids.reshape(len(ids), -1)) for x in xs]
    if [part.shape[1] for part in parts] != inputdimensions:
        raise UnsupportedGraph("cutting or padding its inputs is not supported")
    return join(call, *parts, axis=1)
