"""`gf.inspect` shows the value (state), loss, gradient (erosion) and relevance after each layer.

The first three are the state-and-effect triangle of Jacobs and Sprunger.
"""

import functools
from collections.abc import Callable
from typing import Any, final

import numpy as np

from glassfold.attribution.backward import Backward, floats_of, in_stages, relevance, with_floats
from glassfold.attribution.blends import select_output
from glassfold.attribution.blocks import Site
from glassfold.attribution.places import Place, Places
from glassfold.attribution.problem import Output, Problem
from glassfold.attribution.scoring import check_baseline, method_for, score_batches
from glassfold.attribution.stagewise import recorded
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
from glassfold.deferred import jax
from glassfold.errors import GlassfoldError, aligned
from glassfold.ndarrays import Floats, Ints

Keys = tuple[str, ...]  # of a probe
_MOST_LINES = 40
_MOST_AT_ONCE = 400  # values, beyond which it is quicker to compile for only those that are read
_HEADINGS = "|state|", "|erosion|", "relevance"


@final
class Triangle:
    """One layer's output (state), with the loss, gradient (erosion) and relevance at that output.

    Inside a map, scan or fold, each value is a sequence or a tree, with one item for each step or
    node. For a part that a graph calls several times, it is a tuple with one for each call. Each
    is computed when it is first read.
    """

    def __init__(self, inside: "Inside", place: Place) -> None:
        self._inside, self._place, self.place = inside, place, place.name
        self._keys = tuple(site.key for site in place.sites)

    @functools.cached_property
    def state(self) -> Value:
        return self._gathered(self._inside._states(self._keys))

    @functools.cached_property
    def erosion(self) -> Value:
        """The gradient of the loss here, which is `loss.erosion(state)`."""
        return self._gathered(self._inside._erosion(self._keys))

    @functools.cached_property
    def relevance(self) -> Value:
        return self._gathered(self._inside._relevance(self._keys))

    @functools.cached_property
    def loss(self) -> Loss:
        """The loss, pulled back to here, as a function of the state."""
        inside, sites = self._inside, self._place.sites
        current = inside._states(self._keys)

        def pulled(state: Value) -> jax.Array:
            given = zip(sites, state if len(sites) > 1 else [state], strict=True)
            with computing_in(inside._dtype, state):
                return inside._value(
                    {at.key: self._nudge(at, current[at.key], s) for at, s in given}
                )

        return Loss(pulled)

    def _gathered(self, by_key: dict[str, Value]) -> Value:
        each = tuple(self._place.read(site, by_key[site.key]) for site in self._place.sites)
        return each if len(each) > 1 else each[0]

    def _nudge(self, site: Site, current: Value, state: Value) -> Value:
        """Return what must be added at one call of a layer to make the value there `state`."""
        type_ = site.visit.around(site.whole)
        if self._place.is_whole:
            given = to_row(type_, state, self._inside._dtype, exact=True)
        else:
            given = self._place.written(site, current, state)
        return over(type_, lambda _, old, new: resize_array(new, old.shape) - old, current, given)

    def __repr__(self) -> str:
        if self._place.is_whole:
            return self._inside._steps([site.visit for site in self._place.sites])
        norms = (np.linalg.norm(_numbers(part)) for part in (self.state, self.erosion))
        figures = [*(f"{norm:.3g}" for norm in norms), f"{_numbers(self.relevance).sum() + 0:.4g}"]
        return aligned([["", *_HEADINGS], [self.place, *figures]])


def _remembered(
    find: Callable[["Inside", Keys], dict[str, Value]],
) -> Callable[..., dict[str, Value]]:
    """Keep what a method finds at each key. In a small network, all are found at the first call."""

    def method(inside: "Inside", keys: Keys) -> dict[str, Value]:
        known = inside._found.setdefault(find.__name__, {})
        if missing := tuple(key for key in keys if key not in known):
            with computing_in(inside._dtype):
                is_small = len(inside._keys) <= _MOST_AT_ONCE
                known.update(jax.device_get(find(inside, inside._keys if is_small else missing)))
        return known

    return method


@final
class Inside:
    """The values inside a network for one input. Printed, it has a line for each layer.

    `inside[0]`, `inside["cell"]`, `inside[0, "gates"]` or `inside["net[0].fold"]` is the Triangle
    after that part.
    """

    def __init__(self, problem: Problem, method: Backward, loss: LossLike | None) -> None:
        self._net, self._dtype, self._problem = problem.net, problem.dtype, problem
        self._method, self._loss = method, None if loss is None else as_loss(loss)
        self._batch, self._places = problem.first(1), Places(problem.net)
        sites = (Site(visit, side) for visit in visits(self._net) for side in (BEFORE, AFTER))
        self._types = {s.key: s.visit.around(s.whole) for s in sites if any(atoms(s.whole))}
        self._keys = tuple(self._types)
        self._found: dict[str, dict[str, Value]] = {}
        if len(self._keys) <= _MOST_AT_ONCE:
            _ = self._index  # which checks the output and the baseline, if that is quick

    def __getitem__(self, where: Where) -> Triangle:
        return Triangle(self, self._places[where])

    @functools.cached_property
    def _index(self) -> Ints:
        (answer,) = score_batches(self._problem, self._method)
        return np.asarray(answer.attribution.index)

    @_remembered
    def _states(self, keys: Keys) -> dict[str, Value]:
        return recorded(self._net, self._batch.x, keys, Rows(1, self._dtype))

    @_remembered
    def _erosion(self, keys: Keys) -> dict[str, Value]:
        states = self._states(keys)
        nudges = jax.tree.map(np.zeros_like, asked := {key: states[key] for key in keys})
        erosion: dict[str, Value] = without_integers(
            jax.grad(self._value, allow_int=True)(nudges), asked
        )
        return erosion

    @_remembered
    def _relevance(self, keys: Keys) -> dict[str, Value]:
        def against(baseline: Value) -> dict[str, Value]:
            given = self._net, self._batch.x, baseline, self._index, self._dtype
            inner = jax.device_get(in_stages(self._method, *given, keys)[1])
            return {
                key: relevance(
                    self._method, self._types[key], seen, with_floats(floats_of(back), seen)
                )
                for key, (seen, back) in inner.items()
            }

        each = jax.device_get([*map(against, self._batch.baselines)])
        mean: dict[str, Value] = jax.tree.map(
            lambda *a: np.mean(a, axis=0).astype(a[0].dtype), *each
        )
        return mean

    def _value(self, nudges: dict[str, Value]) -> jax.Array:
        """Return the loss or the explained output, after perturbing the layers' values."""
        y = _run_with_nudges(self._net, self._batch.x, nudges, self._dtype)
        if self._loss is None:
            return select_output(self._net.cod, y, self._index)[2][0]
        return self._loss._value(example(y, 0))

    def _all(self, keys: Keys) -> tuple[dict[str, Value], ...]:
        return self._states(keys), self._erosion(keys), self._relevance(keys)

    def _figures(self, visit: Visit, step: int | None = None) -> list[str]:
        """Format the norms of a layer's output and of its gradient, and its total relevance."""
        type_, at = visit.around(visit.node.cod), visit.trail + AFTER
        states, erosion, scores = self._all((at,))

        def numbers(by_trail: dict[str, Value], type_: Type = type_) -> Floats:
            real = over(type_, lambda atom, a: a * isinstance(atom, Array), by_trail[at])
            if step is not None:
                type_, real = type_.item, jax.tree.map(lambda a: a[:, step], real.values)  # type: ignore[union-attr]
            return flat(type_, real)[live_entries(type_, real)].astype(float)

        sizes = (np.linalg.norm(numbers(by_trail)) for by_trail in (states, erosion))
        total = numbers(scores, as_numbers(type_)).sum()
        return [*(f"{size:.3g}" for size in sizes), f"{total + 0:.4g}"]

    def _steps(self, calls: list[Visit]) -> str:
        """Format a table with a line for each step, node or call of one part."""
        rows, (states, *_) = [], self._all(tuple(call.trail + AFTER for call in calls))
        for number, call in enumerate(calls, start=1):
            prefix = f"call {number}, " * (len(calls) > 1)
            type_, seen = call.around(call.node.cod), states[call.trail + AFTER]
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
        self._all(tuple(key for visit in layers if (key := visit.trail + AFTER) in self._types))
        rows = [
            [f"[{i}] {visit.node.label}", *self._figures(visit)]
            for i, visit in enumerate(layers)
            if visit.trail + AFTER in self._types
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
        if (scores := inside._relevance(inside._keys).get(trail + side)) is None:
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
def _run_with_nudges(net: Network, x: Value, nudges: dict[str, Value], dtype: Float) -> Value:
    return walk(net, x, Scope(forward_rule, Rows(1, dtype), probe=Probe(True, nudges=nudges)))
