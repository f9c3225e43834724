"""What `verify` does once its flags are read, and a way there that needs no typer.

Typer takes a third of the time of an easy query of the competition.
"""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from glassfold.cli.printing import say_result, tell
from glassfold.errors import GlassfoldError
from glassfold.files import check_writable, is_onnx
from glassfold.limits import TIMEOUT

if TYPE_CHECKING:
    from glassfold.model.reviewable import Reviewable

_EXIT_STATUS = {"refuted": 1, "unknown": 3}
_PLAIN_FLAGS: dict[str, Callable[[str], object]] = {
    "--timeout": float,
    "--seed": int,
    "--results": Path,
    "--out": Path,
}


def plain_query(words: list[str]) -> dict[str, Any] | None:
    """The arguments of `prove`, if this is `verify NET.onnx DATA` with only the plainest flags.

    >>> plain_query("verify a.onnx p.vnnlib --seed 2".split())["seed"]
    2
    """
    if len(words) < 3 or words[0] != "verify" or not is_onnx(words[1]):
        return None
    found: dict[str, Any] = {"model": Path(words[1]), "data": Path(words[2])}
    values, rest = words[1:3], iter(words[3:])
    try:
        for flag in rest:
            if flag == "--json":
                found["as_json"] = True
            else:
                values.append(next(rest))
                found[flag[2:]] = _PLAIN_FLAGS[flag](values[-1])
    except (KeyError, StopIteration, ValueError):
        return None
    is_repeated = len(set(words[3:]) & set(_PLAIN_FLAGS)) < len(values) - 2
    return None if is_repeated or any(value.startswith("-") for value in values) else found


def prove(
    model: Path,
    data: Path | None,
    row: int | None = None,
    vary: list[str] | None = None,
    radius: float | None = None,
    within: str | None = None,
    timeout: float | None = None,
    out: Path | None = None,
    results: Path | None = None,
    seed: int = 0,
    as_json: bool = False,
    step: int | None = None,
    **claims: Any,
) -> int:
    """Gives the exit status."""
    started = time.monotonic()
    from glassfold.review import competition, proof_files

    timeout = TIMEOUT if timeout is None else timeout
    on_rows = [row, vary or None, radius, within, step, *claims.values()]
    competition.check_options(data, on_rows, results)
    for path in filter(None, (out, results)):
        check_writable(path, [model, data, claims.get("agrees_with"), *(vary or ())])
    if out and results and out.resolve() == results.resolve():
        raise GlassfoldError("Give --out and --results a file each.")
    if competition.is_property(data):
        if out is not None:
            proof_files.ending_of(out, proof_files.OF_PROPERTIES)
        if results is not None:
            proof_files.remove_old_results(results)
        net = model if is_onnx(model) else _opened(model).net
        proofs = competition.prove_file(net, data, timeout, seed, started)
    else:
        opened, asked = (
            _opened(model),
            {"row": row, "vary": vary, "radius": radius, "within": within, "step": step},
        )
        is_claimed = any(own is not None for own in claims.values()) or (
            vary and opened._swaps_words
        )
        if data is None or is_claimed:
            return _guarantee(
                opened, data, out, as_json, timeout=timeout, seed=seed, **asked, **claims
            )
        proofs = opened._verify_rows(data, row, vary, radius, within, timeout, seed, step, out)
    try:
        if results is not None:
            proof_files.save_results(proofs, results)
        _write_counterexample(proofs, out, partial(proof_files.save_counterexample, proofs))
    finally:  # a file that cannot be written must not cost the result
        say_result(proofs, as_json)
    return _EXIT_STATUS.get(str(proofs.verdict), 0)


def _guarantee(
    model: "Reviewable", data: Path | None, out: Path | None, as_json: bool, **options: Any
) -> int:
    from glassfold.review import proof_files

    if out is not None:
        proof_files.ending_of(out, proof_files.OF_ROWS)
    found: Any = model.verify(data, **options)
    try:
        _write_counterexample(found, out, partial(proof_files.save_rows, found._rows_to_save))
    finally:
        say_result(found, as_json)
    return _EXIT_STATUS.get(found.verdict, 0)


def _write_counterexample(result: Any, out: Path | None, save: Callable[[Path], None]) -> None:
    """If there is none, an earlier run's file is removed, since it would pass for this run's."""
    if out is None:
        return
    if result.counterexample is not None:
        save(out)
        tell(f"Wrote the counterexample to {out}.")
    elif out.is_file() and not out.absolute().is_relative_to("/dev"):
        out.unlink()
        tell(f"This run has no counterexample, so the earlier {out} was removed.")


def _opened(model: Path) -> "Reviewable":
    """This imports JAX."""
    from glassfold.model.bare import opened

    return opened(model)
