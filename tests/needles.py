"""Classifiers with a counterexample that is hidden from search, as in SoundnessBench (Zhou et al.).

A random classifier keeps its class all over a small box. A few more units then lower its margin in
a tiny spot near a corner, to just below 0. Elsewhere they are flat, so no gradient leads there.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import glassfold as gf

_FOLDS, _WIDTH, _CLASSES = 6, 24, 3  # the directions in which the spot is narrow; hidden units
_NARROW = 0.01  # the spot's reach in each direction, as a share of the box's spread there
_DEPTH = 1e-3  # by which the counterexample loses, as a share of the margin that it had


class Kind(NamedTuple):
    dom: gf.Array
    front: gf.Architecture  # to a vector
    activation: str  # of the two hidden layers that follow


_SMALL, _LARGE, _PICTURE = gf.Array(8), gf.Array(40), gf.Array(6, 6, 1)
_CONV, _STEPS = gf.conv(3, (3, 3), "relu"), gf.as_sequence() >> gf.map(gf.dense(4))
KINDS = {
    "ReLU, few inputs": Kind(_SMALL, gf.flatten(), "relu"),
    "ReLU": Kind(_LARGE, gf.dense(32, "relu"), "relu"),
    "sigmoid": Kind(_LARGE, gf.dense(16, "sigmoid"), "sigmoid"),
    "tanh, few inputs": Kind(_SMALL, gf.flatten(), "tanh"),
    "convolutions": Kind(_PICTURE, _CONV >> _CONV >> gf.flatten(), "relu"),
    "residual convolutions": Kind(
        _PICTURE,
        _CONV >> gf.residual(gf.conv(3, (3, 3), "relu", padding="same")) >> gf.flatten(),
        "relu",
    ),
    "max pooling": Kind(_PICTURE, _CONV >> gf.max_pool((2, 2)) >> gf.flatten(), "relu"),
    "tanh convolutions": Kind(
        _PICTURE, gf.conv(3, (3, 3), "tanh") >> gf.avg_pool((2, 2)) >> gf.flatten(), "tanh"
    ),
    "attention": Kind(
        gf.Array(4, 4),
        _STEPS >> gf.self_attention(2) >> gf.map(gf.dense(12)) >> gf.reduce("mean"),
        "relu",
    ),
    "LSTM": Kind(gf.Array(3, 4), gf.as_sequence() >> gf.fold(gf.lstm(8)), "tanh"),
}


class Needle(NamedTuple):
    """The claim is that `net` gives class 0 from `lower` to `upper`."""

    net: gf.Network
    plain: gf.Network  # the same, with the spot's units cut off from the output
    lower: np.ndarray
    upper: np.ndarray
    counterexample: np.ndarray

    def verdict(self, net, timeout):
        region = gf.box(self.lower, self.upper)
        return gf.verify(net, region, gf.keeps_class(0), timeout=timeout).verdict


def margins(ys):
    return ys[..., 0] - ys[..., 1:].max(-1)


def _spot(activation, folds):
    """Return the weights of two layers, whose last unit is 1 where each of `folds` is 0, and falls
    to its least once any is far from 0. The last column of each matrix is its bias."""
    both, count = np.vstack([folds, -folds]), 2 * len(folds)
    if activation == "relu":  # 1 − Σ |fold|
        return both, np.append(-np.ones(count), 1)
    # Each unit is a steep step, and all of them are up only in the spot.
    first = 8 * both
    first[:, -1] += 8
    return first, 16 * np.append(np.ones(count), (0.5 if activation == "sigmoid" else 1) - count)


def needle(name, seed):
    (dom, front, activation), random = KINDS[name], np.random.default_rng(seed)
    front, radius = front.init(dom, seed=seed), 10 ** random.uniform(-2, -1.3)
    centre, signs = random.normal(size=dom.shape), random.choice([-1, 1], dom.shape)
    hidden = centre + radius * signs * random.uniform(0.98, 0.999, dom.shape)
    others = centre + radius * random.uniform(-1, 1, (255, *dom.shape))
    points = np.float32([hidden, *others])
    features = np.asarray(front.batch(points), float)

    def weights(units, inputs):
        return random.normal(0, inputs**-0.5, (units, inputs + 1))

    folds = weights(_FOLDS, features.shape[1])[:, :-1]
    folds /= _NARROW * (features @ folds.T).std(0)[:, None]
    steps, top = _spot(activation, np.column_stack([folds, -folds @ features[0]]))
    second = np.zeros((_WIDTH + 1, _WIDTH + len(steps) + 1))
    second[:-1, [*range(_WIDTH), -1]], second[-1, _WIDTH:] = weights(_WIDTH, _WIDTH), top
    first = np.vstack([weights(_WIDTH, features.shape[1]), steps])
    body = front >> gf.layer(np.float32(first), activation)
    body = body >> gf.layer(np.float32(second), activation)
    units = np.column_stack([np.asarray(body.batch(points), float), np.ones(len(points))])

    # Class 0 leads by a few times what the box can move it, so the plain network is proved.
    last = np.insert(weights(_CLASSES, _WIDTH), _WIDTH, 0, axis=1)
    leads = margins(units @ last.T)
    last[0, -1] += 4 * np.ptp(leads) - leads.min()
    plain, elsewhere = last.copy(), units[1:, _WIDTH].max()
    drop = (1 + _DEPTH) * margins(units[0] @ last.T) / (units[0, _WIDTH] - elsewhere)
    last[0, _WIDTH:] += -drop, drop * elsewhere
    net, plain = (body >> gf.layer(np.float32(each)) for each in (last, plain))
    return Needle(net, plain, np.float32(centre - radius), np.float32(centre + radius), points[0])


def is_counterexample(case):
    x = case.counterexample
    return bool(np.all((case.lower <= x) & (x <= case.upper)) and margins(case.net(x)) < 0)


@jax.jit
def _descend(net, xs, lower, upper, lengths):
    def step(xs, length):
        found, slopes = jax.vmap(jax.value_and_grad(lambda x: margins(net(x))))(xs)
        moved = xs - length * (upper - lower)[None] * jnp.sign(slopes)
        return jnp.clip(moved, lower[None], upper[None]), found.min()

    return jax.lax.scan(step, xs, lengths)[1].min()


def least_margin_by_pgd(case, starts, steps):
    """By JAX's gradient, so it shares nothing with the verifier's own search."""
    xs = np.random.default_rng(0).uniform(case.lower, case.upper, (starts, *case.lower.shape))
    lengths = np.geomspace(0.25, 0.002, steps, dtype=np.float32)
    return float(_descend(case.net, np.float32(xs), case.lower, case.upper, lengths))
