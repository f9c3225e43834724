"""Turn a network into nested boxes and wires, before any of them has a position."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, final

from glassfold.core.combinators import (
    Chain,
    Frozen,
    Graph,
    Map,
    Named,
    Parallel,
    Scan,
    TreeFold,
    Unfold,
)
from glassfold.core.outline import is_one_layer, title_of
from glassfold.core.semantics.probe import AFTER, BEFORE, Side, extend_trail
from glassfold.core.term import Network
from glassfold.core.types import Type, atoms, split_context
from glassfold.errors import counted

BORDER = -1
_MOST_LABELS = 8
# A Relevance takes a trail and a side, and gives each wire's relevance at each step of the
# innermost scheme.
Loop = Scan | Unfold
Relevance = Callable[[str, Side], list[Any] | None]


class Port(NamedTuple):
    """One end of a wire: an input or an output of a box."""

    box: int  # or the BORDER of the frame around
    number: int


class DiagramWire(NamedTuple):
    source: Port
    target: Port
    relevance: float | None = None


@final
@dataclass
class DiagramBox:
    """One part of a network in a diagram. A frame also holds the boxes and wires inside it."""

    title: str
    note: str
    inputs: list[str]  # each port's type
    outputs: list[str]
    style: str
    boxes: list["DiagramBox"] = field(default_factory=list)  # if it is a frame
    wires: list[DiagramWire] = field(default_factory=list)
    entering: list[str] = field(default_factory=list)  # the types of the inputs, once inside
    loops: int = 0  # how many of the first outputs of its last box return to that box

    def count(self) -> int:
        return 1 + sum(box.count() for box in self.boxes)


def _types(type_: Type) -> list[str]:
    """Return a label for each wire that a value of this type is drawn as: one per tuple item.

    If there are very many, only the first two are labelled, and the last gives their count.
    """
    labels = [str(atom) for atom in atoms(type_)]
    if len(labels) <= _MOST_LABELS:
        return labels
    return [*labels[:2], *[""] * (len(labels) - 3), f"{len(labels)} in all"]


@final
@dataclass(frozen=True)
class Viewer:
    """Builds the boxes of a diagram, showing nested layers down to `depth` levels."""

    depth: int
    unroll: int | None
    relevance: Relevance
    step: int | None = None  # inside an unrolled scan

    def whole(self, net: Network) -> DiagramBox:
        frame = DiagramBox("", "", _types(net.dom), _types(net.cod), "page")
        is_wiring = isinstance(net, Chain | Parallel | Graph)
        (self._fill_wiring if is_wiring else self._fill_single)(frame, net, "")
        return frame

    def _box(
        self, node: Network, trail: str, name: str | None = None, is_tied: bool = False
    ) -> DiagramBox:
        title = title_of(node)
        if name and name.rstrip("_0123456789") not in (*title.replace(",", "").split(), "part"):
            title = f"{name}: {title}"
        weights = counted(node.weight_count, "weight") + ", tied" * is_tied
        style = "weighted" if node.weight_count else "plain"
        box = DiagramBox(
            title, weights * bool(node.weight_count), _types(node.dom), _types(node.cod), style
        )
        if self.depth < 1 or not node.parts or is_one_layer(node):
            return box
        inner = replace(self, depth=self.depth - 1)
        if isinstance(node, Named | Frozen):
            trail, node = extend_trail(trail, node.label), node.body
            # A scheme's own name is on its scan, so opening it costs no depth.
            is_scheme = any(isinstance(p, Scan | Unfold | TreeFold) for p in node.parts.values())
            inner = self if is_scheme and node.weight_count else inner
            box.style = "frame"
            (
                inner._fill_wiring
                if isinstance(node, Chain | Parallel | Graph)
                else inner._fill_single
            )(box, node, trail)
        elif isinstance(node, Chain | Parallel | Graph):
            box.style = "frame"
            inner._fill_wiring(box, node, trail)
        else:
            box.style = "scheme"
            inner._fill_scheme(box, node, trail)
        return box

    def _wire_relevances(self, trail: str, side: Side, count: int) -> list[float | None]:
        by_wire = self.relevance(trail, side)
        if by_wire is None:
            return [None] * count
        if self.step is None:
            return [float(steps.sum()) for steps in by_wire]
        return [float(steps[self.step :][:1].sum()) for steps in by_wire]

    def _add(
        self, frame: DiagramBox, box: DiagramBox, sources: list[Port], trail: str
    ) -> list[Port]:
        """Add a box to the enclosing box `frame`, connect its inputs, and return its outputs."""
        at, amounts = len(frame.boxes), self._wire_relevances(trail, BEFORE, len(sources))
        frame.boxes.append(box)
        frame.wires += [DiagramWire(s, Port(at, i), amounts[i]) for i, s in enumerate(sources)]
        return [Port(at, i) for i in range(len(box.outputs))]

    def _connect_outputs(
        self,
        frame: DiagramBox,
        sources: list[Port],
        trail: str,
        ports: Sequence[int | None] | None = None,
    ) -> None:
        """Draw wires from `sources` to the outputs of the enclosing box, `frame`."""
        amounts = self._wire_relevances(trail, AFTER, len(sources))
        ports = range(len(sources)) if ports is None else ports
        frame.wires += [
            DiagramWire(source, Port(BORDER, port), amount)
            for source, port, amount in zip(sources, ports, amounts, strict=True)
            if port is not None
        ]

    def _fill_single(self, frame: DiagramBox, node: Network, trail: str) -> None:
        self._connect_outputs(
            frame, self._add(frame, self._box(node, trail), _border(frame), trail), trail
        )

    def _fill_wiring(self, frame: DiagramBox, node: Any, trail: str) -> None:
        flowing = _border(frame)
        if isinstance(node, Graph):
            used = [box for box, _ in node.steps]
            for call, (index, pattern) in enumerate(node.steps):
                name, part = node.names[index], node.boxes[index]
                at = extend_trail(trail, name, call)
                box = self._box(part, at, name, used.count(index) > 1)
                flowing += self._add(frame, box, [flowing[wire] for wire in atoms(pattern)], at)
            flowing = [flowing[wire] for wire in atoms(node.result)]
        else:  # each part takes the first wires, and its own join the end of the queue
            for key, part in node.parts.items():
                at, taken = extend_trail(trail, key), len(_types(part.dom))
                sources, flowing = flowing[:taken], flowing[taken:]
                flowing += self._add(frame, self._box(part, at), sources, at)
        self._connect_outputs(frame, flowing, trail)

    def _fill_scheme(self, frame: DiagramBox, node: Any, trail: str) -> None:
        border, inner = _border(frame), replace(self, step=None)
        (key, part), *_ = node.parts.items()
        at = extend_trail(trail, key)
        states = len(_types(part.cod[0])) if isinstance(node, Scan | Unfold) else 0
        sources = border
        if not isinstance(node, Unfold):
            container = node.dom[1] if isinstance(node, Scan) else split_context(node.dom)[0]
            items = [border[states]] * len(_types(container.item))
            sources = border[:states] + items + border[states + 1 :]
            frame.entering = [*frame.inputs]
            frame.entering[states] = f"each {container.item}"
        exits = [*range(states), *[states] * (len(_types(part.cod)) - states)]
        if isinstance(node, Scan | Unfold) and self.unroll:
            return self._fill_unrolled(frame, node, part, at, sources, states)
        outputs = inner._add(
            frame, inner._box(part, at, None if isinstance(node, Map) else key), sources, at
        )
        if isinstance(node, TreeFold):
            at, states = extend_trail(trail, "node"), len(outputs)
            box = inner._box(node.node, at, "node")
            outputs = inner._add(frame, box, outputs + outputs + border[1:], at)
        frame.loops = states
        return inner._connect_outputs(frame, outputs, at, exits)

    def _fill_unrolled(
        self,
        frame: DiagramBox,
        node: Loop,
        part: Network,
        at: str,
        sources: list[Port],
        states: int,
    ) -> None:
        """Draw a loop's first steps in the order in which they run, and one box for the rest."""
        by_wire = self.relevance(at, AFTER)
        length = node.length if isinstance(node, Unfold) else len(by_wire[0]) if by_wire else None
        shown = min(self.unroll or 1, length or self.unroll or 1)
        state, rest = sources[:states], sources[states:]
        for count in range(shown):
            step = count if not getattr(node, "reverse", False) else -1 - count
            viewer = replace(self, step=step % length if length else step)
            outputs = viewer._add(
                frame, viewer._box(part, at, f"step {step}", True), state + rest, at
            )
            ports = [i if shown == length == count + 1 else None for i in range(states)]
            viewer._connect_outputs(frame, outputs, at, ports + [states] * (len(outputs) - states))
            state = outputs[:states]
        if shown != length:
            types = frame.outputs[:states]
            more = "further steps" if length is None else counted(length - shown, "more step")
            last = self._add(frame, DiagramBox(f"… {more}", "", types, types, "plain"), state, "?")
            self._connect_outputs(frame, last, "?")


def _border(frame: DiagramBox) -> list[Port]:
    return [Port(BORDER, i) for i in range(len(frame.inputs))]
