"""A claim that fails only where no search looks is never proved."""

import needles
import pytest


@pytest.mark.parametrize("kind", ["ReLU, few inputs", "sigmoid", "convolutions", "attention"])
def test_a_hidden_counterexample_stops_a_proof(kind):
    case = needles.needle(kind, seed=0)
    assert needles.is_counterexample(case)
    assert needles.least_margin_by_pgd(case, starts=64, steps=50) > 0
    assert case.verdict(case.plain, timeout=60) == "proved"
    assert case.verdict(case.net, timeout=0.7) != "proved"
