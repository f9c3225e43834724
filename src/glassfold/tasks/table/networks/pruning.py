"""Removes the hidden units that an L1 penalty has left without a use.

A layer is a *transition*: a matrix with a row for each unit, and the biases in its last column.
"""

import itertools

import numpy as np

from glassfold.ndarrays import Floats

_NEGLIGIBLE = 1e-3  # the last steps of a run leave smaller weights jittering about 0


def _disconnect(transitions: list[Floats]) -> list[Floats]:
    """Set negligible weights to 0, and all those into or out of a unit that has no use."""
    layers = [each.copy() for each in transitions]
    for each in layers[:-1]:
        each[:, :-1] *= abs(each[:, :-1]) >= _NEGLIGIBLE
    for before, after in itertools.pairwise(layers):
        constant = np.flatnonzero(~before[:, :-1].any(1))
        after[:, -1] += after[:, constant] @ np.maximum(before[constant, -1], 0)
        after[:, constant] = 0
    for after, before in itertools.pairwise(layers[::-1]):
        before[~after[:, :-1].any(0)] = 0
    return layers


def prune(members: list[list[Floats]]) -> list[list[Floats]]:
    """Return narrower ReLU networks that compute nearly the same. They all have one shape, so that
    they can run side by side."""
    members = [*map(_disconnect, members)]
    for depth in range(len(members[0]) - 1):
        are_used = [layers[depth].any(1) for layers in members]
        width = max(1, *map(np.count_nonzero, are_used))
        for layers, is_used in zip(members, are_used, strict=True):
            kept = np.argsort(~is_used, kind="stable")[:width]
            layers[depth] = layers[depth][kept]
            layers[depth + 1] = layers[depth + 1][:, np.append(kept, -1)]
    return members
