"""A row gets the same answer, flags and reasons alone, in any batch, and in any form."""

import datetime
import decimal
import functools
import json
import multiprocessing
import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from samples import customers, trained

import glassfold as gf
from glassfold.cli import main
from glassfold.data.notes import holding_notes
from glassfold.data.readers import tables
from glassfold.data.readers.records import Records
from glassfold.data.schema.columns import CategoryColumn
from glassfold.flat_graph import schedule
from glassfold.flat_graph.blas_threads import one_blas_thread
from glassfold.flat_graph.forests import shapley_tables
from glassfold.tasks.table import inputs, record_inputs

pytestmark = pytest.mark.filterwarnings("ignore::glassfold.errors.GlassfoldWarning")
BLANKS = [None, np.nan, pd.NA, pd.NaT, "", " ", "n/a", "?"]
NUMBERS = [
    *(0, 1, -0.0, 1.0, 41, 41.5, 1e6, 1e31, np.inf, 10**20, True, False),
    *(np.float32(80.1), np.float64(33), np.int64(20), np.int8(20), decimal.Decimal("1.234")),
    *("41", " 99.5 ", "99,5", "1.234", "1,234", "$1,200.50", "5%", "1e2", "1e999", "1_0", "soon"),
]
WORDS = ["red", " RED", "blue.", "green", "Yes", "no", "y", "1", "1.0", "2", "=1", b"red", ["red"]]
DATES = [
    *("2021-05-01", "2019-01-01", "2021-05-01 10:30", "2021-05-01T23:00:00-05:00", "2021-13-01"),
    *("03/04/2021", "13/04/2021", "04/13/2021", datetime.date(2021, 5, 1), 44000),
    *(pd.Timestamp("2021-05-01"), pd.Timestamp("2021-05-01", tz="Asia/Tokyo")),
]
ODD = {
    "customer_id": [7, "007", " x ", 7.0, None, True],
    **dict.fromkeys(["spend", "age"], BLANKS + NUMBERS),
    **dict.fromkeys(["colour", "member", "grade"], BLANKS + WORDS + NUMBERS[:6] + NUMBERS[9:12]),
    "joined": BLANKS + DATES,
}


def rows(count=300, seed=0):
    table = customers(count, seed).drop(columns=["code", "country"])
    table["grade"] = np.resize(np.array(["1", "2", "1,5", None], object), count)
    return table


@functools.cache
def model(target="churn", matching="loose"):
    if matching == "loose":
        options = {"id": "customer_id", "categorical": "grade", "epochs": 1}
        return trained(rows(), target, net="forest" if target == "churn" else "additive", **options)
    task = model(target)._task
    columns = [
        replace(c, matching=matching) if isinstance(c, CategoryColumn) else c for c in task.columns
    ]
    return replace(model(target), _task=replace(task, columns=tuple(columns)))


def outcome(model, data, **options):
    """Return everything that a caller can see."""
    with holding_notes() as notes:
        try:
            answer = model.predict(data, **options)
        except gf.GlassfoldError as error:
            return str(error)
    return answer.to_dict(), [note.text for note in notes]


def by_the_rules(model, records, **options):
    return outcome(model, tables.read_table(pd.DataFrame(records)), **options)


@pytest.mark.parametrize("name", ODD)
def test_every_odd_cell_is_read_as_in_a_table_both_at_first_and_from_memory(name):
    record = rows(1, seed=1).iloc[0].to_dict()
    for value in ODD[name]:
        records = [record | {name: value}]
        expected = by_the_rules(model(), records)
        for data in (records, records, pd.DataFrame(records)):
            assert outcome(model(), data) == expected, value


@pytest.mark.parametrize("matching", ["loose", "exact", "number"])
def test_what_is_remembered_holds_beside_any_other_rows(matching):
    dice, plain = random.Random(0), rows(50, seed=1).to_dict("records")
    for _ in range(40):
        records = [dict(record) for record in dice.sample(plain, dice.randint(1, 3))]
        for name in dice.sample(sorted(ODD), 2):
            for record in records:
                record[name] = dice.choice([record[name], dice.choice(ODD[name])])
        strict, marks = dice.random() < 0.3, dice.choice([None, None, "comma"])
        with gf.reading(decimal=marks, dates=dice.choice([None, "day-first", "month-first"])):
            expected = by_the_rules(model(matching=matching), records, strict=strict)
            assert outcome(model(matching=matching), records, strict=strict) == expected, records


def test_a_familiar_record_needs_no_table(monkeypatch):
    records = rows(40).to_dict("records")
    expected = outcome(model(), records)
    monkeypatch.setattr(Records, "table", None)
    assert outcome(model(), records) == outcome(model(), rows(40)) == expected
    assert model().predict([records[0] | {"spend": -5.25}]).to_dict()["flags"][0][0] == "spend"


def test_columns_are_found_as_in_a_table():
    first, second = rows(2).to_dict("records")
    shouted = {f" {name.upper()}": value for name, value in first.items()}
    partial = {name: second[name] for name in reversed(second) if name != "age"}
    typed = rows(3).astype({"spend": "float32", "age": "Float32", "colour": "category"})
    for records in ([shouted], [first, partial], [partial], typed):
        assert outcome(model(), records) == by_the_rules(model(), records)
    assert "several columns named 'age'" in outcome(model(), [first | {"age ": 1}])
    assert "is empty" in outcome(model(), [{}])


def by_row(answer):
    document = answer.to_dict()
    keys = document.keys() - {"classes", "coverage", "ids"}
    return [{key: document[key][row] for key in keys} for row in range(len(answer))]


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("target", ["churn", "spend"])
def test_a_row_gets_one_answer_in_every_form_and_batch(target, strict, tmp_path, monkeypatch):
    table = rows(60, seed=2).round({"spend": 0}).astype({"age": "Int64", "spend": int})
    table.loc[::7, "colour"], table.loc[::11, "age"] = "green", 200
    table.to_csv(path := tmp_path / "rows.csv", index=False)
    predict = functools.partial(model(target).predict, reasons=3, strict=strict)
    records, expected = table.to_dict("records"), by_row(predict(path))
    assert {bool(row["flags"]) for row in expected} == {False, True}
    assert by_row(predict(records)) == by_row(predict(table)) == expected
    assert by_row(predict(records[::-3])) == expected[::-3]
    for row in range(15):
        alone = by_row(predict([records[row]]))
        assert alone == by_row(predict(table[row : row + 1])) == [expected[row]]

    whole = predict(path)
    monkeypatch.setattr(tables.read_parts, "__defaults__", (8 * 7, False))
    monkeypatch.setattr(inputs, "PART_CELLS", 8 * 7)
    assert len(list(tables.read_parts(path))) > 5
    for parts in (predict(path), predict(tables.read_table(path))):
        assert parts.to_dict() == whole.to_dict()
        pd.testing.assert_frame_equal(parts.to_frame(), whole.to_frame())


def test_the_command_prints_in_parts_what_python_gives_whole(tmp_path, monkeypatch, capsys):
    rows(60, seed=2).to_csv(path := tmp_path / "rows.csv", index=False)
    model().save(saved := tmp_path / "model.gf")
    whole, out = model().predict(path, reasons=2, strict=True), tmp_path / "out.csv"
    monkeypatch.setattr(tables.read_parts, "__defaults__", (8 * 7, False))
    with pytest.raises(SystemExit, match="3"):
        main(
            [*map(str, ["predict", saved, path, "--reasons=2", "--strict", "--json", "--out", out])]
        )
    assert capsys.readouterr().out == json.dumps(whole.to_dict()) + "\n"
    assert out.read_text() == whole.to_frame().to_csv(index=False, lineterminator="\n")


def test_memory_is_bounded_and_is_no_part_of_the_model(monkeypatch):
    monkeypatch.setattr(record_inputs, "_MOST_REMEMBERED", 3)
    record, task = rows(1).iloc[0].to_dict(), model()._task
    reader = record_inputs.RecordReader(task.layout, task.roles, np.float32)
    for spaces in range(9):
        reader.read(Records.of([record | {"colour": "rEd" + " " * spaces}]), strict=False)
    assert max(map(len, reader._known)) <= 4
    model().predict([record | {"colour": "rEd"}])
    assert b"rEd" not in pickle.dumps(model())


def test_threads_get_their_own_answers_and_notes():
    records = rows(48, seed=3).to_dict("records")
    calls = [[r | {"colour": f"new {n}"} if n % 3 else r] for n, r in enumerate(records)]
    fresh = pickle.loads(pickle.dumps(model()))  # so that they all find its caches empty
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(functools.partial(outcome, fresh, reasons=2), calls))
    assert answers == [outcome(model(), call, reasons=2) for call in calls]
    assert "'new 1'" in answers[1][1][0]


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_predicts_files_and_records(tmp_path, monkeypatch):
    rows(3000).to_csv(path := tmp_path / "rows.csv", index=False)
    monkeypatch.setattr(tables.read_parts, "__defaults__", (8 * 500, False))

    def outcomes():
        return [outcome(model(), data, reasons=2) for data in (path, rows(2).to_dict("records"))]

    def check():
        assert outcomes() == expected

    expected = outcomes()  # this starts Arrow's threads, and ours
    (child := multiprocessing.get_context("fork").Process(target=check, daemon=True)).start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def released(name):
    path = Path(__file__).parents[1] / "released" / "format-3" / "options" / f"table-{name}.gf"
    return gf.Model.load(path), pd.read_csv(path.with_suffix(".csv"))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_process_forked_during_another_threads_first_prediction_predicts(monkeypatch):
    (loaded, table), make = released("limits"), schedule.make_schedule
    inside, forked = threading.Event(), threading.Event()

    def slowly(*given):
        if not inside.is_set():
            inside.set()
            forked.wait()
        return make(*given)

    monkeypatch.setattr(schedule, "make_schedule", slowly)
    (thread := threading.Thread(target=loaded.predict, args=[table], daemon=True)).start()
    assert inside.wait(60)
    child = multiprocessing.get_context("fork").Process(target=loaded.predict, args=[table])
    child.start()
    forked.set()
    thread.join()
    child.join(20)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.parametrize("beside", [None, 1.5])
@pytest.mark.parametrize("copies", [1, 600])
def test_a_float32_in_a_dict_is_read_alike_beside_any_cell(beside, copies):
    loaded, table = released("limits")
    columns = [
        replace(c, domain=(0.0, 0.1, False, False)) if c.name == "spend" else c
        for c in loaded._task.columns
    ]
    loaded = replace(loaded, _task=replace(loaded._task, columns=tuple(columns)))
    record = table.iloc[0].to_dict() | {"spend": np.float32(0.1)}
    batch = [record, record | {"spend": beside}] * copies
    assert by_row(loaded.predict(batch))[0] == by_row(loaded.predict([record]))[0]


def test_a_reason_quotes_a_float32_alike_in_few_rows_and_in_many():
    loaded, table = released("columns")
    table = table.head(12).astype({"age": "float32"})
    table.loc[3, "age"] = np.nan
    few, many = (loaded.predict(each, reasons=9) for each in (table, tables.read_table(table)))
    assert few.to_dict() == many.to_dict()


def test_an_id_named_like_a_detail_is_joined_from_every_part(tmp_path, monkeypatch):
    loaded, table = released("limits")
    task = replace(loaded._task, roles=replace(loaded._task.roles, id=("coverage",)))
    table.assign(coverage="full").to_csv(path := tmp_path / "rows.csv", index=False)
    monkeypatch.setattr(tables.read_parts, "__defaults__", (10, False))
    frame = replace(loaded, _task=task).predict(path).to_frame()
    assert list(frame["coverage"]) == ["full"] * len(table)


def test_shapley_values_are_tabulated_on_one_thread_of_blas(monkeypatch):
    (loaded, table), tabulate, users = released("forest"), shapley_tables._table, []

    def watched(*given):
        users.append(one_blas_thread._users)
        return tabulate(*given)

    monkeypatch.setattr(shapley_tables, "_table", watched)
    loaded.predict(table, reasons=2)
    assert users
    assert all(users)
