"""Makes small model files and certificates by hand, as someone who wants to mislead would."""

import hashlib
from dataclasses import replace

import numpy as np
import pandas as pd
from samples import notes
from stored_certificates import FOLDER
from tampering import Opened

import glassfold as gf
from glassfold_check import check

DOMAIN = {
    "visits": {"spans": [[0, 11]], "step": 1, "missing": False},
    "age": {"spans": [[20, 24]], "step": 1, "missing": True},
    "colour": {"values": ["blue", "red"]},
}
INPUT = gf.Array(2), gf.Token(2), gf.Token(2), gf.Token(3)


def linear(numbers, _, __, colour):
    return gf.dense(1)(numbers) + gf.embedding(1)(colour)


def saved(net, path, **weights):
    """Return the file of a quantity's model with this network, and with some of its weights."""
    replace(gf.Model.load(FOLDER / "mlp.gf"), net=net).save(path)
    model = Opened.of(path.read_bytes(), "glassfold")
    for name, array in model.arrays.items():
        if name.startswith("net.") and (kind := name.rpartition(".")[2]) in weights:
            array[:] = weights[kind]
    return model


def predicted(model, path, **cells):
    path.write_bytes(model.with_checksum().content)
    with notes():
        return gf.Model.load(path).predict(pd.DataFrame([{"age": 20} | cells]))[0]


def files(model, claim, region=(), verdict="proved", **arrays):
    """Return a model's file, and a certificate with no tree."""
    model = model.with_checksum()
    statement = {"verdict": verdict, "claim": claim, "region": DOMAIN | dict(region)}
    header = {"format": 1, "kind": "table", "model": model.header["checksum"]}
    arrays |= {"numbers": np.arange(len(arrays["rows"]))} if "rows" in arrays else {}
    arrays = {f"0.{name}": np.array(x) for name, x in arrays.items()}
    return model.content, Opened(header | {"statements": [statement]}, arrays).content


def words(*given):
    return " ".join(check(*given).split())


def at_most(high):
    return {"kind": "range", "output": None, "low": None, "high": high}


def as_tensor(model):
    return np.frombuffer(model.with_checksum().content, np.uint8)


def wiring(model):
    net = model.header["networks"]["net"]
    return net.get("body", net)


def followed_by(model, *links):
    net = wiring(model)
    model.header["networks"]["net"] = {"is": "chain", "links": [net, *links], "dom": net["dom"]}


def plain_model(path):
    """It predicts visits / 1000, plus 10 for red."""
    weights = {"weight": [0.001, 0], "bias": 0, "table": [[0], [10], [0]]}
    return saved(gf.graph(linear).init(INPUT), path, **weights)


def refutation(network, text, *inputs, dtype=np.float32):
    """Return a certificate that calls an input of an ONNX network unsafe."""
    header = {"format": 1, "kind": "vnnlib", "model": hashlib.sha256(network).hexdigest()}
    arrays = {"property": np.frombuffer(text, np.uint8), "counterexample": np.array(inputs, dtype)}
    return Opened(header | {"verdict": "refuted", "proofs": []}, arrays).content
