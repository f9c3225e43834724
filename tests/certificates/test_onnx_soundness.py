"""The checker accepts no certificate of a false property of an ONNX network: not one that was
tampered with, and not one from a prover with a bug."""

import collections
import hashlib

import numpy as np
import pytest

from glassfold.flat_graph import operations
from glassfold.flat_graph.boxes import Box
from glassfold.flat_graph.relaxations import planes
from glassfold.review import competition
from glassfold.verification.solver import branching
from glassfold.verification.solver.prover import Prover

pytest.importorskip("onnx")
from relu_networks import NARROW, WIDE, certified, onnx_file, property_text
from tampering import MUTATIONS, Opened, fields_of_steps, new_random, nudged, reason, zipped


def falsified(instance, worst, random):
    """Change the limit, the box or a weight, by just enough to make the claim false, or nearly."""
    by = 10 ** random.uniform(-4, 0)
    match kind := random.choice(["claim", "region", "weights"]):
        case "claim":
            return kind, instance._replace(limit=instance.outputs(worst[None]).item() - by)
        case "region":
            lower, upper = (
                np.float32(end * (1 + 4 * by**0.5)) for end in (instance.lower, instance.upper)
            )
            return kind, instance._replace(lower=lower.astype(float), upper=upper.astype(float))
    weights, i = [*instance.weights], random.integers(len(instance.weights))
    weights[i] = weights[i] + np.float32(by * random.normal(size=weights[i].shape))
    changed = instance._replace(weights=[*weights[:-1], weights[-1].copy()])
    changed.weights[-1][-1] += (
        instance.limit - changed.outputs(worst[None]) + by * random.choice([-1, 1, 1])
    )
    return kind, changed


def restated(opened, instance):
    """Make a certificate's checksum, property and goals those of another instance."""
    arrays = opened.arrays | {
        "property": np.frombuffer(instance.text, np.uint8),
        "0.boxes": np.array([[instance.lower], [instance.upper]]),
        "0.constants": np.full((1, 1, 1), np.nextafter(instance.limit, -np.inf)),
    }
    return Opened(opened.header | {"model": hashlib.sha256(instance.network).hexdigest()}, arrays)


@pytest.mark.law
@pytest.mark.parametrize("instance", [NARROW, WIDE], ids=["inputs", "relus"])
def test_no_mutation_of_a_false_property_is_accepted(instance, tmp_path, record_property):
    true, random, counts = instance.with_slack(0.05), new_random(), collections.Counter()
    opened = Opened.of(certificate := certified(tmp_path, true.network, true.text)[1])
    fields = fields_of_steps(true.network, certificate)
    kinds = {"slopes": "<f4", "splits": "<f8", "parts": "<i4", "flags": "|u1"}
    places = [
        [i for i, f in enumerate(fields) if f.size and f.dtype.str == t] for t in kinds.values()
    ]
    weaker = true._replace(limit=true.limit + 0.01)
    assert reason(true.network, restated(opened, weaker).content) is None
    worst = true.worst()
    for _ in range(MUTATIONS // 5):
        (kind, changed), steps = falsified(true, worst, random), [*fields]
        mutant = restated(opened, changed)
        for _ in range(random.integers(3)):
            at = random.choice(places[random.integers(len(places))])
            steps[at] = nudged(steps[at], random)
        mutant.arrays["0.steps"] = zipped(steps)
        if random.random() < 0.2:  # then the goal is no longer the property's
            name = random.choice(["0.boxes", "0.coefficients", "0.constants"])
            mutant.arrays[name] = random.choice(
                [opened.arrays[name], nudged(mutant.arrays[name], random)]
            )
        is_accepted = reason(changed.network, mutant.content) is None
        tried = [worst, worst * changed.upper, changed.worst(30 if is_accepted else 2)]
        is_false = changed.outputs(np.array(tried)).max() >= changed.limit
        assert not (is_false and is_accepted), kind
        counts[kind] += is_false
    assert all(counts[kind] for kind in ("claim", "region", "weights")), counts
    record_property("mutations", MUTATIONS // 5)


def low_chord(patch):
    """The line above a ReLU is drawn through 0."""
    relax = planes.relax_relu

    def through_zero(f, x, rounding):
        old = relax(f, x, rounding)
        return planes.Relaxation(
            lambda alpha: (p := old.planes(alpha))._replace(
                offset=Box(p.offset.lower, -p.offset.lower)
            ),
            old.start,
            old.gaps,
            old.others,
        )

    patch.setattr(planes, "relax_relu", through_zero)


def narrow_intervals(patch):
    """A layer's interval forgets half of its radius."""
    interval = operations.AffineOp.interval
    patch.setattr(
        operations.AffineOp, "interval", lambda *xs: (y := interval(*xs)).widened(-y.radius / 2)
    )


def eager_clipping(patch):
    """Inputs are clipped off although the bound has not proved them."""
    clip = branching.clip_box
    patch.setattr(branching, "clip_box", lambda box, a, room, *rest: clip(box, a, room / 50, *rest))


def small_region(patch):
    """The property's box is read too small."""
    union = competition._union

    def shrunk(*given):
        region = union(*given)
        return type(region)(**vars(region) | {"outer": region.outer.mapped(lambda end: end / 20)})

    patch.setattr(competition, "_union", shrunk)


def lenient_verdict(patch):
    """A bound that is a little below 0 passes."""
    patch.setattr(Prover, "holds", lambda _, bounds, needed: bounds > needed - 0.1)


@pytest.fixture
def without_search(monkeypatch):
    """The search for a counterexample is unlucky, so only the bounds decide."""
    monkeypatch.setattr(Prover, "_confirm", lambda *_: None)
    return monkeypatch


@pytest.mark.parametrize(
    "bug", [low_chord, narrow_intervals, eager_clipping, small_region, lenient_verdict]
)
def test_a_false_proof_from_a_planted_bug_is_rejected(bug, without_search, tmp_path):
    false = NARROW.with_slack(-0.01)
    bug(without_search)
    result, certificate = certified(tmp_path, false.network, false.text)
    assert result.verdict == "proved"
    assert any(words in reason(false.network, certificate) for words in ("left open", "no goal"))


def test_a_proof_that_forgets_rounding_is_rejected(without_search, tmp_path):
    nodes = [("Add", "x big", "sum"), ("Sub", "sum big", "y")]
    network, x = onnx_file(nodes, {"big": 2.0**24}, [1, 1]), np.float32(1.5)
    assert x + np.float32(2**24) - np.float32(2**24) == 2
    without_search.setattr(operations.AffineOp, "error_shares", lambda *_: (1e-15, 0.0))
    without_search.setattr(competition, "check_verdict", lambda *_: None)
    result, certificate = certified(tmp_path, network, property_text([x], [x], 1, "(>= Y_0 1.9)"))
    assert result.verdict == "proved" and "left open" in reason(network, certificate)
