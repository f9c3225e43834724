"""Converts between a target and a network's output: its loss, its units and its predictions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, final

import numpy as np

from glassfold.core.primitives.affine import Rescale
from glassfold.core.term import Network
from glassfold.core.values import Fixed, Numeric
from glassfold.core.wiring import Wire, graph
from glassfold.data.coded import Coded, widened
from glassfold.data.schema.targets import UNSEEN, Classes, Quantity, Target
from glassfold.drawing.markup import figure
from glassfold.errors import GlassfoldError
from glassfold.layers.shapes import reduce
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.tasks.predictions import Predictions
from glassfold.tasks.subject import Outputs


class Dated(NamedTuple):
    """The date and the series name of each one-step forecast, to label it in a report."""

    dates: list[Any]
    names: list[str]

    def spelt(self, i: int) -> str:
        return f"{self.names[i]}, {self.dates[i]}".removeprefix(", ")


class Band(NamedTuple):
    """The interval around each prediction."""

    lower: Floats
    upper: Floats
    coverage: float


@final
@dataclass(frozen=True)
class _Spelt(Sequence[str]):
    """A text for each example, made when it is asked for, since a report shows only a few."""

    rows: int
    spell: Callable[[int], str]

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, row: Any) -> Any:
        return self.spell(range(self.rows)[row])


@final
@dataclass(frozen=True)
class Outcomes:
    """Each example's prediction beside its true value, formatted for a report."""

    guesses: Sequence[str]
    truths: Sequence[str]
    badness: Floats  # greater means worse
    is_mistake: Bools
    classes: tuple[list[str], Floats, Ints, Ints] | None = None  # labels, chances, truths, picks
    numbers: tuple[Floats, Floats] | None = None  # guesses and truths
    series: Dated | None = None
    band: Band | None = None


def loss_for(target: Target) -> str:
    return "mse" if isinstance(target, Quantity) else "cross_entropy"


def standardised(target: Target, ys: np.ndarray) -> np.ndarray:
    return ys if isinstance(target, Classes) else (ys - target.mean) / target.scale


def in_units(target: Target, net: Network) -> Network:
    """Append a layer that converts a standardised prediction back to the target's own units."""
    if not isinstance(target, Quantity):
        return net
    return net >> Rescale(net.cod, Fixed(target.scale), Fixed(target.mean))


def threshold_offsets(target: Classes) -> Floats:
    """Return offsets for the logits, such that their argmax follows the decision threshold."""
    odds = 1.0 if target.threshold is None else target.threshold / (1 - target.threshold)
    return np.float32(-np.log(odds)) * (np.arange(target.outputs) == target.positive_class)


def threshold_log_odds(target: Classes) -> float:
    """Return the log-odds of the second of two classes, above which it is the decision."""
    return -float(np.diff(threshold_offsets(target))[0])


def apply_threshold(target: Target | None, net: Network) -> Network:
    """Shift a classifier's logits, so that their argmax follows the target's decision threshold."""
    if not isinstance(target, Classes) or target.threshold is None:
        return net
    return net >> Rescale(net.cod, Fixed(1.0), Fixed(threshold_offsets(target)))


def decisions(target: Classes, logits: Numeric) -> Ints:
    """Return each row's predicted class index, under the target's decision threshold.

    It rounds exactly as the network from `apply_threshold` does, since proofs are about that one.
    """
    logits = np.asarray(logits)
    if target.threshold is None:
        return logits.argmax(axis=1)
    return np.argmax(logits + threshold_offsets(target).astype(logits.dtype)[None], axis=1)


def explained(target: Target, net: Network) -> Outputs:
    """Return the outputs to be explained: the predicted number, or each class's log-odds.

    A class's log-odds are its logit minus the mean of the other logits. Adding one number to all
    the logits changes no prediction, so it must change no attribution.
    """
    if not isinstance(target, Classes):
        return Outputs(
            net, [f"the predicted {target.name}"], origin=target.origin, spread=target.scale
        )
    count = target.outputs

    def log_odds(logits: Wire) -> Wire:
        return (count * logits - reduce("sum")(logits)) / (count - 1)

    rivals = map(repr, target.labels[::-1]) if count == 2 else ["the average other class"] * count
    less = f", measured from the threshold ({target.decision()})" if target.threshold else ""
    meanings = [
        f"the log-odds of {target.name} being {label!r} against {rival}{less}"
        for label, rival in zip(target.labels, rivals, strict=True)
    ]
    return Outputs((apply_threshold(target, net) >> graph(log_odds)).init(), meanings, target)


def as_explained(changes: Floats) -> Floats:
    """Convert changes in a network's outputs, on the last axis, to changes in those explained."""
    if (count := changes.shape[-1]) == 1:
        return changes
    return (count * changes - changes.sum(-1, keepdims=True)) / (count - 1)


def outcomes(target: Target, outputs: Floats, ys: np.ndarray) -> Outcomes:
    if not isinstance(target, Classes):
        numbers = outputs[:, 0] + target.origin, ys + target.origin
        digits = int(
            np.clip(3 + np.log10(1 + abs(target.origin + target.mean) / target.scale), 4, 15)
        )
        guesses = _Spelt(len(ys), lambda row: figure(numbers[0][row], digits))
        truths = _Spelt(len(ys), lambda row: figure(numbers[1][row], digits))
        errors = np.abs(outputs[:, 0] - ys)
        return Outcomes(guesses, truths, errors, errors > 0, numbers=numbers)
    chances, labels = probabilities(outputs), [*target.labels, "a class not seen in training"]
    picks, rows = decisions(target, outputs), np.arange(len(ys))

    def guess(row: int) -> str:
        chance = float(chances[row, picks[row]])
        return f"{labels[picks[row]]} ({min(chance, 0.99):.0%}{'+' * (chance > 0.995)})"

    return Outcomes(
        _Spelt(len(ys), guess),
        _Spelt(len(ys), lambda row: labels[ys[row]]),
        np.where(ys == UNSEEN, 0, np.abs(outputs[rows, picks] - outputs[rows, ys])),
        picks != ys,
        classes=(labels[:-1], chances, ys, picks),
    )


def check_finite(outputs: Numeric, first_row: int = 1) -> Floats:
    array = np.asarray(outputs).astype(np.float64)
    if not np.isfinite(array).all():
        broken = ~np.isfinite(array).reshape(len(array), -1).all(axis=1)
        raise GlassfoldError(
            f"The network overflows on row {np.argmax(broken) + first_row}: an input there lies "
            "far outside anything in training. Check that row for a mistyped or huge value."
        )
    return array


def probabilities(logits: Numeric) -> Floats:
    return _softmax(check_finite(logits))


def _softmax(logits: Floats) -> Floats:
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)


def as_printed(numbers: Numeric, origin: float = 0.0) -> Floats:
    """Return results as a column of `Predictions`, with the offset `origin` added to each."""
    singles = check_finite(numbers).astype(np.float32)
    return widened(singles) + origin if origin else singles + np.float32(0)  # so −0 becomes 0


def shortest_decimals(numbers: Floats, origin: float = 0.0) -> Any:
    """Return float32 results as Python numbers, without the digits that float32 never had.

    The offset `origin` is added to each result.
    """
    return widened(as_printed(numbers, origin)).tolist()


def predictions(
    target: Target, outputs: Numeric, names: Mapping[str, Any] | None = None, first_row: int = 1
) -> Predictions:
    """Turn a network's outputs into `Predictions`. `names` has any columns that identify rows."""
    names = {key: list(values) for key, values in (names or {}).items()}
    details: dict[str, Any] = {f"{key}s": values for key, values in names.items()}
    ys = check_finite(outputs, first_row)
    if not isinstance(target, Classes):
        return Predictions(as_printed(ys[:, 0], target.origin), details, names)
    chances, labels = _softmax(ys).astype(np.float32), target.values()
    details |= {"classes": labels, "probabilities": chances}
    columns = {f"p({label})": chances[:, i] for i, label in enumerate(target.labels)}
    if target.threshold is not None:
        details |= {"positive": labels[target.positive_class or 0], "threshold": target.threshold}
    return Predictions(Coded(decisions(target, outputs), labels), details, names, columns)


def vectors(
    ys: np.ndarray, labels: Sequence[str] = (), names: Mapping[str, Any] | None = None
) -> Predictions:
    """Return raw output vectors as `Predictions`, for a network that has no target."""
    names = {key: list(values) for key, values in (names or {}).items()}
    details: dict[str, Any] = {f"{key}s": values for key, values in names.items()}
    values = as_printed(ys) if ys.dtype == np.float32 else check_finite(ys)
    if ys.shape[1] == 1:
        return Predictions(values[:, 0], details, names)
    titles = labels or [f"output {i}" for i in range(ys.shape[1])]
    columns = dict(zip(titles, values.T, strict=True))
    details |= {"largest": ys.argmax(1)} | ({"classes": list(labels)} if labels else {})
    return Predictions(values, details, names | columns, {"largest": ys.argmax(1)})
