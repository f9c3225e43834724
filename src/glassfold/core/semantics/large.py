"""How a large network is run: layer by layer, on few examples at once, with little padding."""

from collections.abc import Iterator

from glassfold.core.batches.padding import BatchLimits
from glassfold.core.combinators import Chain, Frozen, Graph, Named
from glassfold.core.paths import Path
from glassfold.core.primitives.matrices import MatMul
from glassfold.core.recursion import cache_per_network, nodes
from glassfold.core.term import Network
from glassfold.core.types import Array, atoms
from glassfold.core.values import Padded, Value, extent

_LARGE = 2**22  # weights
_LONG = 600  # parts, which is a few transformer blocks
_PLACES_AT_ONCE = 512  # enough rows for a product of matrices to reach its full speed
_ENTRIES_OF_A_PLACE = 1024  # so a picture counts as about as many places as it has patches
_PAIRS_AT_ONCE = 2**21  # of steps, in attention


@cache_per_network
def stages(net: Network) -> list[tuple[Path, Network]]:
    """Split a large network into stages that are compiled separately, or else return [].

    Stages of one shape then compile only once. A small network is one program.
    """

    def opened(path: Path, part: Network) -> Iterator[tuple[Path, Network]]:
        if isinstance(part, Chain | Named | Frozen) and part.weight_count >= _LARGE:
            for key, inner in part.parts.items():
                yield from opened((*path, key), inner)
        elif path and isinstance(part, Named) and isinstance(part.body, Graph):
            yield (*path, part.name), part.body  # layers that differ only in name compile once
        else:
            yield path, part

    layers = list(opened((), net))
    return layers if len(layers) > 1 else []


@cache_per_network
def is_run_in_steps(net: Network) -> bool:
    """Tell whether this is a graph so large and long that its boxes are compiled separately."""
    is_large = isinstance(net, Graph) and net.weight_count >= _LARGE
    return is_large and sum(1 for _ in nodes(net)) > _LONG


@cache_per_network
def batch_limits(net: Network) -> BatchLimits:
    """Return the limits on a batch's size for this network."""
    attends = any(isinstance(n, MatMul) and n.is_of_steps for _, n in nodes(net))
    pairs = _PAIRS_AT_ONCE if attends else None
    if net.weight_count < _LARGE:
        return BatchLimits(pairs=pairs)
    entries = sum(atom.size for atom in atoms(net.dom) if isinstance(atom, Array))
    return BatchLimits(max(1, _PLACES_AT_ONCE // max(1, entries // _ENTRIES_OF_A_PLACE)), pairs)


def rows_at_once(net: Network, x: Value, most: int) -> int:
    """Return the largest batch size, up to `most`, for examples with the padded length of `x`."""
    reach = max((extent(part)[1] for part in atoms(x) if isinstance(part, Padded)), default=1)
    return batch_limits(net).rows(reach, most)
