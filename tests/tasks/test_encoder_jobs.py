"""Pairs, tags, answers and similarities, on tiny random encoders and with no peer."""

import itertools
import json
import sys
from functools import cache, partial

import checkpoints
import numpy as np
import pandas as pd
import pytest
import scipy.stats
from numpy.linalg import norm
from samples import notes, told
from scipy.special import expit, softmax
from terms import assert_close

import glassfold as gf
from glassfold.serve.answers import Answers
from glassfold.serve.messages import Settings
from glassfold.tasks.pretrained.metrics import entities_in, match_answers

pytestmark = pytest.mark.filterwarnings("ignore::glassfold.GlassfoldWarning")
WORDS, TAGS = checkpoints.WORDS.split(), ["O", "B-X", "I-X", "B-Y"]
PAIR, TEXT = ("the film", "unhurried films."), "the unhurried films isn't bad."
ROWS = {"pairs": [PAIR], "similarity": [PAIR], "answers": [PAIR], "tags": [TEXT]}
bert = partial(checkpoints.bert, layers=1)
FOLDERS = {
    "pairs": lambda path: bert(path, ["score"]),
    "similarity": bert,
    "tags": lambda path: checkpoints.with_head(bert(path), "TokenClassification", TAGS),
    "answers": lambda path: checkpoints.with_head(bert(path), "QuestionAnswering"),
}


@pytest.fixture(autouse=True)
def without_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return cache(lambda job: FOLDERS[job](tmp_path_factory.mktemp(job)))


@pytest.fixture(scope="module")
def model(folder):
    """Each has been through its file."""

    @cache
    def imported(job):
        columns = ["a", "b"] if job in ("pairs", "similarity") else None
        gf.import_model(folder(job), text=columns).save(path := folder(job) / "model.gf")
        return gf.Model.load(path)

    return imported


def tokens(spelt):
    return np.array([WORDS.index(word) for word in spelt.split()])


def joined(first, second):
    ids = tokens(f"[CLS] {first} [SEP] {second} [SEP]")
    return ids, 1 * (np.arange(len(ids)) >= len(first.split()) + 2)


JOINED = joined("the film", "un ##hurr ##ied film ##s .")
TAGGED = tokens("[CLS] the un ##hurr ##ied film ##s [UNK] ' t bad . [SEP]")


def log_odds(logits, chosen):
    return logits[chosen] - np.delete(logits, chosen).mean()


@pytest.mark.parametrize("job", ROWS)
def test_the_scores_of_the_words_add_up(model, job):
    found = model(job).explain(ROWS[job], row=1)
    total = sum(each["score"] for each in found.scores)
    assert total == pytest.approx(found.output - found.baseline_output, rel=1e-4)
    texts = dict(zip(model(job)._task.columns, np.ravel(ROWS[job]), strict=True))
    for each in found.to_dict()["scores"]:
        assert texts[each.get("column", "text")][each["start"] : each["end"]] == each["feature"]
    assert {each.get("column", "text") for each in found.scores} == set(texts)
    assert ("gf-word gf-marked" in found._repr_html_()) == (job in ("tags", "answers"))


@pytest.mark.parametrize("job", ROWS)
def test_the_service_answers_as_predict_does(model, job):
    columns, service = model(job)._task.columns, Answers(model(job), Settings("model", ""))
    row = dict(zip(columns, np.ravel(ROWS[job]).tolist(), strict=True))
    answer = json.loads(service.reply("/predict", json.dumps({"rows": [row]}).encode()).body)
    assert answer["predictions"] == list(model(job).predict(ROWS[job]))
    assert service.metadata["outputs"][0]["shape"] == [-1]


@pytest.mark.parametrize("job", ROWS)
def test_an_export_runs_in_onnxruntime(model, job, onnxruntime, tmp_path):
    assert model(job).export(tmp_path / "model.onnx") < 1e-4


def test_a_pair_is_one_input_with_token_types_and_a_sigmoid(model):
    pairs, logit = model("pairs"), model("pairs").net[:-1]
    assert pairs.predict([PAIR])[0] == pytest.approx(expit(logit(*JOINED)[0]), abs=1e-6)
    assert abs(logit(*JOINED) - logit(JOINED[0], 0 * JOINED[1])) > 1e-3
    assert pairs.predict(pd.DataFrame([PAIR[::-1]], columns=["B", "a"])) == pairs.predict([PAIR])
    with pytest.raises(gf.GlassfoldError, match="row 1 is not a pair"):
        pairs.predict(["the film"])


def test_each_text_of_a_pair_is_blanked_beside_the_other(model):
    (ids, types), places = JOINED, np.arange(len(JOINED[0]))
    halves = [
        gf.explain(model("pairs").net, JOINED, baseline=(np.where(is_blank, -1, ids), types))
        for is_blank in ((places >= 1) & (places <= 2), (places >= 4) & (places <= 9))
    ]
    found = model("pairs").explain([PAIR], row=1)
    assert found.baseline_output == pytest.approx(np.mean([h.baseline_output for h in halves]))
    assert found.scores[0]["score"] == pytest.approx(halves[0].scores[0][1] / 2, abs=1e-6)


def test_the_longer_text_of_a_pair_is_cut_with_a_note(model):
    with notes() as said:
        long, cut = model("pairs").predict([("good " * n, "bad film") for n in (30, 11)])
    assert long == cut and told(said, "1 pair of over 16 tokens")


def test_a_cross_encoder_says_whether_it_has_a_sigmoid_and_wants_two_columns(model, tmp_path):
    stated = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}
    folder = bert(tmp_path, ["score"], **stated)
    assert gf.import_model(folder, text=["a", "b"]).net == model("pairs").net[:-1]
    assert told(gf.import_model(folder).notes, "made for pairs of texts")


def test_a_similarity_is_the_cosine_of_one_encoders_embeddings(model, folder):
    similarity, encoder = model("similarity"), gf.import_model(folder("similarity"))
    one, other = np.array(encoder.predict(PAIR))
    assert similarity.predict([PAIR])[0] == pytest.approx(one @ other / norm(one) / norm(other))
    assert similarity.net.weight_count == encoder.net.weight_count
    halves = [encoder.explain([a], row=1, similar_to=b) for a, b in (PAIR, PAIR[::-1])]
    expected = [each["score"] / 2 for half in halves for each in half.scores]
    found = similarity.explain([PAIR], row=1)
    assert_close([each["score"] for each in found.scores], expected, 1e-5)


def test_a_similarity_is_scored_by_its_correlations(model):
    rows = pd.DataFrame(itertools.product(["good", "bad", "the film"], repeat=2), columns=[*"ab"])
    rows = rows[rows.a != rows.b].assign(similarity=[0, 5, 2, 1, 4, 4])
    expected = scipy.stats.pearsonr(model("similarity").predict(rows), rows.similarity)[0]
    found = model("similarity").evaluate(rows).metrics
    assert found["correlation"] == pytest.approx(expected, abs=1e-5)


def test_a_word_takes_the_tag_of_its_first_token(model):
    chances = softmax(model("tags").net(TAGGED), 1)[[1, 2, 5, 7, 8, 9, 10, 11]]
    (words,) = model("tags").predict([TEXT]).to_dict()["words"]
    assert (
        " ".join(TEXT[w["start"] : w["end"]] for w in words) == "the unhurried films isn ' t bad ."
    )
    assert [word["tag"] for word in words] == [TAGS[number] for number in chances.argmax(1)]
    assert_close([word["probability"] for word in words], chances.max(1), 1e-6)


def test_a_long_text_is_tagged_to_its_end_in_windows(model):
    words = ["good", "film", "bad"] * 9
    (found,), (none,) = (
        model("tags").predict([text]).to_dict()["words"] for text in (" ".join(words), " ")
    )
    assert [word["text"] for word in found] == words and none == []
    middle = softmax(model("tags").net(tokens(f"[CLS] {' '.join(words[6:20])} [SEP]")), 1)
    assert_close([word["probability"] for word in found[10:16]], middle[5:11].max(1), 1e-6)


def test_output_picks_words_by_text_or_offsets_and_may_name_a_tag(model):
    logits = np.asarray(model("tags").net(TAGGED))
    for output, expected in {
        "Films": log_odds(logits[5], logits[5].argmax()),
        "14:16": log_odds(logits[5], logits[5].argmax()),
        "unhurried films=X": (log_odds(logits[2], 1) + log_odds(logits[5], 2)) / 2,
    }.items():
        found = model("tags").explain([TEXT], row=1, output=output)
        assert found.output == pytest.approx(expected, abs=1e-5)
    for output, message in {"film": "no words, offsets or type", "films=Z": "tag 'Z'"}.items():
        with pytest.raises(gf.GlassfoldError, match=message):
            model("tags").explain([TEXT], row=1, output=output)


def test_tags_are_grouped_by_their_prefixes():
    found = entities_in(["I-A", "I-A", "B-A", "I-B", "O", "S-A", "B-A", "E-A", "I-A", "N", "N"])
    expected = [(0, 2), (2, 3), (3, 4), (5, 6), (6, 8), (8, 9), (9, 11)]
    assert [(words.start, words.stop) for words, _ in found] == expected


def test_tags_are_scored_by_whole_entities(model):
    assert model("tags").predict([TEXT]).to_frame().tags[0] == "O O B-Y I-X B-Y"
    rows = pd.DataFrame({"text": TEXT, "tags": ["B-X I-X b-y O O", "['O', 'O', 'B-Y', 'O', 'O']"]})
    expected = {
        "f1": 4 / 9,
        "entity_precision": 2 / 6,
        "entity_recall": 2 / 3,
        "word_accuracy": 4 / 10,
    }
    assert model("tags").evaluate(rows).metrics == pytest.approx(expected)
    for tags, message in {"O O": "2 tags for 5 words", "0 0 3 0 0": "tag '0'"}.items():
        with pytest.raises(gf.GlassfoldError, match=message):
            model("tags").evaluate(rows.assign(tags=tags))


def test_the_answer_is_the_likeliest_span_of_the_context(model):
    logits = np.asarray(model("answers").net(*joined("the film", "good is bad")))[[0, 4, 5, 6]]
    chances, words = softmax(logits, 0), ["", "good", "is", "bad"]
    spans = itertools.combinations_with_replacement([1, 2, 3], 2)
    first, last = max(spans, key=lambda span: logits[span[0], 0] + logits[span[1], 1])
    rows = [{"question": "the film", "context": "good is bad"}]
    found = model("answers").predict(rows).to_dict()
    assert found["predictions"] == [" ".join(words[first : last + 1])]
    assert found["predictions"] == ["good is bad"[found["starts"][0] : found["ends"][0]]]
    assert_close(found["probabilities"], [chances[first, 0] * chances[last, 1]], 1e-6)
    assert_close(found["no_answer"], [chances[0].prod()], 1e-6)
    for output, (start, end) in {None: (first, last), "is bad": (2, 3), "": (0, 0)}.items():
        expected = log_odds(logits[:, 0], start) + log_odds(logits[:, 1], end)
        explained = model("answers").explain(rows, row=1, output=output)
        assert explained.output == pytest.approx(expected, abs=1e-5)


def test_the_end_of_a_long_context_is_read(model):
    found = model("answers").explain([("the", "good " * 40 + "bad")], row=1, output="bad")
    assert "'bad' (200:203), in the window" in found.explained
    with notes() as said:
        model("answers").predict([("the " * 20, "good")])
    assert told(said, "1 question of over 9 tokens")


def test_no_answer_is_given_only_if_it_is_allowed(model, folder):
    rows = pd.DataFrame(itertools.product(WORDS[5:12], repeat=2), columns=["question", "context"])
    with notes() as said:
        always = model("answers").predict(rows).to_frame()
    is_none = always["p(no answer)"] > always.probability
    assert told(said, f"{is_none.sum()} question", "--allow-no-answer")
    assert list(always.prediction) == list(rows.context)
    optional = gf.import_model(folder("answers"), allow_no_answer=True)
    assert list(optional.predict(rows)) == list(rows.context.mask(is_none, ""))
    exact = optional.evaluate(rows.assign(answer="")).metrics["exact_match"]
    assert exact == pytest.approx((is_none | (rows.context == "the")).mean())


def test_answers_are_scored_as_squad_does():
    found = match_answers(["The red fox!", "red fox", ""], [["red Fox"], ["cat", "a fox"], ["cat"]])
    assert_close(found[["f1", "exact_match"]].to_numpy(), [[1, 1], [2 / 3, 0], [0, 0]], 1e-9)


@pytest.mark.parametrize("job", ["tags", "answers"])
def test_a_head_can_be_left_off(folder, job):
    encoder = gf.import_model(folder(job), head=False)
    assert encoder.net.cod == gf.Array(8) and encoder.net.dom == gf.Seq(gf.Token(len(WORDS)))


@pytest.mark.parametrize(
    ("job", "options", "message"),
    [
        ("tags", {"text": ["a", "b"]}, "tags the words of one text"),
        ("tags", {"allow_no_answer": True}, "answers questions"),
        ("answers", {"text": "a"}, "name both columns"),
        ("pairs", {"text": ["a", "A"]}, "must be different columns"),
        ("pairs", {"text": [*"abc"]}, "one column of text or two"),
    ],
)
def test_columns_that_do_not_suit_the_head_are_refused(folder, job, options, message):
    with pytest.raises(gf.GlassfoldError, match=message):
        gf.import_model(folder(job), **options)


def test_a_new_head_learns_from_both_texts_of_a_pair(folder):
    rows = pd.DataFrame([("good", "bad", "falls"), ("bad", "good", "rises")] * 20, columns=[*"aby"])
    trained = gf.train(rows, "y", text=["a", "b"], net=str(folder("tags")))
    assert trained.predict([("bad", "good"), ("good", "bad")]) == ["rises", "falls"]
    assert trained.evaluation.baselines["linear"]["accuracy"] == 0.5  # a bag has no order
    with pytest.raises(gf.GlassfoldError, match="Only a pretrained network reads two"):
        gf.train(rows, "y", text=["a", "b"])
