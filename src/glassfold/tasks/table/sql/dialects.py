"""What differs between the SQL of PostgreSQL, DuckDB and SQLite. Every argument that is called a
cell, a text or an index is itself SQL."""

import abc
import re
from collections.abc import Iterable
from decimal import Decimal
from typing import ClassVar, final

from glassfold.errors import GlassfoldError

# Drivers and shells would take these for parameters or escapes, even between quotes.
_SPECIAL = r"\x00-\x1f\x7f%\\"


class Dialect(abc.ABC):
    title: ClassVar[str]
    most_columns: ClassVar[int]
    fence: ClassVar[str]  # ends a subquery, so that its columns are not computed again at each use
    greatest: ClassVar[str] = "GREATEST"
    _collation: ClassVar[str] = '"C"'  # compares bytes
    _character: ClassVar[str] = "chr"

    @abc.abstractmethod
    def number(self, value: float) -> str:
        """Write a literal that is read as exactly this float64, and never as a decimal."""

    def text(self, value: str) -> str:
        quoted = "'" + value.replace("'", "''") + "'"
        spelt = re.sub(
            f"[{_SPECIAL}]", lambda c: f"' || {self._character}({ord(c[0])}) || '", quoted
        )
        return quoted if spelt == quoted else f"({spelt})"

    def can_hold(self, value: str) -> bool:
        return not re.search("[\ud800-\udfff]", value)

    def name(self, value: str) -> str:
        if not value or "\0" in value or not self.can_hold(value):
            raise GlassfoldError(f"No column can be named {value!r} in {self.title}.")
        return '"' + value.replace('"', '""') + '"'

    def name_key(self, value: str) -> bytes:
        """Return what the engine compares, to tell whether two names are the same."""
        return value.encode(errors="replace").lower()

    def as_text(self, cell: str) -> str:
        return f"CAST({cell} AS TEXT) COLLATE {self._collation}"

    @abc.abstractmethod
    def is_number(self, cell: str) -> str:
        """Test whether a cell has a numeric type."""

    @abc.abstractmethod
    def is_boolean(self, cell: str) -> str: ...

    @abc.abstractmethod
    def as_number(self, cell: str, may_be_any_type: bool = False) -> str:
        """Convert a cell that `is_number` to float64. A float32 is read as its shortest decimal."""

    def is_plain_number(self, text: str) -> str:
        """Test whether a text is a number such as -1.5 or 2e3, which a cast cannot fail on."""
        digits = "([0-9]{1,40}([.][0-9]{0,60})?|[.][0-9]{1,60})"
        return self._matches(text, f"^[-+]?{digits}([eE][-+]?[0-9]{{1,2}})?$")

    def fits(self, text: str, *patterns: str) -> str:
        """Test a text against patterns of letters, digits, `*` and `[ranges]`, as in a shell."""
        each = (f"^{p}$".removeprefix("^*").removesuffix("*$").replace("*", ".*") for p in patterns)
        return self._matches(text, "|".join(each))

    def _matches(self, text: str, expression: str) -> str:
        return f"regexp_matches({text}, {self.text(expression)})"

    @abc.abstractmethod
    def at(self, numbers: Iterable[str], index: str) -> str:
        """Look up an index, counted from 0, in an array of decimals, in constant time."""

    def first_day(self, month: str) -> str:
        """Count the days from 1970 to the start of a month, which is a text such as 2020-01."""
        return f"(CAST({month} || '-01' AS DATE) - DATE '1970-01-01')"

    def month(self, day: str) -> str:
        """Give the month, from 1, of a whole number of days since 1970."""
        return f"CAST(EXTRACT(MONTH FROM DATE '1970-01-01' + CAST({day} AS INTEGER)) AS INTEGER)"

    @property
    def requirement(self) -> str:
        """A condition on the database, without which the query would misread its own text."""
        return "TRUE"


@final
class Postgres(Dialect):
    title, most_columns = "PostgreSQL", 1664
    # This limits nothing, but the planner guesses that it keeps a tenth of the rows. Otherwise it
    # would expect so much work that it first compiles the query to machine code, which is slow.
    fence = " LIMIT (SELECT NULL::bigint)"
    _NUMERIC = "'{int2,int4,int8,float4,float8,numeric}'::regtype[]"

    def number(self, value: float) -> str:
        return f"{float(value)!r}::float8"

    def can_hold(self, value: str) -> bool:
        return "\0" not in value and super().can_hold(value)

    def name(self, value: str) -> str:
        quoted = super().name(value)
        escaped = re.sub(f"[{_SPECIAL}]", lambda found: f"\\{ord(found[0]):04X}", quoted)
        return quoted if escaped == quoted else f"U&{escaped}"

    def name_key(self, value: str) -> bytes:
        return value.encode(errors="replace")[:63]

    def is_number(self, cell: str) -> str:
        return f"pg_typeof({cell}) = ANY({self._NUMERIC})"

    def is_boolean(self, cell: str) -> str:
        return f"pg_typeof({cell}) = 'bool'::regtype"

    def as_number(self, cell: str, may_be_any_type: bool = False) -> str:
        by_text = f"{cell}::text::float8"
        is_single = f"pg_typeof({cell}) = 'float4'::regtype"
        direct = f"CASE WHEN {is_single} THEN {by_text} ELSE {cell}::float8 END"
        return by_text if may_be_any_type else direct

    def _matches(self, text: str, expression: str) -> str:
        return f"({text} ~ {self.text(expression)})"

    def at(self, numbers: Iterable[str], index: str) -> str:
        return f"('{{{','.join(numbers)}}}'::float8[])[{index} + 1]"

    @property
    def requirement(self) -> str:
        return "getdatabaseencoding() = 'UTF8'"


@final
class DuckDB(Dialect):
    title, most_columns, fence = "DuckDB", 20_000, ""

    def number(self, value: float) -> str:
        return text if "e" in (text := repr(float(value))) else f"{text}e0"

    def is_number(self, cell: str) -> str:
        return self._matches(f"typeof({cell})", "^(U?[A-Z]*INT(EGER)?|FLOAT|DOUBLE|DECIMAL.*[)])$")

    def is_boolean(self, cell: str) -> str:
        return f"typeof({cell}) = 'BOOLEAN'"

    def as_number(self, cell: str, may_be_any_type: bool = False) -> str:
        is_decimal = self._matches(f"typeof({cell})", "^(FLOAT|DECIMAL)")
        by_text = f"TRY_CAST(CAST({cell} AS TEXT) AS DOUBLE)"
        return f"CASE WHEN {is_decimal} THEN {by_text} ELSE TRY_CAST({cell} AS DOUBLE) END"

    def at(self, numbers: Iterable[str], index: str) -> str:
        return f"('[{','.join(numbers)}]'::DOUBLE[])[{index} + 1]"


@final
class SQLite(Dialect):
    title, most_columns, fence = "SQLite", 2000, " LIMIT -1 OFFSET 0"
    greatest, _collation, _character = "max", "BINARY", "char"

    def number(self, value: float) -> str:
        # It may round a shorter decimal to the neighbouring float.
        is_exact = Decimal(text := repr(float(value))) == Decimal(float(value))
        return text if is_exact else f"{value:.17e}"

    def is_number(self, cell: str) -> str:
        return f"typeof({cell}) IN ('real', 'integer')"

    def is_boolean(self, cell: str) -> str:
        return "FALSE"

    def as_number(self, cell: str, may_be_any_type: bool = False) -> str:
        return f"CAST({cell} AS REAL)"

    def is_plain_number(self, text: str) -> str:
        return f"{text} = CAST({text} AS NUMERIC)"  # comparing converts only a well-formed number

    def fits(self, text: str, *patterns: str) -> str:
        # A pattern sees nothing past a NUL.
        seen = f"CASE WHEN instr({text}, char(0)) THEN char(1) ELSE {text} END"
        return f"({' OR '.join(f'{seen} GLOB {self.text(pattern)}' for pattern in patterns)})"

    def at(self, numbers: Iterable[str], index: str) -> str:
        width = max(map(len, each := list(numbers))) + 1
        array = f"CAST('{''.join(number.ljust(width) for number in each)}' AS BLOB)"
        return f"CAST(substr({array}, ({index}) * {width} + 1, {width}) AS REAL)"

    def first_day(self, month: str) -> str:
        return f"(julianday({month} || '-01') - 2440587.5)"

    def month(self, day: str) -> str:
        return f"CAST(substr(date({day} + 2440587.5), 6, 2) AS INTEGER)"

    @property
    def requirement(self) -> str:
        return "length(CAST('a' AS BLOB)) = 1"  # its text is UTF-8


DIALECTS: dict[str, Dialect] = {"postgres": Postgres(), "duckdb": DuckDB(), "sqlite": SQLite()}
