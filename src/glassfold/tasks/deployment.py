"""Describes what a task exports to an ONNX file, which `exporting.py` then writes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, final

from glassfold.core.term import Network
from glassfold.core.values import Value

if TYPE_CHECKING:
    from glassfold.formats.onnx.exporting.builder import OnnxBuilder


@final
@dataclass(frozen=True)
class Deployment:
    """What goes into an ONNX file: a network, what prepares its input, and metadata."""

    net: Network
    metadata: Mapping[str, object] = field(default_factory=dict)
    target: object = None
    prepare: "Callable[[OnnxBuilder], Value] | None" = None
    sample: tuple[Value, Value] | None = None  # the file's inputs, and the same as the network's
    greedy: int | None = None
