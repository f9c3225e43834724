"""Trains a forecast's networks, chooses among them by backtest, and calibrates intervals."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np

from glassfold.core.term import Network
from glassfold.core.types import Array
from glassfold.data.notes import note
from glassfold.layers.activations import relu
from glassfold.layers.shapes import flatten
from glassfold.ndarrays import Floats
from glassfold.tasks import baselines, outputs
from glassfold.tasks.architectures import resolve_network
from glassfold.tasks.forecast.backtests import BacktestScorer, thin_origins
from glassfold.tasks.forecast.intervals import calibrate_intervals
from glassfold.tasks.forecast.networks import direct, unfolds
from glassfold.tasks.forecast.networks.linear import LinearFit, WeightedExamples, sample_origins
from glassfold.tasks.forecast.origins import Origins
from glassfold.tasks.forecast.scaling import TargetScaling
from glassfold.tasks.forecast.windowed import Windowed
from glassfold.tasks.options import Options
from glassfold.tasks.preprocessing import moments
from glassfold.tasks.protocol import Examples, Learnt
from glassfold.tasks.recipe import Recipe
from glassfold.tasks.variation import Variation
from glassfold.training.certified import WIDTH_WEIGHT
from glassfold.training.feeding import RandomBatches
from glassfold.training.fit import FitResult, fit

DIRECT = {"mlp": "a linear path and a perceptron", "linear": "the linear path alone"}
_TIE_FACTOR = 1.1  # the losses of recurrent networks within this factor count as equal
_DESCRIPTIONS = {
    "level": "the level of {}",
    "change": "the change in {}, from the columns' levels",
    "both": "the change in {}, as the mean of a network on levels and one on changes",
    "change_from_changes": "the change in {}, from the columns' changes",
}
_MOST_WINDOWS = 20_000  # that a recurrent network of many series is trained on
_MANY = 20_000  # from so many origins on, a larger network and batch pay off
_EPOCHS, _RATE, _DECAY = 20, 2e-3, 0.05
_FEWEST_DRAWS, _MOST_DRAWS, _MOST_DRAWN_ENTRIES = 2_000, 128_000, 2**26  # in an epoch


@final
@dataclass(frozen=True, eq=False)
class OriginSplit:
    """The forecast origins for training, for validation, and for the two together.

    No training origin sees a validation target, and none of the three sets sees a test target.
    """

    training: Origins
    validation: Origins
    both: Origins


def _fit(
    number: int, options: Options, net: Network, xs: Any, ys: Any = None, **arguments: Any
) -> FitResult:
    kept = options.checkpoint and Path(options.checkpoint) / f"{number}.progress"
    run: Any = {"seed": options.seed, "progress": options.progress, "resume": options.resume}
    return fit(net, xs, ys, **arguments, **run, checkpoint=kept)


def _radius(task: Windowed, options: Options) -> Floats | None:
    variation = Variation.of(options.vary, options.radius)
    return None if variation is None else task.perturbation(variation).near.radius


def _least_loss(result: FitResult) -> float:
    return result.history[result.epoch - 1]["validation_loss"]


def _absolute(ys: jax.Array, wanted: tuple[jax.Array, jax.Array]) -> jax.Array:
    return jnp.abs((ys - wanted[0]) * wanted[1]).mean()


def _squared(ys: jax.Array, wanted: tuple[jax.Array, jax.Array]) -> jax.Array:
    return jnp.square((ys - wanted[0]) * wanted[1]).mean()


def _inputs_and_targets(
    origins: Origins, scaling: TargetScaling
) -> tuple[Any, tuple[Floats, Floats]]:
    xs = origins.inputs()
    return xs, WeightedExamples.of(origins, xs.take(origins.layout.past[:, 0], axis=1), scaling)[1:]


def learn_direct(
    task: Windowed, parts: OriginSplit, linear: LinearFit, errors: BacktestScorer, options: Options
) -> Learnt:
    """Train the networks that forecast all steps at once, and return the best by backtest.

    The best one's validation errors size the intervals. It is then trained on the validation rows
    too, since the latest rows say most about what comes next.
    """
    scaling, is_large = linear.scaling, len(parts.training) >= _MANY
    maker = direct.DirectForecaster(
        sample_origins(parts.training, 500, options.seed), scaling, linear.weights
    )
    batch, epochs = 256 if is_large else 64, options.epochs or _EPOCHS
    most = min(_MOST_DRAWS, _MOST_DRAWN_ENTRIES // task.layout.dom.size)
    steps = math.ceil(max(_FEWEST_DRAWS, min(len(parts.training), most)) / batch)
    held = thin_origins(parts.validation)
    checked = thin_origins(parts.validation, 2**22 * task.horizon // task.layout.dom.size)
    common: dict[str, Any] = {"loss": _squared if errors.is_squared else _absolute}
    if (radius := _radius(task, options)) is not None:
        unit = float(np.median(scaling.units_at(maker.sample)))
        common |= {"radius": radius, "proof_weight": WIDTH_WEIGHT / unit}

    def train(number: int, net: Network, origins: Origins, recipe: Recipe, **more: Any) -> Any:
        def batches(random: np.random.Generator) -> Iterator[Any]:
            for chosen in random.integers(len(origins), size=(steps, batch)):
                yield _inputs_and_targets(origins[chosen], scaling)

        source = RandomBatches(batches, (origins.stack.values, origins.owners, origins.positions))
        optimizer = recipe.arguments(steps * batch, None)["optimizer"]
        return _fit(
            number,
            options,
            net,
            source,
            optimizer=optimizer,
            epochs=recipe.epochs,
            **common,
            **more,
        )

    def in_target_units(net: Network) -> Network:
        return direct.undo_transform(net, scaling, task.is_non_negative)

    recipe, results = Recipe(_RATE, _DECAY, batch, epochs, clip=1.0, is_flat=True), {}
    stopping = {
        "validation": _inputs_and_targets(checked, scaling),
        "patience": max(5, epochs // 2),
    }
    for i, name in enumerate([str(options.net)] if options.net else DIRECT):
        net = maker.network(256 if is_large else 64, 0 if name == "linear" else 3, options.seed)
        results[name] = train(i, net, parts.training, recipe, **stopping)
    best = min(
        results, key=lambda n: errors.overall(held, held.forecasts(in_target_units(results[n].net)))
    )
    if len(results) > 1 or options.window is None:
        of = "the logarithm of " * (scaling.shift is not None) + repr(task.target.name)
        note(
            f"Backtests (trial forecasts of past dates) chose {DIRECT[best]}, over the last "
            f"{task.window} steps of {of}.",
            "choice",
        )
    new = 1 - len(parts.training) / len(parts.both)
    again = replace(recipe, rate=_RATE / 2, epochs=max(results[best].epoch, round(epochs * new)))
    net = train(len(DIRECT), results[best].net, parts.both, again).net
    task = calibrate_intervals(task, in_target_units(results[best].net), held)
    return Learnt(task, in_target_units(net), results[best].history)


def learn_unfolded(task: Windowed, parts: OriginSplit, options: Options) -> Learnt:
    layout, scaling = task.layout, task.scaling
    head = resolve_network(options.net, unfolds.named_networks(), 1, task.name)
    training, validation = parts.training, parts.validation
    if scaling is not None:
        training = sample_origins(training, _MOST_WINDOWS, options.seed)
        validation = sample_origins(validation, _MOST_WINDOWS // 4, options.seed)

    def pairs(origins: Origins) -> tuple[Any, Any]:
        stepped = one_step_examples(origins)
        if scaling is None:
            return stepped.xs, outputs.standardised(task.target, stepped.ys)
        return stepped.xs, (stepped.ys[:, None], 1 / scaling.units_at(origins)[:, None])

    xs, ys = pairs(training)
    mean, spread = _moments(task, xs)
    arguments = unfolds.RECIPE.arguments(len(xs), options.epochs)
    arguments |= {"loss": "mse" if scaling is None else _squared, "validation": pairs(validation)}
    if (radius := _radius(task, options)) is not None:
        arguments["radius"] = radius[layout.rows]
    if scaling is None:
        ways = unfolds.candidates(head, mean, spread, _step_deviations(training))
    else:
        ways = {"rescaled": unfolds.rescaled(head, mean, spread, scaling.floor)}
    results = {
        name: _fit(
            i, options, way.init(Array(*xs.shape[1:]), seed=options.seed), xs, ys, **arguments
        )
        for i, (name, way) in enumerate(ways.items())
    }
    chosen = _select_candidates({name: _least_loss(result) for name, result in results.items()})
    net = unfolds.mean_of([results[name].net for name in chosen])
    if scaling is None:
        what = _DESCRIPTIONS[chosen[0] if len(chosen) == 1 else "both"].format(
            repr(task.target.name)
        )
        note(f"Validation chose to predict {what}.")
        net = outputs.in_units(task.target, net)
    net, held = (
        (net >> relu).init() if task.is_non_negative else net,
        thin_origins(parts.validation),
    )
    whole = unfolds.unfold_over_horizon(net, layout, task.horizon)
    return Learnt(calibrate_intervals(task, whole, held), net, results[chosen[0]].history)


def _select_candidates(losses: Mapping[str, float]) -> list[str]:
    """Return the names of the candidate networks to average, given their validation losses.

    Usually these are the best of the networks that predict the target's change. The network that
    predicts the target's value itself is chosen only if it clearly wins, since it fails when the
    series drifts.
    """
    changes = sorted(losses.keys() - {"level"}, key=losses.__getitem__)
    least = losses[changes[0]]
    if _TIE_FACTOR * losses.get("level", math.inf) < least:
        return ["level"]
    return [way for way in changes if losses[way] <= _TIE_FACTOR * least]


def one_step_examples(origins: Origins) -> Examples:
    """Return examples for a recurrent network: each window's rows, and the next target."""
    xs = np.concatenate([part.inputs()[:, part.layout.rows] for part in origins.in_parts()])
    return Examples(xs, origins.truths(1)[:, 0], origins.positions)


def _moments(task: Windowed, windows: Floats) -> tuple[Floats, Floats]:
    (mean, spread), layout = moments(windows[:, -1]), task.layout
    is_wave = layout.entries.columns[layout.rows[0]] >= len(task.readings)
    mean[0], spread[0] = task.target.mean, task.target.scale
    return np.where(is_wave, 0, mean), np.where(is_wave, 1, spread)


def _step_deviations(training: Origins) -> Floats:
    """Return the standard deviation of the one-step changes of each column not known in advance."""
    layout = training.layout
    count = layout.past.shape[1]
    values = training.stack.values[:, :count] - layout.origins[None, :count]
    return moments(np.diff(values.astype(np.float32), axis=0))[1]


def one_step_ridge(task: Windowed, parts: OriginSplit) -> dict[str, Network]:
    training, validation = one_step_examples(parts.training), one_step_examples(parts.validation)
    lagged = unfolds.standardised(*_moments(task, training.xs)) >> flatten()
    features = lagged.init(Array(*training.xs.shape[1:]))
    return baselines.linear(task.target, features, training, validation)
