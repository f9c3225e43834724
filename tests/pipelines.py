"""A table of loans, and a comparison of an imported model with its source on awkward rows."""

import warnings

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import glassfold as gf
from glassfold.core.primitives.forest import Forest
from glassfold.core.recursion import nodes

NUMBERS, INPUTS = ["income", "age", "debt"], ["income", "age", "debt", "home"]


def loans(rows=240):
    random = np.random.default_rng(0)
    income, debt = random.lognormal(3, 0.7, rows).round(2), random.random(rows).round(1)
    home = random.choice(["own", "rent", "family", "boat"], rows, p=[0.4, 0.3, 0.2, 0.1])
    age = random.integers(18, 70, rows).astype(float)
    risk = 4 * debt - np.log(income) + (home == "rent") + ((age - 45) / 20) ** 2
    risk += random.normal(0, 0.5, rows)
    data = pd.DataFrame({"income": income, "age": age, "debt": debt, "home": home})
    data.loc[::13, "income"] = np.nan
    grade = np.array(["a", "b", "c"])[np.digitize(risk, [-1, 0.5])]
    return data.assign(bad=np.where(risk > 0, "yes", "no"), grade=grade, loss=np.exp(risk / 2))


LOANS = loans()


def prepared(*steps, words=None, **options):
    numbers = make_pipeline(SimpleImputer(strategy="median"), *steps)
    words = words or OneHotEncoder(handle_unknown="ignore")
    return make_column_transformer((numbers, NUMBERS), (words, ["home"]), **options)


def imported(source, target="bad", data=LOANS, inputs=INPUTS):
    with warnings.catch_warnings(action="ignore"):
        source.fit(data[inputs], data[target])
        return gf.import_model(source, data[[*inputs, target]], target)


def forests_of(model):
    return [node for _, node in nodes(model.net) if isinstance(node, Forest)]


def awkward_rows(model, lowest=0.0, blanks=True):
    """Rows at each cut and a float either side, far out, with blanks and with a new category."""
    cuts = np.concatenate([[0.5], *(forest.trees.cuts for forest in forests_of(model))])
    cuts = np.unique(cuts[np.abs(cuts) < 1e9])
    cuts = cuts[:: len(cuts) // 400 + 1]
    values = np.r_[cuts, np.nextafter(cuts, -np.inf), np.nextafter(cuts, np.inf)]
    values = np.r_[values, np.geomspace(1e-3, 1e3, 40), -np.geomspace(1e-3, 1e3, 10), 0]
    values = values[(values == 0) | (np.abs(values) > 1e-300)]  # XLA adds subnormal numbers as 0
    values = np.r_[values[values >= lowest], [np.nan] * 5 * blanks]
    some = LOANS[INPUTS].dropna().sample(len(values), replace=True, random_state=0)
    parts = [some.assign(**{name: values}) for name in NUMBERS]
    others = [some[:5].assign(home=word) for word in ["tent", np.nan][: 1 + blanks]]
    return pd.concat([LOANS[INPUTS].dropna(), *parts, *others], ignore_index=True)


def assert_agrees(model, source, rows, folder):
    """Predict from the rows as CSV text, and compare with what the source makes of them."""
    rows.to_csv(folder / "rows.csv", index=False)
    with warnings.catch_warnings(action="ignore"):
        ours = model.predict(folder / "rows.csv")
        if not hasattr(source, "predict_proba"):
            return np.testing.assert_allclose(list(ours), source.predict(rows), 2e-6, 1e-6)
        chances = ours.to_dict()["probabilities"]
        return np.testing.assert_allclose(chances, source.predict_proba(rows), 0, 1e-6)
