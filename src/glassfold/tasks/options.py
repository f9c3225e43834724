"""The options of training, as one record. A field is an argument of `gf.train` and, with its
`Help`, a flag of `glassfold train`. This module needs no JAX, so that `--help` is quick."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import TYPE_CHECKING, Annotated, NamedTuple, TypeAlias, final, get_args

from glassfold.data.kinds import Data
from glassfold.errors import GlassfoldError, whole_number
from glassfold.files import PathLike

if TYPE_CHECKING:
    from glassfold.core.term import Term

Vary: TypeAlias = Mapping[str, float | str] | Sequence[str] | str
Choice: TypeAlias = "str | Term | Callable[..., Term]"


class Help(NamedTuple):
    metavar: str | None  # it also decides the flag's type. None if there is no such flag
    text: str
    tasks: str = ""  # those that read the option, if not all do
    in_python: str = ""  # what else it may be there


VARY = Help(
    "COLUMN=AMOUNT|any",
    "How far a number may move, or any for a category. Repeat it.",
    in_python="In Python, a mapping from columns to those. The model is trained to be provable "
    "over this variation, as `Model.verify` takes it.",
)
RADIUS = Help("AMOUNT", "How far every number may move. Pixels run from 0 to 1.")


@final
@dataclass(frozen=True)
class Options:
    data: Annotated[Data, Help(None, "A file, a folder of pictures, a data frame or a list.")]
    target: Annotated[
        str | None, Help("COLUMN", "The column to predict.", "table forecast text")
    ] = None
    _: KW_ONLY
    task: Annotated[
        str | None, Help("NAME", "tree or translation; the other tasks follow from the options.")
    ] = None
    kind: Annotated[
        str | None,
        Help("NAME", "classification or regression; by default the target decides.", "table text"),
    ] = None
    time: Annotated[str | None, Help("COLUMN", "The dates: makes it a forecast.", "forecast")] = (
        None
    )
    window: Annotated[int | None, Help("N", "How many past rows a forecast reads.", "forecast")] = (
        None
    )
    horizon: Annotated[int | None, Help("N", "How many steps a forecast gives.", "forecast")] = None
    text: Annotated[str | None, Help("COLUMN", "The text: makes it a text task.", "text")] = None
    source_tokens: Annotated[
        str | None, Help("char|word", "What a source is cut into; word by default.", "translation")
    ] = None
    target_tokens: Annotated[
        str | None,
        Help("char|word", "What a translation is cut into; word by default.", "translation"),
    ] = None
    test: Annotated[
        Data | None, Help("DATA", "Rows to score; by default a fifth is set aside.")
    ] = None
    validation: Annotated[
        Data | None,
        Help(
            "DATA",
            "Rows to choose by; by default some are set aside.",
            "table image text tree translation",
        ),
    ] = None
    net: Annotated[
        "Choice | None",
        Help(
            "NAME|FILE.py:FUNCTION",
            "The network, such as mlp, cnn or lstm.",
            in_python="It may be an architecture, or a function from the output count to one.",
        ),
    ] = None
    epochs: Annotated[int | None, Help("N", "The most passes over the data.")] = None
    vary: Annotated[Vary | None, VARY] = None
    radius: Annotated[float | None, RADIUS] = None
    seed: Annotated[int, Help("N", "Decides the split and the weights; 0 by default.")] = 0
    checkpoint: Annotated[PathLike | None, Help(None, "A folder in which progress is kept.")] = None
    resume: Annotated[bool, Help("", "Go on with an interrupted run, from its checkpoint.")] = False
    progress: Annotated[
        bool | None, Help(None, "Whether to show a bar; by default in a terminal or a notebook.")
    ] = None

    @property
    def is_for_proof(self) -> bool:
        return bool(self.vary) or self.radius is not None

    def check(self, task: str) -> None:
        whole_number("seed", self.seed, least=0)
        whole_number("epochs", 1 if self.epochs is None else self.epochs)
        for name, about in HELP.items():
            if getattr(self, name) is not None and task not in (about.tasks or task).split():
                raise GlassfoldError(f"The option {name} does not apply to the {task} task.")


HELP: dict[str, Help] = {each.name: get_args(each.type)[1] for each in fields(Options)}
