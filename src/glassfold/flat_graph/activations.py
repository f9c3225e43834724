"""The named activations, with one class for each.

A class gives its function and derivative in NumPy, and says where the function bends. Its DeepLIFT
multipliers, its interval and its linear relaxation all follow from those.
"""

import abc
import math
from typing import ClassVar, Literal, TypeAlias

import numpy as np

from glassfold.flat_graph.boxes import Box, Numbers, namespace
from glassfold.ndarrays import Floats

CONVEX, STRAIGHT, CONCAVE = 1, 0, -1
# A rounding error is a share of 1 + |f(x)|, of |f(x)|, or of 1 + |x| + |f(x)|.
ErrorScale: TypeAlias = Literal["absolute", "relative", "with the input"]
FUNCTIONS: dict[str, "ScalarFunction"] = {}  # every subclass, by its name


class ScalarFunction(abc.ABC):
    """An activation function `ℝ → ℝ`. `joints` are the inputs at which its curvature changes, and
    `pieces` says whether it is convex, straight or concave before, between and after them."""

    name: ClassVar[str]
    joints: tuple[float, ...] = ()
    pieces: tuple[int, ...] = ()
    minimum_at: float | None = None  # if it falls and then rises; otherwise it must be monotone
    kinks: tuple[float, ...] = ()  # if it is piecewise linear
    left_slope: float | None = None  # if it is a ReLU: linear left of 0, with slope 1 to the right
    limits: tuple[float, float] | None = None  # if it only clips a number to these
    phase: float | None = None  # if it is the wave sin(x + phase), whose pieces have no end
    is_step = False  # whether it rises by jumps alone, from one whole number to another
    shifts: tuple[float, float] | None = None  # if it rounds to whole numbers: f(x) − x is in these
    is_exact = False  # whether computing it rounds nothing
    is_nonnegative = False  # even after rounding
    error: ErrorScale = "absolute"
    roundings = 16  # the most that computing it may err, in roundings of its `error_scale`
    has_pole = False  # whether some finite input gives a value that is not finite

    def __init_subclass__(cls) -> None:
        FUNCTIONS[cls.name] = cls()

    @abc.abstractmethod
    def _value(self, x: Floats) -> Floats: ...

    @abc.abstractmethod
    def _derivative(self, x: Floats) -> Floats:
        """Return the derivative at `x`. At a kink it must equal JAX's, or DeepLIFT's scores would
        depend on whether NumPy or JAX ran the batch."""

    def __call__(self, x: Numbers) -> Numbers:
        if namespace(x) is np:
            return self._value(x)
        from glassfold.core.primitives.jax_functions import ACTIVATIONS  # JAX is loaded already

        return ACTIVATIONS[self.name](x)

    def derivative(self, x: Numbers) -> Numbers:
        if (xp := namespace(x)) is np:
            return self._derivative(x)
        import jax

        return jax.jvp(self, (x,), (xp.ones_like(x),))[1]

    def error_scale(self, x_size: Numbers, y_size: Numbers) -> Numbers:
        """Return the magnitude that the function's rounding error is proportional to, given the
        magnitudes of its input and its output."""
        if self.error == "relative":
            return y_size
        return 1 + x_size + y_size if self.error == "with the input" else 1 + y_size

    def is_continuous_on(self, x: Box) -> Numbers:
        """Tell for each input interval whether the function is continuous on it. Return None if it
        is continuous on all real numbers."""
        return None

    def point_with_slope(self, slope: Numbers) -> Numbers:
        """Solve `f'(x) = slope` for the `x` at which this activation is concave, to place a tangent
        line. In the activation's convex part, the same slope is at `−x`. Return None if there is no
        formula, so that the caller uses bisection."""
        return None

    def jump_after(self, values: Floats) -> Floats:
        """Return the input at which a step function rises from each of these values to the next."""
        return 0 * values if self.shifts is None else values - self.shifts[0]


def _sigmoid(x: Floats) -> Floats:
    return 1 / (1 + np.exp(-x))


def _erf(x: Floats) -> Floats:
    from scipy.special import erf  # slow to import

    return erf(x)


def _normal_cdf(x: Floats) -> Floats:
    from scipy.special import ndtr

    return ndtr(x)


def _as_float(mask: Numbers, like: Floats) -> Floats:
    return mask.astype(like.dtype)


class Relu(ScalarFunction):
    name, joints, pieces = "relu", (0.0,), (STRAIGHT, STRAIGHT)
    kinks, left_slope, is_exact, limits = (0.0,), 0.0, True, (0.0, math.inf)

    def _value(self, x: Floats) -> Floats:
        return np.maximum(x, 0)

    def _derivative(self, x: Floats) -> Floats:
        return _as_float(x > 0, x)


class LeakyRelu(ScalarFunction):
    name, joints, pieces = "leaky_relu", (0.0,), (STRAIGHT, STRAIGHT)
    kinks, left_slope = (0.0,), 0.01
    error = "relative"

    def _value(self, x: Floats) -> Floats:
        return np.maximum(x, 0.01 * x)

    def _derivative(self, x: Floats) -> Floats:
        return 0.01 + 0.99 * _as_float(x >= 0, x)


class Abs(ScalarFunction):
    name, joints, pieces, minimum_at = "abs", (0.0,), (STRAIGHT, STRAIGHT), 0.0
    kinks, left_slope, is_exact = (0.0,), -1.0, True

    def _value(self, x: Floats) -> Floats:
        return np.abs(x)

    def _derivative(self, x: Floats) -> Floats:
        return 2 * _as_float(x >= 0, x) - 1


class Ramp(ScalarFunction):
    name, joints, pieces = "ramp", (0.0, 0.5, 1.0), (STRAIGHT,) * 4  # the slope is read off at 0.5
    kinks, is_exact, limits = (0.0, 1.0), True, (0.0, 1.0)

    def _value(self, x: Floats) -> Floats:
        return np.minimum(np.maximum(x, 0), 1)

    def _derivative(self, x: Floats) -> Floats:
        return (_as_float((x > 0) & (x < 1), x) + _as_float((x > 0) & (x <= 1), x)) / 2


class Elu(ScalarFunction):
    name, joints, pieces = "elu", (0.0,), (CONVEX, STRAIGHT)

    def _value(self, x: Floats) -> Floats:
        return np.where(x > 0, x, np.expm1(x))

    def _derivative(self, x: Floats) -> Floats:
        return np.exp(np.minimum(x, 0))


class Gelu(ScalarFunction):
    name, joints, pieces = "gelu", (-math.sqrt(2), math.sqrt(2)), (CONCAVE, CONVEX, CONCAVE)
    minimum_at = -0.7517915246935645
    error = "with the input"

    def _value(self, x: Floats) -> Floats:
        return x * _normal_cdf(x)

    def _derivative(self, x: Floats) -> Floats:
        return _normal_cdf(x) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi)


class Silu(ScalarFunction):
    name, joints = "silu", (-2.3993572805154675, 2.3993572805154675)
    pieces, minimum_at = (CONCAVE, CONVEX, CONCAVE), -1.2784645427610738
    error = "with the input"

    def _value(self, x: Floats) -> Floats:
        return x * _sigmoid(x)

    def _derivative(self, x: Floats) -> Floats:
        return _sigmoid(x) * (1 + x * _sigmoid(-x))


class Softplus(ScalarFunction):
    name, pieces = "softplus", (CONVEX,)

    def _value(self, x: Floats) -> Floats:
        return np.logaddexp(x, 0)

    def _derivative(self, x: Floats) -> Floats:
        return _sigmoid(x)


class Tanh(ScalarFunction):
    name, joints, pieces = "tanh", (0.0,), (CONVEX, CONCAVE)

    def _value(self, x: Floats) -> Floats:
        return np.tanh(x)

    def _derivative(self, x: Floats) -> Floats:
        return 1 - np.square(np.tanh(x))

    def point_with_slope(self, slope: Numbers) -> Numbers:
        xp = namespace(slope)
        return xp.arccosh(1 / xp.sqrt(xp.clip(slope, 1e-30, 1)))


class Sigmoid(ScalarFunction):
    name, joints, pieces = "sigmoid", (0.0,), (CONVEX, CONCAVE)
    roundings = 6

    def _value(self, x: Floats) -> Floats:
        return _sigmoid(x)

    def _derivative(self, x: Floats) -> Floats:
        return (y := _sigmoid(x)) * (1 - y)

    def point_with_slope(self, slope: Numbers) -> Numbers:
        return 2 * FUNCTIONS["tanh"].point_with_slope(4 * slope)


class Erf(ScalarFunction):
    name, joints, pieces = "erf", (0.0,), (CONVEX, CONCAVE)

    def _value(self, x: Floats) -> Floats:
        return _erf(x)

    def _derivative(self, x: Floats) -> Floats:
        return 2 / math.sqrt(math.pi) * np.exp(-x * x)


class Square(ScalarFunction):
    name, pieces, minimum_at, is_nonnegative = "square", (CONVEX,), 0.0, True
    error, roundings = "relative", 2

    def _value(self, x: Floats) -> Floats:
        return np.square(x)

    def _derivative(self, x: Floats) -> Floats:
        return 2 * x

    def point_with_slope(self, slope: Numbers) -> Numbers:
        return -slope / 2


class Sqrt(ScalarFunction):
    name, pieces, is_nonnegative, has_pole = "sqrt", (CONCAVE,), True, True
    error = "relative"

    def _value(self, x: Floats) -> Floats:
        return np.sqrt(x)

    def _derivative(self, x: Floats) -> Floats:
        return 0.5 / np.sqrt(x)


class Reciprocal(ScalarFunction):
    name, joints, pieces, has_pole = "reciprocal", (0.0,), (CONCAVE, CONVEX), True
    error = "relative"

    def _value(self, x: Floats) -> Floats:
        return np.reciprocal(x)

    def _derivative(self, x: Floats) -> Floats:
        return -np.square(1 / x)

    def is_continuous_on(self, x: Box) -> Numbers:
        return (x.lower > 0) | (x.upper < 0)


class Exp(ScalarFunction):
    name, pieces, is_nonnegative, has_pole = "exp", (CONVEX,), True, True  # it overflows

    def _value(self, x: Floats) -> Floats:
        return np.exp(x)

    def _derivative(self, x: Floats) -> Floats:
        return np.exp(x)

    def error_scale(self, x_size: Numbers, y_size: Numbers) -> Numbers:
        return (1 + namespace(x_size).minimum(x_size, 800)) * y_size

    def point_with_slope(self, slope: Numbers) -> Numbers:
        xp = namespace(slope)
        return -xp.log(xp.maximum(slope, 0))


class Log(ScalarFunction):
    name, pieces, has_pole = "log", (CONCAVE,), True

    def _value(self, x: Floats) -> Floats:
        return np.log(x)

    def _derivative(self, x: Floats) -> Floats:
        return np.reciprocal(x)


class Sin(ScalarFunction):
    name, phase = "sin", 0.0
    error, roundings = "with the input", 3

    def _value(self, x: Floats) -> Floats:
        return np.sin(x)

    def _derivative(self, x: Floats) -> Floats:
        return np.cos(x)


class Cos(ScalarFunction):
    name, phase = "cos", math.pi / 2
    error, roundings = "with the input", 3

    def _value(self, x: Floats) -> Floats:
        return np.cos(x)

    def _derivative(self, x: Floats) -> Floats:
        return -np.sin(x)


class Sign(ScalarFunction):
    name, is_step, is_exact = "sign", True, True

    def _value(self, x: Floats) -> Floats:
        return np.sign(x)

    def _derivative(self, x: Floats) -> Floats:
        return np.zeros_like(x)


class Floor(Sign):
    name, shifts = "floor", (-1.0, 0.0)

    def _value(self, x: Floats) -> Floats:
        return np.floor(x)


class Ceil(Sign):
    name, shifts = "ceil", (0.0, 1.0)

    def _value(self, x: Floats) -> Floats:
        return np.ceil(x)


class Round(Sign):
    name, shifts = "round", (-0.5, 0.5)

    def _value(self, x: Floats) -> Floats:
        return np.rint(x)


class Trunc(Sign):
    name, shifts = "trunc", (-1.0, 1.0)

    def _value(self, x: Floats) -> Floats:
        return np.trunc(x)

    def jump_after(self, values: Floats) -> Floats:
        return values + (values >= 0)
