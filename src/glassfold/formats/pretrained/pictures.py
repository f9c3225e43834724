"""Reads how a checkpoint wants a picture to be scaled, cropped and normalised."""

import re
from typing import Any, NamedTuple

from glassfold.errors import choose, in_prose
from glassfold.formats.pretrained.checkpoint import Checkpoint
from glassfold.formats.pretrained.settings import processor_settings

_BILINEAR, _BICUBIC = 2, 3  # Pillow's numbers for them
_FILTERS = {"nearest": 0, "lanczos": 1, "bilinear": _BILINEAR, "bicubic": _BICUBIC}
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class PictureInput(NamedTuple):
    """The preprocessing that a model of pictures expects."""

    shape: tuple[int, int, int]
    shorter_side: int | None  # before the centre is cut out; None to stretch the whole picture
    filter: int
    rounds: bool  # whether an odd margin is halved to the nearest even number, or else downward
    mean: Any
    deviation: Any


def read_picture_input(checkpoint: Checkpoint) -> PictureInput | None:
    """Return the checkpoint's preprocessing of pictures, or None if its files do not say."""
    config = checkpoint.config
    if "architecture" in config:
        return _timm_picture_input(
            config.get("pretrained_cfg", config), config.get("model_args") or {}
        )
    if (settings := processor_settings(checkpoint)) is None:
        return None
    kind = settings.get("image_processor_type") or settings.get("feature_extractor_type") or ""
    if kind and not re.fullmatch(
        r"(ConvNext|ViT)(ImageProcessor(Fast|Pil)?|FeatureExtractor)", kind
    ):
        raise checkpoint.refusal(
            f"the model prepares its pictures with a {kind}, which glassfold does not support"
        )
    is_cropped = kind.startswith("ConvNext") if kind else config["model_type"] == "resnet"
    size = settings.get("size", 384 if is_cropped else 224)
    keys = ["shortest_edge"] if is_cropped else ["height", "width"]
    if isinstance(size, dict):
        if {key for key, side in size.items() if side is not None} != set(keys):
            raise checkpoint.refusal(
                f"the image processor's size is {size}, but must give the {in_prose(keys)}"
            )
        size = [size[key] for key in keys]
    height, width = (int(side) for side in (size * 2 if isinstance(size, list) else [size] * 2)[:2])
    shorter = int(height / settings.get("crop_pct", 0.875)) if is_cropped and height < 384 else None
    # Its own pixels run from 0 to `white`, and ours to 1.
    white = (
        255 * settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 255
    )
    moments = settings.get("image_mean", 0.5), settings.get("image_std", 0.5)
    mean, deviation = (
        [each / white for each in (part if isinstance(part, list) else [part])]
        for part in (moments if settings.get("do_normalize", True) else (0, 1))
    )
    filter_ = settings.get("resample", _BICUBIC if is_cropped else _BILINEAR)
    shape = height, width, config.get("num_channels", 3)
    return PictureInput(shape, shorter, filter_, False, mean, deviation)


def default_picture_input(checkpoint: Checkpoint) -> PictureInput:
    """Return the preprocessing that only stretches a picture to the model's size."""
    side, channels = checkpoint.config.get("image_size", 224), checkpoint.config.get("num_channels")
    height, width = side if isinstance(side, list) else (side, side)
    return PictureInput((height, width, channels or 3), None, _BILINEAR, False, 0.0, 1.0)


def _timm_picture_input(settings: dict[str, Any], arguments: dict[str, Any]) -> PictureInput:
    channels, height, width = settings["input_size"]
    channels, size = arguments.get("in_chans", channels), arguments.get("img_size", [height, width])
    height, width = size if isinstance(size, list) else (size, size)
    if height != width:
        raise ValueError(f"the model's input_size is {height} × {width}, and not square")
    shorter = int(height / (settings.get("crop_pct") or 0.875))
    if shorter < height:
        raise ValueError("the model's crop_pct is over 1")
    moments = settings.get("mean") or _IMAGENET[0], settings.get("std") or _IMAGENET[1]
    filter_ = choose("interpolation", settings.get("interpolation") or "bicubic", _FILTERS)
    return PictureInput((height, width, channels), shorter, filter_, True, *moments)
