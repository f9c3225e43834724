"""The tables and models that guarantees are measured on. A model is trained once, and kept."""

import warnings
from pathlib import Path

import pandas as pd
from sklearn.model_selection import train_test_split
from table_data import parts

import glassfold as gf

NETS = ("additive", "ensemble", "mlp")
# By table: the column that is trained to be increasing, and the one whose effect is bounded.
TABLES = {
    "german": ("amount", "age"),
    "adult": ("education-num", "sex"),
    "credit": ("Mortgage", "Gender"),
    "california": ("median_income", "housing_median_age"),
}
_ADULT = (
    "age workclass fnlwgt education education-num marital-status occupation relationship race sex "
    "capital-gain capital-loss hours-per-week native-country income"
)


def rows(folder, table):
    """The training rows, the test rows, and the target."""
    if table == "credit":
        frame = pd.read_csv(Path(folder) / "tables" / "simulated-credit.csv.gz")
        return *train_test_split(frame, test_size=0.2, random_state=0), "Approved"
    train, test, target = parts(folder, table, 0)
    if table == "adult":
        return *(part.set_axis(_ADULT.split(), axis=1) for part in (train, test)), "income"
    return train, test, target


def model(folder, kept, table, net, is_monotone=False):
    path = Path(kept) / f"{table}-{net}{'-monotone' * is_monotone}.gf"
    if not path.exists():
        train, test, target = rows(folder, table)
        increasing = TABLES[table][0] if is_monotone else None
        with warnings.catch_warnings(action="ignore", category=gf.GlassfoldWarning):
            gf.train(train, target, test=test, net=net, increasing=increasing).save(path)
    return gf.Model.load(path)
