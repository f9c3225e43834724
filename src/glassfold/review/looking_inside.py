"""Implements `explain --inside`, which scores a transformer's layers, heads or neurons."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from glassfold.attribution.places import layer_name
from glassfold.core.term import Network
from glassfold.core.types import Seq, Token, atoms
from glassfold.core.values import lengths_of
from glassfold.errors import GlassfoldError
from glassfold.layers.causal_transformer import EMBED
from glassfold.ndarrays import Floats, Ints
from glassfold.patching.comparisons import Comparison, compare_examples
from glassfold.patching.confirming import patching_effects
from glassfold.patching.parts import Parts
from glassfold.progress import progress_bar
from glassfold.review.explainer import Explainer
from glassfold.review.inner_scores import InnerScores, Looking

# One pass over all the rows. It yields each batch with the number of positions of each run.
Passes = Callable[[], Iterable[tuple[Comparison, Ints]]]


def check_parts(net: Network, kind: str) -> None:
    """Raise an error, before any work is done, unless the network has parts of this kind."""
    Parts.of(net, kind)


def score_parts(
    parts: Parts,
    passes: Passes,
    rows: int,
    tokens: Sequence[Sequence[str]],
    confirm: int | None,
    progress: bool | None,
) -> InnerScores:
    """Average the parts' scores over so many rows, and confirm the highest.

    `tokens` names each row's positions. It is read only after a pass.
    """
    scores, skips, gap = np.zeros(len(parts.names)), np.zeros(len(parts.branches)), 0.0
    by_position: dict[str, Floats] = {}
    kept, count = [], 0
    with progress_bar(progress if rows > 1 else False) as show:
        for count, (comparison, lengths) in enumerate(passes(), 1):
            scores += parts.scores(comparison) / rows
            skips += parts.skips(comparison) / rows
            change = comparison.output.astype(float) - comparison.baseline_output
            gap += comparison.weights @ change / rows
            for name, each in parts.by_position(comparison).items():
                total = by_position.get(name, np.zeros((each.shape[1], 0)))
                width = max(total.shape[1], *lengths)
                by_position[name] = total = np.pad(total, [(0, 0), (width - total.shape[1], 0)])
                for run, length in zip(each, lengths, strict=True):  # lined up at their ends
                    total[:, width - length :] += run[:, :length] / rows
            kept = [(comparison, lengths)] if count == 1 else []  # more would fill the memory
            show(count, None, f"{count:,} batches")
    if not np.isfinite([gap, *scores]).all():
        raise GlassfoldError("The output, or the scores of the parts, are NaN or infinite.")
    entries = [
        {"part": n, "score": s + 0.0} for n, s in zip(parts.names, scores.tolist(), strict=True)
    ]
    if confirm:
        chosen = np.argsort(-abs(scores), kind="stable")[:confirm].tolist()
        effects = np.zeros(len(chosen))
        with progress_bar(progress) as show:
            for done, (comparison, _) in enumerate(kept or passes()):
                show(done, count, "patching")
                effects += patching_effects(comparison, parts, chosen) / rows
        for part, effect in zip(chosen, effects.tolist(), strict=True):
            entries[part]["confirmed"] = effect
    starts = np.cumsum([0, *(len(branch.parts) for branch in parts.branches[:-1])])
    misses = gap - skips - np.add.reduceat(scores, starts)
    skipping = [
        {"part": layer_name(branch.layer, f"{branch.name}_skip"), "score": float(score)}
        for branch, score in zip(parts.branches, skips, strict=True)
    ]
    residual, names = (
        float(max(misses, key=abs)),
        (_common_labels(tokens), stream_names(len(parts.blocks))),
    )
    return InnerScores(parts.kind, entries, skipping, residual, *names, by_position)


def stream_names(layers: int) -> list[str]:
    return [EMBED, *map(layer_name, range(layers))]


def _common_labels(tokens: Sequence[Sequence[str]]) -> list[str]:
    """Line rows up at their ends, and name each position by its token if all have the same."""
    labels = []
    for position in range(-max(map(len, tokens)), 0):
        one, *others = {row[position] if -position <= len(row) else None for row in tokens}
        labels.append(f"@{position}" if others or one is None else one)
    return labels


def score_parts_of_rows(explainer: Explainer, positions: Ints, asked: Looking) -> InnerScores:
    """Score the parts of any model but a language model, over these rows of the explainer's."""
    assert asked.inside is not None
    subject = explainer.subject
    parts, tokens = Parts.of(subject.outputs.net, asked.inside), list[list[str]]()
    dom = subject.outputs.net.dom
    first = next(atoms(dom))  # the tokens, which their types or other inputs may follow
    reads_tokens = isinstance(first, Seq) and isinstance(first.item, Token)

    def passes() -> Iterator[tuple[Comparison, Ints]]:
        labels: dict[int, list[str]] = {}
        for some in subject.in_parts(positions):
            problem = explainer.whole_problem(some)
            for batch, comparison in compare_examples(problem, parts.keys):
                lengths = np.asarray(lengths_of(comparison.taps[parts.streams[0].key].point))
                features = batch.features(dom)
                for position, length, owners in zip(
                    some[batch.rows], lengths, features, strict=False
                ):
                    labels[position] = [f"@{i}" for i in range(length)]
                    if reads_tokens:
                        names = [each.name for each in subject.picture(position).features()]
                        for i in np.flatnonzero(np.isin(owners[:length], range(len(names)))):
                            labels[position][i] = names[owners[i]]
                yield comparison, lengths * (comparison.weights > 0)
        tokens[:] = labels.values()

    return score_parts(parts, passes, len(positions), tokens, asked.confirm, explainer.progress)
