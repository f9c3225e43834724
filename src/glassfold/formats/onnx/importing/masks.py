"""A mask has two cases, off and on, so whatever is computed from it alone is folded for each.

Its wire holds a flag for each case. Only when it meets numbers does it become one: the sum of each
flag times its case, which is exact even where a case is huge.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from glassfold.core.primitives.affine import Impute, Mask
from glassfold.core.values import Fixed
from glassfold.core.wiring import Wire
from glassfold.formats.onnx.importing.lifting import lifted
from glassfold.formats.onnx.importing.positions import as_triangle
from glassfold.formats.onnx.importing.views import Operand, Part, View, World
from glassfold.layers.activations import activation
from glassfold.layers.transformer import MASKED_SCORE
from glassfold.ndarrays import Bools, Floats

# The folding of these is the same entry by entry.
ENTRYWISE = frozenset(
    "Abs Add And Cast CastLike Div Equal Greater GreaterOrEqual Less LessOrEqual Log Max Min Mul "  # noqa: SIM905
    "Neg Not Or Sub Where".split()
)


def finite(constant: np.ndarray) -> Floats:
    """Files hide a score with minus infinity or near it, which no explanation could pass."""
    return np.clip(constant.astype(float), MASKED_SCORE, -MASKED_SCORE)


def imputed(x: Wire, fill: float) -> Wire:
    """Put `fill` in place of each NaN."""
    return Impute(x.type, Fixed(np.full(x.shape, fill)))(x)


def nan_flags(x: Wire) -> Wire:
    """Give 1 for each NaN and 0 for any other number, infinity included."""
    return imputed(activation("ramp")(x) * 0.0, 1.0)


def gated(flag: Part, x: Part) -> Part:
    """Give `x` where the flag is 1, and 0 where it is 0, even if `x` is NaN or infinite there."""
    is_nan: Part
    if isinstance(x, Wire):
        product, is_nan = imputed(x * flag, 0.0), nan_flags(x)
    elif not isinstance(flag, Wire):
        return np.where(flag, x, 0.0)
    elif (is_nan := np.isnan(x).astype(float)).any():
        product = flag * np.nan_to_num(x)
    else:
        return flag * x
    # A NaN that is chosen must stay: 0 · log 0 is NaN, and 0 · log 1 is 0.
    return product + activation("log")(1 - flag * is_nan) * 0.0


def mask_of(world: World, tokens: View, on: Bools, dtype: Any) -> View:
    flags = lifted(world, Mask(tokens.item, Fixed(on)), [tokens], [0])
    cases = np.zeros(tokens.shape, dtype), np.ones(tokens.shape, dtype)
    return replace(flags, ids=flags.ids[..., 0], is_gate=True, cases=cases)


def with_cases(x: View, function: Callable[[np.ndarray], np.ndarray]) -> View:
    assert x.cases is not None
    return replace(x, cases=(function(x.cases[0]), function(x.cases[1])))


def folded_by_cases(inputs: Sequence[Any], fold: Callable[[list[Any]], np.ndarray]) -> View | None:
    """None unless all that varies among the inputs is one mask."""
    first, *others = views = [x for x in inputs if isinstance(x, View)]
    if any(x.cases is None or x.wire is not first.wire for x in views):
        return None
    if any(np.any(x.ids != first.ids) for x in others):
        return None
    off, on = (fold([x.cases[i] if isinstance(x, View) else x for x in inputs]) for i in (0, 1))  # type: ignore[index]
    return replace(first, ids=np.broadcast_to(first.ids, off.shape), cases=(off, on))


def spelt_out(xs: Sequence[Operand]) -> tuple[list[Operand], Callable[..., list[Any]]]:
    """The operands with each mask as its flags and its cases, and the way back from their parts."""
    scores = next((x for x in xs if isinstance(x, View) and x.queries), None)
    flat: list[Operand] = []

    def spell(x: Operand) -> Callable[[Iterator[Any]], Any]:
        x = x if scores is None or isinstance(x, View) else as_triangle(x, scores)
        if not isinstance(x, View) or x.cases is None:
            flat.append(x)
            return next
        terms: list[tuple[Callable[[Any, Any], Any], Callable[[Iterator[Any]], Any]]] = []
        for side, case in enumerate(map(finite, x.cases)):
            if case.any() or (side and not terms):
                flat.append(replace(x, ids=x.ids + side, cases=None))
                terms.append((gated if np.isnan(case).any() else _times, spell(case)))
        return lambda parts: sum(times(next(parts), case(parts)) for times, case in terms)

    readers = [*map(spell, xs)]

    def joined(*parts: Any) -> list[Any]:
        each = iter(parts)
        return [read(each) for read in readers]

    return flat, joined


def _times(flag: Any, case: Any) -> Any:
    return flag if isinstance(case, np.ndarray) and np.all(case == 1) else flag * case
