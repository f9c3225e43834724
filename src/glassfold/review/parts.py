"""Holds what a review needs of a model: its task, network, baselines and training record."""

from collections.abc import Mapping
from typing import NamedTuple

from glassfold.core.term import Network
from glassfold.data.kinds import Data
from glassfold.data.notes import warn
from glassfold.errors import GlassfoldError, counted
from glassfold.review.origin import Origin
from glassfold.tasks.capabilities import Forecasts, Perturbable, perturbation_of
from glassfold.tasks.policy import NO_POLICY, Policy
from glassfold.tasks.protocol import Task
from glassfold.tasks.subject import Subject
from glassfold.tasks.variation import Perturbation, Variation


class ModelParts(NamedTuple):
    task: Task
    net: Network
    baselines: Mapping[str, Network]
    origin: Origin
    trained_for: Variation | None  # the variation over which it was trained to be provable
    policy: Policy = NO_POLICY

    def subject(self, data: Data) -> Subject:
        return self.task.subject(self.net, data)

    def default_variation(self) -> Variation | None:
        return self.task.default_variation() if isinstance(self.task, Perturbable) else None

    def perturbation(self, variation: Variation | None) -> Perturbation:
        """Convert the user's `vary` and `radius` into a perturbation of the network's input.

        If the user gave neither (`variation` is None), use those that the model was trained with.
        """
        if (variation := variation or self.trained_for) is None and self.default_variation():
            raise GlassfoldError(
                "The proof needs to know how the rows' inputs may change. Say what may vary, with "
                "--vary COLUMN=AMOUNT, --vary COLUMN=any or --radius AMOUNT."
            )
        return perturbation_of(self.task, variation or Variation())

    def steps(self, step: int | None, data: Data | None, row: int | None) -> list[int]:
        """Return which steps ahead of a forecast to explain or verify, or [1] for other models."""
        if step is None and not isinstance(self.task, Forecasts):
            return [1]
        return Forecasts.require(self.task, "The option step").steps_to_review(step, data, row)

    def at_step(self, step: int, future_only: bool = False) -> "ModelParts":
        """Narrow a forecast to one step of its horizon. Any other model stays as it is."""
        if not isinstance(self.task, Forecasts):
            return self
        task, net = self.task.at_step(self.net, step, future_only)
        return self._replace(task=task, net=net)

    def at_first_step(self, step: int | None, data: Data, row: int | None) -> "ModelParts":
        """Narrow a forecast model to the nearest step ahead that the chosen rows need.

        Warn if some rows lie further ahead, since those are left out.
        """
        first, *later = self.steps(step, data, row)
        if later:
            warn(
                f"Rows that lie more than {counted(first, 'step')} ahead are left out, since one "
                "step of a forecast is explained at a time. Choose another with --step."
            )
        return self.at_step(first)
