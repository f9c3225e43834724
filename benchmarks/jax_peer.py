"""The workloads in hand-written JAX, as one would tune them without a library.

Many steps run in one scan, over batches that are on the device already. A convolution is patches
times a matrix, pooled before its ReLU. A loop keeps only its products for the gradient, and has its
tall matrices transposed outside it. The padded lengths and the compiler's options are glassfold's.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.nn import relu, sigmoid
from workloads import BUCKETS, padded

from glassfold.core.batches.packing import pack
from glassfold.core.batches.padding import spans
from glassfold.core.semantics.xla_options import for_gradients
from glassfold.training.schedule import choose_capacities, in_order


def linear(x, weight, bias=0):
    return jnp.einsum("...n,kn->...k", x, weight) + bias


def looped(weight, bias=0):
    """`linear`, for the body of a loop."""
    if len(weight) <= weight.shape[1]:
        return lambda x: linear(x, weight, bias)
    transposed = weight.T
    return lambda x: x @ transposed + bias


def scan(step, *given, **options):
    costly = ("dot_general", "gather")
    step = jax.checkpoint(step, prevent_cse=False, policy=lambda op, *_, **__: op.name in costly)
    return jax.lax.scan(step, *given, **options)


def larger(x, axis):
    first, second = jnp.unstack(x, axis=axis)
    return jnp.where(second > first, second, first)


def mlp(w, x):
    for i in range(0, len(w) - 2, 2):
        x = relu(linear(x, *w[i : i + 2]))
    return linear(x, *w[-2:])


def convolutions(w, x):
    for kernel, bias in (w[:2], w[2:4]):
        n = x.shape[1] - 4
        x = jnp.concatenate([x[:, :, i : i + n] for i in range(5)], -1)
        x = jnp.concatenate([x[:, i : i + n] for i in range(5)], -1)
        y = linear(x.reshape(-1, x.shape[-1]), kernel.reshape(len(kernel), -1))
        x = relu(larger(larger(y.reshape(len(x), n // 2, 2, n // 2, 2, -1), 2), 3) + bias)
    return linear(x.reshape(len(x), -1), *w[4:])


def lstm(w, xs):
    gates = looped(*w[:2])

    def step(state, x):
        admit, keep, proposal, emit = jnp.split(gates(jnp.hstack([x, state[0]])), 4, 1)
        c = sigmoid(keep) * state[1] + sigmoid(admit) * jnp.tanh(proposal)
        return (sigmoid(emit) * jnp.tanh(c), c), None

    zeros = jnp.zeros((len(xs), len(w[1]) // 4))
    return linear(scan(step, (zeros, zeros), xs.swapaxes(0, 1))[0][0], *w[2:])


def gru(w, xs):
    gates, from_input, from_state = (looped(*w[i : i + 2]) for i in (0, 2, 4))

    def step(h, x):
        r, z = jnp.split(sigmoid(gates(jnp.hstack([x, h]))), 2, 1)
        n = jnp.tanh(from_input(x) + r * from_state(h))
        return n + z * (h - n), None

    return linear(scan(step, jnp.zeros((len(xs), len(w[3]))), xs.swapaxes(0, 1))[0], *w[6:])


def attention(w, source, target):
    def cell(w):
        gates, from_input = looped(*w[:2]), looped(*w[2:4])

        def update(h, x):
            r, z = jnp.split(sigmoid(gates(jnp.hstack([x, h]))), 2, 1)
            n = jnp.tanh(from_input(x) + linear(r * h, w[4]))
            return n + z * (h - n)

        return update

    def read(update, reverse):
        def step(h, now):
            return (jnp.where(now[1], update(h, now[0]), h),) * 2

        return scan(step, jnp.zeros((len(source), 128)), (words, live), reverse=reverse)[1]

    update = cell(w[18:23])

    def write(s, y):
        energies = linear(jnp.tanh(keys + linear(s, *w[15:17])), w[17])
        given = jnp.hstack([y, (jax.nn.softmax(energies, 0, live) * memory).sum(0)])
        return update(s, given), jnp.hstack([s, given])

    live, words = (source.T >= 0)[..., None], w[0][source.T]
    memory = jnp.concatenate([read(cell(w[1:6]), False), read(cell(w[6:11]), True)], -1)
    keys, start = linear(memory, w[13]), jnp.tanh(linear(memory[0, :, 128:], *w[11:13]))
    features = scan(write, start, w[14][jnp.pad(target.T[:-1], [(1, 0), (0, 0)])])[1]
    hidden = linear(features, *w[23:25])
    return linear(jnp.maximum(hidden[..., ::2], hidden[..., 1::2]), *w[25:]).swapaxes(0, 1)


def trees(w, words, children):
    """Each tree's leaves come first, and then its inner nodes in post-order."""
    admit, proposal, emit = jnp.split(linear(w[0][words], *w[1:3]), 3, -1)
    c, row = sigmoid(admit) * jnp.tanh(proposal), jnp.arange(len(words))[:, None]
    states = jnp.pad(
        jnp.stack([sigmoid(emit) * jnp.tanh(c), c], 2),
        [(0, 0), (0, children.shape[1]), (0, 0), (0, 0)],
    )

    node = looped(*w[3:5])

    def step(states, now):
        both = states[row, now[1]]
        gates = node(both[:, :, 0].reshape(len(row), -1))
        admit, left, right, proposal, emit = jnp.split(gates, 5, 1)
        c = sigmoid(left) * both[:, 0, 1] + sigmoid(right) * both[:, 1, 1]
        c += sigmoid(admit) * jnp.tanh(proposal)
        return states.at[:, now[0]].add(jnp.stack([sigmoid(emit) * jnp.tanh(c), c], 1)), None

    places = words.shape[1] + jnp.arange(children.shape[1])
    return linear(scan(step, states, (places, children.swapaxes(0, 1)))[0][:, :, 0], *w[5:])


def prepared(kind, xs, ys, reach):
    if kind == "attention":
        sources = padded([x for x, _ in xs], -1, reach)
        return (sources, padded(ys, 0, reach)), padded(ys, -1, reach)
    if kind != "trees":
        return (xs,), ys
    leaves = (reach + 1) // 2
    words = np.zeros((len(xs), leaves), np.int32)
    children = np.zeros((len(xs), leaves - 1, 2), np.int32)
    labels = np.full((len(xs), 2 * leaves - 1), -1, np.int32)
    for i, (x, y) in enumerate(zip(xs, ys, strict=True)):
        is_leaf = x.children[:, 0] < 0
        place = np.where(is_leaf, is_leaf.cumsum(), leaves + (~is_leaf).cumsum()) - 1
        words[i, : is_leaf.sum()], labels[i, place] = x.values[is_leaf], y
        children[i, : (~is_leaf).sum()] = place[x.children[~is_leaf]]
    return (words, children), labels


def reaches(work):
    lengths = spans(pack(work.net.dom, work.xs, np.dtype("float32")))
    return in_order(lengths, work.batch, choose_capacities(lengths, 1, BUCKETS)).reaches


def trainer(work, weights, batches, optimizer, rate):
    descent = getattr(optax, optimizer)(rate)
    ready = [prepared(work.kind, *b, n) for b, n in zip(batches, reaches(work), strict=True)]
    alike = itertools.groupby(ready, lambda batch: jax.tree.map(np.shape, batch))
    runs = [jax.device_put(jax.tree.map(lambda *a: np.stack(a), *run)) for _, run in alike]

    def loss(w, x, labels):
        logs = jax.nn.log_softmax(globals()[work.kind](w, *x))
        return -(jax.nn.one_hot(labels, logs.shape[-1]) * logs).sum() / (labels >= 0).sum()

    def step(state, batch):
        value, gradient = jax.value_and_grad(loss)(state[0], *batch)
        updates, memory = descent.update(gradient, state[1])
        return (optax.apply_updates(state[0], updates), memory), value

    advance = jax.jit(
        lambda *given: jax.lax.scan(step, *given),
        donate_argnums=0,
        compiler_options=dict(for_gradients()),
    )

    def train(epochs):
        state, losses = (jax.tree.map(jnp.array, weights), descent.init(weights)), []
        for run in runs * epochs:
            state, values = advance(state, run)
            losses.append(values)
        return np.concatenate(losses)

    return train
