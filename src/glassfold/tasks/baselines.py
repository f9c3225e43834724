"""Fits the baselines that a model is compared with: a constant prediction and a linear model.

Each is a network that takes the same input as the model.
"""

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from glassfold.core.precision import SINGLE, as_weights
from glassfold.core.primitives.affine import Zeros
from glassfold.core.primitives.weighted import Embedding
from glassfold.core.term import Network
from glassfold.core.types import Array, Token, Type
from glassfold.core.wiring import graph, record
from glassfold.data.schema.targets import UNSEEN, Classes, Target
from glassfold.data.schema.words import UNKNOWN
from glassfold.errors import GlassfoldError
from glassfold.layers.dense import layer
from glassfold.layers.schemes import map_
from glassfold.layers.shapes import reduce
from glassfold.ndarrays import Floats, Ints
from glassfold.tasks import outputs
from glassfold.tasks.protocol import Examples

# From the strongest penalty to the weakest. Past `_QUICK` numbers, only 1 is tried.
_PENALTIES = (1000.0, 100.0, 10.0, 1.0, 0.1, 0.01)
_QUICK = 10_000_000


class Design(NamedTuple):
    x: Any  # a matrix, dense or sparse
    y: np.ndarray
    weights: Floats | None = None


def trivial(
    target: Target, dom: Type, ys: np.ndarray, weights: Floats | None = None
) -> dict[str, Network]:
    """Return the baseline that ignores its input, and predicts the commonest class or the mean.

    `dom` is the model's input type, and `ys` are the training rows' targets.
    """
    if isinstance(target, Classes):
        name, answer = "majority", np.log(np.bincount(ys, weights, target.outputs) + 1e-9)
    else:
        name, answer = "mean", np.array([np.average(ys, weights=weights)])
    nothing = Zeros((), Array(target.outputs))
    return {name: graph(lambda _: record(nothing, ((),)) + answer).init(dom)}


def linear(
    target: Target, features: Network, train: Examples, validation: Examples
) -> dict[str, Network]:
    """Fit the linear baseline: logistic or ridge regression after the network `features`."""
    fitting, choosing = (
        Design(np.asarray(features.batch(e.xs)), e.ys) for e in (train, validation)
    )
    return linear_from_designs(target, features, fitting, choosing)


def linear_from_designs(
    target: Target, features: Network, fitting: Design, choosing: Design
) -> dict[str, Network]:
    """Fit the linear baseline to design matrices of the outputs of the network `features`.

    `fitting` has the training rows, and `choosing` the validation rows that choose the penalty.
    """
    return {
        "linear": outputs.in_units(
            target, features >> layer(fit_linear_map(target, fitting, choosing))
        )
    }


def word_baselines(
    target: Target, dom: Any, train: Examples, validation: Examples
) -> dict[str, Network]:
    """Fit the constant and the bag-of-words baselines, for the token-sequence input type `dom`."""
    texts = (train.xs, train.ys), (validation.xs, validation.ys)
    weights, bias = bag_of_words(target, dom.item.count, *texts)
    bag = (map_(weights) >> reduce("sum") >> graph(lambda total: total + bias)).init(dom)
    return trivial(target, dom, train.ys) | {"linear": outputs.in_units(target, bag)}


def bag_of_words(
    target: Target, words: int, train: tuple[list[Ints], Ints], validation: tuple[list[Ints], Ints]
) -> tuple[Network, Any]:
    """Fit logistic or ridge regression on word counts. Return the tokens' weights and the bias.

    `train` and `validation` are pairs of token arrays and targets.
    """
    from scipy.sparse import csr_array

    def counts(texts: list[np.ndarray]) -> Any:
        tokens, ends = np.concatenate(texts), np.cumsum([0, *map(len, texts)], dtype=np.int32)
        matrix = csr_array((1.0 * (tokens != UNKNOWN), tokens, ends), shape=(len(texts), words))
        matrix.sum_duplicates()
        return matrix

    fitting, choosing = (Design(counts(xs), ys) for xs, ys in (train, validation))
    transition = fit_linear_map(target, fitting, choosing)
    table = as_weights(transition[:, :-1].T, SINGLE)
    return Embedding(Token(words), False, target.outputs, table), transition[:, -1]


def tries_penalties(numbers: int, target: Target) -> bool:
    """Tell whether a design matrix of so many numbers is quick enough to fit for each penalty."""
    return numbers * math.sqrt(target.outputs) < _QUICK


def fit_linear_map(
    target: Target,
    train: Design,
    validation: Design,
    final: Callable[[], Design] | None = None,
    is_thorough: bool = False,
) -> NDArray[np.float32]:
    """Fit logistic or ridge regression, with the penalty that does best on the validation rows.

    Return the weight matrix, with the bias as its last column. If `final` gives more rows, the
    result is refitted to those. Unless `is_thorough` is set, a large data set tries one penalty.
    """
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression, Ridge

    is_quick = is_thorough or tries_penalties(train.x.size, target)
    classifier = LogisticRegression(max_iter=500 if is_quick else 100, warm_start=True)
    has_alpha = "alpha" in classifier.get_params()  # it replaces C from scikit-learn 1.10 on

    def fitted(rows: Design, penalty: float) -> Floats:
        if not isinstance(target, Classes):
            ridge = Ridge(penalty, tol=1e-6, copy_X=False)
            ridge.fit(rows.x.astype(float), outputs.standardised(target, rows.y), rows.weights)
            return np.append(ridge.coef_, ridge.intercept_)[None]
        if len(np.unique(rows.y)) < 2:
            raise GlassfoldError(
                "The training rows have only one class. Split the rows another way, so that "
                "training has at least two classes."
            )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # the limit is deliberate
            warnings.simplefilter("ignore", UserWarning)  # "this may be regression"
            strength = {"alpha": penalty} if has_alpha else {"C": 1 / penalty}
            classifier.set_params(**strength).fit(*rows)
        return _classifier_transition(classifier, target.outputs)

    def loss(transition: Floats) -> float:
        return _loss(target, validation.x @ transition[:, :-1].T + transition[:, -1], validation.y)

    if not is_quick:
        return fitted(final() if final else train, 1.0).astype(np.float32)
    tried = {penalty: fitted(train, penalty) for penalty in _PENALTIES}
    best = min(tried, key=lambda penalty: loss(tried[penalty]))
    classifier.set_params(warm_start=False)  # the final rows may have more classes
    return (fitted(final(), best) if final else tried[best]).astype(np.float32)


def _classifier_transition(classifier: Any, classes: int) -> np.ndarray:
    rows = np.column_stack([classifier.coef_, classifier.intercept_])
    transition = np.zeros((classes, rows.shape[1]))
    transition[:, -1] = -1e4  # for a class that no training row has
    transition[classifier.classes_] = np.vstack([-rows / 2, rows / 2]) if len(rows) == 1 else rows
    return transition


def _loss(target: Target, guesses: Floats, ys: np.ndarray) -> float:
    if not isinstance(target, Classes):
        return float(np.mean((guesses[:, 0] - outputs.standardised(target, ys)) ** 2))
    chances = outputs.probabilities(guesses)[np.arange(len(ys)), ys][ys != UNSEEN]
    return float(-np.log(chances + 1e-12).mean())
