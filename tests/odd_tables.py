"""Random small tables as people spell them, and random models of them, trained or imported."""

import csv
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.ensemble import GradientBoostingClassifier, GradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler

import glassfold as gf

ROWS = 120
FLAGS = [("no", "yes"), ("N", "Y"), ("off", "on"), ("No", "Yes")]
WORDS = [
    "red",
    "missing",
    "+ve",
    "-ve",
    "a, b",
    "Own",
    "own",
    "10",
    "10.000",
    "=x",
    "é",
    "(missing)",
]


class Cell(NamedTuple):
    text: str
    value: object  # what a person takes it for: a number, a day, 0 or 1 for a flag, or a word


class Column(NamedTuple):
    name: str
    kind: str  # "number", "date", "flag" or "word"
    cells: list[Cell]  # one for each row of the file
    others: list[Cell]  # that a later file may have, inside the domain or not


BLANK = Cell("", None)


def numbers(name, random):
    if random.random() < 0.5:
        values = random.integers(0, random.choice([4, 9, 60]), ROWS).astype(float)
    else:
        values = (random.lognormal(0, 1, ROWS) * random.choice([1, 1000])).round(2)
        values += random.choice([0, 0, -3, 2e7])
    low, high = values.min(), values.max()
    later = [*random.uniform(low, high, 6).round(2), low - 1, high + 1, high + 3 * (high - low)]
    others = [Cell(f"{x:.2f}", float(f"{x:.2f}")) for x in later]
    others += [Cell(f" ${x:.2f}", x) for x in values[:2] if x >= 0]
    others += [BLANK, Cell("n/a", None), Cell("soon", None)]
    return Column(name, "number", [Cell(f"{x:.12g}", float(f"{x:.12g}")) for x in values], others)


def dates(name, random):
    days = np.datetime64("2021-03-01") + random.integers(0, random.choice([9, 400]), ROWS)
    later = [days.min() - 1, days.max() + 30, days.min() + 2]
    others = [Cell(str(day), day) for day in later] + [BLANK]
    others += [Cell(f"{days[0]} 12:00", days[0] + np.timedelta64(12, "h"))]
    others += [Cell(pd.Timestamp(days[1]).strftime("%d %B %Y"), days[1])]
    return Column(name, "date", [Cell(str(day), day) for day in days], others)


def flags(name, random):
    spelt = FLAGS[random.integers(len(FLAGS))]
    others = [Cell(text, value) for pair in FLAGS for value, text in enumerate(pair)]
    others += [Cell("true", 1), Cell("0", 0), Cell("pending", None), BLANK]
    return Column(name, "flag", [Cell(spelt[i], i) for i in random.integers(2, size=ROWS)], others)


def words(name, random):
    known = ["plain", *random.choice(WORDS, random.integers(1, 4), replace=False).tolist()]
    texts = random.choice(known, ROWS).tolist()
    for row in random.integers(ROWS, size=random.choice([0, 0, 3])):
        texts[row] = f"rare {row}"
    others = [Cell("PLAIN", "plain"), Cell(" plain ", "plain"), Cell("new", "new"), BLANK]
    return Column(name, "word", [Cell(text, text) for text in texts], [*others, Cell("?", None)])


def with_blanks(column, random):
    share = random.choice([0, 0, 0.01, 0.15])
    return column._replace(cells=[BLANK if random.random() < share else c for c in column.cells])


def write(path, names, rows):
    """Each row is a list of cells."""
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([names, *([cell.text for cell in row] for row in rows)])
    return path


class Table(NamedTuple):
    columns: list[Column]
    target: Column
    is_classes: bool

    @staticmethod
    def draw(random, has_dates):
        third = random.choice([numbers, words, *[dates] * has_dates])
        makers = zip("abcd", [numbers, flags, words, third], strict=True)
        columns = [with_blanks(make(name, random), random) for name, make in makers]
        score = random.normal(size=ROWS) / 2
        for column in columns:
            ranks = pd.Series([cell.value for cell in column.cells]).rank(na_option="bottom")
            score += random.normal() * (ranks - ranks.mean()).to_numpy() / (ROWS / 4)
        classes = random.choice([0, 2, 2, 3])
        ys = pd.qcut(score, classes, ["p", "q", "r"][:classes]) if classes else score.round(3)
        return Table(columns, Column("y", "word", [Cell(str(y), y) for y in ys], []), bool(classes))

    @property
    def names(self):
        return [column.name for column in self.columns]

    def save(self, path):
        every = [*self.columns, self.target]
        return write(path, [c.name for c in every], zip(*(c.cells for c in every), strict=True))

    def respelt(self, random):
        """The table of another year, in which a flag has a third value."""
        flag = self.columns[1]
        cells = [Cell("pending", None) if random.random() < 0.1 else c for c in flag.cells]
        return self._replace(
            columns=[self.columns[0], flag._replace(cells=cells), *self.columns[2:]]
        )


def pipeline(table, frame, random, has_trees):
    steps = []
    for column in table.columns:
        known = random.permutation(frame[column.name].dropna().unique()).tolist()
        if column.kind == "number":
            step = make_pipeline(
                SimpleImputer(add_indicator=random.random() < 0.5), StandardScaler()
            )
        elif random.random() < 0.5:
            step = OneHotEncoder(handle_unknown=random.choice(["ignore", "error"]))
        else:
            filled = SimpleImputer(strategy="most_frequent")
            step = make_pipeline(filled, OrdinalEncoder(categories=[known]))
        steps.append((step, [column.name]))
    kinds = (
        [LogisticRegression, MLPClassifier]
        if table.is_classes
        else [LinearRegression, MLPRegressor]
    )
    last = (
        kinds[0]()
        if random.random() < 0.7
        else kinds[1](hidden_layer_sizes=(4,), max_iter=20, random_state=0)
    )
    if has_trees:
        boosting = GradientBoostingClassifier if table.is_classes else GradientBoostingRegressor
        last = boosting(n_estimators=8, random_state=0)
    return make_pipeline(make_column_transformer(*steps), last).fit(frame[table.names], frame.y)


def model_of(table, kind, path, random):
    """Return the model, and the pipeline that it was imported from, if any."""
    options = {"kind": "classification" if table.is_classes else "regression"}
    if len({cell.text for cell in table.target.cells}) == 2 and random.random() < 0.5:
        options["threshold"] = 0.3
    table.save(path)
    if not kind.endswith("pipeline"):
        return gf.train(
            path, "y", net=kind, epochs=3, seed=int(random.integers(99)), **options
        ), None
    frame = pd.read_csv(path, dtype={c.name: str for c in table.columns if c.kind != "number"})
    source = pipeline(table, frame, random, kind != "pipeline")
    return gf.import_model(source, path if random.random() < 0.5 else frame, "y", **options), source


def with_other_weights(model, random):
    """Another model of the same table, at no cost in training or compiling."""

    def moved(leaf):
        size = float(np.abs(leaf).mean())
        return (np.asarray(leaf) + size * random.normal(size=leaf.shape) / 2).astype(leaf.dtype)

    return replace(model, net=jax.tree.map(moved, model.net))
