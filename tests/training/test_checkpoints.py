"""The progress of an unfinished run is lost only if the user says so."""

import numpy as np
import optax
import pytest
from samples import customers, trained

import glassfold as gf
from glassfold.cli import main
from glassfold.model.model import Model
from glassfold.training.trainer import Trainer

XS = np.random.default_rng(0).normal(size=(20, 2))
YS = XS[:, :1]
NET = gf.dense(1).init(gf.Array(2))


def interrupt(*_):
    raise KeyboardInterrupt


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def scaled(factor):
    return lambda y, target: factor * ((y - target) ** 2).sum()


@pytest.fixture
def fit_cut_short(tmp_path, monkeypatch):
    def fit(**options):
        options = {"loss": scaled(1.0), "optimizer": optax.adam(0.1), "epochs": 3} | options
        return gf.fit(NET, XS, YS, **options, checkpoint=tmp_path / "progress")

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "_caption", interrupt)
        fit()
    return fit


def test_fit_writes_over_a_finished_run_only(fit_cut_short, tmp_path):
    before = contents(tmp_path)
    with pytest.raises(gf.GlassfoldError, match="resume=True"):
        fit_cut_short()
    assert contents(tmp_path) == before
    assert fit_cut_short(resume=True).net == fit_cut_short().net
    (tmp_path / "progress").write_text("my notes")
    with pytest.raises(gf.GlassfoldError, match="no checkpoint"):
        fit_cut_short()
    assert (tmp_path / "progress").read_text() == "my notes"


def test_a_run_with_another_rate_or_loss_does_not_resume(fit_cut_short):
    changes = {"optimizer": optax.adam(0.2)}, {"optimizer": optax.adam(0.1, b1=0.8)}
    for change in (*changes, {"loss": scaled(2.0)}):
        with pytest.raises(gf.GlassfoldError, match="other data or options"):
            fit_cut_short(resume=True, **change)


def test_train_keeps_a_run_that_died_between_its_networks(tmp_path, monkeypatch):
    def train(**options):
        return trained(customers(60), "churn", net="mlp", epochs=1, checkpoint=tmp_path, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("glassfold.model.train._validation_loss", interrupt)
        train()
    before = contents(tmp_path)
    with pytest.raises(gf.GlassfoldError, match="resume=True"):
        train()
    assert before and contents(tmp_path) == before
    assert train(resume=True).net == train().net


def test_the_command_needs_resume_or_restart(tmp_path, monkeypatch, capsys):
    def train(flags=""):
        with pytest.raises(SystemExit) as ended:
            main(f"train rows.csv --target churn --net mlp --epochs 1 --out m.gf {flags}".split())
        return ended.value.code

    monkeypatch.chdir(tmp_path)
    customers(60).to_csv("rows.csv", index=False)
    with monkeypatch.context() as patch:
        patch.setattr(Model, "save", interrupt)
        assert train() == 130
    before = contents(tmp_path)
    capsys.readouterr()
    assert train() == 2 and "--restart to throw it away" in capsys.readouterr().err
    assert train("--resume --restart") == train("--resume --seed 1") == 2
    assert contents(tmp_path) == before
    assert train("--restart --seed 1") == 0
    assert {path.name for path in tmp_path.iterdir()} == {"rows.csv", "m.gf"}
