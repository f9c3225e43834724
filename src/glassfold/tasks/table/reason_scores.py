"""Computes the attribution scores that rank the reason codes of a table's predictions."""

import numpy as np

from glassfold.attribution.deeplift import DeepLift
from glassfold.attribution.embedded import scores_of_embeddings
from glassfold.attribution.problem import Problem
from glassfold.attribution.scoring import score_batches
from glassfold.core.batches.entries import flat
from glassfold.ndarrays import Floats, Ints
from glassfold.tasks.subject import Subject


def score_columns(subject: Subject, outputs: Ints) -> Floats:
    """Return each column's DeepLIFT score for the chosen outputs, as rows × columns."""
    net, (xs, owners) = subject.outputs.net, subject.inputs(np.arange(len(outputs)))
    if subject.embedded is not None:
        entries = scores_of_embeddings(net, xs, subject.embedded.background[0], outputs)
    else:
        problem = Problem.of(net, xs, background=subject.background, output=outputs)
        entries = np.zeros((len(outputs), len(np.hstack(owners))))
        for part in score_batches(problem, DeepLift()):
            entries[part.batch.rows] = flat(net.dom, part.attribution.scores)[
                : len(part.batch.rows)
            ]
    owners = np.hstack(owners)
    scores = np.zeros((owners.max() + 1, len(outputs)))
    np.add.at(scores, owners, entries.T)
    return scores.T
