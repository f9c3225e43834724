"""Finds claims that no model can keep together, and a row that shows it.

Limits spread along relations: a floor at one row is a floor at each row that an order puts above
it. With one score, some function keeps all the rules if and only if no floor spreads past a cap.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, final

import numpy as np
from scipy.special import expit, logit

from glassfold.drawing.markup import figure
from glassfold.errors import GlassfoldError, in_prose
from glassfold.ndarrays import Floats
from glassfold.review.guarantees.proof_model import ProofModel
from glassfold.review.policy.grid import Grid
from glassfold.review.policy.rules import TINY, Agreement, Limit, Relation, Rule
from glassfold.review.proofs import cell
from glassfold.tasks.outputs import threshold_log_odds
from glassfold.tasks.spaces.space import Space

_ROUNDING = 1e-11


class Bound(NamedTuple):
    """A table that `sign` times the score of the class `label` is never below."""

    rule: Rule
    label: int
    sign: int
    table: Floats

    def directions(self, relations: Sequence[Relation]) -> list[tuple[Relation, int]]:
        """Return each relation with the direction in which it spreads this bound. A bound on one
        class works against any other."""
        return [
            (r, r.direction * self.sign * (1 if r.label == self.label else -1)) for r in relations
        ]


def lowered(scores: Floats, amount: float, are_odds: bool) -> Floats:
    """Return the scores at which the quantity or the probability is less by `amount`."""
    if not (are_odds and amount):
        return scores - amount
    return logit(np.maximum(expit(scores) - amount, 0))


def name_claims(names: Sequence[str]) -> str:
    return f"claim{'s' * (len(names) > 1)} {in_prose(map(repr, names))}"


def show_row(row: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} = {cell(value)}" for name, value in row.items())


@final
@dataclass(frozen=True)
class ContradictionFinder:
    """`others` has each agreement's other model at every point, if the grid has them all."""

    model: ProofModel
    space: Space
    grid: Grid
    rules: Sequence[Rule]
    others: Mapping[Agreement, Floats]

    def check(self) -> None:
        if next(self._conflicts(), None) is None:
            return
        fewest = self
        for name in dict.fromkeys(rule.claim for rule in self.rules):
            without = replace(fewest, rules=[rule for rule in fewest.rules if rule.claim != name])
            fewest = without if next(without._conflicts(), None) else fewest
        names = [*dict.fromkeys(rule.claim for rule in fewest.rules)]
        raise GlassfoldError(
            f"No model can keep the {name_claims(names)}{' together' * (len(names) > 1)}. "
            + next(fewest._conflicts())
        )

    def _bounds(self) -> Iterator[Bound]:
        are_odds, outputs = bool(self.model.classes), self.model.target.outputs
        for rule in self.rules:
            inside = self.grid.region(rule)
            if isinstance(rule, Limit):
                yield Bound(rule, rule.label, rule.sign, np.where(inside, rule.level, -np.inf))
                rivals = set(range(outputs)) - {rule.label} if outputs > 2 else ()
                for label in rivals if rule.is_decision else ():
                    yield Bound(rule, label, -1, np.where(inside, 0, -np.inf))
            elif isinstance(rule, Agreement) and rule in self.others:
                for sign in 1, -1:
                    floors = lowered(sign * self.others[rule], rule.amount, are_odds)
                    yield Bound(rule, outputs - 1, sign, np.where(inside, floors, -np.inf))

    def _spread(self, bound: Bound) -> Floats:
        classes = self.model.classes

        def loosen(floors: Floats, relation: Relation) -> Floats:
            if relation.amount is not None or classes is None:
                return lowered(floors, relation.amount or 0, bool(classes))
            edge = bound.sign * threshold_log_odds(classes) + TINY
            return np.where((floors >= edge) & self.model.has_odds, edge, -np.inf)

        relations = [rule for rule in self.rules if isinstance(rule, Relation)]
        own = [each for each in relations if not each.direction or each.label == bound.label]
        return self.grid.closure(bound.table, bound.directions(own), loosen)

    def _conflicts(self) -> Iterator[str]:
        bounds = [*self._bounds()]
        spread = [bound._replace(table=self._spread(bound)) for bound in bounds if bound.sign > 0]
        for floor, other in itertools.product(spread, bounds):
            # A floor on one class is a cap on another, since their probabilities add up to 1.
            if (floor.label == other.label) == (other.sign > 0):
                continue
            gaps: Floats = floor.table + other.table
            gaps = np.where(gaps > _ROUNDING * np.nan_to_num(abs(floor.table)) + 1e-14, gaps, 0)
            if _both_decide(floor, other):
                gaps = 1.0 * (self.grid.region(floor.rule) & self.grid.region(other.rule))
            if gaps.any():
                yield self._describe(floor, other, np.unravel_index(gaps.argmax(), gaps.shape))

    def _describe(self, floor: Bound, other: Bound, cells: Sequence[np.intp]) -> str:
        point = self.space.rows[0].copy()
        for axis, at in zip(self.grid.axes, cells, strict=True):
            piece = axis.covers[at].argmax()
            point[axis.place] = np.clip(point[axis.place], axis.firsts[piece], axis.lasts[piece])

        def demand(bound: Bound) -> str:
            model, rule = self.model, bound.rule
            level = bound.sign * bound.table[tuple(np.mod(cells, bound.table.shape))]
            if isinstance(rule, Limit) and rule.is_decision and model.classes:
                label = model.classes.labels[int(rule.sign > 0) if model.has_odds else rule.label]
                if not model.has_odds or level == rule.sign * rule.level:
                    return f"{rule.claim!r} needs the decision to be {label!r}"
            value = figure(float(expit(level) if model.classes else model.to_units(level)), 6)
            measure = model.measure(bound.label if model.classes else None)
            end = "least" if bound.sign > 0 else "most"
            return f"{rule.claim!r} needs {measure} to be at {end} {value}"

        between = [
            r.claim for r in self.rules if r.claim not in (floor.rule.claim, other.rule.claim)
        ]
        through = f" (because of {in_prose(map(repr, dict.fromkeys(between)))})" if between else ""
        row = self.space.written(point)
        named = {c.column: row[c.column] for rule in self.rules for c in rule.conditions}
        return (
            f"For this row, {demand(floor)}{through}, but {demand(other)}:\n"
            f"  {show_row(named | row)}"
        )


def _both_decide(first: Bound, second: Bound) -> bool:
    are_decisions = all(isinstance(b.rule, Limit) and b.rule.is_decision for b in (first, second))
    return are_decisions and first.label != second.label
