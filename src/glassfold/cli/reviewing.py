"""The commands that answer a reviewer."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from glassfold.cli import flags
from glassfold.cli.flags import AnyModel, Data, Json, ModelPath, option
from glassfold.cli.printing import say_result, tell
from glassfold.errors import GlassfoldError
from glassfold.files import check_writable, is_onnx

if TYPE_CHECKING:
    from glassfold.model.reviewable import Reviewable

EXIT_STATUS = {"refuted": 1, "unknown": 3}


def _opened(model: Path) -> "Reviewable":
    """This imports JAX."""
    from glassfold.model.bare import opened

    return opened(model)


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
    asked: Any = {"row": row, "sample": sample, "output": output, "baseline": baseline}
    how: Any = {"method": method, "rule": rule, "steps": steps, "samples": samples, "seed": seed}
    reasons = _opened(model).explain(data, check=check, **asked, **how)
    say_result(reasons, as_json)


@flags.reads_tables
def verify(
    model: AnyModel,
    data: Annotated[Path, typer.Argument(metavar="DATA", help="The rows, or a .vnnlib property.")],
    row: Annotated[int | None, option("N", "The row, counted from 1; by default all.")] = None,
    vary: flags.Vary = None,
    radius: flags.Radius = None,
    within: flags.Within = None,
    timeout: Annotated[float, option("SECONDS", "For all the rows; 120 by default.")] = 120.0,
    out: Annotated[
        Path | None,
        option("FILE", "Write a counterexample here: .csv, .json, .npy, .npz, .png or .txt."),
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
    started = time.monotonic()
    from glassfold.review import competition, proof_files

    competition.check_options(data, [row, vary or None, radius, within], results)
    for path in filter(None, (out, results)):
        check_writable(path, [model, data])
    if out and results and out.resolve() == results.resolve():
        raise GlassfoldError("Give --out and --results a file each.")
    if competition.is_property(data):
        if out is not None:
            proof_files.ending_of(out, proof_files.OF_PROPERTIES)
        net = model if is_onnx(model) else _opened(model).net
        proofs = competition.prove_file(net, data, timeout, seed, started)
    else:
        proofs = _opened(model)._verify_rows(data, row, vary, radius, within, timeout, seed, out)
    try:
        if results is not None:
            proof_files.save_results(proofs, results)
        if out is not None and proofs.counterexample is not None:
            proof_files.save_counterexample(proofs, out)
            tell(f"Wrote the counterexample to {out}.")
    finally:  # a file that cannot be written must not cost the result
        say_result(proofs, as_json)
    raise typer.Exit(EXIT_STATUS.get(str(proofs.verdict), 0))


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
