"""The linear baseline of a table. Its categories are sparse, so they may be many."""

import numpy as np

from glassfold.core.term import Network
from glassfold.core.wiring import Wire, graph
from glassfold.data.schema.targets import Target
from glassfold.layers.dense import layer
from glassfold.tasks import baselines, outputs
from glassfold.tasks.protocol import Examples
from glassfold.tasks.table.features import features
from glassfold.tasks.table.layout import Layout
from glassfold.tasks.table.networks.embeddings import Entries, lookup


def linear(
    target: Target, layout: Layout, train: Examples, validation: Examples, final: Examples
) -> Network:
    """Logistic or ridge regression on the `final` rows, with the penalty that the others choose."""
    from scipy.sparse import csr_array, hstack

    firsts, standardised = np.cumsum([0, *layout.sizes]), None
    if layout.numeric:
        standardised = features(final.xs[0], [], [], layout.wild()).init(layout.dom[:1])

    def design(examples: Examples) -> baselines.Design:
        numbers, tokens = Entries.of(examples.xs)
        if standardised is not None:
            numbers = np.asarray(standardised.batch((numbers,), batch_size=1024))
        columns, ends = (
            (tokens + firsts[None, :-1]).ravel(),
            np.arange(len(tokens) + 1) * len(layout.sizes),
        )
        indices = (each.astype(np.int32) for each in (columns, ends))
        hot = csr_array((np.ones(len(columns), np.float32), *indices), (len(tokens), firsts[-1]))
        is_sparse = hot.shape[1] > 3 * (numbers.shape[1] + tokens.shape[1])
        x = (
            hstack([csr_array(numbers), hot], "csr")
            if is_sparse
            else np.hstack([numbers, hot.toarray()])
        )
        return baselines.Design(x, examples.ys, examples.weights)

    more = None if final is train else lambda: design(final)
    transition = baselines.linear_map(target, design(train), design(validation), more)
    width = transition.shape[1] - firsts[-1] - 1
    on_numbers, *on_tokens, bias = np.split(transition, width + firsts, axis=1)
    parts = [lookup(weights.T) for weights in on_tokens]
    if standardised is not None:
        parts.insert(
            0, graph(lambda x: standardised((x,))) >> layer(np.hstack([on_numbers, 0 * bias]))
        )

    def linear(*given: Wire) -> Wire:
        first, *rest = (part(x) for part, x in zip(parts, given, strict=True))
        return sum(rest, first) + bias[:, 0]

    return outputs.in_units(target, graph(linear).init(layout.dom))
