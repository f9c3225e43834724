"""Recurrent and recursive cells. Each is its equations, wired from dense layers."""

from typing import Any

import numpy as np

from glassfold.core.term import Architecture
from glassfold.core.types import Array
from glassfold.core.wiring import graph
from glassfold.errors import choose, whole_number
from glassfold.layers.activations import Activation, sigmoid, tanh
from glassfold.layers.dense import dense


def rnn(units: int, activation: Activation = "tanh") -> Architecture:
    """Elman's cell: `h' = α(W(x, h) + b)`."""
    update = dense(units, activation)

    def rnn(h: Any, x: Any) -> Any:
        h = update(x, h)
        return h, h

    return graph(rnn, state=Array(units))


def lstm(units: int) -> Architecture:
    """The long short-term memory, with state `(h, c)`. The forget gate's bias starts at 1."""
    gates = dense(4 * whole_number("units", units), bias=np.repeat([0.0, 1, 0, 0], units))

    def lstm(state: Any, x: Any) -> Any:
        h, c = state
        admit, keep, proposal, emit = gates(x, h).split(4)
        c = sigmoid(keep) * c + sigmoid(admit) * tanh(proposal)
        h = sigmoid(emit) * tanh(c)
        return (h, c), h

    return graph(lstm, state=(Array(units), Array(units)))


def gru(units: int, *, reset: str = "after") -> Architecture:
    """The gated recurrent unit: `h' = z ⊙ h + (1 − z) ⊙ n`.

    With the reset gate "after" the product, `n = tanh(Wx + r ⊙ Uh)`, as in PyTorch. With it
    "before", `n = tanh(Wx + U(r ⊙ h))`, as in Cho et al. and Bahdanau et al.
    """
    after = choose("place for the reset gate", reset, {"after": True, "before": False})
    gates = dense(2 * whole_number("units", units), "sigmoid")
    from_input, from_state = dense(units), dense(units, bias=after)

    def gru(h: Any, x: Any) -> Any:
        r, z = gates(x, h).split(2)
        n = tanh(from_input(x) + (r * from_state(h) if after else from_state(r * h)))
        h = z * h + (1 - z) * n
        return h, h

    return graph(gru, state=Array(units))


def recursive(units: int, activation: Activation = "tanh") -> tuple[Architecture, Architecture]:
    """The leaf and node of a plain recursive network, for `gf.tree_fold(*gf.recursive(n))`."""
    return dense(units, activation), dense(units, activation)


def tree_lstm(units: int) -> tuple[Architecture, Architecture]:
    """The leaf and node of the binary Tree-LSTM, which has a forget gate for each child."""
    leaf_gates = dense(3 * whole_number("units", units))
    node_gates = dense(5 * units, bias=np.repeat([0.0, 1, 1, 0, 0], units))

    def tree_lstm_leaf(x: Any) -> Any:
        admit, proposal, emit = leaf_gates(x).split(3)
        c = sigmoid(admit) * tanh(proposal)
        return sigmoid(emit) * tanh(c), c

    def tree_lstm_node(*given: Any) -> Any:
        (left_h, left_c), (right_h, right_c), *context = given
        admit, left, right, proposal, emit = node_gates(left_h, right_h, *context).split(5)
        c = sigmoid(left) * left_c + sigmoid(right) * right_c + sigmoid(admit) * tanh(proposal)
        return sigmoid(emit) * tanh(c), c

    return graph(tree_lstm_leaf), graph(tree_lstm_node)
