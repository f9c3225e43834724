"""Keeps the pickles of release 0.1.0 loading, wherever the code that they name has gone.

They name modules by their paths of the time. Importing such a path always works, and a name that
is no longer there is looked for in today's modules. Nothing here changes when code moves.
"""

import functools
import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

# A network names the classes of its nodes and types. An architecture names the rest.
_MENTIONED = {
    "core": "",
    "core.combinators": "Chain Graph Map Named Parallel Scan TreeFold Unfold chain split_context "
    "with_context",
    "core.primitives": "",
    "core.primitives.affine": "Add Dropout OneHot Rescale Sum Tokens Zeros",
    "core.primitives.base": "axis_of",
    "core.primitives.nonlinear": "Custom Max Pointwise Product Softmax",
    "core.primitives.routing": "AsArray AsSeq Broadcast Concat Reshape Root Take Zip",
    "core.primitives.weighted": "BatchNorm Conv Dense Embedding token_count vector_size",
    "core.primitives.windows": "Patches Sliding Windows",
    "core.term": "Architecture Network Site place",
    "core.types": "Array Mismatch Seq Token Tree atoms expect_array expect_seq",
    "core.values": "Fixed",
    "core.wiring": "graph trace",
    "errors": "GlassfoldError whole_number",
    "layers": "",
    "layers.activations": "activated activation softmax",
    "layers.attention": "attention dot_attention maxout",
    "layers.cells": "gru lstm recursive rnn tree_lstm",
    "layers.convolution": "_over_time _sliding avg_pool conv depthwise_conv lenet5 max_pool "
    "separable_conv windows",
    "layers.dense": "_full_mask _linear batch_norm dense dropout embedding layer residual",
    "layers.encoder_decoder": "bahdanau encoder_decoder features_of",
    "layers.schemes": "_container _shown _zeros bidirectional fold map_ map_accum scan tree_fold "
    "unfold",
    "layers.shapes": "as_sequence concatenation flatten one_hot reduce reshape",
}
MENTIONED = {f"glassfold.{module}": names.split() for module, names in _MENTIONED.items()}


def _moved(module: str, name: str) -> object:
    if name not in MENTIONED[module]:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return importlib.import_module("glassfold")._find(name, module)


class OldModules:
    """An import hook. It loads today's module of that path, or else an empty one."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in MENTIONED:
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, OldModules))
        specs = (finder.find_spec(name, path, target) for finder in others)
        spec = next(filter(None, specs), None) or ModuleSpec(name, None, is_package=True)
        spec.loader_state, spec.loader = spec.loader, self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        spec = module.__spec__
        assert spec is not None
        vars(module)["__getattr__"] = functools.partial(_moved, spec.name)
        module.__loader__ = spec.loader = spec.loader_state
        if spec.loader is not None:
            spec.loader.exec_module(module)
