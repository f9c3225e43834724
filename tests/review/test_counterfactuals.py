"""Counterfactuals that a customer can act on, on small imported models whose rules are known."""

import functools
import itertools
import json
import re

import numpy as np
import pandas as pd
import pytest
from distances import distances
from samples import notes
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.tree import DecisionTreeRegressor

import glassfold as gf
from glassfold.verification.domain import ABSENT, Domain, Variable
from glassfold.verification.guarantees.bounds.metric import Metric
from glassfold.verification.guarantees.listing import nearest_points
from glassfold.verification.guarantees.steps import Steps


def imported(source, rows, ys, **options):
    with notes():
        return gf.import_model(source.fit(rows, ys), rows.assign(y=ys), "y", **options)


def explain(model, row, **options):
    with notes():
        return model.explain(pd.DataFrame([row]), row=1, counterfactual=True, **options)


def changed(found):
    return {each["feature"]: each["becomes"] for each in found.changes}


@functools.cache
def loans():
    random = np.random.default_rng(0)
    paid, rate = random.normal(5000, 1500, 600).round(), random.normal(0.3, 0.08, 600)
    rows = pd.DataFrame({"paid": paid, "rate": rate, "late": random.integers(6, size=600)})
    risk = (5000 - paid) / 1500 + (rate - 0.3) / 0.1 + (rows.late - 2.5) / 2
    rows.loc[0, "paid"] = 40_000
    ys = np.where(risk + random.logistic(size=600) > 1, "bad", "good")
    source = LogisticRegression(solver="newton-cholesky", C=100)
    return imported(source, rows, ys, positive="bad", threshold=0.2), rows


REFUSED = {"paid": 4321, "rate": 0.3217, "late": 3}


def test_a_change_is_round_clears_the_threshold_and_works_as_printed():
    model, rows = loans()
    found = explain(model, REFUSED)
    assert found.spreads == pytest.approx(rows[1:].std().to_dict(), rel=0.15)  # without the outlier
    assert found.steps == {"paid": 100, "rate": 0.005, "late": 1}
    assert found.trends == {"paid": "up", "rate": "down", "late": "down"}
    for name in "paid", "rate":
        found = explain(model, REFUSED, fixed=[other for other in REFUSED if other != name])
        printed = re.search(rf"^{name} +\S+ +(\S+)$", str(found), re.MULTILINE)[1]
        assert re.fullmatch(r"\d+00|0\.\d\d?5?", printed)
        assert json.loads(json.dumps(found.to_dict()))["counterfactual"][name] == float(printed)
        step = found.steps[name] * (1 if name == "paid" else -1)
        tried = pd.DataFrame([REFUSED | {name: float(printed) - back} for back in (0, step)])
        new, short = model.predict(tried).to_frame()["p(bad)"]
        assert new <= 1 / (1 + 4 * np.exp(0.1)) < short
        assert found.probability["becomes"] == pytest.approx(new, abs=1e-6)
        assert "works in round steps and with a margin of 0.1 in log-odds (proved)" in str(found)


def test_alternatives_change_other_columns_and_stop_when_there_are_no_more():
    found = explain(loans()[0], REFUSED, count=5, max_changes=1)
    each = [found, *found.alternatives]
    assert sorted(name for one in each for name in changed(one)) == ["late", "paid", "rate"]
    assert [one.distance for one in each] == sorted(one.distance for one in each)
    assert {one.prediction for one in each} == {"good"}
    assert len(found.to_dict()["alternatives"]) == 2
    assert str(found).count("stays as it is") == 3 and "No other way was found" in str(found)


@pytest.mark.parametrize("source", [LinearRegression(), GradientBoostingRegressor(n_estimators=30)])
def test_with_a_limit_on_changes_the_answer_is_that_of_brute_force(source):
    grid = pd.DataFrame(itertools.product(range(6), repeat=6), columns=list("abcdef"))
    rows, row = grid.sample(500, random_state=0), dict.fromkeys(grid, 1)
    model = imported(source, rows, rows @ np.linspace(1, 2, 6))
    ys, seen = np.array(model.predict(grid)), set()
    for goal, most in itertools.product(np.quantile(ys, [0.5, 0.9]), (1, 2, 3)):
        found = explain(model, row, to=(goal, None), max_changes=most, margin=0)
        gaps, changes = distances(found, row, grid)
        least = gaps[(ys >= goal) & (changes <= most)].min(initial=np.inf)
        assert found.least_distance == pytest.approx(least) == (found.distance or np.inf)
        seen.add(len(found.changes))
    assert min(seen) == 0 and max(seen) > 1


def test_a_change_against_the_trend_is_a_last_resort_and_is_marked():
    rows = pd.DataFrame(itertools.product(range(20), range(10)), columns=["paid", "years"])
    ys = rows.paid + rows.years + 12 * (rows.paid == 4)  # a spike just below the row
    model, row = imported(DecisionTreeRegressor(), rows, ys), {"paid": 5, "years": 0}
    found = explain(model, row, to=(13.5, None))
    assert (changed(found), found.against_trend) == ({"paid": 14}, [])
    found = explain(model, row, to=(13.5, None), only_down="paid", fixed="years")
    assert (changed(found), found.against_trend) == ({"paid": 4}, ["paid"])
    assert found.distance > 11 and "it helps if paid goes up" in str(found)


def test_what_only_an_odd_value_reaches_is_not_called_impossible():
    rows = pd.DataFrame({"x": np.arange(1000.0)})
    model = imported(DecisionTreeRegressor(), rows, 1.0 * (rows.x == 503))
    found = explain(model, {"x": 100}, to=(0.5, None))
    assert (changed(found), found.margin, found.steps) == ({"x": 503}, 0, {})
    assert "no change was found with a margin" in str(found)
    assert explain(model, {"x": 100}, to=(1.5, None)).impossible
    assert explain(model, {"x": 503}, to=(1, None)).distance == 0


def test_a_value_becomes_blank_only_if_nothing_else_works():
    rows = pd.DataFrame({"x": np.tile([*range(30), np.nan], 4)})
    model = imported(DecisionTreeRegressor(), rows, rows.x.fillna(50))
    assert changed(explain(model, {"x": 0}, to=(27.5, None))) == {"x": 28}
    assert changed(explain(model, {"x": 0}, to=(40, None))) == {"x": None}


def test_steps_keep_the_multiples_in_range_and_the_row_s_own_value():
    rate = Variable.span(0.07, 0.61).joined(Variable.among([ABSENT]))
    domain = Domain((rate, Variable.span(-12, 9, True), Variable.span(0.51, 0.52)))
    steps = Steps(domain, np.array([0.1, 5, 0.1]), np.array([0.234, 5, 0.515]))
    assert steps.sizes.tolist() == [0.1, 5, 0]
    two = Domain(steps.domain.variables[:2])
    rates, counts = map(np.unique, steps.values(two.all_points(two.box), slice(2)).T)
    assert rates.tolist() == [0.1, 0.2, 0.234, 0.3, 0.4, 0.5, 0.6, ABSENT]
    assert counts.tolist() == [-10, -5, 0, 5]


@pytest.mark.parametrize("most_changes", [1, 2, np.inf])
@pytest.mark.parametrize("most", [7, 60, 5000])
def test_the_nearest_points_are_listed_with_none_left_out(most, most_changes):
    numbers = Variable.span(0, 14, True), Variable.span(-3, 9, True).including(ABSENT)
    domain = Domain((*numbers, Variable.among(range(3)), Variable.span(0, 4, True)))
    given = np.array([[6.0, 2, 1, 0], [4.1, 2.3, 0, 1.7], [0, 1, 0, 0]])
    metric, every = Metric(*given, most_changes), domain.all_points(domain.box)
    points, gaps, radius = nearest_points(domain, metric, np.inf, most)
    assert radius == pytest.approx(np.append(np.sort(metric(every)), [np.inf] * most)[most])
    assert {*map(tuple, every[metric(every) < radius - 1e-9])} <= {*map(tuple, points)}
    assert gaps == pytest.approx(metric(points)) and np.all(np.diff(gaps) >= 0)
