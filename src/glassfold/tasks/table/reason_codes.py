"""Chooses each row's main reasons from its attribution scores, and puts them into words."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, final

import numpy as np

from glassfold.core.primitives.weighted import precision_of
from glassfold.core.term import Network
from glassfold.core.values import Value
from glassfold.data.notes import tally
from glassfold.data.readers.cells import Cells
from glassfold.data.readers.tables import Table
from glassfold.data.readers.toml import Entries
from glassfold.data.schema.targets import Classes
from glassfold.errors import counted, whole_number
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.tasks.features import MISSING
from glassfold.tasks.outputs import decisions, shortest_decimals
from glassfold.tasks.predictions import Predictions
from glassfold.tasks.table.annotations import extended
from glassfold.tasks.table.directions import CATEGORY, RULE, Prober
from glassfold.tasks.table.reason_scores import score_reasons
from glassfold.tasks.table.step_scores import before_rules, rules_of
from glassfold.tasks.table.subject import Explainable, table_subject
from glassfold.tasks.table.wording import Wording


@final
@dataclass(frozen=True)
class ReasonCodes:
    """Gives each row the `most` columns, or groups of them, with the largest scores.

    For a quantity, scores of either sign count. For a class, only those count that support the
    decision, or that speak against the favourable class if one was named. A rule that decides
    the row comes first, whatever its score.
    """

    task: Explainable
    net: Network
    most: int
    wording: Wording | None

    @staticmethod
    def of(task: Explainable, net: Network, most: int, source: Entries | None) -> "ReasonCodes":
        most, columns = whole_number("reasons", most), task.layout.columns
        rules = rules_of(task.steps)
        wording = None if source is None else Wording.read(source, task.target, columns, rules)
        return ReasonCodes(task, net, most, wording)

    def add_to(
        self,
        predictions: Predictions,
        table: Table,
        cells: Sequence[Cells],
        xs: Value,
        ys: Floats,
        is_withheld: Bools,
    ) -> Predictions:
        task, target = self.task, self.task.target
        names, is_class = [*task.layout.names, *rules_of(task.steps)], isinstance(target, Classes)
        decided = decisions(target, ys) if is_class else np.zeros(len(ys), int)
        is_against = is_class and target.favourable is not None
        explained = np.full(len(ys), target.favourable) if is_against else decided
        alone, _, deciding = score_reasons(table_subject(task, self.net, table, xs), explained)
        scores = (-1 if is_against else 1) * alone[:, : len(names)]
        is_deciding = deciding[:, None] == np.arange(len(names))[None]
        groups = self.wording.groups if self.wording else []
        for group in map(list, groups):
            scores[:, group] = _merged(scores[:, group], is_deciding[:, group])
        strengths = (scores if is_class else np.abs(scores)) * self._is_worded(decided)[:, None]
        strengths = np.where(is_withheld[:, None], 0, np.where(is_deciding, np.inf, strengths))
        slots = min(self.most, len(names) - sum(len(group) - 1 for group in groups))
        order = np.argsort(-strengths, axis=1, kind="stable")[:, :slots]
        rows, ranks = np.nonzero(np.take_along_axis(strengths, order, axis=1) > 0)
        places, prober = order[rows, ranks], self._prober(xs, explained)

        values, directions = np.full(len(rows), "", object), np.full(len(rows), RULE, object)
        for place in np.unique(places[places < len(cells)]).tolist():
            citing = rows[at := places == place]
            values[at] = cells[place].at(citing).each(lambda text: str(text) or MISSING)
            directions[at] = prober.directions(place, cells[place], citing, alone[citing, place])
        fields = {
            "feature": np.array(names, object)[places].tolist(),
            "value": values.tolist(),
            "score": shortest_decimals(scores[rows, places]) if len(rows) else [],
            "direction": directions.tolist(),
        }
        if self.wording:
            fields |= _put_in_words(self.wording, names, fields, places, decided[rows])
        return _with_reasons(predictions, fields, rows, ranks, slots)

    def _prober(self, xs: Value, explained: Ints) -> Prober:
        """A floor or a cap makes the output flat, so directions are found without them."""
        layout, steps = self.task.layout, self.task.steps
        typical = layout.cast(self.task.background(), precision_of(self.net))
        regional = [name for step in steps for name in step.columns]
        return Prober(layout, before_rules(self.net, steps), typical, xs, explained, regional)

    def _is_worded(self, decided: Ints) -> Bools:
        """Tell which rows have a decision that the wording, if there is one, gives reasons for."""
        if not (wording := self.wording):
            return np.ones(len(decided), bool)
        count, classes = len(self.task.layout.columns), np.unique(decided).tolist()
        return np.isin(decided, [c for c in classes if wording.words_columns_for(c, count)])


def _merged(scores: Floats, is_deciding: Bools) -> Floats:
    """Give all of a group's score to the rule that decides, or else to its strongest member."""
    total = scores.sum(1, keepdims=True)
    strongest = np.argmax(np.where(is_deciding, np.inf, scores * np.sign(total)), axis=1)
    return np.where(strongest[:, None] == np.arange(scores.shape[1])[None], total, 0)


def _put_in_words(
    wording: Wording, names: list[str], fields: dict[str, list[Any]], places: Ints, decided: Ints
) -> dict[str, list[Any]]:
    """Return each reason's code, text and group. One with no sentence is kept, in plain words."""
    find, group_of = functools.cache(wording.find), functools.cache(wording.group_of)
    words: dict[str, list[Any]] = {"code": [], "text": [], "group": []}
    unworded = Counter[tuple[str, str]]()
    for place, value, direction, decision in zip(
        places.tolist(), fields["value"], fields["direction"], decided.tolist(), strict=True
    ):
        sentence, name = find(place, direction, decision), names[place]
        if sentence is None:
            unworded[name, direction] += 1
        plain = f"{name} is {value if direction == CATEGORY else direction}"
        plain = name if direction == RULE else plain
        words["code"].append(sentence.code if sentence else "")
        words["text"].append(sentence.text if sentence else plain)
        words["group"].append([names[member] for member in group_of(place)])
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
    return words


def _with_reasons(
    predictions: Predictions, fields: dict[str, list[Any]], rows: Ints, ranks: Ints, slots: int
) -> Predictions:
    """Add the reasons as a list for each row, and as columns for each rank."""
    count, spread = len(predictions), {}
    for key in (key for key in fields if key != "group"):
        shape = slots, count
        spread[key] = np.full(shape, np.nan) if key == "score" else np.full(shape, "", object)
        spread[key][ranks, rows] = fields[key]
    columns = {
        f"reason {rank + 1} {key}".removesuffix(" feature"): values[rank]
        for rank in range(slots)
        for key, values in spread.items()
    }
    reasons: list[list[dict[str, Any]]] = [[] for _ in range(count)]
    for row, *values in zip(rows.tolist(), *fields.values(), strict=True):
        reasons[row].append(dict(zip(fields, values, strict=True)))
    return extended(predictions, {"reasons": reasons}, columns)
