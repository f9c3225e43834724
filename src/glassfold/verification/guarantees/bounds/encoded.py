"""A network together with the way in which a domain's variables become its input."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from glassfold.flat_graph.graph import FlatGraph
from glassfold.ndarrays import Floats, Ints
from glassfold.verification.domain import Domain

NO_OWNER = -1  # of an entry that depends on no variable


class EncodedNet(NamedTuple):
    """A network, with the function that encodes input variables (such as a table's columns) as its
    input vector. Entry i of that vector depends only on the variable `owners[i]`, and is affine on
    each interval of that variable's allowed values."""

    graph: FlatGraph
    owners: Ints
    encode: Callable[[Floats], Floats]
    run: Callable[[Floats], Floats]  # the outputs of the network itself, in float64

    @staticmethod
    def of_entries(
        graph: FlatGraph, domain: Domain, run: Callable[[Floats], Floats]
    ) -> "EncodedNet":
        """Return a network whose variables are its input's entries. Beside a forest, a token that
        cannot vary counts as a constant, so that adding its lookup to a number mixes nothing."""
        owners, box = np.arange(graph.inputs), domain.box
        is_constant = graph.is_token & (box.lower == box.upper)[0] & graph.has_forests
        return EncodedNet(graph, np.where(is_constant, NO_OWNER, owners), np.asarray, run)
