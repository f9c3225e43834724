"""Proves that a model's predictions hold when its rows are perturbed."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from operator import itemgetter
from typing import Any

import numpy as np

from glassfold.core.batches.entries import flat, live_entries
from glassfold.core.batches.padding import example
from glassfold.core.precision import DOUBLE
from glassfold.core.primitives.weighted import precision_of
from glassfold.core.pytrees import map_leaves
from glassfold.core.semantics.running import run_on_flat_graph
from glassfold.core.term import Network
from glassfold.core.types import Array
from glassfold.core.values import Numeric, Value
from glassfold.errors import GlassfoldError
from glassfold.flat_graph.boxes import Box
from glassfold.ndarrays import Floats, Ints
from glassfold.review.proofs import Proofs
from glassfold.tasks.outputs import apply_threshold
from glassfold.tasks.subject import Subject
from glassfold.tasks.variation import Perturbation, amount_and_share, amount_or_share, in_units
from glassfold.verification.claims import Claim, NearCentre, in_range, keeps_class
from glassfold.verification.clock import Clock, progress_clock
from glassfold.verification.inputs import TypedRegion, batch_of, check_ends, frame_like, is_token
from glassfold.verification.region import Region
from glassfold.verification.result import PROVED, overall
from glassfold.verification.verify import Verification, Verifier


def prove_rows(
    net: Network,
    subject: Subject,
    positions: Ints,
    perturbation: Perturbation,
    within: float | str | None,
    timeout: float,
    seed: int,
    truths: dict[Any, int] | None = None,
    drafting: Callable[..., Iterable[Any]] = lambda *_: (),
) -> Proofs:
    """Verify that each row's prediction holds under the perturbation.

    `truths` maps a row's key to its true class, where that is known. `drafting` is
    `drafts_near_rows` with its first two arguments, if the result may get a certificate.
    """
    classes, origin = subject.outputs.labels, subject.outputs.origin
    net = apply_threshold(classes, net)
    if not isinstance(net.cod, Array):
        raise GlassfoldError(
            f"This network gives {net.cod}, but rows can be verified only if the output is one "
            "array. Use gf.verify on it, from Python."
        )
    if classes is not None and within is not None:
        raise GlassfoldError(
            "`within` is for a numeric output, but this model predicts a class. Leave it out, to "
            "prove that the class does not change."
        )
    is_class = within is None and net.cod.size > 1
    labels = range(net.cod.size) if classes is None else classes.values()
    xs = batch_of(net.dom, subject.inputs(positions)[0], precision_of(net))
    if perturbation.check is not None:
        for i, position in enumerate(positions.tolist()):
            radius = perturbation.around(net.dom, xs[i : i + 1]).radius
            perturbation.check(subject.picture(position), radius)
    within = None if within is None else amount_or_share("within", within)
    near = None if within is None else NearCentre(*amount_and_share(within), -origin)
    claim = keeps_class() if is_class else near or in_range()
    with progress_clock(timeout) as clock:
        originals = subject.originals and subject.originals(positions)
        result = _verify_groups(
            net, [*_regions(net, xs, perturbation, originals)], claim, clock, seed
        )

    def numbers(y: Floats) -> float:
        return (np.asarray(y, DOUBLE).ravel() + origin).squeeze().tolist()

    def show(y: Numeric) -> Any:
        y = np.asarray(y).ravel()
        if is_class:
            return labels[int(y.argmax())]
        return np.squeeze([in_units(v, origin) for v in y]).tolist()

    def readable(i: int, x: Value) -> Any:
        position = int(positions[i])
        written: Any = perturbation.readable(x, example(xs, i), subject.picture(position))
        if isinstance(written, dict):
            return subject.ids(position) | subject.written(position) | written
        return written

    verdicts = result.verdicts if is_class or within is not None else [None] * len(positions)
    ys = np.asarray(run_on_flat_graph(net, subject.inputs(positions)[0]))
    rows = [
        {"row": int(position) + 1, "verdict": verdict, "prediction": show(y)}
        | ({"ids": ids} if (ids := subject.ids(position)) else {})
        for position, verdict, y in zip(positions, verdicts, ys, strict=True)
    ]
    details: dict[str, Any] = {}
    if result.proved_range is not None and result.found_range is not None:
        for i, row in enumerate(rows):
            low, high = (numbers(end[i]) for end in result.proved_range)
            # Adding the origin rounds.
            row["proved_range"] = [
                np.nextafter(low, -np.inf).tolist(),
                np.nextafter(high, np.inf).tolist(),
            ]
            row["found_range"] = [numbers(end[i]) for end in result.found_range]
        if result._extremes:
            details["found_at"] = [readable(0, x) for x in result._extremes]
    if truths is not None and is_class and len(rows) > 1:
        known = np.array([truths.get(key, -1) for key in subject.keys[positions].tolist()])
        details["correct_and_proved"] = int(
            np.sum((ys.argmax(1) == known) & (np.array(verdicts) == PROVED))
        )
    counterexample = original = None
    if result.counterexamples:
        i, x = min(result.counterexamples), result.counterexample
        counterexample, original = readable(i, x), readable(i, example(xs, i))
        details |= {"counterexample_row": rows[i]["row"], "counterexample_prediction": show(net(x))}
        details |= {"counterexample_ids": rows[i]["ids"]} if "ids" in rows[i] else {}
        if outside := perturbation.outside(counterexample):
            details["counterexample_outside_domain"] = outside
    most = f"{within:g}" if isinstance(within, float) else within
    wording = None if within is None else f"the prediction moves by at most {most}"
    wording = "the predicted class does not change" if is_class else wording
    if classes is not None and classes.threshold:
        wording = f"the decision, {classes.decision()}, does not change"
    verdict = result.verdict if wording else None
    region, spread = perturbation.description, subject.outputs.spread
    return Proofs(
        verdict,
        wording,
        region,
        rows,
        counterexample,
        details,
        original,
        spread,
        proved_share=result.proved_share,
        _drafts=tuple(drafting(within, positions + 1, xs, verdicts, result.counterexamples)),
    )


def merge_proofs(each: list[Proofs]) -> Proofs:
    """Merge the results of verifying a forecast at several steps ahead into one result."""
    if len(each) == 1:
        return each[0]
    rows = sorted((row for part in each for row in part.rows), key=lambda row: row["row"])
    first = min(each, key=lambda part: part._details.get("counterexample_row", np.inf))
    details = {key: value for key, value in first._details.items() if key != "found_at"}
    region = [*each[0].region, "a row after its series' last target is forecast from there"]
    share = sum((part.proved_share or 0) * len(part.rows) for part in each) / len(rows)
    whole = replace(first, verdict=overall([part.verdict for part in each]), rows=rows)
    return replace(whole, region=region, _details=details, proved_share=share)


def _regions(
    net: Network, xs: Value, perturbation: Perturbation, originals: Ints | None
) -> Iterator[tuple[Ints, TypedRegion]]:
    """Yield batches of rows to verify together, with the box of perturbed inputs around each row.

    The rows of a batch agree on which inputs are integers and which are copies of other inputs. A
    copy moves only with the input that `originals` names, and a fractional value is not held to
    integer steps. The file's numbers were rounded on their way to the network, so the box to prove
    is slightly larger than asked, and the box for counterexamples slightly smaller.
    """
    dom, dtype = net.dom, precision_of(net)
    wide = map_leaves(lambda a: a.astype(DOUBLE) if a.dtype.kind == "f" else a, xs)
    near, centres = perturbation.around(dom, wide), flat(dom, wide).astype(DOUBLE)
    entries = np.arange(centres.shape[1])[None]
    originals = np.broadcast_to(entries if originals is None else originals, centres.shape)
    is_fixed = ~live_entries(dom, wide) | (originals != entries)
    is_fixed |= perturbation.frozen(xs) if perturbation.frozen else False
    is_whole = is_token(dom, wide)[None] | (perturbation.is_whole & (centres % 1 == 0))

    def box(roundings: int) -> Box:
        grown = near.ends(dom, wide, slack=roundings * float(np.finfo(dtype).eps))
        pairs = zip(near.ends(dom, wide), grown, strict=True)
        ends = (np.where(is_whole, flat(dom, exact), flat(dom, end)) for exact, end in pairs)
        return Box(*(np.where(is_fixed, centres, end) for end in ends))

    outer, inner, groups = box(1), box(-2), dict[tuple[bytes, bytes], list[int]]()
    check_ends(outer)
    for row in range(len(centres)):
        groups.setdefault((is_whole[row].tobytes(), originals[row].tobytes()), []).append(row)
    for rows in map(np.array, groups.values()):
        domain = is_whole[rows[0]], None, originals[rows[0]]
        region = Region.of_entries(outer[rows], inner[rows], dtype, centres[rows], *domain)
        frame = map_leaves(itemgetter(rows), frame_like(dom, wide, dtype))
        yield rows, TypedRegion(dom, frame, region)


def _verify_groups(
    net: Network, groups: list[tuple[Ints, TypedRegion]], claim: Claim, clock: Clock, seed: int
) -> Verification:
    """Verify the claim on each batch of rows in `groups` in turn, and merge the results.

    A batch may use up to four times its proportional share of the time that is left.
    """
    verifier, sizes, each = Verifier(net), [len(rows) for rows, _ in groups], []
    for done, (_, typed) in enumerate(groups):
        share = 1 if done == len(groups) - 1 else min(0.9, 4 * sizes[done] / sum(sizes[done:]))
        each.append(verifier._verify_typed(typed, claim, clock.share(share, not groups[1:]), seed))
    if len(each) == 1:
        return each[0]
    order = np.argsort(np.concatenate([rows for rows, _ in groups]))

    def joined(ranges: list[Any]) -> Any:
        if any(both is None for both in ranges):
            return None
        return tuple(np.concatenate(ends)[order] for ends in zip(*ranges, strict=True))

    pairs = zip(groups, each, strict=True)
    return Verification(
        np.array([word for part in each for word in part.verdicts], object)[order].tolist(),
        {int(rows[i]): x for (rows, _), part in pairs for i, x in part.counterexamples.items()},
        joined([part.proved_range for part in each]),
        joined([part.found_range for part in each]),
        proved_share=float(np.average([part.proved_share for part in each], weights=sizes)),
    )
