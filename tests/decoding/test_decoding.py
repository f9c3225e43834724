"""Attention, Bahdanau's equations, and the strategies against full enumeration."""

import math
from collections import Counter

import jax
import numpy as np
import pytest
from reference import sigmoid
from scipy.special import log_softmax, softmax
from scipy.stats import chisquare
from terms import assert_close

import glassfold as gf

RANDOM = np.random.default_rng(0)
DOM = (gf.Seq(gf.Token(5)), gf.Seq(gf.Token(4)))
SOURCES, STEPS = [[1, 2, 3, 0], [], [4]], 3
OUTCOMES = 1 + 3 + 9 + 27


def tiny(attention="additive", seed=0):
    random = np.random.default_rng(seed)
    net = gf.bahdanau(3, embedding=2, attention=attention).init(DOM, dtype="float64")
    with jax.enable_x64(True):
        return jax.tree.map(lambda w: w + random.normal(0, 0.7, w.shape), net)


@pytest.fixture(scope="module", params=["additive", "dot", None])
def net(request):
    return tiny(request.param)


@pytest.fixture(scope="module")
def exact(net):
    return gf.decode(net, SOURCES, strategy="exact", steps=STEPS)


def outcome(sentence):
    return sentence.tokens, sentence.finished


def affine(part, *xs):
    return np.asarray(part.transition) @ np.concatenate([*xs, [1]])


def test_additive_and_dot_product_attention_are_their_formulas():
    query, memory = RANDOM.normal(size=3), RANDOM.normal(size=(5, 3))
    dom = (gf.Array(3), gf.Seq(gf.Array(3)))
    net = gf.attention(4, weights=True).init(dom, dtype="float64")
    energies = [
        affine(net["energy"], np.tanh(affine(net["ask"], query) + affine(net["keys"], h)))
        for h in memory
    ]
    alpha = softmax(np.ravel(energies))
    assert_close(net(query, memory), (alpha @ memory, alpha))
    assert_close(
        gf.dot_attention().init(dom)(query, memory), softmax(memory @ query / np.sqrt(3)) @ memory
    )
    assert_close(net(query, memory[:0])[0], np.zeros(3))


def test_the_model_is_the_equations_of_section_5_2():
    net, source, target = tiny(), [1, 4, 2], [3, 1, 2, 0]
    encoder, cell, readout = net["encoder"], net["decoder"]["cell"], net["logits"]["each"]

    def gru(part, s, *x):
        r, z = np.split(sigmoid(affine(part["gates"], *x, s)), 2)
        return z * s + (1 - z) * np.tanh(
            affine(part["from_input"], *x) + affine(part["from_state"], r * s)
        )

    def states(part, xs):
        found = [np.zeros(3)]
        for x in xs:
            found.append(gru(part, found[-1], x))
        return found[1:]

    xs = np.asarray(encoder["words"]["each"].table)[source]
    h = np.hstack([states(encoder["forward"], xs), states(encoder["backward"], xs[::-1])[::-1]])
    s, expected, alphas = np.tanh(affine(encoder["start"], h[0, 3:])), [], []
    for y in np.asarray(net["embed"]["each"].table)[[0, *target[:-1]]]:
        e = [
            affine(cell["energy"], np.tanh(affine(cell["ask"], s) + affine(encoder["key"], hj)))
            for hj in h
        ]
        alphas.append(softmax(np.ravel(e)))
        c = alphas[-1] @ h
        t = affine(readout[0], s, y, c).reshape(-1, 2).max(axis=1)
        expected.append(affine(readout[1], t))
        s = gru(cell["update"], s, y, c)
    assert_close(net(source, target), expected)
    assert_close(gf.alignment(net)(source, target), alphas)


def test_the_exact_distribution_has_every_outcome_with_its_teacher_forced_score(net, exact):
    for source, found in zip(SOURCES, exact, strict=True):
        assert len(found.distribution) == OUTCOMES and found.dropped == 0
        assert all(s.finished != (len(s.tokens) == STEPS) for s in found.sentences)
        targets = [[*s.tokens, *[0] * s.finished] for s in found.sentences]
        logits = net.batch([(source, target) for target in targets])
        forced = [
            log_softmax(y, axis=1)[range(len(t)), t].sum()
            for y, t in zip(logits, targets, strict=True)
        ]
        assert_close([s.log_probability for s in found.sentences], forced)
        assert np.exp(forced).sum() == pytest.approx(1, abs=1e-12)


def test_a_wide_enough_beam_is_exact(net, exact):
    for wide, whole in zip(
        gf.decode(net, SOURCES, steps=STEPS, width=OUTCOMES + 5), exact, strict=True
    ):
        assert wide.distribution == whole.distribution and wide.dropped == 0
        assert [*map(outcome, wide.sentences)] == [*map(outcome, whole.sentences)]


def test_a_beam_of_one_is_greedy_and_greedy_takes_the_likeliest_token(net):
    limits = [6, 2, 9]
    greedy = gf.decode(net, SOURCES, strategy="greedy", steps=limits)
    assert greedy == gf.decode(net, SOURCES, width=1, steps=limits)
    for source, limit, found in zip(SOURCES, limits, greedy, strict=True):
        tokens = []
        while len(tokens) < limit and 0 not in tokens:
            tokens.append(int(net(source, [*tokens, 0])[-1].argmax()))
        assert [*found.best.tokens, *[0] * found.best.finished] == tokens


def test_a_pruned_result_accounts_for_all_the_mass_and_never_claims_the_best_falsely():
    claims = Counter()
    for seed in range(25):
        net = tiny(seed=seed)
        truth = gf.decode(net, SOURCES, steps=STEPS, width=OUTCOMES + 5)
        for width in (1, 2):
            for found, whole in zip(
                gf.decode(net, SOURCES, steps=STEPS, width=width), truth, strict=True
            ):
                assert found.dropped + sum(s.probability for s in found.sentences) == pytest.approx(
                    1, abs=1e-12
                )
                claims[found.is_optimal, outcome(found.best) == outcome(whole.best)] += 1
    assert claims[True, False] == 0 and claims[True, True] > 5 and claims[False, False] > 5


def test_samples_match_the_exact_distribution(net, exact):
    (found,) = gf.decode(net, SOURCES[:1], strategy="sample", width=20_000, steps=STEPS)
    assert_drawn_from(found, {outcome(s): s.probability for s in exact[0].sentences})
    seen = {outcome(s) for s in found.sentences}
    unseen = sum(s.probability for s in exact[0].sentences if outcome(s) not in seen)
    assert found.dropped == pytest.approx(unseen, abs=1e-9)


def assert_drawn_from(found, chances):
    counts, total = Counter(map(outcome, found.sentences)), len(found.sentences)
    assert all(chances.get(key, 0) > 0 for key in counts)
    common = [key for key, chance in chances.items() if chance * total >= 10]
    observed, expected = [counts[key] for key in common], [chances[key] * total for key in common]
    if len(common) < sum(chance > 0 for chance in chances.values()):
        observed, expected = [*observed, total - sum(observed)], [*expected, total - sum(expected)]
    assert chisquare(observed, expected).pvalue > 0.001


@pytest.mark.parametrize(
    ("options", "reweigh"),
    [
        ({"temperature": 2.0}, np.sqrt),
        ({"top_k": 2}, lambda p: p * (p >= np.sort(p)[-2])),
        ({"top_p": 0.8}, lambda p: p * np.array([p[p > own].sum() < 0.8 for own in p])),
    ],
)
def test_temperature_top_k_and_top_p(options, reweigh):
    net = tiny()
    weights = reweigh(softmax(net(SOURCES[0], [0])[0]))
    assert 1 < np.count_nonzero(weights) < 4 or "temperature" in options
    chances = {
        ((token,) if token else (), not token): w / weights.sum() for token, w in enumerate(weights)
    }
    (found,) = gf.decode(net, SOURCES[:1], strategy="sample", width=5000, steps=1, **options)
    assert_drawn_from(found, chances)


def test_the_log_probability_of_an_output_is_an_ordinary_network_of_the_source(tmp_path):
    net = tiny()
    truth = gf.decode(net, SOURCES[:1], strategy="exact", steps=STEPS)[0].distribution
    score = gf.log_probability(net, [2, 1])
    assert (score.dom, score.cod) == (DOM[0], gf.Array(1))
    assert_close(score(SOURCES[0]), [truth.log_probability(((2, 1), True))])
    cut = gf.log_probability(net, [2, 1, 1], finished=False)
    assert_close(cut(SOURCES[0]), [truth.log_probability(((2, 1, 1), False))])
    gf.save(score, tmp_path / "score.gf")
    assert gf.load(tmp_path / "score.gf") == score
    assert gf.backprop(score, SOURCES[0], gf.Loss(lambda y: -0.01 * y[0]))(SOURCES[0]) > score(
        SOURCES[0]
    )


def test_an_encoder_decoder_of_your_own_parts_on_any_source():
    encoder = gf.graph(lambda x: ((gf.dense(4)(x), gf.dense(4)(x)), x))
    net = gf.encoder_decoder(encoder, gf.embedding(3), gf.lstm(4), gf.identity())
    net = net.init((gf.Array(2), DOM[1]), dtype="float64")
    beam, whole = (
        gf.decode(net, np.eye(2), steps=2, **way) for way in [{"width": 13}, {"strategy": "exact"}]
    )
    assert beam[1].distribution == whole[1].distribution != whole[0].distribution


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": "exact", "steps": 30}, "limit of 100,000"),
        ({"strategy": "beem"}, "Did you mean 'beam'"),
        ({"top_k": 3}, "does not apply"),
        ({"strategy": "sample", "temperature": 0}, "greedy"),
        ({"steps": [1, 2]}, "3 sources"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(gf.GlassfoldError, match=message):
        gf.decode(tiny(), SOURCES, **options)


@pytest.mark.parametrize("strategy", ["exact", "beam", "sample"])
def test_a_network_that_gives_nan_is_refused(strategy):
    with jax.enable_x64(True):
        broken = jax.tree.map(lambda w: w * math.nan, tiny())
    with pytest.raises(gf.GlassfoldError, match="NaN"):
        gf.decode(broken, SOURCES, strategy=strategy, steps=2)
