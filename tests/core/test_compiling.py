"""A network's constants are arguments of its programs, and no optimiser reaches them."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from samples import notes

import glassfold as gf
from glassfold.core.primitives.families import Primitive
from glassfold.core.semantics.compiling import with_constants, without_constants
from glassfold.core.values import Fixed


def table_model(seed):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.normal(seed, 1 + seed, (80, 2)), columns=["a", "b"])
    frame["colour"] = random.choice(["red", "green", "blue"], 80)
    with notes():
        return gf.train(frame.assign(y=frame.a - frame.b), "y", net="ensemble", epochs=2), frame


def test_two_table_models_of_one_shape_share_their_programs(caplog, monkeypatch):
    monkeypatch.setattr("glassfold.core.semantics.direct.MOST_WORK", 0)
    (first, rows), (second, _) = table_model(1), table_model(2)

    def compiled(model):
        caplog.clear()
        with jax.log_compiles(), caplog.at_level(logging.WARNING), notes():
            ys = np.array(model.net.batch(model._task.examples(rows.assign(y=0)).xs))
        return ys, sum(message.startswith("Compiling") for message in caplog.messages)

    jax.clear_caches()
    (ys, before), (others, after) = compiled(first), compiled(second)
    assert before > 0 and after == 0
    assert not np.allclose(ys, others)


def test_networks_with_different_constants_stack_under_vmap():
    nets = [gf.graph(lambda x, k=k: gf.tanh(x * k + k)).init(gf.Array(2)) for k in (2.0, 3.0)]
    constants = [[], []]
    shapes = [without_constants(net, found) for net, found in zip(nets, constants, strict=True)]
    assert jax.tree.structure(shapes[0]) == jax.tree.structure(shapes[1])
    stacked = [jnp.stack([a.array, b.array]) for a, b in zip(*constants, strict=True)]
    x = np.float32([0.1, -0.2])
    ys = jax.vmap(lambda arrays: with_constants(shapes[0], [*map(Fixed, arrays)])(x))(stacked)
    np.testing.assert_allclose(ys, [net(x) for net in nets], rtol=1e-6)


def test_a_primitive_of_no_family_is_not_taken_for_affine():
    class Cube(Primitive):
        kind = "cube"
        cod = property(lambda self: self.dom)

        def apply(self, x, rows):
            return x**3

    net = Cube(gf.Array(1))
    with pytest.raises(gf.GlassfoldError, match="no rule here for cube"):
        gf.bounds(net, [-1], [1])
    with pytest.raises(gf.GlassfoldError, match="no rule here for cube"):
        gf.explain(net, [1.0], method="deeplift")
