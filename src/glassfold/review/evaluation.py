"""A network's scores beside those of its baselines."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, final

from glassfold.core.term import Network
from glassfold.drawing.markup import figure
from glassfold.errors import aligned, counted, in_prose
from glassfold.tasks.protocol import Examples, Task

NETWORK = "network"

RATES = {"accuracy": "accuracy", "auc": "AUC", "bleu": "BLEU"}  # for the rest, less is better


@final
@dataclass(frozen=True, repr=False)
class Evaluation:
    task: str
    rows: int
    metrics: dict[str, float]
    baselines: dict[str, dict[str, float]]
    within_luck: tuple[str, ...] = ()  # the baselines whose gap, on the main metric, may be luck
    steps_ahead: int | None = None  # of a forecast
    seen: int = 0  # how many of the rows were seen in training
    unseen: "Evaluation | None" = None  # without those rows, if enough are left

    @staticmethod
    def _of(saved: Mapping[str, Any], task: Task) -> "Evaluation":
        """From what `dataclasses.asdict` gave."""
        return replace(
            Evaluation(**saved),
            within_luck=tuple(saved.get("within_luck", ())),
            steps_ahead=task.steps_ahead,
            unseen=saved.get("unseen") and Evaluation._of(saved["unseen"], task),
        )

    @property
    def verdict(self) -> str:
        """In plain words, whether the network beats its baselines."""
        if self.unseen:
            without = f"Without the {counted(self.seen, 'row')} seen in training, the"
            return without + self.unseen.verdict.removeprefix("The")
        flattered = " Rows seen in training may flatter it." * bool(self.seen)
        return f"The network {self._standing()}.{flattered}"

    def _standing(self) -> str:
        main, *others = self.metrics
        leads, on = self._leads(main), f"on {title_of(main)}"
        if lost := [name for name in leads if leads[name] < 0]:
            is_luck = set(lost) <= set(self.within_luck)
            return f"loses to {_named(lost)} {on}" + ", which may be luck" * is_luck
        if tied := [name for name in leads if leads[name] == 0]:
            return f"does no better than {_named(tied)} {on}"
        standing, joint = f"beats every baseline {on}", "but"
        if self.within_luck:
            rival = min(self.within_luck, key=leads.__getitem__)
            lead, joint = figure(leads[rival], 2), "and"
            standing = f"leads {_named([rival])} by {lead} {on}, which may be luck"
        for metric in others:
            if lost := [name for name, lead in self._leads(metric).items() if lead < 0]:
                return f"{standing}, {joint} loses to {_named(lost)} on {title_of(metric)}"
        return standing

    def _leads(self, metric: str) -> dict[str, float]:
        sign, own = 1 if metric in RATES else -1, self.metrics[metric]
        return {name: sign * (own - scores[metric]) for name, scores in self.baselines.items()}

    def to_dict(self) -> dict[str, Any]:
        """What `glassfold evaluate --json` prints. A key that does not apply is left out."""
        found = asdict(self) | {"within_luck": list(self.within_luck), "verdict": self.verdict}
        found["unseen"] = self.unseen and self.unseen.to_dict()
        return {key: value for key, value in found.items() if value}

    def _table(self) -> str:
        ahead = f", {counted(self.steps_ahead, 'step')} ahead" if self.steps_ahead else ""
        rows = [[f"{counted(self.rows, 'row')} scored{ahead}", *map(title_of, self.metrics)]]
        for name, scores in {NETWORK: self.metrics, **self.baselines}.items():
            label = name if name == NETWORK else f"{name.replace('_', ' ')} baseline"
            rows.append([label, *(spelt(metric, scores[metric]) for metric in self.metrics)])
        return aligned(rows)

    def __repr__(self) -> str:
        parts = [self._table()]
        if self.seen:
            rest = "Without them:" if self.unseen else "Too few others are left to score."
            parts.append(f"The model saw {self.seen:,} of these rows in training. {rest}")
        if self.unseen:
            parts.append(self.unseen._table())
        return "\n\n".join([*parts, self.verdict])


def _named(baselines: list[str]) -> str:
    return f"the {in_prose(baselines).replace('_', ' ')} baseline{'s' * (len(baselines) > 1)}"


def title_of(metric: str) -> str:
    return RATES.get(metric, metric.replace("_", " ") if "_" in metric else metric.upper())


def spelt(metric: str, value: float) -> str:
    if metric in RATES or metric.endswith("_error"):
        return f"{value:.4f}"
    return f"{value:,.0f}" if value >= 1000 else f"{value:#.4g}"


def all_answers(
    task: Task, net: Network, baselines: Mapping[str, Network], examples: Examples
) -> dict[str, Any]:
    rivals = {name: task.answers(baseline, examples) for name, baseline in baselines.items()}
    return {NETWORK: task.answers(net, examples), **task.other_baselines(examples), **rivals}
