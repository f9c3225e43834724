"""Builds one SELECT from named values. Each is computed once, in a step after those that it reads.

Engines limit how deeply an expression may nest, so long sums and searches are balanced.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import final

import numpy as np

from glassfold.errors import GlassfoldError
from glassfold.ndarrays import Floats
from glassfold.tasks.table.sql.dialects import Dialect

_NAMED = re.compile("\0([0-9]+)\0")  # no literal holds a NUL, so no user's text looks like this
_AT_ONCE = 24  # terms of a sum, or arguments of a function
_FEW = 4  # cases that are tried in turn
_SPLITTER, _LEAST_NORMAL = 2.0**29 + 1, 2.0**-126  # of float32


@final
class Query:
    def __init__(self, dialect: Dialect, digits: int) -> None:
        self.dialect, self.number, self.text = dialect, dialect.number, dialect.text
        self.refusals: list[str] = []  # a row for which any of these holds gets no answer
        self._digits = digits  # of the numbers in a table
        self._names: dict[str, str] = {}
        self._values: list[str] = []
        self._columns: list[set[str]] = []  # of `input`, that each value depends on

    def cell(self, column: str) -> str:
        name = self.let(f"input.{self.dialect.name(column)}")
        self._columns[_reads(name)[0]].add(column)
        return name

    def let(self, value: str) -> str:
        """Return a name for this value, which other values may use any number of times."""
        if _NAMED.fullmatch(value):
            return value
        if value not in self._names:
            self._names[value] = f"\0{len(self._values)}\0"
            self._values.append(value)
            self._columns.append(self.columns_of(value))
        return self._names[value]

    def columns_of(self, value: str) -> set[str]:
        return set[str]().union(*(self._columns[i] for i in _reads(value)))

    def at(self, table: Floats, index: str) -> str:
        """Look up an index, counted from 0, in a table of numbers."""
        if not np.ptp(table):
            return self.number(table[0])
        if np.array_equal(table, table[1] * np.arange(len(table))):
            return f"{self.number(table[1])} * ({index})"
        return self.dialect.at((f"{x:.{self._digits}g}" for x in table.tolist()), index)

    def greatest(self, values: Sequence[str]) -> str:
        return grouped(values, lambda some: f"{self.dialect.greatest}({', '.join(some)})")

    def to_multiple(self, value: str, unit: float = 1.0) -> str:
        """Round to a multiple of a power of two, with ties to even, as `np.round` does."""
        shift = self.number(1.5 * 2.0**52 * unit)
        return f"(({value} + {shift}) - {shift})"

    def to_float32(self, value: str) -> str:
        """Round a number that is within the range of float32, by Veltkamp's splitting."""
        x = self.let(value)
        wide, tiny = f"{x} * {self.number(_SPLITTER)}", self.to_multiple(x, 2.0**-149)
        is_tiny = f"abs({x}) < {self.number(_LEAST_NORMAL)}"
        return self.let(case([(is_tiny, tiny)], f"{wide} - ({wide} - {x})"))

    def is_at_most(self, value: str, cut: float) -> str:
        """Compare with a cut, or with the next float if that is the rounder number."""
        above = float(np.nextafter(cut, np.inf))
        if len(repr(above)) < len(repr(float(cut))) and cut:
            return f"{value} < {self.number(above)}"
        return f"{value} <= {self.number(cut)}"

    def by_range(self, value: str, cuts: Sequence[float], results: Sequence[str]) -> str:
        """Give the result whose index is the number of `cuts` below the value, by bisection."""
        if len(results) <= _FEW:
            tests = (self.is_at_most(value, cut) for cut in cuts)
            return case([*zip(tests, results, strict=False)], results[-1])
        half = len(cuts) // 2
        below = self.by_range(value, cuts[:half], results[: half + 1])
        above = self.by_range(value, cuts[half + 1 :], results[half + 1 :])
        return case([(self.is_at_most(value, cuts[half]), below)], above)

    def by_key(self, value: str, results: Sequence[tuple[str, str]]) -> str:
        """Give the result beside the literal that equals the value, or NULL. They are in order."""
        if len(results) <= 2 * _FEW:
            return case([(f"{value} = {key}", result) for key, result in results], "NULL")
        half = len(results) // 2
        below, above = self.by_key(value, results[:half]), self.by_key(value, results[half:])
        return case([(f"{value} < {results[half][0]}", below)], above)

    def select(self, outputs: Sequence[tuple[str, str]], remarks: Sequence[str]) -> str:
        """Write the query that gives these named columns. Values that they do not need are left
        out, and each step passes on only what a later one reads."""
        wanted = [(name, self.let(value)) for name, value in outputs]
        steps = list[int]()
        for value in self._values:
            steps.append(1 + max((steps[i] for i in _reads(value)), default=0))
        final = [_reads(value)[0] for _, value in wanted]
        last = max(steps[i] for i in final)
        kept_until = dict.fromkeys(final, last)
        for i in reversed(range(len(steps))):
            for read in _reads(self._values[i]) if i in kept_until else ():
                kept_until[read] = max(kept_until.get(read, 0), steps[i] - 1)
        parts = (self._step(step, steps, kept_until) for step in range(1, last + 1))
        columns = (f"  scored.{value} AS {self.dialect.name(name)}" for name, value in wanted)
        lines = ["SELECT", *(f"  -- {remark}" for remark in remarks), ",\n".join(columns)]
        lines += ["FROM (WITH", ",\n".join(parts), f"SELECT * FROM step{last}) AS scored\n"]
        return _NAMED.sub(r"v\1", "\n".join(lines))

    def _step(self, step: int, steps: list[int], kept_until: Mapping[int, int]) -> str:
        live = sorted(i for i, until in kept_until.items() if steps[i] <= step <= until)
        if len(live) > self.dialect.most_columns:
            raise GlassfoldError(
                f"This model needs {len(live):,} columns at once in SQL, and {self.dialect.title} "
                f"allows {self.dialect.most_columns:,}. Use --dialect duckdb, or --mlflow."
            )
        passed = ", ".join(f"v{i}" for i in live if steps[i] < step)
        new = [f"{self._values[i]} AS v{i}" for i in live if steps[i] == step]
        columns = ",\n  ".join(filter(None, [passed, *new]))
        source = f"step{step - 1}" if step > 1 else "input"
        return f"step{step} AS (SELECT\n  {columns}\nFROM {source}{self.dialect.fence})"


def _reads(value: str) -> list[int]:
    return [*map(int, set(_NAMED.findall(value)))]


def case(results: Sequence[tuple[str, str]], otherwise: str = "NULL") -> str:
    """Give the result beside the first condition that holds."""
    whens = " ".join(f"WHEN {test} THEN {result}" for test, result in results)
    return f"CASE {whens}{f' ELSE {otherwise}' * (otherwise != 'NULL')} END" if whens else otherwise


def grouped(parts: Sequence[str], join: Callable[[Sequence[str]], str]) -> str:
    while len(parts) > 1:
        groups = (parts[at : at + _AT_ONCE] for at in range(0, len(parts), _AT_ONCE))
        parts = [join(group) if len(group) > 1 else group[0] for group in groups]
    return parts[0]


def joined(operator: str, parts: Sequence[str]) -> str:
    """Join values by an associative operator, such as + or OR."""
    return grouped(parts, lambda some: f"({f' {operator} '.join(some)})")
