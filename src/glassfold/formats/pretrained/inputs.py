"""How a checkpoint wants its input: its tokenizer, or the way that it cuts and scales a picture."""

import json
from typing import Any, NamedTuple

from glassfold.errors import GlassfoldError, require_extra
from glassfold.files import read_bytes
from glassfold.formats.pretrained.checkpoint import Checkpoint

_BILINEAR, _BICUBIC = 2, 3  # Pillow's numbers for them
_FILTERS = {"nearest": 0, "lanczos": 1, "bilinear": _BILINEAR, "bicubic": _BICUBIC}
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_BERT_MARKS = {name: f"[{name.upper()}]" for name in ("unk", "sep", "cls", "pad", "mask")}


def tokenizer_of(checkpoint: Checkpoint) -> str:
    """As the JSON of the tokenizers library, which holds no code; "" if there is none."""
    require_extra("tokenizers", "pretrained")
    from tokenizers import Tokenizer

    config = checkpoint.described("tokenizer_config.json") or {}
    try:
        if (whole := checkpoint.folder / "tokenizer.json").is_file():
            tokenizer = Tokenizer.from_buffer(read_bytes(whole))
        elif (tokenizer := _from_vocabulary(checkpoint, config)) is None:
            return ""
    except Exception as error:  # the library raises nothing narrower
        raise GlassfoldError(f"The tokenizer of {checkpoint.name} is damaged: {error}.") from None
    described = json.loads(tokenizer.to_str()) | {"padding": None, "truncation": None}
    if (described["normalizer"] or {}).get("type") == "BertNormalizer":
        # transformers lets these settings overrule the file.
        pairs = {"do_lower_case": "lowercase", "strip_accents": "strip_accents"}
        pairs["tokenize_chinese_chars"] = "handle_chinese_chars"
        described["normalizer"] |= {own: config[key] for key, own in pairs.items() if key in config}
    if "add_prefix_space" in (described["pre_tokenizer"] or {}) and "add_prefix_space" in config:
        described["pre_tokenizer"]["add_prefix_space"] = bool(config["add_prefix_space"])
    if lowers_texts(checkpoint):
        steps = [{"type": "Lowercase"}, *filter(None, [described["normalizer"]])]
        described["normalizer"] = {"type": "Sequence", "normalizers": steps}
    return json.dumps(described, separators=(",", ":"))


def lowers_texts(checkpoint: Checkpoint) -> bool:
    """sentence-transformers may do that itself, before the tokenizer sees them."""
    return bool((checkpoint.described("sentence_bert_config.json") or {}).get("do_lower_case"))


def _from_vocabulary(checkpoint: Checkpoint, config: dict[str, Any]) -> Any:
    from tokenizers import BertWordPieceTokenizer, ByteLevelBPETokenizer, processors

    words, pieces, merges = (
        checkpoint.folder / name for name in ("vocab.txt", "vocab.json", "merges.txt")
    )
    if words.is_file():
        kind = config.get("tokenizer_class") or "BertTokenizer"
        if not kind.removeprefix("Distil").startswith("BertTokenizer"):
            raise ValueError(f"it is a {kind}, which needs a tokenizer.json")
        given = {name: config.get(f"{name}_token") or mark for name, mark in _BERT_MARKS.items()}
        marks = {f"{k}_token": v["content"] if isinstance(v, dict) else v for k, v in given.items()}
        tokenizer = BertWordPieceTokenizer(str(words), **marks)
    elif pieces.is_file() and merges.is_file():
        tokenizer = ByteLevelBPETokenizer(str(pieces), str(merges))
        tokenizer.add_special_tokens(["<s>", "<pad>", "</s>", "<unk>", "<mask>"])
        end, start = [(mark, tokenizer.token_to_id(mark)) for mark in ("</s>", "<s>")]
        tokenizer.post_processor = processors.RobertaProcessing(end, start, add_prefix_space=False)
    else:
        return None
    added: Any = checkpoint.described("added_tokens.json") or {}
    tokenizer.add_tokens(
        [w for w in sorted(added, key=added.get) if tokenizer.token_to_id(w) is None]
    )
    return tokenizer


class PictureInput(NamedTuple):
    shape: tuple[int, int, int]
    shorter_side: int | None  # before the centre is cut out; None to stretch the whole picture
    filter: int
    rounds: bool  # whether an odd margin is halved to the nearest even number, or else downward
    mean: Any
    deviation: Any


def picture_input(checkpoint: Checkpoint) -> PictureInput | None:
    """None if the checkpoint does not say."""
    config = checkpoint.config
    if "architecture" in config:
        return _of_timm(config.get("pretrained_cfg", config), config.get("model_args") or {})
    if (own := checkpoint.described("preprocessor_config.json")) is None:
        return None
    kind = own.get("image_processor_type") or own.get("feature_extractor_type") or ""
    is_cropped = kind.startswith("ConvNext") if kind else config["model_type"] == "resnet"
    if (kind and not kind.startswith(("ConvNext", "ViT"))) or own.get("do_center_crop"):
        raise checkpoint.refusal(f"it prepares its pictures with a {kind} that crops them")
    size = own.get("size", 384 if is_cropped else 224)
    sides = [
        *(size.values() if isinstance(size, dict) else size if isinstance(size, list) else [size])
    ]
    if isinstance(size, dict) and "height" in size:
        sides = [size["height"], size["width"]]
    height, width = (int(side) for side in (sides * 2)[:2])
    shorter = int(height / own.get("crop_pct", 0.875)) if is_cropped and height < 384 else None
    # Its own pixels run from 0 to `white`, and ours to 1.
    white = 255 * own.get("rescale_factor", 1 / 255) if own.get("do_rescale", True) else 255
    moments = own.get("image_mean", 0.5), own.get("image_std", 0.5)
    mean, deviation = (
        [each / white for each in (part if isinstance(part, list) else [part])]
        for part in (moments if own.get("do_normalize", True) else (0, 1))
    )
    filter_ = own.get("resample", _BICUBIC if is_cropped else _BILINEAR)
    shape = height, width, config.get("num_channels", 3)
    return PictureInput(shape, shorter, filter_, False, mean, deviation)


def as_they_are(checkpoint: Checkpoint) -> PictureInput:
    side, channels = checkpoint.config.get("image_size", 224), checkpoint.config.get("num_channels")
    return PictureInput((side, side, channels or 3), None, _BILINEAR, False, 0.0, 1.0)


def _of_timm(own: dict[str, Any], arguments: dict[str, Any]) -> PictureInput:
    channels, height, width = own["input_size"]
    channels, size = arguments.get("in_chans", channels), arguments.get("img_size", [height, width])
    height, width = size if isinstance(size, list) else (size, size)
    if height != width or own.get("crop_mode", "center") != "center":
        raise ValueError("it takes something other than the square at a picture's centre")
    shorter = int(height / own.get("crop_pct", 0.875))
    moments = own.get("mean", _IMAGENET[0]), own.get("std", _IMAGENET[1])
    filter_ = _FILTERS[own.get("interpolation", "bicubic")]
    return PictureInput((height, width, channels), shorter, filter_, True, *moments)
