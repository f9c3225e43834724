"""Certificates of verdicts on a VNN-LIB property of an ONNX file.

The proof is made on the checker's own reading of the network, so that both speak of the same
ReLUs. As any reading is, that one is compared with onnxruntime.
"""

import hashlib
import json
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
from glassfold_check.onnx_proofs import check_verdict, layers
from glassfold_check.onnx_proofs.operators import MALFORMED, read_network
from glassfold_check.onnx_proofs.vnnlib import read_property
from glassfold_check.reading import FORMAT, KEY, Rejected


@final
class PropertyCertifier:
    """Gathers the evidence for one verdict. It refuses a network that can have no certificate."""

    def __init__(self, network: PathLike) -> None:
        self._network = read_unzipped(network)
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
        if prop.variables.version > 1:  # the checker reads all that is in version 1
            try:
                read_property(text, self.net.inputs, self.net.outputs, self.net.dtype.name)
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
            "steps": np.frombuffer(steps.finish(), np.uint8),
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


def flat_graph_of(net: layers.Network) -> tuple[FlatGraph, Ints]:
    """Return the checker's network as a flat graph, with the place among that graph's sites of each
    input and each unit."""
    builder = GraphBuilder(net.inputs, net.dtype)
    ids: list[Ints] = [builder.inputs]
    for layer in net.layers[1:]:
        ids.append(_add_layer(builder, layer, [ids[source] for source in layer.sources]).ravel())
    graph = replace(builder.graph(ids[-1]), has_exact_ends=False)
    sites = zip([0, *net.units_of], graph.sites.values(), strict=True)
    return graph, np.hstack([site.entries.start + ids[i] - ids[i].min() for i, site in sites])


def _add_layer(builder: GraphBuilder, layer: layers.Layer, xs: list[Ints]) -> Ints:
    match layer:
        case layers.Take():
            return np.concatenate(xs)[layer.places]
        case layers.Add():
            return builder.add(xs)
        case layers.Scale():
            return builder.normalise(xs[0], layer.mean, np.ones(1), layer.weight, layer.shift, 0.0)
        case layers.Dense():
            rows = xs[0].reshape(-1, len(layer.weight))
            return builder.dense(rows, layer.weight.T, layer.bias.reshape(len(rows), -1))
        case layers.Convolution():
            pictures = xs[0].reshape(layer.shape[0], *layer.places, -1)
            kernel, bias = np.moveaxis(layer.weight, -1, 0), layer.bias.reshape(layer.shape)
            return builder.convolve(pictures, kernel, bias, layer.strides, layer.pads, 1)
    return builder.activate(xs[0], "relu")
