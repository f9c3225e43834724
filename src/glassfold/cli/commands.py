"""The commands. Each is a call on `gf.train` or on a Model."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from glassfold.cli.cache import use_cache
from glassfold.cli.printing import say, say_json, say_result, tell
from glassfold.cli.reading import reads_tables
from glassfold.cli.runs import Run
from glassfold.errors import GlassfoldError
from glassfold.files import check_writable, write_atomically

app = typer.Typer(
    help="Train neural networks that you can justify. Start with: glassfold demo",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _option(metavar: str, help_: str, *flags: str) -> Any:
    return typer.Option(*flags, metavar=metavar, help=help_, show_default=False)


ModelPath = Annotated[Path, typer.Argument(metavar="MODEL", help="A model file.")]
AnyModel = Annotated[Path, typer.Argument(metavar="MODEL", help="A model file, or an .onnx file.")]
Data = Annotated[
    Path,
    typer.Argument(metavar="DATA", help="A file, a folder of pictures, or - for standard input."),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Vary = Annotated[
    list[str] | None,
    _option("COLUMN=AMOUNT|any", "How far a number may move, or any for a category. Repeat it."),
]
Radius = Annotated[
    float | None, _option("AMOUNT", "How far every number may move. Pixels run from 0 to 1.")
]
Within = Annotated[
    float | None, _option("AMOUNT", "Claim that a numeric prediction moves by at most this.")
]
EXIT_STATUS = {"refuted": 1, "unknown": 3}


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        say(f"glassfold {version('glassfold')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    use_cache()


@app.command()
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
    train(table, model, TARGET, as_json=as_json)
    tell(f"\nAnd:\n  glassfold report {saved} {data} --out {shlex.quote(str(page))}\n")
    report(model, table, page)
    tell("\nOpen it in a browser. Its last section says what was proved. Try next:")
    tell(f"  glassfold explain {saved} {data} --row 1")
    tell(f"  glassfold verify {saved} {data} --row 1 --vary 'mean radius=2'")


@app.command()
@reads_tables
def train(
    data: Data,
    out: Annotated[Path, _option("MODEL", "The model file to write.")],
    target: Annotated[str | None, _option("COLUMN", "The column to predict.")] = None,
    kind: Annotated[
        str | None, _option("NAME", "classification or regression; by default the target decides.")
    ] = None,
    time: Annotated[str | None, _option("COLUMN", "The dates: makes it a forecast.")] = None,
    window: Annotated[int | None, _option("N", "How many past rows a forecast reads.")] = None,
    horizon: Annotated[int | None, _option("N", "How many steps a forecast gives.")] = None,
    text: Annotated[str | None, _option("COLUMN", "The text: makes it a text task.")] = None,
    task: Annotated[
        str | None,
        _option("NAME", "tree or translation; the other tasks follow from the options."),
    ] = None,
    source_tokens: Annotated[
        str | None, _option("char|word", "What a source is cut into; word by default.")
    ] = None,
    target_tokens: Annotated[
        str | None, _option("char|word", "What a translation is cut into; word by default.")
    ] = None,
    test: Annotated[
        Path | None, _option("DATA", "Rows to score; by default a fifth is set aside.")
    ] = None,
    validation: Annotated[
        Path | None, _option("DATA", "Rows to choose by; by default some are set aside.")
    ] = None,
    net: Annotated[
        str | None, _option("NAME|FILE.py:FUNCTION", "The network, such as mlp, cnn or lstm.")
    ] = None,
    epochs: Annotated[int | None, _option("N", "The most passes over the data.")] = None,
    vary: Vary = None,
    radius: Radius = None,
    seed: Annotated[int, _option("N", "Decides the split and the weights; 0 by default.")] = 0,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with this command's interrupted run.")
    ] = False,
    coordinator: Annotated[
        str | None, _option("HOST:PORT", "To train in several processes: where the first listens.")
    ] = None,
    processes: Annotated[int | None, _option("N", "How many processes there are.")] = None,
    process: Annotated[
        int | None, _option("N", "Which this is, from 0. The first writes the model.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Train a model, save it, and score it beside its baselines.

    With --vary or --radius it is trained to be provable over that variation.
    """
    run = Run(out, resume, coordinator, processes, process)
    if run.may_write:
        check_writable(out, [data, test, validation, (net or "").rpartition(":")[0]])
    with run.under_way():
        import glassfold as gf

        model = gf.train(
            data,
            target,
            task=task,
            kind=kind,
            time=time,
            window=window,
            horizon=horizon,
            text=text,
            source_tokens=source_tokens,
            target_tokens=target_tokens,
            test=test,
            validation=validation,
            net=net,
            epochs=epochs,
            vary=vary,
            radius=radius,
            seed=seed,
            checkpoint=run.checkpoint,
            resume=resume,
        )
        if not run.may_write:
            return
        model.save(out)
    tell(f"Saved the model to {out}.")
    if as_json:
        say_json({**model.evaluation.to_dict(), "notes": model.notes})
    else:
        say(str(model.evaluation))


@app.command()
@reads_tables
def predict(
    model: AnyModel,
    data: Data,
    out: Annotated[Path | None, _option("FILE.csv", "Write here, not to standard output.")] = None,
    best: Annotated[int | None, _option("N", "List the N likeliest translations.")] = None,
    alignment: Annotated[
        bool, typer.Option("--alignment", help="Give what each translated token attended to.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Predict for each row, as CSV."""
    if out is not None:
        check_writable(out, [model, data])
    from glassfold.data.writing import as_csv
    from glassfold.model.bare import opened

    loaded = opened(model)
    if is_whole := as_json or best is not None or alignment:
        whole = loaded.predict(data, best=best, alignment=alignment)
    parts = [whole] if is_whole else loaded._predict_in_parts(data)
    tables = (as_csv(part.to_frame(), header=not i) for i, part in enumerate(parts))
    if out is not None:
        write_atomically(out, map(str.encode, tables))
        tell(f"Wrote the predictions to {out}.")
    if as_json:
        say_json(whole.to_dict())
    elif out is None:
        for table in tables:
            say(table.removesuffix("\n"))


@app.command()
@reads_tables
def evaluate(model: ModelPath, data: Data, as_json: Json = False) -> None:
    """Score a model and its baselines on labelled data."""
    from glassfold.model.model import Model

    say_result(Model.load(model).evaluate(data), as_json)


@app.command()
@reads_tables
def explain(
    model: AnyModel,
    data: Data,
    row: Annotated[
        int | None, _option("N", "The row, counted from 1; by default a ranking over all.")
    ] = None,
    method: Annotated[
        str,
        _option(
            "NAME",
            "deeplift (the default), lrp, integrated_gradients, shapley, occlusion, "
            "gradient or gradient_x_input.",
        ),
    ] = "deeplift",
    output: Annotated[
        str | None, _option("CLASS", "The class or index; by default the predicted one.")
    ] = None,
    baseline: Annotated[
        Path | None, _option("DATA", "Rows to compare with, in place of the default.")
    ] = None,
    sample: Annotated[int | None, _option("N", "Rank over N random rows.")] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Add a deletion curve and a randomisation test.")
    ] = False,
    rule: Annotated[str | None, _option("NAME", "For lrp: epsilon, gamma or z_plus.")] = None,
    steps: Annotated[int | None, _option("N", "For integrated_gradients; 64 by default.")] = None,
    samples: Annotated[int | None, _option("N", "For shapley: how many orders to draw.")] = None,
    seed: Annotated[int, _option("N", "For whatever is drawn at random; 0 by default.")] = 0,
    as_json: Json = False,
) -> None:
    """Score what each column, word or pixel contributes."""
    from glassfold.model.bare import opened

    reasons = opened(model).explain(
        data,
        row=row,
        method=method,
        output=output,
        baseline=baseline,
        sample=sample,
        check=check,
        seed=seed,
        rule=rule,
        steps=steps,
        samples=samples,
    )
    say_result(reasons, as_json)


@app.command()
@reads_tables
def verify(
    model: AnyModel,
    data: Annotated[Path, typer.Argument(metavar="DATA", help="The rows, or a .vnnlib property.")],
    row: Annotated[int | None, _option("N", "The row, counted from 1; by default all.")] = None,
    vary: Vary = None,
    radius: Radius = None,
    within: Within = None,
    timeout: Annotated[float, _option("SECONDS", "For all the rows; 120 by default.")] = 120.0,
    out: Annotated[
        Path | None, _option("FILE", "Write a counterexample here: .csv, .npy, or .png.")
    ] = None,
    seed: Annotated[int, _option("N", "For the search; 0 by default.")] = 0,
    as_json: Json = False,
) -> None:
    """Prove that a prediction holds when its inputs vary, or find an input that breaks it.

    Exits with 1 if anything is refuted, and else with 3 if anything is undecided.
    """
    if out is not None:
        check_writable(out, [model, data])
    from glassfold.model.bare import opened

    proofs = opened(model).verify(
        data, row=row, vary=vary, radius=radius, within=within, timeout=timeout, seed=seed
    )
    try:
        if out is not None and proofs.counterexample is not None:
            proofs._save_counterexample(out)
            tell(f"Wrote the counterexample to {out}.")
    finally:  # a file that cannot be written must not cost the result
        say_result(proofs, as_json)
    raise typer.Exit(EXIT_STATUS.get(str(proofs.verdict), 0))


@app.command()
@reads_tables
def report(
    model: ModelPath,
    data: Data,
    out: Annotated[Path, _option("FILE.html", "The file to write.")],
    vary: Vary = None,
    radius: Radius = None,
    within: Within = None,
) -> None:
    """Write one HTML file for a reviewer: scores, mistakes, explanations and proofs."""
    check_writable(out, [model, data])
    from glassfold.model.model import Model

    Model.load(model).report(data, out, vary=vary, radius=radius, within=within)
    tell(f"Wrote the report to {out}.")


@app.command()
@reads_tables
def show(
    model: AnyModel,
    out: Annotated[
        Path | None, _option("FILE.svg", "Draw the network, in place of the text.")
    ] = None,
    depth: Annotated[int | None, _option("N", "How many levels of parts to open.")] = None,
    unroll: Annotated[int | None, _option("N", "Draw N steps of each scan.")] = None,
    data: Annotated[
        Path | None, _option("DATA", "With --row: colour the wires by relevance.", "--data")
    ] = None,
    row: Annotated[int | None, _option("N", "The row of --data, counted from 1.")] = None,
) -> None:
    """Describe a model: its target, inputs, network and test scores. Or draw it."""
    if out is not None:
        check_writable(out, [model, data])
    elif (unroll, data, row) != (None, None, None):
        raise GlassfoldError("--unroll, --data and --row are for a drawing: add --out FILE.svg.")
    from glassfold.model.bare import opened

    if out is None:
        say(opened(model).show(depth=depth))
    else:
        opened(model).draw(data, row=row, depth=depth, unroll=unroll).save(out)
        tell(f"Wrote the diagram to {out}.")


@app.command()
def export(
    model: ModelPath,
    out: Annotated[Path, _option("FILE.onnx", "The file to write.")],
    as_json: Json = False,
) -> None:
    """Write a model as ONNX, and try the file in onnxruntime."""
    check_writable(out, [model])
    from glassfold.model.bare import opened

    difference = opened(model).export(out)
    tell(f"Wrote the model to {out}.")
    if as_json:
        say_json({"largest_difference": difference})
    elif difference is None:
        say("It was not tried, since onnxruntime is not installed: pip install onnxruntime")
    else:
        say(f"In onnxruntime, on made-up inputs, the largest difference is {difference:.2g}.")
