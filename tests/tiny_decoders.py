"""Tiny random language models in the folders that transformers writes, made without it.

Their tokenizer is byte-level, with a few whole words. `log_probabilities` is an oracle in NumPy.
"""

import json
import warnings
from unittest import mock

import numpy as np
from checkpoints import Drawn
from safetensors.numpy import load_file

import glassfold as gf

WORDS = ["the", "cat", "sat", "on", "mat", "dog", "and", "to"]
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHAT = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WIDTH, HEADS, LAYERS, NEURONS, POSITIONS = 16, 4, 2, 24, 96


def _tokenizer(first=None):
    """The contents of a tokenizer.json. Its special tokens are 0, 1 and 2."""
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    pieces, merges = [*SPECIAL, *map(chr, shown), *map(chr, range(256, 512 - len(shown)))], []
    for word in (f"Ġ{word}" for word in WORDS):
        for end in range(2, len(word) + 1):
            if word[:end] not in pieces:
                pieces.append(word[:end]), merges.append(f"{word[: end - 1]} {word[end - 1]}")
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    text = {"Sequence": {"id": "A", "type_id": 0}}
    marks = first and {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": first, "type_id": 0}}, text],
        "pair": [text, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {first: {"id": first, "ids": [pieces.index(first)], "tokens": [first]}},
    }
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": i, "content": word, "special": True, **flags} for i, word in enumerate(SPECIAL)
        ],
        "pre_tokenizer": level,
        "post_processor": marks or level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": {p: i for i, p in enumerate(pieces)}, "merges": merges},
    }


VOCABULARY = len(_tokenizer()["model"]["vocab"])


def gpt2(folder, **changes):
    config = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "vocab_size": VOCABULARY}
    config |= {"n_embd": WIDTH, "n_head": HEADS, "n_layer": LAYERS, "n_inner": NEURONS}
    config |= {"n_positions": POSITIONS, "bos_token_id": 0, "eos_token_id": 0} | changes
    weights, width, neurons = Drawn(), config["n_embd"], config["n_inner"]
    weights.draw("wte.weight", config["vocab_size"], width)
    weights.draw("wpe.weight", config["n_positions"], width), weights.norm("ln_f", width)
    shapes = {"attn.c_attn": (width, 3 * width), "attn.c_proj": (width, width)}
    shapes |= {"mlp.c_fc": (width, neurons), "mlp.c_proj": (neurons, width)}
    for layer in (f"h.{i}." for i in range(config["n_layer"])):
        weights.norm(f"{layer}ln_1", width), weights.norm(f"{layer}ln_2", width)
        for name, shape in shapes.items():
            weights.draw(f"{layer}{name}.weight", *shape)
            weights.draw(f"{layer}{name}.bias", shape[1])
    return weights.saved(folder, config=config, tokenizer=_tokenizer(), tokenizer_config={})


def llama(folder, chat=None, **changes):
    """A Llama with grouped queries, whose texts begin with token 0. `chat` is its template."""
    config = {"model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": WIDTH}
    config |= {"num_attention_heads": HEADS, "num_key_value_heads": 2, "num_hidden_layers": LAYERS}
    config |= {"intermediate_size": NEURONS, "max_position_embeddings": POSITIONS}
    config |= {"bos_token_id": 0, "eos_token_id": 2, "tie_word_embeddings": True} | changes
    weights, width, neurons = Drawn(), config["hidden_size"], config["intermediate_size"]
    heads, groups = config["num_attention_heads"], config["num_key_value_heads"]
    size = config.get("head_dim", width // heads)
    shapes = {f"self_attn.{name}": (groups * size, width) for name in "kv"}
    shapes |= {"self_attn.q": (heads * size, width), "self_attn.o": (width, heads * size)}
    shapes |= {"mlp.gate": (neurons, width), "mlp.up": (neurons, width)}
    shapes |= {"mlp.down": (width, neurons)}
    weights.draw("model.embed_tokens.weight", config["vocab_size"], width)
    weights.draw("model.norm.weight", width, mean=1)
    if not config["tie_word_embeddings"]:
        weights.draw("lm_head.weight", config["vocab_size"], width)
    for layer in (f"model.layers.{i}." for i in range(config["num_hidden_layers"])):
        for name in ("input", "post_attention"):
            weights.draw(f"{layer}{name}_layernorm.weight", width, mean=1)
        for name, shape in shapes.items():
            weights.draw(f"{layer}{name}_proj.weight", *shape)
            is_biased = config.get("mlp_bias" if "mlp" in name else "attention_bias")
            if is_biased or (config["model_type"] == "qwen2" and name[-2:] in (".q", ".k", ".v")):
                weights.draw(f"{layer}{name}_proj.bias", shape[0])
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": chat}
    settings |= {"bos_token": SPECIAL[0], "eos_token": SPECIAL[2]}
    files = {"tokenizer": _tokenizer(SPECIAL[0]), "tokenizer_config": settings}
    return weights.saved(folder, config=config, **files)


def qwen2(folder, chat=None, **changes):
    return llama(folder, chat, **{"model_type": "qwen2", "tie_word_embeddings": False} | changes)


def imported(folder, **options):
    """Import a model as if transformers were not installed, since it is slow to start."""
    hidden = mock.patch("glassfold.formats.pretrained.peers.is_installed", return_value=False)
    with hidden, warnings.catch_warnings(action="ignore", category=gf.GlassfoldWarning):
        return gf.import_model(folder, **options)


def log_probabilities(folder, tokens, windows=(None,) * LAYERS):
    """The log-probability of each next token after each of `tokens`, by the papers' equations."""
    config = json.loads((folder / "config.json").read_text())
    w = {k: v.astype(float) for k, v in load_file(folder / "model.safetensors").items()}
    count, is_gpt2 = len(tokens), config["model_type"] == "gpt2"
    behind = np.arange(count)[:, None] - np.arange(count)

    def dense(x, name):
        weight = w[f"{name}.weight"]
        return x @ (weight if is_gpt2 else weight.T) + w.get(f"{name}.bias", 0)

    def norm(x, name):
        x = x - x.mean(1, keepdims=True) * is_gpt2
        x = x / np.sqrt((x**2).mean(1, keepdims=True) + (1e-5 if is_gpt2 else 1e-6))
        return x * w[f"{name}.weight"] + w.get(f"{name}.bias", 0)

    def log_softmax(x):
        return x - np.logaddexp.reduce(x, axis=1, keepdims=True)

    def rotate(x):
        half = x.shape[1] // 2
        angles = np.outer(range(count), config.get("rope_theta", 1e4) ** -(np.arange(half) / half))
        turned = (x[:, :half] + 1j * x[:, half:]) * np.exp(1j * angles)
        return x if is_gpt2 else np.hstack([turned.real, turned.imag])

    def attend(q, k, v, window):
        heads, groups = np.split(q, HEADS, 1), k.shape[1] * HEADS // q.shape[1]
        seen, mixed = (behind >= 0) & (behind < (window or count)), []
        for h, query in enumerate(heads):
            key, value = (np.split(x, groups, 1)[h * groups // HEADS] for x in (k, v))
            scores = rotate(query) @ rotate(key).T / np.sqrt(query.shape[1])
            mixed.append(np.exp(log_softmax(np.where(seen, scores, -np.inf))) @ value)
        return np.hstack(mixed)

    table = w["wte.weight" if is_gpt2 else "model.embed_tokens.weight"]
    x = table[tokens] + (w["wpe.weight"][:count] if is_gpt2 else 0)
    for i, window in enumerate(windows):
        if is_gpt2:
            qkv = np.split(dense(norm(x, f"h.{i}.ln_1"), f"h.{i}.attn.c_attn"), 3, 1)
            x = x + dense(attend(*qkv, window), f"h.{i}.attn.c_proj")
            u = dense(norm(x, f"h.{i}.ln_2"), f"h.{i}.mlp.c_fc")
            gelu = u / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (u + 0.044715 * u**3)))
            x = x + dense(gelu, f"h.{i}.mlp.c_proj")
        else:
            at = f"model.layers.{i}."
            qkv = [dense(norm(x, f"{at}input_layernorm"), f"{at}self_attn.{n}_proj") for n in "qkv"]
            x = x + dense(attend(*qkv, window), f"{at}self_attn.o_proj")
            y = norm(x, f"{at}post_attention_layernorm")
            gate, up = dense(y, f"{at}mlp.gate_proj"), dense(y, f"{at}mlp.up_proj")
            x = x + dense(gate / (1 + np.exp(-gate)) * up, f"{at}mlp.down_proj")
    last = norm(x, "ln_f" if is_gpt2 else "model.norm")
    return log_softmax(last @ w.get("lm_head.weight", table).T)
