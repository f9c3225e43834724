"""The forward pass: runs a network on one example or on a batch."""

from operator import itemgetter

import numpy as np

from glassfold.core.batches.packing import Store, pack, size
from glassfold.core.batches.padding import NO_LIMITS, BatchLimits, chunks, example, stacked, take
from glassfold.core.combinators import Graph
from glassfold.core.forking import served_after_fork
from glassfold.core.precision import SINGLE, Float, computing_in, to_caller, widest, x64_is_on
from glassfold.core.primitives.families import Primitive, Rows
from glassfold.core.primitives.weighted import Conv, Dense, precision_of
from glassfold.core.pytrees import is_traced
from glassfold.core.recursion import cache_per_network, nodes
from glassfold.core.semantics import direct
from glassfold.core.semantics.compiling import Flat, flat_of, program, sealed
from glassfold.core.semantics.large import batch_limits, is_run_in_steps, stages
from glassfold.core.semantics.tuning import dense_on_few_rows, tune_network
from glassfold.core.semantics.walk import Scope, route, walk
from glassfold.core.semantics.xla_options import for_convolutions
from glassfold.core.term import Network
from glassfold.core.types import Type, atoms, has_fixed_size
from glassfold.core.values import Value
from glassfold.deferred import jax

_MANY_WEIGHTS = 2**17  # of a dense layer, from which copying them is a large part of its time


def forward_rule(node: Primitive, x: Value, scope: Scope) -> Value:
    return node.apply(x, scope.rows)


def _apply_sealed(node: Primitive, x: Value, scope: Scope) -> Value:
    """Apply a primitive without fusing it with its neighbours, so it rounds as proofs assume."""
    if isinstance(node, Dense) and node.weight.size >= _MANY_WEIGHTS:
        return sealed(dense_on_few_rows(node, x, scope.rows))
    y = forward_rule(node, x, scope)
    return sealed(y) if node.rounds else y


def forward(net: Network, x: Value, count: int, dtype: Float) -> Value:
    for _, stage in stages(net) or [((), net)]:
        if isinstance(stage, Graph) and is_run_in_steps(stage):
            x = route(stage, x, lambda box, given, _: forward(box, given, count, dtype))
        else:
            x = (_convolving if _convolves(stage) else _plain)(flat_of(stage), x, count, dtype)
    return x


def _forward(net: Flat, x: Value, count: int, dtype: Float) -> Value:
    return walk(tune_network(net.whole()), sealed(x), Scope(_apply_sealed, Rows(count, dtype)))


_plain = program("count", "dtype")(_forward)
_convolving = program("count", "dtype", tune=lambda **_: for_convolutions())(_forward)


@cache_per_network
def _convolves(net: Network) -> bool:
    return any(isinstance(node, Conv) and node.groups == 1 for _, node in nodes(net))


@cache_per_network
def _weight_precision(net: Network) -> Float | None:
    return precision_of(net) if net.weight_count else None


def dtype_for(net: Network, x: Value) -> Float:
    """Return the dtype to compute in: that of the weights, or of `x` if there are no weights."""
    if (dtype := _weight_precision(net)) is not None:
        return dtype
    return widest(x) if x64_is_on() or not is_traced(x) else SINGLE


def to_row(type_: Type, x: Value, dtype: Float, exact: bool, at: BatchLimits = NO_LIMITS) -> Value:
    """Make a batch of the one example `x`, padded to a standard length unless `exact` is true."""
    store = pack(type_, [x], dtype)
    if exact:
        return take(store, np.zeros(1, np.int32))
    return next(chunks(store, 1, 1, at))[2]


def from_row(y: Value) -> Value:
    # Cutting the padding off on the host saves a compilation for each length.
    return to_caller(example(y if is_traced(y) else jax.device_get(y), 0))


def runs_directly(net: Network, x: Value, count: int, dtype: Float) -> bool:
    """Return whether `count` rows are so little work that NumPy is quicker than compiling.

    The answer never depends on what ran before.
    """
    if not count or is_traced(x) or dtype != precision_of(net):
        return False
    return direct.work_per_row(net) * count <= direct.MOST_WORK


def run_one(net: Network, x: Value) -> Value:
    dtype = dtype_for(net, x)
    if runs_directly(net, x, 1, dtype):
        return from_row(
            direct.direct_runner(net)(to_row(net.dom, x, dtype, False, batch_limits(net)))
        )
    return _run_one_compiled(net, x, dtype)


@served_after_fork
def _run_one_compiled(net: Network, x: Value, dtype: Float) -> Value:
    with computing_in(dtype, net, x):
        row = to_row(net.dom, x, dtype, is_traced((flat_of(net), x)), batch_limits(net))
        y = forward(net, row, 1, dtype)
    return from_row(y)


def run_many(net: Network, xs: Value, batch_size: int = 256) -> Value:
    """Run a network on many examples. The outputs are stacked, or listed if their sizes vary."""
    dtype = dtype_for(net, xs)
    if runs_directly(net, xs, 1, dtype):
        store = pack(net.dom, xs, dtype)
        if runs_directly(net, store, size(store), dtype):
            return to_caller(direct.direct_runner(net)(store))
    return _run_many_compiled(net, xs, batch_size, dtype)


def run_on_flat_graph(net: Network, xs: Value, batch_size: int = 256) -> Value:
    """Like `run_many`, but in NumPy for any number of examples, as a table's `predict` is. A
    network that cannot run so is compiled."""
    if runs_directly(net, xs, 1, dtype := dtype_for(net, xs)):
        return direct.direct_runner(net)(pack(net.dom, xs, dtype))
    return run_many(net, xs, batch_size)


@served_after_fork
def _run_many_compiled(net: Network, xs: Value, batch_size: int, dtype: Float) -> Value:
    with computing_in(dtype, net, xs):
        store = pack(net.dom, xs, dtype)
        count = len(xs) if isinstance(xs, list) else size(store)
        is_listed = any(isinstance(part, list) for part in atoms(xs))
        if is_traced((flat_of(net), xs)) or not (is_listed or has_fixed_size(net.cod)):
            rows = take(store, np.arange(count, dtype=np.int32))
            ys = stacked(forward(net, rows, count, dtype))
        else:
            ys = _in_chunks(net, store, count, batch_size, dtype)
    return to_caller(ys)


def _in_chunks(net: Network, store: Store, count: int, batch_size: int, dtype: Float) -> Value:
    done = [
        (rows, jax.device_get(forward(net, x, len(filled), dtype)))
        for rows, filled, x in chunks(store, count, batch_size, batch_limits(net))
    ]
    if not has_fixed_size(net.cod):
        outputs = {row: example(ys, i) for rows, ys in done for i, row in enumerate(rows)}
        return [outputs[row] for row in range(count)]
    if not done:
        return pack(net.cod, [], dtype)
    position = np.argsort(np.concatenate([rows for rows, _ in done]))
    real = (jax.tree.map(itemgetter(slice(len(rows))), ys) for rows, ys in done)
    return jax.tree.map(lambda *parts: np.concatenate(parts)[position], *real)
