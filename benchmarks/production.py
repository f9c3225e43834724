"""A long table from CSV to CSV, beside pandas with default LightGBM (`pip install lightgbm`).

    python benchmarks/production.py [predict] [reasons] [drift] [evaluate] [explain] [memory]
        [--rows 1000000] [--models additive lightgbm ensemble] [--turns 3] [--keep FOLDER]

Each figure is that of a whole process. The commands of a part take turns with their peer, and the
medians are given. `memory` runs `predict`, `drift` and `evaluate` once, on the rows repeated ten
times.
"""

import argparse
import compileall
import importlib.util
import multiprocessing
import shutil
import statistics
import subprocess
import tempfile
from pathlib import Path

from large_tables import long_table, measured

TRAINING_ROWS = 100_000
MODELS = "additive", "lightgbm", "ensemble"
PARTS = "predict", "reasons", "drift", "evaluate", "explain", "memory"
READ = """
import sys, lightgbm, numpy as np, pandas as pd
model, data, out = sys.argv[1:]
rows = pd.read_csv(data, dtype={f"c{n}": "category" for n in range(6)}).drop(columns="y")
"""
FIT = f"""{READ}
ys = pd.read_csv(data, usecols=["y"])["y"]
lightgbm.LGBMClassifier(verbose=-1).fit(rows, ys).booster_.save_model(model)
"""
PREDICT = f"""{READ}
pd.DataFrame({{"p": lightgbm.Booster(model_file=model).predict(rows)}}).to_csv(out, index=False)
"""
CONTRIBUTE = f"""{READ}
scores = lightgbm.Booster(model_file=model).predict(rows, pred_contrib=True)
table = {{"p": 1 / (1 + np.exp(-scores.sum(1)))}}
for rank, places in enumerate(np.argsort(-scores[:, :-1], axis=1)[:, :4].T, 1):
    table[f"reason {{rank}}"] = rows.columns[places]
    table[f"score {{rank}}"] = scores[np.arange(len(rows)), places]
pd.DataFrame(table).to_csv(out, index=False)
"""


def run(*arguments):
    return measured(*arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def table_name(rows):
    size, letter = (10**6, "m") if not rows % 10**6 else (1000, "k")
    return f"{rows / size:.10g}{letter}.csv"


def write_table(rows, path):
    long_table(rows).to_csv(path, index=False)


def table(folder, rows):
    if not (path := folder / table_name(rows)).exists():
        # In a process of its own, since a child's peak memory starts at its parent's size.
        writer = multiprocessing.Process(target=write_table, args=(rows, folder / "draft"))
        writer.start()
        writer.join()
        assert writer.exitcode == 0
        (folder / "draft").rename(path)
    return path


def repeated(data, times, path):
    with data.open("rb") as source, path.open("wb") as copy:
        copy.write(header := source.readline())
        for _ in range(times):
            source.seek(len(header))
            shutil.copyfileobj(source, copy)
    return path


def booster(folder):
    if not (path := folder / "lightgbm.txt").exists():
        run("-c", FIT, path, table(folder, TRAINING_ROWS), "")
    return path


def model(folder, name):
    if not (path := folder / f"{name}.gf").exists():
        data = table(folder, TRAINING_ROWS)
        how = (
            ["import", booster(folder), "--data"]
            if name == "lightgbm"
            else ["train", "--net", name]
        )
        run("-m", "glassfold", *how, data, "--target", "y", "--out", path)
    return path


def compare(commands, turns):
    """The first command is the peer."""
    rounds = [[run(*command) for command in commands.values()] for _ in range(turns)]
    for i, name in enumerate(commands):
        seconds = statistics.median(each[i][0] for each in rounds)
        ratio = statistics.median(each[i][0] / each[0][0] for each in rounds)
        peak = max(each[i][1] for each in rounds)
        print(f"{name:24}{seconds:8.2f} s{ratio:8.2f} ×{peak:7.2f} GB", flush=True)


def main(parts, rows, models, turns, folder, scratch):
    data, out = table(folder, rows), scratch / "out.csv"

    def ours(command, name, data=data):
        written = ["--out", out] * (command == "predict")
        return "-m", "glassfold", command, model(folder, name), data, *written

    for part in parts:
        print(f"\n{part}, on {rows * (10 if part == 'memory' else 1):,} rows", flush=True)
        if part == "reasons":  # in one turn, since the peer takes minutes
            peer = {"pandas, pred_contrib": ("-c", CONTRIBUTE, booster(folder), data, out)}
            own = {name: (*ours("predict", name), "--reasons", 4) for name in models}
            compare(peer | own, 1)
        elif part == "memory":
            long = repeated(data, 10, scratch / "long.csv")
            streamed = "predict", "drift", "evaluate"
            for command, name in ((c, name) for c in streamed for name in models):
                seconds, peak = run(*ours(command, name, long))
                print(f"{f'{command}, {name}':24}{seconds:8.2f} s{peak:17.2f} GB", flush=True)
            long.unlink()
        else:
            peer = {"pandas, LightGBM": ("-c", PREDICT, booster(folder), data, out)}
            compare(peer | {name: ours(part, name) for name in models}, turns)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="a folder in which tables and models are reused")
    given = parser.parse_args()
    if unknown := set(given.parts) - set(PARTS):
        parser.error(f"There is no part {unknown.pop()!r}.")
    # An installation compiles the package to bytecode, as the peer's is.
    compileall.compile_dir(Path(importlib.util.find_spec("glassfold").origin).parent, quiet=1)
    with tempfile.TemporaryDirectory() as scratch:
        (kept := given.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        main(given.parts or PARTS, given.rows, given.models, given.turns, kept, Path(scratch))
