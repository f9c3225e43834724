"""The term that a file was exported from, kept in the file's metadata.

A loop over a tree, or padding by lengths, has lost its meaning once it is a graph. So the file says
which term it is. That is believed only if the term exports to this very graph again.
"""

import base64
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.numpy

from glassfold.core.term import Network, check_network
from glassfold.core.values import Fixed
from glassfold.formats.migrations import FORMAT, migrate
from glassfold.formats.sizes import check_size
from glassfold.formats.term_json import Tensors, decode, encode

KEY = "glassfold_term"


def described(net: Network, constants: Mapping[Fixed, str], options: Mapping[str, Any]) -> str:
    """Weights that the graph holds are only named. It has a kernel with its channels second."""
    tensors: Tensors = {}
    term, shared = encode(net, "net", tensors), {}
    for name, array in list(tensors.items()):
        is_kernel = name.endswith(".kernel")
        if own := constants.get(Fixed(np.moveaxis(array, -1, 1) if is_kernel else array)):
            shared[name] = own
            del tensors[name]
    rest = base64.b64encode(safetensors.numpy.save(tensors)).decode()
    document = {"format": FORMAT, "term": term, "shared": shared, "rest": rest, "options": options}
    return json.dumps(document, separators=(",", ":"))


def restored(text: str, constants: Mapping[str, np.ndarray]) -> tuple[Network, dict[str, Any]]:
    """The term, and the options that it was exported with."""
    document = json.loads(text)
    tensors = safetensors.numpy.load(base64.b64decode(document["rest"]))
    for name, own in document["shared"].items():
        array = constants[own]
        tensors[name] = np.moveaxis(array, 1, -1) if name.endswith(".kernel") else array
    net = check_network(decode(migrate(document["term"], document["format"]), tensors))
    check_size(net, "It")
    return net, document["options"]
