"""Losses as values that can be added, scaled and pulled back (Jacobs and Sprunger, section 3)."""

import abc
import math
from collections.abc import Callable
from typing import Any, final

import numpy as np

from glassfold.core.precision import Float, computing_in, to_caller, widest
from glassfold.core.pytrees import Pytree, is_traced
from glassfold.core.values import Numeric, Padded, TreeValue, Value
from glassfold.deferred import jax, jit, jnp
from glassfold.errors import GlassfoldError


class TypedPredicate(Pytree):
    """A loss function that knows the type of its input, such as `net << loss`."""

    @abc.abstractmethod
    def state(self, given: Value) -> tuple[Value, Float]:
        """Convert the loss's input to arrays, and return them with the dtype to compute in."""


@final
class Loss(Pytree):
    """A function from a state (a network's input, output or inner value) to a number.

    `loss(y)` is its value, `loss.erosion(y)` its gradient.

    Losses add, and scale by a number. `net << loss` is the loss `x ↦ loss(net(x))` on a network's
    input.

    Args:
        function: A function from a state, such as a network's output, to one number. Any that JAX
            can differentiate will do.

    Example:
        >>> loss = 3 * gf.Loss(lambda y: (y**2).sum())
        >>> float(loss(np.array([1.0, 2.0]))), loss.erosion(np.array([1.0, 2.0])).tolist()
        (15.0, [6.0, 12.0])
    """

    function: Callable[[Value], object]

    def __check_init__(self) -> None:
        if not callable(self.function):
            raise GlassfoldError(
                "A loss must be a function from a network's output to one number, such as "
                f"gf.squared_error(target), not {self.function!r}."
            )
        if self.function is cross_entropy or self.function is squared_error:
            raise GlassfoldError(f"Give the loss its target: gf.{self.function.__name__}(target).")

    def __call__(self, y: Value) -> Numeric:
        y, dtype = self._state(y)
        with computing_in(dtype, y):
            value = self._value(y)
        return to_caller(value)

    def erosion(self, y: Value) -> Value:
        """Return the gradient of the loss at a state, which Jacobs and Sprunger call its erosion.

        Args:
            y: The state. For a loss from `net << loss`, that is an input of the network.

        Returns:
            The derivative of the loss in each number of `y`, shaped like `y`. A token has no
            derivative, so it stands as it stood.

        Example:
            >>> loss = gf.layer([[2.0, 1.0]]) << gf.squared_error([0.0])  # ½ (2x + 1)²
            >>> loss.erosion([3.0]).tolist()
            [14.0]
        """
        y, dtype = self._state(y)
        with computing_in(dtype, y):
            gradient = _gradient(self, y)
        return to_caller(gradient)

    def _value(self, y: Value) -> jax.Array:
        value = jnp.asarray(self.function(y))
        if value.size != 1:
            raise GlassfoldError(
                f"A loss must give one number, but this one gave shape {value.shape}."
            )
        return value.reshape(())

    def _state(self, y: Value) -> tuple[Value, Float]:
        if isinstance(self.function, TypedPredicate):
            return self.function.state(y)
        y = _as_floats(as_arrays(y))
        return y, widest(y)

    def __add__(self, other: "Loss") -> "Loss":
        return Loss(_Combination((self, as_loss(other)), (1.0, 1.0)))

    def __mul__(self, factor: float) -> "Loss":
        return Loss(_Combination((self,), (float(factor),)))

    __rmul__ = __mul__


LossLike = Loss | Callable[[Value], Value]


def as_loss(loss: LossLike) -> Loss:
    return loss if isinstance(loss, Loss) else Loss(loss)


def _gradient(loss: Loss, y: Value) -> Value:
    value, pull = jax.vjp(loss._value, y)
    return without_integers(pull(jnp.ones_like(value))[0], y)


def without_integers(cotangent: Value, x: Value) -> Value:
    """Replace the entries of a gradient that belong to integer arrays of `x` by those arrays.

    Integers have no derivative. They are the tokens, the sequences' lengths and the trees'
    children.
    """
    return jax.tree.map(lambda d, a: a if d.dtype == jax.dtypes.float0 else d, cotangent, x)


@final
class _Combination(Pytree):
    losses: tuple[Loss, ...]
    factors: tuple[float, ...]

    def __call__(self, y: Value) -> Value:
        return sum(factor * loss(y) for factor, loss in zip(self.factors, self.losses, strict=True))


def summands(loss: Loss) -> list[tuple[float, Loss]]:
    """Return the factors and the losses that a loss is the sum of, or none if it is no sum."""
    if not isinstance(parts := loss.function, _Combination):
        return []
    return list(zip(parts.factors, parts.losses, strict=True))


def as_arrays(x: Value) -> Value:
    """Convert numbers, and nested lists of numbers, to arrays."""

    def is_plain(part: object) -> bool:
        return isinstance(part, list) and all(
            isinstance(item, int | float | np.number) or is_plain(item) for item in part
        )

    return jax.tree.map(lambda a: a if hasattr(a, "at") else np.asarray(a), x, is_leaf=is_plain)


def _as_floats(y: Value) -> Value:
    """Convert a loss's integer input, such as [1, 2], to floats, so that it has a gradient."""
    is_whole = isinstance(y, np.ndarray) and y.dtype.kind in "iub"
    return y.astype(float) if is_whole else y


def number_arrays(y: Value) -> list[Numeric]:
    """List the arrays of an output or a target, leaving out sequence lengths and tree structure."""
    if isinstance(y, TreeValue):
        return number_arrays(y.values)
    if isinstance(y, Padded):
        if y.lengths is None:
            return number_arrays(y.values)
        raise GlassfoldError(
            "This loss takes sequences without padding. Give the output and the target as plain "
            "arrays, not as gf.Padded with lengths."
        )
    if isinstance(y, tuple | list):
        return [array for part in y for array in number_arrays(part)]
    return [y]


def _pair_up(y: Value, target: Value) -> list[tuple[Numeric, Numeric]]:
    ys, targets = number_arrays(y), number_arrays(target)
    if len(ys) != len(targets):
        raise GlassfoldError(
            f"The target has {len(targets)} parts, but the state has {len(ys)}. Give one target "
            "array for each array of the output (the state) that the loss is applied to."
        )
    return list(zip(ys, targets, strict=True))


@final
class _SquaredError(Pytree):
    target: Value
    rate: float

    def __call__(self, y: Value) -> jax.Array:
        total: Any = 0
        for output, target in _pair_up(y, self.target):
            if squeeze_shape(output.shape) != squeeze_shape(target.shape):
                raise GlassfoldError(
                    f"The target has shape {target.shape}, but the state has {output.shape}. Give "
                    "a target shaped like the output (the state) that the loss is applied to."
                )
            total += _half_square(output, target.astype(output.dtype), self.rate)
        return total


def squeeze_shape(shape: tuple[int, ...]) -> list[int]:
    """Drop the axes of size 1 from a shape, since a target may leave them out."""
    return [size for size in shape if size != 1]


@jit
def _half_square(output: Numeric, target: Numeric, rate: float) -> jax.Array:
    return rate * jnp.square(output - target.reshape(output.shape)).sum() / 2


def squared_error(target: Value, *, rate: float = 1.0) -> Loss:
    """Return the loss `y ↦ ½ · rate · Σ (yᵢ − targetᵢ)²`.

    As in Jacobs and Sprunger's paper, the learning rate is part of the loss.

    Args:
        target: The output that is wanted. It is shaped like the output, but may leave out axes of
            size 1.
        rate: The factor on the loss, and so the size of a step of `gf.backprop`.

    Returns:
        A `gf.Loss` on one output, whose erosion is `rate · (y − target)`.

    Example:
        >>> loss = gf.squared_error([1.0, 0.0], rate=0.5)
        >>> float(loss([3.0, 1.0])), loss.erosion([3.0, 1.0]).tolist()
        (1.25, [1.0, 0.5])
    """
    return Loss(_SquaredError(as_arrays(target), _check_rate(rate)))


@final
class _CrossEntropy(Pytree):
    label: Value
    rate: float

    def __call__(self, y: Value) -> jax.Array:
        total: Any = 0
        for logits, label in _pair_up(y, self.label):
            check_labels(label, logits.shape, unlabelled=label.ndim > 0)
            total += softmax_cross_entropy(jnp.asarray(logits), jnp.asarray(label)).sum()
        return self.rate * total


def cross_entropy(label: Value, *, rate: float = 1.0) -> Loss:
    """Return the loss `logits ↦ −rate · log softmax(logits)[label]`, summed over steps or nodes.

    Args:
        label: A class number, counted from 0, or a distribution over the classes. A sequence or a
            tree has one at each step or node, and there −1 means unlabelled.
        rate: The factor on the loss, and so the size of a step of `gf.backprop`.

    Returns:
        A `gf.Loss` on one output's logits, which are the scores before any softmax.

    Example:
        >>> loss = gf.cross_entropy(1)
        >>> round(float(loss([0.0, 0.0])), 4)  # log 2
        0.6931
        >>> loss.erosion([0.0, 0.0]).round(4).tolist()
        [0.5, -0.5]
    """
    return Loss(_CrossEntropy(as_arrays(label), _check_rate(rate)))


@jit
def softmax_cross_entropy(logits: jax.Array, label: Numeric) -> jax.Array:
    """Return the cross-entropy along the last axis. The label −1 gives zero."""
    if label.shape != logits.shape:
        label = jax.nn.one_hot(label.astype(np.int32), logits.shape[-1], dtype=logits.dtype)
    label = label.astype(logits.dtype)
    return -(label * jnp.where(label == 0, 0, jax.nn.log_softmax(logits))).sum(-1)


def check_labels(labels: Numeric, logits: tuple[int, ...], unlabelled: bool) -> None:
    """Refuse labels that do not suit logits of this shape. If `unlabelled`, −1 is allowed."""
    if not logits or logits[-1] < 2:
        raise GlassfoldError(
            "Cross-entropy needs an output for each class, so at least 2, but the output has "
            f"shape {logits}."
        )
    if labels.shape not in (logits, logits[:-1]):
        raise GlassfoldError(
            f"The labels have shape {labels.shape}. For outputs of shape {logits} they must have "
            f"shape {logits[:-1]} (class numbers) or {logits} (distributions)."
        )
    if is_traced(labels):
        return
    labels = np.asarray(labels)
    if labels.shape == logits:
        if np.any(labels < 0) or not np.allclose(labels.sum(-1), 1, atol=1e-3):
            raise GlassfoldError(
                "The labels are shaped like the outputs, so cross-entropy reads them as "
                "probabilities. They must be at least 0 and sum to 1 over the classes, but some "
                "are negative or do not sum to 1."
            )
        return
    is_wrong = (labels < -unlabelled) | (labels >= logits[-1]) | (labels != np.floor(labels))
    if is_wrong.any():
        place = f" (label {np.argmax(is_wrong)}, counting from 0)" * (labels.size > 1)
        raise GlassfoldError(
            f"The network has {logits[-1]} outputs, so each label must be a whole number from 0 to "
            f"{logits[-1] - 1}, but one is {labels[is_wrong][0]!s}{place}."
        )


def _check_rate(rate: float) -> float:
    if not isinstance(rate, int | float | np.number) or not math.isfinite(rate):
        raise GlassfoldError(f"rate must be a finite number, not {rate!r}.")
    return float(rate)
