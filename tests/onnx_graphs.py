"""Small random ONNX graphs of any opset, with constant subgraphs.

A node is proposed loosely, and kept if onnxruntime runs it. So that alone says what is valid.
"""

import contextlib
import math

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

OPSETS = range(7, 23)
_ENTRYWISE = (
    "Abs Cos Elu Erf Exp Gelu HardSigmoid HardSwish Identity LeakyRelu Neg Relu Selu Sigmoid Sin "  # noqa: SIM905
    "Softplus Tanh".split()
)
_REDUCTIONS = "Sum Mean Max Min L1 L2 SumSquare LogSumExp".split()  # noqa: SIM905
_LARGEST = 300  # entries of a tensor


def session_of(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


class Maker:
    """Each `propose_` method takes a tensor's shape. It gives an operator, its other inputs and
    its attributes, of which None is left out and "outputs" is how many the node has."""

    def __init__(self, random):
        self.random, self.opset = random, self.pick(OPSETS, random)
        self.nodes, self.constants = [], []
        self.x = self.normal(1, *random.integers(1, 5, random.integers(1, 4)))

    def pick(self, options, random=None):
        return options[(random or self.random).integers(len(options))]

    def maybe(self, value):
        return self.pick([None, value])

    def normal(self, *shape):
        return self.random.normal(size=shape).astype(np.float32)

    def positive(self, *shape):
        return np.asarray(abs(self.normal(*shape)) + np.float32(0.3))

    def axis(self, shape):
        return int(self.random.integers(-len(shape), len(shape)))

    def axes(self, rank):
        chosen = self.random.permutation(rank)[: self.random.integers(1, 3)]
        return [int(axis - rank * self.pick([0, 0, 1])) for axis in chosen]

    def by_opset(self, kind, first, **lists):
        """Give these as inputs from the `first` opset on, and before that as attributes."""
        if self.opset < first:
            return kind, [], lists
        return kind, [None if v is None else np.array(v, np.int64) for v in lists.values()], {}

    def propose_entrywise(self, shape):
        kind = self.pick(_ENTRYWISE)
        has_alpha = kind in ("Elu", "HardSigmoid", "LeakyRelu", "Selu")
        return kind, [], {"alpha": self.maybe(0.3) if has_alpha else None}

    def propose_arithmetic(self, shape):
        kind = self.pick(["Add", "Sub", "Mul", "Div", "Max", "Min", "Sum", "Mean", "PRelu", "Pow"])
        other = self.positive(*(self.pick([1, n]) for n in shape[self.axis(shape) :]))
        return kind, [np.float32(self.pick([2, 3])) if kind == "Pow" else other], {}

    def propose_clip(self, shape):
        low, high = (self.maybe(end) for end in self.normal(2))
        return (
            ("Clip", [], {"min": low, "max": high})
            if self.opset < 11
            else ("Clip", [low, high], {})
        )

    def propose_softmax(self, shape):
        return self.pick(["Softmax", "LogSoftmax"]), [], {"axis": self.maybe(self.axis(shape))}

    def propose_reduction(self, shape):
        kind, axes = "Reduce" + self.pick(_REDUCTIONS), self.maybe(self.axes(len(shape)))
        _, inputs, attributes = self.by_opset(kind, 13 if kind == "ReduceSum" else 18, axes=axes)
        is_idle = self.maybe(1) if inputs else None
        return (
            kind,
            inputs,
            attributes | {"keepdims": self.maybe(0), "noop_with_empty_axes": is_idle},
        )

    def propose_batch_norm(self, shape):
        statistics = [*self.normal(3, shape[1]), self.positive(shape[1])]
        training = {"outputs": 5} if self.opset < 14 else {"outputs": 3, "training_mode": 1}
        attributes = {"epsilon": self.maybe(0.1), "momentum": self.maybe(0.5)}
        return "BatchNormalization", statistics, attributes | self.pick([{}, training])

    def propose_norm(self, shape):
        axis, epsilon = self.axis(shape), {"epsilon": 0.1}
        groups = self.pick([1, shape[1]])
        weights = [*self.normal(2, groups if self.opset < 21 else shape[1])]
        return self.pick(
            [
                ("LpNormalization", [], {"axis": self.maybe(axis), "p": self.maybe(1)}),
                ("InstanceNormalization", [*self.normal(2, shape[1])], epsilon),
                ("LayerNormalization", [*self.normal(2, *shape[axis:])], epsilon | {"axis": axis}),
                ("GroupNormalization", weights, epsilon | {"num_groups": groups}),
            ]
        )

    def propose_product(self, shape):
        if len(shape) != 2 or self.maybe(True):
            return "MatMul", [self.normal(shape[-1], *self.pick([[], [2]]))], {}
        flags = {"transA": self.maybe(1), "alpha": self.maybe(0.5), "beta": self.maybe(2.0)}
        inner = shape[0 if flags["transA"] else 1]
        return "Gemm", [self.normal(3, inner), self.maybe(self.normal(3))], flags | {"transB": 1}

    def propose_window(self, shape):
        kind = self.pick(["Conv", "ConvTranspose", "MaxPool", "AveragePool"])
        size, strides, gaps = self.random.integers(1, 3, (3, len(shape) - 2)).tolist()
        pads = {"pads": [int(self.random.integers(n)) for n in size * 2]}
        same = {"auto_pad": self.pick(["VALID", "SAME_UPPER", "SAME_LOWER"])}
        window = {"kernel_shape": size, "strides": self.maybe(strides)}
        window |= {"dilations": self.pick([None, None, gaps])} | self.pick([{}, pads, pads, same])
        if "Conv" in kind:
            channels = (2, shape[1]) if kind == "Conv" else (shape[1], 2)
            return kind, [self.normal(*channels, *size), self.maybe(self.normal(2))], window
        counts = self.maybe(1) if kind == "AveragePool" else None
        return kind, [], window | {"ceil_mode": self.maybe(1), "count_include_pad": counts}

    def propose_resizing(self, shape):
        scales = np.float32([1, 1, *(self.pick([0.5, 1.5, 2]) for _ in shape[2:])])
        mode = {"mode": self.maybe("linear")}
        if self.opset < 9:
            return "Upsample", [], mode | {"scales": scales.tolist()}
        if self.opset < 11:
            return "Upsample" if self.opset == 9 else "Resize", [scales], mode
        return "Resize", [np.float32([]) if self.opset < 13 else None, scales], mode

    def propose_recurrence(self, shape):
        kind, gates = self.pick([("RNN", 1), ("GRU", 3), ("LSTM", 4)])
        direction = self.pick([None, "reverse", "bidirectional"])
        sides = 1 + (direction == "bidirectional")
        weights = [self.normal(sides, 2 * gates, n) for n in (shape[-1], 2)]
        attributes = {"hidden_size": 2, "direction": direction}
        attributes |= {"activations": self.maybe(["Relu"] * sides)} if kind == "RNN" else {}
        attributes |= {"linear_before_reset": self.maybe(1)} if kind == "GRU" else {}
        return kind, [*weights, self.maybe(self.normal(sides, 4 * gates))], attributes

    def propose_reshaping(self, shape):
        ones = [axis for axis in self.axes(len(shape)) if shape[axis] == 1]
        return self.pick(
            [
                ("Flatten", [], {"axis": self.maybe(self.axis(shape))}),
                ("Reshape", [np.array(self.pick([[0, -1], [-1, 2], [1, 1, -1]]))], {}),
                (
                    "Transpose",
                    [],
                    {"perm": self.maybe(self.random.permutation(len(shape)).tolist())},
                ),
                self.by_opset("Squeeze", 13, axes=ones or None),
                self.by_opset("Unsqueeze", 13, axes=self.axes(len(shape) + 1)),
                ("Expand", [np.array([2, *[1] * len(shape)])], {}),
                ("Tile", [self.random.integers(1, 3, len(shape))], {}),
                ("Dropout", [], {"outputs": self.pick([1, 2])}),
                (self.pick(["GlobalMaxPool", "GlobalAveragePool"]), [], {}),
            ]
        )

    def propose_selection(self, shape):
        axis = self.axis(shape)
        size, (start, end) = shape[axis], self.random.integers(-6, 6, (2, 1)).tolist()
        steps = {"steps": self.maybe([self.pick([-2, -1, 2])])} if self.opset >= 10 else {}
        _, sizes, split = self.by_opset("Split", 13, split=[1, size - 1])
        return self.pick(
            [
                self.by_opset("Slice", 10, starts=start, ends=end, axes=[axis], **steps),
                ("Split", sizes, split | {"axis": axis, "outputs": 2}),
                ("Gather", [self.random.integers(-size, size, 2)], {"axis": axis}),
                ("GatherElements", [self.random.integers(-size, size, shape)], {"axis": axis}),
                ("Concat", [self.normal(*shape)], {"axis": axis}),
            ]
        )

    def propose_padding(self, shape):
        pads = self.random.integers(2, size=2 * len(shape)).tolist()
        _, inputs, attributes = self.by_opset("Pad", 11, pads=pads)
        value, mode = self.maybe(np.float32(1.5)), {"mode": self.pick([None, "edge", "reflect"])}
        return (
            ("Pad", [*inputs, value], mode)
            if inputs
            else ("Pad", [], attributes | mode | {"value": value})
        )

    def propose_choice(self, shape):
        condition = self.random.random(shape) < 0.5
        return "Where", [condition, np.where(condition, np.float32("nan"), self.normal(*shape))], {}

    def constant(self, value):
        self.constants.append(numpy_helper.from_array(np.asarray(value), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def model(self, y, shape=None):
        given = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, self.x.shape)
        result = helper.make_tensor_value_info(y, onnx.TensorProto.FLOAT, shape)
        if shape is None:  # on trial, and perhaps of flags or integers
            result = helper.make_empty_tensor_value_info(y)
        graph = helper.make_graph(self.nodes, "random", [given], [result], self.constants)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=9)

    def applied(self, kind, x, others=(), attributes=None):
        """Add a node and give its first output's name and shape, or None if that is no use."""
        attributes = {k: v for k, v in (attributes or {}).items() if v is not None}
        kept = len(self.nodes), len(self.constants)
        names = ["" if v is None else v if isinstance(v, str) else self.constant(v) for v in others]
        inputs = [names[0], x, names[1]] if kind == "Where" else [x, *names]
        while not inputs[-1]:
            inputs.pop()
        outputs = [f"t{len(self.nodes)}_{i}" for i in range(attributes.pop("outputs", 1))]
        with contextlib.suppress(Exception):
            self.nodes.append(helper.make_node(kind, inputs, outputs, **attributes))
            (y,) = session_of(self.model(outputs[0])).run(None, {"x": self.x})
            if 0 < y.size <= _LARGEST and y.ndim and abs(y).max() < 100:
                return outputs[0], y.shape
        del self.nodes[kept[0] :], self.constants[kept[1] :]
        return None

    def grown(self, tensor, count):
        """Apply so many random operators, one after another."""
        proposals = [getattr(self, name) for name in dir(self) if name.startswith("propose_")]
        for _ in range(30):
            with contextlib.suppress(IndexError, ValueError):  # the shape has too few axes
                kind, others, attributes = self.pick(proposals)(tensor[1])
                if count and (found := self.applied(kind, tensor[0], others, attributes)):
                    tensor, count = found, count - 1
        return tensor

    def with_constant_subgraph(self, tensor):
        start = self.normal(*self.random.integers(1, 4, self.random.integers(2, 5)))
        name, shape = self.grown((self.constant(start), start.shape), self.pick([1, 2]))
        column, _ = self.applied("Reshape", name, [np.array([math.prod(shape), 1])])
        row, _ = self.applied("Reshape", tensor[0], [np.array([1, -1])])
        return self.applied(self.pick(["Add", "Mul"]), row, [column]) or tensor

    def with_jumps(self, tensor):
        """Round, compare or cut a tensor. The jumps lie at no number that rounding would decide."""
        (name, shape), how = tensor, self.pick(["round", "choose", "window"])
        with contextlib.suppress(TypeError):  # the opset lacks one of these operators
            if how == "round":
                moved, _ = self.applied("Add", name, [self.normal(*shape)])
                name, shape = self.applied(self.pick(["Sign", "Floor", "Ceil", "Round"]), moved)
            elif how == "choose":
                test = self.pick(["Greater", "Less", "GreaterOrEqual", "LessOrEqual"])
                flags, _ = self.applied(test, name, [self.normal(*shape)])
                name, shape = self.applied("Where", name, [flags, self.normal(*shape)])
            else:
                flat, (size,) = self.applied("Reshape", name, [np.array([-1])])
                first, _ = self.applied("Gather", flat, [np.array([0])])
                wave, _ = self.applied("Sigmoid", first)
                place, _ = self.applied("Mul", wave, [np.float32(size - 0.13)])
                start, _ = self.applied("Cast", place, [], {"to": onnx.TensorProto.INT64})
                end, _ = self.applied("Add", start, [np.array([1])])
                name, shape = self.applied("Slice", flat, [start, end])
        return name, shape


def random_model(random):
    maker = Maker(random)
    tensor = maker.grown(("x", maker.x.shape), maker.pick([1, 1, 2, 3]))
    if maker.pick([True, True, False]):
        tensor = maker.with_constant_subgraph(tensor)
    if maker.pick([True, False, False]):
        tensor = maker.with_jumps(tensor)
    return maker.model(*tensor)
