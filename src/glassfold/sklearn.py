"""A classifier and a regressor for scikit-learn, which hand over their network as `net_`."""

import functools
import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import optax
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from glassfold.core.primitives.affine import Rescale
from glassfold.core.term import Architecture, Network, Term
from glassfold.core.types import Array
from glassfold.core.values import Fixed
from glassfold.formats import pickles as pickles  # importing it settles how `net_` is pickled
from glassfold.layers.dense import dense
from glassfold.ndarrays import Floats
from glassfold.tasks.architectures import chosen_network
from glassfold.tasks.outputs import probabilities
from glassfold.tasks.preprocessing import moments
from glassfold.tasks.table.features import one_hot_codes
from glassfold.training.fit import fit

__all__ = ["Classifier", "Regressor"]

_FEWEST_EPOCHS, _FEWEST_STEPS = 20, 1000


def _mlp(outputs: int) -> Architecture:
    return dense(64, "silu") >> dense(64, "silu") >> dense(outputs)


@functools.lru_cache(maxsize=32)
def _adamw(rate: float, weight_decay: float) -> optax.GradientTransformation:
    """The same object for the same numbers, so that cross-validation compiles once."""
    return optax.adamw(rate, weight_decay=weight_decay)


class _Estimator(BaseEstimator):  # type: ignore[misc]
    def __init__(
        self,
        architecture: "Term | Callable[..., Term] | None" = None,
        *,
        epochs: int | None = None,
        batch_size: int = 64,
        learning_rate: float = 1e-3,
        weight_decay: float = 0.01,
        standardise: bool = True,
        random_state: Any = 0,
    ) -> None:
        self.architecture = architecture
        self.epochs = epochs
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self.standardise = standardise
        self.random_state = random_state

    def _trained(
        self, X: ArrayLike | None, xs: Floats, ys: np.ndarray, outputs: int, loss: str
    ) -> Network:
        dtypes = list(X.dtypes) if isinstance(X, pd.DataFrame) else []
        coded = [i for i, dtype in enumerate(dtypes) if isinstance(dtype, pd.CategoricalDtype)]
        if coded and not isinstance(self.architecture, Network):  # whose width is settled
            first = one_hot_codes(xs, coded).init(Array(xs.shape[1]))
            wide = np.asarray(first.astype("float64").batch(xs))
            return first >> self._trained(None, wide, ys, outputs, loss)
        is_seed = isinstance(self.random_state, int | np.integer)
        seed = (
            self.random_state if is_seed else check_random_state(self.random_state).randint(2**31)
        )
        mean, spread = moments(xs) if self.standardise else (0.0, 1.0)
        head = chosen_network(
            self.architecture, {"mlp": _mlp}, outputs, "scikit-learn", quietly=True
        )
        enough = max(_FEWEST_EPOCHS, _FEWEST_STEPS // math.ceil(len(xs) / max(1, self.batch_size)))
        result = fit(
            head.init(Array(xs.shape[1]), seed=seed),
            (xs - np.reshape(mean, (1, -1))) / np.reshape(spread, (1, -1)),
            ys,
            loss=loss,
            optimizer=_adamw(self.learning_rate, self.weight_decay),
            epochs=enough if self.epochs is None else self.epochs,
            batch_size=self.batch_size,
            seed=seed,
            progress=False,
        )
        self.history_ = result.history
        scaling = Rescale(result.net.dom, Fixed(1 / spread), Fixed(-mean / spread))
        return scaling >> result.net if self.standardise else result.net

    def _outputs(self, X: ArrayLike) -> Floats:
        """In float64, so that a row's answer does not depend on the rows beside it."""
        check_is_fitted(self)
        xs = validate_data(self, X, reset=False, dtype=np.float64)
        return np.asarray(self.net_.astype("float64").batch(xs))


class Classifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """A neural network as a scikit-learn classifier.

    After `fit`, `net_` takes the raw features, and gives the logits of `classes_`. It is an
    ordinary network, for `gf.explain` or `gf.verify`. `history_` has the loss of each epoch.

    Args:
        architecture: The layers to train, by default two dense ones of 64 units: a term that takes
            a vector, or a function from the number of outputs to one. A dense layer is added
            if it does not end in one logit for each class.
        epochs: The number of passes over the rows. By default it is 20, or enough for about 1,000
            steps if that is more. There is no early stopping.
        batch_size: The number of rows in a step.
        learning_rate, weight_decay: Those of the AdamW optimiser.
        standardise: Whether the features are scaled to mean 0 and variance 1, inside `net_`.
        random_state: The seed of the weights and of the order of the rows: a whole number, a NumPy
            `RandomState` or None.

    Example:
        >>> from glassfold.sklearn import Classifier
        >>> xs, ys = [[1.0], [2.0], [8.0], [9.0]], ["cat", "cat", "dog", "dog"]
        >>> classifier = Classifier(gf.dense(2), epochs=20, learning_rate=0.2).fit(xs, ys)
        >>> classifier.predict([[0.0], [10.0]]).tolist(), classifier.net_.cod
        (['cat', 'dog'], Array(2))
    """

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        xs, checked = validate_data(self, X, y, dtype=np.float64)
        check_classification_targets(checked)
        self.classes_, firsts, labels = np.unique(checked, return_index=True, return_inverse=True)
        if isinstance(y, pd.Series):  # checking turns nullable booleans and integers into floats
            self.classes_ = y.iloc[firsts].to_numpy()
        if len(self.classes_) < 2:
            raise ValueError("The target has only 1 class, so there is nothing to tell apart.")
        self.net_ = self._trained(X, xs, labels, len(self.classes_), "cross_entropy")
        return self

    def predict_proba(self, X: ArrayLike) -> Floats:
        return probabilities(self._outputs(X))

    def predict(self, X: ArrayLike) -> np.ndarray:
        picks = self._outputs(X).argmax(axis=1)
        return self.classes_[picks]


class Regressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """As `Classifier`, for one target or several. `net_` gives them in their own units.

    This is a neural network as a scikit-learn regressor. It is trained on the mean squared error of
    the standardised targets, and `history_` has that loss for each epoch.

    Args:
        architecture: A term on a vector, or a function from the number of outputs to one. By
            default it is two dense layers of 64 units. A dense layer is added if it does not end in
            one number for each target.
        epochs: The number of passes over the rows. By default it is 20, or enough for about 1,000
            steps if that is more. There is no early stopping.
        batch_size: The number of rows in a step.
        learning_rate, weight_decay: Those of the AdamW optimiser.
        standardise: Whether the features are scaled to mean 0 and variance 1, inside `net_`.
        random_state: The seed of the weights and of the order of the rows: a whole number, a NumPy
            `RandomState` or None.

    Example:
        >>> from glassfold.sklearn import Regressor
        >>> xs, ys = [[1.0], [2.0], [3.0], [4.0]], [10.0, 20.0, 30.0, 40.0]
        >>> regressor = Regressor(gf.dense(1), epochs=100, learning_rate=0.1).fit(xs, ys)
        >>> regressor.predict([[5.0]]).round().tolist()
        [50.0]
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        xs, y = validate_data(self, X, y, dtype=np.float64, multi_output=True, y_numeric=True)
        ys, self._tail = np.asarray(y, float).reshape(len(xs), -1), np.shape(y)[1:]
        mean, spread = moments(ys)
        net = self._trained(X, xs, (ys - mean[None]) / spread[None], ys.shape[1], "mse")
        self.net_ = net >> Rescale(net.cod, Fixed(spread), Fixed(mean))
        return self

    def predict(self, X: ArrayLike) -> Floats:
        return self._outputs(X).reshape(-1, *self._tail)
