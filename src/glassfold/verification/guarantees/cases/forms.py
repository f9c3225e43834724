"""Linear forms in a network's values, and how one is rewritten in terms of earlier values."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple, final

import numpy as np

from glassfold.flat_graph.builder import GraphBuilder
from glassfold.flat_graph.operations import AffineOp, GatherOp, MaxOp, SoftmaxOp
from glassfold.flat_graph.relaxations.axes import Axis
from glassfold.flat_graph.relaxations.log_softmax import log_error
from glassfold.flat_graph.rounding_errors import local_error
from glassfold.ndarrays import Floats
from glassfold.verification.guarantees.bounds.encoded import EncodedNet
from glassfold.verification.guarantees.cases.numbering import NumberedNet, exact_scalings

# The log-sum-exp of the values with these numbers. Of one value, that is the value itself.
Atom = tuple[int, ...]
_MOST_TERMS = 4  # of a sum that is written out
_ROUNDING = 1e-14  # of the arithmetic on forms, as a share of their terms


class Form(NamedTuple):
    """A sum of atoms times coefficients, plus a constant, give or take `error`."""

    terms: tuple[tuple[Atom, float], ...] = ()
    constant: float = 0.0
    error: float = 0.0

    @staticmethod
    def of(*numbers: int) -> "Form":
        return Form(((numbers, 1.0),))

    def plus(self, factor: float, other: "Form") -> "Form":
        """Return this form plus `factor` times the other."""
        terms = defaultdict(float, self.terms)
        for atom, coefficient in other.terms:
            terms[atom] += factor * coefficient
        kept = tuple(sorted(term for term in terms.items() if term[1]))
        constant = self.constant + factor * other.constant
        return Form(kept, constant, self.error + abs(factor) * other.error)

    def replacing(self, atom: Atom, by: "Form") -> "Form":
        coefficient = dict(self.terms)[atom]
        return self.plus(-coefficient, Form.of(*atom)).plus(coefficient, by)


class Split(NamedTuple):
    """A form as the greatest or the least of some cases. If it `is_smooth`, it is their
    log-sum-exp, which goes past the greatest or the least by at most `excess`."""

    cases: list[Form]
    is_greatest: bool
    excess: float = 0.0

    @property
    def is_smooth(self) -> bool:
        return self.excess > 0


@final
class Forms:
    """The forms in one network's values. Those that are `shared` with another network are where
    the two cancel, so rewriting aims for them."""

    def __init__(self, net: NumberedNet, shared: frozenset[Atom]) -> None:
        self.net, self.shared = net, shared
        self._is_worth_expanding, leads_on = list[bool](), list[bool]()
        for node, numbers in zip(net.graph.nodes, net.numbers, strict=True):
            is_log = isinstance(node, SoftmaxOp) and node.is_log
            is_linear = isinstance(node, AffineOp | GatherOp)
            is_worth = is_log or (is_linear and any(leads_on[s] for s in node.sources))
            self._is_worth_expanding.append(is_worth)
            is_shared = not shared.isdisjoint(zip(numbers.tolist(), strict=True))
            leads_on.append(is_worth or is_shared or isinstance(node, MaxOp))

    @property
    def outputs(self) -> list[int]:
        return self.net.numbers[-1].tolist()

    def log_odds(self, label: int) -> Form:
        """Return a class's logit less the log-sum-exp of the others, or else the only output."""
        others = [number for i, number in enumerate(self.outputs) if i != label]
        own = Form.of(self.outputs[label])
        return own.plus(-1, Form.of(*others)) if others else own

    def simplified(self, form: Form, kept: Collection[Atom] = ()) -> tuple[Form, Split | None]:
        """Write out sums, the latest first, up to a maximum. Return the form and its split there.
        The atoms that are `kept` stay as they are."""
        while True:
            atoms = sorted((a for a, _ in form.terms if a not in kept), key=self.position)
            for atom in reversed(atoms):
                if len(atom) > 1 or atom[0] in self.net.contenders:
                    return form, self._split(form, atom)
                if (expansion := self._expansion(*atom)) is not None:
                    form = form.replacing(atom, expansion)
                    break
            else:
                return form, None

    def position(self, atom: Atom) -> tuple[int, int]:
        return max(self.net.places[number][0] for number in atom), len(atom)

    def _split(self, form: Form, atom: Atom) -> Split:
        operands, coefficient = (
            atom if atom[1:] else self.net.contenders[atom[0]],
            dict(form.terms)[atom],
        )
        cases = [form.replacing(atom, Form.of(number)) for number in operands]
        return Split(cases, coefficient > 0, abs(coefficient) * math.log(len(atom)))

    def _expansion(self, number: int) -> Form | None:
        net, (low, high) = self.net, self.net.interval(number)
        if low == high:
            return Form((), low)
        i, entry = net.places[number]
        if not self._is_worth_expanding[i]:
            return None
        node, rounding = net.graph.nodes[i], net.graph.rounding
        xs = [net.boxes[source] for source in node.sources]
        if isinstance(node, SoftmaxOp):
            if node.span < node.size:
                return None
            operands = net.numbers[node.sources[0]].tolist()
            error = float(np.max(log_error(Axis(1), xs[0], rounding)))
            return Form.of(operands[entry]).plus(-1, Form.of(*operands))._replace(error=error)
        assert isinstance(node, AffineOp)
        weights = node.maps.exact.transposed(1.0 * (np.arange(node.size) == entry))
        if len(read := np.flatnonzero(weights)) * len(node.sources) > _MOST_TERMS:
            return None
        error = 0.0 if exact_scalings(node)[entry] else local_error(node, xs, rounding)[0, entry]
        form = Form((), float(node.bias[entry]), float(error))
        for source in node.sources:
            for at in read:
                form = form.plus(float(weights[at]), Form.of(int(net.numbers[source][at])))
        return form

    def terms_on(self, form: Form, starts: Mapping[int, Floats]) -> dict[Atom, Floats]:
        """Return the least and the greatest value of each atom, in each cell of a grid."""

        def ends(number: int) -> Floats:
            if (table := self.net.tables.get(number)) and starts:
                return np.array([table.on(starts)] * 2)
            return np.reshape(self.net.interval(number), [2] + [1] * len(starts))

        each = ((atom, np.broadcast_arrays(*map(ends, atom))) for atom, _ in form.terms)
        return {atom: np.logaddexp.reduce(operands) for atom, operands in each}

    def is_tabulated(self, form: Form) -> bool:
        return all(len(atom) == 1 and atom[0] in self.net.tables for atom, _ in form.terms)

    def network_of(self, form: Form) -> EncodedNet:
        """Return the part of the network that computes a form in single values."""
        network, graph = self.net.network, self.net.graph
        builder = GraphBuilder(graph.inputs, graph.dtype)
        ids = builder.copy_graph(graph, builder.inputs)
        read = [ids[node][entry] for (n,), _ in form.terms for node, entry in [self.net.places[n]]]
        weights = np.array([[coefficient for _, coefficient in form.terms]])
        part = builder.graph(builder.dense(np.array(read), weights, np.array([form.constant])))
        return network._replace(
            graph=part,
            run=lambda x: part.predict(network.encode(x).astype(part.dtype)).astype(float),
        )


def greatest(form: Form, ends: Mapping[Atom, Floats]) -> Floats:
    """Bound a form from above, given the least and the greatest value of each atom."""
    terms = [c * ends[atom][int(c > 0)] for atom, c in form.terms]
    terms += [np.float64(form.constant)] * bool(form.constant)
    slack = _ROUNDING * sum(map(abs, terms)) if terms[1:] or form.error else 0.0
    return np.asarray(sum(terms) + form.error + slack)


def joint_grid(tables: Iterable[Mapping[int, Floats]]) -> dict[int, Floats]:
    """Return the coarsest grid that is as fine as each of some grids."""
    starts = defaultdict[int, Floats](lambda: np.zeros(0))
    for grid in tables:
        for variable, its_starts in grid.items():
            starts[variable] = np.union1d(starts[variable], its_starts)
    return dict(sorted(starts.items()))
