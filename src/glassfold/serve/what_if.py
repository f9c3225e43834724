"""What the what-if page shows of a table model: its columns, and how a row stands to its proofs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from glassfold.data.schema.targets import Classes
from glassfold.ndarrays import Floats
from glassfold.tasks.features import OTHER
from glassfold.tasks.spaces.conditions import conditions_of
from glassfold.tasks.spaces.fields import Field
from glassfold.tasks.spaces.space import Space

_WAYS = {"increasing": "never falls as {} rises", "decreasing": "never rises as {} rises"}


def _fields(space: Space) -> dict[str, Field]:
    return {name: space.fields[places[0]] for name, places in space.columns.items()}


def _step(field: Field) -> float:
    """Return a round step, of which a column's range has some hundreds."""
    step = 10.0 ** np.floor(np.log10(field.scale / 100)) if 0 < field.scale < np.inf else 1.0
    return float(max(1, step) if field.variable.is_whole else step)


def _typical(field: Field, values: Floats) -> float:
    """Return the commonest category that has a name, or a round number near the median."""
    if field.labels:
        counts = np.bincount(values.astype(int), minlength=len(field.labels))
        is_named = [label.rstrip("*") not in ("", OTHER) for label in field.labels]
        return float(max(field.variable.starts.astype(int), key=lambda i: (is_named[i], counts[i])))
    if not len(present := values[field.present.holds(values)]):
        return float(field.variable.starts[0])
    rounded = round(float(np.median(present)), -round(np.log10(_step(field))))
    return float(np.clip(rounded, *field.present.ends))


def typical_row(task: Any) -> dict[str, Any]:
    """Make up a row, in which each column has its own typical value."""
    space = task.input_space(None, None)
    return {
        name: field.written(_typical(field, space.rows[:, space.columns[name][0]]))
        for name, field in _fields(space).items()
    }


def _control(field: Field) -> dict[str, Any]:
    """Describe how the page is to ask for a column's value."""
    control: dict[str, Any] = {"name": field.column}
    if field.labels:
        return control | {"choices": [field.labels[int(i)] for i in field.variable.starts]}
    control["domain"] = field.described().removeprefix(f"{field.column} is ")
    if field.seconds or not 0 < field.scale < np.inf:
        return control
    step, (low, high) = _step(field), field.present.ends
    ends = [float(f"{end * step:.15g}") for end in (np.ceil(low / step), np.floor(high / step))]
    return control | {"slider": {"min": ends[0], "max": ends[1], "step": step}}


def claims_of(task: Any, kept: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Return the name and the conditions of each claim that the model was made to keep."""
    claims = [{"name": claim["name"], "where": claim.get("where") or []} for claim in kept]
    claims = [c | {"where": [c["where"]]} if isinstance(c["where"], str) else c for c in claims]
    if isinstance(target := task.target, Classes):
        measure = f"The probability of {target.labels[target.positive_class or 0]!r}"
    else:
        measure = f"The predicted {target.name}"
    for way, words in _WAYS.items():
        said = [np.ravel(c[way]).tolist() for c in kept if way in c and not c.get("where")]
        columns = (n for n in task.trained_claims()[way] if not any(n in each for each in said))
        claims += [{"name": f"{measure} {words.format(name)}", "where": []} for name in columns]
    return claims


def describe_page(task: Any) -> dict[str, Any]:
    target = task.target
    return {
        "target": target.name,
        "classes": target.values() if isinstance(target, Classes) else None,
        "favourable": target.favourable if isinstance(target, Classes) else None,
        "columns": [*map(_control, _fields(task.input_space(None, None)).values())],
        "row": typical_row(task),
    }


def standing(task: Any, claims: list[dict[str, Any]], row: dict[str, Any]) -> dict[str, Any]:
    """Return the columns in which a row is outside the domain, and which claims cover it."""
    space = task.input_space([row], 1)
    values = {name: space.rows[:, places[0]] for name, places in space.columns.items()}
    fields = _fields(space).items()
    outside = [name for name, field in fields if not field.variable.contains(values[name]).all()]

    def covers(where: list[str]) -> bool:
        return all(c.holds(values[c.column]).all() for c in conditions_of(space, where))

    covered = [c | {"covers_row": not outside and covers(c["where"])} for c in claims]
    return {"outside_domain": outside, "claims": covered}
