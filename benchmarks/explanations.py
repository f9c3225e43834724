"""What DeepLIFT costs, and whether its scores matter to trained models.

    python benchmarks/explanations.py cost
    python benchmarks/explanations.py deletion DATA_FOLDER

A gradient pass is bare JAX: the compiled gradient of the outputs in the inputs, on a batch that is
on the device already. DeepLIFT is one whole call of `gf.explain`, with its checks and its copying.
"""

import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import jax
import numpy as np
from accuracy import sentences

import glassfold as gf

ROUNDS, ROWS = 15, 256
CONVOLUTIONS = gf.conv(16, 5, "relu") >> gf.max_pool(2) >> gf.conv(32, 5, "relu") >> gf.max_pool(2)
NETWORKS = {
    "784-256-10": (gf.dense(256, "relu"), gf.Array(784), (784,)),
    "two convolutions": (CONVOLUTIONS >> gf.flatten(), gf.Array(28, 28, 1), (28, 28, 1)),
    "LSTM 4→32, 30 steps": (gf.fold(gf.lstm(32)), gf.Seq(gf.Array(4)), (30, 4)),
    "GRU 4→32, 30 steps": (gf.fold(gf.gru(32)), gf.Seq(gf.Array(4)), (30, 4)),
}


def seconds(function):
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def cost(name, body, dom, shape):
    net = (body >> gf.dense(10)).init(dom)
    xs = np.random.default_rng(0).normal(size=(ROWS, *shape)).astype(np.float32)
    gradient = jax.jit(jax.grad(lambda xs, net: net.batch(xs)[:, 0].sum()))
    given = jax.device_put(xs)
    sides = lambda: gf.explain(net, xs, output=0, batch=True).scores, lambda: gradient(given, net)
    ratios = [seconds(sides[0]) / seconds(sides[1]) for _ in range(ROUNDS + 1)][1:]
    low, _, high = statistics.quantiles(ratios)
    print(f"{name:22}{statistics.median(ratios):.2f} gradients (quartiles {low:.2f}, {high:.2f})")


def deletion(data, scratch):
    delhi, days = (data / "delhi" / f"DailyDelhiClimate{part}.csv" for part in ("Train", "Test"))
    trees, more_trees = (data / "sst" / f"{part}.txt" for part in ("train", "test"))
    text, more_text = (sentences(path, scratch) for path in (trees, more_trees))
    for name, train, test, options in [
        ("Delhi", delhi, days, {"target": "meantemp", "time": "date"}),
        ("SST text", text, more_text, {"target": "sentiment", "text": "sentence"}),
        ("SST trees", trees, more_trees, {"task": "tree"}),
        ("MNIST, mlp", data / "mnist", data / "mnist", {"net": "mlp"}),
    ]:
        model = gf.train(train, test=test, **options)
        print(name, model.explain(test, sample=100, check=True).checks, sep="\n", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore", gf.GlassfoldWarning)
    match sys.argv[1:]:
        case ["cost"]:
            for name, work in NETWORKS.items():
                cost(name, *work)
        case ["deletion", folder]:
            with tempfile.TemporaryDirectory() as scratch:
                deletion(Path(folder), Path(scratch))
        case _:
            sys.exit(__doc__)
