"""Checks an imported network by running it and its source on the same batches."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from onnx import ModelProto

from glassfold.core.primitives.routing import ItemAt
from glassfold.core.recursion import nodes
from glassfold.core.types import Seq, Token, atoms
from glassfold.formats.agreement import Agreement
from glassfold.formats.onnx.exporting import trial
from glassfold.formats.onnx.importing.importer import ImportedGraph
from glassfold.formats.onnx.importing.inputs import GraphInput
from glassfold.formats.onnx.runtime import serialised

Trial = tuple[list[np.ndarray], list[np.ndarray]]  # the source's inputs and its outputs


def compare_with_source(
    read: ImportedGraph, trials: Sequence[Trial], source: str, inputs: str, ones: Sequence[str] = ()
) -> Agreement:
    """Refuse an imported network unless it matches the original model on the `trials`.

    Each trial is a batch of inputs, with the outputs that the original model gave for them.
    """
    actual, expected = list[Any](), list[Any]()
    for xs, ys in trials:
        pairs = (pair for pair in zip(read.inputs, xs, strict=True) if pair[0].name not in ones)
        given = tuple(_examples_first(*pair) for pair in pairs)
        ours = jax.tree.leaves(read.net.batch(given if len(given) > 1 else given[0]))
        actual += ours
        expected += [
            _match_layout(y, np.asarray(output)) for y, output in zip(ys, ours, strict=False)
        ]
    return Agreement.of(source, actual, expected, inputs)


def _examples_first(given: GraphInput, x: np.ndarray) -> np.ndarray:
    x = x[None] if given.batch_axis is None else np.moveaxis(x, given.batch_axis, 0)
    type_ = given.type()
    if given.tokens:
        return x.reshape(len(x), *[-1] * isinstance(type_, Seq)).astype(np.int32)
    return x


def _match_layout(y: np.ndarray, ours: np.ndarray) -> np.ndarray:
    """Rearrange the source model's output `y` to match the network's, with the batch axis first."""
    if y.ndim != ours.ndim:
        return y.reshape(ours.shape) if y.size == ours.size else y
    moves = (np.moveaxis(y, axis, 0) for axis in range(y.ndim))
    fitting = [each for each in moves if each.shape == ours.shape]
    return min(fitting, key=lambda each: np.abs(np.nan_to_num(each - ours)).max(), default=y)


def compare_with_onnxruntime(
    model: ModelProto, read: ImportedGraph, ones: Sequence[str] = ()
) -> Agreement:
    """Refuse a network that differs from onnxruntime's run of the file, on made-up inputs."""
    if not trial.can_run():
        return Agreement("onnxruntime", None)
    random, narrowest = np.random.default_rng(0), _fewest_tokens(read)

    def made_up(given: GraphInput) -> np.ndarray:
        shape = [size or read.steps + 2 for size in given.shape]
        if given.batch_axis is not None:
            shape.insert(given.batch_axis, given.examples or 3)
        if given.is_mask or given.name in ones:
            # It has some padding, which is true if it is a flag.
            is_padding = random.random(shape) < 0.3 * (given.name not in ones)
            is_padding[..., 0] = False
            return (is_padding if given.dtype == np.bool_ else ~is_padding).astype(given.dtype)
        if np.dtype(given.dtype).kind == "f" and not read.codes:
            return random.random(shape).astype(given.dtype)
        return random.integers(min(given.tokens or narrowest, narrowest), size=shape).astype(
            given.dtype
        )

    def run(xs: list[np.ndarray]) -> Trial:
        return xs, trial.run(serialised(model), xs, as_written=True)

    xs = [*map(made_up, read.inputs)]
    try:
        trials = [run(xs)]
    except Exception as error:  # its errors have no class in common
        return Agreement("onnxruntime", None, hindrance=f"that failed with {type(error).__name__}")
    if not read.codes and any(x.dtype.kind == "f" for x in xs):
        # Numbers from 0 to 1 would miss what happens below 0, but not every network takes those.
        with contextlib.suppress(Exception):
            signed = run([np.asarray(4 * x - 2) if x.dtype.kind == "f" else x for x in xs])
            trials += [signed] * all(np.isfinite(y).all() for y in signed[1])
    return compare_with_source(read, trials, "onnxruntime", "made-up inputs", ones)


def _fewest_tokens(read: ImportedGraph) -> int:
    """Return an upper limit for random test tokens: the smallest vocabulary size of any input."""
    steps = [n.count for _, n in nodes(read.net) if isinstance(n, ItemAt) and n.count]
    has_tokens = any(isinstance(getattr(a, "item", a), Token) for a in atoms(read.net.dom))
    return min([*steps, *read.codes.values()], default=2**31 if has_tokens else 2)
