"""Every public name. The package imports this on first use, so that `--help` needs no JAX."""

from glassfold.attribution.checks import check_explanations
from glassfold.attribution.explain import explain
from glassfold.attribution.inside import inspect
from glassfold.core.composition import frozen, identity, named
from glassfold.core.losses import Loss, cross_entropy, squared_error
from glassfold.core.recursion import ana, cata
from glassfold.core.semantics.erosion import pull_erosion
from glassfold.core.term import Architecture, Network
from glassfold.core.types import Array, Seq, Token, Tree
from glassfold.core.values import Padded, TreeValue, tree
from glassfold.core.wiring import graph
from glassfold.data.conventions import reading
from glassfold.decoding.decode import decode
from glassfold.decoding.dist import Dist
from glassfold.decoding.parts import alignment, log_probability
from glassfold.drawing.diagram import draw
from glassfold.errors import GlassfoldError, GlassfoldWarning
from glassfold.formats.estimators import from_sklearn
from glassfold.formats.forests import from_forest
from glassfold.formats.model_file import load, save
from glassfold.formats.onnx import from_onnx, to_onnx
from glassfold.formats.pytorch import from_torch
from glassfold.formats.upgrading import upgrade_pickle
from glassfold.layers.activations import activation, relu, sigmoid, softmax, tanh
from glassfold.layers.attention import attention, dot_attention, maxout
from glassfold.layers.convolution import (
    avg_pool,
    conv,
    depthwise_conv,
    lenet5,
    max_pool,
    separable_conv,
    windows,
)
from glassfold.layers.dense import batch_norm, dense, dropout, embedding, layer, residual
from glassfold.layers.encoder_decoder import bahdanau, encoder_decoder
from glassfold.layers.recurrent import gru, lstm, recursive, rnn, tree_lstm
from glassfold.layers.schemes import bidirectional, fold, map_accum, root, scan, tree_fold, unfold
from glassfold.layers.schemes import map_ as map
from glassfold.layers.shapes import as_sequence, concat, flatten, one_hot, reduce, reshape
from glassfold.layers.shapes import zip_ as zip
from glassfold.layers.transformer import layer_norm, self_attention, transformer
from glassfold.model.importing.sources import import_model
from glassfold.model.model import Model
from glassfold.model.train import train
from glassfold.patching.patch import patch
from glassfold.training.backprop import Learner, backprop, feed, layer_gradient
from glassfold.training.fit import fit
from glassfold.training.mode import training_mode, with_statistics
from glassfold.verification.bounds import bounds
from glassfold.verification.claims import in_range, keeps_class, satisfies
from glassfold.verification.inputs import around, box, union
from glassfold.verification.refinement import refines
from glassfold.verification.relations import decreasing, ignores, increasing
from glassfold.verification.verify import Verifier, verify

__all__ = [
    "Architecture", "Array", "Dist", "GlassfoldError", "GlassfoldWarning", "Learner", "Loss",
    "Model", "Network", "Padded", "Seq", "Token", "Tree", "TreeValue", "Verifier", "activation",
    "alignment", "ana", "around", "as_sequence", "attention", "avg_pool", "backprop", "bahdanau",
    "batch_norm", "bidirectional", "bounds", "box", "cata", "check_explanations", "concat", "conv",
    "cross_entropy", "decode", "decreasing", "dense", "depthwise_conv", "dot_attention", "draw",
    "dropout", "embedding", "encoder_decoder", "explain", "feed", "fit", "flatten", "fold",
    "from_forest", "from_onnx", "from_sklearn", "from_torch", "frozen", "graph", "gru", "identity",
    "ignores", "import_model", "in_range", "increasing", "inspect", "keeps_class", "layer",
    "layer_gradient", "layer_norm", "lenet5", "load", "log_probability", "lstm", "map", "map_accum",
    "max_pool", "maxout", "named", "one_hot", "patch", "pull_erosion", "reading", "recursive",
    "reduce",
    "refines", "relu", "reshape", "residual", "rnn", "root", "satisfies", "save", "scan",
    "self_attention", "separable_conv", "sigmoid", "softmax", "squared_error", "tanh", "to_onnx",
    "train", "training_mode", "transformer", "tree", "tree_fold", "tree_lstm", "unfold", "union",
    "upgrade_pickle", "verify", "windows", "with_statistics", "zip",
]  # fmt: skip
