"""Probes, which record and can perturb the input and output of every layer as a network runs.

A layer inside a map, scan or fold runs at each step or node, so its recorded values and their
perturbations are themselves sequences or trees.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias, final

from glassfold.core.paths import Key
from glassfold.core.values import Value
from glassfold.deferred import jax

Side: TypeAlias = Literal["<", ">"]
BEFORE: Side = "<"
AFTER: Side = ">"


def extend_trail(trail: str, key: Key, call: int | None = None) -> str:
    """Append a subnetwork's key to a trail, the string that identifies one call in a network.

    Unlike a path, a trail tells apart the calls of a layer that a graph uses several times.
    """
    return f"{trail}/{key!r}" + ("" if call is None else f"#{call}")


@final
@dataclass(frozen=True)
class Probe:
    """Records each layer's input and output in `seen` while a network runs.

    It first adds any `nudges` (perturbations) to them, so that gradients can be taken there.
    """

    is_on: bool = False
    is_tapping: bool = True  # if not, a rule reads `nudges` and writes `seen` itself, by its trail
    trail: str = ""
    nudges: dict[str, Value] = field(default_factory=dict)  # by trail and side, as `seen` is
    seen: dict[str, Value] = field(default_factory=dict)

    def at(self, key: Key, call: int | None) -> "Probe":
        return replace(self, trail=extend_trail(self.trail, key, call)) if self.is_on else self

    def tap(self, side: Side, value: Value) -> Value:
        """Record the current layer's input or output, after adding any perturbation for it."""
        if not (self.is_on and self.is_tapping and jax.tree.leaves(value)):
            return value
        if (nudge := self.nudges.get(self.trail + side)) is not None:
            value = jax.tree.map(_add_nudge, value, nudge)
        self.seen[self.trail + side] = value
        return value

    def inside(self, unwrap: Callable[[Value], Value]) -> "Probe":
        """Return a probe for the body of a map or a loop. `unwrap` reshapes its perturbations."""
        nudges = {
            at: unwrap(nudge) for at, nudge in self.nudges.items() if at.startswith(self.trail)
        }
        return replace(self, nudges=nudges, seen={})

    def collect(self, seen: dict[str, Value], wrap: Callable[[Value], Value]) -> None:
        self.seen.update({at: wrap(value) for at, value in seen.items()})


def _add_nudge(leaf: jax.Array, nudge: jax.Array) -> jax.Array:
    return leaf + nudge if leaf.dtype.kind == "f" else leaf
