"""Backpropagation as Jacobs and Sprunger define it, one example and one layer at a time.

Feeding is a fold over the layers, learning is an unfold over them, and training is a fold over
the examples (Esteves, 4.1). `gf.fit` is the fast way to the same weights.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, final

import jax.numpy as jnp
import optax

from glassfold.core.combinators import Named, chain
from glassfold.core.losses import LossLike, as_loss
from glassfold.core.precision import computing_in, to_caller
from glassfold.core.primitives.weighted import Dense, precision_of
from glassfold.core.recursion import ana
from glassfold.core.semantics.compiling import program
from glassfold.core.semantics.erosion import pull_back, state_of
from glassfold.core.semantics.running import dtype_for
from glassfold.core.term import Network, check_network
from glassfold.core.values import Value
from glassfold.errors import GlassfoldError
from glassfold.ndarrays import Floats

# The paper keeps the learning rate in the loss, so its update is T − ∇.
_PLAIN_DESCENT = optax.sgd(1.0)
Optimizer: TypeAlias = optax.GradientTransformation


def choose_optimizer(default: Optimizer, given: object) -> Optimizer:
    """Return the user's optimiser after checking it, or the default if none was given."""
    if given is not None and not (hasattr(given, "init") and hasattr(given, "update")):
        raise GlassfoldError(
            "optimizer must be an Optax optimiser, such as optax.adam(1e-3), not a "
            f"{type(given).__name__}."
        )
    return default if given is None else given


def feed(net: Network, x: Value) -> list[Value]:
    """Return the input `x` and then the output of each of the network's layers in turn.

    Args:
        net: The network. Its layers are the links of its chain: `net[0]`, `net[1]` and so on.
        x: One input.

    Returns:
        A list with one more state than there are layers, from `x` to `net(x)`.

    Example:
        >>> net = gf.layer([[2.0, 1.0]]) >> gf.layer([[-1.0, 0.0]])
        >>> [state.tolist() for state in gf.feed(net, [3.0])]
        [[3.0], [7.0], [-7.0]]
    """
    x = state_of(check_network(net), x)
    with computing_in(dtype_for(net, x), net, x):
        states = functools.reduce(lambda states, layer: [*states, layer(states[-1])], net, [x])
    return to_caller(states)


def layer_gradient(layer: Network, x: Value, loss: LossLike) -> Floats:
    """Return the gradient of a loss in one dense layer's weights and biases.

    It is `∇₍ₓ,L₎(T) = s · (x, 1)ᵀ`, where s is the loss's gradient (erosion) before the activation
    (Jacobs and Sprunger, Lemma 4.2). The mask plays no part here. It is applied when T is updated.

    Args:
        layer: A network of one dense layer and its activation, such as `net[0]`.
        x: One input of that layer.
        loss: A `gf.Loss` on the layer's output, or a function from that output to a number.

    Returns:
        The gradient of the loss in T: a k × (n+1) matrix with the biases last, like
        `layer.transition`.

    Example:
        >>> layer = gf.layer([[2.0, 1.0]])  # gives 7 at 3, so s = 7 − 5
        >>> gf.layer_gradient(layer, [3.0], gf.squared_error([5.0])).tolist()
        [[6.0, 2.0]]
    """
    body = layer.body if isinstance(check_network(layer), Named) else layer  # type: ignore
    if not body.layers or not isinstance(body[0], Dense) or body[1:].weight_count:
        raise GlassfoldError(
            f"layer_gradient must be given one dense layer, such as net[0], not {layer.label}."
        )
    linear, activation, x = body[0], body[1:], state_of(layer, x)
    with computing_in(precision_of(layer), layer, x):
        s = (activation << loss).erosion(linear(x))
        gradient = jnp.outer(s, jnp.concatenate([x, jnp.ones(1, x.dtype)]))
    return to_caller(gradient)


def backprop(net: Network, x: Value, loss: LossLike) -> Network:
    """Return the network after one step of gradient descent on one example.

    Each `Tᵢ` becomes `Tᵢ − Mᵢ ⊙ ∇(Tᵢ)`, at its own state and pulled-back loss (Jacobs and
    Sprunger, Definition 5.1). `gf.fit` is the fast way to train. This is a functor (Theorem 5.2):
    `backprop(n >> p, x, loss) == backprop(n, x, p << loss) >> backprop(p, n(x), loss)`.

    Args:
        net: The network before the step.
        x: One input.
        loss: A `gf.Loss` on the output, or a function from the output to a number. The learning
            rate is part of it, as in `gf.squared_error(target, rate=0.1)`.

    Returns:
        The network after one step of gradient descent. `net` is left as it is.

    Example:
        >>> net = gf.layer([[2.0, 1.0]])
        >>> gf.backprop(net, [3.0], gf.squared_error([5.0], rate=0.125)).transition.tolist()
        [[1.25, 0.75]]
    """
    return Learner(net).step(x, loss).net


@final
@dataclass(frozen=True)
class _LayerState:
    layer: Network
    optimizer: Optimizer
    optimizer_state: optax.OptState


@final
class Learner:
    """A network together with its update rule: an Optax optimiser for each layer.

    Learners compose with `>>`, and a step is a functor whatever the optimisers, because each layer
    keeps its own optimiser state. `learner.net` is the network as it has been trained so far.

    Args:
        net: The network to start from.
        optimizer: Any Optax optimiser. By default it is the plain descent of Jacobs and Sprunger's
            paper, whose learning rate is part of the loss.

    Example:
        >>> examples = [([x], gf.squared_error([2 * x + 1], rate=0.5)) for x in [1.0, -1.0]]
        >>> gf.Learner(gf.layer([[0.0, 0.0]])).train(examples).net.transition.tolist()
        [[2.0, 1.0]]
    """

    def __init__(self, net: Network, optimizer: Optimizer | None = None) -> None:
        optimizer = choose_optimizer(_PLAIN_DESCENT, optimizer)
        self._net = check_network(net)
        with computing_in(precision_of(net), net):
            self._layers = tuple(
                _LayerState(layer, optimizer, optimizer.init(layer)) for layer in net
            )

    @property
    def net(self) -> Network:
        return self._net

    def __rshift__(self, other: "Learner") -> "Learner":
        return _learner(self._net >> other._net, self._layers + other._layers)

    def step(self, x: Value, loss: LossLike) -> "Learner":
        """Take one training step on one example, passing the gradient back from the last layer.

        Args:
            x: One input.
            loss: A `gf.Loss` on the output for `x`, or a function from that output to a number.

        Returns:
            A new Learner, with its weights and optimiser states moved on. This one is left as it
            is.

        Example:
            >>> learner = gf.Learner(gf.layer([[2.0, 1.0]]))
            >>> learner.step([3.0], gf.squared_error([5.0], rate=0.125)).net.transition.tolist()
            [[1.25, 0.75]]
        """

        def unfold(seed: tuple[int, Value]) -> Any:
            remaining, erosion = seed
            if not remaining:
                return []
            old = self._layers[remaining - 1]
            gradient, erosion = pull_back(old.layer, states[remaining - 1], erosion)
            layer, optimizer_state = _descend(
                old.optimizer, old.layer, old.optimizer_state, gradient
            )
            new = replace(old, layer=layer, optimizer_state=optimizer_state)
            return (lambda earlier: [*earlier, new]), [(remaining - 1, erosion)]

        with computing_in(dtype_for(self._net, x), self._net, x):
            states = feed(self._net, x)
            layers = ana(unfold, (len(self._layers), as_loss(loss).erosion(states[-1])))
        return _learner(chain(*(each.layer for each in layers), dom=self._net.dom), tuple(layers))

    def train(self, examples: Iterable[tuple[Value, LossLike]]) -> "Learner":
        """Take one training step for each pair of an input and its loss.

        Args:
            examples: The pairs `(x, loss)`. Each gives one step, in this order.

        Returns:
            The Learner after the last step, whose `net` is the trained network.

        Example:
            >>> examples = [([x], gf.squared_error([2 * x + 1], rate=0.5)) for x in [1.0, -1.0]]
            >>> gf.Learner(gf.layer([[0.0, 0.0]])).train(examples).net([10.0]).tolist()
            [21.0]
        """
        return functools.reduce(lambda learner, example: learner.step(*example), examples, self)


def _learner(net: Network, layers: tuple[_LayerState, ...]) -> Learner:
    learner = object.__new__(Learner)
    learner._net, learner._layers = net, layers
    return learner


@program("optimizer")
def _descend(
    optimizer: Optimizer, layer: Network, optimizer_state: optax.OptState, gradient: Network
) -> tuple[Network, optax.OptState]:
    updates, optimizer_state = optimizer.update(gradient, optimizer_state, layer)
    return optax.apply_updates(layer, updates), optimizer_state
