"""Reads a checkpoint's tokenizer, and the most tokens that its model takes.

The tokenizer is put together as JSON, since every version of the tokenizers library reads the same
JSON, but each has other classes to build one with, and version 1.0 writes what 0.20 cannot read.
"""

import json
from typing import Any

from glassfold.files import read_bytes
from glassfold.formats.pretrained.checkpoint import Checkpoint
from glassfold.formats.pretrained.sentences import encoder_settings, lowers_texts
from glassfold.formats.pretrained.settings import Settings, tokenizer_class

_NO_LIMIT = 10**9  # transformers writes a far larger number where there is none
_SPECIAL_TOKENS = {
    "Bert": {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "cls", "pad", "mask")},
    "Roberta": {"cls_token": "<s>", "sep_token": "</s>"}
    | {f"{name}_token": f"<{name}>" for name in ("unk", "pad", "mask")},
    "GPT2": {f"{name}_token": "<|endoftext|>" for name in ("unk", "bos", "eos")},
    "Qwen2": {f"{name}_token": "<|endoftext|>" for name in ("unk", "eos", "pad")},
}
_FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"


def read_token_limit(checkpoint: Checkpoint) -> int | None:
    """Return the checkpoint's maximum length of a text in tokens, or None if it states none."""
    config = checkpoint.settings("tokenizer_config.json")
    stated = (
        encoder_settings(checkpoint).get("max_seq_length")
        or config.get("model_max_length")
        or config.get("max_len")
    )
    return int(stated) if stated and stated < _NO_LIMIT else None


def gives_token_types(checkpoint: Checkpoint) -> bool:
    """Tell whether transformers tells the model which text of a pair each token is from."""
    config = checkpoint.settings("tokenizer_config.json")
    if names := config.get("model_input_names"):
        return "token_type_ids" in names
    stated = str(config.get("tokenizer_class"))
    is_usual = tokenizer_class(checkpoint) in ("Bert", "PreTrained")
    return is_usual and not stated.startswith(("DistilBert", "TokenizersBackend"))


def _tokenizer_settings(checkpoint: Checkpoint) -> Settings:
    config = checkpoint.settings("tokenizer_config.json")
    if "added_tokens_decoder" not in config:  # which took the place of this file
        config = config | checkpoint.settings("special_tokens_map.json")
    return _SPECIAL_TOKENS.get(tokenizer_class(checkpoint), {}) | config


def read_special_tokens(checkpoint: Checkpoint) -> dict[str, str]:
    """Return the text of each special token that has a name, such as "bos_token"."""
    named = _tokenizer_settings(checkpoint).items()
    return {k: _content(v) for k, v in named if k.endswith("_token") and isinstance(v, str | dict)}


def read_tokenizer(checkpoint: Checkpoint) -> str:
    """Return the JSON of the tokenizer, which holds no code; or "" if there is none."""
    config, kind = _tokenizer_settings(checkpoint), tokenizer_class(checkpoint)
    tokenizer = checkpoint.settings("tokenizer.json") or _from_vocabulary(checkpoint, kind, config)
    if not tokenizer:
        return ""
    if (tokenizer.get("truncation") or {}).get("direction") == "Left":
        raise checkpoint.refusal(
            'the model\'s tokenizer.json has a truncation whose direction is "Left"'
        )
    if tokenizer["model"].get("dropout"):
        raise checkpoint.refusal(
            "the model's tokenizer.json has a dropout, which cuts words at random"
        )
    tokenizer = tokenizer | {"padding": None, "truncation": None}
    tokenizer["added_tokens"] = _added_tokens(checkpoint, tokenizer, config)
    # These classes of transformers let their settings, and even their defaults, overrule the file.
    if kind == "Bert":
        tokenizer["normalizer"] = _bert_normalizer(checkpoint, tokenizer, config)
    elif kind == "Roberta":
        tokenizer["pre_tokenizer"] = _roberta_pre_tokenizer(checkpoint, tokenizer, config)
    elif kind == "GPT2" and (tokenizer.get("pre_tokenizer") or {}).get("type") == "ByteLevel":
        tokenizer["pre_tokenizer"]["add_prefix_space"] = bool(config.get("add_prefix_space"))
    if lowers_texts(checkpoint):
        steps = [{"type": "Lowercase"}, *filter(None, [tokenizer.get("normalizer")])]
        tokenizer["normalizer"] = {"type": "Sequence", "normalizers": steps}
    return json.dumps(tokenizer, separators=(",", ":"))


def _bert_normalizer(checkpoint: Checkpoint, tokenizer: Settings, config: Settings) -> Settings:
    for part, usual in [("normalizer", "BertNormalizer"), ("pre_tokenizer", "BertPreTokenizer")]:
        if (tokenizer.get(part) or {}).get("type") != usual:
            raise _contradiction(checkpoint, part, "BertTokenizer")
    return {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": config.get("tokenize_chinese_chars", True),
        "strip_accents": config.get("strip_accents"),
        "lowercase": config.get("do_lower_case", True),
    }


def _roberta_pre_tokenizer(checkpoint: Checkpoint, tokenizer: Settings, config: Settings) -> Any:
    given = tokenizer.get("pre_tokenizer") or {}
    adds_space = bool(config.get("add_prefix_space"))
    if tokenizer.get("normalizer"):
        raise _contradiction(checkpoint, "normalizer", "RobertaTokenizer")
    if given.get("type") == "ByteLevel":
        return given | {"add_prefix_space": adds_space}
    # This is how version 1.0 of the library writes the same thing.
    if tokenizer["model"].get("byte_level") and bool(tokenizer["piece_normalizer"]) == adds_space:
        return given
    raise _contradiction(checkpoint, "pre_tokenizer", "RobertaTokenizer")


def _contradiction(checkpoint: Checkpoint, part: str, kind: str) -> Exception:
    return checkpoint.unreadable(
        f"the {part} in its tokenizer.json is not that of a {kind}, and versions of transformers "
        "differ on which to follow. To follow the file, set tokenizer_class to "
        '"PreTrainedTokenizerFast" in tokenizer_config.json'
    )


def _from_vocabulary(checkpoint: Checkpoint, kind: str, config: Settings) -> Settings:
    """Build the contents of a tokenizer.json from an older checkpoint's vocabulary files."""
    words, merges = checkpoint.folder / "vocab.txt", checkpoint.folder / "merges.txt"
    parts: Settings
    if kind == "Bert" and words.is_file():
        vocabulary = {word.rstrip(): i for i, word in enumerate(_lines(read_bytes(words)))}
        model = {"type": "WordPiece", "unk_token": _content(config["unk_token"])}
        parts = {
            "model": model | {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100},
            "normalizer": {"type": "BertNormalizer"},
            "pre_tokenizer": {"type": "BertPreTokenizer"},
        }
    elif kind in ("Roberta", "GPT2") and merges.is_file() and not config.get("add_bos_token"):
        vocabulary = checkpoint.settings("vocab.json")
        pairs = [line for line in _lines(read_bytes(merges)) if not line.startswith("#version")]
        parts = {
            "model": {"type": "BPE", "merges": pairs},
            "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True},
        }
    elif words.is_file() or merges.is_file():
        raise checkpoint.unreadable(
            f"the model's tokenizer_class is {kind}, which needs a tokenizer.json"
        )
    else:
        return {}
    parts["model"]["vocab"] = vocabulary
    if kind == "GPT2":
        return {"version": "1.0", **parts, "decoder": parts["pre_tokenizer"].copy()}
    marks = {name: _content(config[f"{name}_token"]) for name in ("cls", "sep")}
    ends = {name: [mark, vocabulary[mark]] for name, mark in marks.items()}
    processor: Settings = {"type": f"{kind}Processing", **ends}
    processor |= {"trim_offsets": True, "add_prefix_space": False} if kind == "Roberta" else {}
    return {"version": "1.0", **parts, "post_processor": processor}


def _lines(raw: bytes) -> list[str]:
    """Split a vocabulary file into lines, but not at Unicode separators, which a token may hold."""
    return [line.decode() for line in raw.splitlines()]


def _content(token: str | Settings) -> str:
    return token if isinstance(token, str) else token["content"]


def _added_tokens(checkpoint: Checkpoint, tokenizer: Settings, config: Settings) -> list[Settings]:
    """Collect the tokenizer's added tokens, which it never splits, from all its files."""
    added = {token["content"]: token for token in tokenizer.get("added_tokens") or []}

    def entry(token: str | Settings, number: int, is_special: bool) -> Settings:
        flags = dict.fromkeys(_FLAGS, False) | {"normalized": not is_special, "special": is_special}
        flags |= {key: token[key] for key in _FLAGS if isinstance(token, dict) and key in token}
        return {"id": number, "content": _content(token), **flags}

    special = [token for key, token in config.items() if key.endswith("_token")]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        more = config.get(key) or []
        special += more.values() if isinstance(more, dict) else more
    by_content = {_content(token): token for token in special if isinstance(token, str | dict)}
    for number, token in (config.get("added_tokens_decoder") or {}).items():
        added[token["content"]] = entry(token, int(number), token.get("special", False))
    if "added_tokens_decoder" not in config:
        for word, number in checkpoint.settings("added_tokens.json").items():
            added.setdefault(word, entry(word, number, word in by_content))
    vocabulary = tokenizer["model"]["vocab"]
    if isinstance(vocabulary, list):  # of a unigram model, with a score beside each piece
        vocabulary = {piece: number for number, (piece, _) in enumerate(vocabulary)}
    for word, token in by_content.items():
        unused = max([len(vocabulary), *(each["id"] + 1 for each in added.values())])
        added.setdefault(word, entry(token, vocabulary.get(word, unused), True))
    return sorted(added.values(), key=lambda token: token["id"])
