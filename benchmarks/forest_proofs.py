"""Proofs about XGBoost's models, beside Veritas, CP-SAT and HiGHS, and proved explanations.

    python benchmarks/forest_proofs.py DATA_FOLDER [peers] [trained] [rows] [--models N ...]

Each solver gets one core and 20 s for a question. Our time is that of the whole `gf.verify` call.
The peers are not installed with glassfold: pip install xgboost dtai-veritas ortools
"""

import argparse
import json
import multiprocessing
import os
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pandas as pd
from forest_peers import Question, cp_sat, highs, splits_of, veritas
from table_data import QUANTITIES, parts

SECONDS, TOLERANCE = 20, 0.01
MODELS = [("adult", 100, 4), ("adult", 100, 6), ("adult", 300, 6)]
MODELS += [("taiwan", 100, 4), ("taiwan", 500, 4), ("california", 200, 5)]
# By table: a column that is trained to be increasing, one that is not, and two for their effects.
COLUMNS = {
    "adult": ("4", "12", "9", "0"),
    "taiwan": ("PAY_0", "AGE", "SEX", "LIMIT_BAL"),
    "california": ("median_income", "total_rooms", "ocean_proximity", "housing_median_age"),
}
PEERS = {"Veritas": veritas, "CP-SAT": cp_sat, "HiGHS": highs}


def fitted(xs, ys, table, trees, depth, **options):
    import xgboost

    kind = xgboost.XGBRegressor if table in QUANTITIES else xgboost.XGBClassifier
    ys = ys / ys.std() if table in QUANTITIES else pd.factorize(ys, sort=True)[0]
    order = {COLUMNS[table][0]: 1}
    model = kind(n_estimators=trees, max_depth=depth, learning_rate=0.1, monotone_constraints=order)
    return model.set_params(n_jobs=1, **options).fit(xs, ys)


def as_numbers(folder, table):
    """The rows with categories as codes and no blanks, which is all that Veritas takes."""
    train, _, target = parts(folder, table, 0)
    xs = train.drop(columns=target)
    words = {
        name: pd.factorize(xs[name], sort=True)[0] for name in xs.select_dtypes(exclude="number")
    }
    return xs.assign(**words).astype(float).fillna(-1), train[target]


def nested(model, names, sign=1, renamed=None):
    """The trees as the peers take them, times a sign and perhaps with one feature renamed."""

    def tree(node):
        if "leaf" in node:
            return sign * node["leaf"]
        feature, children = names.index(node["split"]), {c["nodeid"]: c for c in node["children"]}
        cut = float(np.float32(node["split_condition"]))
        sides = (tree(children[node[side]]) for side in ("yes", "no"))
        return len(names) if feature == renamed else feature, cut, *sides

    return [tree(json.loads(text)) for text in model.get_booster().get_dump(dump_format="json")]


def ours(model, xs, kind, column):
    import glassfold as gf

    net = gf.from_forest(model)
    # Past every threshold, since the peers' inputs have no limits.
    box = gf.box(xs.min().to_numpy() - 1, xs.max().to_numpy() + 1)
    gf.verify(gf.from_forest(model.get_booster()[:2]), box, gf.in_range())  # for the imports
    claims = {"order": gf.increasing, "effect": lambda column: gf.ignores(column, np.inf)}
    claim, start = claims[kind](column) if kind in claims else gf.in_range(), time.perf_counter()
    result = gf.verify(net, box, claim, timeout=SECONDS)
    seconds = time.perf_counter() - start
    if kind == "order":
        ends = {"proved": (0, 0), "refuted": (1, np.inf)}.get(result.verdict, (0, np.inf))
        return *ends, seconds
    widths = (np.ptp(ends) for ends in (result.found_range, result.proved_range))
    return *(result.least_epsilon if kind == "effect" else widths), seconds


def theirs(peer, model, names, kind, column, gap):
    if kind == "range":
        first = peer(Question(nested(model, names), SECONDS / 2, gap))
        second = peer(Question(nested(model, names, -1), SECONDS - first[2], gap))
        return np.add(first, second)
    both = nested(model, names) + nested(model, names, -1, column)
    trees = [t for t in both if any(f in (column, len(names)) for f, _ in splits_of(t))]
    is_order = kind == "order"
    return peer(
        Question(
            trees, SECONDS, np.inf if is_order else gap, (column, len(names)) * is_order or None
        )
    )


def one_core(cores):
    os.sched_setaffinity(0, {cores.get()})


def against_peers(given):
    context = multiprocessing.get_context("spawn")
    cores = context.Queue()
    allowed, questions = os.sched_getaffinity(0), []
    for table, trees, depth in (MODELS[i] for i in given.models):
        xs, ys = as_numbers(given.folder, table)
        model, columns = fitted(xs, ys, table, trees, depth), COLUMNS[table]
        kinds = [("range", None), *zip(["order"] * 2 + ["effect"] * 2, columns, strict=True)]
        for kind, column in kinds:
            place = None if column is None else list(xs).index(column)
            name = f"{table} {trees}×{depth}, {kind} {column or ''}"
            questions.append((name, model, xs.describe().loc[["min", "max"]], kind, place))

    def pool():
        for core in allowed:
            cores.put(core)
        return ProcessPoolExecutor(len(allowed), context, one_core, (cores,))

    # In processes of their own, since OR-Tools and ONNX need different versions of protobuf.
    with pool() as workers:
        mine = [*workers.map(ours, *[*zip(*questions, strict=True)][1:])]
    with pool() as workers:
        asked = [
            {
                name: workers.submit(theirs, peer, model, list(xs), kind, column, TOLERANCE * found)
                for name, peer in PEERS.items()
                if name in given.peers
            }
            for (_, model, xs, kind, column), (found, *_) in zip(questions, mine, strict=True)
        ]
        runs = []
        for (name, *_, kind, _), answer, others in zip(questions, mine, asked, strict=True):
            answers = {"glassfold": answer} | {peer: job.result() for peer, job in others.items()}
            for solver, (found, bound, seconds) in answers.items():
                slack = 1 + TOLERANCE * (2 if kind == "range" else 1) * 1.05
                is_decided = found > 0 or bound <= 0 if kind == "order" else bound <= slack * found
                runs.append((name, solver, found, bound, seconds, is_decided))
                print(f"{name}: {solver} {found:.4g} to {bound:.4g} in {seconds:.3f} s", flush=True)
    summarise(
        pd.DataFrame(runs, columns=["question", "solver", "found", "bound", "seconds", "decided"])
    )


def summarise(runs):
    print(f"\nDecided, of {runs.question.nunique()}\n{runs.groupby('solver').decided.sum()}")
    runs = runs.assign(seconds=runs.seconds.where(runs.decided, SECONDS))
    seconds, bounds, decided = (
        runs.pivot(index="question", columns="solver", values=name)
        for name in ("seconds", "bound", "decided")
    )
    peers, some = seconds.columns.drop("glassfold"), decided.any(axis=1)
    print(f"Decided by the best peer for each question: {decided[peers].any(axis=1).sum()}")
    ratios = seconds[peers].assign(best=seconds[peers].min(axis=1)).div(seconds.glassfold, axis=0)
    print(f"\nMedian time over ours, where any decides; no answer counts as {SECONDS} s")
    print(ratios[some].median().round(1))
    print(ratios[some].groupby(lambda name: name.split()[2]).median().round(1))
    print(f"\nBounds where none decides\n{bounds[~some].round(3)}")


def imported(folder, table, trees, depth):
    import glassfold as gf

    train, test, target = parts(folder, table, 0)
    words = list(train.drop(columns=target).select_dtypes(exclude="number"))
    kinds = {name: train[name].astype("category").dtype for name in words}
    xs, labels = train.drop(columns=target).astype(kinds), pd.factorize(train[target], sort=True)[0]
    source = fitted(xs, train[target], table, trees, depth, enable_categorical=True)
    ys = train[target] / train[target].std() if table in QUANTITIES else labels
    model = gf.import_model(source, xs.assign(y=ys), "y")
    return (
        model,
        lambda rows: source.predict(
            rows[list(xs)].astype(
                xs.dtypes.to_dict() | dict.fromkeys(xs.select_dtypes("number"), float)
            )
        ),
        test[list(xs)],
    )


def trained_order(given):
    for table in COLUMNS:
        model, *_ = imported(given.folder, table, 500, 6)
        start = time.perf_counter()
        verdict = model.verify(increasing=COLUMNS[table][0]).verdict
        print(f"{table} 500×6, a trained order: {verdict} in {time.perf_counter() - start:.2f} s")


def explain_rows(given):
    for table in given.tables:
        (model, source, rows), runs = imported(given.folder, table, 300, 6), []
        for row in (rows.iloc[[i]] for i in range(given.rows)):
            (before,), is_quantity = source(row), table in QUANTITIES
            start, to = time.perf_counter(), (before + 0.5, None) if is_quantity else None
            change = model.explain(row, row=1, counterfactual=True, to=to)
            middle = time.perf_counter()
            reason = model.explain(row, row=1, sufficient=True, within=1.0 if is_quantity else None)
            run = {"seconds": middle - start, "sufficient": time.perf_counter() - middle}
            run |= {"minimal": reason.minimal, "impossible": change.impossible}
            if change.counterfactual is not None:
                (after,) = source(pd.DataFrame([change.counterfactual]))
                run["confirmed"] = after >= to[0] if to else after != before
                run["share"] = change.least_distance / change.distance
            runs.append(run)
        runs = pd.DataFrame(runs).astype(float)
        print(
            f"{table} 300×6, {len(runs)} rows: {runs.confirmed.sum():.0f} of "
            f"{runs.confirmed.count()} counterfactuals confirmed, and {runs.impossible.sum():.0f} "
            f"proved impossible; median {runs.seconds.median():.2f} s; "
            f"{((runs.share >= 0.95) | (runs.impossible > 0)).mean():.0%} within 5%. Sufficient "
            f"reasons: median {runs.sufficient.median():.2f} s, "
            f"most {runs.sufficient.max():.2f} s; {runs.minimal.mean():.0%} minimal.",
            flush=True,
        )


PARTS = {"peers": against_peers, "trained": trained_order, "rows": explain_rows}


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder")
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--models", nargs="+", type=int, default=range(len(MODELS)))
    parser.add_argument("--peers", nargs="+", default=list(PEERS))
    parser.add_argument("--tables", nargs="+", default=list(COLUMNS))
    parser.add_argument("--rows", type=int, default=50)
    given = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    for part in given.parts:
        PARTS[part](given)


if __name__ == "__main__":
    main()
