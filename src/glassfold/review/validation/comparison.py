"""Compares two models on the same rows, for `glassfold compare`."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, final

import numpy as np
import pandas as pd

from glassfold.core.term import Network
from glassfold.data.kinds import Data
from glassfold.data.notes import note
from glassfold.data.readers.cells import name_key
from glassfold.data.schema.targets import UNSEEN, Classes, Quantity
from glassfold.drawing.markup import figure
from glassfold.errors import GlassfoldError, aligned, counted
from glassfold.ndarrays import Bools, Ints
from glassfold.review.bootstrap import bootstrap_scores, middle_95
from glassfold.review.evaluation import RATES, describe_estimate, spelt, title_of
from glassfold.review.origin import Origin
from glassfold.review.scores import FEWEST_ROWS
from glassfold.review.seen import find_seen, note_chance_repeats
from glassfold.review.validation.evidence import percent
from glassfold.review.validation.slices import find_slices
from glassfold.tasks.capabilities import Tabular, protected_features_of
from glassfold.tasks.features import FeatureValues
from glassfold.tasks.outputs import Outcomes
from glassfold.tasks.protocol import Examples, Task
from glassfold.tasks.variation import amount

_USUAL_SHARE, _MOST_MOVES, _MOST_SHOWN = 0.1, 20, 5
_OF_A_CLASS = "precision", "recall", "average_precision", "cost"


class Contender(NamedTuple):
    name: str
    task: Task
    net: Network
    origin: Origin
    training_data: list[Data]


@final
@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `Model.compare`. A difference is the second model's score less the first's."""

    models: list[str]
    rows: int
    metrics: list[dict[str, float]]  # one for each model
    differences: dict[str, dict[str, Any]]  # by metric, its `difference` and that one's `interval`
    changed: float  # the share of the rows
    # Each row that changed, with what it "was", what it "becomes", and its "truth".
    changes: list[dict[str, Any]]
    slices: list[dict[str, Any]]  # where answers change most
    within: float | None = None  # by how much a quantity may move and count as the same
    seen: int = 0  # how many of the rows either model saw in training
    unseen: "Comparison | None" = None  # without those, if enough are left
    _imported: tuple[str, ...] = ()
    seen_estimate: int = 0  # about how many more were seen, which cannot be told from the rest

    @property
    def metric(self) -> str:
        return next(iter(self.differences))

    @property
    def difference(self) -> float:
        return self.differences[self.metric]["difference"]

    @property
    def interval(self) -> list[float] | None:
        """The 95% bootstrap interval of the main metric's difference, or None with too few rows."""
        return self.differences[self.metric]["interval"]

    @property
    def verdict(self) -> str:
        """A sentence that says which model is better on the main metric."""
        if self.seen_estimate:
            plain = replace(self, seen_estimate=0).verdict
            return f"{plain} {describe_estimate(self.seen_estimate, self.rows - self.seen)}"
        if self._imported:
            who = " and ".join(self._imported) + (" were" if self._imported[1:] else " was")
            plain = replace(self, _imported=()).verdict
            return f"{plain} But {who} trained elsewhere, and may have seen any of these rows."
        if self.unseen:
            return (
                f"Without the {counted(self.seen, 'row')} seen in training: {self.unseen.verdict}"
            )
        lead, on = self.difference * (1 if self.metric in RATES else -1), title_of(self.metric)
        flattered = " Rows seen in training may flatter them." * bool(self.seen)
        if not lead:
            return f"They are tied on {on}.{flattered}"
        better, worse = self.models[:: -1 if lead > 0 else 1]
        is_luck = self.interval is None or self.interval[0] <= 0 <= self.interval[1]
        luck = "which may be luck" if is_luck else "which is more than luck would explain"
        return f"{better} leads {worse} by {figure(abs(lead), 2)} on {on}, {luck}.{flattered}"

    def to_dict(self) -> dict[str, Any]:
        """Return what `glassfold compare --json` prints."""
        main = {key: getattr(self, key) for key in ("metric", "difference", "interval", "verdict")}
        public = {key: value for key, value in vars(self).items() if not key.startswith("_")}
        return public | main | {"unseen": self.unseen and self.unseen.to_dict()}

    def to_frame(self) -> pd.DataFrame:
        """Return the rows whose answers changed."""
        frame = pd.DataFrame(self.changes, columns=["row", "was", "becomes", "truth"])
        ids = pd.DataFrame([change.get("ids", {}) for change in self.changes])
        ids = ids.rename(columns=lambda name: name + " (id)" * (name in frame))
        return pd.concat([frame[["row"]], ids, frame.iloc[:, 1:]], axis=1)

    def _table(self) -> str:
        rows = [[f"{counted(self.rows, 'row')} scored", *self.models, "difference", "95% interval"]]
        for metric, gap in self.differences.items():
            difference, *ends = (
                figure(x, 3, True) for x in (gap["difference"], *(gap["interval"] or ()))
            )
            scores = (spelt(metric, each[metric]) for each in self.metrics)
            rows.append([title_of(metric), *scores, difference, " to ".join(ends)])
        return aligned(rows)

    def _describe_changes(self) -> str:
        moved = "changed" if self.within is None else f"moved by more than {figure(self.within)}"
        if not self.changes:
            return f"No answer {moved}."
        lines = [
            f"The answer {moved} for {counted(len(self.changes), 'row')} ({percent(self.changed)})."
        ]
        moves = Counter((entry["was"], entry["becomes"]) for entry in self.changes)
        if self.within is None and len(moves) <= max(_MOST_MOVES, len(self.changes) / 3):
            right = Counter(
                (c["was"], c["becomes"]) for c in self.changes if c["becomes"] == c["truth"]
            )
            table = [
                [f"  {move[0]} → {move[1]}", f"{count:,}", f"{right[move]:,}"]
                for move, count in moves.most_common(_MOST_SHOWN)
            ]
            lines.append(aligned([["", "rows", "now right"], *table]))
        lines += [
            f"It did for {percent(entry['changed'])} of the {counted(entry['rows'], 'row')} where "
            f"{entry['where']}."
            for entry in self.slices[:_MOST_SHOWN]
        ]
        return "\n".join(lines)

    def __repr__(self) -> str:
        parts = [self._table()]
        if self.seen:
            rest = "Without them:" if self.unseen else "Too few others are left to score."
            parts.append(f"One model or both saw {self.seen:,} of these rows in training. {rest}")
        return "\n\n".join(
            [
                *parts,
                *([self.unseen._table()] if self.unseen else []),
                self._describe_changes(),
                self.verdict,
            ]
        )


class _Scored(NamedTuple):
    task: Task
    examples: Examples
    answers: Any

    def at(self, rows: Ints) -> "_Scored":
        return _Scored(self.task, self.examples.at(rows), self.answers.take(rows, axis=0))


def compare(
    both: list[Contender], data: Data, reads: list[Data], within: float | None
) -> Comparison:
    """Compare two models on the rows that both can score.

    `reads` holds `data` twice, as read by the first model and by the second.
    """
    first, second = (one.task for one in both)
    if within is not None and not isinstance(first.target, Quantity):
        raise GlassfoldError(
            "`within` was given, but it applies only to models that predict a number, and these "
            "do not. Leave it out."
        )
    if isinstance(first.target, Quantity):
        within = _USUAL_SHARE * first.target.scale if within is None else amount("within", within)
    whole = each = [one.task.examples(read) for one, read in zip(both, reads, strict=True)]
    _, *places = np.intersect1d(each[0].keys, each[1].keys, return_indices=True)
    order = np.argsort(places[0])
    if (lone := max(len(one.keys) for one in each) - len(order)) and not len(order):
        raise GlassfoldError(
            "No row can be scored by both models. Give data with rows that each of them can "
            "evaluate."
        )
    if lone:
        note(f"Left out {counted(lone, 'row')} that only one of the models can score.")
    each = [one.at(rows[order]) for one, rows in zip(each, places, strict=True)]
    weights = next((one.weights for one in each if one.weights is not None), None)
    mine, theirs = (np.zeros(0) if one.weights is None else one.weights for one in each)
    if not np.array_equal(mine, theirs):
        whose = both[each[0].weights is None].name
        note(f"The models weigh rows differently, so both were scored with the weights of {whose}.")
    scored = [
        _Scored(one.task, replace(rows, weights=weights), one.task.answers(one.net, rows))
        for one, rows in zip(both, each, strict=True)
    ]
    seen = [
        find_seen(model.origin, model.task, rows, data, model.training_data).at(kept[order])
        for model, rows, kept in zip(both, whole, places, strict=True)
    ]
    is_seen = seen[0].rows | seen[1].rows
    note_chance_repeats((seen[0].by_chance | seen[1].by_chance) & ~is_seen)
    estimate = min(max(seen[0].estimate, seen[1].estimate), int(np.sum(~is_seen)))
    features = {
        feature.name: feature
        for (task, rows, _), read in zip(scored, reads, strict=True)
        for feature in task.features(rows, read) + protected_features_of(task, rows, read)
        if not task.steps_ahead  # neighbouring rows go together, so chance cannot be ruled out
    }
    names, ids = [one.name for one in both], dict[str, list[Any]]()
    for task, rows, read in zip((first, second), each, reads, strict=True):
        ids |= task.id_columns(rows, read) if isinstance(task, Tabular) else {}
    comparison = replace(
        _build_comparison(names, scored, [*features.values()], within, ids),
        seen=int(is_seen.sum()),
        seen_estimate=estimate,
    )
    comparison = replace(
        comparison, _imported=tuple(one.name for one in both if one.origin.imported)
    )
    if not comparison.seen or len(new := np.flatnonzero(~is_seen)) < FEWEST_ROWS:
        return comparison
    ids = {name: [one[i] for i in new] for name, one in ids.items()}
    rest = [one.at(new) for one in scored], [one.at(new) for one in features.values()]
    return replace(comparison, unseen=_build_comparison(names, *rest, within, ids))


def check_alike(first: Task, second: Task) -> None:
    def kind(task: Task) -> object:
        target = task.target
        rows = task.reads_tables and not task.steps_ahead
        return rows or task.name, type(target), name_key(getattr(target, "name", ""))

    is_alike = kind(first) == kind(second)
    if is_alike and isinstance(first.target, Classes):
        numbers = [*map(first.target.label_lookup(), second.target.labels)]
        is_alike = first.target.outputs == len(numbers) and UNSEEN not in numbers
    if not is_alike:
        kinds = (f"a {task.name} model of {task.target.describe()}" for task in (first, second))
        raise GlassfoldError(
            "These models cannot be compared: one is {}; the other is {}.".format(*kinds)
        )


def _build_comparison(
    names: list[str],
    scored: list[_Scored],
    features: list[FeatureValues],
    within: float | None,
    ids: dict[str, list[Any]],
) -> Comparison:
    count = len(scored[0].examples.keys)
    metrics = [task.score(answers, rows.ys, weights=rows.weights) for task, rows, answers in scored]
    # Both get the same resamples, which pairs them.
    draws = [
        bootstrap_scores(task, {"": answers}, rows) if count >= FEWEST_ROWS else None
        for task, rows, answers in scored
    ]
    differences = {
        metric: {
            "difference": metrics[1][metric] - score,
            "interval": draws[0]
            and draws[1]
            and [*middle_95(draws[1]["", metric] - draws[0]["", metric])],
        }
        for metric, score in metrics[0].items()
        if metric in metrics[1] and (metric not in _OF_A_CLASS or _share_a_positive(scored))
    }
    was, becomes = (task.outcomes(answers, rows) for task, rows, answers in scored)
    before, after, truths, is_changed = _decoded_answers(scored[0].task, was, becomes, within)
    keys, dated = scored[0].examples.keys.tolist(), was.series
    if dated is not None:
        keys = [*map(dated.spelt, range(count))]
    changes = [
        {"row": keys[i], "was": before[i], "becomes": after[i], "truth": truths[i]}
        | ({"ids": {name: one[i] for name, one in ids.items()}} if ids else {})
        for i in np.flatnonzero(is_changed).tolist()
    ]
    where = [
        {"columns": one.columns, "where": one.where, "rows": one.rows, "changed": one.inside.value}
        for one in find_slices(features, is_changed)
    ]
    return Comparison(
        names, count, metrics, differences, float(is_changed.mean()), changes, where, within
    )


def _share_a_positive(scored: list[_Scored]) -> bool:
    first, second = (one.task.target for one in scored)
    return first.label_lookup()(second.labels[second.positive_class]) == first.positive_class


def _decoded_answers(
    task: Task, was: Outcomes, becomes: Outcomes, within: float | None
) -> tuple[Any, Any, Any, Bools]:
    """Return both models' predictions, the true values, and a mask of where the models differ."""
    if was.numbers is not None and becomes.numbers is not None:
        (old, right), (new, _) = was.numbers, becomes.numbers
        return old.tolist(), new.tolist(), right.tolist(), np.abs(new - old) > (within or 0)
    before, after, truths = was.guesses, becomes.guesses, was.truths
    if was.classes is not None and becomes.classes is not None:
        labels = np.array([*task.target.values(), None], object)
        ours = np.array([*map(task.target.label_lookup(), becomes.classes[0])])
        each = was.classes[3], ours[becomes.classes[3]], was.classes[2]
        before, after, truths = (labels[classes].tolist() for classes in each)
    return before, after, truths, np.array([a != b for a, b in zip(before, after, strict=True)])
