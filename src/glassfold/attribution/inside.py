"""`gf.inspect` shows the value (state), loss, gradient (erosion) and relevance after each layer.

The first three are the state-and-effect triangle of Jacobs and Sprunger.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, final

import numpy as np

from glassfold.attribution.backward import (
    Backward,
    backward_pass,
    floats_of,
    relevance,
    with_floats,
)
from glassfold.attribution.blends import endpoints, select_output
from glassfold.attribution.blocks import Site
from glassfold.attribution.places import Place, Places
from glassfold.attribution.problem import Output, Problem
from glassfold.attribution.scoring import check_baseline, method_for, score_batches
from glassfold.attribution.visits import Visit, Where, visits
from glassfold.core.batches.entries import arrays, as_numbers, flat, live_entries, over, unflat
from glassfold.core.batches.padding import example, resize_array
from glassfold.core.losses import Loss, LossLike, as_loss, without_integers
from glassfold.core.paths import spell
from glassfold.core.precision import Float, computing_in
from glassfold.core.primitives.families import Rows
from glassfold.core.semantics.compiling import program
from glassfold.core.semantics.probe import AFTER, BEFORE, Probe, Side
from glassfold.core.semantics.running import forward_rule, to_row
from glassfold.core.semantics.walk import Scope, walk
from glassfold.core.term import Network
from glassfold.core.types import Array, Seq, Tree, Type, atoms
from glassfold.core.values import Value
from glassfold.deferred import jax, jnp
from glassfold.errors import GlassfoldError, aligned
from glassfold.ndarrays import Floats

_MOST_LINES = 40
_HEADINGS = "|state|", "|erosion|", "relevance"


@final
@dataclass(frozen=True, eq=False, repr=False)
class Triangle:
    """One layer's output (state), with the loss, gradient (erosion) and relevance at that output.

    Inside a map, scan or fold, each value is a sequence or a tree, with one item for each step or
    node. For a part that a graph calls several times, it is a tuple with one for each call.
    """

    place: str
    state: Value
    loss: Loss  # pulled back to here, as a function of the state
    erosion: Value  # `loss.erosion(state)`
    relevance: Value
    _table: Callable[[], str]

    def __repr__(self) -> str:
        return self._table()


@final
class Inside:
    """The values inside a network for one input. Printed, it has a line for each layer.

    `inside[0]`, `inside["cell"]`, `inside[0, "gates"]` or `inside["net[0].fold"]` is the Triangle
    after that part.
    """

    def __init__(self, problem: Problem, method: Backward, loss: LossLike | None) -> None:
        self._net, self._dtype = net, dtype = problem.net, problem.dtype
        (answer,) = score_batches(problem, method)
        self._index, self._loss = answer.attribution.index, None if loss is None else as_loss(loss)
        batch = problem.first(1)
        self._x = batch.x
        with computing_in(dtype):
            self._states = jax.device_get(_run_with_probe(net, self._x, {}, dtype)[1])
            each = [
                _relevance(method, net, self._x, b, self._index, dtype) for b in batch.baselines
            ]
            self._relevance = jax.tree.map(
                lambda *all_: np.mean(all_, axis=0).astype(all_[0].dtype), *jax.device_get(each)
            )

    def __getitem__(self, where: Where) -> Triangle:
        place = Places(self._net)[where]
        sites = place.sites

        def gathered(by_trail: dict[str, Value]) -> Value:
            each = tuple(place.read(site, by_trail[site.key]) for site in sites)
            return each if len(each) > 1 else each[0]

        def pulled(state: Value) -> jax.Array:
            given = zip(sites, state if len(sites) > 1 else [state], strict=True)
            with computing_in(self._dtype, state):
                return self._value({site.key: self._nudge(place, site, s) for site, s in given})

        def table() -> str:
            if place.is_whole:
                return self._steps([site.visit for site in sites])
            norms = (np.linalg.norm(_numbers(part)) for part in (state, erosion))
            figures = [*(f"{norm:.3g}" for norm in norms), f"{_numbers(scores).sum() + 0:.4g}"]
            return aligned([["", *_HEADINGS], [place.name, *figures]])

        state, erosion, scores = map(gathered, (self._states, self._erosion, self._relevance))
        return Triangle(place.name, state, Loss(pulled), erosion, scores, table)

    @functools.cached_property
    def _erosion(self) -> dict[str, Value]:
        with computing_in(self._dtype):
            nudges = jax.tree.map(np.zeros_like, self._states)
            gradient = jax.grad(self._value, allow_int=True)(nudges)
            erosion: dict[str, Value] = jax.device_get(without_integers(gradient, self._states))
        return erosion

    def _value(self, nudges: dict[str, Value]) -> jax.Array:
        """Return the loss or the explained output, after perturbing the layers' values."""
        y = _run_with_probe(self._net, self._x, nudges, self._dtype)[0]
        if self._loss is None:
            return select_output(self._net.cod, y, self._index)[2][0]
        return self._loss._value(example(y, 0))

    def _nudge(self, place: Place, site: Site, state: Value) -> Value:
        """Return what must be added at one call of a layer to make the value there `state`."""
        type_, current = site.visit.around(site.whole), self._states[site.key]
        if place.is_whole:
            given = to_row(type_, state, self._dtype, exact=True)
        else:
            given = place.written(site, current, state)
        return over(type_, lambda _, old, new: resize_array(new, old.shape) - old, current, given)

    def _figures(self, visit: Visit, step: int | None = None) -> list[str]:
        """Format the norms of a layer's output and of its gradient, and its total relevance."""
        type_, at = visit.around(visit.node.cod), visit.trail + AFTER

        def numbers(by_trail: dict[str, Value], type_: Type = type_) -> Floats:
            real = over(type_, lambda atom, a: a * isinstance(atom, Array), by_trail[at])
            if step is not None:
                type_, real = type_.item, jax.tree.map(lambda a: a[:, step], real.values)  # type: ignore[union-attr]
            return flat(type_, real)[live_entries(type_, real)].astype(float)

        sizes = (np.linalg.norm(numbers(by_trail)) for by_trail in (self._states, self._erosion))
        total = numbers(self._relevance, as_numbers(type_)).sum()
        return [*(f"{size:.3g}" for size in sizes), f"{total + 0:.4g}"]

    def _steps(self, calls: list[Visit]) -> str:
        """Format a table with a line for each step, node or call of one part."""
        rows = []
        for number, call in enumerate(calls, start=1):
            prefix = f"call {number}, " * (len(calls) > 1)
            type_, seen = call.around(call.node.cod), self._states[call.trail + AFTER]
            if not isinstance(type_, Seq | Tree):
                rows.append([prefix + "whole", *self._figures(call)])
                continue
            count = (
                arrays(type_, seen)[0].shape[1] if seen.lengths is None else int(seen.lengths[0])
            )
            shown = np.unique(
                np.linspace(0, count - 1, min(count, _MOST_LINES)).round().astype(int)
            )
            unit = "step" if isinstance(type_, Seq) else "node"
            rows += [[f"{prefix}{unit} {step}", *self._figures(call, step)] for step in shown]
        return aligned([[spell(calls[0].path), *_HEADINGS], *rows])

    def __repr__(self) -> str:
        layers = [v for v in visits(self._net) if len(v.path) == (len(self._net) > 1)]
        rows = [
            [f"[{i}] {visit.node.label}", *self._figures(visit)]
            for i, visit in enumerate(layers)
            if visit.trail + AFTER in self._states
        ]
        return aligned([["after layer", *_HEADINGS], *rows])


def _numbers(value: Value) -> Floats:
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(value)]).astype(float)


def wire_relevance(inside: Inside) -> Callable[[str, Side], list[Any] | None]:
    """Return a function that gives the total relevance of each input or output of a layer.

    The function takes the string that identifies a call of the layer (its trail), and the side
    (before or after). Inside a map or a loop, it gives a total for each step of the innermost one.
    """
    by_trail = {visit.trail: visit for visit in visits(inside._net)}

    def totals(trail: str, side: Side) -> list[Any] | None:
        if (scores := inside._relevance.get(trail + side)) is None:
            return None
        visit = by_trail[trail]
        depth, wires = len(visit.schemes), visit.node.dom if side == BEFORE else visit.node.cod
        whole = visit.around(wires)
        scores = unflat(whole, scores, flat(whole, scores) * live_entries(whole, scores))
        for _ in visit.schemes:
            scores = scores.values
        return [
            sum(np.moveaxis(a, depth, 0).reshape(a.shape[depth], -1).sum(1) for a in arrays(*wire))
            for wire in zip(atoms(wires), atoms(scores), strict=True)
        ]

    return totals


def inspect(
    net: Network,
    x: Value,
    *,
    loss: LossLike | None = None,
    method: str = "deeplift",
    baseline: Value = None,
    output: Output = None,
) -> Inside:
    """Look at each layer's output (state), with the loss, gradient (erosion) and relevance there.

    Args:
        net: The network to look inside.
        x: One input.
        loss: A `gf.Loss` on the network's output, or a function from it to a number. By default it
            is the explained output itself.
        method: How relevance is found: "deeplift", "lrp" or "gradient_x_input".
        baseline, output: What `x` is compared with, and which output is explained, as for
            `gf.explain`.

    Returns:
        A view that prints with a line for each layer. Index it by a position or a name, as in
        `inside[0]`, `inside["cell"]` or `inside[0, "gates"]`, for the `state`, `loss`, `erosion`
        and `relevance` after that part. Inside a scheme, the values have an item for each step or
        node. A transformer also has places such as `"layer_5.head_9"`, and any place may end in
        a neuron or in positions, as in `"hidden.neuron_3"` or `"layer_5.mlp@-1"`.

    Example:
        >>> net = gf.layer([[1.0, 0.0], [2.0, 0.0]]) >> gf.layer([[5.0, -1.0, 0.0]])
        >>> hidden = gf.inspect(net, [3.0])[0]
        >>> hidden.state.tolist(), hidden.erosion.tolist(), hidden.relevance.tolist()
        ([3.0, 6.0], [5.0, -1.0], [15.0, -6.0])
    """
    if method not in ("deeplift", "lrp", "gradient_x_input"):
        raise GlassfoldError(
            f"To look inside, the method must be deeplift, lrp or gradient_x_input, not {method}."
        )
    backward = method_for(method)
    assert isinstance(backward, Backward)
    check_baseline(method, backward, baseline)
    return Inside(Problem.of(net, [x], baseline=baseline, output=output), backward, loss)


@program("dtype")
def _run_with_probe(
    net: Network, x: Value, nudges: dict[str, Value], dtype: Float
) -> tuple[Value, dict[str, Value]]:
    probe = Probe(True, nudges=nudges)
    return walk(net, x, Scope(forward_rule, Rows(1, dtype), probe=probe)), probe.seen


@program("method", "dtype")
def _relevance(
    method: Backward, net: Network, x: Value, baseline: Value, index: jax.Array, dtype: Float
) -> dict[str, Value]:
    rows, probe = Rows(1, dtype), Probe(True)
    start = method.start(net.dom, *endpoints(net.dom, baseline, x, dtype))
    walk(net, start, Scope(method.rule(net, method.sinks(net, rows)), rows, probe=probe))
    nudges = jax.tree.map(jnp.zeros_like, probe.seen)
    back = with_floats(floats_of(backward_pass(method, net, start, index, rows, nudges)[1]), nudges)
    return {
        at: relevance(method, visit.around(wires), probe.seen[at], back[at])
        for visit in visits(net)
        for at, wires in [
            (visit.trail + BEFORE, visit.node.dom),
            (visit.trail + AFTER, visit.node.cod),
        ]
        if at in probe.seen
    }
