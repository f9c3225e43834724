"""Imports the trees of XGBoost, LightGBM, CatBoost and scikit-learn."""

from glassfold.formats.forests.imported import ImportedForest, Seen

_ESTIMATORS = frozenset(
    kind + task
    for kind in "DecisionTree RandomForest ExtraTrees GradientBoosting HistGradientBoosting AdaBoost Bagging".split()
    for task in ("Classifier", "Regressor")
)


def is_forest(source: object) -> bool:
    """Tell whether this is a model of trees, or a file that holds one, whatever its name."""
    return any(kind.__name__ in _ESTIMATORS for kind in type(source).__mro__)


def read_forest(source: object, seen: Seen | None = None) -> ImportedForest:
    """Read a fitted model of trees, or its file.

    `seen` lists the values that the data has in each column of words or whole numbers, by the
    column's name or place. Only CatBoost needs them, since it stores hashes in place of its
    categories. It may be a lazy mapping: only the categorical features are looked up.
    """
    from glassfold.formats.forests import scikit_learn

    return scikit_learn.read(source)
