"""The commands that answer a reviewer."""

from pathlib import Path
from typing import Annotated, Any

import typer

from glassfold.cli import flags
from glassfold.cli.flags import AnyModel, Data, Json, ModelPath, option
from glassfold.cli.printing import say_result, tell
from glassfold.cli.verifying import prove
from glassfold.files import check_writable


@flags.reads_tables
def evaluate(model: ModelPath, data: Data, as_json: Json = False) -> None:
    """Score a model and its baselines on labelled data."""
    from glassfold.model.model import Model

    say_result(Model.load(model).evaluate(data), as_json)


@flags.reads_tables
def explain(
    model: AnyModel,
    data: Data,
    row: Annotated[
        int | None, option("N", "The row, counted from 1; by default a ranking over all.")
    ] = None,
    method: Annotated[
        str,
        option(
            "NAME",
            "deeplift (the default), lrp, integrated_gradients, shapley, occlusion, "
            "gradient or gradient_x_input.",
        ),
    ] = "deeplift",
    output: Annotated[
        str | None, option("CLASS", "The class or index; by default the predicted one.")
    ] = None,
    baseline: Annotated[
        Path | None, option("DATA", "Rows to compare with, in place of the default.")
    ] = None,
    sample: Annotated[int | None, option("N", "Rank over N random rows.")] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Add a deletion curve and a randomisation test.")
    ] = False,
    rule: Annotated[str | None, option("NAME", "For lrp: epsilon, gamma or z_plus.")] = None,
    steps: Annotated[int | None, option("N", "For integrated_gradients; 64 by default.")] = None,
    samples: Annotated[int | None, option("N", "For shapley: how many orders to draw.")] = None,
    seed: Annotated[int, option("N", "For whatever is drawn at random; 0 by default.")] = 0,
    as_json: Json = False,
) -> None:
    """Score what each column, word or pixel contributes."""
    from glassfold.model.bare import opened

    asked: Any = {"row": row, "sample": sample, "output": output, "baseline": baseline}
    how: Any = {"method": method, "rule": rule, "steps": steps, "samples": samples, "seed": seed}
    reasons = opened(model).explain(data, check=check, **asked, **how)
    say_result(reasons, as_json)


@flags.reads_tables
def verify(
    model: AnyModel,
    data: Annotated[Path, typer.Argument(metavar="DATA", help="The rows, or a .vnnlib property.")],
    row: Annotated[int | None, option("N", "The row, counted from 1; by default all.")] = None,
    vary: flags.Vary = None,
    radius: flags.Radius = None,
    within: flags.Within = None,
    timeout: Annotated[float | None, option("SECONDS", "For all the rows; 120 by default.")] = None,
    out: Annotated[
        Path | None,
        option("FILE", "Write a counterexample: .csv, .json, .npy, .npz, .png or .txt."),
    ] = None,
    results: Annotated[
        Path | None, option("FILE", "For a .vnnlib property: write the competition's result file.")
    ] = None,
    seed: Annotated[int, option("N", "For the search; 0 by default.")] = 0,
    as_json: Json = False,
) -> None:
    """Prove that a prediction holds when its inputs vary, or find an input that breaks it.

    Exits with 1 if anything is refuted, and else with 3 if anything is undecided.
    """
    asked = row, vary, radius, within
    raise typer.Exit(prove(model, data, *asked, timeout, out, results, seed, as_json))


@flags.reads_tables
def report(
    model: ModelPath,
    data: Data,
    out: Annotated[Path, option("FILE.html", "The file to write.")],
    vary: flags.Vary = None,
    radius: flags.Radius = None,
    within: flags.Within = None,
) -> None:
    """Write one HTML file for a reviewer: scores, mistakes, explanations and proofs."""
    check_writable(out, [model, data])
    from glassfold.model.model import Model

    Model.load(model).report(data, out, vary=vary, radius=radius, within=within)
    tell(f"Wrote the report to {out}.")
