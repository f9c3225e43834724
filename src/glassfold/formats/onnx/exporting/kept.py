"""Stores the exported network in the ONNX file's metadata, so that it can be imported exactly.

A loop over a tree, or padding by lengths, cannot be recognised again once it is a graph. The stored
network is trusted only if it exports to this very graph again.
"""

import base64
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.numpy

from glassfold.core.term import Network, check_network
from glassfold.core.values import Fixed
from glassfold.formats.container import Tensors
from glassfold.formats.migrations import FORMAT, migrate
from glassfold.formats.sizes import check_size
from glassfold.formats.term_json import decode, encode

KEY = "glassfold_term"


def store(net: Network, constants: Mapping[Fixed, str], options: Mapping[str, Any]) -> str:
    """Return the network and its export options as JSON, for the ONNX file's metadata.

    Weights that the ONNX graph already holds are stored by name only. In the graph, a convolution
    kernel has its channels on the second axis.
    """
    tensors: Tensors = {}
    term, shared = encode(net, "net", tensors), {}
    for name, array in list(tensors.items()):
        is_kernel = name.endswith(".kernel")
        if constant := constants.get(Fixed(np.moveaxis(array, -1, 1) if is_kernel else array)):
            shared[name] = constant
            del tensors[name]
    rest = base64.b64encode(safetensors.numpy.save(tensors)).decode()
    document = {"format": FORMAT, "term": term, "shared": shared, "rest": rest, "options": options}
    return json.dumps(document, separators=(",", ":"))


def restore(text: str, constants: Mapping[str, np.ndarray]) -> tuple[Network, dict[str, Any]]:
    """Return the network in this JSON, and the options that it was exported with."""
    document = json.loads(text)
    tensors = safetensors.numpy.load(base64.b64decode(document["rest"]))
    for name, constant in document["shared"].items():
        array = constants[constant]
        tensors[name] = np.moveaxis(array, 1, -1) if name.endswith(".kernel") else array
    net = check_network(decode(migrate(document["term"], document["format"]), tensors))
    check_size(net, "It")
    return net, document["options"]
