"""The commands that serve a model over HTTP, and replay the service's log."""

from pathlib import Path
from typing import Annotated, Any

from click.exceptions import Exit

from glassfold.cli.flags import AnyModel, Json, option
from glassfold.cli.loading import load_any_model
from glassfold.cli.parsing import Argument, switch
from glassfold.cli.printing import print_result
from glassfold.data.conventions import reading


def serve(
    model: AnyModel,
    host: Annotated[
        str, option("ADDRESS", "Listen here; by default 127.0.0.1, for this machine alone.")
    ] = "127.0.0.1",
    port: Annotated[int, option("N", "8000 by default; 0 chooses a free one.")] = 8000,
    strict: Annotated[bool, switch("--strict", "Leave flagged rows undecided.")] = False,
    log: Annotated[Path | None, option("FILE.jsonl", "Add each decision to this file.")] = None,
    timeout: Annotated[
        float, option("SECONDS", "The most to spend on a request; 30 by default.")
    ] = 30,
    workers: Annotated[int, option("N", "Processes for each kind of request; 1 by default.")] = 1,
    name: Annotated[
        str | None, option("NAME", "The model's name under /v2; by default its file's.", "--name")
    ] = None,
    allow_host: Annotated[
        list[str] | None, option("NAME", "A name by which clients may call the service.")
    ] = None,
    decimal: Annotated[
        str | None, option("point|comma", "The decimal mark of numbers that are sent as text.")
    ] = None,
    dates: Annotated[
        str | None, option("day-first|month-first", "The order in dates such as 03/04/2020.")
    ] = None,
) -> None:
    """Answer requests over HTTP, with a what-if page for a table model."""
    options: dict[str, Any] = {"strict": strict, "log": log, "timeout": timeout, "name": name}
    options |= {"workers": workers, "allow_host": allow_host}
    with reading(decimal=decimal, dates=dates):
        load_any_model(model).serve(host=host, port=port, **options)


def replay(
    model: AnyModel,
    log: Annotated[Path, Argument(metavar="LOG", help="A file from serve --log.")],
    within: Annotated[float, option("AMOUNT", "How far a number may differ; 0 by default.")] = 0,
    as_json: Json = False,
) -> None:
    """Put a log's requests to a model again, and exit with 1 if any answer differs."""
    result = load_any_model(model).replay(log, within=within)
    print_result(result, as_json)
    raise Exit(0 if result.same else 1)
