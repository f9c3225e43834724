"""Terms, before and after `init`: an Architecture says what to build, and a Network is built.

The methods here are the notation. Each imports its meaning late, since the modules that give
the meanings are themselves written in terms of these two classes.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import MISSING, dataclass, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias, final, overload

import equinox as eqx
import jax
import numpy as np

from glassfold.core.paths import Key, Path, spell
from glassfold.core.precision import DOUBLE, SINGLE, Float, as_weights, check_float, widest
from glassfold.core.types import Array, Mismatch, Type, check_type, flattening, remedy
from glassfold.core.values import Value, is_traced
from glassfold.errors import GlassfoldError, unknown, whole_number

if TYPE_CHECKING:
    from glassfold.core.losses import Loss

Term: TypeAlias = "Architecture | Network"


@final
@dataclass(frozen=True)
class Site:
    """Where a part is being built, what feeds it, and how its weights are drawn."""

    random: np.random.Generator
    dtype: Float
    path: Path = ()
    source: tuple[Path, str] | None = None

    @property
    def double(self) -> bool:
        return bool(self.dtype == DOUBLE)

    def at(self, key: Key) -> "Site":
        return replace(self, path=(*self.path, key), source=None)

    def uniform(self, bound: float, *shape: int) -> jax.Array:
        return as_weights(self.random.uniform(-bound, bound, shape), self.dtype)

    def full(self, value: Any, *shape: int) -> jax.Array:
        return as_weights(np.broadcast_to(value, shape), self.dtype)

    def checked(self, make: Callable[[], "Network"]) -> "Network":
        """A node made from parts that are built already, or its complaint with this place."""
        try:
            return make()
        except GlassfoldError as error:
            raise GlassfoldError(f"In {spell(self.path)}: {error}") from None

    def refusal(self, name: str, given: Type, problem: Mismatch) -> GlassfoldError:
        if self.source is None:
            head, feeder, verb = f"Cannot build {spell(self.path)}:", "its input", "is"
        else:
            head = f"Cannot connect {spell(self.source[0])} to {spell(self.path)}:"
            feeder, verb = self.source[1], "produces"
        width = max(len(feeder), len(name))
        lines = [
            head,
            f"  {feeder:{width}}  {verb:8} {given}",
            f"  {name:{width}}  {'expects':8} {problem.expects}",
            problem.hint,
        ]
        return GlassfoldError("\n".join(lines).rstrip())


class _NotBuilt(GlassfoldError, AttributeError):
    """An AttributeError too, so that `hasattr` still answers."""


@final
@dataclass(frozen=True, eq=False, repr=False)
class Architecture:
    """A network without its weights or its input type. `init` supplies both."""

    name: str
    build: Callable[[Type, Site], "Network"]
    state: "Type | None" = None  # what it carries from step to step, if it is a cell
    layers: "tuple[Term, ...] | None" = None  # if it is a chain
    lanes: "tuple[Term, ...] | None" = None  # if it is a parallel composition

    def init(self, dom: "Type | None" = None, *, seed: int = 0, dtype: Any = None) -> "Network":
        """Check the types from `dom` onward, and draw the weights that do not exist yet.

        `dom` may be left out if the architecture starts with a Network. The weights are float32
        unless `dtype` says otherwise or some that exist are float64.
        """
        if dom is None:
            if not (self.layers and isinstance(self.layers[0], Network)):
                raise GlassfoldError("init needs the input's type, such as gf.Array(784).")
            dom = self.layers[0].dom
        random = np.random.default_rng(whole_number("seed", seed, least=0))
        drawn_as = SINGLE if dtype is None else check_float(dtype)
        net = place(self, check_type(dom), Site(random, drawn_as))
        return net.astype(widest(net) if dtype is None else dtype)

    def __call__(self, *wires: Any) -> Any:
        """Apply this layer to wires, inside `gf.graph`."""
        from glassfold.core.wiring import are_wires, record

        if not are_wires(wires):
            raise GlassfoldError(
                f"{self.name} is an architecture and cannot run yet: call .init(input_type) "
                "first. Inside gf.graph it takes wires."
            )
        return record(self, wires)

    def __rshift__(self, other: Term) -> "Architecture":
        from glassfold.core.composition import in_series

        return in_series(self, other)

    def __matmul__(self, other: Term) -> "Architecture":
        from glassfold.core.composition import side_by_side

        return side_by_side(self, other)

    def __lshift__(self, loss: object) -> "Loss":
        raise GlassfoldError("A loss is pulled back through a network: call .init first.")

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

    def __deepcopy__(self, _: Any) -> Self:
        return self


class Network(eqx.Module):
    """A typed term with its weights inside: an immutable pytree whose leaves are all trainable.

    `net(x)` runs one example, `net << loss` pulls a loss back to the input, `net[i]` is a layer
    of a chain, and `net["name"]` is the outermost part with that name.
    """

    kind: ClassVar[str]

    if TYPE_CHECKING:

        @property
        def dom(self) -> Type: ...

        @property
        def cod(self) -> Type: ...

    @property
    def parts(self) -> Mapping[Key, "Network"]:
        """The direct subterms, by position or by name. A primitive has none."""
        return {}

    def with_parts(self, *parts: "Network") -> Self:
        """The same node around other subterms, given in the order of `parts`."""
        return self

    @property
    def layers(self) -> tuple["Network", ...]:
        """The links of a chain. Any other network is a chain of one."""
        return (self,)

    @property
    def label(self) -> str:
        return self.kind

    @property
    def weight_count(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self))

    @property
    def transition(self) -> Any:
        """The k × (n+1) matrix of this network's one dense layer, with the biases last."""
        from glassfold.core.primitives.weighted import sole_dense

        return sole_dense(self).matrix()

    @property
    def mask(self) -> Any:
        """Which entries of `transition` training may change."""
        from glassfold.core.primitives.weighted import sole_dense

        return sole_dense(self).mutable_entries()

    def astype(self, dtype: Any) -> "Network":
        """The same network in float32 or float64."""
        from glassfold.core.primitives.weighted import converted

        return converted(self, check_float(dtype))

    def init(self, dom: "Type | None" = None, *, seed: int = 0, dtype: Any = None) -> "Network":
        """Check that the network takes `dom`. It keeps its weights."""
        from glassfold.core.composition import in_series

        return in_series(self).init(self.dom if dom is None else dom, seed=seed, dtype=dtype)

    def __call__(self, *x: Any) -> Any:
        """State transformation: the output for one example. Several arguments form a tuple."""
        from glassfold.core.running import run_one
        from glassfold.core.wiring import are_wires, record

        return record(self, x) if are_wires(x) else run_one(self, x[0] if len(x) == 1 else x)

    def batch(self, xs: Value, *, batch_size: int = 256) -> Value:
        """The outputs for a list of examples, for stacked examples, or for `gf.Padded` ones."""
        from glassfold.core.running import run_many

        return run_many(self, xs, whole_number("batch_size", batch_size))

    @overload
    def __rshift__(self, other: "Network") -> "Network": ...
    @overload
    def __rshift__(self, other: Architecture) -> Architecture: ...
    def __rshift__(self, other: Term) -> Term:
        from glassfold.core.composition import in_series, settled

        return settled(in_series(self, other), self.dom, other)

    @overload
    def __matmul__(self, other: "Network") -> "Network": ...
    @overload
    def __matmul__(self, other: Architecture) -> Architecture: ...
    def __matmul__(self, other: Term) -> Term:
        from glassfold.core.composition import lanes_of, settled, side_by_side

        both = side_by_side(self, other)
        doms = tuple(lane.dom for lane in lanes_of(both) if isinstance(lane, Network))
        return settled(both, doms, other)

    def __lshift__(self, loss: Any) -> "Loss":
        """Loss transformation: `(net << loss)(x) == loss(net(x))`."""
        from glassfold.core.losses import pull_loss

        return pull_loss(self, loss)

    def __getitem__(self, key: int | slice | str) -> "Network":
        from glassfold.core.composition import segment

        if isinstance(key, str):
            return _part_named(self, key)
        return segment(self, key) if isinstance(key, slice) else self.layers[key]

    def __iter__(self) -> Iterator["Network"]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)

    def __bool__(self) -> bool:
        return True

    def __eq__(self, other: object) -> bool:  # type: ignore[override, unused-ignore]
        if not isinstance(other, Network) or is_traced((self, other)):
            return self is other
        shapes: list[Any] = [jax.tree.structure(net) for net in (self, other)]
        mine, theirs = jax.tree.leaves(self), jax.tree.leaves(other)
        return bool(shapes[0] == shapes[1]) and all(map(np.array_equal, mine, theirs))

    def __hash__(self) -> int:
        return hash(jax.tree.structure(self))

    def __setstate__(self, state: Mapping[str, object]) -> None:
        restore_fields(self, state)

    def __repr__(self) -> str:
        precision = ", float64" if widest(self) == DOUBLE else ""
        return f"<Network {self.label}: {self.dom} -> {self.cod}{precision}>"

    def __str__(self) -> str:
        from glassfold.drawing.text import outline

        return outline(self)

    def _repr_svg_(self) -> str:
        from glassfold.drawing.diagram import draw

        return draw(self).svg


def restore_fields(record: Any, pickled: Mapping[str, object]) -> None:
    """A field that was added after the pickle was written takes its default."""
    defaults = {each.name: each.default for each in fields(record) if each.default is not MISSING}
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


def place(term: Term, dom: Type, site: Site) -> Network:
    """The term as a network on `dom`, or an error that names the site."""
    try:
        if isinstance(term, Architecture):
            return term.build(dom, site)
        if term.dom != dom:
            raise Mismatch(term.dom, _bridge(dom, term.dom))
        return term
    except Mismatch as problem:
        raise site.refusal(label_of(term), dom, problem) from None


def _bridge(given: Type, wanted: Type) -> str:
    if not isinstance(wanted, Array):
        return ""
    if isinstance(given, Array) and wanted.shape == (given.size,):
        return flattening(given)
    return remedy(given)


def _part_named(net: Network, name: str) -> Network:
    level: Sequence[Network] = [net]
    seen: dict[str, None] = {}
    while level:
        inside = [(key, part) for node in level for key, part in node.parts.items()]
        found = [part for key, part in inside if key == name]
        if len(found) > 1:
            raise GlassfoldError(f"Several parts are named {name!r}. Pick a layer first: net[0].")
        if found:
            return found[0]
        seen |= dict.fromkeys(key for key, _ in inside if isinstance(key, str))
        level = [part for _, part in inside]
    raise unknown("part named", name, seen)
