"""How long a user waits: whole commands with an empty cache, and one record from a warm model.

    python benchmarks/first_answers.py DATA_FOLDER [commands] [serving] [demo]

The package is first compiled to bytecode, as an installation does.
"""

import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder

import glassfold as gf


def seconds(call, repeats=1):
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def compared(calls, rounds, unit, scale, repeats=1):
    """They take turns, and the first is the peer. A turn's time is the mean of `repeats` calls."""
    turns = [[seconds(call, repeats) for call in calls.values()] for _ in range(rounds)]
    for i, name in enumerate(calls):
        own, ratios = [turn[i] for turn in turns], [turn[i] / turn[0] for turn in turns]
        middle, most = scale * statistics.median(own), scale * max(own)
        print(
            f"{name:22}{middle:7.2f} {unit}, {most:7.2f} at most{statistics.median(ratios):7.3f} ×"
        )


def process(folder, *words):
    """With an empty cache."""
    cache = {"GLASSFOLD_CACHE": tempfile.mkdtemp(dir=folder)}
    done = subprocess.run([sys.executable, *words], capture_output=True, env=os.environ | cache)
    assert done.returncode in (0, 1, 3), done.stderr
    return done.stdout


def command(folder, *words):
    return lambda: process(folder, "-m", "glassfold", *words)


def telco(data):
    return data / "tables" / "Telco-Customer-Churn.csv"


def commands(data, folder):
    gf.train(table := telco(data), "Churn").save(model := folder / "model.gf")
    one = model, table, "--row", "1"
    calls = {
        "import jax, pandas": lambda: process(folder, "-c", "import jax, pandas"),
        "predict": command(folder, "predict", model, table),
        "explain --row": command(folder, "explain", *one),
        "verify --row": command(folder, "verify", *one, "--vary", "MonthlyCharges=5"),
    }
    compared(calls, 7, "s", 1)


def demo(_, folder):
    calls = {"import jax, pandas": lambda: process(folder, "-c", "import jax, pandas")}
    compared(calls | {"demo": command(folder, "demo", "--out", folder / "demo")}, 3, "s", 1)


def serving(data, _):
    model = gf.train(table := telco(data), "Churn")
    rows = pd.read_csv(table, na_values=" ").drop(columns="customerID")
    ys, words = rows.pop("Churn"), list(rows.select_dtypes(exclude="number"))
    columns = make_column_transformer((OrdinalEncoder(), words), remainder="passthrough")
    peer = make_pipeline(columns, HistGradientBoostingClassifier()).fit(rows, ys)
    frame, record = rows[:1], rows.iloc[0].to_dict()
    records = rows[:1000].to_dict("records")
    model.warm_up(reasons=4)
    calls = {
        "scikit-learn": lambda: peer.predict_proba(frame),
        "a dict": lambda: model.predict([record])[0],
        "a data frame": lambda: model.predict(frame)[0],
        "a dict, to JSON's keys": lambda: model.predict([record]).to_dict(),
        "the same with reasons": lambda: model.predict([record], reasons=4).to_dict(),
    }
    compared(calls, 30, "ms", 1000, repeats=20)
    calls = {
        "scikit-learn, 1,000": lambda: peer.predict_proba(pd.DataFrame(records)),
        "1,000 dicts": lambda: model.predict(records).to_dict(),
    }
    compared(calls, 10, "ms", 1000, repeats=3)


if __name__ == "__main__":
    compileall.compile_dir(Path(gf.__file__).parent, quiet=1)
    runs = {run.__name__: run for run in (commands, serving, demo)}
    with tempfile.TemporaryDirectory() as scratch:
        for each in sys.argv[2:] or runs:
            runs[each](Path(sys.argv[1]), Path(scratch))
