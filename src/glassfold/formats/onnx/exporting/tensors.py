"""The symbolic tensor that takes the place of an array while a network is exported to ONNX."""

from dataclasses import dataclass
from typing import final

FLOAT, WHOLE, BOOL, DOUBLE = 1, 7, 9, 11  # the format's own numbers for these types


@final
@dataclass(frozen=True)
class OnnxTensor:
    """A tensor of the ONNX graph that is being built. Its first axis is the rows of a batch."""

    name: str
    tail: tuple[int | str, ...]  # the shape after the rows; an axis with a name is free
    dtype: int = FLOAT
