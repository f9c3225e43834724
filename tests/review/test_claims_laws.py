"""Random claims on small models: each set is kept at every point, unless no model could keep it.

The oracles know nothing of the product. One checks the claims on the output of `predict`, and the
other is a linear program with an unknown prediction for each point.
"""

import functools
import itertools
import os
from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import Bounds, LinearConstraint, milp

import glassfold as gf
from glassfold.core.primitives.weighted import precision_of
from glassfold.model.model import load_reference
from glassfold.review.policy.claims import read_claims
from glassfold.review.policy.distilling import Distilled
from glassfold.review.policy.enforcing import Enforcer

pytestmark = [pytest.mark.law, pytest.mark.filterwarnings("ignore::glassfold.GlassfoldWarning")]
VALUES = {"a": [0, 1, 2, 3], "b": [5, 6, 7, None], "c": ["x", "y", "z"], "d": ["no", "yes"]}
GRID = pd.DataFrame(itertools.product(*VALUES.values()), columns=list(VALUES))
CONDITIONS = {
    "a>=2": GRID.a >= 2,
    "a<1": GRID.a < 1,
    "a=1, 2": GRID.a.isin([1, 2]),
    "b>5": GRID.b > 5,
    "b=missing": GRID.b.isna(),
    "c=x": GRID.c == "x",
    "c!=x": GRID.c != "x",
    "d=yes": GRID.d == "yes",
    "d=no": GRID.d == "no",
}
RANKS = {"a": GRID.a, "b": GRID.b, "d": 1.0 * (GRID.d == "yes")}
KINDS = [("forest", "two"), ("mlp", "two"), ("additive", "amount"), ("mlp", "three")]
THRESHOLD = 0.3
SETS = int(os.environ.get("GLASSFOLD_EXAMPLES", "10")) * 3 // 5


@functools.cache
def trained(net, kind):
    rows = pd.concat([GRID] * 3, ignore_index=True)
    z = rows.a / 3 + np.random.default_rng(0).normal(0, 0.3, len(rows))
    ys = {
        "two": np.where(z > 0.5, "p", "n"),
        "three": np.array([*"npq"])[np.digitize(z, [0.3, 0.7])],
    }
    options = {"threshold": THRESHOLD, "positive": "p"} if kind == "two" else {}
    return gf.train(rows.assign(y=ys.get(kind, z)), "y", net=net, epochs=1, **options)


def shaken(model, random):
    def shake(weights):
        return weights + random.normal(0, 0.1, weights.shape).astype(weights.dtype)

    return replace(model, net=jax.tree.map(shake, model.net))


def random_claim(random, kind, other):
    def pick(items, count=None):
        return (
            random.choice(list(items), count, replace=False).tolist()
            if count
            else pick(items, 1)[0]
        )

    where = pick(CONDITIONS, count) if (count := random.integers(3)) else []
    claim = {"where": where if region({"where": where}).any() else []}
    what = pick(["always", "range", "range", "order", "order", "ignores", "ignores", "agrees"])
    if what == "always" and kind != "amount":
        return claim | {"always": pick("np")}
    if what == "agrees":
        return claim | {"agrees_with": other, "within": pick([0.1, 0.3, 0.6])}
    if what == "ignores":
        within = pick([None, 0, 0.05, 0.2, 0.4])
        claim |= {"ignores": pick(VALUES, random.integers(1, 3))}
        return claim if within is None else claim | {"within": within}
    claim |= {"output": pick("np")} if kind != "amount" else {}
    if what == "order":
        column = pick(RANKS)
        is_empty = column == "b" and "b=missing" in where
        return claim | {pick(["increasing", "decreasing"]): "a" if is_empty else column}
    low, high = np.sort(pick(np.arange(1, 10) / 10, 2))
    return claim | {"range": pick([f"{low}:", f":{high}", f"{low}:{high}"])}


def region(claim):
    return np.all([np.ones(len(GRID), bool), *(CONDITIONS[c] for c in claim["where"])], 0)


def pairs(claim, columns):
    """Each two rows of the claim's region that differ in these columns alone."""
    rest = (
        GRID.drop(columns=columns).astype(str).groupby([*GRID.columns.drop(columns)], dropna=False)
    )
    inside, group = region(claim), rest.ngroup().to_numpy()
    return np.nonzero((group[:, None] == group[None]) & inside[:, None] & inside[None])


def rising_pairs(claim):
    column = claim.get("increasing") or claim["decreasing"]
    first, second = pairs(claim, [column])
    is_up = RANKS[column].to_numpy()[first] < RANKS[column].to_numpy()[second]
    return (first[is_up], second[is_up])[:: 1 if "increasing" in claim else -1]


def ends(claim):
    low, high = claim["range"].split(":")
    return float(low or "-inf"), float(high or "inf")


def numbers(model):
    predictions = model.predict(GRID)
    chances = predictions.to_dict().get("probabilities")
    return np.array(predictions), np.array(chances or np.array(predictions)[:, None])


def is_kept(claim, answers, ys):
    inside, column = region(claim), "np".index(claim.get("output", "n"))
    if "always" in claim:
        return np.all(answers[inside] == claim["always"])
    if "range" in claim:
        return (
            ends(claim)[0] <= ys[inside, column].min()
            and ys[inside, column].max() <= ends(claim)[1]
        )
    if "agrees_with" in claim:
        return abs(ys - numbers(claim["agrees_with"])[1])[inside].max() <= claim["within"]
    if "ignores" in claim:
        first, second = pairs(claim, claim["ignores"])
        if "within" not in claim:
            return np.all(answers[first] == answers[second])
        # A printed number is rounded to float32, and so are the weights of a row's sums.
        return abs(ys[first] - ys[second]).max() <= claim["within"] + 1e-6
    lower, higher = rising_pairs(claim)
    return np.all(ys[lower, column] <= ys[higher, column] + 1e-6)


def can_be_kept(claims, kind):
    """The unknowns are each point's quantity or probability of "p", and then its decision."""
    count, eye = len(GRID), np.eye(2 * len(GRID))
    ys, decisions, rows = eye[:count], eye[count:], []
    if kind == "two":
        rows += [(ys - decisions, THRESHOLD - 1 + 1e-4, THRESHOLD - 1e-4), (ys, 0, 1)]
    for claim in claims:
        inside, is_flipped = region(claim), claim.get("output") == "n"
        if "always" in claim:
            rows.append((decisions[inside], *[1.0 * (claim["always"] == "p")] * 2))
        elif "range" in claim:
            low, high = ends(claim)
            rows.append((ys[inside], *((1 - high, 1 - low) if is_flipped else (low, high))))
        elif "agrees_with" in claim:
            theirs = numbers(claim["agrees_with"])[1][inside, -1]
            rows.append((ys[inside], theirs - claim["within"], theirs + claim["within"]))
        elif "ignores" in claim:
            first, second = pairs(claim, claim["ignores"])
            what = decisions if "within" not in claim and kind == "two" else ys
            rows.append((what[first] - what[second], -np.inf, claim.get("within", 0)))
        else:
            lower, higher = rising_pairs(claim)[:: -1 if is_flipped else 1]
            rows.append((ys[lower] - ys[higher], -np.inf, 0))
    limits = Bounds(np.repeat([-np.inf, 0], count), np.repeat([np.inf, 1], count))
    constraints = [LinearConstraint(*row) for row in rows if len(row[0])]
    whole = np.repeat([0, 1], count)
    return milp(
        np.zeros(2 * count), integrality=whole, bounds=limits, constraints=constraints
    ).success


def enforced(model, claims):
    """What `repair` does, without scoring the result."""
    named = read_claims([{"name": str(i), **c} for i, c in enumerate(claims)], load_reference)
    enforcer = Enforcer(model._task, [*VALUES], named, precision_of(model.net))
    xs = model._task.unlabelled_examples(GRID).xs
    (task, net), *_ = enforcer.enforce(Distilled(model._task, model.net), xs)
    return replace(model, net=net, _task=task)


@pytest.mark.parametrize(("net", "kind"), KINDS)
@pytest.mark.parametrize("seed", range(SETS))
def test_claims_are_kept_unless_no_model_can_keep_them(net, kind, seed):
    random = np.random.default_rng([seed, KINDS.index((net, kind))])
    model, other = (shaken(trained(net, kind), random) for _ in "ab")
    claims = [random_claim(random, kind, other) for _ in range(random.integers(2, 6))]
    try:
        model = enforced(model, claims)
    except gf.GlassfoldError as error:
        # With three classes, claims that some model could keep may be refused too.
        assert kind == "three" or not can_be_kept(claims, kind), (error, claims)
        assert "a = " in str(error) or kind == "three"  # it shows a row
        return
    answers = numbers(model)
    assert [claim for claim in claims if not is_kept(claim, *answers)] == []
    # A proof by cases must not reach past what was built in.
    for claim in claims:
        stronger = claim | {"where": claim["where"][1:]}
        stronger |= {"within": 0.8 * claim["within"]} if "within" in claim else {}
        if not is_kept(stronger, *answers):
            assert model.verify(claims=[{"name": "x", **stronger}], timeout=1).verdict != "proved"
