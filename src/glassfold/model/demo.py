"""The demo's data: the Wisconsin breast cancer measurements that scikit-learn ships."""

from pathlib import Path

from sklearn.datasets import load_breast_cancer

from glassfold.errors import GlassfoldError
from glassfold.files import write_atomically

TARGET = "diagnosis"


def write_demo_table(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise GlassfoldError(f"Cannot make the folder {folder}: {error.strerror}.") from None
    shipped = load_breast_cancer(as_frame=True)
    table = shipped.data.assign(**{TARGET: shipped.target_names[shipped.target]})
    path = folder / "breast-cancer.csv"
    write_atomically(path, table.to_csv(index=False).encode())
    return path
