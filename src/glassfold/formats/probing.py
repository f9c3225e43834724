"""Finds where a function of one number jumps, or is defined, by running it as a black box."""

import contextlib
import functools
import numbers
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from glassfold.ndarrays import Floats

BlackBox: TypeAlias = Callable[[Floats], Floats]  # from some numbers to a row of results for each
_SIZES = 2.0 ** np.r_[-60, -40, -20:41, 50:101:10]
GRID = np.r_[-_SIZES[::-1], 0, _SIZES]  # numbers of every size, to just past what a table may hold
_ZERO = np.uint64(2**63)
_AT_ONCE = 4096  # trials, which take a pipeline hardly longer than one does


def _ranks(xs: Floats) -> Any:
    """Number the float64s in order, so that neighbours differ by 1."""
    sizes = np.abs(xs).view(np.uint64)
    return np.where(xs < 0, _ZERO - sizes, _ZERO + sizes)


def _floats(ranks: Any) -> Floats:
    is_negative = ranks < _ZERO
    sizes = np.where(is_negative, _ZERO - ranks, ranks - _ZERO).view(float)
    return np.where(is_negative, -sizes, sizes)


def find_cuts(function: BlackBox, probes: Floats, most: int) -> Floats | None:
    """Return each float64 just past which a step function changes, or None if over `most` are.

    It bisects between neighbouring `probes` whose results differ, so it misses a change that is
    undone before the next probe.

    >>> find_cuts(lambda xs: (3 * xs >= 6)[:, None], GRID, 10).tolist()
    [1.9999999999999998]
    """
    points, cuts = _ranks(np.unique(probes))[None], list[Any]()
    results = function(_floats(points[0]))[None]
    while True:
        gaps, at = np.nonzero((results[:, :-1] != results[:, 1:]).any(2))
        lows, widths = points[gaps, at], points[gaps, at + 1] - points[gaps, at]
        if len(lows) + sum(len(found) for found in cuts) > most:
            return None
        cuts.append(lows[widths == 1])
        if not (is_open := widths > 1).any():
            return np.sort(_floats(np.concatenate(cuts)))
        gaps, at, lows, widths = gaps[is_open], at[is_open], lows[is_open], widths[is_open, None]
        parts = min(max(2, _AT_ONCE // len(lows)), 256)
        strides = (widths - 1) // parts + 1
        points = lows[:, None] + np.minimum(strides * np.arange(parts + 1, dtype=np.uint64), widths)
        inner = function(_floats(points[:, 1:-1].ravel())).reshape(len(lows), parts - 1, -1)
        results = np.hstack([results[gaps, at, None], inner, results[gaps, at + 1, None]])


def with_turning_points(function: BlackBox, probes: Floats) -> Floats:
    """Add probes at the peaks and troughs of a function, so that it is monotone between probes."""
    for _ in range(8):
        with np.errstate(invalid="ignore"):
            rises = np.sign(np.nan_to_num(np.diff(function(probes), axis=0)))
        turns = []
        for signs in rises.T:
            moving = np.flatnonzero(signs)
            is_turn = (np.diff(signs[moving]) != 0) & (np.diff(moving) <= 2)
            turns += moving[:-1][is_turn].tolist()
        if not 0 < len(at := np.unique(turns)) < _AT_ONCE // 16:
            break
        probes = np.union1d(probes, np.linspace(probes[at], probes[at + 2], 16)[1:-1])
    return probes


def within_domain(
    accepts: Callable[[Floats], bool], probes: Floats, inside: float, reach: float = np.inf
) -> Floats:
    """Return the probes in the interval about `inside` that a function accepts, with its two ends.

    `accepts` tells whether it takes all of some numbers. An end further from 0 than `reach`, where
    a result overflows, is left at the last probe.
    """
    if accepts(probes):
        return probes
    ends = []
    for side in (probes[probes < inside][::-1], probes[probes > inside]):
        side = np.append(inside, side)
        good, bad = _bisect(lambda n, side=side: accepts(side[: n + 1]), 0, len(side))
        if bad < len(side) and abs(side[good]) <= reach:
            ranks = _ranks(side[[good, bad]]).tolist()
            last, _ = _bisect(lambda rank: accepts(_floats(np.array([rank], np.uint64))), *ranks)
            side[good] = _floats(np.uint64(last))
        ends.append(side[good])
    return np.union1d(probes[(ends[0] < probes) & (probes < ends[1])], ends)


def _bisect(holds: Callable[..., bool], good: int, bad: int) -> tuple[int, int]:
    while abs(bad - good) > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if holds(middle) else (good, middle)
    return good, bad


def stored_values(step: Any, column: tuple[int, int] | None = None) -> tuple[Floats, list[str]]:
    """Return the numbers and the texts that an object holds, in its attributes or in its code.

    A fitted step keeps its knots, limits and categories among them, so they are worth trying. The
    numbers of small arrays come first. With `column`, which is (i, n), only entry i is taken of
    whatever has n entries.
    """
    arrays, texts, seen = [np.zeros(0)], dict[str, None](), dict[int, Any]()

    def visit(value: Any, depth: int, column: tuple[int, int] | None) -> None:
        if isinstance(value, str):
            texts[str(value)] = None
        elif isinstance(value, numbers.Real):
            with contextlib.suppress(OverflowError):
                arrays.append(np.array([float(value)]))
        elif depth < 16 and id(value) not in seen:
            seen[id(value)] = value  # which keeps it alive, so that its id is not used again
            shape = (len(value),) if isinstance(value, list) else getattr(value, "shape", ())
            if column and isinstance(shape, tuple) and shape[-1:] == column[1:] != (1,):
                whole = value if isinstance(value, list) else np.asarray(value).T
                with contextlib.suppress(IndexError):  # a sparse matrix has no such entry
                    visit(whole[column[0]], depth + 1, None)
            elif isinstance(value, np.ndarray) and value.dtype.kind in "fiu":
                arrays.append(value.astype(float).ravel())
            else:
                for part in _parts(value):
                    visit(part, depth + 1, column)

    visit(step, 0, column)
    found = np.concatenate(sorted(arrays, key=len))
    found = found[np.abs(found) < GRID[-1]]
    return found[np.sort(np.unique(found, return_index=True)[1])], [*texts]


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        yield from (*value.keys(), *value.values())
    elif isinstance(value, list | tuple | set | frozenset | np.ndarray):
        yield from value.ravel().tolist() if isinstance(value, np.ndarray) else value
    elif hasattr(type(value), "to_numpy"):
        yield from (value.to_numpy(), *map(np.asarray, getattr(value, "axes", ())))
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, types.CodeType):
        yield from value.co_consts
    elif isinstance(value, types.FunctionType):
        if not _is_library(value):
            yield from (value.__code__, value.__defaults__, value.__kwdefaults__)
            yield from (cell.cell_contents for cell in value.__closure__ or ())
            yield from (value.__globals__.get(name) for name in value.__code__.co_names)
    elif not isinstance(value, types.ModuleType | type):
        yield from getattr(value, "__dict__", {}).values()
        if not _is_library(type(value)):
            yield from vars(type(value)).values()


def _is_library(value: Any) -> bool:
    package = str(value.__module__).partition(".")[0]
    return package in ("builtins", "numpy", "pandas", "scipy", "sklearn")
