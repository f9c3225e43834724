"""Hides the names of rare categories and classes, for a report that must reveal no rows."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from glassfold.data.schema.columns import CategoryColumn
from glassfold.data.schema.targets import Classes
from glassfold.review.validation.profile import Profile
from glassfold.tasks.protocol import Task


def hide_rare_names(task: Task, profile: Profile | None) -> Task:
    """Return the task with each rare class or category renamed, as "(rare 3)", for a report.

    A rare name can be a class, a category of an imported encoder, or any category of a model from
    an earlier release. If there is no rare name, the same task object is returned.
    """
    if profile is None:
        return task
    common = {histogram.name: histogram.common_categories for histogram in profile.inputs}
    changes: dict[str, Any] = {}
    if isinstance(task.target, Classes) and profile.target:
        labels = numbered_unless(profile.target.common_categories, task.target.labels)
        changes["target"] = replace(task.target, labels=labels)

    def hide(column: Any) -> Any:
        if not isinstance(column, CategoryColumn) or column.is_flag:
            return column
        names = numbered_unless(common.get(column.name, ()), column.names)
        return column if names == column.names else replace(column, spellings=names)

    if columns := getattr(task, "columns", ()):
        changes["columns"] = tuple(map(hide, columns))
    changes = {name: value for name, value in changes.items() if value != getattr(task, name)}
    return replace(task, **changes) if changes else task


def numbered_unless(common: Collection[str], names: Sequence[str]) -> tuple[str, ...]:
    """Replace each name that is not in `common` by "(rare N)", where N is its position from 1.

    >>> numbered_unless({"red"}, ["", "red", "teal"])
    ('', 'red', '(rare 3)')
    """
    return tuple(
        name if not name or name in common else f"(rare {number})"
        for number, name in enumerate(names, 1)
    )
