"""The report's findings, on planted faults and on none; and the time of `report`.

python benchmarks/review.py DATA_FOLDER [planted] [clean] [size]
"""

import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from large_tables import measured
from table_data import QUANTITIES, TABLES, parts

import glassfold as gf
from glassfold.review.validation.audit import DataChecks
from glassfold.review.validation.profile import target_feature

# By table: the column that is shifted, and the slice whose labels get noise.
FAULTS = {
    "telco": ("MonthlyCharges", "PaymentMethod", "== 'Mailed check'"),
    "taiwan": ("LIMIT_BAL", "AGE", "> 49"),
    "california": ("housing_median_age", "population", "> 2500"),
}


def noisy(ys, is_quantity, share, random):
    """For so many rows, another class; or the value of another row."""
    other = (
        random.permutation(ys)
        if is_quantity
        else ys.map(dict(zip(own := ys.unique(), own[::-1], strict=True)))
    )
    return ys.mask(random.random(len(ys)) < share, other)


def with_faults(name, train, test, target):
    """Each fault's kind and column, the two parts that have it, and the options of training."""
    (shifted, sliced, condition), random = FAULTS[name], np.random.default_rng(0)
    is_quantity, both = name in QUANTITIES, pd.concat([train, test], ignore_index=True)
    ys = both[target]

    def split(rows):
        return rows[: len(train)], rows[len(train) :]

    yield "leakage", "status", *split(both.assign(status=noisy(ys, is_quantity, 0.03, random))), {}
    yield (
        "overlap",
        None,
        train,
        pd.concat([test, train.sample(len(test) // 20, random_state=0)]),
        {},
    )
    moved = test.assign(**{shifted: test[shifted] + train[shifted].std() / 2})
    yield "drift", shifted, train, moved, {}
    share = 0.4 * both.eval(f"{sliced} {condition}")
    yield (
        "weak_slice",
        sliced,
        *split(both.assign(**{target: noisy(ys, is_quantity, share, random)})),
        {},
    )
    is_high = ys > ys.median() if is_quantity else ys == ys.max()
    group = np.where(random.random(len(ys)) < 0.3 + 0.3 * is_high, "a", "b")
    yield "disparity", "group", *split(both.assign(group=group)), {"protected": "group"}


def planted(data, folder):
    for name in FAULTS:
        train, test, target = parts(data, name, 0)
        for kind, column, learnt, scored, options in with_faults(name, train, test, target):
            model = gf.train(learnt, target, test=scored, net="forest", **options)
            found = model.report(scored, folder / "report.html", no_rows=True).findings
            own = [f for f in found if f["kind"] == kind and (not column or column in f["columns"])]
            others = {f["kind"] for f in found} & {"leakage", "overlap", "drift"} - {kind}
            print(
                f"== {name}, {kind}: {own[0]['message'] if own else 'MISSED'} {others or ''}",
                flush=True,
            )


def clean(data, _, seeds=10):
    """These checks do not depend on the network, so it is hardly trained."""
    alarms = 0
    for name in TABLES:
        *frames, target = parts(data, name, 0)
        rows = pd.concat(frames).drop_duplicates()
        for seed in range(seeds):
            model = gf.train(rows, target, net=gf.identity(), epochs=1, seed=seed)
            task, read = model._task, model._task.read(rows)
            test = task.examples(read)
            test = test.at(np.flatnonzero(np.isin(test.keys, model._origin.set_aside)))
            given = task.features(test, read), target_feature(task, test)
            found = DataChecks.of(task, model._profile(), *given).findings(target, "the test rows")
            said = [own.message for own in found] + [n for n in model.notes if "repeat a row" in n]
            alarms += bool(said)
            print(name, seed, said, flush=True)
    print(f"== {alarms} of {seeds * len(TABLES)} runs report leakage, overlap or drift")


def size(data, folder):
    train, test, target = parts(data, "adult", 0)
    model, file, page = folder / "adult.gf", folder / "rows.csv", folder / "report.html"
    gf.train(train, target, test=test, protected=["8", "9"], increasing="4").save(model)
    test.to_csv(file, index=False)
    seconds, _ = measured("-m", "glassfold", "report", model, file, "--out", page)
    print(f"== report: {seconds:.0f} s, a page of {page.stat().st_size / 1e6:.2f} MB")


if __name__ == "__main__":
    warnings.simplefilter("ignore", gf.GlassfoldWarning)
    runs = {run.__name__: run for run in (planted, clean, size)}
    with tempfile.TemporaryDirectory() as scratch:
        for each in sys.argv[2:] or runs:
            runs[each](Path(sys.argv[1]), Path(scratch))
