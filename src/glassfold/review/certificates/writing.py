"""Makes the certificate of an answer about a table's model, by finding a proof for each draft."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from glassfold.errors import counted
from glassfold.formats.container import MAIN, document_bytes
from glassfold.formats.term_json import encode
from glassfold.review.certificates.drafts import Draft, Json
from glassfold.review.certificates.status import refusal
from glassfold.tasks.records import to_json
from glassfold.verification.certificates.guided import find_guided
from glassfold.verification.certificates.search import Found, find_tree
from glassfold.verification.clock import Clock, on_all_cores
from glassfold.verification.guarantees.trails import Guide
from glassfold.verification.result import PROVED
from glassfold.verification.specifications import TILTS
from glassfold_check.kernel.trees import LEAF, Case, Tree
from glassfold_check.reading import FORMAT, KEY, ModelFile, Rejected, read_model
from glassfold_check.tables.claims import cases_of
from glassfold_check.tables.columns import Region, keys_of
from glassfold_check.tables.models import Models, enclose
from glassfold_check.tables.statements import Statement
from glassfold_check.tables.witnesses import good_witnesses

SECONDS = 120.0
_TILTS = [*TILTS.tolist(), 1 / 3, 3.0, 1 / 9, 9.0]  # the last are those of a repair's clamps
_FEW_VALUES, _FEW_CASES = 512, 2000


class Certified(NamedTuple):
    data: bytes | None  # None if nothing could be certified
    left_out: list[str]


def read_covered(model: bytes) -> ModelFile:
    """Read a model's file as the checker does. Refuse it if no answer can have a certificate."""
    try:
        file = read_model(model)
        anything = {"spans": [[0.0, 0.0]], "step": 1.0, "missing": False}
        region = {
            column["name"]: {"values": [*keys_of(column), None]} if "levels" in column else anything
            for column in file.task["columns"]
        }
        with np.errstate(all="ignore"):
            Models([file], Region(region, [file.task]), False)
    except Rejected as error:
        raise refusal(str(error)) from None
    return file


def _ways(statement: Statement) -> Iterator[tuple[Json, float]]:
    """Yield the ways to try, the quickest first, each with the most nodes that a root may have."""
    kind = statement.kind
    has_rows = statement.rows is not None
    has_steps = bool(statement.files[0].task.get("steps"))
    if kind == "order":
        leads = [{"leads": True}] * (len(statement.target.labels) > 2)
        yield from (({"hull": True} | way, 1) for way in [*leads, {}])
        variables = [
            statement.region.domain.variables[i] for i in statement.region.places(statement.free)
        ]
        is_few = all(
            each.count(each.starts[:1], each.stops[-1:]) <= _FEW_VALUES for each in variables
        )
        if has_steps and is_few:  # slopes have half as many cases
            yield {}, _FEW_CASES / 4
        yield {"values": is_few}, np.inf
    elif kind in ("ignores", "agrees"):
        tilts = {"tilts": _TILTS} if statement.target.labels and statement.claim["within"] else {}
        if has_steps or has_rows:
            yield tilts | {"hull": True}, _FEW_CASES if has_steps and not has_rows else 1
        if has_rows and kind == "ignores" and statement.claim["within"] is None:
            yield {"labels": True}, np.inf
        yield tilts | {"carried": True}, np.inf
    else:
        yield {"labels": kind == "steady" and statement.claim["within"] is None}, np.inf


def _labels(draft: Draft, statement: Statement) -> np.ndarray:
    """Return the decision at each row."""
    if draft.labels is not None:
        return draft.labels.astype(np.int16)
    models, count = statement.models(False), len(statement.target.labels)
    leads = models.leads([(label, 0) for label in range(1, count)])
    assert statement.rows is not None
    centres = enclose(models.run(leads), leads, statement.rows, is_tight=False).centre
    return np.pad(centres, [(0, 0), (1, 0)]).argmax(1).astype(np.int16)


class _Proof(NamedTuple):
    """A statement with a tree for each of its cases, and which of its roots they prove."""

    statement: Statement
    trees: list[tuple[Case, Found]]
    is_proved: np.ndarray

    def written(self, is_kept: np.ndarray) -> Draft:
        """Return the statement for only some of its rows, with its trees."""
        statement, trees = self.statement, []
        whole = Draft(statement.given, dict(statement.arrays))
        arrays = (whole if is_kept.all() else whole.of_rows(is_kept)).arrays
        for case, found in self.trees:
            kept = is_kept if case.rows is None else is_kept[case.rows]
            if kept.any():
                trees.append(found.tree if kept.all() else found.of(kept))
        for k, tree in enumerate(trees):
            if np.any(tree.kinds != LEAF) or len(tree.places) or tree.tightens.any():
                arrays |= {f"{k}.{name}": x for name, x in zip(Tree._fields, tree, strict=True)}
        return Draft(statement.given, arrays)


def _try(
    statement: Statement, clock: Clock, most_nodes: float, goes_on: bool, guides: Sequence[Guide]
) -> _Proof:
    is_proved, trees = np.ones(len(statement.roots.lower), bool), []
    for k, case in enumerate(cases_of(statement)):
        if most_nodes == np.inf:
            found = find_guided(case, k, guides, clock)
        else:
            found = find_tree(case, clock, most_nodes)
        trees.append((case, found))
        is_proved[slice(None) if case.rows is None else case.rows] &= found.is_closed
        if not (is_proved.any() or goes_on):
            break
    return _Proof(statement, trees, is_proved)


def _by_steps(guide: Guide, statement: Statement) -> Guide:
    """Convert a guide's cuts of an ordered column, in whose place the checker counts steps."""
    (i,), by_values = statement.region.places(statement.free), statement.way.get("values")
    if by_values:
        cuts = statement.region.domain.variables[i].values().searchsorted(guide.values) - 1.0
    else:  # the step k goes from 2k to 2k + 1
        vertices = statement.models(True).first_layers.vertices[i]
        steps, shares = np.divmod(np.interp(guide.values, vertices, range(len(vertices))), 1)
        cuts = 2 * steps + np.where(shares > 1e-9, shares + 2 * (shares > 1 - 1e-9) / 4, -0.5)
    return guide._replace(values=np.where(guide.variables == i, cuts, guide.values))


def _guides(draft: Draft, statement: Statement) -> Sequence[Guide]:
    """The two runs of `ignores` can be swapped, and the checker may take them so."""
    if statement.kind == "order":
        return [_by_steps(guide, statement) for guide in draft.guides]
    if statement.kind != "ignores":
        return draft.guides
    copied, count = statement.region.places(statement.free), len(statement.region.domain)
    swap = np.append(np.arange(count), copied).astype(int)
    swap[copied] = np.arange(count, len(swap))
    swapped = (x._replace(variables=swap.take(x.variables, mode="clip")) for x in draft.guides)
    return [*draft.guides, *swapped]


def _prove(draft: Draft, statement: Statement, clock: Clock, keeps_open: bool) -> Draft | None:
    """Return a draft with its proof, for those of its rows for which one is found."""
    for way, most_nodes in _ways(statement):
        if draft.guides and statement.kind == "order" and most_nodes < np.inf:
            continue  # the verifier had to split it
        labels = {"labels": _labels(draft, statement)} if way.pop("labels", False) else {}
        statement.way = {key: value for key, value in way.items() if value}
        statement.given = draft.given | {"way": statement.way}
        statement.arrays = draft.arrays | labels
        proof = _try(statement, clock, most_nodes, keeps_open, _guides(draft, statement))
        if proof.is_proved.all() or (keeps_open and most_nodes == np.inf):
            return proof.written(proof.is_proved | True)
        if proof.is_proved.any() and most_nodes == np.inf:
            kept = proof.written(proof.is_proved)
            if not labels or len(set(kept.arrays["labels"])) == len(set(labels["labels"])):
                return kept
            fewer = draft.of_rows(proof.is_proved)  # whose graph differs
            return _prove(
                fewer, Statement(fewer.given, fewer.arrays, statement.files), clock, keeps_open
            )
    return None


def _with_good_witnesses(draft: Draft, statement: Statement, left_out: list[str]) -> Draft | None:
    """Drop the witnesses that the checker cannot confirm, with the rows or columns of each."""
    if "witnesses" not in draft.arrays:
        return draft
    is_good, _ = good_witnesses(statement)
    if is_good.all():
        return draft
    left_out.append(f"{counted(int(np.sum(~is_good)), 'counterexample')} that rounding decides")
    if draft.given["verdict"] != PROVED:
        return draft.of_rows(is_good) if is_good.any() else None
    arrays = draft.arrays | {"witnesses": draft.arrays["witnesses"][is_good]}
    claim = dict(draft.given["claim"])
    if needed := claim.pop("needed", None):
        claim |= {"needed": np.array(needed, object)[is_good].tolist()} if is_good.any() else {}
    if not is_good.any():
        del arrays["witnesses"]
    return replace(draft, given=draft.given | {"claim": claim}, arrays=arrays)


def _other_file(draft: Draft) -> bytes:
    assert draft.other is not None
    (task, net), tensors = draft.other, dict[str, np.ndarray]()
    kept = {
        key: value for key, value in to_json(task).items() if key in ("is", "target", "columns")
    }
    return document_bytes({MAIN: encode(net, MAIN, tensors)}, {"task": kept}, tensors)


def _without_rounding(draft: Draft, statement: Statement, clock: Clock) -> Draft | None:
    """Prove a claim about rows in real arithmetic, if each row has a finite set of inputs. The
    verifier runs the model on those that rounding decides, which no bound on it can confirm."""
    variables, roots = statement.region.domain.variables, statement.roots
    counts = (x.count(roots.lower[:, i], roots.upper[:, i]) for i, x in enumerate(variables))
    if clock.is_up or statement.kind in ("nearest", "order") or not np.isfinite([*counts]).all():
        return None
    exact = draft.claiming({"rounding": False})
    return _prove(exact, Statement(exact.given, exact.arrays, statement.files), clock, False)


def _finished(
    draft: Draft, file: ModelFile, clock: Clock, keeps_open: bool, left_out: list[str]
) -> list[Draft]:
    """Return the statements, with their proofs, that certify as much of a draft as can be."""
    files = [file]
    if draft.other is not None:
        files.append(read_model(other := _other_file(draft)))
        draft = replace(draft, arrays=draft.arrays | {"other": np.frombuffer(other, np.uint8)})
    statement = Statement(draft.given, draft.arrays, files)  # which reads the model only once
    checked = draft if keeps_open else _with_good_witnesses(draft, statement, left_out)
    if checked is None or checked.given["verdict"] != PROVED:
        return [checked] if checked else []
    for done, change in enumerate([{}, *draft.weaker]):
        tried, turn = checked.claiming(change), 1 if done == len(draft.weaker) else 0.4
        statement = Statement(tried.given, tried.arrays, files) if change else statement
        if proved := _prove(tried, statement, clock.share(turn), keeps_open):
            if done:
                left_out.append("the full extent of the bound, of which a weaker one is certified")
            break
    found, numbers = [proved] if proved else [], draft.arrays.get("numbers", np.zeros(0))
    is_lost = ~np.isin(numbers, proved.arrays.get("numbers", ()) if proved else ())
    lost = int(is_lost.sum())
    if lost and (
        exact := _without_rounding(
            checked.of_rows(is_lost) if proved else checked, statement, clock
        )
    ):
        found.append(exact)
        lost -= len(exact.arrays["numbers"])
    what = f"the proof of {draft.given['name']!r}" if "name" in draft.given else "the proof"
    why = "time ran out" if clock.is_up else "it may hold only by how the network happens to round"
    if lost or not found:
        left_out.append(what + f" for {counted(lost, 'row')}" * bool(found) + f", since {why}")
    return found


def certify(
    model: bytes | ModelFile, result: Any, seconds: float | None = None, keep_open: bool = False
) -> Certified:
    """Make the certificate of a result, given its model's file.

    With `keep_open`, a tree is written even if some leaves do not close, for the checker to reject.
    """
    file = read_model(model) if isinstance(model, bytes) else model
    clock, left_out = Clock(seconds or SECONDS), list[str]()
    parts = getattr(result, "guarantees", [result])
    drafts = [draft for part in parts for draft in part._drafts]
    statements, tensors = list[Json](), dict[str, np.ndarray]()
    for part in parts:
        if unknown := getattr(part, "counts", {}).get("unknown"):
            left_out.append(f"{counted(unknown, 'verdict')} of unknown")
    for done, draft in enumerate(drafts):
        try:
            with on_all_cores(), np.errstate(all="ignore"):
                turn = clock.share(min(1, 2 / (len(drafts) - done)))
                found = _finished(draft, file, turn, keep_open, left_out)
        except Rejected as error:
            found = []
            left_out.append(
                ", ".join([f"a statement, since {error}", *getattr(error, "__notes__", ())])
            )
        for finished in found:
            tensors |= {
                f"{len(statements)}.{name}": np.ascontiguousarray(x)
                for name, x in finished.arrays.items()
            }
            statements.append(finished.given)
    if not statements:
        return Certified(None, left_out or ["it claims nothing"])
    header = {"format": FORMAT, "kind": "table", "model": file.checksum, "statements": statements}
    return Certified(
        safetensors.numpy.save(tensors, {KEY: json.dumps(header, allow_nan=False)}), left_out
    )
