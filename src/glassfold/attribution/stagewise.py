"""The backward pass through a network that is cut into stages, in bounded memory.

Each stage has two compiled programs, a forward and a backward one, which all stages of its shape
share. What the backward program needs is kept while it is small, and otherwise computed again.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Protocol, final

from glassfold.core.paths import Path, spell_within
from glassfold.core.primitives.families import Rows
from glassfold.core.pytrees import Pytree, static
from glassfold.core.semantics.compiling import Flat, flat_of, program
from glassfold.core.semantics.large import stages
from glassfold.core.semantics.probe import BEFORE, Probe, extend_trail
from glassfold.core.semantics.running import forward_rule
from glassfold.core.semantics.walk import Rule, Scope, walk
from glassfold.core.semantics.xla_options import Options, for_gradients, for_short_work
from glassfold.core.term import Network
from glassfold.core.values import Value
from glassfold.deferred import jax, jnp

Sinks = dict[tuple[str, str], jax.Array]  # the relevance that is absorbed, by place and cause
Stages = Sequence[tuple[Path, Network]]

MOST_KEPT = 2**29  # bytes that may wait for the backward pass
_FEW_NUMBERS = 2**18  # in a stage's input, up to which compiling takes longer than running


class Rules(Protocol):
    """What a pass needs of an attribution method. `Backward` describes each."""

    def within(self, path: Path) -> "Rules": ...

    def sinks(self, net: Network, rows: Rows) -> Sinks: ...

    def rule(self, net: Network, sinks: Sinks) -> Rule: ...


class Returned(NamedTuple):
    """What a backward pass brings back."""

    at_input: Value
    absorbed: Sinks
    inner: dict[str, tuple[Value, Value]]  # the value and the cotangent at each place asked for


@final
class Stagewise:
    """One pass by a method's rules: it runs forward when it is made, and backward by `pull`.

    `places` are inner values to record. Each is a trail in the whole network and a side, as in a
    `Probe`.
    """

    def __init__(
        self, method: Rules, stages: Stages, start: Value, rows: Rows, places: Collection[str] = ()
    ) -> None:
        self._method, self._stages, self._rows = method, stages, rows
        self._trails = [trail_of(path) for path, _ in stages]
        self._between, self._within = _sort_places(self._trails, places)
        self._values = [start]  # before each stage, and after the last
        self._kept: dict[int, tuple[Value, _Saved]] = {}
        room = MOST_KEPT
        for number in range(len(stages)):
            y, seen, saved = self._forward(number)
            self._values.append(y)
            room -= sum(array.nbytes for array in jax.tree.leaves(saved))
            if room >= 0:
                self._kept[number] = seen, saved
            else:
                jax.block_until_ready(y)  # or the stages that wait to run would fill the memory
            del seen, saved

    @property
    def output(self) -> Value:
        return self._values[-1]

    def pull(self, cotangent: Value) -> Returned:
        """Carry a cotangent of the output back to the input. This frees what was kept for it."""
        absorbed, inner = Sinks(), {}

        def record(boundary: int) -> None:
            places = (place for place, at in self._between.items() if at == boundary)
            inner.update(dict.fromkeys(places, (self._values[boundary], cotangent)))

        record(len(self._stages))
        for number, (path, stage) in reversed([*enumerate(self._stages)]):
            if number not in self._kept:
                jax.block_until_ready(cotangent)
            seen, saved = self._kept.pop(number, None) or self._forward(number)[1:]
            cotangent, sinks, inside = _backward(flat_of(stage), saved, cotangent)
            del saved
            absorbed = {
                (spell_within(path, at), why): a for (at, why), a in sinks.items()
            } | absorbed
            inner.update({self._trails[number] + at: (seen[at], inside[at]) for at in seen})
            record(number)
        return Returned(cotangent, absorbed, inner)

    def _forward(self, number: int) -> tuple[Value, dict[str, Value], "_Saved"]:
        path, stage = self._stages[number]
        method, places = self._method.within(path), self._within[number]
        return _forward(method, flat_of(stage), self._values[number], self._rows, places)


def recorded(net: Network, x: Value, places: Collection[str], rows: Rows) -> dict[str, Value]:
    """Run a network forward, no further than the last of `places`, and return the values there."""
    parts, found = stages(net) or [((), net)], dict[str, Value]()
    trails = [trail_of(path) for path, _ in parts]
    between, within = _sort_places(trails, places)
    for number, (_, stage) in enumerate(parts):
        found |= {place: x for place, at in between.items() if at == number}
        if len(found) == len(set(places)):
            return found
        x, seen = _recording(flat_of(stage), x, rows, within[number])
        found |= {trails[number] + place: value for place, value in seen.items()}
    return found | {place: x for place, at in between.items() if at == len(parts)}


@program("rows", "places", tune=lambda **_: for_short_work())
def _recording(
    stage: Flat, x: Value, rows: Rows, places: tuple[str, ...]
) -> tuple[Value, dict[str, Value]]:
    probe = Probe(bool(places))
    y = walk(stage.whole(), x, Scope(forward_rule, rows, probe=probe))
    return y, {place: probe.seen[place] for place in places}


def trail_of(path: Path) -> str:
    """Return the trail of a stage, which lies in no graph."""
    return "".join(extend_trail("", key) for key in path)


def _sort_places(
    trails: list[str], places: Collection[str]
) -> tuple[dict[str, int], list[tuple[str, ...]]]:
    """Return the places that lie between stages, with the number of stages before each, and then
    for each stage the places within it, by their trails in that stage."""
    between, within = {}, [list[str]() for _ in trails]
    for place in sorted(set(places)):
        trail, side = place[:-1], place[-1]
        if covered := [i for i, each in enumerate(trails) if f"{each}/".startswith(f"{trail}/")]:
            between[place] = covered[0] if side == BEFORE else covered[-1] + 1
        else:
            (number,) = (i for i, each in enumerate(trails) if trail.startswith(f"{each}/"))
            within[number].append(place.removeprefix(trails[number]))
    return between, [*map(tuple, within)]


def _for_size(value: Value) -> Options:
    """Return the compiler's options for a stage that reads this value."""
    is_small = sum(array.size for array in jax.tree.leaves(value)) <= _FEW_NUMBERS
    return for_short_work() if is_small else ()


@final
class _Saved(Pytree):
    """A stage's pullback without the stage's own weights, which a program would copy to return."""

    arrays: list[jax.Array | None]
    positions: tuple[int | None, ...] = static()  # of each array among the stage's, if it is one
    structure: Any = static()


@program("method", "rows", "places", tune=lambda x, **_: _for_size(x))
def _forward(
    method: Rules, stage: Flat, x: Value, rows: Rows, places: tuple[str, ...]
) -> tuple[Value, dict[str, Value], "_Saved"]:
    """Return a stage's output, its values at the places, and what `_backward` needs."""
    net = stage.whole()

    def run(x: Value, sinks: Sinks, nudges: dict[str, Value]) -> tuple[Value, dict[str, Value]]:
        probe = Probe(bool(places), nudges=nudges)
        y = walk(net, x, Scope(method.rule(net, sinks), rows, probe=probe))
        return y, {place: probe.seen[place] for place in places}

    sinks = method.sinks(net, rows)
    shapes = jax.eval_shape(run, x, sinks, {})[1] if places else {}
    y, pull, seen = jax.vjp(run, x, sinks, jax.tree.map(jnp.zeros_like, shapes), has_aux=True)
    saved, structure = jax.tree.flatten(pull)
    own = {id(array): position for position, array in enumerate(jax.tree.leaves(stage))}
    positions = tuple(own.get(id(array)) for array in saved)
    others = [array if at is None else None for array, at in zip(saved, positions, strict=True)]
    return y, seen, _Saved(others, positions, structure)


@program(tune=lambda cotangent, **_: for_gradients() + _for_size(cotangent))
def _backward(
    stage: Flat, saved: _Saved, cotangent: Value
) -> tuple[Value, Sinks, dict[str, Value]]:
    own, pairs = jax.tree.leaves(stage), zip(saved.arrays, saved.positions, strict=True)
    pull = jax.tree.unflatten(saved.structure, [a if at is None else own[at] for a, at in pairs])
    return pull(cotangent)
