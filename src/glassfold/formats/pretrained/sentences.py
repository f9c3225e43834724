"""Reads what sentence-transformers does before and after an encoder, such as pooling."""

from pathlib import Path

from glassfold.core.composition import in_series, named
from glassfold.core.term import Term
from glassfold.core.wiring import graph
from glassfold.formats.pretrained.checkpoint import Checkpoint
from glassfold.formats.pretrained.parts import first_step, unit_length
from glassfold.formats.pretrained.settings import ACTIVATIONS, KnownSettings, Settings
from glassfold.layers.shapes import reduce

_MODEL = KnownSettings(
    "__version__ prompts default_prompt_name similarity_fn_name keep_in_fp32_modules",
    {
        "model_type": ["SentenceTransformer", "CrossEncoder"],
        "activation_fn": ACTIVATIONS,
        "truncate_dim": [],
    },
)
_ENCODER = KnownSettings(
    "max_seq_length do_lower_case unpad_inputs backend",
    {
        "transformer_task": ["feature-extraction", "sequence-classification"],
        "module_output_name": ["token_embeddings", "scores"],
        "modality_config": [
            {"text": {"method": "forward", "method_output_name": name}}
            for name in ("last_hidden_state", "logits")
        ],
        **{f"{of}_{name}": [{}] for of in ("model", "config") for name in ("args", "kwargs")},
        **{name: [{}] for name in ("tokenizer_args", "processor_kwargs", "processing_kwargs")},
    },
)
_POOLING = KnownSettings(r"(word_)?embedding_dimension pooling_mode\w* include_prompt")
_NORMALIZE = KnownSettings(
    "", {f"module_{end}_name": ["sentence_embedding"] for end in ("input", "output")}
)


def encoder_settings(checkpoint: Checkpoint) -> Settings:
    """Return the settings in sentence_bert_config.json, or in an older sentence_*_config.json."""
    names = sorted(path.name for path in checkpoint.folder.glob("sentence_*_config.json"))
    if not names:
        return {}
    name = min(names, key=lambda name: name != "sentence_bert_config.json")
    _ENCODER.require(checkpoint, name, settings := checkpoint.settings(name))
    return settings


def lowers_texts(checkpoint: Checkpoint) -> bool:
    """Tell whether sentence-transformers lowercases a text before the tokenizer sees it."""
    return bool(encoder_settings(checkpoint).get("do_lower_case"))


def check_model_settings(checkpoint: Checkpoint) -> None:
    """Refuse a sentence-transformers model with settings that glassfold does not reproduce.

    One example is a default prompt, which is put before each text.
    """
    settings = checkpoint.settings(file := "config_sentence_transformers.json")
    _MODEL.require(checkpoint, file, settings)
    inner = checkpoint.config.get("sentence_transformers") or {}
    _MODEL.plus("version").require(checkpoint, "config.json", inner)
    name = settings.get("default_prompt_name")
    if name and (settings.get("prompts") or {}).get(name) != "":
        raise checkpoint.unreadable(
            f"the model's {file} has a default_prompt_name, so the model puts a prompt before each "
            "text. Take that setting out of a copy of the folder, and add the prompt to your "
            "texts yourself"
        )


def stated_activation(checkpoint: Checkpoint) -> tuple[str, str] | None:
    """Return the setting that names a cross-encoder's activation, and its value, if one does."""
    places = [
        ("activation_fn", checkpoint.settings("config_sentence_transformers.json")),
        ("activation_fn", checkpoint.config.get("sentence_transformers") or {}),
        ("sbert_ce_default_activation_function", checkpoint.config),
    ]
    return next(((name, where[name]) for name, where in places if where.get(name)), None)


def similarity_function(checkpoint: Checkpoint) -> str:
    """Return how two of the model's embeddings are compared: "cosine", or else "dot"."""
    file = "config_sentence_transformers.json"
    name = str(checkpoint.settings(file).get("similarity_fn_name") or "cosine")
    if name not in ("cosine", "dot", "dot_product"):
        raise checkpoint.unreadable(
            f"the similarity_fn_name in its {file} is {name}, but must be cosine or dot. Import it "
            "with one --text, and compare its embeddings yourself"
        )
    return name.removesuffix("_product")


def pooling(checkpoint: Checkpoint) -> Term:
    """Return the layer that pools the tokens' states: a mean, unless the files say otherwise."""
    steps: list[Term] = []
    for position, module in enumerate(checkpoint.read_json("modules.json") or []):
        library, *_, kind = module["type"].split(".")
        expected = ["Transformer", "Pooling", "Normalize"][min(position, 2)]
        if (library, kind) != ("sentence_transformers", expected):
            raise checkpoint.refusal(
                f"the model's modules.json has a {module['type']} module, which glassfold does not "
                "support there"
            )
        file = Path(module["path"], "config.json").as_posix()
        if kind == "Pooling":
            steps.append(_pooling_step(checkpoint, file))
        elif kind == "Normalize":
            _NORMALIZE.require(checkpoint, file, checkpoint.settings(file))
            steps.append(graph(unit_length))
        elif module["path"] not in ("", "."):
            raise checkpoint.refusal(
                f"the model's modules.json puts its encoder in {module['path']}, and not in the "
                "model's own folder"
            )
    return named("pooling", in_series(*steps or [reduce("mean")]))


def _pooling_step(checkpoint: Checkpoint, file: str) -> Term:
    if not (settings := checkpoint.settings(file)):
        raise checkpoint.unreadable(
            f"the model has no {file}, which says how its tokens are pooled"
        )
    _POOLING.require(checkpoint, file, settings)
    flagged = [
        key.removeprefix("pooling_mode_").removesuffix("s").removesuffix("_token")
        for key, value in settings.items()
        if key.startswith("pooling_mode_") and value
    ]
    stated = settings.get("pooling_mode") or flagged or "mean"
    mode = stated if isinstance(stated, str) else " and ".join(stated)
    ways = {"mean": reduce("mean"), "cls": first_step, "max": reduce("max")}
    if mode not in ways:
        raise checkpoint.refusal(
            f"the pooling_mode in its {file} is {mode}, but must be mean, cls or max"
        )
    return ways[mode]
