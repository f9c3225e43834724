"""Sorts a checkpoint's settings into those that are read, harmless, refused or unknown.

A setting is in one of three states. It is read or known to be harmless. Or it is known to change
the output in a way that is not read, and is refused unless it has its usual value. Or it is
unknown, and then only a check against the source can show that it does no harm.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from glassfold.formats.pretrained.checkpoint import Checkpoint

Settings: TypeAlias = dict[str, Any]
# What a cross-encoder of sentence-transformers may apply to its output.
SIGMOID = ["torch.nn.modules.activation.Sigmoid", "torch.nn.Sigmoid"]
ACTIVATIONS = [*SIGMOID, "torch.nn.modules.linear.Identity", "torch.nn.Identity"]


class KnownSettings(NamedTuple):
    """The settings that glassfold accepts in one kind of configuration file.

    A setting that is null counts as left out.
    """

    accepted: str  # patterns of the names that are read or harmless, with spaces between them
    only: Mapping[str, list[Any]] = {}  # for other names, the values that are harmless

    def plus(self, accepted: str = "", **only: list[Any]) -> "KnownSettings":
        return KnownSettings(f"{self.accepted} {accepted}", {**self.only, **only})

    def unknown(self, checkpoint: Checkpoint, file: str, settings: Settings) -> Iterator[str]:
        """Yield the names of a file's unknown settings, and refuse any unsupported value."""
        for name, value in settings.items():
            if value is None:
                continue
            if name in self.only:
                if value not in self.only[name]:
                    raise checkpoint.unreadable(
                        f"the model's {file} sets {name} to {json.dumps(value)[:80]}, which "
                        "changes its output in a way that glassfold does not reproduce"
                    )
            elif not any(re.fullmatch(pattern, name) for pattern in self.accepted.split()):
                yield f"{name} in {file}"

    def require(self, checkpoint: Checkpoint, file: str, settings: Settings) -> None:
        """Refuse the checkpoint if this file has any unknown setting or unsupported value."""
        refuse_unknown(checkpoint, list(self.unknown(checkpoint, file, settings)))


def refuse_unknown(checkpoint: Checkpoint, names: Sequence[str], remedy: str = "") -> None:
    if names:
        raise checkpoint.unreadable(
            f"glassfold does not know the setting {', or '.join(names)}, which may change the "
            f"model's output. {remedy}If the setting does no harm, take it out of a copy of the "
            "folder"
        )


# What is done with the model's output, which no check of the model itself would notice.
_ANY_MODEL = KnownSettings(
    "",
    {
        "function_to_apply": [],
        "task_specific_params": [{}],
        "sbert_ce_default_activation_function": ACTIVATIONS,
    },
)
TRANSFORMERS = _ANY_MODEL.plus(
    # What is read, or is shown by the shapes of the weights.
    "model_type architectures id2label label2id _?num_labels problem_type vocab_size "
    "type_vocab_size max_position_embeddings pad_token_id "
    # What only training, saving or the speed of a run depends on.
    r"\w*dropout\w* initializer_range gradient_checkpointing finetuning_task _?name_or_path "
    r"transformers_version (torch_)?dtype _attn_implementation\w* attn_implementation _commit_hash "
    r"chunk_size_feed_forward torchscript use_bfloat16 tf_legacy_loss use_cache return_dict\w* "
    r"output_(past|attentions|hidden_states|scores) tie_\w+ sentence_transformers "
    # What only parts that are not run depend on: a pooler of TensorFlow's, and generating text.
    r"pooler_\w+ directionality (bos|eos|sep|decoder_start|forced_bos|forced_eos)_token_ids? "
    r"(max|min)_length do_sample early_stopping num_beam\w+ num_return_sequences temperature "
    r"top_[kp] typical_p \w+_penalty \w*no_repeat_ngram_size remove_invalid_values",
    is_decoder=[False],
    is_causal=[False],
    is_encoder_decoder=[False],
    add_cross_attention=[False],
    position_embedding_type=["absolute"],
    pruned_heads=[{}],
    quantization_config=[],
    transformers_weights=["model.safetensors"],
)
LAYERS = "hidden_size intermediate_size num_hidden_layers num_attention_heads hidden_act"
_BERT = TRANSFORMERS.plus(f"{LAYERS} layer_norm_eps")
_FAMILIES = {
    "distilbert": TRANSFORMERS.plus(
        "dim hidden_dim n_layers n_heads activation sinusoidal_pos_embds hidden_act layer_norm_eps"
    ),
    "vit": _BERT.plus("image_size patch_size num_channels qkv_bias encoder_stride"),
    "resnet": TRANSFORMERS.plus(
        "num_channels embedding_size hidden_sizes depths hidden_act downsample_in_first_stage "
        "downsample_in_bottleneck stage_names _?out_features _?out_indices",
        layer_type=["basic", "bottleneck"],
    ),
}
_TIMM = KnownSettings(
    "architecture pretrained_cfg model_args num_classes num_features global_pool label_names "
    "label_descriptions input_size interpolation crop_pct mean std tag custom_load "
    r"fixed_input_size min_input_size test_\w+ pool_size first_conv classifier url file source "
    r"hf_hub_\w+ license description origin_url paper_name paper_ids notes",
    {"crop_mode": ["center"], "label_offset": [0]},
)
TOKENIZER = KnownSettings(
    "tokenizer_class model_max_length max_len added_tokens_decoder "
    r"(unk|sep|cls|pad|mask|bos|eos)_token (additional|extra)_special_tokens "
    # Only the classes for BERT and RoBERTa read these.
    "do_lower_case strip_accents tokenize_chinese_chars add_prefix_space "
    # These are for padding, decoding, offsets and pairs, or say where it came from.
    "padding_side pad_to_multiple_of pad_token_type_id max_length stride truncation_strategy "
    r"clean_up_tokenization_spaces errors trim_offsets name_or_path \w+_file is_local backend "
    "local_files_only processor_class model_input_names",
    {
        "truncation_side": ["right"],
        "split_special_tokens": [False],
        "do_basic_tokenize": [True],
        "never_split": [[]],
        "init_inputs": [[]],
        "sp_model_kwargs": [{}],
        "model_specific_special_tokens": [{}],
        "auto_map": [],
    },
)
_TOKENIZERS = {
    **dict.fromkeys(["Bert", "Roberta", "PreTrained"], TOKENIZER),
    "XLMRoberta": TOKENIZER.plus(add_prefix_space=[True]),
    "Camembert": TOKENIZER.plus(add_prefix_space=[True]),
}
_USUAL_TOKENIZERS = {
    **dict.fromkeys(["bert", "distilbert"], "Bert"),
    **{"roberta": "Roberta", "xlm-roberta": "XLMRoberta", "camembert": "Camembert"},
    **{"gpt2": "GPT2", "qwen2": "Qwen2"},
}
_SAME_TOKENIZERS = {
    **dict.fromkeys(["DistilBert", "Electra", "MobileBert", "SqueezeBert"], "Bert"),
    "TokenizersBackend": "PreTrained",
}
_PROCESSOR = KnownSettings(
    "image_processor_type feature_extractor_type processor_class size crop_pct resample "
    "do_rescale rescale_factor do_normalize image_mean image_std do_convert_rgb crop_size pad_size "
    "return_tensors device disable_grouping data_format default_to_square",
    {"do_resize": [True], "do_center_crop": [False], "do_pad": [False], "auto_map": []},
)


def is_bare_tokenizer(checkpoint: Checkpoint) -> bool:
    """Tell whether a checkpoint has a tokenizer.json, but no tokenizer config or safetensors.

    That is how an ONNX export may come. Its tokenizer.json is then used as it is.
    """
    files = {path.name for path in checkpoint.folder.iterdir()}
    has_weights = any(name.endswith(".safetensors") for name in files)
    return "tokenizer.json" in files and "tokenizer_config.json" not in files and not has_weights


def tokenizer_class(checkpoint: Checkpoint) -> str:
    """Name the class that transformers would use, such as "Bert". "PreTrained" is the one that
    takes a tokenizer.json as it is."""
    config = checkpoint.settings("tokenizer_config.json")
    if stated := config.get("tokenizer_class") or checkpoint.config.get("tokenizer_class"):
        name = str(stated).removesuffix("Fast").removesuffix("Tokenizer")
        return _SAME_TOKENIZERS.get(name, name)
    if is_bare_tokenizer(checkpoint):
        return "PreTrained"
    return _USUAL_TOKENIZERS.get(str(checkpoint.config.get("model_type")), "PreTrained")


def processor_settings(checkpoint: Checkpoint) -> Settings | None:
    """Return how transformers prepares the checkpoint's pictures, or None if no file says."""
    settings = checkpoint.settings("processor_config.json").get("image_processor")
    settings = settings or checkpoint.read_json("preprocessor_config.json")
    return (
        None
        if settings is None
        else {key: value for key, value in settings.items() if value is not None}
    )


def refuse_adapter(checkpoint: Checkpoint) -> None:
    if (checkpoint.folder / "adapter_config.json").is_file():
        raise checkpoint.unreadable(
            "the model has an adapter_config.json. Merge the adapter into the model's weights, "
            "and save it again"
        )


def unknown_settings(checkpoint: Checkpoint, reads_text: bool, is_onnx: bool = False) -> list[str]:
    """List a checkpoint's unknown settings, and refuse known but unsupported values.

    Only a comparison with the checkpoint's own library can show an unknown setting to be harmless.
    """
    config, unknown = checkpoint.config, list[str]()
    if "architecture" in config:
        _TIMM.require(checkpoint, "config.json", config | config.get("pretrained_cfg", {}))
        return []
    if not is_onnx:
        refuse_adapter(checkpoint)
    # An ONNX file is the model itself, whatever its configuration says.
    known = _ANY_MODEL.plus(".*") if is_onnx else _FAMILIES.get(config["model_type"], _BERT)
    unknown += known.plus("tokenizer_class").unknown(checkpoint, "config.json", config)
    if not reads_text:
        settings = processor_settings(checkpoint) or {}
        return [*unknown, *_PROCESSOR.unknown(checkpoint, "preprocessor_config.json", settings)]
    kind, file = tokenizer_class(checkpoint), "tokenizer_config.json"
    if kind not in _TOKENIZERS and not is_onnx:
        unknown.append(f"tokenizer_class {kind} in {file}")
    known = _TOKENIZERS.get(kind, TOKENIZER)
    return [*unknown, *known.unknown(checkpoint, file, checkpoint.settings(file))]
