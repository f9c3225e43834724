"""What a forecast learns from a small file, and what its own file keeps of that."""

import numpy as np
import pandas as pd
import pytest
from samples import notes, sales, trained

import glassfold as gf
from glassfold.data.readers.tables import read_table
from glassfold.data.schema.history import History
from glassfold.tasks.forecast.intervals import _conformal_margin
from glassfold.tasks.forecast.smoothing import _holt_winters, smoother_for_last
from glassfold.tasks.forecast.task import ForecastTask
from glassfold.tasks.options import Options

pytestmark = pytest.mark.filterwarnings("ignore::glassfold.GlassfoldWarning")


@pytest.mark.parametrize("share", [0.15, 0.5])
def test_a_large_known_effect_is_learnt_from_few_rows(share):
    random = np.random.default_rng(0)
    promo = np.append(random.random(131) < share, [True, False]).astype(int)
    rows = pd.DataFrame(
        {"week": pd.date_range("2020-01-05", periods=133, freq="W"), "promo": promo}
    )
    rows["sold"] = np.append(50 + 20 * promo[:131] + random.normal(0, 0.3, 131), [np.nan] * 2)
    model = trained(rows, "sold", time="week", known="promo", horizon=2, net="linear")
    assert list(model.predict(rows)) == pytest.approx([70, 50], abs=0.6)


@pytest.mark.parametrize("count", [1, 2, 3, 5, 8, 9, 30])
def test_an_interval_from_few_errors_covers_what_it_states(count):
    errors = np.abs(np.random.default_rng(0).normal(size=(10_000, count + 1)))
    covered = np.mean([last <= _conformal_margin(np.array(others)) for *others, last in errors])
    assert 0.89 < covered < 0.93


def test_last_rows_of_only_delimiters_are_skipped(tmp_path):
    (path := tmp_path / "sales.csv").write_text(sales(40).to_csv(index=False) + ",,\n,,\n")
    with notes():
        assert len(History.read(read_table(path), "sales", "date", None).panel[()]) == 40


def test_a_file_keeps_the_last_window_and_no_rare_name(tmp_path):
    each = [sales(60).assign(shop=shop, event=["", "fair"] * 30) for shop in ("north", "south")]
    each[0].loc[5, "event"] = "wedding of Quill"
    rows = pd.concat([*each, sales(60)[-2:].assign(shop="Quill's stall", event="")])
    options = {"series": "shop", "known": "event", "window": 4, "horizon": 2, "net": "linear"}
    trained(rows, "sales", time="date", epochs=1, **options).save(tmp_path / "model.gf")
    assert b"quill" not in (tmp_path / "model.gf").read_bytes().lower()
    model = gf.Model.load(tmp_path / "model.gf")
    kept = {name: series.values[:, 0].tolist() for name, series in model._task.remembered.items()}
    assert kept == dict.fromkeys([("north",), ("south",)], rows.sales[55:60].tolist())
    assert "the last 5 values" in model.show() and "names of 2 series" in model.show()


def test_the_smoothing_baseline_goes_on_from_its_state_as_from_the_whole_series():
    rows = sales(130)
    with notes():
        setup = ForecastTask.set_up(rows[:100], Options(rows, "sales", time="date", window=3))
    ys, lengths = rows.sales.to_numpy(), np.array([100, 101, 130])
    saved = smoother_for_last(setup.test.xs.stack, 0, 3)
    assert setup.task.smoothers == (saved,)
    found = _holt_winters(ys[97:], lengths - 97, 7, 9, saved)
    np.testing.assert_allclose(found, _holt_winters(ys, lengths, 7, 9), rtol=1e-6)
