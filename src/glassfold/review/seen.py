"""Finds which rows of some data a model saw in training, so that none is scored as new."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, final

import numpy as np

from glassfold.data.kinds import Data
from glassfold.data.notes import keeping_notes, note
from glassfold.data.spooling import LongArray, Spool, blocks_of
from glassfold.errors import GlassfoldWarning, counted
from glassfold.ndarrays import Bools, Ints
from glassfold.review.labelled import map_labelled
from glassfold.review.origin import FEWEST_TO_DIGEST, Origin, fingerprint, name_of, row_checksums
from glassfold.review.sketch import Checksums, Sketch, distinct
from glassfold.tasks.capabilities import Tabular
from glassfold.tasks.protocol import Examples, Task

OFTEN_REPEATED = 0.02  # a share of rows that repeat by chance
_LARGE_OVERLAP = 0.05  # of the rows
MOST_SKETCHED = 1_000_000  # distinct rows, from which an overlap is estimated
_NO_ROWS, _LARGEST_CHECKSUM = np.zeros(0, np.uint64), np.uint64(2**64 - 1)


class Seen(NamedTuple):
    rows: Bools  # for each row, whether it is known to have been seen
    estimate: int  # about how many of the others were seen too, if that is a large share
    is_exact: bool  # whether every row was compared with all the training rows
    by_chance: Bools  # the rows that match a training row, but no more often than chance has it

    def at(self, positions: Ints) -> "Seen":
        return self._replace(rows=self.rows[positions], by_chance=self.by_chance[positions])


def find_seen(
    origin: Origin, task: Task, examples: Examples, data: Data, training_data: Sequence[Data] = ()
) -> Seen:
    """Find the examples in `data` that the model saw in training or validation."""
    checksums = row_checksums(task, examples)
    overlap = Overlap.of(origin, task, checksums, examples.keys, data, training_data)
    is_seen, by_chance = overlap.masks(slice(0, len(checksums)))
    return Seen(is_seen, overlap.estimate, overlap.is_exact, by_chance)


class _Run(NamedTuple):
    """Consecutive rows that are recognised as data that was given to training."""

    start: int
    is_learnt: Bools  # false for the held-out test rows

    @property
    def rows(self) -> slice:
        return slice(self.start, self.start + len(self.is_learnt))


@final
@dataclass(frozen=True)
class Overlap:
    """What some data has in common with the training rows. Its size depends only on theirs.

    A model stores no rows. So the answer is exact only if the training rows are in the data itself
    or in `training_data`. Otherwise only their number is estimated.
    """

    checksums: LongArray  # of the data's rows
    runs: list[_Run]
    learnt: Checksums  # of the training rows that are at hand, in order
    are_copies: bool = True  # whether more rows match those than chance explains
    seen: int = 0
    by_chance: int = 0
    estimate: int = 0
    is_exact: bool = True

    @staticmethod
    def of(
        origin: Origin,
        task: Task,
        checksums: LongArray,
        keys: LongArray,
        data: Data,
        training_data: Sequence[Data] = (),
    ) -> "Overlap":
        runs = _recognise(origin, task, checksums, keys, data)
        known = [_NO_ROWS, *(checksums[run.rows][run.is_learnt] for run in runs)]
        presumed = [origin.old_checksums()]
        for each in training_data:
            is_recognised, its_rows = _learnt_rows(origin, task, each)
            (known if is_recognised else presumed).append(its_rows)
        overlap = Overlap(checksums, runs, distinct(np.concatenate(known + presumed)))
        chance = (origin.profile or {}).get("chance_of_repeats") or 0
        overlap = overlap._counted(chance)
        if origin.sketch is None or not origin.sketch.rows:
            return replace(overlap, is_exact=bool(origin.checksums or training_data))
        if len(distinct(np.concatenate(known))) >= origin.sketch.rows:
            return overlap
        return overlap._estimated(origin.sketch, chance)

    def masks(self, rows: slice) -> tuple[Bools, Bools]:
        """Return which of some rows were seen, and which match a training row only by chance."""
        is_known, is_learnt, matches = self._compared(rows)
        is_seen = matches if self.are_copies else is_learnt
        return is_seen, matches & ~is_seen & ~is_known

    def seen_at(self, positions: Ints) -> Bools:
        """Tell which of the rows at these positions, which are in order, were seen."""
        return Spool(self.masks(rows)[0] for rows in blocks_of(len(self.checksums)))[positions]

    def _compared(self, rows: slice) -> tuple[Bools, Bools, Bools]:
        """Return the rows that are in a run, that were learnt from, and that equal one that was."""
        is_known, is_learnt = _run_masks(self.runs, rows)
        if not len(self.learnt):
            return is_known, is_learnt, np.zeros_like(is_known)
        checksums = self.checksums[rows]
        places = np.minimum(self.learnt.searchsorted(checksums), len(self.learnt) - 1)
        return is_known, is_learnt, self.learnt[places] == checksums

    def _counted(self, chance: float) -> "Overlap":
        count = len(self.checksums)
        learnt = matching = matching_anew = 0
        for is_known, is_learnt, matches in map(self._compared, blocks_of(count)):
            learnt += int(is_learnt.sum())
            matching += int(matches.sum())
            matching_anew += int(np.sum(matches & ~is_known))
        if _are_copies(matching - learnt, count - learnt, chance):
            return replace(self, seen=matching)
        return replace(self, are_copies=False, seen=learnt, by_chance=matching_anew)

    def _estimated(self, sketch: Sketch, chance: float) -> "Overlap":
        """Estimate how many of the rows that match no training row at hand were seen too.

        The least checksums are a uniform sample of the distinct rows.
        """
        count, least, limit = 0, _NO_ROWS, _LARGEST_CHECKSUM
        for block in blocks_of(len(self.checksums)):
            is_known, _, matches = self._compared(block)
            rest = self.checksums[block][~is_known & ~matches]
            count += len(rest)
            least = distinct(np.append(least, rest[rest <= limit]))
            if len(least) > MOST_SKETCHED:
                least, limit = least[:MOST_SKETCHED], least[MOST_SKETCHED - 1]
        if not count:
            return self
        sampled = float(limit) / float(_LARGEST_CHECKSUM)
        estimate = round(count * sketch.estimate_share(least, _with_margin(chance), sampled))
        is_large = estimate >= _LARGE_OVERLAP * len(self.checksums)
        return replace(self, estimate=estimate * is_large, is_exact=False)


def seen_beyond_chance(matches: Bools, chance: float) -> Bools:
    """Return which of some new rows count as seen in training, given which equal a training row."""
    return matches & _are_copies(int(matches.sum()), len(matches), chance)


def _are_copies(matches: int, rows: int, chance: float) -> bool:
    """Tell whether the rows that equal a training row count as seen in training.

    They do unless chance explains that many matches. In data with few possible rows, new rows often
    match by chance. Leaving those out would score the model only on unusual rows.
    """
    return chance < OFTEN_REPEATED or is_beyond_repeating(matches, rows, chance)


def note_chance_repeats(repeats: int, rows: int) -> None:
    if repeats:
        note(
            f"{counted(repeats, 'row')} of {rows:,} match a training row. In "
            "this data identical rows often occur by chance, so they were scored as new ones."
        )


def is_beyond_repeating(matches: int, rows: int, chance: float) -> bool:
    """Test, at the 1% level, whether more rows equal a training row than chance explains."""
    import scipy

    return matches > 0 and scipy.special.bdtrc(matches - 1, rows, _with_margin(chance)) < 0.01


def _with_margin(chance: float) -> float:
    """Return an upper estimate of the chance that a new row equals a training row.

    It is about double the measured `chance`. That was measured on artificially altered rows, which
    match other rows less often than real rows do.
    """
    return min(1, 2 * chance + 1e-3)


def find_test_rows(origin: Origin, task: Task, examples: Examples, data: Data) -> Bools:
    """Return which rows were held out for testing. None are, unless `data` is the training file."""
    if fingerprint(data) != origin.fingerprint:
        return np.zeros(len(examples.keys), bool)
    if _knows_keys(origin, examples.keys):
        return np.isin(examples.keys, origin.set_aside)
    runs = _recognise(origin, task, row_checksums(task, examples), examples.keys, data)
    is_known, is_learnt = _run_masks(runs, slice(0, len(examples.keys)))
    return is_known & ~is_learnt


def _recognise(
    origin: Origin, task: Task, checksums: LongArray, keys: LongArray, data: Data
) -> list[_Run]:
    """Find the data that was given to training, even if its file has grown at its start or end."""
    count, runs = len(checksums), list[_Run]()
    may_be_the_file = _knows_keys(origin, keys) and _may_have_rows(origin, task, count)
    if may_be_the_file and fingerprint(data) == origin.fingerprint:
        return [_Run(0, ~np.isin(keys[:], origin.set_aside))]
    for row_set in (each for each in origin.row_sets if each.rows <= count):
        for rows in (slice(0, row_set.rows), slice(count - row_set.rows, count)):
            if not _run_masks(runs, rows)[0].any() and row_set.is_of(checksums[rows]):
                runs.append(_Run(rows.start, row_set.learnt_among(checksums[rows])))
    return runs


def _run_masks(runs: list[_Run], rows: slice) -> tuple[Bools, Bools]:
    """Return two masks of some rows: those in a run, and those that were learnt from."""
    is_known, is_learnt = np.zeros((2, rows.stop - rows.start), bool)
    for run in runs:
        start, stop = max(rows.start, run.start), min(rows.stop, run.rows.stop)
        if start < stop:
            shared = slice(start - rows.start, stop - rows.start)
            is_known[shared] = True
            is_learnt[shared] = run.is_learnt[start - run.start : stop - run.start]
    return is_known, is_learnt


def _may_have_rows(origin: Origin, task: Task, count: int) -> bool:
    """Tell whether the training file may have so many examples. If not, hashing it is saved."""
    is_counted = isinstance(task, Tabular) and origin.row_sets and count >= FEWEST_TO_DIGEST
    return not is_counted or count == origin.row_sets[0].rows


def _knows_keys(origin: Origin, keys: LongArray) -> bool:
    """Tell whether the model's list of test rows (`origin.set_aside`) can be matched to `keys`.

    It can if the examples are identified by row number. Pictures are identified by name, and only
    an older model stores the names of its test pictures.
    """
    return bool(origin.fingerprint) and (origin.sketch is None or keys[:1].dtype.kind in "iu")


@contextlib.contextmanager
def without_notes() -> Iterator[None]:
    with keeping_notes(), warnings.catch_warnings(action="ignore", category=GlassfoldWarning):
        yield


def read_again(task: Task, data: Data) -> Examples:
    """Read the training data with no notes, since training has already reported any repairs."""
    with without_notes():
        return task.examples(data)


def _learnt_rows(origin: Origin, task: Task, data: Data) -> tuple[bool, Checksums]:
    """Return whether `data` is recognised as the training data, and the training rows' checksums.

    Rows that are not recognised all count as training rows.
    """

    def identify(examples: Examples) -> tuple[Checksums, np.ndarray]:
        return row_checksums(task, examples), examples.keys

    with without_notes():
        if isinstance(task, Tabular):
            parts = [*map_labelled(task, data, identify)]
        else:
            parts = [identify(task.examples(data))]
        checksums, keys = map(np.concatenate, zip(*parts, strict=True))
    runs = _recognise(origin, task, checksums, keys, data)
    is_known, is_learnt = _run_masks(runs, slice(0, len(keys)))
    if origin.checksums:
        is_known, is_learnt = ~np.zeros_like(is_known), np.isin(checksums, origin.old_checksums())
    if not is_known.any():
        note(
            f"The model does not recognise {name_of(data)} as its training data. To be safe, all "
            "the rows in it count as seen in training."
        )
    return bool(is_known.any()), checksums[is_learnt | ~is_known]
