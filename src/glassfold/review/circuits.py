"""Implements `Model.circuit`, and holds its result."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, final

import numpy as np
import pandas as pd

from glassfold.circuits.choosing import Faithfulness
from glassfold.circuits.edges import Edge
from glassfold.circuits.search import Search, check_difference
from glassfold.circuits.splitting import SplitModel
from glassfold.circuits.term import circuit_network
from glassfold.core.term import Network
from glassfold.data.kinds import Data
from glassfold.data.notes import note
from glassfold.drawing.circuits import circuit_svg
from glassfold.drawing.markup import figure
from glassfold.errors import aligned, counted, whole_number
from glassfold.files import PathLike, write_atomically
from glassfold.formats.endings import check_circuit_ending
from glassfold.ndarrays import Bools, Floats
from glassfold.progress import progress_bar
from glassfold.review.parts import ModelParts
from glassfold.tasks.capabilities import ContinuesTexts
from glassfold.tasks.language.circuit_task import CircuitTask
from glassfold.tasks.language.pairs import count_seen, hold_back, read_pairs, shuffled
from glassfold.tasks.language.task import LanguageTask
from glassfold.tasks.protocol import Task

_MOST_PRINTED = 20


@final
@dataclass(frozen=True, eq=False, repr=False)
class Circuit:
    """The edges that carry one behaviour of a language model, and how much of it they keep."""

    faithfulness: float
    standard_error: float | None  # of the faithfulness
    output: float  # the means over the rows that judged it: of the model on the texts,
    baseline_output: float  # of the model on the baselines,
    circuit_output: float  # and of the circuit
    choosing_rows: list[int]
    judging_rows: list[int]
    seen: int  # how many of the rows that judged it have a text that chose it
    _judged_in: str
    _split: SplitModel
    _scores: Floats
    _mask: Bools
    _as_model: Callable[[Network, str], Any]

    @property
    def edges(self) -> list[dict[str, Any]]:
        """The circuit's edges, each with `from`, `to` and `score`. The largest come first."""
        return _as_dicts(self._edges(self._mask))

    @functools.cached_property
    def net(self) -> Network:
        """The circuit as a network, from the tokens of a text and of its baseline to logits."""
        return circuit_network(self._split, self._mask)

    @functools.cached_property
    def model(self) -> Any:
        """The circuit as a `gf.Model`, which reads the columns `text` and `baseline`."""
        return self._as_model(self.net, " ".join(self._summary()))

    def to_frame(self) -> pd.DataFrame:
        """Return every edge of the model, with `from`, `to`, `score` and whether it is `kept`."""
        frame = pd.DataFrame(_as_dicts(self._edges(self._split.edges.exists)))
        kept = {(edge["from"], edge["to"]) for edge in self.edges}
        return frame.assign(kept=[e in kept for e in zip(frame["from"], frame["to"], strict=True)])

    def to_dict(self) -> dict[str, Any]:
        """Return what `glassfold circuit --json` prints."""
        shown = {key: getattr(self, key) for key in self.__dataclass_fields__ if key[0] != "_"}
        return {"edges": self.edges, **shown}

    def save(self, path: PathLike) -> None:
        """Draw the circuit, or write it as a model. If that fails, `path` is left as it was.

        Args:
            path: The file to write. Its name ends in .svg for a picture, or in .gf for a model.
        """
        check_circuit_ending(path)
        if Path(path).suffix.lower() == ".svg":
            write_atomically(path, self._repr_svg_().encode())
        else:
            self.model.save(path)

    def _edges(self, mask: Bools) -> list[Edge]:
        edge = self._split.edges.edge
        listed = (edge(s, i, self._scores[s, i]) for s, i in np.argwhere(mask).tolist())
        return sorted(listed, key=lambda each: -abs(each.score))

    def _summary(self) -> list[str]:
        error = "" if self.standard_error is None else f" ± {self.standard_error:.2f}"
        judges = f"{counted(len(self.judging_rows), 'row')} of {self._judged_in}"
        judges += (
            f", of which {self.seen:,} also chose it" if self.seen else " that did not choose it"
        )
        return [
            f"A circuit of {self._mask.sum():,} of the model's {self._split.edges.exists.sum():,} "
            f"edges, chosen on {counted(len(self.choosing_rows), 'row')}.",
            f"Its faithfulness is {round(self.faithfulness, 2) + 0:.2f}{error}, on {judges}.",
        ]

    def __repr__(self) -> str:
        edges, means = self.edges, (self.output, self.baseline_output, self.circuit_output)
        lines = self._summary()
        lines.append(
            "There the texts give {} on average, the baselines {}, and the circuit {}.".format(
                *map(figure, means)
            )
        )
        shown = [
            [e["from"], e["to"], figure(e["score"], signed=True)] for e in edges[:_MOST_PRINTED]
        ]
        lines += ["", aligned([["from", "to", "score"], *shown], left=2)] * bool(edges)
        if len(edges) > _MOST_PRINTED:
            lines.append(f"… and {len(edges) - _MOST_PRINTED:,} more.")
        return "\n".join(lines)

    def _repr_svg_(self) -> str:
        return circuit_svg(self._edges(self._mask), self._split.edges, self._summary())


def _as_dicts(edges: list[Edge]) -> list[dict[str, Any]]:
    return [{"from": edge.source.name, "to": edge.to, "score": edge.score} for edge in edges]


def find_circuit(
    model: ModelParts,
    data: Data,
    edges: int,
    test: Data | None,
    largest: bool,
    seed: int,
    progress: bool | None,
    as_model: Callable[[Task, Network, str], Any],
) -> Circuit:
    """Find and judge a circuit. `as_model` makes a Model of a task, a network and a note."""
    task, net = ContinuesTexts.require(model.task, "The command circuit"), model.net
    assert isinstance(task, LanguageTask)
    count, seed = whole_number("edges", edges, least=0), whole_number("seed", seed, least=0)
    tables = [task.read(each) for each in (data, test) if each is not None]
    split = SplitModel.of(net)
    rows, *given = (read_pairs(task, net, table) for table in tables)
    choosing, judging = (shuffled(rows, seed), *given) if given else hold_back(shuffled(rows, seed))
    judging = judging or choosing
    if seen := count_seen(judging, choosing):
        note(
            f"Of the rows that judge the circuit, {seen:,} of {len(judging):,} also chose it, so "
            "its faithfulness may be too high. Give more texts, or other texts with --test."
        )
    done, total = 0, len(choosing) + len(judging)
    with progress_bar(progress, is_kept=False) as show:

        def report(more: int) -> None:
            nonlocal done
            done = min(done + more, total)
            show(done, total, f"{done:,} of {total:,} rows")

        search = Search(split, [*choosing.values()], [*judging.values()], report)
        mask = search.largest(count) if largest else search.most_faithful(count)
        (outputs,) = search.outputs([*judging.values()], [mask])
    circuit, text, baseline = (float(each.mean()) for each in outputs)
    check_difference(text - baseline, "judge")
    return Circuit(
        *Faithfulness.of(*outputs),
        text,
        baseline,
        circuit,
        sorted(choosing),
        sorted(judging),
        seen,
        tables[-1].source,
        split,
        search.scores,
        mask,
        functools.partial(as_model, CircuitTask(task.target, task)),
    )
