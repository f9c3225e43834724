"""`explain --inside`, `--confirm` and `--lens`, and patched language models."""

import json

import checkpoints
import numpy as np
import pandas as pd
import pytest
import reference
import tiny_decoders
from scipy.special import log_softmax

import glassfold as gf
from glassfold.cli import main
from glassfold.errors import GlassfoldError
from glassfold.layers.causal_transformer import end_tokens
from glassfold.patching import confirming
from glassfold.patching.parts import Parts

ROWS = pd.DataFrame(
    {
        "text": ["x the cat sat on the", "x the dog sat"],
        "baseline": ["x the dog sat to the", "x the mat sat"],
        "output": [" mat", " on the"],
        "against": [" dog", " to"],
    }
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_decoders.imported(tiny_decoders.llama(tmp_path_factory.mktemp("llama")))


def tokens_of(model, text):
    return model._task.prompts.encode(text).tokens


def scores(entries):
    return {entry["part"]: entry["score"] for entry in entries}


def explained(net, tokens, answers):
    """The log-probability of the first answer less that of the second, by the reference."""
    total = 0
    for sign, answer in zip((1, -1), answers, strict=True):
        logits = np.array(reference.run(net, [*tokens, *answer]))[len(tokens) - 1 : -1]
        total += sign * log_softmax(logits, 1)[range(len(answer)), answer].sum()
    return total


@pytest.fixture(scope="module")
def found(model):
    return {kind: model.explain(ROWS, inside=kind) for kind in ("layers", "heads", "neurons")}


def test_every_cut_adds_up(found):
    layers = scores(found["layers"].parts)
    assert [*layers] == [f"layer_{i}.{name}" for i in (0, 1) for name in ("attention", "mlp")]
    assert len(found["heads"].parts) == 2 * tiny_decoders.HEADS
    assert len(found["neurons"].parts) == 2 * tiny_decoders.NEURONS
    for kind, reasons in found.items():
        result, gap = reasons.to_dict(), reasons.output - reasons.baseline_output
        assert abs(gap) > 0.01
        for skip, score in scores(result["skips"]).items():
            branch = skip.removesuffix("_skip")
            start = branch if kind == "layers" else branch.partition(".")[0] + "."
            through = sum(s for part, s in scores(reasons.parts).items() if part.startswith(start))
            assert through == pytest.approx(layers[branch], abs=1e-5)
            assert through + score == pytest.approx(gap, abs=1e-4)
        assert np.sum(result["positions"]["stream"], 1) == pytest.approx([gap] * 3, abs=1e-4)
        assert np.sum(result["positions"]["mlp"][1]) == pytest.approx(
            layers["layer_1.mlp"], abs=1e-5
        )
        assert abs(result["cut_residual"]) < 1e-4


def test_rows_are_averaged_and_the_words_keep_their_scores(model, found):
    each = [model.explain(ROWS, row=row, inside="heads") for row in (1, 2)]
    mean = np.mean([[*scores(one.parts).values()] for one in each], axis=0)
    assert [*scores(found["heads"].parts).values()] == pytest.approx(mean, abs=1e-5)
    plain = model.explain(ROWS, row=2)
    assert each[1].to_frame().score.tolist() == pytest.approx(plain.to_frame().score, abs=1e-5)
    assert (each[1].output, plain.parts) == (pytest.approx(plain.output, abs=1e-5), None)


@pytest.mark.parametrize(("kind", "least"), [("heads", 1), ("neurons", 10**6), ("layers", 10**6)])
def test_confirming_is_the_mean_of_both_directions_of_gf_patch(model, monkeypatch, kind, least):
    monkeypatch.setattr(confirming, "_LEAST_SKIPPED", least)  # with the cache, and without
    monkeypatch.setattr(confirming, "_POSITIONS_AT_ONCE", 20)
    row, net = ROWS.iloc[0], model.net
    parts = model.explain(ROWS, row=1, inside=kind, confirm=3).parts
    ranked = sorted(parts, key=lambda entry: -abs(entry["score"]))
    assert ["confirmed" in entry for entry in ranked[:4]] == [True, True, True, False]
    x, b = tokens_of(model, row.text), tokens_of(model, row.baseline)
    answers = [model._task.prompts.continuation(text) for text in (row.output, row.against)]
    entry = ranked[0] if kind == "neurons" else ranked[2]
    place = entry["part"]
    lost, gained = (
        explained(gf.patch(net, {place: gf.inspect(net, donor)[place]}), run, answers)
        - explained(net, run, answers)
        for run, donor in [(x, b), (b, x)]
    )
    assert abs(gained) > 1e-4
    assert entry["confirmed"] == pytest.approx((gained - lost) / 2, abs=1e-5)


def test_the_lens_is_the_model_without_its_later_layers(model):
    reasons, row = model.explain(ROWS, row=2, lens=True), ROWS.iloc[1]
    answers = [model._task.prompts.continuation(text) for text in (row.output, row.against)]
    assert [entry["part"] for entry in reasons.lens] == ["embed", "layer_0", "layer_1"]
    for count, entry in enumerate(reasons.lens, 1):
        net, tokens = model.net[:count] >> model.net[-2:], tokens_of(model, row.text)
        assert entry["output"] == pytest.approx(explained(net, tokens, answers), abs=1e-4)
        likeliest = np.sort(np.exp(log_softmax(reference.run(net, tokens)[-1])))[:-6:-1]
        assert [t["probability"] for t in entry["likeliest"]] == pytest.approx(likeliest, abs=1e-5)
    assert "layer_1" in repr(reasons)
    assert "layer_1" in reasons._repr_html_()


@pytest.mark.parametrize("at", ["@2:", "@-1"])
def test_a_patched_model_generates_explains_and_is_saved(model, tmp_path, at):
    vector = 3 * np.random.default_rng(0).normal(size=tiny_decoders.WIDTH)
    patched = model.patch({"layer_0" + at: lambda x: x + vector, "layer_1.head_2": 0})
    patched.save(tmp_path / "steered.gf")
    loaded, text = gf.Model.load(tmp_path / "steered.gf"), ROWS.text[0]
    assert loaded.net == patched.net
    assert "layer_1.head_2" in loaded.notes[-1]
    tokens = [*tokens_of(model, text)]
    for _ in range(3):
        tokens.append(np.argmax(reference.run(patched.net, tokens)[-1]))
    assert loaded.predict([text], tokens=3)[0] == model._task.prompts.decode(tokens[-3:])
    if at == "@2:":
        reasons = loaded.explain(ROWS, row=1, inside="heads", confirm=8)
        removed = next(entry for entry in reasons.parts if entry["part"] == "layer_1.head_2")
        assert (removed["score"], removed["confirmed"]) == (0, pytest.approx(0, abs=1e-5))
        assert abs(reasons.to_dict()["cut_residual"]) < 1e-4


def test_a_patch_that_mixes_positions_is_explained_without_padding(model):
    second = gf.map(gf.graph(lambda _, mean: mean))
    patched = model.patch({"layer_0.mlp": lambda xs: second(xs, gf.reduce("mean")(xs))})
    reasons = patched.explain(ROWS, row=1, method="occlusion")
    logits = reference.run(patched.net, tokens_of(model, ROWS.text[0]))[-1]
    (mat,), (dog,) = map(model.prompts.continuation, [" mat", " dog"])
    assert reasons.output == pytest.approx(logits[mat] - logits[dog], abs=1e-4)


def test_a_patch_inside_the_embedding_keeps_the_end_tokens(model):
    patched = model.patch({"embed.tokens": lambda x: 2 * x})
    assert end_tokens(patched.net) == end_tokens(model.net) == (2,)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return tiny_decoders.imported(checkpoints.bert(tmp_path_factory.mktemp("bert"), ["no", "yes"]))


def test_an_encoders_parts_add_up_and_are_confirmed(encoder):
    reasons = encoder.explain(["the film was good", "bad"], inside="layers", confirm=4)
    result, gap = reasons.to_dict(), reasons.output - reasons.baseline_output
    last = reasons.parts[-1]
    assert last["score"] + result["skips"][-1]["score"] == pytest.approx(gap, abs=1e-4)
    assert abs(result["cut_residual"]) < 1e-4
    assert last["confirmed"] == pytest.approx(last["score"], rel=0.3)


def test_the_command_prints_parts_and_draws_them(model, tmp_path, capsys):
    model.save(tmp_path / "model.gf")
    ROWS.to_csv(tmp_path / "rows.csv", index=False)
    command = ["explain", *(str(tmp_path / name) for name in ("model.gf", "rows.csv"))]
    command += ["--row", "1", "--inside", "heads"]
    with pytest.raises(SystemExit, match="0"):
        main([*command, "--json", "--plot", str(tmp_path / "heads.svg")])
    result = json.loads(capsys.readouterr().out)
    assert set(result["parts"][0]) == {"part", "score"}
    assert [entry["feature"] for entry in result["scores"]] == ROWS.text[0].split()
    assert ">cat<" in (tmp_path / "heads.svg").read_text()
    with pytest.raises(SystemExit, match="0"):
        main(command)
    assert "layer_1.head_3" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inside": "head"}, "Did you mean 'heads'"),
        ({"confirm": 3}, "Say which parts"),
        ({"inside": "heads", "confirm": -1}, "confirm must be"),
        ({"inside": "heads", "method": "occlusion"}, "by deeplift"),
        ({"inside": "heads", "plot": "heads.pdf"}, "must end in .svg or .png"),
        ({"plot": "heads.svg"}, "Add --inside"),
        ({"lens": True}, "Add --row"),
        ({"inside": "heads", "row": 1, "baseline": "cat"}, "as many tokens"),
    ],
)
def test_options_that_do_not_fit_are_refused(model, options, message):
    with pytest.raises(GlassfoldError, match=message):
        model.explain(ROWS, **options)


def test_other_models_say_what_they_lack(encoder):
    with pytest.raises(GlassfoldError, match="no transformer was found"):
        Parts.of(gf.dense(2).init(gf.Array(2)), "layers")
    with pytest.raises(GlassfoldError, match="is for a language model"):
        encoder.explain(["good"], row=1, lens=True)
    with pytest.raises(GlassfoldError, match="is for a language model"):
        encoder.patch({0: 0})
