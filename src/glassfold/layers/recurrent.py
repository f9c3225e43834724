"""Recurrent and recursive cells. Each is built from dense layers, following its equations.

They are from Elman (1990), Hochreiter and Schmidhuber (1997), Cho et al. (2014), and Tai, Socher
and Manning (2015).
"""

from typing import Any

import numpy as np

from glassfold.core.term import Architecture
from glassfold.core.types import Array
from glassfold.core.wiring import Wire, Wires, graph
from glassfold.errors import choose, whole_number
from glassfold.layers.activations import Activation, sigmoid, tanh
from glassfold.layers.dense import dense


def rnn(units: int, activation: Activation = "tanh") -> Architecture:
    """The simplest recurrent cell computes `h' = α(W(x, h) + b)`.

    It is the simple recurrent network of Elman, 1990.

    Args:
        units: The size of the state `h`.
        activation: The function α, as for `gf.activation`.

    Returns:
        A cell from `(h, x)` to `(h', h')`, for a scheme such as `gf.fold` or `gf.map_accum`.

    Example:
        >>> net = gf.fold(gf.rnn(8)).init(gf.Seq(gf.Array(3)))
        >>> net.cod, net.weight_count  # 8 × (3 + 8 + 1)
        (Array(8), 96)
    """
    update = dense(units, activation)

    def rnn(h: Wire, x: Wires) -> tuple[Wire, Wire]:
        h = update(x, h)
        return h, h

    return graph(rnn, state=Array(units))


def lstm(units: int) -> Architecture:
    """The long short-term memory, with state `(h, c)`. The forget gate's bias starts at 1.

    It is the cell of Hochreiter and Schmidhuber, 1997, with the forget gate of Gers et al., 2000.
    One dense layer on `(x, h)` gives `i`, `f`, `g` and `o`, in PyTorch's order:

        c' = σ(f) ⊙ c + σ(i) ⊙ tanh(g)
        h' = σ(o) ⊙ tanh(c')

    Args:
        units: The size of `h`, and of `c`.

    Returns:
        A cell from `((h, c), x)` to `((h', c'), h')`, for a scheme such as `gf.fold` or
        `gf.map_accum`.

    Example:
        >>> net = gf.fold(gf.lstm(8)).init(gf.Seq(gf.Array(3)))
        >>> net.cod, net.weight_count  # 4 × 8 × (3 + 8 + 1)
        (Array(8), 384)
    """
    gates = dense(4 * whole_number("units", units), bias=np.repeat([0.0, 1, 0, 0], units))

    def lstm(state: tuple[Wire, Wire], x: Wires) -> Wires:
        h, c = state
        admit, keep, proposal, emit = gates(x, h).split(4)
        c = sigmoid(keep) * c + sigmoid(admit) * tanh(proposal)
        h = sigmoid(emit) * tanh(c)
        return (h, c), h

    return graph(lstm, state=(Array(units), Array(units)))


def gru(units: int, *, reset: str = "after") -> Architecture:
    """The gated recurrent unit: `h' = z ⊙ h + (1 − z) ⊙ n`.

    The update gate `z` and the reset gate `r` come from one sigmoid layer on `(x, h)`.

    Args:
        units: The size of the state `h`.
        reset: Where the reset gate acts. With it "after" the product, `n = tanh(Wx + r ⊙ Uh)`, as
            in PyTorch. With it "before", `n = tanh(Wx + U(r ⊙ h))`, as in Cho et al., 2014, and
            Bahdanau et al., 2015.

    Returns:
        A cell from `(h, x)` to `(h', h')`, for a scheme such as `gf.fold` or `gf.map_accum`.

    Example:
        >>> net = gf.map_accum(gf.gru(8)).init(gf.Seq(gf.Array(3)))
        >>> net.cod
        Seq(Array(8))
    """
    after = choose("place for the reset gate", reset, {"after": True, "before": False})
    gates = dense(2 * whole_number("units", units), "sigmoid")
    from_input, from_state = dense(units), dense(units, bias=after)

    def gru(h: Wire, x: Wires) -> tuple[Wire, Wire]:
        r, z = gates(x, h).split(2)
        n = tanh(from_input(x) + (r * from_state(h) if after else from_state(r * h)))
        h = z * h + (1 - z) * n
        return h, h

    return graph(gru, state=Array(units))


def recursive(units: int, activation: Activation = "tanh") -> tuple[Architecture, Architecture]:
    """Return the leaf cell and node cell of a plain recursive network, for `gf.tree_fold`.

    Args:
        units: The size of the state at each node.
        activation: The function after both layers, as for `gf.activation`.

    Returns:
        A pair `(leaf, node)` of dense layers: one on a leaf's vector, and one on the two children's
        states, concatenated.

    Example:
        >>> net = gf.tree_fold(*gf.recursive(8)).init(gf.Tree(gf.Array(3)))
        >>> net.cod, net["leaf"].weight_count, net["node"].weight_count
        (Array(8), 32, 136)
    """
    return dense(units, activation), dense(units, activation)


def tree_lstm(units: int) -> tuple[Architecture, Architecture]:
    """Return the leaf cell and node cell of the binary Tree-LSTM, with a forget gate per child.

    It follows Tai, Socher and Manning, 2015. The forget gates' biases start at 1.

    Args:
        units: The size of each part of the state `(h, c)`.

    Returns:
        A pair `(leaf, node)` of architectures, for `gf.tree_fold`. The leaf takes a vector.

    Example:
        >>> leaf, node = gf.tree_lstm(8)
        >>> reader = gf.tree_fold(gf.embedding(4) >> leaf, node, every_node=True)
        >>> reader.init(gf.Tree(gf.Token(50))).cod
        Tree(Array(8))
    """
    leaf_gates = dense(3 * whole_number("units", units))
    node_gates = dense(5 * units, bias=np.repeat([0.0, 1, 1, 0, 0], units))

    def tree_lstm_leaf(x: Wire) -> tuple[Wire, Wire]:
        admit, proposal, emit = leaf_gates(x).split(3)
        c = sigmoid(admit) * tanh(proposal)
        return sigmoid(emit) * tanh(c), c

    def tree_lstm_node(*given: Any) -> tuple[Wire, Wire]:
        (left_h, left_c), (right_h, right_c), *context = given
        admit, left, right, proposal, emit = node_gates(left_h, right_h, *context).split(5)
        c = sigmoid(left) * left_c + sigmoid(right) * right_c + sigmoid(admit) * tanh(proposal)
        return sigmoid(emit) * tanh(c), c

    return graph(tree_lstm_leaf), graph(tree_lstm_node)
