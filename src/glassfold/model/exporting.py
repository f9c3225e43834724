"""Chooses the format that a model is exported in, and writes it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from glassfold.errors import GlassfoldError, require_extra
from glassfold.files import PathLike, check_writable, write_atomically
from glassfold.formats.endings import ONNX, is_sql
from glassfold.tasks.capabilities import Forecasts, WritesSql


def export(
    model: Any, path: PathLike, whole_horizon: bool, dialect: str | None, mlflow: bool
) -> float | None:
    """Implement `Model.export`, whose module imports this one."""
    as_sql = not mlflow and is_sql(path, dialect)
    if dialect is not None and not as_sql:
        raise GlassfoldError("A dialect is only for SQL. Leave it out, or write a FILE.sql alone.")
    if whole_horizon and (mlflow or as_sql):
        raise GlassfoldError("The option whole_horizon is only for ONNX. Leave it out.")
    if mlflow:
        require_extra("mlflow", "mlflow", "mlflow-skinny")
        from glassfold.model.mlflow_folder import write_folder

        write_folder(model, path)
        return None
    check_writable(path, model._file[:1] if model._file else ())
    if as_sql:
        task = WritesSql.require(model._task, "SQL")
        write_atomically(path, task.as_sql(model.net, dialect or "postgres").encode())
        return None
    if Path(path).suffix and not Path(path).name.lower().endswith(ONNX):
        raise GlassfoldError(
            f"Cannot write {path}: the name must end in .onnx or .onnx.gz for ONNX, or in .sql for "
            "SQL. For an MLflow model's folder, give --mlflow."
        )
    return _as_onnx(model, path, whole_horizon)


def _as_onnx(model: Any, path: PathLike, whole_horizon: bool) -> float | None:
    require_extra("onnx", "onnx")
    from glassfold.tasks.exporting import deploy

    if whole_horizon:
        forecast = Forecasts.require(model._task, "The option whole_horizon")
        deployment = forecast.horizon_deployment(model.net)
    else:
        deployment = model._task.deployment(model.net)
    metadata = {} if model._is_bare else {"task": model.task, **deployment.metadata}
    return deploy(replace(deployment, metadata=metadata), path)
