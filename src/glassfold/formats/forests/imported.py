"""What every reader of another library's trees returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias, final

import numpy as np

from glassfold.core.composition import frozen
from glassfold.core.precision import DOUBLE
from glassfold.core.primitives.forest import Forest
from glassfold.core.term import Network
from glassfold.core.types import Array
from glassfold.core.wiring import Wire, graph
from glassfold.errors import GlassfoldError
from glassfold.flat_graph.forests.trees import DecisionTree, Trees
from glassfold.formats.forests.cuts import Categories, is_blank
from glassfold.formats.forests.library_file import LibraryFile
from glassfold.layers.activations import activation
from glassfold.layers.dense import layer
from glassfold.layers.shapes import concat
from glassfold.limits import COLUMNS, FOREST_FEATURES, check_limit
from glassfold.ndarrays import Floats

Columns: TypeAlias = Sequence[Any]  # for each feature, an array or a list with a value for each row
Seen: TypeAlias = Mapping[int | str, Sequence[Any]]  # categories, by a feature's place or name
_LEAST_PROBABILITY = 1e-12  # which keeps a logit finite, and is above the rounding of a mean
_OF_CLASSES = "logits", "one-versus-all", "probabilities"


class Link(NamedTuple):
    """How a forest's raw outputs, times `scale`, become its prediction.

    A quantity is the output itself ("identity"), its "exp", "sigmoid" or "softplus", or its
    "signed square". For classes, the outputs are "logits", "probabilities", or "one-versus-all":
    logits whose sigmoids are then scaled to add up to 1. One output is about the second of two
    classes.
    """

    name: Literal[
        "identity", "exp", "sigmoid", "softplus", "signed square",
        "logits", "one-versus-all", "probabilities",
    ]  # fmt: skip
    scale: float = 1.0

    def in_full(self, ys: Any) -> Floats:
        """Return what a library predicts as rows × quantities, or as rows × classes."""
        ys = np.asarray(ys, float).reshape(len(ys), -1)
        if self.name not in _OF_CLASSES:
            return ys
        return np.hstack([1 - ys, ys]) if ys.shape[1] == 1 else ys / ys.sum(1, keepdims=True)

    def layers(self, outputs: int) -> Network | None:
        """Return the frozen layers from the raw outputs to the quantity, or to a logit for each
        class whose softmax is the probabilities. Return None if the outputs are those already."""
        name, scale = self
        is_pair = outputs == 1 and name in _OF_CLASSES
        if name in ("identity", "logits") and scale == 1 and not is_pair:
            return None

        def predict(raw: Wire) -> Wire:
            if is_pair:
                first = [-scale, 1.0] if name == "probabilities" else [0.0, 0.0]
                raw = layer(np.array([first, [scale, 0.0]]))(raw)
            elif scale != 1:
                raw = raw * scale
            if name == "probabilities":
                return activation("log")(raw + _LEAST_PROBABILITY)
            if name == "one-versus-all":
                return -activation("softplus")(-raw)
            if name == "signed square":
                return raw * activation("abs")(raw)
            return raw if name in ("identity", "logits") else activation(name)(raw)

        return frozen(graph(lambda raw: predict(raw)).init(Array(outputs), dtype=DOUBLE))


@final
@dataclass(frozen=True, eq=False)
class ImportedForest:
    """The trees of another library, with what is needed to use them on a table.

    `net` takes a row of features to the raw outputs, and `link.layers` takes those to the
    prediction. A feature is a number, NaN for a blank, or the code of a category, which
    `categories[feature].encode` gives. The trees send blanks and unseen categories where the source
    does.

    Attributes:
        library: The source's name, such as "XGBoost".
        forest: The trees, in float64. They have one output for two classes.
        link: How the raw outputs become the prediction.
        classes: A classifier's labels, in order. None if they are not stored, and are then 0, 1...
        names: The features' names, if they are stored. LightGBM writes _ for a space in one.
        categories: For each categorical feature whose values are known, those and their codes.
        unnamed: The categorical features whose values are not stored. They read the whole numbers
            that the source was given, which for a column of pandas are its `cat.codes`.
        incomplete: The categorical features that may have had other values in training, which the
            source tells apart but stores no names for.
        statistics: CatBoost's statistics of combinations of features, as a forest that gives the
            bin of each. `forest` then reads the features followed by these.
        runner: What `run` gives, or None if the library is not installed.
        file: The file that `runner` would give to the library, if the source is one.
        refuses_blank: The features in which `run` takes no blank.
        refuses_unseen: Whether `run` takes no unseen category.
        threshold: The probability above which the source predicts the second class, if it has one.
    """

    library: str
    forest: Forest
    link: Link
    classes: tuple[Any, ...] | None = None
    names: tuple[str, ...] | None = None
    categories: Mapping[int, Categories] = field(default_factory=dict)
    unnamed: frozenset[int] = frozenset()
    incomplete: frozenset[int] = frozenset()
    statistics: Forest | None = None
    runner: Callable[[Columns], Floats] | None = None
    file: LibraryFile | None = None
    refuses_blank: frozenset[int] = frozenset()
    refuses_unseen: bool = False
    threshold: float | None = None

    @cached_property
    def hindrance(self) -> str | None:
        """Why the source cannot be run, such as "it is not installed", or None if it can."""
        if self.runner is None:
            return "it is not installed"
        return None if self.file is None else self.file.hindrance()

    @property
    def run(self) -> Callable[[Columns], Floats] | None:
        """Runs the source on `Columns` of numbers and of the categories' own values, with None or
        NaN for a blank. It gives rows × probabilities, or rows × quantities. It is None if there is
        a `hindrance`."""
        return None if self.hindrance else self.runner

    @property
    def is_classifier(self) -> bool:
        return self.link.name in _OF_CLASSES

    @property
    def feature_count(self) -> int:
        dom = (self.forest if self.statistics is None else self.statistics).dom
        assert isinstance(dom, Array)
        return dom.shape[0]

    @property
    def net(self) -> Network:
        """The network from `Array(features)` to the raw outputs."""
        if (first := self.statistics) is None:
            return self.forest
        widen = graph(lambda x: concat((x, frozen(first)(x))))
        return widen.init(first.dom, dtype=DOUBLE) >> self.forest

    def with_link(self) -> Network:
        """Return the network from the features to the quantity, or to a logit for each class."""
        layers = self.link.layers(len(self.forest.bias))
        return self.net if layers is None else self.net >> layers

    def encode(self, columns: Columns) -> Floats:
        """Return the rows that `net` reads for the columns that `run` reads."""
        coded = (
            self.categories[i].encode(column) if i in self.categories else np.array(column, float)
            for i, column in enumerate(columns)
        )
        return np.column_stack([*coded])


def forest_of(
    features: int,
    trees: Sequence[DecisionTree],
    bias: Any,
    link: Link,
    sums_in_single: bool = False,
) -> Forest:
    """Join the trees. The logits of two classes become one output, their difference."""
    if not trees:
        raise unsupported("a model that has no trees", "Train it for at least one round.")
    if any(len({*map(len, tree[:6])}) > 1 for tree in trees):
        raise ValueError("the arrays of a tree differ in length")
    bias = np.array(bias, float).ravel()
    if link.name == "logits" and len(bias) == 2:
        signs, bias = np.array([-1.0, 1.0]), np.diff(bias)
        tables = ((tree, tree.values.reshape(len(tree.left), -1)) for tree in trees)
        trees = [
            tree._replace(values=values @ signs[tree.output :][: values.shape[1]], output=0)
            for tree, values in tables
        ]
    splits, values = Trees.of(trees)
    if not (np.isfinite(values).all() and np.isfinite(bias).all()):
        raise unsupported("a model whose leaves are not all finite", "Its training diverged.")
    return Forest.of(features, splits, values, bias, DOUBLE, sums_in_single)


def check_counts(features: int, outputs: int) -> None:
    check_limit("The model", features, FOREST_FEATURES, "features")
    check_limit("The model", outputs, COLUMNS, "outputs")


def seen_in(seen: Seen, feature: int, names: Sequence[str] | None) -> list[Any] | None:
    """Return the categories that were given for a feature, by its name or its place, if any."""
    values = seen.get(names[feature]) if names else None
    values = seen.get(feature) if values is None else values
    return None if values is None else [*dict.fromkeys(v for v in values if not is_blank(v))]


def frame_of(columns: Columns, categories: Mapping[int, Categories], names: Any = None) -> Any:
    """Return the columns as a data frame, in which an unseen category is a blank."""
    import pandas as pd

    def typed(feature: int, column: Any) -> Any:
        if feature not in categories:
            return np.array(column, float)
        known = pd.Index(categories[feature].values)
        return pd.Categorical.from_codes(known.get_indexer(pd.Index(column, dtype=object)), known)

    keys = names or range(len(columns))
    return pd.DataFrame({keys[i]: typed(i, column) for i, column in enumerate(columns)})


def unsupported(what: str, remedy: str) -> GlassfoldError:
    return GlassfoldError(f"glassfold cannot import {what}. {remedy}")


def unsupported_objective(library: str, objective: str) -> GlassfoldError:
    return unsupported(
        f"{library}'s objective {objective}",
        "It takes the objectives that predict a quantity, or the probabilities of classes.",
    )
