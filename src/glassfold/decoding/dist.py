"""The monad of finite distributions, in which Esteves defines decoding."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar, final

import numpy as np

from glassfold.errors import GlassfoldError, whole_number

A = TypeVar("A")
B = TypeVar("B")
S = TypeVar("S")

MOST_OUTCOMES = 100_000


@final
class Dist(Generic[A]):
    """A finite probability distribution. Weights are normalised, and equal outcomes are merged.

    Probabilities are kept as logarithms, so a long run of small ones does not vanish.

    Args:
        weights: A dict from each outcome to its weight, or pairs `(outcome, weight)`. A weight is
            finite and not negative, and an outcome of weight 0 is left out.

    Example:
        >>> die = gf.Dist({face: 1 for face in range(1, 7)})
        >>> total = die.bind(lambda first: die.map(lambda second: first + second))
        >>> total.most_likely(1), round(total.condition(lambda n: n > 10).expectation(), 2)
        ([(7, 0.1666...)], 11.33)
    """

    __slots__ = ("_entries",)

    def __init__(self, weights: Mapping[A, float] | Iterable[tuple[A, float]]) -> None:
        pairs = list(_pairs(weights))
        if not all(0 <= weight < math.inf for _, weight in pairs):
            raise GlassfoldError(
                "The weights of a distribution must be finite and not negative, but one of those "
                "given is negative, infinite or NaN."
            )
        self._entries = _normalise((x, math.log(weight)) for x, weight in pairs if weight)

    @staticmethod
    def from_logs(logs: Mapping[B, float] | Iterable[tuple[B, float]]) -> "Dist[B]":
        """Make a distribution from the logarithms of its weights, such as a network's logits.

        Args:
            logs: A dict from each outcome to the natural logarithm of its weight, or pairs of
                these. An outcome at −∞ is left out.

        Returns:
            The Dist whose probabilities are the softmax of `logs`.

        Example:
            >>> gf.Dist.from_logs(enumerate([0.0, 2.0]))
            Dist({1: 0.8808, 0: 0.1192})
        """
        dist: Dist[B] = object.__new__(Dist)
        dist._entries = _normalise(_pairs(logs))
        return dist

    @staticmethod
    def unit(outcome: B) -> "Dist[B]":
        """Return the distribution in which one outcome is certain.

        Args:
            outcome: The only value that can come out.

        Returns:
            The Dist that gives it probability 1. It is the unit of `bind`.

        Example:
            >>> gf.Dist.unit("heads")
            Dist({'heads': 1})
        """
        return Dist.from_logs([(outcome, 0.0)])

    def map(self, function: Callable[[A], B]) -> "Dist[B]":
        """Return the distribution of `function(x)`, where `x` is drawn from this distribution.

        Args:
            function: A function from an outcome to a new outcome.

        Returns:
            A Dist over the new outcomes. Those that are equal are merged, and their chances add.

        Example:
            >>> die = gf.Dist({face: 1 for face in range(1, 7)})
            >>> die.map(lambda face: face > 4)
            Dist({False: 0.6667, True: 0.3333})
        """
        return Dist.from_logs((function(x), log) for x, log in self._entries.values())

    def bind(self, function: Callable[[A], "Dist[B]"]) -> "Dist[B]":
        """Return the distribution of `y`: draw `x` from `self`, and then `y` from `function(x)`.

        Args:
            function: A function from an outcome to the Dist of what follows it.

        Returns:
            The Dist of the second draw, summed over all outcomes of the first.

        Example:
            >>> coins = {"fair": gf.Dist({"heads": 1, "tails": 1}), "trick": gf.Dist.unit("heads")}
            >>> gf.Dist({"fair": 1, "trick": 1}).bind(lambda name: coins[name])
            Dist({'heads': 0.75, 'tails': 0.25})
        """
        return Dist.from_logs(self._joint_outcomes(function))

    def _joint_outcomes(self, function: Callable[[A], "Dist[B]"]) -> Iterator[tuple[B, float]]:
        """Yield `(y, log p(x, y))` for each outcome `x` of `self` and each `y` of `function(x)`."""
        for x, log in self._entries.values():
            following = function(x)
            if not isinstance(following, Dist):
                raise GlassfoldError(
                    f"The function must return a Dist for each outcome, not {following!r}."
                )
            yield from ((y, log + more) for y, more in following._entries.values())

    @staticmethod
    def unfold(
        step: Callable[[S], "Dist[tuple[B, S] | None]"], seed: S, *, most: int = MOST_OUTCOMES
    ) -> "Dist[tuple[B, ...]]":
        """Repeat a random step until it stops, and return the distribution of its outputs.

        This is the monadic unfold.

        Args:
            step: A function from a seed to a Dist, each of whose outcomes is None or a pair
                `(output, next seed)`.
            seed: The value to start from.
            most: The unfold is refused past this many outcomes or steps.

        Returns:
            A Dist over the tuples of outputs.

        Example:
            >>> def toss(left):
            ...     return gf.Dist({None: 1, ("heads", left - 1): 1} if left else {None: 1})
            >>> gf.Dist.unfold(toss, 2)
            Dist({(): 0.5, ('heads',): 0.25, ('heads', 'heads'): 0.25})
        """
        stopped: list[tuple[tuple[B, ...], float]] = []
        going: list[tuple[tuple[B, ...], S, float]] = [((), seed, 0.0)]
        for _ in range(whole_number("most", most)):
            paths, going = going, []
            for outputs, state, log in paths:
                for move, more in Dist.unit(state)._joint_outcomes(step):
                    if move is None:
                        stopped.append((outputs, log + more))
                    else:
                        going.append(((*outputs, move[0]), move[1], log + more))
                if len(stopped) + len(going) > most:
                    break
            if len(stopped) + len(going) > most:
                break
            if not going:
                return Dist.from_logs(stopped)
        raise GlassfoldError(
            f"This unfold has more than {most:,} outcomes or steps. Make its step function stop "
            "sooner, or raise most=."
        )

    def condition(self, evidence: Callable[[A], bool | float]) -> "Dist[A]":
        """Update the distribution on some evidence, by Bayes' rule.

        Args:
            evidence: A function from an outcome to True or False, or to a number of at least 0. It
                must allow at least one outcome.

        Returns:
            The Dist given the evidence: each probability times its likelihood, normalised again.

        Example:
            >>> coin = gf.Dist({"fair": 1, "trick": 1})
            >>> coin.condition(lambda name: 0.5 if name == "fair" else 1.0)  # it showed heads
            Dist({'trick': 0.6667, 'fair': 0.3333})
        """
        weighed = [(x, log, float(evidence(x))) for x, log in self._entries.values()]
        if not all(0 <= weight < math.inf for _, _, weight in weighed):
            raise GlassfoldError(
                "A likelihood must be finite and not negative. Check what the evidence function "
                "given to condition returns."
            )
        if not any(weight for _, _, weight in weighed):
            raise GlassfoldError(
                "Cannot condition on evidence that no outcome allows: the function given to "
                "condition returns False or 0 for every outcome."
            )
        return Dist.from_logs((x, log + math.log(weight)) for x, log, weight in weighed if weight)

    def expectation(self, function: Callable[[A], Any] = lambda x: x) -> Any:
        """Return the mean of `function(x)`, with each outcome `x` weighted by its probability.

        Args:
            function: A function from an outcome to a number or an array. By default it is the
                outcome itself.

        Returns:
            A number, or an array if `function` gives arrays.

        Example:
            >>> die = gf.Dist({face: 1 for face in range(1, 7)})
            >>> round(die.expectation(), 2), round(die.expectation(lambda face: face**2), 2)
            (3.5, 15.17)
        """
        return sum(probability * function(x) for x, probability in self.items())

    def sample(self, count: int, *, seed: int | np.random.Generator = 0) -> list[A]:
        """Draw outcomes at random by their probabilities, each independently of the others.

        Args:
            count: How many to draw.
            seed: A whole number, or a NumPy `Generator`. The same number gives the same draws.

        Returns:
            A list of `count` outcomes.

        Example:
            >>> draws = gf.Dist({"heads": 9, "tails": 1}).sample(1000, seed=1)
            >>> len(draws), round(draws.count("heads") / 1000, 1)
            (1000, 0.9)
        """
        outcomes, chances = zip(*self.items(), strict=True)
        draws = np.random.default_rng(seed).choice(
            len(outcomes), whole_number("count", count, least=0), p=chances
        )
        return [outcomes[draw] for draw in draws]

    def most_likely(self, count: int | None = None) -> list[tuple[A, float]]:
        """Return outcomes with their probabilities, the likeliest first.

        Args:
            count: The most outcomes to give. By default all are given.

        Returns:
            A list of pairs `(outcome, probability)`.

        Example:
            >>> weather = gf.Dist({"snow": 1, "rain": 6, "sun": 3})
            >>> [(outcome, round(p, 2)) for outcome, p in weather.most_likely(2)]
            [('rain', 0.6), ('sun', 0.3)]
        """
        count = count if count is None else whole_number("count", count, least=0)
        ranked = sorted(self._entries.values(), key=lambda entry: -entry[1])
        return [(x, math.exp(log)) for x, log in ranked[:count]]

    def log_probability(self, outcome: A) -> float:
        """Return the natural logarithm of an outcome's probability, however small that is.

        Args:
            outcome: The value to look up.

        Returns:
            A number of at most 0, which is −∞ for an outcome that cannot occur.

        Example:
            >>> dist = gf.Dist.from_logs({"usual": 0.0, "rare": -1000.0})
            >>> dist.log_probability("rare"), dist.probability("rare")
            (-1000.0, 0.0)
        """
        return self._entries.get(_outcome_key(outcome), (outcome, -math.inf))[1]

    def probability(self, outcome: A) -> float:
        """Return the probability of one outcome.

        Args:
            outcome: The value to look up.

        Returns:
            A number from 0 to 1, which is 0 for an outcome that cannot occur.

        Example:
            >>> coin = gf.Dist({"heads": 3, "tails": 1})
            >>> round(coin.probability("heads"), 2), coin.probability("edge")
            (0.75, 0.0)
        """
        return math.exp(self.log_probability(outcome))

    def items(self) -> list[tuple[A, float]]:
        """Return every outcome with its probability, in the order in which they first came.

        Returns:
            A list of pairs `(outcome, probability)`.

        Example:
            >>> letters = gf.Dist((letter, 1) for letter in "moon")
            >>> [(letter, round(p, 2)) for letter, p in letters.items()]
            [('m', 0.25), ('o', 0.5), ('n', 0.25)]
        """
        return [(x, math.exp(log)) for x, log in self._entries.values()]

    def __iter__(self) -> Iterator[A]:
        return (x for x, _ in self._entries.values())

    def __len__(self) -> int:
        return len(self._entries)

    def __eq__(self, other: object) -> bool:
        """Return whether the outcomes are the same and the probabilities agree up to rounding."""
        if not isinstance(other, Dist):
            return NotImplemented
        return self._entries.keys() == other._entries.keys() and all(
            math.isclose(log, other._entries[key][1], rel_tol=1e-12, abs_tol=1e-12)
            for key, (_, log) in self._entries.items()
        )

    def __hash__(self) -> int:
        return hash(frozenset(self._entries))

    def __repr__(self) -> str:
        shown = [f"{x!r}: {probability:.4g}" for x, probability in self.most_likely(10)]
        rest = [f"... {len(self) - 10:,} more"] * (len(self) > 10)
        return f"Dist({{{', '.join(shown + rest)}}})"

    def _repr_html_(self) -> str:
        from glassfold.drawing.notebook import distribution_html

        return distribution_html(self.most_likely())


def _pairs(given: Mapping[A, float] | Iterable[tuple[A, float]]) -> Iterable[tuple[A, float]]:
    return given.items() if isinstance(given, Mapping) else given


def _normalise(logs: Iterable[tuple[A, float]]) -> dict[Hashable, tuple[A, float]]:
    merged: dict[Hashable, tuple[A, float]] = {}
    for x, log in logs:
        if not log < math.inf:
            raise GlassfoldError(
                f"The logarithm of a weight cannot be {log}. Give a finite number, or -inf for an "
                "impossible outcome."
            )
        if log > -math.inf:
            key = _outcome_key(x)
            first, earlier = merged.get(key, (x, -math.inf))
            merged[key] = first, float(np.logaddexp(earlier, float(log)))
    if not merged:
        raise GlassfoldError(
            "A distribution needs an outcome with a weight above 0, but none was given."
        )
    total = float(np.logaddexp.reduce([log for _, log in merged.values()]))
    return {key: (x, log - total) for key, (x, log) in merged.items()}


def _outcome_key(outcome: object) -> Hashable:
    """Return a hashable key that equal outcomes share, even if they hold lists or arrays."""
    if isinstance(outcome, tuple | list):
        return isinstance(outcome, list), *map(_outcome_key, outcome)
    if isinstance(outcome, dict):
        return dict, frozenset((key, _outcome_key(value)) for key, value in outcome.items())
    if hasattr(outcome, "shape") and hasattr(outcome, "tolist"):
        array = np.asarray(outcome)
        return (array.shape, *array.ravel().tolist()) if array.ndim else array.item()
    if not isinstance(outcome, Hashable):
        raise GlassfoldError(
            f"Outcomes must be comparable, and a {type(outcome).__name__} is not. Use hashable "
            "values, such as numbers, strings or tuples."
        )
    return outcome
