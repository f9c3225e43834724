"""The commands that make a model."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from glassfold.cli.flags import Data, Json, option, reads_tables, trains
from glassfold.cli.printing import say, say_json, tell
from glassfold.cli.reviewing import report
from glassfold.cli.runs import Run
from glassfold.files import check_writable


def demo(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to put the files.")] = Path(
        "glassfold-demo"
    ),
    as_json: Json = False,
) -> None:
    """Train a model on real data that needs no download, and write its report."""
    from glassfold.model.demo import TARGET, write_demo_table

    table, model, page = write_demo_table(out), out / "model.gf", out / "report.html"
    data, saved = shlex.quote(str(table)), shlex.quote(str(model))
    tell(f"Wrote 569 breast tumour samples to {table}. Now running:")
    tell(f"  glassfold train {data} --target {TARGET} --out {saved}\n")
    train(table, model, target=TARGET, as_json=as_json)
    tell(f"\nAnd:\n  glassfold report {saved} {data} --out {shlex.quote(str(page))}\n")
    report(model, table, page)
    tell("\nOpen it in a browser. Its last section says what was proved. Try next:")
    tell(f"  glassfold explain {saved} {data} --row 1")
    tell(f"  glassfold verify {saved} {data} --row 1 --vary 'mean radius=2'")


@reads_tables
@trains
def train(
    data: Data,
    out: Annotated[Path, option("MODEL", "The model file to write.")],
    coordinator: Annotated[
        str | None, option("HOST:PORT", "To train in several processes: where the first listens.")
    ] = None,
    processes: Annotated[int | None, option("N", "How many processes there are.")] = None,
    process: Annotated[
        int | None, option("N", "Which this is, from 0. The first writes the model.")
    ] = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Train a model, save it, and score it beside its baselines.

    With --vary or --radius it is trained to be provable over that variation.
    """
    run = Run(out, options.get("resume", False), coordinator, processes, process)
    if run.may_write:
        files = [given for given in options.values() if isinstance(given, Path)]
        check_writable(out, [data, *files, (options.get("net") or "").rpartition(":")[0]])
    with run.under_way():
        import glassfold as gf

        model = gf.train(data, checkpoint=run.checkpoint, **options)
        if not run.may_write:
            return
        model.save(out)
    tell(f"Saved the model to {out}.")
    if as_json:
        say_json({**model.evaluation.to_dict(), "notes": model.notes})
    else:
        say(str(model.evaluation))
