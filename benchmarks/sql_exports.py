"""How long the exported SQL takes in each engine, and how far it is from `predict`.

python benchmarks/sql_exports.py [--rows 100000] [--keep FOLDER]
"""

import argparse
import runpy
import tempfile
import time
import warnings
from pathlib import Path

import pandas as pd
from production import model, table

import glassfold as gf

connected = runpy.run_path(str(Path(__file__).parents[1] / "tests" / "sql_engines.py"))["connected"]


def main(count, folder, scratch):
    rows = pd.read_csv(table(folder, count))
    models = {name: gf.Model.load(model(folder, name)) for name in ("additive", "lightgbm")}
    with warnings.catch_warnings(action="ignore"):
        expected = {name: each.predict(rows).to_frame() for name, each in models.items()}
    for dialect in "postgres", "duckdb", "sqlite":
        with connected(dialect) as engine:
            engine.load(rows)
            for name, each in models.items():
                each.export(path := scratch / "model.sql", dialect=dialect)
                started = time.perf_counter()
                answers = engine.answers(path.read_text("utf-8"))
                seconds, theirs = time.perf_counter() - started, expected[name]
                print(
                    f"{name} in {dialect}: {path.stat().st_size / 1e6:.1f} MB, {seconds:.1f} s, "
                    f"{sum(answers.prediction != theirs.prediction)} other decisions, "
                    f"{abs(answers['p(1)'] - theirs['p(1)']).max(skipna=False):.1e} at most"
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--keep", type=Path, help="a folder for the table and the models")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (kept := given.keep or Path(scratch)).mkdir(exist_ok=True)
        main(given.rows, kept, Path(scratch))
