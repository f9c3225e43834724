"""Makes a table model keep some claims, and proves that it does."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, final

import numpy as np

from glassfold.core.precision import DOUBLE, Float
from glassfold.core.primitives.affine import Rescale
from glassfold.core.primitives.weighted import precision_of
from glassfold.core.term import Network
from glassfold.core.values import Fixed, Value
from glassfold.core.wiring import graph
from glassfold.data.notes import note
from glassfold.data.readers.toml import Entry
from glassfold.errors import GlassfoldError
from glassfold.limits import DefaultTimeout
from glassfold.ndarrays import Floats
from glassfold.review.guarantees.claims import FEW_POINTS
from glassfold.review.guarantees.guarantee import Guarantee
from glassfold.review.guarantees.proof_model import ProofModel
from glassfold.review.policy.building import Plan
from glassfold.review.policy.claims import (
    NamedClaim,
    prepare_named,
    prove_named,
    trained_apart_from,
)
from glassfold.review.policy.contradictions import ContradictionFinder, name_claims, show_row
from glassfold.review.policy.distilling import FOR_DECISIONS, FOR_SCORE, Distilled, Distiller, run
from glassfold.review.policy.grid import Grid
from glassfold.review.policy.rules import Agreement, Relation, Rule, rules_of
from glassfold.tasks.table.recoding import reading
from glassfold.tasks.table.steps import Step, constant
from glassfold.tasks.table.task import TableTask
from glassfold.verification.clock import Clock
from glassfold.verification.result import PROVED, REFUTED

_TO_PROVE = DefaultTimeout(20)  # seconds, for each claim
_TO_SEE_IF_KEPT = DefaultTimeout(2)
_NARROW = 1e-3  # a clamp of this share of the outputs' spread follows another model's every step

_FOLLOWS_CLOSELY = (
    "To keep both an `ignores` with `within` and an `agrees_with`, the model follows the other one "
    "far more closely than was asked. It needs less if the other model ignores the columns wholly."
)


@final
class Enforcer:
    """Checks that some claims can be kept together, and then makes networks keep them.

    `trained_on` has all the columns of the training table, and `dtype` is the networks' precision.
    """

    def __init__(
        self, task: TableTask, trained_on: Sequence[str], claims: Sequence[NamedClaim], dtype: Float
    ) -> None:
        self.task, self.claims, self._trained_on, self._dtype = task, claims, trained_on, dtype
        zeros = graph(lambda _: constant(np.zeros(task.target.outputs)))
        self._model = ProofModel(task, zeros.init(task.layout.dom, dtype=dtype), trained_on)
        prepare_named(self._model, claims, None, None, 0)
        self._space = self._model.space(None, None)
        self._all = [*claims, *self._options_as_claims()]
        self.rules = [rule for c in self._all for rule in rules_of(self._model, self._space, c)]
        self.relations = [rule for rule in self.rules if isinstance(rule, Relation)]
        self._others = dict(self._embedded())
        grid = Grid.of(self._space, self.rules, bool(self._tabulated))
        grid = grid if self._tabulated else grid.merged(self.rules)
        ContradictionFinder(self._model, self._space, grid, self.rules, self._tabulated).check()
        self._plans = self._workable_plans()

    def _options_as_claims(self) -> Iterator[NamedClaim]:
        """Yield the orders that training's options promised, which the steps must not undo."""
        for kind, columns in trained_apart_from(self.task, self.claims).items():
            for column in columns if kind != "ignores" else ():
                values = {"name": (name := f"--{kind} {column}"), kind: [column]}
                yield NamedClaim(Entry(values, name), values)

    def _embedded(self) -> Iterator[tuple[Agreement, Network]]:
        """Yield each other model's network, as it takes our rows and gives our units."""
        for rule in self.rules:
            if isinstance(rule, Agreement):
                other: Any = rule.other
                with self._claim_of(rule).entry.blamed("agrees_with"):
                    net = reading(other.net, other.task.layout, self.task.layout, other.name)
                shift = other.to_units(0.0) - self._model.to_units(0.0)
                yield rule, net >> Rescale(net.cod, Fixed(1.0), Fixed(shift)) if shift else net

    def _claim_of(self, rule: Rule) -> NamedClaim:
        return next(claim for claim in self._all if claim.name == rule.claim)

    @cached_property
    def _tabulated(self) -> dict[Agreement, Floats]:
        """Each other model's score at every point, if the domain has few enough."""
        domain = self._space.domain
        if domain.ties or self.task.target.outputs > 2 or domain.counts(domain.box)[0] > FEW_POINTS:
            return {}
        entries = self._space.encoders[0].encode(domain.all_points(domain.box))
        shape = np.rint(domain.sizes(domain.box)[0]).astype(int)
        each = ((rule, run(net, entries)) for rule, net in self._others.items())
        return {r: (np.diff(ys) if self._model.has_odds else ys).reshape(shape) for r, ys in each}

    @property
    def _has_steps(self) -> bool:
        return any(not isinstance(r, Relation) or r.amount or r.conditions for r in self.rules)

    def _all_plans(self) -> Iterator[Plan]:
        """Yield the ways to build the rules in, the best first."""
        theirs = [precision_of(net) for net in self._others.values() if not self._tabulated]
        has_loose = any(relation.amount for relation in self.relations)
        narrow = _NARROW * getattr(self.task.target, "scale", 1)
        # A copy of another model must round as that model does. Steps for several classes add
        # logits up, which rounds too much in float32.
        has_sums = self.task.target.outputs > 2 and self._has_steps
        for dtype in dict.fromkeys(theirs or [DOUBLE if has_sums else self._dtype, DOUBLE]):
            grid = Grid.of(self._space, self.rules, bool(self._tabulated))
            grid = grid.as_read(self._space, self.task.layout, dtype)
            grid = grid if self._tabulated else grid.merged(self.rules)
            plan = Plan(self.task, self.rules, grid, dtype, self._others, self._tabulated)
            yield plan
            for amount in (math.inf, narrow) if theirs and has_loose else ():
                yield replace(plan, most_amount=amount)

    def _workable_plans(self) -> list[Plan]:
        """Return the plans from the first that works on a constant network."""
        plans = [*self._all_plans()]
        if not (apart := [plan for plan in plans if not plan.crossing()]):
            names = [*dict.fromkeys(bound.rule.claim for bound in plans[-1].crossing() or ())]
            raise GlassfoldError(
                f"The {name_claims(names)} cannot be built in: a network has no room between the "
                "limits, or cannot tell apart the rows that they are for. Leave a gap between the "
                "limits or between the conditions, and give `within` to each `ignores`."
            )
        if self.task.target.outputs <= 2 and self._others.keys() <= self._tabulated.keys():
            return apart
        blank, failures = Distilled(self.task, self._model.net), list[Guarantee]()
        for i, plan in enumerate(apart):
            if (failure := self._failure(plan.build(lambda *_: blank))) is None:
                return apart[i:]
            failures.append(failure)
        raise self._refusal(failures[0])

    def reuse(self, step: Step, layer: Network) -> None:
        """Try first to keep the relations by a step of an earlier network, which has the same."""
        self._plans = [replace(plan, relating=(step, layer)) for plan in self._plans] + self._plans

    def enforce(
        self, learnt: Distilled, xs: Value, known: Sequence[Relation] | None = None
    ) -> tuple[Distilled, Callable[[Sequence[str]], Network], Sequence[Relation]]:
        """Return a model that is like `learnt` on the rows `xs`, with every claim proved.

        With it come a function that builds a network with only relations, less those of some
        claims; and those of the `known` relations that `learnt` did keep. Without `known` it is a
        repair, and short proofs find out which it keeps.
        """
        failures, plans = list[Guarantee](), self._plans
        if known is None and self._keeps_all(learnt.net):
            known, plans = self.relations, [replace(plans[0], are_kept=True), *plans]
        for trusted in known, list[Relation]():
            keeps = self._keeps if trusted is None else lambda _, rule, kept=trusted: rule in kept
            distiller = Distiller(*learnt, xs, keeps, FOR_DECISIONS if known is None else FOR_SCORE)
            for plan in plans if trusted is known else self._plans:
                if (failure := self._failure(built := plan.build(distiller.keeping))) is None:
                    if plan.most_amount is not None and plan.most_amount < math.inf:
                        note(_FOLLOWS_CLOSELY)
                    return built, partial(_without, plan, distiller, trusted or ()), trusted or ()
                failures.append(failure)
        raise self._refusal(failures[0])

    def _keeps_all(self, net: Network) -> bool:
        """Tell whether a network needs no clamp for `ignores`, nor any change for an order."""
        ignoring = [relation for relation in self.relations if not relation.direction]
        orders = (relation for relation in self.relations if relation.direction)
        are_ignored = ignoring and all(self._keeps(net, each, False) for each in ignoring)
        return bool(are_ignored) and all(self._keeps(net, order) for order in orders)

    def _keeps(self, net: Network, relation: Relation, is_exact: bool = True) -> bool:
        """Tell whether a short proof shows that a network keeps a relation. If it `is_exact`, any
        columns must be ignored wholly and everywhere."""
        if relation.direction and self.task.target.outputs > 2 and self._has_steps:
            return False  # the steps need an order in each logit, which is more than is claimed
        where = [condition.text for condition in relation.conditions]
        values: dict[str, Any] = {"name": relation.claim, "where": where}
        if relation.direction:
            values["increasing" if relation.direction > 0 else "decreasing"] = relation.columns
            if classes := self._model.classes:
                values["output"] = classes.labels[relation.label]
        else:
            values |= {"ignores": relation.columns, "within": relation.amount}
            values |= {"within": 0, "where": []} if is_exact else {}
        claim = NamedClaim(Entry(values, relation.claim), values)
        model = ProofModel(self.task, net, self._trained_on)
        return prove_named(model, claim, _TO_SEE_IF_KEPT).verdict == PROVED

    def _failure(self, built: Distilled) -> Guarantee | None:
        """Return the result of the first claim that is not proved, if there is one."""
        proofs = prepare_named(ProofModel(*built, self._trained_on), self._all, None, None, 0)
        results = (prove(Clock(_TO_PROVE)) for prove in proofs)
        return next((result for result in results if result.verdict != PROVED), None)

    def _refusal(self, failure: Guarantee) -> GlassfoldError:
        found = "No proof of it was found."
        if failure.verdict == REFUTED:
            rows = failure.counterexample_pair or [failure.counterexample]
            found = f"It would fail on {'these rows' if rows[1:] else 'this row'}:\n"
            found += "\n".join(f"  {show_row(row)}" for row in rows)
        advice = (
            "A model that follows another keeps only the orders and limits that the other keeps. "
            "Repair the other model first, or keep the claims apart with `where`."
            if self._others
            else "With more than two classes, claims about different classes can undo one "
            "another. Keep them apart with `where`."
        )
        return GlassfoldError(
            f"The claim {failure.name!r} cannot be built in with the others. {advice} {found}"
        )


def _without(
    plan: Plan, distiller: Distiller, known: Sequence[Relation], names: Sequence[str]
) -> Network:
    rules = [rule for rule in plan.relations if rule in known or rule.claim not in names]
    return replace(plan, rules=rules).build(distiller.keeping).net
