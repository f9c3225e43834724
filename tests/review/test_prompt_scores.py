"""`explain` on a language model, against the papers' equations in NumPy."""

import itertools
import json

import numpy as np
import pandas as pd
import pytest
import tiny_decoders as tiny

import glassfold as gf
from glassfold.cli import main
from glassfold.review.prompt_scores import LENGTH
from glassfold.tasks.language import answers
from glassfold.tasks.language.questions import Asked, questions

TEXT, OTHER = "A cat sat on the", "A dog sat on the"


class Case:
    def __init__(self, folder):
        self.folder, self.model = folder, tiny.imported(folder)

    def tokens(self, text):
        return self.model.prompts.encode(text).tokens.tolist()

    def value(self, prompt, answer):
        """The log-probability of the answer after a prompt, which is a text or tokens."""
        prompt = self.tokens(prompt) if isinstance(prompt, str) else prompt
        answer = self.model.prompts.pieces.tokens(answer)
        logs = tiny.log_probabilities(self.folder, [*prompt, *answer])[len(prompt) - 1 : -1]
        return logs[range(len(answer)), answer].sum()

    def explain(self, text=TEXT, **options):
        return self.model.explain([text], row=1, **options)


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return Case(tiny.gpt2(tmp_path_factory.mktemp("gpt2")))


def scores(reasons):
    return np.array([entry["score"] for entry in reasons.scores])


def assert_shares_out(reasons, output, baseline_output):
    assert reasons.output == pytest.approx(output, abs=1e-4)
    assert reasons.baseline_output == pytest.approx(baseline_output, abs=1e-4)
    assert scores(reasons).sum() == pytest.approx(output - baseline_output, abs=1e-4)
    assert abs(reasons.residual) < 1e-4


@pytest.mark.parametrize(
    ("output", "against"),
    [(" mat", None), (" mat and dog", None), (" mat", " dog"), (" mat and dog", " mat to")],
)
def test_the_words_share_out_the_change_from_line_breaks(gpt2, output, against):
    reasons = gpt2.explain(output=output, against=against)
    values = [
        gpt2.value(prompt, output) - (gpt2.value(prompt, against) if against else 0)
        for prompt in (TEXT, "\n" * 5)
    ]
    assert_shares_out(reasons, *values)
    assert [entry["feature"] for entry in reasons.scores] == TEXT.split()
    assert repr(output) in repr(reasons) and "gf-word" in reasons._repr_html_()


def test_by_default_the_answer_is_the_prediction(gpt2):
    (answer,) = gpt2.model.predict([TEXT], tokens=2)
    reasons, tokens = gpt2.explain(tokens=2), gpt2.tokens(TEXT)
    best = tiny.log_probabilities(gpt2.folder, tokens)[-1]
    second = tiny.log_probabilities(gpt2.folder, [*tokens, best.argmax()])[-1]
    assert reasons.to_dict()["answer"] == answer
    assert reasons.output == pytest.approx(best.max() + second.max(), abs=1e-4)


def test_logits_are_explained_if_asked_and_lrp_shares_them_out(gpt2):
    (token,) = gpt2.tokens(" mat")
    reasons = gpt2.explain(output=" mat", logits=True)
    logits = np.asarray(gpt2.model.net.batch([gpt2.tokens(t) for t in (TEXT, "\n" * 5)]))
    assert_shares_out(reasons, *logits[:, -1, token])
    lrp = gpt2.explain(output=" mat", logits=True, method="lrp")
    assert lrp.baseline is None and scores(lrp).all()
    assert lrp.absorbed + scores(lrp).sum() == pytest.approx(reasons.output, abs=1e-3)


def test_only_the_words_that_differ_from_a_second_prompt_get_scores(gpt2):
    reasons = gpt2.explain(output=" mat", baseline=OTHER)
    assert_shares_out(reasons, gpt2.value(TEXT, " mat"), gpt2.value(OTHER, " mat"))
    assert np.flatnonzero(scores(reasons)).tolist() == [1]
    several = [OTHER, "A cat sat to the", "A cat sat on the dog"]
    average = np.mean([gpt2.value(text, " mat") for text in several])
    assert_shares_out(gpt2.explain(output=" mat", baseline=several), reasons.output, average)


@pytest.mark.parametrize(
    ("other", "scored"), [("A sat on the", {"cat", LENGTH}), ("A dog and cat sat on the", {LENGTH})]
)
def test_a_second_prompt_may_have_another_length(gpt2, other, scored):
    reasons = gpt2.explain(output=" mat", baseline=other)
    assert_shares_out(reasons, gpt2.value(TEXT, " mat"), gpt2.value(other, " mat"))
    assert {entry["feature"] for entry in reasons.scores if entry["score"]} == scored


def test_occlusion_and_shapley_values_are_those_of_brute_force(gpt2):
    text, other = "A cat sat", "B dog and"
    pairs = zip(other.split(), text.split(), strict=True)
    value = np.reshape(
        [gpt2.value(" ".join(w), " on") for w in itertools.product(*pairs)], (2,) * 3
    )
    gains = [np.diff(value, axis=axis).ravel() for axis in range(3)]
    for method, weights in {"occlusion": [0, 0, 0, 6], "shapley": [2, 1, 1, 2]}.items():
        reasons = gpt2.explain(text, output=" on", baseline=other, method=method)
        np.testing.assert_allclose(scores(reasons), np.dot(gains, weights) / 6, atol=1e-4)


def test_integrated_gradients_add_up_with_enough_steps(gpt2):
    reasons = gpt2.explain(output=" mat", baseline=OTHER, method="integrated_gradients", steps=32)
    assert_shares_out(reasons, gpt2.value(TEXT, " mat"), gpt2.value(OTHER, " mat"))


def test_a_patch_of_the_last_position_is_not_lost_in_the_padding(gpt2):
    steered = gpt2.model.patch({"layer_0.mlp@-1": np.arange(tiny.WIDTH)})
    reasons = steered.explain([TEXT], row=1, output=" mat", against=" dog", baseline=OTHER)
    logits = np.asarray(steered.net.batch([gpt2.tokens(TEXT), gpt2.tokens(OTHER)]))[:, -1]
    mat, dog = gpt2.tokens(" mat dog")
    assert_shares_out(reasons, *(logits[:, mat] - logits[:, dog]))
    assert abs(reasons.output - gpt2.value(TEXT, " mat") + gpt2.value(TEXT, " dog")) > 0.01


def test_a_chat_templates_tokens_stay_as_they_are(tmp_path):
    chat = Case(tiny.llama(tmp_path, tiny.CHAT))
    reasons = chat.explain("Hi cat", output="Ok")
    before, after = "<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n"
    blanked = chat.model.prompts.pieces.tokens(before + "\n" * 3 + after)
    assert_shares_out(reasons, chat.value("Hi cat", "Ok"), chat.value(blanked, "Ok"))
    tokens = reasons.to_dict()["prompt_tokens"]
    assert "".join(each["token"] for each in tokens) == f"{before}Hi cat{after}"
    assert [each["word"] for each in tokens if each["score"]] == [0, 0, 1]


def test_a_files_columns_stand_for_the_options(gpt2, tmp_path, capsys):
    word = max((f" {word}" for word in tiny.WORDS), key=lambda word: gpt2.value(TEXT, word))
    row = {"text": TEXT, "baseline": OTHER, "output": word}
    pd.DataFrame([row]).to_csv(data := tmp_path / "prompts.csv", index=False)
    gpt2.model.save(model := tmp_path / "model.gf")
    with pytest.raises(SystemExit, match="0"):
        main(["explain", str(model), str(data), "--row", "1", "--against", "!", "--json"])
    expected = gpt2.explain(output=word, against="!", baseline=OTHER)
    assert json.loads(capsys.readouterr().out) == expected.to_dict()


def test_a_cells_lost_space_is_restored_by_spelling_unless_the_model_is_sure(gpt2, monkeypatch):
    cases = [("gave it to", "Mary"), ("the year 17", "45"), ("he said", "."), ("she walk", "ed")]
    prompts = [gpt2.model.prompts.encode(text) for text, _ in cases]
    monkeypatch.setattr(answers, "values_of", lambda *_: np.array([-1, 1, 1, -9]))
    found = answers.lack_spaces(gpt2.model._task, gpt2.model.net, prompts, [[a] for _, a in cases])
    assert found.tolist() == [True, False, False, False]


def test_a_dataframes_answer_that_seems_to_lack_its_space_is_told_of(gpt2, monkeypatch):
    monkeypatch.setattr(answers, "values_of", lambda _, x, target: np.zeros(len(x)))
    rows = pd.DataFrame({"text": [TEXT] * 3, "output": [" mat", "mat", "."]})
    with pytest.warns(gf.GlassfoldWarning, match="1 row whose answer is joined.*row 2.*' mat'"):
        asked = [*questions(gpt2.model._task, gpt2.model.net, rows, None, Asked())]
    assert [each.answers[0].text for each in asked] == [*rows.output]


def test_punctuation_that_is_set_against_a_word_gets_no_space():
    assert answers.with_spaces({"output": ".", "against": "a"}) == {"output": ".", "against": " a"}


def test_words_are_ranked_over_a_file(gpt2):
    each = [scores(gpt2.explain(text, output=" mat")) for text in (TEXT, OTHER)]
    with pytest.warns(gf.GlassfoldWarning, match="1 row with an empty prompt"):
        ranking = gpt2.model.explain([TEXT, "", OTHER], output=" mat")
    means = {entry["feature"]: entry["score"] for entry in ranking.scores}
    assert means["sat"] == pytest.approx((abs(each[0][2]) + abs(each[1][2])) / 7)
    assert ranking.rows == 2 and list(means.values()) == sorted(means.values(), reverse=True)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (" ", {}, "no words to score"),
        (TEXT, {"output": ""}, "--output is empty"),
        (TEXT, {"output": " mat", "against": " mat"}, "no difference to explain"),
        (TEXT, {"output": " mat", "tokens": 2}, "Leave one out"),
        (TEXT, {"output": " mat" * tiny.POSITIONS}, "reads at most 96"),
        (TEXT, {"baseline": "absent.csv"}, "absent.csv"),
        (TEXT, {"baseline": ""}, "prompt is empty"),
        (TEXT, {"method": "lrp"}, "Add --logits"),
        (TEXT, {"method": "gradient", "baseline": OTHER}, "takes no baseline"),
        (TEXT, {"check": True}, "check is not for a language model"),
    ],
)
def test_what_cannot_be_explained_is_refused(gpt2, text, options, message):
    with pytest.raises((gf.GlassfoldError, FileNotFoundError), match=message):
        gpt2.explain(text, **options)
