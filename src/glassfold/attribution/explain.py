"""`gf.explain` gives each entry of an input a score for its effect on an output."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, final

import numpy as np

from glassfold.attribution.losses import input_network, network_of
from glassfold.attribution.problem import Output, Problem
from glassfold.attribution.scoring import Scored, check_baseline, method_for, score_batches
from glassfold.core.batches.entries import as_numbers
from glassfold.core.batches.packing import pack
from glassfold.core.batches.padding import example, padded_as, stacked, take
from glassfold.core.combinators import order_named_inputs
from glassfold.core.composition import identity
from glassfold.core.losses import Loss
from glassfold.core.term import Network
from glassfold.core.types import Type, atoms, has_fixed_size
from glassfold.core.values import Value
from glassfold.deferred import jax
from glassfold.errors import GlassfoldError
from glassfold.ndarrays import Ints


@final
@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """The scores that explain one output. For a batch, each number here is an array of them.

    Where the method promises a sum, `output = baseline_output + Σ scores + residual`; for LRP,
    `absorbed` stands in place of `baseline_output`.
    """

    method: str
    scores: Value  # shaped like the input, with one number for a token
    index: Value  # which of the output's numbers is explained
    output: Value
    baseline_output: Value
    residual: Value
    absorbed: Value
    absorbed_by: dict[tuple[str, str], Value]  # by place and cause, where it is not zero
    standard_error: Value  # of Shapley values: shaped like the scores, and 0 where they are exact

    def _summary(self) -> str:
        if np.ndim(self.output):
            worst = (
                "" if self.residual is None else f", residual at most {max(abs(self.residual)):.2g}"
            )
            return f"{self.method} on {len(self.output):,} examples{worst}"
        parts = {
            "at the baseline": self.baseline_output,
            "absorbed": self.absorbed,
            "residual": self.residual,
        }
        figures = [f", {name} {value:.4g}" for name, value in parts.items() if value is not None]
        return f"{self.method} of output {self.index} = {self.output:.4g}{''.join(figures)}"

    def __repr__(self) -> str:
        return f"<Explanation: {self._summary()}>"

    def _repr_html_(self) -> str:
        from glassfold.drawing.notebook import explanation_html

        return explanation_html(self._summary(), self.scores, bool(np.ndim(self.output)))


def explain(
    net: Network | Loss,
    x: Value,
    method: str = "deeplift",
    baseline: Value = None,
    output: Output = None,
    *,
    batch: bool = False,
    background: Value = None,
    groups: Value = None,
    rule: str | None = None,
    epsilon: float | None = None,
    gamma: float | None = None,
    steps: int | None = None,
    samples: int | None = None,
    seed: int = 0,
) -> Explanation:
    """Score how much each entry of `x` contributes to one output of the network.

    - "deeplift" adds up exactly, at the cost of about two gradients (Shrikumar et al., 2017).
    - "lrp" is layer-wise relevance propagation, and takes no baseline (Bach et al., 2015).
    - "integrated_gradients" adds up as its `steps` grow (Sundararajan et al., 2017).
    - "shapley" is exact for up to 12 features, and otherwise draws `samples` orders of them. For a
      forest it is exact for any number, and quick even against a large `background`.
    - "occlusion", "gradient" and "gradient_x_input" promise no sum. The last two take no baseline.

    A network that has a forest takes only "deeplift", "shapley" and "occlusion", and its input may
    hold NaN for a missing value.

    Args:
        net: The network to explain; or `net << loss`, to explain the loss by any method but "lrp".
        x: One input, or with `batch` many.
        method: One of those above.
        baseline: What `x` is compared with: an input, or a number for every entry. By default
            numbers are 0 and tokens are absent.
        output: The index of the output's number to explain. By default it is the sole output or the
            largest.
        batch: Whether `x` is many examples. `baseline`, `groups` and `output` are then for all or
            for each.
        background: A batch of baselines to average the scores over, in place of `baseline`.
        groups: For "shapley" and "occlusion", whole numbers shaped like `x`. Entries with the same
            number are one feature, and those with −1 are held at their value.
        rule: For "lrp": "epsilon", which is the default, "gamma" or "z_plus".
        epsilon: For "lrp", the small number that keeps each divisor from 0, by default 1e-9.
        gamma: For the rule "gamma", the extra weight of the terms that have the sign of their sum,
            by default 0.25.
        steps: For "integrated_gradients", the number of points on the line from the baseline to
            `x`, by default 64.
        samples: For "shapley", the number of orders to draw, by default 128. If it is given, orders
            are drawn even where the features are few.
        seed: The seed of those draws.

    Returns:
        An explanation whose `scores` are shaped like `x`, with one number for a token. `index` says
        which output is explained, and `output` is its value. Where the method promises a sum,
        `output = baseline_output + Σ scores + residual`; for "lrp", `absorbed` stands in place of
        `baseline_output`. Shapley values have a `standard_error`. With `batch`, each of these is
        given for every example.

    Example:
        >>> e = gf.explain(gf.layer([[2.0, -1.0, 5.0]]), [3.0, 4.0])  # 2a − b + 5
        >>> e.scores.tolist(), e.baseline_output, e.output, e.residual
        ([6.0, -4.0], 5.0, 7.0, 0.0)
    """
    first = input_network(net) if isinstance(net, Loss) else net
    if first is None:
        raise GlassfoldError("A loss alone has no network to explain. Give net << loss.")
    x = order_named_inputs(first, x)
    xs = x if batch else [x]
    if isinstance(net, Loss):
        net = network_of(net, identity(first.dom), xs)
    problem = Problem.of(
        net, xs, baseline=baseline, background=background, groups=groups, output=output
    )
    options = {"rule": rule, "epsilon": epsilon, "gamma": gamma, "steps": steps, "samples": samples}
    scorer = method_for(method, problem.baseline_count, seed, **options)
    check_baseline(method, scorer, baseline, background)
    if groups is not None and method not in ("shapley", "occlusion"):
        raise GlassfoldError(
            f"The method {method} takes no groups. Leave out groups= and add up the scores of each "
            'group\'s entries yourself, or use the method "shapley" or "occlusion".'
        )
    parts = list(score_batches(problem, scorer))
    order = np.argsort(np.concatenate([part.batch.rows for part in parts]))

    def rows(pick: Callable[..., Value]) -> Any:
        if pick(parts[0]) is None:
            return None
        joined = np.concatenate([pick(part)[: len(part.batch.rows)] for part in parts])[order]
        return joined if batch else joined[0].item()

    def shaped(pick: Callable[[Scored], Value]) -> Value:
        return _shaped_like(problem, x, [(part, pick(part)) for part in parts], order, batch)

    sinks = {
        at: rows(lambda p, at=at: p.attribution.absorbed[at])
        for at in parts[0].attribution.absorbed or {}
    }
    return Explanation(
        method,
        shaped(lambda part: part.attribution.scores),
        rows(lambda part: part.attribution.index),
        rows(lambda part: part.attribution.output),
        rows(lambda part: part.attribution.baseline_output),
        rows(lambda part: part.residual),
        sum(np.float64(amount) for amount in sinks.values()) if method == "lrp" else None,
        {at: amount for at, amount in sinks.items() if np.any(amount)},
        shaped(lambda part: part.errors) if method == "shapley" else None,
    )


def _shaped_like(
    problem: Problem, x: Value, parts: list[tuple[Scored, Value]], order: Ints, batch: bool
) -> Value:
    """Join the scores of all the batches, in the order and form in which the user gave `x`."""
    dom: Type = as_numbers(problem.net.dom)
    is_listed = any(isinstance(part, list) for part in atoms(x))
    if batch and (has_fixed_size(dom) or (problem.is_even and not is_listed)):
        cut = [jax.tree.map(itemgetter(slice(len(p.batch.rows))), values) for p, values in parts]
        joined = cut[0] if len(cut) == 1 else jax.tree.map(lambda *a: np.concatenate(a), *cut)
        return padded_as(x, stacked(joined))
    unordered = [example(values, i) for part, values in parts for i in range(len(part.batch.rows))]
    examples = [unordered[position] for position in order]
    if not batch:
        return padded_as(x, examples[0])
    if is_listed:
        return examples
    store = pack(dom, examples, problem.dtype)
    return padded_as(x, stacked(take(store, np.arange(len(examples), dtype=np.int32))))
