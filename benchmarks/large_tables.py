"""Time and memory on made-up tables that are large, each beside scikit-learn's boosting.

    python benchmarks/large_tables.py [rows] [categories] [report]

Each figure is that of a whole command, which reads the same CSV file.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

PEER = """
import sys, pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
rows = pd.read_csv(sys.argv[1]).sample(frac=0.8, random_state=0)
rows = rows.astype(dict.fromkeys(rows.select_dtypes(exclude="number"), "category"))
HistGradientBoostingClassifier().fit(rows.drop(columns="y"), rows["y"])
"""


def long_table(rows):
    """24 numbers with all their digits, and 6 categories."""
    random = np.random.default_rng(0)
    x = random.normal(size=(rows, 24))
    odds = x[:, 0] * x[:, 1] + np.sin(2 * x[:, 2]) + np.abs(x[:, 3]) + 0.3 * x[:, 4:12].sum(1) - 0.8
    table = pd.DataFrame(x).add_prefix("x")
    for n in range(6):
        codes = random.integers(5 + 10 * n, size=rows)
        table[f"c{n}"], odds = (
            np.char.add("v", codes.astype(str)),
            odds + 0.4 * np.sin(3 * codes + n),
        )
    return table.assign(y=1 * (odds + 0.7 * random.logistic(size=rows) > 0))


def table_of_categories(rows=20_000, columns=50, values=200):
    """The first five columns matter ten times as much as the others."""
    random = np.random.default_rng(0)
    codes, effects = (
        random.integers(values, size=(rows, columns)),
        random.normal(size=(values, columns)),
    )
    odds = np.take_along_axis(effects, codes, 0) @ np.where(np.arange(columns) < 5, 1, 0.1)
    table = pd.DataFrame(np.char.add("v", codes.astype(str))).add_prefix("c")
    return table.assign(y=1 * (odds + random.logistic(size=rows) > 0))


def measured(*arguments, **options):
    """The seconds and the most gigabytes of a Python command. `options` go to `Popen`."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], **options)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments} failed.")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9


def training(data, model):
    own = measured("-m", "glassfold", "train", data, "--target", "y", "--out", model)
    peer = measured("-c", PEER, data)
    for what, mine, theirs in zip(("seconds", "GB"), own, peer, strict=True):
        print(
            f"{what}: {mine:.2f}, and {theirs:.2f} for boosting: {mine / theirs:.1f} times",
            flush=True,
        )


def report(data, model):
    measured("-m", "glassfold", "train", data, "--target", "y", "--out", model, "--epochs", 1)
    page = data.with_name("report.html")
    seconds, peak = measured("-m", "glassfold", "report", model, data, "--out", page)
    print(f"report: {seconds:.0f} seconds, {peak:.2f} GB", flush=True)


BENCHMARKS = {
    "rows": (lambda: long_table(1_000_000), training),
    "categories": (table_of_categories, training),
    "report": (lambda: long_table(1_000_000), report),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or BENCHMARKS:
        with tempfile.TemporaryDirectory() as folder:
            table, run = BENCHMARKS[name]
            print(f"\n{name}", flush=True)
            # In a process of its own, since a child's peak memory starts at its parent's size.
            if not (child := os.fork()):
                table().to_csv(Path(folder) / "table.csv", index=False)
                os._exit(0)
            os.waitpid(child, 0)
            run(Path(folder) / "table.csv", Path(folder) / "model.gf")
