"""Small made-up data sets with a known signal."""

import contextlib
import itertools
import warnings

import numpy as np
import pandas as pd

import glassfold as gf
from glassfold.data.readers.dates import parse_local_dates


def customers(rows=400, seed=0):
    """`churn` needs spend and colour together, so a linear model cannot get it."""
    random = np.random.default_rng(seed)
    spend, colour = random.normal(100, 30, rows).round(2), random.choice(["red", "blue"], rows)
    return pd.DataFrame(
        {
            "customer_id": random.permutation(100 * rows)[:rows],
            "code": [f"C-{n}" for n in range(rows)],
            "spend": spend,
            "colour": colour,
            "member": random.choice(["Yes", "No"], rows),
            "age": np.where(random.random(rows) < 0.1, np.nan, random.integers(18, 90, rows)),
            "joined": (np.datetime64("2020-01-01") + random.integers(900, size=rows)).astype(str),
            "country": "Ireland",
            "churn": np.where((spend > 100) == (colour == "red"), "left", "stayed"),
        }
    )


def sales(days=300, start="2021-01-01", frequency="D"):
    random, t = np.random.default_rng(0), np.arange(days)
    return pd.DataFrame(
        {
            "date": pd.date_range(start, periods=days, freq=frequency),
            "sales": (50 + 10 * np.sin(2 * np.pi * t / 7) + random.normal(0, 1, days)).round(2),
            "pressure": random.normal(1000, 5, days).round(1),
        }
    )


def shops(days=150, names=("north", "south", "east"), items=(1, 2, 3)):
    """Series of many sizes, which fall by 1.5% as the price rises by 1%, and double at a fair."""
    random, t, each = np.random.default_rng(0), np.arange(days), []
    for size, (shop, item) in enumerate(itertools.product(names, items)):
        price = (2 + size) * np.exp(random.normal(0, 0.15, days)).round(2)
        event = random.choice(["", "fair", "rain"], days, p=[0.8, 0.1, 0.1])
        usual = 20 * 2.4 ** (size % 9) * (1 + 0.3 * np.sin(2 * np.pi * t / 7))
        usual *= (price / (2 + size)) ** -1.5 * np.where(event == "fair", 2, 1)
        sold = (usual * np.exp(random.normal(0, 0.05, days))).round(1)
        dates = pd.date_range("2024-01-01", periods=days)
        columns = {"date": dates, "shop": shop, "item": item, "floor": 50.0 * len(shop) + item}
        columns |= {"price": price.round(2), "event": event, "visits": random.poisson(30, days)}
        each.append(pd.DataFrame(columns | {"sold": sold}))
    return pd.concat(each, ignore_index=True)


@contextlib.contextmanager
def notes():
    """Gives a list that holds, after the block, what the user was told."""
    told = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", gf.GlassfoldWarning)
        yield told
    told += [str(warning.message) for warning in caught if warning.category is gf.GlassfoldWarning]


def trained(*arguments, **options):
    with notes():
        return gf.train(*arguments, **options)


def told(messages, *words):
    return any(all(word in message for word in words) for message in messages)


def read_dates(cells, known_order=None):
    """In UTC, where a time has a zone."""
    dates, offsets = parse_local_dates(cells, known_order)
    return dates - np.nan_to_num(offsets).astype(np.int64).astype("timedelta64[s]")


def frame_of(table):
    return pd.DataFrame({name: table.column(name).values for name in table.names})
