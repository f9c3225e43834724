"""List the calls of a network's parts, and find the part that a user's index or name means."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from glassfold.core.combinators import Frozen, Graph, Map, Named, Scan, TreeFold, Unfold
from glassfold.core.paths import Path, spell
from glassfold.core.recursion import nodes
from glassfold.core.semantics.probe import extend_trail
from glassfold.core.term import Network
from glassfold.core.types import Seq, Type
from glassfold.errors import GlassfoldError, listed, unknown

Where = int | str | tuple[int | str, ...]


class Visit(NamedTuple):
    """One call of a subnetwork.

    `path` locates the subnetwork. `trail` is a string that also tells its repeated calls apart.
    """

    trail: str
    path: Path
    node: Network
    schemes: tuple[type, ...]  # Seq or Tree, for each scheme around it from the outside in

    def around(self, type_: Type) -> Type:
        """Wrap a type in a Seq or a Tree for each map, scan or fold that encloses this call."""
        for container in reversed(self.schemes):
            type_ = container(type_)
        return type_


def visits(
    net: Network, trail: str = "", path: Path = (), schemes: tuple[type, ...] = ()
) -> Iterator[Visit]:
    """Yield a record of the network itself, and one of every call of a subnetwork inside it."""
    yield Visit(trail, path, net, schemes)
    if isinstance(net, Scan | Unfold):
        schemes = (*schemes, Seq)
    elif isinstance(net, Map | TreeFold):
        schemes = (*schemes, type(net.cod))
    calls: list[tuple[Any, int | None]] = [(key, None) for key in net.parts]
    if isinstance(net, Graph):
        calls = [(net.names[box], call) for call, (box, _) in enumerate(net.steps)]
    for key, call in calls:
        yield from visits(net.parts[key], extend_trail(trail, key, call), (*path, key), schemes)


def resolve(net: Network, where: Where) -> Path:
    """Return the path of the subnetwork that the user's index means, as in `inside[0, "gates"]`.

    A number picks a layer or a parallel branch, and a name picks the outermost layer so named.
    """
    keys = list(where) if isinstance(where, tuple) else [where]
    if isinstance(where, str) and all(where not in path for path, _ in nodes(net)):
        spelt = re.findall(r"\[(-?\d+)\]|([^.\[\]]+)", re.sub(r"^net\b", "", where))
        keys = [name or int(number) for number, name in spelt]
    path: Path = ()
    for key in keys:
        onwards = _named(net, key, path) if isinstance(key, str) else _numbered(net, key, path)
        for step in onwards:
            net = net.parts[step]
        path += onwards
    return path


def _numbered(net: Network, number: object, at: Path) -> Path:
    path: Path = ()
    while isinstance(net, Named | Frozen) and at:
        path, net = (*path, net.label), net.body
    count = len(net.parts) if 0 in net.parts else 1
    if not isinstance(number, int) or not -count <= number < count:
        raise GlassfoldError(
            f"{spell(at)} has no part {number!r}. The index must be from 0 to {count - 1}."
        )
    return (*path, number % count) if 0 in net.parts else path


def _named(net: Network, name: str, at: Path) -> Path:
    paths = [path for path, _ in nodes(net) if path]
    matches = [path for path in paths if path[-1] == name]
    if not matches:
        raise unknown("part named", name, [p[-1] for p in paths if isinstance(p[-1], str)])
    outermost = [path for path in matches if len(path) == min(map(len, matches))]
    if len(outermost) > 1:
        options = listed(spell(at + path) for path in outermost)
        raise GlassfoldError(f"Several parts are named {name!r}. Choose from {options}.")
    return outermost[0]
