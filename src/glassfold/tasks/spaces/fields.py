"""A variable of a model's domain, and how the user reads and writes its values."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, final

import numpy as np

from glassfold.data.conventions import assuming
from glassfold.data.readers.cells import FLAGS, Cells, category_key, text_key
from glassfold.data.readers.decimals import COMMA, POINT
from glassfold.data.schema.columns import DAY, read_days
from glassfold.errors import GlassfoldError, counted, listed
from glassfold.verification.domain import ABSENT, Variable

_BLANKS = ("", "missing", "(missing)")


@final
@dataclass(frozen=True, eq=False)
class Field:
    """One variable of a model's input domain, with methods to parse and print its values.

    Each value is held as a float, its coordinate: a number as itself, a category as the index of
    its label, and a date as the time since 1970 in steps of `seconds`.
    """

    column: str
    variable: Variable
    labels: tuple[str, ...] = ()  # "" means missing. The last may be outside the domain
    seconds: int = 0
    is_flag: bool = False
    is_shown: bool = True  # false for what only follows from other fields, or from the row
    key_of: Callable[[str], str] | None = None  # one spelling for all that mean one category
    # How the training file was written.
    decimal: str | None = None
    day_first: bool | None = None
    zone: str | None = None

    @staticmethod
    def of_numbers(
        column: str, ends: tuple[float, float], is_whole: bool, has_missing: bool, seconds: int = 0
    ) -> "Field":
        variable = Variable.span(*ends, is_whole).joined(Variable.among([ABSENT] * has_missing))
        return Field(column, variable, seconds=seconds)

    @property
    def present(self) -> Variable:
        """The values that this column may take, without "missing".

        For a yes/no column, only the labels that mean yes or no are kept.
        """
        if self.labels:
            places = self.variable.starts
            return Variable.among(places[[self._is_answer(self.labels[int(i)]) for i in places]])
        return self.variable.between(-np.inf, ABSENT / 2)

    def _is_answer(self, label: str) -> bool:
        return category_key(label) in FLAGS if self.is_flag else label != ""

    def has_order_at(self, coordinate: float) -> bool:
        """Tell whether a value can be ordered: a number, a no or a yes, but not "missing"."""
        return (
            self._is_answer(self.labels[int(coordinate)]) if self.labels else coordinate != ABSENT
        )

    @property
    def scale(self) -> float:
        """The width of this column's range of values, or 0 if the column is categorical."""
        return 0.0 if self.labels else float(np.ptp(self.present.ends))

    def over(self, variable: Variable) -> "Field":
        return replace(self, variable=variable)

    def written(self, coordinate: float) -> Any:
        """Convert a value from its internal float to the table cell that `predict` would read."""
        if self.labels:
            label = self.labels[int(coordinate)]
            return int(label) if re.fullmatch(r"0|-?[1-9]\d{0,14}", label) else label or None
        if coordinate == ABSENT:
            return None
        if self.seconds:
            when = np.datetime64(round(coordinate * self.seconds), "s")
            return str(when).replace("T", " ").removesuffix(" 00:00:00" * (self.seconds == DAY))
        is_whole = self.variable.is_whole and coordinate % 1 == 0
        return int(coordinate) if is_whole else float(coordinate)

    def places_of(self, text: str) -> list[int]:
        """Return the indices of the labels that match a category that the user typed.

        The word missing means a blank cell, unless it is in quotes. If the column has both blanks
        and that word, the unquoted form is refused as ambiguous.
        """
        text, key_of = text.strip(), self.key_of or self._loosely

        def matching(text: str) -> list[int]:
            same = [i for i, label in enumerate(self.labels) if key_of(label) == key_of(text)]
            alike = [i for i, name in enumerate(self.labels) if text_key(name) == text_key(text)]
            return same or (alike if len(alike) == 1 else [])

        if len(text) > 1 and text[0] == text[-1] == '"' and not matching(text):
            return matching(text[1:-1])
        words, blanks = matching(text), matching("") if text_key(text) in _BLANKS else []
        if words and blanks and words != blanks:
            raise GlassfoldError(
                f"Column {self.column!r} has both blanks and the word {text!r}. In a condition, "
                f'write "" for a blank, or "{text}" with its quotes for the word.'
            )
        return words or blanks

    def _loosely(self, text: str) -> str:
        level = category_key(text)
        return FLAGS.get(level, level) if self.is_flag else level

    def parsed(self, text: str) -> float:
        """Parse a number or a date that the user typed, as this variable's internal float."""
        if text_key(text) in _BLANKS[1:]:
            return ABSENT
        cells = Cells.of(self.column, [text.strip()], "the condition")
        if self.seconds:
            is_number = cells.are_numbers()[0]
            days = np.nan if is_number else read_days(cells, self.day_first, self.zone)[0]
            coordinate = days * DAY / self.seconds
        elif "," in text or (self.decimal == COMMA and cells.votes().either[0]):
            raise GlassfoldError(
                f"The comma or point in {text.strip()!r} could be for decimals or thousands. In a "
                "condition, write a number as 1500 or as 1.5."
            )
        elif self.variable.is_whole and self.scale == 1 and text_key(text) in FLAGS:
            coordinate = float(FLAGS[text_key(text)] == "yes")
        else:
            with assuming(decimal=POINT):
                coordinate = cells.numbers()[0]
        if np.isnan(coordinate):
            kind = "a date, such as 2024-01-31" if self.seconds else "a number"
            raise GlassfoldError(
                f"A value of {self.column!r} must be {kind}, but {text.strip()!r} was given."
            )
        return float(np.round(coordinate, 6) if self.seconds else coordinate)

    def described(self) -> str:
        variable = self.variable
        if self.labels:
            names = [self.labels[int(i)] or "(missing)" for i in variable.starts]
            many = f"any of {counted(len(names), 'value')}: " * (len(names) > 1)
            return f"{self.column} is {many}{listed(names, most=4)}"
        kind = "date" if self.seconds else "whole number" if variable.is_whole else "number"
        each = [
            f"any {kind} from {self._end(low)} to {self._end(high)}"
            if low < high
            else self._end(low)
            for low, high in zip(variable.starts.tolist(), variable.stops.tolist(), strict=True)
        ]
        return f"{self.column} is {', or '.join(each)}"

    def _end(self, coordinate: float) -> str:
        if coordinate == ABSENT or self.seconds:
            return str(self.written(coordinate) or "missing")
        short = float(f"{coordinate:.13g}") if abs(coordinate) > 1e-300 else 0.0
        is_open = short != coordinate and math.nextafter(short, coordinate) == coordinate
        return f"just {'above' if coordinate > short else 'below'} " * is_open + f"{short:.13g}"
