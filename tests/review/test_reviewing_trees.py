"""The commands of a review, on an imported forest."""

import copy
import re

import numpy as np
import pytest
from samples import customers, notes
from sklearn.ensemble import RandomForestClassifier
from terms import numbers

import glassfold as gf
from glassfold.cli import main
from glassfold.review.validation import dossier, worked


def rows_of(count, seed):
    rows = customers(count, seed)
    return rows[["spend", "age", "churn"]].assign(red=1.0 * (rows.colour == "red"))


@pytest.fixture(scope="module")
def source():
    rows = rows_of(400, 0)
    forest = RandomForestClassifier(5, max_depth=4, max_features=None, random_state=0)
    return forest.fit(rows.drop(columns="churn"), rows.churn)


@pytest.fixture(scope="module")
def folder(source, tmp_path_factory):
    folder, new = tmp_path_factory.mktemp("trees"), rows_of(60, 2)
    rows_of(200, 1).to_csv(folder / "known.csv", index=False)
    with notes():
        gf.import_model(source, folder / "known.csv", "churn").save(folder / "forest.gf")
    chances = source.predict_proba(new.drop(columns="churn"))[:, 0]
    new.assign(old=chances).to_csv(folder / "new.csv", index=False)
    return folder


@pytest.fixture
def run(folder, capsys, monkeypatch):
    def run(command):
        with pytest.raises(SystemExit, match="0"):
            main(command.split())
        return "".join(capsys.readouterr())

    monkeypatch.chdir(folder)
    return run


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("show forest.gf", r"age .*, or missing.*forest, 5 trees.*imported trees' thresholds"),
        ("evaluate forest.gf new.csv", r"scored +model .*\nThe model "),
        ("drift forest.gf new.csv", "known.csv stand in for its training rows"),
        ("compare forest.gf column:old new.csv", "'left' is likelier.*No answer changed"),
        ("export forest.gf --out forest.onnx", "largest difference"),
        ("clean forest.gf --out clean.gf", "leaves trees as they are"),
    ],
)
def test_each_command_speaks_of_trees_and_not_of_a_network(run, command, expected):
    assert re.search(expected, said := run(command), re.DOTALL) and "network" not in said.lower()


def test_the_report_describes_explains_and_proves_the_forest(run, folder, source, monkeypatch):
    monkeypatch.setattr(worked, "_OF_A_KIND", 1)
    run("report forest.gf new.csv --out forest.html")
    text = re.sub(
        r"<(svg|style).*?</\1>|<footer.*", "", (folder / "forest.html").read_text(), flags=re.S
    )
    leaves = sum(tree.get_n_leaves() for tree in source.estimators_)
    assert f"a forest of 5 decision trees with {leaves} leaves" in text and "network" not in text
    assert "Shapley" in text and "gets another decision</small></th><td>60<" in text


def test_the_checksum_of_the_weights_covers_the_splits(source):
    moved = copy.deepcopy(source)
    moved.estimators_[0].tree_.threshold[0] += 0.25
    nets = [gf.from_forest(each) for each in (source, moved)]
    assert np.array_equal(*map(numbers, nets))
    assert len(set(map(dossier.checksum_of_weights, nets))) == 2
