"""A network's scores beside those of its baselines."""

from dataclasses import asdict, dataclass
from typing import Any, final

from glassfold.errors import counted

_RATES = {"accuracy": "accuracy", "auc": "AUC", "bleu": "BLEU"}  # for the rest, less is better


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
            return f"The network loses to {lost} on {_title(main)}."
        if tied := self._rivals(main, lambda lead: lead == 0):
            return f"The network does no better than {tied} on {_title(main)}."
        verdict = f"The network beats every baseline on {_title(main)}"
        for metric in others:
            if lost := self._rivals(metric, lambda lead: lead < 0):
                return f"{verdict}, but loses to {lost} on {_title(metric)}."
        return verdict + "."

    def to_dict(self) -> dict[str, Any]:
        """What `glassfold evaluate --json` prints."""
        return {**asdict(self), "verdict": self.verdict}

    def _rivals(self, metric: str, is_meant: Any) -> str:
        sign = 1 if metric in _RATES else -1
        names = [
            name.replace("_", " ")
            for name, scores in self.baselines.items()
            if is_meant(sign * (self.metrics[metric] - scores[metric]))
        ]
        return f"the {' and '.join(names)} baseline{'s' * (len(names) > 1)}" if names else ""

    def __repr__(self) -> str:
        rows = [[f"{counted(self.rows, 'row')} scored", *map(_title, self.metrics)]]
        for name, scores in {"network": self.metrics, **self.baselines}.items():
            label = name if name == "network" else f"{name.replace('_', ' ')} baseline"
            rows.append([label, *(_figure(metric, scores[metric]) for metric in self.metrics)])
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]
        return "\n".join([*lines, "", self.verdict])


def _title(metric: str) -> str:
    return _RATES.get(metric, metric.replace("_", " ") if "_" in metric else metric.upper())


def _figure(metric: str, value: float) -> str:
    if metric in _RATES or metric.endswith("_error"):
        return f"{value:.4f}"
    return f"{value:,.0f}" if value >= 1000 else f"{value:#.4g}"
