"""Scores a language model by its perplexity on texts, beside that of their tokens' frequencies."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from glassfold.core.term import Network
from glassfold.decoding.language_models import Tokens, token_log_probabilities
from glassfold.errors import GlassfoldError
from glassfold.ndarrays import Floats


def losses(net: Network, texts: Sequence[Tokens], longest: int) -> pd.DataFrame:
    """Return each text's total log loss, and how many tokens that is of: all but its first.

    A text of over `longest` tokens is read in windows that overlap by half.
    """
    windows = [(row, *each) for row, text in enumerate(texts) for each in _windows(text, longest)]
    logs: list[list[Floats]] = [[] for _ in texts]
    scored = token_log_probabilities(net, [tokens for _, tokens, _ in windows])
    for (row, _, new), each in zip(windows, scored, strict=True):
        logs[row].append(each[-new:])
    return _totals([np.concatenate(each) for each in logs])


def _windows(text: Tokens, longest: int) -> list[tuple[Tokens, int]]:
    """Return each window of a text, and how many of its last tokens no earlier one scores."""
    stops = [*range(longest, len(text), max(1, longest // 2)), len(text)]
    pairs = zip([1, *stops], stops, strict=False)
    return [(text[max(0, stop - longest) : stop], stop - done) for done, stop in pairs]


def frequency_losses(texts: Sequence[Tokens], vocabulary: int) -> pd.DataFrame:
    """Like `losses`, for a guess by how often each token comes elsewhere in these texts.

    Tokens that come only once stand for those that never do, as in Good–Turing smoothing.
    """
    counts = np.bincount(np.concatenate([text[1:] for text in texts]), minlength=vocabulary)
    unseen = 1 + np.sum(counts == 1)
    chances = (np.maximum(counts - 1, 0) + unseen / vocabulary) / (counts.sum() - 1 + unseen)
    return _totals([np.log(chances[text[1:]]) for text in texts])


def _totals(logs: Sequence[Floats]) -> pd.DataFrame:
    totals = [-each.sum(dtype=float) for each in logs]
    if not np.isfinite(totals).all():
        raise GlassfoldError("The network gives NaN, so it cannot be scored. Check its weights.")
    return pd.DataFrame({"loss": totals, "tokens": [*map(len, logs)]})


def perplexity_metrics(answers: pd.DataFrame) -> dict[str, float]:
    loss = float(answers["loss"].sum() / answers["tokens"].sum())
    return {"perplexity": float(np.exp(min(loss, 700))), "log_loss": loss}
