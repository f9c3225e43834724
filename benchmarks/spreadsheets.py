"""How far a calculation from the table of shapes alone is from `predict`, and what pairs are worth.

python benchmarks/spreadsheets.py DATA_FOLDER [TABLE ...]
"""

import runpy
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
from table_data import parts

import glassfold as gf

Sheet = runpy.run_path(str(Path(__file__).parents[1] / "tests" / "by_hand.py"))["Sheet"]
ROWS = 500


def spoilt(rows):
    """The rows with a tenth of their cells blank, and a tenth unseen or far out of range."""
    random, rows = np.random.default_rng(0), rows.copy()
    for name, column in rows.items():
        is_number, draws = column.dtype.kind in "if", random.random(len(rows))
        odd = column * random.normal(0, 100, len(rows)) if is_number else "never seen"
        rows[name] = column.astype(float if is_number else object).mask(draws < 0.2, odd)
        rows[name] = rows[name].mask(draws < 0.1)
    return rows


def gap(model, rows, path):
    """The largest gap in a probability or a quantity, and how many decisions differ."""
    ours, theirs = Sheet(path).predict(rows), model.predict(rows).to_frame().reset_index(drop=True)
    changed = (
        sum(ours.pop("prediction") != theirs.prediction.astype(str)) if ours.shape[1] > 1 else 0
    )
    return np.abs(ours - theirs[ours.columns]).max(axis=None), changed


def main(folder, *names):
    print("| Table | `--pairs` | Score | Rows of the CSV | Largest gap | Decisions that differ |")
    for name in names or ("german", "taiwan", "california"):
        train, test, target = parts(folder, name, 0)
        rows = test.drop(columns=target).sample(ROWS, replace=True, random_state=0)
        for pairs in (None, 0):
            model = gf.train(train, target, test=test, net="additive", pairs=pairs)
            with tempfile.TemporaryDirectory() as scratch:
                size = len(model.tabulate(path := Path(scratch, "shapes.csv")))
                gaps, changed = zip(
                    *(gap(model, r, path) for r in (rows, spoilt(rows))), strict=True
                )
            score = model.evaluation.metrics.get("auc") or model.evaluation.metrics["rmse"]
            print(
                f"| {name} | {pairs} | {score:.5g} | {size:,} | {max(gaps):.2g} | {sum(changed)} |"
            )


if __name__ == "__main__":
    warnings.simplefilter("ignore", gf.GlassfoldWarning)
    main(*sys.argv[1:])
