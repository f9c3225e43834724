"""A class may be named like a missing value."""

import numpy as np
import pandas as pd
import pytest
from samples import notes, told, trained

import glassfold as gf
from glassfold.data.schema.targets import Classes
from glassfold.data.writing import as_csv
from glassfold.tasks.options import Options
from glassfold.tasks.rows import read_labelled, split_table


def table(counts):
    labels = [label for label, count in counts.items() for _ in range(count)]
    return pd.DataFrame({"x": np.arange(len(labels)) / 7, "y": labels})


@pytest.mark.parametrize("form", ["frame", "csv", "xlsx"])
@pytest.mark.parametrize(
    ("counts", "classes"),
    [
        ({"EU": 20, "NA": 20, "SA": 20}, "EU NA SA"),
        ({"EU": 40, "NA": 3, "SA": 40, "": 5}, "EU NA SA"),
        ({"Ca": 30, "K": 30, "Mg": 30, "Na": 4}, "Ca K Mg Na"),
        ({"APAC": 20, "EMEA": 30, "NA": 25}, "APAC EMEA NA"),
        ({"fail": 20, "N/A": 20, "pass": 20, "?": 20}, "fail N/A pass"),
        ({"alternative": 20, "null": 20}, "alternative null"),
        ({"mild": 30, "None": 3, "severe": 30, "NA": 3}, "mild None severe"),
        ({"cat": 30, "dog": 30, "NA": 6, "nan": 30}, "cat dog"),
        ({"no": 20, "yes": 20, "NA": 20}, "no yes"),
        ({"0": 20, "1": 20, "2": 20, "NA": 20}, "0 1 2"),
    ],
)
def test_which_labels_are_classes(counts, classes, form, tmp_path):
    rows = data = table(counts)
    if form != "frame":
        data = tmp_path / f"rows.{form}"
        (rows.to_csv if form == "csv" else rows.to_excel)(data, index=False)
    with notes():
        target, *parts = split_table(data, Options(data, "y"))
        scored = read_labelled(target, data)
    assert target.labels == tuple(classes.split())
    assert sum(map(len, parts)) == len(scored) == rows.y.isin(target.labels).sum()


def test_a_category_of_a_data_frame_is_a_class_however_rare():
    rows = table({"Asia": 40, "Europe": 40, "NA": 3, None: 2}).astype({"y": "category"})
    with notes():
        assert split_table(rows, Options(rows, "y"))[0].labels == ("Asia", "Europe", "NA")


def test_a_model_without_such_a_class_takes_it_as_missing():
    with notes() as said:
        assert (
            len(read_labelled(Classes("y", ("EU", "SA")), table({"EU": 5, "NA": 5, "SA": 5}))) == 10
        )
    assert told(said, "Left out 5 rows")


def test_the_class_is_predicted_saved_and_scored(tmp_path):
    rows = table({"EU": 30, "NA": 30, "SA": 30})
    trained(rows, "y", net="mlp", epochs=30).save(tmp_path / "model.gf")
    model = gf.Model.load(tmp_path / "model.gf")
    with notes():
        predicted, scores = model.predict(rows), model.evaluate(rows)
    assert predicted[45] == "NA" and as_csv(predicted.to_frame()).split("\n")[46].startswith("NA,")
    assert scores.rows == 90
    assert scores.metrics["accuracy"] == pytest.approx(np.mean(np.array(predicted) == rows.y))
