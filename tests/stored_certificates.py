"""Tiny models with their certificates, as `tests/released` keeps them. Each model's domain is
`GRID`, so brute force can decide any claim about it."""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd
from samples import notes
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import glassfold as gf
from glassfold_check.reading import FORMAT

FOLDER = Path(__file__).parent / "released" / f"certificates-{FORMAT}"
VALUES = {"visits": range(12), "age": [20, 21, 22, 23, 24, np.nan], "colour": ["blue", "red"]}
GRID = pd.DataFrame(itertools.product(*VALUES.values()), columns=list(VALUES))
NETS = "additive", "forest", "mlp"


def trained(net):
    rows = GRID.sample(600, replace=True, random_state=0, ignore_index=True)
    score = rows.visits / 2 + (rows.age.fillna(26) - 22) * np.where(rows.colour == "red", 1, -0.5)
    ys = score + np.random.default_rng(0).normal(0, 1.5, len(rows))
    with notes():
        if net != "mlp":
            data = rows.assign(y=np.where(ys > 3, "b", "a"))
            return gf.train(data, "y", net=net, increasing="visits", epochs=8)
        numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
        encoder = make_column_transformer((OneHotEncoder(), ["colour"]), remainder=numbers)
        source = MLPRegressor(
            hidden_layer_sizes=(8, 8), learning_rate_init=0.02, tol=0.01, random_state=0
        )
        return gf.import_model(make_pipeline(encoder, source).fit(rows, ys), rows.assign(y=ys), "y")


def predictions(model):
    """Return the quantity, or the probability of "b", on the grid."""
    with notes():
        return (
            model.predict(GRID).to_frame().iloc[:, 0 if model.net.cod.size == 1 else 2].to_numpy()
        )


def true_claims(model):
    """Return claims of each kind that hold with little to spare."""
    ys = predictions(model)
    spare, young = 0.003 * np.ptp(ys), ys[(GRID.age <= 22) & (GRID.visits <= 5)]
    low, high = young.min() - spare, young.max() + spare
    low, high = (
        (low, high)
        if model.net.cod.size == 1
        else (young.min() / 1.01, 1 - (1 - young.max()) / 1.01)
    )
    moves = np.ptp(ys.reshape(12, 6, 2)[:, 2:4], axis=2)
    claims = [
        {"range": [low, high], "where": ["age<=22", "visits<=5"]},
        {"increasing": "visits", "where": "age=22"},
        {"ignores": "colour", "within": moves.max() + spare, "where": ["age>=22", "age<=23"]},
    ]
    if model.net.cod.size > 1:
        first = GRID.visits[(ys <= 0.5) & (GRID.colour == "red")].max() + 1
        claims.append({"always": "b", "where": [f"visits>={first}", "colour=red"]})
    return [{"name": next(iter(claim))} | claim for claim in claims]


def write_certificates(model, stem):
    within = {"within": 2.0} if model.net.cod.size == 1 else {}
    goal = {"to": (predictions(model)[3] + 1, None)} if within else {}
    false = {"name": "false", "decreasing": "visits"}
    with notes():
        answers = [
            model.verify(claims=[*true_claims(model), false], certificate=f"{stem}.claims.cert"),
            model.explain(
                GRID, row=4, sufficient=True, **within, certificate=f"{stem}.reason.cert"
            ),
            model.explain(
                GRID, row=4, counterfactual=True, **goal, certificate=f"{stem}.change.cert"
            ),
        ]
    assert [each.certificate["left_out"] for each in answers] == [[]] * 3
    assert [each.verdict for each in answers[0].guarantees].count("proved") >= 3


def write():
    """Write the files of this format, unless they are there."""
    from relu_networks import NARROW, WIDE, certified

    if FOLDER.exists():
        return
    FOLDER.mkdir()
    for net in NETS:
        trained(net).save(FOLDER / f"{net}.gf")
        write_certificates(gf.Model.load(FOLDER / f"{net}.gf"), FOLDER / net)
    for name, instance in {"narrow": NARROW, "wide": WIDE}.items():
        for verdict, slack in {"proved": 0.05, "refuted": -0.5}.items():
            certified(FOLDER, instance.network, instance.with_slack(slack).text)
            (FOLDER / "proof.cert").rename(FOLDER / f"{name}.{verdict}.cert")
        (FOLDER / "net.onnx").rename(FOLDER / f"{name}.onnx")
    (FOLDER / "property.vnnlib").unlink()


def stored():
    """List every stored certificate, of any format, with its model's file."""
    models = (path for path in FOLDER.parent.glob("certificates-*/*") if path.suffix != ".cert")
    return [(m, c) for m in sorted(models) for c in sorted(m.parent.glob(f"{m.stem}.*.cert"))]
