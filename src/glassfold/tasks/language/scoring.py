"""Scores the tokens of a language model's prompt, by any of the attribution methods."""

from collections.abc import Collection
from typing import NamedTuple, final

import numpy as np

from glassfold.attribution.backward import AttributionMethod, Backward
from glassfold.attribution.blends import ABSENT
from glassfold.attribution.deeplift import DeepLift
from glassfold.attribution.gradients import Gradient, IntegratedGradients, quadrature
from glassfold.attribution.next_tokens import Runs, TokenTarget, score_tokens
from glassfold.attribution.shapley import CooperativeGame, GameMethod
from glassfold.core.term import Network
from glassfold.data.schema.word_spans import NO_WORD
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.tasks.language.questions import Question
from glassfold.tasks.language.runs import in_batches


class TokenScores(NamedTuple):
    """A score for each token of a prompt, and what they explain."""

    scores: Floats
    output: float
    baseline_output: float | None  # of the baselines as they are aligned with the prompt
    absorbed: float | None = None
    variances: Floats | None = None  # of scores that are sampled

    @staticmethod
    def of(question: Question, runs: Runs) -> "TokenScores":
        """Add up the runs of DeepLIFT's pass."""
        scores = runs.scores[:, : len(question.prompt.tokens)].sum(0, dtype=float)
        return TokenScores(scores, float(runs.output.sum()), float(runs.baseline_output.sum()))


def score_question(net: Network, question: Question, places: Collection[str] = ()) -> Runs:
    """Return DeepLIFT's pass over the question's runs, with the inner values at `places`."""
    given = question.x, question.baseline, question.target
    return score_tokens(net, *given, places=places) if places else _batched(net, DeepLift(), *given)


def token_scores(net: Network, question: Question, method: AttributionMethod) -> TokenScores:
    if isinstance(method, GameMethod):
        return _by_coalitions(net, question, method)
    if isinstance(method, IntegratedGradients):
        return _integrated(net, question, method.steps)
    if isinstance(method, DeepLift):
        return TokenScores.of(question, score_question(net, question))
    assert isinstance(method, Backward)
    x, target = question.runs([question.prompt.tokens])
    is_word = np.isin(range(x.shape[1]), np.flatnonzero(question.prompt.owners != NO_WORD))
    runs = _batched(net, method, x, np.where(is_word, ABSENT, x), target)
    absorbed = float(runs.absorbed.sum()) if method.promises_sum else None
    return TokenScores.of(question, runs)._replace(baseline_output=None, absorbed=absorbed)


def _batched(
    net: Network,
    method: Backward,
    x: Ints,
    baseline: Ints,
    target: TokenTarget,
    shares: Floats | None = None,
) -> Runs:
    each = [
        score_tokens(
            net,
            x[runs],
            baseline[runs],
            some,
            method=method,
            shares=None if shares is None else shares[runs],
        )
        for runs, some in in_batches(net, x, target)
    ]
    fields = ((runs.output, runs.baseline_output, runs.scores, runs.absorbed) for runs in each)
    joined = [np.concatenate(field)[: len(x)] for field in zip(*fields, strict=True)]
    return Runs(joined[0], joined[1], joined[2], {}, joined[3])


def _integrated(net: Network, question: Question, steps: int) -> TokenScores:
    (points,), (weights,) = quadrature(steps, steps)
    runs, at = np.divmod(np.arange(len(question.x) * steps), steps)
    positions, tokens, signs, logits = question.target
    target = TokenTarget(positions[runs], tokens[runs], signs[runs] * weights[at, None], logits)
    found = _batched(net, Gradient(), question.x[runs], question.baseline[runs], target, points[at])
    output, *others = question.values(net, [question.prompt.tokens, *question.baselines.aligned])
    return TokenScores(TokenScores.of(question, found).scores, output, float(np.mean(others)))


@final
class _WordGame(CooperativeGame):
    """The game whose players are the words in which a prompt differs from one baseline."""

    def __init__(self, net: Network, question: Question, baseline: Ints) -> None:
        self._net, self._question, self._baseline = net, question, baseline
        self._differs = question.prompt.tokens != baseline
        self._players, self._player_of_token = np.unique(
            question.prompt.owners[self._differs], return_inverse=True
        )
        ends = question.values(net, [question.prompt.tokens, baseline])
        self.output, self.baseline_output = ends.tolist()

    def __len__(self) -> int:
        return len(self._players)

    def payoffs(self, coalitions: Bools) -> Floats:
        present = np.ones((len(coalitions), len(self._baseline)), bool)
        present[:, self._differs] = coalitions[:, self._player_of_token]
        prompts = [*np.where(present, self._question.prompt.tokens, self._baseline)]
        return self._question.values(self._net, prompts) if prompts else np.zeros(0)

    def spread(self, values: Floats) -> Floats:
        """Divide each player's value equally among its tokens."""
        by_token, players = np.zeros(len(self._baseline)), self._player_of_token
        by_token[self._differs] = values[players] / np.bincount(players)[players]
        return by_token


def _by_coalitions(net: Network, question: Question, method: GameMethod) -> TokenScores:
    games = [_WordGame(net, question, baseline) for baseline in question.baselines.aligned]
    scores, variances = np.zeros((2, len(question.prompt.tokens)))
    for game in games:
        values, variance = method.values(game)
        scores += game.spread(values) / len(games)
        variances += 0 if variance is None else game.spread(variance) / len(games) ** 2
    at_baseline = float(np.mean([game.baseline_output for game in games]))
    return TokenScores(scores, games[0].output, at_baseline, variances=variances)
