"""How often the checks of `report`, `drift` and `compare` find a fault where there is none.

The model is the true probability, and decides at costs of 1:4. Each run draws its own training,
test and new rows, and gives them to the checks themselves, so nothing is trained.

python benchmarks/false_alarms.py [RUNS]
"""

import sys
from collections import Counter

import numpy as np

from glassfold.data.schema.targets import Classes
from glassfold.review.bootstrap import bootstrap_scores
from glassfold.review.evaluation import Evaluation
from glassfold.review.validation import decision_rates, reliability
from glassfold.review.validation.association import rank_associations
from glassfold.review.validation.drift import drift_findings
from glassfold.review.validation.groups import compare_groups, group_findings, measures_of
from glassfold.review.validation.histograms import Histogram
from glassfold.review.validation.labels import find_suspects, label_findings
from glassfold.review.validation.leakage import find_leaks
from glassfold.review.validation.profile import Profile
from glassfold.review.validation.score_changes import decline_findings, grade_loss
from glassfold.review.validation.score_column import ColumnScorer
from glassfold.review.validation.weak_slices import find_weak_slices
from glassfold.tasks.features import FeatureValues
from glassfold.tasks.outputs import decisions, outcomes, probabilities
from glassfold.tasks.protocol import Examples

TARGET = Classes("default", ("no", "yes"), threshold=0.2, costs=(1, 4), favourable=0)
SCORER, NAMES = ColumnScorer(TARGET), ["pay", "debt", "late", "town", "age", "zeros", "shop"]
COMMANDS = {
    "report": ["weak slice", "calibration", "labels", "groups", "leakage", "inputs", "score"],
    "drift": ["inputs", "decisions", "score"],
    "compare": ["rival's score", "rival's decisions"],
}


def logits_of(xs):
    pay, debt, late, town = xs.T[:4]
    return (-2 - pay + 0.5 * debt + 0.8 * late + 0.4 * (town == 1))[:, None] * [[0, 1]]


def draw(count, random):
    pay, zeros = random.normal(size=count), random.random(count) < 0.05
    columns = [pay, 0.6 * pay + random.normal(0, 0.8, count), random.poisson(0.7, count)]
    columns += [random.integers(4, size=count), random.integers(18, 80, count)]
    columns += [zeros * random.exponential(size=count), random.zipf(1.3, count).clip(0, 99)]
    logits = logits_of(xs := np.column_stack(columns))
    ys = (random.random(count) < probabilities(logits)[:, 1]).astype(int)
    return Examples(xs, ys, np.arange(count)), logits


def feature(name, values):
    if name not in ("town", "shop", "sex", "default"):
        return FeatureValues(name, values * 1.0)
    return FeatureValues(name, values * 1.0, "category", tuple(map(str, range(100))))


def features_of(rows, logits):
    more = feature("default", rows.ys), feature("p", probabilities(logits)[:, 1].round(3))
    return [*map(feature, NAMES, rows.xs.T), *more]


def auc_draws(logits, rows):
    return bootstrap_scores(SCORER, {"": logits}, rows, main_only=True)["", "auc"]


def run(count, random):
    """Return what each check finds in this many new rows."""
    training, (test, tested), (rows, logits) = (draw(n, random) for n in (4000, 1000, count))
    *inputs, target, _ = features = features_of(rows, logits)
    histograms = [*map(Histogram.of, features_of(*training))]
    shifts = [before.shift(now) for before, now in zip(histograms, features, strict=True)]
    counts = np.bincount(decisions(TARGET, training[1])).tolist()
    profile = Profile([], None, histograms[-1], decisions=counts, threshold=TARGET.threshold)
    seen, sex = outcomes(TARGET, logits, rows.ys), feature("sex", random.integers(2, size=count))
    _, chances, _, picks = seen.classes
    evaluation = Evaluation("table", 1000, SCORER.score(tested, test.ys), {})
    rivals = [logits + random.normal(0, 0.5, (count, 1)) * [[0, 1]] for _ in range(2)]
    aucs = [SCORER.score(rival, rows.ys, True)["auc"] for rival in rivals]
    error = np.nanstd(auc_draws(rivals[0], rows) - auc_draws(rivals[1], rows), ddof=1)
    between = decision_rates.changes_between(TARGET, *(decisions(TARGET, x) for x in rivals))

    def swap(ours, theirs, columns):
        is_taken = np.isin(NAMES, columns)[None]
        return probabilities(logits_of(np.where(is_taken, rows.xs[theirs], rows.xs[ours])))

    (groups,) = compare_groups([sex], inputs, measures_of(TARGET, seen), None)
    calibration = reliability.measure_calibration(TARGET, chances, rows.ys, None)
    scores = SCORER.score(logits, rows.ys)
    return {
        "weak slice": find_weak_slices([*inputs, sex], seen, None, swap),
        "calibration": reliability.calibration_findings(calibration),
        "labels": label_findings(find_suspects(seen), "default"),
        "groups": group_findings(groups),
        "leakage": find_leaks(rank_associations(inputs, target)),
        "inputs": drift_findings(shifts, "", len(shifts)),
        "decisions": decision_rates.changes_since_training(TARGET, profile, picks)[1].severity,
        "score": decline_findings(evaluation, scores, auc_draws(logits, rows), rows.ys),
        "rival's score": grade_loss("auc", *aucs, error, rows.ys),
        "rival's decisions": between[1].severity,
    }


if __name__ == "__main__":
    runs = int(sys.argv[1]) if sys.argv[1:] else 120
    for count in (100, 1000, 6000):
        alarms = Counter()
        for seed in range(runs):
            found = run(count, np.random.default_rng([count, seed]))
            alarms.update(check for check, result in found.items() if result)
            alarms.update(
                name.upper() for name, each in COMMANDS.items() if any(map(found.get, each))
            )
        print(f"{count} rows, {runs} runs: {dict(alarms)}", flush=True)
