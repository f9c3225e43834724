"""DeepLIFT's scores of a transformer's layers, heads or neurons.

A part's score is its change from the baseline's run, times the multiplier from there to the output.
Every path from the input to the output goes either through a branch or past it. So the parts of one
branch, with what skips it, are a cut, and their scores add up to the change in the output.
"""

from dataclasses import dataclass
from typing import NamedTuple, final

import numpy as np

from glassfold.attribution.blocks import Block, Site, blocks
from glassfold.attribution.places import layer_name
from glassfold.core.term import Network
from glassfold.errors import GlassfoldError
from glassfold.ndarrays import Floats
from glassfold.patching.comparisons import Comparison

BRANCHES = {"layers": ("attention", "mlp"), "heads": ("attention",), "neurons": ("mlp",)}
STREAM = "stream"


class Branch(NamedTuple):
    """The parts of one layer's attention or MLP, which share out the entries at a site equally."""

    layer: int
    name: str
    site: Site
    skip: Site
    parts: list[str]


@final
@dataclass(frozen=True)
class Parts:
    """All of a network's layers, heads or neurons."""

    kind: str
    blocks: list[Block]
    branches: list[Branch]

    @staticmethod
    def of(net: Network, kind: str) -> "Parts":
        names, layers = BRANCHES[kind], blocks(net)
        if not layers:
            raise GlassfoldError(
                "--inside scores the layers, heads or neurons of a transformer, and no transformer "
                "was found in this model. To see inside any network, draw it with `glassfold show "
                "--data --row`, or use gf.inspect."
            )
        paths = {block.visit.path for block in layers}
        if len(paths) < len(layers) or any(block.visit.schemes for block in layers):
            raise GlassfoldError(
                "--inside needs each layer to run once for a row, and this model's run several "
                "times. For the similarity of two texts, import the model with one --text, and "
                "give the other text as --similar-to."
            )

        def branch(layer: int, block: Block, name: str) -> Branch:
            site, parts = block.summands[name], [layer_name(layer, name)]
            if kind != "layers":
                is_heads = kind == "heads"
                site = block.heads if is_heads else block.neurons
                count = block.head_count if is_heads else block.neuron_count
                parts = [layer_name(layer, kind[:-1], number) for number in range(count)]
            return Branch(layer, name, site, block.summands[f"{name}_skip"], parts)

        return Parts(kind, layers, [branch(*each, n) for each in enumerate(layers) for n in names])

    @property
    def names(self) -> list[str]:
        return [part for branch in self.branches for part in branch.parts]

    @property
    def streams(self) -> list[Site]:
        """The residual stream before the first layer, and after each."""
        return [self.blocks[0].entry, *(block.stream for block in self.blocks)]

    @property
    def keys(self) -> list[str]:
        """What a pass must record, to score these parts."""
        sums = (site for block in self.blocks for site in block.summands.values())
        sites = *self.streams, *sums, *(branch.site for branch in self.branches)
        return [*dict.fromkeys(site.key for site in sites)]

    def scores(self, comparison: Comparison) -> Floats:
        """Return each part's score, summed over the runs."""
        each = (
            _relevance(comparison, branch.site).sum((0, 1)).reshape(len(branch.parts), -1).sum(1)
            for branch in self.branches
        )
        return np.concatenate([*each])

    def skips(self, comparison: Comparison) -> Floats:
        """Return the score of what skips each branch, summed over the runs."""
        return np.array([_relevance(comparison, branch.skip).sum() for branch in self.branches])

    def by_position(self, comparison: Comparison) -> dict[str, Floats]:
        """Return the scores of the stream, attention and MLPs, as runs × layers × positions."""
        sites = {STREAM: self.streams}
        sites |= {n: [block.summands[n] for block in self.blocks] for n in BRANCHES["layers"]}
        return {
            name: np.stack([_relevance(comparison, site).sum(2) for site in each], axis=1)
            for name, each in sites.items()
        }


def values_at(comparison: Comparison, site: Site) -> list[Floats]:
    """Return a site's baseline value, input value and multiplier, as runs × positions × entries."""
    recorded = (each.values for each in comparison.taps[site.key])
    return [np.asarray(each if site.lane is None else each[site.lane]) for each in recorded]


def _relevance(comparison: Comparison, site: Site) -> Floats:
    baseline, point, multiplier = values_at(comparison, site)
    return comparison.weights[:, None, None] * (multiplier * (point - baseline))
