"""Importing an estimator, or a file of trees, as a model of the user's table."""

import functools
from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from glassfold.core.primitives.affine import Rescale
from glassfold.core.term import Network
from glassfold.core.values import Fixed
from glassfold.data.notes import note, silence
from glassfold.data.readers.cells import FLAGS, text_key
from glassfold.data.readers.tables import Table
from glassfold.data.schema.columns import BLANK_TO_PANDAS
from glassfold.data.schema.targets import Classes, Target
from glassfold.errors import GlassfoldError, counted, listed
from glassfold.formats.agreement import Agreement
from glassfold.model.importing import checking, columns
from glassfold.model.importing.loaded import LoadedSource
from glassfold.model.importing.schema import cells_as_given, outputs_on, with_schema
from glassfold.ndarrays import Floats, Ints
from glassfold.tasks.options import Options
from glassfold.tasks.table.roles import Roles

if TYPE_CHECKING:
    from glassfold.formats.estimators.translation import ConvertedEstimator

_NUDGE = 1e-9  # of a logit: above the rounding of a sum of trees, and below any that is printed


def _as_pandas_reads(table: Table, name: str) -> pd.Series:
    if not table.matches(name):
        wholes = [whole for whole in table.names if name.startswith(f"{whole}_")]
        hint = f"It has {listed(table.names)}."
        if wholes:
            hint = (
                f"If pd.get_dummies made it from {wholes[-1]!r}, give the table after that step, "
                "or import a pipeline with a OneHotEncoder."
            )
        raise GlassfoldError(f"{table.source} lacks the model's column {name!r}. {hint}")
    cells = table.column(name)
    if cells.typed is not None:
        return cells.typed.reset_index(drop=True).rename(name)
    texts = pd.Series(cells.texts(), dtype=object, name=name)
    is_blank = texts.isin(BLANK_TO_PANDAS)
    if np.all(cells.are_numbers() | is_blank):
        numbers = pd.Series(cells.numbers(), name=name)
        is_whole = all(text.lstrip("+-").isdecimal() and len(text) < 16 for text in texts.unique())
        return numbers.astype(int) if is_whole else numbers
    if set(map(text_key, texts[~is_blank].unique())) <= {"true", "false"}:
        return texts.map(lambda text: FLAGS.get(text_key(text))).map({"yes": True, "no": False})
    return texts.mask(is_blank)


def load_estimator(
    source: Any, table: Table, names: list[str], roles: Roles, options: Options
) -> LoadedSource:
    """Import an estimator, or a file of trees. `names` are the columns that it may read."""
    from glassfold.formats.estimators.translation import convert_estimator  # it loads scikit-learn
    from glassfold.formats.estimators.trials import Sample

    read = functools.cache(functools.partial(_as_pandas_reads, table))
    with silence():
        converted = convert_estimator(source, Sample(table.source, names, read, roles.categorical))
    _note_guesses(converted)
    options = replace(options, kind="classification" if converted.is_classifier else "regression")
    decision = converted.assembly.decision if options.threshold is None else None
    if decision:
        label = converted.classes[decision.positive]
        if options.positive is not None and str(options.positive) != str(label):
            raise GlassfoldError(
                f"The model's threshold is for the class {str(label)!r}, so --positive cannot name "
                "another. Leave it out, or give --threshold too."
            )
        options = replace(options, threshold=decision.threshold, positive=label)

    def finish(net: Network, target: Target, xs: Any) -> Network:
        if not isinstance(target, Classes):
            return columns.fit_outputs_to_target(net, target, lambda n: np.asarray(n.batch(xs)))
        return _with_ties_broken(net, target, converted, decision is not None)

    shares, has_cuts = converted.shares, not converted.uses.is_affine
    loaded, raw = with_schema(
        shares,
        converted.network,
        roles,
        options,
        converted.classes,
        finish,
        has_cuts=has_cuts,
        numbers_classes=True,
    )
    if (forest := converted.bare_forest) and forest.incomplete:
        loaded = _refusing_unknown(loaded, {converted.trials.names[i] for i in forest.incomplete})
    if forest and forest.run is None:
        return loaded._replace(
            agreement=Agreement(forest.library, None, hindrance=str(forest.hindrance))
        )
    schema, trials = loaded.task.columns, converted.trials  # type: ignore[union-attr]
    cells = cells_as_given(table, schema, shares)
    # A column that was found to have no effect is given too, in case it has one after all.
    idle = {i: read(trials.names[i]) for i in converted.uses.opaque if i is not None}
    given = trials.table(idle | dict(zip(trials.columns, cells, strict=True)), len(table))

    def run(rows: Ints) -> Floats:
        return converted.run_source(given.iloc[rows] if hasattr(given, "iloc") else given[rows])

    ours = converted.in_source_terms(outputs_on(raw, table, schema))
    odd = checking.odd_cells(cells, shares)
    return loaded._replace(
        agreement=checking.compare_on_rows(converted.library, run, ours, table, odd)
    )


def _refusing_unknown(loaded: LoadedSource, names: Collection[str]) -> LoadedSource:
    """Make a model refuse any category of these columns that it has no name for."""
    task: Any = loaded.task
    marked = (replace(c, is_incomplete=True) if c.name in names else c for c in task.columns)
    return loaded._replace(task=replace(task, columns=tuple(marked)))


def _note_guesses(converted: "ConvertedEstimator") -> None:
    """Say what was assumed where the source does not store it."""
    forest, names = converted.bare_forest, converted.trials.names
    if forest and not forest.names and len(names) > 1:
        note(f"The model's inputs were taken to be {listed(names, most=12)}, in this order.")
    if forest and (coded := [names[i] for i in sorted(forest.unnamed)]):
        note(
            f"The model stores no values for the categories of {listed(coded)}, so the table was "
            "taken to have the same codes as in training."
        )
    if converted.is_classifier and not forest and not hasattr(converted.source, "predict_proba"):
        note(
            "The estimator gives no probabilities, so glassfold computes them as a softmax of its "
            "decision scores. They may not be calibrated."
        )


def _with_ties_broken(
    net: Network, target: Classes, converted: "ConvertedEstimator", has_threshold: bool
) -> Network:
    """Shift a classifier's logits by a hair, so that it breaks ties as the source does.

    Of equally likely classes it takes the first, and a probability at its threshold passes.
    """
    if (count := net.cod.size) != target.outputs:  # type: ignore[union-attr]
        raise GlassfoldError(
            f"The model tells {counted(count, 'class')} apart, but the target is "
            f"{target.describe()}. Give data that has every class."
        )
    if [*map(str, () if converted.classes is None else converted.classes)] != [*target.labels]:
        note(f"The model's classes were taken to be {listed(target.labels)}, in turn.")
    if has_threshold and target.threshold:
        exact = np.log(target.threshold / (1 - target.threshold))
        hair = float(np.float32(exact)) - exact + _NUDGE  # decisions round a threshold to float32
        shifts = hair * (np.arange(count) == target.positive_class)
    elif converted.assembly.link.name == "probabilities" and not target.threshold:
        shifts = -_NUDGE * np.arange(count)
    else:
        return net
    return net >> Rescale(net.cod, Fixed(1.0), Fixed(shifts))
