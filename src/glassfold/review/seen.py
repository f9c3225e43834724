"""Finds which rows of some data a model saw in training, so that none is scored as new."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from glassfold.data.kinds import Data
from glassfold.data.notes import keeping_notes, note
from glassfold.errors import GlassfoldWarning, counted
from glassfold.ndarrays import Bools, Ints
from glassfold.review.origin import Origin, fingerprint, name_of, row_checksums
from glassfold.review.sketch import Checksums
from glassfold.tasks.protocol import Examples, Task

OFTEN_REPEATED = 0.02  # a share of rows that repeat by chance
_LARGE_OVERLAP = 0.05  # of the rows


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
    """Find the examples in `data` that the model saw in training or validation.

    A model stores no rows. So the answer is exact only if the training rows are in `data` itself or
    in `training_data`. Otherwise only their number is estimated.
    """
    checksums = row_checksums(task, examples)
    is_known, is_learnt = _recognise(origin, examples, checksums, data)
    known, presumed = [checksums[is_learnt]], [origin.old_checksums()]
    for each in training_data:
        is_recognised, its_rows = _learnt_rows(origin, task, each)
        (known if is_recognised else presumed).append(its_rows)
    learnt = np.concatenate(known + presumed)
    chance = (origin.profile or {}).get("chance_of_repeats") or 0
    matches = np.isin(checksums, learnt)
    is_seen = seen_beyond_chance(matches, is_learnt, chance)
    by_chance = matches & ~is_seen & ~is_known
    if origin.sketch is None or not origin.sketch.rows:
        return Seen(is_seen, 0, bool(origin.checksums or training_data), by_chance)
    rest = checksums[~is_known & ~matches]
    if not len(rest) or len(np.unique(np.concatenate(known))) >= origin.sketch.rows:
        return Seen(is_seen, 0, True, by_chance)
    estimate = round(len(rest) * origin.sketch.estimate_share(rest, _with_margin(chance)))
    return Seen(is_seen, estimate * (estimate >= _LARGE_OVERLAP * len(checksums)), False, by_chance)


def seen_beyond_chance(matches: Bools, is_learnt: Bools, chance: float) -> Bools:
    """Return which rows count as seen in training.

    These are the training rows themselves, and other rows that equal one, unless chance explains
    that many matches. In data with few possible rows, new rows often match by chance. Leaving those
    out would score the model only on unusual rows.
    """
    others = matches[~is_learnt]
    are_copies = chance < OFTEN_REPEATED or is_beyond_repeating(
        int(others.sum()), len(others), chance
    )
    return matches if are_copies else is_learnt


def note_chance_repeats(by_chance: Bools) -> None:
    if by_chance.any():
        note(
            f"{counted(by_chance.sum(), 'row')} of {len(by_chance):,} match a training row. In "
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
    if _knows_keys(origin, examples):
        return np.isin(examples.keys, origin.set_aside)
    is_known, is_learnt = _recognise(origin, examples, row_checksums(task, examples), data)
    return is_known & ~is_learnt


def _recognise(
    origin: Origin, examples: Examples, checksums: Checksums, data: Data
) -> tuple[Bools, Bools]:
    """Return two masks of the rows: those in the data given to training, and those learnt from.

    The second leaves out the held-out test rows. The rows are recognised even if the file has since
    grown at its start or its end.
    """
    is_known, is_learnt = np.zeros((2, len(checksums)), bool)
    if _knows_keys(origin, examples) and fingerprint(data) == origin.fingerprint:
        return ~is_known, ~np.isin(examples.keys, origin.set_aside)
    for row_set in origin.row_sets:
        for part in (slice(row_set.rows), slice(-row_set.rows, None)):
            if not is_known[part].any() and row_set.is_of(checksums[part]):
                is_known[part], is_learnt[part] = True, row_set.learnt_among(checksums[part])
    return is_known, is_learnt


def _knows_keys(origin: Origin, examples: Examples) -> bool:
    """Tell whether the model's list of test rows (`origin.set_aside`) can be matched to `examples`.

    It can if the examples are identified by row number. Pictures are identified by name, and only
    an older model stores the names of its test pictures.
    """
    return bool(origin.fingerprint) and (origin.sketch is None or examples.keys.dtype.kind in "iu")


def read_again(task: Task, data: Data) -> Examples:
    """Read the training data with no notes, since training has already reported any repairs."""
    with keeping_notes(), warnings.catch_warnings(action="ignore", category=GlassfoldWarning):
        return task.examples(data)


def _learnt_rows(origin: Origin, task: Task, data: Data) -> tuple[bool, Checksums]:
    """Return whether `data` is recognised as the training data, and the training rows' checksums.

    Rows that are not recognised all count as training rows.
    """
    examples = read_again(task, data)
    checksums = row_checksums(task, examples)
    is_known, is_learnt = _recognise(origin, examples, checksums, data)
    if origin.checksums:
        is_known, is_learnt = ~np.zeros_like(is_known), np.isin(checksums, origin.old_checksums())
    if not is_known.any():
        note(
            f"The model does not recognise {name_of(data)} as its training data. To be safe, all "
            "the rows in it count as seen in training."
        )
    return bool(is_known.any()), checksums[is_learnt | ~is_known]
