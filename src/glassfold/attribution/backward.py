"""The forward and backward pass that DeepLIFT, LRP and the gradient methods share.

A method gives each primitive its own backward rule, and `jax.vjp` of the ordinary forward pass
carries that through maps and loops, and sums it where a value is used twice.
"""

import abc
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np

from glassfold.attribution.blends import blend_rule, endpoints, numbers_of, select_output
from glassfold.attribution.stagewise import Sinks, Stagewise
from glassfold.core.batches.entries import over
from glassfold.core.paths import Path
from glassfold.core.precision import Float
from glassfold.core.primitives.families import Rows
from glassfold.core.semantics.compiling import program
from glassfold.core.semantics.large import stages
from glassfold.core.semantics.tuning import recomputing, tune_network
from glassfold.core.semantics.walk import Rule, Scope, walk
from glassfold.core.semantics.xla_options import for_rows
from glassfold.core.term import Network
from glassfold.core.types import Type
from glassfold.core.values import Numeric, Value
from glassfold.deferred import jax, jnp
from glassfold.ndarrays import Ints

Features = Callable[[], Ints]
Pullback = Callable[[Value], Value]


class Attribution(NamedTuple):
    """The attribution scores of a batch against one baseline, with the outputs they explain."""

    scores: Value
    index: Any
    output: Numeric
    baseline_output: Numeric | None = None
    absorbed: Mapping[tuple[str, str], Numeric] | None = None  # by place and cause
    variance: Value = None  # of each score, where they are sampled


class AttributionMethod(abc.ABC):
    """The base class of the methods that score each input entry by its effect on an output."""

    uses_baseline: ClassVar[bool] = True
    promises_sum: ClassVar[bool] = True

    @abc.abstractmethod
    def __call__(
        self, net: Network, x: Value, baseline: Value, index: Ints, features: Features, dtype: Float
    ) -> Attribution:
        """Score each input entry of a batch by its effect on the output at `index`.

        `features()` gives the feature that each entry belongs to, for the rows that are not
        padding.
        """


class Backward(AttributionMethod):
    """A method that passes scores backward through the network. By default it is the gradient."""

    def __call__(
        self, net: Network, x: Value, baseline: Value, index: Ints, features: Features, dtype: Float
    ) -> Attribution:
        given = self, net, x, baseline, index, dtype
        return jax.device_get(in_stages(*given)[0] if stages(net) else _compiled(*given))

    def within(self, path: Path) -> "Backward":
        """Return this method, adapted to run on the subnetwork at `path` alone."""
        return self

    def start(self, type_: Type, baseline: Value, x: Value) -> Value:
        """Return the input for the forward pass: `x`, which a method may pair with the baseline."""
        return x

    def sides(self, type_: Type, value: Value) -> tuple[Value | None, Value]:
        """Return a layer's value for the baseline (None if there is none) and for the input."""
        return None, value

    def sinks(self, net: Network, rows: Rows) -> Sinks:
        """Return zero arrays whose gradients will collect the relevance that layers absorb.

        Relevance is absorbed when it is not passed on to a layer's input, as a bias's share is.
        """
        return {}

    def rule(self, net: Network, sinks: Sinks) -> Rule:
        """Return the function that runs each primitive with this method's custom gradient."""
        return blend_rule

    def seed(self, output: jax.Array) -> jax.Array:
        """Return the gradient at the explained output, from which the backward pass starts."""
        return jnp.ones_like(output)

    @abc.abstractmethod
    def score(self, value: Value, cotangent: Value) -> jax.Array:
        """Return the relevance of an array or token from its value and gradient (`cotangent`)."""


def backward_pass(
    method: Backward, net: Network, start: Value, index: Numeric, rows: Rows
) -> Attribution:
    """Run a network forward and backward by a method's rules, and return the input's scores."""

    def output(start: Value, sinks: Sinks) -> tuple[jax.Array, Value]:
        y = walk(net, start, Scope(method.rule(net, sinks), rows))
        return _explained_output(method, net.cod, y, index)

    value, pull, (chosen_index, at_baseline) = jax.vjp(
        output, start, method.sinks(net, rows), has_aux=True
    )
    at_input, absorbed = pull(method.seed(value))
    scores = relevance(method, net.dom, start, at_input)
    return Attribution(scores, chosen_index, value, at_baseline, absorbed or None)


def _explained_output(
    method: Backward, cod: Type, y: Value, index: Numeric
) -> tuple[jax.Array, Value]:
    """Return each row's explained output, its index, and the baseline's output at that index."""
    at_baseline, y = method.sides(cod, y)
    mask, chosen_index, value = select_output(cod, y, index)
    if at_baseline is not None:
        at_baseline = jnp.where(mask, numbers_of(cod, at_baseline)[0], 0).sum(1)
    return value, (chosen_index, at_baseline)


def relevance(method: Backward, type_: Type, value: Value, cotangent: Value) -> Value:
    return over(type_, lambda _, *both: method.score(*both), value, cotangent)


@program("method", "dtype", tune=lambda index, **_: for_rows(len(index)))
def _compiled(
    method: Backward, net: Network, x: Value, baseline: Value, index: Numeric, dtype: Float
) -> Attribution:
    start = method.start(net.dom, *endpoints(net.dom, baseline, x, dtype))
    return backward_pass(method, net, start, index, Rows(len(index), dtype))


def in_stages(
    method: Backward,
    net: Network,
    x: Value,
    baseline: Value,
    index: Numeric,
    dtype: Float,
    places: Collection[str] = (),
) -> tuple[Attribution, dict[str, tuple[Value, Value]]]:
    """Run the backward pass stage by stage, and also return the value and cotangent at `places`."""
    start = method.start(net.dom, *endpoints(net.dom, baseline, x, dtype))
    run = Stagewise(method, stages(net) or [((), net)], start, Rows(len(index), dtype), places)
    value, (chosen_index, at_baseline), seed = _seed(method, net.cod, run.output, index)
    at_input, absorbed, inner = run.pull(seed)
    scores = relevance(method, net.dom, start, at_input)
    return Attribution(scores, chosen_index, value, at_baseline, absorbed or None), inner


@program("method", "cod")
def _seed(method: Backward, cod: Type, y: Value, index: Numeric) -> tuple[jax.Array, Value, Value]:
    """Return what `_explained_output` does, and the cotangent of `y` that the pass starts from."""
    value, pull, chosen = jax.vjp(
        lambda y: _explained_output(method, cod, y, index), y, has_aux=True
    )
    return value, chosen, pull(method.seed(value))[0]


def pullback(function: Callable[..., Value], *saved: Value) -> Pullback:
    """Return the function of a cotangent, with the arrays that it needs bound as a pytree."""
    return jax.tree_util.Partial(function, *saved)


def with_pullback(y: Value, x: Value, pull: Pullback) -> Value:
    """Return `y` with a custom derivative: `pull` maps a gradient at `y` to a gradient at `x`.

    `pull` sees only the float arrays of `y` and `x`, with None in place of their integer arrays.
    """
    return with_floats(_with_pullback()(jax.lax.stop_gradient(floats_of(y)), floats_of(x), pull), y)


def floats_of(value: Value) -> Value:
    """Return a value with None in place of all but its float arrays."""

    def is_float(leaf: object) -> bool:
        is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic)
        return is_array and jax.dtypes.issubdtype(leaf.dtype, np.inexact)  # type: ignore[attr-defined]

    return jax.tree.map(lambda leaf: leaf if is_float(leaf) else None, value)


def with_floats(floats: Value, value: Value) -> Value:
    """Return `value` with other float arrays, which come as `floats_of` gives them."""
    return jax.tree.map(
        lambda new, old: old if new is None else new, floats, value, is_leaf=lambda a: a is None
    )


@functools.cache
def _with_pullback() -> Callable[[Value, Value, Pullback], Value]:
    identity = jax.custom_vjp(lambda y, x, pull: y)
    identity.defvjp(lambda y, x, pull: (y, pull), lambda pull, back: (None, pull(back), None))
    return identity


def run_blended(
    net: Network, x: Value, index: Numeric, dtype: Float
) -> tuple[jax.Array, jax.Array]:
    """Return the index and the value of each row's explained output.

    The input's tokens are blends: interpolations between the embeddings of two tokens.
    """
    scope = Scope(blend_rule, Rows(len(index), dtype), each_step=recomputing)
    return select_output(net.cod, walk(tune_network(net), x, scope), index)[1:]
