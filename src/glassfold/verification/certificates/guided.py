"""Makes a certificate's tree of the cuts that the verifier made, and replays it once. Only a leaf
that stays open there is searched."""

from collections.abc import Sequence

import numpy as np

from glassfold.ndarrays import Ints
from glassfold.verification.certificates.search import Found, find_tree
from glassfold.verification.clock import Clock, parallel_map, split_range
from glassfold.verification.guarantees.trails import Guide
from glassfold_check.kernel.intervals import Box
from glassfold_check.kernel.parts import Parts
from glassfold_check.kernel.trees import AGAIN, SPLIT, UNBOUNDED, Case, Tree, open_leaves, take
from glassfold_check.tables.forests import Leaves

_LEAVES_AT_ONCE, _FEWEST_SHARED = 2**11, 16  # for one core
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
    """Let some leaves of a tree go on in the roots of another."""
    below = below._replace(
        children=below.children + len(tree.kinds), ends=below.ends + len(tree.places)
    )
    joined = Tree._make(map(np.append, tree, below))
    joined.kinds[leaves], joined.children[leaves] = AGAIN, len(tree.kinds) + np.arange(len(leaves))
    return joined


def _hinted(case: Case, tree: Tree, clock: Clock) -> tuple[Tree, bool]:
    """Find hints for all the leaves of a tree, and tell whether they close. Intervals alone close
    no leaf of a ReLU network, so nothing is replayed first."""
    tree.tightens[:] = UNBOUNDED
    each = [(x.tags, x.inputs.lower.copy(), x.inputs.upper.copy()) for x in open_leaves(case, tree)]
    leaves, *ends = map(np.concatenate, zip(*each, strict=True))

    def search(piece: slice) -> Found:
        return find_tree(case._replace(roots=Box(*ends)[piece]), clock, is_hard=True)

    pieces, is_closed = split_range(len(leaves), _LEAVES_AT_ONCE, _FEWEST_SHARED), True
    for piece, below in zip(pieces, parallel_map(search, pieces), strict=True):
        tree = _grafted(tree, leaves[piece], below.tree)
        is_closed &= bool(below.is_closed.all())
    return tree, is_closed


def find_guided(case: Case, number: int, guides: Sequence[Guide], clock: Clock) -> Found:
    """Find a proof of the case with this number, from the guide that suits it best, if any
    does. The verifier's clauses are mostly in the order of the cases."""
    count, variables = case.roots.lower.shape
    fitting = [each for each in guides if count == 1 and np.all(each.variables < variables)]
    fitting.sort(key=lambda each: each.clause != number)
    if not any(isinstance(node, Leaves) for node in case.graph.nodes):
        if not fitting or fitting[0].clause != number:
            return find_tree(case, clock)
        tree, is_closed = _hinted(case, _tree_of(fitting[0]), clock)
        return Found(tree, np.zeros(len(tree.kinds), int), np.array([is_closed]))
    tried = list[tuple[list[Parts], Tree]]()
    for tree in map(_tree_of, [_NO_CUTS, *fitting] if fitting else []):
        if (left := _left_open(case, tree, clock)) is not None:
            tried.append((left, tree))
            if not left:
                break
    if not tried:
        return find_tree(case, clock)
    (left, tree), is_closed = min(tried, key=lambda each: sum(map(len, each[0]))), True
    if left:
        leaves = take(left, sum(map(len, left)))
        below = find_tree(case._replace(roots=leaves.inputs), clock)
        tree, is_closed = _grafted(tree, leaves.tags, below.tree), bool(below.is_closed.all())
    return Found(tree, np.zeros(len(tree.kinds), int), np.array([is_closed]))
