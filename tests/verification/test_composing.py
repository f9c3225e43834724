"""Claims go backward through a network as losses do, and proofs compose as networks do."""

import numpy as np
import pytest

import glassfold as gf

ERROR = gf.GlassfoldError
SQUARE = gf.box([0, 0], [1, 1])
ADD = gf.layer([[1.0, 1, 0]], "relu")  # from 0 to 2 on the square
DOUBLE = gf.layer([[2.0, 0]])
SPLIT = gf.layer([[1.0, 0], [-1, 1]])  # x and 1 − x


def random_net(seed, inputs=2, outputs=2, activation="tanh"):
    return (gf.dense(5, activation) >> gf.dense(outputs)).init(gf.Array(inputs), seed=seed)


def nudged(net, seed):
    random = np.random.default_rng(seed)
    layers = [
        gf.layer(layer.transition + 0.02 * random.normal(size=layer.transition.shape), name)
        for layer, name in zip(net, ("tanh", "identity"), strict=True)
    ]
    return (layers[0] >> layers[1]).astype("float32")


def stands(proof):
    """Whether a search of its own finds nothing against a composed proof."""
    again = gf.verify(proof.net, proof.region, proof.claim, timeout=5)
    return proof.verdict == "proved" and again.verdict == "proved"


CLAIMS = [gf.in_range(-0.1, 0.4), gf.keeps_class(1), gf.satisfies([[1, -2]], 0.1)]


@pytest.mark.parametrize("claim", CLAIMS)
def test_pulling_a_claim_back_is_a_functor(claim):
    f, g = random_net(0), random_net(1)
    assert (f >> g) << claim == f << (g << claim)
    assert f << claim != g << claim
    assert gf.identity(f.cod) << claim == claim
    xs = np.random.default_rng(0).normal(0, 3, (60, 2))
    truths = [(f << (g << claim))(x) for x in xs]
    assert truths == [claim(g(f(x))) for x in xs]
    assert set(truths) == {True, False}


def test_a_claim_is_true_or_false_of_one_output():
    assert [gf.in_range(0, 1)(y) for y in ([0, 1], [0, 1.1], [0, np.nan])] == [True, False, False]
    assert [gf.keeps_class(1)(y) for y in ([0, 1], [1, 0])] == [True, False]
    assert [gf.satisfies([1, 1], 2)(y) for y in ([1, 1], [1, 2])] == [True, False]
    for claim in (gf.keeps_class(), gf.increasing(0), gf.refines(ADD, 1)):
        with pytest.raises(ERROR, match="not true or false of one value"):
            claim([1.0, 2.0])


@pytest.mark.parametrize(("most", "verdict"), [(4.1, "proved"), (3.9, "refuted")])
def test_a_pulled_claim_is_the_claim_about_the_longer_network(most, verdict):
    claim = gf.in_range(high=most)
    for net, pulled in [(ADD, DOUBLE << claim), (gf.identity(ADD.dom), ADD >> DOUBLE << claim)]:
        result = gf.verify(net, SQUARE, pulled)
        assert (result.verdict, result.net) == (verdict, ADD >> DOUBLE)
    if verdict == "refuted":
        assert not pulled(result.counterexample)
    assert gf.verify(ADD.astype("float32"), SQUARE, DOUBLE << claim).verdict == verdict


def test_proofs_compose_in_series():
    first = gf.verify(ADD, SQUARE, gf.in_range(-0.5, 2.5))
    both = first >> gf.verify(DOUBLE, gf.box([-0.5], [2.5]), gf.in_range(-2, 6))
    assert both.net == ADD >> DOUBLE
    assert stands(both)
    assert np.allclose(both.proved_range, [[-1], [5]], atol=1e-4)
    third = gf.verify(SPLIT, gf.box([-2], [6]), gf.satisfies([1, 1], 1.01))
    assert stands(both >> third)


def test_the_error_shows_the_gap():
    first = gf.verify(ADD, SQUARE, gf.in_range(-0.5, 2.5))
    second = gf.verify(DOUBLE, gf.box([0], [2.25]), gf.in_range(-1, 5))
    with pytest.raises(ERROR, match=r"a gap from -0.5 to 0 and from 2.25 to 2.5\."):
        first >> second
    whole = gf.verify(DOUBLE, gf.box([-1], [3], whole=[0]), gf.in_range(-3, 7))
    with pytest.raises(ERROR, match="only some values of entry 0"):
        first >> whole
    with pytest.raises(ERROR, match="first verdict is refuted"):
        gf.verify(ADD, SQUARE, gf.in_range(0, 1)) >> second
    with pytest.raises(ERROR, match="Cannot connect"):
        first >> first
    with pytest.raises(ERROR, match="float64"):
        first >> gf.verify(DOUBLE.astype("float32"), gf.box([-1], [3]), gf.in_range(-3, 7))
    with pytest.raises(ERROR, match="second is of type"):
        first >> DOUBLE


def test_an_end_that_is_not_claimed_is_proved():
    second = gf.verify(DOUBLE, gf.box([-0.1], [2.1]), gf.in_range(-1, 5))
    for claim in (gf.in_range(), gf.in_range(low=-0.1), gf.satisfies([1], 9), gf.increasing(0)):
        assert stands(gf.verify(ADD, SQUARE, claim) >> second)
        with pytest.raises(ERROR, match="a gap"):
            gf.verify(ADD, gf.box([0, 0], [1, 2]), claim) >> second


def test_each_example_goes_to_a_box_that_holds_it():
    xs, middles = [[0.1, 0.1], [1.0, 1.0], [0.1, 0.12]], [[2.0], [0.2]]
    first = gf.verify(ADD, gf.around(xs, 0.01), gf.refines([[0.2], [2.0], [0.22]], 0.03))
    both = first >> gf.verify(SPLIT, gf.around(middles, 0.1), gf.keeps_class())
    assert both.verdicts == ["proved"] * 3
    assert both.claim.labels.tolist() == [1, 0, 1]
    assert stands(both)
    assert stands(first >> gf.verify(DOUBLE, gf.around(middles, 0.1), gf.refines([4, 0.4], 0.21)))
    with pytest.raises(ERROR, match=r"for example 2 .* nearest of its 2 boxes"):
        first >> gf.verify(SPLIT, gf.around(middles, 0.04), gf.keeps_class())


def test_a_sequence_must_have_a_length_that_the_second_proof_covers():
    each = gf.map(gf.tanh).init(gf.Seq(gf.Array(1)))
    total = gf.reduce("sum").init(each.cod)
    ones = np.ones((3, 1))
    first = gf.verify(each, gf.box(-9 * ones, 9 * ones), gf.in_range(-1.1, 1.1))
    two, three = (gf.box(-2 * ones[:n], 2 * ones[:n]) for n in (2, 3))
    assert stands(first >> gf.verify(total, gf.union(two, three), gf.in_range(-7, 7)))
    with pytest.raises(ERROR, match="other lengths"):
        first >> gf.verify(total, two, gf.in_range(-5, 5))


def test_orders_compose_through_one_number():
    falling = gf.layer([[-1.0, 0]], "tanh")
    second = gf.verify(falling, gf.box([-1], [3]), gf.decreasing(0))
    for claim in (gf.increasing(1), gf.decreasing(1, output=[-1])):
        both = gf.verify(ADD, SQUARE, claim) >> second
        assert (both.claim.entries, both.claim.direction) == ((1,), -1)
        assert stands(both)
    with pytest.raises(ERROR, match="Only two orders compose"):
        gf.verify(ADD, SQUARE, gf.in_range(0, 2.1)) >> second


def test_an_order_covers_only_its_box_as_given():
    """Other proofs also cover the floats next to a box, but here the order ends at its edge."""
    edge, beyond = 0.1, float(np.float32(0.1))
    peak = gf.graph(lambda x: x - 1e9 * gf.relu(x - edge)).init(gf.Array(1))
    rises = gf.verify(peak, gf.box([0], [edge]), gf.increasing(0))
    wider = gf.verify(gf.relu.init(gf.Array(1)), gf.box([0], [beyond]), gf.increasing(0))
    with pytest.raises(gf.GlassfoldError, match="leaves a gap"):
        wider >> rises


@pytest.mark.parametrize(("distance", "order"), [("max", np.inf), ("sum", 1), ("euclidean", 2)])
def test_refinement_of_a_composite_follows_from_its_parts(distance, order):
    f, g = random_net(2), random_net(3)
    specifications = nudged(f, 0), nudged(g, 1)
    proofs = [
        gf.verify(net, gf.box([-r, -r], [r, r]), gf.refines(specification, distance=distance))
        for net, specification, r in zip((f, g), specifications, (1, 3), strict=True)
    ]
    xs, zs = np.random.default_rng(0).uniform(-1, 1, (2, 2000, 2))
    both = proofs[0] >> proofs[1]
    assert both.claim.specification == specifications[0] >> specifications[1]
    differences = both.net.batch(xs) - both.claim.specification.batch(xs)
    seen = np.linalg.norm(differences, order, axis=1).max()
    assert seen <= both.least_epsilon[1] < 20 * seen
    beside = proofs[0] @ proofs[1]
    ours, theirs = (np.hstack(n.batch((xs, 3 * zs))) for n in (f @ g, beside.claim.specification))
    seen = np.linalg.norm(ours - theirs, order, axis=1).max()
    assert seen <= beside.least_epsilon[1] < 3 * seen


def test_the_second_specification_magnifies_the_first_epsilon():
    exact, off, tenfold = gf.layer([[1.0, 0]]), gf.layer([[1.0, 0.1]]), gf.layer([[10.0, 0]])
    first = gf.verify(off, gf.box([0], [1]), gf.refines(exact, 0.101))
    second = gf.verify(gf.layer([[10.0, 0.5]]), gf.box([0], [2]), gf.refines(tenfold, 0.501))
    both = first >> second
    assert both.least_epsilon[1] == pytest.approx(0.501 + 10 * 0.101, abs=1e-3)
    assert stands(both)


def test_proofs_compose_side_by_side():
    left = gf.verify(ADD, SQUARE, gf.in_range(-1, 3))
    apart = gf.union(gf.box([0], [1]), gf.box([4], [5]))
    right = gf.verify(DOUBLE, apart, gf.in_range(-2, 11))
    three = left @ right @ left
    assert three.net == ADD @ DOUBLE @ ADD
    assert stands(three)
    assert [three.claim(([3], [y], [0])) for y in (11, 12)] == [True, False]
    total = gf.graph(lambda a, b, c: a + b + c).init(three.net.cod)
    region = gf.box(([-1], [-2], [-1]), ([3], [11], [3]))
    assert stands(three >> gf.verify(total, region, gf.in_range(-5, 18)))


def test_claims_of_different_kinds_go_side_by_side():
    classes = gf.verify(SPLIT, gf.around([[0.1], [0.9]], 0.1), gf.keeps_class())
    others = gf.in_range(-1, 3), gf.increasing(1), gf.refines(ADD, 0.1)
    for other in (gf.verify(ADD, SQUARE, claim) for claim in others):
        assert stands(classes @ other)
        assert stands(other @ (classes @ other))
    both = classes @ gf.verify(ADD, SQUARE, others[1])
    for wrong in (SPLIT @ gf.layer([[1.0, -1, 0]]), gf.layer([[1.0, 0], [0, 1]]) @ ADD):
        assert gf.verify(wrong, both.region, both.claim).verdict == "refuted"
    with pytest.raises(ERROR, match="have 2 and 3 boxes"):
        classes @ gf.verify(DOUBLE, gf.around([[1], [2], [3]], 0.1), gf.in_range(0, 9))


@pytest.mark.parametrize("seed", range(8))
def test_a_composed_proof_holds_at_every_sampled_point(seed):
    random = np.random.default_rng(seed)
    f, g, h = (
        random_net(3 * seed + i, activation=random.choice(["relu", "tanh"])) for i in range(3)
    )
    lower, upper = np.sort(random.normal(size=(2, 2)), 0)
    proof = gf.verify(f, gf.box(lower, upper), gf.in_range())
    for net in (g, h):
        proof >>= gf.verify(net, gf.box(*proof.proved_range), gf.in_range())
    ys = np.asarray((f >> g >> h).batch(random.uniform(lower, upper, (500, 2))))
    assert np.all((proof.proved_range[0] <= ys) & (ys <= proof.proved_range[1]))
