"""What every explanation promises, on random terms in float64."""

from pathlib import Path

import numpy as np
import pytest
import reference
from hypothesis import example, given
from terms import Case, Maker, assert_close, case, cases, covering_seeds, few, numbers

import glassfold as gf
from glassfold.attribution.problem import has_steps, leaf_count
from glassfold.core.recursion import nodes


def explainable(c):
    """The case's network if all its outputs hold a number, and else with a readout."""
    if all(len(numbers(reference.run(c.net, x))) for x in c.xs) and "Token" not in str(c.net.cod):
        return c.net
    return c.net >> c.maker.shaken(c.maker.to_vector(2, 0).init(c.net.cod, dtype="float64"))


def other(c, type_, x):
    """A random input with the lengths and shapes of `x`."""
    match type_:
        case gf.Seq():
            return [other(c, type_.item, item) for item in x]
        case gf.Tree():
            return gf.TreeValue(np.stack([other(c, type_.item, v) for v in x.values]), x.children)
        case tuple():
            return tuple(other(c, *pair) for pair in zip(type_, x, strict=True))
    return c.maker.value(type_)


def entry(net, x, index):
    """From the network's real output, laid out as explanations count it."""
    return numbers(net(x))[index]


def check_deeplift(c):
    net = explainable(c)
    baselines = [other(c, net.dom, x) for x in c.xs]
    e = gf.explain(net, c.xs, baseline=baselines, batch=True)
    for row, (x, baseline) in enumerate(zip(c.xs, baselines, strict=True)):
        scores = e.scores[row] if isinstance(e.scores, list) else pick(e.scores, row)
        ends = entry(net, x, e.index[row]), entry(net, baseline, e.index[row])
        size = np.abs(numbers(scores)).sum() + 1e-6 * np.abs(ends).sum()
        assert ends[0] == pytest.approx(numbers(net(x)).max(), abs=1e-12)
        assert abs(numbers(scores).sum() - (ends[0] - ends[1])) <= 1e-9 * size
        assert (e.output[row], e.baseline_output[row]) == pytest.approx(ends, abs=1e-12)
        assert abs(e.residual[row]) <= 1e-9 * size


def pick(stacked, row):
    return (
        tuple(pick(part, row) for part in stacked) if isinstance(stacked, tuple) else stacked[row]
    )


def check_refusal(net, x, method):
    with pytest.raises(gf.GlassfoldError, match=r"nothing about a forest|would miss the jumps"):
        gf.explain(net, x, method)


def check_lrp(c, rule="epsilon"):
    if leaf_count(net := explainable(c)):
        check_refusal(net, c.x, "lrp")
        return
    e = gf.explain(net, c.xs, "lrp", batch=True, rule=rule, epsilon=0.01)
    for row, x in enumerate(c.xs):
        scores = e.scores[row] if isinstance(e.scores, list) else pick(e.scores, row)
        parts = np.append(numbers(scores), [amount[row] for amount in e.absorbed_by.values()])
        assert abs(parts.sum() - entry(net, x, e.index[row])) <= 1e-9 * np.abs(parts).sum()


@few
@given(cases())
def test_deeplift_adds_up_to_the_difference_of_the_real_outputs(c):
    check_deeplift(c)


@few
@given(cases())
def test_lrp_and_what_it_absorbs_add_up_to_the_real_output(c):
    check_lrp(c, c.maker.pick(["epsilon", "gamma", "z_plus"]))


@pytest.mark.parametrize("check", [check_deeplift, check_lrp])
def test_both_hold_on_terms_that_cover_every_node(check):
    for seed in covering_seeds():
        check(case(seed))


def twice_computed():
    """A term with a maximum whose operand XLA computes twice."""
    net, maker = gf.load(Path(__file__).with_name("twice_computed.gf")), Maker(0)
    return Case(net, [maker.value(net.dom)], maker)


@few
@given(cases())
@example(twice_computed())
def test_shapley_values_and_integrated_gradients_add_up_too(c):
    net = explainable(c)
    baseline = other(c, net.dom, c.x)
    shapley = gf.explain(net, c.x, "shapley", baseline, samples=4)
    gap = entry(net, c.x, shapley.index) - entry(net, baseline, shapley.index)
    assert numbers(shapley.scores).sum() == pytest.approx(gap, abs=1e-9)
    assert len(numbers(shapley.scores)) == len(numbers(c.x))
    if leaf_count(net) or has_steps(net):
        check_refusal(net, c.x, "integrated_gradients")
        return
    integral = gf.explain(net, c.x, "integrated_gradients", baseline, steps=2000)
    assert numbers(integral.scores).sum() == pytest.approx(gap, abs=5e-3)
    assert len(numbers(integral.scores)) == len(numbers(c.x))


@few
@given(cases())
def test_the_triangle_commutes_between_any_two_layers(c):
    front = explainable(c)
    back = c.maker.shaken(c.maker.to_vector(2, 0).init(front.cod, dtype="float64"))
    net, loss, baseline = front >> back, gf.squared_error([1.0, -1.0]), other(c, front.dom, c.x)
    at = gf.inspect(net, c.x, loss=loss, baseline=baseline)[len(front) - 1]
    assert_close(at.state, front(c.x))
    assert_close(at.erosion, (back << loss).erosion(front(c.x)))
    assert at.loss(front(baseline)) == pytest.approx(loss(net(baseline)), abs=1e-10)
    rest = gf.explain(back, front(c.x), baseline=front(baseline), output=int(np.argmax(net(c.x))))
    assert_close(at.relevance, rest.scores)


@few
@given(cases())
def test_at_any_path_the_erosion_is_the_gradient_of_the_pulled_back_loss(c):
    net = explainable(c)
    path = c.maker.pick([path for path, node in nodes(net) if "Token" not in str(node.cod)])
    inside = gf.inspect(net, c.x)
    at = inside[path]
    assert_close(at.loss.erosion(at.state), at.erosion)
    assert at.loss(at.state) == pytest.approx(numbers(net(c.x)).max(), abs=1e-10)
    assert "relevance" in repr(at) and "relevance" in repr(inside)


@few
@given(cases())
def test_the_scores_of_a_loss_add_up(c):
    loss, baseline = c.net << c.loss(c.net), other(c, c.net.dom, c.x)
    scores = numbers(gf.explain(loss, c.x, baseline=baseline).scores)
    ends = float(loss(c.x)), float(loss(baseline))
    assert abs(scores.sum() - (ends[0] - ends[1])) <= 1e-9 * (abs(scores).sum() + sum(ends))
