"""Converts an estimator, or a file of trees, into a network on the columns that it reads."""

import functools
import os
from dataclasses import dataclass
from typing import Any, final

import numpy as np
import pandas as pd
from scipy.special import softmax

from glassfold.core.composition import frozen, named
from glassfold.core.precision import DOUBLE
from glassfold.core.term import Network
from glassfold.core.wiring import graph
from glassfold.errors import GlassfoldError, counted, listed
from glassfold.formats.agreement import Agreement
from glassfold.formats.estimators.array_inputs import ArrayInputs
from glassfold.formats.estimators.last_steps import in_source_terms, run_estimator, with_link
from glassfold.formats.estimators.preparation import transform
from glassfold.formats.estimators.trees import ForestMember
from glassfold.formats.estimators.trials import Sample, Trials, quietly
from glassfold.formats.estimators.uses import ColumnUses, is_passthrough, unsupported_error
from glassfold.formats.estimators.wrappers import Assembly, take_apart, unwrapped
from glassfold.formats.folding import ModelInputs
from glassfold.formats.forests import is_forest
from glassfold.formats.forests.imported import ImportedForest
from glassfold.formats.probing import GRID
from glassfold.formats.shares import ColumnEffect
from glassfold.ndarrays import Floats

_TRIAL_ROWS = 64


@final
@dataclass(frozen=True)
class ConvertedEstimator:
    """An estimator or a file of trees, taken apart, with the values that its columns take."""

    source: Any
    assembly: Assembly
    trials: Trials
    uses: ColumnUses

    @property
    def bare_forest(self) -> ImportedForest | None:
        """The source as a forest, unless it is something else or something more."""
        first = self.assembly.members[0]
        return first.forest if isinstance(first, ForestMember) and is_forest(self.source) else None

    @property
    def library(self) -> str:
        members = self.assembly.members
        return members[0].forest.library if isinstance(members[0], ForestMember) else "scikit-learn"

    @property
    def is_classifier(self) -> bool:
        return self.assembly.link.name in ("logits", "one-versus-all", "probabilities")

    @property
    def classes(self) -> Any:
        """A classifier's labels, if it stores them."""
        if forest := self.bare_forest:
            return forest.classes
        return getattr(self.source, "classes_", None) if self.is_classifier else None

    @functools.cached_property
    def shares(self) -> list[ColumnEffect]:
        """For each column that is read, its categories, and whether it takes others and blanks.

        Their vectors say only whether a blank is treated as an unseen category is.
        """

        def run(table: Any) -> Floats:
            return np.nan_to_num(_run_members(self.assembly, table), nan=GRID[-1])

        shares = []
        for i, column in self.trials.columns.items():
            effect = self.trials.effect(run, i)
            mark = functools.partial(_differs_from, effect.unseen)
            shares.append(
                effect.mapped(mark)._replace(slope=np.zeros(1) if column.is_number else None)
            )
        return shares

    def network(self, inputs: ModelInputs) -> Network:
        """Return the network from `inputs` to the quantity, or to a logit for each class."""
        members, link, combine, _ = self.assembly
        nets = [member.network(self.trials, inputs) for member in members]
        if combine is None:
            return with_link(nets[0], link)
        joining = graph(lambda ys: combine(ys) if len(nets) > 1 else combine([ys]))
        first, parts = nets[0], [named(f"fold_{i + 1}", net) for i, net in enumerate(nets)]
        if len(nets) > 1:
            folds = graph(lambda row: tuple(net(row) for net in parts))
            first = folds.init(inputs.dom, dtype=DOUBLE)
        return with_link(first >> frozen(joining.init(first.cod, dtype=DOUBLE)), link)

    def source_table(self, table: Any) -> Any:
        """Give the columns that a forest takes as categories the dtype that it needs for them."""
        if self.library in ("XGBoost", "LightGBM") and isinstance(table, pd.DataFrame):
            return table.astype({table.columns[i]: "category" for i in self.uses.with_dtype})
        return table

    def run_source(self, table: Any) -> Floats:
        """Return what the source itself gives: its probabilities, scores or predictions."""
        if (forest := self.bare_forest) and forest.run:
            return forest.run(self.assembly.members[0].columns(table))  # type: ignore[union-attr]
        return run_estimator(self.source, self.source_table(table))

    def in_source_terms(self, ys: Any) -> Floats:
        """Convert the network's outputs to the source's form, such as probabilities."""
        if self.bare_forest and self.is_classifier:
            return softmax(np.asarray(ys, float), 1)
        return in_source_terms(self.source, ys, self.is_classifier)

    def array_network(self) -> Network:
        """Return the network on an array and tokens, after checking it on made-up rows."""
        if self.assembly.decision:
            raise unsupported_error(
                "a network has no decision threshold. Give it to gf.import_model, with your table"
            )
        trials = self.trials
        inputs, rows = ArrayInputs(self.shares), trials.random_rows(_TRIAL_ROWS)
        members, link, combine, _ = self.assembly
        if combine is None and not members[0].steps and not isinstance(members[0], ForestMember):
            net = with_link(members[0].body, link)
        else:
            net = self.network(inputs)
        ours = self.in_source_terms(net.batch(inputs.encode([*rows.values()])))
        Agreement.of(
            self.library, ours, self.run_source(trials.table(rows, _TRIAL_ROWS)), "made-up rows"
        )
        return net


def _differs_from(unseen: Floats | None, vectors: Floats) -> Floats:
    return (vectors != unseen).any(-1, keepdims=True).astype(float)


def _run_members(assembly: Assembly, table: Any) -> Floats:
    return np.hstack([member.run(table) for member in assembly.members])


def _input_columns(source: Any) -> tuple[list[str] | None, int | None]:
    """Return the names of an estimator's columns and their number, as far as it stores them."""
    while hasattr(source, "steps"):
        steps = [step for _, step in source.steps if step not in (None, "passthrough")]
        source = unwrapped(steps[0])
    names = getattr(source, "feature_names_in_", None)
    return None if names is None else [*map(str, names)], getattr(source, "n_features_in_", None)


def convert_estimator(source: Any, sample: Sample | None = None) -> ConvertedEstimator:
    """Take apart a fitted estimator or a file of trees, or raise an error that says why not."""
    source = unwrapped(source)
    if sample is None and isinstance(source, str | os.PathLike):
        raise GlassfoldError("gf.from_sklearn takes an estimator. For a file, use gf.import_model.")

    def outputs(steps: list[Any], key: int | str) -> pd.Series:
        assert sample is not None
        names, _ = _input_columns(source)
        if all(map(is_passthrough, steps)):
            names = names or sample.names
            return sample.read(key if isinstance(key, str) else names[min(key, len(names) - 1)])
        table = pd.DataFrame({name: sample.read(name) for name in names or sample.names})
        given = quietly(functools.partial(transform, steps), table if names else table.to_numpy())
        given = pd.DataFrame(given.toarray() if hasattr(given, "toarray") else given)
        given = given.rename(columns=lambda name: str(name).replace(" ", "_"))  # as LightGBM does
        return given[key.replace(" ", "_")] if isinstance(key, str) else given.iloc[:, key]

    assembly = take_apart(source, [], sample and outputs)
    first = assembly.members[0]
    names, count = _input_columns(source)
    if isinstance(first, ForestMember) and not first.steps:
        names, count = list(first.forest.names or ()), first.forest.feature_count
    if sample and not names and count not in (None, len(sample.names)):
        raise GlassfoldError(
            f"The model was fitted on {counted(count, 'column')} without names, but "
            f"{sample.source} has {len(sample.names):,} beside the target: {listed(sample.names)}. "
            "Give the same columns in the same order, and name any others with --ignore."
        )
    has_names = bool(names) or count is None
    names = names or (sample.names if sample else [f"x{i}" for i in range(count or 0)])
    uses = ColumnUses()
    for member in assembly.members:
        origins: list[int | None] = [*range(len(names))]
        for step in member.steps:
            origins = uses.follow(step, origins)
        member.record_uses(uses, origins)
    if sample is None:  # an array has a place for every column
        uses.numbers |= set(range(len(names))) - uses.categories.keys()
    if sample is None and (uses.foreign or not names):
        what = f"its step {uses.foreign[0]}" if uses.foreign else "it"
        raise unsupported_error(
            f"only your table can show what {what} reads. Give both to gf.import_model"
        )
    are_trees = all(isinstance(member, ForestMember) for member in assembly.members)
    run, steps = functools.partial(_run_members, assembly), [m.steps for m in assembly.members]
    trials = Trials(run, steps, uses, names, has_names, sample, are_trees)
    return ConvertedEstimator(source, assembly, trials, uses)
