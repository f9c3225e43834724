"""Guarantees, counterfactuals and sufficient reasons on four tables, for the three networks.

    python benchmarks/guarantees.py DATA_FOLDER MODEL_FOLDER [--parts NAME ...] [--nets NAME ...]
        [--tables NAME ...] [--rows N] [--seconds S] [--completions N] [--dice]

Models are trained into MODEL_FOLDER if they are not there. `--seconds` is the time for each row's
explanation, and times are of the Python call. `--completions` is how many rows are tried against
each sufficient reason. `--dice` needs a peer: pip install dice-ml
"""

import argparse
import contextlib
import io
import time
import warnings
from dataclasses import replace

import jax
import numpy as np
import pandas as pd
from guarantee_models import NETS, TABLES, model, rows
from scipy.special import logit
from sklearn.metrics import roc_auc_score, root_mean_squared_error

import glassfold as gf

FIXED = {"german": ["age", "personal_status"], "adult": ["age", "sex", "race"]}
FIXED |= {"credit": ["Gender", "Race"], "california": ["longitude", "latitude"]}
DOLLARS_MORE, DOLLARS_WITHIN = 50_000, 100_000  # of California's prices
FLIPS = 5  # the largest slopes of a monotone column, whose signs are flipped one at a time


def timed(function, *arguments, **options):
    start = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start


class Case:
    def __init__(self, given, table, net):
        self.given, self.table, self.net = given, table, net
        self.train, self.test, self.target = rows(given.folder, table)
        self.model = model(given.folder, given.kept, table, net)
        self.inputs = self.train.drop(columns=self.target)
        self.numeric = list(self.inputs.select_dtypes("number"))
        self.is_quantity, self.some = table == "california", self.test.iloc[: given.rows]

    def measure(self, rows):
        """The quantity, or the probability of the second class."""
        found = self.model.predict(rows).to_frame()
        return (
            found["prediction"].to_numpy()
            if self.is_quantity
            else found.filter(like="p(").iloc[:, 1].to_numpy()
        )


def accuracy(case):
    """The error on the test rows, and its standard deviation over resamples of those rows."""
    found, truth = case.measure(case.test), case.test[case.target].to_numpy()
    error = root_mean_squared_error if case.is_quantity else roc_auc_score
    resamples = np.random.default_rng(0).integers(len(truth), size=(50, len(truth)))
    if not case.is_quantity:
        truth = truth == max(truth)
    noise = np.std([error(truth[rows], found[rows]) for rows in resamples])
    return {"RMSE" if case.is_quantity else "AUC": error(truth, found), "noise": noise}


def trained_monotone(case):
    if case.net == "mlp":
        return None
    kept, column = (
        model(case.given.folder, case.given.kept, case.table, case.net, True),
        TABLES[case.table][0],
    )
    proof, seconds = timed(kept.verify, increasing=column)
    # The first weights are the slopes of the numbers' embeddings, a block for each number.
    (slopes, *rest), structure = jax.tree.flatten(kept.net)
    numbers = [name for name, kind in kept._task.describe_inputs() if "number" in kind]
    block, values = numbers.index(column), case.inputs[column].quantile(np.linspace(0, 1, 200))
    lines = case.some.loc[case.some.index.repeat(200)].assign(
        **{column: np.tile(values, len(case.some))}
    )
    verdicts, falls = [], []
    for weight in np.argsort(-abs(np.reshape(slopes, (len(numbers), -1))[block]))[:FLIPS]:
        flipped = np.array(slopes)
        flipped.reshape(len(numbers), -1)[block, weight] *= -1
        case.model = replace(kept, net=structure.unflatten([flipped, *rest]))
        verdicts.append(case.model.verify(increasing=column, timeout=2).verdict)
        measures = case.measure(lines).reshape(-1, 200)
        falls.append(np.diff(measures).min() < -1e-6 * abs(measures).max())
    is_proved = np.array(verdicts) == "proved"
    found = {"verdict": proof.verdict, "seconds": seconds, "flips still proved": is_proved.sum()}
    return found | {"flips that fall": sum(falls), "both": np.sum(is_proved & falls)}


def ordinary_monotone(case):
    """Each numeric column, in the direction in which it goes with the predictions."""
    trends = case.test[case.numeric].corrwith(pd.Series(case.measure(case.test), case.test.index))
    asked = [{"increasing" if trend > 0 else "decreasing": name} for name, trend in trends.items()]
    found = [timed(case.model.verify, **claim, timeout=19) for claim in asked]
    verdicts = [proof.verdict for proof, _ in found]
    counts = {word: verdicts.count(word) for word in ("proved", "refuted", "unknown")}
    return counts | {"median seconds": np.median([seconds for _, seconds in found])}


def sex(case):
    if case.table != "adult":
        return None
    proof, seconds = timed(case.model.verify, case.test, ignores="sex")
    men, women = (case.model.predict(case.test.assign(sex=own)) for own in ("Male", "Female"))
    changed = int(np.sum(np.array(men) != np.array(women)))
    return proof.counts | {"changed in predict": changed, "seconds": seconds}


def extremes(case):
    """Proved over found. A probability's range is compared in log-odds, which do not saturate."""
    if case.net != "additive":
        return None
    whole, seconds = timed(case.model.verify, range=":")
    scale = np.array if case.is_quantity else logit
    effects = [timed(case.model.verify, ignores=name, within=0) for name in case.inputs]
    ratios = [e.proved_difference / e.found_difference for e, _ in effects if e.found_difference]
    return {
        "range": np.ptp(scale(whole.proved_range)) / np.ptp(scale(whole.found_range)),
        "seconds": seconds,
        "the loosest effect": max(ratios),
        "its most seconds": max(seconds for _, seconds in effects),
    }


class AsEstimator:
    """DiCE's view of a model."""

    def __init__(self, case):
        self.case = case

    def predict(self, rows):
        found = self.case.measure(rows.replace("(missing)", None))
        return found if self.case.is_quantity else 1 * (found > 0.5)

    def predict_proba(self, rows):
        chances = self.case.measure(rows.replace("(missing)", None))
        return np.column_stack([1 - chances, chances])


def by_dice(case):
    """From a row and the range to reach, the distance of the nearest of five counterfactuals."""
    import dice_ml

    def filled(rows):
        words = {name: "(missing)" for name in case.inputs if name not in case.numeric}
        return rows[list(case.inputs)].fillna(words).fillna(case.inputs[case.numeric].median())

    train = filled(case.train).astype(
        {name: object for name in case.inputs if name not in case.numeric}
    )
    outcomes = train.assign(outcome=AsEstimator(case).predict(train))
    data = dice_ml.Data(
        dataframe=outcomes, continuous_features=case.numeric, outcome_name="outcome"
    )
    kind = "regressor" if case.is_quantity else "classifier"
    peer = dice_ml.Dice(
        data, dice_ml.Model(AsEstimator(case), backend="sklearn", model_type=kind), "random"
    )
    free = [name for name in case.inputs if name not in FIXED[case.table]]

    def distance(row, to, spreads):
        goal = {"desired_range": [to[0], 1e9]} if to else {"desired_class": "opposite"}
        options = {
            "features_to_vary": free,
            "random_seed": 0,
            "posthoc_sparsity_algorithm": "binary",
        }
        try:
            with (
                contextlib.redirect_stderr(io.StringIO()),
                contextlib.redirect_stdout(io.StringIO()),
            ):
                found = peer.generate_counterfactuals(row := filled(row), 5, **goal, **options)
        except dice_ml.explainer_interfaces.explainer_base.UserConfigValidationException:
            return np.nan
        rows = found.cf_examples_list[0].final_cfs_df
        moves = (rows[case.numeric].astype(float) - row[case.numeric].iloc[0]).abs()
        numbers = (moves > 0) + moves / pd.Series(spreads)
        words = [name for name in case.inputs if name not in case.numeric]
        return (numbers.sum(axis=1) + 2 * (rows[words] != row[words].iloc[0]).sum(axis=1)).min()

    return distance


def counterfactuals(case):
    peer, found = by_dice(case) if case.given.dice else None, []
    for i, before in enumerate(case.model.predict(case.some)):
        row, to = case.some.iloc[[i]], (before + DOLLARS_MORE, None) if case.is_quantity else None
        options = {"counterfactual": True, "to": to, "fixed": FIXED[case.table]}
        ours, seconds = timed(case.model.explain, row, row=1, timeout=case.given.seconds, **options)
        own = {"seconds": seconds, "impossible": ours.impossible, "distance": ours.distance}
        if ours.counterfactual is not None:
            (after,) = case.model.predict(pd.DataFrame([ours.counterfactual]))
            own["confirmed"] = after >= to[0] if to else after != before
            own |= {
                "share proved": ours.least_distance / ours.distance,
                "changes": len(ours.changes),
            }
        found.append(own | {"dice": peer(row, to, ours.spreads) if peer else np.nan})
    columns = "seconds", "impossible", "distance", "confirmed", "share proved", "changes", "dice"
    found = pd.DataFrame(found, columns=columns).astype(float)
    shares, both = found["share proved"].dropna(), found.dropna(subset=["distance", "dice"])
    ours = {
        "median least_distance over distance": shares.median(),
        "at least 0.9": (shares >= 0.9).mean(),
        "found": found.distance.count(),
        "proved none": found.impossible.sum(),
        "confirmed": found.confirmed.sum(),
        "mean distance": found.distance.mean(),
        "changes": found.changes.mean(),
        "median seconds": found.seconds.median(),
        "most seconds": found.seconds.max(),
    }
    if not peer:
        return ours
    return ours | {
        "DiCE found": found.dice.count(),
        "only DiCE": found.dice.count() - len(both),
        "distance over DiCE's": both.distance.mean() / both.dice.mean(),
    }


def breaks(case, row, kept, random):
    """How many completions change the outcome: random ones, and then mutations of the worst."""
    free, (before,) = [name for name in case.inputs if name not in kept], case.measure(row)

    def drawn(count):
        found = row.iloc[np.zeros(count, int)].reset_index(drop=True)
        for name in free:
            values = case.inputs[name].drop_duplicates().sort_values()
            even = values.iloc[random.integers(len(values), size=count)].to_numpy()
            ends = random.choice(values.dropna().iloc[[0, -1]].to_numpy(), count)
            found[name] = np.where(random.random(count) < 0.3, ends, even)
        return found

    def harm(rows):
        measures = case.measure(rows)
        if case.is_quantity:
            return abs(measures - before) - DOLLARS_WITHIN
        return (0.5 - measures) * np.sign(before - 0.5)

    harms = harm(tried := drawn(case.given.completions * 4 // 5))
    count, each = np.sum(harms > 0), case.given.completions // 25
    for _ in range(5):
        worst = tried.iloc[np.resize(np.argsort(-harms)[:40], each)].reset_index(drop=True)
        tried = worst.where(random.random(worst.shape) > 1.5 / max(len(free), 1), drawn(each))
        count += np.sum((harms := harm(tried)) > 0)
    return count


def sufficient(case):
    found, random, limit = [], np.random.default_rng(0), case.given.seconds
    for row in (case.some.iloc[[i]] for i in range(len(case.some))):
        options = {"sufficient": True, "within": DOLLARS_WITHIN if case.is_quantity else None}
        reason, seconds = timed(case.model.explain, row, row=1, timeout=limit, **options)
        is_all = len(reason.sufficient) == case.inputs.shape[1]  # then there is one completion
        is_tried = case.given.completions and not is_all
        broken = breaks(case, row, reason.sufficient, random) if is_tried else 0
        found.append((len(reason.sufficient), reason.minimal, seconds, broken))
    sizes, minimal, seconds, broken = np.transpose(found)
    return {
        "proved minimal": minimal.mean(),
        "mean size": sizes.mean(),
        "columns": case.inputs.shape[1],
        "median seconds": np.median(seconds),
        "most seconds": seconds.max(),
        "counterexamples": broken.sum(),
    }


PARTS = [accuracy, trained_monotone, ordinary_monotone, sex, extremes, counterfactuals, sufficient]


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder")
    parser.add_argument("kept")
    parser.add_argument("--parts", nargs="+", default=[part.__name__ for part in PARTS])
    parser.add_argument("--tables", nargs="+", default=list(TABLES))
    parser.add_argument("--nets", nargs="+", default=NETS)
    parser.add_argument("--rows", type=int, default=50)
    parser.add_argument("--seconds", type=float, default=10.0)
    parser.add_argument("--completions", type=int, default=100_000)
    parser.add_argument("--dice", action="store_true")
    given = parser.parse_args()
    warnings.simplefilter("ignore", gf.GlassfoldWarning)
    for part in (part for part in PARTS if part.__name__ in given.parts):
        for net in given.nets:
            for table in given.tables:
                if found := part(Case(given, table, net)):
                    spelt = (
                        f"{k} {v if isinstance(v, str) else f'{v:.5g}'}" for k, v in found.items()
                    )
                    print(f"{part.__name__}, {net}, {table}: {'; '.join(spelt)}", flush=True)


if __name__ == "__main__":
    main()
