"""The paper's examples, lemmas and theorems, by their numbers."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from reference import FUNCTIONS
from terms import assert_close, cases, few, perceptrons

import glassfold as gf
from glassfold.core.recursion import rewrite

T = np.array([[0.15, 0.2, 0.35], [0.25, 0.3, 0.35]])
S = np.array([[0.4, 0.45, 0.6], [0.5, 0.55, 0.6]])
A, TARGET = np.array([0.05, 0.1]), np.array([0.01, 0.99])
NET = gf.layer(T, "sigmoid") >> gf.layer(S, "sigmoid")
SLOPES = {"sigmoid": lambda y: y * (1 - y), "tanh": lambda y: 1 - y**2}


def as_printed(actual, expected):
    assert actual.dtype == np.float64
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-8)


def built(layers):
    return functools.reduce(operator.rshift, [gf.layer(t, str(f), mask) for t, f, mask in layers])


def forward(layers, x):
    for transition, name, _ in layers:
        x = FUNCTIONS[name](transition @ np.append(x, 1))
    return x


def differences(function, at):
    steps = 1e-6 * np.eye(at.size).reshape(-1, *at.shape)
    return np.reshape([(function(at + h) - function(at - h)) / 2e-6 for h in steps], at.shape)


def test_example_2_4():
    _, b, c = gf.feed(NET, A)
    as_printed(b, [0.59326999, 0.59688438])
    as_printed(c, [0.75136507, 0.77292847])
    as_printed(NET(A), c)


def test_example_4_5_gradients():
    loss = gf.squared_error(TARGET)  # the printed gradients leave out the rate
    as_printed(
        gf.layer_gradient(NET[1], NET[0](A), loss),
        [[0.08216704, 0.08266763, 0.13849856], [-0.02260254, -0.02274024, -0.03809824]],
    )
    as_printed(
        gf.layer_gradient(NET[0], A, NET[1] << loss),
        [[0.00043857, 0.00087714, 0.00877135], [0.00049771, 0.00099543, 0.00995425]],
    )


def test_example_4_5_updates():
    first, second = gf.backprop(NET, A, gf.squared_error(TARGET, rate=0.5))
    as_printed(
        second.transition,
        [[0.35891648, 0.40866619, 0.53075072], [0.51130127, 0.56137012, 0.61904912]],
    )
    as_printed(
        first.transition,
        [[0.14978072, 0.19956143, 0.34561432], [0.24975114, 0.29950229, 0.34502287]],
    )


def test_mazurs_variant_keeps_the_biases():
    mask = [[1, 1, 0], [1, 1, 0]]
    net = gf.layer(T, "sigmoid", mask) >> gf.layer(S, "sigmoid", mask)
    updated = gf.backprop(net, A, gf.squared_error(TARGET, rate=0.5))
    as_printed(
        updated[0].transition, [[0.14978072, 0.19956143, 0.35], [0.24975114, 0.29950229, 0.35]]
    )


def test_definition_2_1_mutable_frozen_and_absent_connections():
    net = gf.layer(np.array([[0.0, 0.7, 0.0, 0.1]]), "tanh", mask=[[True, False, False]])
    mutable, frozen, absent, bias = gf.backprop(
        net, np.ones(3), gf.squared_error([0.0])
    ).transition[0]
    assert (frozen, absent) == (0.7, 0.0)
    assert mutable < 0 and bias < 0.1
    assert net.mask.tolist() == [[True, False, False, True]]


def test_any_differentiable_activation():
    net = gf.layer(T, lambda z: jax.lax.cond(z > 0, jnp.sin, jnp.tanh, z))
    z = T @ np.append(A, 1)
    assert_close(net(A), np.sin(z))
    expected = np.outer((np.sin(z) - TARGET) * np.cos(z), np.append(A, 1))
    assert_close(gf.backprop(net, A, gf.squared_error(TARGET)).transition, T - expected)


@few
@given(cases())
def test_lemma_3_2(c):
    loss = c.loss(c.net)
    assert (c.net << loss)(c.x) == loss(c.net(c.x))


@few
@given(cases())
def test_proposition_2_5_and_theorem_3_3_stat_and_pred_are_functors(c):
    first, second = c.net, c.following(c.net)
    loss, identity = c.loss(second), gf.identity(first.dom)
    assert_close((first >> second)(c.x), second(first(c.x)))
    assert_close(((first >> second) << loss)(c.x), (first << (second << loss))(c.x))
    at_input = c.loss(identity)
    with jax.enable_x64(True):
        assert_close(at_input(identity(c.x)), at_input(c.x))
        assert_close((identity << at_input)(c.x), at_input(c.x))


@given(perceptrons())
def test_lemma_4_2(example):
    [(transition, name, mask), *_], a, _ = example
    target = np.linspace(0, 1, len(transition))
    gradient = gf.layer_gradient(gf.layer(transition, str(name), mask), a, gf.squared_error(target))
    b = forward([(transition, name, mask)], a)
    assert_close(gradient, np.outer((b - target) * SLOPES[name](b), np.append(a, 1)))

    def definition_4_1(x):
        return np.sum((forward([(x, name, mask)], a) - target) ** 2) / 2

    assert_close(gradient, differences(definition_4_1, transition), 1e-7)


@given(perceptrons(least=2))
def test_proposition_4_3_and_definition_5_1(example):
    layers, a, target = example
    net, loss = built(layers), gf.squared_error(target)
    updated = gf.backprop(net, a, loss)
    for i, (transition, name, mask) in enumerate(layers):

        def whole(x, i=i, name=name):
            return (
                np.sum((forward([*layers[:i], (x, name, 0), *layers[i + 1 :]], a) - target) ** 2)
                / 2
            )

        gradient = gf.layer_gradient(net[i], gf.feed(net, a)[i], net[i + 1 :] << loss)
        assert_close(gradient, differences(whole, transition), 1e-7)
        mutable = np.column_stack([mask, np.ones(len(mask))])
        assert_close(updated[i].transition, transition - mutable * gradient)


@given(perceptrons())
def test_equations_7_8_and_10_for_an_erosion_that_is_no_gradient(example):
    layers, x, _ = example

    def erosion(y):
        return np.roll(np.sin(np.asarray(y)), 1) + 1

    states = [forward(layers[:i], x) for i in range(len(layers) + 1)]
    expected = erosion(states[-1])
    for (transition, name, _), y in zip(layers[::-1], states[::-1], strict=False):
        expected = (expected * SLOPES[name](y)) @ transition[:, :-1]
    assert_close(gf.pull_erosion(built(layers), erosion)(x), expected)


@few
@given(cases())
def test_equation_9(c):
    loss = c.loss(c.net)
    assert_close((c.net << loss).erosion(c.x), gf.pull_erosion(c.net, loss.erosion)(c.x))


@given(perceptrons())
def test_a_pulled_erosion_agrees_with_finite_differences(example):
    layers, x, target = example
    expected = differences(lambda x: np.sum((forward(layers, x) - target) ** 2) / 2, x)
    assert_close((built(layers) << gf.squared_error(target)).erosion(x), expected, 1e-7)


@few
@given(cases())
def test_theorem_5_2(c):
    first, second = c.net, c.following(c.net)
    loss = c.loss(second)
    whole = gf.backprop(first >> second, c.x, loss)
    parts = gf.backprop(first, c.x, second << loss) >> gf.backprop(second, first(c.x), loss)
    assert jax.tree.structure(whole) == jax.tree.structure(parts)
    assert_close(whole, parts)


def test_theorem_5_2_on_the_identity():
    identity = gf.identity(gf.Array(2))
    assert gf.backprop(identity, A, gf.squared_error(TARGET)) == identity


@pytest.mark.parametrize("scheme", [optax.sgd(0.1, momentum=0.9), optax.adamw(0.1)])
@given(perceptrons(least=2))
def test_other_training_schemes_are_functors_too(scheme, example):
    layers, x, target = example
    net, loss = built(layers), gf.squared_error(target)
    whole, first, second = (gf.Learner(part, scheme) for part in (net, net[:1], net[1:]))
    for _ in range(3):
        whole = whole.step(x, loss)
        first, second = first.step(x, second.net << loss), second.step(first.net(x), loss)
    assert_close(whole.step(x, loss).net, (first >> second).step(x, loss).net)
    compiled = gf.fit(net, [x], [target], loss="squared_error", optimizer=scheme, epochs=3)
    assert_close(whole.net, compiled.net)


@given(perceptrons(), perceptrons())
def test_backprop_is_monoidal(one, other):
    (left, a, s), (right, b, t) = (built(one[0]), *one[1:]), (built(other[0]), *other[1:])
    together = gf.backprop(left @ right, (a, b), gf.squared_error((s, t)))
    apart = gf.backprop(left, a, gf.squared_error(s)) @ gf.backprop(right, b, gf.squared_error(t))
    assert_close(together, apart)


@few
@given(cases())
def test_backprop_is_one_compiled_step_of_plain_descent(c):
    readout = c.maker.to_vector(2, 0).init(c.net.cod, dtype="float64")
    net, target = rewrite(c.net >> readout, without_modes), np.array([0.3, -0.4])
    stepped = gf.fit(net, [c.x], [target], loss="squared_error", optimizer=optax.sgd(0.5), epochs=1)
    assert_close(gf.backprop(net, c.x, gf.squared_error(target, rate=0.5)), stepped.net)


def without_modes(_, node):
    """`backprop` is in inference mode and `fit` in training mode, so leave out what differs."""
    return gf.identity(node.dom) if node.kind in ("dropout", "batch_norm") else node


@given(perceptrons())
def test_training_is_a_fold_over_the_examples(example):
    layers, x, target = example
    xs, ys = [x * k for k in (1, -1, 2)], [target * k for k in (1, 0, -1)]
    examples = [(x, gf.squared_error(y, rate=0.2)) for x, y in zip(xs, ys, strict=True)]
    options = {"optimizer": optax.sgd(0.2), "epochs": 1, "batch_size": 1, "shuffle": False}
    compiled = gf.fit(built(layers), xs, ys, loss="squared_error", **options)
    assert_close(gf.Learner(built(layers)).train(examples).net, compiled.net)


def test_losses_add_and_scale():
    loss = 2 * gf.squared_error([1.0, 0.0]) + gf.cross_entropy(1, rate=3)
    y = np.array([0.0, 0.0])
    assert_close(loss(y), 1 + 3 * np.log(2))
    assert_close(loss.erosion(y), [-2 + 1.5, -1.5])


@few
@given(cases())
def test_theorem_3_3_holds_of_claims_too(c):
    first = c.net
    second = c.maker.shaken(c.maker.to_vector(2, 0).init(first.cod, dtype="float64"))
    y = np.asarray(second(first(c.x)))
    for claim, holds in [(gf.in_range(y - 1e-6, y + 1e-6), True), (gf.in_range(y + 1e-6), False)]:
        assert (first >> second) << claim == first << (second << claim)
        assert gf.identity(first.dom) << (first << claim) == first << claim
        assert (first << (second << claim))(c.x) is holds
