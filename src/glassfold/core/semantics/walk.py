"""Evaluate a network's structure, with a rule for its primitives that the caller supplies.

Values have the rows of the batch as their leading axis. What stands at an Array or a Token is the
rule's choice (a point, a pair of points, an interval) as long as it is a pytree and no tuple. Past
its length, a sequence or a tree holds zeros.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, TypeAlias, assert_never, cast, final

from glassfold.core.batches.places import Places, take_from_rows
from glassfold.core.combinators import (
    Chain,
    Combinator,
    Frozen,
    Graph,
    Map,
    Named,
    Parallel,
    Scan,
    TreeFold,
    Unfold,
)
from glassfold.core.paths import Key, Path, spell
from glassfold.core.primitives.families import Primitive, Rows
from glassfold.core.recursion import nodes
from glassfold.core.semantics.probe import AFTER, BEFORE, Probe
from glassfold.core.term import Network
from glassfold.core.types import atoms, map_atoms, split_context, with_context
from glassfold.core.values import (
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
from glassfold.deferred import jax, jnp

Rule: TypeAlias = Callable[[Primitive, Value, "Scope"], Value]
Change: TypeAlias = Callable[[Value], Value]
# A preparation takes a loop's body and length. It returns a value for each step, and a function
# from such a value to that step's rule.
Preparation: TypeAlias = Callable[[Network, int, "Scope"], tuple[Value, Callable[[Value], Rule]]]


def no_preparation(
    body: Network, length: int, scope: "Scope"
) -> tuple[None, Callable[[None], Rule]]:
    return None, lambda _: scope.rule


@final
@dataclass(frozen=True)
class Scope:
    """What evaluating a network needs besides its input, such as how to run each primitive."""

    rule: Rule
    rows: Rows
    key: jax.Array | None = None
    path: Path = ()
    # By place, what its rule noted at each visit, stacked along a leading axis.
    notes: dict[str, Any] = field(default_factory=dict)
    draws: "count[int]" = field(default_factory=count)
    probe: Probe = field(default_factory=Probe)
    each_step: Change = lambda step: step  # wraps the body of every loop
    before_loop: Preparation = no_preparation
    is_frozen: bool = False

    def at(self, key: Key, call: int | None = None) -> "Scope":
        return replace(self, path=(*self.path, key), probe=self.probe.at(key, call))

    @contextmanager
    def inside(self, unwrap: Change, wrap: Change) -> Iterator["Scope"]:
        """Yield a copy of this evaluation context for the body of a map or a loop.

        `unwrap` reshapes the perturbations of layers' values for the body, and `wrap` reshapes the
        values that were recorded there for the caller.
        """
        inner = self.probe.inside(unwrap)
        yield replace(self, probe=inner)
        self.probe.collect(inner.seen, wrap)

    def over(self, rows: int, live: jax.Array | None) -> "Scope":
        return replace(self, rows=Rows(rows, self.rows.dtype, live))

    def fresh_key(self) -> jax.Array:
        assert self.key is not None, "only training mode draws at random"
        return jax.random.fold_in(self.key, next(self.draws))

    def note(self, record: Value) -> None:
        self.extend_notes(spell(self.path), jax.tree.map(lambda leaf: leaf[None], record))

    def extend_notes(self, place: str, records: Value) -> None:
        if place in self.notes:
            records = jax.tree.map(lambda *both: jnp.concatenate(both), self.notes[place], records)
        self.notes[place] = records


def walk(net: Network, x: Value, scope: Scope) -> Value:
    """Evaluate a network on a batch, calling the function `scope.rule` to run each primitive."""
    y = _walk_node(cast(Primitive | Combinator, net), scope.probe.tap(BEFORE, x), scope)
    return scope.probe.tap(AFTER, y)


def _walk_node(node: Primitive | Combinator, x: Value, scope: Scope) -> Value:
    match node:
        case Primitive():
            return scope.rule(node, x, scope)
        case Named():
            return walk(node.body, x, scope.at(node.name))
        case Frozen():
            return walk(node.body, x, replace(scope.at("frozen"), is_frozen=True))
        case Chain():
            for position, layer in enumerate(node.links):
                x = walk(layer, x, scope.at(position))
            return x
        case Parallel():
            return tuple(walk(lane, x[i], scope.at(i)) for i, lane in enumerate(node.lanes))
        case Graph():
            return route(node, x, lambda box, given, at: walk(box, given, scope.at(*at)))
        case Map():
            return _map(node, x, scope.at("each"))
        case Scan():
            with scope.at("cell").inside(_items, lambda ys: Padded(ys, x[1].lengths)) as inner:
                return _scan(node, x, inner)
        case Unfold():
            with scope.at("step").inside(_items, Padded) as inner:
                return _unfold(node, x, inner)
        case TreeFold():
            return _tree_fold(node, x, scope)
        case _:
            assert_never(node)


def route(net: Graph, x: Value, run: Callable[[Network, Value, tuple[str, int]], Value]) -> Value:
    """Pass values along a graph's wires. `run` gets a box, its input, and its name and step."""
    wires = list(atoms(x))
    for call, (box, pattern) in enumerate(net.steps):
        given = map_atoms(wires.__getitem__, pattern)
        wires += atoms(run(net.boxes[box], given, (net.names[box], call)))
    return map_atoms(wires.__getitem__, net.result)


def _safe_padding(net: Network, values: Value, live: jax.Array | None) -> Value:
    """Replace zero padding by a copy of a real step, if `net` may be infinite at 0, as log is."""
    has_pole = any(getattr(node, "has_pole", False) for _, node in nodes(net))
    return fill_padding(values, live) if has_pole else values


def _items(container: Padded | TreeValue) -> Value:
    return container.values


def _map(node: Map, x: Value, scope: Scope) -> Value:
    container, context = split_context(x)
    with scope.inside(_items, lambda ys: replace(container, values=ys)) as inner:
        values = _at_each(node.each, container.values, context, live_places(container), inner)
    return replace(container, values=values)


def _at_each(
    net: Network, values: Value, context: tuple[Value, ...], live: jax.Array | None, scope: Scope
) -> Value:
    """Apply `net` to every step or node of a batch at once, by treating each as a further row."""
    rows, places = extent(Padded(values))

    def merged(values: Value) -> Value:
        return jax.tree.map(lambda a: a.reshape(rows * places, *a.shape[2:]), values)

    def parted(values: Value) -> Value:
        return select(live, jax.tree.map(lambda a: a.reshape(rows, places, *a.shape[1:]), values))

    context = jax.tree.map(lambda a: jnp.repeat(a, places, axis=0), context)
    counted = both_live(scope.rows.live, live, places)
    spread = scope.over(rows * places, None if counted is None else counted.ravel())
    with spread.inside(merged, parted) as inner:
        return parted(
            walk(net, with_context(merged(_safe_padding(net, values, live)), context), inner)
        )


def _scan(node: Scan, x: Value, scope: Scope) -> Value:
    start, sequence, *context = x
    live, (rows, capacity) = live_places(sequence), extent(sequence)

    def step(state: Value, now: Value, scope: Scope) -> tuple[Value, Value]:
        item, real, counted = now
        given = (state, with_context(item, tuple(context)))
        new_state, output = walk(node.cell, given, scope.over(rows, counted))
        return select(real, new_state, state), select(real, output)

    items = _safe_padding(node.cell, sequence.values, live)
    inputs = items, live, both_live(scope.rows.live, live, capacity)
    state, outputs = _loop(node.cell, step, start, inputs, capacity, scope, node.reverse)
    return state, Padded(outputs, sequence.lengths)


def _unfold(node: Unfold, x: Value, scope: Scope) -> Value:
    start, context = (x[0], x[1:]) if node.has_context else (x, ())

    def step(seed: Value, _: None, scope: Scope) -> tuple[Value, Value]:
        return walk(node.step, with_context(seed, context), scope)

    seed, outputs = _loop(node.step, step, start, None, node.length, scope)
    return seed, Padded(outputs)


def _tree_fold(node: TreeFold, x: Value, scope: Scope) -> Value:
    """Fold a batch of trees: all the leaves at once, then one inner node of each tree per step.

    The leaves' states are stored before the inner nodes', so a step writes to the same slot in
    every row. It then fetches the children of the next step. Were it to read before it writes, XLA
    would copy all the states at each step.
    """
    tree, context = split_context(x)
    (rows, capacity), sizes = extent(tree), lengths_of(tree)
    real = jnp.arange(capacity, dtype=jnp.int32)[None] < sizes[:, None]
    is_leaf = tree.children[..., 0] < 0
    leaves = Places.where(real & is_leaf, (capacity + 1) // 2)
    inner = Places.where(real & ~is_leaf, capacity // 2)
    slots = jnp.where(is_leaf, leaves.ranks, leaves.most + inner.ranks)

    def part(key: str, places: Places) -> Any:
        return scope.at(key).inside(
            lambda whole: places.gathered(whole.values),
            lambda new: replace(tree, values=places.scattered(new)),
        )

    with part("leaf", leaves) as at:
        states = _at_each(node.leaf, leaves.gathered(tree.values), context, leaves.live, at)

    def fetched(states: Value, children: jax.Array) -> Value:
        return take_from_rows(states, children[:, 0]), take_from_rows(states, children[:, 1])

    def step(carried: Value, now: Value, scope: Scope) -> tuple[Value, None]:
        (states, pair), (slot, next_children, counted) = carried, now
        state = walk(node.node, (*pair, *context), scope.over(rows, counted))
        # Each slot is written once, on zeros, so adding is setting; its gradient is cheaper.
        states = jax.tree.map(lambda a, b: a.at[:, slot[0]].add(b), states, state)
        return (states, fetched(states, next_children)), None

    children = select(
        inner.live, take_from_rows(slots, inner.gathered(tree.children))
    )  # or else leaf 0
    children = with_capacity(children, inner.most + 1)
    written = leaves.most + jnp.arange(inner.most, dtype=jnp.int32)[None]
    inputs = (written, children[:, 1:], both_live(scope.rows.live, inner.live, inner.most))
    states = with_capacity(states, capacity)
    with part("node", inner) as at:
        start = states, fetched(states, children[:, 0])
        (states, _), _ = _loop(node.node, step, start, inputs, inner.most, at)
    return replace(tree, values=select(real, take_from_rows(states, slots)))


def _loop(
    part: Network,
    step: Callable[[Value, Value, Scope], tuple[Value, Value]],
    start: Value,
    inputs: Value,
    length: int,
    scope: Scope,
    reverse: bool = False,
) -> tuple[Value, Value]:
    """Run `step` along the time axis with `lax.scan`, giving each step its own random key.

    What the steps record, such as batch statistics, is collected in `scope`.
    """

    prepared, rule_with = scope.before_loop(part, length, scope)

    def body(state: Value, now: Value) -> tuple[Value, Value]:
        key, prepared_value, (item, nudges) = now
        probe = replace(scope.probe, nudges=nudges, seen={})
        inner = replace(scope, rule=rule_with(prepared_value), key=key, notes={}, probe=probe)
        state, output = step(state, item, inner)
        return state, (output, inner.notes, inner.probe.seen)

    def swapped(values: Value) -> Value:
        return jax.tree.map(lambda a: jnp.swapaxes(a, 0, 1), values)

    keys = None if scope.key is None else jax.random.split(scope.fresh_key(), length)
    given = keys, prepared, swapped((inputs, scope.probe.nudges))
    state, (outputs, notes, seen) = jax.lax.scan(
        scope.each_step(body), start, given, length, reverse
    )
    scope.probe.collect(seen, swapped)
    for place, records in notes.items():
        scope.extend_notes(place, jax.tree.map(lambda a: jax.lax.collapse(a, 0, 2), records))
    return state, swapped(outputs)
