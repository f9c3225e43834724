"""Implements `Model.evaluate`, which scores a model and its baselines on labelled data."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from glassfold.core.primitives.weighted import precision_of
from glassfold.data.kinds import Data
from glassfold.data.spooling import Spool, blocks_of
from glassfold.review.evaluation import NETWORK, Evaluation, all_answers
from glassfold.review.labelled import map_labelled
from glassfold.review.origin import row_checksums
from glassfold.review.parts import ModelParts
from glassfold.review.scores import ScoredRows, evaluate, evaluate_rows
from glassfold.review.seen import Overlap, find_seen, note_chance_repeats
from glassfold.tasks.capabilities import Tabular
from glassfold.tasks.protocol import Examples

_Columns = Mapping[tuple[str, str], Any]  # a row's fields, and each network's answers


def evaluate_model(model: ModelParts, data: Data, training_data: Sequence[Data]) -> Evaluation:
    task, net, baselines, origin, *_ = model
    if isinstance(task, Tabular):
        evaluation = _evaluate_in_parts(model, task, data, training_data)
        return replace(evaluation, is_imported=bool(origin.imported))
    examples = task.examples(data)
    answers = all_answers(task, net, baselines, examples)
    seen = find_seen(origin, task, examples, data, training_data)
    note_chance_repeats(int(seen.by_chance.sum()), len(seen.rows))
    evaluation = evaluate(task, answers, examples, seen.rows, (net, baselines))
    return replace(evaluation, is_imported=bool(origin.imported), seen_estimate=seen.estimate)


def _evaluate_in_parts(
    model: ModelParts, task: Tabular, data: Data, training_data: Sequence[Data]
) -> Evaluation:
    """Score a table of any length. Only its end shows which rows were seen in training, so each
    row's answers and checksum are put by until then."""
    nets = {NETWORK: model.net, **model.baselines}
    precisions = {name: precision_of(net) for name, net in nets.items()}

    def score(rows: Examples) -> _Columns:
        answers = all_answers(task, model.net, model.baselines, rows)
        fields = {"ys": rows.ys, "keys": rows.keys, "checksums": row_checksums(task, rows)}
        fields |= {} if rows.weights is None else {"weights": rows.weights}
        return {("row", name): values for name, values in fields.items()} | {
            ("answers", name): values.astype(precisions[name]) for name, values in answers.items()
        }

    spools = _spooled(map_labelled(task, data, score))
    whole = _scored_rows(spools)
    identity = spools["row", "checksums"], spools["row", "keys"]
    overlap = Overlap.of(model.origin, task, *identity, data, training_data)
    note_chance_repeats(overlap.by_chance, len(whole.examples.ys))

    def unseen() -> ScoredRows:
        def kept(block: slice) -> _Columns:
            is_new = ~overlap.masks(block)[0]
            return {name: spool[block][is_new] for name, spool in spools.items()}

        blocks = blocks_of(len(whole.examples.ys), len(nets) * task.target.outputs)
        return _scored_rows(_spooled(map(kept, blocks)))

    evaluation = evaluate_rows(task, whole, overlap.seen, unseen, (model.net, model.baselines))
    return replace(evaluation, seen_estimate=overlap.estimate)


def _spooled(parts: Iterable[_Columns]) -> _Columns:
    spools = defaultdict[tuple[str, str], Spool](Spool)
    for part in parts:
        for name, values in part.items():
            spools[name].append(values)
    return dict(spools)


def _scored_rows(spools: _Columns) -> ScoredRows:
    answers = {name: spool for (kind, name), spool in spools.items() if kind == "answers"}
    ys, keys, weights = (spools.get(("row", name)) for name in ("ys", "keys", "weights"))
    examples = Examples(None, ys, keys, weights=weights)  # type: ignore[arg-type]
    return ScoredRows(answers, examples, spools["row", "checksums"])
