"""Where to find the functions and classes that stored pickles refer to by name."""

import importlib

# A pickled architecture refers to the functions and classes that build its layers. When one of
# them is moved or renamed, add a line here from its old place to its new one.
MOVED: dict[str, str] = {
    "core.combinators.split_context": "core.types.split_context",
    "core.combinators.with_context": "core.types.with_context",
    "core.erosion.pull_erosion": "core.semantics.erosion.pull_erosion",
    "core.losses._Pulled": "core.semantics.erosion._Pulled",
    "core.primitives.base.axis_of": "core.primitives.families.axis_of",
    "core.term.Site": "core.term.BuildSite",
    "layers.cells.gru": "layers.recurrent.gru",
    "layers.cells.lstm": "layers.recurrent.lstm",
    "layers.cells.recursive": "layers.recurrent.recursive",
    "layers.cells.rnn": "layers.recurrent.rnn",
    "layers.cells.tree_lstm": "layers.recurrent.tree_lstm",
}

# The first release pickled the parts of a Model by class. These are the classes' record tags.
FIRST_RELEASE_TAGS = {
    "data.columns.CategoryColumn": "category",
    "data.columns.DateColumn": "date",
    "data.columns.NumberColumn": "number",
    "data.frequency.Frequency": "frequency",
    "data.pairs.Language": "language",
    "data.series.Clock": "clock",
    "data.targets.Classes": "classes",
    "data.targets.Quantity": "quantity",
    "data.words.Vocabulary": "vocabulary",
    "model.model.Model": "model",
    "tasks.evaluation.Evaluation": "evaluation",
    "tasks.forecast.ForecastTask": "forecast",
    "tasks.forecast.Reading": "reading",
    "tasks.image.ImageTask": "image",
    "tasks.origin.Origin": "origin",
    "tasks.table.TableTask": "table",
    "tasks.text.TextTask": "text",
    "tasks.translation.TranslationTask": "translation",
    "tasks.tree.TreeTask": "tree",
    "tasks.variation.Variation": "variation",
}


def look_up(module: str, name: str) -> object | None:
    """Return what a pickle calls `name` in one of glassfold's modules, or None if it is gone."""
    place = f"{module}.{name}".removeprefix("glassfold.")
    while place in MOVED:
        place = MOVED[place]
    module, _, name = f"glassfold.{place}".rpartition(".")
    try:
        return getattr(importlib.import_module(module), name, None)
    except ModuleNotFoundError:
        return None
