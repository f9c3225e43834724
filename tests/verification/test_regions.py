"""Regions of whole numbers, sets and unions, against brute force; and the time limit."""

import itertools
import math

import numpy as np
import pytest
import terms
from hypothesis import given

import glassfold as gf
from glassfold.flat_graph.boxes import Box
from glassfold.verification import branch_and_bound, clock
from glassfold.verification.bounding import alpha_crown
from glassfold.verification.region import Region
from glassfold.verification.solver import deciding, splitting
from glassfold.verification.solver.prover import Prover
from glassfold.verification.solver.splitting import NetworkSplitting
from glassfold.verification.specifications import Specification, outside, score_between


def perceptron(seed, inputs):
    random = np.random.default_rng(seed)
    one, other = random.choice(["relu", "relu", "tanh", "sigmoid", "abs"], 2).tolist()
    arch = gf.dense(6, one) >> gf.dense(5, other) >> gf.dense(1)
    return terms.Maker(seed).shaken(arch.init(gf.Array(inputs), dtype="float64"))


def check_exact(net, region, inputs):
    """The region holds these inputs and no others, so their greatest output is the limit."""
    most = float(np.max(net.batch(inputs)))
    verifier = gf.Verifier(net)
    proof = verifier.verify(region, gf.in_range(high=most + 1e-4))
    assert (proof.verdict, proof.proved_share) == ("proved", 1)
    assert most <= proof.proved_range[1][0] <= most + 1e-4
    x = verifier.verify(region, gf.in_range(high=most - 1e-4)).counterexample
    assert net(x)[0] > most - 1e-4 and any(np.array_equal(x, each) for each in inputs)


@pytest.mark.parametrize("narrow", [math.inf, -1], ids=["by inputs", "inside"])
@given(seed=terms.seeds)
def test_whole_numbers_and_sets_are_decided_as_by_brute_force(narrow, seed):
    region = gf.box([-2.5, -9, 0.25], [2.5, 6, 0.25], whole=[0], among={1: {-4, 1, 5, 7}})
    inputs = np.array(list(itertools.product(range(-2, 3), (-4, 1, 5), [0.25])))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(deciding, "NARROW", narrow)
        check_exact(perceptron(seed, 3), region, inputs)


@given(terms.seeds)
def test_a_union_holds_its_boxes_and_nothing_between(seed):
    boxes = [gf.box([a, -1], [a + 1, 1], whole=[0, 1]) for a in (-4, 0, 5)]
    inputs = np.array(list(itertools.product((-4, -3, 0, 1, 5, 6), (-1, 0, 1))), float)
    check_exact(perceptron(seed, 2), gf.union(gf.union(*boxes[:2]), boxes[2]), inputs)


@pytest.mark.parametrize("reads", [gf.embedding(3, scale=2), gf.one_hot()], ids=str)
def test_a_sentence_may_take_each_word_from_a_set_and_have_several_lengths(reads):
    arch = gf.map(reads) >> gf.fold(gf.gru(3)) >> gf.dense(1)
    net, sets = arch.init(gf.Seq(gf.Token(9)), seed=3), {0: {1, 4, 8}, 2: {0, 7}}
    sentences = [[a, 5, b] for a in sets[0] for b in sets[2]]
    check_exact(net, gf.box([0, 5, 0], [8, 5, 8], among=sets), sentences)
    either = gf.union(gf.box([2], [4]), gf.box([1, 6], [1, 8]))
    check_exact(net, either, [[2], [3], [4], [1, 6], [1, 7], [1, 8]])


def test_whole_numbers_around_examples():
    net = gf.graph(lambda x: gf.activation("abs")(x - 0.5)).init(gf.Array(1))
    verdicts = [
        gf.verify(net, gf.around([[0.0], [3.0]], 1, whole=whole), gf.in_range(0.4)).verdicts
        for whole in ([0], [])
    ]
    assert verdicts == [["proved", "proved"], ["refuted", "proved"]]


@pytest.mark.parametrize(
    ("region", "message"),
    [
        (lambda: gf.box([0.2, 0], [0.8, 1], whole=[0]), "entry 0 has no value"),
        (lambda: gf.box([0, 0], [1, 1], among={1: {5}}), "entry 1 has no value"),
        (lambda: gf.box([0, 0], [1, 1], among={1: set()}), "entry 1 has no value"),
        (lambda: gf.box([0, 0], [1, 1], among={1: {0.5}}), "whole numbers"),
        (lambda: gf.box([0, 0], [1, 1], whole=[2]), "numbered from 0 to 1"),
        (lambda: gf.box([0, 0], [1, 1], whole=[True, False]), "numbered from 0 to 1"),
        (lambda: gf.box([0, 0], [1, 1], whole=0), "a list of positions"),
        (lambda: gf.union(), "one or more"),
        (lambda: gf.union(gf.around([[0, 0]], 1)), "one or more"),
        (lambda: gf.union(gf.box([0, 0], [1, 1]), gf.box([0, 0], [1, 1], whole=[0])), "the same"),
        (lambda: gf.union(gf.box([0, 0], [1, 1]), gf.box([2, 2], [3, 3])), "no centre"),
    ],
)
def test_a_region_that_makes_no_sense_is_refused(region, message):
    with pytest.raises(gf.GlassfoldError, match=message):
        gf.verify(gf.dense(2).init(gf.Array(2)), region(), gf.keeps_class())


@pytest.fixture
def hard():
    """Where x₀ ≤ 0 it is a network less itself, which relaxations are slow to show nearly zero."""
    half = (gf.dense(20, "tanh") >> gf.dense(20, "tanh") >> gf.dense(1)).init(gf.Array(3))
    net = gf.graph(lambda x: half(x) - half(x * 1.0) - gf.relu(x[:1])).init(gf.Array(3))
    return net, gf.box(-np.ones(3), np.ones(3))


@pytest.fixture
def ticks(monkeypatch):
    """A clock on which each look takes a millisecond, whatever the machine."""
    looks = itertools.count()
    monkeypatch.setattr(clock, "monotonic", lambda: next(looks) / 1000)
    return looks


def test_at_the_time_limit_the_answer_says_how_much_is_proved(hard, ticks, capsys):
    shares = []
    for timeout in (2, 8):
        start = next(ticks)
        result = gf.verify(*hard, gf.in_range(high=0.001), timeout=timeout, progress=True)
        assert result.verdict == "unknown" and next(ticks) - start < 1000 * timeout + 50
        shares.append(result.proved_share)
    assert 0 <= shares[0] < shares[1] < 1
    assert "% of the region is proved" in repr(result)
    assert "% of the region is proved" in capsys.readouterr().err


def test_the_open_parts_stay_within_their_memory(hard, ticks, monkeypatch):
    monkeypatch.setattr(branch_and_bound, "MOST_BYTES", 2**21)
    held, step = [], branch_and_bound.SearchTree.step

    def watched(tree, *given):
        held.append(tree.pool.bytes)
        return step(tree, *given)

    monkeypatch.setattr(branch_and_bound.SearchTree, "step", watched)
    assert gf.verify(*hard, gf.in_range(high=1e-3), timeout=20).verdict == "unknown"
    assert 2**21 < max(held) < 3 * 2**21


def prover_of(net, box, specification, originals=None):
    graph = gf.Verifier(net)._graph()
    boxes = Region.of_entries(box, box, graph.dtype, originals=originals)
    graphs = [(graph, np.arange(len(boxes)))]
    return Prover(graphs, boxes, specification, lambda *_: True, clock.Clock(60), 0)


def test_an_entry_that_is_a_copy_moves_only_with_its_original():
    difference, claim = gf.layer([[1.0, -1, 0]], "abs"), score_between(np.ones(1), -1, 0.1)
    box, tied = Box(np.zeros((1, 2)), np.ones((1, 2))), np.array([0, 0])
    results = (deciding.solve(prover_of(difference, box, claim, each)) for each in (tied, None))
    assert [result.verdict for result in results] == ["proved", "refuted"]
    total = prover_of(gf.layer([[1.0, 1, 0]]), box, claim, tied)
    ((first, copy),) = deciding.solve(total).counterexamples[0]
    assert first == copy > 0.05


@pytest.mark.parametrize("seed", range(2))
def test_clauses_that_share_their_parts_are_each_decided_as_on_a_grid(seed, monkeypatch):
    """With no search, a false clause must keep open the part in which it fails."""
    arch = gf.dense(24, "relu") >> gf.dense(24, "relu") >> gf.dense(6)
    net = terms.Maker(seed).shaken(arch.init(gf.Array(2), dtype="float64"))
    box, line = Box(-np.ones((1, 2)), np.ones((1, 2))), np.linspace(-1, 1, 250)
    ys = gf.Verifier(net)._graph().evaluate(np.array(list(itertools.product(line, line))))
    least, margins = ys.reshape(-1, 3, 2).max(2).min(0), np.eye(6).reshape(3, 2, 6)
    monkeypatch.setattr(Prover, "_confirm", lambda *_: None)
    monkeypatch.setattr(splitting, "_INNER_QUERIES", 400)  # so that small batches count as bulk
    for false in (None, 0, 1, 2):
        needed = least + np.where(np.arange(3) == false, 1e-6, -0.01 * np.ptp(ys))
        prover = prover_of(net, box, Specification(margins, np.zeros((3, 2)), needed))
        tree = branch_and_bound.SearchTree(NetworkSplitting(prover, *prover.graphs[0], True))
        with clock.on_all_cores():
            for _ in range(20):
                tree.step(False, prover.clock)
        assert np.all(prover.proved[0] <= least) and tree.strategy.has_twins
        assert prover.is_proved.all() == (false is None)


def test_many_boxes_with_other_free_inputs_are_decided_by_forward_bounds(monkeypatch):
    """Each box frees one input, and fixes the rest at numbers that no float32 holds."""
    monkeypatch.setattr(alpha_crown, "_LARGE", 0)
    net = (gf.dense(16, "relu") >> gf.dense(16, "tanh") >> gf.dense(1)).init(gf.Array(20), seed=0)
    lower = np.random.default_rng(0).uniform(-1, 1, (40, 20))
    widths = 3 * np.eye(20)[np.arange(40) % 20]
    points = lower + np.linspace(0, 1, 300)[:, None, None] * widths
    least = gf.Verifier(net)._graph().evaluate(points)[..., 0].min(0)[:, None]
    is_false = np.arange(40)[:, None] % 3 == 0
    needed = least + np.where(is_false, 1e-4, -1e-2)
    claim = Specification(np.ones((1, 1, 1)), np.zeros((1, 1)), needed)
    prover = prover_of(net, Box(lower, lower + widths), claim)
    strategy = NetworkSplitting(prover, *prover.graphs[0], True)
    with clock.on_all_cores():
        branch_and_bound.branch_and_bound([branch_and_bound.SearchTree(strategy)], prover.clock)
    assert strategy.effort == splitting._BY_FORMS and np.all(prover.proved <= least)
    assert list(prover.result().verdicts) == [("proved", "refuted")[int(f)] for f in is_false[:, 0]]


def test_sampling_finds_a_counterexample_in_a_corner_where_no_gradient_leads():
    net = gf.layer([[1.0, 1, 1, -2.9999]], "relu")
    prover = prover_of(net, Box(np.zeros((1, 3)), np.ones((1, 3))), outside(np.ones(1), 1e-5, 9))
    prover.try_samples(*prover.graphs[0], 1000)
    assert prover.counterexamples[0].sum() > 2.9999


@pytest.mark.parametrize("by_inputs", [False, True])
def test_the_loop_hands_every_split_to_be_recorded(by_inputs):
    net = (gf.dense(5, "relu") >> gf.dense(5, "relu") >> gf.dense(1)).init(gf.Array(3), seed=1)
    box = Box(-np.ones((1, 3)), np.ones((1, 3)))
    most = gf.verify(net, gf.box(box.lower[0], box.upper[0]), gf.in_range()).proved_range[1][0]
    prover = prover_of(net, box, outside(np.ones(1), most + 0.05, np.inf))
    strategy = NetworkSplitting(prover, *prover.graphs[0], by_inputs)
    history, tree = [], branch_and_bound.SearchTree(strategy)
    strategy.record = history.append
    with clock.on_all_cores():
        branch_and_bound.branch_and_bound([tree], prover.clock)
    assert prover.result().verdict == "proved" and len(history) > 1
    bounded = np.concatenate([step.parents["id"] for step in history])
    assert sorted(bounded) == list(range(tree.created)), "every subproblem is recorded"
    for step in history:
        children = step.children
        for parent, entry, point in zip(*step.splits, strict=True):
            lower, upper = (
                children[end][children["parent"] == parent, entry] for end in ("lower", "upper")
            )
            is_below = upper <= point  # a half may have been split again
            assert upper[is_below].max() == point == lower[~is_below].min()
