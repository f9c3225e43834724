"""Every strategy of `gf.decode` on a language model, against the model run on each whole text."""

import itertools

import numpy as np
import pytest
import tiny_decoders as tiny
from scipy.special import log_softmax

import glassfold as gf
from glassfold.core.semantics import large
from glassfold.decoding import heads, language_models
from glassfold.decoding.language_models import language_model, token_log_probabilities
from glassfold.layers.transformer import step_numbers

SMALL = {"vocab_size": 5, "eos_token_id": [2, 4]}


def greedy(next_logs, prompt, steps, ends=(), penalty=1.0):
    """The definition: run the whole text again for each token."""
    text, total = [*prompt], 0.0
    for _ in range(steps):
        logits = np.array(next_logs(text), float)
        logits[text] *= np.where(logits[text] < 0, penalty, 1 / penalty)
        text.append(int(logits.argmax()))
        total += logits.max() - np.logaddexp.reduce(logits)
        if text[-1] in ends:
            return tuple(text[len(prompt) : -1]), True, total
    return tuple(text[len(prompt) :]), False, total


def assert_same(sentence, expected):
    assert sentence[:2] == expected[:2]
    assert sentence.log_probability == pytest.approx(expected[2], abs=1e-3)


def prompts(*lengths, count=tiny.VOCABULARY):
    random = np.random.default_rng(1)
    return [random.integers(count, size=length).tolist() for length in lengths]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A model of five tokens, two of which end a text, and every outcome of three steps."""
    folder = tiny.llama(tmp_path_factory.mktemp("small"), **SMALL)
    outcomes = {}
    for text in itertools.product(range(5), repeat=3):
        length = next((i + 1 for i, token in enumerate(text) if token in (2, 4)), 3)
        logs = tiny.log_probabilities(folder, [1, 0, *text])[1:]
        outcomes[text[:length]] = sum(logs[i, text[i]] for i in range(length))
    return tiny.imported(folder).net, outcomes


@pytest.mark.parametrize("family", [tiny.gpt2, tiny.qwen2])
def test_a_batch_is_continued_greedily_in_pieces_and_as_its_cache_grows(
    family, tmp_path, monkeypatch
):
    monkeypatch.setattr(large, "_LARGE", 3000)  # so that each layer is a stage
    monkeypatch.setattr(language_models, "_PLACES_AT_ONCE", 32)
    monkeypatch.setattr(language_models, "_ROOM_AT_FIRST", 1)
    monkeypatch.setattr(heads, "_FEW_PAIRS", 1)
    folder = family(tmp_path, eos_token_id=None)
    monkeypatch.setattr(language_models, "_WORTH_SHARING", 2)
    start = [5, 6] * (family is tiny.qwen2)
    net, given = tiny.imported(folder).net, [start + each for each in prompts(1, 20, 7)]
    assert len(language_model(net)._stages) == 1 + tiny.LAYERS
    decodings = gf.decode(net, given, strategy="greedy", steps=[200, 200, 3])
    for prompt, decoding, steps in zip(given, decodings, [96, 77, 3], strict=True):
        steps = min(steps, 97 - len(prompt))
        expected = greedy(lambda text: tiny.log_probabilities(folder, text)[-1], prompt, steps)
        assert_same(decoding.best, expected)
    scored = token_log_probabilities(net, [np.array(given[1])])[0]
    expected = tiny.log_probabilities(folder, given[1])[range(len(scored)), given[1][1:]]
    np.testing.assert_allclose(scored, expected, atol=1e-4)


def test_exact_decoding_and_a_wide_beam_find_every_outcome(small):
    net, outcomes = small
    expected = sorted(outcomes.values(), reverse=True)
    for options in {"strategy": "exact"}, {"width": 64}:
        (decoding,) = gf.decode(net, [[1, 0]], steps=3, **options)
        logs = [sentence.log_probability for sentence in decoding.sentences]
        np.testing.assert_allclose(logs, expected, atol=1e-4)
        assert decoding.dropped < 1e-6
        ends_at_once = np.exp([outcomes[2,], outcomes[4,]]).sum()
        assert decoding.distribution.probability(((), True)) == pytest.approx(ends_at_once, 1e-3)
        zeros = next(s for s in decoding.sentences if s.tokens == (0, 0, 0))  # 0 is no end here
        assert_same(zeros, ((0, 0, 0), False, outcomes[0, 0, 0]))


def test_samples_come_as_often_as_the_model_says(small):
    net, outcomes = small
    (decoding,) = gf.decode(net, [[1, 0]], strategy="sample", steps=3, width=2000)
    drawn = np.array([sentence.log_probability for sentence in decoding.sentences])
    counts = np.array([np.sum(abs(drawn - log) < 2e-5) for log in outcomes.values()])
    chances = np.exp([*outcomes.values()])
    assert counts.sum() >= 2000
    assert np.all(abs(counts - 2000 * chances) < 5 * np.sqrt(2000 * chances) + 2)


def test_a_repetition_penalty_counts_the_prompt_and_the_new_tokens(tmp_path):
    net, (prompt,) = tiny.imported(tiny.llama(tmp_path)).net, prompts(6)

    def logits(text):  # padded to one length, which a causal model does not see
        return np.asarray(net(np.resize(text, 24)))[len(text) - 1]

    plain, penalised = (
        gf.decode(net, [prompt], strategy="greedy", steps=16, repetition_penalty=penalty)[0].best
        for penalty in (None, 1.5)
    )
    assert plain.tokens != penalised.tokens
    assert_same(penalised, greedy(logits, prompt, 16, [2], 1.5))


@pytest.mark.parametrize("reverse", [False, True])
def test_a_changed_model_is_decoded_as_it_runs(small, reverse):
    """A count from the start is carried in the cache. One from the end can have none."""
    counter = gf.graph(lambda count, _: (count + 1, count), state=gf.Array())
    count = gf.map_accum(counter, reverse=True) if reverse else step_numbers
    steer = gf.map(gf.graph(lambda x, time: x + gf.activation("cos")(time * np.arange(16.0))))
    net = (small[0][:2] >> gf.graph(lambda xs: steer(gf.zip(xs, count(xs)))) >> small[0][2:]).init()
    assert bool(language_model(net)._stages) != reverse
    given = prompts(1, 3, count=5)

    def next_logs(text):
        return log_softmax(np.asarray(net(text))[-1])

    for prompt, decoding in zip(given, gf.decode(net, given, width=2, steps=4), strict=True):
        for sentence in decoding.sentences:
            text = [*prompt, *sentence.tokens]
            logs = [next_logs(text[:n]) for n in range(len(prompt), len(text) + 1)]
            rest = sentence.log_probability - sum(
                each[token] for each, token in zip(logs, sentence.tokens, strict=False)
            )
            lasts = [logs[-1][2], logs[-1][4]] if sentence.finished else [0]
            assert min(abs(rest - last) for last in lasts) < 1e-4


@pytest.mark.parametrize(
    "body", [gf.map_accum(gf.gru(4)), gf.transformer(1, heads=2, causal=True)], ids=["gru", "heads"]
)
def test_a_language_model_of_ones_own_is_decoded(body):
    net = (gf.map(gf.embedding(4)) >> body >> gf.map(gf.dense(6))).init(gf.Seq(gf.Token(6)))
    (decoding,) = gf.decode(net, [[3, 1]], strategy="greedy", steps=5)
    assert_same(decoding.best, greedy(lambda text: np.asarray(net(text))[-1], [3, 1], 5))


@pytest.mark.parametrize(
    ("sources", "options", "message"),
    [
        ([[1], []], {}, "index 1 has 0 tokens"),
        ([[1] * 97], {}, "from 1 to 96"),
        ([[7]], {}, "7"),
        ([[1]], {"repetition_penalty": 0}, "above 0"),
        ([[1]], {"strategy": "exact", "steps": 20}, "Use fewer steps"),
    ],
)
def test_bad_requests_are_refused(small, sources, options, message):
    with pytest.raises(gf.GlassfoldError, match=message):
        gf.decode(small[0], sources, **options)


def test_a_patched_pattern_may_look_ahead_and_so_is_not_cached(small):
    net = gf.patch(small[0], {"layer_0.pattern": 0.25})  # each position then reads all the others
    (decoding,) = gf.decode(net, [[1, 0, 3]], strategy="greedy", steps=3)
    assert_same(decoding.best, greedy(lambda text: np.asarray(net(text))[-1], [1, 0, 3], 3, [2, 4]))
