"""Lowers the part of an ONNX graph whose indices or shapes depend on the input.

PyTorch writes `mask[x : x + 3] = 0` as dozens of nodes, whose very shapes depend on `x`. They only
compute whole numbers and move entries, so for given values of `x` they can be run on the entries'
ids. The whole part becomes one `RouteOp`, which does that on demand.
"""

import functools
from typing import Any, final

import numpy as np

from glassfold.errors import MALFORMED
from glassfold.flat_graph.builder import GraphBuilder
from glassfold.flat_graph.routing import RouteOp
from glassfold.formats.onnx import constants, moves
from glassfold.formats.onnx.importing.protobuf import OnnxNode
from glassfold.formats.onnx.moves import Ids, need
from glassfold.ndarrays import Ints

_STARTS = {"Slice": 1, "Range": 0, "ConstantOfShape": 0}  # the first input that sets a shape
_KEPT_ENTRIES = 2**23  # of the routes that are remembered
_TRIAL_KEYS = 0, 1, 2


@final
class Routes:
    """The nodes that are put off, since they have no meaning until some whole numbers are known.
    `values` has the lowered tensors by name, and is shared with the caller."""

    def __init__(self, builder: GraphBuilder, values: dict[str, Any]) -> None:
        self.builder, self.values = builder, values
        self.makers: dict[str, OnnxNode] = {}  # of every tensor so far, in order
        self.waiting: dict[str, bool] = {}  # the tensors put off, and whether each is of floats

    def takes(self, node: OnnxNode) -> bool:
        """Put a node off if it must be, and tell whether it was."""
        name, sizes = node.outputs[0], node.inputs[_STARTS.get(node.kind, len(node.inputs)) :]
        need(name not in self.makers)
        self.makers[name] = node
        if not any(isinstance(self.values.get(size), Ids) for size in sizes):
            if self.waiting.keys().isdisjoint(node.inputs):
                return False
            if node.kind != "Shape" and node.kind not in moves.MOVES and not self._is_whole(node):
                return False
        moved = moves.moved_inputs(node.kind, len(node.inputs)) if node.kind in moves.MOVES else ()
        read = (x for i, x in enumerate(node.inputs) if x and i not in moved)
        if node.kind != "Shape" and any(map(self._is_float, read)):
            return False  # a route has only the ids of floats, and not their values
        if moved:
            self.waiting[name] = self._is_float(node.inputs[moved[0]])
        else:
            self.waiting[name] = node.kind == "ConstantOfShape" and _fill(node).dtype.kind == "f"
        return True

    def _is_float(self, name: str) -> bool:
        if name in self.waiting:
            return self.waiting[name]
        x = self.values[name]
        return not x.is_whole if isinstance(x, Ids) else x.dtype.kind == "f"

    def _is_whole(self, node: OnnxNode) -> bool:
        """Tell whether a node can be computed from whole numbers to whole numbers."""
        if node.kind not in constants.RULES or any(map(self._is_float, node.inputs)):
            return False
        return (
            node.kind != "Cast"
            or constants.fold(node.kind, [np.zeros(1, int)], node.attributes).dtype.kind != "f"
        )

    def value(self, name: str) -> Any:
        """Return a tensor for an operator that computes with it, so it must have one shape."""
        if name not in self.values:
            need(self.waiting[name])
            self.values[name] = self._lower(name)
        return self.values[name]

    def _needs(self, name: str) -> tuple[list[OnnxNode], list[str]]:
        """Return the nodes to run for a tensor, and the lowered tensors that they read."""
        wanted, nodes = {name}, list[OnnxNode]()
        for output, node in reversed(self.makers.items()):
            if output in wanted and (output in self.waiting or self._is_derived(node)):
                wanted = (wanted - {output}) | {*filter(None, node.inputs)}
                nodes.append(node)
        return nodes[::-1], sorted(wanted)

    def _is_derived(self, node: OnnxNode) -> bool:
        """Tell whether a node makes whole numbers from others, so that they need no keys."""
        is_move = node.kind in moves.MOVES and not any(
            map(self._is_float, filter(None, node.inputs))
        )
        return isinstance(self.values[node.outputs[0]], Ids) and (is_move or self._is_whole(node))

    def _lower(self, name: str) -> Ids:
        builder, (nodes, leaves) = self.builder, self._needs(name)
        given = {leaf: self.values[leaf] for leaf in leaves}
        keyed = {leaf: x.array for leaf, x in given.items() if isinstance(x, Ids) and x.is_whole}
        # Floats are run as their ids.
        ids = {k: constants.as_ids(builder, x) for k, x in given.items() if self._is_float(k)}
        filled = (n for n in nodes if n.kind == "ConstantOfShape" and self.waiting[n.outputs[0]])
        fills = {node.outputs[0]: constants.as_ids(builder, _fill(node)) for node in filled}
        keys = np.unique(np.hstack([x.ravel() for x in keyed.values()]))
        pool = np.unique(np.hstack([x.ravel() for x in (ids | fills).values()]))
        ids = {leaf: pool.searchsorted(x) for leaf, x in ids.items()}
        fills = {output: pool.searchsorted(x) for output, x in fills.items()}

        def run(values: tuple[int, ...]) -> Ints | None:
            known = (
                given | ids | {k: np.take(values, keys.searchsorted(x)) for k, x in keyed.items()}
            )
            try:
                for node in nodes:
                    operands = [np.asarray(known[k]) if k else None for k in node.inputs]
                    known[node.outputs[0]] = _run(node, operands, fills.get(node.outputs[0]))
            except MALFORMED:
                return None
            return known[name]

        trials = (run((key,) * len(keys)) for key in _TRIAL_KEYS)
        first = next((each for each in trials if each is not None and each.size), np.zeros(0))
        need(first.size)
        shape, size = first.shape, first.size

        @functools.lru_cache(1 + _KEPT_ENTRIES // size)
        def route(values: tuple[int, ...]) -> Ints | None:
            places = run(values)
            return places.ravel() if places is not None and places.shape == shape else None

        return Ids(builder.copy_node(RouteOp((), size, route), [keys, pool]).reshape(shape))


def _fill(node: OnnxNode) -> np.ndarray:
    """Return the number that a ConstantOfShape repeats."""
    return constants.fold(node.kind, [np.zeros(0, int)], node.attributes)


def _run(node: OnnxNode, operands: list[Any], fill: Ints | None) -> np.ndarray:
    if node.kind == "Shape":
        return moves.shape_of(*operands, **node.attributes)
    if node.kind in moves.MOVES:
        return moves.MOVES[node.kind](*operands, **node.attributes)
    if fill is not None:
        return np.broadcast_to(fill, operands[0].tolist())
    # The keys have lost their own types.
    wide = [x.astype(np.int64) if x.dtype.kind == "i" else x for x in operands]
    return constants.fold(node.kind, wide, node.attributes)
