"""Checks the inputs that a certificate exhibits: counterexamples, and a counterfactual."""

import itertools
from typing import Any

import numpy as np

from glassfold_check.kernel.domains import MISSING
from glassfold_check.kernel.intervals import OWN_ERROR, Bools, Box, Floats, Ints
from glassfold_check.reading import Rejected, number, require
from glassfold_check.tables.claims import allowed_move
from glassfold_check.tables.models import enclose
from glassfold_check.tables.statements import Statement


class Judge:
    """Tells what is sure of a model's predictions at some inputs, with or without its rounding."""

    def __init__(self, statement: Statement, is_exact: bool, is_tight: bool = True) -> None:
        self.statement, self.models, self.is_tight = statement, statement.models(is_exact), is_tight
        self.claim, self.target = statement.claim, statement.target

    def _enclose(self, ids: Ints, points: Floats) -> Box:
        return enclose(self.models.run(ids), ids, points, self.is_tight)

    def decisions(self, points: Floats, model: int = 0) -> Bools:
        """Tell, as points × classes, which classes may be the decision."""
        count = len(self.target.labels)
        require(count > 1, "the model makes no decision")
        leads = self.models.leads([*itertools.permutations(range(count), 2)], model)
        may_lead = self._enclose(leads, points).upper >= 0
        return np.asarray(may_lead.reshape(len(points), count, -1).all(2))

    def scores(self, points: Floats, outputs: list[str | None], model: int = 0) -> Box:
        return self._enclose(self.models.scores([*map(self.target.label, outputs)], model), points)

    def is_beyond(self, points: Floats, ends: Any) -> tuple[Bools, Bools]:
        """Tell which predictions are surely outside a range, and which surely inside it."""
        low, high = self.target.limit(ends["low"], -1), self.target.limit(ends["high"], 1)
        low, high = (
            end or Box(np.array(far), np.array(far))
            for end, far in ((low, -np.inf), (high, np.inf))
        )
        y = self.scores(points, [ends["output"]])[:, 0]
        return (y.upper < low.lower) | (y.lower > high.upper), (y.lower > low.upper) & (
            y.upper < high.lower
        )

    def differ(self, points: Floats, others: Floats, model: int = 0) -> Bools:
        """Tell which pairs of predictions are surely further apart than the claim allows."""
        claim, target, both = self.claim, self.target, np.vstack([points, others])
        if claim["within"] is None:
            each = (
                [self.decisions(points), self.decisions(others, 1)]
                if model
                else np.split(self.decisions(both), 2)
            )
            return np.asarray(~(each[0] & each[1]).any(1))
        is_steady = self.statement.kind == "steady"
        outputs = [claim["output"]] if is_steady else target.labels or [None]
        old, new = (
            target.predictions(self.scores(x, outputs, k))
            for x, k in ((points, 0), (others, model))
        )
        most = allowed_move(self.statement, old).upper if is_steady else number(claim["within"], 0)
        gaps = np.maximum(new.lower - old.upper, old.lower - new.upper)
        return np.asarray((gaps > most * (1 + OWN_ERROR)).any(1))

    def are_good(self, witnesses: Floats, at: Ints) -> Bools:
        """Tell which of those `at` surely break the claim, or reach a counterfactual's goal."""
        claim, first, last = self.claim, witnesses[at, 0], witnesses[at, -1]
        match self.statement.kind:
            case "always":
                return ~self.decisions(first)[:, self.target.label(claim["class"])]
            case "range":
                return self.is_beyond(first, claim)[0]
            case "order":
                ys = self.scores(np.vstack([first, last]), [claim["output"]])[:, 0]
                old, new = (ys[: len(first)], ys[len(first) :])[:: claim["sign"]]
                return new.upper < old.lower
            case "ignores" | "agrees":
                return self.differ(first, last, self.statement.kind == "agrees")
            case "steady":
                assert self.statement.rows is not None
                rows = np.broadcast_to(self.statement.rows, witnesses[:, 0].shape)
                return self.differ(rows[at], first)
            case "nearest" if "class" in (goal := claim["goal"]):
                may_be = self.decisions(first)
                may_be_it = may_be[:, self.target.label(goal["class"])]
                return may_be_it & (may_be.sum(1) == 1) if goal["is_wanted"] is True else ~may_be_it
            case "nearest":
                return self.is_beyond(first, claim["goal"])[1]
        raise Rejected("its claim is of no known kind")


def witnesses_of(statement: Statement) -> Floats:
    """Return witnesses × runs × variables, once they are found to lie where they must."""
    kind, boxes, region = statement.kind, statement.roots, statement.region
    witnesses = statement.points("witnesses", 2 if kind in ("order", "ignores") else 1)
    if statement.is_proved and kind == "steady":  # each lets one more column vary
        require(len(boxes.lower) == 1, "only one row can have needed columns")
        is_free = np.array(
            [
                np.isin(range(len(region.domain)), region.places([name]))
                for name in statement.claim["needed"]
            ]
        )
        boxes = Box(
            *(
                np.where(is_free, getattr(statement.whole, end), getattr(boxes, end))
                for end in ("lower", "upper")
            )
        )
    else:
        require(statement.is_proved == (kind == "nearest"), "it cannot have these witnesses")
    require(len(witnesses) == len(boxes.lower), "it has the wrong number of witnesses")
    for points in witnesses.swapaxes(0, 1):
        statement.require_inside(points, boxes, "a witness")
    free, (first, last) = region.places(statement.free), witnesses.swapaxes(0, 1)[[0, -1]]
    require(not np.delete(first != last, free, 1).any(), "a pair differs in another column")
    if kind == "order":
        is_order = len(statement.free) == len(free) == 1 and statement.claim["sign"] in (1, -1)
        require(
            is_order and np.all((first[:, free] < last[:, free]) & (last[:, free] < MISSING)),
            "a pair is not in order",
        )
    if kind == "nearest" and (most := statement.claim["most_changes"]) is not None:
        require(
            np.sum((first != statement.rows)[:, : len(region.names)]) <= most,
            "it changes too many columns",
        )
    return witnesses


def good_witnesses(statement: Statement) -> tuple[Bools, bool]:
    """Tell which of a statement's witnesses are good. Also tell whether any was judged in real
    arithmetic, because it is so close to the edge that the order of a sum could decide."""
    witnesses, is_order = witnesses_of(statement), statement.kind == "order"
    is_good = np.zeros(len(witnesses), bool)
    for is_exact, is_tight in (is_order, False), (is_order, True), (True, True):
        left = np.flatnonzero(~is_good)
        is_good[left] = Judge(statement, is_exact, is_tight).are_good(witnesses, left)
        if is_good.all():
            break
    return is_good, is_exact and not is_order
