"""Compares two models on the same rows, for `glassfold compare`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from glassfold.core.term import Network
from glassfold.data.kinds import Data
from glassfold.data.notes import note
from glassfold.data.readers.cells import name_key
from glassfold.data.schema.targets import UNSEEN, Classes, Quantity, labelled_rows
from glassfold.errors import GlassfoldError, counted
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.review.bootstrap import bootstrap_scores, middle_95
from glassfold.review.evaluation import answers_of, spelt, title_of
from glassfold.review.origin import Origin
from glassfold.review.scores import FEWEST_ROWS
from glassfold.review.seen import Seen, find_seen, note_chance_repeats
from glassfold.review.validation.comparison import Comparison
from glassfold.review.validation.decision_rates import changes_between, rate_findings
from glassfold.review.validation.evidence import Finding, as_dicts
from glassfold.review.validation.score_changes import grade_loss
from glassfold.review.validation.score_column import ColumnScorer, read_scores
from glassfold.review.validation.slices import find_slices
from glassfold.tasks.capabilities import Tabular, protected_features_of
from glassfold.tasks.features import FeatureValues
from glassfold.tasks.outputs import Outcomes
from glassfold.tasks.protocol import Examples, Task
from glassfold.tasks.rows import rows_of
from glassfold.tasks.variation import amount

_USUAL_SHARE = 0.1
_OF_A_CLASS = "precision", "recall", "average_precision", "cost"


class Contender(NamedTuple):
    name: str
    task: Task
    net: Network
    origin: Origin
    training_data: list[Data]


class _Scored(NamedTuple):
    task: Task | ColumnScorer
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
    within = _resolve_within(both[0].task, within)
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
        _Scored(one.task, replace(rows, weights=weights), answers_of(one.task, one.net, rows))
        for one, rows in zip(both, each, strict=True)
    ]
    seen = [
        find_seen(model.origin, model.task, rows, data, model.training_data).at(kept[order])
        for model, rows, kept in zip(both, whole, places, strict=True)
    ]
    described = [*zip((one.task for one in both), each, reads, strict=True)]
    comparison = _with_unseen([one.name for one in both], scored, described, seen, within)
    return replace(comparison, _imported=tuple(one.name for one in both if one.origin.imported))


def compare_with_column(
    model: Contender, column: str, stated: str | None, data: Data, within: float | None
) -> Comparison:
    """Compare a model with another that is known only by its scores, in a column of `data`."""
    task, target = model.task, model.task.target
    if not task.reads_tables or task.steps_ahead or not isinstance(target, Classes | Quantity):
        raise GlassfoldError(
            "A column of scores can be compared only with a model that predicts each row of a "
            f"table, and this is a {task.name} model. Give the other model's file."
        )
    within, read = _resolve_within(task, within), task.read(data)
    cells = rows_of(whole := task.examples(read), read).column(column)
    if name_key(cells.name) == name_key(target.name):
        raise GlassfoldError(f"{cells.name!r} is the target itself. Name the column of scores.")
    try:
        kept = labelled_rows(cells, True, getattr(target, "labels", ()))
    except GlassfoldError:
        raise GlassfoldError(f"No labelled row has a score in {cells.name!r}.") from None
    rows = whole.at(kept)
    ours = answers_of(task, model.net, rows)
    scorer, theirs, assumed = read_scores(cells.at(kept), stated, target, rows.ys, ours)
    scored = [_Scored(ColumnScorer(target), rows, ours), _Scored(scorer, rows, theirs)]
    seen = find_seen(model.origin, task, whole, data, model.training_data).at(kept)
    names = [model.name, cells.name]
    comparison = _with_unseen(names, scored, [(task, rows, read)], [seen], within)
    if any(name_key(name) == name_key(cells.name) for name, _ in task.describe_inputs()):
        assumed.append("It is also an input of the model, so this shows what the model adds to it.")
    imported = tuple(names[not model.origin.imported :])
    return replace(comparison, assumed=tuple(assumed), _imported=imported)


def _resolve_within(task: Task, within: float | None) -> float | None:
    if isinstance(task.target, Quantity):
        return _USUAL_SHARE * task.target.scale if within is None else amount("within", within)
    if within is not None:
        raise GlassfoldError(
            "`within` was given, but it applies only to models that predict a number, and these "
            "do not. Leave it out."
        )
    return None


def _with_unseen(
    names: list[str],
    scored: list[_Scored],
    described: list[tuple[Task, Examples, Data]],
    seen: list[Seen],
    within: float | None,
) -> Comparison:
    """Compare on all the rows, and again without those seen in training. Each of `described` gives
    columns by which to name and group the rows."""
    is_seen = np.any([one.rows for one in seen], 0)
    by_chance = np.any([one.by_chance for one in seen], 0) & ~is_seen
    note_chance_repeats(int(by_chance.sum()), len(is_seen))
    features, ids = dict[str, FeatureValues](), dict[str, list[Any]]()
    for task, rows, read in described:
        ids |= task.id_columns(rows, read) if isinstance(task, Tabular) else {}
        each = task.features(rows, read) + protected_features_of(task, rows, read)
        if not task.steps_ahead:  # neighbouring rows go together, so chance cannot be ruled out
            features |= {feature.name: feature for feature in each}
    comparison = replace(
        _build_comparison(names, scored, [*features.values()], within, ids),
        seen=int(is_seen.sum()),
        seen_estimate=min(max(one.estimate for one in seen), int(np.sum(~is_seen))),
    )
    if not comparison.differences:
        raise GlassfoldError(
            "No order can be judged on these rows, since they all have one label or one score."
        )
    if not comparison.seen or len(new := np.flatnonzero(~is_seen)) < FEWEST_ROWS:
        return comparison
    ids = {name: [one[i] for i in new] for name, one in ids.items()}
    rest = [one.at(new) for one in scored], [one.at(new) for one in features.values()]
    unseen = _build_comparison(names, *rest, within, ids)
    if not unseen.differences:
        return comparison
    return replace(comparison, unseen=unseen, findings=unseen.findings)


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
        bootstrap_scores(task, {"": answers}, rows, known={"": whole})
        if count >= FEWEST_ROWS
        else None
        for (task, rows, answers), whole in zip(scored, metrics, strict=True)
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
    before, after, truths, is_changed = _decoded_answers(
        scored[0].task.target, was, becomes, within
    )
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
    findings = _rate_findings(names, scored, was, becomes)
    if draws[0] and draws[1]:
        paired = {metric: draws[1]["", metric] - draws[0]["", metric] for metric in differences}
        findings = _score_findings(names, scored, metrics, paired) + findings
    comparison = Comparison(
        names, count, metrics, differences, float(is_changed.mean()), changes, where, within
    )
    return replace(comparison, findings=as_dicts(findings))


def _old_and_new(scored: list[_Scored]) -> tuple[int, int]:
    """Return the places of the model in use and of its challenger, which the findings are about.

    The challenger is the second, unless that is only a column of scores.
    """
    return (1, 0) if isinstance(scored[1].task, ColumnScorer) else (0, 1)


def _score_findings(
    names: list[str],
    scored: list[_Scored],
    metrics: list[dict[str, float]],
    paired: Mapping[str, Floats],
) -> list[Finding]:
    """Return findings if the challenger is worse on the main metric, or at the same costs."""
    (old, new), findings = _old_and_new(scored), []
    has_same_costs = len({getattr(one.task.target, "costs", None) for one in scored}) == 1
    judged = [*paired][:1] + ["cost"] * ("cost" in paired and has_same_costs)
    for metric in judged:
        before, after = metrics[old][metric], metrics[new][metric]
        error, ys = float(np.nanstd(paired[metric], ddof=1)), scored[0].examples.ys
        if severity := grade_loss(metric, before, after, error, ys, len(judged)):
            message = (
                f"The {title_of(metric)} of {names[new]} is worse than that of {names[old]}: "
                f"{spelt(metric, after)}, against {spelt(metric, before)}."
            )
            findings.append(Finding("performance", [], message, severity))
    return findings


def _rate_findings(
    names: list[str], scored: list[_Scored], was: Outcomes, becomes: Outcomes
) -> list[Finding]:
    if was.classes is None or becomes.classes is None:
        return []
    (old, new), target = _old_and_new(scored), scored[0].task.target
    picks = was.classes[3], _as_classes_of(target, becomes.classes)
    changes = changes_between(target, picks[old], picks[new])
    return rate_findings(target, changes, names[old], names[new])


def _as_classes_of(target: Classes, classes: tuple[list[str], Floats, Ints, Ints]) -> Ints:
    """Return another model's decisions, numbered as the classes of `target` are."""
    return np.array([*map(target.label_lookup(), classes[0])])[classes[3]]


def _share_a_positive(scored: list[_Scored]) -> bool:
    first, second = (one.task.target for one in scored)
    return first.label_lookup()(second.labels[second.positive_class]) == first.positive_class


def _decoded_answers(
    target: Any, was: Outcomes, becomes: Outcomes, within: float | None
) -> tuple[Any, Any, Any, Bools]:
    """Return both models' predictions, the true values, and a mask of where the models differ."""
    if was.numbers is not None and becomes.numbers is not None:
        (old, right), (new, _) = was.numbers, becomes.numbers
        return old.tolist(), new.tolist(), right.tolist(), np.abs(new - old) > (within or 0)
    if was.classes is not None and becomes.classes is not None:
        labels = np.array([*target.values(), None], object)
        each = was.classes[3], _as_classes_of(target, becomes.classes), was.classes[2]
        return labels[each[0]], labels[each[1]], labels[each[2]], each[0] != each[1]
    before, after, truths = was.guesses, becomes.guesses, was.truths
    return before, after, truths, np.array([a != b for a, b in zip(before, after, strict=True)])
