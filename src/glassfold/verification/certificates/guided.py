"""Makes a certificate's tree of the cuts that the verifier made, and replays it once. Only a leaf
that stays open there is searched."""

from collections.abc import Sequence

import numpy as np

from glassfold.ndarrays import Ints
from glassfold.verification.certificates.search import Found, find_tree
from glassfold.verification.clock import Clock
from glassfold.verification.guarantees.trails import Guide
from glassfold_check.kernel.parts import Parts
from glassfold_check.kernel.trees import AGAIN, SPLIT, UNBOUNDED, Case, Tree, open_leaves, take

_NO_CUTS = Guide(np.zeros(0, int), np.zeros(0, int), np.zeros(0))


def _tree_of(guide: Guide) -> Tree:
    count = 2 * len(guide.nodes) + 1
    fields = [np.zeros(count, dtype) for dtype in ("i1", "i1", "i4", "f8", "i4", "i4")]
    cuts = SPLIT, UNBOUNDED, guide.variables, guide.values, np.arange(1, count, 2)
    for field, of_cuts in zip(fields, cuts, strict=False):
        field[guide.nodes] = of_cuts
    return Tree._make([*fields, np.zeros(0, "i4"), np.zeros(0, "f4")])


def _left_open(case: Case, tree: Tree, clock: Clock) -> list[Parts] | None:
    """Return what is left at a tree's leaves, or None if it seems to be another case's tree."""
    most, left = min(case.width, len(tree.kinds) // 2 + 1) / 2, list[Parts]()
    for leaves in open_leaves(case, tree):
        if clock.is_up or (not left and len(leaves) > most):
            return None
        left.append(leaves)
    return [*filter(len, left)]


def _grafted(tree: Tree, leaves: Ints, below: Tree) -> Tree:
    """Let some leaves of a tree that has no hints go on in the roots of another."""
    below = below._replace(children=below.children + len(tree.kinds))
    joined = Tree._make(map(np.append, tree, below))
    joined.kinds[leaves], joined.children[leaves] = AGAIN, len(tree.kinds) + np.arange(len(leaves))
    return joined


def find_guided(case: Case, guides: Sequence[Guide], clock: Clock) -> Found:
    """Find a proof of a case, from the first of the guides that suits it, if any does."""
    count, variables = case.roots.lower.shape
    fitting = [each for each in guides if count == 1 and each.variables.max() < variables]
    for tree in map(_tree_of, [_NO_CUTS, *fitting] if fitting else []):
        if (left := _left_open(case, tree, clock)) is None:
            continue
        is_closed = True
        if left:
            leaves = take(left, sum(map(len, left)))
            below = find_tree(case._replace(roots=leaves.inputs), clock)
            tree, is_closed = _grafted(tree, leaves.tags, below.tree), bool(below.is_closed.all())
        return Found(tree, np.zeros(len(tree.kinds), int), np.array([is_closed]))
    return find_tree(case, clock)
