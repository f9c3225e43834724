"""How explanations and distributions display themselves in a notebook."""

from collections.abc import Sequence

import numpy as np
from markupsafe import Markup

from glassfold.core.values import Padded, TreeValue, Value
from glassfold.deferred import jax
from glassfold.drawing.markup import macro
from glassfold.drawing.pictures import MOST_BARS, Columns, Feature, heat_map, png
from glassfold.ndarrays import Floats


def captioned(captions: Sequence[str], body: str = "") -> str:
    """Return the HTML of some captions above a body, with its style sheet."""
    return str(macro("styled", macro("captioned", captions, body)))


def explanation_html(summary: str, scores: Value, is_batch: bool) -> str:
    return captioned([summary], "" if is_batch else Markup().join(map(_array, _arrays(scores))))


def _arrays(scores: Value) -> list[Floats]:
    parts = jax.tree.leaves(scores, is_leaf=lambda part: isinstance(part, Padded | TreeValue))
    nested = (_arrays(p.values) if isinstance(p, Padded | TreeValue) else [p] for p in parts)
    return [np.asarray(array) for inner in nested for array in inner if np.size(array)][:MOST_BARS]


def _array(scores: Floats) -> Markup:
    if scores.ndim < 2:
        names = [Feature(f"[{i}]") for i in range(scores.size)]
        return Columns(names).html(scores.ravel())
    return macro("pixels", None, png(heat_map(scores.reshape(*scores.shape[:2], -1).sum(-1))))


def distribution_html(ranked: Sequence[tuple[object, float]]) -> str:
    likeliest, count = ranked[:MOST_BARS], len(ranked)
    bars = Columns([Feature(repr(outcome)) for outcome, _ in likeliest], is_signed=False)
    rest = f", the {MOST_BARS} likeliest" * (count > MOST_BARS)
    caption = f"A distribution over {count:,} outcome{'s' * (count != 1)}{rest}"
    return captioned([caption], bars.html(np.array([chance for _, chance in likeliest])))
