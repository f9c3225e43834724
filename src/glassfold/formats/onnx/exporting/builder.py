"""Builds an ONNX graph, one node at a time."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import Any, final

import jax
import numpy as np
import onnx
from onnx import helper, numpy_helper

from glassfold.core.values import Fixed, Numeric, Padded, TreeValue, Value
from glassfold.formats.onnx.exporting.tensors import BOOL, DOUBLE, FLOAT, WHOLE, OnnxTensor
from glassfold.ndarrays import Floats

OPSETS, IR_VERSION = {"": 18, "ai.onnx.ml": 3}, 8
# onnxruntime has these only in float32.
_SINGLE_ONLY = ("AveragePool", "Conv", "Cos", "Elu", "Erf", "LeakyRelu", "Softplus")


@final
class OnnxBuilder:
    """An ONNX graph under construction.

    `g.Add(x, 1.0)` adds a node and returns the name of its output. Numbers become constants. With
    `is_double`, the graph computes in float64 wherever it would in float32.
    """

    def __init__(self, parent: "OnnxBuilder | None" = None, is_double: bool = False) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.inputs: list[OnnxTensor] = []
        self._count: Any = parent._count if parent else itertools.count()
        self.constants: dict[Fixed, str] = parent.constants if parent else {}
        self.domains: set[str] = parent.domains if parent else {""}
        self.is_double: bool = parent.is_double if parent else is_double

    def floats(self, array: Numeric | float) -> Floats:
        return np.asarray(array, np.float64 if self.is_double else np.float32)

    def as_float(self, x: object) -> str:
        return self.Cast(x, to=DOUBLE if self.is_double else FLOAT)

    def _value_info(self, tensor: OnnxTensor, rows: str | None = None) -> onnx.ValueInfoProto:
        tail = [size if rows or isinstance(size, int) else None for size in tensor.tail]
        dtype = DOUBLE if self.is_double and tensor.dtype == FLOAT else tensor.dtype
        return helper.make_tensor_value_info(tensor.name, dtype, [rows, *tail])

    def fresh(self, hint: str) -> str:
        return f"{hint}/{next(self._count)}"

    def _name(self, given: object) -> str:
        if isinstance(given, str | OnnxTensor):
            return given if isinstance(given, str) else given.name
        array = np.asarray(given)
        if array.dtype.kind in "iu":
            array = array.astype(np.int64)
        elif not hasattr(given, "dtype") and array.dtype.kind == "f":
            array = self.floats(array)
        if (key := Fixed(array)) not in self.constants:
            self.constants[key] = self.fresh("constant")
        return self.constants[key]

    def node(
        self, kind: str, inputs: Sequence[object], outputs: list[str], **attributes: Any
    ) -> None:
        self.nodes.append(helper.make_node(kind, [*map(self._name, inputs)], outputs, **attributes))
        self.domains.add(self.nodes[-1].domain)

    def _one(self, kind: str, *inputs: object, **attributes: object) -> str:
        if is_narrowed := self.is_double and kind in _SINGLE_ONLY:
            inputs = tuple(self.Cast(x, to=FLOAT) for x in inputs)
        self.node(kind, inputs, [name := self.fresh(kind)], **attributes)
        return self.as_float(name) if is_narrowed else name

    def __getattr__(self, kind: str) -> Callable[..., str]:
        return functools.partial(self._one, kind)

    def input(self, name: str, tail: tuple[int | str, ...] = (), dtype: int = FLOAT) -> OnnxTensor:
        self.inputs.append(OnnxTensor(name, tail, dtype))
        return self.inputs[-1]

    def inputs_like(self, value: Value, drop: int = 0) -> Value:
        """Declare inputs for a loop's body, with the same structure and shapes as `value`.

        The first `drop` axes after the batch axis are left out.
        """
        return jax.tree.map(
            lambda t: self.input(self.fresh("given"), t.tail[drop:], t.dtype), value
        )

    def body(
        self, outputs: list[OnnxTensor], is_loop: bool = False, go_on: str | None = None
    ) -> Any:
        """Return this graph as the body of an ONNX Scan, or with `is_loop` of an ONNX Loop.

        A Loop continues while the tensor named `go_on` is true.
        """
        results = [self._value_info(replace(t, name=self.Identity(t))) for t in outputs]
        given = [self._value_info(tensor) for tensor in self.inputs]
        if is_loop:
            scalars = [(self.step, WHOLE), (self.fresh("go"), BOOL)]
            given[:0] = [helper.make_tensor_value_info(name, kind, []) for name, kind in scalars]
            condition = self.Identity(go_on or scalars[1][0])
            results.insert(0, helper.make_tensor_value_info(condition, BOOL, []))
        return helper.make_graph(self.nodes, self.fresh("body"), given, results)

    @functools.cached_property
    def step(self) -> str:
        return self.fresh("step")

    def file(self, outputs: dict[str, OnnxTensor], metadata: dict[str, str]) -> bytes:
        """Return the bytes of the ONNX file that has this graph and these outputs."""
        for name, tensor in outputs.items():
            self.node("Identity", [tensor], [name])
        inputs = [self._value_info(tensor, "batch") for tensor in self.inputs]
        named = (
            replace(t, name=name, tail=_output_axes(name, t.tail)) for name, t in outputs.items()
        )
        results = [self._value_info(tensor, "batch") for tensor in named]
        constants = [numpy_helper.from_array(c.array, name) for c, name in self.constants.items()]
        graph = helper.make_graph(self.nodes, "glassfold", inputs, results, constants)
        model = helper.make_model(
            graph,
            opset_imports=[helper.make_opsetid(d, OPSETS[d]) for d in sorted(self.domains)],
            ir_version=IR_VERSION,
            producer_name="glassfold",
            producer_version=version("glassfold"),
        )
        helper.set_model_props(model, metadata)
        return model.SerializeToString()

    def capacity(self, x: Padded | TreeValue) -> str:
        """Add a node for the padded length of a sequence or tree."""
        return self.Shape(jax.tree.leaves(x.values)[0], start=1, end=2)

    def count_up_to(self, size: str) -> str:
        """Add a node for the numbers from 0 up to `size`."""
        return self.Range(0, self.Squeeze(size), 1)

    def live(self, x: Padded | TreeValue) -> OnnxTensor | None:
        """Add a mask of the steps that are not padding. Return None if there is no padding."""
        if x.lengths is None:
            return None
        time = self.Unsqueeze(self.count_up_to(self.capacity(x)), [0])
        return OnnxTensor(self.Less(time, self.Unsqueeze(x.lengths, [1])), ("time",), BOOL)

    def select(self, keep: OnnxTensor | None, value: Value, other: Value = 0) -> Value:
        """Add nodes that choose `value` where `keep` is true, and `other` elsewhere.

        `other` is a number, or has the same structure as `value`.
        """

        def choose(new: OnnxTensor, old: Any) -> OnnxTensor:
            assert keep is not None
            axes = list(range(len(keep.tail) + 1, len(new.tail) + 1))
            if not isinstance(old, OnnxTensor):
                dtype = helper.tensor_dtype_to_np_dtype(new.dtype)
                old = self.floats(old) if new.dtype == FLOAT else np.asarray(old, dtype)
            return replace(
                new, name=self.Where(self.Unsqueeze(keep, axes) if axes else keep, new, old)
            )

        if keep is None:
            return value
        if isinstance(other, int | float):
            return jax.tree.map(lambda new: choose(new, other), value)
        return jax.tree.map(choose, value, other)

    def swap_first_axes(self, name: str, rank: int) -> str:
        """Add a node that swaps a tensor's first two axes."""
        return self.Transpose(name, perm=[1, 0, *range(2, rank)])


def _output_axes(name: str, tail: tuple[int | str, ...]) -> tuple[int | str, ...]:
    """Give an output's dynamic axes new names, since their sizes may differ from the input's."""
    return tuple(
        size if isinstance(size, int) else f"{name}_axis_{i + 1}" for i, size in enumerate(tail)
    )
