"""How the records of an older format become those of today's.

A field that is added to a record needs nothing here: its default, which must give the old
behaviour, fills it in. Any other change raises `FORMAT` and adds a step.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

FORMAT = 2

Record: TypeAlias = dict[str, Any]


def _mark_preprocessing(record: Record, task: str | None) -> Record:
    """In format 1, only its name told which part of a model's network changes units."""
    names = {"table": "prepare", "image": "standardise", "forecast": "standardise"}
    if record["is"] == "named" and task in names and record["name"] == names[task]:
        return {**record, "is_preprocessing": True}
    return record


# From each format to the next. A step gets one record, and the name of the model's task, if any.
_STEPS: dict[int, Callable[[Record, str | None], Record]] = {1: _mark_preprocessing}


def migrated(value: Any, version: int, task: str | None = None) -> Any:
    """`value`, which was written in the format `version`, with each record in it up to date."""
    if isinstance(value, list):
        return [migrated(part, version, task) for part in value]
    if not isinstance(value, dict):
        return value
    record = {key: migrated(part, version, task) for key, part in value.items()}
    for older in range(version, FORMAT) if "is" in record else ():
        record = _STEPS[older](record, task)
    return record
