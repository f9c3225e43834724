"""Says in words what a statement claims. Every word comes from the fields that were checked."""

import textwrap
from collections.abc import Iterable
from typing import Any

import numpy as np

from glassfold_check.claims import FALL
from glassfold_check.columns import DAY, keys_of
from glassfold_check.domains import ABSENT
from glassfold_check.statements import CHARGE, SURCHARGE, Statement

_MOST_SHOWN = 8


def _figure(x: float) -> str:
    return repr(float(x)).removesuffix(".0")


def _listed(texts: Iterable[str], last: str = "and") -> str:
    *others, final = [*texts] or ["nothing"]
    return f"{', '.join(others)} {last} {final}" if others else final


def _value(statement: Statement, name: str, x: float) -> str:
    """Write a cell. Texts are quoted, so that none can pass for the checker's own words."""
    kind = statement.region.schemas[name][0]["is"]
    if kind == "category":
        key = statement.region.given[name]["values"][int(x)]
        return "any other value" if key is None else repr(key) if key else "blank"
    if x == ABSENT:
        return "missing"
    return (
        str(np.datetime64(int(x), "s")).removesuffix("T00:00:00") if kind == "date" else _figure(x)
    )


def _row(statement: Statement, point: Any, unlike: Any = None) -> str:
    cells = enumerate(statement.region.names)
    kept = ((name, point[i]) for i, name in cells if unlike is None or point[i] != unlike[i])
    return _listed(f"{name!r} = {_value(statement, name, x)}" for name, x in kept)


def _covers_domain(statement: Statement, name: str) -> bool:
    """Tell whether a column takes every value that the model's file says it may have."""
    column, given = statement.region.schemas[name][0], statement.region.given[name]
    if column["is"] == "category":
        variable = statement.region.domain.variables[statement.region.names.index(name)]
        wanted = {key for key in keys_of(column) if key or column.get("allows_blank", True)}
        if column.get("has_unnamed"):
            wanted |= {None, *keys_of(statement.region.schemas[name][-1])} - {*keys_of(column)}
        return wanted <= {given["values"][int(x)] for x in variable.starts}
    unit = DAY if column["is"] == "date" else 1
    is_whole = column.get("whole") or column.get("has_hours") is False
    trained = *(column.get("range") or (-np.inf, np.inf)), is_whole, column["has_missing"]
    low, high, is_whole, allows_missing = column.get("domain") or trained
    low, high = np.rint([low * unit, high * unit]) if unit == DAY else (low, high)
    has_steps = given["step"] in (0, unit if is_whole else unit == DAY)
    has_span = any(first <= low and high <= last for first, last in given["spans"])
    return has_steps and has_span and (given["missing"] is True or not allows_missing)


def _values(statement: Statement, name: str) -> str:
    variable, given = (
        statement.region.domain.variables[statement.region.names.index(name)],
        statement.region.given[name],
    )
    if statement.region.schemas[name][0]["is"] == "category":
        return f"{name!r} is {_listed((_value(statement, name, x) for x in variable.starts), 'or')}"
    ends = ([_value(statement, name, x) for x in span] for span in given["spans"])
    spans = [low if low == high else f"from {low} to {high}" for low, high in ends]
    text = f"{name!r} is {_listed(spans + ['missing'] * (given['missing'] is True), 'or')}"
    if not given["step"] or not np.any(variable.starts < variable.stops):
        return text
    unit = " seconds" * (statement.region.schemas[name][0]["is"] == "date")
    return f"{text}, in multiples of {_figure(given['step'])}{unit}"


def _region(statement: Statement, names: list[str]) -> list[str]:
    narrowed = [name for name in names if not _covers_domain(statement, name)]
    usual = f"{'every other' if narrowed else 'each'} column that varies has any value in the model's domain"
    return [
        *(_values(statement, name) for name in narrowed),
        *[usual] * (len(narrowed) < len(names)),
    ]


def _inputs(statement: Statement) -> tuple[str, list[str]]:
    """Return a phrase for the inputs, and a line for each thing that limits them."""
    names, rows, claim = statement.region.names, statement.rows, statement.claim
    if rows is None or statement.kind == "nearest":
        return "the inputs where:", _region(statement, names)
    numbers, free = statement.arrays["numbers"], [name for name in names if name in statement.free]
    which = f"row {numbers[0]}" if len(rows) == 1 else f"each of {len(rows):,} rows"
    lines = [f"the row is {_row(statement, rows[0])}"]
    if len(rows) > 1:
        more = ", ..." * (len(rows) > _MOST_SHOWN)
        lines = [
            f"the rows are in the certificate, as {', '.join(map(str, numbers[:_MOST_SHOWN]))}{more}"
        ]
    lines += [f"{_listed(map(repr, free))} may vary", *_region(statement, free)] * bool(free)
    for name, moves in claim.get("vary", {}).items():
        amounts = [_figure(moves["by"])] * bool(moves["by"] or not moves["share"])
        amounts += [f"{moves['share']:.10%} of its value".replace(".0000000000", "")] * bool(
            moves["share"]
        )
        limits = (
            " but not out past {} or {}".format(*map(_figure, moves["limits"]))
            if "limits" in moves
            else ""
        )
        lines.append(
            f"{name!r} may move by {' plus '.join(amounts)}{limits}, while {_values(statement, name)}"
        )
    kept = [repr(name) for name in names if name not in free and name not in claim.get("vary", {})]
    return f"{which}, where:", [
        *lines,
        f"{_listed(kept)} {'stay as they are' if kept[1:] else 'stays as it is'}",
    ]


def _measure(statement: Statement, output: str | None) -> str:
    return (
        f"the predicted {statement.target.name!r}"
        if output is None
        else f"the probability of {output!r}"
    )


def _range(statement: Statement, ends: Any) -> str:
    limits = (
        f"at {word} {_figure(ends[key])}"
        for key, word in (("low", "least"), ("high", "most"))
        if ends[key] is not None
    )
    return f"{_measure(statement, ends['output'])} is {' and '.join(limits) or 'any number'}"


def _goal(statement: Statement) -> str:
    goal = statement.claim["goal"]
    if "class" not in goal:
        return _range(statement, goal)
    return f"the decision is {'not ' * (goal['is_wanted'] is not True)}{goal['class']!r}"


def _claim(statement: Statement) -> str:
    claim, target, columns = statement.claim, statement.target, _listed(map(repr, statement.free))
    each = "each class's probability" if target.labels else _measure(statement, None)
    match statement.kind:
        case "always":
            return f"the decision is {claim['class']!r}"
        case "range":
            return _range(statement, claim)
        case "order":
            way = "falls" if claim["sign"] > 0 else "rises"
            return f"{_measure(statement, claim['output'])} never {way} as {columns} rises"
        case "ignores" if claim["within"] is None:
            return f"changing only {columns} never changes the decision"
        case "ignores":
            return f"changing only {columns} moves {each} by at most {_figure(claim['within'])}"
        case "agrees":
            other = f"the model with the checksum {statement.files[1].checksum}"
            if claim["within"] is None:
                return f"the decision is that of {other}"
            return f"{each} is within {_figure(claim['within'])} of that of {other}"
        case "steady" if claim["within"] is None:
            return "the decision is that of the row itself"
        case "steady":
            share = f" plus {_figure(100 * claim['share'])}% of it" * bool(claim["share"])
            return f"{_measure(statement, claim['output'])} is the row's own, to within {_figure(claim['within'])}{share}"
    near = (
        ""
        if claim["least"] is None
        else f" within a distance of {_figure(claim['least'])} from the row"
    )
    few = (
        ""
        if claim["most_changes"] is None
        else f" that changes at most {_figure(claim['most_changes'])} columns"
    )
    margin = (
        f", with {_figure(claim['margin'])}{' in log-odds' * bool(target.labels)} to spare"
        * bool(claim["margin"])
    )
    return f"there is no input{near}{few} for which {_goal(statement)}{margin}"


def _distance(statement: Statement) -> list[str]:
    claim, names = statement.claim, statement.region.names
    scales = (
        f"{_figure(claim['scales'][name])} for {name!r}"
        for name in names
        if claim["scales"].get(name)
    )
    ways = ((name, claim["trends"].get(name, 0)) for name in names)
    against = [f"{name!r} {'falls' if way > 0 else 'rises'}" for name, way in ways if way]
    assert statement.rows is not None
    return [
        f"Row {statement.arrays['numbers'][0]} is {_row(statement, statement.rows[0])}.",
        f"Each column that changes adds {CHARGE:g} to the distance, and its change divided by its "
        f"scale: {_listed(scales)}. Any other change has the size 1."
        + f" It adds {SURCHARGE:g} more if {_listed(against, 'or')}."
        * bool(against),
    ]


def _witnesses(statement: Statement) -> list[str]:
    witnesses = statement.points("witnesses", statement.arrays["witnesses"].shape[1])
    first, last = witnesses[0, 0], witnesses[0, -1]
    if statement.kind == "nearest":
        assert statement.rows is not None
        distance = sum(term(first[[i]]).item() for i, term in statement.distance.items())
        changes = _row(statement, first, statement.rows[0])
        return [f"With {changes} changed, at a distance of {distance:.6g}, {_goal(statement)}."]
    if statement.is_proved:
        return [
            f"It fails if any one of {_listed(map(repr, statement.claim['needed']))} may vary too."
        ]
    other = f"; against the same with {_row(statement, last, first)}" * bool((first != last).any())
    return [
        f"{'A' if len(witnesses) == 1 else 'The first'} counterexample: {_row(statement, first)}{other}."
    ]


def _rounding(statement: Statement, is_close: bool) -> list[str]:
    if statement.kind == "order":
        most = f"{FALL * statement.target.scale:.2g}"
        return ["This is in real arithmetic" + f", to within {most}" * statement.is_proved + "."]
    close = "A witness is so close to the edge that it was confirmed only in real arithmetic."
    shared = " A part that two runs share is taken to give the same numbers in both."
    usual = "This allows for the network's rounding." + shared * (
        statement.kind in ("ignores", "agrees")
    )
    return [usual] * (statement.is_proved or not is_close) + [close] * is_close


def in_words(statement: Statement, is_close: bool) -> str:
    where, limits = _inputs(statement)
    verdict = "Proved" if statement.is_proved else "Refuted"
    name = f" (named {statement.given['name']!r})" if statement.given.get("name") else ""
    unread = [repr(name) for name in statement.free if name not in statement.region.names]
    lines = [f"{verdict}{name}: {_claim(statement)}.", f"That is {verdict.lower()} for {where}"]
    lines += [f"- {limit}" for limit in limits]
    lines += [f"The model does not read {_listed(unread)}."] * bool(unread)
    lines += _distance(statement) if statement.kind == "nearest" else []
    lines += _witnesses(statement) if "witnesses" in statement.arrays else []
    lines += _rounding(statement, is_close)
    return "\n".join(
        textwrap.fill(line, 100, subsequent_indent="  ", break_on_hyphens=False) for line in lines
    )
