"""A mistake of glassfold's, or a library that has changed, is never blamed on the user's file."""

import checkpoints
import numpy as np
import pandas as pd
import pytest

import glassfold as gf
from glassfold.cli import main
from glassfold.errors import raise_if_ours

MISTAKES = {
    "a name that a library dropped": lambda *_, **__: np.no_such_function,
    "a method that an object lacks": lambda *_, **__: pd.DataFrame().no_such_method,
    "a module that is not there": lambda *_, **__: __import__("no_such_module"),
    "a call whose arguments changed": lambda *_, **__: np.stack(no_such_argument=1),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    checkpoints.bert(folder / "bert")
    gf.save(net := gf.dense(2, "relu").init(gf.Array(2)), folder / "net.gf")
    gf.to_onnx(net, folder / "net.onnx")
    pd.DataFrame({"a": [1, 2], "b": [3, 4]}).to_excel(folder / "rows.xlsx", index=False)
    return folder


@pytest.mark.parametrize("mistake", MISTAKES)
@pytest.mark.parametrize(
    ("broken", "command"),
    [
        ("glassfold.formats.model_file.decode", "show net.gf"),
        ("glassfold.formats.pretrained.bert.lookup", "import bert --out x.gf"),
        ("tokenizers.Tokenizer.from_str", "import bert --out x.gf"),
        ("huggingface_hub.snapshot_download", "import hf:owner/model --out x.gf"),
        ("glassfold.formats.onnx.importing.interpreter._result", "show net.onnx"),
        ("openpyxl.load_workbook", "train rows.xlsx --target a --out x.gf"),
    ],
)
def test_a_mistake_of_ours_is_an_internal_error(
    folder, monkeypatch, capsys, broken, command, mistake
):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(broken, MISTAKES[mistake])
    with pytest.raises(SystemExit) as stopped:
        main(command.split())
    said = capsys.readouterr().err
    assert stopped.value.code == 70 and "fault in glassfold" in said and "damaged" not in said


def test_any_error_after_the_checksum_is_ours(folder):
    from glassfold.formats import model_file

    with pytest.raises(KeyError):
        model_file.read(folder / "net.gf", lambda contents: contents.networks["no such network"])


def test_data_of_the_wrong_shape_is_still_the_files_fault(tmp_path):
    with pytest.raises(AttributeError) as wrong_shape:
        [1, 2].items()
    raise_if_ours(wrong_shape.value)
    (checkpoints.bert(tmp_path) / "modules.json").write_text('[{"type": 3}]')
    with pytest.raises(gf.GlassfoldError, match="do not describe one model"):
        gf.import_model(tmp_path)
