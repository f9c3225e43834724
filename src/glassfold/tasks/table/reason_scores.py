"""Computes the attribution scores that rank the reason codes of a table's predictions."""

from dataclasses import replace

import numpy as np

from glassfold.attribution.embedded import scores_of_embeddings
from glassfold.attribution.problem import Problem
from glassfold.attribution.scoring import score_batches, usual_method
from glassfold.core.batches.entries import flat
from glassfold.ndarrays import Floats, Ints
from glassfold.tasks.subject import Adjusted, Subject


def score_reasons(subject: Subject, outputs: Ints) -> Adjusted:
    """Return the scores of the columns, and after them those of any steps that keep claims."""
    if (stepped := subject.stepped) is None:
        count = len(outputs)
        return Adjusted(score_columns(subject, outputs), np.zeros(count), np.full(count, -1))
    return stepped.adjust(np.arange(len(outputs)), outputs, score_columns(stepped.base, outputs))


def score_columns(subject: Subject, outputs: Ints) -> Floats:
    """Return each column's score for the chosen outputs, as `explain` gives it: rows × columns."""
    if subject.blend:
        return np.add(*(score_columns(part, outputs) for part in subject.blend))
    net, (xs, owners) = subject.outputs.net, subject.inputs(np.arange(len(outputs)))
    if subject.embedded is not None:
        entries = scores_of_embeddings(net, xs, subject.embedded.background[0], outputs)
    else:
        problem = Problem.of(net, xs, background=subject.background, groups=owners)
        problem = replace(problem, index=outputs.astype(np.int32))
        entries = np.zeros((len(outputs), len(np.hstack(owners))))
        for part in score_batches(problem, usual_method(problem)):
            rows = part.batch.rows
            entries[rows] = flat(net.dom, part.attribution.scores)[: len(rows)]
    owners = np.hstack(owners)
    scores = np.zeros((owners.max() + 1, len(outputs)))
    np.add.at(scores, owners, entries.T)
    return scores.T
