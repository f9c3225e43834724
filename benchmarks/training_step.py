"""The time of a training step through the public `gf.fit`, beside PyTorch's, in one run.

    python benchmarks/training_step.py

Both sides train the same ReLU network from the same weights on the same batches, with
cross-entropy, and must end at the same weights before anything is timed. A glassfold time is one
whole call of `gf.fit` divided by its steps, with checks and copying but without compilation.
PyTorch runs eagerly with its fused optimiser, and gets the better of 1 and 2 threads.
"""

import itertools
import statistics
import time

import numpy as np
import optax
import torch

import glassfold as gf

ROUNDS, BATCHES = 5, 1000
WORK = [((784, 30, 10), 1, 40), ((50, 64, 64, 10), 64, 8)]  # sizes, batch, epochs for glassfold
OPTIMIZERS = {
    "SGD": (optax.sgd(0.01), lambda weights: torch.optim.SGD(weights, 0.01, fused=True)),
    "Adam": (optax.adam(1e-3), lambda weights: torch.optim.Adam(weights, 1e-3, fused=True)),
}


def network(sizes):
    layers = gf.identity()
    for size in sizes[1:-1]:
        layers >>= gf.dense(size, "relu")
    return (layers >> gf.dense(sizes[-1])).init(gf.Array(sizes[0]))


def twin(net):
    modules = []
    for layer in net:
        transition = torch.tensor(np.asarray(layer.transition))
        linear = torch.nn.Linear(transition.shape[1] - 1, len(transition))
        linear.load_state_dict({"weight": transition[:, :-1], "bias": transition[:, -1]})
        modules += [linear, torch.nn.ReLU()]
    return torch.nn.Sequential(*modules[:-1])


def train_ours(net, xs, ys, batch, optimizer, epochs=1):
    options = {"batch_size": batch, "epochs": epochs, "shuffle": False, "progress": False}
    return gf.fit(net, xs, ys, optimizer=optimizer, **options).net


def train_theirs(model, batches, make_optimizer):
    optimizer = make_optimizer(model.parameters())
    for x, y in batches:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()


def seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def compare(sizes, batch, epochs, ours, theirs):
    """For each round, the seconds per step of glassfold and of PyTorch."""
    random, net = np.random.default_rng(0), network(sizes)
    xs = random.normal(size=(BATCHES * batch, sizes[0])).astype(np.float32)
    ys = random.integers(sizes[-1], size=len(xs))
    batches = list(zip(torch.tensor(xs).split(batch), torch.tensor(ys).split(batch), strict=True))

    model, few = twin(net), 10 * batch
    train_theirs(model, batches[:10], theirs)
    expected = twin(train_ours(net, xs[:few], ys[:few], batch, ours)).state_dict()
    torch.testing.assert_close(model.state_dict(), expected, rtol=1e-3, atol=1e-4)

    train_ours(net, xs, ys, batch, ours)  # compiles
    for _ in range(ROUNDS):
        own = seconds(train_ours, net, xs, ys, batch, ours, epochs) / epochs
        peer = []
        for threads in (1, 2):
            torch.set_num_threads(threads)
            peer.append(seconds(train_theirs, twin(net), batches, theirs))
        yield own / BATCHES, min(peer) / BATCHES


if __name__ == "__main__":
    print(f"{'':32}{'glassfold':>11}{'PyTorch':>11}  ratio (least to most of {ROUNDS} rounds)")
    for (sizes, batch, epochs), name in itertools.product(WORK, OPTIMIZERS):
        rounds = list(compare(sizes, batch, epochs, *OPTIMIZERS[name]))
        own, peer = (1e6 * statistics.median(side) for side in zip(*rounds, strict=True))
        ratios = [theirs / ours for ours, theirs in rounds]
        title = f"{'-'.join(map(str, sizes))}, batch {batch}, {name}"
        spread = f"({min(ratios):.1f} to {max(ratios):.1f})"
        print(f"{title:32}{own:8.1f} µs{peer:8.1f} µs  {statistics.median(ratios):.1f} {spread}")
