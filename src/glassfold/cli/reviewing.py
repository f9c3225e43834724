"""The commands for reviewing a model: evaluate, explain, verify, check, report and others."""

from pathlib import Path
from typing import Annotated, Any

from click.exceptions import Exit

from glassfold.cli import flags
from glassfold.cli.flags import AnyModel, Data, Json, ModelPath, option
from glassfold.cli.loading import files_of_claims, load_any_model, load_model
from glassfold.cli.parsing import Argument, switch
from glassfold.cli.printing import print_result, print_status
from glassfold.cli.verifying import run_verify
from glassfold.files import check_writable, write_atomically
from glassfold.formats.endings import CSV, check_ending
from glassfold.tasks.options import VARY

Columns = list[str] | None
_MORE_TO_VARY = "An amount may be a percentage. For a text model, give a FILE of substitutions."
Where = Annotated[
    Columns, option("CONDITION", 'Narrow the domain, as in "age>=60" or "region=north,east".')
]
TrainingData = Annotated[
    Path | None,
    option("DATA", "What the model was trained on, to tell exactly which rows it has seen."),
]
Certificate = Annotated[
    Path | None, option("FILE", "Write evidence of the answer, for `glassfold check`.")
]
FailOn = Annotated[
    str | None, option("high|medium|low", "Exit with 1 if a finding is at least this severe.")
]


def _print_and_gate(result: Any, fail_on: str | None, as_json: bool) -> None:
    print_result(result, as_json)
    if result.failed:
        print_status(f"Failed: a finding's severity is at least {fail_on}.")
        raise Exit(1)


@flags.reads_tables
def evaluate(
    model: ModelPath, data: Data, training_data: TrainingData = None, as_json: Json = False
) -> None:
    """Score a model and its baselines on labelled data."""
    print_result(load_model(model).evaluate(data, training_data=training_data), as_json)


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
            "deeplift (the default; trees get exact Shapley values), lrp, integrated_gradients, "
            "shapley, occlusion, gradient or gradient_x_input.",
        ),
    ] = "deeplift",
    output: Annotated[
        str | None,
        option("CLASS|TEXT", "The class, index, words or continuation; by default the predicted."),
    ] = None,
    against: Annotated[
        str | None, option("TEXT", "For a language model: why --output, and not this.")
    ] = None,
    logits: Annotated[
        bool, switch("--logits", "For a language model: logits, not log-probabilities.")
    ] = False,
    tokens: Annotated[
        int | None, option("N", "For a language model: the most tokens of its own answer.")
    ] = None,
    baseline: Annotated[
        str | None,
        option("DATA|TEXT", "Rows to compare with, or for a language model a second prompt."),
    ] = None,
    inside: Annotated[
        str | None, option("layers|heads|neurons", "For a transformer: score each of these too.")
    ] = None,
    confirm: Annotated[
        int | None, option("N", "With --inside: patch the N parts with the largest scores.")
    ] = None,
    plot: Annotated[
        Path | None, option("FILE.svg|png", "With --inside: draw layers against positions.")
    ] = None,
    lens: Annotated[
        bool, switch("--lens", "For a language model: the likeliest tokens after each layer.")
    ] = False,
    similar_to: Annotated[
        str | None, option("TEXT|PICTURE", "For an embedding: explain its similarity to this.")
    ] = None,
    sample: Annotated[int | None, option("N", "Rank over N random rows.")] = None,
    check: Annotated[
        bool, switch("--check", "Add a deletion curve and a randomisation test.")
    ] = False,
    rule: Annotated[str | None, option("NAME", "For lrp: epsilon, gamma or z_plus.")] = None,
    steps: Annotated[int | None, option("N", "For integrated_gradients; 64 by default.")] = None,
    samples: Annotated[int | None, option("N", "For shapley: how many orders to draw.")] = None,
    sufficient: Annotated[
        bool, switch("--sufficient", "Prove which columns alone fix the row's decision.")
    ] = False,
    within: Annotated[
        float | None, option("AMOUNT", "With --sufficient: how far the prediction may move.")
    ] = None,
    radius: Annotated[
        float | None, option("AMOUNT", "With --sufficient: how far the other pixels may move.")
    ] = None,
    counterfactual: Annotated[
        bool, switch("--counterfactual", "Find the nearest row with another outcome.")
    ] = False,
    to: Annotated[
        str | None, option("LABEL|LOW:HIGH", "That outcome; by default any other class.")
    ] = None,
    margin: Annotated[
        float | None, option("AMOUNT", "How far to clear it by; for classes, 0.1 in log-odds.")
    ] = None,
    fixed: Annotated[Columns, option("COLUMN", "A counterfactual may not change it.")] = None,
    only_up: Annotated[Columns, option("COLUMN", "A counterfactual may only raise it.")] = None,
    only_down: Annotated[Columns, option("COLUMN", "A counterfactual may only lower it.")] = None,
    max_changes: Annotated[
        int | None, option("N", "A counterfactual may change at most N columns.")
    ] = None,
    count: Annotated[
        int | None, option("N", "Find N counterfactuals that change different columns.")
    ] = None,
    where: Where = None,
    timeout: Annotated[
        float | None, option("SECONDS", "For --sufficient or --counterfactual.")
    ] = None,
    certificate: Certificate = None,
    step: flags.Step = None,
    seed: Annotated[int, option("N", "For whatever is drawn at random; 0 by default.")] = 0,
    as_json: Json = False,
) -> None:
    """Score what each column, word or pixel contributes; or prove what decided one row, or what
    would change it."""
    options: Any = {"row": row, "sample": sample, "output": output, "baseline": baseline}
    options |= {"inside": inside, "confirm": confirm, "lens": lens, "plot": plot}
    if plot is not None:
        check_writable(plot, [model, data])
    options |= {"against": against, "logits": logits, "tokens": tokens}
    method_options: Any = {
        "method": method,
        "rule": rule,
        "steps": steps,
        "samples": samples,
        "seed": seed,
    }
    options |= {"sufficient": sufficient, "within": within, "radius": radius, "timeout": timeout}
    options |= {"counterfactual": counterfactual, "to": to, "fixed": fixed, "where": where}
    options |= {"only_up": only_up, "only_down": only_down, "step": step, "similar_to": similar_to}
    options |= {
        "margin": margin,
        "max_changes": max_changes,
        "count": count,
        "certificate": certificate,
    }
    reasons = load_any_model(model).explain(data, check=check, **options, **method_options)
    if plot is not None:
        print_status(f"Wrote the plot to {plot}.")
    print_result(reasons, as_json)


@flags.reads_tables
def verify(
    model: AnyModel,
    data: Annotated[
        Path | None,
        Argument(
            metavar="[DATA]", help="The rows, or a .vnnlib property; by default the whole domain."
        ),
    ] = None,
    claims: flags.Claims = None,
    increasing: Annotated[
        Columns, option("COLUMN", "Claim that the prediction never falls as it rises.")
    ] = None,
    decreasing: Annotated[
        Columns, option("COLUMN", "Claim that the prediction never rises as it rises.")
    ] = None,
    ignores: Annotated[
        Columns, option("COLUMN", "Claim that it never changes the decision or the quantity.")
    ] = None,
    range_: Annotated[
        str | None,
        option("LOW:HIGH", "Claim that the quantity or probability is in it.", "--range"),
    ] = None,
    always: Annotated[str | None, option("LABEL", "Claim that this is the decision.")] = None,
    agrees_with: Annotated[
        Path | None, option("MODEL", "Claim that this model makes the same predictions.")
    ] = None,
    where: Where = None,
    output: Annotated[
        str | None, option("CLASS", "Whose probability is meant; by default the positive one's.")
    ] = None,
    row: Annotated[int | None, option("N", "The row, counted from 1; by default all.")] = None,
    vary: Annotated[list[str] | None, option(VARY[0], f"{VARY[1]} {_MORE_TO_VARY}")] = None,
    radius: flags.Radius = None,
    within: Annotated[
        str | None, option("AMOUNT|N%", "Claim that a prediction moves or differs by at most this.")
    ] = None,
    step: flags.Step = None,
    timeout: Annotated[float | None, option("SECONDS", "For all the rows; 120 by default.")] = None,
    out: Annotated[
        Path | None,
        option("FILE", "Write a counterexample: .csv, .json, .npy, .npz, .png or .txt."),
    ] = None,
    network: Annotated[
        Columns, option("NAME=FILE", "For a .vnnlib property: a further network that it declares.")
    ] = None,
    results: Annotated[
        Path | None, option("FILE", "For a .vnnlib property: write the competition's result file.")
    ] = None,
    certificate: Certificate = None,
    seed: Annotated[int, option("N", "For the search; 0 by default.")] = 0,
    as_json: Json = False,
) -> None:
    """Prove a claim about all inputs, or that a row's prediction holds when its inputs vary; or
    find an input that breaks it.

    With no DATA and no claim, it proves what the model was trained for. Exits with 1 if anything
    is refuted, and else with 3 if anything is undecided.
    """
    options: Any = {"row": row, "vary": vary or None, "radius": radius, "within": within}
    options |= {"increasing": increasing, "decreasing": decreasing, "ignores": ignores}
    options |= {"range": range_, "always": always, "agrees_with": agrees_with, "network": network}
    options |= {"where": where, "output": output, "step": step, "claims": claims}
    raise Exit(
        run_verify(model, data, timeout, out, results, seed, as_json, certificate, **options)
    )


def check(
    model: AnyModel,
    certificate: Annotated[
        Path, Argument(metavar="CERTIFICATE", help="A file from --certificate or --certificates.")
    ],
    other: Annotated[
        Path | None, option("FILE", "The model that a claim says MODEL agrees with.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Check a certificate with the independent checker, and print what it proves.

    Exits with 0 if it is valid, and with 1 if not.
    """
    from glassfold.review.certificates.checking import (
        check_certificate,
    )  # `--help` needs no checker

    print_result(result := check_certificate(model, certificate, other), as_json)
    raise Exit(int(not result.valid))


@flags.reads_tables
def report(
    model: ModelPath,
    data: Data,
    out: Annotated[Path, option("FILE.html", "The file to write.")],
    claims: flags.Claims = None,
    vary: flags.Vary = None,
    radius: flags.Radius = None,
    within: flags.Within = None,
    protected: Annotated[Columns, option("COLUMN", "Compare its groups too.")] = None,
    no_rows: Annotated[bool, switch("--no-rows", "Leave out every row of the data.")] = False,
    training_data: TrainingData = None,
    certificates: Annotated[
        Path | None, option("FOLDER", "Write a certificate for each claim there, and check it.")
    ] = None,
    fail_on: FailOn = None,
    as_json: Json = False,
) -> None:
    """Write one HTML file for a reviewer: findings, scores, fairness, explanations and proofs."""
    check_writable(out, [model, data, training_data, *files_of_claims(claims)])
    options: Any = {"vary": vary, "radius": radius, "within": within, "protected": protected}
    summary = load_model(model).report(
        data,
        out,
        claims=claims,
        no_rows=no_rows,
        training_data=training_data,
        certificates=certificates,
        fail_on=fail_on,
        **options,
    )
    print_status(f"Wrote the report to {out}.")
    _print_and_gate(summary, fail_on, as_json)


@flags.reads_tables
def drift(model: ModelPath, data: Data, fail_on: FailOn = None, as_json: Json = False) -> None:
    """Say how far new rows and their decisions have shifted, and score them if they have labels."""
    _print_and_gate(load_model(model).drift(data, fail_on=fail_on), fail_on, as_json)


@flags.reads_tables
def compare(
    model: ModelPath,
    other: Annotated[
        str,
        Argument(
            metavar="OTHER_MODEL",
            help="A model of the same target, or column:NAME for its scores in DATA.",
        ),
    ],
    data: Data,
    within: Annotated[
        float | None, option("AMOUNT", "How far a quantity may move and count as the same.")
    ] = None,
    scores: Annotated[
        str | None,
        option(
            "KIND[:CLASS]",
            "What that column holds: probability, percent, log-odds, ranking, class or quantity; "
            "and the class that a higher number stands for.",
        ),
    ] = None,
    out: Annotated[Path | None, option("FILE.csv", "Write the rows whose answers changed.")] = None,
    training_data: TrainingData = None,
    other_training_data: Annotated[
        Path | None, option("DATA", "What the other model was trained on, if that differs.")
    ] = None,
    fail_on: FailOn = None,
    as_json: Json = False,
) -> None:
    """Score two models on the same rows, and say on which rows their answers differ."""
    if out is not None:
        check_ending(out, CSV)
        check_writable(out, [model, Path(other), data, training_data, other_training_data])
    from glassfold.data.writing import as_csv  # it loads pandas
    from glassfold.review.validation.gate import Gate

    names = (
        [model.name, Path(other).name] if model.name != Path(other).name else [str(model), other]
    )
    learnt_from = training_data, other_training_data
    gate = Gate.of(fail_on)
    comparison = load_model(model)._compare(other, data, within, scores, names, learnt_from)
    if out is not None:
        write_atomically(out, as_csv(comparison.to_frame()).encode())
        print_status(f"Wrote the rows whose answers changed to {out}.")
    _print_and_gate(gate.applied(comparison), fail_on, as_json)
