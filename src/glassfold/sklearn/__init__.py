"""A classifier and a regressor for scikit-learn, which expose their fitted network as `net_`."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Self, TypeAlias, cast

import numpy as np
import optax
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    _check_sample_weight,
    check_consistent_length,
    check_is_fitted,
    validate_data,
)

import glassfold.formats.pickles  # noqa: F401  (importing it settles how networks are pickled)
from glassfold.core.primitives.affine import Rescale
from glassfold.core.term import Architecture, Network
from glassfold.core.types import Array
from glassfold.core.values import Fixed
from glassfold.data.readers.tables import as_pandas
from glassfold.data.schema.splits import FEWEST_ROWS
from glassfold.data.schema.targets import UNSEEN
from glassfold.errors import counted
from glassfold.layers.dense import dense
from glassfold.ndarrays import Floats
from glassfold.sklearn import _tables
from glassfold.tasks.architectures import resolve_network
from glassfold.tasks.options import Choice
from glassfold.tasks.outputs import decisions, probabilities
from glassfold.tasks.preprocessing import moments
from glassfold.tasks.table.features import one_hot_codes
from glassfold.tasks.table.learning import BAGGED
from glassfold.training.fit import fit
from glassfold.training.objectives import weighted_loss

__all__ = ["Classifier", "Regressor"]

Columns: TypeAlias = Sequence[str | int] | str | int | None
_FEWEST_EPOCHS, _FEWEST_STEPS = 20, 1000


def _mlp(outputs: int) -> Architecture:
    return dense(64, "silu") >> dense(64, "silu") >> dense(outputs)


@functools.lru_cache(maxsize=32)
def _adamw(rate: float, weight_decay: float) -> optax.GradientTransformation:
    """Return an AdamW optimiser, cached so that cross-validation compiles training only once."""
    return optax.adamw(rate, weight_decay=weight_decay)


class _Estimator(BaseEstimator):  # type: ignore[misc]
    # An estimator from an older pickle has none of its own.
    ignore = id = protected = categorical = numeric = increasing = decreasing = cast(Columns, None)
    split_by = split_in_time = cast(str | int | None, None)

    def __init__(
        self,
        architecture: Choice = None,
        *,
        epochs: int | None = None,
        batch_size: int = 64,
        learning_rate: float = 1e-3,
        weight_decay: float = 0.01,
        standardise: bool = True,
        random_state: Any = 0,
        ignore: Columns = None,
        id: Columns = None,
        protected: Columns = None,
        categorical: Columns = None,
        numeric: Columns = None,
        increasing: Columns = None,
        decreasing: Columns = None,
        split_by: str | int | None = None,
        split_in_time: str | int | None = None,
    ) -> None:
        self._store_parameters(locals())

    def _store_parameters(self, arguments: dict[str, Any]) -> None:
        self.__dict__.update({name: given for name, given in arguments.items() if name != "self"})

    def _table_options(self) -> dict[str, Any]:
        return {option: getattr(self, option) for option in _tables.COLUMN_OPTIONS}

    def _is_table_requested(self) -> bool:
        is_named = isinstance(self.architecture, str) and self.architecture in BAGGED
        return is_named or any(given is not None for given in self._table_options().values())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self._is_table_requested()
        return tags

    def _validate_training_data(
        self, X: Any, y: Any, sample_weight: Any, **checks: bool
    ) -> tuple[Any, Any, Floats | None]:
        """Return the inputs, the targets and the weights, once they are checked.

        The inputs are a data frame if they are to be read as a table, and otherwise an array.
        """
        self.__dict__.pop("model_", None)
        if self._is_table_requested() or _tables.has_text_or_dates(X):
            y = validate_data(self, y=y, y_numeric=checks.get("y_numeric", False))
            xs = self._validate_frame(X, reset=True)
            check_consistent_length(xs, y)
        else:
            xs, y = validate_data(self, X, y, dtype=np.float64, **checks)
        if sample_weight is None:
            return xs, y, None
        return (
            xs,
            y,
            _check_sample_weight(sample_weight, xs, dtype=np.float64, ensure_non_negative=True),
        )

    def _validate_frame(self, X: Any, reset: bool = False) -> pd.DataFrame:
        if isinstance(X := as_pandas(X), pd.DataFrame):
            validate_data(self, X, reset=reset, skip_check_array=True)
        else:
            X = validate_data(self, X, reset=reset, dtype=np.float64, ensure_all_finite="allow-nan")
        return _tables.as_frame(X, getattr(self, "feature_names_in_", None))

    def _seed(self) -> int:
        is_seed = isinstance(self.random_state, int | np.integer)
        return (
            self.random_state if is_seed else check_random_state(self.random_state).randint(2**31)
        )

    def _fit_table(
        self, frame: pd.DataFrame, ys: np.ndarray, weights: Floats | None, **more: Any
    ) -> None:
        if len(frame) < FEWEST_ROWS:
            raise ValueError(
                f"A table needs {FEWEST_ROWS} rows, and this has {counted(len(frame), 'sample')}."
            )
        options = {"net": self.architecture, "epochs": self.epochs, "seed": self._seed()}
        with _tables.as_value_errors():
            self.model_ = _tables.fit_table(
                frame, ys, weights, options | self._table_options() | more
            )
        self.net_, self.history_ = self.model_.net, self.model_.history

    def _canonical_rows(
        self, xs: Floats, ys: np.ndarray, weights: Floats | None
    ) -> tuple[Floats, np.ndarray, Floats | None]:
        """Drop the rows whose weight is zero, and scale the weights to a mean of 1.

        If the remaining rows fit in one batch, their order does not matter. Then duplicates are
        merged and the rows are sorted, so that a weight of 2 gives exactly the same result as a
        repeated row.
        """
        if weights is not None:
            xs, ys, weights = (each[weights > 0] for each in (xs, ys, weights))
        if len(xs) <= self.batch_size:
            _, first, which = np.unique(np.column_stack([xs, ys]), True, True, axis=0)
            xs, ys, weights = xs[first], ys[first], np.bincount(which, weights).astype(float)
        return xs, ys, None if weights is None or not np.ptp(weights) else weights / weights.mean()

    def _fit_network(
        self,
        X: ArrayLike | None,
        xs: Floats,
        ys: np.ndarray,
        weights: Floats | None,
        outputs: int,
        loss: str,
    ) -> Network:
        dtypes = list(X.dtypes) if isinstance(X, pd.DataFrame) else []
        coded = [i for i, dtype in enumerate(dtypes) if isinstance(dtype, pd.CategoricalDtype)]
        if coded and not isinstance(self.architecture, Network):  # its input size is fixed
            first = one_hot_codes(xs, coded).init(Array(xs.shape[1]))
            wide = np.asarray(first.astype("float64").batch(xs))
            return first >> self._fit_network(None, wide, ys, weights, outputs, loss)
        seed = self._seed()
        mean, spread = moments(xs, weights=weights) if self.standardise else (0.0, 1.0)
        head = resolve_network(
            self.architecture, {"mlp": _mlp}, outputs, "scikit-learn", quietly=True
        )
        default_epochs = max(
            _FEWEST_EPOCHS, _FEWEST_STEPS // math.ceil(len(xs) / max(1, self.batch_size))
        )
        result = fit(
            head.init(Array(xs.shape[1]), seed=seed),
            (xs - np.reshape(mean, (1, -1))) / np.reshape(spread, (1, -1)),
            ys if weights is None else (ys, weights),
            loss=loss if weights is None else weighted_loss(loss),
            optimizer=_adamw(self.learning_rate, self.weight_decay),
            epochs=default_epochs if self.epochs is None else self.epochs,
            batch_size=self.batch_size,
            seed=seed,
            progress=False,
        )
        self.history_ = result.history
        scaling = Rescale(result.net.dom, Fixed(1 / spread), Fixed(-mean / spread))
        return scaling >> result.net if self.standardise else result.net

    def _run_network(self, X: ArrayLike) -> Floats:
        """Run the network in float64, so that a row's answer does not depend on its batch."""
        check_is_fitted(self)
        if hasattr(self, "model_"):
            return _tables.run_model(self.model_, self._validate_frame(X))
        xs = validate_data(self, X, reset=False, dtype=np.float64)
        return np.asarray(self.net_.astype("float64").batch(xs))


class Classifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """A neural network as a scikit-learn classifier.

    After `fit`, `net_` takes the raw features, and gives the logits of `classes_`. It is an
    ordinary network, for `gf.explain` or `gf.verify`. `history_` has the loss of each epoch.

    The data is read as a table if the architecture is "blend", "ensemble", "forest" or "additive",
    if an option of tables is given, or if a data frame has text or dates. The default architecture
    is then the blend, and it sets its own batch size, learning rate and scaling. Cells may be
    missing, and `model_` is a `gf.Model`, whose network is `net_`.

    Args:
        architecture: The layers to train, by default two dense ones of 64 units: a term that takes
            a vector, or a function from the number of outputs to one. A dense layer is added
            if it does not end in one logit for each class.
        epochs: The number of passes over the rows. By default it is 20, or enough for about 1,000
            steps if that is more. There is no early stopping.
        batch_size: The number of rows in a step.
        learning_rate, weight_decay: The settings of the AdamW optimiser.
        standardise: Whether the features are scaled to mean 0 and variance 1, inside `net_`.
        random_state: The seed of the weights and of the order of the rows: a whole number, a NumPy
            `RandomState` or None.
        ignore, id, protected, categorical, numeric: The roles of columns, as in `gf.train`. A
            column is given by its name or by its position.
        increasing, decreasing: Columns in which the prediction is monotone.
        split_by, split_in_time: A column that decides which rows each member holds out.
        positive, threshold, costs, favourable: The options of `gf.train` that set the decision.

    Example:
        >>> from glassfold.sklearn import Classifier
        >>> xs, ys = [[1.0], [2.0], [8.0], [9.0]], ["cat", "cat", "dog", "dog"]
        >>> classifier = Classifier(gf.dense(2), epochs=20, learning_rate=0.2).fit(xs, ys)
        >>> classifier.predict([[0.0], [10.0]]).tolist(), classifier.net_.cod
        (['cat', 'dog'], Array(2))
    """

    positive = threshold = costs = favourable = cast(Any, None)

    def __init__(
        self,
        architecture: Choice = None,
        *,
        epochs: int | None = None,
        batch_size: int = 64,
        learning_rate: float = 1e-3,
        weight_decay: float = 0.01,
        standardise: bool = True,
        random_state: Any = 0,
        ignore: Columns = None,
        id: Columns = None,
        protected: Columns = None,
        categorical: Columns = None,
        numeric: Columns = None,
        increasing: Columns = None,
        decreasing: Columns = None,
        split_by: str | int | None = None,
        split_in_time: str | int | None = None,
        positive: object = None,
        threshold: float | None = None,
        costs: Sequence[float] | str | None = None,
        favourable: object = None,
    ) -> None:
        # scikit-learn reads the parameters from this signature, so it must list them all.
        self._store_parameters(locals())

    def _table_options(self) -> dict[str, Any]:
        decision = {
            name: getattr(self, name) for name in ("positive", "threshold", "costs", "favourable")
        }
        return super()._table_options() | decision

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        xs, checked, weights = self._validate_training_data(X, y, sample_weight)
        check_classification_targets(checked)
        self.classes_, firsts, labels = np.unique(checked, return_index=True, return_inverse=True)
        if isinstance(y, pd.Series):  # checking turns nullable booleans and integers into floats
            self.classes_ = y.iloc[firsts].to_numpy()
        if len(self.classes_) < 2:
            raise ValueError("The target has only 1 class, so there is nothing to tell apart.")
        if not isinstance(xs, pd.DataFrame):
            rows = self._canonical_rows(xs, labels, weights)
            self.net_ = self._fit_network(X, *rows, len(self.classes_), "cross_entropy")
            return self
        texts = dict(zip(self.classes_.tolist(), _tables.label_texts(self.classes_), strict=True))
        named = {
            key: texts.get(getattr(self, key), getattr(self, key))
            for key in ("positive", "favourable")
        }
        self._fit_table(
            xs, np.array([*texts.values()])[labels], weights, kind="classification", **named
        )
        self._places = np.array([*map(self.model_._task.target.label_lookup(), texts.values())])
        return self

    def predict_proba(self, X: ArrayLike) -> Floats:
        by_class = probabilities(self._run_network(X))
        return (
            by_class[:, self._places] * (self._places != UNSEEN)
            if hasattr(self, "model_")
            else by_class
        )

    def predict(self, X: ArrayLike) -> np.ndarray:
        logits = self._run_network(X)
        if not hasattr(self, "model_"):
            return self.classes_[logits.argmax(axis=1)]
        picks = decisions(self.model_._task.target, logits)
        return self.classes_[np.argmax(picks[:, None] == self._places[None], axis=1)]


class Regressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """A neural network as a scikit-learn regressor, for one target or several.

    After `fit`, `net_` gives the targets in their own units. It is trained on the mean squared
    error of the standardised targets, and `history_` has that loss for each epoch. The data is read
    as a table in the same cases as for `Classifier`. It then has one target, and `model_.predict`
    gives intervals too.

    Args:
        architecture: A term on a vector, or a function from the number of outputs to one. By
            default it is two dense layers of 64 units. A dense layer is added if it does not end in
            one number for each target.
        epochs: The number of passes over the rows. By default it is 20, or enough for about 1,000
            steps if that is more. There is no early stopping.
        batch_size: The number of rows in a step.
        learning_rate, weight_decay: The settings of the AdamW optimiser.
        standardise: Whether the features are scaled to mean 0 and variance 1, inside `net_`.
        random_state: The seed of the weights and of the order of the rows: a whole number, a NumPy
            `RandomState` or None.
        ignore, id, protected, categorical, numeric: The roles of columns, as in `gf.train`. A
            column is given by its name or by its position.
        increasing, decreasing: Columns in which the prediction is monotone.
        split_by, split_in_time: A column that decides which rows each member holds out.

    Example:
        >>> from glassfold.sklearn import Regressor
        >>> xs, ys = [[1.0], [2.0], [3.0], [4.0]], [10.0, 20.0, 30.0, 40.0]
        >>> regressor = Regressor(gf.dense(1), epochs=100, learning_rate=0.1).fit(xs, ys)
        >>> regressor.predict([[5.0]]).round().tolist()
        [50.0]
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = not self._is_table_requested()
        return tags

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        xs, checked, weights = self._validate_training_data(
            X, y, sample_weight, multi_output=True, y_numeric=True
        )
        ys, self._tail = np.asarray(checked, float).reshape(len(xs), -1), np.shape(checked)[1:]
        if isinstance(xs, pd.DataFrame):
            self._fit_table(xs, ys[:, 0], weights, kind="regression")
            return self
        xs, ys, weights = self._canonical_rows(xs, ys, weights)
        mean, spread = moments(ys, weights=weights)
        net = self._fit_network(
            X, xs, (ys - mean[None]) / spread[None], weights, ys.shape[1], "mse"
        )
        self.net_ = net >> Rescale(net.cod, Fixed(spread), Fixed(mean))
        return self

    def predict(self, X: ArrayLike) -> Floats:
        ys = self._run_network(X).reshape(-1, *self._tail)
        return ys + self.model_._task.target.origin if hasattr(self, "model_") else ys
