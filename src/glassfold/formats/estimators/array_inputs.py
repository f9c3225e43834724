"""The input of a network from `gf.from_sklearn`: an array of numbers, and a token for each text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, final

import numpy as np

from glassfold.core.composition import frozen, identity
from glassfold.core.precision import DOUBLE
from glassfold.core.primitives.affine import Impute
from glassfold.core.term import Network
from glassfold.core.types import Array, Token, Type
from glassfold.core.values import Fixed, Value
from glassfold.core.wiring import Wire, graph
from glassfold.formats.estimators.last_steps import transition
from glassfold.formats.folding import Staircase
from glassfold.formats.shares import ColumnEffect, lookup, sum_columns
from glassfold.layers.activations import activation, relu
from glassfold.layers.dense import layer
from glassfold.layers.shapes import concat
from glassfold.ndarrays import Floats


@final
@dataclass(frozen=True)
class ArrayInputs:
    """The `ModelInputs` for columns with the categories of `shares`. NaN is a blank number."""

    shares: Sequence[ColumnEffect]
    largest = np.inf

    @property
    def _counts(self) -> list[int]:
        return [len(share.categories) + 2 for share in self.shares if _is_text(share)]

    @property
    def dom(self) -> Type:
        numbers = len(self.shares) - len(tokens := [*map(Token, self._counts)])
        return (*[Array(numbers)] * bool(numbers), *tokens) if tokens else Array(numbers)

    def encode(self, columns: Sequence[Any]) -> Value:
        numbers, tokens = [], []
        for share, values in zip(self.shares, columns, strict=True):
            if _is_text(share):
                tokens.append(np.array([(*share.categories, v).index(v) for v in values]))
            else:
                numbers.append(values)
        xs = (*[np.array(numbers, float).T] * bool(numbers), *tokens)
        return xs if tokens else xs[0]

    def features(self) -> Network:
        if not (counts := self._counts):
            return identity(self.dom)

        def features(given: Any) -> Wire:
            codes = (lookup(np.arange(count, dtype=float)[:, None]) for count in counts)
            pairs = zip(codes, given[-len(counts) :], strict=True)
            return concat((*given[: -len(counts)], *(code(token) for code, token in pairs)))

        return frozen(graph(lambda given: features(given)).init(self.dom, dtype=DOUBLE))

    def staircase(self, column: int, effect: ColumnEffect, missing: Floats) -> Staircase:
        feature = int(np.argsort([*map(_is_text, self.shares)], kind="stable").argsort()[column])
        if effect.slope is not None:
            return Staircase.of_numbers(feature, effect, missing)
        blank, unseen = (missing if row is None else row for row in (effect.blank, effect.unseen))
        rows: Any = effect.rows
        if _is_text(effect):
            return Staircase.of_codes(feature, np.vstack([rows, blank, unseen]))
        order = np.argsort(values := np.array(effect.categories, float))
        cuts = np.column_stack([np.nextafter(values, -np.inf), values])[order].ravel()
        between = [row for at in order for row in (rows[at], unseen)]
        return Staircase(feature, cuts, np.vstack([unseen, *between, blank]))

    def sum_of(self, effects: Sequence[ColumnEffect], constant: Floats) -> Network:
        numbers, zeros = [effect for effect in effects if not _is_text(effect)], 0 * constant
        parts = [_numeric_layer(numbers)] if numbers else []
        for effect in filter(_is_text, effects):
            others = (zeros if row is None else row for row in (effect.blank, effect.unseen))
            parts.append(lookup(np.vstack([effect.rows, *others])))  # type: ignore[list-item]
        return sum_columns(parts, constant, self.dom)


def _is_text(share: ColumnEffect) -> bool:
    return any(isinstance(value, str) for value in share.categories)


def _numeric_layer(shares: list[ColumnEffect]) -> Network:
    """Return the pipeline's preprocessing as a dense layer, for a table of numbers only.

    The layer reads the numbers, an indicator for each blank, and an indicator for each category.
    """
    dom = Array(len(shares))
    takes_blank = np.array([share.blank is not None for share in shares])
    as_zero, as_one = (Impute(dom, Fixed(np.where(takes_blank, n, np.nan))) for n in (0.0, 1.0))

    def numbers(given: Wire) -> Wire:
        x = as_zero(given) if takes_blank.any() else given
        plain = [i for i, share in enumerate(shares) if share.slope is not None]
        terms: list[tuple[Wire, Any]] = []
        terms += [(x[plain], [shares[i].slope for i in plain])] if plain else []
        if takes_blank.any():
            is_blank, blanks = as_one(given * 0.0), np.flatnonzero(takes_blank)
            terms.append(
                (is_blank[blanks], [_subtract_unseen(shares[i], shares[i].blank) for i in blanks])
            )
        for i, share in enumerate(shares):
            if share.categories:
                values = np.array(share.categories, float)
                width = np.diff(np.sort(values)).min(initial=1) / 1024
                is_each = relu(1 - activation("abs")(x[[i] * len(values)] - values) / width)
                is_each = relu(is_each - is_blank[[i]]) if takes_blank[i] else is_each
                terms.append((is_each, _subtract_unseen(share, share.rows)))
        unseen = sum(share.unseen for share in shares if share.unseen is not None)
        weight = np.vstack([rows for _, rows in terms]).T
        return layer(transition(weight, unseen))(concat(tuple(wire for wire, _ in terms)))

    return graph(numbers).init(dom)


def _subtract_unseen(share: ColumnEffect, rows: Any) -> Floats:
    """Return the categories' vectors, `rows`, less the vector of an unseen category.

    An unseen category sets no indicator, so its vector is part of the layer's bias.
    """
    return rows if share.unseen is None else rows - share.unseen
