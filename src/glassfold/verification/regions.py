"""Where a claim is to hold: one box, or an L∞ perturbation of each of many examples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np

from glassfold.core.batches.entries import flat, live_entries, over, unflat
from glassfold.core.batches.packing import pack, size
from glassfold.core.batches.padding import example, loosened, take
from glassfold.core.precision import DOUBLE, Float
from glassfold.core.types import Array, Seq, Token, Tree, Type
from glassfold.core.values import Numeric, Value, is_traced
from glassfold.errors import GlassfoldError
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.verification.boxes import Box, boxed


class Neighbourhood(NamedTuple):
    """How far each entry may move from an example, and the limits that it stays within.

    Each is a number, or a tuple of the input's shape with an array or a number at each part. A
    token whose radius is not 0 ranges over all from `least` to `most`.
    """

    radius: Value
    least: Value = -np.inf
    most: Value = np.inf

    def spread(self, type_: Type, dtype: Float) -> "Neighbourhood":
        """With an array at each Array and Token of the type. A lone radius leaves tokens fixed."""

        def at_atoms(
            type_: Type, given: Value, for_tokens: Callable[..., float], is_lone: bool = False
        ) -> Value:
            if isinstance(type_, Seq | Tree):
                return at_atoms(type_.item, given, for_tokens, is_lone)
            if isinstance(type_, tuple):
                if not isinstance(given, tuple):
                    return tuple(at_atoms(part, given, for_tokens, True) for part in type_)
                if len(given) == len(type_):
                    return tuple(
                        at_atoms(*pair, for_tokens) for pair in zip(type_, given, strict=True)
                    )
            else:
                try:
                    if isinstance(type_, Array):
                        return np.broadcast_to(np.asarray(given, dtype), type_.shape)
                    return np.asarray(for_tokens(type_, float(given), is_lone), np.int32)
                except (TypeError, ValueError):
                    pass
            raise GlassfoldError(f"A radius or a limit for {type_} cannot be {given!r}.")

        spread = Neighbourhood(
            at_atoms(type_, self.radius, lambda _, radius, is_lone: radius != 0 and not is_lone),
            at_atoms(type_, self.least, lambda _, end, is_lone: 0 if is_lone else max(end, 0)),
            at_atoms(
                type_,
                self.most,
                lambda t, end, is_lone: min(np.inf if is_lone else end, t.count - 1),
            ),
        )
        if not all(
            np.all((leaf >= 0) & (leaf < np.inf)) for leaf in jax.tree.leaves(spread.radius)
        ):
            raise GlassfoldError("A radius is a finite number of at least 0.")
        return spread

    def ends(
        self, type_: Type, xs: Value, scale: jax.Array | float = 1, slack: float = 0
    ) -> tuple[Value, Value]:
        """Of a spread neighbourhood, around a batch. An example past a limit is still inside.

        A radius is multiplied by `scale`, and if it is not 0, gains `slack` times the end's size.
        """
        xp = jnp if is_traced((xs, scale)) else np

        def end(sign: int, limits: Value) -> Value:
            known = zip(jax.tree.leaves(self.radius), jax.tree.leaves(limits), strict=True)
            inward, outward = (xp.minimum, xp.maximum)[::sign]

            def moved(atom: Type, x: Numeric) -> Numeric:
                radius, limit = (xp.broadcast_to(a, x.shape) for a in next(known))
                if isinstance(atom, Token):
                    return xp.where(radius > 0, outward(x, limit), x)
                reach = scale * radius + (slack and slack * (radius > 0) * (xp.abs(x) + radius))
                return outward(x, inward(x + sign * reach, limit))

            return over(type_, moved, xs)

        return end(-1, self.least), end(1, self.most)


@final
@dataclass(frozen=True, eq=False)
class Region:
    """What `gf.box` and `gf.around` give."""

    # From the input's type to the batches of centres, lower ends and upper ends.
    _ends: Callable[[Type], tuple[Value, ...]]
    _is_many: bool
    # Ends that counterexamples keep within, if the true ones are not floats.
    _inner: Sequence[Floats] | Floats | None = None


def box(lower: Value, upper: Value) -> Region:
    """All the inputs from `lower` to `upper`, entry by entry. Both are written as an input is.

    Sequences must be equally long at both ends, and trees equally shaped.

    Args:
        lower, upper: The least and the greatest value of each entry, which are finite and belong to
            the box. A token ranges over all from its lower value to its upper one.

    Returns:
        A region, for `gf.verify`.

    Example:
        >>> net = gf.layer([[1.0, 1, 0]], "relu")  # max(a + b, 0)
        >>> result = gf.verify(net, gf.box([1, 2], [3, 4]), gf.in_range())
        >>> [round(float(end[0]), 6) for end in result.proved_range]
        [3.0, 7.0]
    """
    return Region(lambda type_: (None, *batch_of_ends(type_, [lower], [upper])), False)


def around(
    xs: Value, radius: Value = 0.0, *, limits: tuple[Value, Value] = (-np.inf, np.inf)
) -> Region:
    """A box around each of the examples `xs`, cut to the `limits`, such as (0, 1) for pixels.

    Args:
        xs: A batch of inputs: a list, stacked arrays or `gf.Padded` sequences.
        radius: How far each entry may move either way. It is a number, an array like one example's
            or one step's, or a tuple with one of these for each part of the input. A token given a
            radius of its own ranges over all tokens.
        limits: The least and the greatest value that an entry may move to, each written as `radius`
            is. An example that lies past a limit is still in its own box.

    Returns:
        A region for `gf.verify`, which then gives a verdict for each example.

    Example:
        >>> net = gf.layer([[1.0, 1, 0]], "relu")  # max(a + b, 0)
        >>> region = gf.around([[0.0, 0.0], [0.5, 0.4]], radius=0.1)
        >>> gf.verify(net, region, gf.in_range(high=1)).verdicts
        ['proved', 'refuted']
    """

    def ends(type_: Type) -> tuple[Value, Value, Value]:
        centres = batch_of(type_, xs)
        near = Neighbourhood(radius, *limits).spread(type_, DOUBLE)
        return centres, *near.ends(type_, centres)

    return Region(ends, True)


def batch_of(type_: Type, xs: Value, dtype: Float = DOUBLE) -> Value:
    """Padded to a bucket, so that few lengths are compiled."""
    store = pack(type_, xs, dtype)
    if not size(store):
        raise GlassfoldError("There are no examples.")
    return take(store if is_traced(xs) else loosened(store), np.arange(size(store), dtype=np.int32))


def batch_of_ends(
    type_: Type, lower: Value, upper: Value, dtype: Float = DOUBLE
) -> tuple[Value, Value]:
    low, high = (batch_of(type_, end, dtype) for end in (lower, upper))
    shapes = [jax.tree.map(np.shape, end) for end in (low, high)]
    frames = [over(type_, lambda *_: None, end) for end in (low, high)]
    if is_traced((low, high)):
        is_alike = shapes[0] == shapes[1]
    else:
        is_alike = shapes[0] == shapes[1] and jax.tree.all(jax.tree.map(np.array_equal, *frames))
    if not is_alike:
        raise GlassfoldError("The two ends of a box must have the same lengths and tree shapes.")
    if not is_traced((low, high)):
        _check_order(flat(type_, low), flat(type_, high))
    return low, high


def _check_order(lower: np.ndarray, upper: np.ndarray) -> None:
    if not (np.isfinite(lower).all() and np.isfinite(upper).all()):
        raise GlassfoldError("The ends of a box must be finite numbers.")
    if np.any(lower > upper):
        row, entry = np.argwhere(lower > upper)[0]
        raise GlassfoldError(
            f"The box is empty: at entry {entry} its lower end is {lower[row, entry]:g} and its "
            f"upper end is {upper[row, entry]:g}."
        )


def rounded(x: Numeric, dtype: Float, direction: int) -> Numeric:
    """The nearest number of the dtype in a direction, passing over those that may be flushed."""
    xp, tiny = jnp if is_traced(x) else np, float(np.finfo(dtype).tiny)
    with np.errstate(over="ignore", invalid="ignore", under="ignore"):
        near = x.astype(dtype)
        if x.dtype != dtype:
            fixed = jax.lax.stop_gradient(near) if is_traced(x) else near
            step = xp.nextafter(fixed, np.array(direction * np.inf, dtype)) - fixed
            near = xp.where((direction * (x - near) > 0) & xp.isfinite(step), near + step, near)
        flushed = xp.where(direction * x > 0, direction * tiny, 0).astype(dtype)
        return xp.where((xp.abs(near) < tiny) & (x != 0), flushed, near)


@final
@dataclass(frozen=True, eq=False)
class Boxes:
    """A region as rows of entries, in the network's dtype."""

    type: Type
    frame: Value  # a batch that has the lengths and the trees
    outer: Box  # holds the region
    inner: Box  # lies within it, or is as near as the dtype can come
    exact: Box
    centres: Floats
    is_token: Bools

    @staticmethod
    def of(region: Region, type_: Type, dtype: Float) -> "Boxes":
        if not isinstance(region, Region):
            raise GlassfoldError(
                "Give the inputs as gf.box(lower, upper) or gf.around(xs, radius)."
            )
        centres, low, high = region._ends(type_)
        live = live_entries(type_, low)
        lower, upper = (np.where(live, flat(type_, end), 0).astype(DOUBLE) for end in (low, high))
        _check_order(lower, upper)
        exact = Box(lower, upper)
        if region._inner is not None:
            exact = Box(*(np.reshape(end, lower.shape) for end in region._inner))
        first, last = rounded(exact.lower, dtype, 1), rounded(exact.upper, dtype, -1)
        with np.errstate(over="ignore"):
            nearest = exact.centre.astype(dtype)
            middles = nearest if centres is None else flat(type_, centres).astype(dtype)
        inner = Box(*(np.where(first <= last, end, nearest) for end in (first, last)))
        outer = Box(rounded(lower, dtype, -1), rounded(upper, dtype, 1))
        kinds = over(
            type_, lambda atom, a: np.full((1, *a.shape[1:]), isinstance(atom, Token)), low
        )
        is_token = flat(type_, kinds)[0]
        middles = np.where(is_token[None], np.floor(middles), middles)
        frame = over(type_, lambda _, a: np.broadcast_to(np.zeros((), dtype), a.shape), low)
        return Boxes(type_, frame, outer, inner, exact, middles, is_token)

    def __len__(self) -> int:
        return len(self.centres)

    def beside(self, constants: Floats) -> "Boxes":
        """The same boxes for a network that takes a pair: the input, and these rows of numbers."""
        extra = Boxes.of(around(constants), Array(constants.shape[1]), self.centres.dtype)
        both = jax.tree.map(
            lambda *pair: np.concatenate(pair, axis=-1),
            *((b.outer, b.inner, b.exact, b.centres, b.is_token) for b in (self, extra)),
        )
        return Boxes((self.type, extra.type), (self.frame, extra.frame), *both)

    def frame_of(self, rows: Ints | list[int]) -> Value:
        return jax.tree.map(lambda a: a[rows], self.frame)

    def example(self, row: int, entries: Floats) -> Value:
        """An input as the user writes one. It lies in the region as that was given, so where no
        number of the network's dtype does, it is float64."""
        inside = np.clip(entries, self.exact.lower[row], self.exact.upper[row])
        entries = entries if np.array_equal(inside, entries) else inside
        return example(value_of(self.type, self.frame_of([row]), entries[None]), 0)


def value_of(type_: Type, frame: Value, entries: Numeric) -> Value:
    def typed(atom: Type, leaf: Numeric) -> Numeric:
        return leaf.astype(np.int32) if isinstance(atom, Token) else leaf

    return over(type_, typed, unflat(type_, frame, entries))


def boxed_value(type_: Type, frame: Value, box: Box, dtype: Float) -> Value:
    return boxed(
        type_, *(value_of(type_, frame, end.astype(dtype)) for end in (box.lower, box.upper))
    )


def entries_of(type_: Type, value: Value) -> Floats:
    """The numbers of one value in a row, in the order that a padded row has them."""
    batch = batch_of(type_, [value])
    return flat(type_, batch)[live_entries(type_, batch)].astype(DOUBLE)
