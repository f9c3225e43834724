"""Migrations turn older records into today's. `test_released.py` opens whole older files."""

from pathlib import Path

import pytest

import glassfold as gf
from glassfold.formats.migrations import FORMAT, migrate

OPTIONS = Path(__file__).parents[1] / "released" / "format-1" / "options"
COLOUR = {"is": "category", "levels": ["red", "blue"], "pools_rare": True}


def test_a_table_without_ranges_takes_its_domain_from_the_stand_ins_that_are_not_missing():
    date = {"is": "date", "median": 100.0, "has_hours": False, "has_missing": False}
    age = {"is": "number", "median": 31.0, "origin": 30.0, "has_missing": True, "whole": True}
    ranged = {"is": "number", "median": 0.0, "origin": 0.0, "has_missing": False, "range": [0, 9]}
    numbers, token, is_missing = [[-2.2, -5, 1], [3, 99, 2], [0, 0, 3]], [[1]] * 3, [[0], [1], [0]]
    table = {"is": "table", "columns": [COLOUR, date, age, ranged]}
    table["stand_ins"] = [numbers, token, token, token, is_missing]
    assert migrate(table, 2)["columns"] == [
        COLOUR | {"has_unnamed": True},
        date | {"domain": (98, 103, True, False)},
        age | {"domain": (25, 31, True, True)},
        ranged,
    ]


def test_a_forecast_takes_its_domain_from_its_ranges_or_else_from_its_last_rows():
    readings = [{}, {"range": [2, 5], "whole": True}, {"category": COLOUR}]
    forecast = {"is": "forecast", "readings": readings, "memory": [[7.5, 3, 0], [6.0, 4, 1]]}
    assert migrate(forecast, 2)["domain"] == ((6.0, 7.5, False), (2, 5, True), (0, 2, True))
    assert migrate(forecast | {"domain": [[0, 1, True]]}, 2)["domain"] == [[0, 1, True]]
    assert migrate(forecast, FORMAT) == forecast


def test_a_category_that_names_its_rare_values_gains_no_unnamed_ones():
    assert "has_unnamed" not in migrate(COLOUR | {"rare": ["teal"]}, 2)
    assert "has_unnamed" not in migrate(COLOUR | {"pools_rare": False}, 2)


def test_cleaning_leaves_no_exact_stand_in_as_the_end_of_a_domain():
    model = gf.Model.load(OPTIONS / "table-vary.gf")
    with pytest.warns(gf.GlassfoldWarning):
        cleaned = model.clean()
    before, after = ({c.name: c for c in m._task.columns}["spend"].domain for m in (model, cleaned))
    assert before[0] < after[0] < after[1] < before[1]
