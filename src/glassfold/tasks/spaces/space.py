"""A model's input domain as named variables, with some data rows as points in it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, final

from glassfold.core.values import Value
from glassfold.data.readers.cells import name_key
from glassfold.errors import GlassfoldError, unknown
from glassfold.ndarrays import Floats, Ints
from glassfold.tasks.spaces.fields import Field
from glassfold.verification.domain import Domain, Tie, Variable

TYPICAL_ROWS = 512


class Encoder(NamedTuple):
    """Converts points of the input domain, in the user's columns, to one network's input values."""

    owners: Ints  # the field of each entry
    encode: Callable[[Floats], Floats]
    frame: Value  # a batch of one input


def name_among(given: object, names: Iterable[str]) -> str | None:
    """Return the one name that `given` means, ignoring case and spacing, or None."""
    alike = {name for name in names if name_key(name) == name_key(str(given))}
    return str(given) if given in alike else alike.pop() if len(alike) == 1 else None


@final
@dataclass(frozen=True, eq=False)
class Space:
    """A model's input domain in the user's columns, with some `rows` as points in it.

    `numbers` has those rows' numbers in the data file. If it is empty, the rows are synthetic.
    """

    fields: tuple[Field, ...]
    encoders: tuple[Encoder, ...]  # for the model, and for any other that it is compared with
    rows: Floats
    numbers: Ints
    written: Callable[[Floats], Any]  # a point, as `predict` takes it
    ties: tuple[Tie, ...] = ()
    ids: Callable[[int], dict[str, Any]] = lambda number: {}
    unread: Sequence[str] = ()  # the other columns of the training table
    scope: str = ""  # a phrase to add to the region's description
    aliases: Mapping[str, str] = field(default_factory=dict)  # a column, by a shorter name for it
    refusals: Mapping[str, str] = field(default_factory=dict)  # why no claim can free a column
    most_copies: int = 1  # the most fields that one cell fills, as in a series with gaps

    @cached_property
    def domain(self) -> Domain:
        return Domain(tuple(each.variable for each in self.fields), self.ties)

    @cached_property
    def columns(self) -> dict[str, list[int]]:
        """The indices into `fields` of each column's variables; a forecast has one per step."""
        indices: dict[str, list[int]] = {}
        for i, each in enumerate(self.fields):
            if each.is_shown:
                indices.setdefault(each.column, []).append(i)
        return indices

    @property
    def names(self) -> list[str]:
        """Every name by which a claim may refer to a column."""
        return [*self.columns, *self.aliases, *self.unread]

    def column(self, given: object) -> str:
        """Return the model's spelling of a column's name, even if the column is not an input."""
        if (name := name_among(given, self.names)) is None:
            raise unknown("input of this model named", given, self.columns)
        return self.aliases.get(name, name)

    def free_column(self, given: object) -> str:
        """Return the model's name for a column that a claim varies, or raise if it cannot vary."""
        if name := name_among(given, self.refusals):
            raise GlassfoldError(self.refusals[name])
        return self.column(given)

    def changed(self, places: Sequence[int], change: Callable[[int, Field], Variable]) -> "Space":
        fields = list(self.fields)
        for i in places:
            fields[i] = fields[i].over(change(i, fields[i]))
        return replace(self, fields=tuple(fields))

    def at(self, rows: Any) -> "Space":
        return replace(self, rows=self.rows[rows], numbers=self.numbers[rows])

    def described(self, columns: Iterable[str] | None = None) -> list[str]:
        each = self.columns
        return [
            self.fields[each[name][0]].described() + ", at each step" * (len(each[name]) > 1)
            for name in (each if columns is None else columns)
        ]
