"""A source that reads numbers: as it is, or with the schema and the baselines of a table."""

import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from glassfold.core.primitives.weighted import precision_of
from glassfold.core.term import Network
from glassfold.data.notes import note, silence
from glassfold.data.readers.tables import Table, read_table
from glassfold.data.schema import targets
from glassfold.data.schema.columns import Column
from glassfold.data.schema.targets import Classes, Target
from glassfold.errors import GlassfoldError, counted, listed
from glassfold.files import is_onnx
from glassfold.formats.estimators import from_sklearn
from glassfold.formats.model_file import load
from glassfold.formats.onnx import checked_from_onnx
from glassfold.formats.onnx.checked import Checked
from glassfold.formats.pytorch import checked_from_torch, run_module
from glassfold.formats.shares import Share
from glassfold.model.importing import checking, columns
from glassfold.model.importing.columns import Reading
from glassfold.model.importing.found import Found
from glassfold.ndarrays import Floats, Ints
from glassfold.tasks import outputs, rows
from glassfold.tasks.options import Options
from glassfold.tasks.protocol import Setup
from glassfold.tasks.table.layout import Layout
from glassfold.tasks.table.networks.mlp import RECIPE
from glassfold.tasks.table.roles import Roles, with_decision
from glassfold.tasks.table.task import TableTask


def read(source: Any, options: Options) -> Found:
    if options.text is not None:
        raise GlassfoldError(
            "A model of text needs its tokenizer. Keep its config.json and tokenizer.json in the "
            "folder of the ONNX file."
        )
    if options.data is not None:
        return _on_a_table(source, options)
    if any(value is not None for value in (options.target, options.kind, options.ignore)):
        raise GlassfoldError("The target and the other columns are those of the data: give --data.")
    if _is_module(source):
        raise GlassfoldError("A module needs data, or an example: gf.from_torch(module, example).")
    if _is_estimator(source):
        return Found(from_sklearn(source), None)
    if isinstance(source, str | os.PathLike) and is_onnx(source):
        file = checked_from_onnx(source, codes_as_numbers=False)
        return Found(file.net, file.agreement)
    return Found(_network(source), None)


def _is_module(source: Any) -> bool:
    return "torch" in sys.modules and isinstance(source, sys.modules["torch"].nn.Module)


def _is_estimator(source: Any) -> bool:
    return hasattr(source, "get_params")


def _network(source: Any) -> Network:
    if isinstance(source, Network):
        return source
    if not isinstance(source, str | os.PathLike):
        raise GlassfoldError(f"Cannot import a {type(source).__name__}.")
    if str(source).endswith((".pt", ".pth", ".bin", ".pkl", ".pickle", ".joblib", ".ckpt")):
        raise GlassfoldError(
            f"{source} is a pickle, and loading one can run code. If you trust it, load it in "
            "Python and give the result to gf.import_model."
        )
    return load(source)


def _on_a_table(source: Any, options: Options) -> Found:
    if not isinstance(table := options.data, Table):
        raise GlassfoldError("Name the column of the table that the model predicts, as the target.")
    roles = Roles.of(table, name := rows.target_column(table, options), options)
    names = [each for each in table.names if each != name and each not in roles.left_out()]
    if _is_estimator(source):
        return _of_estimator(source, table, names, roles, options)
    if _is_module(source):
        first_rows = [np.nan_to_num(table.column(each).numbers()[:8]) for each in names]
        file = checked_from_torch(source, np.column_stack(first_rows), 0)
    elif isinstance(source, str | os.PathLike) and is_onnx(source):
        file = checked_from_onnx(source, codes_as_numbers=True)
    else:
        file = Checked(_network(source), None)
    reading = columns.in_order(file, table, names)
    reading = reading._replace(body=columns.one_output(reading.body))
    is_single = reading.body.cod.size == 1  # type: ignore[union-attr]
    cells = table.column(name)
    is_graded = is_single and len(np.unique(cells.numbers()[cells.are_numbers()])) > 2
    kind = options.kind or ("classification" if not is_single else is_graded and "regression")
    options = replace(options, kind=kind or None)

    def finish(net: Network, target: Target, xs: Any) -> Network:
        return columns.in_targets_terms(net, target, lambda each: outputs.finite(each.batch(xs)))

    found, raw = _with_schema(reading, roles, options, None, finish, "classes" in file.metadata)
    can_run = _is_module(source) or importlib.util.find_spec("onnxruntime")
    if file.agreement is None or "inputs" in file.metadata or not can_run:
        return found._replace(agreement=file.agreement)
    schema = found.task.columns  # type: ignore[union-attr]
    given = _as_given(table, schema, reading.shares)
    numbers, odd = np.column_stack(given).astype(float), checking.odd_cells(given, reading.shares)
    run: checking.Source = (
        (lambda rows: run_module(source, numbers[rows]))
        if _is_module(source)
        else checking.run_onnx(source, numbers, [s.blank is not None for s in reading.shares])
    )
    ours = _outputs(raw, table, schema)
    agreement = checking.compare_on_rows(file.agreement.source, run, ours, table, odd)
    return found._replace(agreement=agreement)


def _as_given(table: Table, schema: Sequence[Column], shares: list[Share]) -> list[pd.Series]:
    with silence():
        pairs = zip(schema, shares, strict=True)
        return [checking.as_given(table.column(c.name), c, share) for c, share in pairs]


def _outputs(net: Network, table: Table, schema: Sequence[Column]) -> Floats:
    """Run the network on a table, encoded as `predict` encodes it."""
    with silence():
        return np.asarray(net.batch(Layout(tuple(schema)).encode(table, precision_of(net))), float)


def _of_estimator(
    estimator: Any, table: Table, names: list[str], roles: Roles, options: Options
) -> Found:
    from glassfold.formats.estimators.translation import translated  # it loads scikit-learn

    found = translated(estimator)
    shares, is_read = found.preparation.shares, found.preparation.is_read
    if found.preparation.names is None:
        if len(names) != len(shares):
            raise GlassfoldError(
                f"The estimator was fitted on {counted(len(shares), 'column')} without names, but "
                f"{table.source} has {len(names):,} beside the target: {listed(names)}."
            )
        shares = [share._replace(name=name) for share, name in zip(shares, names, strict=True)]
    read = [share for share, is_used in zip(shares, is_read, strict=True) if is_used]
    labels = getattr(found.estimator, "classes_", None)
    options = replace(options, kind="regression" if labels is None else "classification")
    if labels is not None and not found.has_probabilities:
        note("The estimator gives no probabilities, so those shown are a softmax of its scores.")

    def finish(net: Network, target: Target, xs: Any) -> Network:
        if labels is None or net.cod.size != len(labels):  # type: ignore[union-attr]
            return columns.in_targets_terms(net, target, lambda each: np.asarray(each.batch(xs)))
        return net

    reading = Reading(read, found.preparation.constant, found.body)
    result, raw = _with_schema(reading, roles, options, labels, finish)
    schema = result.task.columns  # type: ignore[union-attr]
    cells = _as_given(table, schema, read)
    used, odd = iter(cells), checking.odd_cells(cells, read)
    given = found.preparation.table([next(used) if is_used else 0.0 for is_used in is_read])

    def run(rows: Ints) -> Floats:
        return found.run_source(given.iloc[rows] if hasattr(given, "iloc") else given[rows])

    ours = found.in_source_terms(_outputs(raw, table, schema))
    agreement = checking.compare_on_rows("scikit-learn", run, ours, table, odd)
    return result._replace(agreement=agreement)


def _in_label_encoders_order(target: Classes) -> Classes:
    """It has words by their code points, and so capitals first. Numbers are in order already."""
    values = target.typed or [pd.to_numeric(label, "coerce") for label in target.labels]
    if not any(isinstance(value, str) or pd.isna(value) for value in values):
        return target
    order = sorted(range(target.outputs), key=target.labels.__getitem__)
    typed = target.typed and tuple(target.typed[i] for i in order)
    return replace(target, labels=tuple(sorted(target.labels)), typed=typed)


def _with_schema(
    reading: Reading,
    roles: Roles,
    options: Options,
    labels: Any,
    finish: Callable[[Network, Target, Any], Network],
    is_our_own: bool = False,
) -> tuple[Found, Network]:
    """Return the model, and its network before it is put in the target's terms. `labels` are the
    source's classes in the order of its outputs, if it knows them."""
    target, fitting, choosing, tested = rows.three_parts(options.data, options)
    if labels is not None and isinstance(target, Classes):
        typed = tuple(np.asarray(labels).tolist())
        target = replace(targets.classes_of(target.name, [*map(str, typed)]), typed=typed)
    elif isinstance(target, Classes) and not is_our_own:
        target = _in_label_encoders_order(target)
    target, learnt = with_decision(target, options), fitting.merged(choosing)
    learnt.require(names := [str(share.name) for share in reading.shares])
    cells = [*map(learnt.column, names)]
    if clashes := [own.name for own in cells if own.name in {*roles.left_out(), target.name}]:
        raise GlassfoldError(f"The model reads {listed(clashes)}, so that must stay an input.")
    pairs, whole_table = zip(reading.shares, cells, strict=True), read_table(options.data)
    schema, shares = zip(
        *(
            columns.column_of(s, c, whole_table.column(c.name), c.name in roles.categorical)
            for s, c in pairs
        ),
        strict=True,
    )
    layout, task = Layout(schema), TableTask(target, schema, roles=roles)
    train, validation, test = map(task._examples, (fitting, choosing, tested))
    train, validation = train.known_to(target), validation.known_to(target)
    whole = train.followed_by(validation)
    task, rivals = task.with_baselines(layout, train, validation, whole, options.seed)
    first = columns.first_layer(layout, list(shares), reading.constant)
    raw = first.astype(precision_of(reading.body)) >> reading.body
    net = finish(raw, target, whole.xs)
    task = task.with_intervals(task.answers(net, whole), whole)
    return Found(net, None, task, Setup(task, train, validation, test, {}, RECIPE, rivals)), raw
