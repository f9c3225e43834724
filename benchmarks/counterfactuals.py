"""How many columns a refused row's counterfactual changes, and whether it works as it is printed.

    python benchmarks/counterfactuals.py DATA_FOLDER MODEL_FOLDER [--tables ...] [--nets ...]

Models are trained into MODEL_FOLDER if they are not there. `imported` needs: pip install lightgbm
"""

import argparse
import io
import json
import re
import time
import warnings
from pathlib import Path

import pandas as pd
from table_data import parts

import glassfold as gf

# By table: the decision that is a refusal, and the columns that a person cannot change.
TABLES = {
    "taiwan": (1, ["SEX", "AGE", "MARRIAGE"]),
    "german": (2, ["age", "personal_status"]),
    "adult": ("<=50K", ["0", "8", "9"]),
    "california": (None, ["longitude", "latitude"]),
}
NETS = ["blend", "additive", "forest", "imported"]
DOLLARS_MORE = 50_000  # of California's prices


def model_of(given, table, net):
    if not (path := Path(given.kept, f"{table}-{net}.gf")).exists():
        train, _, target = parts(given.folder, table, 0)
        if net == "imported":
            import lightgbm

            words = train.drop(columns=target).select_dtypes(exclude="number")
            train = train.astype(dict.fromkeys(words, "category"))
            kind = lightgbm.LGBMRegressor if table == "california" else lightgbm.LGBMClassifier
            source = kind(verbose=-1, n_jobs=1).fit(train.drop(columns=target), train[target])
            gf.import_model(source, train, target).save(path)
        else:
            gf.train(train, target, net=net).save(path)
    return gf.Model.load(path)


def as_typed(row, found):
    """The row twice, read from a file: with the cells of the printed table, and as in the JSON."""
    lines = str(found).split("\n\n")[1].splitlines()[1:]
    cells = {name: new for name, _, new in (re.split(r"\s{2,}", line) for line in lines)}
    from_json = json.loads(json.dumps(found.to_dict()))["counterfactual"]
    both = pd.DataFrame([row.iloc[0].to_dict() | cells, from_json], dtype=object)
    return pd.read_csv(io.StringIO(both.to_csv(index=False)))


def measure(given, table, net):
    (refusal, fixed), model = TABLES[table], model_of(given, table, net)
    train, test, target = parts(given.folder, table, 0)
    # German credit's test rows have too few refusals, so training rows follow them.
    rows, runs = pd.concat([test, train])[:2000].drop(columns=target), []
    said = pd.Series(list(model.predict(rows)))
    for i, before in (said if refusal is None else said[said == refusal])[: given.rows].items():
        row, to = rows.iloc[[i]], (before + DOLLARS_MORE, None) if refusal is None else None
        start = time.perf_counter()
        found = model.explain(row, row=1, counterfactual=True, to=to, fixed=fixed)
        run = {"seconds": time.perf_counter() - start, "impossible": found.impossible}
        if found.changes:
            afters = model.predict(as_typed(row, found))
            run["works"] = all(after >= to[0] if to else after != before for after in afters)
            run |= {"changes": len(found.changes), "bound": found.least_distance / found.distance}
            run |= {"margin": found.margin > 0, "against": bool(found.against_trend)}
        runs.append(run)
        if given.show:
            print(found, end="\n\n")
    runs = pd.DataFrame(runs).astype(float)
    print(
        f"{table}, {net}, {len(runs)} rows: {runs.changes.count()} found and "
        f"{runs.impossible.sum():.0f} impossible; {runs.works.sum():.0f} work as printed, "
        f"{runs.margin.sum():.0f} with the margin, {runs.against.sum():.0f} against a trend; "
        f"columns: median {runs.changes.median():g}, most {runs.changes.max():g}; bound: median "
        f"{runs.bound.median():.2f}, {(runs.bound >= 0.95).sum()} within 5%; median "
        f"{runs.seconds.median():.2f} s",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder")
    parser.add_argument("kept")
    parser.add_argument("--tables", nargs="+", default=list(TABLES))
    parser.add_argument("--nets", nargs="+", default=NETS)
    parser.add_argument("--rows", type=int, default=50)
    parser.add_argument("--show", action="store_true", help="print each counterfactual")
    given = parser.parse_args()
    warnings.simplefilter("ignore", gf.GlassfoldWarning)
    for net in given.nets:
        for table in given.tables:
            measure(given, table, net)


if __name__ == "__main__":
    main()
