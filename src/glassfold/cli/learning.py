"""The commands `train` and `demo`."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import glassfold as gf
from glassfold.cli.flags import Data, Json, option, reads_tables, with_options
from glassfold.cli.loading import files_of_claims
from glassfold.cli.parsing import Option, switch
from glassfold.cli.printing import print_json, print_output, print_status
from glassfold.cli.runs import Run
from glassfold.files import check_writable
from glassfold.formats.endings import check_model_ending


def demo(
    out: Annotated[Path, Option(metavar="DIR", help="Where to put the files.")] = Path(
        "glassfold-demo"
    ),
    as_json: Json = False,
) -> None:
    """Train models on real data that needs no download, write a report, and prove some things."""
    # This loads scikit-learn, which `--help` must not wait for.
    from glassfold.model.demo import INCREASING, POSITIVE, TARGET, write_demo_table

    table, page = write_demo_table(out), out / "report.html"
    saved, provable = out / "model.gf", out / "additive.gf"

    def announce(what: str, *words: object) -> None:
        print_status(f"\n{what}:\n  glassfold {shlex.join(map(str, words))}\n")

    print_status(f"Wrote 569 breast tumour samples to {table}.")
    announce("Training", "train", table, "--target", TARGET, "--out", saved)
    train(table, saved, target=TARGET, as_json=as_json)
    show = print_status if as_json else print_output

    options: Any = {"target": TARGET, "net": "additive", "increasing": INCREASING}
    options["positive"] = POSITIVE
    flags = [word for name, value in options.items() for word in (f"--{name}", value)]
    announce("A second model, which can be proved whole", "train", table, *flags, "--out", provable)
    (model := gf.train(table, **options)).save(provable)
    explain_row = ["explain", provable, table, "--row", 1]
    show(model.evaluation.verdict)
    announce("The guarantee that it was trained for", "verify", provable)
    show(str(model.verify()))
    announce("What decided one case", *explain_row, "--sufficient")
    show(str(model.explain(table, row=1, sufficient=True)))
    announce("What would change it", *explain_row, "--counterfactual")
    show(str(model.explain(table, row=1, counterfactual=True)))
    announce("A report for a reviewer", "report", provable, table, "--out", page)
    show(str(model.report(table, page)))
    announce(
        f"Open {page} in a browser, and try", "verify", provable, "--increasing", "mean texture"
    )


@reads_tables
@with_options()
def train(
    data: Data,
    out: Annotated[Path, option("MODEL", "The model file to write.")],
    restart: Annotated[
        bool, switch("--restart", "Throw away the checkpoint of an interrupted run.")
    ] = False,
    coordinator: Annotated[
        str | None, option("HOST:PORT", "To train in several processes: where the first listens.")
    ] = None,
    processes: Annotated[int | None, option("N", "How many processes there are.")] = None,
    process: Annotated[
        int | None, option("N", "Which this is, from 0. The first writes the model.")
    ] = None,
    wait: Annotated[int, option("SECONDS", "For the other processes; 120 by default.")] = 120,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Train a model, save it, and score it beside its baselines.

    With --vary or --radius it is trained so that its predictions can be proved to hold when the
    inputs change by that much.
    """
    run = Run(out, options.get("resume", False), restart, coordinator, processes, process, wait)
    check_model_ending(out)
    if run.may_write:
        files = [given for given in options.values() if isinstance(given, Path)]
        files += files_of_claims(options.get("claims"))
        check_writable(out, [data, *files, (options.get("net") or "").rpartition(":")[0]])
    with run.running():
        model = gf.train(data, checkpoint=run.checkpoint, **options)
        if not run.may_write:
            return
        model.save(out)
    print_status(f"Saved the model to {out}.")
    if as_json:
        claims = {"claims": model.claims} if model.claims else {}
        print_json({**model.evaluation.to_dict(), "notes": model.notes} | claims)
    else:
        print_output("\n\n".join(filter(None, [str(model.evaluation), model._describe_claims()])))
