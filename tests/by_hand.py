"""Works out predictions from a table of shapes by its stated rules, with no part of glassfold."""

import csv
import datetime
import itertools
import math
import re
from collections import defaultdict

import numpy as np
import pandas as pd


def _text(cell):
    """Without the apostrophe that keeps a spreadsheet from running it."""
    return re.sub(r"^'(?=[\s']*[=+\-@])", "", cell)


def _key(text):
    return re.sub(r"^(\d+)\.0$", r"\1", " ".join(str(text).casefold().split()))


def _day(text):
    since = datetime.datetime.fromisoformat(text) - datetime.datetime(1899, 12, 30)
    return since / datetime.timedelta(1)


class Sheet:
    def __init__(self, path):
        with path.open(encoding="utf-8", newline="") as file:
            self.rows = [{k: _text(v) for k, v in row.items()} for row in csv.DictReader(file)]
        self.points = [name for name in self.rows[0] if name.startswith("points")]
        self.heading = {row["row"]: row for row in self.rows if not row["shape"]}
        self.shapes, self.pairs = defaultdict(list), defaultdict(dict)
        self.claims = defaultdict(list)
        for row in self.rows:
            if row["reads"] == "claim":
                self.claims[row["shape"]].append(row)
            elif row["row"] == "pair":
                at = int(row["first position"]), int(row["second position"])
                self.pairs[row["first shape"], row["second shape"]][at] = self._points(row)
            elif row["shape"]:
                self.shapes[row["shape"]].append(row)

    def _points(self, row, kind="points"):
        return np.array([float(row[name.replace("points", kind, 1)] or 0) for name in self.points])

    def _look_up(self, rows, cell):
        """The row that applies, and how far the cell is past its `from`."""
        reads, special = rows[0]["reads"], {row["row"]: row for row in rows}
        if pd.isna(cell) or cell == "":
            return special["blank"], 0
        if reads in ("date", "month", "weekday", "hour"):
            when = datetime.datetime.fromisoformat(cell)
            parts = {"month": when.month, "weekday": when.isoweekday(), "hour": when.hour}
            cell = parts.get(reads, _day(cell))
        if "below" in special:
            passed = [r for r in rows if r["row"] == "from" and float(r["from"]) <= float(cell)]
            row = [special["below"], *passed][-1]
            return row, float(cell) - float(row["from"])
        same = [r for r in rows if r["row"] == "category" and _key(r["category"]) == _key(cell)]
        return (same or [special["other"]])[0], 0

    def sums(self, cells):
        total, positions = self._points(self.heading["intercept"]), {}
        for number, rows in self.shapes.items():
            row, past = self._look_up(rows, cells[rows[0]["column"]])
            total += self._points(row) + self._points(row, "slope") * past
            if row.get("position"):
                slope = float(row["position slope"] or 0)
                positions[number] = float(row["position"]) + slope * past
        for pair, grid in self.pairs.items():
            p, q = (positions[number] for number in pair)
            for i, j in itertools.product(*({math.floor(x), math.ceil(x)} for x in (p, q))):
                total += grid.get((i, j), 0) * (1 - abs(p - i)) * (1 - abs(q - j))
        for rows in self.claims.values():
            listed = {row["column"] for row in rows if row["column"]}
            if listed == {
                row["column"] for row in rows if row["column"] and self._fits(row, cells)
            }:
                ends = {row["row"]: float(row["points"]) for row in rows if not row["column"]}
                total = total.clip(ends.get("floor"), ends.get("cap"))
        return total

    def _fits(self, condition, cells):
        name = condition["column"]
        own = next(rows for rows in self.shapes.values() if rows[0]["column"] == name)
        row, _ = self._look_up(own, cells[name])
        if condition["row"] != "range" or row["row"] == "blank":
            return (row["row"], row["category"]) == (condition["row"], condition["category"])
        x = _day(cells[name]) if row["reads"] == "date" else float(cells[name])
        return float(condition["from"] or "-inf") <= x < float(condition["until"] or "inf")

    def predict(self, table):
        """A frame with the columns that `predict` gives, and the labels as text."""
        sums = np.array([self.sums(cells) for cells in table.to_dict("records")])
        link = self.heading["link"]["category"]
        if link == "identity":
            return pd.DataFrame({"prediction": sums[:, 0]})
        if link == "logistic":
            yes, no = (self.heading[row]["category"] for row in ("threshold", "otherwise"))
            chance = (1 + np.tanh(sums[:, 0] / 2)) / 2
            picks = np.where(chance > float(self.heading["threshold"]["from"]), yes, no)
            return pd.DataFrame({"prediction": picks, f"p({yes})": chance, f"p({no})": 1 - chance})
        labels, odds = [name[7:-1] for name in self.points], np.exp(sums.T - sums.max(1))
        chances = {f"p({x})": p for x, p in zip(labels, odds / odds.sum(0), strict=True)}
        return pd.DataFrame({"prediction": np.take(labels, sums.argmax(1)), **chances})
