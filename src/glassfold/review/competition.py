"""From a VNN-LIB file to its verdict."""

import time
from typing import Any

import numpy as np

from glassfold.core.precision import DOUBLE
from glassfold.core.term import Network
from glassfold.core.types import Array
from glassfold.data.readers.sources import read_text
from glassfold.errors import GlassfoldError
from glassfold.files import PathLike
from glassfold.formats import vnnlib
from glassfold.review.proofs import Proofs
from glassfold.verification.claims import clauses
from glassfold.verification.regions import Region
from glassfold.verification.verify import PROVED, REFUTED, UNKNOWN, check_timeout, verify


def prove_file(net: Network, path: PathLike, timeout: float, seed: int) -> Proofs:
    """The file describes the unsafe case, so "unsat" is a proof."""
    deadline = time.monotonic() + check_timeout(timeout)
    if not (isinstance(net.dom, Array) and isinstance(net.cod, Array)):
        raise GlassfoldError(
            f"A VNN-LIB property is about arrays of a fixed size, but this is {net!r}."
        )
    alike: dict[str, list[vnnlib.Unsafe]] = {}  # boxes with the same cases are one batch
    for unsafe in vnnlib.parse(read_text(path), str(path), net.dom.size, net.cod.size):
        alike.setdefault(repr(unsafe.cases), []).append(unsafe)
    verdict, x = PROVED, None
    for done, boxes in enumerate(alike.values()):
        if (left := deadline - time.monotonic()) <= 0:
            verdict = UNKNOWN
            break
        claim = clauses(boxes[0].coefficients, boxes[0].constants, boxes[0].holds_at)
        share = max(left / (len(alike) - done), min(left, 1.0))
        found = verify(net, _union(net.dom, boxes), claim, timeout=share, seed=seed)
        if found.verdict != PROVED:
            verdict, x = str(found.verdict), found.counterexample
        if verdict == REFUTED:
            break
    word = {PROVED: "unsat", REFUTED: "sat", UNKNOWN: "unknown"}[verdict]
    details: dict[str, Any] = {"result": word}
    if x is not None:
        x, details["counterexample_prediction"] = (
            np.asarray(x, DOUBLE).ravel(),
            np.ravel(net(x)).tolist(),
        )
    claim_, region = f"the unsafe case in {path} cannot occur", ["the file's bounds on the inputs"]
    return Proofs(verdict, claim_, region, [{"verdict": verdict}], x, details)


def _union(dom: Array, boxes: list[vnnlib.Unsafe]) -> Region:
    outer, inner = np.stack([(unsafe.outer, unsafe.inner) for unsafe in boxes], axis=2)
    lower, upper = outer.reshape(2, -1, *dom.shape)
    return Region(lambda _: (None, lower, upper), True, inner)
