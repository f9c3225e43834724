"""Real tables as data frames, each split at random into four fifths and one fifth."""

from importlib.util import find_spec
from pathlib import Path

import pandas as pd
from sklearn.model_selection import train_test_split

_ADULT = {"header": None, "skipinitialspace": True, "comment": "|", "na_values": "?"}
# By name: the file, the target, the columns that only name the rows, and how to read it.
TABLES = {
    "german": ("german-credit.csv.gz", "default", [], {}),
    "concrete": ("concrete.csv.gz", "strength", [], {}),
    "ames": ("ames.csv.gz", "SalePrice", ["Order", "PID"], {}),
    "bank": ("bank-additional.csv", "y", [], {"sep": ";"}),
    "phoneme": ("phoneme.csv.gz", "5", [], {"header": None}),
    "telco": ("Telco-Customer-Churn.csv", "Churn", ["customerID"], {"na_values": " "}),
    "bikes": ("bikes.csv.gz", "cnt", [], {}),
    "california": ("california.csv.gz", "median_house_value", [], {}),
    "taiwan": ("taiwan-credit.csv.gz", "default payment next month", ["ID"], {}),
    "adult": ("adult.data.gz", "14", [], _ADULT),
    "letters": ("letters.csv.gz", "letter", [], {}),
}
# No default was chosen on these, and none may be. They are all the tables of the package ISLP that
# have a target for 300 to 10,000 rows and are not series in time. Wage's logarithm is left out.
UNTOUCHED = {
    "auto": ("Auto.csv", "mpg", ["name"], {}),
    "carseats": ("Carseats.csv", "Sales", [], {}),
    "credit": ("Credit.csv", "Balance", ["ID"], {}),
    "boston": ("Boston.csv", "medv", [], {}),
    "college": ("College.csv", "Private", [], {}),
    "juice": ("OJ.csv", "Purchase", [], {}),
    "wage": ("Wage.csv", "wage", ["logwage"], {}),
    "caravan": ("Caravan.csv", "Purchase", [], {}),
    "default": ("Default.csv", "default", [], {}),
}
QUANTITIES = ("concrete", "ames", "bikes", "california")
QUANTITIES += ("auto", "carseats", "credit", "boston", "wage")


def parts(folder, name, seed):
    """The training rows, the test rows, and the target. Adult has a test file of its own."""
    file, target, keys, how = (TABLES | UNTOUCHED)[name]
    home = (
        Path(folder, "tables")
        if name in TABLES
        else Path(find_spec("ISLP").origin).with_name("data")
    )

    def read(file):
        return pd.read_csv(home / file, **how).rename(columns=str)

    frame = read(file).drop(columns=keys)
    if name == "adult":
        test = read("adult.test.gz")
        return frame, test.assign(**{target: test[target].str.rstrip(".")}), target
    classes = None if name in QUANTITIES else frame[target]
    return *train_test_split(frame, test_size=0.2, random_state=seed, stratify=classes), target
