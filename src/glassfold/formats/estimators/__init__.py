"""Imports scikit-learn's estimators. That library is slow to load, so it loads on first use."""

from glassfold.core.term import Network


def from_sklearn(estimator: object) -> Network:
    """Import a fitted linear model, multi-layer perceptron or forest of scikit-learn as a network.

    It may end a pipeline of encoders, imputers, `PCA`, `PolynomialFeatures` and steps that act on
    one column each, and may be calibrated or have a transformed target. The result is checked
    against the estimator on made-up rows. To use it on a table by its columns' names, give the
    estimator and the table to `gf.import_model`.

    Args:
        estimator: The estimator, the pipeline, or a search such as `GridSearchCV` that holds one.

    Returns:
        A float64 network from one row to a regressor's predictions, or to a logit for each of
        `classes_`, whose softmax is `predict_proba`. A row is `Array(columns)`, with NaN for what
        an imputer fills. If some columns hold words, it is a tuple: an Array of the other columns,
        and then a token for each of these, its place among the encoder's `categories_`. The next
        token stands for a blank, and the last for any other word.

    Example:
        >>> from sklearn.linear_model import LinearRegression
        >>> net = gf.from_sklearn(LinearRegression().fit([[0.0], [1.0]], [1.0, 3.0]))
        >>> round(float(net([3.0])[0]), 6)
        7.0
    """
    from glassfold.formats.estimators.translation import convert_estimator

    return convert_estimator(estimator).array_network()
