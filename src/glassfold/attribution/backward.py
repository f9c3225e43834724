"""One pass forward and one back: what DeepLIFT, LRP and the gradient methods share.

A method gives each primitive its own backward rule, and `jax.vjp` of the ordinary walk carries
that through the schemes and sums it where a wire forks.
"""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from glassfold.attribution.blends import blended, chosen, ends, numbers_of
from glassfold.core.batches.entries import over
from glassfold.core.paths import Path, spelt_within
from glassfold.core.precision import Float
from glassfold.core.primitives.families import Rows
from glassfold.core.semantics.compiling import program
from glassfold.core.semantics.large import stages
from glassfold.core.semantics.probe import Probe
from glassfold.core.semantics.tuning import recomputing, tuned
from glassfold.core.semantics.walk import Rule, Scope, walk
from glassfold.core.term import Network
from glassfold.core.types import Type
from glassfold.core.values import Numeric, Value
from glassfold.ndarrays import Ints

Features = Callable[[], Ints]
Sinks = dict[tuple[str, str], jax.Array]  # by place and cause


class Found(NamedTuple):
    """A method's answer for a batch and one baseline."""

    scores: Value
    index: Any
    output: Numeric
    baseline_output: Numeric | None = None
    absorbed: dict[tuple[str, str], Numeric] | None = None  # by place and cause
    variance: Value = None  # of each score, where they are sampled


class Method(abc.ABC):
    uses_baseline: ClassVar[bool] = True
    promises_sum: ClassVar[bool] = True

    @abc.abstractmethod
    def __call__(
        self, net: Network, x: Value, baseline: Value, index: Ints, features: Features, dtype: Float
    ) -> Found:
        """`features()` gives the feature of each entry, for the rows that are real."""


class Backward(Method):
    """By default, the gradient."""

    def __call__(
        self, net: Network, x: Value, baseline: Value, index: Ints, features: Features, dtype: Float
    ) -> Found:
        run = _in_stages if stages(net) else _compiled
        return jax.device_get(run(self, net, x, baseline, index, dtype))

    def within(self, path: Path) -> "Backward":
        """The method for the part at `path`, taken as a network of its own."""
        return self

    def start(self, type_: Type, baseline: Value, x: Value) -> Value:
        """What goes forward."""
        return x

    def sides(self, type_: Type, value: Value) -> tuple[Value | None, Value]:
        """The baseline, if it went forward too, and the point."""
        return None, value

    def sinks(self, net: Network, rows: Rows) -> Sinks:
        """Zeros, whose cotangents are what the rules absorb."""
        return {}

    def rule(self, net: Network, sinks: Sinks) -> Rule:
        return blended

    def seed(self, output: jax.Array) -> jax.Array:
        """What starts backward from the chosen output."""
        return jnp.ones_like(output)

    @abc.abstractmethod
    def score(self, value: Value, cotangent: Value) -> jax.Array:
        """The relevance of an array or a token, from what went forward and what came back."""


def backward_pass(
    method: Backward, net: Network, start: Value, index: Numeric, rows: Rows, nudges: Value = None
) -> tuple[Found, Value]:
    """The answer at the input; and the cotangents of the nudges, if there are any."""

    def output(start: Value, sinks: Sinks, nudges: Value) -> tuple[jax.Array, Value]:
        probe = Probe() if nudges is None else Probe(True, nudges=nudges)
        y = walk(net, start, Scope(method.rule(net, sinks), rows, probe=probe))
        return _chosen(method, net.cod, y, index)

    value, pull, (found, at_baseline) = jax.vjp(
        output, start, method.sinks(net, rows), nudges, has_aux=True
    )
    at_input, absorbed, inside = pull(method.seed(value))
    scores = relevance(method, net.dom, start, at_input)
    return Found(scores, found, value, at_baseline, absorbed or None), inside


def _chosen(method: Backward, cod: Type, y: Value, index: Numeric) -> tuple[jax.Array, Value]:
    """The output that is explained; and its index, and its value at the baseline."""
    at_baseline, y = method.sides(cod, y)
    mask, found, value = chosen(cod, y, index)
    if at_baseline is not None:
        at_baseline = jnp.where(mask, numbers_of(cod, at_baseline)[0], 0).sum(1)
    return value, (found, at_baseline)


def relevance(method: Backward, type_: Type, value: Value, cotangent: Value) -> Value:
    return over(type_, lambda _, *both: method.score(*both), value, cotangent)


@program("method", "dtype")
def _compiled(
    method: Backward, net: Network, x: Value, baseline: Value, index: Numeric, dtype: Float
) -> Found:
    start = method.start(net.dom, *ends(net.dom, baseline, x, dtype))
    return backward_pass(method, net, start, index, Rows(len(index), dtype))[0]


def _in_stages(
    method: Backward, net: Network, x: Value, baseline: Value, index: Numeric, dtype: Float
) -> Found:
    """The same pass over a program for each stage. JAX derives the backward ones from those."""
    rows, parts = Rows(len(index), dtype), stages(net)
    start = method.start(net.dom, *ends(net.dom, baseline, x, dtype))

    def output(value: Value, sinks: list[Sinks]) -> tuple[jax.Array, Value]:
        for (path, stage), own in zip(parts, sinks, strict=True):
            value = _through(method.within(path), stage, value, own, rows)
        return _chosen_at_once(method, net.cod, value, index)

    sinks = [method.sinks(stage, rows) for _, stage in parts]
    value, pull, (found, at_baseline) = jax.vjp(output, start, sinks, has_aux=True)
    at_input, taken = pull(method.seed(value))
    absorbed = {
        (spelt_within(path, place), cause): amount
        for (path, _), own in zip(parts, taken, strict=True)
        for (place, cause), amount in own.items()
    }
    scores = relevance(method, net.dom, start, at_input)
    return Found(scores, found, value, at_baseline, absorbed or None)


@program("method", "rows")
def _through(method: Backward, stage: Network, value: Value, sinks: Sinks, rows: Rows) -> Value:
    return walk(stage, value, Scope(method.rule(stage, sinks), rows))


_chosen_at_once = jax.jit(_chosen, static_argnums=(0, 1))


def steered(y: Value, x: Value, pull: jax.tree_util.Partial) -> Value:
    """`y`, but with `pull` in place of the derivative: it maps a cotangent of `y` to one of `x`.

    It gets and gives only their floats, with None for lengths, children and tokens.
    """
    return eqx.combine(_steered(jax.lax.stop_gradient(floats(y)), floats(x), pull), y)


def floats(value: Value) -> Value:
    return eqx.filter(value, eqx.is_inexact_array)


@jax.custom_vjp
def _steered(y: Value, x: Value, pull: Callable[[Value], Value]) -> Value:
    return y


_steered.defvjp(lambda y, x, pull: (y, pull), lambda pull, back: (None, pull(back), None))


def run(net: Network, x: Value, index: Numeric, dtype: Float) -> tuple[jax.Array, jax.Array]:
    """On blends: the index that is meant, and the output there."""
    scope = Scope(blended, Rows(len(index), dtype), each_step=recomputing)
    return chosen(net.cod, walk(tuned(net), x, scope), index)[1:]
