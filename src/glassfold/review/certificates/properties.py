"""Certificates of verdicts on a VNN-LIB property of an ONNX file.

The proof is made on the checker's own reading of the network, so that both speak of the same
ReLUs. As any reading is, that one is compared with onnxruntime.
"""

import hashlib
import json
import re
from dataclasses import replace
from typing import Any, final

import numpy as np
import safetensors.numpy

from glassfold.files import PathLike, read_unzipped
from glassfold.flat_graph.builder import GraphBuilder
from glassfold.flat_graph.graph import FlatGraph
from glassfold.formats.onnx.messages import protos
from glassfold.formats.vnnlib import Property
from glassfold.formats.vnnlib.unsafe import Unsafe
from glassfold.ndarrays import Floats, Ints
from glassfold.review.certificates.status import Status, refusal, write_certificate
from glassfold.verification.region import Region
from glassfold.verification.result import UNKNOWN
from glassfold.verification.solver.recording import Recorder
from glassfold_check.kernel.graph import Node
from glassfold_check.onnx_proofs import check_verdict, network
from glassfold_check.onnx_proofs.operators import MALFORMED, read_network
from glassfold_check.onnx_proofs.replay import MOST_GROWTH, SMALL_STREAM
from glassfold_check.onnx_proofs.unsafe import unsafe_cases
from glassfold_check.onnx_proofs.vnnlib import read_property
from glassfold_check.reading import FORMAT, KEY, Rejected

_UNUSUAL = re.compile(rb'["|\0]|check-sat|get-model|exit')


@final
class PropertyCertifier:
    """Gathers the evidence for one verdict. It refuses a network that can have no certificate."""

    def __init__(self, path: PathLike) -> None:
        self._network = read_unzipped(path)
        try:
            self.net = read_network(protos.ModelProto.FromString(self._network))
        except Rejected as error:
            raise refusal(str(error)) from None
        except MALFORMED:
            raise refusal("the checker cannot read the network") from None
        self.graph, self._positions = flat_graph_of(self.net)
        self._proofs: list[dict[str, Any]] = []
        self._arrays: dict[str, np.ndarray] = {}

    def take_property(self, text: bytes, prop: Property) -> None:
        """Keep the property's text, and refuse a property that has no certificates."""
        self._arrays["property"] = np.frombuffer(text, np.uint8)
        # To read it again takes as long as a quick proof, so that is skipped where it cannot fail.
        is_usual = len(text) < 2**20 and text.count(b"or") < 8 and not _UNUSUAL.search(text)
        if prop.variables.version > 1 or not is_usual:
            try:
                unsafe_cases(read_property(text, self.net), self.net.inputs)
            except Rejected as error:
                raise refusal(str(error)) from None

    def recorder(self, group: list[Unsafe]) -> Recorder:
        return Recorder(self.graph, self._positions, len(group), len(group[0].constants))

    def add_proof(
        self, group: list[Unsafe], boxes: Region, is_strict: bool, steps: Recorder
    ) -> None:
        arrays = {
            "boxes": np.array([boxes.outer.lower, boxes.outer.upper], float),
            "coefficients": group[0].coefficients,
            "constants": np.array([unsafe.constants for unsafe in group]),
            "steps": np.frombuffer(_padded(steps.finish(), steps.written), np.uint8),
        }
        self._arrays |= {f"{len(self._proofs)}.{name}": array for name, array in arrays.items()}
        self._proofs.append({"allows_ties": not is_strict})

    def write(self, path: PathLike, verdict: str, counterexample: Floats | None) -> Status:
        """Write the certificate of a counterexample, or else of the proofs that were added."""
        if verdict == UNKNOWN:
            return write_certificate(path, None, ["there is no verdict"])
        checksum = hashlib.sha256(self._network).hexdigest()
        header: dict[str, Any] = {"format": FORMAT, "kind": "vnnlib", "model": checksum}
        header, arrays = header | {"verdict": verdict, "proofs": self._proofs}, self._arrays
        if counterexample is not None:
            arrays = {"property": arrays["property"], "counterexample": counterexample.copy()}
            header["proofs"] = []
            try:  # the verifier may have confirmed it by one run alone
                check_verdict(self.net, header, arrays)
            except Rejected:
                return write_certificate(path, None, ["rounding decides the counterexample"])
        return write_certificate(path, safetensors.numpy.save(arrays, {KEY: json.dumps(header)}))


def _padded(zipped: bytes, unzipped: int) -> bytes:
    """Add zeros after a stream that unzips to more than the checker allows for its size."""
    return zipped.ljust((unzipped - SMALL_STREAM) // MOST_GROWTH + 1, b"\0")


def flat_graph_of(net: network.Network) -> tuple[FlatGraph, Ints]:
    """Return the checker's network as a flat graph, with the place among that graph's sites of each
    input and each unit."""
    builder, ids = GraphBuilder(net.inputs, net.dtype), np.arange(len(net.graph))
    for i, node in enumerate(net.graph.nodes[1:], 1):
        ids[net.graph.span(i)] = _add_node(builder, node, ids[node.operands[0]]).ravel()
    graph = replace(builder.graph(ids[net.output_ids]), has_exact_ends=False)
    layers = [builder.inputs, *(ids[net.graph.span(i)] for i in net.units_of)]
    sites = zip(layers, graph.sites.values(), strict=True)
    return graph, np.hstack([site.entries.start + own - own.min() for own, site in sites])


def _add_node(builder: GraphBuilder, node: Node, x: Ints) -> Ints:
    match node:
        case network.Add():
            return builder.add([x[::2], x[1::2]])
        case network.Scale():
            return builder.normalise(x, node.mean, np.ones(1), node.weight.ravel(), node.shift, 0.0)
        case network.Dense():
            rows = x.reshape(-1, node.weight.shape[2])
            return builder.dense(rows, node.weight[0], node.bias.reshape(len(rows), -1))
        case network.Convolution():
            pictures = x.reshape(node.shape[0], *node.places, -1)
            kernel, bias = np.moveaxis(node.weight, -1, 0), node.bias.reshape(node.shape)
            return builder.convolve(pictures, kernel, bias, node.strides, node.pads, 1)
    return builder.activate(x, "relu")
