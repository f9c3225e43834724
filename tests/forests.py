"""Random decision forests, and their meaning written again with plain loops."""

import numpy as np

from glassfold.core.primitives.forest import Forest
from glassfold.flat_graph.forests.trees import DecisionTree, Trees

CUTS = np.arange(-3, 4) / 2


def random_tree(random, depth, features, width=1, output=0, cuts=CUTS, with_sets=(0,)):
    """A tree whose splits on the features `with_sets` have any number of cuts."""
    nodes, sets = [], {}

    def grow(depth):
        at, feature = len(nodes), int(random.integers(features))
        nodes.append([-1, -1, feature, random.choice(cuts), random.random() < 0.5])
        if depth and random.random() < 0.85:
            if feature in with_sets:
                sets[at] = np.sort(random.choice(cuts, random.integers(4), replace=False))
            nodes[at][:2] = grow(depth - 1), grow(depth - 1)
        return at

    grow(depth)
    values = random.normal(size=(len(nodes), width))
    return DecisionTree(*map(np.array, zip(*nodes, strict=True)), values, output, sets)


def random_trees(random, features, outputs, count=4, depth=3, **options):
    """Trees that each add to all the outputs, or each to one."""
    width = outputs if random.random() < 0.5 else 1
    firsts = random.integers(outputs - width + 1, size=count)
    return [random_tree(random, depth, features, width, int(at), **options) for at in firsts]


def as_network(trees, features, bias, dtype="float64"):
    return Forest.of(features, *Trees.of(trees), bias, np.dtype(dtype))


def run_trees(trees, bias, x):
    y = np.array(bias, float)
    for tree in trees:
        at = 0
        while tree.left[at] >= 0:
            number, cuts = x[tree.features[at]], tree.sets.get(at, tree.thresholds[[at]])
            is_left = tree.missing_left[at] if np.isnan(number) else sum(cuts < number) % 2 == 0
            at = tree.left[at] if is_left else tree.right[at]
        y[tree.output :][: tree.values.shape[1]] += tree.values[at]
    return y
