"""A request that a task cannot meet is refused, and a bare network works as a Model."""

import numpy as np
import pytest

import glassfold as gf
from glassfold.model.bare import bare_model, open_model

XS = [[3.0, 4.0], [0.0, 9.0]]


@pytest.fixture
def bare(tmp_path):
    np.save(data := tmp_path / "x.npy", XS)
    return bare_model(gf.layer([[2.0, -1, 5], [0, 1, 0]])), data


@pytest.mark.parametrize(
    ("method", "option", "words"),
    [
        ("predict", {"best": 2}, "best or alignment is for a translation model"),
        ("predict", {"reasons": 2}, "reasons is for a model of a table"),
        ("predict", {"future": "next.csv"}, "future is for a forecast"),
        ("explain", {"step": 2}, "step is for a forecast"),
        ("verify", {"step": 2, "radius": 1}, "step is for a forecast"),
    ],
)
def test_a_refusal_names_the_option_and_the_models_that_take_it(bare, method, option, words):
    model, data = bare
    with pytest.raises(gf.GlassfoldError, match=f"The option {words}, not for a bare network"):
        getattr(model, method)(data, **option)


def test_a_bare_network_is_a_model_that_is_saved_as_a_network(bare, tmp_path):
    model, data = bare
    assert list(model.predict(data)) == [[7, 4], [-4, 9]]
    assert model.verify(data, radius=0.1).verdict == "proved"
    with pytest.raises(gf.GlassfoldError, match="no columns and no domain"):
        model.verify(increasing="x")
    with pytest.raises(gf.GlassfoldError, match="cannot be scored"):
        model.evaluate(data)
    model.save(path := tmp_path / "net.gf")
    assert gf.load(path) == model.net and open_model(path).show() == model.show()
