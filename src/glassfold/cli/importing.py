"""The command `import`, which makes a model file of a network that was trained elsewhere."""

from pathlib import Path
from typing import Annotated, Any

from glassfold.cli.flags import Json, option, reads_tables, with_options
from glassfold.cli.parsing import Argument, switch
from glassfold.cli.printing import print_json, print_output, print_status
from glassfold.files import check_writable
from glassfold.formats.endings import check_model_ending
from glassfold.tasks.options import Options


@reads_tables
@with_options("target kind ignore id protected categorical positive threshold seed", position=4)
def import_(
    source: Annotated[
        str,
        Argument(
            metavar="SOURCE",
            help="A file of XGBoost, LightGBM, CatBoost or ONNX, a folder that transformers or "
            "timm saved, or hf:NAME.",
        ),
    ],
    out: Annotated[Path, option("MODEL", "The model file to write.")],
    data: Annotated[
        Path | None, option("DATA", "Labelled data, for the columns and the baselines.", "--data")
    ] = None,
    text: Annotated[
        list[str] | None,
        option("COLUMN", "What a model of text reads; by default text. Give two for a pair."),
    ] = None,
    system: Annotated[
        str | None, option("TEXT", "For a chat model: the system message of every prompt.")
    ] = None,
    plain: Annotated[
        bool, switch("--plain", "For a chat model: continue texts as they are, with no template.")
    ] = False,
    head: Annotated[bool, option("", "With --no-head, a model of text gives an embedding.")] = True,
    allow_no_answer: Annotated[
        bool, switch("--allow-no-answer", "A model that answers questions may give no answer.")
    ] = False,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Make a model file of trees or a network trained elsewhere, checked against its source."""
    check_model_ending(out)
    check_writable(out, [source, data])
    from glassfold.model.importing.sources import import_source  # it loads JAX

    given = Options(data, text=text, **options)  # type: ignore[arg-type]
    model, agreement = import_source(source, given, system, plain, head, allow_no_answer)
    model.save(out)
    print_status(f"Saved the model to {out}.")
    scores = None if data is None or model._is_bare else model.evaluation
    if as_json:
        document = {"largest_difference": agreement and agreement.difference}
        print_json(document | (scores.to_dict() if scores else {}) | {"notes": model.notes})
    elif agreement or scores:
        print_output("\n\n".join(str(part) for part in (agreement, scores) if part))
