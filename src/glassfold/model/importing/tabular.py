"""Importing a model that reads numbers: as a bare network, or with a table's schema."""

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
from glassfold.formats.onnx.checked import CheckedImport
from glassfold.formats.pytorch import checked_from_torch, run_module
from glassfold.formats.shares import ColumnEffect
from glassfold.model.importing import checking, columns
from glassfold.model.importing.columns import RowEncoding
from glassfold.model.importing.loaded import LoadedSource
from glassfold.ndarrays import Floats, Ints
from glassfold.tasks import outputs, rows
from glassfold.tasks.options import Options
from glassfold.tasks.protocol import Setup
from glassfold.tasks.table.layout import Layout
from glassfold.tasks.table.networks.mlp import RECIPE
from glassfold.tasks.table.roles import Roles, with_decision
from glassfold.tasks.table.task import TableTask


def read(source: Any, options: Options) -> LoadedSource:
    if options.text is not None:
        raise GlassfoldError(
            "--text was given, but no tokenizer was found for this model. Put config.json and "
            "tokenizer.json in the folder of its ONNX file, or leave out --text."
        )
    if options.data is not None:
        return _load_with_table(source, options)
    if any(value is not None for value in (options.target, options.kind, options.ignore)):
        raise GlassfoldError(
            "--target, --kind and --ignore describe a table, but none was given. Add --data, or "
            "leave them out."
        )
    if _is_module(source):
        raise GlassfoldError(
            "To import a PyTorch module, gf.import_model needs data and a target. Without data, "
            "give an example input to gf.from_torch(module, example)."
        )
    if _is_estimator(source):
        return LoadedSource(from_sklearn(source), None)
    if isinstance(source, str | os.PathLike) and is_onnx(source):
        file = checked_from_onnx(source, codes_as_numbers=False)
        return LoadedSource(file.net, file.agreement)
    return LoadedSource(_network(source), None)


def _is_module(source: Any) -> bool:
    return "torch" in sys.modules and isinstance(source, sys.modules["torch"].nn.Module)


def _is_estimator(source: Any) -> bool:
    return hasattr(source, "get_params")


def _network(source: Any) -> Network:
    if isinstance(source, Network):
        return source
    if not isinstance(source, str | os.PathLike):
        raise GlassfoldError(
            f"Cannot import a {type(source).__name__}. Give an ONNX file, a checkpoint's folder, a "
            "scikit-learn estimator, a PyTorch module or a glassfold network."
        )
    if str(source).endswith((".pt", ".pth", ".bin", ".pkl", ".pickle", ".joblib", ".ckpt")):
        raise GlassfoldError(
            f"{source} is a pickle, and loading one can run code. If you trust it, load it in "
            "Python and give the result to gf.import_model."
        )
    return load(source)


def _load_with_table(source: Any, options: Options) -> LoadedSource:
    if not isinstance(table := options.data, Table):
        raise GlassfoldError(
            "The data must be a table with a named target. Name the column of the table that the "
            "model predicts, with --target COLUMN."
        )
    roles = Roles.of(table, name := rows.target_column(table, options), options)
    names = [each for each in table.names if each != name and each not in roles.left_out()]
    if _is_estimator(source):
        return _load_estimator(source, table, names, roles, options)
    if _is_module(source):
        first_rows = [np.nan_to_num(table.column(each).numbers()[:8]) for each in names]
        file = checked_from_torch(source, np.column_stack(first_rows), 0)
    elif isinstance(source, str | os.PathLike) and is_onnx(source):
        file = checked_from_onnx(source, codes_as_numbers=True)
    else:
        file = CheckedImport(_network(source), None)
    encoding = columns.encoding_by_position(file, table, names)
    encoding = encoding._replace(body=columns.first_output(encoding.body))
    is_single = encoding.body.cod.size == 1  # type: ignore[union-attr]
    cells = table.column(name)
    is_graded = is_single and len(np.unique(cells.numbers()[cells.are_numbers()])) > 2
    kind = options.kind or ("classification" if not is_single else is_graded and "regression")
    options = replace(options, kind=kind or None)

    def finish(net: Network, target: Target, xs: Any) -> Network:
        return columns.fit_outputs_to_target(
            net, target, lambda each: outputs.check_finite(each.batch(xs))
        )

    loaded, raw = _with_schema(encoding, roles, options, None, finish, "classes" in file.metadata)
    can_run = _is_module(source) or importlib.util.find_spec("onnxruntime")
    if file.agreement is None or "inputs" in file.metadata or not can_run:
        return loaded._replace(agreement=file.agreement)
    schema = loaded.task.columns  # type: ignore[union-attr]
    given = _as_given(table, schema, encoding.shares)
    numbers, odd = np.column_stack(given).astype(float), checking.odd_cells(given, encoding.shares)
    run: checking.Source = (
        (lambda rows: run_module(source, numbers[rows]))
        if _is_module(source)
        else checking.run_onnx(source, numbers, [s.blank is not None for s in encoding.shares])
    )
    ours = _outputs(raw, table, schema)
    agreement = checking.compare_on_rows(file.agreement.source, run, ours, table, odd)
    return loaded._replace(agreement=agreement)


def _as_given(
    table: Table, schema: Sequence[Column], shares: list[ColumnEffect]
) -> list[pd.Series]:
    with silence():
        pairs = zip(schema, shares, strict=True)
        return [checking.as_given(table.column(c.name), c, share) for c, share in pairs]


def _outputs(net: Network, table: Table, schema: Sequence[Column]) -> Floats:
    """Run the network on a table, encoded as `predict` encodes it."""
    with silence():
        return np.asarray(net.batch(Layout(tuple(schema)).encode(table, precision_of(net))), float)


def _load_estimator(
    estimator: Any, table: Table, names: list[str], roles: Roles, options: Options
) -> LoadedSource:
    from glassfold.formats.estimators.translation import convert_estimator  # it loads scikit-learn

    translation = convert_estimator(estimator)
    shares, is_read = translation.preparation.shares, translation.preparation.is_read
    if translation.preparation.names is None:
        if len(names) != len(shares):
            raise GlassfoldError(
                f"The estimator was fitted on {counted(len(shares), 'column')} without names, but "
                f"{table.source} has {len(names):,} beside the target: {listed(names)}. Give the "
                "same columns in the same order, and name any others with --ignore."
            )
        shares = [share._replace(name=name) for share, name in zip(shares, names, strict=True)]
    read = [share for share, is_used in zip(shares, is_read, strict=True) if is_used]
    labels = getattr(translation.estimator, "classes_", None)
    options = replace(options, kind="regression" if labels is None else "classification")
    if labels is not None and not translation.has_probabilities:
        note(
            "The estimator gives no probabilities, so glassfold computes them as a softmax of its "
            "decision scores. They may not be calibrated."
        )

    def finish(net: Network, target: Target, xs: Any) -> Network:
        if labels is None or net.cod.size != len(labels):  # type: ignore[union-attr]
            return columns.fit_outputs_to_target(
                net, target, lambda each: np.asarray(each.batch(xs))
            )
        return net

    encoding = RowEncoding(read, translation.preparation.constant, translation.body)
    loaded, raw = _with_schema(encoding, roles, options, labels, finish)
    schema = loaded.task.columns  # type: ignore[union-attr]
    cells = _as_given(table, schema, read)
    used, odd = iter(cells), checking.odd_cells(cells, read)
    given = translation.preparation.table([next(used) if is_used else 0.0 for is_used in is_read])

    def run(rows: Ints) -> Floats:
        return translation.run_source(given.iloc[rows] if hasattr(given, "iloc") else given[rows])

    ours = translation.in_source_terms(_outputs(raw, table, schema))
    agreement = checking.compare_on_rows("scikit-learn", run, ours, table, odd)
    return loaded._replace(agreement=agreement)


def _in_label_encoders_order(target: Classes) -> Classes:
    """Sort the classes as scikit-learn's LabelEncoder does: words by code point, capitals first.

    Numbers are in order already.
    """
    values = target.typed or [pd.to_numeric(label, "coerce") for label in target.labels]
    if not any(isinstance(value, str) or pd.isna(value) for value in values):
        return target
    order = sorted(range(target.outputs), key=target.labels.__getitem__)
    typed = target.typed and tuple(target.typed[i] for i in order)
    return replace(target, labels=tuple(sorted(target.labels)), typed=typed)


def _with_schema(
    encoding: RowEncoding,
    roles: Roles,
    options: Options,
    labels: Any,
    finish: Callable[[Network, Target, Any], Network],
    is_our_own: bool = False,
) -> tuple[LoadedSource, Network]:
    """Build a table model around an imported network, with a schema and baselines from the data.

    Return that model, and the network as it was before `finish` adapted its outputs to the target.
    `labels` are the original model's classes in the order of its outputs, if they are known.
    """
    target, fitting, choosing, tested = rows.split_table(options.data, options)
    if labels is not None and isinstance(target, Classes):
        typed = tuple(np.asarray(labels).tolist())
        target = replace(targets.classes_of(target.name, [*map(str, typed)]), typed=typed)
    elif isinstance(target, Classes) and not is_our_own:
        target = _in_label_encoders_order(target)
    target, learnt = with_decision(target, options), fitting.merged(choosing)
    learnt.require(names := [str(share.name) for share in encoding.shares])
    cells = [*map(learnt.column, names)]
    if clashes := [
        column.name for column in cells if column.name in {*roles.left_out(), target.name}
    ]:
        raise GlassfoldError(
            f"The imported model reads {listed(clashes)}, which you also named as --target, "
            "--ignore, --id or --protected. A column that it reads must stay an input, so take it "
            "out of that option."
        )
    pairs, whole_table = zip(encoding.shares, cells, strict=True), read_table(options.data)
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
    first = columns.first_layer(layout, list(shares), encoding.constant)
    raw = first.astype(precision_of(encoding.body)) >> encoding.body
    net = finish(raw, target, whole.xs)
    task = task.with_intervals(task.answers(net, whole), whole)
    return LoadedSource(
        net, None, task, Setup(task, train, validation, test, {}, RECIPE, rivals)
    ), raw
