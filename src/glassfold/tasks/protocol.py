"""The interface that every task has. What only some tasks can do is in `capabilities.py`."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, final

import numpy as np

from glassfold.core.pytrees import map_leaves
from glassfold.core.term import Network
from glassfold.core.values import Value
from glassfold.data.kinds import Data
from glassfold.data.readers.tables import read_table
from glassfold.data.schema.targets import UNSEEN, Classes
from glassfold.errors import GlassfoldError
from glassfold.ndarrays import Floats, Ints
from glassfold.tasks import outputs
from glassfold.tasks.deployment import Deployment
from glassfold.tasks.features import FeatureValues
from glassfold.tasks.metrics import metrics
from glassfold.tasks.options import Options
from glassfold.tasks.outputs import Outcomes
from glassfold.tasks.predictions import Predictions
from glassfold.tasks.subject import Subject, take_rows

if TYPE_CHECKING:
    from glassfold.tasks.recipe import Recipe


@final
@dataclass(frozen=True)
class Examples:
    """Rows of data, encoded as the network's inputs `xs` and their targets `ys`."""

    xs: Value
    ys: Any  # what the metrics compare with; None for unlabelled data
    keys: np.ndarray  # the row of its file that each example came from
    training_ys: Value = None  # the targets for the loss, if it needs more than `ys`
    context: Any = None  # anything else that the task needs later, one item for each example
    weights: Floats | None = None  # the sample weights; None if all examples count alike

    def at(self, positions: Ints) -> Examples:
        return Examples(*take_rows(tuple(vars(self).values()), positions))

    def known_to(self, target: object) -> Examples:
        """Return the examples without those whose class was never seen in training."""
        is_unseen = isinstance(target, Classes) and np.any(self.ys == UNSEEN)
        return self.at(np.flatnonzero(self.ys != UNSEEN)) if is_unseen else self

    def followed_by(self, other: Examples) -> Examples:
        """Concatenate two sets of array examples. If `other` has no weights, each is 1."""
        mine, theirs = ((e.xs, e.ys, e.keys) for e in (self, other))
        both = Examples(*map_leaves(lambda *parts: np.concatenate(parts), mine, theirs))
        if self.weights is None:
            return both
        more = np.ones(len(other.ys)) if other.weights is None else other.weights
        return replace(both, weights=np.append(self.weights, more))


class Learnt(NamedTuple):
    """The result of training: the fitted task, the network, and each epoch's losses."""

    task: Task
    net: Network
    history: list[dict[str, float]]


@final
@dataclass(frozen=True)
class Setup:
    """Everything that training needs: the split data, untrained networks and hyperparameters."""

    task: Trainable
    train: Examples
    validation: Examples
    test: Examples
    candidates: Mapping[str, Network]  # each is trained, and validation chooses one
    recipe: Recipe
    baselines: Mapping[str, Network] = field(default_factory=dict)
    # If given, it trains in place of the recipe. A table's may be given its columns' roles.
    learn: Callable[..., Learnt] | None = None
    folded: Any = None  # a table's rows in folds, if `learn` trains on those


@dataclass(frozen=True)
class Task(abc.ABC):
    """A kind of problem, such as a table or a forecast, fitted to its training data.

    A task turns the user's data into a network's inputs, and the network's outputs into
    predictions. Its fields are the schema that the model file stores.
    """

    name: ClassVar[str]
    reads_tables: ClassVar[bool] = False
    steps_ahead: ClassVar[int | None] = None  # for a forecast, the step that `answers` gives
    # What to tell a user who asks to vary the inputs, if the task is not `Perturbable`.
    proof_advice: ClassVar[str] = (
        "In Python, gf.verify takes the model's network, and can let each token vary over a range."
    )

    target: Any  # what is predicted; it has `describe()`, and is None for a bare network

    @property
    def title(self) -> str:
        """How a message names this task."""
        return f"the {self.name} task"

    @property
    def default_depth(self) -> int | None:
        """How many levels of nested layers the `show` command lists by default. None means all."""
        return None

    @abc.abstractmethod
    def describe_inputs(self) -> list[tuple[str, str]]:
        """Return the name and a description of each input."""

    def describe_left_out(self) -> list[tuple[str, str]]:
        """Return the name and role of each column that is not an input, such as an id."""
        return []

    def read(self, data: Data) -> Data:
        """Load the data, so that several methods can take it without reading its file again."""
        return read_table(data)

    @abc.abstractmethod
    def examples(self, data: Data) -> Examples:
        """Encode the rows that have a target, to be scored."""

    @abc.abstractmethod
    def unlabelled_examples(self, data: Data) -> Examples:
        """Encode every row, without its target."""

    def example_identity(self, examples: Examples) -> Value:
        """Return the values that are compared to tell whether two examples are the same."""
        return examples.xs, examples.ys

    @abc.abstractmethod
    def features(self, examples: Examples, data: Data) -> list[FeatureValues]:
        """Return the features by which reports group these examples, read from `data`."""

    @abc.abstractmethod
    def subject(self, net: Network, data: Data) -> Subject:
        """Prepare the rows to be explained or verified. They need no targets."""

    @abc.abstractmethod
    def predict(self, net: Network, data: Data) -> Predictions: ...

    def predict_in_parts(self, net: Network, data: Data) -> Iterator[Predictions]:
        """Yield the predictions in parts, so that a large file need not fit in memory."""
        yield self.predict(net, data)

    def warm_up_inputs(self, data: Data | None) -> Iterator[Data]:
        """Yield sample data to predict on in advance, so that later calls need no JIT compiling."""
        if data is None:
            raise GlassfoldError(
                f"To warm up (compile in advance), {self.title} needs some data, but none was "
                "given. Pass a sample of the data that it will predict on."
            )
        yield data

    def answers(self, net: Network, examples: Examples) -> Any:
        """Run the network, and return an array or a DataFrame with a row for each example."""
        return outputs.check_finite(net.batch(examples.xs))

    def other_baseline_answers(self, examples: Examples) -> dict[str, Any]:
        """Return the outputs on these examples of each baseline that is not a network, by name."""
        return {}

    def score(
        self, answers: Any, ys: Any, main_only: bool = False, weights: Floats | None = None
    ) -> dict[str, float]:
        """Return the metrics, with the main one first. `main_only` may leave out slow ones."""
        return metrics(self.target, answers, ys, main_only, weights)

    def outcomes(self, answers: Any, examples: Examples) -> Outcomes:
        """Return each example's prediction beside its true value, formatted for a report."""
        return outputs.outcomes(self.target, answers, examples.ys)

    def deployment(self, net: Network) -> Deployment:
        """Return what to export as ONNX: the network, its preprocessing and its metadata."""

        return Deployment(net, target=self.target)


class Trainable(Task):
    """A task that `gf.train` can fit to data."""

    @classmethod
    @abc.abstractmethod
    def set_up(cls, data: Data, options: Options) -> Setup:
        """Read and split the data, fit the schema and the baselines, and build the networks."""

    def finish_training(self, chosen: Mapping[str, Network], setup: Setup) -> tuple[Task, Network]:
        """Return the final task and network, calibrated or rescaled, from the best candidate."""
        (net,) = chosen.values()
        return self, outputs.in_units(self.target, net)
