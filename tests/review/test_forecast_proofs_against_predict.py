"""A law: nothing that is proved of a forecast is contradicted by `predict` on a CSV file.

It draws series and claims, writes windows from the region that the answer states, and predicts
them. It uses only what a user has.
"""

import contextlib
import io
import json
import re
from collections import Counter
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from distances import term
from hypothesis import example, given, settings
from hypothesis import strategies as st

import glassfold as gf
from glassfold.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::glassfold.GlassfoldWarning")

STEPS, SECONDS, WINDOWS = 70, 1.0, 4  # of a series; for a claim; that are written for a claim
SPELLINGS = [["no", "N", "FALSE", "0", " off"], ["yes", "Y", "TRUE", "1", "On "]]
EVENTS, SHOPS = ["", "fair", "+ve"], ["north", "007", "Süd, Ost"]


class Shape(NamedTuple):
    """Models of one shape share their compiled programs, which is most of a case's time."""

    net: str
    window: int
    horizon: int
    past: tuple[str, ...] = ()
    known: tuple[str, ...] = ()
    series: tuple[str, ...] = ()


SHAPES = [
    Shape("linear", 1, 1, past=("temp",)),
    Shape("linear", 3, 2, known=("price", "promo"), series=("shop",)),
    Shape("rnn", 2, 2, past=("temp", "promo")),
    Shape("mlp", 2, 2, past=("floor",), known=("event",), series=("shop", "item")),
    Shape("linear", 2, 1, past=("temp",), known=("promo",)),
    Shape("gru", 2, 2, past=("temp",), known=("price",), series=("shop",)),
]


def draw_series(shape, random, name):
    """Return one series with its future, in which only the known columns are given."""
    count = STEPS + shape.horizon
    temp = 20 + random.normal(size=count) + random.choice([0, 0.05]) * np.arange(count)
    if random.random() < 0.7:  # two readings that widen the range, though neither is a jump
        temp[random.choice(40, 2, replace=False)] += [5, -5]
    if random.random() < 0.5:
        temp[random.integers(STEPS)] = random.choice([-99, 45, 9999])
    promo, event = np.resize([0, 1, 1, 0, 0], count), np.resize(EVENTS, count)
    columns = {"temp": temp.round(1), "price": random.uniform(1, 2, count).round(2)}
    columns |= {"promo": random.permutation(promo), "event": random.permutation(event)}
    columns["floor"] = np.full(count, random.integers(20, 90) + 0.5)
    sold = random.uniform(30, 300) + random.normal(size=count) + 8 * columns["promo"]
    sold += random.choice([-3, 3]) * np.roll(temp.clip(15, 30), 1) - 9 * columns["price"]
    sold += random.choice([0, 0.5]) * np.arange(count) + 80 + 9 * (columns["event"] == "fair")
    rows = pd.DataFrame({"date": pd.date_range("2024-01-01", periods=count).astype(str)} | name)
    rows = rows.assign(**{c: columns[c] for c in shape.past + shape.known}, sold=sold.round(1))
    rows = rows.astype(object)
    rows.loc[STEPS:, ["sold", *shape.past]] = None
    for column in ("sold", *shape.past):  # blanks, often within the last window
        rows.loc[random.choice([STEPS - 2, *random.integers(1, STEPS - 1, 2)]), column] = None
    return rows.drop(random.integers(1, STEPS - 9, random.integers(2)))


class Case:
    """A trained model, and the series that the claims are about."""

    def __init__(self, seed, folder):
        self.random = random = np.random.default_rng(seed)
        self.shape = shape = SHAPES[seed % len(SHAPES)]
        self.folder, self.faults, self.verdicts = folder, [], Counter()
        names = [{"shop": shop, "item": item} for shop in SHOPS for item in (2, 3)]
        names = names[:: {0: 6, 1: 2, 2: 1}[len(shape.series)]]
        each = [draw_series(shape, random, {c: name[c] for c in shape.series}) for name in names]
        self.training = self.write(pd.concat(rows.loc[: STEPS - 1] for rows in each), "training")
        options = {"net": shape.net, "window": shape.window, "horizon": shape.horizon, "season": 7}
        options |= {"known": list(shape.known) or None, "series": list(shape.series) or None}
        self.model = gf.train(self.training, "sold", time="date", epochs=1, **options)
        self.model.save(folder / "model.gf")
        self.rows, self.is_changed = self.pick(each), random.random() < 0.3
        if self.is_changed:  # since training, to a value outside the domain
            self.rows.loc[STEPS - 1, "sold"] += 400

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def write(self, rows, name):
        """Write a CSV file with each flag and category in a spelling of its own."""
        rows = rows.copy()
        if "promo" in rows:
            rows["promo"] = [self.pick(SPELLINGS[int(x)]) if x in (0, 1) else x for x in rows.promo]
        if "event" in rows and name != "training":
            rows["event"] = [x and self.pick([x, x.upper(), f" {x}"]) for x in rows.event]
        rows.to_csv(path := self.folder / f"{name}.csv", index=False)
        return path

    def predict(self, rows):
        return self.model.predict(self.write(rows, "window"))[self.step - 1]

    def expect(self, holds, fault):
        if not holds:
            self.faults.append(f"{fault}: {self.asked} of {self.shape}")

    def choose_row(self):
        """Choose a step, and a file that may leave most of the window to the model's memory."""
        self.step = int(self.random.integers(self.shape.horizon)) + 1
        first = self.pick([0, STEPS - 1, STEPS - (self.is_changed or not self.shape.known)])
        self.given = self.rows.loc[first:]
        self.row = len(self.given) - self.shape.horizon + self.step
        self.file = self.write(self.given, "given")

    def verify(self, is_of_row, *options):
        """Return what the command prints, or None if it refuses. Its file must reproduce."""
        place = [self.file, "--row", self.row] if is_of_row else ["--step", self.step]
        self.asked, out = [*place[1:], *options], self.folder / "counterexample.csv"
        words = ["verify", self.folder / "model.gf", *place, *options, "--out", out, "--json"]
        with (
            contextlib.redirect_stdout(io.StringIO()) as printed,
            contextlib.redirect_stderr(io.StringIO()) as told,
            pytest.raises(SystemExit) as stopped,
        ):
            main([*map(str, words), "--timeout", str(SECONDS)])
        assert stopped.value.code in (None, 0, 1, 2, 3), told.getvalue()
        found = None if stopped.value.code == 2 else json.loads(printed.getvalue())
        self.verdicts[found["verdict"] if found else "refused"] += 1
        if found and found["verdict"] == "refuted":
            said = [self.model.predict(out)[self.step - 1]]
            expected = [found["counterexample_prediction"]]
            if pair := found.get("counterexample_pair"):
                said.append(self.predict(pd.DataFrame(pair[0], dtype=object)))
                expected.append(found["counterexample_predictions"][0])
            self.expect(np.allclose(said, expected, 1e-4, 1e-3), "a counterexample is none")
        return found

    def explain(self, **options):
        self.asked = options
        found = self.model.explain(self.file, row=self.row, timeout=SECONDS, **options)
        self.verdicts[type(found).__name__] += 1
        return found

    def cells(self, name):
        """Return the column and the steps that a name in a region stands for."""
        column, past = name.split(" (")[0], np.arange(STEPS - self.shape.window, STEPS).tolist()
        if column in (*self.shape.series, "floor"):
            return column, self.rows.index.tolist()
        is_ahead = column in self.shape.known and not name.endswith("(past)")
        return column, list(range(STEPS, STEPS + self.shape.horizon)) if is_ahead else past

    def drawn(self, region):
        """Return the series with each column of the region drawn anew, at each of its steps."""
        rows = self.rows.copy()
        for name, values in region.items():
            column, steps = self.cells(name)
            is_constant = len(steps) == len(rows)
            each = [self.pick(values) for _ in steps]
            rows.loc[steps, column] = each[0] if is_constant else each
        return rows

    def drawn_from_domain(self, region):
        """The steps before the window may be anything too, so they are put at an end."""
        rows, first = self.drawn(region), STEPS - self.shape.window
        if "temp" in region:
            rows.loc[first - 5 : first - 1, "temp"] = region["temp"][self.pick([0, -1])]
        return rows

    @property
    def columns(self):
        return ["sold", *self.shape.past, *self.shape.known, *self.shape.series]


def values_in(region):
    """Return some values of each column that the lines describe, in order and with the ends."""
    found = {}
    for name, _, text in (line.partition(" is ") for line in region[1:]):
        found[name] = []
        for part in text.split(";")[0].removesuffix(", at each step").split(", or "):
            if span := re.fullmatch(r"any (whole )?number from (\S+) to (\S+)", part):
                values = np.linspace(float(span[2]), float(span[3]), 6)
                found[name] += np.unique(values.round() if span[1] else values).tolist()
            else:
                labels = [label.replace("(missing)", "") for label in re.findall("'(.*?)'", part)]
                found[name] += labels or [float(part)]
    return found


def slack(value):
    return 1e-3 + 1e-4 * abs(value)


def claim_range(case):
    where = []
    if numbers := [c for c in case.columns if c in ("temp", "price", "promo")]:
        condition = {"temp": "temp>=21", "price": "price<=1.5", "promo": "promo=yes"}
        where = case.pick([[], ["--where", condition[case.pick(numbers)]]])
    usual = case.predict(case.rows)
    limit = usual + case.pick([0, 30, 1e4])
    if found := case.verify(False, "--range", f":{limit}", *where):
        low, high = found["proved_range"]
        high = min(
            np.inf if high is None else high, limit if found["verdict"] == "proved" else 1e99
        )
        for _ in range(WINDOWS):
            said = case.predict(case.drawn_from_domain(values_in(found["region"])))
            is_above = low is None or said >= low - slack(said)
            case.expect(is_above and said <= high + slack(said), "a proved range is left")


def claim_order(case):
    name, is_of_row = case.pick(case.columns), case.random.random() < 0.5
    name = "temp" if "temp" in case.columns and case.random.random() < 0.5 else name
    for option, sign in ("--increasing", 1), ("--decreasing", -1):
        if (found := case.verify(is_of_row, option, name)) and found["verdict"] == "proved":
            region = values_in(found["region"])
            if not (values := region.get(name) or region.get(f"{name} (future)")):
                return check_name_is_ignored(case, name)
            rows = case.rows.copy() if is_of_row else case.drawn_from_domain(region)
            column, steps = case.cells(name)
            steps, said = steps if len(steps) == len(rows) else [case.pick(steps)], []
            for value in values:
                rows.loc[steps, column] = value
                said.append(case.predict(rows))
            return case.expect(min(sign * np.diff(said)) >= -slack(said[0]), "an order is broken")
    return None


def check_name_is_ignored(case, name):
    """The region gives no values of a column that it calls no input, so those of the file serve."""
    values = SHOPS if name == "shop" else [2, 3]
    said = [case.predict(case.given.assign(**{name: value})) for value in values]
    case.expect(np.ptp(said) <= slack(said[0]), "the name of the series matters")


def claim_ignores(case):
    name, within = case.pick(case.columns), case.pick([0.1, 3, 50])
    found = case.verify(True, "--ignores", name, "--within", within)
    if found and found["verdict"] == "proved":
        if not (region := values_in(found["region"])):
            return check_name_is_ignored(case, name)
        said = [case.predict(case.given)]
        said += [case.predict(case.drawn(region)) for _ in range(WINDOWS)]
        case.expect(np.ptp(said) <= within + slack(said[0]), "an ignored column matters")
    return None


def claim_variation(case):
    name = case.pick([c for c in case.columns if c not in ("event", *case.shape.series)])
    name += " (past)" * (name in case.shape.known and case.pick([0, 1]))
    by, within = "any" if "promo" in name else case.pick([0.5, "2%", 9]), case.pick([0.1, 3, 50])
    options = case.pick([["--vary", f"{name}={by}"]] * 3 + [["--radius", 0.3]])
    if not (found := case.verify(True, *options, "--within", within)):
        return
    (low, high), usual = found["proved_range"], case.predict(case.given)
    case.expect(abs(found["rows"][0]["prediction"] - usual) <= slack(usual), "another row is read")
    pattern = r"(.+) (?:moves by up to ([\d.]+)(%?)|takes any value).*"
    for _ in range(WINDOWS):
        rows = case.rows.copy()
        for match in filter(None, (re.fullmatch(pattern, line) for line in found["region"])):
            (column, steps), sign = case.cells(match[1]), case.pick([-1, 1])
            for step in (step for step in steps if rows.loc[step, column] is not None):
                x = rows.loc[step, column]
                sign = sign if len(steps) == len(rows) else case.pick([-1, 1])
                move = match[2] and float(match[2]) * (abs(x) / 100 if match[3] else 1)
                rows.loc[step, column] = x + sign * move if match[2] else int(sign > 0)
        said = case.predict(rows)
        is_near = abs(said - usual) <= within + slack(said) or found["verdict"] != "proved"
        is_inside = (low or -np.inf) - slack(said) <= said <= (high or np.inf) + slack(said)
        case.expect(is_near and is_inside, "a variation moves the forecast too far")


def claim_sufficient(case):
    within = case.pick([3, 30, 300])
    found, usual = case.explain(sufficient=True, within=within), case.predict(case.given)
    for _ in range(WINDOWS):
        said = case.predict(case.drawn(values_in(found.region)))
        case.expect(abs(said - usual) <= within + slack(said), "a sufficient reason is none")


def claim_counterfactual(case):
    goal = case.predict(case.given) + case.pick([0.5, 5, 1e4])
    found = case.explain(counterfactual=True, to=(goal, None))
    if found.counterfactual is not None:
        said = case.predict(pd.DataFrame(found.counterfactual, dtype=object))
        case.expect(said >= goal - slack(said), "a counterfactual is none")
    region = values_in(found.region)
    for _ in range(WINDOWS):  # each changes one column, and is measured by the cells that it does
        name = case.pick([name for name in region if name not in case.shape.series])
        (column, steps), values, rows = case.cells(name), region[name], case.rows.copy()
        filled = [step for step in steps if rows.loc[step, column] is not None]
        if not filled:
            continue
        steps, new = steps if len(steps) == len(rows) else [case.pick(filled)], case.pick(values)
        old, rows.loc[steps, column] = (
            case.rows.loc[filled[0] if steps[1:] else steps[0], column],
            new,
        )
        distance = term(found.to_dict(), name, old, new)[0]
        if case.predict(rows) >= goal + found.margin + slack(goal):
            case.expect(distance >= found.least_distance - 1e-6, "a counterfactual is nearer")


CLAIMS = [claim_range, claim_order, claim_order, claim_ignores, claim_variation]
CLAIMS += [claim_sufficient, claim_counterfactual]


def run_case(seed, folder):
    case = Case(seed, folder)
    case.asked = "drift"
    case.expect(not case.model.drift(case.training).outside_domain, "the domain misses a row")
    for claim in CLAIMS:
        case.choose_row()
        try:
            claim(case)
        except gf.GlassfoldError as error:
            case.expect(False, f"a window of the region is refused ({error})")
    return case


# A case is a model with seven or so claims, which takes seconds. So usually only one is drawn,
# beside one with a jump in a reading and one with a claim about the name of the series.
@settings(max_examples=max(1, settings().max_examples - 9))
@example(seed=6)
@example(seed=1)
@given(seed=st.integers(2, 2**32))
def test_predict_contradicts_no_proof_about_a_forecast(tmp_path_factory, seed):
    case = run_case(seed, tmp_path_factory.mktemp("forecast"))
    assert not case.faults
    assert case.verdicts["refused"] <= 5  # at most, each claim that names a column of the series
