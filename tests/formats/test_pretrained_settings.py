"""With no peer to check against, each setting of a checkpoint is read or is refused by name."""

import fnmatch
import json
import sys

import checkpoints
import numpy as np
import onnx
import pandas as pd
import pytest
from checkpoints import change
from numpy.linalg import norm
from onnx import TensorProto, helper, numpy_helper
from samples import notes, told
from terms import assert_close

import glassfold as gf
from glassfold.formats.pretrained.checkpoint import Checkpoint
from glassfold.formats.pretrained.inputs import read_tokenizer

TABLE = np.random.default_rng(0).normal(size=(18, 8)).astype(np.float32)
GOOD_FILM = [2, 7, 6, 3]


@pytest.fixture(autouse=True)
def without_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)


def imported(*arguments, **options):
    with notes():
        return gf.import_model(*arguments, **options)


def embeddings(model, texts):
    with notes():
        return np.array(list(model.predict(texts))).reshape(len(texts), -1)


@pytest.mark.parametrize(
    ("file", "name", "value"),
    [
        ("config.json", "is_causal", True),
        ("config.json", "is_decoder", True),
        ("config.json", "pruned_heads", {"0": [1]}),
        ("config.json", "function_to_apply", "sigmoid"),
        ("config.json", "sbert_ce_default_activation_function", "torch.nn.Sigmoid"),
        ("config.json", "a_setting_of_next_year", 3),
        ("tokenizer_config.json", "truncation_side", "left"),
        ("tokenizer_config.json", "split_special_tokens", True),
        ("tokenizer_config.json", "tokenizer_class", "BertJapaneseTokenizer"),
        ("tokenizer_config.json", "add_eos_token", True),
        ("config_sentence_transformers.json", "default_prompt_name", "query"),
        ("config_sentence_transformers.json", "truncate_dim", 4),
        ("sentence_bert_config.json", "tokenizer_args", {"model_max_length": 4}),
        ("1_Pooling/config.json", "pooling_mode", "lasttoken"),
        ("1_Pooling/config.json", "pooling_mode_max_tokens", True),
        ("adapter_config.json", "adapter_config.json", 1),
    ],
)
def test_a_setting_of_a_text_model_is_refused_by_name(tmp_path, file, name, value):
    change(checkpoints.sentence_encoder(tmp_path), file, **{name: value})
    with pytest.raises(gf.GlassfoldError, match=name.removesuffix("_max_tokens")):
        imported(tmp_path)


@pytest.mark.parametrize(
    ("file", "name", "value"),
    [
        ("preprocessor_config.json", "do_resize", False),
        ("preprocessor_config.json", "do_center_crop", True),
        ("preprocessor_config.json", "do_flip_channel_order", True),
        ("preprocessor_config.json", "size", {"shortest_edge": 16, "longest_edge": 20}),
        ("config.json", "layer_type", "preactivation"),
    ],
)
def test_a_setting_of_a_picture_model_is_refused_by_name(tmp_path, file, name, value):
    with pytest.raises(gf.GlassfoldError, match=name):
        imported(change(checkpoints.resnet(tmp_path), file, **{name: value}))


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("crop_mode", {"pretrained_cfg": {"input_size": [3, 16, 16], "crop_mode": "squash"}}),
        ("label_offset", {"pretrained_cfg": {"input_size": [3, 16, 16], "label_offset": 1}}),
        ("act_layer", {"model_args": {"act_layer": "silu"}}),
    ],
)
def test_a_setting_of_timm_is_refused_by_name(tmp_path, name, config):
    with pytest.raises(gf.GlassfoldError, match=name):
        imported(change(tmp_path, "config.json", architecture="resnet18", **config))


def test_training_a_new_head_refuses_the_same_settings(tmp_path):
    rows = pd.DataFrame({"said": ["good", "bad"] * 20, "mood": ["up", "down"] * 20})
    for name in ("is_causal", "a_setting_of_next_year"):
        folder = checkpoints.bert(tmp_path, **{name: True})
        with notes(), pytest.raises(gf.GlassfoldError, match=name):
            gf.train(rows, "mood", text="said", net=str(folder))


def test_settings_that_change_nothing_are_accepted(tmp_path):
    harmless = {"finetuning_task": "sst-2", "is_causal": False, "num_beams": 1, "other": None}
    folder = checkpoints.bert(tmp_path, attention_probs_dropout_prob=0.3, **harmless)
    assert told(imported(folder).notes, "not checked against transformers")


def test_a_missing_pooling_file_is_named(tmp_path):
    (checkpoints.sentence_encoder(tmp_path) / "1_Pooling/config.json").unlink()
    with pytest.raises(gf.GlassfoldError, match=r"no 1_Pooling/config\.json"):
        imported(tmp_path)


def test_no_picture_is_scored_without_its_preparation(tmp_path):
    (checkpoints.resnet(tmp_path) / "preprocessor_config.json").unlink()
    imported(tmp_path).save(tmp_path / "model.gf")
    with pytest.raises(gf.GlassfoldError, match=r"preprocessor_config\.json"):
        gf.Model.load(tmp_path / "model.gf").predict([np.zeros((16, 16, 3))])


def test_the_tokenizers_limit_holds_unless_sentence_transformers_has_its_own(tmp_path):
    folder, texts = checkpoints.bert(tmp_path), ["the good film is bad", "the good film"]
    model = imported(change(folder, "tokenizer_config.json", model_max_length=5))
    assert_close(*embeddings(model, texts), 1e-6)
    model = imported(change(folder, "sentence_bert_config.json", max_seq_length=9))
    assert "up to 9 tokens" in str(model.show())


@pytest.mark.parametrize(
    "rows",
    [
        [("the film", "good")],
        [["the film", "good"]],
        [{"text": "the film", "text_pair": "good"}],
        pd.DataFrame({"text": ["bad", np.array(["the film", "good"])]}),
    ],
)
def test_a_pair_of_texts_is_not_scored_as_one(tmp_path, rows):
    model = imported(checkpoints.bert(tmp_path, ["score"]))
    for use in (model.predict, model.explain):
        with pytest.raises(gf.GlassfoldError, match="pair of texts"):
            use(rows)


def test_an_embedding_is_not_explained_until_it_is_compared(tmp_path):
    model = imported(checkpoints.sentence_encoder(tmp_path))
    with pytest.raises(gf.GlassfoldError, match="what to compare"):
        model.explain(["good film"], row=1)
    assert model.explain(["good film"], row=1, output=3).explained == "output 3"
    reasons = model.explain(["good film"], row=1, similar_to="a bad film")
    one, other = np.array(model.predict(["good film", "a bad film"]))
    assert reasons.output == pytest.approx(one @ other / norm(one) / norm(other), abs=1e-5)
    assert "cosine similarity" in reasons.explained and abs(reasons.residual) < 1e-4


def exported(folder, outputs, **saving):
    """An ONNX model of text. It gives each token's vector, or the largest of each number."""
    change(checkpoints.bert(folder), "config.json", projection_dim=8)
    (folder / "tokenizer.json").write_text(read_tokenizer(Checkpoint.at(folder)))
    (folder / "model.safetensors").unlink()
    nodes = [helper.make_node("Gather", ["table", "input_ids"], ["token_embeddings"])]
    nodes += [helper.make_node("ReduceMax", nodes[0].output, outputs[-1:], axes=[1], keepdims=0)]
    given = helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["batch", "length"])
    found = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
    graph = helper.make_graph(nodes, "g", [given], found, [numpy_helper.from_array(TABLE, "table")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    (folder / "onnx").mkdir()
    onnx.save(model, folder / "onnx/model.onnx", **saving)
    return folder


@pytest.mark.parametrize(
    "outputs", [["text_embeds"], ["output_0"], ["token_embeddings", "sentence_embedding"]]
)
def test_an_onnx_file_that_embeds_a_text_is_no_classifier(tmp_path, onnxruntime, outputs):
    model = imported(exported(tmp_path, outputs) / "onnx/model.onnx")
    assert_close(embeddings(model, ["good film"])[0], TABLE[GOOD_FILM].max(0), 1e-6)
    assert told(model.notes, "Against onnxruntime, on made-up texts")


def test_an_onnx_cross_encoder_is_given_the_token_types(tmp_path, onnxruntime):
    path = exported(tmp_path, ["logits"]) / "onnx/model.onnx"
    change(tmp_path, "config.json", problem_type="regression")
    nodes = [
        helper.make_node("Gather", ["table", "input_ids"], ["words"]),
        helper.make_node("Gather", ["table", "token_type_ids"], ["types"]),
        helper.make_node("Add", ["words", "types"], ["sums"]),
        helper.make_node("ReduceMean", ["sums"], ["logits"], axes=[1], keepdims=0),
    ]
    given = [
        helper.make_tensor_value_info(name, TensorProto.INT64, ["batch", "length"])
        for name in ("input_ids", "token_type_ids")
    ]
    found = [helper.make_tensor_value_info("logits", TensorProto.FLOAT, None)]
    table = numpy_helper.from_array(TABLE[:, :1], "table")
    graph = helper.make_graph(nodes, "g", given, found, [table])
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)
    expected = TABLE[[2, 7, 3, 6, 3], 0].mean() + TABLE[[0, 0, 0, 1, 1], 0].mean()
    model = imported(path, text=["a", "b"])
    assert_close(list(model.predict([("good", "film")])), [expected], 1e-6)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A folder that stands for hf:owner/model. Fetched files are links to blobs, as in a cache."""
    remote, cache = tmp_path / "remote", tmp_path / "cache/models--owner--model"

    def download(repository, *, allow_patterns, **_):
        snapshot = cache / "snapshots" / ("0" * 40)
        for number, path in enumerate(sorted(p for p in remote.rglob("*") if p.is_file())):
            name = path.relative_to(remote).as_posix()
            link, blob = snapshot / name, cache / "blobs" / f"{number:064x}"
            if any(fnmatch.fnmatch(name, each) for each in allow_patterns) and not link.exists():
                for made in (link, blob):
                    made.parent.mkdir(parents=True, exist_ok=True)
                blob.write_bytes(path.read_bytes())
                link.symlink_to(f"{'../' * (2 + name.count('/'))}blobs/{blob.name}")
        return str(snapshot)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    return remote


def test_the_hubs_default_prompt_is_not_dropped(hub):
    prompts = {"prompts": {"query": "the "}, "default_prompt_name": "query"}
    change(checkpoints.sentence_encoder(hub), "config_sentence_transformers.json", **prompts)
    for source in (hub, "hf:owner/model"):
        with pytest.raises(gf.GlassfoldError, match="default_prompt_name"):
            imported(source)


def test_the_hubs_pooling_is_fetched_from_wherever_it_lies(hub):
    checkpoints.sentence_encoder(hub, pooling_mode_cls_token=True)
    (hub / "1_Pooling").rename(hub / "pool")
    modules = json.loads((hub / "modules.json").read_text())
    (hub / "modules.json").write_text(json.dumps(modules).replace("1_Pooling", "pool"))
    assert imported("hf:owner/model").net == imported(hub).net


@pytest.mark.parametrize("location", ["model.onnx_data", "weights.bin"])
def test_a_hubs_onnx_file_has_its_weights_behind_links(hub, location):
    exported(hub, ["text_embeds"], save_as_external_data=True, location=location, size_threshold=0)
    found = embeddings(imported("hf:owner/model"), ["good film"])
    assert_close(found[0], TABLE[GOOD_FILM].max(0), 1e-6)
