"""Importing an ONNX file from skl2onnx, onnxmltools or CatBoost as a model of the user's table."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from glassfold.core.precision import DOUBLE
from glassfold.core.term import Network
from glassfold.core.wiring import graph
from glassfold.data.notes import note, silence
from glassfold.data.readers.tables import Table
from glassfold.data.schema.targets import Classes, Target
from glassfold.errors import GlassfoldError, counted, listed
from glassfold.formats.agreement import Agreement
from glassfold.formats.forests.imported import Link
from glassfold.formats.onnx.exporting import trial
from glassfold.formats.onnx.pipelines.pipeline import OnnxPipeline
from glassfold.formats.onnx.runtime import serialised, session_of
from glassfold.formats.shares import ColumnEffect
from glassfold.layers.activations import relu
from glassfold.model.importing import checking, columns
from glassfold.model.importing.loaded import LoadedSource
from glassfold.model.importing.schema import cells_as_given, outputs_on, with_schema
from glassfold.model.importing.table_inputs import TableInputs
from glassfold.ndarrays import Floats, Ints
from glassfold.tasks.options import Options
from glassfold.tasks.outputs import probabilities
from glassfold.tasks.table.roles import Roles

# Half of LinearClassifier's two scores, -s and s, are the logits of the sigmoid of s.
_LINKS = Link("logits"), Link("logits", 0.5), Link("one-versus-all")
_TIE = 2e-7  # of a logit: above the rounding of votes, so that a tie goes to the first class


def load_pipeline(
    file: OnnxPipeline, table: Table, names: list[str], roles: Roles, options: Options
) -> LoadedSource:
    """Import a converter's file. `names` are the columns that it may read."""
    read = _columns_read(file, table, names)
    with silence():
        effects = file.effects(
            {i: (name, table.column(name).numbers()) for i, name in read.items()}
        )
    is_classifier = file.labels or file.head.cod.size > 1  # type: ignore[union-attr]
    options = replace(
        options, kind="classification" if is_classifier else options.kind or "regression"
    )
    fronts: list[Network] = []

    def build(inputs: TableInputs) -> Network:
        fronts.append(file.front(inputs, effects))
        return fronts[0] >> file.head

    def finish(net: Network, target: Target, xs: Any) -> Network:
        if not (file.labels and isinstance(target, Classes)):
            return columns.fit_outputs_to_target(net, target, lambda n: np.asarray(n.batch(xs)))
        if [*map(str, file.labels)] != [*target.labels]:
            note(f"The model's classes were taken to be {listed(target.labels)}, in turn.")
        return fronts[0] >> _to_logits(file, np.asarray(fronts[0].batch(xs)))

    has_cuts = bool(file.forests) or any(
        effect.cuts is not None and len(effect.cuts) for effect in effects
    )
    loaded, raw = with_schema(
        effects, build, roles, options, file.labels, finish, has_cuts=has_cuts, numbers_classes=True
    )
    schema = loaded.task.columns  # type: ignore[union-attr]
    return loaded._replace(
        agreement=_compare(file, raw, table, schema, dict(zip(read, effects, strict=True)))
    )


def _columns_read(file: OnnxPipeline, table: Table, names: list[str]) -> dict[int, str]:
    """Return the table's name for each of the file's columns that has an effect, by its place."""

    def plain(name: str) -> str:
        return re.sub(r"\W", "_", name).lstrip("_")  # as skl2onnx writes it

    inputs, places = file.preparation.inputs, np.unique(file.preparation.owners).tolist()
    spelt: dict[str, list[str]] = {}
    for name in table.names:
        spelt.setdefault(plain(name), []).append(name)
    if all(i.size == 1 for i in inputs) and any(plain(i.name) in spelt for i in inputs):
        own = {place: inputs[place].name for place in places}
        for place, name in own.items():
            alike = spelt.get(plain(name), [name])
            if len(alike) > 1:
                raise GlassfoldError(
                    f"The input {name!r} of {file.name} could be any of the columns "
                    f"{listed(alike)}. Rename those that it is not."
                )
            own[place] = alike[0]
        table.require([*own.values()])
        return own
    if len(names) != (count := len(file.preparation.dtypes)):
        raise GlassfoldError(
            f"{file.name} takes {counted(count, 'column')} without names, but {table.source} has "
            f"{len(names):,} beside the target: {listed(names)}. Give the same columns in the same "
            "order, and name any others with --ignore."
        )
    if count > 1:
        note(f"The model's inputs were taken to be {listed(names, most=12)}, in this order.")
    return {place: names[place] for place in places}


def _to_logits(file: OnnxPipeline, rows: Floats) -> Network:
    """Return the layers that give a logit for each class, from what the file's `head` takes.

    They leave out its sigmoid or softmax if on these `rows` that gives the same probabilities,
    since proofs are then tighter, and small probabilities keep their digits.
    """

    def linked(net: Network, link: Link) -> Network:
        layers = link.layers(net.cod.size)  # type: ignore[union-attr]
        return net if layers is None else net >> layers

    ys = np.asarray(file.head.batch(rows))
    if ys.shape[1] == 1 or ys.min() < -1e-5:
        note(
            "The file gives no probabilities, so glassfold computes them as a softmax of its "
            "scores. They may not be calibrated."
        )
        return linked(file.head, Link("logits"))
    chances, raw = ys / ys.sum(1, keepdims=True), file.unsquashed()
    for net in [linked(raw, link) for link in _LINKS] if raw else []:
        ours = probabilities(np.asarray(net.batch(rows)))
        if ours.shape == chances.shape and np.abs(ours - chances).max() < 1e-9:
            return net
    # Rounded weights can leave a probability just below 0.
    logits = linked((file.head >> relu).init(), Link("probabilities"))
    ties = graph(lambda y: y - _TIE * np.arange(ys.shape[1]))
    return logits >> ties.init(logits.cod, dtype=DOUBLE)


def _compare(
    file: OnnxPipeline, net: Network, table: Table, schema: Any, effects: dict[int, ColumnEffect]
) -> Agreement:
    """Refuse the import unless it agrees with onnxruntime on the table's rows."""
    if not trial.can_run():
        return Agreement("onnxruntime", None)
    try:
        session = session_of(serialised(file.model))
    except Exception as error:  # its errors have no class in common
        return Agreement("onnxruntime", None, hindrance=f"that failed with {type(error).__name__}")
    cells = cells_as_given(table, schema, [*effects.values()])
    given = {place: each.to_numpy() for place, each in zip(effects, cells, strict=True)}
    # Where the file makes NaN of a blank, the model has a typical value instead.
    is_undefined = np.any(
        [c.isna() & (e.blank is None) for c, e in zip(cells, effects.values(), strict=True)], 0
    )

    def run(rows: Ints) -> Floats:
        feeds = file.preparation.feeds({place: each[rows] for place, each in given.items()})
        ys = session.run([file.output], feeds)[0].reshape(len(rows), -1)
        return np.where(is_undefined[rows, None], np.nan, ys)

    odd = checking.odd_cells(cells, [*effects.values()])
    return checking.compare_on_rows("onnxruntime", run, outputs_on(net, table, schema), table, odd)
