"""How close the bounds are, and what can be proved in how long.

python benchmarks/verification.py lstm CASES_FOLDER
python benchmarks/verification.py acasxu|mnist_fc|delhi|mnist DATA_FOLDER
"""

import csv
import json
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
LIMIT = 116  # the competition's, in seconds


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
    for method in ("interval", "linear"):
        runs = [timed(gf.bounds, net, x - radius, x + radius, method=method) for _ in range(6)]
        (low, high), first = np.ravel(runs[0][0]), runs[0][1]
        again = statistics.median(seconds for _, seconds in runs[1:])
        print(f"{method}: {low:.2f} to {high:.2f}, {high - low:.2f} wide", end="; ")
        print(f"{again:.2f} s, and {first:.0f} s with compilation")


def competition(folder):
    """Each pair is a whole command, with its start-up."""
    times = []
    with (folder / "verdicts.csv").open() as file:
        for row in csv.DictReader(file):
            pair = folder / row["network"], folder / row["property"]
            answer, seconds = command("verify", *pair, "--timeout", LIMIT - 4)
            fate = {row["verdict"]: "right", "unknown": "undecided"}.get(answer["result"], "WRONG")
            print(
                *(path.stem for path in pair),
                answer["result"],
                fate,
                f"{seconds:.1f} s",
                flush=True,
            )
            times.append(seconds)
    print(f"median {statistics.median(times):.1f} s")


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
    runs = {"acasxu": competition, "mnist_fc": competition, "delhi": delhi, "mnist": mnist}
    match sys.argv[1:]:
        case ["lstm", folder]:
            lstm(Path(folder))
        case [name, folder] if name in runs:
            runs[name](Path(folder) / name)
        case _:
            sys.exit(__doc__)
