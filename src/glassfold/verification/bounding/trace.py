"""What one round of bounding did to a ReLU network, kept so that a certificate can repeat it."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple, final

from glassfold.ndarrays import Bools, Floats, Ints


class Lines(NamedTuple):
    """Some bounds by CROWN on the margins of a claim. Arrays are queries × rows, and then have the
    entries of all the sites."""

    clauses: Ints  # −1 where a query is not needed
    margins: Ints
    slopes: Floats  # of the line under each ReLU
    betas: Floats | None = None
    reach: float = math.inf


@final
@dataclass(eq=False)
class Trace:
    """By site, `ends` marks the lower and then the upper ends that CROWN tightened, as rows × twice
    its entries. Where it did not use the usual slopes, `slopes` has batches of queries: the end
    that each was for, and its slopes as in `Lines`."""

    ends: dict[int, Bools] = field(default_factory=dict)
    slopes: dict[int, list[tuple[Ints, Floats]]] = field(default_factory=dict)
    reach: float = math.inf
    lines: list[Lines] = field(default_factory=list)
