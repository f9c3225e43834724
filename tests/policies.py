"""A small table of loans, and claims of every kind about a model of it."""

import functools

import numpy as np
import pandas as pd

import glassfold as gf

CLAIMS = {
    "always": {"name": "Three months late is refused", "always": "bad", "where": "late>=3"},
    "range": {"name": "The prompt are safe", "range": ":0.2", "where": ["late=0", "income>50.5"]},
    "order": {"name": "Lateness never helps", "increasing": "late"},
    "local order": {"name": "Income helps clerks", "decreasing": "income", "where": "job=clerk"},
    "ignores": {"name": "Sex is ignored", "ignores": "sex"},
    "within": {"name": "Age and job hardly matter", "ignores": ["age", "job"], "within": 0.3},
}


def loans(rows=400, seed=0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "late": random.integers(0, 5, rows),
            "income": random.uniform(10, 90, rows).round(2),
            "age": random.integers(18, 80, rows),
            "sex": random.choice(["f", "m"], rows),
            "job": random.choice(["clerk", "cook", "nurse"], rows),
        }
    )
    risk = 0.7 * frame.late - frame.income / 30 + np.sin(frame.age / 8) + 0.3 * (frame.sex == "m")
    frame.loc[::17, "income"] = np.nan
    return frame.assign(y=np.where(risk + random.logistic(size=rows) / 2 > 0, "bad", "ok"))


@functools.cache
def plain(net="forest"):
    return gf.train(loans(), "y", net=net, epochs=3, positive="bad", favourable="ok")


@functools.cache
def repaired(*kinds, net="forest"):
    return plain(net).repair(loans(), claims=[CLAIMS[kind] for kind in kinds])
