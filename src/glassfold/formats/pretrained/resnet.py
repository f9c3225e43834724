"""Imports ResNet (He et al., 2016), as transformers and as timm save it."""

import itertools
import re

from glassfold.core.composition import identity, in_series, named
from glassfold.core.term import Architecture, Term
from glassfold.core.types import Array
from glassfold.core.wiring import Wire, graph
from glassfold.formats.pretrained.checkpoint import Checkpoint
from glassfold.formats.pretrained.parts import Pretrained, get_activation
from glassfold.formats.pretrained.weights import Weights
from glassfold.layers.activations import relu
from glassfold.layers.convolution import max_pool
from glassfold.layers.shapes import reduce

# Any letter after the depth names a change that the weights do not show.
TIMM_RESNET = re.compile(r"(tv_)?(resnet\d+|wide_resnet\d+_2|resnext\d+_\d+x\d+d)")
_average = named("pooling", reduce("mean", axis=0) >> reduce("mean", axis=0))


def _block(steps: list[Term], shortcut: Term, activation: Term) -> Architecture:
    """Return a residual block. `activation` follows the sum, and the branch has ReLUs inside."""
    branch = in_series(*[layer for step in steps for layer in (relu, step)][1:])

    def residual(x: Wire) -> Wire:
        return activation(shortcut(x) + branch(x))

    return graph(residual)


def _strides(steps: int, stride: int, is_early: bool = False) -> list[int]:
    """Return the stride of each of a residual block's `steps` convolutions.

    The first gets `stride`, but in a bottleneck block the middle one does, unless `is_early`.
    """
    return [stride if i == (steps == 3 and not is_early) else 1 for i in range(steps)]


def _encoder(stem: Term, activation: Term, blocks: list[Architecture]) -> Architecture:
    start = named("stem", in_series(stem, activation, max_pool(3, stride=2, padding=1)))
    return named("encoder", in_series(start, *blocks))


def resnet(checkpoint: Checkpoint, weights: Weights, dom: Array) -> Pretrained:
    config, encoder_weights = checkpoint.config, weights.within("resnet")
    activation = get_activation(checkpoint, config.get("hidden_act", "relu"))
    count = 3 if config.get("layer_type", "bottleneck") == "bottleneck" else 2

    def step(part: Weights, stride: int) -> Term:
        return part.conv("convolution", stride) >> part.batch_norm("normalization")

    blocks = []
    for stage, depth in enumerate(config["depths"]):
        for i in range(depth):
            layer = encoder_weights / "encoder.stages" / stage / "layers" / i
            stride = 2 if not i and (stage or config.get("downsample_in_first_stage")) else 1
            strides = _strides(count, stride, config.get("downsample_in_bottleneck", False))
            steps = [step(layer / "layer" / n, each) for n, each in enumerate(strides)]
            shortcut = step(layer / "shortcut", stride) if "shortcut" in layer else identity()
            blocks.append(_block(steps, shortcut, activation))
    encoder = _encoder(step(encoder_weights / "embedder.embedder", 2), activation, blocks)
    head = _average >> weights.dense("classifier.1") if "classifier" in weights else None
    weights.check_all_read()
    return Pretrained(checkpoint, encoder.init(dom), _average, head)


def timm_resnet(checkpoint: Checkpoint, weights: Weights, dom: Array) -> Pretrained:
    def step(part: Weights, conv: object, norm: object, stride: int) -> Term:
        return part.conv(str(conv), stride) >> part.batch_norm(str(norm))

    blocks = []
    for stage in range(1, 5):
        for i in itertools.takewhile(lambda i, at=stage: f"layer{at}.{i}" in weights, range(999)):  # type: ignore[misc]
            layer, stride = weights / f"layer{stage}" / i, 2 if stage > 1 and not i else 1
            strides = enumerate(_strides(2 + ("conv3" in layer), stride), 1)
            steps = [step(layer, f"conv{n}", f"bn{n}", each) for n, each in strides]
            has_downsample = "downsample" in layer
            shortcut = step(layer / "downsample", 0, 1, stride) if has_downsample else identity()
            blocks.append(_block(steps, shortcut, relu))
    encoder = _encoder(step(weights, "conv1", "bn1", 2), relu, blocks)
    head = _average >> weights.dense("fc") if "fc" in weights else None
    weights.check_all_read()
    return Pretrained(checkpoint, encoder.init(dom), _average, head)
