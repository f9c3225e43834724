"""Interprets a flat graph as SQL.

Each entry of a node is a weighted sum of terms, so the linear nodes only change weights. Any other
node makes new terms. Nothing here knows how a model was built, so claims, calibration and imported
preprocessing need no rules of their own.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, final

import numpy as np
from scipy import sparse

from glassfold.core.precision import SINGLE
from glassfold.errors import GlassfoldError
from glassfold.flat_graph.forests.operation import ForestOp
from glassfold.flat_graph.graph import FlatGraph
from glassfold.flat_graph.linear_maps import Diagonal, IdentityMap, LinearMap
from glassfold.flat_graph.lookup import LookupOp
from glassfold.flat_graph.operations import (
    ActivationOp,
    AffineOp,
    ConstantOp,
    GatherOp,
    MaxOp,
    Operation,
    ProductOp,
    SoftmaxOp,
)
from glassfold.limits import SQL_LEAVES, check_limit
from glassfold.ndarrays import Floats
from glassfold.tasks.table.sql.query import Query, case, joined
from glassfold.tasks.table.sql.terms import Computed, Embedded, Pair, Ramp, Sum, Terms
from glassfold.tasks.table.sql.trees import SqlForest

_ENTRIES_AT_ONCE, _MOST_IN_A_CURVE = 2**20, 16
# PostgreSQL raises an error for a result that underflows or overflows.
_LEAST_EXPONENT, _MOST_EXPONENT, _LEAST_FACTOR = -200, 200, 2.0**-300
_ADVICE = "Train one with --net additive or --net forest, or export this one with --mlflow."


class _Node(NamedTuple):
    """A node's entries, as sums."""

    constants: Floats
    weights: Any  # a sparse matrix of entries × terms

    @staticmethod
    def of(sums: Sequence[Sum]) -> "_Node":
        constants, terms, weights = zip(*sums, strict=True)
        parts = np.concatenate(weights), np.concatenate(terms), np.cumsum([0, *map(len, terms)])
        shape = len(sums), parts[1].max(initial=0) + 1
        return _Node(np.array(constants), sparse.csr_array(parts, shape=shape))

    def sums(self) -> list[Sum]:
        matrix = self.weights.sorted_indices()
        matrix.eliminate_zeros()
        terms, weights = (np.split(a, matrix.indptr[1:-1]) for a in (matrix.indices, matrix.data))
        return [*map(Sum, self.constants.tolist(), terms, weights)]


def write_graph(query: Query, graph: FlatGraph, inputs: Sequence[str]) -> list[str]:
    """Return a name for each of a graph's outputs, given one for each of its inputs."""
    writer = _Writer(query, graph, inputs)
    nodes = [_Node.of([writer.computed(name) for name in inputs])]
    for node in graph.nodes[1:]:
        nodes.append(writer.run(node, [nodes[source] for source in node.sources]))
    return [*map(writer.named, nodes[-1].sums())]


def exp(query: Query, x: str) -> str:
    """Give the exponential of a name that is not large."""
    return case([(f"{x} < {_LEAST_EXPONENT}", query.number(0))], f"exp({x})")


def softmax(query: Query, xs: Sequence[str], is_log: bool = False) -> list[str]:
    top = query.let(query.greatest(xs))
    gaps = [query.let(f"{x} - {top}") for x in xs]
    total = query.let(joined("+", [exp(query, gap) for gap in gaps]))
    return [f"({gap} - ln({total}))" if is_log else f"{exp(query, gap)} / {total}" for gap in gaps]


@final
class _Writer:
    def __init__(self, query: Query, graph: FlatGraph, inputs: Sequence[str]) -> None:
        self.query, self.graph, self.terms = query, graph, Terms(query)
        self._inputs, self._computed = set(inputs), dict[str, Sum]()

    def computed(self, sql: str) -> Sum:
        if sql not in self._computed:
            self._computed[sql] = self.terms.add(Computed(sql))
        return self._computed[sql]

    def named(self, total: Sum) -> str:
        return self.query.let(self.terms.write(self._guarded(total)))

    def _guarded(self, total: Sum, is_factor: bool = False) -> Sum:
        """Take a float64 input as 0 where it is multiplied, if that product could underflow."""
        if self.graph.dtype == SINGLE:
            return total
        terms = total.terms.copy()
        for at in np.flatnonzero((total.weights != 1) | is_factor):
            if isinstance(term := self.terms.all[terms[at]], Computed) and term.sql in self._inputs:
                is_tiny = f"abs({term.sql}) < {self.query.number(_LEAST_FACTOR)}"
                terms[at] = self.computed(case([(is_tiny, "0")], term.sql)).terms[0]
        return total._replace(terms=terms)

    def run(self, node: Operation, xs: list[_Node]) -> _Node:
        for x in xs:  # there may be more terms by now
            x.weights.resize((len(x.constants), len(self.terms.all)))
        if isinstance(node, AffineOp):
            return self._affine(node, xs)
        if isinstance(node, GatherOp):
            ends = np.cumsum([len(x.constants) for x in xs])
            ids: Any = np.split(np.arange(ends[-1]), ends[:-1])
            constants, weights = zip(*xs, strict=True)
            picked = node.evaluate(ids).astype(int)
            return _Node(np.concatenate(constants)[picked], sparse.vstack(weights, "csr")[picked])
        if isinstance(node, ConstantOp):
            return _Node.of([*map(_constant, node.values)])
        return _Node.of(self._bent(node, *(x.sums() for x in xs)))

    def _affine(self, node: AffineOp, xs: list[_Node]) -> _Node:
        constants, weights = (sum(parts[1:], parts[0]) for parts in zip(*xs, strict=True))
        matrix = _matrix_of(node.maps.exact, len(constants))
        y = _Node(matrix @ constants + node.bias, matrix @ weights)
        if node.size > self.graph.outputs:
            return y
        # A score is named, so that each class's logit does not repeat it.
        return _Node.of([self.computed(self.named(s)) if len(s.terms) > 1 else s for s in y.sums()])

    def _bent(self, node: Operation, xs: list[Sum], others: Sequence[Sum] = ()) -> list[Sum]:
        query = self.query
        match node:
            case LookupOp():
                table, tokens = node.vectors(np.arange(node.count)), map(self.named, xs)
                return [self._embedded(token, values) for token in tokens for values in table.T]
            case ActivationOp():
                if self._is_hidden_layer(xs):
                    raise GlassfoldError(
                        "Only an additive model or a forest can be written as SQL, and this model "
                        f"has a neural network's hidden layers. {_ADVICE}"
                    )
                return [self._activated(node, x) for x in xs]
            case ProductOp():
                return [*map(self._product, xs, others)]
            case MaxOp():
                rivals = node.to_parts(np.arange(len(xs))).T  # type: ignore[arg-type]
                each = (query.greatest([self.named(xs[i]) for i in some]) for some in rivals)
                return [self.computed(query.let(value)) for value in each]
            case SoftmaxOp():
                rivals = node.to_parts(np.arange(len(xs))).T  # type: ignore[arg-type]
                ys = (softmax(query, [self.named(xs[i]) for i in s], node.is_log) for s in rivals)
                return [self.computed(y) for part in zip(*ys, strict=True) for y in part]
            case ForestOp():
                runs = (xs[at : at + node.inputs] for at in range(0, len(xs), node.inputs))
                return [y for run in runs for y in self._forest(node, run)]
        raise GlassfoldError(f"This model has a layer that cannot be written as SQL. {_ADVICE}")

    def _is_hidden_layer(self, xs: list[Sum]) -> bool:
        """Tell whether an activation is neither on the outputs nor in one column's curve."""
        sums = [x for x in xs if len(x.terms) > 1]
        return len(xs) > self.graph.outputs and (
            len(sums) > _MOST_IN_A_CURVE or any(len(self.terms.columns_of(x)) > 1 for x in sums)
        )

    def _embedded(self, token: str, values: Floats) -> Sum:
        return self.terms.add(Embedded(token, values)) if np.ptp(values) else _constant(values[0])

    def _activated(self, node: ActivationOp, x: Sum) -> Sum:
        name = node.function.name
        if not len(x.terms):
            return _constant(node.function(np.array([x.constant]))[0])
        if name == "ramp" and len(x.terms) == 1:
            variable = self.named(Sum(0.0, x.terms, np.ones(1)))
            return self.terms.add(Ramp(variable, float(x.weights[0]), x.constant))
        if name not in _FUNCTIONS:
            raise GlassfoldError(f"This model uses {name}, which SQL does not have. {_ADVICE}")
        y, domain = _FUNCTIONS[name](self.query, self.named(x))
        if domain:  # outside it, `predict` refuses the row
            self.query.refusals.append(f"NOT {domain}")
            y = case([(domain, y)], self.query.number(0))
        return self.computed(self.query.let(y) if node.size <= self.graph.outputs else y)

    def _product(self, first: Sum, second: Sum) -> Sum:
        for x, factor in (first, second), (second, first):
            if not len(factor.terms):
                return Sum(x.constant * factor.constant, x.terms, x.weights * factor.constant)
        if self.terms.is_shape(first) and self.terms.is_shape(second):
            return self.terms.add(Pair(first, second))
        return self.computed(
            " * ".join(self.named(self._guarded(x, True)) for x in (first, second))
        )

    def _forest(self, node: ForestOp, xs: list[Sum]) -> list[Sum]:
        query, forest = self.query, node.forest
        leaves = int(np.count_nonzero(forest.values))
        check_limit("For SQL, the forest", leaves, SQL_LEAVES, "leaf values")
        trees = SqlForest(query, forest, lambda feature: self.named(xs[feature]))
        ys = map(trees.output, range(len(forest.bias)))
        if node.size <= self.graph.outputs:
            ys = map(query.to_float32 if self.graph.dtype == SINGLE else query.let, ys)
        return [*map(self.computed, ys)]


def _constant(value: float) -> Sum:
    return Sum(float(value), np.zeros(0, int), np.zeros(0))


def _matrix_of(linear: LinearMap, size: int) -> Any:
    """Return a linear map's sparse matrix, as outputs × inputs."""
    if isinstance(linear, IdentityMap | Diagonal):
        return sparse.diags_array(linear.apply(np.ones(size)), format="csr")
    step = max(1, _ENTRIES_AT_ONCE // size)
    units = (np.eye(min(step, size - at), size, at) for at in range(0, size, step))
    return sparse.vstack([sparse.csr_array(linear.apply(some)) for some in units]).T.tocsr()


def _sigmoid(query: Query, x: str) -> str:
    less = exp(query, f"-abs({x})")
    return f"{case([(f'{x} < 0', less)], '1')} / (1 + {less})"


def _softplus(query: Query, x: str) -> str:
    less = exp(query, f"-abs({x})")
    return case([(f"{x} < -18", less)], f"{query.greatest([x, '0'])} + ln(1 + {less})")


# For a name: the function's value, and where it is finite, if that is not everywhere.
_FUNCTIONS: dict[str, Callable[[Query, str], tuple[str, str | None]]] = {
    "abs": lambda _, x: (f"abs({x})", None),
    "exp": lambda query, x: (exp(query, x), f"{x} < {_MOST_EXPONENT}"),
    "log": lambda _, x: (f"ln({x})", f"{x} > 0"),
    "ramp": lambda _, x: (case([(f"{x} < 0", "0"), (f"{x} > 1", "1")], x), None),
    "reciprocal": lambda query, x: (f"{query.number(1)} / {x}", f"{x} <> 0"),
    "relu": lambda _, x: (case([(f"{x} < 0", "0")], x), None),
    "sigmoid": lambda query, x: (_sigmoid(query, x), None),
    "softplus": lambda query, x: (_softplus(query, x), None),
    "sqrt": lambda _, x: (f"sqrt({x})", f"{x} >= 0"),
    "square": lambda _, x: (f"{x} * {x}", None),
}
