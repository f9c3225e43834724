"""What every task must answer, so that the commands need no case for any of them."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, final

import jax
import numpy as np

from glassfold.core.term import Network
from glassfold.core.values import Value
from glassfold.data.kinds import Data
from glassfold.data.readers.tables import read_table
from glassfold.data.schema.targets import UNSEEN, Classes
from glassfold.errors import GlassfoldError
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.tasks import outputs
from glassfold.tasks.metrics import metrics
from glassfold.tasks.options import Options
from glassfold.tasks.outputs import Outcomes
from glassfold.tasks.predictions import Predictions
from glassfold.tasks.subject import Subject, picked
from glassfold.tasks.traits import Trait
from glassfold.tasks.variation import Perturbation, Variation

if TYPE_CHECKING:
    from glassfold.drawing.fans import Fan
    from glassfold.drawing.shapes import Shape
    from glassfold.tasks.deployment import Deployment
    from glassfold.tasks.recipe import Recipe
    from glassfold.tasks.spaces.space import Space


@final
@dataclass(frozen=True)
class Examples:
    xs: Value
    ys: Any  # one for each example: what the metrics compare with
    keys: np.ndarray  # which row of its file each is
    training_ys: Value = None  # the targets of training, where they are more than `ys`
    context: Any = None  # whatever else the task wants back in `finish`
    weights: Floats | None = None  # how much each counts, if not all alike

    def at(self, positions: Ints) -> Examples:
        return Examples(*picked(tuple(vars(self).values()), positions))

    def known_to(self, target: object) -> Examples:
        """Without those of a class that training never saw."""
        is_unseen = isinstance(target, Classes) and np.any(self.ys == UNSEEN)
        return self.at(np.flatnonzero(self.ys != UNSEEN)) if is_unseen else self

    def followed_by(self, other: Examples) -> Examples:
        """For examples that are arrays. Those without weights count as average ones."""
        mine, theirs = ((e.xs, e.ys, e.keys) for e in (self, other))
        both = Examples(*jax.tree.map(lambda *parts: np.concatenate(parts), mine, theirs))
        if self.weights is None:
            return both
        more = np.ones(len(other.ys)) if other.weights is None else other.weights
        return replace(both, weights=np.append(self.weights, more))


class Learnt(NamedTuple):
    task: Task
    net: Network
    history: list[dict[str, float]]


@final
@dataclass(frozen=True)
class Setup:
    task: Task
    train: Examples
    validation: Examples
    test: Examples
    candidates: Mapping[str, Network]  # each is trained, and validation chooses one
    recipe: Recipe
    baselines: Mapping[str, Network] = field(default_factory=dict)
    learn: Callable[[], Learnt] | None = None  # in place of the candidates and their recipe


def no_step(step: int | None) -> list[int]:
    if step is not None:
        raise GlassfoldError("A step is of a forecast's horizon, and this model is no forecast.")
    return [1]


@dataclass(frozen=True)
class Task(abc.ABC):
    """A task fitted to its training rows. Its fields are the schema that the model file keeps."""

    name: ClassVar[str]

    reads_tables: ClassVar[bool] = False
    is_tabular: ClassVar[bool] = False  # whether its traits are all that the network reads
    swaps_words: ClassVar[bool] = False  # whether what may vary is a list of substitutions
    steps_ahead: ClassVar[int | None] = None  # of the answers that are scored, if they are a series

    target: Any  # it can `describe` itself; by default it is a Target

    @classmethod
    @abc.abstractmethod
    def set_up(cls, data: Data, options: Options) -> Setup:
        """Read and split the data, fit the schema and the baselines, and build the networks."""

    @abc.abstractmethod
    def examples(self, data: Data) -> Examples:
        """Labelled data, to be scored."""

    @abc.abstractmethod
    def predict(self, net: Network, data: Data) -> Predictions: ...

    @abc.abstractmethod
    def inputs(self) -> list[tuple[str, str]]:
        """The name of each input, and what it is taken to be."""

    @abc.abstractmethod
    def subject(self, net: Network, data: Data) -> Subject:
        """Data, labelled or not, to be explained."""

    def read(self, data: Data) -> Data:
        """The data in a form that the other methods take without reading a file again."""
        return read_table(data)

    @abc.abstractmethod
    def unlabelled(self, data: Data) -> Examples:
        """Every row, with no `ys`."""

    @abc.abstractmethod
    def traits(self, examples: Examples, data: Data) -> list[Trait]:
        """Of some examples from `data`."""

    def rehearsals(self, data: Data | None) -> Iterator[Data]:
        """Inputs after which a prediction for the like of `data` compiles nothing."""
        if data is None:
            raise GlassfoldError(
                f"To warm up, the {self.name} task needs some data like what is to come."
            )
        yield data

    def typical_traits(self) -> list[Trait]:
        """Of made-up rows that are like the training rows, trait by trait."""
        return []

    def protected(self, examples: Examples, data: Data, more: Sequence[str]) -> list[Trait]:
        """The columns whose groups are compared: those that training named, and `more`."""
        if more:
            raise GlassfoldError(f"The {self.name} task has no columns to group its rows by.")
        return []

    def ids(self, examples: Examples, data: Data) -> dict[str, list[Any]]:
        """By column, what names each example."""
        return {}

    def mixed(self, xs: Value, others: Value, is_taken: Bools) -> Value:
        """If it `is_tabular`: the inputs, with those of `others` where rows × traits says so."""
        raise NotImplementedError

    def predict_in_parts(self, net: Network, data: Data) -> Iterator[Predictions]:
        """A task that reads a table row by row need not hold it all."""
        yield self.predict(net, data)

    def perturbation(self, variation: Variation) -> Perturbation:
        raise GlassfoldError(
            f"The {self.name} task reads words, which cannot move by an amount. In Python, "
            "gf.verify takes the model's network, and lets a token be any from one number to "
            "another."
        )

    def space(self, data: Data | None, row: int | None, other: Any = None) -> Space:
        """The domain, with all the data's rows or one. `other` is a like task, to compare with."""
        raise GlassfoldError(
            f"This is asked of a model of a table or a forecast, and not of the {self.name} task."
        )

    def substituted(self, data: Data, row: int | None, vary: Any) -> dict[int, Space | None]:
        """By its number, what each text may become; None if it has no word with a substitute."""
        raise GlassfoldError(f"Words are swapped in the text task, not in the {self.name} task.")

    @property
    def schema(self) -> object:
        """Two tasks in which this is equal read a row, and decide, in the same way."""
        return self

    def promises(self) -> dict[str, Any]:
        """The claims that the model was trained to keep: for each option of `verify`, columns."""
        return {}

    def usual_variation(self) -> Variation | None:
        """A small one, for a report that is given none."""
        return None

    def deployment(self, net: Network) -> Deployment:
        from glassfold.tasks.deployment import Deployment

        return Deployment(net, target=self.target)

    def alternatives(self, net: Network, data: Data, best: int | None, align: bool) -> Predictions:
        """Predictions with the `best` few for each row, or with what each part attended to."""
        raise GlassfoldError(f"The {self.name} task has no n best and no alignment.")

    def annotated(
        self, net: Network, data: Data, reasons: int | None, coverage: float | None
    ) -> Iterator[Predictions]:
        """Predictions in parts, with so many `reasons`, or with intervals of this `coverage`."""
        raise GlassfoldError(f"Reasons and coverage are for tables, not for the {self.name} task.")

    def forecast(self, net: Network, data: Data, future: Data | None) -> Predictions:
        """Predictions of what follows the data, given the `future` of the known columns."""
        raise GlassfoldError(f"A future is for a forecast, not for the {self.name} task.")

    def horizon_deployment(self, net: Network) -> Deployment:
        raise GlassfoldError(f"Only a forecast has a horizon, and this is the {self.name} task.")

    def steps_asked(self, step: int | None, data: Data | None, row: int | None) -> list[int]:
        """Which steps of the horizon are to be explained or proved."""
        return no_step(step)

    def at_step(self, net: Network, step: int, future_only: bool = False) -> tuple[Task, Network]:
        """What `subject`, `perturbation` and `space` speak of: the network for that step alone."""
        return self, net

    def backtest(
        self, net: Network, baselines: Mapping[str, Network], examples: Examples
    ) -> dict[str, Any]:
        """The fields of an evaluation that score the whole horizon."""
        return {}

    def fans(self, net: Network, examples: Examples) -> list[Fan]:
        """Some forecasts of the whole horizon, to be drawn."""
        return []

    def rounds(self, data: Data, options: Options) -> Iterator[tuple[Data, Data]]:
        """For each round of cross-validation, the rows to learn from and the rows to score."""
        raise GlassfoldError(f"The {self.name} task has no cross-validation.")

    @property
    def usual_depth(self) -> int | None:
        """How many levels of the network's parts are worth listing; None for all."""
        return None

    def left_out(self) -> list[tuple[str, str]]:
        """The name of each column that the user kept from the network, and its role."""
        return []

    def shapes(self, net: Network) -> list[Shape]:
        """If the network is a sum of them."""
        return []

    def identity(self, examples: Examples) -> Value:
        """What makes two examples the same."""
        return examples.xs, examples.ys

    def other_baselines(self, examples: Examples) -> dict[str, Any]:
        """The answers of baselines that are no networks."""
        return {}

    def finish(self, chosen: Mapping[str, Network], setup: Setup) -> tuple[Task, Network]:
        """The task and the network that the model keeps, given the chosen candidates, trained."""
        (net,) = chosen.values()
        return self, outputs.in_units(self.target, net)

    def answers(self, net: Network, examples: Examples) -> Any:
        """An array or a DataFrame with a row for each example, from which `measure` works."""
        return outputs.finite(net.batch(examples.xs))

    def measure(
        self, answers: Any, ys: Any, main_only: bool = False, weights: Floats | None = None
    ) -> dict[str, float]:
        """The main metric comes first. With `main_only`, any other that is slow may be left out."""
        return metrics(self.target, answers, ys, main_only, weights)

    def outcomes(self, answers: Any, examples: Examples) -> Outcomes:
        return outputs.outcomes(self.target, answers, examples.ys)
