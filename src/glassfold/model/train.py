"""`gf.train`: from data to a trained and tested Model."""

import functools
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields, replace
from inspect import Signature, getdoc, signature
from pathlib import Path
from typing import Any, ParamSpec, cast

import jax
import numpy as np

from glassfold.core.forking import refuse_if_forked
from glassfold.core.values import Value
from glassfold.data.conventions import assuming
from glassfold.data.kinds import Data
from glassfold.data.notes import keeping_notes
from glassfold.data.readers.tables import Table, read_table, release_freed_cells
from glassfold.errors import GlassfoldError, GlassfoldWarning, whole_number
from glassfold.files import make_folder
from glassfold.model.checkpoint_folder import CheckpointFolder
from glassfold.model.model import Model, load_reference
from glassfold.progress import showing_progress
from glassfold.review.evaluation import all_answers
from glassfold.review.scores import evaluate, summarise_folds
from glassfold.review.validation.provenance import Provenance
from glassfold.tasks import outputs
from glassfold.tasks.capabilities import Tabular, perturbation_of
from glassfold.tasks.options import Options
from glassfold.tasks.policy import NO_POLICY, Policy
from glassfold.tasks.protocol import Examples, Learnt, Setup, Task, Trainable
from glassfold.tasks.registry import task_for
from glassfold.tasks.variation import Variation
from glassfold.training.fit import FitResult, fit
from glassfold.training.objectives import weighted_loss

P = ParamSpec("P")


def _with_arguments_of(
    record: Callable[P, Options],
) -> Callable[[Callable[[Options], Model]], Callable[P, Model]]:
    """Make a decorator that lets a function of one `Options` be called with its fields instead.

    The fields appear in the function's signature and in its docstring.
    """

    def decorate(function: Callable[[Options], Model]) -> Callable[P, Model]:
        @functools.wraps(function)
        def call(*unnamed: P.args, **named: P.kwargs) -> Model:
            return function(record(*unnamed, **named))

        bare = [p.replace(annotation=p.empty) for p in signature(record).parameters.values()]
        entries = [f"\n    {f.name}: {f.metadata['help']}" for f in fields(Options) if f.metadata]
        vars(call)["__signature__"] = Signature(bare)
        call.__doc__ = (getdoc(function) or "").replace(" {options}", "".join(entries))
        return call

    return decorate


@_with_arguments_of(Options)
def train(options: Options) -> Model:
    """Train a model on a file, a folder or a DataFrame, and score it beside its baselines.

    A `time` column makes it a forecast, a `text` column a text task, and a folder an image task.
    In Python, `net` may also be an architecture, or a function from the number of outputs to one,
    and `vary` a mapping, as for `Model.verify`. With `vary` or `radius`, the model is trained so
    that its predictions can be proved to hold when the inputs change by that much.

    Args:
        data: A file, a folder of pictures, a data frame, or a list of trees or pairs. {options}

    Returns:
        The Model, with its scores on the test rows as `evaluation`.

    Example:
        >>> import pandas as pd
        >>> rows = pd.DataFrame({"x": np.linspace(-1, 1, 60)}).eval("positive = x > 0")
        >>> model = gf.train(rows, "positive", epochs=1)
        >>> model.task, model.evaluation.rows, list(model.evaluation.baselines)
        ('table', 12, ['majority', 'linear', 'boosting'])
    """
    refuse_if_forked()
    with showing_progress(options.progress), _using_checkpoints(options):
        return _train(options)


def _using_checkpoints(options: Options) -> AbstractContextManager[None]:
    if options.checkpoint is None or jax.process_index():
        return nullcontext()
    return CheckpointFolder(Path(options.checkpoint)).in_use(options.resume)


def _train(options: Options) -> Model:
    data, variation = options.data, Variation.of(options.vary, options.radius)
    if variation is not None and variation.has_shares:
        raise GlassfoldError(
            "In training, --vary must give an amount for each column, not a percentage. Replace "
            "each percentage by an amount in the column's own units, as in --vary age=2."
        )
    if options.folds is not None:
        whole_number("folds", options.folds, least=2)
    with keeping_notes() as notes:
        task_class, layout = task_for(options), (list[str](), True)
        given: Any = read_table(data) if task_class.reads_tables else data
        if isinstance(given, Table):
            layout = list(given.names), given.has_header
        with assuming(trained_on=tuple(layout[0]), had_header=layout[1]):
            setup, learn = _prepare(task_class, given, options, variation)
            rounds = _cross_validation_rounds(setup.task, given, options)
            scores = [
                _score_round(task_class, replace(options, data=rows, test=held), variation)
                for rows, held in rounds
            ]
            provenance = Provenance.of(options, given, setup, layout)
        del given, rounds  # cells take far more memory than their numbers do
        release_freed_cells()
        setup = replace(setup, baselines=dict(setup.baselines))  # a table's are fitted only now
        _prepare_checkpoint(options)
        (fitted, trained, history), measure_claims = learn()
        answers = all_answers(fitted, trained, setup.baselines, setup.test)
        origin, policy = provenance.of_network(fitted, trained, setup), measure_claims()
    evaluation = evaluate(
        fitted, answers, setup.test, provenance.is_seen, (trained, setup.baselines)
    )
    evaluation = replace(evaluation, cross_validation=summarise_folds(scores) if scores else None)
    model = Model(trained, evaluation, history, [], fitted, setup.baselines, origin, variation)
    return replace(model, _policy=policy)._with_notes(notes)


def _prepare(
    task: type[Trainable], data: Data, options: Options, variation: Variation | None
) -> tuple[Setup, Callable[[], tuple[Learnt, Callable[[], Policy]]]]:
    """Read the data and check any claims. Return the setup, and the function that trains on it."""
    if options.claims is None:
        setup = task.set_up(data, options)
        return setup, lambda: (_learn(setup, options, variation), lambda: NO_POLICY)
    from glassfold.model.keeping_claims import Training  # it brings in the verifier
    from glassfold.review.policy.claims import read_claims

    training = Training.of(data, options, read_claims(options.claims, load_reference))
    plainly = functools.partial(_learn, training.setup, options, variation)
    return training.setup, functools.partial(training.learn, plainly)


def _cross_validation_rounds(task: Task, data: Data, options: Options) -> list[tuple[Data, Data]]:
    if not options.folds:
        return []
    return list(Tabular.require(task, "The option folds").cross_validation_rounds(data, options))


def _score_round(
    task: type[Trainable], options: Options, variation: Variation | None
) -> dict[str, Any]:
    """Train afresh for one round of cross-validation, and score the network and each baseline."""
    options = replace(options, checkpoint=None, resume=False)
    with warnings.catch_warnings(action="ignore", category=GlassfoldWarning):  # shown already
        setup, learn = _prepare(task, options.data, options, variation)
        (fitted, net, _), _ = learn()
    answers, test = all_answers(fitted, net, setup.baselines, setup.test), setup.test
    return {name: fitted.score(ys, test.ys, weights=test.weights) for name, ys in answers.items()}


def _prepare_checkpoint(options: Options) -> None:
    if options.resume and options.checkpoint is None:
        raise GlassfoldError(
            "resume needs a checkpoint: give the folder of the interrupted run as `checkpoint`."
        )
    if options.checkpoint is not None and jax.process_index() == 0:
        make_folder(options.checkpoint)


def _learn(setup: Setup, options: Options, variation: Variation | None) -> Learnt:
    if setup.learn is not None:
        return setup.learn()
    results = _fit_candidates(setup, options, variation)
    best = min(results, key=lambda name: _validation_loss(results[name]))
    return Learnt(
        *setup.task.finish_training({best: results[best].net}, setup), results[best].history
    )


def _fit_candidates(
    setup: Setup, options: Options, variation: Variation | None
) -> dict[str, FitResult]:
    target, checkpoint = setup.task.target, options.checkpoint
    loss, is_weighted = outputs.loss_for(target), setup.train.weights is not None

    def pairs(examples: Examples) -> tuple[Value, Value]:
        if examples.training_ys is not None:
            return examples.xs, examples.training_ys
        examples = examples.known_to(target)
        xs, ys = examples.xs, cast(Value, outputs.standardised(target, examples.ys))
        if is_weighted:
            ys = ys, np.ones(len(ys)) if examples.weights is None else examples.weights
        return xs, ys

    arguments = setup.recipe.arguments(len(setup.train.ys), options.epochs)
    arguments |= {
        "loss": weighted_loss(loss) if is_weighted else loss,
        "validation": pairs(setup.validation),
    }
    if variation is not None:
        arguments["radius"] = perturbation_of(setup.task, variation).near
    arguments |= {"seed": options.seed, "progress": options.progress, "resume": options.resume}
    results = {}
    for i, (name, net) in enumerate(setup.candidates.items()):
        kept = checkpoint and Path(checkpoint) / f"{i}.progress"
        results[name] = fit(net, *pairs(setup.train), **arguments, checkpoint=kept)
    return results


def _validation_loss(result: FitResult) -> float:
    return result.history[result.epoch - 1]["validation_loss"]
