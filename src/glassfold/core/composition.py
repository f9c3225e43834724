"""Composition in series (`>>`) and in parallel (`@`), with `identity`, `named` and `frozen`."""

from dataclasses import replace
from typing import overload

from glassfold.core.combinators import Chain, Frozen, Named, Parallel, chain
from glassfold.core.term import Architecture, BuildSite, Network, Term, check_term, label_of, place
from glassfold.core.types import Mismatch, Type, check_type
from glassfold.errors import GlassfoldError


def layers_of(term: Term) -> tuple[Term, ...]:
    if isinstance(term, Network):
        return term.layers or (term,)  # an identity stays, so that its type is checked
    return (term,) if term.layers is None else term.layers


def lanes_of(term: Term) -> tuple[Term, ...]:
    return (term.lanes if isinstance(term, Architecture | Parallel) else None) or (term,)


def in_series(*terms: Term) -> Architecture:
    """Compose architectures or networks in series, as `>>` does."""
    layers = tuple(layer for term in terms for layer in layers_of(check_term(term)))

    def build(dom: Type, site: BuildSite) -> Network:
        built: list[Network] = []
        for layer in layers:
            here = site if len(layers) == 1 else site.at(len(built))
            if built:
                here = replace(here, source=((*site.path, len(built) - 1), built[-1].label))
            built += place(layer, built[-1].cod if built else dom, here).layers
        return chain(*built, dom=dom)

    if len(layers) == 1 and isinstance(layers[0], Architecture):
        return layers[0]
    return Architecture(" >> ".join(map(label_of, layers)) or "identity", build, layers=layers)


def in_lanes(*lanes: Term) -> Architecture:
    """Compose layers in parallel, so that each takes exactly one item of the input tuple.

    Unlike `@`, this keeps a layer that is itself a parallel composition nested.
    """

    def build(dom: Type, site: BuildSite) -> Network:
        if not isinstance(dom, tuple) or len(dom) != len(lanes):
            raise Mismatch(f"a tuple of {len(lanes)}")
        return Parallel(tuple(place(lane, dom[i], site.at(i)) for i, lane in enumerate(lanes)))

    return Architecture(" @ ".join(map(label_of, lanes)), build, lanes=lanes)


def side_by_side(*terms: Term) -> Architecture:
    """Compose layers in parallel, as `@` does, flattening any nested parallel compositions."""
    return in_lanes(*(lane for term in terms for lane in lanes_of(check_term(term))))


def segment(net: Network, span: slice) -> Network:
    """Return a slice of a network's layers as a network."""
    start, stop, stride = span.indices(len(net))
    if stride != 1:
        raise GlassfoldError(
            "A slice of a network must keep neighbouring layers, in order. Leave out the slice's "
            "step, as in net[1:3]."
        )
    return chain(*net.layers[start:stop], dom=net[start].dom if start < len(net) else net.cod)


@overload
def identity() -> Architecture: ...
@overload
def identity(dom: Type) -> Network: ...
def identity(dom: "Type | None" = None) -> Term:
    """Return the layer that passes its input on unchanged, which is the unit of `>>`.

    With an input type it is a Network, and without one an Architecture.

    Args:
        dom: The type of the input, which is that of the output too.

    Returns:
        An architecture that passes its input on unchanged, or with `dom` a network that does.

    Example:
        >>> gf.identity(gf.Array(3))
        <Network identity: Array(3) -> Array(3)>
        >>> (gf.dense(2) @ gf.identity()).init((gf.Array(4), gf.Array(3))).cod
        (Array(2), Array(3))
    """
    return in_series() if dom is None else Chain((), check_type(dom))


@overload
def named(name: str, body: Architecture) -> Architecture: ...
@overload
def named(name: str, body: Network) -> Network: ...
def named(name: str, body: Term) -> Term:
    """Make `body` one layer with a name, which drawings and errors use and `net[name]` finds.

    Args:
        name: Any text that is not empty.
        body: The layer, chain or network to name.

    Returns:
        An architecture if `body` is one, and otherwise a network. It computes what `body` does.

    Example:
        >>> encoder = gf.named("encoder", gf.dense(8, "relu") >> gf.dense(3))
        >>> net = (encoder >> gf.dense(2)).init(gf.Array(4))
        >>> len(net), net["encoder"].cod
        (2, Array(3))
    """
    if not isinstance(name, str) or not name:
        raise GlassfoldError(f"A layer's name must be a string that is not empty, not {name!r}.")
    if isinstance(check_term(body), Network):
        return Named(name, body)  # type: ignore[arg-type]

    def build(dom: Type, site: BuildSite) -> Network:
        return Named(name, place(body, dom, site.at(name)))

    return Architecture(name, build, state=getattr(body, "state", None))


@overload
def frozen(part: Architecture) -> Architecture: ...
@overload
def frozen(part: Network) -> Network: ...
def frozen(part: Term) -> Term:
    """Make `part` one layer that training leaves alone.

    Its weights are not among the network's pytree leaves, so no optimiser can change them, weight
    decay included. It runs as in inference even while the rest trains: its batch norms keep their
    statistics, and its dropout is off. `frozen(part)["frozen"]` is the part again, free to train.

    Args:
        part: The layer, chain or network to hold.

    Returns:
        An architecture if `part` is one, and otherwise a network. It computes what `part` does.

    Example:
        >>> encoder = (gf.dense(8) >> gf.batch_norm()).init(gf.Array(4))
        >>> net = (gf.frozen(encoder) >> gf.dense(2)).init()
        >>> trained = gf.fit(net, np.eye(4), [0, 1, 0, 1], epochs=1).net
        >>> trained["frozen"] == encoder, trained[1] == net[1]
        (True, False)
    """
    if isinstance(part := check_term(part), Network):
        return Frozen.of(part)

    def build(dom: Type, site: BuildSite) -> Network:
        return Frozen.of(place(part, dom, site.at("frozen")))

    return Architecture("frozen", build, state=part.state)
