"""Random well-typed terms made of every primitive and combinator, and inputs for them."""

import functools
import itertools
import os
import zlib
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from forests import as_network, random_trees
from hypothesis import settings
from hypothesis import strategies as st

import glassfold as gf
from glassfold.core.paths import spell
from glassfold.core.primitives.affine import Impute, Mask
from glassfold.core.primitives.jax_functions import ACTIVATIONS
from glassfold.core.primitives.matrices import MatMul, Transpose
from glassfold.core.primitives.routing import AsArray, ItemAt, Positions
from glassfold.core.recursion import nodes
from glassfold.core.values import Fixed
from glassfold.flat_graph.activations import FUNCTIONS

with np.errstate(all="ignore"):
    POSITIVE_ONLY = [n for n, f in FUNCTIONS.items() if not np.isfinite(f(-np.arange(2.0))).all()]
STEEP = [name for name, f in FUNCTIONS.items() if abs(f(np.float64(10))) > 20]
STEPS = [name for name, f in FUNCTIONS.items() if f.is_step]
COVERING = {False: [298, 38, 112, 26, 319, 19, 40, 50], True: [298, 38, 112, 26, 8, 19, 40, 50]}


def bent(x):
    return x + jnp.sin(x) / 2


def stacking(length):
    return gf.Architecture("as_array", lambda dom, _: AsArray(dom, length))


def primitive(kind, *settings):
    return gf.Architecture(kind.kind, lambda dom, _: kind(dom, *settings))


def gram(x):
    """A matrix times its own transpose, or each of several."""
    *side, rows, columns = range(len(x.shape))
    return primitive(MatMul)(gf.tanh(x), primitive(Transpose, (*side, columns, rows))(x))


def attending(xs):
    """With the last axis of a step as that of one head."""
    weights = gf.map(gf.softmax())(primitive(MatMul)(gf.map(gf.tanh)(xs), xs))
    return primitive(MatMul)(weights, xs)


class Maker:
    def __init__(self, seed, saveable=False):
        self.seed, self.random, self.saveable = seed, np.random.default_rng(seed), saveable

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def size(self, least=1):
        return int(self.random.integers(least, 5))

    def flip(self):
        return bool(self.random.integers(2))

    def type(self):
        vector, token = gf.Array(self.size()), gf.Token(self.size(2))
        picture = gf.Array(self.size(3) + 1, self.size(3), self.pick([1, 2]))
        sequences = [gf.Seq(vector), gf.Seq(vector), gf.Seq(token), gf.Seq(gf.Seq(vector))]
        pairs = [(vector, token), (gf.Seq(vector), gf.Seq(token)), (gf.Seq(vector), gf.Array(2))]
        trees = [gf.Tree(vector), gf.Tree(token), (gf.Tree(token), gf.Array(2))]
        return self.pick([vector, vector, picture, picture, *sequences, *pairs, *trees])

    def network(self, dom, depth=2, layers=None):
        net = gf.identity(dom)
        for _ in range(layers or int(self.random.integers(1, 4))):
            layer = self.layer(net.cod, depth)
            net = net >> layer.init(net.cod, seed=int(self.random.integers(99)), dtype="float64")
        return net

    def inner(self, depth):
        """An architecture that becomes a random network on whatever type it meets."""
        return gf.Architecture("random", lambda dom, _: self.network(dom, depth - 1, 1))

    def to_vector(self, size, depth):
        def build(dom, _):
            net = self.network(dom, depth - 1, 1) if depth > 0 else gf.identity(dom)
            return (net >> self.summary(net.cod) >> gf.dense(size, "tanh")).init(dtype="float64")

        return gf.Architecture("random", build)

    def summary(self, dom):
        """The shortest way from any type to a vector."""
        match dom:
            case gf.Array():
                return gf.flatten()
            case gf.Token():
                return gf.embedding(2)
            case gf.Seq():
                return gf.map(self.summary(dom.item)) >> gf.reduce(
                    self.pick(["sum", "mean", "max"])
                )
            case gf.Tree():
                return gf.root >> self.summary(dom.item)
        return gf.graph(lambda *parts: gf.concat(*map(self.wire_summary, parts)))

    def wire_summary(self, wire):
        if isinstance(wire, tuple):
            return gf.concat(*map(self.wire_summary, wire))
        return self.summary(wire.type)(wire)

    def activation(self):
        """A new activation changes no other draw, so the seeds in `COVERING` stay good."""
        names = [name for name in ACTIVATIONS if name not in STEPS for _ in range(6)]
        names[: 18 * len(STEPS) : 6] = 3 * STEPS
        name = self.pick(names if self.saveable else names + [bent] * (len(names) // 6))
        if name in STEPS:  # its jumps avoid round numbers, as a forest's cuts do
            return gf.graph(lambda x: gf.activation(name)(2.7 * gf.tanh(x) + 0.37))
        if name in POSITIVE_ONLY:
            return gf.graph(lambda x: gf.activation(name)(gf.sigmoid(x) + 0.5))
        return gf.tanh >> gf.activation(name) if name in STEEP else gf.activation(name)

    def forest(self, features):
        """Its cuts avoid round numbers, such as a ReLU's 0, whose side rounding would decide."""
        outputs, cuts = self.size(), self.random.normal(0, 0.7, 7)
        trees = random_trees(self.random, features, outputs, self.size(), cuts=cuts)
        net = as_network(trees, features, np.zeros(outputs))
        return gf.Architecture("forest", lambda *_: net)

    def cell(self, depth):
        units = self.size()
        if depth > 0 and self.flip():
            update = self.to_vector(units, depth)
            return gf.graph(lambda h, x: (new := update(h, x), new * h + 1), state=gf.Array(units))
        stock = self.pick(
            [gf.rnn(units), gf.lstm(units), gf.gru(units), gf.gru(units, reset="before")]
        )
        reading = self.to_vector(2, 0)
        return gf.graph(lambda state, x: stock(state, reading(x)), state=stock.state)

    def layer(self, dom, depth):
        match dom:
            case gf.Token():
                mask = primitive(Mask, Fixed(self.random.random(dom.count) < 0.5))
                masked = gf.graph(lambda token: mask(token)[:1] * gf.embedding(2)(token))
                return self.pick([gf.embedding(self.size()), gf.one_hot(), masked])
            case gf.Array():
                return self.pick(self.on_array(dom, depth))()
            case gf.Seq():
                return self.pick(self.on_sequence(dom, depth))()
            case gf.Tree():
                return self.pick(
                    [lambda: gf.map(self.inner(depth)), *[lambda: self.tree_fold(depth)] * 2]
                )()
            case (gf.Seq(), gf.Seq()) if self.flip():
                return gf.zip
            case (gf.Seq(), gf.Array()) if self.flip():
                return self.pick([gf.map(self.to_vector(2, depth)), gf.map_accum(self.cell(depth))])
            case (gf.Seq(gf.Array(shape=(size,))), gf.Array()) if self.flip():
                attend = self.pick([gf.attention(2, weights=True), gf.dot_attention()])
                return gf.graph(
                    lambda memory, query: attend(gf.dense(size)(gf.flatten()(query)), memory)
                )
            case (gf.Tree(), gf.Array()):
                return self.tree_fold(depth)
        if len(dom) == 2 and self.flip():
            return self.inner(depth) @ self.inner(depth)
        return self.summary(dom)

    def tree_fold(self, depth):
        units = self.size()
        leaf, node = self.pick([gf.recursive, gf.tree_lstm])(units)
        return gf.tree_fold(self.to_vector(2, depth - 1) >> leaf, node, every_node=self.flip())

    def on_sequence(self, dom, depth):
        options = [
            lambda: gf.map(self.inner(depth)),
            lambda: gf.fold(self.cell(depth), reverse=self.flip(), whole_state=self.flip()),
            lambda: gf.map_accum(self.cell(depth), reverse=self.flip()),
            lambda: gf.bidirectional(self.cell(0), self.cell(0)),
        ]
        places = primitive(Positions, 64) >> gf.map(gf.embedding(2))
        options += [
            lambda: gf.graph(lambda xs: gf.zip(gf.map(self.summary(dom.item))(xs), places(xs)))
        ]
        if isinstance(dom.item, gf.Seq):
            options += 2 * [lambda: primitive(Transpose, None)]
        if (
            isinstance(dom.item, gf.Array | gf.Seq)
            and "Tree" not in str(dom)
            and "Token" not in str(dom)
        ):
            options += [lambda: primitive(ItemAt, self.pick([0, 2]))]
        if isinstance(dom.item, gf.Token) and depth > 1:
            model = gf.bahdanau(2, embedding=2).init((dom, gf.Seq(gf.Token(3))))
            options += [lambda: gf.log_probability(model, [2, 1])]
        if isinstance(dom.item, gf.Array):
            padding = self.pick(["valid", "same", "causal", 1])
            options += [
                lambda: gf.reduce(self.pick(["sum", "mean", "max"])),
                lambda: gf.softmax(log=self.flip()),
                lambda: gf.windows(self.size(), stride=self.pick([1, 2]), padding=padding),
            ]
            if len(dom.item.shape) == 1:
                heads = self.pick([1, dom.item.size])
                options += [
                    lambda: gf.conv(2, self.size(), "tanh", padding=padding),
                    lambda: gf.self_attention(heads, causal=self.flip()),
                ]
            if dom.item.shape:
                options += [lambda: gf.graph(attending)]
        return options

    def on_array(self, dom, depth):
        shape = dom.shape
        options = [
            self.activation,
            lambda: gf.dropout(0.5),
            lambda: primitive(Impute, Fixed(self.random.normal(size=shape))),
            lambda: gf.graph(lambda x: (x * self.random.normal(size=shape) - 1, gf.tanh(x) * x)),
        ]
        if not shape:
            return [*options, gf.flatten]
        axis = int(self.random.integers(len(shape)))
        options += [
            gf.batch_norm,
            lambda: gf.layer_norm(epsilon=0.1),
            gf.as_sequence,
            lambda: gf.as_sequence() >> gf.map(gf.tanh) >> stacking(shape[0]),
            lambda: gf.softmax(axis=axis, log=self.flip()),
            lambda: gf.reduce(self.pick(["sum", "mean", "max"]), axis=axis),
            lambda: gf.graph(lambda x: x[::-1] - x[:1]),
        ]
        if len(shape) == 1:
            mask = self.random.integers(2, size=(3, shape[0] + 1))
            twice = gf.dense(shape[0], "tanh")
            step = gf.graph(lambda seed: (twice(seed), seed * seed))
            return [
                *options,
                lambda: gf.dense(self.size(), self.activation(), bias=self.flip()),
                lambda: gf.layer(self.random.normal(size=mask.shape), "sigmoid", mask),
                lambda: gf.frozen(gf.dense(self.size(), "tanh")),
                lambda: self.forest(shape[0]),
                lambda: gf.graph(lambda x: gf.concat(self.forest(shape[0])(x), x)),
                lambda: gf.residual(self.to_vector(shape[0], depth)),
                lambda: gf.graph(lambda x: twice(twice(x)) + x),
                lambda: gf.unfold(self.pick([step, gf.gru(shape[0])]), self.size()),
            ]
        size = tuple(int(self.random.integers(1, min(n, 3) + 1)) for n in shape[:-1])
        sliding = {"stride": self.pick([1, 2, size]), "padding": self.pick(["valid", "same"])}
        return options + 2 * [
            gf.flatten,
            lambda: gf.graph(gram),
            lambda: gf.conv(self.size(), size, **sliding),
            lambda: gf.depthwise_conv(size, multiplier=2, **sliding),
            lambda: self.pick([gf.max_pool, gf.avg_pool])(size, **sliding),
        ]

    def shaken(self, net):
        """With no weight or statistic left at the special value that it starts from."""
        with jax.enable_x64(True):
            net = jax.tree.map(lambda w: w + self.random.normal(0, 0.3, w.shape), net)
        norms = {path: n for path, n in nodes(net) if n.kind == "batch_norm"}
        statistics = {
            spell(path): tuple(self.random.uniform(0.5, 2, (2, len(norm.scale))))
            for path, norm in norms.items()
        }
        return gf.with_statistics(net, statistics)

    def value(self, type_):
        """An example as plain Python: sequences are lists, so that the reference can loop."""
        match type_:
            case gf.Array():
                return self.random.normal(size=type_.shape)
            case gf.Token():
                return np.int32(self.random.integers(type_.count))
            case gf.Seq():
                return [self.value(type_.item) for _ in range(self.pick([0, 1, 2, 3, 5, 6]))]
            case gf.Tree():
                shape = gf.tree(self.shape(self.size()))
                items = np.stack([self.value(type_.item) for _ in shape.values])
                return gf.TreeValue(items, shape.children)
        return tuple(self.value(part) for part in type_)

    def shape(self, leaves):
        cut = int(self.random.integers(1, leaves)) if leaves > 1 else None
        return 0 if cut is None else [self.shape(cut), self.shape(leaves - cut)]


@dataclass
class Case:
    net: gf.Network
    xs: list
    maker: Maker

    def __repr__(self):
        return f"terms.case({self.maker.seed}, saveable={self.maker.saveable})"

    @property
    def x(self):
        return self.xs[0]

    def following(self, net):
        """A random network that can come after this one."""
        return self.maker.shaken(self.maker.network(net.cod, depth=1))

    def loss(self, net):
        """A smooth loss on any output: a random network down to a vector, then squared error."""
        readout = self.maker.shaken(self.maker.to_vector(2, 0).init(net.cod, dtype="float64"))
        return readout << gf.squared_error(self.maker.random.normal(size=2), rate=0.3)


def case(seed, saveable=False):
    maker = Maker(seed, saveable)
    net = maker.network(maker.type())
    if not jax.tree.leaves(net):  # so that it has a precision, and something to learn
        net = net >> maker.to_vector(2, 0).init(net.cod, dtype="float64")
    net = maker.shaken(net)
    return Case(net, [maker.value(net.dom) for _ in range(3)], maker)


def _own_seed(drawn, draws=itertools.count(1)):  # noqa: B008
    """Hypothesis starts every test with the same few integers, so the test's name is mixed in."""
    if next(draws) % 16 == 0:  # past Linux's limit on mapped programs, XLA crashes
        jax.clear_caches()
    name = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition("::")[2]
    return zlib.crc32(f"{name} {drawn}".encode())


seeds = st.integers(0, 2**32 - 1).map(_own_seed)


few = settings(max_examples=max(1, settings().max_examples // 2))  # for a law that compiles much


def cases(saveable=False):
    return seeds.map(functools.partial(case, saveable=saveable))


def kinds(net):
    """The node classes in a term, with those that work along time counted apart."""
    found = {node.kind for _, node in nodes(net)}
    return found | {f"{n.kind} over time" for _, n in nodes(net) if getattr(n, "axis", 0) is None}


def covering_seeds(saveable=False):
    """A few seeds whose terms between them hold every node. `python tests/terms.py` finds them."""
    return COVERING[saveable]


def find_covering_seeds(saveable):
    held = {seed: kinds(case(seed, saveable).net) for seed in range(400)}
    missing, chosen = set().union(*held.values()), []
    while missing:
        chosen.append(max(held, key=lambda seed: len(held[seed] & missing)))
        missing -= held[chosen[-1]]
    return chosen


@st.composite
def perceptrons(draw, least=1):
    """The paper's own networks: each layer's `(T, α, M)`, a state and a target."""
    random = np.random.default_rng(draw(seeds))
    sizes = random.integers(1, 5, size=random.integers(least, 5) + 1)
    layers = [
        (
            random.normal(size=(k, n + 1)),
            random.choice(["sigmoid", "tanh"]),
            random.random((k, n)) < 0.7,
        )
        for n, k in itertools.pairwise(sizes)
    ]
    return layers, random.normal(size=sizes[0]), random.normal(size=sizes[-1])


def shifted(type_, x, by):
    """An example with each number moved, and each token by the whole part."""
    match type_:
        case gf.Array():
            return x + by
        case gf.Seq():
            return [shifted(type_.item, item, by) for item in x]
        case gf.Tree():
            return gf.TreeValue(shifted(type_.item, x.values, by), x.children)
        case gf.Token():
            return np.clip(x + int(by), 0, type_.count - 1)
    return tuple(shifted(*pair, by) for pair in zip(type_, x, strict=True))


def numbers(value):
    """All the real numbers of a value or a network in order, however its sequences are written."""
    parts = jax.tree.leaves(value, is_leaf=is_tree)
    leaves = [numbers(p.values) if is_tree(p) else np.asarray(p, float).ravel() for p in parts]
    return np.concatenate([[], *leaves])


def is_tree(value):
    return isinstance(value, gf.TreeValue)


def assert_close(actual, expected, tolerance=1e-10):
    np.testing.assert_allclose(numbers(actual), numbers(expected), rtol=tolerance, atol=tolerance)


if __name__ == "__main__":
    print("COVERING =", {saveable: find_covering_seeds(saveable) for saveable in (False, True)})
