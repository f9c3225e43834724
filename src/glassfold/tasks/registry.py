"""Which task some data and options mean, and a fitted task as JSON."""

from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from glassfold.data.readers.framing import Framing
from glassfold.data.schema.columns import CategoryColumn, DateColumn, NumberColumn
from glassfold.data.schema.frequency import Frequency
from glassfold.data.schema.languages import Language
from glassfold.data.schema.pieces import Pieces
from glassfold.data.schema.series import Clock
from glassfold.data.schema.targets import Classes, Quantity
from glassfold.data.schema.words import Vocabulary
from glassfold.errors import GlassfoldError, choose
from glassfold.formats.pickles import pickle_by_tag
from glassfold.formats.pretrained.checkpoint import is_checkpoint
from glassfold.tasks.forecast.layout import Reading
from glassfold.tasks.forecast.scaling import Scaling
from glassfold.tasks.forecast.task import ForecastTask
from glassfold.tasks.forecast.windowed import Memories
from glassfold.tasks.image.task import ImageTask
from glassfold.tasks.options import Options
from glassfold.tasks.pretrained.heads import Vector
from glassfold.tasks.pretrained.image import PretrainedImageTask
from glassfold.tasks.pretrained.text import PretrainedTextTask
from glassfold.tasks.protocol import Task
from glassfold.tasks.table.boosting import Trees
from glassfold.tasks.table.intervals import Intervals
from glassfold.tasks.table.roles import Roles
from glassfold.tasks.table.shapes import Terms
from glassfold.tasks.table.task import TableTask
from glassfold.tasks.text.task import TextTask
from glassfold.tasks.translation.task import TranslationTask
from glassfold.tasks.tree.task import TreeTask
from glassfold.tasks.variation import Variation

TASKS: dict[str, type[Task]] = {
    task.name: task
    for task in (TableTask, ImageTask, ForecastTask, TextTask, TreeTask, TranslationTask)
}
# A record's tag in the model file. The tags and the records' fields are part of its format.
RECORDS: dict[str, Any] = {
    **TASKS,
    "pretrained_text": PretrainedTextTask,
    "pretrained_image": PretrainedImageTask,
    "pieces": Pieces,
    "framing": Framing,
    "vector": Vector,
    "classes": Classes,
    "quantity": Quantity,
    "number": NumberColumn,
    "date": DateColumn,
    "category": CategoryColumn,
    "reading": Reading,
    "memories": Memories,
    "scaling": Scaling,
    "clock": Clock,
    "frequency": Frequency,
    "vocabulary": Vocabulary,
    "language": Language,
    "variation": Variation,
    "roles": Roles,
    "trees": Trees,
    "intervals": Intervals,
    "terms": Terms,
}
_TAGS = {record: tag for tag, record in RECORDS.items()}
pickle_by_tag(RECORDS)


def task_for(options: Options) -> type[Task]:
    is_folder = isinstance(options.data, str | Path) and Path(options.data).is_dir()
    signs = {"forecast": options.time, "text": options.text, "image": is_folder}
    implied = next((name for name, sign in signs.items() if sign), "table")
    task = choose("task", implied if options.task is None else options.task, TASKS)
    options.check(task.name)
    if not is_checkpoint(options.net):
        if options.fine_tune:
            raise GlassfoldError(
                "Only a pretrained network is fine-tuned. Name one: --net hf:NAME."
            )
        return task
    if task.name not in ("text", "image") or (task.name == "text" and options.text is None):
        raise GlassfoldError(
            "A pretrained network learns from text or from pictures. Name the column of text with "
            "--text, or give a folder of pictures."
        )
    return PretrainedTextTask if task.name == "text" else PretrainedImageTask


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
