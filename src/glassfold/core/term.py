"""The two forms (terms) of a network: an Architecture, which `init` builds into a Network."""

import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import MISSING, dataclass, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias, final, overload

import numpy as np
from numpy.typing import DTypeLike

from glassfold.core.losses import Loss, LossLike
from glassfold.core.paths import Key, Path, spell
from glassfold.core.precision import DOUBLE, SINGLE, Float, as_weights, check_float
from glassfold.core.predicates import Predicate, pull_claim
from glassfold.core.pytrees import Pytree, leaves_of
from glassfold.core.types import Array, Mismatch, Type, array_hint, check_type, flatten_hint
from glassfold.core.values import Numeric, Value
from glassfold.deferred import jax
from glassfold.errors import GlassfoldError, counted, unknown, whole_number
from glassfold.ndarrays import Bools

Term: TypeAlias = "Architecture | Network"


@final
@dataclass(frozen=True)
class BuildSite:
    """The context in which a layer is built: its path, what feeds it, and how weights are drawn."""

    random: np.random.Generator
    dtype: Float
    path: Path = ()
    source: tuple[Path, str] | None = None

    @property
    def double(self) -> bool:
        return bool(self.dtype == DOUBLE)

    def at(self, key: Key) -> "BuildSite":
        return replace(self, path=(*self.path, key), source=None)

    def uniform(self, bound: float, *shape: int) -> jax.Array:
        return as_weights(self.random.uniform(-bound, bound, shape), self.dtype)

    def full(self, value: float, *shape: int) -> jax.Array:
        return as_weights(np.broadcast_to(value, shape), self.dtype)

    def checked(self, make: Callable[[], "Network"]) -> "Network":
        """Call `make` to build a layer, and add the layer's path to any error that it raises."""
        try:
            return make()
        except GlassfoldError as error:
            raise GlassfoldError(f"In {spell(self.path)}: {error}") from None

    def refusal(self, name: str, given: Type, problem: Mismatch) -> GlassfoldError:
        """Return the error which says that the layer `name` cannot take the input type `given`."""
        if self.source is None:
            head, feeder, verb = f"Cannot build {spell(self.path)}:", "its input", "is"
        else:
            head = f"Cannot connect {spell(self.source[0])} to {spell(self.path)}:"
            feeder, verb = self.source[1], "produces"
        width = max(len(feeder), len(name))
        sides = (
            f"  {feeder:{width}}  {verb:8} {given}",
            f"  {name:{width}}  {'expects':8} {problem.expects}",
        )
        lines = [head, *sides, problem.hint]
        return GlassfoldError("\n".join(lines).rstrip())


class _NotBuilt(GlassfoldError, AttributeError):
    """The error for asking an architecture for an attribute that only a built network has.

    It is also an AttributeError, so that `hasattr` still works.
    """


@final
@dataclass(frozen=True, eq=False, repr=False)
class Architecture:
    """A network without its weights or its input type. `init` supplies both.

    Layers such as `gf.dense(8)` are architectures. `f >> g` puts two in series, and `f @ g` puts
    them side by side, on a tuple.

    Example:
        >>> architecture = gf.dense(8, "relu") >> gf.dense(2)
        >>> architecture
        <Architecture dense >> dense>
        >>> architecture.init(gf.Array(4))
        <Network dense >> dense: Array(4) -> Array(2)>
    """

    name: str
    build: Callable[[Type, BuildSite], "Network"]
    state: "Type | None" = None  # what it carries from step to step, if it is a cell
    layers: "tuple[Term, ...] | None" = None  # if it is a chain
    lanes: "tuple[Term, ...] | None" = None  # if it is a parallel composition

    def init(
        self, dom: "Type | None" = None, *, seed: int = 0, dtype: DTypeLike | None = None
    ) -> "Network":
        """Build the network for the input type `dom`, checking types and drawing new weights.

        Args:
            dom: The type of one input, such as `gf.Array(784)`. It may be left out if the
                architecture starts with a Network.
            seed: The seed of the random weights. The same seed gives the same network.
            dtype: "float32" or "float64". By default the weights are float32, unless some that
                exist are float64.

        Returns:
            A Network. Parts that were networks already keep their weights.

        Example:
            >>> net = (gf.dense(8, "relu") >> gf.dense(2)).init(gf.Array(4), seed=1)
            >>> new_head = (net[:-1] >> gf.dense(3)).init()
            >>> new_head.cod, new_head[0] == net[0]
            (Array(3), True)
        """
        if dom is None:
            if not (self.layers and isinstance(self.layers[0], Network)):
                raise GlassfoldError("init needs the input's type, such as gf.Array(784).")
            dom = self.layers[0].dom
        random = np.random.default_rng(whole_number("seed", seed, least=0))
        drawn_as = SINGLE if dtype is None else check_float(dtype)
        net = place(self, check_type(dom), BuildSite(random, drawn_as))
        return net.astype(meaning.precision(net) if dtype is None else dtype)

    def __call__(self, *wires: Any) -> Any:
        """Apply this layer to symbolic values (wires), inside a `gf.graph` function."""

        return meaning.call(self, wires)

    def __rshift__(self, other: Term) -> "Architecture":

        return meaning.in_series(self, other)

    def __matmul__(self, other: Term) -> "Architecture":

        return meaning.side_by_side(self, other)

    def __lshift__(self, loss: object) -> Loss:
        raise GlassfoldError(
            "The left side of << must be a network, but it is an architecture with no weights "
            "yet: call .init first."
        )

    if not TYPE_CHECKING:  # or the type checker would take any name for an attribute

        def __getattr__(self, name: str) -> Any:
            if name.startswith("_") or not (hasattr(Network, name) or name in ("dom", "cod")):
                return object.__getattribute__(self, name)
            raise _NotBuilt(
                f"{self.name} is an architecture, and has no .{name} until it is a network: "
                "call net = architecture.init(input_type) first."
            )

    def __repr__(self) -> str:
        return f"<Architecture {self.name}>"

    def __deepcopy__(self, _: object) -> Self:
        return self


class Network(Pytree):
    """A neural network with its weights: an immutable pytree whose leaves are all trainable.

    `net(x)` runs one example, `net << loss` pulls a loss or a claim back to the input, `net[i]` is
    a layer of a chain, and `net["name"]` is the outermost part with that name. `dom` and `cod` are
    the types of the input and the output. A network comes from `Architecture.init`, `gf.layer` or a
    file.

    Example:
        >>> net = (gf.dense(8, "relu") >> gf.dense(2)).init(gf.Array(4))
        >>> net.dom, net.cod, net.weight_count
        (Array(4), Array(2), 58)
        >>> net[0]
        <Network dense: Array(4) -> Array(8)>
    """

    kind: ClassVar[str]

    if TYPE_CHECKING:

        @property
        def dom(self) -> Type: ...

        @property
        def cod(self) -> Type: ...

    @property
    def parts(self) -> Mapping[Key, "Network"]:
        """The direct subnetworks, keyed by position or by name. A primitive has none."""
        return {}

    def with_parts(self, *parts: "Network") -> Self:
        """Return a copy with its direct subnetworks replaced, given in the order of `parts`.

        Args:
            *parts: A network in place of each of the present parts. Their types must fit.

        Returns:
            A new network of the same kind. A primitive has no parts, and comes back as it is.

        Example:
            >>> net = (gf.dense(3) >> gf.relu).init(gf.Array(4))
            >>> linear, _ = net.parts.values()
            >>> net.with_parts(linear, gf.tanh.init(linear.cod))
            <Network dense >> tanh: Array(4) -> Array(3)>
        """
        if len(parts) != (count := len(self.parts)):
            raise GlassfoldError(
                f"with_parts was given {counted(len(parts), 'part')}, but this {self.kind} has "
                f"{count:,}. Give one for each of .parts, in order, with those that stay as well."
            )
        return self._around(*parts)

    def _around(self, *parts: "Network") -> Self:
        """Return a copy with these subnetworks, whose number the caller has already checked."""
        return self

    @property
    def layers(self) -> tuple["Network", ...]:
        """The layers that this network runs in series, or just itself if it is not a chain."""
        return (self,)

    @property
    def label(self) -> str:
        return self.kind

    @property
    def weight_count(self) -> int:
        if parts := self.parts:  # a frozen part has weights, though no leaves
            return sum(part.weight_count for part in parts.values())
        return sum(leaf.size for leaf in leaves_of(self))

    @property
    def transition(self) -> Numeric:
        """The weights of the network's only dense layer, as outputs × (inputs + 1), biases last."""

        return meaning.transition(self)

    @property
    def mask(self) -> Bools:
        """A mask of the dense layer's weights and biases, which is true at the trainable ones."""

        return meaning.mask(self)

    def astype(self, dtype: DTypeLike) -> "Network":
        """Return the same network in float32 or float64.

        A float64 network switches JAX's float64 on for each of its own calls. Inside your own
        `jax.jit` or `jax.grad`, it needs `with jax.enable_x64(True):` around them.

        Args:
            dtype: "float32" or "float64", or the NumPy type of that name.

        Returns:
            A network with the weights converted. This one is left as it is.

        Example:
            >>> net = gf.dense(2).init(gf.Array(4))
            >>> net.astype("float64")
            <Network dense: Array(4) -> Array(2), float64>
        """

        return meaning.astype(self, check_float(dtype))

    def init(
        self, dom: "Type | None" = None, *, seed: int = 0, dtype: DTypeLike | None = None
    ) -> "Network":
        """Return this network with its existing weights, after checking its input type `dom`.

        Unlike `Architecture.init`, this draws no new weights. The method exists so that code can
        call `init` on either an architecture or a built network.

        Args:
            dom: The type of one input. By default it is the network's own, and any other is
                refused.
            seed: It has no effect, since there are no weights to draw.
            dtype: "float32" or "float64", to convert the weights.

        Returns:
            A network with the same weights.

        Example:
            >>> net = gf.dense(2).init(gf.Array(4))
            >>> net.init(gf.Array(4), seed=7) == net
            True
        """

        return meaning.in_series(self).init(
            self.dom if dom is None else dom, seed=seed, dtype=dtype
        )

    def __call__(self, *x: Any) -> Any:
        """Return the output for one example. Several arguments form a tuple."""

        return meaning.call(self, x)

    def batch(self, xs: Value, *, batch_size: int = 256) -> Value:
        """Return the outputs for a list of examples, for stacked ones, or for `gf.Padded` ones.

        Args:
            xs: The examples. Sequences in a list may differ in length. If the input is a tuple,
                this is a list of tuples or a tuple of batches.
            batch_size: The most examples that are run at once, to limit memory. Stacked or padded
                examples whose outputs are sequences or trees are run all together.

        Returns:
            The outputs in the order of the examples, stacked along a first axis; or a list, where
            the examples came in one and the outputs are sequences or trees.

        Example:
            >>> net = gf.layer([[2.0, 1.0]])  # 2x + 1
            >>> net.batch([[1.0], [2.0], [3.0]]).tolist()
            [[3.0], [5.0], [7.0]]
        """

        return meaning.batch(self, xs, whole_number("batch_size", batch_size))

    @overload
    def __rshift__(self, other: "Network") -> "Network": ...
    @overload
    def __rshift__(self, other: Architecture) -> Architecture: ...
    def __rshift__(self, other: Term) -> Term:

        return _build_if_complete(meaning.in_series(self, other), self.dom, other)

    @overload
    def __matmul__(self, other: "Network") -> "Network": ...
    @overload
    def __matmul__(self, other: Architecture) -> Architecture: ...
    def __matmul__(self, other: Term) -> Term:

        both = meaning.side_by_side(self, other)
        doms = tuple(lane.dom for lane in both.lanes or () if isinstance(lane, Network))
        return _build_if_complete(both, doms, other)

    @overload
    def __lshift__(self, loss: Predicate) -> Predicate: ...
    @overload
    def __lshift__(self, loss: LossLike) -> Loss: ...
    def __lshift__(self, loss: LossLike | Predicate) -> Loss | Predicate:
        """Pull a loss or a claim back to the input, so that `(net << loss)(x) == loss(net(x))`."""

        if isinstance(loss, Predicate):
            return pull_claim(self, loss)
        return meaning.pull_loss(self, loss)

    def __getitem__(self, key: int | slice | str) -> "Network":

        if isinstance(key, str):
            return _part_named(self, key)
        return meaning.segment(self, key) if isinstance(key, slice) else self.layers[key]

    def __iter__(self) -> Iterator["Network"]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)

    def __bool__(self) -> bool:
        return True

    def __setstate__(self, state: Mapping[str, object]) -> None:
        restore_fields(self, state)

    def __repr__(self) -> str:
        precision = ", float64" if meaning.precision(self) == DOUBLE else ""
        return f"<Network {self.label}: {self.dom} -> {self.cod}{precision}>"

    def __str__(self) -> str:

        return meaning.outline(self)

    def _repr_svg_(self) -> str:
        from glassfold.drawing.diagram import draw

        return draw(self).svg


@final
class Notation:
    """The functions that implement the operators and methods of Architecture and Network.

    Their modules import this one, so `core.notation` fills them in on first use.
    """

    call: Callable[[Term, tuple[Value, ...]], Value]
    batch: Callable[[Network, Value, int], Value]
    in_series: Callable[..., Architecture]
    side_by_side: Callable[..., Architecture]
    segment: Callable[[Network, slice], Network]
    pull_loss: Callable[[Network, Callable[[Value], object]], Loss]
    astype: Callable[[Network, Float], Network]
    precision: Callable[[Network], Float]
    transition: Callable[[Network], Numeric]
    mask: Callable[[Network], Bools]
    outline: Callable[[Network], str]

    def __getattr__(self, name: str) -> Any:
        importlib.import_module("glassfold.core.notation")
        return object.__getattribute__(self, name)


meaning = Notation()


def _build_if_complete(composite: Architecture, dom: Type, other: Term) -> Term:
    """Build `composite`, a network composed with `other`, unless `other` is still unbuilt."""
    if isinstance(other, Architecture):
        return composite
    return place(composite, dom, BuildSite(np.random.default_rng(0), SINGLE))


def restore_fields(record: Any, pickled: Mapping[str, object]) -> None:
    """Restore a record's fields from a pickle. A field that the pickle lacks takes its default."""
    defaults = {each.name: each.default for each in fields(record) if each.default is not MISSING}
    makers = {each.name: each.default_factory for each in fields(record)}
    defaults |= {name: make() for name, make in makers.items() if make is not MISSING}
    vars(record).update({**defaults, **pickled})


def check_term(candidate: object) -> Term:
    if isinstance(candidate, Architecture | Network):
        return candidate
    hint = " Apply a network by calling it: net(x)." if hasattr(candidate, "shape") else ""
    if callable(candidate):
        hint = " Call a layer to make it, as in gf.flatten(), or wrap a function in gf.graph."
    raise GlassfoldError(f"Expected a layer or a network, not a {type(candidate).__name__}.{hint}")


def check_network(net: object) -> Network:
    if not isinstance(net, Network):
        hint = ": call .init(input_type) on it first" if hasattr(net, "init") else ""
        hint = ": use its .net, or its own method" if hasattr(net, "net") else hint
        raise GlassfoldError(f"Expected a network, not {type(net).__name__}{hint}.")
    return net


def label_of(term: Term) -> str:
    return term.name if isinstance(term, Architecture) else term.label


def place(term: Term, dom: Type, site: BuildSite) -> Network:
    """Build a layer for the input type `dom`, or raise an error that says where it does not fit."""
    try:
        if isinstance(term, Architecture):
            return term.build(dom, site)
        if term.dom != dom:
            raise Mismatch(term.dom, _conversion_hint(dom, term.dom))
        return term
    except Mismatch as problem:
        raise site.refusal(label_of(term), dom, problem) from None


def _conversion_hint(given: Type, wanted: Type) -> str:
    """Suggest a layer that turns the given type into the wanted one, if one certainly does."""
    if not isinstance(wanted, Array):
        return ""
    if isinstance(given, Array) and wanted.shape == (given.size,):
        return flatten_hint(given)
    return array_hint(given)


def _part_named(net: Network, name: str) -> Network:
    level: Sequence[Network] = [net]
    seen: dict[str, None] = {}
    while level:
        inside = [(key, part) for node in level for key, part in node.parts.items()]
        matches = [part for key, part in inside if key == name]
        if len(matches) > 1:
            raise GlassfoldError(
                f"Several parts are named {name!r}. First pick the layer that holds the one you "
                f"want, as in net[0][{name!r}]."
            )
        if matches:
            return matches[0]
        seen |= dict.fromkeys(key for key, _ in inside if isinstance(key, str))
        level = [part for _, part in inside]
    raise unknown("part named", name, seen)
