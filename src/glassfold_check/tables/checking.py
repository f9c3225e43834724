"""Checks a certificate about a table's model, one statement after another."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from glassfold_check.kernel.trees import DEEPEST, EACH, LEAF, SPLIT, Case, Tree, replay
from glassfold_check.reading import Arrays, ModelFile, read_model, require
from glassfold_check.tables.claims import cases_of
from glassfold_check.tables.statements import Statement
from glassfold_check.tables.witnesses import good_witnesses
from glassfold_check.tables.wording import in_words

_MOST_NODES, _LARGEST_HINT = 2**23, 1e30
_OWN_COPY = (
    "The second model is the certificate's own copy, which shows nothing about any file of yours.\n"
    "To check the claim against your file, give it as --other FILE."
)


@contextlib.contextmanager
def _within(place: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(place)
        raise


def _tree(arrays: Arrays, prefix: str, case: Case) -> Tree:
    """Take a tree from a certificate's tensors, and check that it is a tree."""
    roots = len(case.roots.lower)
    if prefix + "kinds" not in arrays:  # then intervals alone must close each root
        zeros = np.zeros(roots, int)
        return Tree(zeros, zeros, zeros, 0.0 * zeros, zeros, zeros, zeros[:0], np.zeros(0))
    tree = Tree(*(arrays[prefix + name] for name in Tree._fields))
    kinds, children, ends = tree.kinds, tree.children, tree.ends
    require(kinds.size <= _MOST_NODES, "the tree is too large")
    for name, array in zip(Tree._fields, tree, strict=True):
        types = "f" if name in ("cuts", "hints") else "iu"
        count = len(tree.places if name in ("places", "hints") else kinds)
        require(array.dtype.kind in types and array.shape == (count,), f"{name} is malformed")
    require(len(kinds) >= roots and 0 <= kinds.min() <= kinds.max() <= SPLIT, "no such step")

    def born(nodes: np.ndarray) -> np.ndarray:
        firsts, seconds = (
            children[nodes[x]] for x in (kinds[nodes] != LEAF, kinds[nodes] == SPLIT)
        )
        return np.append(firsts, seconds + 1)

    nodes, level = np.arange(len(kinds)), np.arange(roots)
    is_tree = np.array_equal(np.sort(born(nodes)), nodes[roots:])
    require(
        is_tree and np.all((children > nodes) | (kinds == LEAF)), "the steps do not form a tree"
    )
    for _ in range(DEEPEST):
        if not len(level := born(level)):
            break
    require(not len(level), "the tree is too deep")
    require(np.all(kinds[children[kinds == EACH]] == LEAF), "a listed input is split")
    is_known = (tree.ids >= 0) & (tree.ids < len(case.graph)) & np.isfinite(tree.cuts)
    require(np.all(is_known | (kinds != SPLIT)), "a split is of no value")
    is_sorted = np.all(ends[1:] >= ends[:-1]) and ends[0] >= 0 and ends[-1] == len(tree.places)
    is_small = tree.hints.dtype == np.float32 and np.all(abs(tree.hints) < _LARGEST_HINT)
    require(is_sorted and is_small, "a hint is malformed")
    return tree


def check_statement(statement: Statement) -> str:
    must_have = not statement.is_proved or "needed" in statement.claim
    require("witnesses" in statement.arrays or not must_have, "it has no witness")
    is_close = False
    if "witnesses" in statement.arrays:
        is_good, is_close = good_witnesses(statement)
        require(is_good.all(), f"witness {is_good.argmin() + 1} does not show what it should")
    for k, case in enumerate(cases_of(statement) if statement.is_proved else ()):
        with _within(f"in case {k + 1}"):
            replay(case, _tree(statement.arrays, f"{k}.", case))
    return in_words(statement, is_close)


def check_table(model: ModelFile, header: Any, arrays: Arrays, other: ModelFile | None) -> str:
    """`other` takes the place of any second model of which the certificate has a copy."""
    require(header["model"] == model.checksum, "it is about another model: the checksums differ")
    require(isinstance(header["statements"], list) and header["statements"], "it states nothing")
    by_statement, texts = dict[str, dict[str, Any]](), []
    for name, array in arrays.items():
        owner, _, rest = name.partition(".")
        by_statement.setdefault(owner, {})[rest] = array
    for i, given in enumerate(header["statements"]):
        with _within(f"in statement {i + 1}"):
            own, files = by_statement.get(str(i), {}), [model]
            if given["claim"]["kind"] == "agrees":
                files.append(other or read_model(own["other"].tobytes()))
            texts.append(check_statement(Statement(given, own, files)))
            if len(files) > 1 and other is None:
                texts[-1] += f"\n{_OWN_COPY}"
    return "\n\n".join(
        [f"The certificate is valid for the model file with the SHA-256\n{model.sha256}.", *texts]
    )
