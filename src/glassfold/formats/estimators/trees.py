"""Joins a forest to the table's columns, with the pipeline before it folded into its cuts."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, final

import numpy as np
import pandas as pd

from glassfold.core.composition import frozen
from glassfold.core.precision import DOUBLE
from glassfold.core.term import Network
from glassfold.core.wiring import graph
from glassfold.errors import GlassfoldError
from glassfold.formats.estimators.preparation import Preparation, transform
from glassfold.formats.estimators.trials import Trials
from glassfold.formats.estimators.uses import ColumnUses, Origins, unsupported_error
from glassfold.formats.folding import ModelInputs, Staircase, measure_crossings, pull_back
from glassfold.formats.forests import read_forest
from glassfold.formats.forests.imported import ImportedForest
from glassfold.formats.shares import ColumnEffect
from glassfold.layers.shapes import concat
from glassfold.ndarrays import Floats, Ints


@final
@dataclass(frozen=True)
class _SeenValues(Mapping[int | str, Sequence[Any]]):
    """The values that each of a forest's features has in the user's table, found on demand."""

    feature: Callable[[int | str], pd.Series]

    def __getitem__(self, key: int | str) -> Sequence[Any]:
        try:
            return self.feature(key).dropna().unique().tolist()
        except GlassfoldError:  # if the model needs that column, a later error says so
            raise KeyError(key) from None

    def __iter__(self) -> Iterator[int | str]:
        return iter(())

    def __len__(self) -> int:
        return 0

    def __bool__(self) -> bool:
        return True


@final
@dataclass(frozen=True)
class ForestMember:
    """A forest, with the steps before it.

    `codes` has the categories, in order, of the features whose values the forest does not store.
    """

    steps: list[Any]
    forest: ImportedForest
    codes: Mapping[int, list[Any]]

    @staticmethod
    def of(
        steps: list[Any], source: Any, feature: Callable[[int | str], pd.Series] | None
    ) -> "ForestMember":
        """Read a forest. `feature` gives the values of a feature in the user's table, if any."""
        forest, codes = read_forest(source, feature and _SeenValues(feature)), {}
        for i in sorted(forest.unnamed) if feature else ():
            given = feature(forest.names[i] if forest.names else i)  # type: ignore[misc]
            is_numeric = pd.api.types.is_numeric_dtype(given.astype(object).infer_objects())
            # XGBoost reads a category dtype by its codes. LightGBM would have stored its values.
            is_coded = isinstance(given.dtype, pd.CategoricalDtype) and forest.library == "XGBoost"
            values = given.cat.categories.tolist() if is_coded else []
            if is_coded and not is_numeric:
                codes[i] = values
            elif not is_numeric or values != [*range(len(values))]:
                raise GlassfoldError(
                    f"The model takes column {given.name!r} as a category, but does not store "
                    "which value each of its codes stands for. Give that column as the codes that "
                    "the model was trained on."
                )
        return ForestMember(steps, forest, codes)

    def record_uses(self, uses: ColumnUses, origins: Origins) -> None:
        known = {i: each.values for i, each in self.forest.categories.items()} | dict(self.codes)
        uses.is_affine = False
        for i, origin in enumerate(origins):
            if i in known and origin is not None:
                uses.add_categories(origin, known[i])
                uses.with_dtype.add(origin)
            else:
                uses.numbers.add(origin)

    def columns(self, table: Any) -> list[Any]:
        """Return the columns that the forest is given for a table."""
        given = transform(self.steps, table)
        if hasattr(given, "tocoo"):  # to XGBoost, what a sparse matrix leaves out is missing
            stored = given.tocoo()
            given = np.full(given.shape, np.nan if self.forest.library == "XGBoost" else 0.0)
            given[stored.row, stored.col] = stored.data
        is_frame = isinstance(given, pd.DataFrame)
        columns = [cells for _, cells in given.items()] if is_frame else [*np.asarray(given).T]
        columns = [np.asarray(cells) for cells in columns]
        for i, values in self.codes.items():
            places = pd.Index(values).get_indexer(columns[i])
            columns[i] = np.where(places < 0, np.nan, places)
        return columns

    def features(self, table: Any) -> Floats:
        return self.forest.encode(self.columns(table))

    def run(self, table: Any) -> Floats:
        features = self.features(table)
        if np.isnan(features[:, [*self.forest.refuses_blank]]).any():
            raise ValueError("The trees take no blank.")
        return features

    def network(self, trials: Trials, inputs: ModelInputs) -> Network:
        """Return the network from the model's inputs to the forest's raw outputs."""
        main, statistics = self.forest.forest, self.forest.statistics
        forests, count = [each for each in (statistics, main) if each], self.forest.feature_count
        edges = [
            functools.reduce(np.union1d, (each.trees.edges.get(i, np.zeros(0)) for each in forests))
            for i in range(count)
        ]
        is_read = np.array([any(i in each.trees.edges for each in forests) for i in range(count)])
        depends = np.equal.outer([*trials.columns], range(count))
        if self.steps:
            depends = np.array([trials.changed_by(self.features, i) for i in trials.columns])
        is_mixed, first = depends.sum(0) > 1, inputs.features()
        size: int = first.cod.size  # type: ignore[union-attr]
        sources: dict[int, Staircase | int] = {}
        for place, i in enumerate(trials.columns):
            if len(own := np.flatnonzero(is_read & ~is_mixed & (depends.argmax(0) == place))):
                effect = self._measure(trials, i, own, [edges[feature] for feature in own])
                stairs = inputs.staircase(place, effect, np.full(len(own), np.nan))
                for feature, values in zip(own.tolist(), stairs.rows.T, strict=True):
                    sources[feature] = stairs._replace(rows=values)
        if mixed := np.flatnonzero(is_read & is_mixed).tolist():
            prepared = Preparation.of(self.steps, trials).network(inputs)
            first = _joined(first, (prepared >> graph(lambda x: x[mixed])).init(), inputs)
            sources |= {feature: size + at for at, feature in enumerate(mixed)}
            size += len(mixed)
        if statistics is not None:
            counted = frozen(pull_back(statistics, sources, size, inputs.largest))
            first = first >> graph(lambda x: concat((x, counted(x)))).init(first.cod, dtype=DOUBLE)
            sources |= {count + at: size + at for at in range(len(statistics.bias))}
            size += len(statistics.bias)
        return first >> pull_back(main, sources, size, inputs.largest)

    def _measure(self, trials: Trials, i: int, own: Ints, edges: list[Floats]) -> ColumnEffect:
        def run(table: Any) -> Floats:
            return self.features(table)[:, own]

        effect, column = trials.effect(run, i), trials.columns[i]
        if not column.is_number:
            return effect
        try:
            found = measure_crossings(lambda xs: trials.vary(run, i, xs), column.values, edges)
        except GlassfoldError as error:
            raise unsupported_error(f"as column {effect.name!r} rises, {error}") from None
        return found._replace(name=effect.name, blank=effect.blank)


def _joined(first: Network, second: Network, inputs: ModelInputs) -> Network:
    return graph(lambda row: concat((first(row), second(row)))).init(inputs.dom, dtype=DOUBLE)
