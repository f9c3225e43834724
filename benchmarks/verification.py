"""How close the bounds are, and what can be proved in how long.

python benchmarks/verification.py lstm CASES_FOLDER
python benchmarks/verification.py delhi|mnist DATA_FOLDER
python benchmarks/verification.py growth|rounding
"""

import functools
import itertools
import json
import operator
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import glassfold as gf

VARY = {"meantemp": 0.5, "humidity": 2, "wind_speed": 1, "meanpressure": 1}


def timed(function, *arguments, **options):
    start = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start


def command(*words):
    words = [sys.executable, "-m", "glassfold", *map(str, words), "--json"]
    done, seconds = timed(subprocess.run, words, stdout=subprocess.PIPE, check=False)
    return json.loads(done.stdout), seconds


def lstm(folder):
    net = gf.from_onnx(folder / "delhi_lstm.onnx")
    case = json.loads((folder / "delhi_lstm.json").read_text())
    x, radius = np.array(case["input"]), np.array(case["radius"])
    for method in ("linear", "interval"):  # the first is the first call of the process
        ends, seconds = timed(gf.bounds, net, x - radius, x + radius, method=method)
        print(f"{method}: {np.ptp(ends):.3f} wide in {seconds:.2f} s")
    region = gf.box(x - radius, x + radius)
    found, seconds = timed(gf.verify, net, region, gf.in_range(), timeout=30)
    print(f"split: {np.ptp(found.proved_range):.3f} wide in {seconds:.1f} s")
    print(f"found by search: {np.ptp(found.found_range):.3f}")


def rounding():
    """How far a bound reaches on a box of no width, which only rounding widens."""
    for units, depth in (256, 6), (256, 12), (1024, 4), (4096, 2):
        random, sizes = np.random.default_rng(0), [16, *[units] * depth, 1]
        *inner, last = (
            random.normal(0, (2 / inputs) ** 0.5, (outputs, inputs + 1)).astype(np.float32)
            for inputs, outputs in itertools.pairwise(sizes)
        )
        layers = [*(gf.layer(weight, "relu") for weight in inner), gf.layer(last)]
        net, x = functools.reduce(operator.rshift, layers), np.linspace(-1, 1, 16, dtype=np.float32)
        print(f"{depth} layers of {units}: ±{np.ptp(gf.bounds(net, x, x)) / 2:.2g}", flush=True)


def growth():
    """A call with its lowering, at its best of three. Each size is ten times the one two before."""

    def perceptron(depth):
        layers = functools.reduce(operator.rshift, [gf.dense(32, "tanh")] * depth)
        return (layers >> gf.dense(1)).init(gf.Array(4)), np.zeros(4)

    def recurrent(length):
        net = (gf.fold(gf.lstm(16)) >> gf.dense(1)).init(gf.Seq(gf.Array(4)))
        return net, np.random.default_rng(0).normal(size=(length, 4))

    for made in (perceptron, recurrent):
        for size in (3, 10, 30, 100, 300, 1000):
            net, x = made(size)
            call = functools.partial(timed, gf.bounds, net, x - 0.01, x + 0.01)
            best = {m: min(call(method=m)[1] for _ in range(3)) for m in ("interval", "linear")}
            print(made.__name__, size, *(f"{m} {s:.3g} s" for m, s in best.items()), flush=True)


def delhi(folder):
    train, test = (folder / f"DailyDelhiClimate{part}.csv" for part in ("Train", "Test"))
    errors = []
    for seed in range(3):
        model = gf.train(train, "meantemp", time="date", test=test, vary=VARY, seed=seed)
        errors.append(model.evaluation.metrics["rmse"])
        rows = model.verify(test, timeout=30).to_frame()
        proved, found = (rows[key].map(np.ptp) for key in ("proved_range", "found_range"))
        last = model.verify(test, row=len(rows), timeout=15).to_dict()
        rerun = [model.predict(pd.DataFrame(window))[0] for window in last["found_at"]]
        print(f"seed {seed}: RMSE {errors[-1]:.3f}; over {len(rows)} windows, the median range is")
        print(f"  {proved.median():.3f} proved, {found.median():.3f} found", end="; ")
        print(f"the median ratio is {(proved / found).median():.3f}")
        print(f"  the last found range is {last['found_range']}, and rerun {rerun}", flush=True)
    print(f"mean RMSE {statistics.mean(errors):.3f}")


def mnist(folder):
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch) / "model.gf"
        trained, seconds = command("train", folder, "--radius", 0.1, "--out", model)
        print(f"accuracy {trained['metrics']['accuracy']:.2%} after {seconds:.0f} s", flush=True)
        answer, seconds = command("verify", model, folder, "--radius", 0.1)
        share = answer["correct_and_proved"] / trained["rows"]
        print(f"correct and proved {share:.2%} in {seconds:.0f} s: {answer['counts']}")


if __name__ == "__main__":
    warnings.simplefilter("ignore", gf.GlassfoldWarning)
    runs = {"delhi": delhi, "mnist": mnist}
    match sys.argv[1:]:
        case ["growth"]:
            growth()
        case ["rounding"]:
            rounding()
        case ["lstm", folder]:
            lstm(Path(folder))
        case [name, folder] if name in runs:
            runs[name](Path(folder) / name)
        case _:
            sys.exit(__doc__)
