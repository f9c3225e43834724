"""Small random networks of the usual kinds, each with a box of inputs.

Unlike those of `hazards.py`, the boxes are wide enough for the relaxations to matter, and the
layers are stacked deep enough for every way of back-substituting.
"""

import functools
import operator

import jax
import numpy as np
import terms

import glassfold as gf
from glassfold.flat_graph.activations import FUNCTIONS


class Stacks(terms.Maker):
    def __init__(self, seed):
        super().__init__(seed, saveable=True)

    def some(self, make, most):
        stack = make()
        for _ in range(self.random.integers(most)):
            stack = stack >> make()
        return stack

    def perceptron(self, activation=None):
        def hidden():
            return gf.dense(self.pick([4, 12, 24]), activation or self.activation())

        return gf.Array(self.pick([2, 5, 16])), hidden() >> self.some(hidden, 2)

    def ensemble(self):
        depth, outputs = self.pick([1, 2, 3]), self.pick([1, 2])

        def member():
            layers = [gf.dense(self.pick([3, 8, 40]), "relu") for _ in range(depth)]
            return functools.reduce(operator.rshift, layers) >> gf.dense(outputs)

        def mean(x):
            bent = gf.concat(x, gf.relu(x - 0.3), gf.activation("ramp")(x))
            y = (member()(bent) + member()(bent)) / 2
            return gf.activation("softplus")(y) if self.flip() else y

        return gf.Array(self.pick([2, 6])), gf.graph(mean)

    def steps(self):
        def stepping():
            name = self.pick([name for name, f in FUNCTIONS.items() if f.is_step])
            return gf.dense(self.pick([3, 6])) >> gf.graph(lambda x: gf.activation(name)(2 * x) + x)

        return gf.Array(self.pick([2, 14])), self.some(stepping, 2)

    def convolutions(self):
        channels, bend = self.pick([2, 3]), self.pick(["relu", "relu", "leaky_relu", "tanh"])

        def conv(**options):
            size = self.pick([(1, 1), (2, 3), (3, 3)])
            return gf.conv(channels, size, bend, **({"padding": "same"} | options))

        blocks = [
            conv,
            lambda: conv(stride=self.pick([2, (1, 2)])),
            lambda: gf.residual(conv() >> gf.conv(channels, (3, 3), padding="same")) >> gf.relu,
            lambda: gf.depthwise_conv((2, 2), padding="same") >> gf.batch_norm() >> gf.relu,
            lambda: self.pick([gf.max_pool, gf.avg_pool])((2, 2), padding="same"),
        ]
        stack = conv(padding=self.pick(["valid", "same"])) >> self.some(
            lambda: self.pick(blocks)(), 2
        )
        return gf.Array(self.pick([4, 6]), 4, self.pick([1, 2])), stack >> gf.flatten()

    def attention(self):
        def add(a, b):
            return a + b

        blocks = [
            lambda: gf.self_attention(self.pick([1, 2]), causal=self.flip()),
            lambda: gf.graph(
                lambda xs: gf.map(gf.graph(add))(gf.zip(xs, gf.self_attention(2)(xs)))
            ),
            lambda: gf.graph(terms.attending),
            lambda: gf.map(self.pick([gf.layer_norm(epsilon=0.1), gf.dense(4, "gelu")])),
        ]
        stack = self.pick(blocks[:3])() >> self.pick(blocks)()
        return gf.Array(self.size(2), 4), gf.as_sequence() >> stack >> gf.reduce("mean")

    def arithmetic(self):
        def pair(x):
            return (gf.dense(4)(x) for _ in range(2))

        def turned(x):
            a, b = pair(x)
            return gf.activation("sin")(3 * a) * b + gf.activation("cos")(b) * a * a

        def quotient(x):
            a, b = pair(x)
            return a * gf.activation("reciprocal")(gf.activation("square")(b) + 0.5)

        def matrices(x):
            a, b = (gf.reshape(2, 2)(each) for each in pair(x))
            return gf.flatten()(terms.primitive(terms.MatMul)(gf.softmax(axis=1)(a), b))

        blocks = [*map(gf.graph, (turned, quotient, matrices)), gf.softmax(log=self.flip())]
        return gf.Array(self.pick([3, 14])), self.some(lambda: self.pick(blocks), 2)

    def any_term(self):
        net = self.network(self.type(), depth=1)
        return net.dom, net >> self.summary(net.cod)


def stack(seed, dtype):
    """A network, and the two ends of a box."""
    maker = Stacks(seed)
    kinds = [maker.perceptron, maker.ensemble, maker.steps, maker.convolutions]
    kinds += [maker.attention, maker.arithmetic, maker.any_term]
    kinds += 2 * [lambda: maker.perceptron("relu")]  # which have the most ways to be split
    dom, layers = maker.pick(kinds)()
    net = (layers >> gf.dense(maker.pick([1, 2]))).init(dom, seed=seed, dtype="float64")
    net = jax.tree.map(lambda w: np.asarray(w) + maker.random.normal(0, 0.2, w.shape), net)
    x, radius = maker.value(dom), 10 ** maker.random.uniform(-2.5, 0.3)
    return net.astype(dtype), *(terms.shifted(dom, x, side * radius) for side in (-1, 1))
