"""Grows a certificate's tree from the cuts that the verifier made. Only their leaves are bounded,
and only those that stay open are searched."""

from collections.abc import Sequence

import numpy as np

from glassfold.ndarrays import Bools, Ints
from glassfold.verification.certificates.search import Found, find_tree
from glassfold.verification.clock import Clock
from glassfold.verification.guarantees.trails import Guide
from glassfold_check.kernel.intervals import Box
from glassfold_check.kernel.trees import LEAF, SPLIT, UNBOUNDED, Case, Tree

_TRIED, _AT_ONCE = 48, 2**16


def _leaves(guide: Guide, root: Box) -> tuple[Ints, Box]:
    """Return a guide's leaves, in order, with their boxes."""
    cut_at = np.full(2 * len(guide.nodes) + 1, -1)
    cut_at[guide.nodes] = np.arange(len(guide.nodes))
    nodes, ends, leaves, boxes = np.zeros(1, int), np.stack([root.lower, root.upper], 1), [], []
    while len(nodes):
        is_leaf = cut_at[nodes] < 0
        leaves.append(nodes[is_leaf])
        boxes.append(ends[is_leaf])
        cuts, below, above = cut_at[nodes[~is_leaf]], ends[~is_leaf], ends[~is_leaf]
        rows, variables, values = np.arange(len(cuts)), guide.variables[cuts], guide.values[cuts]
        below[rows, 1, variables] = np.minimum(below[rows, 1, variables], values)
        above[rows, 0, variables] = np.fmax(above[rows, 0, variables], np.nextafter(values, np.inf))
        nodes, ends = np.append(2 * cuts + 1, 2 * cuts + 2), np.vstack([below, above])
    order = np.argsort(nodes := np.concatenate(leaves))
    return nodes[order], Box(*np.vstack(boxes)[order].swapaxes(0, 1))


def _are_closed(case: Case, boxes: Box, clock: Clock) -> Bools:
    """Tell which boxes are closed by their intervals alone."""
    batches = (boxes[at : at + _AT_ONCE] for at in range(0, len(boxes.lower), _AT_ONCE))
    return np.hstack([find_tree(case._replace(roots=x), clock, 1).is_closed for x in batches])


def _grafted(guide: Guide, leaves: Ints, below: Tree) -> Tree:
    """Join a guide with the trees that were found for some of its leaves."""
    count = 2 * len(guide.nodes) + 1
    numbers = np.append(leaves, count + np.arange(len(below.kinds) - len(leaves)))
    below, count = (
        below._replace(children=numbers[below.children].astype(np.intp)),
        count + len(numbers) - len(leaves),
    )
    cuts = SPLIT, UNBOUNDED, guide.variables, guide.values, 2 * np.arange(len(guide.nodes)) + 1
    fields = [np.full(count, LEAF, dtype) for dtype in ("i1", "i1", "i4", "f8", "i4")]
    for field, of_cuts, of_rest in zip(fields, cuts, below, strict=False):
        field[guide.nodes], field[numbers] = of_cuts, of_rest
    counts = np.zeros(count, np.int32)
    counts[numbers] = np.diff(below.ends, prepend=0)
    return Tree._make([*fields, counts.cumsum(dtype=np.int32), below.places, below.hints])


def find_guided(case: Case, guides: Sequence[Guide], clock: Clock) -> Found:
    """Search for a proof of a case, from whichever of the guides suits it, if any does."""
    fitting = [each for each in guides if each.variables.max() < case.roots.lower.shape[1]]
    if not fitting or len(case.roots.lower) > 1 or _are_closed(case, case.roots, clock)[0]:
        return find_tree(case, clock)
    each = [(guide, *_leaves(guide, case.roots)) for guide in fitting]
    samples = (boxes[:: -(-len(leaves) // _TRIED)] for _, leaves, boxes in each)
    shares = [_are_closed(case, some, clock).mean() for some in samples]
    if max(shares) < 0.5:
        return find_tree(case, clock)
    guide, leaves, boxes = each[int(np.argmax(shares))]
    is_open = ~_are_closed(case, boxes, clock)
    is_open[0] = True  # so that there is something to search
    below = find_tree(case._replace(roots=boxes[is_open]), clock)
    tree = _grafted(guide, leaves[is_open], below.tree)
    return Found(tree, np.zeros(len(tree.kinds), int), np.array([below.is_closed.all()]))
