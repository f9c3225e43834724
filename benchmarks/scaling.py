"""Start-up, integrated gradients beside Captum, and how time and memory grow.

python benchmarks/scaling.py [start | captum | growth]
"""

import contextlib
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from speed import peak_megabytes
from workloads import mlp, recurrent

import glassfold as gf


def seconds(function, *arguments, **options):
    start = time.perf_counter()
    jax.block_until_ready(function(*arguments, **options))
    return time.perf_counter() - start


def table(rows):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(rows, 8)).round(3), columns=list("abcdefgh"))
    return frame.assign(kind=random.choice(["x", "y", "z"], rows), label=frame.a > frame.b)


def model_file(folder):
    gf.train(table(500), "label", epochs=1).save(folder / "model.gf")
    return folder / "model.gf"


def start(folder):
    table(100).to_csv(folder / "small.csv", index=False)
    environment = {**os.environ, "GLASSFOLD_CACHE": str(folder / "cache")}
    for words in (["--help"], ["predict", model_file(folder), folder / "small.csv"]):
        command = [Path(sys.executable).with_name("glassfold"), *words]
        options = {"env": environment, "capture_output": True, "check": True}
        first, *later = (seconds(subprocess.run, command, **options) for _ in range(6))
        print(
            f"glassfold {words[0]}: {first:.2f} s at first, then {statistics.median(later):.2f} s"
        )


def captum(_):
    """64 Gauss–Legendre steps on both sides. Captum gets the better of 1 and 2 threads."""
    import torch
    import torch_peer
    from captum.attr import IntegratedGradients

    works = {
        "50-64-64-10": mlp(50, [64, 64], 64, 1),
        "LSTM 4→32": recurrent("lstm", 4, 32, 30, 32, 1),
    }
    for name, work in works.items():
        model = getattr(torch_peer, work.kind)(*map(np.asarray, jax.tree.leaves(work.net)))
        peer = IntegratedGradients(model.logits.requires_grad_(False))
        for xs in (work.xs[:1], work.xs):

            def ours(net=work.net, xs=xs):
                return gf.explain(
                    net, xs, method="integrated_gradients", output=0, batch=True
                ).scores

            def theirs(threads, peer=peer, xs=xs):
                torch.set_num_threads(threads)
                return peer.attribute(torch.tensor(xs), target=0, n_steps=64).numpy()

            np.testing.assert_allclose(ours(), theirs(1), atol=2e-3)
            rounds = [[seconds(ours), seconds(theirs, 1), seconds(theirs, 2)] for _ in range(31)]
            own, *peers = np.median(rounds, 0)
            print(f"{name}, {len(xs)} rows: {1e3 * own:.2f} ms; Captum {min(peers) / own:.1f} ×")


def work(name, size, folder):
    rows, length = (size, 20) if "rows" in name else (1024, size)
    net = (gf.fold(gf.lstm(32)) >> gf.dense(2)).init(gf.Seq(gf.Array(4)))

    def made(rows):
        return np.random.default_rng(0).random((rows, length, 4), np.float32), np.arange(rows) % 2

    def predict():
        from glassfold.cli import app

        words = "predict", folder / "model.gf", folder / f"{size}.csv", "--out", folder / "out.csv"
        with contextlib.redirect_stderr(io.StringIO()):
            app([*map(str, words)], standalone_mode=False)

    held = made(rows) if name.startswith(("run", "train")) else None
    return {
        "run": lambda: net.batch(held[0]),
        "train": lambda: gf.fit(net, *held, epochs=1).net,
        "stream": lambda: gf.fit(net, (made(64) for _ in range(rows // 64)), epochs=1).net,
        "predict": predict,
    }[name.split()[0]]


def alone(name, size, folder):
    """In a process of its own: the time spent compiling, and the peak memory."""
    spent = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, time, **_: spent.append(time * ("compile" in event))
    )
    seconds(work(name, size, folder))
    print(json.dumps([sum(spent), peak_megabytes()]))


GROWTH = {
    "run by rows": 8192,
    "run by length": 128,
    "train by rows": 4096,
    "train by length": 128,
    "stream by rows": 16384,
    "predict by rows": 30_000,
}


def growth(folder):
    model_file(folder)
    for name, size in GROWTH.items():
        found = []
        for each in (size, 10 * size):
            if "predict" in name:
                table(each).to_csv(folder / f"{each}.csv", index=False)
            words = [sys.executable, __file__, "alone", name, str(each), folder]
            environment = {**os.environ, "GLASSFOLD_CACHE": "off"}
            done = subprocess.run(words, capture_output=True, check=True, env=environment)
            found.append(json.loads(done.stdout))
        (compiling, memory), (compiling_ten, memory_ten) = found
        once, ten = work(name, size, folder), work(name, 10 * size, folder)
        ratios = [seconds(ten) / statistics.mean(seconds(once) for _ in range(5)) for _ in range(6)]
        print(
            f"{name:16} {size:,} and ten times: time × {statistics.median(ratios[1:]):.1f}; "
            f"peak {memory:.0f} and {memory_ten:.0f} MB; "
            f"compiling {compiling:.1f} and {compiling_ten:.1f} s",
            flush=True,
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore", gf.GlassfoldWarning)
    parts = {"start": start, "captum": captum, "growth": growth}
    match sys.argv[1:]:
        case ["alone", name, size, folder]:
            alone(name, int(size), Path(folder))
        case names if set(names) <= parts.keys():
            with tempfile.TemporaryDirectory() as scratch:
                for name in names or parts:
                    parts[name](Path(scratch))
        case _:
            sys.exit(__doc__)
