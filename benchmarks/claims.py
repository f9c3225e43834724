"""Trains and repairs models so that they keep claims, and tries to break the claims by `predict`.

    python benchmarks/claims.py DATA_FOLDER [--tables NAME ...] [--models blend lightgbm ...]

A network's name is trained with and without the claims. `lightgbm` is imported and then repaired
on its training rows. Scores are on the test rows. Times are of the calls from Python, and each
training starts a process of its own, so that it compiles all that it needs.
"""

import argparse
import multiprocessing
import re
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
from table_data import QUANTITIES, parts

import glassfold as gf

# The columns of Adult have no names: 0 is age, 4 years of education, 8 race, 9 sex, 10 capital gain
# and 12 hours a week. German credit's class 2 is a default.
CLAIMS = {
    "taiwan": [
        {"always": 1, "where": ["PAY_0>=2", "PAY_2>=2"]},
        {"increasing": "PAY_0", "where": ["PAY_0>=0"]},
        {"decreasing": "LIMIT_BAL"},
        {"ignores": ["SEX"]},
        {"ignores": ["AGE", "MARRIAGE"], "within": 0.1},
        {"range": "0.01:0.95"},
    ],
    "german": [
        {"always": 2, "where": ["months_loan_duration>=48", "amount>10000"]},
        {"increasing": "months_loan_duration"},
        {"increasing": "installment_rate"},
        {"ignores": ["personal_status"]},
        {"ignores": ["age", "foreign_worker"], "within": 0.2},
        {"range": ":0.5", "where": ["checking_balance=unknown", "amount<2000"]},
    ],
    "adult": [
        {"always": "<=50K", "where": ["0<=20", "10<1000"]},
        {"increasing": "4"},
        {"increasing": "12", "where": ["12<=50"]},
        {"ignores": ["8"]},
        {"ignores": ["9"], "within": 0.15},
        {"range": "0.3:", "where": ["10>=10000", "0>=25"]},
    ],
    "california": [
        {"range": "14999:500001"},
        {"range": "200000:", "where": ["median_income>=9"]},
        {"increasing": "median_income"},
        {"decreasing": "population", "where": ["ocean_proximity=INLAND"]},
        {"ignores": ["total_bedrooms"], "within": 60000},
    ],
}
ROWS, ROUNDS = 20_000, 5  # for each claim


def inside(rows, claim):
    meets = np.ones(len(rows), bool)
    for condition in claim.get("where", []):
        column, sign, value = re.split("(>=|<=|<|>|=)", condition, maxsplit=1)
        is_text = sign == "="
        meets &= rows[column].eq(value) if is_text else pd.eval(f"rows[column] {sign} {value}")
    return np.asarray(meets)


def mutated(rows, data, random, share):
    """Replace some cells by those of other rows, or by any number in their column's range."""
    rows = rows.reset_index(drop=True)
    for name, column in data.items():
        values = column.to_numpy()[random.integers(len(data), size=len(rows))]
        if column.dtype.kind in "if":
            anywhere = random.uniform(column.min(), column.max(), len(rows))
            anywhere = anywhere.round() if np.all(column.dropna() % 1 == 0) else anywhere
            values = np.where(random.random(len(rows)) < 0.3, anywhere, values)
        rows[name] = np.where(random.random(len(rows)) < share, values, rows[name])
    return rows


def margins(model, claim, rows, others):
    """How far each row, or pair of rows, is from breaking the claim. Below 0, it breaks it."""

    def predict(frame):
        predictions = model.predict(frame)
        chances = predictions.to_dict().get("probabilities")
        return np.array(predictions), np.array(chances)[:, 1] if chances else np.array(predictions)

    answers, ys = predict(rows)
    if "always" in claim:
        return np.where(answers == claim["always"], abs(ys - 0.5), -1)
    if "range" in claim:
        low, high = claim["range"].split(":")
        return np.minimum(ys - float(low or "-inf"), float(high or "inf") - ys)
    other_answers, other_ys = predict(others)
    if "ignores" in claim:
        if "within" in claim:
            return claim["within"] - abs(ys - other_ys)
        return np.where(answers == other_answers, abs(ys - 0.5), -1)
    sign, (column,) = (1 if "increasing" in claim else -1), free_columns(claim)
    rises = sign * np.sign(others[column] - rows[column]).fillna(0).to_numpy() * (other_ys - ys)
    return rises + 1e-6 * abs(ys)  # an order is proved for exact arithmetic


def free_columns(claim):
    return claim.get("ignores") or [
        claim[key] for key in ("increasing", "decreasing") if key in claim
    ]


def breaches(model, claim, data, random):
    """Count the rows that break a claim. Each round starts from the last one's nearest misses."""
    starts, broken, free = data[inside(data, claim)], 0, free_columns(claim)
    for _ in range(ROUNDS):
        rows = mutated(
            starts.sample(4 * ROWS, replace=True, random_state=random), data, random, 0.2
        )
        others = rows.assign(**mutated(rows[free], data[free], random, 1.0))
        kept = np.flatnonzero(inside(rows, claim) & inside(others, claim))[:ROWS]
        each = margins(model, claim, rows.iloc[kept], others.iloc[kept])
        starts, broken = rows.iloc[kept[np.argsort(each)[:500]]], broken + int(np.sum(each < 0))
    return broken


def timed(call, *given, **options):
    start = time.perf_counter()
    return call(*given, **options), time.perf_counter() - start


def train(path, *given, **options):
    warnings.simplefilter("ignore", gf.GlassfoldWarning)
    model, seconds = timed(gf.train, *given, **options)
    model.save(path)
    return seconds


def trained_apart(*given, **options):
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        seconds = pool.submit(train, path := Path(folder, "m.gf"), *given, **options).result()
        return gf.Model.load(path), seconds


def imported_lightgbm(name, rows, target):
    import lightgbm

    kind = lightgbm.LGBMRegressor if name in QUANTITIES else lightgbm.LGBMClassifier
    xs = rows.drop(columns=target)
    xs = xs.astype(dict.fromkeys(xs.select_dtypes(exclude="number"), "category"))
    return gf.import_model(kind(verbose=-1).fit(xs, rows[target]), rows, target)


def main(folder, tables, models):
    warnings.simplefilter("ignore", gf.GlassfoldWarning)
    print("| Table | Model | Slowest proof, s | Broken | Score without, with | Time |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name in tables:
        rows, test, target = parts(folder, name, 0)
        claims = [{"name": f"claim {i}", **claim} for i, claim in enumerate(CLAIMS[name], 1)]
        for net in models:
            if net == "lightgbm":
                plain = imported_lightgbm(name, rows, target)
                model, seconds = timed(plain.repair, rows, claims=claims)
                took = f"{seconds:.0f} s; {plain.compare(model, test).changed:.1%} changed"
            else:
                plain, usual = trained_apart(rows, target, test=test, net=net)
                model, seconds = trained_apart(rows, target, test=test, net=net, claims=claims)
                took = f"{seconds / usual:.2f} times"
            proofs = [timed(model.verify, claims=[claim]) for claim in claims]
            verdicts = {proof.verdict for proof, _ in proofs} - {"proved"}
            slowest = " ".join([f"{max(seconds for _, seconds in proofs):.1f}", *verdicts])
            data, random = rows.drop(columns=target), np.random.default_rng(0)
            broken = sum(breaches(model, claim, data, random) for claim in claims)
            scores = (next(iter(each.evaluate(test).metrics.values())) for each in (plain, model))
            both = ", ".join(f"{score:,.{4 * (score < 1)}f}" for score in scores)
            print(f"| {name} | {net} | {slowest} | {broken} | {both} | {took} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--tables", nargs="+", default=list(CLAIMS))
    parser.add_argument("--models", nargs="+", default=["blend", "additive", "forest", "lightgbm"])
    main(*vars(parser.parse_args()).values())
