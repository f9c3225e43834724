"""Someone else's model on the user's data: every command then speaks in the user's columns."""

import json
import warnings
from dataclasses import replace

import checkpoints
import numpy as np
import pandas as pd
import pytest
from releasing import pictures
from samples import customers, notes, told, trained
from scipy.special import softmax
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC
from terms import assert_close
from tiny_models import sentences

import glassfold as gf
from glassfold.cli import main
from glassfold.formats.pretrained.checkpoint import Checkpoint
from glassfold.formats.pretrained.inputs import read_tokenizer

DATA = customers()
NUMBERS = DATA[["spend", "age", "churn"]].dropna().assign(rich=lambda rows: rows.spend > 110)
TEXTS = pd.DataFrame([(" ".join(w), m) for w, m in sentences(120)], columns=["said", "mood"])


def imported(*arguments, **options):
    with notes():
        return gf.import_model(*arguments, **options)


def chances(model, data):
    with notes():
        return model.predict(data).to_dict()["probabilities"]


@pytest.fixture
def run(capsys):
    def command(*words):
        with pytest.raises(SystemExit) as stopped:
            main([*map(str, words)])
        return stopped.value.code, *capsys.readouterr()

    return command


@pytest.fixture(scope="module")
def pipeline():
    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler()), ["spend", "age"]
    words = OneHotEncoder(handle_unknown="ignore"), ["colour", "member"]
    body = MLPClassifier((8,), learning_rate_init=0.03, max_iter=60, random_state=0)
    with warnings.catch_warnings(action="ignore"):
        whole = make_pipeline(make_column_transformer(numbers, words), body)
        return whole.fit(DATA.drop(columns="churn"), DATA.churn)


def test_a_pipeline_is_the_same_model_in_a_file_and_on_odd_cells(pipeline, tmp_path):
    DATA.to_csv(tmp_path / "data.csv", index=False)
    imported(pipeline, tmp_path / "data.csv", "churn", id="code").save(tmp_path / "model.gf")
    model = gf.Model.load(tmp_path / "model.gf")
    odd = DATA[:4].assign(colour=["green", np.nan, "red", "blue"], spend=[1, 2, np.nan, 1e4])
    for rows in (DATA, odd):
        assert_close(chances(model, rows), pipeline.predict_proba(rows.drop(columns="churn")), 1e-4)
    assert set(model.evaluation.baselines) == {"majority", "linear", "boosting"}
    assert told(model.notes, "Against scikit-learn") and "elsewhere" in model.evaluation.verdict


def test_every_question_can_be_asked_of_it(pipeline, tmp_path):
    model = imported(pipeline, DATA, "churn")
    scores = model.explain(DATA, row=1).scores
    assert [each["feature"] for each in scores] == ["spend", "colour", "member", "age"]
    found = model.verify(ignores="colour").to_dict()
    pair = pd.DataFrame(found["counterexample_pair"]).reindex(columns=pipeline.feature_names_in_)
    assert found["verdict"] == "refuted" and len(set(pipeline.predict(pair))) == 2
    other = model.explain(DATA, row=1, counterfactual=True, timeout=5).to_dict()["counterfactual"]
    assert (
        pipeline.predict(DATA[:1].assign(**other).fillna(np.nan).drop(columns="churn"))
        != model.predict(DATA[:1])[0]
    )
    with notes():
        assert len(model.predict(DATA[:2], reasons=2).to_dict()["reasons"][0]) == 2
        model.report(DATA[:60], tmp_path / "report.html", radius=0.1)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "imported from Pipeline" in page and "How it learnt" not in page
    assert model.export(tmp_path / "model.onnx") < 1e-4


def test_classes_keep_the_order_and_the_type_that_the_estimator_has():
    rows = NUMBERS.assign(grade=np.select([NUMBERS.spend < 80, NUMBERS.rich], ["10", "9"], "x"))
    theirs = LogisticRegression(max_iter=999).fit(rows[["spend", "rich"]], rows.grade)
    assert list(imported(theirs, rows, "grade").predict(rows)) == list(
        theirs.predict(rows[["spend", "rich"]])
    )


def test_a_quantity_far_from_zero_keeps_its_digits_and_gets_intervals():
    rows = NUMBERS.assign(stamp=NUMBERS.age + 2e9, total=NUMBERS.spend + NUMBERS.age + 1e8)
    theirs = Ridge().fit(rows[["spend", "stamp"]], rows.total)
    found = imported(theirs, rows, "total").predict(rows).to_frame()
    assert np.abs(found.prediction - theirs.predict(rows[["spend", "stamp"]])).max() < 1e-3
    assert (found.lower <= found.prediction).all()


@pytest.mark.parametrize(
    "ending", [gf.dense(2), gf.dense(2, "softmax"), gf.dense(1, "sigmoid"), gf.dense(1)]
)
def test_the_command_takes_logits_or_probabilities(ending, run, tmp_path, onnxruntime):
    scaled = gf.graph(lambda x: x / [30, 20, 1] - [3, 2, 0])
    net = (scaled >> gf.dense(4, "relu") >> ending).init(gf.Array(3), seed=1)
    gf.to_onnx(net, tmp_path / "net.onnx"), NUMBERS.to_csv(data := tmp_path / "d.csv", index=False)
    words = "import", tmp_path / "net.onnx", "--data", data, "--target", "churn", "--json"
    status, out, err = run(*words, "--out", tmp_path / "m.gf")
    assert status == 0 and json.loads(out)["largest_difference"] < 1e-5 and "'stayed'" in err
    ys = np.asarray(net.batch(NUMBERS[["spend", "age", "rich"]].to_numpy(float)))
    is_squashed = len(net[-1].parts) > 0
    ys = np.column_stack([1 - ys if is_squashed else 0 * ys, ys]) if ys.shape[1] == 1 else ys
    assert_close(
        chances(gf.Model.load(tmp_path / "m.gf"), data), ys if is_squashed else softmax(ys, 1), 1e-5
    )


def test_a_network_with_embeddings_reads_columns_of_codes(torch, tmp_path, onnxruntime):
    from torch_modules import made, table_rows

    module, (numbers, codes) = made("table"), table_rows(80, 0)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (numbers[:2], codes[:2]), tmp_path / "net.onnx", verbose=False)
    rows = pd.DataFrame(np.hstack([numbers, codes]), columns=[*"abcde"]).assign(y=[0, 1] * 40)
    model = imported(tmp_path / "net.onnx", rows, "y")
    assert_close(chances(model, rows), module(numbers, codes).softmax(1).detach().numpy(), 1e-5)
    assert "d  category: '0', '1', '2', '3' and 3 more" in model.show()
    assert model.verify(range="0:1").verdict == "proved"


@pytest.mark.parametrize("net", ["mlp", "additive"])
def test_our_own_export_of_a_table_imports_again(net, tmp_path, onnxruntime):
    rows = DATA[["age", "colour", "member", "spend", "churn"]]
    (model := trained(rows, "churn", net=net, epochs=2)).export(tmp_path / "model.onnx")
    again = imported(tmp_path / "model.onnx", rows.iloc[:, ::-1], "churn")
    assert_close(chances(again, rows), chances(model, rows), 1e-4)


@pytest.mark.parametrize(
    ("size", "rows", "message"),
    [
        (2, NUMBERS, "takes 2 numbers, but .* has 3 columns"),
        (2, DATA[["spend", "colour", "churn"]], "a number for column 'colour'"),
        (3, NUMBERS.assign(churn=np.resize([*"abc"], len(NUMBERS))), "gives 2 numbers"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(size, rows, message):
    with pytest.raises(gf.GlassfoldError, match=message):
        imported(gf.dense(2).init(gf.Array(size)), rows, "churn")


def test_a_column_that_the_model_reads_cannot_be_called_protected(pipeline):
    with pytest.raises(gf.GlassfoldError, match="reads 'colour'"):
        imported(pipeline, DATA, "churn", protected="colour")


def test_a_text_model_is_scored_beside_baselines_and_reported_on(run, tmp_path):
    folder, out = checkpoints.bert(tmp_path / "bert", ["BAD", "GOOD"]), tmp_path / "model.gf"
    TEXTS.to_csv(data := tmp_path / "texts.csv", index=False)
    status, said, _ = run(
        "import", folder, "--out", out, "--data", data, "--target", "mood", "--text", "said"
    )
    assert status == 0 and "linear baseline" in said
    assert run("report", out, data, "--out", tmp_path / "report.html")[0] == 0
    assert set(json.loads(run("predict", out, data, "--json")[1])["predictions"]) <= {"BAD", "GOOD"}
    assert run("verify", out, data, "--radius", "1")[0] == 2


def test_an_onnx_file_with_a_tokenizer_beside_it_reads_text(torch, transformers, tmp_path):
    folder = checkpoints.bert(tmp_path / "bert", ["BAD", "GOOD"])
    peer = transformers.AutoModelForSequenceClassification.from_pretrained(folder).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    given = dict(tokenizer(["the good film", "bad"], padding=True, return_tensors="pt"))
    net = gf.from_torch(peer, given)
    assert_close(
        net.batch({k: v.numpy() for k, v in given.items()}), peer(**given)[0].detach().numpy(), 1e-5
    )
    free = {name: dict.fromkeys([0, 1], torch.export.Dim.AUTO) for name in given}
    (there := tmp_path / "exported").mkdir()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            peer, (), there / "model.onnx", kwargs=given, dynamic_shapes=free, verbose=False
        )
    tokenizer.save_pretrained(there), peer.config.save_pretrained(there)
    texts = ["the film is good.", "bad"]
    assert_close(
        chances(imported(there / "model.onnx"), texts), chances(imported(folder), texts), 1e-5
    )


def test_an_onnx_file_that_tags_tokens_is_no_embedding(tmp_path):
    checkpoints.bert(tmp_path)
    (tmp_path / "tokenizer.json").write_text(read_tokenizer(Checkpoint.at(tmp_path)))
    gf.to_onnx(gf.map(gf.embedding(3)).init(gf.Seq(gf.Token(30))), tmp_path / "model.onnx")
    with pytest.raises(gf.GlassfoldError, match="scores for each token"):
        imported(tmp_path / "model.onnx")


def test_a_new_head_leaves_the_encoder_alone_unless_it_is_fine_tuned(tmp_path):
    folder = checkpoints.bert(tmp_path)
    encoder, options = imported(folder).net["encoder"], {"text": "said", "net": str(folder)}
    model = trained(TEXTS, "mood", **options)
    assert model.net["encoder"] == encoder and model.evaluation.metrics["accuracy"] > 0.9
    tuned = trained(TEXTS, "mood", **options, fine_tune=True, epochs=1)
    assert tuned.net["encoder"] != encoder and tuned.evaluation.metrics["accuracy"] > 0.9
    assert list(model.predict(["the film good", "the film bad"])) == ["good", "bad"]


def test_a_new_head_for_pictures(tmp_path):
    (folder := tmp_path / "pictures").mkdir()
    model = trained(pictures(folder), net=str(checkpoints.resnet(tmp_path / "resnet")))
    assert model.evaluation.metrics["accuracy"] > 0.8
    assert list(model.predict([folder / "0" / "0.png", folder / "1" / "1.png"])) == [0, 1]
    assert abs(model.explain(folder, row=1).residual) < 1e-3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fine_tune": True, "net": "bag", "text": "said"}, "Only a pretrained"),
        ({"epochs": 2, "text": "said"}, "no epochs"),
        ({}, "Name the column of text"),
    ],
)
def test_options_that_do_not_go_with_a_pretrained_network(options, message, tmp_path):
    with pytest.raises(gf.GlassfoldError, match=message):
        trained(TEXTS, "mood", **{"net": str(checkpoints.bert(tmp_path))} | options)


def test_classes_are_in_a_label_encoders_order(tmp_path):
    x = np.linspace(-1, 1, 60)
    data = pd.DataFrame({"x": x, "y": np.where(x > 0, "attack", "Normal")})
    data.to_csv(tmp_path / "data.csv", index=False)
    for given in (data, tmp_path / "data.csv"):
        assert list(imported(gf.layer([[5.0, 0.0]]), given, "y").predict(data)) == list(data.y)


def test_inputs_with_some_of_the_columns_names_are_not_read_by_position():
    dom = gf.Array(1), gf.Array(1)
    net = replace(gf.graph(lambda a, b: a - b).init(dom), inputs=("age", "monthly_spend"))
    with pytest.raises(gf.GlassfoldError, match="monthly_spend"):
        imported(net, NUMBERS, "churn", ignore="rich")


@pytest.mark.parametrize("words", [["?", "", "Low", "High"], ["None", "Low", "High"]])
def test_a_file_means_to_us_what_it_meant_to_pandas(words, tmp_path):
    cells, path = np.resize(words, 120), tmp_path / "data.csv"
    is_high = np.isin(cells, ["", "None", "High"])
    pd.DataFrame({"risk": cells, "y": is_high}).to_csv(path, index=False)
    fill, data = SimpleImputer(strategy="constant", fill_value="High"), pd.read_csv(path)
    theirs = make_pipeline(fill, OneHotEncoder(), LogisticRegression()).fit(data[["risk"]], data.y)
    assert_close(
        chances(imported(theirs, path, "y"), path), theirs.predict_proba(data[["risk"]]), 1e-5
    )


def test_a_vote_between_pairs_of_classes_is_refused():
    theirs = SVC(kernel="linear", decision_function_shape="ovo").fit(np.eye(3), [0, 1, 2])
    with pytest.raises(gf.GlassfoldError, match="vote"):
        gf.from_sklearn(theirs)


def test_a_column_that_a_module_looks_up_is_a_category(torch):
    class Looks(torch.nn.Embedding):
        def forward(self, x):
            return super().forward(x[:, 0].long()) + x[:, 1:]

    data = pd.DataFrame({"code": np.arange(60) % 4, "x": np.arange(60.0), "y": np.arange(60) * 1.5})
    with notes() as said:
        imported(Looks(4, 1), data, "y").predict(data[:1].assign(code=1.5))
    assert told(said, "a value not seen")


def test_weights_beside_the_encoder_are_not_dropped(tmp_path):
    checkpoints.bert(tmp_path, ["bad", "good"])
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"architectures": ["Custom"]}))
    with pytest.raises(gf.GlassfoldError, match="classifier"):
        imported(tmp_path)


def test_a_sentence_encoder_may_lower_its_texts_itself(tmp_path):
    checkpoints.bert(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    texts = [said := TEXTS.said[0], said.upper()]
    assert not np.allclose(*imported(tmp_path).predict(texts))
    (tmp_path / "sentence_bert_config.json").write_text('{"do_lower_case": true}')
    assert np.allclose(*imported(tmp_path).predict(texts))


def test_a_stray_spelling_makes_no_quantity_and_the_columns_order_is_told():
    rows = NUMBERS.drop(columns="rich")
    rows.iloc[0, -1] += "."
    model = imported(gf.layer([[0.03, -0.02, -2.0]]), rows, "churn")
    assert np.shape(chances(model, rows)) == (len(rows), 2)
    assert told(model.notes, "'spend', 'age', in this order")
