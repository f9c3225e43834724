"""How long a user waits: whole commands with an empty cache, and one record from a warm model.

    python benchmarks/first_answers.py DATA_FOLDER [commands] [serving]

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


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def compared(calls, rounds, unit, scale):
    """They take turns, and the first is the peer."""
    turns = [[seconds(call) for call in calls.values()] for _ in range(rounds)]
    for i, name in enumerate(calls):
        own, ratios = [turn[i] for turn in turns], [turn[i] / turn[0] for turn in turns]
        middle, most = scale * statistics.median(own), scale * max(own)
        print(
            f"{name:22}{middle:7.2f} {unit}, {most:7.2f} at most{statistics.median(ratios):6.2f} ×"
        )


def commands(model, table, folder):
    compileall.compile_dir(Path(gf.__file__).parent, quiet=1)
    model.save(saved := folder / "model.gf")

    def process(*words):
        def run():
            cache = {"GLASSFOLD_CACHE": tempfile.mkdtemp(dir=folder)}
            done = subprocess.run(
                [sys.executable, *words], capture_output=True, env=os.environ | cache
            )
            assert done.returncode in (0, 1), done.stderr

        return run

    def command(name, *flags):
        return process("-m", "glassfold", name, saved, table, *flags)

    calls = {
        "import jax, pandas": process("-c", "import jax, pandas"),
        "predict": command("predict"),
    }
    calls["explain --row"] = command("explain", "--row", "1")
    calls["verify --row"] = command("verify", "--row", "1", "--vary", "MonthlyCharges=5")
    compared(calls, 7, "s", 1)


def serving(model, table, _):
    rows = pd.read_csv(table, na_values=" ").drop(columns="customerID")
    ys, words = rows.pop("Churn"), list(rows.select_dtypes(exclude="number"))
    columns = make_column_transformer((OrdinalEncoder(), words), remainder="passthrough")
    peer = make_pipeline(columns, HistGradientBoostingClassifier()).fit(rows, ys)
    frame, record = rows[:1], rows.iloc[0].to_dict()
    model.warm_up()
    calls = {
        "scikit-learn": lambda: peer.predict_proba(frame),
        "a data frame": lambda: model.predict(frame),
    }
    compared(calls | {"a dict": lambda: model.predict([record])}, 300, "ms", 1000)


if __name__ == "__main__":
    telco = Path(sys.argv[1]) / "tables" / "Telco-Customer-Churn.csv"
    trained, runs = gf.train(telco, "Churn"), {run.__name__: run for run in (commands, serving)}
    with tempfile.TemporaryDirectory() as scratch:
        for each in sys.argv[2:] or runs:
            runs[each](trained, telco, Path(scratch))
