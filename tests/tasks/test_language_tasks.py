"""The text and tree tasks."""

import numpy as np
import pandas as pd
import pytest
from samples import notes, told, trained

import glassfold as gf

RANDOM = np.random.default_rng(0)
FILLER = ["the", "film", "was", "rather", "and", "a", "plot"]


def reviews(count):
    moods = RANDOM.choice(["good", "bad"], count)
    texts = [
        " ".join(RANDOM.permutation([mood, *RANDOM.choice(FILLER, RANDOM.integers(6))]))
        for mood in moods
    ]
    return pd.DataFrame({"review": texts, "mood": np.where(moods == "good", "up", "down")})


@pytest.mark.parametrize("net", [None, "cnn", "gru"])
def test_a_text_column_is_classified(tmp_path, net):
    trained(reviews(300), target="mood", text="review", net=net, epochs=30).save(tmp_path / "m.gf")
    model = gf.Model.load(tmp_path / "m.gf")
    assert model.task == "text" and model.evaluation.metrics["accuracy"] == 1
    assert model.evaluation.baselines["linear"]["accuracy"] == 1
    with notes() as said:
        guesses = model.predict(
            pd.DataFrame({"review": ["A GOOD plot!", "bad, Zelda", "", "xyzzy"]})
        )
    assert guesses[:2] == ["up", "down"] and told(said, "2 texts with no word known")


def negations(depth):
    """A bracketed tree and its truth: "not" flips what it is joined to, so counts do not tell."""
    if not depth:
        truth = RANDOM.integers(2)
        return f"({truth} {['bad', 'good'][truth]})", truth
    inner, truth = negations(depth - 1)
    flips = RANDOM.integers(2)
    return f"({truth ^ flips} (_ {['very', 'not'][flips]}) {inner})", truth ^ flips


def test_a_tree_is_learnt_from_every_node_and_scored_at_its_root(tmp_path):
    lines = [negations(RANDOM.integers(1, 4))[0] for _ in range(400)]
    (tmp_path / "trees.txt").write_text("\n".join(lines))
    trained(tmp_path / "trees.txt", task="tree").save(tmp_path / "m.gf")
    model = gf.Model.load(tmp_path / "m.gf")
    assert model.evaluation.rows == 80 and model.evaluation.metrics["accuracy"] > 0.95
    assert model.evaluation.baselines["linear"]["accuracy"] < 0.8
    assert model.predict(["(_ (_ not) (_ good))", "(_ (_ not) (_ (_ not) (_ good)))"]) == [0, 1]
    with notes() as said:
        model.predict(["(not good)"])
    assert told(said, "'not'", "read as labels")
