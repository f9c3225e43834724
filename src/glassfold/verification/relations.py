"""Claims about pairs of inputs, for any network: `gf.increasing`, `gf.decreasing`, `gf.ignores`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import final

import numpy as np
from numpy.typing import ArrayLike

from glassfold.core.batches.entries import flat, live_entries
from glassfold.core.precision import DOUBLE
from glassfold.core.predicates import Predicate
from glassfold.core.primitives.weighted import precision_of
from glassfold.core.pytrees import map_leaves
from glassfold.core.semantics.direct import work_per_row
from glassfold.core.semantics.running import run_on_flat_graph
from glassfold.core.term import Network
from glassfold.core.types import has_fixed_size
from glassfold.core.values import Value
from glassfold.errors import GlassfoldError, counted, whole_number
from glassfold.flat_graph.graph import FlatGraph
from glassfold.ndarrays import Floats, Ints
from glassfold.verification.claims import numbers_in
from glassfold.verification.clock import Clock
from glassfold.verification.guarantees import jobs, pairs
from glassfold.verification.guarantees.bounds.encoded import EncodedNet
from glassfold.verification.guarantees.sweeps import Tolerance
from glassfold.verification.inputs import TypedRegion, value_of
from glassfold.verification.region import Region
from glassfold.verification.result import Result

_FEW, _MANY = 16, 1024  # the two sizes of batch that are compiled


@final
@dataclass(frozen=True, eq=False)
class Relation(Predicate):
    entries: tuple[int, ...]
    direction: int = 0  # 1 or −1 for a claim of monotonicity
    output: Floats | int = 0
    within: float | None = None  # None if only the class is to stay


def _entries(given: int | Sequence[int]) -> tuple[int, ...]:
    each = list(given) if np.iterable(given) else [given]
    if not each:
        raise GlassfoldError(
            "`entries` is empty. Give the position of at least one entry of the input, counted "
            "from 0."
        )
    return tuple(dict.fromkeys(whole_number("An entry", entry, least=0) for entry in each))


def _order(entries: int | Sequence[int], direction: int, output: int | ArrayLike) -> Relation:
    if np.ndim(output):
        return Relation(_entries(entries), direction, numbers_in("The output", output).ravel())
    return Relation(_entries(entries), direction, whole_number("The output", output, least=0))


def increasing(entries: int | Sequence[int], *, output: int | ArrayLike = 0) -> Relation:
    """Claim that an output never falls as one entry of the input rises and the others stay fixed.

    It is proved for exact arithmetic: rounding can still swap two nearly equal outputs. In a
    counterexample, the output falls both in exact arithmetic and when you call the network.

    Args:
        entries: The position of the entry, counted as for `gf.box`; or several, each on its own.
        output: The position of the output; or a weight for each output, to speak of their sum. So
            `[-1, 1]` is the log-odds of the second of two classes.

    Returns:
        A claim for `gf.verify`. If it is refuted, `counterexample_pair` has the lower input first.

    Example:
        >>> net = gf.layer([[1.0, -1, 0]], "relu")  # max(a − b, 0)
        >>> square = gf.box([0, 0], [1, 1])
        >>> [gf.verify(net, square, gf.increasing(entry)).verdict for entry in (0, 1)]
        ['proved', 'refuted']
    """
    return _order(entries, 1, output)


def decreasing(entries: int | Sequence[int], *, output: int | ArrayLike = 0) -> Relation:
    """Claim that an output never rises as one entry does: the reverse of `gf.increasing`.

    Args:
        entries, output: As for `gf.increasing`.

    Returns:
        A claim for `gf.verify`.

    Example:
        >>> net = gf.layer([[1.0, -1, 0]], "relu")  # max(a − b, 0)
        >>> gf.verify(net, gf.box([0, 0], [1, 1]), gf.decreasing(1)).verdict
        'proved'
    """
    return _order(entries, -1, output)


def ignores(
    entries: int | Sequence[int], within: float = 0.0, *, only_class: bool = False
) -> Relation:
    """Claim that changing only these entries of an input moves each output by at most `within`.

    A proof allows for rounding in both runs of the network. So `within=0` can be proved only if the
    entries have no effect along any path to the output, or if there are few enough inputs to try
    all.

    Args:
        entries: The position of an entry, counted as for `gf.box`; or several, which vary together.
        within: How far each number of the output may move.
        only_class: Whether to claim instead that the largest output stays at one place.

    Returns:
        A claim for `gf.verify`. For one box, `least_epsilon` then has the greatest difference that
        was found and the greatest that is possible.

    Example:
        >>> net = gf.layer([[1.0, 0.1, 0]], "relu")  # max(a + b / 10, 0)
        >>> result = gf.verify(net, gf.box([-9, 0], [9, 1]), gf.ignores(1, within=0.11))
        >>> result.verdict, [round(end, 2) for end in result.least_epsilon]
        ('proved', [0.1, 0.1])
    """
    if not numbers_in("within", within) >= 0 or (within and only_class):
        raise GlassfoldError(
            "In gf.ignores, `within` must be a number of at least 0, and must be left out if "
            f"only_class is true, but got within={within!r} and only_class={only_class!r}."
        )
    return Relation(_entries(entries), within=None if only_class else float(within))


def runner(net: Network, frame: Value) -> Callable[[Floats], Floats]:
    """Return a function that runs the network on flattened inputs, and gives flattened outputs.

    `frame` is a batch of one input, which gives the sequence lengths and tree shapes.
    """

    def run(entries: Floats) -> Floats:
        size = 1 if work_per_row(net) < np.inf else _FEW if len(entries) <= _FEW else _MANY
        filled = np.resize(entries, (-(-len(entries) // size) * size, entries.shape[1]))
        frames = map_leaves(lambda a: np.broadcast_to(a, (len(filled), *a.shape[1:])), frame)
        with np.errstate(over="ignore"):
            xs = value_of(net.dom, frames, filled.astype(precision_of(net)))
        ys = map_leaves(np.asarray, run_on_flat_graph(net, xs, size))
        return flat(net.cod, ys)[: len(entries)].astype(DOUBLE)

    return run


def _decide(job: jobs.ProofJob, claim: Relation, variables: list[int]) -> Result:
    count = job.network.graph.outputs
    if not claim.direction:
        if claim.within is None and count < 2:
            raise GlassfoldError(
                "only_class needs an output of at least 2 numbers, one for each class, but this "
                f"network gives {count}. Give gf.ignores `within` instead."
            )
        return pairs.prove_ignored(job, variables, Tolerance(np.eye(count), claim.within))
    output = claim.output
    scores = 1.0 * (np.arange(count) == output) if isinstance(output, int) else output
    if len(scores) != count or not scores.any() or not np.isfinite(scores).all():
        raise GlassfoldError(
            f"The network has {counted(count, 'output')}, so `output` must be a position from 0 to "
            f"{count - 1}, or a finite weight for each output, not all 0. It is {output}."
        )
    return pairs.prove_monotone(job, variables, claim.direction * scores)


def prove_relation(
    net: Network,
    typed: TypedRegion,
    graphs: list[tuple[FlatGraph, Ints]],
    claim: Relation,
    clock: Clock,
    seed: int,
) -> Result:
    """Prove or refute a claim about pairs of inputs, such as `gf.increasing`. `graphs` pairs each
    flat graph of the network with the indices of the input boxes that have its input shape."""
    if not has_fixed_size(net.cod):
        raise GlassfoldError(
            "gf.increasing, gf.decreasing and gf.ignores need a network whose output has a fixed "
            f"size, but this one gives {net.cod}."
        )
    result = Result.unknown(len(typed.region))
    for done, (graph, rows) in enumerate(graphs):
        frame = typed.frame_of(rows[:1])
        places = np.flatnonzero(live_entries(net.dom, frame)[0])
        if max(claim.entries) >= len(places):
            raise GlassfoldError(
                f"The claim names entry {max(claim.entries)}, but the input's entries are numbered "
                f"from 0 to {len(places) - 1}."
            )
        share = clock.share(1 / (len(graphs) - done))
        boxes = typed.region.boxes[rows]
        domain = typed.region.domain.within(boxes, graph.is_token)
        network = EncodedNet.of_entries(graph, domain, runner(net, frame))
        job = jobs.ProofJob(
            Region.of_variables(domain, boxes, boxes.lower[:0]), network, share, seed
        )
        answer = _decide(job, claim, places[list(claim.entries)].tolist())
        result.copy_in(rows, answer)
        if len(typed.region) == 1 and claim.within is not None:
            result.found, result.proved = answer.found, answer.proved
    return result
