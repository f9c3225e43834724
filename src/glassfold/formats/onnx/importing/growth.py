"""Predicts the size of an operator's result, so that a huge one is refused before it is made."""

import itertools
import math
from typing import Any

import numpy as np

import glassfold.limits as limits
from glassfold.formats.onnx.importing.protobuf import OnnxNode
from glassfold.formats.onnx.importing.views import Operand, UnsupportedGraph


def check_entries(count: float) -> None:
    if not count <= limits.ARRAY_ENTRIES:
        raise UnsupportedGraph(
            f"a value has over {limits.ARRAY_ENTRIES:,} numbers, glassfold's limit"
        )


def check_growth(node: OnnxNode, inputs: list[Operand | None]) -> None:
    """Refuse an ONNX node whose result would be larger than both its inputs and the size limit."""
    shapes = [x.shape for x in inputs if hasattr(x, "shape")]  # type: ignore[union-attr]
    if (entries := _predict_entries(node, inputs, shapes)) > max(map(math.prod, shapes), default=0):
        check_entries(entries)


def _predict_entries(node: OnnxNode, inputs: list[Any], shapes: list[tuple[int, ...]]) -> float:
    """Return about how many entries a node's result has, or 0 if it cannot outgrow its inputs."""

    def sizes(position: int) -> list[float]:
        given = inputs[position] if position < len(inputs) else None
        return np.abs(given.astype(float)).ravel().tolist() if isinstance(given, np.ndarray) else []

    first = shapes[0] if shapes else ()
    match node.kind:
        case "ConstantOfShape":
            return math.prod(sizes(0))
        case "Expand":
            return _broadcast([first, sizes(1)])
        case "Tile":
            return math.prod(first) * math.prod(sizes(1))
        case "Range":
            start, stop, step = (float(x) for x in inputs)
            return abs((stop - start) / step)
        case "Concat":
            return sum(map(math.prod, shapes))
        case "Gather":
            entries = math.prod(first) // max(1, first[node.attributes.get("axis", 0)])
            return entries * math.prod(shapes[1])
        case "GatherND":
            return math.prod(shapes[1][:-1]) * math.prod(first[shapes[1][-1] :])
        case "Einsum":
            given, _, result = node.attributes["equation"].replace(" ", "").partition("->")
            each = dict(zip(given.replace(",", ""), itertools.chain(*shapes), strict=False))
            return math.prod(each.get(letter, 1) for letter in result or each)
        case "MatMul" | "Gemm":
            inner = first[0 if node.attributes.get("transA") else -1]
            batch = _broadcast([first[:-2], shapes[1][:-2]])
            return batch * math.prod(first[-2:]) * math.prod(shapes[1][-2:]) / max(1, inner) ** 2
        case "Pad" | "Conv" | "MaxPool" | "AveragePool":
            pads = [*map(abs, node.attributes.get("pads", sizes(1) if node.kind == "Pad" else []))]
            added = [*map(sum, zip(pads, pads[len(pads) // 2 :], strict=False))]
            padded = math.prod(
                map(sum, itertools.zip_longest(first[::-1], added[::-1], fillvalue=0))
            )
            return float(max(padded, math.prod(_spans(node, shapes))))
        case "ConvTranspose":
            spans = _spans(node, shapes)
            strides = node.attributes.get("strides") or [1] * len(spans)
            extras = node.attributes.get("output_padding") or [0] * len(spans)
            axes = zip(first[2:], strides, spans, extras, strict=True)
            reached = math.prod((n - 1) * stride + span + extra for n, stride, span, extra in axes)
            requested = math.prod(map(abs, node.attributes.get("output_shape", [])))
            channels = shapes[1][1] * node.attributes.get("group", 1)
            return float(first[0] * channels * max(reached, requested))
        case "Resize" | "Upsample":
            lengths = [first[axis] for axis in node.attributes.get("axes") or range(len(first))]
            scales = node.attributes.get("scales") or sizes(1 if len(inputs) == 2 else 2)
            scales = scales or [new / max(1, n) for new, n in zip(sizes(3), lengths, strict=False)]
            return math.prod(first) * math.prod(max(1.0, scale) for scale in scales)
    return _broadcast(shapes) if node.kind in _BROADCASTING else 0


def _spans(node: OnnxNode, shapes: list[tuple[int, ...]]) -> list[int]:
    """Return the size of a convolution or pooling window along each axis, including dilation."""
    size = shapes[1][2:] if "Conv" in node.kind else node.attributes.get("kernel_shape", [])
    gaps = node.attributes.get("dilations") or [1] * len(size)
    return [(n - 1) * gap + 1 for n, gap in zip(size, gaps, strict=True)]


_BROADCASTING = frozenset(
    "Add Sub Mul Div Pow Sum Mean Max Min Mod And Or Xor Equal Greater GreaterOrEqual Less "  # noqa: SIM905
    "LessOrEqual Where PRelu".split()
)


def _broadcast(shapes: list[Any]) -> float:
    rank = max(map(len, shapes))
    return float(math.prod(max(s[-i] for s in shapes if len(s) >= i) for i in range(1, rank + 1)))
