"""Chooses each row's main reasons from its attribution scores, and puts them into words."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, final

import numpy as np

from glassfold.core.precision import SINGLE
from glassfold.core.term import Network
from glassfold.data.coded import Coded
from glassfold.data.notes import tally
from glassfold.data.readers.toml import Entries
from glassfold.data.schema.targets import Classes
from glassfold.errors import counted, whole_number
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.tasks.features import MISSING
from glassfold.tasks.outputs import decisions
from glassfold.tasks.predictions import Predictions
from glassfold.tasks.table.annotations import with_reasons
from glassfold.tasks.table.directions import BLANK, CATEGORY, DIRECTIONS, HIGH, LOW, RULE, Prober
from glassfold.tasks.table.explainable import Explainable, cache_per_model
from glassfold.tasks.table.reason_scores import TableScores, table_scores
from glassfold.tasks.table.step_scores import rules_of
from glassfold.tasks.table.wording import Wording

_HIGH, _LOW, _CATEGORY, _BLANK, _RULE = map(DIRECTIONS.index, (HIGH, LOW, CATEGORY, BLANK, RULE))


class _Candidates(NamedTuple):
    """What a model may give as reasons: its columns, and then its rules."""

    names: list[str]
    directions: Ints  # where the cell is not missing. A number's is low, until found high
    scores: TableScores
    prober: Prober


@cache_per_model
def _candidates(task: Explainable, net: Network) -> _Candidates:
    layout, rules = task.layout, rules_of(task.steps)
    directions = np.repeat([_CATEGORY, _RULE], [len(layout.columns), len(rules)])
    directions[layout.numeric] = _LOW
    return _Candidates(layout.names + rules, directions, table_scores(task, net), Prober(task, net))


@final
@dataclass(frozen=True)
class ReasonCodes:
    """Gives each row the `most` columns, or groups of them, with the largest scores.

    For a quantity, scores of either sign count. For a class, only those count that support the
    decision, or that speak against the favourable class if one was named. A rule that decides
    the row comes first, whatever its score.
    """

    task: Explainable
    candidates: _Candidates
    most: int
    wording: Wording | None

    @staticmethod
    def of(task: Explainable, net: Network, most: int, source: Entries | None) -> "ReasonCodes":
        most, columns = whole_number("reasons", most), task.layout.columns
        rules = rules_of(task.steps)
        wording = None if source is None else Wording.read(source, task.target, columns, rules)
        return ReasonCodes(task, _candidates(task, net), most, wording)

    def add_to(
        self,
        predictions: Predictions,
        points: Floats,
        ys: Floats,
        is_withheld: Bools,
        texts: Callable[[int, Ints], np.ndarray],
        is_missing: Bools,
    ) -> Predictions:
        """`texts` gives a column's cells in some rows, and `is_missing` is rows × columns."""
        target, names = self.task.target, self.candidates.names
        is_class = isinstance(target, Classes)
        decided = decisions(target, ys) if is_class else np.zeros(len(ys), int)
        is_against = is_class and target.favourable is not None
        explained = np.full(len(ys), target.favourable) if is_against else decided
        alone, _, deciding = self.candidates.scores(points, explained)
        signed = alone[:, : len(names)] * (-1.0 if is_against else 1.0)
        places, scores, is_used = self._strongest(signed, deciding, decided, is_withheld)

        directions = self.candidates.directions[places]
        values = _cite_cells(places, is_used & (directions != _RULE), directions, texts, is_missing)
        rows, ranks = (is_used & (directions == _LOW)).nonzero()
        if len(cited := places[rows, ranks]):
            cells = rows, cited, explained[rows], alone[rows, cited]
            is_high = self.candidates.prober.are_high(points, *cells)
            directions[rows[is_high], ranks[is_high]] = _HIGH

        fields: dict[str, np.ndarray | Coded] = {
            "feature": Coded(places, names),
            "value": values,
            "score": scores,
            "direction": Coded(directions, DIRECTIONS),
        }
        if self.wording:
            cases = (decided[:, None] * len(names) + places) * len(DIRECTIONS) + directions
            fields |= _put_in_words(self.wording, names, cases, values, is_used)
        return with_reasons(predictions, fields, is_used.sum(1))

    def _strongest(
        self, scores: Floats, deciding: Ints, decided: Ints, is_withheld: Bools
    ) -> tuple[Ints, Floats, Bools]:
        """Return each row's strongest candidates in order, their scores, and which are reasons."""
        count, groups = scores.shape[1], self.wording.groups if self.wording else []
        is_deciding = deciding[:, None] == np.arange(count)
        for group in (list(group) for group in groups if len(group) > 1):
            scores[:, group] = _merged(scores[:, group], is_deciding[:, group])
        # They are ranked as they are given, so that digits which are only rounding decide nothing.
        scores = scores.astype(SINGLE, "C") + 0
        weakness = -(scores if isinstance(self.task.target, Classes) else abs(scores))
        if self.wording:
            weakness[~self._is_worded(self.wording, decided)] = 0
        weakness[is_deciding] = -np.inf
        slots = min(self.most, count - sum(len(group) - 1 for group in groups))
        places = weakness.argsort(1, "stable")[:, :slots].copy()
        rows = np.arange(len(scores))[:, None]
        return places, scores[rows, places], (weakness[rows, places] < 0) & ~is_withheld[:, None]

    def _is_worded(self, wording: Wording, decided: Ints) -> Bools:
        """Tell which rows have a decision that the wording gives reasons for."""
        count, classes = len(self.task.layout.columns), range(self.task.target.outputs)
        return np.array([wording.words_columns_for(c, count) for c in classes])[decided]


def _cite_cells(
    places: Ints,
    is_cell: Bools,
    directions: Ints,
    texts: Callable[[int, Ints], np.ndarray],
    is_missing: Bools,
) -> np.ndarray:
    """Return the text of each reason's cell, and mark those that are missing in `directions`."""
    values, (rows, ranks) = np.full(places.shape, "", object), is_cell.nonzero()
    cited = places[rows, ranks]
    for place in np.bincount(cited).nonzero()[0].tolist():
        citing = rows[at := (cited == place).nonzero()[0]]
        values[citing, ranks[at]] = texts(place, citing)
    if (is_blank := is_missing[rows, cited]).any():
        blanks = rows[is_blank], ranks[is_blank]
        directions[blanks] = _BLANK
        values[blanks] = np.where(values[blanks] == "", MISSING, values[blanks])
    return values


def _merged(scores: Floats, is_deciding: Bools) -> Floats:
    """Give all of a group's score to the rule that decides, or else to its strongest member."""
    total = scores.sum(1, keepdims=True)
    strongest = np.argmax(np.where(is_deciding, np.inf, scores * np.sign(total)), axis=1)
    return np.where(strongest[:, None] == np.arange(scores.shape[1])[None], total, 0)


def _put_in_words(
    wording: Wording, names: list[str], cases: Ints, values: np.ndarray, is_used: Bools
) -> dict[str, np.ndarray | Coded]:
    """Return each reason's code, text and group. One with no sentence is kept, in plain words.

    `cases` numbers each reason's decision, place and direction, which choose its sentence.
    """
    distinct, kinds = np.unique(cases, return_inverse=True)
    counts, unworded = (
        np.bincount(kinds[is_used], minlength=len(distinct)),
        Counter[tuple[str, str]](),
    )
    codes, groups, texts = [], [], np.empty(len(distinct), object)
    needs_value = np.zeros(len(distinct), bool)
    for kind, case in enumerate(distinct.tolist()):
        decision, place = divmod(case // len(DIRECTIONS), len(names))
        name, direction = names[place], DIRECTIONS[case % len(DIRECTIONS)]
        if (sentence := wording.find(place, direction, decision)) is None and counts[kind]:
            unworded[name, direction] += int(counts[kind])
            needs_value[kind] = direction == CATEGORY
        plain = {RULE: name, CATEGORY: f"{name} is "}.get(direction, f"{name} is {direction}")
        texts[kind] = sentence.text if sentence else plain
        codes.append(sentence.code if sentence else "")
        groups.append([names[member] for member in wording.group_of(place)])
    _note_unworded(unworded)
    each_text = texts[kinds]
    each_text[needs_value[kinds]] += values[needs_value[kinds]]
    return {"code": Coded(kinds, codes), "text": each_text, "group": Coded(kinds, groups)}


def _note_unworded(unworded: Counter[tuple[str, str]]) -> None:
    if unworded:
        cases = ", ".join(f"{name!r} ({way})" for (name, way), _ in unworded.most_common(4))
        tally(
            "unworded",
            unworded.total(),
            lambda count: (
                f"The wording has no sentence for {counted(count, 'reason')}, such as {cases}. "
                "Each is given by its name, with no code."
            ),
        )
