"""Tiny random models in the folders that transformers and timm write, made without either."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file

WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] the film good bad is n t ' . un ##hurr ##ied ##s"


class Drawn(dict):
    def __init__(self):
        self.random = np.random.default_rng(0)

    def draw(self, name, *shape, mean=0.0):
        self[name] = self.random.normal(mean, 0.3, shape).astype(np.float32)

    def dense(self, name, units, inputs):
        self.draw(f"{name}.weight", units, inputs), self.draw(f"{name}.bias", units)

    def norm(self, name, size, has_statistics=False):
        self.draw(f"{name}.weight", size, mean=1), self.draw(f"{name}.bias", size)
        if has_statistics:
            self.draw(f"{name}.running_mean", size), self.draw(f"{name}.running_var", size, mean=2)

    def saved(self, folder, **files):
        folder.mkdir(exist_ok=True)
        save_file(dict(self), folder / "model.safetensors", {"format": "pt"})
        for name, content in files.items():
            (folder / f"{name}.json").write_text(json.dumps(content))
        return folder


def bert(folder, labels=None, layers=2, **changes):
    weights, start = Drawn(), "bert." * bool(labels)
    for name, count in [("word", len(WORDS.split())), ("position", 16), ("token_type", 2)]:
        weights.draw(f"{start}embeddings.{name}_embeddings.weight", count, 8)
    weights.norm(f"{start}embeddings.LayerNorm", 8), weights.dense(f"{start}pooler.dense", 8, 8)
    for layer in (f"{start}encoder.layer.{i}." for i in range(layers)):
        for name in ("self.query", "self.key", "self.value", "output.dense"):
            weights.dense(f"{layer}attention.{name}", 8, 8)
        (
            weights.dense(f"{layer}intermediate.dense", 12, 8),
            weights.dense(f"{layer}output.dense", 8, 12),
        )
        (
            weights.norm(f"{layer}attention.output.LayerNorm", 8),
            weights.norm(f"{layer}output.LayerNorm", 8),
        )
    config = {"model_type": "bert", "vocab_size": len(WORDS.split()), "max_position_embeddings": 16}
    config |= {"hidden_size": 8, "intermediate_size": 12}
    config |= {"num_hidden_layers": layers, "num_attention_heads": 2}
    if labels:
        weights.dense("classifier", len(labels), 8)
        config |= {
            "architectures": ["BertForSequenceClassification"],
            "id2label": dict(enumerate(labels)),
        }
    weights.saved(folder, config=config | changes, tokenizer_config={"do_lower_case": True})
    (folder / "vocab.txt").write_text("\n".join(WORDS.split()) + "\n")
    return folder


def with_head(folder, job, labels=None):
    """Give an encoder a head for TokenClassification with these labels, or QuestionAnswering."""
    config, weights = json.loads((folder / "config.json").read_text()), Drawn()
    family = config["model_type"]
    for name, array in load_file(folder / "model.safetensors").items():
        weights |= {} if name.startswith("pooler") else {f"{family}.{name}": array}
    weights.dense("classifier" if labels else "qa_outputs", len(labels or "01"), 8)
    config["architectures"] = [f"{family.title()}For{job}"]
    return weights.saved(folder, config=config | {"id2label": dict(enumerate(labels or "01"))})


def resnet(folder, labels=("left", "right")):
    weights = Drawn()

    def step(name, channels, inputs, size):
        weights.draw(f"resnet.{name}.convolution.weight", channels, inputs, size, size)
        weights.norm(f"resnet.{name}.normalization", channels, has_statistics=True)

    step("embedder.embedder", 4, 3, 7)
    for stage, channels in enumerate([4, 6]):
        step(f"encoder.stages.{stage}.layers.0.layer.0", channels, 4, 3)
        step(f"encoder.stages.{stage}.layers.0.layer.1", channels, channels, 3)
    (
        step("encoder.stages.1.layers.0.shortcut", 6, 4, 1),
        weights.dense("classifier.1", len(labels), 6),
    )
    config = {"model_type": "resnet", "layer_type": "basic", "embedding_size": 4, "depths": [1, 1]}
    config |= {"hidden_sizes": [4, 6], "id2label": dict(enumerate(labels))}
    pictures = {
        "size": {"shortest_edge": 16},
        "image_mean": [0.4, 0.5, 0.6],
        "image_std": [0.2] * 3,
    }
    pictures["image_processor_type"] = "ConvNextImageProcessor"
    return weights.saved(folder, config=config, preprocessor_config=pictures)


def change(folder, file, **settings):
    """Add settings to one of a checkpoint's JSON files, which need not exist yet."""
    path = folder / file
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))
    return folder


def sentence_encoder(folder, **pooling):
    """BERT as sentence-transformers saves it, with its embeddings scaled to length 1."""
    kinds = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")]
    modules = [
        {"name": k, "type": f"sentence_transformers.models.{k}", "path": p} for k, p in kinds
    ]
    (bert(folder) / "modules.json").write_text(json.dumps(modules))
    return change(folder, "1_Pooling/config.json", **pooling or {"pooling_mode_mean_tokens": True})


def roberta(folder):
    """A RoBERTa encoder with the files of its tokenizer as they were before tokenizer.json."""
    (bert(folder, model_type="roberta") / "vocab.txt").unlink()
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *"ĠĊabdgo.", "go", "Ġgo", "od", "ad", ".."]
    change(folder, "vocab.json", **{piece: number for number, piece in enumerate(pieces)})
    (folder / "merges.txt").write_text("#version: 0.2\ng o\nĠ go\no d\na d\n. .\n", "utf-8")
    return folder
