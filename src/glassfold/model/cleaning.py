"""Listing what a model keeps of its training data, and removing what earlier releases kept."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from glassfold.core.values import Fixed
from glassfold.data.anonymity import FEWEST_HOLDERS, microaggregate, round_up
from glassfold.data.kinds import Data
from glassfold.data.notes import warn
from glassfold.data.schema.columns import CategoryColumn
from glassfold.data.schema.targets import Classes
from glassfold.data.schema.words import Vocabulary
from glassfold.errors import GlassfoldError, counted, listed
from glassfold.formats.migrations import infer_domains
from glassfold.ndarrays import Ints
from glassfold.review.origin import Origin, RowSet, name_of, row_checksums
from glassfold.review.seen import find_seen
from glassfold.review.sketch import Sketch
from glassfold.review.validation.histograms import Histogram
from glassfold.review.validation.profile import Profile, target_feature
from glassfold.review.validation.rare_names import numbered_unless
from glassfold.tasks.features import OTHER, FeatureValues
from glassfold.tasks.protocol import Examples, Task

IMPORTED_TREES = "the imported trees' thresholds and leaf values, any of which may be one row's"
_UNKNOWN_WORD = "<unk>"
_NAMES_REMOVED = (
    "The categories and words that fewer than three rows hold were removed after training, and are "
    "now read as unknown ones. The test scores are from before that."
)


def describe_kept(task: Any, origin: Origin, has_trees: bool = False) -> list[str]:
    """Return a line for each kind of fact about the training data that the model's file stores."""
    if not origin.rows:
        return []
    categories = [column.name for column in _category_columns(task) if not column.is_flag]
    series = getattr(task, "remembered", {})
    steps = max(map(len, series.values()), default=0)
    rule = "that at least three rows hold" if _keeps_only_common(origin) else "however rare"
    if origin.imported:
        rule = "as the imported model knows them, however rare"
    numbers = len(getattr(task, "columns", getattr(task, "readings", ())))
    lines = {
        "the names of its classes": isinstance(task.target, Classes),
        "the range and the median of each number and date": numbers > len(_category_columns(task)),
        f"the categories of {listed(categories)}, {rule}": categories,
        IMPORTED_TREES: has_trees and origin.imported,
        f"the words, {rule}": _has_vocabulary(task),
        f"the last {counted(steps, 'value')} of each column, with their dates": series,
        f"the names of {len(series):,} series": any(series),
        "a histogram of each input, for drift": origin.profile,
        "a noisy sketch of the rows, which tells how many of a file's were seen, but not which": (
            origin.sketch and origin.sketch.rows
        ),
        "a checksum of each row, by which a guess at one can be confirmed": origin.checksums,
        "This model is from an earlier release. Before you share it, run glassfold clean.": (
            origin.sketch is None
        ),
    }
    return [line for line, applies in lines.items() if applies]


def _keeps_only_common(origin: Origin) -> bool:
    """Return whether the model is known to store no rare category or word from its training data.

    That is so if it was trained or cleaned with that data at hand. Only then does it have the
    data's hashes (`row_sets`), which is what this tests.
    """
    return bool(origin.row_sets)


def _category_columns(task: Any) -> list[CategoryColumn]:
    columns = [*getattr(task, "columns", ()), *(r.category for r in getattr(task, "readings", ()))]
    return [column for column in columns if isinstance(column, CategoryColumn)]


def _has_vocabulary(task: Task) -> bool:
    return hasattr(task, "vocabulary") or hasattr(task.target, "vocabulary")


def clean(task: Task, origin: Origin, data: Data | None) -> tuple[Task, Origin, list[str]]:
    """Remove what could reveal training rows from an older model's task and training record.

    Return the cleaned task, the cleaned record (`origin`), and notes that say what changed.
    """
    if not origin.rows or _keeps_only_common(origin):
        return task, origin, []
    profile = origin.profile and Profile.from_json(origin.profile)
    sketch = origin.sketch or Sketch.of(origin.old_checksums())
    numbers: list[int | str] = [key for key in origin.set_aside if isinstance(key, int)]
    cleaned = replace(origin, checksums="", set_aside=numbers, sketch=sketch)
    if origin.sketch is None:
        task, profile = _with_blurred_numbers(task), profile and _blurred_profile(profile)
    if data is None:
        if not origin.imported and (_has_vocabulary(task) or _category_columns(task)):
            warn(
                "The model still names its rare categories and words, which could reveal training "
                "rows. To remove them, give the data that it was trained on as --training-data."
            )
        return task, replace(cleaned, profile=profile.to_json() if profile else None), []

    examples = task.examples(read := task.read(data))
    is_learnt = find_seen(origin, task, examples, data).rows
    if not is_learnt.any():
        raise GlassfoldError(
            f"The model does not recognise {name_of(data)} as the data that it was trained on. "
            f"Give the unchanged training data, {origin.name}, as --training-data."
        )
    learnt, before = np.flatnonzero(is_learnt), task
    if not origin.imported:
        task = _without_rare_names(task, examples.at(learnt), read)
    checksums = row_checksums(task, examples := task.examples(read))
    if profile:
        rows = examples.at(learnt)
        inputs = [Histogram.of(x, bool(task.steps_ahead)) for x in task.features(rows, read)]
        target = target_feature(task, rows)
        profile = replace(profile, inputs=inputs, target=target and Histogram.of(target))
    cleaned = replace(
        cleaned,
        profile=profile.to_json() if profile else None,
        row_sets=(RowSet.of(checksums, is_learnt),),
        sketch=Sketch.of(checksums[learnt]),
    )
    return task, cleaned, [_NAMES_REMOVED] * (task != before)


def _blurred_profile(profile: Profile) -> Profile:
    """Blur the quantiles in the profile (the training data's histograms), and hide rare categories.

    An exact quantile may be one row's value.
    """

    def blur(histogram: Histogram) -> Histogram:
        if histogram.kind == "category":
            common = histogram.common_categories
            cuts = [*numbered_unless(common, histogram.cuts)]
            quantiles = [label if label in common else OTHER for label in histogram.quantiles]
            return replace(histogram, cuts=cuts, quantiles=quantiles)
        # Of under 100 rows, several quantiles are one row's. So each row is taken once.
        rows, values = sum(histogram.counts), np.array(histogram.quantiles, float)
        if rows < len(values):
            values = values[((np.arange(rows) + 0.5) / rows * len(values)).astype(int)]
            return Histogram.of(FeatureValues(histogram.name, values, histogram.kind))
        blurred = Histogram.of(FeatureValues(histogram.name, values, histogram.kind))
        return replace(histogram, quantiles=blurred.quantiles)

    return replace(
        profile,
        inputs=[*map(blur, profile.inputs)],
        target=profile.target and blur(profile.target),
        predictions=profile.predictions and blur(profile.predictions),
    )


def _with_blurred_numbers(task: Any) -> Task:
    """Return a table model's task with any numbers that could reveal a training row made coarser.

    Those are in the artificial rows that it stores, and in its prediction intervals' calibration.
    """
    if not getattr(task, "stand_ins", ()):
        return task
    if task.layout.numeric:
        numbers = np.apply_along_axis(microaggregate, 0, np.array(task.stand_ins[0], float))
        task = replace(task, stand_ins=(tuple(map(tuple, numbers.tolist())), *task.stand_ins[1:]))
        task = replace(task, columns=infer_domains(task.columns, task.stand_ins))
    if (intervals := task.intervals) is None:
        return task
    if (forest := intervals.log_size) is None:
        scores = Fixed(round_up(intervals.scores.array))
        return replace(task, intervals=replace(intervals, scores=scores))
    # The trees cut at the exact predictions for some rows, and four digits match no row exactly.
    trees, cuts = forest.trees, forest.trees.cuts.copy()
    of_numbers = np.repeat(trees.features >= len(task.layout.sizes), trees.cut_counts)
    cuts[of_numbers] = [float(f"{cut:.4g}") for cut in cuts[of_numbers]]
    forest = replace(forest, trees=replace(trees, cuts=cuts))
    return replace(task, intervals=replace(intervals, log_size=forest))


def _without_rare_names(task: Any, examples: Examples, data: Data) -> Task:
    """Return the task with a placeholder for each category or word that too few examples hold."""
    if hasattr(task, "vocabulary"):
        tokens = (getattr(x, "values", x) for x in examples.xs)  # of a tree, or of a text
        return replace(task, vocabulary=_without_rare_words(task.vocabulary, tokens))
    if _has_vocabulary(task):
        sources, outputs = examples.xs
        source = _without_rare_words(task.source.vocabulary, sources)
        target = _without_rare_words(task.target.vocabulary, (x[:-1] - 1 for x in outputs))
        return replace(
            task,
            source=replace(task.source, vocabulary=source),
            target=replace(task.target, vocabulary=target),
        )
    features = (feature for feature in task.features(examples, data) if feature.kind == "category")
    common = {feature.name: Histogram.of(feature).common_categories for feature in features}

    def rename(column: Any) -> Any:
        if not isinstance(column, CategoryColumn) or column.is_flag:
            return column
        names = numbered_unless(common[column.name], column.names)
        pairs = zip(column.levels, column.names, names, strict=True)
        levels = tuple(level if old == new else new for level, old, new in pairs)
        rare = tuple(name for name in column.rare if not name or name in common[column.name])
        if (levels, rare) == (column.levels, column.rare):
            return column
        return replace(column, levels=levels, spellings=names, rare=rare, has_unnamed=True)

    if hasattr(task, "readings"):
        readings = (replace(each, category=rename(each.category)) for each in task.readings)
        return replace(task, readings=tuple(readings))
    return replace(task, columns=tuple(map(rename, task.columns))) if common else task


def _without_rare_words(vocabulary: Vocabulary, texts: Iterable[Ints]) -> Vocabulary:
    tokens = np.concatenate([np.unique(text) for text in texts])
    counts = np.bincount(tokens, minlength=vocabulary.size)[1:]
    return Vocabulary(
        tuple(
            word if count >= FEWEST_HOLDERS else " " * word.startswith(" ") + _UNKNOWN_WORD
            for word, count in zip(vocabulary.words, counts, strict=True)
        )
    )
