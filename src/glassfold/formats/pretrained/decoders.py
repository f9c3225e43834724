"""Imports language models: GPT-2, and Llama with its variants SmolLM2, Mistral and Qwen2."""

import json
from collections.abc import Callable

import jax
import numpy as np

import glassfold.limits as limits
from glassfold.core.composition import in_series
from glassfold.core.primitives.weighted import Dense, Embedding, ScaleShift, token_count
from glassfold.core.term import Architecture, Network
from glassfold.core.types import Array
from glassfold.errors import whole_number
from glassfold.formats.pretrained import settings
from glassfold.formats.pretrained.checkpoint import Checkpoint
from glassfold.formats.pretrained.parts import get_activation
from glassfold.formats.pretrained.rotary import rotary_frequencies
from glassfold.formats.pretrained.settings import LAYERS, TOKENIZER, TRANSFORMERS, Settings
from glassfold.formats.pretrained.weights import Weights, linear, lookup
from glassfold.layers import causal_transformer as parts
from glassfold.layers.causal_transformer import Attention

# A language model's output is its logits, whatever its pipeline would then do with them.
_ANY = TRANSFORMERS._replace(
    only={k: v for k, v in TRANSFORMERS.only.items() if k != "task_specific_params"}
).plus(
    r"task_specific_params tokenizer_class transformers\.js_config unsloth_\w+",
    is_decoder=[False, True],
    is_causal=[True],
)
_GPT2 = _ANY.plus(
    r"n_(ctx|positions|embd|head|layer|inner|special) activation_function layer_norm_epsilon "
    r"\w+_pdrop summary_\w+ scale_attn_weights scale_attn_by_inverse_layer_idx "
    "reorder_and_upcast_attn predict_special_tokens"
)
_LLAMA = _ANY.plus(
    f"{LAYERS} num_key_value_heads head_dim rms_norm_eps attention_bias mlp_bias pretraining_tp "
    "rope_theta rope_scaling rope_parameters original_max_position_embeddings is_llama_config "
    "sliding_window",
    rope_interleaved=[False],
    partial_rotary_factor=[1],
)
_KNOWN = {
    "gpt2": _GPT2,
    "llama": _LLAMA,
    "mistral": _LLAMA.plus(layer_types=[]),
    "qwen2": _LLAMA.plus("use_sliding_window max_window_layers layer_types", use_mrope=[False]),
}
_TOKENIZER = TOKENIZER.plus(
    "chat_template add_bos_token add_eos_token legacy use_default_system_prompt vocab_size "
    "spaces_between_special_tokens model_input_names",
    truncation_side=["left", "right"],  # a prompt is never cut
)
# What transformers assumes of a setting that a configuration leaves out.
_DEFAULTS: dict[str, Settings] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131_072, "num_key_value_heads": 8},
    "qwen2": {"max_position_embeddings": 32_768, "num_key_value_heads": 32},
}
_USUAL_WINDOW, _USUAL_FULL_LAYERS = 4096, 28
_BUFFERS = r".*\.(attn\.(masked_)?bias|rotary_emb\.inv_freq)$"  # which older versions saved


def refuse_other_heads(checkpoint: Checkpoint) -> None:
    for made_for in checkpoint.config.get("architectures") or []:
        if "For" in made_for and not made_for.endswith("ForCausalLM"):
            raise checkpoint.refusal(
                f"the model is a {made_for}, and of this family glassfold reads only the language "
                "model"
            )


def unknown_settings(checkpoint: Checkpoint) -> list[str]:
    """List a language model's unknown settings, and refuse known but unsupported values."""
    config, file = checkpoint.config, "tokenizer_config.json"
    settings.refuse_adapter(checkpoint)
    return [
        *_KNOWN[config["model_type"]].unknown(checkpoint, "config.json", config),
        *_TOKENIZER.unknown(checkpoint, file, checkpoint.settings(file)),
    ]


def generation_settings(checkpoint: Checkpoint) -> Settings:
    """Return how the model's makers generate text. Older models say so in their config.json."""
    return checkpoint.settings("generation_config.json") or checkpoint.config


def read(checkpoint: Checkpoint, weights: Weights) -> Network:
    """Return the network from a sequence of tokens to the logits of the token after each."""
    net = FAMILIES[checkpoint.config["model_type"]](checkpoint, weights)
    weights.check_all_read(besides=_BUFFERS)
    return net


def _gpt2(checkpoint: Checkpoint, weights: Weights) -> Network:
    config, body = checkpoint.config, weights.within("transformer")
    epsilon = config.get("layer_norm_epsilon", 1e-5)
    function = get_activation(checkpoint, config.get("activation_function", "gelu_new"))
    heads = whole_number("n_head", config.get("n_head", 12))
    words, places = _words(weights, body, "wte"), body.array("wpe.weight")
    times, width = parts.position_numbers(len(places)), places.shape[1] // heads

    def dense(layer: Weights, name: str, pieces: int = 1) -> list[Network]:
        weight, bias = layer.array(f"{name}.weight"), layer.array(f"{name}.bias")
        pairs = zip(np.split(weight.T, pieces), np.split(bias, pieces), strict=True)
        return [linear(*pair) for pair in pairs]

    def block(number: int) -> Architecture:
        layer = body / "h" / number
        scale = width**-0.5 if config.get("scale_attn_weights", True) else 1.0
        scale /= number + 1 if config.get("scale_attn_by_inverse_layer_idx") else 1
        attention = Attention(heads, heads, scale)
        return parts.block(
            [layer.layer_norm(name, epsilon) for name in ("ln_1", "ln_2")],
            parts.attention_heads(dense(layer, "attn.c_attn", 3), attention, times),
            in_series(*dense(layer, "mlp.c_fc"), function),
            [*dense(layer, "attn.c_proj"), *dense(layer, "mlp.c_proj")],
        )

    return parts.causal_transformer(
        parts.embedding(words, lookup(places), _end_tokens(checkpoint, words)),
        [*map(block, range(config.get("n_layer", 12)))],
        body.layer_norm("ln_f", epsilon),
        _unembedding(weights, words, config.get("tie_word_embeddings", True)),
    )


def _llama(checkpoint: Checkpoint, weights: Weights) -> Network:
    config = _DEFAULTS[checkpoint.config["model_type"]] | checkpoint.config
    body, function = weights.within("model"), config.get("hidden_act", "silu")
    heads = whole_number("num_attention_heads", config["num_attention_heads"])
    groups = whole_number("num_key_value_heads", config.get("num_key_value_heads") or heads)
    if heads % groups:
        raise ValueError(f"{heads} heads do not divide into {groups} groups")
    width = config.get("head_dim") or config["hidden_size"] // heads
    longest = whole_number("max_position_embeddings", config["max_position_embeddings"])
    limits.check_limit(checkpoint.name, longest, limits.POSITIONS, "positions")
    words, times = _words(weights, body, "embed_tokens"), parts.position_numbers(longest)
    frequencies = rotary_frequencies(checkpoint, width, longest)

    def norm(layer: Weights, name: str) -> Architecture:
        scale = jax.device_put(layer.array(f"{name}.weight"))
        learnt = ScaleShift(Array(*scale.shape), False, scale, None)
        return parts.rms_norm(float(config.get("rms_norm_eps", 1e-6)), learnt)

    def block(number: int) -> Architecture:
        layer = body / "layers" / number
        *projections, output = (layer.dense(f"self_attn.{name}_proj") for name in "qkvo")
        gate, up, down = (layer.dense(f"mlp.{name}_proj") for name in ("gate", "up", "down"))
        attention = Attention(heads, groups, width**-0.5, _window(checkpoint, number), frequencies)
        return parts.block(
            [norm(layer, "input_layernorm"), norm(layer, "post_attention_layernorm")],
            parts.attention_heads(projections, attention, times),
            parts.gated(in_series(gate, get_activation(checkpoint, function)), up),
            [output, down],
        )

    return parts.causal_transformer(
        parts.embedding(words, None, _end_tokens(checkpoint, words)),
        [*map(block, range(config["num_hidden_layers"]))],
        norm(body, "norm"),
        _unembedding(weights, words, config.get("tie_word_embeddings", False)),
    )


def _window(checkpoint: Checkpoint, layer: int) -> int | None:
    """Return how many positions a layer's queries see, or None if they see all that came before."""
    config = checkpoint.config
    window = config.get("sliding_window", _USUAL_WINDOW)
    if config["model_type"] == "qwen2":
        window = window if config.get("use_sliding_window") else None
        slides = layer >= config.get("max_window_layers", _USUAL_FULL_LAYERS)
        if kinds := config.get("layer_types"):
            slides = kinds[layer] == "sliding_attention"
            if kinds[layer] != "full_attention" and not (slides and window):
                raise checkpoint.unreadable(
                    f"the model's layer_types has {json.dumps(kinds[layer])[:80]}, and glassfold "
                    "reads only full_attention, and sliding_attention with a sliding_window"
                )
    else:
        slides = config["model_type"] == "mistral"
    return whole_number("sliding_window", window) if slides and window is not None else None


def _words(weights: Weights, body: Weights, name: str) -> Network:
    """Return the tokens' embedding. Of two tied tensors, a checkpoint may have kept either."""
    if name in body or "lm_head" not in weights:
        return lookup(body.array(f"{name}.weight"))
    return lookup(weights.array("lm_head.weight"))


def _unembedding(weights: Weights, words: Network, is_tied: bool) -> Network:
    """Return the last layer. If it is tied to the embedding, the two share one array."""
    assert isinstance(words, Embedding)
    if "lm_head" in weights or not is_tied:
        own = weights.array("lm_head.weight")
        if not (is_tied and np.array_equal(own, words.table)):
            return linear(own, None)
    return Dense(words.cod, False, len(words.table), words.table, None)


def _end_tokens(checkpoint: Checkpoint, words: Network) -> list[int]:
    stated = generation_settings(checkpoint).get("eos_token_id")
    ends = stated if isinstance(stated, list) else [] if stated is None else [stated]
    count = token_count(words.dom)
    return [end for end in ends if whole_number("eos_token_id", end, least=0) < count]


FAMILIES: dict[str, Callable[[Checkpoint, Weights], Network]] = {
    "gpt2": _gpt2,
    **dict.fromkeys(["llama", "mistral", "qwen2"], _llama),
}
