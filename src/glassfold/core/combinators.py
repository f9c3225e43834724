"""The combinators, which build a network from others. Each checks its types when it is made."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias, final

from glassfold.core.paths import Key
from glassfold.core.pytrees import Leafless, leaves_of, map_leaves, static
from glassfold.core.term import Network
from glassfold.core.types import (
    Seq,
    Tree,
    Type,
    atoms,
    has_fixed_size,
    map_atoms,
    split_context,
    with_context,
)
from glassfold.core.values import Fixed, Value
from glassfold.errors import GlassfoldError, listed

# A pattern is a wire's number, or nested tuples of them.
Pattern: TypeAlias = "int | tuple[Pattern, ...]"


def _check_same_type(what: str, actual: Type, needed: Type) -> None:
    if actual != needed:
        raise GlassfoldError(f"{what} is {actual}, but must be {needed}.")


def _check_state(state: Type) -> None:
    if not has_fixed_size(state):
        raise GlassfoldError(
            "The state that a scan, a fold or an unfold carries between steps must hold only "
            f"Arrays and Tokens, but it is {state}, which has a sequence or a tree."
        )


@final
class Chain(Network):
    """A chain runs layers in series. It is never nested, and with no layers is the identity."""

    kind = "chain"
    links: tuple[Network, ...]
    dom: Type = static()

    def __check_init__(self) -> None:
        flowing = self.dom
        for position, link in enumerate(self.links):
            _check_same_type(f"The input of layer {position}", link.dom, flowing)
            flowing = link.cod

    @property
    def cod(self) -> Type:
        return self.links[-1].cod if self.links else self.dom

    @property
    def layers(self) -> tuple[Network, ...]:
        return self.links

    @property
    def label(self) -> str:
        return " >> ".join(link.label for link in self.links) or "identity"

    @property
    def parts(self) -> Mapping[Key, Network]:
        return dict(enumerate(self.links))

    def _around(self, *parts: Network) -> Any:
        return chain(*parts, dom=self.dom)


def chain(*nets: Network, dom: "Type | None" = None) -> Network:
    """Join networks into one flat chain. A chain of one layer is returned as that layer."""
    links = tuple(layer for net in nets for layer in net.layers)
    if len(links) == 1:
        return links[0]
    return Chain(links, nets[0].dom if nets or dom is None else dom)


@final
class Parallel(Network):
    """Runs networks side by side on a tuple: the i-th network (or lane) takes the i-th item."""

    kind = "parallel"
    lanes: tuple[Network, ...]

    @property
    def dom(self) -> Type:
        return tuple(lane.dom for lane in self.lanes)

    @property
    def cod(self) -> Type:
        return tuple(lane.cod for lane in self.lanes)

    @property
    def parts(self) -> Mapping[Key, Network]:
        return dict(enumerate(self.lanes))

    def _around(self, *parts: Network) -> Self:
        return replace(self, lanes=parts)


@final
class Named(Network):
    """A subnetwork with a name, which counts as one layer. Drawings and errors show the name."""

    kind = "named"
    name: str = static()
    body: Network
    is_preprocessing: bool = static(default=False)  # it only changes units

    @property
    def dom(self) -> Type:
        return self.body.dom

    @property
    def cod(self) -> Type:
        return self.body.cod

    @property
    def label(self) -> str:
        return self.name

    @property
    def parts(self) -> Mapping[Key, Network]:
        return {self.name: self.body}

    def _around(self, *parts: Network) -> Self:
        return replace(self, body=parts[0])


@final
@dataclass(frozen=True)
class Hole(Leafless):
    """A placeholder for a weight of a frozen subnetwork, which is stored apart as a constant."""


@final
class Frozen(Network):
    """A subnetwork that training leaves alone, and that always runs as in inference.

    Its weights are held as constants, so it has no pytree leaves for an optimiser to reach.
    """

    kind = "frozen"
    shell: Network  # the part, with a hole for each weight
    weights: tuple[Fixed, ...]

    @staticmethod
    def of(body: Network) -> "Frozen":
        weights = (Fixed(weight, as_it_is=True) for weight in leaves_of(body))
        return Frozen(map_leaves(lambda _: Hole(), body), tuple(weights))

    @property
    def body(self) -> Network:
        weights = (weight.array for weight in self.weights)
        return map_leaves(lambda _: next(weights), self.shell, is_leaf=lambda p: type(p) is Hole)

    @property
    def dom(self) -> Type:
        return self.shell.dom

    @property
    def cod(self) -> Type:
        return self.shell.cod

    @property
    def parts(self) -> Mapping[Key, Network]:
        return {"frozen": self.body}

    def _around(self, *parts: Network) -> Any:
        return Frozen.of(parts[0])


def last_layer(net: Network) -> Network:
    """Return the last layer of a network, looking inside named and frozen subnetworks."""
    while isinstance(net, Named | Frozen) or len(net) > 1:
        net = net.body if isinstance(net, Named | Frozen) else net[-1]
    return net


@final
class Graph(Network):
    """A computation graph of subnetworks (boxes), which pass numbered values (wires) to each other.

    The arrays, tokens, sequences and trees in the input tuple are the first wires. A step
    `(box, pattern)` applies a box to the wires that the pattern lists, and its outputs become the
    next wires. A box that appears in two steps is stored once: that is the only way to tie weights.
    """

    kind = "graph"
    boxes: tuple[Network, ...]
    names: tuple[str, ...] = static()
    steps: tuple[tuple[int, Pattern], ...] = static()
    result: Pattern = static()
    dom: Type = static()
    cod: Type = static()
    inputs: tuple[str, ...] = static(default=())  # their names, if a file gave any

    def __check_init__(self) -> None:
        if len(set(self.inputs)) not in (0, len([*atoms(self.dom)])):
            raise GlassfoldError(
                "Each input of a graph must have a name of its own, but the names given are "
                f"{listed(self.inputs)}."
            )
        if len(set(self.names)) != len(self.boxes):
            raise GlassfoldError(
                "Each layer of a graph must have a name of its own, but the names given are "
                f"{listed(self.names)}."
            )
        wires = list(atoms(self.dom))
        for index, pattern in self.steps:
            box, given = self.boxes[index], map_atoms(wires.__getitem__, pattern)
            _check_same_type(f"The input of {self.names[index]}", box.dom, given)
            wires += atoms(box.cod)
        _check_same_type("The graph's output", map_atoms(wires.__getitem__, self.result), self.cod)

    @property
    def parts(self) -> Mapping[Key, Network]:
        return dict(zip(self.names, self.boxes, strict=True))

    def _around(self, *parts: Network) -> Self:
        return replace(self, boxes=parts)


def order_named_inputs(net: Network, given: Value) -> Value:
    """Turn a dict of inputs, keyed by the names that an imported file gave them, into a tuple."""
    if not isinstance(given, Mapping):
        return given
    if not (isinstance(net, Graph) and net.inputs):  # then one input may go by any name
        return next(iter(given.values())) if len(given) == 1 else given
    if set(given) != set(net.inputs):
        raise GlassfoldError(
            f"The dict of inputs must have the keys {listed(net.inputs)}, which are this network's "
            f"inputs, not {listed(given)}."
        )
    names = iter(net.inputs)
    return map_atoms(lambda _: given[next(names)], net.dom)


@final
class Map(Network):
    """Applies `each: a → b` to every item: `Seq(a) → Seq(b)`, or `Tree(a) → Tree(b)`."""

    kind = "map"
    each: Network
    dom: Type = static()

    def __check_init__(self) -> None:
        container, context = split_context(self.dom)
        _check_same_type("The mapped input", self.each.dom, with_context(container.item, context))

    @property
    def cod(self) -> Type:
        is_tree = isinstance(split_context(self.dom)[0], Tree)
        return (Tree if is_tree else Seq)(self.each.cod)

    @property
    def parts(self) -> Mapping[Key, Network]:
        return {"each": self.each}

    def _around(self, *parts: Network) -> Self:
        return replace(self, each=parts[0])


@final
class Scan(Network):
    """Runs `cell: (s, a) → (s, b)` along a sequence, giving `(s, Seq(a)) → (s, Seq(b))`."""

    kind = "scan"
    cell: Network
    reverse: bool = static()
    dom: Any = static()

    def __check_init__(self) -> None:
        state, sequence, *context = self.dom
        _check_state(state)
        item = with_context(sequence.item, tuple(context))
        _check_same_type("The cell's input", self.cell.dom, (state, item))
        _check_same_type("The cell's new state", _expect_pair("A cell", self.cell.cod)[0], state)

    @property
    def cod(self) -> Type:
        state, output = _expect_pair("A cell", self.cell.cod)
        return state, Seq(output)

    @property
    def parts(self) -> Mapping[Key, Network]:
        return {"cell": self.cell}

    def _around(self, *parts: Network) -> Self:
        return replace(self, cell=parts[0])


@final
class Unfold(Network):
    """Repeats `step: s → (s, b)` from a seed, giving `s → (s, Seq(b))`."""

    kind = "unfold"
    step: Network
    length: int = static()
    has_context: bool = static()

    def __check_init__(self) -> None:
        seed = _expect_pair("A step with a context", self.dom)[0] if self.has_context else self.dom
        _check_state(seed)
        _check_same_type("The step's new seed", _expect_pair("A step", self.step.cod)[0], seed)

    @property
    def dom(self) -> Type:
        return self.step.dom

    @property
    def cod(self) -> Type:
        seed, output = _expect_pair("A step", self.step.cod)
        return seed, Seq(output)

    @property
    def parts(self) -> Mapping[Key, Network]:
        return {"step": self.step}

    def _around(self, *parts: Network) -> Self:
        return replace(self, step=parts[0])


@final
class TreeFold(Network):
    """Folds a tree upward by `leaf: a → s` and `node: (s, s) → s`, giving `Tree(a) → Tree(s)`."""

    kind = "tree_fold"
    leaf: Network
    node: Network
    dom: Type = static()

    def __check_init__(self) -> None:
        (tree, context), state = split_context(self.dom), self.leaf.cod
        _check_state(state)
        _check_same_type("The leaf's input", self.leaf.dom, with_context(tree.item, context))
        _check_same_type("The node's input", self.node.dom, (state, state, *context))
        _check_same_type("The node's output", self.node.cod, state)

    @property
    def cod(self) -> Type:
        return Tree(self.leaf.cod)

    @property
    def parts(self) -> Mapping[Key, Network]:
        return {"leaf": self.leaf, "node": self.node}

    def _around(self, *parts: Network) -> Self:
        return replace(self, leaf=parts[0], node=parts[1])


def _expect_pair(what: str, given: Type) -> tuple[Type, Type]:
    if not (isinstance(given, tuple) and len(given) == 2):
        raise GlassfoldError(f"{what} must have a pair (state, output) here, not {given}.")
    return given[0], given[1]


Combinator: TypeAlias = Chain | Parallel | Named | Frozen | Graph | Map | Scan | Unfold | TreeFold
