"""The checker accepts no certificate of a claim about a table that brute force finds false: not one
that was tampered with, and not one from a prover with a bug."""

import collections
import copy

import numpy as np
import pytest
from samples import notes
from scipy.special import logit
from stored_certificates import FOLDER, GRID, NETS, VALUES, predictions
from tampering import MUTATIONS, Opened, new_random, nudged, reason

import glassfold as gf
from glassfold.flat_graph.forests.ranking import Ranking
from glassfold.review.certificates.writing import certify
from glassfold.verification.guarantees import jumps, splitting
from glassfold.verification.guarantees.problems import ClaimProblem, SpecProblem
from glassfold.verification.pool import select

SHAPE = [len(values) for values in VALUES.values()]
EVERYTHING = {
    "visits": {"spans": [[0, 11]], "step": 1, "missing": False},
    "age": {"spans": [[20, 24]], "step": 1, "missing": True},
    "colour": {"values": VALUES["colour"]},
}


def cells(statement):
    """Return the grid as a certificate writes its rows, and which of them are in the region."""
    columns, is_in = [], np.ones(len(GRID), bool)
    for name, xs in GRID.items():
        given = statement["region"][name]
        if "values" in given:
            places = {value: k for k, value in enumerate(given["values"])}
            columns.append(x := xs.map(places).to_numpy(float))
            is_in &= ~np.isnan(x) & ~np.isin(x, given.get("excluded", []))
        else:
            columns.append(x := xs.to_numpy(float))
            spans = (
                ((a <= x) & (x <= b) & (x % (given["step"] or 1) == 0)) for a, b in given["spans"]
            )
            is_in &= np.any([*spans, np.isnan(x) & given["missing"]], axis=0)
    return np.transpose(columns), is_in


def is_false(statement, row, ys, is_class):
    """Tell whether the predictions on the grid break a statement that is said to be proved."""
    claim, (xs, is_in) = statement["claim"], cells(statement)
    free = tuple(k for k, name in enumerate(VALUES) if name in claim.get("columns", ()))
    is_same = (xs == row) | (np.isnan(xs) & np.isnan(row))
    answers = 1.0 * (ys > 0.5) if is_class and claim.get("within") is None else ys
    grid = np.ma.array(ys if claim["kind"] == "order" else answers, mask=~is_in).reshape(SHAPE)
    match claim["kind"]:
        case "range":
            return np.any(is_in & ((ys < claim["low"]) | (ys > claim["high"])))
        case "always":
            return np.any(is_in & ((ys > 0.5) != (claim["class"] == "b")))
        case "order":
            return np.ma.filled(claim["sign"] * np.diff(grid, axis=free[0]) < -1e-5, False).any()
        case "ignores":
            return np.ma.filled(
                grid.max(free) - grid.min(free) > (claim["within"] or 0), False
            ).any()
        case "steady":
            moves = abs(answers - answers[is_same.all(1)])
            return np.any(
                is_in & np.delete(is_same, free, 1).all(1) & (moves > (claim["within"] or 0))
            )
    scales, trends = (
        np.array([claim[k].get(name, 0) for name in VALUES]) for k in ("scales", "trends")
    )
    sizes = np.nan_to_num(abs(xs - row) / np.where(scales > 0, scales, np.nan), nan=1)
    distances = np.sum(~is_same * (1 + sizes + 10 * ((xs - row) * trends < 0)), axis=1)
    goal = claim["goal"]
    past = (
        logit(ys) * (1 if (goal["class"] == "b") == goal["is_wanted"] else -1)
        if is_class
        else ys - goal["low"]
    )
    return np.any(is_in & (distances < claim["least"] - 1e-6) & (past > claim["margin"] + 1e-5))


def stronger(claim, random):
    """Return a claim that says more, by little or by much."""
    by, other = 10 ** random.uniform(-2.5, 0), random.choice([*VALUES])
    match claim["kind"]:
        case "range":
            end, width = random.choice(["low", "high"]), claim["high"] - claim["low"]
            return claim | {str(end): claim[end] + by * width / (2 if end == "low" else -2)}
        case "always":
            return claim | {"class": "a"}
        case "order":
            return claim | [{"sign": -1}, {"columns": ["age"]}][random.integers(2)]
        case "nearest":
            return claim | [{"least": claim["least"] + 3 * by}, {"margin": 0.0}][random.integers(2)]
    more = {"columns": sorted({*claim["columns"], str(other)})}
    return claim | (
        {"within": claim["within"] * (1 - by)}
        if claim["within"] and random.random() < 0.6
        else more
    )


def changed_model(original, path, by, random):
    """Return a model file with other weights and a matching checksum, and its predictions."""
    model = Opened.of(original, "glassfold")
    for name, x in sorted(model.arrays.items()):
        if name.startswith("net") and name.endswith(("weight", "bias", "values")):
            x *= 1 + by * random.normal(size=x.shape).astype(x.dtype)
    path.write_bytes((model := model.with_checksum()).content)
    return model.content, model.header["checksum"], predictions(gf.Model.load(path))


def proved_statements(net):
    """Yield each of a stored model's proved statements as a certificate of its own."""
    for path in sorted(FOLDER.glob(f"{net}.*.cert")):
        opened = Opened.of(path.read_bytes())
        for k, statement in enumerate(opened.header["statements"]):
            own = {
                f"0.{n.partition('.')[2]}": x
                for n, x in opened.arrays.items()
                if n.startswith(f"{k}.")
            }
            own.pop("0.witnesses", None)  # or these alone would often be rejected
            statement["claim"].pop("needed", None)
            if statement["verdict"] == "proved":
                yield Opened(opened.header | {"statements": [statement]}, own)


@pytest.mark.law
@pytest.mark.parametrize("net", NETS)
def test_no_mutation_of_a_false_claim_is_accepted(net, tmp_path, record_property):
    original, random = (FOLDER / f"{net}.gf").read_bytes(), new_random()
    certificates, ys = [*proved_statements(net)], predictions(gf.Model.load(FOLDER / f"{net}.gf"))
    sizes = np.geomspace(0.003, 2, 8 + MUTATIONS // 200).tolist()
    models = [changed_model(original, tmp_path / "m.gf", by, random) for by in sizes]
    for each in certificates:
        row = each.arrays.get("0.rows", np.nan)
        assert reason(original, each.content) is None
        assert not is_false(each.header["statements"][0], row, ys, net != "mlp")
    counts = collections.Counter()
    for _ in range(MUTATIONS // 5):
        mutant, model, its_ys = (
            copy.deepcopy(certificates[random.integers(len(certificates))]),
            original,
            ys,
        )
        (statement,), kind = (
            mutant.header["statements"],
            random.choice(["claim", "region", "weights"]),
        )
        if kind == "claim":
            statement["claim"] = stronger(statement["claim"], random)
        elif kind == "region":
            statement["region"] |= {name: EVERYTHING[name] for name in ("visits", "age")}
            statement["region"]["colour"].pop("excluded", None)
        else:
            model, mutant.header["model"], its_ys = models[random.integers(len(models))]
        evidence = sorted(name for name, x in mutant.arrays.items() if x.size and name != "0.rows")
        for name in random.choice(evidence, random.integers(3)) if evidence else ():
            mutant.arrays[name] = nudged(mutant.arrays[name], random)
        if is_false(statement, mutant.arrays.get("0.rows", np.nan), its_ys, net != "mlp"):
            assert reason(model, mutant.content) is not None, statement
            counts[kind] += 1
    assert len(counts) == 3, counts
    record_property("mutations", MUTATIONS // 5)


def lost_halves(patch):
    """Each split forgets its upper half."""
    split = splitting.DomainSplitting._split
    patch.setattr(splitting.DomainSplitting, "_split", lambda *xs: select(split(*xs), slice(0)))
    patch.setattr(SpecProblem, "bounds_at", lambda _, points, __: np.full(len(points), np.inf))


def second_leaves(patch):
    """A tree is bounded by its second leaf, and not by its least."""
    best_two = Ranking.best_two

    def skipping(*given):
        bits, least, seconds = best_two(*given)
        return bits, np.where(np.isfinite(seconds), seconds, least), seconds

    patch.setattr(Ranking, "best_two", skipping)


def no_jumps(patch):
    """An order is proved between a forest's cuts, but not across them."""
    bound = jumps.JumpProblem.bound
    patch.setattr(
        jumps.JumpProblem, "bound", lambda *xs: (b := bound(*xs))._replace(least=abs(b.least))
    )


@pytest.mark.parametrize("bug", [lost_halves, second_leaves, no_jumps])
def test_a_false_proof_from_a_planted_bug_is_rejected(bug, monkeypatch):
    model = gf.Model.load(path := FOLDER / "forest.gf")
    ys = predictions(model)
    false = {"decreasing": "visits"} if bug is no_jumps else {"range": [None, np.unique(ys)[-3]]}
    assert model.verify(**false).verdict == "refuted"
    monkeypatch.setattr(ClaimProblem, "offer", lambda *_: None)  # the search is unlucky
    monkeypatch.setattr(splitting, "_WORK_OF_A_LIST", 0)  # as in a larger domain
    bug(monkeypatch)
    with notes():
        answer = model.verify(claims=[{"name": "false"} | false])
    assert answer.verdict == "proved"
    assert certify(path.read_bytes(), answer).data is None
    assert "does not hold" in reason(path, certify(path.read_bytes(), answer, keep_open=True).data)
