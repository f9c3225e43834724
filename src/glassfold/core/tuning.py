"""Rewrites that keep a term's meaning and make it faster. Each is here because a profile said so.

They are applied inside a compiled program, so weights and gradients keep the user's own shape.
No rewrite adds or removes a layer of a chain, so a batch norm keeps its path.
"""

from dataclasses import replace

from glassfold.core.combinators import Chain, Named, chain
from glassfold.core.primitives.nonlinear import Max, Pointwise
from glassfold.core.primitives.routing import Reshape
from glassfold.core.primitives.weighted import Conv
from glassfold.core.primitives.windows import Patches
from glassfold.core.recursion import cata
from glassfold.core.term import Network
from glassfold.core.types import expect_array

_RISING = ("relu", "leaky_relu", "ramp")  # even as they are computed, which tanh is not


def tuned(net: Network) -> Network:
    def rewritten(node: Network, parts: object) -> Network:
        node = node.with_parts(*parts.values()) if parts else node  # type: ignore[attr-defined]
        return pool_first(pool_by_axes(node))

    return cata(rewritten, net)


def pool_by_axes(node: Network) -> Network:
    """The maximum over tiles is one over each of their axes in turn, and that copies nothing."""
    match node.body.layers if isinstance(node, Named) else ():
        case (Patches(sliding=sliding), Max(axis=axis)) if axis == len(sliding.size):
            *places, channels = expect_array(node.dom).shape
            is_tiling = sliding.size == sliding.stride and not any(map(any, sliding.padding))
            if is_tiling and not any(n % k for n, k in zip(places, sliding.size, strict=True)):
                tiles = [m for n, k in zip(places, sliding.size, strict=True) for m in (n // k, k)]
                layers: list[Network] = [Reshape(node.dom, (*tiles, channels))]
                for inner in range(len(tiles) - 1, 0, -2):
                    layers.append(Max(layers[-1].cod, inner))
                return replace(node, body=chain(*layers))  # type: ignore[call-arg]
    return node


def _is_pooling(node: Network) -> bool:
    layers = node.body.layers if isinstance(node, Named) else ()
    return (
        bool(layers)
        and all(isinstance(layer, Patches | Reshape | Max) for layer in layers)
        and not any(
            isinstance(layer, Patches) and not layer.sliding.repeat_edge for layer in layers
        )
    )


def pool_first(node: Network) -> Network:
    """`max ∘ f = f ∘ max` for a rising f, which then has far fewer numbers to work on."""
    if not isinstance(node, Chain):
        return node
    links = list(node.links)
    for i in range(len(links) - 1):
        before, pooling = links[i : i + 2]
        *rest, last = (before.body if isinstance(before, Named) else before).layers or [before]
        is_plain = all(isinstance(layer, Conv) for layer in rest)
        if (
            is_plain
            and isinstance(last, Pointwise)
            and last.function in _RISING
            and _is_pooling(pooling)
        ):
            links[i] = Named("linear", chain(*rest, dom=before.dom))
            links[i + 1] = Named("pooled", chain(pooling, replace(last, dom=pooling.cod)))
    return Chain(tuple(links), node.dom)
