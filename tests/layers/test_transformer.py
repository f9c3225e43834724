"""Attention and the transformer: beside PyTorch, by their laws, and under every interpretation."""

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from samples import notes, told, trained
from terms import Maker, assert_close, numbers
from tiny_models import sentences

import glassfold as gf
from glassfold.core.primitives.matrices import MatMul
from glassfold.layers.products import expand_matmul

RANDOM, STEPS = np.random.default_rng(0), gf.Seq(gf.Array(4))


def small(**options):
    net = gf.transformer(1, heads=2, hidden=6, **options).init(STEPS, dtype="float64")
    return Maker(0).shaken(net)


@pytest.mark.parametrize(("causal", "norm_first"), [(False, False), (True, True)])
def test_a_block_is_the_layer_of_pytorch(torch, x64, causal, norm_first):
    net = small(causal=causal, norm_first=norm_first, positions=False)["block"]
    peer = torch.nn.TransformerEncoderLayer(4, 2, 6, 0, "gelu", norm_first=norm_first).double()
    attention = [jax.tree.leaves(net[name]) for name in ("query", "key", "value", "output")]
    first = jax.tree.leaves(net["before" if norm_first else "after"])
    fed = jax.tree.leaves(net["feed"])
    second, dense = (fed[:2], fed[2:]) if norm_first else (fed[4:], fed[:4])
    together = [np.concatenate(parts) for parts in zip(*attention[:3], strict=True)]
    weights = [*together, *attention[3], *dense, *first, *second]
    for own, weight in zip(peer.parameters(), weights, strict=True):
        own.data = torch.tensor(np.array(weight))
    x, mask = RANDOM.normal(size=(5, 4)), torch.ones(5, 5).triu(1).bool() if causal else None
    assert_close(net(x), peer(torch.tensor(x), mask).detach().numpy())


def test_a_causal_step_never_sees_a_later_one_and_a_matrix_is_its_rows():
    net, x = small(causal=True), RANDOM.normal(size=(6, 4))
    assert_close(net(x)[:3], net(x[:3]))
    assert_close(gf.transformer().init(gf.Array(6, 4))(x), gf.transformer().init(STEPS)(x), 1e-5)


@pytest.mark.parametrize(
    "dom",
    [
        (gf.Array(2, 3, 4), gf.Array(2, 4, 1)),
        (gf.Seq(gf.Array(2, 3)), gf.Seq(gf.Array(2, 3))),
        (gf.Seq(gf.Seq(gf.Array(2))), gf.Seq(gf.Array(2, 3))),
    ],
)
def test_the_product_of_matrices_is_its_definition(dom):
    maker = Maker(1)
    xs = [maker.value(dom) for _ in range(8)]
    assert_close(MatMul(dom).batch(xs), expand_matmul(dom).batch(xs))


@pytest.mark.parametrize("causal", [False, True])
def test_a_small_transformer_has_finite_bounds_that_hold(causal):
    net = (small(causal=causal) >> gf.reduce("mean") >> gf.dense(2)).init().astype("float32")
    x = RANDOM.normal(size=(4, 4))
    for radius in (1e-3, 1e-2):
        lower, upper = gf.bounds(net, x - radius, x + radius)
        ys = np.asarray(net.batch(x + radius * RANDOM.choice([-1, 1], (2000, 4, 4))))
        assert np.all((lower <= ys.min(0)) & (ys.max(0) <= upper))
        assert np.all(upper - lower < 10 * np.ptp(ys, axis=0))


def test_it_can_be_trained_for_proof():
    net = (gf.self_attention(2) >> gf.reduce("mean") >> gf.dense(2)).init(STEPS)
    xs = [RANDOM.normal(label, 0.3, (2 + n % 3, 4)) for n in range(16) for label in (-1, 1)]
    result = gf.fit(net, xs, [0, 1] * 16, radius=0.05, epochs=15, optimizer=optax.adam(0.02))
    assert result.history[-1]["loss"] < 0.1


def test_lrp_follows_the_equations_of_attnlrp():
    """Equations 13 and 15 of Achtibat et al., 2024, for the output (0, 1) of softmax(Q·Kᵀ)·V."""
    q, k, v = RANDOM.normal(size=(3, 4, 2))
    product = gf.Architecture("matmul", lambda dom, _: MatMul(dom))
    head = gf.graph(lambda q, k, v: product(gf.softmax()(product(q, k)), v))
    net = head.init((gf.Array(4, 2), gf.Array(2, 4), gf.Array(4, 2)))
    scores = k @ q[0]
    weights = np.exp(scores) / np.exp(scores).sum()
    at_weights = weights * v[:, 1] / 2
    at_scores = scores * (at_weights - weights * at_weights.sum())
    terms = q[0] * k * (at_scores / (2 * scores))[:, None]
    found = gf.explain(net, (q, k.T, v), "lrp", output=(0, 1))
    assert_close(
        [found.scores[0][0], found.scores[1].T, found.scores[2][:, 1]],
        [terms.sum(0), terms, at_weights],
        1e-6,
    )
    assert abs(found.residual) < 1e-6


def test_training_changes_nothing_that_is_frozen(tmp_path):
    part = Maker(0).shaken(
        (gf.dense(3) >> gf.batch_norm() >> gf.dropout(0.5)).init(gf.Array(4), dtype="float64")
    )
    net = (gf.frozen(part) >> gf.batch_norm() >> gf.dense(2)).init()
    xs, decaying = RANDOM.normal(size=(32, 4)), optax.adamw(0.1, weight_decay=0.5)
    after = gf.fit(net, xs, np.arange(32) % 2, optimizer=decaying).net
    assert after["frozen"] == part and after[1] != net[1] and "float64" in repr(after)
    assert len(numbers(net)) == net.weight_count - part.weight_count
    with jax.enable_x64(True):
        assert_close(gf.training_mode(net[0], xs, jax.random.key(0))[0], part.batch(xs))
    gf.save(after, tmp_path / "net.gf")
    assert gf.load(tmp_path / "net.gf") == after
    with pytest.raises(gf.GlassfoldError, match="all of them are frozen"):
        gf.fit(net[0], xs, np.arange(32) % 2)


def test_text_and_translation_can_use_it():
    texts = pd.DataFrame([(" ".join(w), m) for w, m in sentences()], columns=["said", "mood"])
    model = trained(texts, "mood", text="said", net="transformer", epochs=30)
    with notes() as said:
        assert list(model.predict(["the film bad", "good film " * 400])) == ["bad", "good"]
        assert len(model.explain(["good " * 400], row=1).scores) == 256
    assert told(said, "1 text of over 256 words")
    words = ["".join(RANDOM.choice(list("abc"), 3)) for _ in range(300)]
    options = {"task": "translation", "source_tokens": "char", "target_tokens": "char"}
    model = trained([(w, w[::-1]) for w in words], net="transformer", epochs=25, **options)
    assert list(model.predict(["abc"], alignment=True)) == ["cba"]
    assert abs(model.explain(["abc"], row=1).residual) < 1e-3
