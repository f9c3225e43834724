"""Pictures of one input in the user's terms: its named features, shown with their scores."""

import abc
import base64
import io
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, final

import numpy as np
from markupsafe import Markup

from glassfold.drawing.markup import AGAINST, FOR, SIZE, macro, strengths
from glassfold.ndarrays import Floats, Ints

MOST_BARS, MOST_STEPS = 15, 60
_DEEPEST_PHRASE = 30
Scores = Floats


class Feature(NamedTuple):
    name: str
    value: str | None = None


class Picture(abc.ABC):
    """A display of one input, such as a table row or an image, with its features' scores."""

    @property
    def parts(self) -> Sequence[str]:
        """The names of outputs that are also explained one by one, such as translated words."""
        return ()

    @abc.abstractmethod
    def features(self) -> list[Feature]: ...

    def places(self) -> Sequence[dict[str, Any]]:
        """Return, for each feature or for none, keys of the JSON that say where it stands."""
        return ()

    def gathered(self, by_group: Scores) -> Scores:
        """Turn the scores of groups of input entries into a score for each displayed feature."""
        return by_group

    def details(self, scores: Scores) -> dict[str, Any]:
        """Return any further keys for the explanation's JSON."""
        return {}

    @abc.abstractmethod
    def html(self, scores: Scores, by_part: Sequence[Scores] = ()) -> Markup: ...


@final
@dataclass(frozen=True)
class Columns(Picture):
    """A row of a table, shown as a bar for each column."""

    columns: list[Feature]
    is_signed: bool = True
    claims: int = 0  # how many of the last columns are a model's claims, which are always shown

    def features(self) -> list[Feature]:
        return self.columns

    def html(self, scores: Scores, by_part: Sequence[Scores] = ()) -> Markup:
        order, count = np.argsort(-np.abs(scores), kind="stable"), len(self.columns) - self.claims
        is_shown = (np.arange(len(order)) < MOST_BARS) | (order >= count)
        bars = [
            ("Claim: " * int(i >= count) + self.columns[i].name, self.columns[i].value, scores[i])
            for i in order[is_shown]
        ]
        if len(rest := order[~is_shown]) and self.is_signed:
            bars.append((f"the other {len(rest):,} together", None, scores[rest].sum()))
        shares = strengths([score for *_, score in bars])
        return macro(
            "bars", [(*bar, w) for bar, w in zip(bars, shares, strict=True)], self.is_signed
        )


@final
@dataclass(frozen=True)
class Window(Picture):
    """The past time steps that a forecast reads, shown as a grid of steps × columns.

    `joint` is the text between a column and a step in a feature's name: " on " in "sales on
    Monday".
    """

    columns: list[str]
    steps: list[str]
    cells: Ints  # the step and the column of each feature. A constant's step is −1
    values: list[str | None] | None = None
    groups: Ints | None = None  # each feature's group, if some groups are not features
    joint: str = " on "
    source: object = None  # what it was read from

    def features(self) -> list[Feature]:
        return [
            Feature(
                self.columns[column] + (self.joint + self.steps[step]) * (step >= 0),
                self.values[i] if self.values else None,
            )
            for i, (step, column) in enumerate(self.cells.tolist())
        ]

    def gathered(self, by_group: Scores) -> Scores:
        return by_group if self.groups is None else by_group[self.groups]

    def html(self, scores: Scores, by_part: Sequence[Scores] = ()) -> Markup:
        """Draw a heat map of the scores, with a row for each column and a stripe for each step.

        In a long window a stripe covers several steps. The score of a column that does not vary in
        time is spread over all its stripes.
        """
        (steps, columns), count = self.cells.T, len(self.columns)
        is_dated = steps >= 0
        first, last = steps[is_dated].min(), steps.max()
        steps_per_stripe = (last - first) // MOST_STEPS + 1
        grid = np.zeros((count, (last - first) // steps_per_stripe + 1))
        np.add.at(
            grid,
            (columns[is_dated], (steps[is_dated] - first) // steps_per_stripe),
            scores[is_dated],
        )
        grid[columns[~is_dated]] = scores[~is_dated, None] / grid.shape[1]
        stripes = self.steps[first : last + 1 : steps_per_stripe], grid, strengths(grid)
        totals = np.bincount(columns, scores, count)
        return macro(
            "window",
            self.columns,
            *stripes,
            totals,
            self.steps[last],
            steps_per_stripe,
            self.values is not None,
        )


@final
@dataclass(frozen=True)
class Pixels(Picture):
    """An image, shown beside a heat map of its scores."""

    pixels: np.ndarray  # height × width × channels, from 0 to 1
    has_values: bool = True

    def features(self) -> list[Feature]:
        shades = self.pixels.mean(-1)
        return [
            Feature(f"pixel ({y}, {x})", f"{shades[y, x]:.2f}" if self.has_values else None)
            for y, x in np.ndindex(shades.shape)
        ]

    def html(self, scores: Scores, by_part: Sequence[Scores] = ()) -> Markup:
        heat = heat_map(scores.reshape(self.pixels.shape[:2]), self.has_values)
        return macro("pixels", png(self.pixels), png(heat))


def heat_map(scores: Scores, is_signed: bool = True) -> np.ndarray:
    share = strengths(scores)[..., None]
    colour = np.where(share > 0, np.array(FOR if is_signed else SIZE), np.array(AGAINST)) / 255
    return 1 + np.abs(share) ** 0.75 * (colour - 1)


def png(pixels: np.ndarray) -> str:
    """Encode an image as a PNG data URL."""
    return "data:image/png;base64," + base64.b64encode(_png_file(pixels)).decode()


def compared_png(before: np.ndarray, after: np.ndarray) -> bytes:
    """Return a PNG file of two images and their difference, side by side and enlarged."""
    panels = [np.broadcast_to(x, (*x.shape[:2], 3)) for x in (before, after)]
    panels.append(heat_map((after - before).mean(-1)))
    joined = np.hstack([np.pad(x, [(1, 1), (1, 1), (0, 0)], constant_values=1) for x in panels])
    zoom = max(1, 240 // len(joined))
    return _png_file(joined.repeat(zoom, 0).repeat(zoom, 1))


def as_text(pixels: np.ndarray) -> list[str]:
    """Draw an image in lines of at most 36 characters, each twice as tall as it is wide."""
    step, shades = -(-pixels.shape[1] // 36), " .:-=+*#%@"
    levels = np.clip(pixels.mean(-1)[:: 2 * step, ::step], 0, 1) * (len(shades) - 1)
    return ["|" + "".join(shades[round(level)] for level in row) + "|" for row in levels]


def _png_file(pixels: np.ndarray) -> bytes:
    from PIL import Image

    shades = pixels if pixels.shape[-1] == 3 else pixels.mean(-1)
    file = io.BytesIO()
    Image.fromarray(np.round(255 * np.clip(shades, 0, 1)).astype(np.uint8)).save(file, "PNG")
    return file.getvalue()


@final
@dataclass(frozen=True)
class Words(Picture):
    """A text, shown with each word coloured by its score.

    For n words, the first n scores are those of single words. Score n + i is that of the pair of
    words i and i + 1, and is split equally between them.
    """

    words: list[str]

    def features(self) -> list[Feature]:
        return [Feature(word) for word in self.words]

    def gathered(self, by_group: Scores) -> Scores:
        singles, halves = by_group[: len(self.words)], by_group[len(self.words) :] / 2
        return singles + np.append(halves, 0) + np.append(0, halves) if len(halves) else singles

    def html(self, scores: Scores, by_part: Sequence[Scores] = ()) -> Markup:
        return macro("words", list(zip(self.words, scores, strengths(scores), strict=True)))


class Passage(NamedTuple):
    """The words of one column's text. Those that are `marked` are what is explained."""

    column: str
    text: str
    spans: list[list[int]]  # where each word starts and stops in the text
    marked: Collection[int] = ()


@final
@dataclass(frozen=True)
class Passages(Picture):
    """One text or two, each shown under its column's name with its words coloured by score."""

    passages: Sequence[Passage]

    def features(self) -> list[Feature]:
        return [Feature(each.text[a:b]) for each in self.passages for a, b in each.spans]

    def places(self) -> Sequence[dict[str, Any]]:
        return [
            ({"column": each.column} if len(self.passages) > 1 else {}) | {"start": a, "end": b}
            for each in self.passages
            for a, b in each.spans
        ]

    def html(self, scores: Scores, by_part: Sequence[Scores] = ()) -> Markup:
        scored = zip(self.features(), scores, strengths(scores), strict=True)
        words = ((feature.name, *rest) for feature, *rest in scored)
        rows = [
            (each.column, [(*next(words), i in each.marked) for i in range(len(each.spans))])
            for each in self.passages
        ]
        return macro("alignment", rows)


@final
@dataclass(frozen=True)
class Phrases(Picture):
    """A parse tree, shown with a score for each word and the sum of the scores in each phrase.

    The nodes are listed in post-order.
    """

    words: list[str]  # for each node; "" at an inner one
    children: list[tuple[int, int]]

    def features(self) -> list[Feature]:
        nodes = zip(self.words, self.children, strict=True)
        return [Feature(word) for word, (left, _) in nodes if left < 0]

    def _spans(self) -> list[tuple[int, int]]:
        spans: list[tuple[int, int]] = []
        leaves = 0
        for left, right in self.children:
            leaves += left < 0
            spans.append((leaves - 1, leaves) if left < 0 else (spans[left][0], spans[right][1]))
        return spans

    def details(self, scores: Scores) -> dict[str, Any]:
        words, sums = [word for word, _ in self.features()], np.append(0, np.cumsum(scores))
        phrases = [
            {"phrase": _brief(words[a:b]), "span": [a, b], "score": float(sums[b] - sums[a])}
            for a, b in self._spans()
            if b - a > 1
        ]
        return {"phrases": phrases}

    def html(self, scores: Scores, by_part: Sequence[Scores] = ()) -> Markup:
        sums = np.append(0, np.cumsum(scores))
        totals = [sums[b] - sums[a] for a, b in self._spans()]
        shares, spans, words = strengths(totals), self._spans(), []
        work: list[tuple[int, tuple[int, ...]]] = [(len(self.words) - 1, ())]
        while work:  # no recursion: a tree may be thousands deep
            node, above = work.pop()
            if self.children[node][0] < 0:
                bars = [(totals[p], shares[p], spans[p][1] == spans[node][1]) for p in above]
                words.append((bars, self.words[node], totals[node], shares[node]))
            else:
                above = (*above, node)[:_DEEPEST_PHRASE]
                work += [(child, above) for child in reversed(self.children[node])]
        return macro("phrases", words)


def _brief(words: list[str]) -> str:
    return " ".join(words if len(words) <= 60 else [*words[:30], "…", *words[-30:]])


@final
@dataclass(frozen=True)
class Translation(Picture):
    """A translation, shown with a line of scored source tokens for each target token."""

    source: list[str]
    target: list[str]

    @property
    def parts(self) -> Sequence[str]:
        return self.target

    def features(self) -> list[Feature]:
        return [Feature(token) for token in self.source]

    def html(self, scores: Scores, by_part: Sequence[Scores] = ()) -> Markup:
        # Each line has its own scale, but one whose scores are all slight must not look strong.
        floor = np.abs(by_part).max(initial=0) / 4
        shares = [strengths(np.append(row, floor))[:-1] for row in by_part]
        rows = [
            list(zip(self.source, *line, strict=True)) for line in zip(by_part, shares, strict=True)
        ]
        return macro("alignment", list(zip(self.target, rows, strict=True)))
