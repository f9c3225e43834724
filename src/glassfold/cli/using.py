"""The commands that run, describe and export a model."""

import os
import shlex
from pathlib import Path
from typing import Annotated, Any

from click.exceptions import Exit

from glassfold.cli.flags import AnyModel, Data, Json, ModelPath, Step, option, reads_tables
from glassfold.cli.loading import load_any_model
from glassfold.cli.parsing import switch
from glassfold.cli.printing import print_json, print_output, print_status
from glassfold.errors import GlassfoldError
from glassfold.files import check_writable
from glassfold.formats.endings import CSV, check_ending, is_sql


@reads_tables
def predict(
    model: AnyModel,
    data: Data,
    out: Annotated[Path | None, option("FILE.csv", "Write here, not to standard output.")] = None,
    tokens: Annotated[
        int | None, option("N", "The most that a language model writes; 50 by default.")
    ] = None,
    best: Annotated[int | None, option("N", "List the N likeliest translations.")] = None,
    alignment: Annotated[
        bool, switch("--alignment", "Give what each translated token attended to.")
    ] = False,
    reasons: Annotated[int | None, option("N", "Give each row's N main reasons.")] = None,
    wording: Annotated[
        Path | None, option("FILE.toml", "Group the reasons under your sentences and codes.")
    ] = None,
    strict: Annotated[
        bool, switch("--strict", "Leave flagged rows undecided, and exit with 3 if any.")
    ] = False,
    coverage: Annotated[
        float | None, option("P", "Of a quantity's intervals; 0.9 by default.")
    ] = None,
    future: Annotated[
        Path | None, option("DATA", "For a forecast: the known columns over the horizon.")
    ] = None,
    plot: Annotated[
        Path | None, option("FILE.svg|png", "Draw a forecast after its history.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Predict for each row, as CSV."""
    for path in filter(None, (out, plot)):
        check_writable(path, [model, data, future, wording])
    if out is not None:
        check_ending(out, CSV)
    if out and plot and out.resolve() == plot.resolve():
        raise GlassfoldError("--out and --plot name the same file. Give them a file each.")
    from glassfold.cli.predicting import run_predict  # it loads pandas, which `--help` must not

    options: dict[str, Any] = {"best": best, "alignment": alignment, "coverage": coverage}
    options |= {"reasons": reasons, "wording": wording, "strict": strict, "future": future}
    options |= {"tokens": tokens}
    raise Exit(run_predict(model, data, out, plot, as_json, **options))


@reads_tables
def show(
    model: AnyModel,
    out: Annotated[
        Path | None,
        option("FILE.svg|csv", "Draw the network, or draw or tabulate an additive one's shapes."),
    ] = None,
    depth: Annotated[int | None, option("N", "How many levels of parts to open.")] = None,
    unroll: Annotated[int | None, option("N", "Draw N steps of each scan.")] = None,
    data: Annotated[
        Path | None, option("DATA", "With --row: colour the wires by relevance.", "--data")
    ] = None,
    row: Annotated[int | None, option("N", "The row of --data, counted from 1.")] = None,
    step: Step = None,
) -> None:
    """Describe a model: its target, inputs, network and test scores. Or draw or tabulate it."""
    if out is not None:
        check_writable(out, [model, data])
    elif (unroll, data, row, step) != (None,) * 4:
        raise GlassfoldError(
            "--unroll, --data, --row and --step apply only to a drawing, but no file was given to "
            "draw in. Add --out FILE.svg, or leave them out."
        )
    if out is None:
        print_output(load_any_model(model).show(depth=depth))
    elif out.suffix.lower() == ".csv":
        if (depth, unroll, data, row, step) != (None,) * 5:
            raise GlassfoldError(
                "--depth, --unroll, --data, --row and --step do not apply to a table of shapes. "
                "Leave them out, or draw the model with --out FILE.svg."
            )
        load_any_model(model).tabulate(out)
        print_status(f"Wrote the shapes to {out}. Its first rows say how to add them up.")
    elif out.suffix.lower() != ".svg":
        raise GlassfoldError(
            f"Cannot write {out}: the name must end in .svg for a diagram, or in .csv for an "
            "additive model's shapes."
        )
    else:
        load_any_model(model).draw(data, row=row, depth=depth, unroll=unroll, step=step).save(out)
        print_status(f"Wrote the diagram to {out}.")


def export(
    model: ModelPath,
    out: Annotated[Path, option("FILE.onnx|FILE.sql|FOLDER", "What to write.")],
    dialect: Annotated[
        str | None, option("NAME", "Of the SQL: postgres (the default), duckdb or sqlite.")
    ] = None,
    mlflow: Annotated[bool, switch("--mlflow", "Write an MLflow model, in a new folder.")] = False,
    whole_horizon: Annotated[
        bool, switch("--whole-horizon", "Unfold a recurrent forecast of one series.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Write a model as ONNX, as one SQL query, or as an MLflow model."""
    if mlflow:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # no command uses the network
    else:
        check_writable(out, [model])
    options: dict[str, Any] = {"whole_horizon": whole_horizon, "dialect": dialect, "mlflow": mlflow}
    difference = load_any_model(model).export(out, **options)
    print_status(f"Wrote the model to {out}.")
    if as_json:
        print_json({"largest_difference": difference})
    elif mlflow:
        print_output(f"To try it: mlflow models serve -m {shlex.quote(str(out))}")
    elif is_sql(out, dialect):
        print_output(f"It is one SELECT for {dialect or 'postgres'}, from a table named input.")
    elif difference is None:
        print_output(
            "It was not tried, since onnxruntime is not installed: pip install onnxruntime"
        )
    else:
        print_output(
            f"In onnxruntime, on made-up inputs, the largest difference is {difference:.2g}."
        )
