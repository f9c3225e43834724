"""Decision rates, falling scores and `--fail-on`, on a model that is the true probability."""

import hashlib
import html
import json
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy
from samples import notes, told
from sklearn.metrics import roc_auc_score

import glassfold as gf
from glassfold.cli import main
from glassfold.review.guarantees.guarantee import Guarantee
from glassfold.review.validation.claim_checks import ClaimChecks
from glassfold.review.validation.histograms import Histogram
from glassfold.tasks.features import FeatureValues

pytestmark = pytest.mark.filterwarnings("ignore::glassfold.errors.GlassfoldWarning")


def loans(count, seed, shift=0.0, signal=1.0):
    random = np.random.default_rng(seed)
    rows = pd.DataFrame({"pay": random.normal(-shift, 1, count), "debt": random.normal(size=count)})
    risk = -2 + signal * (rows.debt - rows.pay) + random.logistic(size=count)
    return rows.round(4).assign(default=np.where(risk > 0, "yes", "no"))


def model_of(pay, debt):
    net = gf.layer([[0.0, 0, 0], [pay, debt, -2]], "identity")
    with notes():
        return deciding(
            gf.import_model(net, loans(10_000, 0), "default", threshold=0.2), favourable=0
        )


@pytest.fixture(scope="module")
def model():
    return model_of(-1, 1)


def refused(model, rows):
    return np.mean(np.array(model.predict(rows)) == "yes")


def deciding(model, **rule):
    return replace(model, _task=replace(model._task, target=replace(model._task.target, **rule)))


def from_an_older_file(model):
    profile = {
        k: v for k, v in model._origin.profile.items() if k not in ("decisions", "threshold")
    }
    return replace(model, _origin=replace(model._origin, profile=profile))


def kinds(result):
    return {finding["kind"]: finding["severity"] for finding in result.findings}


def test_like_rows_give_no_finding(model):
    found = model.drift(loans(5000, 1), fail_on="low")
    assert (found.findings, found.failed) == ([], False)


@pytest.mark.parametrize("kept", [lambda model: model, from_an_older_file])
def test_refusals_that_rise_from_33_to_41_in_a_hundred_are_reported(model, kept):
    rows = loans(5000, 1, shift=0.3).drop(columns="default")
    found = kept(model).drift(rows)
    no, yes = found.decisions
    assert (yes["decision"], yes["rate"]) == ("yes", refused(model, rows))
    assert (yes["training_rate"], yes["rate"]) == pytest.approx((0.33, 0.41), abs=0.02)
    assert no["change"] == pytest.approx(-yes["change"]) and found.scores is None
    assert kinds(found)["decisions"] in ("medium", "high") and "'yes' goes from 3" in str(found)
    assert max(found.columns[0]["psi"], found.predictions["psi"]) < 0.12 and found.drifted == [
        "pay"
    ]


def test_a_new_threshold_is_no_drift(model):
    moved, rows = deciding(model, threshold=0.4), loans(5000, 1)
    found = moved.drift(rows)
    assert found.decisions[1]["training_rate"] == pytest.approx(refused(moved, rows), abs=0.02)
    assert found.findings == []


def test_a_shift_is_graded_by_its_size():
    random = np.random.default_rng(0)
    histogram = Histogram.of(FeatureValues("x", random.normal(size=50_000)))
    shifts = (
        FeatureValues("x", random.normal(by, 1, 50_000)) for by in (0.05, 0.15, 0.3, 0.4, 0.6)
    )
    grades = [histogram.shift(shifted).severity(1) for shifted in shifts]
    assert grades == [None, "low", "low", "medium", "high"]


def test_an_auc_that_falls_to_65_is_reported_though_no_input_moved(model):
    rows = loans(4000, 1, signal=0.4)
    rows.loc[3000:, "default"] = None  # not known yet
    found, chances = model.drift(rows), model.predict(rows).to_frame()["p(yes)"]
    auc = roc_auc_score(rows.default[:3000], chances[:3000])
    assert auc == pytest.approx(0.65, abs=0.025) and found.drifted == []
    assert (found.scores["rows"], found.scores["metrics"]["auc"]) == (
        3000,
        pytest.approx(auc, abs=1e-5),
    )
    assert found.scores["test_metrics"] == model.evaluation.metrics
    assert kinds(found)["performance"] == "high" and f"fallen to {auc:.4f}" in str(found)


def test_labels_that_cannot_be_read_are_named_and_the_rest_is_still_checked(model):
    with notes() as said:
        found = model.drift(loans(500, 1, shift=1).assign(default="pending"))
    assert found.scores is None and found.drifted == ["pay"] and told(said, "not scored", "pending")


def test_gini_and_ks_are_those_of_their_definitions(model):
    rows = loans(1000, 1)
    chances, is_bad = model.predict(rows).to_frame()["p(yes)"], rows.default == "yes"
    scores = model.evaluate(rows).metrics
    assert scores["gini"] == pytest.approx(scipy.stats.somersd(is_bad, chances).statistic, abs=1e-5)
    assert scores["ks"] == pytest.approx(
        scipy.stats.ks_2samp(chances[is_bad], chances[~is_bad]).statistic
    )


def test_a_comparison_finds_fault_only_with_the_challenger(model):
    worse, rows = model_of(-1, 0), loans(2000, 1)
    assert kinds(model.compare(worse, rows))["performance"] == "high"
    assert "performance" not in kinds(worse.compare(model, rows))
    rows["old"] = model.predict(rows).to_frame()["p(yes)"]
    assert worse.compare("column:old", rows, fail_on="high").failed
    stricter = deciding(model, threshold=0.15)
    (finding,) = model.compare(stricter, rows).findings
    rates = (f"{refused(one, rows):.0%}" for one in (model, stricter))
    assert "'yes' goes from {} (the first model) to {}".format(*rates) in finding["message"]


def test_each_command_exits_with_1_at_its_severity(model, tmp_path, monkeypatch, capsys):
    def run(command):
        with pytest.raises(SystemExit) as stopped:
            main(command.split())
        return stopped.value.code, *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    model.save("a.gf"), deciding(model, threshold=0.16).save("b.gf")
    loans(3000, 1, shift=0.25).to_csv("rows.csv", index=False)
    for command in ("drift a.gf rows.csv", "compare a.gf b.gf rows.csv"):
        gates = ("", "--fail-on high", "--fail-on Medium", "--fail-on low")
        assert [run(f"{command} {gate}")[0] for gate in gates] == [0, 0, 1, 1]
    command = "report a.gf rows.csv --out r.html --no-rows"
    status, _, said = run(f"{command} --fail-on serious")
    assert status == 2 and "'high', 'medium', 'low'" in said and not (tmp_path / "r.html").exists()
    status, printed, _ = run(f"{command} --fail-on low --json")
    assert status == 1 and json.loads(printed)["failed"] and (tmp_path / "r.html").exists()


def table_after(page, marker):
    table = page[page.index(marker) :].partition("</table>")[0]
    rows = re.findall(r"<tr.*?</tr>", re.sub(r"<small>.*?</small>", "", table), re.DOTALL)
    return [[*map(html.unescape, re.findall(r"<t[hd][^>]*>([^<]*)", row))] for row in rows]


@pytest.fixture(scope="module")
def reported(model, tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("report"), loans(2000, 1, signal=0.4)
    rows["sex"] = np.where((rows.pay < 0) & (rows.index % 4 > 0), "f", "m")
    rows.to_csv(file := folder / "rows.csv", index=False)
    report = model.report(file, folder / "r.html", protected="sex", no_rows=True)
    rows = rows.join(model.predict(rows).to_frame())
    return rows, file, report, (folder / "r.html").read_text(encoding="utf-8")


def test_the_score_bands_are_the_deciles(reported):
    rows, *_, page = reported
    bands = (rows.default == "yes").groupby(pd.qcut(rows["p(yes)"], 10), observed=True)
    _, *found = table_after(page, 'id="bands"')
    counts, shares, caught = ([float(row[i].rstrip("%")) for row in found] for i in (1, 3, 4))
    assert counts == pytest.approx([*bands.size()[::-1]], abs=1)
    assert shares == pytest.approx([*100 * bands.mean()[::-1]], abs=0.51)
    assert caught == pytest.approx(
        [*100 * bands.sum()[::-1].cumsum() / bands.sum().sum()], abs=0.51
    )


def test_the_ratio_of_approval_rates_is_in_the_table_and_the_finding(reported):
    rows, _, report, page = reported
    rates = (rows.prediction == "no").groupby(rows.sex).mean()
    titles, *groups = table_after(page, "<h3>sex</h3>")
    ratio = f"{rates['f'] / rates['m']:.2f}"
    assert titles[-1] == "ratio of approval rates"
    assert {group[0]: group[-1] for group in groups} == {"f": ratio, "m": "1.00"}
    assert f"a ratio of {ratio}, which is under four fifths" in str(report)


def test_the_page_grades_as_the_json_does_and_can_be_signed(reported):
    _, file, report, page = reported
    assert kinds(report)["performance"] == "high"
    grades = re.findall(r'<li class="(\w+)"><b>(\w+)\.</b>', page)
    assert grades == [(one["severity"], one["severity"].title()) for one in report.findings]
    signed = page[page.index('id="sign-off"') :]
    assert hashlib.sha256(file.read_bytes()).hexdigest() in signed and "Reviewed by" in signed


def test_only_a_variation_that_was_asked_for_can_fail(model, reported, tmp_path):
    _, _, report, page = reported
    assert "robustness" not in kinds(report) and "refuted" not in page
    assert "near the boundary" in page
    asked = model.report(loans(60, 1), tmp_path / "r.html", vary={"pay": 1}, no_rows=True)
    assert kinds(asked)["robustness"] == "low" and "refuted" in (tmp_path / "r.html").read_text()


CLAIMS = """
[[claim]]
name = "Deep debt is refused"
always = "yes"
where = "debt>=2"

[[claim]]
name = "Pay <helps>"
decreasing = "pay"
"""


def test_a_report_proves_a_files_claims_or_those_that_the_model_remembers(model, tmp_path):
    def claims_in(model, **options):
        report = model.report(loans(200, 1), tmp_path / "r.html", no_rows=True, **options)
        page = (tmp_path / "r.html").read_text(encoding="utf-8")
        sums = re.findall(r"SHA-256 of the claims.*?<code>(\w+)", page)
        table = page[page.index('id="guarantees"') :].partition("</table>")[0]
        return [one for one in report.findings if one["kind"] == "guarantee"], table, sums

    (file := tmp_path / "claims.toml").write_text(CLAIMS)
    (finding,), table, sums = claims_in(model, claims=file)
    assert finding["severity"] == "high" and "is refused' is refuted" in finding["message"]
    assert re.search("Deep debt.*>refuted<.*Pay &lt;helps&gt;.*>proved<", table, re.DOTALL)
    assert sums[0] == hashlib.sha256(file.read_bytes()).hexdigest() and "acts on" not in table
    repaired = model.repair(rows := loans(2000, 2), claims=file)
    findings, table, remembered = claims_in(repaired)
    changed = np.sum((rows.debt >= 2) & (np.array(model.predict(rows)) == "no"))
    assert not findings and remembered == sums[1:] and f"changes {changed} decision" in table
    file.write_text(CLAIMS.replace("debt>=2", "dept>=2"))
    with pytest.raises(gf.GlassfoldError, match=r"line 5.*'debt'"):
        claims_in(model, claims=file)


def test_a_claim_that_is_not_settled_is_a_medium_finding():
    unsettled = Guarantee("unknown", "pay helps", ["every input"], "", name="Rule 1")
    (finding,) = ClaimChecks([unsettled], {}, {}).findings()
    assert finding.severity == "medium" and "'Rule 1' is unknown" in finding.message
