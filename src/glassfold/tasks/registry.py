"""Which task some data and options mean, and a fitted task as JSON."""

from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from glassfold.data.columns import CategoryColumn, DateColumn, NumberColumn
from glassfold.data.frequency import Frequency
from glassfold.data.pairs import Language
from glassfold.data.series import Clock
from glassfold.data.targets import Classes, Quantity
from glassfold.data.words import Vocabulary
from glassfold.errors import GlassfoldError, choose
from glassfold.formats.pickles import pickle_by_tag
from glassfold.tasks.base import Options, Task
from glassfold.tasks.forecast import ForecastTask, Reading
from glassfold.tasks.image import ImageTask
from glassfold.tasks.table import TableTask
from glassfold.tasks.text import TextTask
from glassfold.tasks.translation import TranslationTask
from glassfold.tasks.tree import TreeTask
from glassfold.tasks.variation import Variation

TASKS: dict[str, type[Task]] = {
    task.name: task
    for task in (TableTask, ImageTask, ForecastTask, TextTask, TreeTask, TranslationTask)
}
_COMMON_OPTIONS = ("test", "net", "seed", "progress", "variation")
# A record's tag in the model file. The tags and the records' fields are part of its format.
RECORDS: dict[str, Any] = {
    **TASKS,
    "classes": Classes,
    "quantity": Quantity,
    "number": NumberColumn,
    "date": DateColumn,
    "category": CategoryColumn,
    "reading": Reading,
    "clock": Clock,
    "frequency": Frequency,
    "vocabulary": Vocabulary,
    "language": Language,
    "variation": Variation,
}
_TAGS = {record: tag for tag, record in RECORDS.items()}
pickle_by_tag(RECORDS)


def task_for(name: str | None, data: Any, options: Options) -> type[Task]:
    if name is None:
        is_folder = isinstance(data, str | Path) and Path(data).is_dir()
        signs = {"forecast": options.time, "text": options.text, "image": is_folder}
        name = next((task for task, sign in signs.items() if sign), "table")
    task = choose("task", name, TASKS)
    for option in fields(options):
        is_given = getattr(options, option.name) is not None
        if is_given and option.name not in (*_COMMON_OPTIONS, *task.options):
            raise GlassfoldError(f"The option {option.name} does not apply to the {name} task.")
    return task


def to_json(value: Any) -> Any:
    if is_dataclass(value):
        parts = {field.name: to_json(getattr(value, field.name)) for field in fields(value)}
        return {"is": _TAGS[type(value)], **parts}
    return [to_json(part) for part in value] if isinstance(value, tuple) else value


def from_json(value: Any) -> Any:
    if isinstance(value, dict):
        parts = {key: from_json(part) for key, part in value.items() if key != "is"}
        return RECORDS[value["is"]](**parts)
    return tuple(map(from_json, value)) if isinstance(value, list) else value
