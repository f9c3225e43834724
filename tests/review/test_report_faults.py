"""What a report, a drift check and a comparison say is true of the model and of the data."""

import numpy as np
import pandas as pd
import pytest

import glassfold as gf

pytestmark = pytest.mark.filterwarnings("ignore::glassfold.errors.GlassfoldWarning")


def applicants(rows=300):
    random = np.random.default_rng(0)
    gender, income = random.choice(["F", "M"], rows), random.normal(50, 10, rows).round(1)
    is_approved = income + 15 * (gender == "M") + random.normal(0, 8, rows) > 66
    title = np.where(gender == "M", "Mr", "Ms")
    return pd.DataFrame({"Gender": gender, "Title": title, "income": income, "ok": is_approved})


@pytest.fixture(scope="module")
def with_proxy():
    return gf.train(applicants(), "ok", protected="Gender", net="mlp", epochs=3, costs="1:9")


def test_a_model_keeps_the_proxies_of_a_protected_column(with_proxy, tmp_path):
    with_proxy.save(tmp_path / "m.gf")
    assert gf.Model.load(tmp_path / "m.gf")._origin.proxies == {"Gender": [("Title", 1.0)]}
