"""Reads the frequencies of a language model's rotary positions, with any scaling of them."""

import json
import math

import numpy as np

from glassfold.formats.pretrained.checkpoint import Checkpoint
from glassfold.formats.pretrained.settings import KnownSettings
from glassfold.ndarrays import Floats

_KNOWN = KnownSettings(
    "rope_type type rope_theta factor low_freq_factor high_freq_factor "
    "original_max_position_embeddings",
    {"partial_rotary_factor": [1]},
)
_KINDS = "default", "linear", "dynamic", "llama3"


def rotary_frequencies(checkpoint: Checkpoint, width: int, longest: int) -> Floats:
    """Return the angle by which each pair of a head's numbers turns from one position to the next.

    Version 4 of transformers writes `rope_theta` and `rope_scaling`, and version 5 writes both in
    `rope_parameters`.
    """
    config = checkpoint.config
    name = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = dict(config.get(name) or {})
    if (kind := rope.get("rope_type", rope.get("type", "default"))) not in _KINDS:
        raise checkpoint.unreadable(
            f"the model's {name} is of the type {json.dumps(kind)[:80]}, and glassfold reads only "
            f"{', '.join(_KINDS)}"
        )
    _KNOWN.require(checkpoint, f"config.json's {name}", rope)
    base = float(rope.get("rope_theta", config.get("rope_theta", 1e4)))
    if not base > 0 or (kind != "default" and not rope["factor"] > 0):
        raise ValueError("rope_theta and the factor that scales it must be above 0")
    # In float32, step by step as in training: at a late position the last bit shows.
    exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
    frequencies = 1 / (base ** exponents.astype(float)).astype(np.float32)
    if kind == "linear":
        return frequencies / rope["factor"]
    if kind == "llama3":  # slow pairs turn slower still, fast ones as before, and others between
        stated = "original_max_position_embeddings"
        turns = frequencies * config.get(stated, rope.get(stated, longest)) / (2 * math.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = np.clip((turns - low) / (high - low), 0, 1)
        return (1 - kept) * frequencies / rope["factor"] + kept * frequencies
    return frequencies  # "dynamic" scaling begins only past the longest input
