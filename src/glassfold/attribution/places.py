"""Places, which name a value inside a network for `gf.inspect`, `gf.patch` and `--inside`.

A place is a part of the network, such as `"net[0].cell"`, or of a transformer, such as
`"layer_5.head_9"`. It may go on to name one neuron, and then some positions, as in `"…@-1"`.
"""

import functools
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, final

import numpy as np

from glassfold.attribution.blocks import Block, Site, blocks
from glassfold.attribution.visits import Where, resolve, visits
from glassfold.core.batches.entries import flat, over, unflat
from glassfold.core.batches.padding import example
from glassfold.core.paths import Path, spell
from glassfold.core.recursion import nodes
from glassfold.core.semantics.probe import AFTER
from glassfold.core.term import Network
from glassfold.core.types import Array, Seq, Tree, Type, atoms
from glassfold.core.values import Value
from glassfold.deferred import jax, jnp
from glassfold.errors import GlassfoldError, counted, unknown
from glassfold.layers.causal_transformer import EMBED

Index = int | slice


def layer_name(layer: int, part: str = "", number: int | None = None) -> str:
    """Spell the place of a transformer's layer, or of a part of it.

    >>> layer_name(5), layer_name(5, "mlp"), layer_name(5, "head", 9)
    ('layer_5', 'layer_5.mlp', 'layer_5.head_9')
    """
    return f"layer_{layer}" + f".{part}" * bool(part) + ("" if number is None else f"_{number}")


@final
@dataclass(frozen=True)
class Place:
    """A value inside a network. It has a site for each time that a graph calls the part."""

    name: str
    sites: tuple[Site, ...]
    entries: Index | None = None  # along the last axis
    positions: Index | None = None  # along the outermost sequence

    @property
    def type(self) -> Type:
        """The type of the whole value, inside the maps and loops around it."""
        return self.sites[0].visit.around(self.sites[0].type)

    @property
    def is_whole(self) -> bool:
        """Whether the place is all of a part's output."""
        is_output = self.sites[0].side == AFTER
        return is_output and self.entries is None and self.positions is None

    def lane(self, site: Site, recorded: Value) -> Value:
        """Return the item of a recorded tuple that this place means."""
        if site.lane is None:
            return recorded
        if isinstance(recorded, tuple):
            return recorded[site.lane]
        return replace(recorded, values=self.lane(site, recorded.values))

    def read(self, site: Site, recorded: Value) -> Value:
        """Return the value here for the first row of a batch, from what a probe recorded."""
        batch = self.lane(site, recorded)
        if self.entries is not None:
            batch = over(self.type, lambda _, leaf: leaf[..., self.entries], batch)
        value = example(batch, 0)
        try:
            return value if self.positions is None else _at(value, self.positions)
        except IndexError:
            raise GlassfoldError(f"This input is too short to have {self.name}.") from None

    def written(self, site: Site, recorded: Value, value: Value) -> Value:
        """Return what a probe recorded for one row, but with `value` here, as `read` gives it."""
        whole = site.visit.around(site.whole)
        entries = flat(whole, recorded)
        numbers = self.read(site, unflat(whole, recorded, np.arange(entries.size)[None]))
        chosen, new = (
            jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(each)])
            for each in (numbers, value)
        )
        changed = jnp.asarray(entries).at[0, chosen].set(new.astype(entries.dtype))
        both = recorded, unflat(whole, recorded, changed)
        return over(whole, lambda _, old, new: new.astype(old.dtype), *both)


def _at(value: Value, positions: Index) -> Value:
    if isinstance(value, tuple):
        return tuple(_at(part, positions) for part in value)
    return value[positions]


def innermost(type_: Type) -> Type:
    """Return the type of the items of nested sequences and trees."""
    return innermost(type_.item) if isinstance(type_, Seq | Tree) else type_


class Places:
    """Finds the places of one network."""

    def __init__(self, net: Network) -> None:
        self._net, self._visits = net, [*visits(net)]
        self._names = {path[-1] for path, _ in nodes(net) if path}

    @functools.cached_property
    def _blocks(self) -> list[Block]:
        return blocks(self._net)

    def __getitem__(self, where: Where) -> Place:
        keys: list[Any] = [*where] if isinstance(where, tuple) else [where]
        if not all(isinstance(key, str | int) and not isinstance(key, bool) for key in keys):
            raise GlassfoldError(
                'A place is a layer\'s number or name, or a tuple of those, as in 0, "cell" or '
                f'"layer_5.head_9", not {where!r}.'
            )
        last = keys[-1] if keys else 0
        if isinstance(last, str) and "@" in last and last not in self._names:
            start, _, positions = last.rpartition("@")
            rest = (*keys[:-1], *[start] * bool(start)) if isinstance(where, tuple) else start
            return _at_positions(self[rest], positions)
        text = re.sub(r"^(layer_\d+)\.mlp(?=\.neuron_)", r"\1", ".".join(map(str, keys)))
        special = re.fullmatch(r"(?:(.*)\.)?neuron_(\d+)|layer_\d+(\.\w+)?|embed", text)
        if not special:
            return self._part(where)
        if all(name in self._names for name in text.split(".") if not name.isdecimal()):
            with suppress(GlassfoldError):  # the network's own names come first
                return self._part(where)
        if self._blocks and re.fullmatch(r"layer_\d+(\.\w+)?|embed", text):
            return _in_transformer(self._blocks, text)
        if special[2] is None:
            return self._part(where)
        holder = tuple(keys[:-1]) if isinstance(where, tuple) else special[1] or ()
        return _neuron(self[holder], int(special[2]))

    def _part(self, where: Where) -> Place:
        path = resolve(self._net, where)
        calls = [visit for visit in self._visits if visit.path == path]
        if not calls or not any(atoms(calls[0].node.cod)):
            raise GlassfoldError(
                f"{spell(path)} gives no value. Choose a layer that has an output."
            )
        return Place(spell(path), tuple(Site(visit, AFTER) for visit in calls))


def _in_transformer(found: list[Block], name: str) -> Place:
    by_path: dict[Path, list[Block]] = {}  # a shared layer has several calls
    for block in found:
        by_path.setdefault(block.visit.path, []).append(block)
    layers = [*by_path.values()]
    if name == EMBED:
        return Place(name, tuple(call.entry for call in layers[0]))
    layer, _, part = name.removeprefix("layer_").partition(".")
    calls = layers[_checked(int(layer), len(layers), "layer", "The network")]
    block = calls[0]
    if not part:
        return Place(name, tuple(call.stream for call in calls))
    if part in block.summands:
        return Place(name, tuple(call.summands[part] for call in calls))
    kind, _, number = part.partition("_")
    if kind not in ("head", "neuron") or not number.isdecimal():
        numbered = (f"{kind}_{''.join(filter(str.isdecimal, part)) or 0}" for kind in _UNITS)
        raise unknown(f"part of layer_{layer} named", part, [*block.summands, *numbered])
    count = block.head_count if kind == "head" else block.neuron_count
    index, size = _checked(int(number), count, kind, f"layer_{layer}"), block.head_size
    if kind == "neuron":
        return Place(name, tuple(call.neurons for call in calls), index)
    return Place(name, tuple(call.heads for call in calls), slice(index * size, (index + 1) * size))


_UNITS = "head", "neuron"


def _checked(number: int, count: int, kind: str, holder: str) -> int:
    if number >= count:
        raise GlassfoldError(
            f"{holder} has {counted(count, kind)}, from {kind}_0 to {kind}_{count - 1}, so there "
            f"is no {kind}_{number}."
        )
    return number


def _neuron(place: Place, number: int) -> Place:
    item = innermost(place.type)
    if not (isinstance(item, Array) and item.shape) or place.entries is not None:
        raise GlassfoldError(
            f"{place.name} has no neurons to choose from. They are the entries along the last axis "
            "of a whole array."
        )
    entry = _checked(number, item.shape[-1], "neuron", place.name)
    return replace(place, name=f"{place.name}.neuron_{number}", entries=entry)


def _at_positions(place: Place, text: str) -> Place:
    spelt = re.fullmatch(r"(-?\d+)|(-?\d+)?:(-?\d+)?", text.replace(" ", ""))
    if not spelt or place.positions is not None:
        raise GlassfoldError(
            "After the one @ of a place comes a position or a range, counted as in Python: @3, "
            f"@-1 or @2:5, not @{text}."
        )
    if not isinstance(place.type, Seq):
        raise GlassfoldError(
            f"{place.name} has no positions, since it is {place.type} and not a sequence. Leave "
            f"out @{text}."
        )
    one, start, stop = (None if number is None else int(number) for number in spelt.groups())
    positions = slice(start, stop) if one is None else one
    return replace(place, name=f"{place.name}@{text}", positions=positions)
