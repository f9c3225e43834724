"""What each node means, in NumPy with plain loops and recursion: the oracle for the walk."""

import functools
import itertools
import math

import numpy as np
from scipy import special

import glassfold as gf


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


FUNCTIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "leaky_relu": lambda x: np.where(x > 0, x, x / 100),
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "erf": np.vectorize(math.erf),
    "silu": lambda x: x * sigmoid(x),
    "softplus": lambda x: np.logaddexp(0, x),
    "sigmoid": sigmoid,
    "ramp": lambda x: np.clip(x, 0, 1),
    **{name: getattr(np, name) for name in ["sign", "floor", "ceil", "round", "trunc"]},
    **{
        name: getattr(np, name)
        for name in ["tanh", "abs", "square", "sqrt", "reciprocal", "exp", "log", "sin", "cos"]
    },
}


def run(net, x):
    return RULES[net.kind](net, x)


def windows(sliding, x):
    """By position, each window of an array whose last axis is the channels."""
    pads = [*sliding.padding, *[(0, 0)] * (x.ndim - len(sliding.size))]
    x = np.pad(x, pads, constant_values=-np.inf if sliding.repeat_edge else 0)
    starts = [
        range(0, n - k + 1, s)
        for n, k, s in zip(x.shape, sliding.size, sliding.stride, strict=False)
    ]
    return [
        x[tuple(slice(i, i + k) for i, k in zip(corner, sliding.size, strict=True))]
        for corner in itertools.product(*starts)
    ]


def conv(node, x):
    kernel = np.asarray(node.kernel)
    per_group = node.channels // node.groups

    def dense(window):
        groups = np.split(window, node.groups, axis=-1)
        return [np.sum(groups[k // per_group] * kernel[k]) for k in range(node.channels)]

    y = np.reshape([dense(window) for window in windows(node.sliding, x)], node.cod.shape)
    return y if node.bias is None else y + np.asarray(node.bias)


def reduction(function):
    def rule(node, x):
        if node.axis is not None:
            return function(node)(x, axis=node.axis)
        return function(node)(x, axis=0) if x else np.zeros(node.cod.shape)

    return rule


def softmax(node, x):
    if node.axis is None and not x:
        return []
    y = (special.log_softmax if node.log else special.softmax)(x, node.axis or 0)
    return list(y) if node.axis is None else y


def batch_norm(node, x):
    z = (x - node.mean.array) / np.sqrt(node.variance.array + node.epsilon)
    return np.asarray(node.scale) * z + np.asarray(node.shift)


def matmul(node, x):
    a, b = x
    if isinstance(node.cod, gf.Array):
        return a @ b
    if isinstance(node.cod.item, gf.Seq):
        return [[np.sum(query * key, axis=-1) for key in b] for query in a]
    nothing = np.zeros(node.cod.item.shape)
    return [
        sum((np.multiply(np.expand_dims(w, -1), v) for w, v in zip(row, b, strict=False)), nothing)
        for row in a
    ]


def transpose(node, x):
    return (
        [*map(list, zip(*x, strict=False))] if node.order is None else np.transpose(x, node.order)
    )


def scale_shift(node, x):
    scaled = x if node.scale is None else x * np.asarray(node.scale)
    return scaled if node.shift is None else scaled + np.asarray(node.shift)


def forest(node, x):
    """The nodes come level by level, so a tree's k-th split has its nodes 2k + 1 and 2k + 2."""
    trees, y = node.trees, np.array(node.bias, float)
    cuts, is_split = np.split(trees.cuts, np.cumsum(trees.cut_counts)), trees.features >= 0
    for root, first in zip(np.cumsum([0, *trees.sizes[:-1]]), trees.outputs, strict=True):
        at = root
        while is_split[at]:
            number = float(x[trees.features[at]])
            is_missing = np.isnan(number) or number > trees.largest
            is_right = not trees.missing_left[at] if is_missing else sum(cuts[at] < number) % 2
            at = root + 2 * sum(is_split[root:at]) + 1 + is_right
        leaf = np.asarray(node.values)[sum(~is_split[:at])]
        y[first : first + len(leaf)] += leaf
    return y


def zeros(type_):
    if isinstance(type_, gf.Seq):
        return []
    if isinstance(type_, tuple):
        return tuple(map(zeros, type_))
    return np.int32(0) if isinstance(type_, gf.Token) else np.zeros(type_.shape)


def flat(x):
    return [atom for part in x for atom in flat(part)] if isinstance(x, tuple) else [x]


def graph(node, x):
    def read(pattern):
        return tuple(map(read, pattern)) if isinstance(pattern, tuple) else wires[pattern]

    wires = flat(x)
    for box, pattern in node.steps:
        wires += flat(run(node.boxes[box], read(pattern)))
    return read(node.result)


def opened(x):
    """A container, and the function that pairs an item with the context if there is one."""
    return (x[0], lambda item: (item, x[1])) if isinstance(x, tuple) else (x, lambda item: item)


def map_(node, x):
    container, given = opened(x)
    if isinstance(container, gf.TreeValue):
        return gf.TreeValue(
            [run(node.each, given(a)) for a in container.values], container.children
        )
    return [run(node.each, given(item)) for item in container]


def scan(node, x):
    state, items, *context = x
    outputs = []
    for item in reversed(items) if node.reverse else items:
        state, output = run(node.cell, (state, (item, *context) if context else item))
        outputs.append(output)
    return state, outputs[::-1] if node.reverse else outputs


def unfold(node, x):
    seed, outputs = x[0] if node.has_context else x, []
    for _ in range(node.length):
        seed, output = run(node.step, (seed, x[1]) if node.has_context else seed)
        outputs.append(output)
    return seed, outputs


def tree_fold(node, x):
    tree, given = opened(x)
    context = x[1:] if isinstance(x, tuple) else ()

    @functools.cache
    def state(i):
        left, right = tree.children[i]
        if left < 0:
            return run(node.leaf, given(tree.values[i]))
        return run(node.node, (state(left), state(right), *context))

    return gf.TreeValue([state(i) for i in range(len(tree.children))], tree.children)


RULES = {
    "dense": lambda node, x: np.asarray(node.transition) @ np.append(x, 1),
    "conv": conv,
    "embedding": lambda node, x: np.asarray(node.table)[x],
    "forest": forest,
    "batch_norm": batch_norm,
    "scale_shift": scale_shift,
    "matmul": matmul,
    "transpose": transpose,
    "step": lambda node, x: x[node.position] if node.position < len(x) else zeros(node.cod),
    "positions": lambda node, x: list(np.arange(len(x), dtype=np.int32)),
    "mask": lambda node, x: np.eye(2)[int(node.on.array[x])],
    "impute": lambda node, x: np.where(np.isnan(x), node.fill.array, x),
    "frozen": lambda node, x: run(node.body, x),
    "zeros": lambda node, x: zeros(node.cod),
    "tokens": lambda node, x: list(node.sentence.array),
    "rescale": lambda node, x: x * node.scale.array + node.shift.array,
    "add": lambda node, x: sum(x),
    "sum": reduction(lambda node: np.mean if node.mean else np.sum),
    "one_hot": lambda node, x: np.eye(node.dom.count)[x],
    "dropout": lambda node, x: x,
    "concat": lambda node, x: np.concatenate(x, node.axis),
    "take": lambda node, x: np.take(x, node.positions.array, node.axis),
    "reshape": lambda node, x: np.reshape(x, node.shape),
    "broadcast": lambda node, x: np.broadcast_to(x, node.shape),
    "as_seq": lambda node, x: list(x),
    "as_array": lambda node, x: np.stack(x),
    "zip": lambda node, x: list(zip(*x, strict=False)),
    "root": lambda node, x: x.values[-1],
    "patches": lambda node, x: np.reshape(windows(node.sliding, x), node.cod.shape),
    "windows": lambda node, x: windows(node.sliding, np.array(x)) if x else [],
    "pointwise": lambda node, x: FUNCTIONS[node.function](x),
    "custom": lambda node, x: x + np.sin(x) / 2,
    "product": lambda node, x: x[0] * x[1],
    "max": reduction(lambda node: np.max),
    "softmax": softmax,
    "chain": lambda node, x: functools.reduce(lambda x, layer: run(layer, x), node.layers, x),
    "parallel": lambda node, x: tuple(map(run, node.lanes, x)),
    "named": lambda node, x: run(node.body, x),
    "graph": graph,
    "map": map_,
    "scan": scan,
    "unfold": unfold,
    "tree_fold": tree_fold,
}


def as_lists(type_, value):
    """A value from the library, with its sequences as the lists that the reference uses."""
    if isinstance(type_, tuple):
        return tuple(map(as_lists, type_, value))
    if isinstance(type_, gf.Tree):
        return gf.TreeValue(as_lists(gf.Seq(type_.item), value.values), value.children)
    if not isinstance(type_, gf.Seq):
        return np.asarray(value)
    if isinstance(value, tuple):
        parts = [as_lists(gf.Seq(item), part) for item, part in zip(type_.item, value, strict=True)]
        return list(zip(*parts, strict=True))
    return [as_lists(type_.item, item) for item in value]
