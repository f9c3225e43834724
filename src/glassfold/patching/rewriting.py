"""Rewrite a term so that chosen values inside it pass through new layers.

A change may need values from outside, such as the number of the step that a loop has reached. The
rewrite passes those down to it through the combinators on its way, as further inputs.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, final

import numpy as np

from glassfold.attribution.blocks import Site
from glassfold.core.combinators import (
    Chain,
    Frozen,
    Graph,
    Map,
    Named,
    Parallel,
    Pattern,
    Scan,
    TreeFold,
    Unfold,
    chain,
)
from glassfold.core.composition import named
from glassfold.core.paths import PATCH, Key
from glassfold.core.precision import SINGLE
from glassfold.core.primitives.affine import Zeros
from glassfold.core.semantics.probe import AFTER, BEFORE, extend_trail
from glassfold.core.term import BuildSite, Network
from glassfold.core.types import (
    Array,
    Seq,
    Tree,
    Type,
    atoms,
    map_atoms,
    split_context,
    with_context,
)
from glassfold.core.wiring import Wire, graph, record, trace
from glassfold.layers.schemes import map_, map_accum, scan
from glassfold.layers.shapes import zip_

Extras = dict[Hashable, Wire]


class Counter(NamedTuple):
    """The number of the current step, in the sequence that `depth` maps or loops enclose."""

    depth: int
    from_end: bool = False  # if so, the last step is 0


class Edit(NamedTuple):
    """A change to one value. `change` gets the old value, and the extra values that it `needs`."""

    address: str  # a probe's key, and then the trail into the value's tuples and sequences
    change: Callable[[Any, Extras], Any]
    needs: tuple[Hashable, ...] = ()


def address_of(site: Site) -> str:
    return site.key if site.lane is None else extend_trail(site.key, site.lane)


def edited(net: Network, edits: Sequence[Edit]) -> Network:
    """Return the network with the edits made. Whatever they do not touch is left as it is."""
    new = _Rewrite("", edits, {}).whole(net)
    return new if isinstance(net, Chain) else _one_layer(new)


def _one_layer(net: Network) -> Network:
    """Keep a patched layer as one layer, so that it and the later ones keep their numbers."""
    return net if len(net) == 1 else Named("patched", net)


def with_patch_inputs(net: Network, sites: Sequence[Site]) -> Network:
    """Return a network whose patches are inputs, so that each row of a batch can have its own.

    It takes `(x, (keep₀, value₀, keep₁, …))`, and makes each site's array `keep · old + value`.
    Those have the type of the site's value inside the maps around it.
    """
    edits, given = [], dict[Hashable, Type]()
    for number, site in enumerate(sites):
        needs, address, item = (2 * number, 2 * number + 1), address_of(site), site.type
        given |= dict.fromkeys(needs, site.visit.around(item))
        while isinstance(item, Seq):
            address, item = extend_trail(address, "each"), item.item
        edits.append(Edit(address, _mixing(*needs), needs))
    return _Rewrite("", edits, given).whole(net)


def _mixing(keep: int, value: int) -> Callable[[Wire, Extras], Wire]:
    return lambda old, extras: extras[keep] * old + extras[value]


def nothing(type_: Type) -> Any:
    """Return zeros of this type, inside a `gf.graph` function."""
    return record(Zeros((), type_), ((),))


def _traced(function: Callable[[Any], Any], dom: Type) -> Graph:
    return trace(function, dom, BuildSite(np.random.default_rng(0), SINGLE))


class _Call(NamedTuple):
    """A layer of a new graph, with its input, and the labels of the extra values that it takes."""

    name: str
    box: Network
    pattern: Pattern
    needs: tuple[Hashable, ...]


@final
@dataclass(frozen=True)
class _Rewrite:
    """The edits at or below one trail, and the types of the extra values that reach it.

    If there are any extra values, the rewritten node takes `(x, extras)` in place of `x`.
    """

    trail: str
    edits: Sequence[Edit]
    given: dict[Hashable, Type] = field(default_factory=dict)
    depth: int = 0

    def narrowed(self, trail: str, *onwards: str) -> "_Rewrite":
        """Keep the edits at `trail`, and those whose address goes on in one of these ways."""
        starts = tuple(trail + way for way in onwards)
        edits = [e for e in self.edits if e.address == trail or e.address.startswith(starts)]
        needs = {label for edit in edits for label in edit.needs}
        given = {label: type_ for label, type_ in self.given.items() if label in needs}
        return _Rewrite(trail, edits, given, self.depth)

    def at(self, key: Key, call: int | None = None) -> "_Rewrite":
        return self.narrowed(extend_trail(self.trail, key, call), "/", BEFORE, AFTER)

    def dom(self, type_: Type) -> Type:
        return (type_, tuple(self.given.values())) if self.given else type_

    def whole(self, node: Network) -> Network:
        """Rewrite a node, with its input and its output."""
        if not self.edits:
            return node
        before, after = (self.narrowed(self.trail + side, "/") for side in (BEFORE, AFTER))
        inside = replace(self, edits=[e for e in self.edits if e.address != self.trail])
        inside = inside.narrowed(self.trail, "/")
        body = node.body if isinstance(node, Named) else node
        if isinstance(node, Named):  # the patches go inside, so that the name means the new value
            inside = inside.at(node.name)
        layers = [(inside.whole(body) if body is not node else inside.parts(node), inside)]
        if before.edits:
            layers.insert(0, (Named(PATCH, before.value(node.dom)), before))
        if after.edits:
            layers.append((Named(PATCH, after.value(node.cod)), after))
        new = self.series(node.dom, layers)
        return Named(node.name, new) if isinstance(node, Named) else new

    def value(self, type_: Type) -> Network:
        """Return the layer that makes the edits to a value of this type, the inner ones first."""
        here = [edit for edit in self.edits if edit.address == self.trail]
        inside = replace(self, edits=[e for e in self.edits if e.address != self.trail])
        inside = inside.narrowed(self.trail, "/")
        layers = []
        if inside.edits:
            layers.append((inside.parts(_identity_on_parts(type_), is_value=True), inside))
        for edit in here:
            alone = replace(self, edits=[edit]).narrowed(self.trail)

            def changed(x: Any, edit: Edit = edit, alone: "_Rewrite" = alone) -> Any:
                return edit.change(*alone.split(x))

            layers.append((_traced(changed, alone.dom(type_)), alone))
        return self.series(type_, layers)

    def split(self, x: Any) -> tuple[Any, Extras]:
        return (x[0], dict(zip(self.given, x[1], strict=True))) if self.given else (x, {})

    def parts(self, node: Network, is_value: bool = False) -> Network:
        """Rewrite the subnetworks of a node."""

        def rebuilt(at: "_Rewrite", part: Network) -> Network:
            return at.value(part.dom) if is_value else at.whole(part)

        if not self.edits:
            return node
        if isinstance(node, Graph):
            return self.graph(node)
        if isinstance(node, Map | Scan | Unfold | TreeFold):
            return self.scheme(node, rebuilt)
        below = [self.at(key) for key in node.parts]
        new = [rebuilt(at, part) for at, part in zip(below, node.parts.values(), strict=True)]
        if isinstance(node, Frozen):
            return Frozen.of(new[0])
        if isinstance(node, Chain):
            return self.series(node.dom, [*zip(map(_one_layer, new), below, strict=True)])
        if not self.given:
            return node.with_parts(*new)
        numbers = itertools.count()
        inputs, result = (_numbered(type_, numbers) for type_ in (node.dom, node.cod))
        calls = [
            _Call(f"lane_{i}", box, inputs[i], (*below[i].given,)) for i, box in enumerate(new)
        ]
        return self.wired(node.dom, node.cod, calls, result)

    def series(self, dom: Type, layers: list[tuple[Network, "_Rewrite"]]) -> Network:
        if len(layers) == 1:
            return layers[0][0]
        if not self.given:
            return chain(*(layer for layer, _ in layers), dom=dom)
        numbers = itertools.count()
        flowing, calls = _numbered(dom, numbers), []
        for position, (layer, at) in enumerate(layers):
            calls.append(_Call(f"link_{position}", layer, flowing, (*at.given,)))
            flowing = _numbered(layer.cod, numbers)
        return self.wired(dom, layers[-1][0].cod, calls, flowing)

    def graph(self, node: Graph) -> Network:
        """Rewrite a graph's boxes. A shared box stays shared by calls that are patched alike."""
        calls = []
        for call, (box, pattern) in enumerate(node.steps):
            at = self.at(node.names[box], call)
            calls.append(_Call(node.names[box], at.whole(node.boxes[box]), pattern, (*at.given,)))
        new = self.wired(node.dom, node.cod, calls, node.result)
        called = {box for box, _ in node.steps}
        for box in sorted({*range(len(node.boxes))} - called):  # such as a model's end tokens
            new = replace(
                new, boxes=(*new.boxes, node.boxes[box]), names=(*new.names, node.names[box])
            )
        return new if self.given else replace(new, inputs=node.inputs)

    def wired(self, dom: Type, cod: Type, calls: list[_Call], result: Pattern) -> Graph:
        """Make a graph from calls whose wires are numbered as if there were no extra inputs."""
        inputs = len([*atoms(dom)])
        extra = {label: inputs + number for number, label in enumerate(self.given)}

        def moved(pattern: Pattern) -> Any:
            return map_atoms(lambda wire: wire + len(extra) * (wire >= inputs), pattern)

        boxes: dict[str, Network] = {}
        steps = []
        for name, box, pattern, needs in calls:
            names = (name if n == 1 else f"{name}_call_{n}" for n in itertools.count(1))
            name = next(
                n for n in names if (kept := boxes.setdefault(n, box)) is box or kept == box
            )
            given = (moved(pattern), tuple(extra[n] for n in needs)) if needs else moved(pattern)
            steps.append(([*boxes].index(name), given))
        return Graph((*boxes.values(),), (*boxes,), (*steps,), moved(result), self.dom(dom), cod)

    def scheme(self, node: Any, rebuilt: Callable[["_Rewrite", Network], Network]) -> Network:
        """Rewrite a map or a loop, whose steps get their numbers and the other extra values."""
        inner = replace(self, depth=self.depth + 1)
        needs = dict.fromkeys(label for edit in self.edits for label in edit.needs)
        counters = [c for c in needs if isinstance(c, Counter) and c.depth == self.depth]
        if not (self.given or counters):
            return node.with_parts(*(rebuilt(inner.at(key), p) for key, p in node.parts.items()))

        def call(key: str, x: Any, extras: Extras) -> Any:
            at = replace(inner, given={label: wire.type for label, wire in extras.items()}).at(key)
            given = (x, tuple(extras[label] for label in at.given)) if at.given else x
            return record(rebuilt(at, node.parts[key]), (given,))

        others: dict[type, Callable[..., Any]] = {Unfold: _unfold, TreeFold: _tree_fold}
        run: Callable[..., Any] = others.get(type(node), _map_or_scan)
        return _traced(lambda x: run(node, *self.split(x), counters, call), self.dom(node.dom))


def _numbered(type_: Type, numbers: "itertools.count[int]") -> Any:
    return map_atoms(lambda _: next(numbers), type_)


def _identity_on_parts(type_: Type) -> Network:
    """Return the identity, written as a map over a sequence or a tree, or as lanes of a tuple."""
    if isinstance(type_, Seq | Tree):
        return Map(Chain((), type_.item), type_)
    return Parallel(tuple(Chain((), part) for part in type_))  # type: ignore[union-attr]


_CallPart = Callable[[str, Any, Extras], Any]


def _joined(context: Sequence[Any], extras: Extras) -> tuple[Any, ...]:
    """Return the context of a scheme that also carries these extra values."""
    return ((tuple(context), tuple(extras.values())),) if context or extras else ()


def _parted(joined: Sequence[Any], extras: Extras) -> tuple[tuple[Any, ...], Extras]:
    """Undo `_joined`, inside the scheme."""
    context, values = joined[0] if joined else ((), ())
    return context, dict(zip(extras, values, strict=True))


def _map_or_scan(
    node: Map | Scan, x: Any, extras: Extras, counters: list[Counter], call: _CallPart
) -> Any:
    state, (items, context) = (
        (x[0], (x[1], x[2:])) if isinstance(node, Scan) else ((), split_context(x))
    )
    count = graph(lambda number, _: (number + 1, number), state=Array())
    stepwise: Extras = {
        c: named(PATCH, map_accum(count, reverse=c.from_end))(items) for c in counters
    }
    stepwise |= {label: wire for label, wire in extras.items() if isinstance(wire.type, Seq)}
    fixed = {label: wire for label, wire in extras.items() if label not in stepwise}
    items, joined = zip_(items, *stepwise.values()) if stepwise else items, _joined(context, fixed)

    def opened(given: Any) -> tuple[Any, Extras]:
        item, *rest = given if joined else [given]
        item, *values = item if stepwise else [item]
        context, others = _parted(rest, fixed)
        return with_context(item, context), others | dict(zip(stepwise, values, strict=True))

    if isinstance(node, Map):
        return map_(graph(lambda given: call("each", *opened(given))))(with_context(items, joined))

    def step(state: Any, given: Any) -> Any:
        item, extras = opened(given)
        return call("cell", (state, item), extras)

    return scan(graph(lambda state, x: step(state, x)), reverse=node.reverse)(state, items, *joined)


def _unfold(node: Unfold, x: Any, extras: Extras, counters: list[Counter], call: _CallPart) -> Any:
    seed, context = (x[0], x[1:]) if node.has_context else (x, ())
    joined = _joined(context, extras)

    def step(given: Any) -> Any:
        (seed, number), *rest = given if joined else [given]
        context, others = _parted(rest, extras)
        others |= {c: node.length - 1 - number if c.from_end else number for c in counters}
        seed, output = call("step", with_context(seed, context), others)
        return (seed, number + 1), output

    start = with_context((seed, nothing(Array())), joined)
    loop = Unfold(_traced(step, _types(start)), node.length, bool(joined))
    (seed, _), outputs = record(loop, (start,))
    return seed, outputs


def _tree_fold(node: TreeFold, x: Any, extras: Extras, _: list[Counter], call: _CallPart) -> Any:
    tree, context = split_context(x)
    (joined,), state = _joined(context, extras), node.leaf.cod

    def leaf(given: Any) -> Any:
        context, others = _parted(given[1:], extras)
        return call("leaf", with_context(given[0], context), others)

    def join(given: Any) -> Any:
        context, others = _parted(given[2:], extras)
        return call("node", (*given[:2], *context), others)

    shared = _types(joined)
    parts = _traced(leaf, (tree.type.item, shared)), _traced(join, (state, state, shared))
    return record(TreeFold(*parts, (tree.type, shared)), (tree, joined))


def _types(wires: Any) -> Any:
    return map_atoms(lambda wire: wire.type, wires)
