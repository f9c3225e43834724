"""The demo's data: the Wisconsin breast cancer measurements that scikit-learn ships."""

from pathlib import Path

from sklearn.datasets import load_breast_cancer

from glassfold.files import make_folder, write_atomically

TARGET, POSITIVE, INCREASING = "diagnosis", "malignant", "worst radius"


def write_demo_table(folder: Path) -> Path:
    make_folder(folder)
    shipped = load_breast_cancer(as_frame=True)
    table = shipped.data.assign(**{TARGET: shipped.target_names[shipped.target]})
    path = folder / "breast-cancer.csv"
    write_atomically(path, table.to_csv(index=False).encode())
    return path
