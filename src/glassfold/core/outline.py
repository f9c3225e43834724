"""Print a network as a text tree."""

import math
from collections.abc import Iterator

from glassfold.core.combinators import Chain, Frozen, Graph, Named, Scan, Unfold
from glassfold.core.paths import Key
from glassfold.core.primitives.families import Activation, Primitive
from glassfold.core.primitives.forest import Forest
from glassfold.core.primitives.nonlinear import Softmax
from glassfold.core.term import Network
from glassfold.core.types import Type, atoms
from glassfold.errors import aligned, counted, whole_number

_WIDEST_TYPE = 44


def outline(net: Network, depth: int | None = None) -> str:
    """Return a text tree with a line for each layer: its output type and number of weights.

    Operations without weights inside a graph are left out.

    >>> print((gf.fold(gf.lstm(16)) >> gf.dense(1)).init(gf.Seq(gf.Array(4))))
    input                     Seq(Array(4))
    ├─ [0] fold               Array(16)                                 1,344
    │  └─ scan                ((Array(16), Array(16)), Seq(Array(16)))  1,344
    │     └─ cell: lstm       ((Array(16), Array(16)), Array(16))       1,344
    │        └─ gates: dense  Array(64)                                 1,344
    └─ [1] dense              Array(1)                                     17
    total                                                       1,361 weights
    """
    levels = math.inf if depth is None else whole_number("depth", depth, least=0)
    names = zip(net.inputs, atoms(net.dom), strict=False) if isinstance(net, Graph) else ()
    rows = [(name, _short_type(type_), "") for name, type_ in names] or [
        ("input", _short_type(net.dom), "")
    ]
    rows += _rows(dict(enumerate(net.layers)), "", levels)
    rows.append(("total", "", f"{net.weight_count:,} weights"))
    return aligned([list(row) for row in rows], left=2)


def _rows(parts: dict[Key, Network], indent: str, depth: float) -> Iterator[tuple[str, str, str]]:
    for position, (key, part) in enumerate(parts.items()):
        is_last = position == len(parts) - 1
        title = title_of(part)
        title = f"[{key}] {title}" if isinstance(key, int) else f"{key}: {title}"
        title = str(key) if title == f"{key}: {key}" else title
        weights = f"{part.weight_count:,}" if part.weight_count else ""
        yield f"{indent}{'└─' if is_last else '├─'} {title}", _short_type(part.cod), weights
        if depth > 0:
            yield from _rows(_shown_parts(part), indent + ("   " if is_last else "│  "), depth - 1)


def is_one_layer(node: Network) -> bool:
    """Return whether a subnetwork prints as one line, as a dense layer and its activation do.

    That is a named chain of primitives, of which at most one has weights. A forest is left out,
    since its own line says how large it is.
    """
    if not isinstance(node, Named) or not all(isinstance(link, Primitive) for link in node.body):
        return False
    weighted = [link for link in node.body if link.weight_count]
    return len(weighted) <= 1 and not any(isinstance(link, Forest) for link in weighted)


def title_of(node: Network) -> str:
    match node:
        case Named() if node.name.isdigit():  # a place in one of PyTorch's lists says too little
            return f"{node.name}: {title_of(node.body)}"
        case Named() if is_one_layer(node):
            ends = [link.label for link in node.body.layers[-1:] if _is_activation(link)]
            return ", ".join([node.name, *ends])
        case Scan() if node.reverse:
            return "scan from the right"
        case Unfold():
            return f"unfold, {node.length} steps"
        case Forest():
            leaves = "leaf" if node.trees.leaf_count == 1 else "leaves"
            return f"forest, {counted(len(node.trees), 'tree')}, {node.trees.leaf_count:,} {leaves}"
        case Chain():
            return "chain" if node.links else "identity"
    return node.label


def _is_activation(node: Network) -> bool:
    return isinstance(node, Activation | Softmax)


def _shown_parts(node: Network) -> dict[Key, Network]:
    if is_one_layer(node) or not node.weight_count:
        return {}
    if isinstance(node, Named | Frozen):
        body = node.body
        return _shown_parts(body) if isinstance(body, Chain | Graph) else {0: body}
    is_graph = isinstance(node, Graph)
    return {key: part for key, part in node.parts.items() if part.weight_count or not is_graph}


def _short_type(type_: Type) -> str:
    text = str(type_)
    return text if len(text) <= _WIDEST_TYPE else f"a tuple of {len(list(atoms(type_)))} values"
