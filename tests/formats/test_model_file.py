"""Saving and loading."""

import json
import os

import numpy as np
import pytest
import safetensors
from hypothesis import given
from terms import case, cases, covering_seeds

import glassfold as gf
from glassfold.formats import container

NET = (gf.dense(3, "relu") >> gf.dense(2)).init(gf.Array(4))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("saved") / "net.gf"


@given(cases(saveable=True))
def test_a_random_term_comes_back_equal(path, c):
    gf.save(c.net, path)
    assert gf.load(path) == c.net


def test_every_node_comes_back_equal_and_saves_to_the_same_bytes(path):
    for seed in covering_seeds(saveable=True):
        net = case(seed, saveable=True).net.astype("float32")
        gf.save(net, path)
        first = path.read_bytes()
        assert gf.load(path) == net
        gf.save(gf.load(path), path)
        assert path.read_bytes() == first


def test_a_network_without_weights_comes_back(path):
    gf.save(gf.identity(gf.Array(2)), path)
    assert gf.load(path) == gf.identity(gf.Array(2))


def test_the_file_is_plain_safetensors_with_json_inside(path):
    gf.save(NET, path)
    with safetensors.safe_open(path, "np") as file:
        assert json.loads(file.metadata()["glassfold"])["format"] == container.FORMAT
        np.testing.assert_array_equal(
            file.get_tensor("net.links.1.weight"), NET[1].transition[:, :-1]
        )


def test_no_cut_and_no_changed_byte_goes_unnoticed(path):
    gf.save(NET, path)
    whole = path.read_bytes()
    for position in range(0, len(whole), 3):
        changed = bytearray(whole)
        changed[position] ^= 1
        for damaged in (whole[:position], changed):
            path.write_bytes(damaged)
            with pytest.raises(gf.GlassfoldError, match="damaged"):
                gf.load(path)


def test_a_file_from_a_newer_release_says_so(path, monkeypatch):
    with monkeypatch.context() as newer:
        newer.setattr(container, "FORMAT", container.FORMAT + 1)
        gf.save(NET, path)
    with pytest.raises(gf.GlassfoldError, match="newer glassfold"):
        gf.load(path)


def test_python_code_is_not_saved(path):
    net = (gf.dense(2) >> gf.dense(2, lambda z: z * z)).init(gf.Array(2))
    with pytest.raises(gf.GlassfoldError, match=r"net\[1\].dense\[1\].*gf.graph"):
        gf.save(net, path)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "net.gf").write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(gf.GlassfoldError, match="No space left"):
        gf.save(NET, tmp_path / "net.gf")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_bare_network_is_no_model(path):
    gf.save(NET, path)
    with pytest.raises(gf.GlassfoldError, match="bare network"):
        gf.Model.load(path)
