"""The recursion schemes that Olah (2015) matched with network shapes.

A cell maps `(state, input)` to `(state, output)`. A scheme's input may be paired with a context
that every step reads, as in `(sequence, context)`. Its cell or layer then gets `(input, context)`
in place of the input.
"""

from collections.abc import Callable
from typing import Any

from glassfold.core.combinators import Map, Named, Scan, TreeFold, Unfold
from glassfold.core.primitives.affine import Zeros
from glassfold.core.primitives.routing import Root
from glassfold.core.term import Architecture, BuildSite, Network, Term, check_term, label_of, place
from glassfold.core.types import (
    Array,
    Mismatch,
    Seq,
    Tree,
    Type,
    check_type,
    split_context,
    with_context,
)
from glassfold.core.wiring import Wires, graph, record, trace
from glassfold.errors import GlassfoldError, whole_number
from glassfold.layers.shapes import concat, zip_


def map_(each: Term) -> Architecture:
    """Apply `each` at every step of a sequence, or every node of a tree, with the same weights.

    Args:
        each: The layer or network for one item. If the input is a pair `(sequence, context)` or
            `(tree, context)`, it gets `(item, context)` at every place.

    Returns:
        An architecture from `Seq(a)` to `Seq(b)`, or from `Tree(a)` to `Tree(b)`, where `each`
        takes `a` to `b`.

    Example:
        >>> net = gf.map(gf.layer([[2.0, 1.0]])).init(gf.Seq(gf.Array(1)))  # 2x + 1
        >>> net([[1.0], [2.0], [3.0]]).tolist()
        [[3.0], [5.0], [7.0]]
    """
    check_term(each)

    def build(dom: Type, site: BuildSite) -> Network:
        container, context = _container(dom, Seq, Tree)
        return Map(place(each, with_context(container.item, context), site.at("each")), dom)

    return Architecture("map", build)


def scan(cell: Term, *, reverse: bool = False) -> Architecture:
    """Run a cell along a sequence from a given state, and give its final state and its outputs.

    `fold` and `map_accum` are scans that start from zeros. Use `scan` to continue a stream.

    Args:
        cell: One step, from `(state, input)` to `(state, output)`, such as `gf.lstm(16)`.
        reverse: Whether to read the sequence from its end. The outputs keep the order of the
            inputs.

    Returns:
        An architecture from `(state, Seq(input))` to `(state, Seq(output))`. If a context comes
        third in its input, the cell gets `(input, context)` in place of each input.

    Example:
        >>> add = gf.graph(lambda total, x: (total + x, total))
        >>> net = gf.scan(add).init((gf.Array(), gf.Seq(gf.Array())))
        >>> last, outputs = net(10.0, [1.0, 2.0, 3.0])
        >>> float(last), outputs.tolist()
        (16.0, [10.0, 11.0, 13.0])
    """
    check_term(cell)

    def build(dom: Any, site: BuildSite) -> Network:
        if not (isinstance(dom, tuple) and len(dom) in (2, 3) and isinstance(dom[1], Seq)):
            raise Mismatch("(state, Seq) or (state, Seq, context)")
        state, sequence, *context = dom
        built = place(cell, (state, with_context(sequence.item, tuple(context))), site.at("cell"))
        return site.checked(lambda: Scan(built, bool(reverse), dom))

    return Architecture("scan", build)


def fold(
    cell: Term, *, reverse: bool = False, state: "Type | None" = None, whole_state: bool = False
) -> Architecture:
    """Run a cell along a sequence, and give its last state. This is the encoding RNN.

    The state starts at zeros.

    Args:
        cell: One step, from `(state, input)` to `(state, output)`, such as `gf.lstm(16)`.
        reverse: Whether to read the sequence from its end.
        state: The state's type, for a cell that does not declare it.
        whole_state: Whether to give all of a state that is a tuple, such as an LSTM's `(h, c)`. By
            default only its first part is given.

    Returns:
        An architecture from a sequence, or a pair `(sequence, context)`, to the last state.

    Example:
        >>> steps = gf.Seq(gf.Array(4))
        >>> gf.fold(gf.lstm(16)).init(steps).cod
        Array(16)
        >>> gf.fold(gf.lstm(16), whole_state=True).init(steps).cod
        (Array(16), Array(16))
    """
    run = _from_zeros(cell, reverse, state)
    return _scheme("fold", Seq, lambda given: _shown(run(given)[0], whole_state))


def map_accum(cell: Term, *, reverse: bool = False, state: "Type | None" = None) -> Architecture:
    """Run a cell along a sequence, and give its output at each step. This is the general RNN.

    The state starts at zeros.

    Args:
        cell: One step, from `(state, input)` to `(state, output)`, such as `gf.gru(16)`.
        reverse: Whether to read the sequence from its end. The outputs keep the order of the
            inputs.
        state: The state's type, for a cell that does not declare it.

    Returns:
        An architecture from a sequence, or a pair `(sequence, context)`, to a sequence with an
        output for each step.

    Example:
        >>> add = gf.graph(lambda total, x: (total + x, total + x), state=gf.Array())
        >>> gf.map_accum(add).init(gf.Seq(gf.Array()))([1.0, 2.0, 3.0]).tolist()
        [1.0, 3.0, 6.0]
    """
    run = _from_zeros(cell, reverse, state)
    return _scheme("map_accum", Seq, lambda given: run(given)[1])


def bidirectional(left: Term, right: Term) -> Architecture:
    """Run one cell forward and one backward along a sequence, and join their outputs.

    So each output sees the whole sequence, as in Schuster and Paliwal, 1997.

    Args:
        left: The cell that reads the sequence from its start.
        right: The cell that reads it from its end. It has weights of its own, even if it is the
            same architecture as `left`.

    Returns:
        An architecture from a sequence to one of the same length. Each step holds the output of
        `left` and then that of `right`: as one vector, or else as a pair.

    Example:
        >>> net = gf.bidirectional(gf.gru(8), gf.gru(4)).init(gf.Seq(gf.Array(3)))
        >>> net.cod
        Seq(Array(12))
    """
    forward, backward = map_accum(left), map_accum(right, reverse=True)
    join = map_(concat)

    def both_ways(given: Wires) -> Wires:
        pairs = zip_(forward(given), backward(given))
        are_vectors = all(isinstance(y, Array) and len(y.shape) == 1 for y in pairs.type.item)
        return join(pairs) if are_vectors else pairs

    return _scheme("bidirectional", Seq, both_ways)


def unfold(
    cell: Term, steps: int, *, context: bool = False, final_state: bool = False
) -> Architecture:
    """Generate a sequence of `steps` outputs from a seed. This is the generating RNN.

    Args:
        cell: Any step `seed → (seed, output)`. A recurrent cell will do too: it is fed its own last
            output, and the seed is `(state, first input)`, or only the input to start from zeros.
        steps: How many outputs to make.
        context: Whether the input is `(seed, context)`. Every step then gets the same context.
        final_state: Whether the output is `(last seed, outputs)`, so that a later call can go on
            from there.

    Returns:
        An architecture from the seed to the sequence of outputs.

    Example:
        >>> double = gf.graph(lambda x: (2 * x, x))
        >>> gf.unfold(double, steps=4).init(gf.Array())(1.0).tolist()
        [1.0, 2.0, 4.0, 8.0]
    """
    steps, state = whole_number("steps", steps), _declared_state(check_term(cell))

    def feedback(given: Any) -> Wires:
        (old, last), extra = (given[0], given[1:]) if context else (given, ())
        new, output = cell(old, with_context(last, extra))
        return (new, output), output

    def build(dom: Type, site: BuildSite) -> Network:
        step = place(cell if state is None else graph(feedback), dom, site.at("step"))
        return site.checked(lambda: Unfold(step, steps, bool(context)))

    generate = Architecture("unfold", build)

    def generated(given: Any) -> Wires:
        if context and not (isinstance(given, tuple) and len(given) == 2):
            raise Mismatch("(seed, context)")
        seed, extra = (given[0], given[1:]) if context else (given, ())
        if state is not None and not (isinstance(seed, tuple) and len(seed) == 2):
            seed = _zeros(state), seed
        last, outputs = generate(with_context(seed, extra))
        return (last, outputs) if final_state else outputs

    return _scheme("unfold", None, generated)


def tree_fold(
    leaf: Term, node: Term, *, every_node: bool = False, whole_state: bool = False
) -> Architecture:
    """Fold a tree from its leaves up: `leaf` makes an item a state, and `node` joins two states.

    If the input is a pair `(tree, context)`, `leaf` and `node` both get the context after their
    other inputs.

    Args:
        leaf: The layer or network from a leaf's item to a state. The items at inner nodes are not
            read.
        node: The layer or network from the children's states, `(left, right)`, to their parent's.
        every_node: Whether to give the tree of all states.
        whole_state: Whether to give all of a state that is a tuple, such as a Tree-LSTM's `(h, c)`.
            By default only its first part is given.

    Returns:
        An architecture from a tree to its root's state, or with `every_node` to a tree of states.

    Example:
        >>> subtract = gf.graph(lambda left, right: left - right)
        >>> net = gf.tree_fold(gf.identity(), subtract).init(gf.Tree(gf.Array()))
        >>> float(net(gf.tree([9.0, [4.0, 1.0]])))  # 9 − (4 − 1)
        6.0
    """
    check_term(leaf), check_term(node)

    def build(dom: Type, site: BuildSite) -> Network:
        tree, context = split_context(dom)
        start = place(leaf, with_context(tree.item, context), site.at("leaf"))
        combine = place(node, (start.cod, start.cod, *context), site.at("node"))
        return site.checked(lambda: TreeFold(start, combine, dom))

    upward = Architecture("tree_fold", build)
    show = map_(graph(lambda state: state[0]))

    def folded(given: Wires) -> Wires:
        states = upward(given)
        if not every_node:
            return _shown(root(states), whole_state)
        return show(states) if isinstance(states.type.item, tuple) and not whole_state else states

    return _scheme("tree_fold", Tree, folded)


root = Architecture("root", lambda dom, _: Root(dom))


def _scheme(name: str, over: type | None, wiring: Callable[[Any], Wires]) -> Architecture:
    def build(dom: Type, site: BuildSite) -> Network:
        if over is not None:
            _container(dom, over)
        return Named(name, trace(wiring, dom, site.at(name)))

    return Architecture(name, build)


def _container(dom: Type, *kinds: type) -> tuple[Any, tuple[Type, ...]]:
    container, context = split_context(dom)
    if not isinstance(container, kinds):
        has_steps = isinstance(dom, Array) and len(dom.shape) > 1 and Seq in kinds
        hint = "To read its first axis as time, put gf.as_sequence() first." if has_steps else ""
        raise Mismatch(" or ".join(f"a {kind.__name__}" for kind in kinds), hint)
    return container, context


def _declared_state(cell: Term) -> "Type | None":
    if isinstance(cell, Architecture):
        return cell.state
    dom, cod = cell.dom, cell.cod
    are_pairs = isinstance(dom, tuple) and isinstance(cod, tuple) and len(dom) == len(cod) == 2
    return dom[0] if are_pairs and dom[0] == cod[0] else None  # type: ignore[index]


def _from_zeros(
    cell: Term, reverse: bool, state: "Type | None"
) -> Callable[[Wires], tuple[Wires, Wires]]:
    scan_ = scan(cell, reverse=reverse)
    start = _declared_state(cell) if state is None else check_type(state)
    if start is None:
        raise GlassfoldError(
            f"{label_of(cell)} is not a cell: it does not say what state it carries. Use gf.rnn, "
            "gf.lstm or gf.gru, or give state=gf.Array(n) here or to gf.graph."
        )

    def run(given: Wires) -> tuple[Wires, Wires]:
        sequence, context = split_context(given)
        return scan_(_zeros(start), sequence, *context)

    return run


def _zeros(state: Type) -> Wires:
    return record(Zeros((), state), ((),))


def _shown(state: Wires, whole: bool) -> Wires:
    return state[0] if isinstance(state, tuple) and state and not whole else state
