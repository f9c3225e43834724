"""Converts a fitted task and its parts to and from the JSON of a model file.

Each dataclass is stored under a tag, and its module is imported only when a file has that tag.
"""

import importlib
import sys
from dataclasses import fields, is_dataclass
from typing import Any

from glassfold.core.term import Network

# The class of each record, by its tag in the model file. The tags and the classes' fields are part
# of the file's format.
PLACES = {
    "table": "tasks.table.task.TableTask",
    "image": "tasks.image.task.ImageTask",
    "forecast": "tasks.forecast.task.ForecastTask",
    "text": "tasks.text.task.TextTask",
    "tree": "tasks.tree.task.TreeTask",
    "translation": "tasks.translation.task.TranslationTask",
    "pretrained_text": "tasks.pretrained.text.PretrainedTextTask",
    "pretrained_pair": "tasks.pretrained.pairs.PairTask",
    "similarity": "tasks.pretrained.similarity.SimilarityTask",
    "tagging": "tasks.pretrained.tags.TagTask",
    "tags": "tasks.pretrained.tags.Tags",
    "answering": "tasks.pretrained.answers.AnswerTask",
    "answer": "tasks.pretrained.answers.Answer",
    "pretrained_image": "tasks.pretrained.image.PretrainedImageTask",
    "pieces": "data.schema.pieces.PretrainedTokenizer",
    "language_model": "tasks.language.task.LanguageTask",
    "circuit": "tasks.language.circuit_task.CircuitTask",
    "next_token": "tasks.language.task.NextToken",
    "prompts": "tasks.language.prompts.Prompts",
    "framing": "data.readers.framing.Framing",
    "vector": "tasks.pretrained.heads.Vector",
    "classes": "data.schema.targets.Classes",
    "quantity": "data.schema.targets.Quantity",
    "number": "data.schema.columns.NumberColumn",
    "date": "data.schema.columns.DateColumn",
    "category": "data.schema.columns.CategoryColumn",
    "reading": "tasks.forecast.layout.SeriesColumn",
    "memories": "tasks.forecast.windowed.Memories",
    "scaling": "tasks.forecast.scaling.TargetScaling",
    "clock": "data.schema.series.TimeColumn",
    "frequency": "data.schema.frequency.Frequency",
    "vocabulary": "data.schema.words.Vocabulary",
    "language": "data.schema.languages.Language",
    "variation": "tasks.variation.Variation",
    "roles": "tasks.table.roles.Roles",
    "trees": "tasks.table.old_trees.OldTrees",
    "intervals": "tasks.table.intervals.ConformalIntervals",
    "claim_step": "tasks.table.steps.Step",
    "terms": "tasks.table.shapes.Terms",
}
_TAGS = {f"glassfold.{place}": tag for tag, place in PLACES.items()}


def record(tag: str) -> Any:
    module, _, name = PLACES[tag].rpartition(".")
    return getattr(importlib.import_module(f"glassfold.{module}"), name)


def imported() -> dict[str, type]:
    """Return the classes whose modules have been imported, by their tags."""
    return {tag: record(tag) for at, tag in _TAGS.items() if at.rpartition(".")[0] in sys.modules}


def to_json(value: Any) -> Any:
    if is_dataclass(value) and not isinstance(value, Network):
        parts = {field.name: to_json(getattr(value, field.name)) for field in fields(value)}
        return {"is": _TAGS[f"{type(value).__module__}.{type(value).__name__}"], **parts}
    return [to_json(part) for part in value] if isinstance(value, tuple) else value


def from_json(value: Any) -> Any:
    if isinstance(value, dict):
        parts = {key: from_json(part) for key, part in value.items() if key != "is"}
        return record(value["is"])(**parts)
    return tuple(map(from_json, value)) if isinstance(value, list) else value
