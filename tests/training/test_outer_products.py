"""One product after a loop is the sum of the steps' outer products."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import terms
from hypothesis import given

import glassfold as gf
from glassfold.core.batches.packing import pack
from glassfold.core.batches.padding import take
from glassfold.core.primitives.families import Rows
from glassfold.core.semantics.walk import no_preparation
from glassfold.training import outer_products
from glassfold.training.mode import run_training, statistics_of

RANDOM = np.random.default_rng(0)
VECTORS = gf.Seq(gf.Array(2)), [RANDOM.normal(size=(n, 2)) for n in (4, 1, 3)]
TREES = gf.Tree(gf.Token(5)), [gf.tree(t) for t in ([[1, 2], [3, [4, 0]]], 2, [1, 1])]
PAIRS = (gf.Seq(gf.Token(4)),) * 2, [([1, 2, 3], [2, 0]), ([3], [1, 1, 0]), ([2, 2], [0])]
TIED, MASKED = gf.dense(2, "tanh"), gf.dense(6, mask=np.arange(12).reshape(6, 2) % 3 > 0)
SIDE_BY_SIDE = gf.concat @ gf.dense(2)
INNER = gf.fold(gf.rnn(2))
LEAF, NODE = gf.tree_lstm(3)


def cell(step, units=2):
    return gf.graph(lambda h, x: (step(h, x),) * 2, state=gf.Array(units))


def gradients(net, xs):
    """With the products after the loops and within them, and how many layers had the former."""
    dtype, layers = np.dtype(float), []
    x = jax.device_put(take(pack(net.dom, xs, dtype), np.arange(len(xs), dtype=np.int32)))

    def counting(*loop):
        blanks, rule = outer_products.defer_outer_products(*loop)
        layers.extend(blanks)
        return blanks, rule

    def loss(net, before_loop):
        given = Rows(len(xs), dtype), jax.random.key(0), statistics_of(net, dtype), before_loop
        ys = jax.tree.leaves(run_training(net, x, *given)[0])
        return sum((jnp.sin(y).sum() for y in ys if y.dtype == dtype), 0.0)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(outer_products, "STACKING_COST", 0)
        both = [
            jax.jit(jax.grad(loss), static_argnums=1)(net, b) for b in (counting, no_preparation)
        ]
    return *both, len(layers)


@pytest.mark.parametrize(
    ("arch", "examples", "layers"),
    [
        (gf.fold(gf.lstm(3)), VECTORS, 1),
        (gf.map_accum(gf.gru(3), reverse=True), VECTORS, 3),
        (gf.fold(cell(lambda h, x: MASKED(x) * h + 1, 6)), VECTORS, 1),
        (gf.fold(cell(lambda h, x: TIED(x) + TIED(h))), VECTORS, 0),
        (gf.fold(cell(lambda h, x: gf.concat(SIDE_BY_SIDE((x, x), h)), 6)), VECTORS, 1),
        (gf.fold(gf.frozen(gf.rnn(2).init((gf.Array(2),) * 2))) >> gf.dense(2), VECTORS, 0),
        (gf.map(gf.unfold(gf.graph(lambda s: (TIED(s),) * 2), 3) >> INNER), VECTORS, 2),
        (gf.tree_fold(gf.embedding(2) >> LEAF, NODE, every_node=True), TREES, 1),
        (gf.bahdanau(3, embedding=2), PAIRS, 10),
    ],
)
def test_the_gradient_is_that_of_the_plain_loop(arch, examples, layers, x64):
    after, within, count = gradients(arch.init(examples[0], dtype="float64"), examples[1])
    assert count == layers
    terms.assert_close(after, within)


@given(terms.cases())
def test_so_it_is_for_any_term(case):
    with jax.enable_x64(True):
        terms.assert_close(*gradients(case.net, case.xs)[:2])


def test_a_line_search_may_differentiate_forward_through_a_wide_loop():
    net = (gf.fold(gf.lstm(32)) >> gf.dense(2)).init(VECTORS[0])
    search = optax.scale_by_backtracking_linesearch(5, store_grad=True)
    options = {"optimizer": optax.chain(optax.sgd(1.0), search), "epochs": 3}
    first, *_, last = gf.fit(net, VECTORS[1], [0, 1, 0], **options).history
    assert last["loss"] < first["loss"]
