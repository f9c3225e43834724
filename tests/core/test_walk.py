"""Every random term means what the plain loops of the reference say, in values and gradients."""

import jax
import numpy as np
import pytest
import reference
from hypothesis import given
from terms import assert_close, case, cases, covering_seeds, kinds, numbers

import glassfold as gf
from glassfold.core.recursion import nodes
from glassfold.core.semantics import tuning
from glassfold.decoding import cache, heads
from glassfold.formats.term_json import NODES


@pytest.fixture(autouse=True)
def no_implicit_promotion():
    with jax.numpy_dtype_promotion("strict"):  # only here, because Optax itself promotes
        yield


def node_classes(base=gf.Network):
    # The nodes of tuning and of the cache are only run, and tests define some of their own.
    only_run = tuning.__name__, cache.__name__, heads.__name__
    is_ours = base.__module__.startswith("glassfold.") and base.__module__ not in only_run
    own = {base.kind} if is_ours and "kind" in vars(base) else set()
    return own.union(*map(node_classes, base.__subclasses__()))


def test_every_node_has_a_rule_a_file_tag_and_a_place_in_the_strategy():
    generated = set().union(*(kinds(case(seed).net) for seed in covering_seeds()))
    over_time = {"sum over time", "max over time", "softmax over time"}
    assert generated == node_classes() | over_time
    saveable = set().union(*(kinds(case(seed, True).net) for seed in covering_seeds(True)))
    assert saveable == generated - {"custom"}
    assert set(reference.RULES) == node_classes() == {*NODES, "custom"}


def check_values(c):
    expected = [reference.run(c.net, x) for x in c.xs]
    for x, y in zip(c.xs, expected, strict=True):
        assert_close(reference.as_lists(c.net.cod, c.net(x)), y)
    ys = c.net.batch(c.xs)
    ys = ys if isinstance(ys, list) else reference.as_lists(gf.Seq(c.net.cod), ys)
    for y, wanted in zip(ys, expected, strict=True):
        assert_close(reference.as_lists(c.net.cod, y), wanted)


def check_gradients(c):
    """Along a random direction in the weights, on a padded batch, against central differences."""
    net = c.net >> c.maker.to_vector(1, 0).init(c.net.cod, dtype="float64")
    direction = jax.tree.map(lambda w: c.maker.random.normal(size=w.shape), net)

    def total(step):
        moved = jax.tree.map(lambda w, d: np.asarray(w) + step * d, net, direction)
        return sum(reference.run(moved, x)[0] for x in c.xs)

    with jax.enable_x64(True):
        gradient = jax.grad(lambda net: net.batch(c.xs).sum())(net)
    slope = numbers(gradient) @ numbers(direction)
    assert slope == pytest.approx((total(1e-6) - total(-1e-6)) / 2e-6, rel=1e-5, abs=1e-7)


@given(cases())
def test_values_equal_the_reference(c):
    check_values(c)


@given(cases())
def test_gradients_agree_with_finite_differences(c):
    check_gradients(c)


@pytest.mark.parametrize("check", [check_values, check_gradients])
def test_both_hold_on_terms_that_cover_every_node(check):
    for seed in covering_seeds():
        check(case(seed))


@given(cases())
def test_float32_follows_float64(c):
    single = c.net.astype("float32")(c.x)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(single)} <= {"float32", "int32"}
    assert_close(single, c.net(c.x), 1e-4)


@given(cases())
def test_any_term_prints_with_its_weight_count(c):
    held = [node.body for _, node in nodes(c.net) if node.kind == "frozen"]
    assert str(c.net).endswith(f"{len(numbers([c.net, held])):,} weights")
