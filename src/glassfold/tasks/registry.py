"""Chooses the task, such as table, image or forecast, that the data and the options imply."""

from pathlib import Path

from glassfold.errors import GlassfoldError, choose
from glassfold.formats.pretrained.checkpoint import is_checkpoint
from glassfold.tasks.options import Options, names_in
from glassfold.tasks.protocol import Trainable
from glassfold.tasks.records import record

_TASKS = "table", "image", "forecast", "text", "tree", "translation"


def task_for(options: Options) -> type[Trainable]:
    is_folder = isinstance(options.data, str | Path) and Path(options.data).is_dir()
    signs = {"forecast": options.time, "text": options.text, "image": is_folder}
    implied = next((name for name, sign in signs.items() if sign), "table")
    name = implied if options.task is None else options.task
    task = record(choose("task", name, dict(zip(_TASKS, _TASKS, strict=True))))
    options.check(task.name)
    is_pair = len(names_in(options.text)) == 2
    if not is_checkpoint(options.net):
        if options.fine_tune:
            raise GlassfoldError(
                "Only a pretrained network is fine-tuned. Name one: --net hf:NAME."
            )
        if is_pair:
            raise GlassfoldError(
                "Only a pretrained network reads two columns of text. Name one, with --net "
                "hf:NAME, or give --text once."
            )
        return task
    if task.name not in ("text", "image") or (task.name == "text" and options.text is None):
        raise GlassfoldError(
            "A pretrained network learns from text or from pictures. Name the column of text with "
            "--text, or give a folder of pictures."
        )
    return record("pretrained_pair" if is_pair else f"pretrained_{task.name}")
