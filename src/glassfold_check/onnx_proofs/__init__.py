"""Checks a verdict on a VNN-LIB property of a piecewise-linear ONNX network.

The certificate holds the property's own text, which is read here. A proof lists goals of its own,
so each unsafe case of the property is first matched with a goal that rules it out.
"""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from glassfold_check.onnx_proofs.counterexamples import check_counterexample
from glassfold_check.onnx_proofs.goals import Goals, require_ruled_out
from glassfold_check.onnx_proofs.network import Network
from glassfold_check.onnx_proofs.operators import read_network
from glassfold_check.onnx_proofs.replay import replay_steps
from glassfold_check.onnx_proofs.unsafe import Ends, Unsafe, unsafe_cases
from glassfold_check.onnx_proofs.vnnlib import read_property
from glassfold_check.onnx_proofs.wording import described
from glassfold_check.reading import Arrays, Rejected, require


def _parsed(model: bytes) -> Any:
    try:
        import onnx
    except ImportError:
        raise Rejected("to read an ONNX file, the checker needs: pip install onnx") from None
    try:
        return onnx.load_from_string(model)
    except Exception:  # protobuf's errors have no class in common
        raise Rejected("the model is not an ONNX file") from None


def _check_proofs(
    net: Network, shared: Ends, cases: list[Unsafe], proofs: list[Any], arrays: Arrays
) -> str:
    each = [Goals(net, arrays, i, proof["allows_ties"] is True) for i, proof in enumerate(proofs)]
    require_ruled_out(net, shared, cases, each)
    closed = sum(replay_steps(net, x, arrays[f"{i}.steps"].tobytes()) for i, x in enumerate(each))
    return (
        "Proved (unsat): no run is unsafe. That holds in exact arithmetic, and for "
        f"every run in {net.dtype.name}, in any order of its sums. Parts closed: {closed:,}."
    )


def check_verdict(net: Network, header: Mapping[str, Any], arrays: Arrays) -> str:
    text = arrays["property"].tobytes()
    with np.errstate(all="ignore"):
        prop = read_property(text, net)
        shared, cases = unsafe_cases(prop, net.inputs)
        if header["verdict"] == "refuted":
            verdict = check_counterexample(net, prop.names, shared, cases, arrays["counterexample"])
        else:
            require(header["verdict"] == "proved", "the certificate has no verdict")
            verdict = _check_proofs(net, shared, cases, header["proofs"], arrays)
    return (
        f"Property: the VNN-LIB file with the SHA-256 {hashlib.sha256(text).hexdigest()}.\n"
        f"It calls a run unsafe if it meets {described(prop, net.inputs)}\n{verdict}"
    )


def check_onnx(model: bytes, header: Mapping[str, Any], arrays: Arrays) -> str:
    """Return the statement that a certificate proves of an ONNX file, or raise `Rejected`."""
    checksum = hashlib.sha256(model).hexdigest()
    require(header["model"] == checksum, "the certificate is about another network")
    statement = check_verdict(read_network(_parsed(model)), header, arrays)
    return f"Network: the ONNX file with the SHA-256 {checksum}.\n{statement}"
