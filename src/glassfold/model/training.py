"""`gf.train`: from data to a trained and tested Model."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

from glassfold.data.conventions import assuming
from glassfold.data.notes import keeping_notes
from glassfold.data.tables import Table, read_table
from glassfold.data.targets import UNSEEN, Classes
from glassfold.errors import whole_number
from glassfold.files import PathLike, make_folder
from glassfold.model.model import Model
from glassfold.report.scores import evaluate
from glassfold.tasks import outputs
from glassfold.tasks.base import Examples, Options, Setup
from glassfold.tasks.evaluation import all_answers
from glassfold.tasks.origin import Origin
from glassfold.tasks.registry import task_for
from glassfold.tasks.variation import (
    Variation,
)
from glassfold.training.fit import FitResult, fit


def train(
    data: Any,
    target: str | None = None,
    *,
    task: str | None = None,
    kind: str | None = None,
    time: str | None = None,
    window: int | None = None,
    horizon: int | None = None,
    text: str | None = None,
    source_tokens: str | None = None,
    target_tokens: str | None = None,
    test: Any = None,
    validation: Any = None,
    net: Any = None,
    epochs: int | None = None,
    vary: Any = None,
    radius: float | None = None,
    seed: int = 0,
    checkpoint: PathLike | None = None,
    resume: bool = False,
    progress: bool | None = None,
) -> Model:
    """Train a model on a file, a folder or a DataFrame, and score it beside its baselines.

    `target` is the column to predict, and `kind` is "classification" or "regression" where its
    values would be taken for the other. A `time` column makes it a forecast of `horizon` steps from
    the last `window`, a `text` column a text task, and a folder an image task. "tree" and
    "translation" must be named as the `task`; a translation's tokens are "word" or "char".

    Rows are set aside for `test` and `validation` unless
    data is given for them. `net` is a network's name, "file.py:function", an architecture, or a
    function from the number of outputs to one. `epochs` is the most that are run. With `vary` or
    `radius`, as in `Model.verify`, the model is trained to be provable over that variation.
    Progress is kept in the folder `checkpoint`, and with `resume` the run goes on from there.
    """
    seed = whole_number("seed", seed, least=0)
    epochs = None if epochs is None else whole_number("epochs", epochs)
    options = Options(
        target,
        kind,
        time,
        window,
        horizon,
        text,
        source_tokens,
        target_tokens,
        test,
        validation,
        net,
        seed,
        progress,
        Variation.of(vary, radius),
    )
    with keeping_notes() as notes:
        kind_of_task, layout = task_for(task, data, options), (list[str](), True)
        given = read_table(data) if kind_of_task.reads_tables else data
        if isinstance(given, Table):
            layout = list(given.frame.columns), given.has_header
        with assuming(trained_on=tuple(layout[0]), had_header=layout[1]):
            setup = kind_of_task.set_up(given, options)
        results = _fit_candidates(setup, epochs, options, checkpoint, resume)
        chosen = setup.task.choose({name: _validation_loss(r) for name, r in results.items()})
        fitted, trained = setup.task.finish({name: results[name].net for name in chosen}, setup)
        answers = all_answers(fitted, trained, setup.baselines, setup.test)
    history, origin = results[chosen[0]].history, Origin.of(data, setup, test is not None, layout)
    is_seen = origin.has_seen(setup.task, setup.test, data)
    evaluation = evaluate(fitted, answers, setup.test, is_seen)
    return Model(
        trained, evaluation, history, notes, fitted, setup.baselines, origin, options.variation
    )


def _fit_candidates(
    setup: Setup, epochs: int | None, options: Options, checkpoint: PathLike | None, resume: bool
) -> dict[str, FitResult]:
    target = setup.task.target

    def lesson(examples: Examples) -> tuple[Any, Any]:
        if examples.taught is not None:
            return examples.xs, examples.taught
        xs, ys = examples.xs, outputs.standardised(target, examples.ys)
        if isinstance(target, Classes) and np.any(ys == UNSEEN):
            seen = np.flatnonzero(ys != UNSEEN)
            if isinstance(xs, list):
                return [xs[row] for row in seen], ys[seen]
            return jax.tree.map(lambda part: part[seen], (xs, ys))  # type: ignore[no-any-return]
        return xs, ys

    arguments = setup.recipe.arguments(len(setup.train.ys), epochs)
    arguments |= {"loss": outputs.loss_for(target), "validation": lesson(setup.validation)}
    if options.variation is not None:
        arguments["radius"] = setup.task.leeway(options.variation).near
    arguments |= {"seed": options.seed, "progress": options.progress, "resume": resume}
    if checkpoint is not None and jax.process_index() == 0:
        make_folder(checkpoint)
    return {
        name: fit(
            net,
            *lesson(setup.train),
            **arguments,
            checkpoint=checkpoint and Path(checkpoint) / f"{i}.progress",
        )
        for i, (name, net) in enumerate(setup.candidates.items())
    }


def _validation_loss(result: FitResult) -> float:
    return result.history[result.epoch - 1]["validation_loss"]
