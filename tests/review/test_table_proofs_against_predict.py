"""Nothing that is proved of a table's model is broken by `predict` on a file of rows.

Each case draws a model and a claim, and asks the command line. The oracle knows only the public
interface: a cell is in the domain if the model's own file has it, or if `predict` does not flag it.
"""

import contextlib
import io
import json
import os
import random as unseeded
import warnings

import numpy as np
import pandas as pd
import pytest
from distances import term
from odd_tables import BLANK, Cell, Table, model_of, with_other_weights, write

from glassfold.cli import main

pytestmark = pytest.mark.law
TABLES = int(os.environ.get("GLASSFOLD_EXAMPLES", "7"))
ROUNDS = 1 if TABLES < 10 else 4  # of every claim on each table, each time with new weights
FIRST_SEED = unseeded.randrange(10**6) if "GLASSFOLD_UNSEEDED" in os.environ else 0
KINDS = ["pipeline", "additive", "tree pipeline", "mlp", "forest", "pipeline", "blend"]
KINDS += ["tree pipeline", "ensemble", "pipeline"]
SAMPLES, SECONDS = 400, 0.3


class Case:
    """A model with weights of its own, saved, and the means to question it."""

    def __init__(self, table, model, folder, random):
        self.table, self.folder, self.random = table, folder, random
        self.model = with_other_weights(model, random)
        self.model.save(folder / "model.gf")
        self.domain = [self._in_domain(place) for place in range(len(table.columns))]
        self.out, self.asked = folder / "counterexample.csv", None

    def _in_domain(self, place):
        column, row = self.table.columns[place], self.file_rows()[0]
        rows = [self.changed(row, place, cell) for cell in column.others]
        flags = self.model.predict(self.as_file(rows)).to_dict()["flags"]
        unflagged = [c for c, f in zip(column.others, flags, strict=True) if column.name not in f]
        return [*{cell.text: cell for cell in [*column.cells, *unflagged]}.values()]

    def file_rows(self):
        return [list(row) for row in zip(*(c.cells for c in self.table.columns), strict=True)]

    @staticmethod
    def changed(row, place, cell):
        return [*row[:place], cell, *row[place + 1 :]]

    def pick(self, items):
        return items[self.random.integers(len(items))]

    def as_file(self, rows, name="rows.csv"):
        """A last column keeps a row whose inputs are all blank from being an empty line."""
        kept = [[*row, Cell("x", None)] for row in rows]
        return write(self.folder / name, [*self.table.names, "remark"], kept)

    def predict(self, rows, model=None):
        """Return the predictions, and the quantity or each class's probability."""
        path = self.as_file(rows) if isinstance(rows, list) else rows
        found = (model or self.model).predict(path).to_dict()
        measures = found.get("probabilities") or np.transpose([found["predictions"]])
        return np.array(found["predictions"]), np.array(measures)

    def measure(self, rows):
        """Return the quantity, or the probability of the class 'q'."""
        return self.predict(rows)[1][:, int(self.table.is_classes)]

    def ask(self, command, *words):
        """Return the JSON of a command, or None if it refuses."""
        self.asked = [command, str(self.folder / "model.gf"), *map(str, words)]
        self.asked += ["--timeout", str(SECONDS), "--json"]
        self.asked += ["--out", str(self.out)] * (command == "verify")
        printed, told = io.StringIO(), io.StringIO()
        with (
            contextlib.redirect_stdout(printed),
            contextlib.redirect_stderr(told),
            pytest.raises(SystemExit) as stopped,
        ):
            main(self.asked)
        assert stopped.value.code in (0, 1, 2, 3), told.getvalue()
        return None if stopped.value.code == 2 else json.loads(printed.getvalue())

    def condition(self):
        """Return perhaps one --where, and by column the cells of the domain that meet it."""
        place, allowed = self.random.integers(len(self.domain)), list(self.domain)
        column, cell = self.table.columns[place], self.pick(self.table.columns[place].cells)
        if self.random.random() < 0.4:
            return [], allowed
        if cell == BLANK or cell.text == "missing":
            text, meets = "=missing", lambda c: c == BLANK or c.text == "missing"
        elif column.kind in ("number", "date"):
            sign = self.pick([1, -1])
            text = f"{'>' if sign > 0 else '<'}{cell.text}"
            meets = lambda c: c.value is not None and sign * (c.value - cell.value) > 0  # noqa: E731
        else:
            text, meets = f"={cell.text}", lambda c: c.value == cell.value
        allowed[place] = [*filter(meets, allowed[place])]
        return (["--where", column.name + text], allowed) if allowed[place] else self.condition()

    def sample(self, allowed):
        """Draw rows from these cells, with the least and the greatest number of a column often."""
        columns = []
        for cells in allowed:
            ordered = sorted(
                (c for c in cells if isinstance(c.value, float)), key=lambda c: c.value
            )
            likely = cells + (ordered[:1] + ordered[-1:]) * (len(cells) // 2)
            columns.append([likely[i] for i in self.random.integers(len(likely), size=SAMPLES)])
        return [list(row) for row in zip(*columns, strict=True)]

    def odd_rows(self, count):
        """Draw rows that a later file may have, in the domain or not."""
        pools = [[*column.others, *column.cells[:12]] for column in self.table.columns]
        return [[self.pick(pool) for pool in pools] for _ in range(count)]

    def proved_rows(self, allowed, *claim):
        """Ask of the domain or of some rows. Return the answer, and rows that it calls proved."""
        if self.random.random() < 0.5:
            found = self.ask("verify", *claim)
            is_proved = found and found["verdict"] == "proved"
            return found, self.sample(allowed)[:40] if is_proved else []
        rows = self.odd_rows(8)
        found = self.ask("verify", self.as_file(rows, "data.csv"), *claim)
        verdicts = found["rows"] if found else []
        return found, [rows[each["row"] - 1] for each in verdicts if each["verdict"] == "proved"]

    def along(self, rows, place, cells):
        """Return each row as it is, and then with each of these cells."""
        return [self.changed(row, place, cell) for row in rows for cell in [row[place], *cells]]

    def rounding(self, measures):
        """Order is proved for exact arithmetic, and `predict` prints float32."""
        return 1e-5 * np.abs(measures).max()


def is_refuted(found):
    return found is not None and found["verdict"] == "refuted"


def order(case, _):
    place, sign = case.pick([0, 1]), case.pick([1, -1])
    where, allowed = case.condition()
    claim = ["--increasing" if sign > 0 else "--decreasing", case.table.names[place], *where]
    found, rows = case.proved_rows(allowed, *claim, *["--output", "q"] * case.table.is_classes)
    if rows:
        tried = case.along(rows, place, allowed[place])
        measures = sign * case.measure(tried).reshape(len(rows), -1)
        values = np.array([row[place].value for row in tried], float).reshape(measures.shape)
        if case.table.columns[place].kind == "flag":  # a spelling that the model does not know
            values[[row[place] not in case.domain[place] for row in rows], 0] = np.nan
        is_below = values[:, :, None] < values[:, None, :]
        falls = np.where(is_below, measures[:, :, None] - measures[:, None, :], 0)
        assert falls.max() <= case.rounding(measures)
    if is_refuted(found):
        lower, higher = sign * case.measure(case.out)
        assert lower >= higher
    return found


def ignoring(case, _):
    place, (where, allowed) = case.random.integers(4), case.condition()
    typical = case.predict(case.along(case.sample(allowed)[:1], place, allowed[place]))[1]
    within = float(np.ptp(typical, axis=0).max() * case.pick([0.9, 1.1, 3]))
    has_amount = not case.table.is_classes or case.random.random() < 0.4
    claim = ["--ignores", case.table.names[place], *where, *["--within", within] * has_amount]
    found, rows = case.proved_rows(allowed, *claim)

    def gaps(rows, count):
        predictions, measures = case.predict(rows)
        if has_amount:
            return np.ptp(measures.reshape(count, -1, measures.shape[1]), axis=1).max(1) - within
        return np.array([len(set(each)) - 1 for each in predictions.reshape(count, -1)])

    slack = case.rounding(typical) / 50 * has_amount  # of printing
    if rows:
        assert gaps(case.along(rows, place, allowed[place]), len(rows)).max() <= slack
    if is_refuted(found):
        assert gaps(case.out, 1) > -slack
    return found


def ranged(case, _):
    where, allowed = case.condition()
    measures = case.measure(case.sample(allowed))
    margin = np.ptp(measures) * case.pick([-0.001, 0.001, 0.2])
    low, high = float(measures.min() - margin), float(measures.max() + margin)
    low, high = np.clip([low, high], 0, 1).tolist() if case.table.is_classes else (low, high)
    claim = [f"--range={low!r}:{high!r}", *where, *["--output", "q"] * case.table.is_classes]
    if (found := case.ask("verify", *claim)) is None:
        return None
    least, most = found.get("proved_range", [None, None])
    assert least is None or least <= measures.min() + case.rounding(measures) / 50
    assert most is None or most >= measures.max() - case.rounding(measures) / 50
    if found["verdict"] == "proved":
        assert low <= measures.min() and measures.max() <= high
    if is_refuted(found):
        (value,) = case.measure(case.out)
        assert not low <= value <= high
    return found


def always(case, other):
    if not case.table.is_classes:
        return ranged(case, other)
    where, allowed = case.condition()
    label = case.pick(case.predict(case.sample(allowed))[0])
    found, rows = case.proved_rows(allowed, "--always", label, *where)
    if rows:
        assert set(case.predict(rows + case.sample(allowed) * (not found["rows"]))[0]) == {label}
    if is_refuted(found):
        assert case.predict(case.out)[0] != label
    return found


def agreeing(case, other):
    other.save(case.folder / "other.gf")
    where, allowed = case.condition()

    def gaps(rows):
        (ours, our_measures), (theirs, their_measures) = (
            case.predict(rows),
            case.predict(rows, other),
        )
        return (
            np.abs(our_measures - their_measures).max(1) if has_amount else 1.0 * (ours != theirs)
        )

    has_amount = not case.table.is_classes or case.random.random() < 0.4
    within = float(gaps(case.file_rows()).max() * case.pick([0.5, 1, 2])) * has_amount
    claim = ["--agrees-with", case.folder / "other.gf", *where, *["--within", within] * has_amount]
    found, rows = case.proved_rows(allowed, *claim)
    slack = case.rounding(case.measure(case.file_rows())) / 50 * has_amount
    if rows:
        assert gaps(rows + case.sample(allowed) * (not found["rows"])).max() <= within + slack
    if is_refuted(found):
        assert gaps(case.out) > within - slack
    return found


def varying(case, _):
    rows, step = case.odd_rows(8), case.pick([0.5, 1, 300])
    predictions = case.predict(rows)[0]
    within = [] if case.table.is_classes else ["--within", float(np.ptp(predictions)) / 4]
    varied = ["--vary", f"a={step}", "--vary", "b=any", *within]
    if (found := case.ask("verify", case.as_file(rows, "data.csv"), *varied)) is None:
        return None

    def differs(others, row):
        return (
            np.abs(others - predictions[row]) > within[1] if within else others != predictions[row]
        )

    answers = [cell for cell in case.table.columns[1].cells if cell != BLANK][:20]
    for row in (each["row"] - 1 for each in found["rows"] if each["verdict"] == "proved"):
        value, moved = rows[row][0].value, rows[row][:1]
        if value is not None:
            moved += [Cell(f"{value + step * by:.4f}", None) for by in (-1, -0.3, 0.6, 1)]
        tried = [[a, b, *rows[row][2:]] for a in moved for b in answers]
        assert not differs(case.predict(tried)[0], row).any()
    if is_refuted(found):
        assert differs(case.predict(case.out)[0], found["counterexample_row"] - 1).all()
    return found


def sufficient(case, _):
    (row,) = case.odd_rows(1)
    (prediction,), within = case.predict([row])[0], []
    if not case.table.is_classes:
        within = ["--within", float(np.ptp(case.measure(case.file_rows()))) / 2]
    data = case.as_file([row], "data.csv")
    if (found := case.ask("explain", data, "--row", 1, "--sufficient", *within)) is None:
        return None
    pairs = zip(case.table.names, row, case.domain, strict=True)
    allowed = [[cell] + cells * (name not in found["sufficient"]) for name, cell, cells in pairs]
    others = case.predict(case.sample(allowed))[0]
    assert np.abs(others - prediction).max() <= within[1] if within else {*others} == {prediction}
    return found | {"verdict": "proved"}


def counterfactual(case, _):
    row, fixed = case.pick(case.file_rows()), case.random.integers(4)
    (prediction,) = case.predict([row])[0]
    goal = [] if case.table.is_classes else [f"--to={prediction + 0.5}:"]
    words = ["--row", 1, "--counterfactual", "--fixed", case.table.names[fixed], *goal]
    words += ["--margin", 0]
    if (found := case.ask("explain", case.as_file([row], "data.csv"), *words)) is None:
        return None

    def reaches(predictions):
        return predictions >= prediction + 0.5 if goal else predictions != prediction

    def distance(column, old, new):
        if old.value is None or new.value is None:
            return 2.0 * (old.value != new.value)
        values = [old.value, new.value]
        if column.kind == "date":
            values = [(day - np.datetime64(0, "D")) / np.timedelta64(1, "D") for day in values]
        elif column.kind == "flag":
            values = [["no", "yes"][value] for value in values]
        return term(found, column.name, *values)[0]

    def practical(column, cells):
        """The cells that the bound is about: round numbers, and no blanks or unnamed words."""
        cells = [c for c in cells if c.value is not None]
        if column.kind == "word":
            return [c for c in cells if column.cells.count(c) >= 10]
        if column.kind != "number" or not (step := found["steps"].get(column.name)):
            return cells
        values = [c.value for c in cells]
        rounded = (f"{round(value / step) * step:.12g}" for value in values)
        return [Cell(x, float(x)) for x in rounded if min(values) <= float(x) <= max(values)]

    allowed = (
        case.domain if found["impossible"] else map(practical, case.table.columns, case.domain)
    )
    tried = case.sample([[row[i]] + cells * int(i != fixed) for i, cells in enumerate(allowed)])
    is_kept = case.random.random((SAMPLES, 4)) < 0.5
    tried = [
        [old if keeps else new for old, new, keeps in zip(row, other, kept, strict=True)]
        for other, kept in zip(tried, is_kept, strict=True)
    ]
    reaching = [
        each for each, does in zip(tried, reaches(case.predict(tried)[0]), strict=True) if does
    ]
    assert not (found["impossible"] and reaching)
    for each in reaching:
        assert sum(map(distance, case.table.columns, row, each)) >= found["least_distance"] - 1e-9
    if found["counterfactual"] is not None:
        assert reaches(case.predict(pd.DataFrame([found["counterfactual"]]))[0]).all()
    return found | {"verdict": "proved"}


CLAIMS = [order, order, ignoring, ignoring, ranged, always, agreeing, varying]
CLAIMS += [sufficient, counterfactual]


@pytest.mark.parametrize("number", range(TABLES))
def test_predict_breaks_nothing_that_is_proved(number, tmp_path, record_property):
    seed = FIRST_SEED + number  # not a parameter, since every worker must collect the same tests
    print(f"seed {seed}")
    warnings.simplefilter("ignore")
    random, kind = np.random.default_rng(seed), KINDS[seed % len(KINDS)]
    table = Table.draw(random, has_dates=not kind.endswith("pipeline"))
    model, source = model_of(table, kind, tmp_path / "table.csv", random)
    if source is not None:
        text = {column.name: str for column in table.columns if column.kind != "number"}
        frame = pd.read_csv(tmp_path / "table.csv", dtype=text)[table.names]
        run = source.predict_proba if table.is_classes else source.predict
        found = model.predict(tmp_path / "table.csv").to_dict()
        ours = found["probabilities" if table.is_classes else "predictions"]
        np.testing.assert_allclose(ours, run(frame), rtol=1e-5, atol=1e-5)
    assert model.drift(tmp_path / "table.csv").outside_domain == 0, "The domain misses a row."
    is_dated = any(column.kind == "date" for column in table.columns)
    its_kind = "mlp" if is_dated else "pipeline"
    other, _ = model_of(table.respelt(random), its_kind, tmp_path / "other.csv", random)
    verdicts = []
    for claim in CLAIMS * ROUNDS:
        case = Case(table, model, tmp_path, random)
        try:
            found = claim(case, other)
        except AssertionError as error:
            raise AssertionError(f"{claim.__name__}: glassfold {' '.join(case.asked)}") from error
        verdicts.append(found["verdict"] if found else "refused")
    record_property("verdicts", verdicts)
    assert verdicts.count("refused") < len(verdicts) / 2
