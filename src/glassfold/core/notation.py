"""Connect operators such as `net(x)`, `f >> g` and `net << loss` to the functions behind them."""

from glassfold.core.combinators import order_named_inputs
from glassfold.core.composition import in_series, segment, side_by_side
from glassfold.core.outline import outline
from glassfold.core.primitives.weighted import convert_weights, precision_of, sole_dense
from glassfold.core.semantics.erosion import pull_loss
from glassfold.core.semantics.running import run_many, run_one
from glassfold.core.term import Architecture, Term, meaning
from glassfold.core.values import Value
from glassfold.core.wiring import are_wires, record
from glassfold.errors import GlassfoldError


def _call(term: Term, arguments: tuple[Value, ...]) -> Value:
    if are_wires(arguments):
        return record(term, arguments)
    if isinstance(term, Architecture):
        raise GlassfoldError(
            f"{term.name} is an architecture and cannot run yet: call .init(input_type) first. "
            "Without that, it can be called only on the symbolic values inside a gf.graph "
            "function."
        )
    return run_one(
        term, order_named_inputs(term, arguments[0] if len(arguments) == 1 else arguments)
    )


meaning.call = _call
meaning.batch = lambda net, xs, most: run_many(net, order_named_inputs(net, xs), most)
meaning.in_series = in_series
meaning.side_by_side = side_by_side
meaning.segment = segment
meaning.pull_loss = pull_loss
meaning.astype = convert_weights
meaning.precision = precision_of
meaning.transition = lambda net: sole_dense(net).matrix()
meaning.mask = lambda net: sole_dense(net).mutable_entries()
meaning.outline = outline
