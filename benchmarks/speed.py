"""A training step through the public `gf.fit`, beside PyTorch and hand-written JAX, in one run.

Each side lives in a process of its own, which gives its peak memory, and they take turns. All
start from the same weights on the same batches, and their losses must agree before any is timed.
A glassfold time is one whole call of `gf.fit` over its steps, with its checks and its copying.
The peers get their batches ready made. PyTorch gets the best of 1 and 2 threads and of
torch.compile. A step's compile time is that of the first call less that of a later one.
"""

import argparse
import json
import multiprocessing
import resource
import statistics
import time
from pathlib import Path

import jax
import numpy as np
import optax
from workloads import BUCKETS, WORKLOADS, batches

import glassfold as gf

RATES = {"sgd": 0.01, "adam": 1e-3}
TURN = 1.2  # seconds
LEAST_EPOCHS = 10  # of a call of gf.fit, which packs and checks its data once


def our_trainer(work, count, optimizer, rate):
    rows, descent = count * work.batch, getattr(optax, optimizer)(rate)
    options = {"batch_size": work.batch, "optimizer": descent, "shuffle": False, "progress": False}
    options["buckets"] = BUCKETS

    def train(epochs):
        result = gf.fit(work.net, work.xs[:rows], work.ys[:rows], epochs=epochs, **options)
        return [epoch["loss"] for epoch in result.history]

    return train


def trainer(side, work, optimizer, count):
    if side == "glassfold":
        return our_trainer(work, count, optimizer, RATES[optimizer])
    given = work, [np.asarray(w) for w in jax.tree.leaves(work.net)], batches(work)[:count]
    if side == "jax":
        import jax_peer

        return jax_peer.trainer(*given, optimizer, RATES[optimizer])
    import torch_peer

    return torch_peer.trainer(
        *given, optimizer, RATES[optimizer], 1 + ("2" in side), "compile" in side
    )


def peak_megabytes():
    status = Path("/proc/self/status")  # its figure starts afresh in a new process
    if status.exists():
        return int(status.read_text().split("VmHWM:")[1].split()[0]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def serve(side, name, options, pipe):
    """Sends the losses of two epochs, and then times a turn whenever it is asked."""
    work = WORKLOADS[name][2](options.data)
    sizes = [sum(map(np.size, ys)) for _, ys in batches(work)]
    train = trainer(side, work, options.optimizer, len(sizes))
    pipe.send(train is not None)
    if train is None:
        return

    def seconds(epochs):
        start = time.perf_counter()
        losses = np.reshape(train(epochs), (epochs, -1))
        means = losses[:, 0] if side == "glassfold" else np.average(losses, 1, sizes)
        return time.perf_counter() - start, means

    pipe.recv()
    first, losses = seconds(2)
    again = seconds(1)[0]
    pipe.send((losses, max(0, first - 2 * again)))
    epochs = max(LEAST_EPOCHS if side == "glassfold" else 1, round(TURN / again))
    while pipe.recv():
        pipe.send(seconds(epochs)[0] / epochs / len(sizes))
    pipe.send(peak_megabytes())


def asked(pipe, message=True):
    pipe.send(message)
    return pipe.recv()


def compare(name, options):
    context, pipes = multiprocessing.get_context("spawn"), {}
    for side in options.sides:
        pipes[side], theirs = context.Pipe()
        context.Process(target=serve, args=(side, name, options, theirs), daemon=True).start()
        theirs.close()
    pipes = {side: pipe for side, pipe in pipes.items() if pipe.recv()}
    firsts = {side: asked(pipe) for side, pipe in pipes.items()}
    ours = firsts["glassfold"][0]
    for side, (losses, _) in firsts.items():
        # What was learnt in an epoch depends on every gradient.
        np.testing.assert_allclose(losses, ours, rtol=2e-3, err_msg=side)
        np.testing.assert_allclose(np.diff(losses), np.diff(ours), rtol=0.05, err_msg=side)
    turns = [{side: asked(pipe) for side, pipe in pipes.items()} for _ in range(options.rounds)]
    return {
        side: {
            "seconds": [turn[side] for turn in turns],
            "compile_seconds": firsts[side][1],
            "peak_megabytes": asked(pipe, False),
        }
        for side, pipe in pipes.items()
    }


def show(name, found):
    title, aim, _ = WORKLOADS[name]
    print(f"\n{title} (aim: PyTorch takes {aim} times as long)")
    for side, figures in found.items():
        ratios = np.divide(figures["seconds"], found["glassfold"]["seconds"])
        print(
            f"  {side:20}{1e3 * statistics.median(figures['seconds']):9.3f} ms"
            f"{np.median(ratios):7.2f} × ours ({ratios.min():.2f} to {ratios.max():.2f})"
            f"{figures['compile_seconds']:7.1f} s to compile{figures['peak_megabytes']:7.0f} MB",
            flush=True,
        )


if __name__ == "__main__":
    sides = ["glassfold", "jax", "torch-1", "torch-2", "torch-1-compile", "torch-2-compile"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--sides", nargs="+", choices=sides, default=sides)
    parser.add_argument("--optimizer", choices=RATES, default="sgd")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, help="a file for every figure")
    options, results = parser.parse_args(), {}
    for name in options.only:
        show(name, results.setdefault(name, compare(name, options)))
        if options.json:
            options.json.write_text(json.dumps(results, indent=1))
