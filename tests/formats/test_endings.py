"""Nothing is written under a name that says another format."""

import gzip

import onnx
import pytest

import glassfold as gf
from glassfold.cli import main
from glassfold.model.bare import bare_model

NET = gf.layer([[2.0, 1.0]])


def status_of(command):
    with pytest.raises(SystemExit) as stopped:
        main(command.split())
    return stopped.value.code


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gf.save(NET, "net.gf")


@pytest.mark.parametrize("name", ["model.csv", "model.pmml", "model.onnx.json", "model.gz"])
def test_onnx_is_not_written_under_another_formats_name(name, tmp_path, capsys):
    for export in (bare_model(NET).export, lambda path: gf.to_onnx(NET, path)):
        with pytest.raises(gf.GlassfoldError, match=r"must end in \.onnx"):
            export(name)
    assert status_of(f"export net.gf --out {name}") == 2
    assert "must end in .onnx" in capsys.readouterr().err and not (tmp_path / name).exists()


def test_an_export_is_gzipped_if_its_name_says_so(tmp_path):
    bare_model(NET).export("a.ONNX.gz"), gf.to_onnx(NET, "b.onnx.gz")
    for name in ("a.ONNX.gz", "b.onnx.gz"):
        assert onnx.load_from_string(gzip.decompress((tmp_path / name).read_bytes())).graph.node


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("predict net.gf x.csv --out p.parquet", "only written as CSV"),
        ("compare net.gf net.gf x.csv --out p.xlsx", "only written as CSV"),
        ("train x.csv --target y --out m.onnx", "a model file is not a .onnx file"),
        ("import x.onnx --out m.pmml", "a model file is not a .pmml file"),
    ],
)
def test_no_command_writes_under_another_formats_name(command, message, tmp_path, capsys):
    assert status_of(command) == 2 and message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["net.gf"]


def test_a_network_is_not_saved_under_another_formats_name():
    with pytest.raises(gf.GlassfoldError, match=r"not a \.onnx file"):
        gf.save(NET, "net.onnx")
