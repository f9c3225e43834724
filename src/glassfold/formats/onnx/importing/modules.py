"""Gives an imported graph the structure and the names of the PyTorch modules that it came from.

PyTorch's exporter notes on each node which module made it. The steps of one module become one part,
under the module's name, so `transformer.h.0.attn` is a place in the network too.
"""

import ast
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from glassfold.core.combinators import Graph, Named, Pattern, chain
from glassfold.core.term import Network
from glassfold.core.types import Type, atoms, map_atoms
from glassfold.formats.onnx.importing.protobuf import OnnxNode

_SCOPES = "pkg.torch.onnx.name_scopes"  # the modules around a node, outermost first, then the node


class Origin(NamedTuple):
    """Where a step of a traced graph came from."""

    module: tuple[str, ...]  # its dotted name, in pieces
    operator: str


def origin_of(node: OnnxNode) -> Origin:
    """Return a node's origin. The outermost module only wraps the user's, so it is left out."""
    notes = {note.key: note.value for note in node.proto.metadata_props}
    around = ast.literal_eval(notes.get(_SCOPES, "[]"))[:-1] or [""]
    return Origin(tuple(around[-1].split(".")[1:]), node.proto.op_type.lower())


class _Step(NamedTuple):
    box: Network
    identity: int | None  # the same in the steps that share weights
    reads: Pattern
    writes: Sequence[int]
    origin: Origin
    module: str | None = None  # the name of the module that the box is, if it is one


def has_named_modules(origins: Sequence[Origin]) -> bool:
    """Tell whether the modules say more than a chain does, unlike a `Sequential` of layers."""
    return any(len(module) > 1 or not "".join(module).isdigit() for module, _ in origins if module)


def nest_modules(net: Graph, origins: Sequence[Origin]) -> Network:
    """Return the same network with a part for each module.

    `origins` has one for each step, but for the last few, which only arrange the outputs.
    """
    origins = [*origins, *[Origin((), "output")] * (len(net.steps) - len(origins))]
    types, steps = list(atoms(net.dom)), []
    for (index, reads), origin in zip(net.steps, origins, strict=True):
        first, box = len(types), net.boxes[index]
        types += atoms(box.cod)
        steps.append(_Step(box, index, reads, range(first, len(types)), origin))
    numbers = itertools.count()
    given = map_atoms(lambda _: next(numbers), net.dom)
    return _network(steps, given, net.result, types)


def _network(steps: list[_Step], given: Pattern, result: Pattern, types: list[Type]) -> Network:
    """Join steps into a network from the wires `given` to those of `result`."""
    steps = list(_grouped(steps, result, types))
    dom, cod = (map_atoms(types.__getitem__, pattern) for pattern in (given, result))
    flow = [given, *(_written(step) for step in steps)]
    is_series = flow == [*(step.reads for step in steps), result]
    if is_series and isinstance(given, int) and _has_no_ties(steps):
        links = (Named(step.module, step.box) if step.module else step.box for step in steps)
        return chain(*links, dom=dom)
    wires = itertools.chain(atoms(given), *(step.writes for step in steps))
    number = {wire: position for position, wire in enumerate(wires)}.__getitem__
    boxes, positions, calls = dict[str, Network](), dict[object, int](), []
    for step in steps:
        key = object() if step.identity is None else step.identity
        if positions.setdefault(key, len(boxes)) == len(boxes):
            wish = step.module or step.origin.operator
            names = (f"{wish}_{n}" if n > 1 else wish for n in itertools.count(1))
            boxes[next(name for name in names if name not in boxes)] = step.box
        calls.append((positions[key], map_atoms(number, step.reads)))
    pattern = map_atoms(number, result)
    return Graph(tuple(boxes.values()), tuple(boxes), tuple(calls), pattern, dom, cod)


def _written(step: _Step) -> Pattern:
    wires = iter(step.writes)
    return map_atoms(lambda _: next(wires), step.box.cod)


def _has_no_ties(steps: list[_Step]) -> bool:
    return max(_uses(steps).values(), default=1) == 1


def _uses(steps: list[_Step]) -> Counter[int]:
    return Counter(step.identity for step in steps if step.identity is not None)


def _grouped(steps: list[_Step], result: Pattern, types: list[Type]) -> Iterator[_Step]:
    """Replace each run of the steps of one submodule by a single step."""
    last_read = {wire: i for i, step in enumerate(steps) for wire in atoms(step.reads)}
    last_read |= dict.fromkeys(atoms(result), len(steps))
    uses, done = _uses(steps), 0
    for name, pairs in itertools.groupby(
        zip(_submodules(steps), steps, strict=True), lambda pair: pair[0]
    ):
        run = [step for _, step in pairs]
        done += len(run)
        # Weights are shared only within one graph, so steps that share them stay in this one.
        if not name or any(count < uses[identity] for identity, count in _uses(run).items()):
            yield from (step._replace(module=".".join(name) or None) for step in run)
            continue
        written = dict.fromkeys(wire for step in run for wire in step.writes)
        read = dict.fromkeys(wire for step in run for wire in atoms(step.reads))
        given = _pattern([wire for wire in read if wire not in written])
        writes = [wire for wire in written if last_read.get(wire, 0) >= done]
        inner = [
            step._replace(origin=step.origin._replace(module=step.origin.module[len(name) :]))
            for step in run
        ]
        box = _network(inner, given, _pattern(writes), types)
        yield _Step(box, None, given, writes, run[0].origin, ".".join(name))


def _submodules(steps: list[_Step]) -> list[tuple[str, ...]]:
    """Return for each step the outermost submodule around it that runs without a break.

    Two lists of layers that take turns do not, and so give `convs.0`, `norms.0` and `convs.1`.
    """
    modules = [step.origin.module for step in steps]
    runs = Counter(
        name
        for depth in range(1, max(map(len, modules), default=0) + 1)
        for name, _ in itertools.groupby(module[:depth] for module in modules)
        if len(name) == depth
    )
    outer = ([module[:depth] for depth in range(1, len(module))] for module in modules)
    return [
        next((name for name in names if runs[name] == 1), module)
        for names, module in zip(outer, modules, strict=True)
    ]


def _pattern(wires: list[int]) -> Pattern:
    return wires[0] if len(wires) == 1 else tuple(wires)
