"""The command `circuit`, which finds the edges that carry one behaviour of a language model."""

from pathlib import Path
from typing import Annotated

from glassfold.cli.flags import Json, ModelPath, option, reads_tables
from glassfold.cli.loading import load_model
from glassfold.cli.parsing import Argument, switch
from glassfold.cli.printing import print_result, print_status
from glassfold.files import check_writable
from glassfold.formats.endings import check_circuit_ending

_COLUMNS = "A table with the columns text, baseline, output and against."


@reads_tables
def circuit(
    model: ModelPath,
    data: Annotated[Path, Argument(metavar="DATA", help=_COLUMNS)],
    edges: Annotated[int, option("N", "How many edges to keep; 300 by default.")] = 300,
    out: Annotated[
        Path | None, option("FILE.svg|FILE.gf", "Draw the circuit, or save it as a model.")
    ] = None,
    test: Annotated[
        Path | None, option("DATA", "Rows to judge it on. By default a third of DATA is held back.")
    ] = None,
    largest: Annotated[
        bool, switch("--largest", "Keep the largest scores of either sign, however faithful.")
    ] = False,
    seed: Annotated[int, option("N", "Decides which rows are held back.")] = 0,
    as_json: Json = False,
) -> None:
    """Find the edges between a language model's heads and MLP layers that carry a behaviour."""
    if out is not None:
        check_circuit_ending(out)
        check_writable(out, [model, data, test])
    found = load_model(model).circuit(data, edges=edges, test=test, largest=largest, seed=seed)
    if out is not None:
        found.save(out)
        print_status(f"Wrote the circuit to {out}.")
    print_result(found, as_json)
