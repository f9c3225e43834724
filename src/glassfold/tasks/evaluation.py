"""A network's scores beside those of its baselines."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, final

from glassfold.core.term import Network
from glassfold.errors import aligned, counted, in_prose
from glassfold.tasks.base import Examples, Task

NETWORK = "network"

RATES = {"accuracy": "accuracy", "auc": "AUC", "bleu": "BLEU"}  # for the rest, less is better


@final
@dataclass(frozen=True, repr=False)
class Evaluation:
    task: str
    rows: int
    metrics: dict[str, float]
    baselines: dict[str, dict[str, float]]

    @property
    def verdict(self) -> str:
        """In plain words, whether the network beats its baselines."""
        main, *others = self.metrics
        if lost := self._rivals(main, lambda lead: lead < 0):
            return f"The network loses to {lost} on {title_of(main)}."
        if tied := self._rivals(main, lambda lead: lead == 0):
            return f"The network does no better than {tied} on {title_of(main)}."
        verdict = f"The network beats every baseline on {title_of(main)}"
        for metric in others:
            if lost := self._rivals(metric, lambda lead: lead < 0):
                return f"{verdict}, but loses to {lost} on {title_of(metric)}."
        return verdict + "."

    def to_dict(self) -> dict[str, Any]:
        """What `glassfold evaluate --json` prints."""
        return {**asdict(self), "verdict": self.verdict}

    def _rivals(self, metric: str, is_meant: Any) -> str:
        sign = 1 if metric in RATES else -1
        names = [
            name.replace("_", " ")
            for name, scores in self.baselines.items()
            if is_meant(sign * (self.metrics[metric] - scores[metric]))
        ]
        return f"the {in_prose(names)} baseline{'s' * (len(names) > 1)}" if names else ""

    def __repr__(self) -> str:
        rows = [[f"{counted(self.rows, 'row')} scored", *map(title_of, self.metrics)]]
        for name, scores in {NETWORK: self.metrics, **self.baselines}.items():
            label = name if name == NETWORK else f"{name.replace('_', ' ')} baseline"
            rows.append([label, *(spelt(metric, scores[metric]) for metric in self.metrics)])
        return f"{aligned(rows)}\n\n{self.verdict}"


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


def measured(task: Task, answers: Mapping[str, Any], ys: Any) -> Evaluation:
    scores = {name: task.measure(own, ys) for name, own in answers.items()}
    return Evaluation(task.name, len(ys), scores.pop(NETWORK), scores)


def evaluate(
    task: Task, net: Network, baselines: Mapping[str, Network], examples: Examples
) -> Evaluation:
    return measured(task, all_answers(task, net, baselines, examples), examples.ys)
