"""Sequences and trees as arrays, and the wrapper that keeps a constant out of training."""

import hashlib
from typing import Any, TypeAlias, cast, final

import numpy as np
from numpy.typing import ArrayLike

from glassfold.core.pytrees import Leafless, Pytree, is_traced
from glassfold.deferred import jax, jnp
from glassfold.errors import GlassfoldError

# A value is made of arrays, tuples, Padded and TreeValue, as its Type describes. Python's types
# cannot say more.
Value: TypeAlias = Any
Numeric: TypeAlias = jax.Array | np.ndarray  # inside a program or outside


@final
class Padded(Pytree):
    """Sequences padded to a common length. What lies past their real lengths affects no result.

    Args:
        values: The steps, with their padding. For one example time is first. For a batch the
            examples are first and time is second.
        lengths: How many steps are real: a number for one example, and one for each in a batch.
            None means that every place is used.

    Example:
        >>> xs = gf.Padded(np.array([[1.0, 2.0, 3.0], [4.0, 99.0, 99.0]]), np.array([3, 1]))
        >>> gf.reduce("sum").init(gf.Seq(gf.Array())).batch(xs).tolist()
        [6.0, 4.0]
    """

    values: Value
    lengths: Any = None


@final
class TreeValue(Pytree):
    """A binary tree in post-order, so children come before their parent and the root is last.

    `gf.tree` makes one from nested lists. A batch has one more leading axis, and `lengths`.

    Args:
        values: An item for each node.
        children: `children[i]` holds the positions of node i's left and right child, or (-1, -1)
            for a leaf.
        lengths: How many nodes of each tree are real, where the rest are padding. None means all.

    Example:
        >>> pair = gf.TreeValue(np.array([7, 8, 0]), np.array([[-1, -1], [-1, -1], [0, 1]]))
        >>> np.array_equal(pair.children, gf.tree([7, 8]).children)
        True
    """

    values: Value
    children: Any
    lengths: Any = None


def tree(nested: object) -> TreeValue:
    """Make a tree whose branches are lists or tuples, and whose leaves are tokens or arrays.

    Args:
        nested: The branches, one inside another. A branch of more than two is grouped from the
            left, and a branch of one is its child. The leaves all have one shape, and a leaf that
            is a vector must be an array, since a list is read as a branch.

    Returns:
        A `gf.TreeValue`, with `values` and `children` in post-order. Inner nodes hold zeros.

    Example:
        >>> t = gf.tree([[7, 8], 9])
        >>> t.values.tolist(), t.children.tolist()
        ([7, 8, 0, 9, 0], [[-1, -1], [-1, -1], [0, 1], [-1, -1], [2, 3]])
    """
    join = object()
    leaves: dict[int, Any] = {}
    children: list[tuple[int, int]] = []
    roots: list[int] = []
    work = [nested]
    while work:
        next_ = work.pop()
        if isinstance(next_, list | tuple):
            if not next_:
                raise GlassfoldError(
                    "gf.tree was given an empty list or tuple. Each branch of a tree must have at "
                    "least one child."
                )
            for later in reversed(next_[1:]):
                work += [join, later]
            work.append(next_[0])
            continue
        if next_ is join:
            right, left = roots.pop(), roots.pop()
            children.append((left, right))
        else:
            leaves[len(children)] = np.asarray(next_)
            children.append((-1, -1))
        roots.append(len(children) - 1)
    if len({leaf.shape for leaf in leaves.values()}) > 1:
        raise GlassfoldError("The leaves of a tree must all have the same shape.")
    blank = np.zeros_like(leaves[0])
    values = np.stack([leaves.get(node, blank) for node in range(len(children))])
    return TreeValue(values, np.array(children, np.int32))


@final
class Fixed(Leafless):
    """A constant array in a network, hidden from optimisers because it is not a pytree leaf.

    Two constants are equal if their contents are. A constant that JAX is tracing has no contents
    yet, so it equals only itself.
    """

    __slots__ = ("_key", "array")

    def __init__(self, array: ArrayLike, as_it_is: bool = False) -> None:
        """Keep a read-only copy of the array. With `as_it_is`, a JAX array is kept uncopied."""
        self._key: object = id(self) if is_traced(array) else None
        self.array = cast(np.ndarray, array)
        if not (is_traced(array) or (as_it_is and isinstance(array, jax.Array))):
            self.array = np.array(array, order="C")
            self.array.flags.writeable = False

    def _hashed(self) -> object:
        if self._key is None:
            content = hashlib.blake2b(self.array.tobytes(), digest_size=16).digest()
            self._key = self.array.shape, self.array.dtype.str, content
        return self._key

    def like(self, x: jax.Array) -> jax.Array:
        """Return the constant in the dtype of `x`, with leading axes to broadcast against it."""
        shape = (1,) * (x.ndim - self.array.ndim) + self.array.shape
        return jnp.asarray(self.array.astype(x.dtype).reshape(shape))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fixed) and self._hashed() == other._hashed()

    def __hash__(self) -> int:
        return hash(self._hashed())

    def __repr__(self) -> str:
        return f"Fixed({self.array.dtype}{list(self.array.shape)})"


def extent(x: Padded | TreeValue) -> tuple[int, int]:
    """Return the number of rows and the padded length of a batch of sequences or trees."""
    rows, capacity = jax.tree.leaves(x.values)[0].shape[:2]
    return rows, capacity


def lengths_of(x: Padded | TreeValue) -> jax.Array:
    rows, capacity = extent(x)
    return jnp.full(rows, capacity, jnp.int32) if x.lengths is None else jnp.asarray(x.lengths)


def live_places(x: Padded | TreeValue) -> jax.Array | None:
    """Return a mask of a batch's real steps or nodes, or None if it has no padding."""
    if x.lengths is None:
        return None
    return jnp.arange(extent(x)[1], dtype=jnp.int32)[None] < jnp.asarray(x.lengths)[:, None]


def select(keep: Numeric | None, value: Value, other: Value | None = None) -> Value:
    """Return `value` where the mask `keep` is true, and elsewhere `other` (by default zeros).

    The mask covers the leading axes of each array.
    """
    if keep is None:
        return value

    def choose(new: Numeric, old: jax.Array | None = None) -> Numeric:
        xp = np if isinstance(new, np.ndarray) and isinstance(keep, np.ndarray) else jnp
        spread = keep.reshape(keep.shape + (1,) * (new.ndim - keep.ndim))
        return xp.where(spread, new, xp.zeros((), new.dtype) if old is None else old)

    return jax.tree.map(choose, value) if other is None else jax.tree.map(choose, value, other)


def with_capacity(values: Value, capacity: int) -> Value:
    """Truncate or zero-pad a batch of sequences to `capacity` steps."""

    def resize(leaf: jax.Array) -> jax.Array:
        missing = max(0, capacity - leaf.shape[1])
        return jnp.pad(leaf[:, :capacity], [(0, 0), (0, missing)] + [(0, 0)] * (leaf.ndim - 2))

    return jax.tree.map(resize, values)


def fill_padding(values: Value, live: jax.Array | None) -> Value:
    """Return the values with a copy of a real item in place of the padding.

    Zeros would not do: a function with a pole there, such as log, would give NaN gradients.
    """
    if live is None:
        return values
    row, place = jnp.divmod(jnp.argmax(live), live.shape[1])
    return select(live, values, jax.tree.map(lambda a: a[row, place][None, None], values))


def both_live(rows: jax.Array | None, places: jax.Array | None, capacity: int) -> jax.Array | None:
    """Return the mask of the steps that are not padding, in the rows that are not padding.

    For the arguments and the result alike, None means that nothing is padding.
    """
    if rows is None:
        return places
    spread = jnp.broadcast_to(rows[:, None], (len(rows), capacity))
    return spread if places is None else spread & places
