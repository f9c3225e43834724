"""A small model of each task, with data in which names and words look like markup."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from samples import customers, sales, trained

import glassfold as gf

TAG, MATH = "<script>", "$x$"
TASKS = ("table", "forecast", "text", "tree", "image", "translation")
_FOLDER = tempfile.TemporaryDirectory()


def sentences(count=200):
    random = np.random.default_rng(0)
    moods = random.choice(["good", "bad"], count)
    return [([*random.choice(["film", "the", TAG, MATH], 2), mood], mood) for mood in moods]


def pictures():
    random = np.random.default_rng(0)
    for label, column in [(TAG, 1), (MATH, 4)]:
        (Path(_FOLDER.name) / label).mkdir()
        for n in range(30):
            pixels = random.integers(40, size=(6, 6), dtype=np.uint8)
            pixels[:, column] = 255
            Image.fromarray(pixels).save(Path(_FOLDER.name) / label / f"{n}.png")
    return _FOLDER.name


def data_and_options(task):
    match task:
        case "table":
            table = customers().rename(columns={"spend": TAG})
            return table.replace({"left": TAG, "stayed": MATH}), {"target": "churn", "epochs": 30}
        case "forecast":
            table = sales(120).rename(columns={"sales": MATH, "pressure": TAG})
            return table, {"target": MATH, "time": "date", "net": "rnn", "epochs": 5}
        case "text":
            rows = [
                (" ".join(words), TAG if mood == "bad" else MATH) for words, mood in sentences()
            ]
            return pd.DataFrame(rows, columns=["said", "mood"]), {"target": "mood", "text": "said"}
        case "tree":
            lines = [f"({m} (_ {a}) (_ (_ {b}) (_ {c})))" for (a, b, c), m in sentences()]
            return lines, {"task": "tree", "net": "recursive"}
        case "image":
            return pictures(), {"net": "mlp", "epochs": 20}
    random = np.random.default_rng(0)
    words = ["".join(random.choice(list("abc<$"), 3)) for _ in range(400)]
    options = {"task": "translation", "source_tokens": "char", "target_tokens": "char"}
    return [(word, word.upper()) for word in words], options | {"net": gf.bahdanau(24, embedding=8)}


@functools.cache
def model_and_data(task):
    data, options = data_and_options(task)
    return trained(data, **options), data
