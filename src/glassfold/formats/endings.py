"""Checks that the ending of a file's name matches the format that is written to it."""

import gzip
from collections.abc import Sequence
from pathlib import Path

from glassfold.errors import GlassfoldError
from glassfold.files import PathLike, write_atomically

CSV, HTML, ONNX = (".csv", ".txt"), (".html", ".htm"), (".onnx", ".onnx.gz")
# A model file may have any name but one of these.
_OTHER_FORMATS = frozenset(
    ".csv .gz .h5 .html .joblib .json .keras .mlmodel .npy .npz .onnx .parquet .pb .pdf .pickle "  # noqa: SIM905
    ".pkl .pmml .pt .pth .py .skops .sql .svg .tflite .tsv .xlsx .xml .zip".split()
)


def check_ending(path: PathLike, endings: Sequence[str]) -> None:
    """Refuse a path whose file extension is not in `endings`. No extension is fine."""
    if Path(path).suffix and not Path(path).name.lower().endswith(tuple(endings)):
        raise GlassfoldError(
            f"Cannot write {path}: this output is only written as {endings[0][1:].upper()}, so the "
            f"name must end in {' or '.join(endings)}."
        )


def is_sql(path: PathLike, dialect: str | None) -> bool:
    """Tell whether an export is to be SQL. A name with no ending is, if it has a dialect."""
    ending = Path(path).suffix.lower()
    return ending == ".sql" or (not ending and dialect is not None)


def check_model_ending(path: PathLike) -> None:
    """Refuse a name for a model file if its ending belongs to another format."""
    if (ending := Path(path).suffix.lower()) in _OTHER_FORMATS:
        hint = " For ONNX, export the model." * (ending == ".onnx")
        raise GlassfoldError(
            f"Cannot write {path}: a model file is not a {ending} file. End its name in .gf.{hint}"
        )


def check_circuit_ending(path: PathLike) -> None:
    if Path(path).suffix.lower() not in (".svg", ".gf"):
        raise GlassfoldError(
            f"Cannot write {path}: the name must end in .svg for a picture of the circuit, or in "
            ".gf for the circuit as a model."
        )


def write_zipped_if_named(path: PathLike, content: bytes) -> None:
    """Write the file, with gzip if its name ends in .gz."""
    is_zipped = Path(path).suffix.lower() == ".gz"
    write_atomically(path, gzip.compress(content, mtime=0) if is_zipped else content)
