"""Checkpoints of transformers and timm, all tiny and random: read, compared, explained, refused."""

import json

import checkpoints
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file
from samples import notes, told
from terms import assert_close

import glassfold as gf
from glassfold.core.semantics import large, running
from glassfold.data.readers.framing import Framing
from glassfold.data.readers.images import read_pictures
from glassfold.data.schema.pieces import PretrainedTokenizer

RANDOM = np.random.default_rng(0)
SIZES = {
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
TEXT = SIZES | {"vocab_size": 30, "max_position_embeddings": 20}
DISTILLED = {"dim": 8, "hidden_dim": 12, "n_layers": 2, "n_heads": 2, "vocab_size": 30}


def saved(torch, module, folder, **options):
    """With weights that are far from the small ones that it starts with."""
    with torch.no_grad():
        for name, value in module.state_dict().items():
            if value.is_floating_point():
                value += 0.3 * (torch.rand_like if "running_var" in name else torch.randn_like)(
                    value
                )
    module.save_pretrained(folder, **options)
    return module.eval()


def imported(*arguments, **options):
    with notes():
        return gf.import_model(*arguments, **options)


@pytest.mark.parametrize(
    ("family", "kind", "config"),
    [
        ("Bert", "ForSequenceClassification", TEXT | {"hidden_act": "gelu_new"}),
        ("Bert", "Model", TEXT),
        ("Roberta", "ForSequenceClassification", TEXT | {"type_vocab_size": 1, "num_labels": 3}),
        ("XLMRoberta", "ForMaskedLM", TEXT),
        ("DistilBert", "ForSequenceClassification", DISTILLED),
    ],
)
def test_text_models_agree_alone_and_in_padded_batches(
    torch, transformers, tmp_path, family, kind, config
):
    module = getattr(transformers, family + kind)(
        getattr(transformers, f"{family}Config")(**config)
    )
    peer = saved(torch, module, tmp_path, max_shard_size="3KB")
    model, has_head = imported(tmp_path), "Classification" in kind
    assert told(model.notes, "Against transformers")
    net, peer = (model.net, peer) if has_head else (model.net["encoder"], peer.base_model)
    xs = [RANDOM.integers(3, 30, length) for length in (1, 18, 5)]
    expected = [peer(torch.tensor(x)[None])[0][0].detach().numpy() for x in xs]
    assert_close(net.batch(xs), expected, 2e-5)
    assert_close(net(xs[2]), expected[2], 2e-5)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("ViT", SIZES | {"image_size": 16, "patch_size": 8, "qkv_bias": False}),
        ("ResNet", {"embedding_size": 4, "hidden_sizes": [8, 16], "depths": [2, 1]}),
        ("ResNet", {"hidden_sizes": [8], "depths": [1], "downsample_in_first_stage": True}),
    ],
)
def test_picture_models_agree(torch, transformers, tmp_path, family, config):
    config = getattr(transformers, f"{family}Config")(**config)
    peer = saved(torch, getattr(transformers, f"{family}ForImageClassification")(config), tmp_path)
    prepared = {"size": 16, "image_mean": [0.1, 0.2, 0.3], "image_std": [0.5, 0.6, 0.7]}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(prepared))
    x = RANDOM.random((2, 16, 16, 3), np.float32)
    normalised = (x - np.float32([0.1, 0.2, 0.3])) / np.float32([0.5, 0.6, 0.7])
    expected = peer(torch.tensor(normalised).permute(0, 3, 1, 2)).logits.detach().numpy()
    assert_close(imported(tmp_path).net.batch(x), expected, 1e-4)


def test_a_timm_resnet_is_the_same_network_under_other_names(tmp_path):
    theirs = checkpoints.resnet(tmp_path / "transformers")
    renamed = {}
    for name, array in load_file(theirs / "model.safetensors").items():
        for old, new in {
            "resnet.embedder.embedder.convolution": "conv1",
            "resnet.embedder.embedder.normalization": "bn1",
            **{f"resnet.encoder.stages.{i}.layers": f"layer{i + 1}" for i in (0, 1)},
            **{f"layer.{i}.convolution": f"conv{i + 1}" for i in (0, 1)},
            **{f"layer.{i}.normalization": f"bn{i + 1}" for i in (0, 1)},
            "shortcut.convolution": "downsample.0",
            "shortcut.normalization": "downsample.1",
            "classifier.1": "fc",
        }.items():
            name = name.replace(old, new)
        renamed[name] = array
    save_file(renamed, tmp_path / "model.safetensors")
    pictures = {"input_size": [3, 16, 16], "mean": [0.4, 0.5, 0.6], "std": [0.2] * 3}
    config = {"architecture": "resnet18", "pretrained_cfg": pictures, "label_names": ["a", "a"]}
    sizes = {"num_classes": 2, "in_chans": 3, "img_size": [16, 16]}
    config["model_args"] = sizes | {"global_pool": "avg"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model, x = imported(tmp_path), RANDOM.random((16, 16, 3))
    assert_close(model.net(x), imported(theirs).net(x), 1e-6)
    assert model.predict([x]).to_dict()["classes"] == ["a (0)", "a (1)"]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return imported(checkpoints.bert(tmp_path_factory.mktemp("bert"), ["NO", "YES"]))


def test_a_saved_model_needs_neither_its_folder_nor_a_connection(tmp_path):
    folder = checkpoints.bert(tmp_path / "bert", ["NO", "YES"])
    (model := imported(folder, text="said")).save(tmp_path / "model.gf")
    folder.rename(tmp_path / "gone")
    again, texts = gf.Model.load(tmp_path / "model.gf"), ["The film is good.", "", "bad"]
    expected = model.predict(pd.DataFrame({"said": texts})).to_dict()
    assert expected["classes"] == ["NO", "YES"]
    assert again.predict(texts).to_dict() == expected
    assert again.predict([{"said": text} for text in texts]).to_dict() == expected


@pytest.mark.parametrize("method", ["deeplift", "lrp", "integrated_gradients", "shapley"])
def test_scores_are_for_whole_words_as_they_were_written(classifier, method):
    found = classifier.explain(["Unhurried films isn't bad."], row=1, method=method)
    assert [each["feature"] for each in found.scores] == ["Unhurried", "films", "isn't", "bad", "."]
    total = sum(each["score"] for each in found.scores)
    start = found.absorbed if method == "lrp" else found.baseline_output
    assert start + total == pytest.approx(found.output, abs=1e-4)


def test_a_token_that_spans_words_joins_them():
    vocabulary = {"well": 0, "...": 1, "3": 2, "?": 3}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"}
    tokenizer = {"version": "1.0", "model": model, "pre_tokenizer": {"type": "Whitespace"}}
    words, owners = PretrainedTokenizer(json.dumps(tokenizer), 9).words("well... 3.5 映画")
    assert (words, owners.tolist()) == (["well", "...", "3.5", "映画"], [0, 1, 2, 2, 2, 3])


def test_a_long_text_is_cut_with_a_note(classifier):
    with notes() as said:
        long, start = classifier.predict(["good " * 500, "good " * 14]).to_dict()["probabilities"]
        assert len(classifier.explain(["good " * 500], row=1).scores) == 14
    assert long == start and told(said, "1 text of over 16 tokens")


def test_labels_may_be_names_in_any_case_or_numbers(classifier):
    rows = pd.DataFrame({"text": ["good", "bad", "the film"], "label": ["yes", "no", "yes"]})
    by_name = classifier.evaluate(rows)
    assert classifier.evaluate(rows.assign(label=[1, 0, 1])).metrics == by_name.metrics
    assert "no baselines" in by_name.verdict


def test_an_encoder_gives_the_embedding_that_sentence_transformers_describes(tmp_path):
    folder = checkpoints.bert(tmp_path)
    states = imported(folder).net["encoder"]([2, 7, 3])
    assert_close(list(imported(folder).predict(["good"])), states.mean(0), 1e-5)
    kinds = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2")]
    modules = [{"type": f"sentence_transformers.models.{k}", "path": p} for k, p in kinds]
    (folder / "modules.json").write_text(json.dumps(modules)), (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    model = imported(folder)
    assert_close(list(model.predict(["good"])), states[0] / np.linalg.norm(states[0]), 1e-5)
    with pytest.raises(gf.GlassfoldError, match="no one answer"):
        model.evaluate(pd.DataFrame({"text": ["good"], "label": ["a"]}))


def test_several_labels_at_once_get_no_softmax(tmp_path):
    folder = checkpoints.bert(tmp_path, ["rude", "spam"], problem_type="multi_label_classification")
    model = imported(folder)
    assert_close(list(model.predict(["bad"])), model.net([2, 8, 3]), 1e-6)
    assert "'spam'" in model.explain(["bad"], row=1, output="spam").explained


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mpnet"}, "architecture is mpnet.*ONNX"),
        ({"auto_map": {"AutoModel": "evil.Model"}}, "never runs"),
        ({"position_embedding_type": "relative_key"}, "relative_key"),
        ({"num_hidden_layers": 1}, "weights that its architecture does not"),
        ({"num_hidden_layers": 3}, "no weights named"),
        ({"num_hidden_layers": None}, "do not describe one model"),
        ({"hidden_act": "mish"}, "mish"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, changes, message):
    with pytest.raises(gf.GlassfoldError, match=message):
        imported(checkpoints.bert(tmp_path, **changes))


def test_a_pickle_is_never_opened_and_damage_is_named(tmp_path):
    weights = checkpoints.bert(tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-50])
    with pytest.raises(gf.GlassfoldError, match="damaged or cut short"):
        imported(tmp_path)
    weights.rename(tmp_path / "pytorch_model.bin")
    for source in (tmp_path, tmp_path / "pytorch_model.bin"):
        with pytest.raises(gf.GlassfoldError, match="pickle"):
            imported(source)


def test_half_precision_weights_are_read(tmp_path):
    import ml_dtypes

    path = checkpoints.bert(tmp_path) / "model.safetensors"
    halves = {name: array.astype(ml_dtypes.bfloat16) for name, array in load_file(path).items()}
    save_file(
        {name: array.astype(np.float32) for name, array in halves.items()}, path, {"format": "pt"}
    )
    expected = imported(tmp_path).net
    save_file(halves, path, {"format": "pt"})
    assert imported(tmp_path).net == expected


def test_a_picture_is_cut_at_its_centre_whatever_form_it_comes_in(tmp_path):
    pixels = RANDOM.integers(256, size=(4, 11, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    forms, _ = read_pictures([tmp_path / "a.png", Image.fromarray(pixels), pixels, pixels / 255])
    for rounds, left in [(False, 3), (True, 4)]:
        found = Framing((4, 4, 3), 4, 2, rounds).of(forms)
        assert all(np.array_equal(each, pixels[:, left : left + 4]) for each in found)


def test_a_large_network_runs_in_stages_with_the_same_results(tmp_path, monkeypatch):
    folder, x = checkpoints.bert(tmp_path, ["NO", "YES"]), [2, 5, 6, 7, 3]
    whole = imported(folder).net
    expected = [whole(x), *(gf.explain(whole, x, method) for method in ("deeplift", "lrp"))]
    monkeypatch.setattr(large, "_LARGE", 100)
    net = gf.frozen(whole)["frozen"]  # another object, of which nothing is remembered
    traced, run = [], running.walk
    monkeypatch.setattr(
        running, "walk", lambda part, *a: traced.append(part.label) or run(part, *a)
    )
    assert_close(net(x), expected[0], 1e-6)
    assert "block" not in [part.label for _, part in large.stages(whole)]
    assert len(large.stages(net)) - len(traced) == 1  # the second block is not compiled
    for own in expected[1:]:
        found = gf.explain(net, x, own.method)
        assert_close(found.scores, own.scores, 1e-4)
        for place, amount in own.absorbed_by.items():
            assert found.absorbed_by.get(place, 0) == pytest.approx(amount, abs=1e-4)


@pytest.mark.parametrize("layer_type", ["basic", "bottleneck"])
def test_a_resnet_applies_its_activation_where_transformers_does(
    torch, transformers, tmp_path, layer_type
):
    sizes = {"embedding_size": 4, "hidden_sizes": [8], "depths": [2], "layer_type": layer_type}
    config = transformers.ResNetConfig(hidden_act="silu", **sizes)
    peer = saved(torch, transformers.ResNetForImageClassification(config), tmp_path)
    x = RANDOM.random((1, 16, 16, 3), np.float32)
    checkpoints.change(tmp_path, "preprocessor_config.json", size=16, do_normalize=False)
    expected = peer(torch.tensor(x).permute(0, 3, 1, 2)).logits.detach().numpy()
    assert_close(imported(tmp_path).net.batch(x), expected, 1e-4)


LABELLED = pd.DataFrame({"text": ["good film", "bad", "the film is good "] * 9}).assign(
    label=["YES", "NO", "YES"] * 9
)


def test_the_check_gives_the_source_every_text_of_the_data(transformers, tmp_path, monkeypatch):
    folder = checkpoints.bert(tmp_path, ["NO", "YES"])
    rows = pd.concat([LABELLED, pd.DataFrame({"text": ["bad films"], "label": ["NO"]})])
    assert told(
        imported(folder, rows, "label").notes, "transformers, on made-up texts and 28 texts"
    )
    encode = PretrainedTokenizer.encode
    monkeypatch.setattr(
        PretrainedTokenizer,
        "encode",
        lambda self, texts: encode(self, [t.removesuffix("films") for t in texts]),
    )
    with pytest.raises(gf.GlassfoldError, match=r"differs.*'bad films'"):
        imported(folder, rows, "label")


def test_the_check_notices_a_limit_that_was_not_read(transformers, tmp_path, monkeypatch):
    folder = checkpoints.bert(tmp_path, ["NO", "YES"])
    checkpoints.change(folder, "tokenizer_config.json", model_max_length=15)
    assert told(imported(folder).notes, "Against transformers, on made-up texts")
    monkeypatch.setattr("glassfold.tasks.pretrained.tokenized.read_token_limit", lambda _: None)
    with pytest.raises(gf.GlassfoldError, match="tokenizer differs"):
        imported(folder)


def test_the_check_notices_a_picture_that_is_cut_wrongly(transformers, tmp_path, monkeypatch):
    folder = checkpoints.resnet(tmp_path / "resnet")
    for number in range(20):
        (place := tmp_path / "data" / ["left", "right"][number % 2]).mkdir(
            parents=True, exist_ok=True
        )
        pixels = RANDOM.integers(256, size=(9 + 3 * number, 31, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(place / f"{number}.png")
    assert told(imported(folder, tmp_path / "data").notes, "made-up pictures and 20 pictures")
    monkeypatch.setattr(Framing, "_resize", lambda _, picture: picture.resize((16, 16)))
    with pytest.raises(gf.GlassfoldError, match="differs from transformers"):
        imported(folder)


def test_the_check_clears_a_setting_that_is_not_known(transformers, tmp_path):
    assert told(imported(checkpoints.bert(tmp_path, trained_by="us")).notes, "Against transformers")


def test_a_text_from_python_keeps_the_spaces_at_its_ends(torch, transformers, tmp_path):
    folder, texts = checkpoints.roberta(tmp_path), ["good", " good", "good\n"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    peer = transformers.AutoModel.from_pretrained(folder).eval()
    expected = [peer(**tokenizer(t, return_tensors="pt"))[0][0].mean(0).detach() for t in texts]
    found = np.reshape(list(imported(folder).predict(texts)), (3, -1))
    assert_close(found, np.array(expected), 1e-5)
