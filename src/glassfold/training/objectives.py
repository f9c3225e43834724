"""What `gf.fit` minimises: a loss on each example, step or node, averaged over the real ones."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np
import optax

from glassfold.core.losses import check_labels, squeezed, surprise
from glassfold.core.packing import Ragged, Store, pack
from glassfold.core.precision import Float
from glassfold.core.types import Array, Numbers, Seq, Tree, Type, atoms, has_fixed_size, map_atoms
from glassfold.core.values import (
    Padded,
    TreeValue,
    Value,
    both_live,
    extent,
    lengths_of,
    live_places,
    select,
    unpadded,
    with_capacity,
)
from glassfold.errors import GlassfoldError, choose


def _check_values(targets: Any, shape: tuple[int, ...], _: bool) -> None:
    given = targets.shape[1:]
    if squeezed(given) != squeezed(shape):
        raise GlassfoldError(f"Each output has shape {shape}, but each target has shape {given}.")


def _check_flags(targets: Any, shape: tuple[int, ...], inside: bool) -> None:
    _check_values(targets, shape, inside)
    if np.any((targets < 0) | (targets > 1)):
        raise GlassfoldError("Targets for binary cross-entropy lie between 0 and 1.")


def _check_classes(targets: Any, shape: tuple[int, ...], inside: bool) -> None:
    check_labels(targets, (len(targets), *shape) if shape else (), unlabelled=inside)


def _like(y: jax.Array, target: jax.Array) -> jax.Array:
    return target.reshape(y.shape).astype(y.dtype)


@final
@dataclass(frozen=True)
class Objective:
    each: Callable[[Value, Value], Any]  # the loss of one output, given its target
    check: Callable[[Any, tuple[int, ...], bool], None] | None = None  # None for a user's own
    skips_unlabelled: bool = False

    def targets(self, cod: Type, ys: Value, dtype: Float) -> Store:
        """The targets, packed and checked against the network's output type."""
        ys = jax.tree.map(_without_children, ys, is_leaf=lambda y: isinstance(y, TreeValue))
        if self.check is None and has_fixed_size(cod):
            return pack(map_atoms(lambda _: Numbers(), ys), ys, dtype)
        store = pack(_target_type(cod), ys, dtype)
        self._check(cod, store, inside=False)
        return store

    def _check(self, cod: Type, store: Store, inside: bool) -> None:
        if isinstance(cod, tuple):
            for part, targets in zip(cod, store, strict=True):
                self._check(part, targets, inside)
        elif isinstance(store, Ragged) and isinstance(cod, Seq | Tree):
            self._check(cod.item, store.values, inside=True)
        elif self.check is not None and len(store):
            if not isinstance(cod, Array):
                raise GlassfoldError(f"A loss needs numbers, but the network gives {cod}.")
            self.check(store, cod.shape, inside)

    def mean(self, y: Value, target: Value, live: Any) -> tuple[Any, Any, Any]:
        """The mean loss of a batch, the number of terms in it, and whether the lengths agree."""
        if isinstance(y, Padded | TreeValue):
            return self._mean_over_places(y, target, live)
        is_ragged = any(isinstance(part, Padded | TreeValue) for part in atoms(y))
        if isinstance(y, tuple) and (self.check is not None or is_ragged):
            parts = [self.mean(*pair, live) for pair in zip(y, target, strict=True)]
            means, counts, agree = zip(*parts, strict=True)
            return sum(means), counts[0], jnp.stack(agree).all()
        losses = jax.vmap(self.each)(y, target)
        if losses.size != len(losses):
            raise GlassfoldError("A loss function gives one number for an output and its target.")
        count = jnp.asarray(len(losses) if live is None else live.sum(), losses.dtype)
        return select(live, losses.ravel()).sum() / jnp.maximum(count, 1), count, jnp.array(True)

    def _mean_over_places(
        self, y: Padded | TreeValue, target: Padded, live: Any
    ) -> tuple[Any, Any, Any]:
        rows, capacity = extent(y)
        real = both_live(live, live_places(y), capacity)
        targets = with_capacity(target.values, capacity)
        if self.skips_unlabelled and getattr(targets, "ndim", 0) == 2:
            real = targets >= 0 if real is None else real & (targets >= 0)
        ys, targets = jax.tree.map(
            lambda a: a.reshape(rows * capacity, *a.shape[2:]),
            [unpadded(v, real) for v in (y.values, targets)],
        )
        mean, count, agree = self.mean(ys, targets, None if real is None else real.ravel())
        return mean, count, agree & ~select(live, lengths_of(y) != lengths_of(target)).any()


def _without_children(y: Any) -> Any:
    if not isinstance(y, TreeValue):
        return y
    return y.values if y.lengths is None else Padded(y.values, y.lengths)


def _target_type(cod: Type) -> Any:
    return map_atoms(
        lambda atom: Seq(_target_type(atom.item)) if isinstance(atom, Seq | Tree) else Numbers(),
        cod,
    )


OBJECTIVES = {
    "cross_entropy": Objective(lambda y, t: surprise(y, t).mean(), _check_classes, True),
    "binary_cross_entropy": Objective(
        lambda y, t: optax.sigmoid_binary_cross_entropy(y, _like(y, t)).mean(), _check_flags
    ),
    "squared_error": Objective(lambda y, t: jnp.square(y - _like(y, t)).sum() / 2, _check_values),
    "mse": Objective(lambda y, t: jnp.square(y - _like(y, t)).mean(), _check_values),
    "mae": Objective(lambda y, t: jnp.abs(y - _like(y, t)).mean(), _check_values),
}


def objective_for(loss: Any) -> Objective:
    if isinstance(loss, Objective):
        return loss
    if hasattr(loss, "erosion"):
        raise GlassfoldError(
            "A gf.Loss holds one target. Give gf.fit a loss's name, or a function (output, target)."
        )
    return Objective(loss) if callable(loss) else choose("loss", loss, OBJECTIVES)
