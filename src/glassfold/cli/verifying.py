"""What `verify` does once its flags are read, and a quick parser for its plainest form.

That parser avoids importing Click and every command, which an easy VNN-COMP query would notice.
"""

import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from glassfold.cli.loading import files_of_claims, load_any_model
from glassfold.cli.printing import print_result, print_status
from glassfold.files import check_writable, is_onnx
from glassfold.limits import TIMEOUT

_EXIT_STATUS = {"refuted": 1, "unknown": 3}
_PLAIN_FLAGS: dict[str, Callable[[str], object]] = {
    "--timeout": float,
    "--seed": int,
    "--results": Path,
    "--out": Path,
    "--certificate": Path,
}


def parse_plain_query(words: list[str]) -> dict[str, Any] | None:
    """Parse `verify NET.onnx DATA` for `run_verify`. Return None if it needs the full parser.

    >>> parse_plain_query("verify a.onnx p.vnnlib --seed 2".split())["seed"]
    2
    """
    if len(words) < 3 or words[0] != "verify" or not is_onnx(words[1]):
        return None
    arguments: dict[str, Any] = {"model": Path(words[1]), "data": Path(words[2])}
    values, rest = words[1:3], iter(words[3:])
    try:
        for flag in rest:
            if flag == "--json":
                arguments["as_json"] = True
            else:
                values.append(next(rest))
                arguments[flag[2:]] = _PLAIN_FLAGS[flag](values[-1])
    except (KeyError, StopIteration, ValueError):
        return None
    is_repeated = len(set(words[3:]) & set(_PLAIN_FLAGS)) < len(values) - 2
    return None if is_repeated or any(value.startswith("-") for value in values) else arguments


def run_verify(
    model: Path,
    data: Path | None,
    timeout: float | None = None,
    out: Path | None = None,
    results: Path | None = None,
    seed: int = 0,
    as_json: bool = False,
    certificate: Path | None = None,
    **options: Any,
) -> int:
    """Run the command `verify`, and return its exit status. `options` go to `Model.verify`."""
    started = time.monotonic()
    from glassfold.review import competition, proof_files  # `--help` needs neither

    model, networks = _networks(model, data, options.pop("network", None) or [])
    timeout = TIMEOUT if timeout is None else timeout
    competition.check_options(data, options.values(), results)
    for path in filter(None, (out, results, certificate)):
        files = options.get("agrees_with"), *networks.values(), *(options.get("vary") or ())
        check_writable(path, [model, data, *files, *files_of_claims(options.get("claims"))])
    competition.check_outputs(out=out, results=results, certificate=certificate)
    result: Any
    if competition.is_property(data):  # an ONNX file needs no Model for this, and so no JAX
        if out is not None:
            proof_files.ending_of(out, proof_files.OF_PROPERTIES)
        if results is not None:
            proof_files.remove_old_results(results)
        net = model if is_onnx(model) else load_any_model(model).net
        result = competition.prove_file(net, data, timeout, seed, started, certificate, networks)
    else:
        options |= {"timeout": timeout, "seed": seed, "out": out, "certificate": certificate}
        result = load_any_model(model)._verify(data, **options)
    try:
        if results is not None:
            proof_files.save_results(result, results)
        _write_counterexample(result, out, partial(proof_files.save_counterexample, result))
    finally:  # a file that cannot be written must not cost the result
        print_result(result, as_json)
    return _EXIT_STATUS.get(str(result.verdict), 0)


def _networks(model: Path, data: Path | None, named: list[str]) -> tuple[Path, Mapping[str, Any]]:
    """Return the first network's file, and a property's further networks by name."""
    from glassfold.review.competition import further_networks

    if str(model).startswith("[(") and str(model).endswith(")]"):
        from glassfold.review.network_files import listed_files

        model, listed = listed_files(model)
        named = listed + named
    return model, further_networks(data, named, lambda path: load_any_model(Path(path)).net)


def _write_counterexample(result: Any, out: Path | None, save: Callable[[Path], None]) -> None:
    """Write the counterexample to `out`. If there is none, delete an earlier run's file."""
    if out is None:
        return
    if result.counterexample is not None:
        save(out)
        print_status(f"Wrote the counterexample to {out}.")
    elif out.is_file() and not out.absolute().is_relative_to("/dev"):
        out.unlink()
        print_status(f"This run has no counterexample, so the earlier {out} was removed.")
