"""Fits a table's linear baseline, with sparse one-hot columns so that categories may be many."""

import numpy as np

from glassfold.core.term import Network, Term
from glassfold.core.wiring import Wire, graph
from glassfold.data.schema.targets import Target
from glassfold.layers.dense import layer
from glassfold.tasks import baselines, outputs
from glassfold.tasks.protocol import Examples
from glassfold.tasks.table.features import build_preprocessing
from glassfold.tasks.table.layout import Entries, Layout
from glassfold.tasks.table.networks.embeddings import lookup


def linear(
    target: Target, layout: Layout, train: Examples, validation: Examples, final: Examples
) -> Network:
    """Fit logistic or ridge regression to the `final` rows, with a penalty set by validation.

    The penalty is chosen by fitting on the `train` rows and scoring on the `validation` rows.
    """
    from scipy.sparse import csr_array

    firsts, standardised = np.cumsum([0, *layout.sizes]), None
    if layout.numeric:
        standardised = build_preprocessing(final.xs[0], [], [], layout.outlier_columns()).init(
            layout.dom[:1]
        )

    def design(examples: Examples) -> baselines.Design:
        numbers, tokens = Entries.of(examples.xs)
        if standardised is not None:
            numbers = np.asarray(standardised.batch((numbers,), batch_size=1024))
        (rows, width), each = numbers.shape, numbers.shape[1] + tokens.shape[1]
        values, columns = (
            np.ones((rows, each), np.float32),
            np.tile(np.arange(each, dtype=np.int32), (rows, 1)),
        )
        values[:, :width], columns[:, width:] = numbers, tokens + (width + firsts[None, :-1])
        ends = np.arange(rows + 1, dtype=np.int32) * each
        x = csr_array((values.ravel(), columns.ravel(), ends), (rows, width + firsts[-1]))
        x = x if x.shape[1] > 3 * each else x.toarray()
        return baselines.Design(x, examples.ys, examples.weights)

    if not baselines.tries_penalties(len(train.ys) * len(layout.flat_owners), target):
        train = final  # no penalty is chosen, so a second large matrix would only take memory
    more = None if final is train else lambda: design(final)
    transition = baselines.fit_linear_map(target, design(train), design(validation), more)
    width = transition.shape[1] - firsts[-1] - 1
    on_numbers, *on_tokens, bias = np.split(transition, width + firsts, axis=1)
    parts: list[Term] = [lookup(weights.T) for weights in on_tokens]
    if standardised is not None:
        parts.insert(
            0, graph(lambda x: standardised((x,))) >> layer(np.hstack([on_numbers, 0 * bias]))
        )

    def linear(*given: Wire) -> Wire:
        first, *rest = (part(x) for part, x in zip(parts, given, strict=True))
        return sum(rest, first) + bias[:, 0]

    return outputs.in_units(target, graph(linear).init(layout.dom))
