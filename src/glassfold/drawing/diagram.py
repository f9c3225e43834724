"""`gf.draw` shows a network as a text tree and as a string diagram."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, final

from glassfold.attribution.inside import Inside, inspect, wire_relevance
from glassfold.core.outline import outline
from glassfold.core.term import Network, check_network
from glassfold.core.values import Value
from glassfold.drawing import layout
from glassfold.drawing.markup import environment
from glassfold.drawing.viewer import DiagramBox, Viewer
from glassfold.errors import GlassfoldError, whole_number
from glassfold.files import PathLike, write_atomically

_ENOUGH_BOXES, _DEEPEST = 16, 8
_FILLS = {"weighted": "#ebe3f5", "plain": "#fff", "frame": "#fafbfc", "scheme": "#f3f6ef"}
_KEY = [(1, "raises the output"), (-1, "lowers the output")]


@final
@dataclass(frozen=True, repr=False)
class Diagram:
    """A drawing of a network, which prints as a text tree and displays in a notebook as SVG."""

    text: str
    svg: str

    def save(self, path: PathLike) -> None:
        """Write the picture as SVG. If that fails, what was at `path` is left as it was.

        Args:
            path: The file to write. Its name must end in ".svg".

        Example:
            >>> from pathlib import Path
            >>> gf.draw(gf.dense(2).init(gf.Array(4))).save("net.svg")
            >>> Path("net.svg").read_text(encoding="utf-8")
            '<svg ...A network from Array(4) to Array(2)...'
        """
        check_picture_path(path)
        write_atomically(path, self.svg.encode())

    def __repr__(self) -> str:
        return self.text

    def _repr_svg_(self) -> str:
        return self.svg


def check_picture_path(path: PathLike) -> None:
    if Path(path).suffix.lower() != ".svg":
        raise GlassfoldError(f"A diagram is written as SVG, so {path} must end in .svg.")


def draw(
    net: Network,
    x: Value = None,
    *,
    depth: int | None = None,
    unroll: int | None = None,
    **explained: Any,
) -> Diagram:
    """Draw the network as boxes and typed wires, with a frame around each map or loop.

    Args:
        net: The network to draw.
        x: One input. With it, the wires are coloured by relevance: orange where they raise the
            output, and blue where they lower it.
        depth: How many levels of parts are opened; by default, as many as stay readable.
        unroll: How many steps of each scan to show one after another.
        **explained: With `x`, the `method`, `baseline` and `output`, as for `gf.inspect`.

    Returns:
        A diagram, which prints as a text tree and displays in a notebook as the picture. It has
        both as `text` and `svg`, and `save(path)` writes the picture.

    Example:
        >>> net = (gf.dense(8, "relu") >> gf.dense(2)).init(gf.Array(4))
        >>> print(gf.draw(net, depth=0))
        input               Array(4)
        ├─ [0] dense, relu  Array(8)          40
        └─ [1] dense        Array(2)          18
        total                         58 weights
    """
    check_network(net)
    if explained and x is None:
        raise GlassfoldError(
            f"The option {min(explained)} needs an input to colour the wires by. Give one, as in "
            "gf.draw(net, x), or leave the option out."
        )
    return make_diagram(net, None if x is None else inspect(net, x, **explained), depth, unroll)


def make_diagram(
    net: Network, inside: Inside | None, depth: int | None, unroll: int | None
) -> Diagram:
    """Draw a network, with its wires coloured by relevance if `inside` is given."""
    depth = None if depth is None else whole_number("depth", depth, least=0)
    unroll = None if unroll is None else whole_number("unroll", unroll)
    relevance = (lambda *_: None) if inside is None else wire_relevance(inside)
    page = layout.lay_out(
        Viewer(_default_depth(net, unroll) if depth is None else depth, unroll, relevance).whole(
            net
        )
    )
    key = _KEY * (inside is not None)
    template = environment().get_template("diagram.svg")
    svg = template.render(
        page=page,
        title=f"A network from {net.dom} to {net.cod}",
        width=math.ceil(max(page.width, 150)),
        height=math.ceil(page.height + 4 + 18 * len(key)),
        largest=max(map(abs, _relevances(page.box)), default=0) or 1,
        key=key,
        fills=_FILLS,
        path_of=layout.path_of,
        title_size=layout.TITLE_SIZE,
        label_size=layout.LABEL_SIZE,
    )
    return Diagram(outline(net, depth), svg.strip() + "\n")


def _default_depth(net: Network, unroll: int | None) -> int:
    """Choose how many levels of nested layers to draw: the most that still give few boxes.

    With `unroll`, choose the fewest levels that show a loop, if there is one.
    """
    views = [Viewer(depth, None, lambda *_: None).whole(net) for depth in range(_DEEPEST)]
    few = max(
        (depth for depth, view in enumerate(views) if view.count() <= _ENOUGH_BOXES), default=0
    )
    return next((depth for depth, view in enumerate(views) if unroll and _has_loop(view)), few)


def _has_loop(box: DiagramBox) -> bool:
    return box.loops > 0 or any(map(_has_loop, box.boxes))


def _relevances(box: DiagramBox) -> Iterator[float]:
    yield from (wire.relevance for wire in box.wires if wire.relevance is not None)
    for inner in box.boxes:
        yield from _relevances(inner)
