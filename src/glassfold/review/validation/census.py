"""Reads new rows once for `drift`, counting every column's values and keeping a few samples."""

import functools
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, final

import numpy as np
import pandas as pd

from glassfold.data.kinds import Data
from glassfold.data.notes import adding_up, note, silence
from glassfold.data.readers.tables import Table
from glassfold.data.spooling import Spool
from glassfold.errors import GlassfoldError
from glassfold.ndarrays import Floats, Ints
from glassfold.review.labelled import LabelCheck, map_labelled, map_parts
from glassfold.review.origin import row_checksums
from glassfold.review.sampling import Sample, least
from glassfold.review.seen import Overlap, without_notes
from glassfold.review.sketch import Checksums
from glassfold.review.validation.evidence import effective_sample_ratio
from glassfold.review.validation.histograms import Histogram, Shift
from glassfold.review.validation.profile import Profile, target_feature
from glassfold.tasks.capabilities import Tabular
from glassfold.tasks.features import FeatureValues
from glassfold.tasks.protocol import Examples, Task
from glassfold.tasks.subject import take_rows

MOST_NEW_CATEGORIES = 100_000  # of one column; any that first occur later are not named
_MOST_TRACED = 4000


@final
@dataclass
class ColumnCounts:
    """What some rows hold in one column, or in the target."""

    histogram: Histogram
    bins: Ints  # as `Histogram.count` gives them
    worth: float  # the effective sample size, per row
    has_domain: bool
    # The rows of each new category, by its key, and how it was first spelt.
    new: Counter[str] | None = None
    spellings: dict[str, str] = field(default_factory=dict)

    @staticmethod
    def of(histogram: Histogram, feature: FeatureValues, is_series: bool) -> "ColumnCounts":
        worth, is_outside = effective_sample_ratio(feature.values, is_series), feature.is_outside
        counts = ColumnCounts(histogram, histogram.count(feature), worth, is_outside is not None)
        if feature.kind != "category" or is_outside is None:
            return counts
        is_new = is_outside & (feature.values >= (known := feature.known_labels or 0))
        places, codes = pd.factorize(feature.values[is_new].astype(int))
        keys = [feature.new_keys[code - known] for code in codes.tolist()]
        counts.new = Counter(dict(zip(keys, np.bincount(places).tolist(), strict=True)))
        counts.spellings = dict(zip(keys, map(feature.spelt, codes), strict=True))
        return counts

    def add(self, later: "ColumnCounts") -> None:
        self.bins = self.bins + later.bins
        if self.new is None or later.new is None:
            return
        for key, count in later.new.items():
            if key in self.new or len(self.new) < MOST_NEW_CATEGORIES:
                self.new[key] += count
                self.spellings.setdefault(key, later.spellings[key])

    def shift(self) -> Shift:
        return self.histogram.shift_to(self.bins, self.worth)

    @property
    def share_outside(self) -> float:
        return float(self.bins[1].sum() / self.bins.sum())


class _Labelled(NamedTuple):
    examples: Examples
    checksums: Checksums
    target: ColumnCounts | None


class _Part(NamedTuple):
    read: Any
    examples: Examples
    features: list[FeatureValues]
    columns: list[ColumnCounts]
    outside: int | None
    labelled: _Labelled | GlassfoldError


@final
class Census:
    """The counts of all the rows, and samples for the checks that need the model's answers."""

    def __init__(self, task: Task, profile: Profile, data: Data, most: int) -> None:
        self._task, self._data, self._most = task, data, most
        self._random = np.random.default_rng(0)
        self.rows = 0
        self.outside: int | None = None  # how many rows, if the model has a domain
        self.columns: list[ColumnCounts] = []
        self.target: ColumnCounts | None = None
        self.checksums, self.keys = Spool(), Spool()  # of the labelled rows
        self._predicted, self._traced = Sample(most), Sample(_MOST_TRACED)
        self._scored = Sample(2 * most)  # some may turn out to have been seen in training
        self._refusal: GlassfoldError | None = None
        self._check = LabelCheck(task) if isinstance(task, Tabular) else None
        count = functools.partial(_count_part, task, profile)
        with adding_up():
            for part in map_parts(data, count) if self._check else [count(task.read(data))]:
                self._add(part)
        self._finish_labels(part.read)

    @property
    def has_labels(self) -> bool:
        return self._refusal is None

    def _add(self, part: _Part) -> None:
        lots = self._random.random(len(part.examples.keys))
        self.rows += len(lots)
        if part.outside is not None:
            self.outside = (self.outside or 0) + part.outside
        for mine, later in zip(self.columns, part.columns, strict=False):
            mine.add(later)
        self.columns = self.columns or part.columns
        self._predicted.add(lots, _fields(part.examples))
        if self._check:
            rows = self._traced.wants(lots)
            self._traced.add(lots[rows], tuple(_cells(one.at(rows)) for one in part.features))
        if isinstance(part.labelled, GlassfoldError):
            self._refusal = self._refusal or part.labelled
        elif self._refusal is None:
            self._add_labelled(part.read, part.labelled, lots)

    def _add_labelled(self, read: Any, labelled: _Labelled, lots: Floats) -> None:
        examples, checksums, target = labelled
        if self._check:  # a row keeps its lot, so that the samples share most of their answers
            self._check.add(read, examples)
            lots = lots[read.index.get_indexer(examples.keys)]
        else:
            lots = self._random.random(len(checksums))
        self._scored.add(lots, (len(self.checksums) + np.arange(len(lots)), _fields(examples)))
        self.checksums.append(checksums)
        self.keys.append(keys if (keys := examples.keys).dtype != object else keys.astype(str))
        if self.target and target:
            self.target.add(target)
        self.target = self.target or target

    def _finish_labels(self, read: Data) -> None:
        if self._check and self._refusal is None:
            try:
                self._check.finish()
            except GlassfoldError as error:
                self._refusal = error
        if self._refusal is not None:
            self.target = None
            if isinstance(read, Table) and read.matches(getattr(self._task.target, "name", "")):
                note(f"The model was not scored. {self._refusal}")

    def predicted(self) -> Examples:
        return Examples(*self._predicted.rows())

    def traced(self) -> list[FeatureValues]:
        """Return the columns of a few of a table's rows."""
        return [*map(_feature, self.columns, self._traced.rows())]

    def scored(self, without: Overlap | None) -> Examples:
        """Return a sample of the labelled rows, leaving out any that an overlap has seen."""
        lots, (positions, fields) = self._scored.drawn()
        unseen = len(self.checksums) - (without.seen if without else 0)
        if without and without.seen:
            lots = np.where(without.seen_at(positions), np.inf, lots)
        rows = least(lots, self._most)
        if without is None or len(rows) == min(self._most, unseen):
            return Examples(*take_rows(fields, rows))
        return self._sample_again(without)

    def _sample_again(self, without: Overlap) -> Examples:
        """Read the data a second time, since most of the first sample had been seen."""
        task, sample, start = self._task, Sample(self._most), 0
        with without_notes():
            if isinstance(task, Tabular):
                parts = map_labelled(task, self._data, lambda examples: examples)
            else:
                parts = iter([task.examples(self._data)])
            for examples in parts:
                is_seen, _ = without.masks(slice(start, start := start + len(examples.keys)))
                lots = np.where(is_seen, np.inf, self._random.random(len(is_seen)))
                sample.add(lots, _fields(examples))
        return Examples(*sample.rows())


def _count_part(task: Task, profile: Profile, read: Data) -> _Part:
    examples = task.unlabelled_examples(read)
    features, known = task.features(examples, read), {one.name: one for one in profile.inputs}
    masks = [one.is_outside for one in features if one.is_outside is not None]
    outside = int(np.logical_or.reduce(masks).sum()) if masks else None
    features = [one for one in features if one.name in known]
    columns = [ColumnCounts.of(known[one.name], one, bool(task.steps_ahead)) for one in features]
    try:
        labelled = _labelled_examples(task, read, examples)
    except GlassfoldError as error:
        return _Part(read, examples, features, columns, outside, error)
    target = None
    if profile.target and (ys := target_feature(task, labelled)):
        target = ColumnCounts.of(profile.target, ys, False)
    scored = _Labelled(labelled, row_checksums(task, labelled), target)
    return _Part(read, examples, features, columns, outside, scored)


def _labelled_examples(task: Task, read: Any, unlabelled: Examples) -> Examples:
    if not isinstance(task, Tabular):  # its odd cells have been counted once already
        with silence() if task.steps_ahead else adding_up():
            return task.examples(read)
    labels, xs = task.labels(read), unlabelled.xs
    is_whole = len(labels.keys) == len(unlabelled.keys)
    return replace(
        labels, xs=xs if is_whole else take_rows(xs, read.index.get_indexer(labels.keys))
    )


def _fields(examples: Examples) -> tuple[Any, ...]:
    return tuple(vars(examples).values())


def _cells(feature: FeatureValues) -> np.ndarray:
    """Return a feature's numbers or labels, since each part numbers its new labels afresh."""
    if feature.kind != "category":
        return feature.values
    return np.array(feature.labels, object)[feature.values.astype(int)]


def _feature(column: ColumnCounts, cells: np.ndarray) -> FeatureValues:
    name, kind = column.histogram.name, column.histogram.kind
    if kind != "category":
        return FeatureValues(name, cells, kind)
    codes, labels = pd.factorize(cells)
    return FeatureValues(name, codes.astype(float), kind, tuple(labels))
