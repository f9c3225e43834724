"""Backpropagation as the papers define it, one example and one layer at a time.

Feeding is a fold over the layers, learning is an unfold over them, and training is a fold over
the examples (Esteves, 4.1). `gf.fit` is the fast way to the same weights.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, final

import jax.numpy as jnp
import optax

from glassfold.core.combinators import Named, chain
from glassfold.core.compiling import program
from glassfold.core.erosion import pull_back
from glassfold.core.losses import as_loss, state_of
from glassfold.core.precision import computing_in, handed_over
from glassfold.core.primitives.weighted import Dense, precision_of
from glassfold.core.recursion import ana
from glassfold.core.running import dtype_for
from glassfold.core.term import Network, check_network
from glassfold.core.values import Value
from glassfold.errors import GlassfoldError

# The paper keeps the learning rate in the loss, so its update is T − ∇.
_PLAIN_DESCENT = optax.sgd(1.0)


def feed(net: Network, x: Value) -> list[Value]:
    """The states `a₀ = x` and `aᵢ = ℓᵢ(aᵢ₋₁)` before, between and after the layers."""
    x = state_of(check_network(net), x)
    with computing_in(dtype_for(net, x), net, x):
        states = functools.reduce(lambda states, layer: [*states, layer(states[-1])], net, [x])
    fed: list[Value] = handed_over(states)
    return fed


def layer_gradient(layer: Network, x: Value, loss: Any) -> Any:
    """`∇₍ₓ,L₎(T) = s · (x, 1)ᵀ`, where s is the erosion before the activation (Lemma 4.2).

    The mask plays no part here. It is applied when T is updated.
    """
    body = layer.body if isinstance(check_network(layer), Named) else layer  # type: ignore
    if not body.layers or not isinstance(body[0], Dense) or body[1:].weight_count:
        raise GlassfoldError("layer_gradient takes one dense layer, such as net[0].")
    linear, activation, x = body[0], body[1:], state_of(layer, x)
    with computing_in(precision_of(layer), layer, x):
        s = (activation << loss).erosion(linear(x))
        gradient = jnp.outer(s, jnp.concatenate([x, jnp.ones(1, x.dtype)]))
    return handed_over(gradient)


def backprop(net: Network, x: Value, loss: Any) -> Network:
    """Definition 5.1: each `Tᵢ` becomes `Tᵢ − Mᵢ ⊙ ∇(Tᵢ)`, at its own state and pulled-back loss.

    It is a functor (Theorem 5.2):
    `backprop(n >> p, x, loss) == backprop(n, x, p << loss) >> backprop(p, n(x), loss)`.
    """
    return Learner(net).step(x, loss).net


@final
@dataclass(frozen=True)
class _Pupil:
    layer: Network
    optimizer: Any
    memory: Any


@final
class Learner:
    """A network together with a training scheme: an Optax optimiser for each layer.

    By default that is the paper's plain descent. Learners compose with `>>`, and a step is a
    functor whatever the scheme, because each layer keeps its own optimiser state.

    >>> import glassfold as gf
    >>> examples = [([x], gf.squared_error([2 * x], rate=0.2)) for x in [1.0, -1.0] * 30]
    >>> gf.Learner(gf.layer([[0.0, 0.0]])).train(examples).net.transition.round(3).tolist()
    [[2.0, ...0.0]]
    """

    def __init__(self, net: Network, optimizer: Any = None) -> None:
        optimizer = _PLAIN_DESCENT if optimizer is None else optimizer
        self._net = check_network(net)
        with computing_in(precision_of(net), net):
            self._pupils = tuple(_Pupil(layer, optimizer, optimizer.init(layer)) for layer in net)

    @property
    def net(self) -> Network:
        return self._net

    def __rshift__(self, other: "Learner") -> "Learner":
        return _learner(self._net >> other._net, self._pupils + other._pupils)

    def step(self, x: Value, loss: Any) -> "Learner":
        """Learn from one example: unfold the new layers from the last, passing the erosion back."""

        def unfold(seed: tuple[int, Value]) -> Any:
            remaining, erosion = seed
            if not remaining:
                return []
            pupil = self._pupils[remaining - 1]
            gradient, erosion = pull_back(pupil.layer, states[remaining - 1], erosion)
            layer, memory = _descend(pupil.optimizer, pupil.layer, pupil.memory, gradient)
            taught = replace(pupil, layer=layer, memory=memory)
            return (lambda earlier: [*earlier, taught]), [(remaining - 1, erosion)]

        with computing_in(dtype_for(self._net, x), self._net, x):
            states = feed(self._net, x)
            pupils = ana(unfold, (len(self._pupils), as_loss(loss).erosion(states[-1])))
        return _learner(chain(*(pupil.layer for pupil in pupils), dom=self._net.dom), tuple(pupils))

    def train(self, examples: Iterable[tuple[Value, Any]]) -> "Learner":
        """Fold `step` over pairs of an input and its loss."""
        return functools.reduce(lambda learner, example: learner.step(*example), examples, self)


def _learner(net: Network, pupils: tuple[_Pupil, ...]) -> Learner:
    learner = object.__new__(Learner)
    learner._net, learner._pupils = net, pupils
    return learner


@program("optimizer")
def _descend(optimizer: Any, layer: Network, memory: Any, gradient: Network) -> tuple[Network, Any]:
    updates, memory = optimizer.update(gradient, memory, layer)
    return optax.apply_updates(layer, updates), memory
