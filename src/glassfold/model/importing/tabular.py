"""Importing a model that reads numbers: as a bare network, or with a table's schema."""

import importlib.util
import os
import sys
from dataclasses import replace
from typing import Any

import numpy as np

from glassfold.core.term import Network
from glassfold.data.readers.tables import Table
from glassfold.data.schema.targets import Target
from glassfold.errors import GlassfoldError
from glassfold.files import is_onnx
from glassfold.formats.estimators import from_sklearn
from glassfold.formats.forests import is_forest, read_forest
from glassfold.formats.forests.checking import check_on_made_up_rows
from glassfold.formats.model_file import load
from glassfold.formats.onnx import checked_from_onnx, read_pipeline
from glassfold.formats.onnx.checked import CheckedImport
from glassfold.formats.pytorch import checked_from_torch, run_module
from glassfold.model.importing import checking, columns
from glassfold.model.importing.estimators import load_estimator
from glassfold.model.importing.loaded import LoadedSource
from glassfold.model.importing.schema import cells_as_given, outputs_on, with_schema
from glassfold.tasks import outputs, rows
from glassfold.tasks.options import Options
from glassfold.tasks.table.roles import Roles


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
    if is_forest(source):
        forest = read_forest(source)
        return LoadedSource(forest.with_link(), check_on_made_up_rows(forest))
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
            "scikit-learn estimator, boosted trees, a PyTorch module or a glassfold network."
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
    if _is_estimator(source) or is_forest(source):
        return load_estimator(source, table, names, roles, options)
    if _is_module(source):
        first_rows = [np.nan_to_num(table.column(each).numbers()[:8]) for each in names]
        file = checked_from_torch(source, np.column_stack(first_rows), 0)
    elif isinstance(source, str | os.PathLike) and is_onnx(source):
        if pipeline := read_pipeline(source):
            from glassfold.model.importing.onnx_tables import load_pipeline  # it needs onnx

            return load_pipeline(pipeline, table, names, roles, options)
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

    is_ours = "classes" in file.metadata
    loaded, raw = with_schema(
        encoding.shares, encoding.network, roles, options, None, finish, is_our_own=is_ours
    )
    can_run = _is_module(source) or importlib.util.find_spec("onnxruntime")
    if file.agreement is None or "inputs" in file.metadata or not can_run:
        return loaded._replace(agreement=file.agreement)
    schema = loaded.task.columns  # type: ignore[union-attr]
    given = cells_as_given(table, schema, encoding.shares)
    numbers, odd = np.column_stack(given).astype(float), checking.odd_cells(given, encoding.shares)
    run: checking.Source = (
        (lambda rows: run_module(source, numbers[rows]))
        if _is_module(source)
        else checking.run_onnx(source, numbers, [s.blank is not None for s in encoding.shares])
    )
    ours = outputs_on(raw, table, schema)
    agreement = checking.compare_on_rows(file.agreement.source, run, ours, table, odd)
    return loaded._replace(agreement=agreement)
