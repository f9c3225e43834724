"""`gf.check_explanations` tests whether scores matter to the network and follow its weights.

The first is a deletion curve (Samek et al., 2017), and the second is the cascading randomisation
test (Adebayo et al., 2018).
"""

import functools
from dataclasses import dataclass, replace
from typing import Any, final

import numpy as np

from glassfold.attribution.backward import AttributionMethod
from glassfold.attribution.problem import NO_FEATURE, Batch, Output, Problem
from glassfold.attribution.scoring import Scored, method_for, score_batches
from glassfold.attribution.shapley import outputs_with
from glassfold.core.batches.entries import flat
from glassfold.core.paths import Path, spell
from glassfold.core.precision import as_weights, computing_in
from glassfold.core.primitives.weighted import Weighted
from glassfold.core.recursion import nodes, rewrite
from glassfold.core.term import Network
from glassfold.core.values import Value
from glassfold.deferred import jax
from glassfold.errors import GlassfoldError, counted, whole_number
from glassfold.ndarrays import Floats, Ints

SHARES = np.linspace(0, 1, 16)  # of the features that are deleted
_MOST_STAGES = 6
_HIGH_CORRELATION = 0.7


@final
@dataclass(frozen=True, repr=False)
class Checks:
    """The results of the deletion test and the weight-randomisation test.

    As features are deleted, the curves give the fraction that remains of the difference between the
    output and the baseline's output, from 1 down to 0.
    """

    method: str
    rows: int
    deleted: list[float]
    by_score: list[float]
    at_random: list[float]
    advantage: float  # the area between the curves
    standard_error: float | None  # of that, over the rows
    # For each place, the absolute rank correlation with the real scores once the weights from there
    # to the output are drawn again.
    randomisation: dict[str, float | None]
    part: str | None = None  # the part of a blend whose scores were tested

    @property
    def beats_random_order(self) -> bool:
        return self.advantage > max(2 * (self.standard_error or 0), 1e-6)

    @property
    def follows_the_weights(self) -> bool | None:
        last = [*self.randomisation.values()][-1:] or [None]
        return None if last[0] is None else last[0] < _HIGH_CORRELATION

    @property
    def verdicts(self) -> list[str]:
        error = "" if self.standard_error is None else f" ± {self.standard_error:.2f}"
        beats = "beats" if self.beats_random_order else "does not clearly beat"
        only = f"These tests are of the {self.part}'s scores, since the trees' are exact. "
        deletion = only * bool(self.part) + (
            f"Deleting features in the order of their scores {beats} a random order: the area "
            f"between the curves is {self.advantage:.2f}{error}, on {counted(self.rows, 'row')}."
        )
        if self.follows_the_weights is None:
            return [deletion, "There are too few weights or features for the randomisation test."]
        outcome = (
            "follow the weights" if self.follows_the_weights else "may not reflect what was learnt"
        )
        return [
            deletion,
            f"The scores {outcome}: with every weight drawn at random, their rank correlation "
            f"with the real ones is {[*self.randomisation.values()][-1]:.2f}.",
        ]

    def to_dict(self) -> dict[str, Any]:
        derived = "beats_random_order", "follows_the_weights"
        return {**vars(self), **{name: getattr(self, name) for name in derived}}

    def __repr__(self) -> str:
        return "\n".join(self.verdicts)


def check_explanations(
    net: Network,
    xs: Value,
    method: str = "deeplift",
    *,
    baseline: Value = None,
    background: Value = None,
    groups: Value = None,
    output: Output = None,
    seed: int = 0,
    **options: Any,
) -> Checks:
    """Test an attribution method on a batch, by a deletion curve and by randomising the weights.

    The arguments are those of `gf.explain`. Every method takes `baseline` and `groups` here: they
    say what deleting means.

    The first test asks whether deleting features in the order of their scores moves the output
    sooner than a random order does. The second, from Adebayo et al., 2018, asks whether the scores
    change when the weights are drawn again at random.

    Args:
        net: The network to explain.
        xs: A batch of inputs.
        method: The method to check, by its name in `gf.explain`.
        baseline: What a deleted feature becomes: an input, or a number for every entry. By default
            numbers are 0 and tokens are absent.
        background: A batch of baselines to average over, in place of `baseline`.
        groups: Whole numbers shaped like an input. Entries with the same one are deleted together.
        output: The index of the output's number to explain, for all the examples or for each. By
            default it is each one's largest.
        seed: The seed of the random orders and weights.
        **options: The method's own options: `rule`, `epsilon`, `gamma`, `steps` or `samples`.

    Returns:
        A result that prints as two verdicts, which are also `beats_random_order` and
        `follows_the_weights`. The second is None if there are too few weights or features to tell.
        `by_score` and `at_random` are the deletion curves, `advantage` is the area between them,
        and `randomisation` has the rank correlations with the real scores.

    Example:
        >>> net = gf.layer([[9.0, 1.0, 0.0, 0.0]])  # the first input matters most
        >>> xs = np.random.default_rng(0).uniform(1, 2, size=(32, 3))
        >>> gf.check_explanations(net, xs).beats_random_order
        True
    """
    problem = Problem.of(
        net, xs, baseline=baseline, background=background, groups=groups, output=output
    )
    return check(problem, method, method_for(method, problem.baseline_count, seed, **options), seed)


def check(problem: Problem, name: str, method: AttributionMethod, seed: int) -> Checks:
    """Run the deletion test and the weight-randomisation test of an attribution method."""
    random = np.random.default_rng(whole_number("seed", seed, least=0))
    index, curves = np.array(problem.index), []
    real: dict[int, Any] = {}  # for each row, the features that can be deleted and their scores
    for part in score_batches(problem, method):
        rows, players = part.batch.rows, _players(problem, part.batch)
        index[rows] = part.attribution.index[: len(rows)]
        scores = part.by_feature(problem, part.attribution.scores)
        real |= {
            row: (features, row_scores[features])
            for row, features, row_scores in zip(rows, players, scores, strict=True)
        }
        curves.append(_deletion_curves(problem, part, [real[row] for row in rows], random))
    by_score, at_random = np.concatenate(curves, axis=1)
    distance = by_score[:, 0].mean()
    if not distance > 0:
        raise GlassfoldError(
            "The examples give the same output as the baseline, so there is nothing to check. "
            "Give a baseline or examples whose outputs differ."
        )
    areas = np.trapezoid(at_random - by_score, SHARES) / distance
    return Checks(
        name,
        len(problem),
        SHARES.tolist(),
        (by_score.mean(0) / distance).tolist(),
        (at_random.mean(0) / distance).tolist(),
        float(areas.mean()),
        float(areas.std(ddof=1) / np.sqrt(len(areas))) if len(areas) > 1 else None,
        _randomisation_test(replace(problem, index=index), method, real, random),
    )


def _players(problem: Problem, batch: Batch) -> list[np.ndarray]:
    """Return, for each example, the features in which it differs from at least one baseline."""
    dom, features = problem.net.dom, batch.features(problem.net.dom)
    differs = np.any([flat(dom, batch.x) != flat(dom, b) for b in batch.baselines], axis=0)
    return [np.setdiff1d(features[i][differs[i]], NO_FEATURE) for i in range(len(batch.rows))]


def _deletion_curves(
    problem: Problem, part: Scored, scores: list[tuple[Ints, Floats]], random: np.random.Generator
) -> Floats:
    """Return each row's output as its features are deleted, in order of score and at random.

    The baseline's output is subtracted, and the sign is chosen so that a curve starts above zero.
    """
    batch, features = part.batch, part.batch.features(problem.net.dom)

    def curves(orders: list[Ints]) -> Floats:
        present = np.ones((len(features), len(SHARES), features.shape[1]), bool)
        for row, order in enumerate(orders):
            gone = (order[: round(share * len(order))] for share in SHARES)
            present[row] = [~np.isin(features[row], deleted) for deleted in gone]
        with computing_in(problem.dtype):
            pieces = np.split(present, len(SHARES) // 2, axis=1)
            run = functools.partial(outputs_with, problem.net, batch.x)
            outputs = [
                np.hstack(
                    [run(b, some, part.attribution.index, problem.dtype)[1] for some in pieces]
                )
                for b in batch.baselines
            ]
        mean = np.mean(outputs, axis=0, dtype=float)[: len(orders)]
        return mean - mean[:, -1:]

    shuffles = [random.permutation(len(players)) for players, _ in scores]
    shuffled = [
        (deletable[s], values[s]) for (deletable, values), s in zip(scores, shuffles, strict=True)
    ]
    at_random = (
        curves([deletable for deletable, _ in shuffled])
        + curves([deletable[::-1] for deletable, _ in shuffled])
    ) / 2
    signs = np.where(at_random[:, :1] < 0, -1, 1)
    ranked = [  # ties fall at random
        deletable[np.argsort(-sign * values, kind="stable")]
        for (deletable, values), sign in zip(shuffled, signs, strict=True)
    ]
    return np.stack([signs * curves(ranked), signs * at_random])


def _randomisation_test(
    problem: Problem, method: AttributionMethod, real: dict[int, Any], random: np.random.Generator
) -> dict[str, float | None]:
    """Return how well the scores correlate with `real` as more and more layers are randomised.

    `real` holds the scores of the unchanged network. Weights are redrawn from the last layer back.
    """
    places = [path for path, node in nodes(problem.net) if isinstance(node, Weighted)][::-1]
    net, by_place = problem.net, {}
    for stage in np.array_split(np.arange(len(places)), min(len(places), _MOST_STAGES) or 1):
        if not len(stage):
            break
        net = _redraw_weights(net, [places[i] for i in stage], problem, random)
        correlations = [
            _rank_correlation(real[row][1], scores[real[row][0]])
            for part in score_batches(replace(problem, net=net), method, warns=False)
            for row, scores in zip(
                part.batch.rows, part.by_feature(problem, part.attribution.scores), strict=True
            )
        ]
        known = [value for value in correlations if value is not None]
        by_place[spell(places[stage[-1]])] = float(np.mean(known)) if known else None
    return by_place


def _redraw_weights(
    net: Network, places: list[Path], problem: Problem, random: np.random.Generator
) -> Network:
    def draw(weights: jax.Array) -> jax.Array:
        size = np.sqrt(np.mean(np.square(np.asarray(weights, float))))
        return as_weights(random.normal(0, size, weights.shape), problem.dtype)

    return rewrite(net, lambda path, node: jax.tree.map(draw, node) if path in places else node)


def _rank_correlation(real: Floats, other: Floats) -> float | None:
    if len(real) < 3 or np.ptp(real) == 0:
        return None
    return 0.0 if np.ptp(other) == 0 else abs(np.corrcoef(_ranks(real), _ranks(other))[0, 1])


def _ranks(values: Floats) -> Floats:
    """Ties share their mean rank. SciPy's `rankdata` would take a second to import."""
    ordered = np.sort(values)
    return (ordered.searchsorted(values) + ordered.searchsorted(values, "right") + 1) / 2
