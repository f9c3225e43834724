"""Run an attribution method batch by batch, average over baselines, and check the residual."""

import math
import numbers
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, final

import numpy as np

from glassfold.attribution.backward import Attribution, AttributionMethod
from glassfold.attribution.blends import ABSENT
from glassfold.attribution.deeplift import DeepLift
from glassfold.attribution.gradients import Gradient, GradientTimesInput, IntegratedGradients
from glassfold.attribution.lrp import RULE_NAMES, Lrp
from glassfold.attribution.problem import NO_FEATURE, Batch, Problem, has_steps, leaf_count
from glassfold.attribution.shapley import DEFAULT_SAMPLES, Occlusion, Shapley
from glassfold.attribution.trees import TreeShapley
from glassfold.core.batches.entries import arrays, flat, live_entries, over
from glassfold.core.forking import served_after_fork
from glassfold.core.precision import Float, computing_in
from glassfold.core.term import Network
from glassfold.core.types import Type, has_fixed_size
from glassfold.core.values import Value
from glassfold.deferred import jax
from glassfold.errors import GlassfoldError, GlassfoldWarning, choose, counted, whole_number
from glassfold.ndarrays import Floats, Ints

LARGE_RESIDUAL = 0.01
OPTIONS = {
    "deeplift": (),
    "lrp": ("rule", "epsilon", "gamma"),
    "integrated_gradients": ("steps",),
    "shapley": ("samples",),
    "occlusion": (),
    "gradient": (),
    "gradient_x_input": (),
}


def method_for(name: str, baselines: int = 1, seed: int = 0, **options: Any) -> AttributionMethod:
    """Return the attribution method with this name, after checking its options."""
    given = {option: value for option, value in options.items() if value is not None}
    if stray := given.keys() - choose("method", name, OPTIONS):
        raise GlassfoldError(
            f"The option {min(stray)} does not apply to the method {name}. Leave it out."
        )
    match name:
        case "lrp":
            return _lrp(**given)
        case "integrated_gradients":
            return IntegratedGradients(*(whole_number("steps", n) for n in given.values()))
        case "shapley":
            samples = whole_number("samples", given.get("samples", DEFAULT_SAMPLES), least=4)
            random = np.random.default_rng(whole_number("seed", seed, least=0))
            return Shapley(math.ceil(samples / baselines), "samples" in given, random)
    plain: dict[str, Callable[[], AttributionMethod]] = {
        "deeplift": DeepLift,
        "occlusion": Occlusion,
        "gradient": Gradient,
        "gradient_x_input": GradientTimesInput,
    }
    return plain[name]()


def usual_method(problem: Problem) -> AttributionMethod:
    """Return DeepLIFT, or for a model of trees their Shapley values, which DeepLIFT's rule for a
    forest would find one baseline at a time."""
    if TreeShapley.of(problem) is None:
        return DeepLift()
    return Shapley(DEFAULT_SAMPLES, False, np.random.default_rng(0), is_lenient=True)


def tree_shapley(problem: Problem, method: AttributionMethod) -> TreeShapley | None:
    """Return what finds this method's scores from the leaves of forests, if anything can."""
    if not isinstance(method, Shapley) or method.is_forced:
        return None
    trees = TreeShapley.of(problem)
    return trees if trees and (trees.stages.is_exact or method.is_lenient) else None


def check_baseline(name: str, method: AttributionMethod, *baselines: Value) -> None:
    if not method.uses_baseline and any(baseline is not None for baseline in baselines):
        raise GlassfoldError(
            f"The method {name} takes no baseline. Leave out the baseline and the background, or "
            "use a method that takes one, such as deeplift."
        )


def _lrp(rule: str = "epsilon", **amounts: float) -> Lrp:
    choose("LRP rule", rule, dict.fromkeys(RULE_NAMES))
    if "gamma" in amounts and rule != "gamma":
        raise GlassfoldError(
            f'The option gamma needs the rule "gamma", but the rule is "{rule}". Give '
            'rule="gamma", or leave gamma out.'
        )
    for option, value in amounts.items():
        if not (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf):
            raise GlassfoldError(f"{option} must be a number of at least 0, not {value!r}.")
    return Lrp(rule, **{option: float(value) for option, value in amounts.items()})  # type: ignore[arg-type]


@final
@dataclass(frozen=True)
class Scored:
    """One batch with its scores, and each row's residual (what the scores leave unexplained)."""

    batch: Batch
    attribution: Attribution
    residual: Floats | None

    @property
    def errors(self) -> Value:
        """The standard error of each score."""
        return jax.tree.map(lambda v: np.sqrt(v) if _is_float(v) else v, self.attribution.variance)

    def by_feature(self, problem: Problem, values: Value) -> list[np.ndarray]:
        """Add up the values of each feature's entries, for each row that is not padding."""
        dom, count = problem.net.dom, len(self.batch.rows)
        features, entries = self.batch.features(dom)[:count], flat(dom, values)[:count]
        return [
            np.bincount(row_features - NO_FEATURE, row, minlength=1)[1:]
            for row_features, row in zip(features, entries, strict=True)
        ]


@served_after_fork
def _apply(method: AttributionMethod, net: Network, batch: Batch, dtype: Float) -> Attribution:
    """Apply the method to a batch, and average over its baselines."""

    def features() -> Ints:
        return batch.features(net.dom)[: len(batch.rows)]

    with computing_in(dtype):
        baselines = batch.baselines if method.uses_baseline else [_absent_baseline(net.dom, batch)]
        return _mean(method(net, batch.x, b, batch.index, features, dtype) for b in baselines)


def _attributions(
    problem: Problem, method: AttributionMethod
) -> Iterator[tuple[Batch, Attribution]]:
    if not isinstance(method, DeepLift | Shapley | Occlusion) and leaf_count(problem.net):
        raise GlassfoldError(
            "Gradients and LRP say nothing about a forest, since its output is flat between its "
            "cuts. Use the method shapley, deeplift or occlusion."
        )
    if isinstance(method, IntegratedGradients) and has_steps(problem.net):
        raise GlassfoldError(
            "Integrated gradients would miss the jumps of this network's steps, such as sign or "
            "floor. Use the method deeplift, shapley or occlusion."
        )
    if trees := tree_shapley(problem, method):
        yield (whole := problem.first(len(problem))), trees.attribution(whole)
        return
    for batch in problem.batches():
        yield batch, _apply(method, problem.net, batch, problem.dtype)


def score_batches(
    problem: Problem, method: AttributionMethod, warns: bool = True
) -> Iterator[Scored]:
    """Yield each batch with its scores, and warn at the end if any residual was large."""
    net, worst, large = problem.net, 0.0, 0
    for batch, attribution in _attributions(problem, method):
        count, entries = len(batch.rows), flat(net.dom, attribution.scores)
        if not has_fixed_size(net.dom):
            entries = np.where(live_entries(net.dom, batch.x), entries, 0)
        with np.errstate(invalid="ignore"):  # `_check` reports it
            total = entries.sum(1, dtype=np.float64)
        _check(problem, batch, attribution, total)
        residual = None
        if method.promises_sum:
            output = attribution.output.astype(np.float64)
            start = sum(a.astype(np.float64) for a in (attribution.absorbed or {}).values())
            start = start if attribution.baseline_output is None else attribution.baseline_output
            residual = output - start - total
            rounding = 1e-5 * (np.abs(output) + np.abs(start) + np.minimum(np.abs(total), 1)) + 1e-7
            gap = np.abs(output if attribution.baseline_output is None else output - start)
            is_large = (np.abs(residual) > LARGE_RESIDUAL * gap + rounding)[:count]
            large = large + is_large.sum()
            worst = np.abs(residual[:count][is_large]).max(initial=worst)
        yield Scored(batch, attribution, residual)
    if large and warns:
        remedy = "more steps" if isinstance(method, IntegratedGradients) else "float64"
        warnings.warn(
            f"The scores of {counted(large, 'example')} miss their sum by more than "
            f"{LARGE_RESIDUAL:.0%}: the residual reaches {worst:.3g}. Try {remedy}.",
            GlassfoldWarning,
            stacklevel=4,
        )


def _absent_baseline(dom: Type, batch: Batch) -> Value:
    """Return a stand-in baseline for a method that takes none, in which every token is absent.

    Only a token that `groups=` puts in no feature keeps the input's value.
    """

    def absent(atom: Type, x: np.ndarray, group: np.ndarray) -> np.ndarray:
        return np.where(group == NO_FEATURE, x, ABSENT).astype(x.dtype)

    return over(dom, absent, batch.x, batch.x if batch.groups is None else batch.groups)


def _mean(answers: Iterator[Attribution]) -> Attribution:
    total, count = next(answers), 1
    for answer in answers:
        total = jax.tree.map(lambda a, b: a + b.astype(float) if _is_float(a) else a, total, answer)
        count += 1
    if count == 1:
        return total

    def divided(values: Value, by: int) -> Value:
        return jax.tree.map(lambda a: a / by if _is_float(a) else a, values)

    mean: Attribution = divided(total, count)
    return mean._replace(variance=divided(mean.variance, count))


def _is_float(array: np.ndarray) -> bool:
    return bool(array.dtype.kind == "f")


def _has_missing(problem: Problem) -> bool:
    leaves = (arrays(problem.net.dom, store) for store in (problem.xs, problem.against))
    return any(np.isnan(leaf).any() for each in leaves for leaf in each)


def _check(problem: Problem, batch: Batch, attribution: Attribution, total: Floats) -> None:
    at_baseline = (
        attribution.output if attribution.baseline_output is None else attribution.baseline_output
    )
    cause = "a division by 0 or overflow"
    if not np.isfinite(total).all() and _has_missing(problem):
        cause = "arithmetic on a missing value before it reaches a forest. Use the method shapley"
    faults = {
        "has no such output: the index given as output= is out of range": attribution.index < 0,
        "has an output that is NaN or infinite": ~np.isfinite(attribution.output),
        "needs another baseline: the output there is NaN or infinite": ~np.isfinite(at_baseline),
        f"has scores that are NaN or infinite, as from {cause}": ~np.isfinite(total),
    }
    for fault, where in faults.items():
        if (rows := batch.rows[where[: len(batch.rows)]]).size:
            example = "The example" if len(problem) == 1 else f"Example {rows.min()}"
            raise GlassfoldError(f"{example} {fault}.")
