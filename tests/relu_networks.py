"""Small ReLU networks as ONNX files, with properties whose truth is found by brute force."""

import itertools
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from glassfold.review.competition import prove_file


def onnx_file(nodes, constants, shape, dtype=np.float32, opset=17):
    """Nodes are (operator, inputs, output, attributes). The input is x, and the output is y."""
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    made = [helper.make_node(op, xs.split(), [y], **dict(*more)) for op, xs, y, *more in nodes]
    arrays = {name: np.asarray(value) for name, value in constants.items()}
    tensors = [
        numpy_helper.from_array(array.astype(dtype) if array.dtype.kind == "f" else array, name)
        for name, array in arrays.items()
    ]
    ends = helper.make_tensor_value_info("x", kind, shape), onnx.ValueInfoProto(name="y")
    graph = helper.make_graph(made, "net", ends[:1], ends[1:], tensors)
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()


def property_text(lower, upper, outputs, unsafe):
    names = [f"X_{i}" for i in range(len(lower))] + [f"Y_{i}" for i in range(outputs)]
    lines = [f"(declare-const {name} Real)" for name in names]
    for name, low, high in zip(names, lower, upper, strict=False):
        lines.append(f"(assert (>= {name} {float(low)!r})) (assert (<= {name} {float(high)!r}))")
    return "\n".join([*lines, f"(assert {unsafe})"]).encode()


def certified(folder, network, text, timeout=60):
    """Return the result of verifying a property with a certificate, and that certificate."""
    paths = folder / "net.onnx", folder / "property.vnnlib", folder / "proof.cert"
    paths[0].write_bytes(network)
    paths[1].write_bytes(text)
    result = prove_file(*paths[:2], timeout, 0, certificate=paths[2])
    return result, paths[2].read_bytes() if paths[2].exists() else None


class Instance(NamedTuple):
    """The claim that a perceptron's one output stays below `limit` in a box."""

    weights: list  # each with its bias as its last row
    lower: np.ndarray
    upper: np.ndarray
    limit: float = 0.0

    @staticmethod
    def random(seed, *sizes):
        random = np.random.default_rng(seed)
        pairs = itertools.pairwise([*sizes, 1])
        weights = [random.normal(size=(m + 1, n)).astype(np.float32) for m, n in pairs]
        return Instance(weights, -np.ones(sizes[0]), np.ones(sizes[0]))

    def outputs(self, xs):
        for i, weight in enumerate(self.weights):
            xs = (np.maximum(xs, 0) if i else xs) @ weight[:-1] + weight[-1]
        return xs[:, 0]

    def worst(self, rounds=30):
        """Return the input with the greatest output that random search finds."""
        random, best = np.random.default_rng(0), (self.lower + self.upper) / 2
        for reach in np.geomspace(3, 1e-4, rounds):
            tried = best + reach * random.normal(size=(400, len(best))) * (self.upper - self.lower)
            tried = np.vstack([np.clip(tried, self.lower, self.upper), best])
            best = tried[self.outputs(tried).argmax()]
        return best

    def with_slack(self, slack):
        """Put the limit so far above the greatest output that is found."""
        return self._replace(limit=float(self.outputs(self.worst()[None])[0]) + slack)

    @property
    def network(self):
        last, nodes, constants = len(self.weights) - 1, [], {}
        for i, weight in enumerate(self.weights):
            nodes.append(
                ("Gemm", f"{f'h{i}' if i else 'x'} w{i} b{i}", "y" if i == last else f"z{i}")
            )
            nodes += [("Relu", f"z{i}", f"h{i + 1}")] * (i < last)
            constants |= {f"w{i}": weight[:-1], f"b{i}": weight[-1]}
        return onnx_file(nodes, constants, [1, len(self.lower)])

    @property
    def text(self):
        return property_text(self.lower, self.upper, 1, f"(>= Y_0 {self.limit!r})")


# The first is proved by splitting inputs, and the second, which has more, by splitting ReLUs.
NARROW, WIDE = Instance.random(1, 3, 12, 12), Instance.random(2, 13, 8, 8)
