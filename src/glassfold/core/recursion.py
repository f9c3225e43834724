"""Generic recursion over a network's structure, to analyse, rewrite or build one."""

import functools
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from glassfold.core.paths import Key, Path
from glassfold.core.term import Network

R = TypeVar("R")
S = TypeVar("S")


def cata(algebra: Callable[[Network, Mapping[Key, R]], R], net: Network) -> R:
    """Compute a result from a network's structure, from its primitives up (a catamorphism).

    Args:
        algebra: `algebra(node, results)` gets a node and the results for its parts, keyed as
            `node.parts` is, and gives the result for that node. A node is a network, with a `kind`,
            a `dom` and a `cod`. For a primitive, `results` is empty.
        net: The network to fold.

    Returns:
        What `algebra` gives for the whole network.

    Example:
        >>> net = (gf.dense(3, "relu") >> gf.dense(2)).init(gf.Array(4))
        >>> gf.cata(lambda node, inner: sum(inner.values(), []) or [node.kind], net)
        ['dense', 'pointwise', 'dense']
    """
    return algebra(net, {key: cata(algebra, part) for key, part in net.parts.items()})


def ana(coalgebra: Callable[[S], Network | tuple[Callable[..., Any], Iterable[S]]], seed: S) -> Any:
    """Build a network recursively from a seed value (an anamorphism).

    Args:
        coalgebra: `coalgebra(seed)` gives either a finished term, or `(join, seeds)`: each seed is
            unfolded in turn, and `join` gets the terms that result. `node.with_parts` is such a
            `join`.
        seed: The value to start from. It may be anything, such as a width or a network to rewrite.

    Returns:
        The term that grows from `seed`: an architecture or a network, as `coalgebra` makes it.

    Example:
        >>> def funnel(width):
        ...     if width == 1:
        ...         return gf.dense(1)
        ...     return (lambda rest: gf.dense(width, "relu") >> rest), [width // 2]
        >>> gf.ana(funnel, 4)
        <Architecture dense >> dense >> dense>
    """
    # An explicit stack, because unfolding a chain goes as deep as the chain is long.
    stack: list[tuple[Callable[..., Any], list[S], list[Any]]] = [(lambda term: term, [seed], [])]
    while True:
        join, seeds, terms = stack[-1]
        if len(terms) < len(seeds):
            grown = coalgebra(seeds[len(terms)])
            if isinstance(grown, tuple):
                stack.append((grown[0], list(grown[1]), []))
            else:
                terms.append(grown)
        elif len(stack) == 1:
            return join(*terms)
        else:
            stack.pop()
            stack[-1][2].append(join(*terms))


def nodes(net: Network, path: Path = ()) -> Iterator[tuple[Path, Network]]:
    """Yield a network and each of its subnetworks with its path, parents first."""
    yield path, net
    for key, part in net.parts.items():
        yield from nodes(part, (*path, key))


def rewrite(net: Network, change: Callable[[Path, Network], Network]) -> Network:
    """Return the network with each primitive replaced by `change(path, primitive)`."""

    def grow(seed: tuple[Path, Network]) -> Any:
        path, node = seed
        if not (parts := node.parts):
            return change(path, node)

        def join(*new: Network) -> Network:
            is_same = all(map(operator.is_, new, parts.values()))  # then it need not be checked
            return node if is_same else node.with_parts(*new)

        return join, [((*path, key), part) for key, part in parts.items()]

    return ana(grow, ((), net))


def cache_per_network(function: Callable[[Network], R]) -> Callable[[Network], R]:
    """Decorate a function of a network, to cache its result until that network is freed.

    The result must not refer to the network, or the network would never be freed.
    """
    known: dict[int, R] = {}

    @functools.wraps(function)
    def call(net: Network) -> R:
        if id(net) not in known:
            known[id(net)] = function(net)
            weakref.finalize(net, known.pop, id(net), None)
        return known[id(net)]

    return call
