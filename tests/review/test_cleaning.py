"""A file from an earlier release can be made fit to share."""

import base64
from pathlib import Path

import numpy as np
import pytest
import releasing
from samples import notes, told

import glassfold as gf

pytestmark = pytest.mark.filterwarnings("ignore::glassfold.errors.GlassfoldWarning")

RELEASED = Path(__file__).parent.parent / "released"
MODELS = sorted([*RELEASED.glob("format-[12]/*.gf"), *RELEASED.glob("format-[12]/options/*.gf")])


def cleaned(path, folder, data=None):
    gf.Model.load(path).clean(data).save(folder / "clean.gf")
    return gf.Model.load(folder / "clean.gf"), (folder / "clean.gf").read_bytes()


@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.relative_to(RELEASED).as_posix())
def test_a_cleaned_file_has_the_same_network_and_no_checksum_of_a_row(path, tmp_path):
    old, (new, content) = gf.Model.load(path), cleaned(path, tmp_path)
    assert new.net == old.net and new.evaluation == old.evaluation
    first_rows = base64.b64encode(old._origin.old_checksums()[:3].tobytes())
    assert not new._origin.checksums and not (first_rows and first_rows in content)
    assert b".png" not in content
    assert ("glassfold clean" in old.show(), "glassfold clean" in new.show()) == (
        bool(old._origin.rows),
        False,
    )


@pytest.fixture(scope="module")
def training_data(tmp_path_factory):
    trainings = releasing.trainings(tmp_path_factory.mktemp("released"))
    return {name: data for name, data, _ in trainings}


@pytest.mark.parametrize(
    "name",
    ["table-columns", "text-ordered", "tree-lstm", "translation-word-char", "forecast-known"],
)
def test_with_its_data_a_cleaned_model_still_knows_that(name, training_data, tmp_path):
    path, data = RELEASED / "format-2" / "options" / f"{name}.gf", training_data[name]
    old, (new, _) = gf.Model.load(path), cleaned(path, tmp_path, data)
    again = data.iloc[:, ::-1] if hasattr(data, "iloc") else data[::-1]
    assert new.evaluate(again).seen >= old.evaluate(data).seen > 0
    assert "however rare" not in new.show()


def test_with_its_data_the_rare_categories_go_and_other_rows_are_predicted_alike(
    training_data, tmp_path
):
    path, rows = (
        RELEASED / "format-2" / "options" / "table-columns.gf",
        training_data["table-columns"],
    )
    old, (new, content) = gf.Model.load(path), cleaned(path, tmp_path, rows)
    counts = rows.drop(rows.index[np.array(old._origin.set_aside) - 1])["shop"].value_counts()
    rare = counts.index[counts < 3]
    assert len(rare) and all(f'"{shop}\\"'.encode() in path.read_bytes() for shop in rare[:1])
    assert not any(f'"{shop}\\"'.encode() in content for shop in rare)
    common = rows[rows["shop"].isin(counts.index[counts >= 3])]
    assert list(new.predict(common)) == list(old.predict(common))


def test_without_its_data_cleaning_says_what_is_left_and_other_data_is_refused(training_data):
    model = gf.Model.load(RELEASED / "format-2" / "options" / "table-columns.gf")
    with notes() as said:
        assert "however rare" in model.clean().show()
    assert told(said, "still names its rare categories")
    with pytest.raises(gf.GlassfoldError, match="does not recognise"):
        model.clean(training_data["table-columns"].assign(age=1))
