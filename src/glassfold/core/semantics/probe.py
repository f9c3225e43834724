"""Probes, which record the value before and after every part in a walk, and can add to it.

Inside a scheme a part is visited at each step or node, so what is seen there, and the nudge that
goes with it, is itself a sequence or a tree.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias, final

import jax

from glassfold.core.paths import Key
from glassfold.core.values import Value

Side: TypeAlias = Literal["<", ">"]
BEFORE: Side = "<"
AFTER: Side = ">"


def extend_trail(trail: str, key: Key, call: int | None = None) -> str:
    """Extend a trail by one key. A trail is a path that also tells apart a tied box's calls."""
    return f"{trail}/{key!r}" + ("" if call is None else f"#{call}")


@final
@dataclass(frozen=True)
class Probe:
    """Records the values of a walk in `seen`, after adding any `nudges` to them."""

    is_on: bool = False
    is_tapping: bool = True  # if not, a rule reads `nudges` and writes `seen` itself, by its trail
    trail: str = ""
    nudges: dict[str, Value] = field(default_factory=dict)  # by trail and side, as `seen` is
    seen: dict[str, Value] = field(default_factory=dict)

    def at(self, key: Key, call: int | None) -> "Probe":
        return replace(self, trail=extend_trail(self.trail, key, call)) if self.is_on else self

    def tap(self, side: Side, value: Value) -> Value:
        """Add the nudge for this side of the current part to a value, and record the result."""
        if not (self.is_on and self.is_tapping and jax.tree.leaves(value)):
            return value
        if (nudge := self.nudges.get(self.trail + side)) is not None:
            value = jax.tree.map(_add_nudge, value, nudge)
        self.seen[self.trail + side] = value
        return value

    def inside(self, unwrap: Callable[[Value], Value]) -> "Probe":
        """Return the probe for a scheme's part, with the nudges unwrapped for it."""
        nudges = {
            at: unwrap(nudge) for at, nudge in self.nudges.items() if at.startswith(self.trail)
        }
        return replace(self, nudges=nudges, seen={})

    def collect(self, seen: dict[str, Value], wrap: Callable[[Value], Value]) -> None:
        self.seen.update({at: wrap(value) for at, value in seen.items()})


def _add_nudge(leaf: jax.Array, nudge: jax.Array) -> jax.Array:
    return leaf + nudge if leaf.dtype.kind == "f" else leaf
