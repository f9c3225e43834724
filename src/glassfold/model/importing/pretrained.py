"""Importing a pretrained checkpoint for text or pictures, as a task and its network."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from glassfold.core.forking import refuse_if_forked
from glassfold.data.notes import note
from glassfold.data.schema.splits import split
from glassfold.data.schema.targets import Classes, Quantity
from glassfold.errors import GlassfoldError
from glassfold.files import is_onnx
from glassfold.formats.pretrained.checkpoint import Checkpoint, is_checkpoint
from glassfold.formats.pretrained.exported import import_onnx_text_model
from glassfold.formats.pretrained.families import (
    import_text_model,
    reads_text,
    reporting_bad_files,
    writes_text,
)
from glassfold.model.importing.language import Prompting, load_language_model
from glassfold.model.importing.loaded import LoadedSource
from glassfold.model.importing.text_tasks import HeadOptions, text_task
from glassfold.tasks.options import Options, names_in
from glassfold.tasks.pretrained import heads
from glassfold.tasks.pretrained.image import PretrainedImageTask
from glassfold.tasks.pretrained.tokenized import TokenizedTask
from glassfold.tasks.protocol import Examples, Setup

_FOR_TABLES = "kind", "ignore", "id", "protected", "categorical", "positive", "threshold"


def _folder_of(source: Any) -> Path | None:
    """Return the checkpoint folder of an ONNX file, or None if it has no tokenizer nearby.

    Optimum leaves the tokenizer beside the file, or beside the file's folder.
    """
    if not (isinstance(source, str | os.PathLike) and is_onnx(source)):
        return None
    folder = Path(source).absolute().parent
    near = [folder, folder.parent] if folder.name == "onnx" else [folder]
    files = "config.json", "tokenizer.json"
    return next((each for each in near if all((each / f).is_file() for f in files)), None)


def is_pretrained(source: Any) -> bool:
    return is_checkpoint(source) or _folder_of(source) is not None


def read(source: Any, options: Options, prompting: Prompting, wanted: HeadOptions) -> LoadedSource:
    refuse_if_forked()
    for name in _FOR_TABLES:
        if getattr(options, name) is not None:
            raise GlassfoldError(
                f"The option {name} is for a model of a table, but this is a model of text or "
                "pictures. Leave it out."
            )
    folder = _folder_of(source)
    checkpoint = Checkpoint.at(source) if folder is None else Checkpoint(str(source), folder)
    with reporting_bad_files(checkpoint):
        onnx = Path(source) if folder else _fallback_onnx_file(checkpoint)
        if onnx is None and reads_text(checkpoint) and writes_text(checkpoint):
            wanted.refuse_any()
            return load_language_model(checkpoint, options, prompting)
        prompting.refuse()
        if onnx is not None or reads_text(checkpoint):
            loaded = _load_text_model(checkpoint, onnx, options, wanted)
        else:
            wanted.refuse_any()
            loaded = _load_image_model(checkpoint, options)
    return loaded if options.data is None else _with_baselines(loaded, options)


def _fallback_onnx_file(checkpoint: Checkpoint) -> Path | None:
    """Return the checkpoint's ONNX file, if it has one and its safetensors cannot be read."""
    try:
        is_read = not reads_text(checkpoint) or writes_text(checkpoint)
        is_read = is_read or bool(checkpoint.weight_files())
    except GlassfoldError:
        is_read = False
    is_text = (checkpoint.folder / "tokenizer.json").is_file()
    return checkpoint.onnx_file() if is_text and not is_read else None


def _load_text_model(
    checkpoint: Checkpoint, onnx: Path | None, options: Options, wanted: HeadOptions
) -> LoadedSource:
    model = (
        import_text_model(checkpoint) if onnx is None else import_onnx_text_model(checkpoint, onnx)
    )
    task, net, model = text_task(model, names_in(options.text), options.target, wanted)
    if not task.pieces.described:
        note(
            f"{checkpoint.name} has no tokenizer, so the model cannot read text. Only its network, "
            "`model.net`, can be used, on token ids."
        )
    task = replace(task, trims=False)  # its source would be given each text as it is
    return LoadedSource(net, task.check(model, options.data), task)


def _load_image_model(checkpoint: Checkpoint, options: Options) -> LoadedSource:
    if options.text is not None:
        raise GlassfoldError(
            f"{checkpoint.name} reads pictures, and not text. Leave out the option text."
        )
    task, start, model = PretrainedImageTask.of(checkpoint)
    net, target = heads.with_original_head(model, None)
    whole = (start >> net).init(net.dom)
    if not task.is_described:
        note(
            f"{checkpoint.name} has no preprocessor_config.json, which says how to prepare "
            "pictures. Only its network, `model.net`, can be used."
        )
    return LoadedSource(whole, task.check(start, model, options.data), replace(task, target=target))


def _with_baselines(loaded: LoadedSource, options: Options) -> LoadedSource:
    task: Any = loaded.task
    if isinstance(task, TokenizedTask) and options.target is None:
        raise GlassfoldError(
            "Data was given without a target. Name the column that has the labels, with --target "
            "COLUMN."
        )
    examples: Examples = task.examples(options.data)
    if isinstance(target := task.target, Quantity):
        task = replace(task, target=Quantity.of(target.name, examples.ys, 0.0))
    groups = examples.ys if isinstance(target, Classes) else None
    rows = split(len(examples.ys), groups, options.seed, test=True, validation=True)
    train, validation, test = map(examples.at, map(np.asarray, rows))
    train, validation = train.known_to(target), validation.known_to(target)
    if isinstance(task, TokenizedTask):
        rivals = task.rivals(loaded.net.dom, train, validation)
    else:
        rivals = task.rivals(train, validation)
    setup = Setup(task, train, validation, test, {}, heads.FINE_TUNING, rivals)
    return loaded._replace(task=task, setup=setup)
