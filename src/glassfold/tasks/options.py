"""The options of training, as one record. A field is an argument of `gf.train` and, with a
metavar, a flag of `glassfold train`. This module needs no JAX, so that `--help` is quick."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import TYPE_CHECKING, Any, TypeAlias, final

from glassfold.data.kinds import Data
from glassfold.errors import GlassfoldError, whole_number
from glassfold.files import PathLike

if TYPE_CHECKING:
    from glassfold.core.term import Term

Vary: TypeAlias = Mapping[str, float | str] | Sequence[str] | str
Names: TypeAlias = Sequence[str] | str
Choice: TypeAlias = "str | Term | Callable[..., Term] | None"


_SPLIT_AT_RANDOM = "table image text tree translation"
VARY = "COLUMN=AMOUNT|any", "How far a number may move, or any for a category. Repeat it."
COLUMNS = "COLUMN ..."  # the placeholder of a flag that may be repeated
_SINGLE_VALUES = "COLUMN", "NAME", "LABEL", "N", "P", "char|word"  # placeholders
RADIUS = "AMOUNT", "How far every number may move. Pixels run from 0 to 1."


def names_in(columns: Any) -> list[str]:
    """Return an option's column names as a list, whether it has none, one or several."""
    is_one = isinstance(columns, str) or not isinstance(columns, Iterable)
    return [] if columns is None else [*map(str, [columns] if is_one else columns)]


def option(metavar: str | None, text: str, tasks: str = "", default: object = None) -> Any:
    """Declare a training option (a field of `Options`), with its help text.

    `metavar` is the flag's placeholder in `--help` and decides its type; None means no flag.
    `tasks` names the tasks that use the option, and is empty if all do.
    """
    return field(default=default, metadata={"metavar": metavar, "help": text, "tasks": tasks})


@final
@dataclass(frozen=True)
class Options:
    data: Data
    target: str | None = option("COLUMN", "The column to predict.", "table forecast text")
    _: KW_ONLY
    task: str | None = option(
        "NAME", "tree or translation. The other tasks follow from the options."
    )
    kind: str | None = option(
        "NAME", "classification or regression; by default the target decides.", "table text"
    )
    time: str | None = option("COLUMN", "The column of dates, for a forecast.", "forecast")
    window: int | None = option("N", "How many past rows a forecast reads.", "forecast")
    horizon: int | None = option("N", "How many steps a forecast gives.", "forecast")
    series: Names | None = option(COLUMNS, "Names the series, in a file of several.", "forecast")
    known: Names | None = option(COLUMNS, "A column whose future is given.", "forecast")
    season: int | None = option("N", "The season, in steps; by default it is detected.", "forecast")
    text: Names | None = option(
        COLUMNS, "The column of free text. A pretrained network may read a pair.", "text"
    )
    source_tokens: str | None = option(
        "char|word", "What a source is cut into; word by default.", "translation"
    )
    target_tokens: str | None = option(
        "char|word", "What a translation is cut into; word by default.", "translation"
    )
    test: Data | None = option("DATA", "Rows to score; by default a fifth is set aside.")
    validation: Data | None = option(
        "DATA",
        "Rows for early stopping and model choice; by default some are set aside.",
        _SPLIT_AT_RANDOM,
    )
    net: Choice = option(
        "NAME|FILE.py:FUNCTION",
        "The network, such as forest, additive or lstm; or a pretrained one: hf:NAME or a folder.",
    )
    fine_tune: bool = option("", "Also train a pretrained network's own weights.", default=False)
    ignore: Names | None = option(COLUMNS, "A column to leave out of the inputs.", "table")
    id: Names | None = option(COLUMNS, "Not an input; copied to predictions and reasons.", "table")
    protected: Names | None = option(COLUMNS, "Not an input; reports compare its groups.", "table")
    weight: str | None = option("COLUMN", "Not an input; how much each row counts.", "table")
    categorical: Names | None = option(
        COLUMNS, "Read as categories, even if it has numbers.", "table"
    )
    numeric: Names | None = option(COLUMNS, "Read as numbers, even if some cells are not.", "table")
    increasing: Names | None = option(
        COLUMNS, "The prediction never falls as this column rises.", "table"
    )
    decreasing: Names | None = option(
        COLUMNS, "The prediction never rises as this column rises.", "table"
    )
    pairs: int | None = option(
        "N", "The most pairs of columns in an additive network; 0 for none.", "table"
    )
    claims: PathLike | Sequence[Mapping[str, Any]] | None = option(
        "FILE.toml", "Claims that the model is made to keep, each with a proof.", "table"
    )
    split_by: str | None = option(
        "COLUMN", "Rows that share its value are not split between training and test.", "table"
    )
    split_in_time: str | None = option("COLUMN", "Test on the latest rows by this column.", "table")
    folds: int | None = option("N", "Also score by cross-validation.", "table")
    positive: object = option("LABEL", "The positive class; by default the second of two.", "table")
    threshold: float | None = option(
        "P", "Predict the positive class above this probability.", "table"
    )
    costs: Sequence[float] | str | None = option(
        "FALSE_POSITIVE:FALSE_NEGATIVE", "Set the threshold by what each mistake costs.", "table"
    )
    favourable: object = option(
        "LABEL", "The desirable class: reasons say why a row did not get it.", "table"
    )
    epochs: int | None = option("N", "The most passes over the data.")
    vary: Vary | None = option(*VARY)
    radius: float | None = option(*RADIUS)
    seed: int = option("N", "Decides the split and the weights; 0 by default.", default=0)
    checkpoint: PathLike | None = option(None, "A folder in which progress is kept.")
    resume: bool = option("", "Go on with an interrupted run, from its checkpoint.", default=False)
    progress: bool | None = option(
        None, "Whether to show a bar; by default in a terminal or a notebook."
    )

    def __post_init__(self) -> None:
        if len(texts := names_in(self.text)) > 2:
            raise GlassfoldError(f"A model reads one column of text or two, not {len(texts)}.")
        if not isinstance(self.text, str):  # so that one name is alike from a flag and from Python
            object.__setattr__(self, "text", texts[0] if len(texts) == 1 else tuple(texts) or None)
        for each in fields(self):
            value = getattr(self, each.name)
            is_several = isinstance(value, Collection) and getattr(value, "ndim", 1) > 0
            is_single = each.metadata.get("metavar") in _SINGLE_VALUES
            if is_single and is_several and not isinstance(value, str | bytes):
                what = "column's name" if each.metadata["metavar"] == "COLUMN" else "value"
                raise GlassfoldError(
                    f"The option {each.name} takes one {what}, not a {type(value).__name__}."
                    + " A model predicts one column." * (each.name == "target")
                )

    @property
    def is_for_proof(self) -> bool:
        return bool(self.vary) or self.radius is not None

    def check(self, task: str) -> None:
        whole_number("seed", self.seed, least=0)
        whole_number("epochs", 1 if self.epochs is None else self.epochs)
        whole_number("pairs", 0 if self.pairs is None else self.pairs, least=0)
        for each in fields(self):
            tasks = each.metadata.get("tasks") or task
            if getattr(self, each.name) is not None and task not in tasks.split():
                raise GlassfoldError(
                    f"The option {each.name} does not apply to the {task} task. Leave it out."
                )
