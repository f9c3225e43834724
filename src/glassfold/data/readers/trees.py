"""Reads bracketed trees, one a line: `(label child child)`, where a leaf is `(label word)`."""

import re
from dataclasses import dataclass, field
from typing import final

from glassfold.data.kinds import Data
from glassfold.data.readers.cells import normalise_word
from glassfold.data.readers.sources import read_lines
from glassfold.errors import GlassfoldError
from glassfold.limits import TREE_NODES

UNLABELLED = "_"
# Only ASCII space separates words: a token may hold a no-break space.
_PIECE = re.compile(r"[()]|[^() \t]+")


@final
@dataclass
class ParsedTree:
    """A binary parse tree, as lists of its nodes in post-order.

    The word of an inner node is the empty string, and so is a missing label.
    """

    line: int
    words: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    children: list[tuple[int, int]] = field(default_factory=list)

    def add(self, word: str = "", children: tuple[int, int] = (-1, -1)) -> int:
        self.words.append(word)
        self.labels.append("")
        self.children.append(children)
        return len(self.words) - 1


@final
@dataclass
class _OpenBracket:
    label: str | None = None
    node: int | None = None  # its children so far, joined from the left


def parse_tree(text: str, line: int = 1) -> ParsedTree:
    """Parse a bracketed tree, joining more than two children from the left.

    A node with one child becomes that child, with the outer label.

    >>> tree = parse_tree("(3 (2 not) (1 bad))")
    >>> tree.words, tree.labels, tree.children
    (['not', 'bad', ''], ['2', '1', '3'], [(-1, -1), (-1, -1), (0, 1)])
    """
    tree, stack = ParsedTree(line), list[_OpenBracket]()
    for position, piece in enumerate(match[0] for match in _PIECE.finditer(text)):
        if max(len(tree.words), len(stack)) > TREE_NODES:
            raise ValueError(f"the line has over {TREE_NODES:,} nodes, which is glassfold's limit")
        if not stack and (position or piece != "("):
            raise ValueError("the line has text outside its outermost brackets")
        if piece == "(":
            stack.append(_OpenBracket())
            continue
        top = stack[-1]
        if piece == ")":
            if top.node is None:
                raise ValueError("a bracket holds no word; a leaf must be written as (label word)")
            node = top.node
            if top.label not in (None, UNLABELLED):
                tree.labels[node] = top.label or ""
            stack.pop()
        elif top.label is None and top.node is None:
            top.label = piece
            continue
        else:
            node = tree.add(normalise_word(piece))
        if stack:
            parent = stack[-1]
            parent.node = node if parent.node is None else tree.add("", (parent.node, node))
    if stack or not tree.words:
        raise ValueError("a bracket is never closed")
    return tree


def read_trees(data: Data) -> tuple[list[ParsedTree], str]:
    """Return the trees of a file or a list of lines, and a name for their source."""
    lines, source = read_lines(data)
    trees = []
    for number, line in enumerate(lines, start=1):
        try:
            trees += [parse_tree(line.strip(), number)] if line.strip() else []
        except ValueError as error:
            raise GlassfoldError(f"Line {number} of {source} is not a tree: {error}.") from None
    if not trees:
        raise GlassfoldError(f"{source} is empty: it holds no trees.")
    return trees, source
