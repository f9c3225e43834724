"""Says what a model predicts, in terms of the values of a graph."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from glassfold_check.kernel.curves import CURVES, sigmoid
from glassfold_check.kernel.graph import Graph
from glassfold_check.kernel.intervals import EXACT, Box, Floats, Ints, hull
from glassfold_check.kernel.nodes import Max
from glassfold_check.kernel.tightening import tighten
from glassfold_check.kernel.trees import start
from glassfold_check.reading import ModelFile, number, require, require_known
from glassfold_check.tables.columns import Region, input_type
from glassfold_check.tables.combinations import combination, greatest
from glassfold_check.tables.first_layers import FirstLayers
from glassfold_check.tables.forests import Leaves, leaves_of
from glassfold_check.tables.runs import Run
from glassfold_check.tables.terms import Forest, Net, Translation, input_of

_AT_ONCE, _LARGEST_END = 2**19, 1e38
_CLASSES = {"is", "name", "labels", "typed", "positive", "threshold", "costs", "favourable"}
_QUANTITY = {"is", "name", "origin", "mean", "scale"}


def logit(p: Floats | float) -> Floats:
    p = np.clip(p, 0, 1)
    return np.log(p) - np.log1p(-p)


class Target:
    """What a model predicts. Its *score* is the quantity less `origin`, or a class's log-odds."""

    def __init__(self, given: Any) -> None:
        require_known(given, _CLASSES if given["is"] == "classes" else _QUANTITY)
        self.name, self.labels = given["name"], given.get("labels", [])
        is_plain = len(set(self.labels)) == len(self.labels) >= 2 * (given["is"] == "classes")
        require(is_plain, "the model does not have two or more different classes")
        self.shown = [*map(str, given.get("typed") or self.labels)]  # as `predict` gives them
        self.origin = number(given.get("origin", 0))
        self.scale = 1.0 if self.labels else number(given["scale"], 0)
        self.threshold, positive = given.get("threshold"), given.get("positive")
        self.positive = 1 if positive is None and len(self.labels) == 2 else positive

    def label(self, name: str | None) -> int:
        """Return the number of a class. A quantity has one output, with no name."""
        require(name in (self.labels or [None]), f"the model has no output {name!r:.40}")
        return self.labels.index(name) if self.labels else 0

    def predictions(self, scores: Box) -> Box:
        """Bound the probabilities of some scores. A quantity is left without its origin."""
        return scores.mapped(sigmoid).widened(1e-14) if self.labels else scores

    def scores(self, predictions: Floats | float) -> Box:
        """Bound the scores at which `predict`, in float64, passes these predictions."""
        if not self.labels:
            return Box(np.asarray(predictions), np.asarray(predictions))
        share = (len(self.labels) + 6) * 2.0**-53  # the rounding of its softmax
        ends = Box(*(logit(np.multiply(predictions, 1 + way * share)) for way in (-1, 1)))
        return ends.widened(2.0**-50 * (1 + np.minimum(ends.size, 1e3)))

    def limit(self, end: float | None, outward: int) -> Box | None:
        """Bound the score at which a prediction, as `predict` prints it, passes one end of a range.
        It prints the shortest decimal for the nearest float32. Return None if none passes it."""
        if end is None or (self.labels and outward * (number(end) - (outward > 0)) >= 0):
            return None
        if abs(offset := number(end) - self.origin) > _LARGEST_END:
            return Box(*np.sort(np.copysign([_LARGEST_END / 2, np.inf], offset)))
        near, beyond = np.float32(offset), np.float32(outward * np.inf)
        if outward * (float(str(near)) + self.origin - end) > 0:
            near = np.nextafter(near, -beyond)
        edge = (float(near) + float(np.nextafter(near, beyond))) / 2
        if not self.origin:
            return self.scores(edge)
        # To add the origin rounds again, so a prediction a little further out may print as the end.
        further = abs(np.spacing(near)) + 2 * np.spacing(abs(float(end)))
        return hull(*np.array([edge, edge + outward * further]))


class Models:
    """One or two models, on the inputs of a region. The methods give ids of `net`."""

    def __init__(self, files: Sequence[ModelFile], region: Region, is_exact: bool) -> None:
        self.net = Net(region.domain, EXACT)
        self._file_bytes = sum(len(file.content) for file in files)
        self.targets = [Target(f.task["target"]) for f in files]
        require(len({tuple(each.labels) for each in self.targets}) == 1, "the classes differ")
        for file in files:  # or the network's wires would be numbered in another way here
            is_fit = input_of(file.term) == input_type(file.task["columns"])
            require(is_fit, "the network does not fit the model's columns")
        self._translations = [Translation(self.net, file, is_exact) for file in files]
        self.outputs, self.histories = list[Ints](), list[list[Ints]]()
        for translation, inputs in zip(self._translations, region.inputs, strict=True):
            self.histories.append([])
            self.net.history = self.histories[-1]
            self.outputs.append(translation.outputs(*inputs))
            count = max(1, len(self.targets[0].labels))
            require(self.outputs[-1].shape == (count,), "the network has the wrong outputs")

    def leads(self, pairs: Sequence[tuple[int, int]], model: int = 0, decides: bool = True) -> Ints:
        """For each pair of classes, the first's logit less the second's. If it `decides`, the
        threshold is added first, so that the decision is the first class that no other leads."""
        self.net.history = self.histories[model]
        target = self.targets[model]
        logits = self.outputs[model]
        if decides and target.threshold is not None:
            shift = np.float32(-math.log(target.threshold / (1 - target.threshold)))
            shifts = float(shift) * (np.arange(len(logits)) == target.positive)
            logits = self._translations[model].rescale(logits, 1.0, shifts)
        own, rivals = np.transpose(pairs)
        return combination(self.net, (1, logits[own]), (-1, logits[rivals]))

    def scores(self, labels: Sequence[int], model: int = 0) -> Ints:
        """The scores of some outputs. A quantity is measured from the first model's origin."""
        self.net.history, outputs = self.histories[model], self.outputs[model]
        if len(outputs) == 1:
            shift = self.targets[model].origin - self.targets[0].origin
            return combination(self.net, (1, outputs), bias=shift)
        others = np.transpose([np.delete(outputs, label) for label in labels])
        rest = greatest(self.net, [*others], Max((), EXACT, CURVES["softplus"]))
        return combination(self.net, (1, outputs[[*labels]]), (-1, rest))

    @property
    def counterparts(self) -> Ints:
        """For each value of the first model, the one that the second made at the same point."""
        counterparts = np.arange(len(self.net))
        for ours, theirs in zip(*self.histories, strict=False):
            if len(ours) == len(theirs):
                counterparts[ours] = theirs
        return counterparts

    @cached_property
    def forests(self) -> dict[int, Leaves]:
        nodes = enumerate(self.net.nodes)
        return {i: leaves_of(self.net, i) for i, node in nodes if isinstance(node, Forest)}

    @cached_property
    def first_layers(self) -> FirstLayers:
        return FirstLayers(self.net, np.concatenate(self.outputs), self._file_bytes)

    def run(self, ids: Ints) -> Run:
        """Return a graph with one run, as far as these values."""
        first_layers = self.first_layers.reaching(ids)
        return Run(Graph(first_layers.domain, EXACT), first_layers, self.forests, {})


def enclose(run: Run, ids: Ints, points: Floats, is_tight: bool = True) -> Box:
    """Bound some values of a network at each of some inputs, however it rounds."""
    ids, found = run(ids), list[Box]()
    width = max(1, _AT_ONCE // len(run.graph))
    for some in np.split(points, range(width, len(points), width)):
        parts = start(run.graph, Box(some, some), np.arange(len(some)))
        require(parts.forward().all(), "an input has no prediction")
        if is_tight:
            tighten(parts, ids, np.ones((len(some), len(ids)), bool))
        found.append(parts.box[:, ids])
    return Box(np.vstack([box.lower for box in found]), np.vstack([box.upper for box in found]))
