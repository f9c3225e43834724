"""Runs an exported file in onnxruntime on made-up inputs, to compare it with its network."""

import importlib.util

import jax
import numpy as np

from glassfold.core.types import Array, Seq, Token, Tree, Type
from glassfold.core.values import Padded, TreeValue, Value, tree

ROWS, LENGTH = 8, 7


def can_run() -> bool:
    return importlib.util.find_spec("onnxruntime") is not None


def made_up(type_: Type, random: np.random.Generator, axes: tuple[int, ...] = (ROWS,)) -> Value:
    """Return a random batch of this type, with numbers from 0 to 1."""
    match type_:
        case Array():
            return random.random(axes + type_.shape, np.float32)
        case Token():
            return random.integers(type_.count, size=axes)
        case Seq():
            return Padded(made_up(type_.item, random, (*axes, LENGTH)))
        case Tree():
            children = np.broadcast_to(tree([[0, [0, 0]], 0]).children, (*axes, LENGTH, 2))
            return TreeValue(made_up(type_.item, random, (*axes, LENGTH)), children)
    return tuple(made_up(part, random, axes) for part in type_)


def run(content: bytes, inputs: Value, as_written: bool = False) -> list[np.ndarray]:
    """Run an ONNX file and return its outputs. The inputs' arrays must be in the file's order.

    `as_written` turns the runtime's rewriting of the graph off, as a proof needs.
    """
    from glassfold.formats.onnx.runtime import session_of  # which needs the onnx package

    session = session_of(content, as_written)
    dtypes: dict[str, type] = {
        "tensor(float)": np.float32,
        "tensor(double)": np.float64,
        "tensor(int64)": np.int64,
    }
    dtypes |= {"tensor(int32)": np.int32, "tensor(bool)": np.bool_}
    given = zip(session.get_inputs(), jax.tree.leaves(inputs), strict=True)
    return session.run(None, {i.name: np.array(a, dtypes[i.type]) for i, a in given})
