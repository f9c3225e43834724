"""The objectives that `gf.fit` minimises.

Each is a loss on every example, step or node, averaged over those that are not padding.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np
import optax

from glassfold.core.batches.packing import Ragged, Store, check_finite, pack_without_hints
from glassfold.core.losses import (
    check_labels,
    cross_entropy,
    softmax_cross_entropy,
    squared_error,
    squeeze_shape,
)
from glassfold.core.precision import Float
from glassfold.core.types import Array, Numbers, Seq, Tree, Type, atoms, has_fixed_size, map_atoms
from glassfold.core.values import (
    Numeric,
    Padded,
    TreeValue,
    Value,
    both_live,
    extent,
    fill_padding,
    lengths_of,
    live_places,
    select,
    with_capacity,
)
from glassfold.errors import GlassfoldError, choose
from glassfold.ndarrays import Floats


def _check_values(targets: np.ndarray, shape: tuple[int, ...], _: bool) -> None:
    given = targets.shape[1:]
    if squeeze_shape(given) != squeeze_shape(shape):
        raise GlassfoldError(
            f"Each output has shape {shape}, but each target has shape {given}. This loss needs "
            "targets shaped like the network's outputs."
        )


def _check_binary_targets(targets: Floats, shape: tuple[int, ...], inside: bool) -> None:
    _check_values(targets, shape, inside)
    if np.any((targets < 0) | (targets > 1)):
        raise GlassfoldError(
            "Targets for binary cross-entropy must lie between 0 and 1, but these run from "
            f"{targets.min():g} to {targets.max():g}."
        )


def _check_classes(targets: np.ndarray, shape: tuple[int, ...], inside: bool) -> None:
    try:
        check_labels(targets, (len(targets), *shape) if shape else (), unlabelled=inside)
    except GlassfoldError as error:
        raise GlassfoldError(
            f'{error} The default loss, "cross_entropy", is for choosing one class. Use '
            'loss="mse" for quantities, or loss="binary_cross_entropy" for a yes or no per output.'
        ) from None


def _like(y: jax.Array, target: jax.Array) -> jax.Array:
    return target.reshape(y.shape).astype(y.dtype)


@final
@dataclass(frozen=True)
class Objective:
    """A loss function, together with a function that checks that the targets suit it."""

    each: Callable[[Value, Value], jax.Array]  # the loss of one output, given its target
    check: Callable[[np.ndarray, tuple[int, ...], bool], None] | None = (
        None  # None for a function that the user gave
    )
    skips_unlabelled: bool = False
    classes: int | None = None  # how many, if the user's function reads its target as a class
    parts: tuple["Objective", ...] = ()  # one for each output, if they have separate losses

    def targets(self, cod: Type, ys: Value, dtype: Float, role: str) -> Store:
        """Pack the targets `ys`, and check them against the network's output type `cod`."""
        ys = jax.tree.map(_without_children, ys, is_leaf=lambda y: isinstance(y, TreeValue))
        if self.parts and isinstance(cod, tuple):
            each = zip(self.parts, cod, _split_by_output(ys, cod, role), strict=True)
            return tuple(part.targets(type_, given, dtype, role) for part, type_, given in each)
        is_free = self.check is None and has_fixed_size(cod)
        if not is_free and isinstance(cod, tuple) and not isinstance(ys, tuple | list):
            raise GlassfoldError(
                f"The network gives {len(cod)} outputs, {cod}, and this loss needs {role} targets "
                "for each. Give them as a tuple, or give a loss function (outputs, target)."
            )
        type_ = map_atoms(lambda _: Numbers(), ys) if is_free else _target_type(cod)
        store = pack_without_hints(type_, ys, dtype)
        check_finite(store, f"{role} targets")
        if not is_free:
            self._check(cod, store, inside=False)
        if self.classes and (labels := _labels(store)) is not None:
            # If the user's loss is 0 for a negative label, such as −100, that means unlabelled.
            ignored = [
                t
                for t in np.unique(labels[labels < -1])
                if not _sample_loss(self.each, self.classes, t)
            ]
            labels = np.where(np.isin(labels, ignored), -1, labels).ravel()
            check_labels(labels, (len(labels), self.classes), unlabelled=True)
        return store

    def _check(self, cod: Type, store: Store, inside: bool) -> None:
        if isinstance(cod, tuple):
            for i, (part, targets) in enumerate(zip(cod, store, strict=True)):
                try:
                    self._check(part, targets, inside)
                except GlassfoldError as error:
                    raise GlassfoldError(
                        f"In output {i} of {cod}: {error} A named loss applies to every output; "
                        "to treat them apart, give a loss for each, or a loss "
                        "function (outputs, targets)."
                    ) from None
        elif isinstance(store, Ragged) and isinstance(cod, Seq | Tree):
            self._check(cod.item, store.values, inside=True)
        elif self.check is not None and len(store):
            if not isinstance(cod, Array):
                raise GlassfoldError(
                    f"A loss needs numbers, but the network gives {cod}. Train a network whose "
                    "output is an Array, such as logits."
                )
            self.check(store, cod.shape, inside)

    def mean(
        self, y: Value, target: Value, live: jax.Array | None
    ) -> tuple[Any, jax.Array, jax.Array]:
        """Return a batch's mean loss, and the number of terms in that mean.

        The third result is whether each target sequence is as long as its output.
        """
        if isinstance(y, Padded | TreeValue):
            return self._mean_over_places(y, target, live)
        is_ragged = any(isinstance(part, Padded | TreeValue) for part in atoms(y))
        if isinstance(y, tuple) and (self.check is not None or is_ragged or self.parts):
            each = zip(self.parts or [self] * len(y), y, target, strict=True)
            parts = [objective.mean(output, expected, live) for objective, output, expected in each]
            means, counts, agree = zip(*parts, strict=True)
            return sum(means), counts[0], jnp.stack(agree).all()
        if self.classes and _labels(target) is not None:
            is_labelled = target.ravel() >= 0
            live, target = is_labelled if live is None else live & is_labelled, target.clip(0)
        losses = jax.vmap(self.each)(y, target)
        if losses.size != len(losses):
            raise GlassfoldError(
                "The loss function must give one number for an output and its target, but it gave "
                f"shape {losses.shape[1:]}."
            )
        count = jnp.asarray(len(losses) if live is None else live.sum(), losses.dtype)
        return select(live, losses.ravel()).sum() / jnp.maximum(count, 1), count, jnp.array(True)

    def _mean_over_places(
        self, y: Padded | TreeValue, target: Padded, live: jax.Array | None
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        rows, capacity = extent(y)
        real = both_live(live, live_places(y), capacity)
        targets = with_capacity(target.values, capacity)
        if self.skips_unlabelled and getattr(targets, "ndim", 0) == 2:
            real = targets >= 0 if real is None else real & (targets >= 0)
        ys, targets = jax.tree.map(
            lambda a: a.reshape(rows * capacity, *a.shape[2:]),
            [fill_padding(v, real) for v in (y.values, targets)],
        )
        mean, count, agree = self.mean(ys, targets, None if real is None else real.ravel())
        return mean, count, agree & ~select(live, lengths_of(y) != lengths_of(target)).any()


def _split_by_output(ys: Value, cod: tuple[Type, ...], role: str) -> Value:
    """Return a batch of targets for each output, from a tuple of batches or a list of tuples."""
    is_listed = isinstance(ys, list) and all(
        isinstance(y, tuple) and len(y) == len(cod) for y in ys
    )
    parts = [*map(list, zip(*ys, strict=True))] if is_listed else ys
    if not isinstance(parts, tuple | list) or len(parts) != len(cod):
        raise GlassfoldError(
            f"The network has {len(cod)} outputs, {cod}. Give the {role} targets as a tuple, with "
            "one batch of targets for each output."
        )
    return parts


def _labels(targets: Store) -> Numeric | None:
    """Return the targets as an array if each is one number, and otherwise None."""
    if isinstance(targets, Ragged):
        return _labels(targets.values)
    return targets if hasattr(targets, "shape") and not squeeze_shape(targets.shape[1:]) else None


def _without_children(y: Value) -> Value:
    if not isinstance(y, TreeValue):
        return y
    return y.values if y.lengths is None else Padded(y.values, y.lengths)


def _target_type(cod: Type) -> Any:
    return map_atoms(
        lambda atom: Seq(_target_type(atom.item)) if isinstance(atom, Seq | Tree) else Numbers(),
        cod,
    )


OBJECTIVES = {
    "cross_entropy": Objective(
        lambda y, t: softmax_cross_entropy(y, t).mean(), _check_classes, True
    ),
    "binary_cross_entropy": Objective(
        lambda y, t: optax.sigmoid_binary_cross_entropy(y, _like(y, t)).mean(),
        _check_binary_targets,
    ),
    "squared_error": Objective(lambda y, t: jnp.square(y - _like(y, t)).sum() / 2, _check_values),
    "mse": Objective(lambda y, t: jnp.square(y - _like(y, t)).mean(), _check_values),
    "mae": Objective(lambda y, t: jnp.abs(y - _like(y, t)).mean(), _check_values),
}


def weighted_loss(name: str) -> Callable[[Value, Value], jax.Array]:
    """Return the named loss as a function whose targets are pairs `(y, weight)`."""
    return lambda y, target: target[1] * OBJECTIVES[name].each(y, target[0])


def on_probabilities(objective: Objective, is_binary: bool) -> Objective:
    """Adapt a cross-entropy objective to outputs that are probabilities and not logits."""

    def each(y: jax.Array, target: jax.Array) -> jax.Array:
        least = 1e-12  # keeps the logarithm and its derivative finite
        logits = jnp.log(y + least) - (jnp.log(jnp.maximum(1 - y, least)) if is_binary else 0)
        return objective.each(logits, target)

    return replace(objective, each=each)


def _weight_by_class(objective: Objective, class_weights: object, cod: Type) -> Objective:
    """Weight each term of the loss by its class, as scikit-learn and Keras do."""
    while isinstance(cod, Seq | Tree):
        cod = cod.item
    is_binary = objective is OBJECTIVES["binary_cross_entropy"] and getattr(cod, "size", 0) == 1
    is_plain = objective is OBJECTIVES["cross_entropy"] and len(getattr(cod, "shape", ())) == 1
    if not (is_binary or is_plain):
        raise GlassfoldError(
            f"class_weights cannot be used with this loss on the output {cod}. The loss must be "
            '"cross_entropy" on a vector of logits, or "binary_cross_entropy" on one logit.'
        )
    count = 2 if is_binary else cod.size  # type: ignore[union-attr]
    if isinstance(class_weights, Mapping) and set(class_weights) <= set(range(count)):
        class_weights = [class_weights.get(label, 1) for label in range(count)]
    try:
        weights = np.asarray(class_weights, float)
    except (TypeError, ValueError):
        weights = np.zeros(0)
    if weights.shape != (count,) or not (np.all(weights >= 0) and 0 < weights.sum() < np.inf):
        raise GlassfoldError(
            f"class_weights must have a number of at least 0 for each of the {count} classes, or "
            "be a dict from some of them, counted from 0, to such numbers."
        )

    def each(y: jax.Array, target: jax.Array) -> jax.Array:
        if is_binary:
            shares = jnp.stack([1 - target.ravel()[0], target.ravel()[0]])
        else:  # a label, or a probability for each class
            shares = (
                jax.nn.one_hot(target.ravel()[0], count) if target.size == 1 else target.ravel()
            )
        return objective.each(y, target) * (shares.astype(y.dtype) * weights.astype(y.dtype)).sum()

    return replace(objective, each=each)


def objective_for(loss: object, cod: Type, class_weights: Any = None) -> Objective:
    """Return the objective for the `loss` and `class_weights` arguments of `gf.fit`."""
    if isinstance(loss, tuple | list):
        weights = [None] * len(loss) if class_weights is None else class_weights
        is_each = isinstance(weights, tuple | list) and len(weights) == len(loss)
        if not (isinstance(cod, tuple) and len(cod) == len(loss) and is_each):
            raise GlassfoldError(
                f"loss= lists {len(loss)} losses, and the network gives {cod}. There must be one "
                "for each output, and class_weights, if given, must have an entry (or None) for "
                "each too."
            )
        parts = tuple(map(objective_for, loss, cod, weights))

        def total(y: Value, target: Value) -> Any:
            return sum(part.each(*pair) for part, *pair in zip(parts, y, target, strict=True))

        return Objective(total, parts=parts)
    if class_weights is not None:
        return _weight_by_class(objective_for(loss, cod), class_weights, cod)
    if hasattr(loss, "erosion") or loss is cross_entropy or loss is squared_error:
        name = getattr(loss, "__name__", "mse")
        raise GlassfoldError(
            "A loss such as gf.cross_entropy(label) holds one target, but gf.fit needs a loss for "
            f'any target. Give a name, as in loss="{name}", or a function (output, target).'
        )
    if not callable(loss):
        return choose("loss", loss, OBJECTIVES)
    try:
        inspect.signature(loss).bind("output", "target")
    except TypeError as error:
        raise GlassfoldError(f"loss must be a function (output, target): {error}.") from None
    except ValueError:  # it does not show its signature
        pass
    # A new function is traced anew, and so reads what its variables hold at this call.
    return Objective(functools.partial(loss), classes=_classes_read_by(loss, cod))


def _classes_read_by(loss: Callable[[Value, Value], Value], cod: Type) -> int | None:
    """Return the number of classes if a user's loss reads its target as a class, or else None.

    The loss is tried on targets out of range. One that indexes the output by its target gives the
    same value for all targets past the last class, and treats −1 as the last class or as no label.
    One that reads the target as a count or a sign does not.
    """
    while isinstance(cod, Seq | Tree):
        cod = cod.item
    if not isinstance(cod, Array) or len(cod.shape) != 1 or (count := cod.size) < 2:
        return None
    try:
        before, first, last, past, further = (
            _sample_loss(loss, count, target) for target in (-1, 0, count - 1, count, count + 1)
        )
    except Exception:  # it takes another kind of target; training will show any fault of its own
        return None
    return count if past == further and first != last and before in (last, past, 0) else None


def _sample_loss(loss: Callable[[Value, Value], Value], outputs: int, target: float) -> float:
    """Evaluate the loss on a made-up output, with NaN as infinity so that it can be compared."""
    value = float(jnp.reshape(loss(jnp.linspace(0.2, 0.9, outputs), jnp.int32(target)), ()))
    return np.inf if np.isnan(value) else value
