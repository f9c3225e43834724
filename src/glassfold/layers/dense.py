"""The layers of a multilayer perceptron."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from glassfold.core.combinators import chain
from glassfold.core.precision import DOUBLE, SINGLE, as_weights
from glassfold.core.primitives.affine import Dropout
from glassfold.core.primitives.weighted import BatchNorm, Dense, Embedding, token_count, vector_size
from glassfold.core.pytrees import is_traced
from glassfold.core.term import Architecture, BuildSite, Network, Term, check_term
from glassfold.core.types import Array, Mismatch, Type, expect_array
from glassfold.core.values import Fixed
from glassfold.core.wiring import Wire, graph
from glassfold.errors import GlassfoldError, whole_number
from glassfold.layers import activations
from glassfold.layers.activations import Activation, activated
from glassfold.layers.shapes import concatenation
from glassfold.ndarrays import Bools, Floats


def layer(
    transition: ArrayLike, activation: Activation = None, mask: ArrayLike | None = None
) -> Network:
    """Make a dense layer from a given matrix of weights and biases, `transition`.

    It computes `α(T(x, 1))`, and is the layer `⟨T, M, α⟩` of Jacobs and Sprunger.

    Args:
        transition: The matrix T, which is k × (n+1) with the biases last. Float64 stays float64,
            and a list of Python floats counts as that.
        activation: The function α, as for `gf.activation`. By default there is none.
        mask: The matrix M. Training changes an entry of T only where this is true, so a masked
            entry is a frozen connection, or an absent one if it is 0. A k × n mask leaves the
            biases mutable, and a k × (n+1) mask covers them too.

    Returns:
        A network from `Array(n)` to `Array(k)`, which is ready to run.

    Example:
        >>> net = gf.layer([[2.0, 1.0]], "relu")  # max(2x + 1, 0)
        >>> net([3.0]).tolist(), net([-3.0]).tolist()
        ([7.0], [0.0])
    """
    matrix: Any = transition
    try:
        matrix = matrix if is_traced(matrix) else np.asarray(matrix)
    except ValueError:
        matrix = np.zeros(0)
    if matrix.ndim != 2 or matrix.shape[1] < 2 or matrix.dtype.kind not in "fiub":
        raise GlassfoldError(
            "The weights given to gf.layer must be a k × (n+1) matrix of numbers: a row for each "
            "of k outputs, with the weights of n inputs and then the bias."
        )
    site = BuildSite(np.random.default_rng(0), DOUBLE if matrix.dtype == DOUBLE else SINGLE)
    linear = _linear(matrix[:, :-1], matrix[:, -1], mask, site)
    return activated("layer", linear, activations.activation(activation), site)


def dense(
    units: int,
    activation: Activation = None,
    *,
    bias: bool | ArrayLike = True,
    mask: ArrayLike | None = None,
) -> Architecture:
    """A dense layer computes `α(Wx + b)`. If its input is a tuple, that is concatenated first.

    W is drawn from Glorot's uniform distribution.

    Args:
        units: The number of outputs.
        activation: The function α, as for `gf.activation`. By default there is none.
        bias: False for none, or the value to start from in place of 0: a number, or one for each
            unit.
        mask: A units × inputs matrix. Where it is false there is no connection. One more column
            covers the biases, and holds a bias at its starting value where it is false.

    Returns:
        An architecture from a vector, or a tuple of vectors, to `Array(units)`.

    Example:
        >>> net = gf.dense(3, "relu").init(gf.Array(4))
        >>> net.cod, net.weight_count  # 3 × 4 weights and 3 biases
        (Array(3), 15)
    """
    units, function = whole_number("units", units), activations.activation(activation)

    def build(dom: Type, site: BuildSite) -> Network:
        joining = [concatenation(dom, site)] if isinstance(dom, tuple) else []
        inputs = vector_size(joining[0].cod if joining else dom)
        bound = math.sqrt(6 / (inputs + units))
        weight = site.random.uniform(-bound, bound, (units, inputs))
        if mask is not None:
            weight = np.where(_full_mask(mask, units, inputs)[:, :-1], weight, 0)
        if np.shape(bias) not in ((), (1,), (units,)):
            raise GlassfoldError(
                f"`bias` must be one number, or one for each of the {units} units, but it has "
                f"shape {np.shape(bias)}."
            )
        start = None if bias is False else np.broadcast_to(0 if bias is True else bias, units)
        return activated(
            "dense", chain(*joining, _linear(weight, start, mask, site)), function, site
        )

    return Architecture("dense", build)


def _linear(
    weight: Floats, bias: np.ndarray | None, mask: ArrayLike | None, site: BuildSite
) -> Dense:
    units, inputs = weight.shape
    mutable = frozen = None
    if mask is not None:
        entries = _full_mask(mask, units, inputs)
        matrix = np.column_stack([weight, np.zeros(units) if bias is None else bias])
        mutable, frozen = Fixed(entries), Fixed(np.where(entries, 0, matrix).astype(site.dtype))
    weights = [None if part is None else as_weights(part, site.dtype) for part in (weight, bias)]
    return Dense(Array(inputs), site.double, units, *weights, mutable, frozen)  # type: ignore


def _full_mask(mask: ArrayLike, units: int, inputs: int) -> Bools:
    entries = np.asarray(mask)
    if entries.shape not in [(units, inputs), (units, inputs + 1)]:
        raise GlassfoldError(
            f"The mask has shape {entries.shape}, but must be {units} × {inputs}, "
            f"or {units} × {inputs + 1} to cover the biases too."
        )
    if not np.isin(entries, (0, 1)).all():
        raise GlassfoldError(
            "`mask` must hold only true and false, or 1 and 0, but it has other values."
        )
    return np.column_stack([entries, np.ones(units)])[:, : inputs + 1].astype(bool)


def embedding(units: int, *, scale: float = 0.1) -> Architecture:
    """An embedding maps each token to a trained vector, which starts uniformly at random.

    Args:
        units: The size of each vector.
        scale: The standard deviation of the starting values, whose mean is 0.

    Returns:
        An architecture from `Token(n)` to `Array(units)`. For a sequence of tokens, put it in
        `gf.map`.

    Example:
        >>> net = gf.map(gf.embedding(8)).init(gf.Seq(gf.Token(100)))
        >>> net.cod, net.weight_count
        (Seq(Array(8)), 800)
    """
    units = whole_number("units", units)
    if not 0 <= scale < math.inf:
        raise GlassfoldError(f"scale must be a finite number of at least 0, not {scale!r}.")

    def build(dom: Type, site: BuildSite) -> Network:
        table = site.uniform(scale * math.sqrt(3), token_count(dom), units)
        return Embedding(dom, site.double, units, table)

    return Architecture("embedding", build)


def dropout(rate: float, *, whole: bool = False) -> Architecture:
    """Zero each number with probability `rate` and scale up the rest, during training only.

    It follows Srivastava et al., 2014. Training here means `gf.fit` or `gf.training_mode`.

    Args:
        rate: The chance of dropping a number, at least 0 and less than 1. Those that are kept are
            divided by `1 − rate`.
        whole: Whether the array is kept or dropped as one. Under `gf.map` that is word dropout.

    Returns:
        An architecture without weights, whose output has the type of its input.

    Example:
        >>> import jax
        >>> net = gf.dropout(0.5).init(gf.Array(100))
        >>> ys, _ = gf.training_mode(net, np.ones((1, 100)), jax.random.key(0))
        >>> np.unique(ys).tolist(), np.unique(net(np.ones(100))).tolist()
        ([0.0, 2.0], [1.0])
    """
    if not isinstance(rate, int | float | np.number) or not 0 <= rate < 1:
        raise GlassfoldError(f"A dropout rate must be at least 0 and less than 1, not {rate!r}.")
    return Architecture("dropout", lambda dom, _: Dropout(dom, float(rate), bool(whole)))


def batch_norm(*, momentum: float = 0.1, epsilon: float = 1e-5) -> Architecture:
    """Standardise each channel, and then apply a trained scale and shift.

    It follows Ioffe and Szegedy, 2015. Training uses the batch's own mean and variance. Inference
    uses the running ones, so one example never affects another.

    Args:
        momentum: The share of the way by which each batch in training moves the running mean and
            variance toward its own. It is above 0 and at most 1.
        epsilon: A small number that is added to the variance, so that nothing is divided by 0.

    Returns:
        An architecture from an Array, with its channels last, to one of the same shape.

    Example:
        >>> net = gf.batch_norm().init(gf.Array(28, 28, 3))
        >>> net.cod, net.weight_count  # a scale and a shift for each channel
        (Array(28, 28, 3), 6)
    """
    if not 0 < momentum <= 1 or not epsilon > 0:
        raise GlassfoldError(
            "Batch norm needs a momentum in (0, 1] and an epsilon above 0, but got "
            f"momentum={momentum!r} and epsilon={epsilon!r}."
        )

    def build(dom: Type, site: BuildSite) -> Network:
        channels = expect_array(dom, least_rank=1).shape[-1]
        weights = site.full(1, channels), site.full(0, channels)
        running = Fixed(np.zeros(channels)), Fixed(np.ones(channels))
        return BatchNorm(dom, site.double, *weights, *running, float(momentum), float(epsilon))

    return Architecture("batch_norm", build)


def residual(branch: Term) -> Architecture:
    """Add a branch's output to its input: `x + branch(x)`.

    It is the skip connection of He et al., 2016.

    Args:
        branch: A layer or a network that takes an Array and gives one of the same shape.

    Returns:
        An architecture whose output has the type of its input.

    Example:
        >>> net = gf.residual(gf.relu).init(gf.Array(2))
        >>> net([-1.0, 3.0]).tolist()
        [-1.0, 6.0]
    """
    check_term(branch)

    def residual(x: Wire) -> Wire:
        y = branch(x)
        if getattr(y, "type", None) != getattr(x, "type", ()):
            raise Mismatch(getattr(y, "type", "an Array"), "The branch must keep its input's type.")
        return x + y

    return graph(residual)
