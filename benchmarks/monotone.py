"""What monotone columns cost on simulated credit data, and whether any pair of rows breaks them.

python benchmarks/monotone.py DATA_FOLDER
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import glassfold as gf

DIRECTIONS = {"Mortgage": 1, "Balance": 1, "Amount Past Due": -1, "Utilization": -1}
OPTIONS = {
    "increasing": [column for column, sign in DIRECTIONS.items() if sign > 0],
    "decreasing": [column for column, sign in DIRECTIONS.items() if sign < 0],
}


def breaks(model, table, column, random):
    """Of 200 rows, half of them far outside the data, each at 100 values of the column."""
    rows = table.sample(200, random_state=0).astype(float)
    rows.iloc[100:] *= 100 * random.normal(size=(100, rows.shape[1]))
    far = 10.0 ** np.arange(0, 20, 2)
    values = np.sort([*-far, *far, *table[column].quantile(np.linspace(0, 1, 80))])
    grid = rows.loc[rows.index.repeat(100)].assign(**{column: np.tile(values, 200)})
    chances = model.predict(grid).to_frame()["p(1)"].to_numpy().reshape(200, 100)
    return int(np.sum(DIRECTIONS[column] * np.diff(chances) < 0))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    warnings.simplefilter("ignore", gf.GlassfoldWarning)
    table = pd.read_csv(Path(sys.argv[1]) / "tables" / "simulated-credit.csv.gz")
    for net in ("ensemble", "additive"):
        for seed in range(3):
            usual = {"net": net, "seed": seed, "protected": ["Gender", "Race"]}
            free, kept = (gf.train(table, "Approved", **usual, **more) for more in ({}, OPTIONS))
            areas = " and ".join(f"{m.evaluation.metrics['auc']:.4f}" for m in (free, kept))
            random = np.random.default_rng(seed)
            broken = [sum(breaks(m, table, c, random) for c in DIRECTIONS) for m in (free, kept)]
            print(
                f"{net}, seed {seed}, free and monotone: AUC {areas}, breaks {broken}", flush=True
            )
