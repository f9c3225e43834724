"""Says in words what a statement claims. Every word comes from the fields that were checked, and
every text from the two files is quoted, so that none can pass for the checker's own words."""

import textwrap
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any

import numpy as np

from glassfold_check.kernel.domains import MISSING, Variable
from glassfold_check.kernel.intervals import Floats
from glassfold_check.reading import require
from glassfold_check.tables.claims import allowed_fall
from glassfold_check.tables.columns import DAY, keys_of
from glassfold_check.tables.statements import CHARGE, SURCHARGE, Statement

_MOST_SHOWN, _MOST_ROWS, _UNKNOWN = 8, 5, "a value that the model does not know"
_LONGEST_NAME = 1000
ONLY_REAL = "only in real arithmetic"  # said of whatever may not hold for `predict`
_WRAPPER = textwrap.TextWrapper(100, "", "  ", break_long_words=False, break_on_hyphens=False)


def _figure(x: float) -> str:
    return repr(float(x)).removesuffix(".0")


def _percent(share: float) -> str:
    return f"{Decimal(repr(float(share))).scaleb(2):f}%"


def _listed(texts: Iterable[str], last: str = "and") -> str:
    *others, final = [*texts] or ["nothing"]
    return f"{', '.join(others)} {last} {final}" if others else final


def _short(name: Any) -> str:
    """Check a text that only the certificate's author chose."""
    require(isinstance(name, str) and len(name) <= _LONGEST_NAME, "a name is no text, or too long")
    return name


class Wording:
    def __init__(self, statement: Statement) -> None:
        self.statement, self.claim, self.target = statement, statement.claim, statement.target
        self.region, self.names = statement.region, statement.region.names
        self.kinds = {name: columns[0]["is"] for name, columns in self.region.schemas.items()}
        self.variables = dict(zip(self.names, self.region.domain.variables, strict=False))

    def _column(self, name: str) -> str:
        """Quote a column's name. One that the model lacks must not look like one that it has."""
        return repr(name) if name in self.kinds else ascii(_short(name))

    def notes(self) -> Iterator[str]:
        """Say which words of the claim may not mean what they seem to."""
        if unread := [self._column(name) for name in self.statement.free if name not in self.kinds]:
            own = _listed(map(repr, self.names))
            yield f"The model does not read {_listed(unread)}. It reads only {own}."
        pairs = zip(self.target.labels, self.target.shown, strict=True)
        if renamed := [f"{label!r} as {shown!r}" for label, shown in pairs if label != shown]:
            yield f"A prediction shows {_listed(renamed)}."

    def _value(self, name: str, x: float) -> str:
        if self.kinds[name] == "category":
            key = self.region.given[name]["values"][int(x)]
            return _UNKNOWN if key is None else repr(key) if key else "blank"
        if x == MISSING:
            return "missing"
        if self.kinds[name] == "date":
            return str(np.datetime64(int(x), "s")).removesuffix("T00:00:00")
        return _figure(x)

    def _row(self, point: Floats, unlike: Floats | None = None) -> str:
        kept = (i for i in range(len(self.names)) if unlike is None or point[i] != unlike[i])
        return _listed(f"{self.names[i]!r} = {self._value(self.names[i], point[i])}" for i in kept)

    def orders(self, names: Iterable[str]) -> Iterator[str]:
        """Say what it means for any of these columns to rise, where the certificate chooses."""
        for name in (name for name in names if self.kinds.get(name) == "category"):
            places = range(len(self.region.given[name]["values"]))
            yield f"{name!r} rises in the order {', '.join(self._value(name, x) for x in places)}."

    def _is_domain(self, name: str) -> bool:
        """Tell whether a column takes just the values that the model's file says it may have. More
        would not do, since a counterexample could then lie outside them."""
        columns, given = self.region.schemas[name], self.region.given[name]
        column = columns[0]
        if self.kinds[name] == "category":
            wanted: set[str | None]
            wanted = {key for key in keys_of(column) if key or column.get("allows_blank", True)}
            if column.get("has_unnamed"):
                wanted |= {None, *keys_of(columns[-1])} - {*keys_of(column)}
            return wanted == {given["values"][int(x)] for x in self.variables[name].starts}
        is_whole = column.get("whole") or column.get("has_hours") is False
        trained = *(column.get("range") or (-np.inf, np.inf)), is_whole, column["has_missing"]
        *ends, is_whole, allows_missing = column.get("domain") or trained
        step = int(bool(is_whole))
        if self.kinds[name] == "date":
            ends, step = np.rint(np.multiply(ends, DAY)).tolist(), DAY if is_whole else 1
        found = given["spans"], given["step"], given["missing"] is True
        return found == ([ends], step, allows_missing) and not self._has_odd_end(name)

    def _values(self, name: str) -> str:
        variable, given = self.variables[name], self.region.given[name]
        if self.kinds[name] == "category":
            return f"{name!r} is {_listed((self._value(name, x) for x in variable.starts), 'or')}"
        ends = ([self._value(name, x) for x in span] for span in given["spans"])
        spans = [low if low == high else f"from {low} to {high}" for low, high in ends]
        text = f"{name!r} is {_listed(spans + ['missing'] * (given['missing'] is True), 'or')}"
        if not given["step"] or not np.any(variable.starts < variable.stops):
            return text
        unit = " seconds" * (self.kinds[name] == "date")
        ends_too = " or at those ends" * self._has_odd_end(name)
        return f"{text}, in multiples of {_figure(given['step'])}{unit}{ends_too}"

    def _has_odd_end(self, name: str) -> bool:
        """Tell whether a span has an end that is no multiple of its step."""
        if not (step := self.region.given[name]["step"]):
            return False
        ends = np.ravel(self.region.given[name]["spans"]).astype(float)
        multiples = Variable(np.array([-np.inf]), np.array([np.inf]), step)
        return bool(np.any(multiples.up(ends) != ends))

    def _ranges(self, names: list[str]) -> list[str]:
        lines = [self._values(name) for name in names if not self._is_domain(name)]
        if len(lines) < len(names):
            which = "every other" if lines else "each"
            lines.append(f"{which} column that varies has any value in the model's domain")
        return lines

    def _vary(self, name: str, moves: Any) -> str:
        amounts = [_figure(moves["by"])] * bool(moves["by"] or not moves["share"])
        amounts += [f"{_percent(moves['share'])} of its value"] * bool(moves["share"])
        text = f"{name!r} may move by {' plus '.join(amounts)}"
        if "limits" in moves:
            text += " but not out past {} or {}".format(*map(_figure, moves["limits"]))
        return f"{text}, while {self._values(name)}"

    def inputs(self) -> tuple[str, list[str]]:
        """Return a phrase for the inputs, and a line for each thing that limits them."""
        rows, vary = self.statement.rows, self.claim.get("vary", {})
        if rows is None or self.statement.kind == "nearest":
            return "the inputs", self._ranges(self.names)
        numbers = self.statement.arrays["numbers"]
        which = f"each of {len(rows):,} rows" if len(rows) > 1 else f"row {numbers[0]}"
        shown = zip(numbers, rows[:_MOST_ROWS], strict=False)
        lines = [f"row {number} is {self._row(row)}" for number, row in shown]
        if len(rows) > _MOST_ROWS:
            lines.append("the other rows are in the statement's tensor 'rows'")
        if free := [name for name in self.names if name in self.statement.free]:
            lines += [f"{_listed(map(repr, free))} may vary", *self._ranges(free)]
        lines += [self._vary(name, moves) for name, moves in vary.items()]
        kept = [repr(name) for name in self.names if name not in free and name not in vary]
        if "needed" in self.claim or len(kept) <= _MOST_SHOWN:
            return which, [*lines, f"the row keeps its {_listed(kept)}"] if kept else lines
        return which, [*lines, "the row keeps its other columns"]

    def _measure(self, output: str | None) -> str:
        if output is None:
            return f"the predicted {self.target.name!r}"
        return f"the probability of {output!r}"

    def _range(self, ends: Any) -> str:
        sides = (("least", ends["low"]), ("most", ends["high"]))
        limits = [f"at {word} {_figure(end)}" for word, end in sides if end is not None]
        return f"{self._measure(ends['output'])} is {' and '.join(limits) or 'any number'}"

    def _goal(self) -> str:
        if "class" not in (goal := self.claim["goal"]):
            return self._range(goal)
        return f"the decision is {'not ' * (goal['is_wanted'] is not True)}{goal['class']!r}"

    def _nearest(self) -> str:
        claim, text = self.claim, "there is no input"
        if claim["least"] is not None:
            text += f" within a distance of {_figure(claim['least'])} from the row"
        if claim["most_changes"] is not None:
            text += f" that changes at most {_figure(claim['most_changes'])} columns"
        margin = _figure(claim["margin"]) + " in log-odds" * bool(self.target.labels)
        return f"{text} for which {self._goal()}" + f", with {margin} to spare" * bool(
            claim["margin"]
        )

    def claimed(self) -> str:
        claim, free, within = self.claim, self.statement.free, self.claim.get("within")
        changing = f"changing only {_listed(map(self._column, free))}"
        each = "each class's probability" if self.target.labels else self._measure(None)
        other = f"the model with the SHA-256 {self.statement.files[-1].sha256}"
        match self.statement.kind:
            case "always":
                return f"the decision is {claim['class']!r}"
            case "range":
                return self._range(claim)
            case "order":
                way = "falls" if claim["sign"] > 0 else "rises"
                return (
                    f"{self._measure(claim['output'])} never {way} as {self._column(free[0])} rises"
                )
            case "ignores" if within is None:
                return f"{changing} never changes the decision"
            case "ignores":
                return f"{changing} moves {each} by at most {_figure(within)}"
            case "agrees" if within is None:
                return f"the decision is that of {other}"
            case "agrees":
                return f"{each} is within {_figure(within)} of that of {other}"
            case "steady" if within is None:
                return "the decision is that of the row itself"
            case "steady":
                most = _figure(within) + f" plus {_percent(claim['share'])}" * bool(claim["share"])
                return f"{self._measure(claim['output'])} is the row's own, to within {most}"
        return self._nearest()

    def distance(self, row: Floats) -> list[str]:
        scales, trends = self.claim["scales"], self.claim["trends"]
        scaled = (
            f"{_figure(scales[name])}{' seconds' * (kind == 'date')} for {name!r}"
            for name, kind in self.kinds.items()
            if scales.get(name) and kind != "category"
        )
        ways = {name: trends[name] for name in self.names if trends.get(name)}
        against = [f"{name!r} {'falls' if way > 0 else 'rises'}" for name, way in ways.items()]
        rule = (
            f"Each column that changes adds {CHARGE:g} to the distance, and its change divided by "
            f"its scale: {_listed(scaled)}. Any other change has the size 1."
        )
        rule += f" It adds {SURCHARGE:g} more if {_listed(against, 'or')}." * bool(against)
        number = self.statement.arrays["numbers"][0]
        return [f"Row {number} is {self._row(row)}.", rule, *self.orders(ways)]

    def witnesses(self) -> str:
        statement = self.statement
        witnesses = statement.points("witnesses", statement.arrays["witnesses"].shape[1])
        first, last = witnesses[0, 0], witnesses[0, -1]
        if statement.kind == "nearest" and statement.rows is not None:
            distance = sum(term(first[[i]]).item() for i, term in statement.distance.items())
            changes = self._row(first, statement.rows[0])
            return f"With {changes}, at a distance of {distance:.6g}, {self._goal()}."
        if statement.is_proved:
            needed = self.claim["needed"]
            limits = [self._values(name) for name in needed if not self._is_domain(name)]
            where = f", where {'; '.join(limits)}" * bool(limits)
            return (
                f"It fails if any one of {_listed(map(self._column, needed))} may vary too{where}."
            )
        which = "A" if len(witnesses) == 1 else "The first"
        other = f"; against the same with {self._row(last, first)}" * bool((first != last).any())
        return f"{which} counterexample: {self._row(first)}{other}."

    def rounding(self, is_close: bool) -> list[str]:
        kind, is_proved = self.statement.kind, self.statement.is_proved
        if kind == "order":
            most = f", to within {allowed_fall(self.statement):.2g}" * is_proved
            return [f"This is in real arithmetic{most}."]
        if self.statement.is_exact:
            return [
                "This is not about `predict`, whose rounding may give another verdict. The network "
                "is taken to compute with real numbers. A result that is compared with a range is "
                "first rounded as a prediction is."
            ]
        usual = "This allows for the network's rounding."
        if is_proved and kind in ("ignores", "agrees") and "labels" not in self.statement.arrays:
            usual += " A part that two runs share is taken to give the same numbers in both."
        close = f"A witness is so close to the edge that it was confirmed {ONLY_REAL}."
        return [usual] * (is_proved or not is_close) + [close] * is_close


def in_words(statement: Statement, is_close: bool) -> str:
    """`is_close` says that a witness was judged without the network's rounding."""
    words, verdict = Wording(statement), "Proved" if statement.is_proved else "Refuted"
    where, limits = words.inputs()
    heading = verdict + f" {ONLY_REAL}" * statement.is_exact
    lines = [f"{heading}: {words.claimed()}.", f"That is {verdict.lower()} for {where} where:"]
    lines += [f"- {limit}" for limit in limits]
    lines += words.notes()
    if statement.kind == "order":
        lines += words.orders(statement.free)
    if statement.kind == "nearest" and statement.rows is not None:
        lines += words.distance(statement.rows[0])
    if "witnesses" in statement.arrays:
        lines.append(words.witnesses())
    lines += words.rounding(is_close)
    if name := statement.given.get("name"):
        lines.append(f"Its author's name for it, which shows nothing, is {_short(name)!r}.")
    return "\n".join(map(_WRAPPER.fill, lines))
