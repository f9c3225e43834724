"""Reads a statement of a certificate: its claim, and the inputs that it is about."""

from collections.abc import Callable
from dataclasses import replace
from decimal import Context, Decimal, localcontext
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from glassfold_check.kernel.domains import MISSING, Budget
from glassfold_check.kernel.intervals import OWN_ERROR, Box, Floats, hull
from glassfold_check.reading import Arrays, ModelFile, number, require
from glassfold_check.tables.columns import LARGEST, Region
from glassfold_check.tables.models import Models, Target

CHARGE, SURCHARGE = 1.0, 10.0  # for changing a column, and for changing it the wrong way


def _distance(origin: float, scale: float, direction: float, x: Floats) -> Floats:
    are_present = (x != MISSING) & (origin != MISSING)
    size = np.where(are_present & (scale > 0), abs(x - origin) / (scale or 1), 1)
    is_against = are_present & (np.sign(x - origin) * direction < 0)
    return np.where(x == origin, 0, CHARGE + size + SURCHARGE * is_against)


def _reached(x: Floats, by: float, share: float) -> Box:
    """Return how far some numbers may move, whether that is worked out in floats or in the decimals
    that are printed. In floats, 0.7 + 0.1 is less than 0.8. A missing number stays so."""
    values, which = np.unique(x, return_inverse=True)
    reach, decimals = by + share * abs(values), [Decimal(repr(each)) for each in values.tolist()]
    with localcontext(Context(prec=60)):
        amount, part = Decimal(repr(by)), Decimal(repr(share))
        ends = [[float(d + way * (amount + part * abs(d))) for d in decimals] for way in (-1, 1)]
    found = hull(values - reach, values + reach, *np.array(ends))
    return found.mapped(lambda end: np.where(values == MISSING, values, end))[which]


class Statement:
    """A claim with its region. `arrays` has its tensors, and `files` its one or two models.

    Its `way` holds choices about how it is proved. No choice changes what is claimed.
    """

    def __init__(self, given: Any, arrays: Arrays, files: list[ModelFile]) -> None:
        self.given = given
        self.arrays = arrays
        self.claim = given["claim"]
        self.way = given.get("way", {})
        self.kind, self.target = self.claim["kind"], Target(files[0].task["target"])
        require(given["verdict"] in ("proved", "refuted"), "its verdict is of no known kind")
        require(len(files) == 1 + (self.kind == "agrees"), "it has the wrong number of models")
        self.is_proved, self.files = given["verdict"] == "proved", files
        self.region = Region(given["region"], [file.task for file in files])
        if self.kind == "nearest":
            self._add_budgets()
        self.is_exact = self.claim.get("rounding") is False
        require(not self.is_exact or "rows" in arrays, "only rows can do without rounding")
        models = cache(partial(Models, files, self.region))
        self.models: Callable[[bool], Models] = lambda is_exact: models(is_exact or self.is_exact)

    def points(self, name: str, *shape: int) -> Floats:
        """Return the inputs in a tensor of the shape … × columns, as … × variables."""
        given, domain = self.arrays[name], self.region.domain
        count, is_few = len(self.region.names), 0 < given.size <= 2**23
        require(given.shape[1:] == (*shape, count) and is_few, f"its {name} have the wrong shape")
        require(
            given.dtype == float and not np.any(abs(given) > LARGEST), f"its {name} are malformed"
        )
        points = np.zeros((given.size // count, len(domain)))
        points[:, :count] = np.nan_to_num(given, nan=MISSING).reshape(-1, count)
        for dependent in domain.dependents:
            points[:, dependent.variable] = dependent.function(points[:, dependent.parent])
        return points.reshape(*given.shape[:-1], -1)

    def require_inside(self, points: Floats, boxes: Box, what: str) -> None:
        narrowed = self.region.domain.narrowed(Box(points, points))
        is_allowed = (narrowed.lower == points) & (narrowed.upper == points)
        is_inside = (boxes.lower <= points) & (points <= boxes.upper)
        require(np.all(is_allowed & is_inside), f"{what} is outside the region")

    @cached_property
    def whole(self) -> Box:
        variables = self.region.domain.variables
        return Box(*np.transpose([(each.starts[0], each.stops[-1]) for each in variables])[:, None])

    @cached_property
    def rows(self) -> Floats | None:
        """The rows that the claim is about, if it is not about the whole region."""
        if "rows" not in self.arrays:
            require(self.kind not in ("steady", "nearest"), "it has no rows")
            return None
        rows = self.points("rows")
        numbers = self.arrays["numbers"]
        require(
            numbers.shape == (len(rows),) and numbers.dtype.kind == "i", "its rows have no numbers"
        )
        if self.kind != "nearest":  # which may ask for a row unlike its own
            inside, free = rows.copy(), self.region.places(self.free) * (self.kind == "order")
            inside[:, free] = self.whole.lower[:, free]  # a blank has no place in an order
            self.require_inside(inside, self.whole, "a row")
        for name, cells in zip(self.region.names, rows.T, strict=False):
            kind = self.region.schemas[name][0]["is"]
            count = len(self.region.given[name].get("values", ()))
            is_valid = np.isin(cells, range(count)) if kind == "category" else cells % 1 == 0
            require(kind == "number" or is_valid.all(), f"a row has no valid value of {name!r}")
        return rows

    @property
    def free(self) -> list[str]:
        """The columns that take all their values in the region, in each row."""
        free = self.claim.get("columns", [])
        require(isinstance(free, list), "its columns are not a list")
        return free

    @cached_property
    def roots(self) -> Box:
        """The boxes of inputs on each of which the claim holds, or is refuted."""
        if (rows := self.rows) is None or self.kind == "nearest":
            return self.whole
        roots, free = Box(rows.copy(), rows.copy()), self.region.places(self.free)
        require(self.kind == "steady" or "vary" not in self.claim, "its rows cannot vary")
        for name, moves in self.claim.get("vary", {}).items():
            require(self.region.schemas[name][0]["is"] == "number", f"{name!r} is not a number")
            x, i = rows[:, self.region.names.index(name)], self.region.names.index(name)
            require(i not in free, f"{name!r} is both free and limited")
            reached = _reached(x, number(moves["by"], 0), number(moves["share"], 0))
            low, high = map(number, moves.get("limits", [-LARGEST, LARGEST]))
            roots.lower[:, i] = np.minimum(x, np.maximum(reached.lower, low))
            roots.upper[:, i] = np.maximum(x, np.minimum(reached.upper, high))
        roots.lower[:, free], roots.upper[:, free] = (
            self.whole.lower[:, free],
            self.whole.upper[:, free],
        )
        return roots

    @cached_property
    def distance(self) -> dict[int, Callable[[Floats], Floats]]:
        """Each column's term in the distance from the row."""
        require(self.rows is not None and len(self.rows) == 1, "a distance is from one row")
        assert self.rows is not None
        scales, trends = self.claim["scales"], self.claim["trends"]
        terms: dict[int, Callable[[Floats], Floats]] = {}
        for i, name in enumerate(self.region.names):
            is_category = self.region.schemas[name][0]["is"] == "category"
            scale = 0.0 if is_category else number(scales.get(name, 0), 0)
            require(not 0 < scale < 1e-30, f"the scale of {name!r} is too small")
            terms[i] = partial(_distance, self.rows[0, i], scale, number(trends.get(name, 0)))
        return terms

    def _add_budgets(self) -> None:
        """Keep only the inputs that are near enough. The distance jumps at the row's own values, so
        they are set apart."""
        terms, domain, budgets = self.distance, self.region.domain, []
        assert self.rows is not None
        if (least := self.claim["least"]) is not None:
            budgets.append(Budget(terms, number(least, 0) * (1 + len(terms) * OWN_ERROR)))
        if (most := self.claim["most_changes"]) is not None:
            changes = {i: partial(lambda own, x: 1.0 * (x != own), self.rows[0, i]) for i in terms}
            budgets.append(Budget(dict(changes), number(most, 0) // 1 + 0.5))
        pairs = enumerate(zip(domain.variables, self.rows[0].tolist(), strict=True))
        variables = [each.apart(own) if i in terms else each for i, (each, own) in pairs]
        self.region.domain = replace(domain, variables=variables, budgets=budgets)
