"""VNN-LIB properties, and the competition's files."""

import csv
from unittest.mock import Mock

import numpy as np
import pytest

import glassfold as gf
from glassfold.formats import vnnlib
from glassfold.model.bare import Bare, opened
from glassfold.review import competition


def declared(inputs=2, outputs=2):
    names = [f"X_{i}" for i in range(inputs)] + [f"Y_{i}" for i in range(outputs)]
    return "".join(f"(declare-const {name} Real)\n" for name in names)


BOX = "(assert (>= X_0 0)) (assert (<= X_0 0.1)) (assert (<= (- 1) X_1)) (assert (<= X_1 1e0))"


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        (BOX + "(assert (>= Y_0 0.1001))", "proved"),
        (BOX + "(assert (>= Y_0 0.0999)) ; a comment (", "refuted"),
        (BOX + "(assert (>= Y_0 0.09)) (assert (<= Y_0 Y_1)) (assert (< Y_1 0.08))", "proved"),
        (BOX + "(assert (or (and (> Y_0 5)) (<= (+ (* 0.1 Y_0) Y_1) -0.99)))", "refuted"),
        (
            "(assert (or (and (= X_0 0) (= X_1 0) (> Y_0 1)) (and (= X_0 2) (= X_1 0) (> Y_0 1))))",
            "refuted",
        ),
    ],
)
def test_a_vnnlib_file_describes_the_unsafe_case(text, verdict, tmp_path):
    (path := tmp_path / "p.vnnlib").write_text(declared() + text)
    assert Bare(gf.layer(np.float32(np.eye(2, 3)))).verify(path).verdict == verdict


@pytest.mark.parametrize(("threshold", "verdict"), [(199.6, "proved"), (199.4, "refuted")])
def test_a_union_of_boxes_is_one_problem(threshold, verdict, tmp_path, monkeypatch):
    """Each problem has a cost that no timeout cuts short, so 200 of them would overrun it."""
    boxes = (f"(and (>= X_0 {i}) (<= X_0 {i}.5) (>= X_1 0) (<= X_1 1))" for i in range(200))
    text = f"(assert (or {' '.join(boxes)})) (assert (>= Y_0 {threshold}))"
    (path := tmp_path / "p.vnnlib").write_text(declared() + text)
    monkeypatch.setattr(competition, "verify", spy := Mock(wraps=gf.verify))
    proofs = Bare(gf.layer(np.float32(np.eye(2, 3)))).verify(path)
    assert (proofs.verdict, spy.call_count) == (verdict, 1)
    assert verdict == "proved" or 199.4 <= proofs.counterexample[0] <= 199.5


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (declared(3) + BOX, "declares 3 inputs"),
        (declared() + BOX, "nothing of the outputs"),
        (declared() + "(assert (>= Y_0 0))", "X_0 needs both"),
        (declared() + BOX + "(assert (<= X_0 X_1))", "only boxes"),
        (declared() + BOX + "(assert (<= (* Y_0 Y_1) 1))", "linear"),
        (declared() + BOX + "(assert (not (<= Y_0 1)))", "no comparison"),
        (declared() + BOX + "(assert (<= X_0 -1)) (assert (<= Y_0 1))", "no input satisfies"),
        (declared() + BOX + "(assert (or (<= Y_0 1) (<= Y_1 1)))" * 40, "spreads past"),
        ("(" * 1000, "nested"),
    ],
)
def test_what_cannot_be_read_as_a_property_is_refused(text, message):
    with pytest.raises(gf.GlassfoldError, match=message):
        vnnlib.parse(text, "p", 2, 2)


@pytest.mark.parametrize(("folder", "chosen"), [("acasxu", [1, 5, 11, 13]), ("mnist_fc", [2, 3])])
def test_the_competitions_verdicts(shared, folder, chosen):
    folder = shared / "data" / folder
    with (folder / "verdicts.csv").open() as file:
        rows = list(csv.DictReader(file))
    for row in (rows[i] for i in chosen):
        proofs = opened(folder / row["network"]).verify(folder / row["property"], timeout=600)
        assert proofs.to_dict()["result"] == row["verdict"]
