"""What `explain --inside` and `--lens` find, as data, as tables and as a picture."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, final

import numpy as np

from glassfold.drawing.figures import check_ending
from glassfold.drawing.layer_maps import HeatMap, draw_heat_maps, strongest_columns
from glassfold.drawing.markup import figure
from glassfold.errors import GlassfoldError, aligned, choose, counted, whole_number
from glassfold.files import PathLike
from glassfold.ndarrays import Floats
from glassfold.tasks.capabilities import ContinuesTexts
from glassfold.tasks.protocol import Task

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_LINES = 24
_TITLES = {"stream": "Residual stream", "attention": "Attention", "mlp": "MLP"}


class Looking(NamedTuple):
    """The options of `explain` that ask what goes on inside the network."""

    inside: str | None = None
    confirm: int | None = None
    lens: bool | None = None
    plot: PathLike | None = None

    def checked(self, method: str, task: Task) -> "Looking":
        if self.lens:
            ContinuesTexts.require(task, "The option lens")
        if self.plot is not None:
            check_ending(self.plot)
            if self.inside is None:
                raise GlassfoldError(
                    "--plot draws the scores inside a transformer. Add --inside layers, heads or "
                    "neurons."
                )
        if self.inside is not None:
            choose("kind of part", self.inside, dict.fromkeys(("layers", "heads", "neurons")))
        if self.confirm is not None:
            whole_number("confirm", self.confirm, least=0)
            if self.inside is None:
                raise GlassfoldError(
                    "--confirm patches the parts with the highest scores. Say which parts to "
                    "score, with --inside layers, heads or neurons."
                )
        if self.inside is not None and method != "deeplift":
            raise GlassfoldError(
                f"--inside scores the parts by deeplift, and not by {method}. Leave out --method."
            )
        return self


@final
@dataclass(frozen=True)
class InnerScores:
    """The scores of a transformer's parts. Over several rows, each is the mean of the rows'."""

    kind: str
    parts: list[dict[str, Any]]
    skips: list[dict[str, Any]]
    cut_residual: float  # the most by which a cut misses the difference from the baseline
    tokens: list[str]
    streams: list[str]  # the places before the first layer, and after each
    by_position: dict[str, Floats]  # layers × positions

    def to_dict(self) -> dict[str, Any]:
        positions = {name: scores.tolist() for name, scores in self.by_position.items()}
        found = {"parts": self.parts, "skips": self.skips, "cut_residual": self.cut_residual}
        return {"inside": self.kind, **found, "positions": {"tokens": self.tokens, **positions}}

    def tables(self, rows: int) -> Iterator[str]:
        ranked = sorted(self.parts, key=lambda entry: -abs(entry["score"]))
        keys = ["score", "confirmed"][: 1 + ("confirmed" in ranked[0])]
        shown = [e for number, e in enumerate(ranked) if number < _MOST_LINES or "confirmed" in e]
        decimals = max(0, 3 - int(np.floor(np.log10(max(1e-4, abs(ranked[0]["score"]))))))
        lines = [
            [entry["part"], *(f"{entry[k]:+z.{decimals}f}" if k in entry else "" for k in keys)]
            for entry in shown
        ]
        table = aligned([["part", "mean score" if rows > 1 else "score", *keys[1:]], *lines])
        rest = len(ranked) - len(shown)
        yield table + f"\n… and {counted(rest, 'smaller one')}" * bool(rest)
        branch = "Each part" if self.kind == "layers" else f"A layer's {self.kind}"
        yield (
            f"{branch}, with the stream that skips {'it' if self.kind == 'layers' else 'them'}, "
            f"add{'s' * (self.kind == 'layers')} up to the difference from the baseline. "
            f"Residual: {self.cut_residual:.2g}."
            + "\nConfirmed: the effect of patching the part, as the mean of both directions."
            * (len(keys) > 1)
        )

    def figure(self, title: str) -> "Figure":
        at = strongest_columns(np.concatenate([*self.by_position.values()]))
        is_cut = len(at) < len(self.tokens)
        tokens = [f"{i}: " * is_cut + (self.tokens[i].strip(" ") or "␣") for i in at]
        note = f", at {len(at)} of {len(self.tokens):,} positions" * is_cut
        maps = [
            HeatMap(_TITLES[name] + note, self.streams[-len(scores) :], tokens, scores[:, at])
            for name, scores in self.by_position.items()
        ]
        if self.kind != "layers":
            layers = self.streams[1:]
            by_layer = [list[float]() for _ in layers]
            for entry in self.parts:
                by_layer[layers.index(entry["part"].partition(".")[0])].append(entry["score"])
            width = max(map(len, by_layer))
            scores = np.array([np.pad(each, (0, width - len(each))) for each in by_layer])
            name, columns = "Heads", [*map(str, range(width))]
            if self.kind == "neurons":  # too many to draw
                scores = np.take_along_axis(scores, np.argsort(-abs(scores))[:, :12], 1)
                name = "Each layer's strongest neurons, by rank"
                columns = [str(rank + 1) for rank in range(scores.shape[1])]
            maps.append(HeatMap(name, layers, columns, scores))
        return draw_heat_maps(title, maps)


def lens_table(lens: list[dict[str, Any]]) -> str:
    """Format the logit lens, with a line for each layer."""
    rows = [
        [
            entry["part"],
            "  ".join(f"{t['token']!r} {t['probability']:.0%}" for t in entry["likeliest"][:3]),
            figure(entry["output"], 4),
        ]
        for entry in lens
    ]
    return aligned([["after", "the likeliest next tokens", "output"], *rows], left=2)
