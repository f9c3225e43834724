"""Imports masks: tensors in which each entry has one of two constant values, off or on.

The two values, called cases, are constant-folded, and the network computes only a 0/1 flag for
each. When a mask is combined with other numbers, it is computed as `off flag × off value + on flag
× on value`, which is exact even if one value is huge.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from glassfold.core.primitives.affine import Impute, Mask
from glassfold.core.values import Fixed
from glassfold.core.wiring import Wire
from glassfold.formats.onnx.importing.lifting import lift_operator
from glassfold.formats.onnx.importing.positions import as_causal_mask
from glassfold.formats.onnx.importing.views import Operand, Part, TraceContext, View
from glassfold.layers.activations import activation
from glassfold.layers.transformer import MASKED_SCORE
from glassfold.ndarrays import Bools, Floats

# These operators act on each entry alone, so they can be folded case by case.
ENTRYWISE = frozenset(
    "Abs Add And Cast CastLike Div Equal Greater GreaterOrEqual Less LessOrEqual Log Max Min Mul "  # noqa: SIM905
    "Neg Not Or Sub Where".split()
)


def clip_to_finite(constant: np.ndarray) -> Floats:
    """Clip a constant to a moderate range, which turns minus infinity into a very low number.

    ONNX files mask attention scores with minus infinity, which attribution methods cannot handle.
    """
    return np.clip(constant.astype(float), MASKED_SCORE, -MASKED_SCORE)


def fill_nan(x: Wire, fill: float) -> Wire:
    """Put `fill` in place of each NaN."""
    return Impute(x.type, Fixed(np.full(x.shape, fill)))(x)


def nan_flags(x: Wire) -> Wire:
    """Give 1 for each NaN and 0 for any other number, infinity included."""
    return fill_nan(activation("ramp")(x) * 0.0, 1.0)


def apply_gate(flag: Part, x: Part) -> Part:
    """Return `x` where `flag` is 1, and 0 where `flag` is 0, even if `x` is NaN or infinite."""
    is_nan: Part
    if isinstance(x, Wire):
        product, is_nan = fill_nan(x * flag, 0.0), nan_flags(x)
    elif not isinstance(flag, Wire):
        return np.where(flag, x, 0.0)
    elif (is_nan := np.isnan(x).astype(float)).any():
        product = flag * np.nan_to_num(x)
    else:
        return flag * x
    # A NaN that is chosen must stay: 0 · log 0 is NaN, and 0 · log 1 is 0.
    return product + activation("log")(1 - flag * is_nan) * 0.0


def mask_of(trace: TraceContext, tokens: View, on: Bools, dtype: Any) -> View:
    """Return a mask over the input's tokens, which is 1 where `on[token]` is true."""
    flags = lift_operator(trace, Mask(tokens.item, Fixed(on)), [tokens], [0])
    cases = np.zeros(tokens.shape, dtype), np.ones(tokens.shape, dtype)
    return replace(flags, ids=flags.ids[..., 0], is_gate=True, cases=cases)


def map_cases(x: View, function: Callable[[np.ndarray], np.ndarray]) -> View:
    """Apply a function to the two constants that the mask `x` chooses between (off and on)."""
    assert x.cases is not None
    return replace(x, cases=(function(x.cases[0]), function(x.cases[1])))


def fold_mask_cases(inputs: Sequence[Any], fold: Callable[[list[Any]], np.ndarray]) -> View | None:
    """Compute a node that reads only one mask and constants, with the mask off and then on.

    Return the two results as a new mask, or None if the node reads anything else that varies.
    """
    first, *others = views = [x for x in inputs if isinstance(x, View)]
    if any(x.cases is None or x.wire is not first.wire for x in views):
        return None
    if any(np.any(x.ids != first.ids) for x in others):
        return None
    off, on = (fold([x.cases[i] if isinstance(x, View) else x for x in inputs]) for i in (0, 1))  # type: ignore[index]
    return replace(first, ids=np.broadcast_to(first.ids, off.shape), cases=(off, on))


def expand_masks(xs: Sequence[Operand]) -> tuple[list[Operand], Callable[..., list[Any]]]:
    """Replace each mask among the operands by its 0/1 flags and its constant off and on values.

    Also return a function that puts the original operands together again from the new ones.
    """
    scores = next((x for x in xs if isinstance(x, View) and x.queries), None)
    flat: list[Operand] = []

    def expand(x: Operand) -> Callable[[Iterator[Any]], Any]:
        x = x if scores is None or isinstance(x, View) else as_causal_mask(x, scores)
        if not isinstance(x, View) or x.cases is None:
            flat.append(x)
            return next
        terms: list[tuple[Callable[[Any, Any], Any], Callable[[Iterator[Any]], Any]]] = []
        for side, case in enumerate(map(clip_to_finite, x.cases)):
            if case.any() or (side and not terms):
                flat.append(replace(x, ids=x.ids + side, cases=None))
                terms.append((apply_gate if np.isnan(case).any() else _times, expand(case)))
        return lambda parts: sum(times(next(parts), case(parts)) for times, case in terms)

    readers = [*map(expand, xs)]

    def join(*parts: Any) -> list[Any]:
        each = iter(parts)
        return [read(each) for read in readers]

    return flat, join


def _times(flag: Any, case: Any) -> Any:
    return flag if isinstance(case, np.ndarray) and np.all(case == 1) else flag * case
