"""Test scores with default options on public data, through the command line.

    python benchmarks/accuracy.py DATA_FOLDER [NAME ...]

Runs each benchmark whose name starts with a NAME; all of them by default. docs/benchmarks.md
says what DATA_FOLDER holds. A time is that of the whole command, start-up and baselines included.
"""

import csv
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def sentences(source, folder):
    """Each tree's words with its root's sentiment, and without the neutral ones."""
    path = folder / f"{source.stem}.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["sentence", "sentiment"])
        for tree in source.read_text(encoding="utf-8").splitlines():
            if tree[1] != "2":
                words = " ".join(re.findall(r"\(\d ([^()]+)\)", tree))
                writer.writerow([words, "positive" if tree[1] > "2" else "negative"])
    return path


def benchmarks(data, scratch):
    """By name: the arguments of `glassfold train`, and how many seeds to run."""
    sst = data / "sst"
    text, text_test = (sentences(sst / f"{n}.txt", scratch) for n in ("train", "test"))
    delhi, delhi_test = (data / "delhi" / f"DailyDelhiClimate{n}.csv" for n in ("Train", "Test"))
    forecast = [delhi, "--target", "meantemp", "--time", "date", "--test", delhi_test]
    return {
        "mnist-mlp": ([data / "mnist", "--net", "mlp"], 1),
        "mnist-cnn": ([data / "mnist", "--net", "cnn"], 1),
        **{
            f"delhi-{net}": ([*forecast, "--net", net], 3) for net in ("lstm", "gru", "rnn", "brnn")
        },
        "sst-tree": ([sst / "train.txt", "--task", "tree", "--test", sst / "test.txt"], 3),
        "sst-text": ([text, "--target", "sentiment", "--text", "sentence", "--test", text_test], 3),
    }


def train(arguments, seed, scratch):
    command = [sys.executable, "-m", "glassfold", "train", *arguments, "--seed", str(seed)]
    start = time.perf_counter()
    done = subprocess.run([*command, "--out", scratch / "model.gf", "--json"], capture_output=True)
    if done.returncode:
        sys.exit(done.stderr.decode())
    return json.loads(done.stdout), time.perf_counter() - start


def report(name, runs):
    print(f"{name}: {runs[0][0]['rows']:,} test rows, {max(t for _, t in runs):.0f} s at most")
    scores = [{"network": result["metrics"], **result["baselines"]} for result, _ in runs]
    for model, metrics in scores[0].items():
        for metric in metrics:
            values = [run[model][metric] for run in scores]
            each = ", ".join(f"{value:.4f}" for value in values)
            print(f"  {model:21}{metric:19}{statistics.mean(values):.4f}  ({each})", flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        for name, (arguments, seeds) in benchmarks(Path(sys.argv[1]), Path(folder)).items():
            if name.startswith(tuple(sys.argv[2:]) or ""):
                report(name, [train(arguments, seed, Path(folder)) for seed in range(seeds)])
