"""Little work is done in NumPy: it gives what the compiled run gives, and compiles nothing."""

import logging
import subprocess
import sys
from unittest import mock

import jax
import numpy as np
import pytest
from hypothesis import given
from samples import customers, notes, trained
from terms import seeds

import glassfold as gf
from glassfold.core.primitives.families import Primitive
from glassfold.core.primitives.jax_functions import ACTIVATIONS
from glassfold.core.recursion import nodes
from glassfold.core.semantics import direct
from glassfold.flat_graph.activations import FUNCTIONS
from glassfold.tasks.table.networks.embeddings import blockwise
from glassfold.tasks.table.steps import constant


def straight(random):
    """From Array(6) to Array(3), through each kind of step in a random order."""
    mask = random.random((6, 7)) < 0.5
    steps = [
        lambda x: gf.dense(6, "relu")(x) * gf.tanh(x) + x[[1, 1, 0, 5, 4, 2]],
        lambda x: gf.layer(random.normal(size=(6, 7)), "ramp", mask)(x) + gf.dropout(0.5)(x),
        lambda x: gf.flatten()(
            blockwise(random.normal(size=(2, 3, 3)), random.normal(size=(2, 3)))(
                gf.reshape(2, 3)(x)
            )
        ),
        lambda x: gf.concat((x[2:], 2 * x[:2] - 1)) - gf.reduce("mean")(x) + gf.reduce("sum")(x),
        lambda x: gf.activation("log")(
            gf.activation("exp")(gf.tanh(x)) + gf.activation("square")(x)
        ),
        lambda x: gf.activation("abs")(x) - x / 3,
        lambda x: gf.softmax()(x) + gf.reduce("max")(x) + gf.softmax(log=True)(x) / 9,
    ]
    net = gf.identity()
    for at in random.permutation(len(steps)):
        net >>= gf.graph(steps[at])
    return (net >> gf.dense(3)).init(gf.Array(6), seed=int(random.integers(99)))


def compiled():
    return mock.patch.object(direct, "MOST_WORK", 0)


@given(seeds)
def test_a_direct_run_and_its_deeplift_are_the_compiled_ones(seed):
    random = np.random.default_rng(seed)
    net, (baseline, *xs) = straight(random), random.normal(size=(6, 6)).astype(np.float32)
    xs[0][:3] = baseline[:3]

    def answers():
        found = [gf.explain(net, xs[0], baseline=baseline, output=own) for own in (None, -1)]
        return [
            net(xs[0]),
            net.batch(xs),
            *([*e.scores, e.output, e.baseline_output, e.index] for e in found),
        ]

    assert direct.work_per_row(net) < np.inf
    ours = answers()
    with compiled():
        for own, theirs in zip(ours, answers(), strict=True):
            np.testing.assert_allclose(own, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_each_activation_and_its_slope_are_jaxs(name):
    xs = np.float32([0.1, 0.5, 1, 3, 20] + [0, -0.5, -3, -100] * (not FUNCTIONS[name].has_pole))
    with np.errstate(over="ignore"):
        ours = FUNCTIONS[name](xs), FUNCTIONS[name].derivative(xs)
    theirs = jax.vmap(jax.value_and_grad(ACTIVATIONS[name]))(xs)
    np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)


def test_a_row_gets_one_answer_wherever_it_is_in_a_batch():
    net = (gf.dense(100, "relu") >> gf.dense(37, "relu") >> gf.dense(1)).init(gf.Array(50))
    x = np.random.default_rng(0).normal(size=50)
    assert {float(y) for n in (2, 7, 331) for y in net.batch(np.tile(x, (n, 1)))[:, 0]} == {
        float(net(x)[0])
    }


def test_each_rule_is_in_that_law_or_reads_a_token():
    kinds = {type(node) for _, node in nodes(straight(np.random.default_rng(0)))}
    untried = {kind.kind for kind in set(direct.KINDS) - kinds if issubclass(kind, Primitive)}
    assert untried == {"embedding", "one_hot", "zeros", "forest"}  # a forest has laws of its own


def test_a_constant_runs_without_compiling():
    net = gf.graph(lambda x: x + constant([1.5, -2.0])).init(gf.Array(2))
    assert direct.work_per_row(net) < np.inf and net([1.0, 1.0]).tolist() == [2.5, -1.0]


def test_a_constant_near_overflow_is_not_taken_as_unknown():
    assert gf.graph(lambda x: x - 3e38).init(gf.Array(1))([1.0])[0] == np.float32(-3e38)


@pytest.mark.parametrize("net", ["ensemble", "additive", "mlp"])
def test_a_warm_table_model_compiles_nothing_and_agrees_with_its_compiled_self(net, caplog):
    rows = customers()
    model = trained(rows, "spend", net=net, epochs=2)
    jax.clear_caches()
    model.warm_up(), model.warm_up(rows[:5], reasons=2)
    with jax.log_compiles(), caplog.at_level(logging.WARNING), notes():
        ys = np.array(model.predict(rows))
        alone = [model.predict([row])[0] for row in rows[:20].to_dict("records")]
        for count in range(1, 6):
            model.predict(rows[9 : 9 + count], reasons=2)
    assert not any(message.startswith("Compiling") for message in caplog.messages)
    with compiled(), notes():
        theirs = model.net.batch(model._task.examples(rows).xs)[:, 0] + model._task.target.origin
    np.testing.assert_allclose(ys, theirs, rtol=1e-5)
    assert alone == ys[:20].tolist()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    customers().to_csv(data := tmp_path_factory.mktemp("direct") / "data.csv", index=False)
    trained(data, "churn", epochs=1).save(model := data.with_name("model.gf"))
    return model, data


@pytest.mark.parametrize(
    ("command", "spared"),
    [
        ("predict", "attribution verification"),
        ("explain --row 1", "verification.verify"),
        ("verify --row 1 --radius 1", "attribution"),
        ("drift", "verification"),
        ("evaluate", "verification"),
    ],
)
def test_a_command_on_a_table_imports_only_what_it_needs(command, spared, files):
    name, *flags = command.split()
    words = [sys.executable, "-X", "importtime", "-m", "glassfold", name, *files, *flags]
    done = subprocess.run(words, capture_output=True, text=True)
    loaded = {line.rpartition("| ")[2].strip() for line in done.stderr.splitlines()}
    unwanted = {f"glassfold.{own}" for own in f"{spared} training tasks.forecast".split()}
    assert done.returncode < 2 and "glassfold.model.model" in loaded
    assert loaded & (unwanted | {"optax", "scipy.stats", "sklearn", "matplotlib"}) == set()
