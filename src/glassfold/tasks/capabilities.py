"""An interface for each thing that only some tasks can do.

A task has a capability by inheriting from it. Code that can do without one tests for it with
`isinstance`. Code that needs one calls its `require`, which refuses the user's request.
"""

from __future__ import annotations

import abc
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from glassfold.core.term import Network
from glassfold.core.values import Value
from glassfold.data.kinds import Data
from glassfold.errors import GlassfoldError
from glassfold.ndarrays import Bools
from glassfold.tasks.deployment import Deployment
from glassfold.tasks.features import FeatureValues
from glassfold.tasks.options import Options
from glassfold.tasks.predictions import Predictions
from glassfold.tasks.protocol import Examples, Task
from glassfold.tasks.subject import Subject
from glassfold.tasks.variation import Perturbation, Variation

if TYPE_CHECKING:
    import pandas as pd

    from glassfold.data.readers.tables import Table
    from glassfold.data.readers.toml import Entries
    from glassfold.drawing.fans import Fan
    from glassfold.drawing.shapes import ShapeFunction
    from glassfold.tasks.spaces.space import Space


class Capability(Task):
    offered_by: ClassVar[str]  # the models that have it, as a refusal names them

    @classmethod
    def require(cls, task: Task, request: str) -> Self:
        """Return the task if it has this capability, and otherwise raise an error.

        `request` names what the user asked for, such as "The option step", and begins the message.
        """
        if not isinstance(task, cls):
            raise GlassfoldError(f"{request} is for {cls.offered_by}, not for {task.title}.")
        return task


class Tabular(Capability):
    """A task whose network reads only columns, each of which can be changed on its own."""

    offered_by = "a model of a table"

    @abc.abstractmethod
    def mix_columns(self, xs: Value, others: Value, is_taken: Bools) -> Value:
        """Return the inputs `xs`, with the cells marked in `is_taken` copied from `others`.

        `is_taken` is a mask of rows × table columns.
        """

    @abc.abstractmethod
    def labels(self, part: Table) -> Examples:
        """Return the examples of one part of a table, without their inputs. There may be none."""

    @abc.abstractmethod
    def typical_features(self) -> list[FeatureValues]:
        """Return the columns of synthetic rows, each distributed like its training column."""

    @abc.abstractmethod
    def id_columns(self, examples: Examples, data: Data) -> dict[str, list[Any]]:
        """Return the examples' values in each column that was named as an id."""

    @abc.abstractmethod
    def cross_validation_rounds(self, data: Data, options: Options) -> Iterator[tuple[Data, Data]]:
        """Yield the rows to train on and the rows to score, for each fold of cross-validation."""


class Annotations(NamedTuple):
    """The options of `predict` that are for a table."""

    reasons: int | None = None  # the most to give for each row
    coverage: float | None = None  # the share of true values that the intervals should contain
    wording: Entries | None = None
    strict: bool = False

    def given(self) -> list[str]:
        """Return the names of the options that were given."""
        pairs = self._asdict().items()
        return [name for name, value in pairs if value is not self._field_defaults[name]]


class GivesReasons(Capability):
    """A task that can add reason codes (the most influential columns) and prediction intervals."""

    offered_by = "a model of a table"

    @abc.abstractmethod
    def predict_annotated(
        self, net: Network, data: Data, asked: Annotations
    ) -> Iterator[Predictions]:
        """Yield batches of predictions, with reason codes and prediction intervals if asked."""

    @abc.abstractmethod
    def subjects(self, net: Network, data: Data, row: int | None = None) -> Iterator[Subject]:
        """Yield what `subject` gives for each part of a file, or only for the part with `row`."""


class HasShapes(Capability):
    """A task whose network may be additive: a sum of functions of one or two columns."""

    offered_by = "a model of a table"

    @abc.abstractmethod
    def shapes(self, net: Network) -> list[ShapeFunction]:
        """Return the shape functions (each column's effect), or none unless `net` is additive."""

    @abc.abstractmethod
    def tabulate(self, net: Network) -> pd.DataFrame:
        """Return a table from which the predictions can be worked out, or raise an error."""


class WritesSql(Capability):
    """A task whose model may be written as an SQL query."""

    offered_by = "an additive model or a forest of a table"

    @abc.abstractmethod
    def as_sql(self, net: Network, dialect: str) -> str:
        """Return one SELECT that gives the predictions, or raise an error."""


class HasGroups(Capability):
    """A task whose examples are rows of a table, so that a column can divide them into groups."""

    offered_by = "a model of a table or of text"

    @abc.abstractmethod
    def protected_features(
        self, examples: Examples, data: Data, more: Sequence[str]
    ) -> list[FeatureValues]:
        """Return the protected columns for fairness checks: those named in training, and `more`."""


class RanksTranslations(Capability):
    """A task that can list its likeliest translations, and align the best one with its source."""

    offered_by = "a translation model"

    @abc.abstractmethod
    def predict_n_best(
        self, net: Network, data: Data, best: int | None, align: bool
    ) -> Predictions:
        """Return predictions with the `best` likeliest translations, and alignments if asked."""


class ContinuesTexts(Capability):
    """A task that writes the continuation of each prompt, a token at a time."""

    offered_by = "a language model"
    prompts: Any  # its tokenizer, with any chat template

    @abc.abstractmethod
    def continue_texts(self, net: Network, data: Data, tokens: int | None) -> Predictions:
        """Return each row's greedy continuation, of up to so many tokens."""


class ReadsBaselines(Capability):
    """A task whose network reads a baseline beside each prompt."""

    offered_by = "a circuit"

    @abc.abstractmethod
    def for_row(self, net: Network, data: Data, row: int | None) -> tuple[Task, Network]:
        """Return a task and a network of the prompt alone, with this row's baseline fixed."""


class Forecasts(Capability):
    """A task that forecasts a time series, for each of several steps ahead."""

    offered_by = "a forecast"

    @abc.abstractmethod
    def forecast(self, net: Network, data: Data, future: Data | None) -> Predictions:
        """Forecast the steps after `data`. `future` has the columns that are known in advance."""

    @abc.abstractmethod
    def steps_to_review(self, step: int | None, data: Data | None, row: int | None) -> list[int]:
        """Return the steps of the horizon that are to be explained or verified."""

    @abc.abstractmethod
    def at_step(self, net: Network, step: int, future_only: bool = False) -> tuple[Task, Network]:
        """Return a task and a network that forecast only this step ahead, to explain or verify.

        With `future_only`, that task leaves out the rows that already have a target.
        """

    @abc.abstractmethod
    def backtest(
        self, net: Network, baselines: Mapping[str, Network], examples: Examples
    ) -> dict[str, Any]:
        """Score multi-step forecasts on past data, and return the fields for an `Evaluation`."""

    @abc.abstractmethod
    def fan_charts(self, net: Network, examples: Examples) -> list[Fan]:
        """Return a few forecasts of the whole horizon, to be drawn in a report."""

    @abc.abstractmethod
    def horizon_deployment(self, net: Network) -> Deployment:
        """Return what to export as ONNX, so that the file gives every step of the horizon."""


class Perturbable(Capability):
    """A task whose inputs are numbers, so that its robustness around a row can be verified."""

    offered_by = "a model that reads numbers"

    @abc.abstractmethod
    def perturbation(self, variation: Variation) -> Perturbation:
        """Convert the changes allowed in the user's columns to a region of network inputs."""

    def default_variation(self) -> Variation | None:
        """Return a small change of the inputs for a report to verify by default, or None."""
        return None


class HasDomain(Capability):
    """A task that knows which values its inputs can take, so that a claim can cover them all."""

    offered_by = "a model of a table or a forecast"

    @abc.abstractmethod
    def input_space(self, data: Data | None, row: int | None, other: Any = None) -> Space:
        """Return the input domain (the values that each column can take), with example points.

        The points are row number `row` of `data`, or all its rows if `row` is None. If two models
        are compared, `other` is the task of the second.
        """

    @property
    def schema(self) -> object:
        """A value that is equal for two tasks if they have the same input encoding and target."""
        return self

    def trained_claims(self) -> dict[str, Any]:
        """Return what training guarantees, such as monotonicity, as options of `verify`."""
        return {}


class SwapsWords(Capability):
    """A task that can be verified when words are swapped for listed substitutes."""

    offered_by = "a text model"

    @abc.abstractmethod
    def substitution_spaces(
        self, data: Data, row: int | None, vary: Any
    ) -> dict[int, Space | None]:
        """Return, by row number, the set of texts made by swapping words as `vary` lists.

        A row in which no word can be swapped has None.
        """


def refuse_language_model(task: Task, request: str) -> None:
    """Raise an error if the task is a language model's, for a request that needs true labels."""
    if isinstance(task, ContinuesTexts):
        raise GlassfoldError(
            f"{request} is not offered for a language model, which has no labels or training "
            "data. Use evaluate for its perplexity on your texts, and explain for an answer."
        )


def perturbation_of(task: Task, variation: Variation) -> Perturbation:
    """Convert the changes that the user allows in the data to a region of network inputs.

    Raise an error if the task's inputs are words, which cannot move by an amount.
    """
    if not isinstance(task, Perturbable):
        raise GlassfoldError(
            "This model reads words, which cannot move by an amount or a radius. "
            f"{task.proof_advice}"
        )
    return task.perturbation(variation)


def trained_claims_of(task: Task) -> dict[str, Any]:
    return task.trained_claims() if isinstance(task, HasDomain) else {}


def shapes_of(task: Task, net: Network) -> list[ShapeFunction]:
    return task.shapes(net) if isinstance(task, HasShapes) else []


def protected_features_of(
    task: Task, examples: Examples, data: Data, more: Sequence[str] = ()
) -> list[FeatureValues]:
    """Return the protected columns for fairness checks: those named in training, and `more`.

    For a task that has no columns, naming any in `more` is an error.
    """
    if not more and not isinstance(task, HasGroups):
        return []
    return HasGroups.require(task, "The option protected").protected_features(examples, data, more)
