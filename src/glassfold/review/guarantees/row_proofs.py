"""Explanations of one row that come with a proof: sufficient reasons and counterfactuals."""

from dataclasses import dataclass, fields
from typing import Any, final

from glassfold.data.kinds import Data
from glassfold.errors import GlassfoldError, whole_number
from glassfold.files import PathLike
from glassfold.limits import DefaultTimeout
from glassfold.review.guarantees import counterfactual_search, sufficient
from glassfold.review.guarantees.claims import Columns
from glassfold.review.guarantees.counterfactual import Counterfactual
from glassfold.review.guarantees.counterfactual_search import Constraints, find_counterfactual
from glassfold.review.guarantees.goals import goal_of
from glassfold.review.guarantees.proof_model import ProofModel
from glassfold.review.guarantees.sufficient import SufficientReason
from glassfold.tasks.capabilities import perturbation_of
from glassfold.tasks.options import names_in
from glassfold.tasks.spaces.conditions import conditions_of
from glassfold.tasks.variation import Variation, amount
from glassfold.verification.clock import Clock

_OPTIONS = {
    "sufficient": ("within", "radius", "where", "timeout", "certificate"),
    "counterfactual": (
        *("to", "margin", "fixed", "only_up", "only_down"),
        *("max_changes", "count", "where", "timeout", "certificate"),
    ),
}


@final
@dataclass(frozen=True)
class ProofOptions:
    """The options of `explain` that ask for a proof."""

    sufficient: bool = False
    counterfactual: bool = False
    within: float | None = None
    radius: float | None = None
    to: Any = None
    margin: float | None = None
    fixed: Columns = None
    only_up: Columns = None
    only_down: Columns = None
    max_changes: int | None = None
    count: int | None = None
    where: Columns = None
    timeout: float | None = None
    certificate: PathLike | None = None

    def __post_init__(self) -> None:
        if self.sufficient and self.counterfactual:
            raise GlassfoldError("Give --sufficient or --counterfactual, not both.")
        for name in (f.name for f in fields(self)[2:] if getattr(self, f.name) is not None):
            kinds = [kind for kind, options in _OPTIONS.items() if name in options]
            if not any(getattr(self, kind) for kind in kinds):
                raise GlassfoldError(
                    f"The option {name} goes with {' or '.join(kinds)}, which you did not ask for. "
                    f"Add --{' or --'.join(kinds)}, or leave {name} out."
                )

    def _clock(self, usual: float) -> Clock:
        return Clock(DefaultTimeout(usual) if self.timeout is None else self.timeout)

    def of(
        self, model: ProofModel, data: Data, row: int, seed: int
    ) -> SufficientReason | Counterfactual:
        task = model.task
        if self.sufficient and task.name == "image":
            if self.radius is None or self.within is not None or self.where is not None:
                raise GlassfoldError(
                    "For a picture, --sufficient must have --radius AMOUNT (how far a pixel's "
                    "value may change), and must not have --within or --where."
                )
            near = perturbation_of(task, Variation.of(None, self.radius) or Variation())
            subject, clock = (
                task.subject(model.net, data),
                self._clock(sufficient.SECONDS_FOR_A_PICTURE),
            )
            return sufficient.sufficient_pixels(model.net, subject, row, near, clock, seed)
        if self.radius is not None:
            raise GlassfoldError(
                "--radius is for pictures, but this model does not read pictures. Leave it out. "
                "To limit the values that a column may take, use --where."
            )
        space = model.space(data, row)
        conditions = conditions_of(space, self.where)
        if self.sufficient:
            clock = self._clock(sufficient.SECONDS)
            return sufficient.sufficient_columns(model, space, conditions, self.within, clock, seed)
        most = None if self.max_changes is None else whole_number("max_changes", self.max_changes)
        count = whole_number("count", 1 if self.count is None else self.count)
        margin = None if self.margin is None else amount("margin", self.margin)
        fixed, only_up, only_down = map(names_in, (self.fixed, self.only_up, self.only_down))
        constraints = Constraints(fixed, only_up, only_down, conditions, most)
        goal, clock = (
            goal_of(model, space, self.to, margin),
            self._clock(counterfactual_search.SECONDS),
        )
        return find_counterfactual(model, space, goal, constraints, count, clock, seed)
