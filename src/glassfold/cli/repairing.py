"""The command `repair`, which makes a model keep claims or changes its threshold."""

from pathlib import Path
from typing import Annotated, Any

from glassfold.cli import flags
from glassfold.cli.flags import Data, Json, ModelPath, option
from glassfold.cli.loading import files_of_claims, load_model
from glassfold.cli.printing import print_json, print_output, print_status
from glassfold.files import check_writable, write_atomically
from glassfold.formats.endings import CSV, check_ending, check_model_ending

_MOST_LISTED = 20


@flags.reads_tables
@flags.with_options("claims threshold costs", position=3)
def repair(
    model: ModelPath,
    data: Data,
    out: Annotated[Path, option("MODEL", "The model file to write.")],
    changes: Annotated[
        Path | None, option("FILE.csv", "Write the rows whose answers changed.")
    ] = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Make a table model keep some claims, or change its threshold, with no retraining.

    It changes as few of the decisions on DATA as it can, and lists them.
    """
    from glassfold.data.writing import as_csv  # it loads pandas

    check_model_ending(out)
    check_writable(out, inputs := [model, data, *files_of_claims(options["claims"])])
    if changes is not None:
        check_ending(changes, CSV)
        check_writable(changes, inputs)
    original = load_model(model)
    table = original._read_once(data)
    repaired = original.repair(table, **options)
    repaired.save(out)
    print_status(f"Saved the repaired model to {out}.")
    comparison = original._compare(repaired, table, None, None, ["before", "after"], (None, None))
    frame = comparison.to_frame()
    if changes is not None:
        write_atomically(changes, as_csv(frame).encode())
        print_status(f"Wrote the rows whose answers changed to {changes}.")
    if as_json:
        print_json({**comparison.to_dict(), "claims": repaired.claims})
        return
    rows = frame[:_MOST_LISTED].to_string(index=False) if len(frame) else ""
    if len(frame) > _MOST_LISTED:
        rows += f"\n… and {len(frame) - _MOST_LISTED:,} more. --changes FILE.csv writes them all."
    print_output("\n\n".join(filter(None, [repaired._describe_claims(), str(comparison), rows])))
