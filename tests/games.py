"""Shapley's formula, written out in full."""

import itertools
import math

import numpy as np


def brute_force(function, x, background, groups, order=1):
    """The Shapley interaction index of each set of `order` players, by its definition."""
    players = sorted(set(groups))

    def subsets(among):
        return [s for n in range(len(among) + 1) for s in itertools.combinations(among, n)]

    worth = {
        frozenset(s): np.mean([function(np.where(np.isin(groups, s), x, b)) for b in background])
        for s in subsets(players)
    }
    found = dict.fromkeys(itertools.combinations(players, order), 0.0)
    for team in found:
        others = [player for player in players if player not in team]
        for rest, some in itertools.product(subsets(others), subsets(team)):
            weight = 1 / (len(others) + 1) / math.comb(len(others), len(rest))
            found[team] += (-1) ** (order - len(some)) * weight * worth[frozenset(rest + some)]
    return found
