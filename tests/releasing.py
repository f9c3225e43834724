"""Small saved networks, models and pickles, and what each of them gives.

`python tests/releasing.py FOLDER` writes those that FOLDER lacks. It calls only public names, so
it also runs among the tests of an earlier release.
"""

import contextlib
import json
import pickle
import sys
import tempfile
from functools import partial
from pathlib import Path

import checkpoints
import forests
import numpy as np
import pandas as pd
import terms
from PIL import Image
from samples import customers, notes, sales, shops, trained
from tiny_models import sentences

import glassfold as gf
from glassfold.sklearn import Classifier, Regressor

PYTHON = "python{}{}".format(*sys.version_info)
FEATURES = np.sin(np.arange(60.0)).reshape(20, 3) * [1, 10, 100]


def as_json(value):
    if isinstance(value, gf.TreeValue):
        return {"values": as_json(value.values), "children": as_json(value.children)}
    if isinstance(value, list | tuple):
        return [as_json(part) for part in value]
    return np.asarray(value).tolist()


def as_value(type_, plain):
    match type_:
        case gf.Seq():
            return [as_value(type_.item, item) for item in plain]
        case gf.Tree():
            return gf.TreeValue(np.array(plain["values"]), np.array(plain["children"]))
        case tuple():
            return tuple(map(as_value, type_, plain))
    return np.array(plain)


def output_of(net, plain):
    return terms.numbers(net(as_value(net.dom, plain))).tolist()


def networks():
    """Between them: every node, every activation, both precisions and a masked layer."""
    for n in range(4):  # a new node gets a network of its own, since a file is never replaced
        case = terms.case(terms.covering_seeds(saveable=True)[n], saveable=True)
        x = max(case.xs, key=lambda x: terms.numbers(x).size)
        yield f"random-{n}", case.net.astype(["float32", "float64"][n % 2]), x
    each = gf.graph(lambda x: tuple(gf.activation(name)(x) for name in terms.ACTIVATIONS))
    masked = gf.layer([[1.0, -2, 3], [0.5, 0.25, -1]], "sigmoid", [[1, 0], [0, 1]])
    yield "activations", (masked >> each).init(gf.Array(2)), np.array([0.3, 1.1])
    waves = gf.dense(3, "sin") >> gf.dense(2, "cos")
    yield "waves", waves.init(gf.Array(2)), np.array([0.3, 1.1])
    places = terms.primitive(terms.Positions, 8) >> gf.map(gf.embedding(2))
    mask = terms.primitive(terms.Mask, terms.Fixed([False, True, True]))
    fill = terms.primitive(terms.Impute, terms.Fixed([1.0, 2.0]))
    words = gf.graph(lambda xs: gf.map(gf.concat)(gf.zip(gf.map(mask >> fill)(xs), places(xs))))
    reader = gf.frozen(gf.transformer(1, heads=2, causal=True)) >> terms.primitive(terms.ItemAt, 1)
    yield "attention", (words >> reader).init(gf.Seq(gf.Token(3))), [2, 0, 1]
    trees = forests.random_trees(np.random.default_rng(3), features=3, outputs=2)
    yield "forest", forests.as_network(trees, 3, [0.5, -1]), np.array([0.3, -0.5, 1.1])


def estimators():
    labels, quantities = np.where(FEATURES[:, 0] > 0, "up", "down"), FEATURES[:, :2] + 1
    small = gf.dense(3, "relu") >> gf.residual(gf.dense(3)) >> gf.batch_norm() >> gf.dropout(0.1)
    yield "classifier", Classifier(epochs=1).fit(FEATURES, labels)
    yield "regressor", Regressor(small.init(gf.Array(3)), epochs=1).fit(FEATURES, quantities)
    # An architecture is pickled as bytecode, which only the same Python reads.
    yield f"architecture-{PYTHON}", Classifier(small, epochs=1).fit(FEATURES, labels)


def answers_of(estimator):
    return getattr(estimator, "predict_proba", estimator.predict)(FEATURES).tolist()


def pictures(folder):
    random = np.random.default_rng(0)
    for n in range(40):
        pixels = random.integers(90, size=(6, 6, 3), dtype=np.uint8)
        pixels[:, n % 2] = 255
        (folder / str(n % 2)).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(folder / str(n % 2) / f"{n}.png")
    return folder


def trainings(scratch):
    """By name, data and options: every option of `gf.train`, and every value that it can choose."""
    table, small = customers(900).drop(columns=["code", "customer_id"]), gf.dense(3, "relu")
    rich = table.assign(
        serial=1e9 + table.spend * 7,
        seen=[None if n % 9 == 0 else f"{1 + n % 28}/03/2021 {n % 24}:30" for n in table.index],
        shop=[f"s{n % 230}" for n in table.index],
        grade=table.index % 3,
    )
    parts = {"validation": table[700:800], "test": table[800:]}
    yield "table-columns", rich, {"target": "serial", "net": small}
    yield "table-regression", rich, {"target": "grade", "kind": "regression", "net": small}
    yield "table-classes", rich, {"target": "grade", "kind": "classification", "net": small}
    yield "table-parts", table[:700], {"target": "churn", "net": small, "seed": 3, **parts}
    varied = {"vary": {"spend": 2, "colour": "any"}, "radius": 0.5}
    yield "table-vary", table, {"target": "churn", "net": small, **varied}
    roles = {"id": "serial", "protected": "member", "ignore": "seen", "weight": "age"}
    roles |= {"categorical": "grade", "numeric": "spend", "split_by": "shop", "decreasing": "spend"}
    decision = {"positive": "left", "costs": "1:3", "favourable": "stayed", "net": "additive"}
    weighted = rich.fillna({"age": 0})
    yield "table-additive", weighted, {"target": "churn", **roles, **decision}
    timed = {"split_in_time": "joined", "increasing": "age", "folds": 2}
    dated = table[["age", "joined", "spend"]]
    yield "table-ensemble", dated, {"target": "spend", "net": "ensemble", **timed}
    yield "table-blend", table[["spend", "colour", "churn"]], {"target": "churn"}
    yield "table-forest", table, {"target": "spend", "net": "forest", "increasing": "age"}
    yield "table-threshold", table[:100], {"target": "churn", "net": small, "threshold": 0.3}
    limit = {"name": "The young stay", "always": "stayed", "where": "age<30"}
    limited = {"target": "churn", "pairs": 1, "claims": [limit]}
    yield "table-limits", table[["spend", "colour", "age", "churn"]], limited
    tiny = table[["spend", "colour", "churn"]], "churn"
    trained(*tiny, net=small, epochs=1).save(scratch / "earlier.gf")
    near = {"name": "Near the earlier one", "agrees_with": scratch / "earlier.gf", "within": 0.1}
    yield "table-agreement", tiny[0], {"target": "churn", "net": small, "claims": [near]}

    forecast = {"target": "sales", "time": "date", "window": 6}
    yield "forecast-hours", sales(90, frequency="h"), forecast | {"horizon": 3, "net": "lstm"}
    yield "forecast-weekdays", sales(90, frequency="B"), forecast | {"net": "gru", "radius": 0.1}
    yield "forecast-month-ends", sales(90, frequency="ME"), forecast | {"net": "brnn"}
    years = sales(90).assign(date=range(1900, 1990))
    yield "forecast-years", years[:80], forecast | {"net": "rnn", "test": years[80:]}
    many = {"target": "sold", "time": "date", "series": ["shop", "item"], "window": 8, "horizon": 2}
    yield "forecast-series", shops(40, ["a", "b"], [1, 2]), many | {"season": 7}
    ahead = shops(40, ["a", "b"], [1, 2]).assign(sold=lambda t: t.sold.mask(t.date >= "2024-02-08"))
    yield "forecast-known", ahead, many | {"known": ["price", "event"]}
    yield "forecast-unfolded", ahead, many | {"known": ["price", "event"], "net": "gru"}

    texts = pd.DataFrame([(" ".join(w), m) for w, m in sentences(80)], columns=["said", "mood"])
    reader = gf.map(gf.embedding(2)) >> gf.conv(2, 2, "relu", padding="same") >> gf.reduce("max")
    stars = texts.assign(mood=(texts.mood == "good") + texts.index / 100)
    yield "text-ordered", texts, {"target": "mood", "text": "said", "net": reader}
    yield "text-regression", stars, {"target": "mood", "text": "said", "kind": "regression"}
    yield "text-transformer", texts, {"target": "mood", "text": "said", "net": "transformer"}
    tuned = {"net": str(checkpoints.bert(scratch / ".bert")), "fine_tune": True}
    yield "text-pretrained", texts, {"target": "mood", "text": "said", **tuned}

    lines = [f"({m} (_ {a}) ({m} (_ {b}) (_ {c})))" for (a, b, c), m in sentences(80)]
    leaf, node = gf.tree_lstm(2)
    folded = gf.tree_fold(gf.embedding(2) >> leaf, node, every_node=True)
    yield "tree-lstm", lines, {"task": "tree", "net": folded}

    strided = gf.conv(2, 2, "relu", stride=2) >> gf.max_pool(2) >> gf.flatten()
    yield "image-radius", pictures(scratch), {"net": strided, "radius": 0.01}
    tuned = {"net": str(checkpoints.resnet(scratch / ".resnet")), "fine_tune": True}
    yield "image-pretrained", pictures(scratch), tuned

    pairs = [(f"{a} {b} {c}", f"{c} {a}") for (a, b, c), _ in sentences(80)]
    for attention, source, target in [("dot", "word", "char"), (None, "char", "word")]:
        net = gf.bahdanau(2, embedding=2, attention=attention)
        options = {"source_tokens": source, "target_tokens": target, "net": net}
        yield f"translation-{source}-{target}", pairs, {"task": "translation", **options}


def write_data(data, path):
    if isinstance(data, pd.DataFrame):
        rows = data[28:40] if "event" in data else data[:8]  # up to a series' future
        rows.to_csv(path.with_suffix(".csv"), index=False)
    elif isinstance(data, list):
        lines = (line if isinstance(line, str) else "\t".join(line) for line in data[:3])
        path.with_suffix(".txt").write_text("\n".join(lines) + "\n")
    else:
        Image.open(min(Path(data).glob("*/0.png"))).save(path.with_suffix(".png"))


def data_for(model):
    (data,) = (
        path for path in model.parent.glob(f"{model.stem}.*") if path.suffix not in (".gf", ".json")
    )
    return data


def said_by(path):
    model = gf.Model.load(path)
    with notes():
        predicted = model.predict(data_for(path)).to_dict()
    kept = {
        "evaluation": model.evaluation.to_dict(),
        "notes": model.notes,
        "history": model.history[-1] if model.history else None,
    }
    return {"predict": predicted, "weights": model.net.weight_count, **kept}


def relevance_in(path):
    """LRP alone needs to know which layers only change units."""
    model = gf.Model.load(path)
    row = 1 if model.task == "image" else 8
    with notes():
        found = model.explain(data_for(path), row=row, method="lrp").to_dict()
    return {key: found[key] for key in ("output", "absorbed")}


def record(path, said):
    path.with_suffix(".json").write_text(json.dumps(said) + "\n")


def write(folder):
    def new(kind, name):
        (folder / kind).mkdir(parents=True, exist_ok=True)
        return None if (path := folder / kind / name).exists() else path

    for name, net, x in networks():
        if path := new("networks", f"{name}.gf"):
            gf.save(net, path)
            path.with_suffix(".pickle").write_bytes(pickle.dumps(net))
            record(path, {"input": as_json(x), "output": output_of(net, as_json(x))})
    for name, estimator in estimators():
        if path := new("estimators", f"{name}.pickle"):
            path.write_bytes(pickle.dumps(estimator))
            record(path, answers_of(estimator))
    with tempfile.TemporaryDirectory() as scratch:
        for name, data, options in trainings(Path(scratch)):
            if path := new("options", f"{name}.gf"):
                model = trained(data, epochs=2, **options)
                model.save(path)
                write_data(data, path)
                has_units = model.task in ("table", "forecast", "image") and name != "table-forest"
                record(path, said_by(path) | ({"lrp": relevance_in(path)} if has_units else {}))
        if path := new("options", "text-imported.gf"):
            gf.import_model(checkpoints.bert(Path(scratch) / ".encoder")).save(path)
            write_data(pd.DataFrame({"text": ["the good film", "bad"]}), path)
            record(path, said_by(path))
        if path := new("options", "language-chat.gf"):
            import tiny_decoders

            sizes = {"hidden_size": 8, "num_hidden_layers": 1}
            source = tiny_decoders.qwen2(Path(scratch) / ".qwen2", tiny_decoders.CHAT, **sizes)
            checkpoints.change(source, "generation_config.json", repetition_penalty=1.1)
            tiny_decoders.imported(source, system="Hi").save(path)
            write_data(pd.DataFrame({"text": ["the cat"]}), path)
            record(path, said_by(path))
        if path := new("options", "circuit.gf"):
            import tiny_decoders

            source = tiny_decoders.gpt2(Path(scratch) / ".gpt2", n_embd=8, n_layer=1)
            rows = pd.DataFrame({"text": ["a cat", "b on"], "baseline": "c dog", "output": " sat"})
            tiny_decoders.imported(source).circuit(rows, edges=8, out=path)
            write_data(rows, path)
            record(path, said_by(path))
        write_encoders(partial(new, "options"), Path(scratch))


def write_encoders(new, scratch):
    """Store a model of each job of an imported encoder, wherever `new` gives a path for it."""
    bert, with_head = partial(checkpoints.bert, layers=1), checkpoints.with_head
    tags = ["B-X", "O", "I-X"]
    rows = pd.DataFrame({"a": ["the film", "bad"], "b": ["good films.", "the unhurried film"]})
    for name, folder in {
        "pairs": bert(scratch / ".pairs", ["score"]),
        "similarity": bert(scratch / ".similarity"),
        "tags": with_head(bert(scratch / ".tags"), "TokenClassification", tags),
        "answers": with_head(bert(scratch / ".answers"), "QuestionAnswering"),
    }.items():
        if path := new(f"text-{name}.gf"):
            with notes(), contextlib.chdir(scratch):
                model = gf.import_model(folder.name, text="b" if name == "tags" else ["a", "b"])
            model.save(path)
            write_data(rows, path)
            record(path, said_by(path))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
