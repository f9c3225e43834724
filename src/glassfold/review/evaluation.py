"""A network's scores beside those of its baselines."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, final

import numpy as np

from glassfold.core.term import Network
from glassfold.data.streaming import map_in_threads
from glassfold.drawing.markup import figure
from glassfold.errors import aligned, counted, in_prose
from glassfold.progress import long_work
from glassfold.tasks.capabilities import Tabular
from glassfold.tasks.protocol import Examples, Task

_ROWS_AT_ONCE = 2**13  # of a large table, in one thread
NETWORK = "network"
_STEPS_SHOWN = 6
_OF_HORIZON = ("mase", "rmse", "smape")  # in a verdict, the main one first

# The metrics for which more is better.
RATES = {"accuracy", "auc", "gini", "ks", "bleu", "average_precision", "precision", "recall", "r2"}
RATES |= {"f1", "exact_match", "rank_correlation", "correlation"}
RATES |= {"entity_precision", "entity_recall", "word_accuracy"}
_TITLES = {"brier": "Brier score", "gini": "Gini", "r2": "R²", "smape": "sMAPE"} | {
    m: m.upper() for m in ("auc", "ks", "bleu", "rmse", "mae", "mase", "f1")
}
# A rule that ignores its input is well calibrated, and can have full recall. The others here repeat
# what another metric says.
_NOT_IN_VERDICT = {"calibration_error", "precision", "recall"}
_NOT_IN_VERDICT |= {"average_precision", "brier", "gini", "ks", "r2"}


@final
@dataclass(frozen=True, repr=False)
class Evaluation:
    """The result of `Model.evaluate`: the network's metrics, and those of its baselines."""

    task: str
    rows: int
    metrics: dict[str, float]
    baselines: dict[str, dict[str, float]]
    within_luck: tuple[str, ...] = ()  # the baselines whose gap, on the main metric, may be luck
    steps_ahead: int | None = None  # of a forecast
    seen: int = 0  # how many of the rows were seen in training
    unseen: "Evaluation | None" = None  # without those rows, if enough are left
    # `folds`; the mean `metrics` and `baselines`; and as `spread`, the deviation of each metric.
    cross_validation: dict[str, Any] | None = None
    is_imported: bool = False  # then rows that were `seen` are those that the baselines learnt from
    horizon_metrics: dict[str, float] | None = None  # of a forecast, over all its steps
    # Those scores' `horizon`, `origins`, `series`, `baselines`, `steps` and `worst_series`.
    backtest: dict[str, Any] | None = None
    seen_estimate: int = 0  # about how many more rows were seen, which cannot be told from the rest
    has_trees: bool = False  # then it is not called a network

    @staticmethod
    def _of(saved: Mapping[str, Any], task: Task) -> "Evaluation":
        """Rebuild an evaluation from what `dataclasses.asdict` gave."""
        return replace(
            Evaluation(**saved),
            within_luck=tuple(saved.get("within_luck", ())),
            steps_ahead=task.steps_ahead,
            unseen=saved.get("unseen") and Evaluation._of(saved["unseen"], task),
        )

    @property
    def _name(self) -> str:
        return "model" if self.has_trees else NETWORK

    @property
    def _learner(self) -> str:
        return "The baselines" if self.is_imported else "The model"

    @property
    def verdict(self) -> str:
        """A sentence that says whether the network beats its baselines."""
        if self.seen_estimate:
            plain = replace(self, seen_estimate=0).verdict
            return f"{plain} {describe_estimate(self.seen_estimate, self.rows - self.seen)}"
        if not self.baselines:
            return "There are no baselines to compare with, since it was imported without data."
        if self.is_imported:
            plain = replace(self, is_imported=False).verdict
            return f"{plain} It was trained elsewhere, so it may have seen any of these rows."
        if self.unseen:
            without = f"Without the {counted(self.seen, 'row')} seen in training, the"
            return without + self.unseen.verdict.removeprefix("The")
        flattered = " Rows seen in training may flatter it." * bool(self.seen)
        standing = self._standing()
        standing += self._beside_boosting(standing)
        return f"The {self._name} {standing}.{self._horizon}{flattered}"

    @property
    def _horizon(self) -> str:
        if not self.horizon_metrics or not self.backtest or self.backtest["horizon"] == 1:
            return ""
        rivals = self.backtest["baselines"]
        metrics = {m: self.horizon_metrics[m] for m in _OF_HORIZON if m in self.horizon_metrics}
        standing = Evaluation(self.task, self.rows, metrics, rivals)._standing()
        return f" That is one step ahead. Over {self._steps_scored}, it {standing}."

    @property
    def _steps_scored(self) -> str:
        backtest: Any = self.backtest
        scored, horizon = len(backtest["steps"]), backtest["horizon"]
        return (
            f"all {horizon:,} steps"
            if scored == horizon
            else f"{scored:,} of the {horizon:,} steps"
        )

    def _backtest_tables(self) -> list[str]:
        if not self.horizon_metrics or not self.backtest or self.backtest["horizon"] == 1:
            return []
        backtest, steps = self.backtest, self.backtest["steps"]
        title = f"{counted(backtest['origins'], 'forecast')}, {self._steps_scored}"
        some = np.unique(np.geomspace(1, len(steps), _STEPS_SHOWN).round().astype(int)) - 1
        worst = (
            {each["series"]: each for each in backtest["worst_series"]}
            if backtest["series"] > 1
            else {}
        )
        tables = {
            title: {NETWORK: self.horizon_metrics} | _as_baselines(backtest["baselines"]),
            "steps ahead": {f"{steps[i]['step']:,}": steps[i] for i in some},
            f"the worst of {backtest['series']:,} series": worst,
        }
        metrics = list(self.horizon_metrics)
        return [aligned(_rows(heading, metrics, rows)) for heading, rows in tables.items() if rows]

    def _beside_boosting(self, standing: str) -> str:
        """Return the verdict's clause on how the network compares with gradient boosting.

        It is empty if there is no such baseline, or if the verdict so far, `standing`, names it.
        """
        main = next(iter(self.metrics))
        if "boosting" not in self.baselines or "boosting" in standing:
            return ""
        if standing.endswith(f"every baseline on {title_of(main)}"):
            return ", boosting included"
        lead = self._leads(main)["boosting"]
        how = (
            f"leads {_named(['boosting'])} by {figure(lead, 2)}"
            if lead
            else "is level with boosting"
        )
        luck = ", which may be luck" * (lead > 0 and "boosting" in self.within_luck)
        return f"; it {how} on {title_of(main)}{luck}"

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
        for metric in (metric for metric in others if metric not in _NOT_IN_VERDICT):
            if lost := [name for name, lead in self._leads(metric).items() if lead < 0]:
                return f"{standing}, {joint} loses to {_named(lost)} on {title_of(metric)}"
        return standing

    def _leads(self, metric: str) -> dict[str, float]:
        sign, score = 1 if metric in RATES else -1, self.metrics[metric]
        rivals = {name: scores[metric] for name, scores in self.baselines.items()}
        # Equal scores may have been summed in different orders.
        return {
            name: sign * (score - its) * (not math.isclose(score, its))
            for name, its in rivals.items()
        }

    def to_dict(self) -> dict[str, Any]:
        """Return what `glassfold evaluate --json` prints, without keys that do not apply."""
        result = asdict(self) | {"within_luck": list(self.within_luck), "verdict": self.verdict}
        result["unseen"] = self.unseen and self.unseen.to_dict()
        return {key: value for key, value in result.items() if value}

    def _table(self) -> str:
        ahead = f", {counted(self.steps_ahead, 'step')} ahead" if self.steps_ahead else ""
        title = f"{counted(self.rows, 'row')} scored{ahead}"
        return _table(title, {self._name: self.metrics}, self.baselines)

    def __repr__(self) -> str:
        if not self.rows:
            return "It was imported without data, and has not been scored."
        parts = [self._table()]
        if self.seen:
            rest = "Without them:" if self.unseen else "Too few others are left to score."
            parts.append(f"{self._learner} saw {self.seen:,} of these rows in training. {rest}")
        if self.unseen:
            parts.append(self.unseen._table())
        parts += (self.unseen or self)._backtest_tables()
        if self.cross_validation:
            each = self.cross_validation
            scores = {self._name: each["metrics"], "± deviation": each["spread"]}
            parts.append(_table(f"mean of {each['folds']} folds", scores, each["baselines"]))
        return "\n\n".join([*parts, self.verdict])


def describe_estimate(seen: int, rows: int) -> str:
    return (
        f"About {seen:,} of the {counted(rows, 'row')} seem to have been seen in training, which "
        "would flatter the scores. To set them apart, name the training file with --training-data."
    )


def _table(
    title: str,
    scores: Mapping[str, Mapping[str, float]],
    baselines: Mapping[str, Mapping[str, float]],
) -> str:
    """Format scores as a text table with a row for each model, transposed if over four metrics."""
    is_wide = len(metrics := list(next(iter(scores.values())))) > 4
    rows = _rows(title, metrics, {**scores, **_as_baselines(baselines)})
    return aligned([*map(list, zip(*rows, strict=True))] if is_wide else rows)


def _as_baselines(scores: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{name.replace('_', ' ')} baseline": each for name, each in scores.items()}


def _rows(title: str, metrics: list[str], scores: Mapping[str, Any]) -> list[list[str]]:
    return [[title, *map(title_of, metrics)]] + [
        [name, *(spelt(metric, row[metric]) if metric in row else "" for metric in metrics)]
        for name, row in scores.items()
    ]


def _named(baselines: list[str]) -> str:
    return f"the {in_prose(baselines).replace('_', ' ')} baseline{'s' * (len(baselines) > 1)}"


def title_of(metric: str) -> str:
    return _TITLES.get(metric, metric.replace("_", " "))


def spelt(metric: str, value: float) -> str:
    if metric in (*RATES, "log_loss", "brier", "coverage") or metric.endswith("_error"):
        return f"{value:.4f}"
    return f"{value:,.0f}" if value >= 1000 else f"{value:#.4g}"


def all_answers(
    task: Task, net: Network, baselines: Mapping[str, Network], examples: Examples
) -> dict[str, Any]:
    def of(some: Examples) -> dict[str, Any]:
        rivals = {name: task.answers(baseline, some) for name, baseline in baselines.items()}
        return {NETWORK: task.answers(net, some), **rivals, **task.other_baseline_answers(some)}

    if not isinstance(task, Tabular) or (count := len(examples.keys) // _ROWS_AT_ONCE) < 2:
        return of(examples)
    parts, results = np.array_split(np.arange(len(examples.keys)), count), []
    with long_work() as show:
        for done, result in enumerate(map_in_threads(of, map(examples.at, parts)), 1):
            show(done, count, "scoring the rows")
            results.append(result)
    return {name: np.concatenate([part[name] for part in results]) for name in results[0]}


def answers_of(task: Task, net: Network, examples: Examples) -> Any:
    """Return `task.answers`, for a large table from several threads."""
    if not isinstance(task, Tabular):
        return task.answers(net, examples)
    return all_answers(task, net, {}, examples)[NETWORK]
