"""`gf.import_model`: read a source, check the result against it, and score it beside baselines."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from glassfold.core.term import Network
from glassfold.data.conventions import assuming
from glassfold.data.kinds import Data
from glassfold.data.notes import Note, keeping_notes
from glassfold.data.readers.tables import Table, read_table
from glassfold.errors import GlassfoldError, whole_number
from glassfold.files import existing
from glassfold.formats.agreement import Agreement
from glassfold.formats.pretrained.checkpoint import is_checkpoint
from glassfold.model.bare import bare_model
from glassfold.model.importing import pretrained, tabular
from glassfold.model.importing.language import Prompting
from glassfold.model.importing.loaded import LoadedSource
from glassfold.model.importing.text_tasks import HeadOptions
from glassfold.model.model import Model
from glassfold.review.evaluation import Evaluation, all_answers
from glassfold.review.origin import Origin, name_of
from glassfold.review.scores import evaluate
from glassfold.review.validation.provenance import Provenance
from glassfold.tasks.options import Names, Options


class ImportResult(NamedTuple):
    model: Model
    agreement: Agreement | None


def import_model(
    source: Any,
    data: Data | None = None,
    target: str | None = None,
    *,
    text: Names | None = None,
    head: bool = True,
    allow_no_answer: bool = False,
    system: str | None = None,
    plain: bool = False,
    kind: str | None = None,
    ignore: Names | None = None,
    id: Names | None = None,
    protected: Names | None = None,
    categorical: Names | None = None,
    positive: object = None,
    threshold: float | None = None,
    seed: int = 0,
) -> Model:
    """Import a model that was trained elsewhere, to predict, explain, verify and report with it.

    It is checked against its source wherever that is installed, and refused if they differ. The
    Model's `notes` give the largest difference. No code of a saved model is run, and no pickle is
    loaded.

    Args:
        source: "hf:NAME" for a model on the Hugging Face hub, a folder that transformers or timm
            saved, an ONNX file, or whatever `gf.from_forest` or `gf.from_sklearn` takes. With
            `data` it may also be a network, a file from `gf.save`, or a PyTorch module.
        data: Labelled data. A network for tables reads its columns in their order here, unless it
            has names for them, and takes its domain from them. Baselines learn from four fifths
            of the rows, and they and the network are scored on the rest.
        target: The column of `data` that the model predicts.
        text: The column that a model of text reads, by default "text". Two columns make a
            classifier score the pair, and an encoder give their similarity. A model that answers
            questions reads a question and then its context, by default "question" and "context".
        head: If False, a model of text is read without its head, and gives an embedding.
        allow_no_answer: For a model that answers questions, whether it may say that the context
            has no answer, as one that was trained on SQuAD 2 can.
        system: For a language model with a chat template, the system message of every prompt.
        plain: For such a model, whether to leave out the template, and continue each text as it is.
        kind: For a table, "classification" or "regression". By default the target decides.
        ignore, id, protected: For a table, the columns that are no inputs, as for `gf.train`.
        categorical: For a table, numeric columns that take only the values that they have here.
        positive, threshold: For a table, the class that is looked for, and the probability above
            which it is predicted.
        seed: The seed of the split of `data`.

    Returns:
        The Model, which holds its tokenizer or its preparation of pictures, and so needs no
        connection again. A model of numbers needs `data` to be one: without, the result takes
        arrays, and has only `net`, `predict`, `explain`, `verify`, `show`, `export` and `save`.

    Example:
        >>> import pandas as pd
        >>> from sklearn.linear_model import LogisticRegression
        >>> data = pd.DataFrame({"kg": np.arange(60) / 4, "pet": ["cat"] * 30 + ["dog"] * 30})
        >>> theirs = LogisticRegression().fit(data[["kg"]], data["pet"])
        >>> model = gf.import_model(theirs, data, "pet")
        >>> list(model.predict([{"kg": 14.0}])), model.verify(increasing="kg").verdict
        (['dog'], 'proved')
    """
    roles = {"ignore": ignore, "id": id, "protected": protected, "categorical": categorical}
    options: Any = {"text": text, "kind": kind, "positive": positive, "threshold": threshold}
    given = Options(data, target, seed=seed, **options | roles)  # type: ignore[arg-type]
    return import_source(source, given, system, plain, head, allow_no_answer).model


def import_source(
    source: Any,
    options: Options,
    system: str | None = None,
    plain: bool = False,
    head: bool = True,
    allow_no_answer: bool = False,
) -> ImportResult:
    """Import a model as `import_model` does, and also return how closely it matches the original.

    `options.data` may be None.
    """
    data: Any = options.data
    prompting = Prompting(system, plain)
    whole_number("seed", options.seed, least=0)
    is_named = isinstance(source, str | os.PathLike)
    if is_named and not is_checkpoint(source) and existing(source).is_dir():
        raise GlassfoldError(
            f"{source} has no config.json, so it is not a model that transformers or timm saved."
        )
    wanted = HeadOptions(head, allow_no_answer)
    with keeping_notes() as notes:
        is_table = data is not None and not (isinstance(data, str | Path) and Path(data).is_dir())
        given = read_table(data) if is_table and options.target is not None else data
        layout = (list(given.names), given.has_header) if isinstance(given, Table) else ([], True)
        with assuming(trained_on=tuple(layout[0]), had_header=layout[1]):
            if pretrained.is_pretrained(source):
                loaded = pretrained.read(source, replace(options, data=given), prompting, wanted)
            else:
                prompting.refuse()
                wanted.refuse_any()
                loaded = tabular.read(source, replace(options, data=given))
            if loaded.task is None:
                return ImportResult(bare_model(loaded.net), loaded.agreement)
            evaluation, origin = _score(loaded, options, given, layout)
    notes += [Note(str(loaded.agreement))] if loaded.agreement else []
    name = type(source).__name__ if not is_named else str(source)
    name = name_of(source) if is_named and not name.startswith("hf:") else name
    evaluation, origin = replace(evaluation, is_imported=True), replace(origin, imported=name)
    rivals: dict[str, Network] = dict(loaded.setup.baselines) if loaded.setup else {}
    model = Model(loaded.net, evaluation, [], [], loaded.task, rivals, origin, None)
    return ImportResult(model._with_notes(notes), loaded.agreement)


def _score(
    loaded: LoadedSource, options: Options, given: Data, layout: tuple[list[str], bool]
) -> tuple[Evaluation, Origin]:
    task, setup = loaded.task, loaded.setup
    assert task is not None
    if setup is None:
        return Evaluation(task.name, 0, {}, {}), Origin("", "", {}, [], [], True)
    provenance = Provenance.of(options, given, setup, layout)
    answers = all_answers(task, loaded.net, setup.baselines, setup.test)
    scores = evaluate(task, answers, setup.test, provenance.is_seen, (loaded.net, setup.baselines))
    return scores, provenance.of_network(task, loaded.net, setup)
