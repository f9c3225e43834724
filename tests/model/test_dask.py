"""Dask can name a model and send it to a worker. The manual's test runs a cluster."""

import pickle
from pathlib import Path

import pytest

import glassfold as gf

dask = pytest.importorskip("dask")
STORED = Path(__file__).parents[1] / "released" / "format-3" / "options"
NAMES = "table-additive", "table-forest", "table-agreement", "forecast-series", "text-ordered"


def token_of(model):
    from dask.tokenize import tokenize

    return tokenize(model, ensure_deterministic=True)


@pytest.mark.filterwarnings("ignore::glassfold.GlassfoldWarning")
def test_a_model_has_one_token_and_using_it_adds_nothing_to_its_pickle():
    tokens = set()
    for name in NAMES:
        model, again = (gf.Model.load(STORED / f"{name}.gf") for _ in range(2))
        token, size = token_of(model), len(pickle.dumps(model))
        model.predict(STORED / f"{name}.csv", **{"reasons": 1} if model.task == "table" else {})
        assert token_of(model) == token_of(again) == token
        assert len(pickle.dumps(model)) == size < 2 * (STORED / f"{name}.gf").stat().st_size
        tokens.add(token)
    assert len(tokens) == len(NAMES)
