"""Times exact Shapley values of XGBoost models on Adult, against Woodelf and XGBoost's own.

    python benchmarks/shapley.py ../shared/data [--cache FOLDER] [--sizes 100x4 1000x8]

It needs xgboost and woodelf-explainer. 10,000 rows are explained, with all 32,561 as the
background. XGBoost's own values take no background, so they are timed but not compared. Each
library has a process of its own with all the cores, and reading the model is not timed.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
from table_data import parts


def glassfold(path, rows, background):
    import glassfold as gf

    net, xs, others = gf.from_forest(path), rows.to_numpy(), background.to_numpy()
    return lambda: gf.explain(net, xs, "shapley", batch=True, background=others).scores


def woodelf(path, rows, background):
    import xgboost
    from woodelf import WoodelfExplainer

    explainer = WoodelfExplainer(xgboost.Booster(model_file=path), background)
    return lambda: explainer.shap_values(rows, verbose=False)


def own(path, rows, background):
    import xgboost

    booster, matrix = xgboost.Booster(model_file=path), xgboost.DMatrix(rows)
    return lambda: booster.predict(matrix, pred_contribs=True)


def timed(prepare, *given):
    """The values, the least seconds of up to five runs, and the process's peak memory in GB."""
    run, seconds = prepare(*given), []
    while len(seconds) < 5 and sum(seconds) < 5:
        start = time.perf_counter()
        values = run()
        seconds.append(time.perf_counter() - start)
    return np.asarray(values), min(seconds), resource.getrusage(0).ru_maxrss / 2**20


def train(path, frame, ys, trees, depth):
    import xgboost

    options = {"objective": "binary:logistic", "max_depth": depth, "eta": 0.1}
    xgboost.train(options, xgboost.DMatrix(frame, ys), trees).save_model(path)


def apart(function, *given):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *given).result()


def main(data, cache, sizes, rows):
    frame, _, target = parts(data, "adult", 0)
    ys = frame.pop(target) == ">50K"
    for name in frame.select_dtypes(exclude="number"):
        frame[name] = pd.Categorical(frame[name]).codes
        frame[name] = frame[name].where(frame[name] >= 0)
    frame = frame.astype(np.float32).add_prefix("x")
    print("| Trees × depth | glassfold, s | Woodelf | XGBoost | Largest difference | Peak, GB |")
    print("| --- | --- | --- | --- | --- | --- |")
    for size in sizes:
        if not (path := Path(cache) / f"adult-{size}.json").exists():
            apart(train, path, frame, ys, *map(int, size.split("x")))
        ours, *peers = (
            apart(timed, p, path, frame[:rows], frame) for p in (glassfold, woodelf, own)
        )
        times = " | ".join(f"{peer[1] / ours[1]:.1f} times as long" for peer in peers)
        gap = abs(ours[0] - peers[0][0]).max()
        print(
            f"| {size.replace('x', ' × ')} | {ours[1]:.2f} | {times} | {gap:.1e} | {ours[2]:.2f} |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("--cache", help="a folder in which to keep the trained models")
    parser.add_argument("--sizes", nargs="+", default=["100x4", "100x6", "300x6", "1000x8"])
    parser.add_argument("--rows", type=int, default=10_000)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        Path(given.cache or folder).mkdir(parents=True, exist_ok=True)
        main(given.data, given.cache or folder, given.sizes, given.rows)
