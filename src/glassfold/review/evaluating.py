"""Implements `Model.evaluate`, which scores a model and its baselines on labelled data."""

from collections.abc import Sequence
from dataclasses import replace

from glassfold.data.kinds import Data
from glassfold.review.evaluation import Evaluation, all_answers
from glassfold.review.parts import ModelParts
from glassfold.review.scores import evaluate
from glassfold.review.seen import find_seen, note_chance_repeats


def evaluate_model(model: ModelParts, data: Data, training_data: Sequence[Data]) -> Evaluation:
    task, net, baselines, origin, *_ = model
    examples = task.examples(data)
    answers = all_answers(task, net, baselines, examples)
    seen = find_seen(origin, task, examples, data, training_data)
    note_chance_repeats(seen.by_chance)
    evaluation = evaluate(task, answers, examples, seen.rows, (net, baselines))
    return replace(evaluation, is_imported=bool(origin.imported), seen_estimate=seen.estimate)
