"""Random terms on which rounding matters, each with a box of inputs.

They have large offsets, tiny and huge constants, runs of constant arithmetic, and values that fan
out and cancel. The boxes are narrow and far from zero. One seed gives a term's shape and another
its numbers, so that many terms can share a compiled program.
"""

import numpy as np
import reference
import terms
from forests import as_network, random_trees

import glassfold as gf


class Hazards(terms.Maker):
    def __init__(self, shape, numbers, dtype):
        super().__init__(shape, saveable=True)
        self.numbers, self.dtype = np.random.default_rng([shape, numbers]), np.dtype(dtype)
        self.decades = np.log10(np.finfo(dtype).max)

    def power(self, least, most, shape=()):
        """Of either sign, and so many decades large."""
        return self.numbers.choice([-1, 1], shape) * 10 ** self.numbers.uniform(least, most, shape)

    def either(self, *options):
        return options[self.numbers.integers(len(options))]

    def offset(self, value):
        """One that nearly cancels the value, or a small one, or a large one."""
        nearly = -value * (1 + self.power(-8, -2))
        return self.either(
            nearly, nearly, *(self.power(*d, value.shape) for d in [(-2, 0), (2, 6)])
        )

    def factor(self, value):
        """An ordinary one, or one that takes the value anywhere that the dtype reaches."""
        wanted = self.numbers.uniform(-self.decades, self.decades)
        leap = np.clip(wanted - np.log10(np.abs(value).max() + 1e-300), -self.decades, self.decades)
        return self.either(self.power(-1, 1), self.power(leap - 1, leap))

    def constants(self, value):
        """A run of sums, of products, or of both."""
        steps, kinds = [], self.pick(["+", "*", "+*"])
        for _ in range(self.size(2)):
            is_sum = self.pick(kinds) == "+"
            steps.append((is_sum, c := self.offset(value) if is_sum else self.factor(value)))
            value = value + c if is_sum else value * c

        def run(x):
            for is_sum, c in steps:
                x = x + c if is_sum else x * c
            return x

        return gf.graph(run)

    def near_copy(self, size):
        """A function that is the identity, or nearly, on some of the line."""
        nudge, scale = self.power(-2, 0), self.power(-3, 3)
        return self.pick(
            [
                lambda z: z,
                lambda z: gf.layer(np.eye(size, size + 1))(z),
                lambda z: z[::-1][::-1],
                lambda z: gf.relu(z),
                lambda z: gf.relu(z + nudge),
                lambda z: z * scale / scale,
                lambda z: gf.activation(self.pick(["tanh", "elu", "abs", "leaky_relu"]))(z),
            ]
        )

    def fork(self, value):
        """A value that has lost digits is used twice, and the two uses cancel."""
        scale, faint = self.power(-1, 2), self.power(-14, -9)
        first = self.pick([lambda x: x * x[::-1], lambda x: x * scale, lambda x: x + x[::-1]])
        offset = -first(value) * (1 + self.power(-8, -3))
        one, other = self.near_copy(value.size), self.near_copy(value.size)

        def fork(x):
            z = (p := first(x)) + offset
            return one(z) - other(z) + p * faint

        return gf.graph(fork)

    def weighted(self, value):
        """A dense layer whose bias may cancel its sums."""
        weight = self.power(-1, 1, (self.size(), value.size)) * self.factor(value)
        return gf.layer(np.column_stack([weight, self.offset(weight @ value)]))

    def long_sum(self, value):
        """A wide ReLU layer and its sums. Some units are off, some weights are 0, and many terms
        are so small beside the first that each addition may round the same way."""
        units, big = self.pick([24, 64, 200]), np.abs(self.power(-3, 3))
        heights, weight = np.abs(self.power(-1, 1, units)), self.power(-1, 1, (2, units))
        if self.numbers.random() < 0.7:
            big = heights[:] = 2 ** np.floor(np.log2(big)) * 1.001
            weight[:] = np.finfo(self.dtype).eps / 2
        heights *= np.where(self.numbers.random(units) < self.either(0, 0.5, 0.9), -1, 1)
        faint = self.power(-12, -7, (units, value.size)) * big / (np.abs(value).max() + 1e-30)
        weight *= self.numbers.random(weight.shape) < self.either(1, 0.5)
        weight[:, 0], weight[1, -1], heights[[0, -1]] = 1, -1, big
        wide = gf.layer(np.column_stack([faint, heights - faint @ value]), "relu")
        return wide >> gf.layer(np.column_stack([weight, np.zeros(2)]))

    def normalised(self, value):
        norm = gf.batch_norm().init(gf.Array(value.size), dtype="float64")
        variance = np.abs(self.either(self.power(-8, 8), self.factor(value))) * np.ones(value.size)
        return gf.with_statistics(norm, {terms.spell(()): (-self.offset(value), variance)})

    def looped(self, value):
        step = self.pick([self.constants, self.fork])(value)
        twice = gf.unfold(gf.graph(lambda x: (y := step(x), y)), 2)
        return twice >> gf.reduce(self.pick(["sum", "mean", "max"]))

    def split(self, value):
        """A forest that cuts at this value, or nearly. Its leaves differ widely in size."""
        random, cuts = np.random.default_rng(self.size()), np.resize(value, 7)
        cuts = cuts * (1 + self.power(-9, -2, 7) * self.numbers.integers(2, size=7))
        trees = random_trees(random, value.size, outputs := self.size(), cuts=cuts)
        trees = [tree._replace(values=self.power(-3, 4, tree.values.shape)) for tree in trees]
        return as_network(trees, value.size, self.power(-1, 5, outputs))

    def ordinary(self, value):
        return self.pick(
            [
                lambda: gf.activation(self.pick([*terms.ACTIVATIONS])),
                lambda: gf.activation(self.pick([*terms.ACTIVATIONS])),
                lambda: gf.softmax(log=self.flip()),
                lambda: gf.reduce(self.pick(["sum", "mean", "max"])) >> gf.flatten(),
            ]
        )()

    def front(self, is_plain):
        """The first layers: none, or those of any term, from any type to a vector."""
        if is_plain:
            return gf.identity(gf.Array(self.size()))
        net = self.network(self.type(), depth=0, layers=1)
        return (net >> self.summary(net.cod)).init(dtype="float64")


def hazard(shape, numbers, dtype, is_plain=True, has_long_sums=False):
    """A network, and the two ends of a box."""
    maker = Hazards(shape, numbers, dtype)
    net = maker.front(is_plain)
    with np.errstate(all="ignore"):
        x = maker.value(net.dom)
        far = maker.either(maker.power(-1, 1), maker.power(1, 5), maker.power(1, 5))
        far = maker.either(far, far, far, maker.factor(np.ones(1)) / 8) if is_plain else far
        spread, radius = maker.power(-3, 0), maker.either(0, *np.abs(maker.power(-8, -0.5, 7)))
        lower, x, upper = (
            _each(net.dom, x, lambda a, s=side: far * (1 + spread * a) + s * radius * abs(far))
            for side in (-1, 0, 1)
        )
        blocks = [maker.constants, maker.fork] * 2
        blocks += [maker.weighted, maker.normalised, maker.looped, maker.ordinary, maker.ordinary]
        blocks += [maker.split, *[maker.long_sum] * has_long_sums]
        for _ in range(maker.pick([1, 2, 2, 3])):
            value = np.clip(np.nan_to_num(reference.run(net, x)), -1e150, 1e150)
            net = (net >> maker.pick(blocks)(value)).init(net.dom, dtype="float64")
        return net.astype(dtype), *(_each(net.dom, end, dtype) for end in (lower, upper))


def _each(type_, x, change):
    """An example with each array changed, and each token left as it is."""
    match type_:
        case gf.Array():
            return np.asarray(change(x))
        case gf.Seq():
            return [_each(type_.item, item, change) for item in x]
        case gf.Tree():
            return gf.TreeValue(_each(type_.item, x.values, change), x.children)
        case gf.Token():
            return x
    return tuple(_each(*pair, change) for pair in zip(type_, x, strict=True))
