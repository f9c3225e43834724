"""A network together with the way in which a domain's variables become its input."""

from collections.abc import Callable
from typing import NamedTuple

from glassfold.flat_graph.graph import FlatGraph
from glassfold.ndarrays import Floats, Ints


class EncodedNet(NamedTuple):
    """A network, with the function that encodes input variables (such as a table's columns) as its
    input vector. Entry i of that vector depends only on the variable `owners[i]`, and is affine on
    each interval of that variable's allowed values."""

    graph: FlatGraph
    owners: Ints
    encode: Callable[[Floats], Floats]
    run: Callable[[Floats], Floats]  # the outputs of the network itself, in float64
