"""Where a claim is to hold: a box, a union of boxes, or an L∞ perturbation of each example."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, final

import numpy as np

from glassfold.core.batches.entries import flat, live_entries, over, unflat
from glassfold.core.batches.packing import pack, size
from glassfold.core.batches.padding import example, round_capacities, take
from glassfold.core.precision import DOUBLE, Float
from glassfold.core.pytrees import is_traced, leaves_of, map_leaves
from glassfold.core.types import Array, Seq, Token, Tree, Type
from glassfold.core.values import Numeric, Value
from glassfold.deferred import jax, jnp
from glassfold.errors import GlassfoldError, whole_number
from glassfold.flat_graph.boxes import Box
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.verification.claims import numbers_in
from glassfold.verification.region import Region

_MOST_WHOLE = 2**24


class Neighbourhood(NamedTuple):
    """How far each input entry may move from an example (`radius`), and the limits that it must
    stay within (`least` and `most`).

    Each field is a number, an array, or for a tuple input a tuple of those. A token whose radius is
    not 0 may be any id from `least` to `most`.
    """

    radius: Value
    least: Value = -np.inf
    most: Value = np.inf

    def spread(self, type_: Type, dtype: Float) -> "Neighbourhood":
        """Broadcast `radius` and the limits on input values (`least` and `most`) to each Array and
        Token of the input type. One radius given for a whole tuple leaves its tokens fixed."""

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
            raise GlassfoldError(
                f"A radius or a limit for an input of type {type_} cannot be {given!r}. Give a "
                "number, an array of that shape, or a tuple with one for each part of the input."
            )

        spread = Neighbourhood(
            at_atoms(type_, self.radius, lambda _, radius, is_lone: radius != 0 and not is_lone),
            at_atoms(type_, self.least, lambda _, end, is_lone: 0 if is_lone else max(end, 0)),
            at_atoms(
                type_,
                self.most,
                lambda t, end, is_lone: min(np.inf if is_lone else end, t.count - 1),
            ),
        )
        if not all(np.all((leaf >= 0) & (leaf < np.inf)) for leaf in leaves_of(spread.radius)):
            raise GlassfoldError(
                f"The radius must be a finite number of at least 0, not {self.radius!r}."
            )
        return spread

    def ends(
        self, type_: Type, xs: Value, scale: jax.Array | float = 1, slack: float = 0
    ) -> tuple[Value, Value]:
        """Return the lower and upper corners of the box around each example. The box contains the
        example even if the example lies outside the limits.

        Call `spread` first. Each radius is multiplied by `scale`, and a nonzero radius then grows
        by `slack · (|x| + radius)`.
        """
        xp = jnp if is_traced((xs, scale)) else np

        def end(sign: int, limits: Value) -> Value:
            known = zip(leaves_of(self.radius), leaves_of(limits), strict=True)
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
class InputSet:
    """A set of inputs from `gf.box`, `gf.union` or `gf.around`, not yet checked against a network.

    It is either some boxes (`_ends`), which get one verdict together, or a neighbourhood of each of
    some `_examples`, which get a verdict each.
    """

    _whole: Sequence[int]
    _among: Mapping[int, Collection[int]] | None
    _ends: tuple[list[Value], list[Value]] | None = None  # the lower of each box, and the upper
    _examples: Value = None
    _near: Neighbourhood | None = None


def box(
    lower: Value,
    upper: Value,
    *,
    whole: Sequence[int] = (),
    among: Mapping[int, Collection[int]] | None = None,
) -> InputSet:
    """Return the region of all inputs that lie between `lower` and `upper` in every entry.

    Write `lower` and `upper` like inputs of the network, with the same sequence lengths and tree
    shapes as each other.

    Args:
        lower, upper: The least and the greatest value of each entry, which are finite and belong to
            the box. A token ranges over all from its lower value to its upper one.
        whole: The positions of the entries that take only whole numbers. They count from 0 through
            all the input's numbers and tokens, in the order that those are written.
        among: Maps the position of an entry to the only values that it takes, between its ends:
            tokens, categories or other whole numbers.

    Returns:
        A region, for `gf.verify`.

    Example:
        >>> net = gf.layer([[1.0, 1, 0]], "relu")  # max(a + b, 0)
        >>> result = gf.verify(net, gf.box([1, 2], [3, 4]), gf.in_range())
        >>> [round(float(end[0]), 6) for end in result.proved_range]
        [3.0, 7.0]
        >>> size = gf.activation("abs").init(gf.Array(1))
        >>> gf.verify(size, gf.box([-9], [9], among={0: {-5, 3}}), gf.in_range(2, 6)).verdict
        'proved'
    """
    return InputSet(whole, among, ([lower], [upper]))


def union(*boxes: InputSet) -> InputSet:
    """Return the union of some boxes, as one region with one verdict.

    Args:
        *boxes: Regions from `gf.box` or `gf.union`. They may differ in their lengths, but must
            have the same `whole` and `among`.

    Returns:
        A region, for `gf.verify`. Its `gf.keeps_class` needs a label.

    Example:
        >>> size = gf.activation("abs").init(gf.Array(1))
        >>> apart = gf.union(gf.box([-3], [-2]), gf.box([2], [4]))
        >>> gf.verify(size, apart, gf.in_range(1, 5)).verdict
        'proved'
    """
    ends = [box._ends for box in boxes if isinstance(box, InputSet) and box._ends]
    if not ends or len(ends) < len(boxes):
        raise GlassfoldError(
            "gf.union must get one or more regions, all made by gf.box or gf.union, but it got "
            "none, or something else such as a region from gf.around."
        )
    kinds = [(set(b._whole), {i: set(s) for i, s in (b._among or {}).items()}) for b in boxes]
    if any(kind != kinds[0] for kind in kinds):
        raise GlassfoldError(
            "The boxes given to gf.union must all have the same `whole` and `among`, but they "
            "differ. Make them equal, or verify each box in a separate call."
        )
    lower, upper = ([x for both in ends for x in both[side]] for side in (0, 1))
    return InputSet(boxes[0]._whole, boxes[0]._among, (lower, upper))


def around(
    xs: Value,
    radius: Value = 0.0,
    *,
    limits: tuple[Value, Value] = (-np.inf, np.inf),
    whole: Sequence[int] = (),
    among: Mapping[int, Collection[int]] | None = None,
) -> InputSet:
    """Return a box around each example in `xs`, reaching `radius` either way in each entry. It is
    clipped to `limits`, the least and greatest valid input values, such as (0, 1) for pixels.

    Args:
        xs: A batch of inputs: a list, stacked arrays or `gf.Padded` sequences.
        radius: How far each entry may move either way. It is a number, an array like one example's
            or one step's, or a tuple with one of these for each part of the input. A token given a
            radius of its own ranges over all tokens.
        limits: The least and the greatest value that an entry may move to, each written as `radius`
            is. An example that lies past a limit is still in its own box.
        whole, among: The entries that take only whole numbers, or only some, as in `gf.box`.

    Returns:
        A region for `gf.verify`, which then gives a verdict for each example.

    Example:
        >>> net = gf.layer([[1.0, 1, 0]], "relu")  # max(a + b, 0)
        >>> region = gf.around([[0.0, 0.0], [0.5, 0.4]], radius=0.1)
        >>> gf.verify(net, region, gf.in_range(high=1)).verdicts
        ['proved', 'refuted']
    """
    return InputSet(whole, among, None, xs, Neighbourhood(radius, *limits))


def batch_of(type_: Type, xs: Value, dtype: Float = DOUBLE) -> Value:
    """Pack examples into a batch. Its padded lengths are rounded up to standard sizes, so that JAX
    compiles for few shapes."""
    store = pack(type_, xs, dtype)
    if not size(store):
        raise GlassfoldError("There are no examples in the batch. Give at least one.")
    return take(
        store if is_traced(xs) else round_capacities(store), np.arange(size(store), dtype=np.int32)
    )


def batch_of_ends(
    type_: Type, lower: Value, upper: Value, dtype: Float = DOUBLE
) -> tuple[Value, Value]:
    low, high = (batch_of(type_, end, dtype) for end in (lower, upper))
    shapes = [map_leaves(np.shape, end) for end in (low, high)]
    frames = [over(type_, lambda *_: None, end) for end in (low, high)]
    if is_traced((low, high)):
        is_alike = shapes[0] == shapes[1]
    else:
        is_alike = shapes[0] == shapes[1] and jax.tree.all(map_leaves(np.array_equal, *frames))
    if not is_alike:
        raise GlassfoldError(
            "A box's `lower` and `upper` must have sequences of the same lengths and trees of the "
            "same shapes, but those given differ."
        )
    if not is_traced((low, high)):
        check_ends(Box(flat(type_, low), flat(type_, high)))
    return low, high


def check_ends(box: Box) -> None:
    lower, upper = box.lower, box.upper
    if not (np.isfinite(lower).all() and np.isfinite(upper).all()):
        raise GlassfoldError(
            "The lower and upper ends of an input box must be finite numbers, but one is infinite "
            "or NaN."
        )
    if np.any(lower > upper):
        row, entry = np.argwhere(lower > upper)[0]
        raise GlassfoldError(
            f"The box is empty: at entry {entry} its lower end is {lower[row, entry]:g} and its "
            f"upper end is {upper[row, entry]:g}."
        )


@final
@dataclass(frozen=True, eq=False)
class TypedRegion:
    """A region of flattened inputs, with the type and shapes needed to turn one back into an input
    of the network."""

    type: Type
    frame: Value  # a batch that has the lengths and the trees
    region: Region

    @staticmethod
    def of(region: "InputSet | TypedRegion", type_: Type, dtype: Float) -> "TypedRegion":
        if isinstance(region, TypedRegion):  # the region of an earlier proof
            if region.type != type_:
                raise GlassfoldError(
                    f"The region holds inputs of type {region.type}, but the network takes {type_}."
                )
            return region._in_precision(dtype)
        if not isinstance(region, InputSet):
            raise GlassfoldError(
                "`region` must come from gf.box(lower, upper), gf.around(xs, radius) or gf.union, "
                f"but it is of type {type(region).__name__}."
            )
        if region._near is None:
            centres, (low, high) = None, batch_of_ends(type_, *region._ends or ([], []))
        else:
            examples = batch_of(type_, region._examples)
            centres = flat(type_, examples)
            low, high = region._near.spread(type_, DOUBLE).ends(type_, examples)
        live = live_entries(type_, low)
        ends = Box(*(np.where(live, flat(type_, end), 0).astype(DOUBLE) for end in (low, high)))
        check_ends(ends)
        is_whole, sets = _whole_entries(region, is_token(type_, low), live)
        boxes = Region.of_entries(ends, ends, dtype, centres, is_whole, sets)
        return TypedRegion(
            type_, frame_like(type_, low, dtype), replace(boxes, is_union=region._near is None)
        )

    def _in_precision(self, dtype: Float) -> "TypedRegion":
        old = self.region
        if old.examples.dtype == dtype:
            return self
        rest = old.examples.astype(DOUBLE), old.domain.is_whole, old.domain.sets
        new = replace(Region.of_entries(old.boxes, old.boxes, dtype, *rest), is_union=old.is_union)
        return TypedRegion(self.type, frame_like(self.type, self.frame, dtype), new)

    def beside(self, constants: Floats) -> "TypedRegion":
        """Return a region of pairs `(x, c)`, where `x` lies in one of this region's boxes and `c`
        is fixed at that box's row of `constants`."""
        extra = TypedRegion.of(
            around(constants), Array(constants.shape[1]), self.region.examples.dtype
        )
        both = (self.type, extra.type), (self.frame, extra.frame)
        return TypedRegion(*both, self.region.beside(extra.region))

    def frame_of(self, rows: Ints | list[int]) -> Value:
        return map_leaves(lambda a: a[rows], self.frame)

    def example(self, row: int, entries: Floats) -> Value:
        """Convert a flattened input (`entries`) from the box number `row` back to the arrays,
        tuples and lists in which a user writes an input."""
        return example(value_of(self.type, self.frame_of([row]), entries[None]), 0)


def is_token(type_: Type, batch: Value) -> Bools:
    """Tell which entries of a flattened example of this batch are token ids."""
    kinds = over(type_, lambda atom, a: np.full(a.shape[1:], isinstance(atom, Token))[None], batch)
    return np.array(flat(type_, kinds)[0])


def frame_like(type_: Type, batch: Value, dtype: Float) -> Value:
    """Return a batch of zeros with the sequence lengths and tree shapes of `batch`. The zeros are
    broadcast, so they use no memory."""
    return over(type_, lambda _, a: np.broadcast_to(np.zeros((), dtype), a.shape), batch)


def _whole_entries(region: InputSet, is_whole: Bools, live: Bools) -> tuple[Bools, dict[int, Ints]]:
    """Return the mask of integer entries and the allowed values of each restricted entry. They come
    from the region's `whole` and `among`, with positions shifted to count padding."""
    places, among = np.flatnonzero(live[0]), region._among or {}
    if not isinstance(region._whole, Collection) or not isinstance(among, Mapping):
        raise GlassfoldError(
            "`whole` must be a list of positions, and `among` must be a dict from positions to "
            f"sets of values, but got whole={region._whole!r} and among={region._among!r}."
        )
    if (len(region._whole) or among) and np.any(live != live[:1]):
        raise GlassfoldError(
            "`whole` and `among` refer to entries by position, so all inputs must have the same "
            "length, but these differ. Verify sequences of different lengths in separate calls."
        )
    for position in (*region._whole, *among):
        is_flag = isinstance(position, bool | np.bool_)
        if is_flag or whole_number("A position", position, least=0) >= len(places):
            raise GlassfoldError(
                f"`whole` or `among` names the position {position}, but the input's entries are "
                f"numbered from 0 to {len(places) - 1}."
            )
        is_whole[places[position]] = True
    sets = {}
    for position, values in among.items():
        given = numbers_in(
            "The values in `among`", list(values) if isinstance(values, Collection) else values
        )
        if np.any((given % 1 != 0) | (abs(given) > _MOST_WHOLE)):  # float32 would round the rest
            raise GlassfoldError(
                f"The values in `among` must be whole numbers from -{_MOST_WHOLE:,} to "
                f"{_MOST_WHOLE:,}, but entry {position} has {values!r}."
            )
        sets[int(places[position])] = np.unique(given).astype(int)
    return is_whole, sets


def value_of(type_: Type, frame: Value, entries: Numeric) -> Value:
    def typed(atom: Type, leaf: Numeric) -> Numeric:
        return leaf.astype(np.int32) if isinstance(atom, Token) else leaf

    return over(type_, typed, unflat(type_, frame, entries))


def entries_of(type_: Type, value: Value) -> Floats:
    """Flatten one input or output of a network to a float64 vector, with no padding."""
    batch = batch_of(type_, [value])
    return flat(type_, batch)[live_entries(type_, batch)].astype(DOUBLE)
