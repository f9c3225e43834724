"""Activation patching (Vig et al., 2020; Meng et al., 2022) of many parts, in few runs.

Each patch is a row of a batch, so one compiled layer serves them all. A batch starts from the
stored stream at its first patched layer, and a language model reads the positions that both prompts
share from its cache of keys and values.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, final

import numpy as np

from glassfold.attribution.blends import blend_rule
from glassfold.attribution.stagewise import trail_of
from glassfold.core.precision import computing_in
from glassfold.core.primitives.families import Rows
from glassfold.core.semantics.compiling import Flat, program
from glassfold.core.semantics.walk import Scope, walk
from glassfold.core.semantics.xla_options import for_short_work
from glassfold.core.values import Padded, Value
from glassfold.decoding.cache import LooksAhead, Memory, Stage
from glassfold.deferred import jax
from glassfold.ndarrays import Floats, Ints
from glassfold.patching.comparisons import Comparison
from glassfold.patching.parts import Parts, values_at
from glassfold.patching.rewriting import with_patch_inputs

_POSITIONS_AT_ONCE = 256  # enough for a product of matrices to reach nearly its full speed
_LEAST_SKIPPED = 512  # positions over all patches, which repay compiling the cache


class _Patches(NamedTuple):
    """For each row of a batch: the part that is patched, in which run, and from which side."""

    branch: Ints
    part: Ints  # its number in the branch
    run: Ints
    side: Ints  # 1 to patch the input's run with the baseline's value, and 0 for the reverse


def patching_effects(comparison: Comparison, parts: Parts, chosen: Sequence[int]) -> Floats:
    """Return the effect of patching each chosen part, summed over the runs.

    That is the mean of what the input's run loses with the baseline's value there, and of what the
    baseline's run gains with the input's.
    """
    where = [
        (b, number) for b, each in enumerate(parts.branches) for number in range(len(each.parts))
    ]
    grid = np.meshgrid(
        np.argsort(chosen), np.flatnonzero(comparison.weights), [0, 1], indexing="ij"
    )
    which, run, side = (each.ravel() for each in grid)
    branch, number = np.array([where[part] for part in chosen])[which].T
    patches = _Patches(branch, number, run, side)
    with computing_in(comparison.dtype):
        values = _Sweep(comparison, parts, len(run)).values(patches)
    changes = np.where(
        side, comparison.output[run] - values, values - comparison.baseline_output[run]
    )
    return np.bincount(which, comparison.weights[run] * changes / 2).astype(float)


@final
class _Sweep:
    """A network's stages, rewritten to take their patches as inputs."""

    def __init__(self, comparison: Comparison, parts: Parts, count: int) -> None:
        self._comparison, self._branches = comparison, parts.branches
        self._within, nets = list[list[int]](), []
        for path, stage in comparison.stages:
            trail, sites = trail_of(path), {}
            for number, (_, _, site, *_) in enumerate(parts.branches):
                if site.visit.trail.startswith(trail + "/"):
                    visit = site.visit._replace(trail=site.visit.trail.removeprefix(trail))
                    sites[number] = site._replace(visit=visit)
            self._within.append([*sites])
            nets.append(with_patch_inputs(stage, [*sites.values()]))
        self._cached: list[Stage] = []
        if comparison.shared * count >= _LEAST_SKIPPED:
            with suppress(LooksAhead):
                self._cached = [*map(Stage, nets)]
        self._nets = [] if self._cached else [*map(Flat.of, nets)]
        self._skipped = comparison.shared if self._cached else 0
        self._length = values_at(comparison, parts.branches[0].site)[0].shape[1]
        self._memories: dict[int, Memory] = {}

    def values(self, patches: _Patches) -> Floats:
        """Return the output under each patch. Those of earlier layers must come first."""
        count, most = len(patches.run), max(1, _POSITIONS_AT_ONCE // (self._length - self._skipped))
        size = math.ceil(count / math.ceil(count / most))
        batches = (np.arange(first, first + size) for first in range(0, count, size))
        some = (_Patches(*(a.take(rows, mode="clip") for a in patches)) for rows in batches)
        return np.concatenate([*map(self._run, some)])[:count]

    def _run(self, patches: _Patches) -> Floats:
        comparison, span = self._comparison, slice(self._skipped, None)
        first = next(n for n, within in enumerate(self._within) if patches.branch[0] in within)
        x = self._input(first, patches, span)
        for number in range(first, len(self._within)):
            given = self._with_patches(number, x, patches, span)
            if self._cached:
                memory = jax.tree.map(lambda a: a[patches.run], self._memory(number))
                read = np.full(len(patches.run), self._skipped, np.int32)
                x = self._cached[number].advance(given, memory, read, comparison.dtype)[0]
            else:
                x = _forward(self._nets[number], given, Rows(len(patches.run), comparison.dtype))
        return comparison.finish(x, patches.run, self._skipped)

    def _input(self, stage: int, patches: _Patches, span: slice) -> Value:
        def chosen(*sides: Floats) -> Floats:
            rows = np.stack(sides)[patches.side, patches.run]
            return rows[:, span] if self._cached else rows

        return jax.tree.map(chosen, *self._comparison.inputs[stage])

    def _with_patches(self, stage: int, x: Value, patches: _Patches, span: slice) -> Value:
        """Return a stage's input with, for each site, what is kept there and what is put there."""
        extras: list[Padded] = []
        for number in self._within[stage]:
            branch = self._branches[number]
            sides = values_at(self._comparison, branch.site)[:2]
            _, length, width = sides[0][:, span].shape
            keep = np.ones((len(patches.run), length, width), self._comparison.dtype)
            value, size = np.zeros_like(keep), width // len(branch.parts)
            for row in np.flatnonzero(patches.branch == number):
                entries = slice(patches.part[row] * size, (patches.part[row] + 1) * size)
                keep[row, :, entries] = 0
                value[row, :, entries] = sides[1 - patches.side[row]][
                    patches.run[row], span, entries
                ]
            lengths = self._comparison.taps[branch.site.key].point.lengths
            lengths = None if lengths is None else lengths[patches.run]
            extras += [Padded(keep, lengths), Padded(value, lengths)]
        return (x, tuple(extras)) if extras else x

    def _memory(self, stage: int) -> Memory:
        """Return a stage's keys and values at the positions that both sides of each run share."""
        if stage not in self._memories:
            runs, span = np.arange(len(self._comparison.weights)), slice(self._skipped)
            unpatched, dtype = _Patches(0 * runs - 1, runs, runs, 0 * runs), self._comparison.dtype
            given = self._with_patches(stage, self._input(stage, unpatched, span), unpatched, span)
            cached, read = self._cached[stage], np.zeros(len(runs), np.int32)
            empty = cached.empty(len(runs), self._length, dtype)
            self._memories[stage] = jax.device_get(cached.advance(given, empty, read, dtype)[1])
        return self._memories[stage]


@program("rows", tune=lambda **_: for_short_work())
def _forward(stage: Flat, x: Value, rows: Rows) -> Value:
    return walk(stage.whole(), x, Scope(blend_rule, rows))
