"""Between a target and a network's output: the loss, the units, predictions and metrics."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, final

import numpy as np

from glassfold.core.primitives.affine import Rescale
from glassfold.core.term import Network
from glassfold.core.values import Fixed, Numeric
from glassfold.core.wiring import Wire, graph
from glassfold.data.schema.targets import UNSEEN, Classes, Quantity, Target
from glassfold.drawing.markup import figure
from glassfold.errors import GlassfoldError
from glassfold.layers.shapes import reduce
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.tasks.predictions import Predictions
from glassfold.tasks.subject import Outputs


@final
@dataclass(frozen=True)
class Outcomes:
    """Each example's prediction beside its truth, for a reader."""

    guesses: list[str]
    truths: list[str]
    badness: Floats  # the greater the worse
    is_mistake: Bools
    classes: tuple[list[str], Floats, Ints] | None = None  # labels, chances, truths
    numbers: tuple[Floats, Floats] | None = None  # guesses and truths
    series: tuple[list[str] | list[int], float, float] | None = (
        None  # dates, an interval's margin and coverage
    )


def loss_for(target: Target) -> str:
    return "mse" if isinstance(target, Quantity) else "cross_entropy"


def standardised(target: Target, ys: np.ndarray) -> np.ndarray:
    return ys if isinstance(target, Classes) else (ys - target.mean) / target.scale


def in_units(target: Target, net: Network) -> Network:
    """From a network trained on the standardised target to one that speaks the user's units."""
    if not isinstance(target, Quantity):
        return net
    return net >> Rescale(net.cod, Fixed(target.scale), Fixed(target.mean))


def explained(target: Target, net: Network) -> Outputs:
    """A number as it is. For a class, its logit less the mean of the others: adding one number to
    all the logits changes no prediction, so it must change no score."""
    if not isinstance(target, Classes):
        return Outputs(
            net, [f"the predicted {target.name}"], origin=target.origin, spread=target.scale
        )
    count = target.outputs

    def log_odds(logits: Wire) -> Wire:
        return (count * logits - reduce("sum")(logits)) / (count - 1)

    rivals = map(repr, target.labels[::-1]) if count == 2 else ["the average other class"] * count
    meanings = [
        f"the log-odds of {target.name} being {label!r} against {rival}"
        for label, rival in zip(target.labels, rivals, strict=True)
    ]
    return Outputs((net >> graph(log_odds)).init(), meanings, target)


def outcomes(target: Target, outputs: Floats, ys: np.ndarray) -> Outcomes:
    if not isinstance(target, Classes):
        numbers = outputs[:, 0] + target.origin, ys + target.origin
        digits = int(
            np.clip(3 + np.log10(1 + abs(target.origin + target.mean) / target.scale), 4, 15)
        )
        guesses, truths = ([figure(number, digits) for number in side] for side in numbers)
        errors = np.abs(outputs[:, 0] - ys)
        return Outcomes(guesses, truths, errors, errors > 0, numbers=numbers)
    chances, labels = probabilities(outputs), [*target.labels, "a class not seen in training"]
    picks, rows = chances.argmax(axis=1), np.arange(len(ys))
    return Outcomes(
        [
            f"{labels[i]} ({min(p, 0.99):.0%}{'+' * (p > 0.995)})"
            for i, p in zip(picks, chances.max(axis=1).tolist(), strict=True)
        ],
        [labels[y] for y in ys],
        np.where(ys == UNSEEN, 0, outputs.max(axis=1) - outputs[rows, ys]),
        picks != ys,
        classes=(labels[:-1], chances, ys),
    )


def finite(outputs: Numeric, first_row: int = 1) -> Floats:
    array = np.asarray(outputs).astype(np.float64)
    broken = ~np.isfinite(array).reshape(len(array), -1).all(axis=1)
    if broken.any():
        raise GlassfoldError(
            f"The network overflows on row {np.argmax(broken) + first_row}: an input there lies "
            "far outside anything in training."
        )
    return array


def probabilities(logits: Numeric) -> Floats:
    logits = finite(logits)
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)


def shortest(numbers: Floats, origin: float = 0.0) -> Any:
    """Float32 results as Python numbers, without the digits that float32 never had."""
    return (finite(numbers).astype(np.float32).astype(str).astype(float) + origin).tolist()


def predictions(
    target: Target, outputs: Numeric, names: Mapping[str, Any] | None = None
) -> Predictions:
    """`names` are columns that say which input each prediction is for."""
    names = {key: list(values) for key, values in (names or {}).items()}
    details: dict[str, Any] = {f"{key}s": values for key, values in names.items()}
    if not isinstance(target, Classes):
        return Predictions(shortest(np.asarray(outputs)[:, 0], target.origin), details, names)
    chances, labels = probabilities(outputs), target.values()
    rounded = np.array(shortest(chances))
    details |= {"classes": labels, "probabilities": rounded.tolist()}
    columns = {f"p({label})": rounded[:, i] for i, label in enumerate(target.labels)}
    return Predictions([labels[i] for i in chances.argmax(axis=1)], details, names, columns)


def metrics(target: Target, outputs: Floats, ys: np.ndarray, main_only: bool) -> dict[str, float]:
    """The first is the one that decides whether the network beats a baseline."""
    from sklearn import metrics as measures  # slow to import, and predicting does without it

    if not isinstance(target, Classes):
        guesses = finite(outputs)[:, 0]
        return {
            "rmse": float(measures.root_mean_squared_error(ys, guesses)),
            "mae": float(measures.mean_absolute_error(ys, guesses)),
        }
    chances = probabilities(outputs)
    scores = {"accuracy": float(np.mean(chances.argmax(axis=1) == ys))}
    present = np.setdiff1d(ys, [UNSEEN])
    if len(present) < 2 or (main_only and target.outputs > 2):
        return scores
    known = ys != UNSEEN
    if target.outputs == 2:  # the log-odds rank rows that probabilities of 1.0 would tie
        odds = np.diff(finite(outputs))[:, 0]
        return {"auc": float(measures.roc_auc_score(ys[known], odds[known])), **scores}
    each = [measures.roc_auc_score(ys[known] == label, chances[known, label]) for label in present]
    return {**scores, "auc": float(np.mean(each))}
