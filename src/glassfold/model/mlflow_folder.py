"""Writes a model as a folder that MLflow loads.

glassfold is on no package index, where its name could be a stranger's. So the folder carries
glassfold's code, and requires only what that depends on.
"""

import importlib.metadata
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

import glassfold
from glassfold.data.notes import silence
from glassfold.files import PathLike, writing_folder
from glassfold.serve.frames import FrameModel

LOADER = "glassfold.model.mlflow_loader"  # folders name it, so it stays
# MLflow copies these from the current folder, though they describe another environment.
_OF_A_UV_PROJECT = "uv.lock", "pyproject.toml", ".python-version"
_TYPES = {"f": "double", "i": "long", "b": "boolean"}


def write_folder(model: Any, path: PathLike) -> None:
    """Implement `Model.export` for MLflow."""
    with (
        writing_folder(path) as folder,
        tempfile.TemporaryDirectory() as scratch,
        warnings.catch_warnings(action="ignore"),  # MLflow would like a row as an example
    ):
        import mlflow.pyfunc

        answering = FrameModel(model)
        # A file from an early release may have a checksum of each training row.
        (model.clean() if model._origin.checksums else model).save(
            saved := Path(scratch) / "model.gf"
        )
        described = {each.name: each.description for each in answering.form.inputs}
        metadata = {"task": model.task, "checksum": model._file_checksum(), "inputs": described}
        mlflow.pyfunc.save_model(
            str(folder),
            loader_module=LOADER,
            data_path=str(saved),
            code_paths=[str(Path(glassfold.__file__).parent)],
            pip_requirements=[*_requirements(model)],
            signature=_signature(answering),
            metadata=metadata | {"glassfold": importlib.metadata.version("glassfold")},
        )
        for name in _OF_A_UV_PROJECT:
            (folder / name).unlink(missing_ok=True)


def _signature(answering: FrameModel) -> Any:
    """An input has no stricter type than any, since MLflow's double refuses whole numbers, and its
    string a column of blanks. The model reads and flags each cell itself."""
    from mlflow.models import ModelSignature
    from mlflow.types.schema import AnyType, ColSpec, ParamSchema, ParamSpec, Schema

    inputs = [ColSpec(AnyType(), each.name, each.is_required) for each in answering.form.inputs]
    params = [
        ParamSpec(name, _TYPES[pd.Series([value]).dtype.kind], value)
        for name, value in answering.options.items()
    ]
    outputs = Schema([ColSpec(kind or AnyType(), *rest) for kind, *rest in _outputs(answering)])
    return ModelSignature(Schema(inputs), outputs, ParamSchema(params) if params else None)


def _outputs(answering: FrameModel) -> Iterator[tuple[Any, ...]]:
    """Yield each output's type, or None for any, its name, and whether it is always there."""
    form = answering.form
    if form.example is None:  # no series can be made up that every forecast takes
        yield from ((None, name, True) for name in [*answering.model._task.naming, "date"])
        yield from (("double", name, True) for name in ("prediction", "lower", "upper"))
        yield "string", "flags", True
        return
    rows = pd.DataFrame(form.example if form.has_columns else {form.inputs[0].name: form.example})
    with silence():
        sample = answering.predict(rows)
    yield from ((None, each.name, False) for each in form.inputs if not each.is_required)
    for name in map(str, sample):
        yield _TYPES.get(sample[name].dtype.kind, "string"), name, not name.startswith("reason ")


def _requirements(model: Any) -> Iterator[str]:
    """Pin each direct dependency at the version that is installed here."""
    from packaging.requirements import Requirement  # MLflow brings it

    declared = map(Requirement, importlib.metadata.requires("glassfold") or ())
    is_pretrained = ".pretrained." in type(model._task).__module__
    extras = ["mlflow", *["pretrained"] * is_pretrained]
    for each in declared:
        if not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in extras):
            try:
                version = importlib.metadata.version(each.name).partition("+")[0]
            except importlib.metadata.PackageNotFoundError:
                continue  # then the model does without it here
            yield f"{each.name}=={version}"
