"""`with_parts` takes one network for each part, and says so."""

import pytest

import glassfold as gf

LAYER = gf.dense(2).init(gf.Array(2))


@pytest.mark.parametrize(
    ("net", "given", "message"),
    [
        (gf.graph(lambda x: gf.dense(2)(x) + gf.dense(2)(x)).init(gf.Array(2)), 1, "graph has 3"),
        (LAYER >> LAYER >> LAYER, 1, "given 1 part, but this chain has 3"),
        (LAYER @ LAYER, 3, "given 3 parts, but this parallel has 2"),
        (gf.frozen(LAYER), 0, "given 0 parts, but this frozen has 1"),
        (LAYER, 1, "given 1 part, but this dense has 0"),
    ],
    ids=range(5),
)
def test_another_number_of_parts_is_refused_with_both_counts(net, given, message):
    with pytest.raises(gf.GlassfoldError, match=message + r"\. Give one for each of \.parts"):
        net.with_parts(*[LAYER] * given)
    assert net.with_parts(*net.parts.values()) == net
