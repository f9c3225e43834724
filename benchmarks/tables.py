"""Table networks beside boosting, all with default options and on the same rows.

    python benchmarks/tables.py DATA_FOLDER [--models NAME ...] [--tables NAME ...] [--keep FILE]

The error is 1 − AUC, 1 − accuracy for letters, or RMSE. The model "baseline" is glassfold's own
boosting baseline. `--untouched` takes the tables on which no default was chosen. These and the
peers are not installed with glassfold: pip install ISLP catboost lightgbm interpret-core
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import ensemble, metrics
from table_data import QUANTITIES, TABLES, UNTOUCHED, parts

OURS = "blend", "ensemble", "forest", "additive"
PEERS = "boosting", "lightgbm", "catboost", "ebm"


def ours(net, train, test, target, seed, is_quantity):
    """Through the command line, so the time has the start, the baselines and the saving in it."""

    def run(*arguments):
        command = [sys.executable, "-m", "glassfold", *map(str, arguments), "--json"]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

    with tempfile.TemporaryDirectory() as folder:
        rows, held, model = (Path(folder) / name for name in ("train.csv", "test.csv", "model.gf"))
        train.to_csv(rows, index=False)
        test.to_csv(held, index=False)
        options = ["--target", target, "--net", net, "--seed", seed, "--header"]
        start = time.perf_counter()
        report = run("train", rows, "--test", held, "--out", model, *options)
        seconds, found = time.perf_counter() - start, run("predict", model, held, "--header")
    rival = report["baselines"]["boosting"]
    if not is_quantity:
        error = 1 - rival["auc" if len(found["classes"]) == 2 else "accuracy"]
        chances = np.array(found["probabilities"])[:, np.argsort(found["classes"])]
        return chances, {"seconds": seconds, "baseline": error}
    covered = test[target].between(found["lower"], found["upper"]).mean()
    more = {"seconds": seconds, "baseline": rival["rmse"], "coverage": covered}
    return np.array(found["predictions"]), more


def peer(name, train, test, target, seed, is_quantity):
    xs, kind = pd.concat([train, test]).drop(columns=target), ("Classifier", "Regressor")
    words, kind = list(xs.select_dtypes(exclude="number")), kind[is_quantity]
    xs[words] = xs[words].fillna("missing").astype("category")
    if name == "catboost":
        import catboost

        quiet = {"verbose": False, "allow_writing_files": False, "thread_count": 1}
        model = getattr(catboost, f"CatBoost{kind}")(cat_features=words, random_seed=seed, **quiet)
    elif name == "lightgbm":
        import lightgbm

        xs = xs.set_axis([f"x{i}" for i in range(xs.shape[1])], axis=1)  # it refuses some names
        model = getattr(lightgbm, f"LGBM{kind}")(random_state=seed, verbose=-1, n_jobs=1)
    elif name == "ebm":
        from interpret import glassbox

        model = getattr(glassbox, f"ExplainableBoosting{kind}")(random_state=seed)
    else:
        model = getattr(ensemble, f"HistGradientBoosting{kind}")(random_state=seed)
    start = time.perf_counter()
    model.fit(xs.iloc[: len(train)], train[target])
    seconds, predict = time.perf_counter() - start, getattr(model, "predict_proba", model.predict)
    return predict(xs.iloc[len(train) :]), {"seconds": seconds}


def scores(truth, answers):
    if answers.ndim == 1:
        return {"error": metrics.root_mean_squared_error(truth, answers)}
    codes, chances = pd.factorize(truth, sort=True)[0], answers / answers.sum(1, keepdims=True)
    if answers.shape[1] == 2:
        right = metrics.roc_auc_score(codes, chances[:, 1])
    else:
        right = metrics.accuracy_score(codes, chances.argmax(1))
    return {"error": 1 - right, "log loss": metrics.log_loss(codes, chances)}


def summarise(runs):
    if "baseline" in runs:
        own = runs.dropna(subset="baseline").drop_duplicates(["table", "seed"])
        runs = pd.concat(
            [runs, own[["table", "seed"]].assign(model="baseline", error=own["baseline"])]
        )
    by_table = runs.groupby(["table", "model"], sort=False)
    for measure in ("error", "log loss"):
        if measure in runs:
            means = by_table[measure].mean().unstack().dropna(how="all")
            print(f"\nMean {measure}\n{means.to_string(float_format='{:.5g}'.format)}")
            for rival in means.columns.intersection(["boosting", "catboost", "ebm"]):
                ratios = means.div(means[rival], axis=0)
                ratios.loc["geometric mean"] = np.exp(np.log(ratios).mean())
                print(f"\nOver that of {rival}\n{ratios.round(3)}")
    if "coverage" in runs:
        print(f"\nCoverage\n{by_table['coverage'].mean().dropna().unstack().round(3)}")
    print(f"\nThe most seconds\n{by_table['seconds'].max().unstack().round()}")


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--models", nargs="*", default=OURS + PEERS)
    parser.add_argument("--tables", nargs="+", default=list(TABLES))
    parser.add_argument("--untouched", dest="tables", action="store_const", const=list(UNTOUCHED))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--keep", type=Path, help="A file of results, which are not run again.")
    given = parser.parse_args()
    kept = given.keep.read_text().splitlines() if given.keep and given.keep.exists() else []
    runs = [
        run
        for run in map(json.loads, kept)
        if run["seed"] in given.seeds and run["table"] in given.tables
    ]
    for seed in given.seeds:
        for table in given.tables:
            train, test, target = parts(given.folder, table, seed)
            for model in given.models:
                run = {"table": table, "model": model, "seed": seed}
                if any(run.items() <= earlier.items() for earlier in runs):
                    continue
                fit = ours if model in OURS else peer
                answers, more = fit(model, train, test, target, seed, table in QUANTITIES)
                runs.append(run | scores(test[target], answers) | more)
                print(runs[-1], file=sys.stderr, flush=True)
                if given.keep:
                    with given.keep.open("a") as file:
                        print(json.dumps(runs[-1]), file=file)
    summarise(pd.DataFrame(runs))


if __name__ == "__main__":
    main()
