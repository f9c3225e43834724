"""The baselines and the untrained network that training on a table starts with."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import final

from glassfold.core.term import Architecture, Network
from glassfold.data.schema.targets import Target
from glassfold.progress import long_work
from glassfold.tasks import baselines
from glassfold.tasks.architectures import resolve_network
from glassfold.tasks.options import Options
from glassfold.tasks.protocol import Examples
from glassfold.tasks.table.features import bin_edges, build_preprocessing
from glassfold.tasks.table.layout import Entries, Layout
from glassfold.tasks.table.linear import linear
from glassfold.tasks.table.networks.mlp import RECIPE, mlp
from glassfold.tasks.table.trees.boosting import HistogramBooster
from glassfold.tasks.table.trees.forests import TableTrees

__all__ = ["RECIPE", "DeferredBaselines", "choose_head", "fit_baselines", "preprocessing_layer"]

_MANY_CELLS = 2**21  # with more cells than this, the baselines take seconds


def choose_head(target: Target, options: Options) -> Architecture:
    """Return the layers after the preprocessing, for a network that is not trained on folds."""
    return resolve_network(options.net, {"mlp": mlp}, target.outputs, "table")


def preprocessing_layer(target: Target, layout: Layout, train: Examples) -> Network:
    numbers = Entries.of(train.xs).numbers
    edges = [bin_edges(column, train.ys, target) for column in numbers.T]
    return build_preprocessing(numbers, edges, layout.known_sizes, layout.outlier_columns()).init(
        layout.dom
    )


@final
class DeferredBaselines(Mapping[str, Network]):
    """Baselines that are fitted when first asked for, by which time the table's cells are freed."""

    def __init__(self, fit: Callable[[], dict[str, Network]]) -> None:
        self._fits = [fit]

    @cached_property
    def _fitted(self) -> dict[str, Network]:
        return self._fits.pop()()  # which frees the rows that it holds

    def __getitem__(self, name: str) -> Network:
        return self._fitted[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fitted)

    def __len__(self) -> int:
        return len(self._fitted)


def fit_baselines(
    target: Target,
    layout: Layout,
    fitted: Examples,
    chosen_by: Examples,
    train: Examples,
    trees: TableTrees,
) -> dict[str, Network]:
    """Fit the constant and the linear baseline on `train`, and boosting on the rows of `trees`.

    The linear baseline's penalty is chosen by fitting on `fitted` and scoring on `chosen_by`. It
    needs a `layout` that is not binned, so that it still knows which numbers are outliers.
    """
    rivals = baselines.trivial(target, layout.dom, train.ys, train.weights)
    with long_work(len(train.ys) * len(layout.columns) > _MANY_CELLS) as show:
        show(0, 2, "fitting the linear baseline")
        rivals["linear"] = linear(target, layout, fitted, chosen_by, train)
        show(1, 2, "fitting the boosting baseline")
        rivals["boosting"] = trees.network(trees.boost(HistogramBooster, lambda *_: None))
    return rivals
