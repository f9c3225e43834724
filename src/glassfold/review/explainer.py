"""Explains a model's rows by attribution, with the scores summed into the user's features."""

import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, final

import numpy as np

from glassfold.attribution.backward import AttributionMethod
from glassfold.attribution.checks import Checks, check
from glassfold.attribution.deeplift import DeepLift
from glassfold.attribution.inside import Inside
from glassfold.attribution.lrp import Lrp
from glassfold.attribution.problem import BATCH_SIZE, Problem, leaf_count
from glassfold.attribution.scoring import method_for, score_batches, tree_shapley, usual_method
from glassfold.attribution.tree_stages import TreeStages
from glassfold.attribution.trees import TreeShapley
from glassfold.core.combinators import Named
from glassfold.core.recursion import nodes
from glassfold.core.semantics.large import stages
from glassfold.core.semantics.running import run_on_flat_graph
from glassfold.core.types import Array
from glassfold.data.streaming import map_in_threads
from glassfold.drawing.pictures import Columns, Feature, Picture, Scores
from glassfold.errors import GlassfoldError, whole_number
from glassfold.ndarrays import Floats, Ints
from glassfold.progress import progress_bar
from glassfold.review.reasons import Reasons
from glassfold.tasks.subject import Subject, UsualScores, take_rows

DAMPING = 5  # added to a word's count, so that one occurrence cannot rank it first
CHECKED_ROWS = MOST_BASELINES = 100
_MANY_LEAVES = 100_000
_ADJUSTED_AT_ONCE = 2048


class _Row(NamedTuple):
    position: int
    scores: Scores
    errors: Scores | None
    output_index: int
    sums: dict[str, Any]  # output, baseline_output, absorbed and residual
    deciding: int = -1  # the place in `scores` of the rule that decides the row, if one does
    rows: int = 1  # if it stands for several rows, with their summed absolute scores and outputs


@final
@dataclass(frozen=True)
class Explainer:
    """Computes feature attributions by one method, for the model and rows in `subject`."""

    subject: Subject
    method: str = "deeplift"
    options: dict[str, Any] = field(default_factory=dict)
    label: object = None
    seed: int = 0
    progress: bool | None = False

    def sample(self, positions: np.ndarray, most: int) -> np.ndarray:
        random = np.random.default_rng(whole_number("seed", self.seed, least=0))
        return np.sort(random.permutation(positions)[: whole_number("The sample", most)])

    def affordable(self, rows: int) -> int:
        """Return how many rows to explain: a tenth of `rows` for a large network, which is slow."""
        net = self.subject.outputs.net
        return rows // 10 if stages(net) or leaf_count(net) > _MANY_LEAVES else rows

    @cached_property
    def base(self) -> "Explainer | None":
        """The explainer of the network before the steps that keep its claims, if it has any."""
        stepped = self.subject.stepped
        return replace(self, subject=stepped.base, progress=False) if stepped else None

    @cached_property
    def parts(self) -> "tuple[Explainer, Explainer] | None":
        """The explainers of a blend's network and of its trees, whose scores are added."""
        if self.subject.blend is None:
            return None
        network, trees = (
            replace(self, subject=part, progress=False) for part in self.subject.blend
        )
        method = self.method if self.method == "occlusion" else "deeplift"
        return network, replace(trees, method=method, options={})

    @cached_property
    def trees(self) -> TreeStages | None:
        """How the scores are found from the leaves of forests, if they are found in that way."""
        if not leaf_count(self.subject.outputs.net):
            return None
        if self._usual:
            return self._usual.trees()
        problem = self._problem(self.subject.usable()[:1], None)
        trees = tree_shapley(problem, self._method(problem))
        return trees.stages if trees else None

    def interactions(self, positions: Ints) -> dict[tuple[int, ...], Floats]:
        """Return the rows' Shapley interaction values in the model's trees, by pair of features."""
        if self.base:
            return self.base.interactions(positions)
        if self.parts:
            return self.parts[1].interactions(positions)
        trees = self.trees and TreeShapley.of(self._problem(positions, None))
        return trees.interactions() if trees else {}

    def one(self, position: int) -> Reasons:
        picture = self.subject.picture(position)
        if self.subject.substitutes:
            pairs = zip(picture.features(), self.subject.substitutes(position), strict=True)
            picture = Columns([_as_used(*pair) for pair in pairs])
        outputs = list(range(1 + len(picture.parts))) if picture.parts else None
        rows = self._rows(np.full(1 + len(picture.parts), position), outputs)
        row, *parts = sorted(rows, key=lambda part: part.output_index)
        columns, details = len(picture.features()), dict[str, Any]()
        if self.base:
            details["decided_by"] = (
                self._steps[row.deciding - columns] if row.deciding >= 0 else None
            )
            picture, row = self._with_acting_steps(picture, row)
        scores = _gathered(picture, row.scores)
        by_part = [_gathered(picture, p.scores) for p in parts]
        details |= picture.details(scores)
        if parts:
            details["tokens"] = [
                {"token": token, **part.sums, "scores": _entries(picture, part)}
                for token, part in zip(picture.parts, parts, strict=True)
            ]
        meaning = self.subject.meaning
        return Reasons(
            self._name(),
            self.subject.rows_before + position + 1,
            1,
            meaning(position) if meaning else self._meaning(row.output_index),
            baseline=self._baseline(),
            how=self._how(),
            scores=_marked(_entries(picture, row), columns),
            _details=details | ({"ids": ids} if (ids := self.subject.ids(position)) else {}),
            _draw=partial(picture.html, scores, by_part),
            **row.sums,
        )

    def overall(self, positions: np.ndarray, names_rare_words: bool = True) -> Reasons:
        if not self._usual:
            return self._ranking(self._rows(positions), names_rare_words)
        rows = map_in_threads(self._sum, self._in_batches(positions))
        return self._ranking(self._with_progress(rows, len(positions)))

    def _ranking(self, rows: Iterable[_Row], names_rare_words: bool = True) -> Reasons:
        picture, indices, count = self.subject.overall, set(), 0
        picture = picture() if callable(picture) else picture
        sums: dict[str, list[float]] = defaultdict(list)
        counts, rows_holding = Counter[str](), Counter[str]()
        totals: Any = defaultdict(float) if picture is None else 0.0
        for row in rows:
            count += row.rows
            indices.add(row.output_index)
            for key, value in row.sums.items():
                sums[key] += [] if value is None else [value]
            if picture is not None:
                totals = totals + np.abs(row.scores)
                continue
            row_picture = self.subject.picture(row.position)
            for (name, _), score in zip(
                row_picture.features(), _gathered(row_picture, row.scores), strict=True
            ):
                totals[name] += abs(score)
                counts[name] += 1
            rows_holding.update({name for name, _ in row_picture.features()})
        if picture is None:
            if not names_rare_words:
                totals = {word: totals[word] for word in totals if rows_holding[word] >= DAMPING}
            picture = Columns([Feature(name) for name in totals], is_signed=False)
            means = np.array([total / (counts[word] + DAMPING) for word, total in totals.items()])
        else:
            means = totals / count
        columns = len(picture.features())
        if self.base:
            picture, mean = self._with_acting_steps(picture, _Row(0, means, None, 0, {}))
            means = mean.scores
        entries = _marked(
            [
                {"feature": feature.name, "score": float(mean)}
                for feature, mean in zip(picture.features(), means, strict=True)
            ],
            columns,
        )
        figures: dict[str, Any] = {
            key: float(np.sum(v) / count) if v else None for key, v in sums.items()
        }
        figures["residual"] = max(sums["residual"], key=abs, default=None)
        meanings = self.subject.outputs.meanings
        each = "each row's largest output"
        if meanings:
            each = "the log-odds of each row's predicted class"
        is_one = self._output() is not None or self.subject.outputs.net.cod == Array(1)
        return Reasons(
            self._name(),
            None,
            count,
            self._meaning(min(indices)) if is_one else each,
            baseline=self._baseline(),
            how=self._how(),
            scores=[entries[i] for i in np.argsort(-means, kind="stable")],
            _draw=partial(picture.html, means),
            **figures,
        )

    def checked(self, positions: np.ndarray) -> Checks:
        if self.base:
            return self.base.checked(positions)
        if self.parts:
            return replace(self.parts[0].checked(positions), part="network")
        explainer = self._whole if self.subject.is_additive else self  # with weights to scramble
        problem = explainer._problem(self.sample(positions, self.affordable(CHECKED_ROWS)), None)
        if problem.baseline_count > MOST_BASELINES:
            some = self.sample(np.arange(problem.baseline_count), MOST_BASELINES)
            problem = replace(problem, against=take_rows(problem.against, some))
        return check(problem, self._name(), self._method(problem), self.seed)

    def inside(self, position: int) -> Inside:
        return Inside(self.whole_problem(np.array([position])), DeepLift(), None)

    def whole_problem(self, positions: Ints) -> Problem:
        """Return what is to be explained for these rows, from the network's raw input."""
        return self._whole._problem(positions, None)

    @property
    def _usual(self) -> UsualScores | None:
        return self.subject.usual if self.method == "deeplift" else None

    @property
    def _steps(self) -> Sequence[str]:
        return self.subject.stepped.names if self.subject.stepped else ()

    def _with_acting_steps(self, picture: Picture, row: _Row) -> tuple[Picture, _Row]:
        """Add to a table's picture each step that has a score, and drop the others' scores."""
        assert isinstance(picture, Columns)
        count = len(picture.columns)
        places = np.arange(len(row.scores))
        kept = places[(places < count) | (row.scores != 0) | (places == row.deciding)]
        steps = [Feature(self._steps[i - count]) for i in kept[count:]]
        errors = None if row.errors is None else np.pad(row.errors, (0, len(steps)))
        picture = replace(picture, columns=picture.columns + steps, claims=len(steps))
        return picture, row._replace(scores=row.scores[kept], errors=errors)

    @property
    def _whole(self) -> "Explainer":
        """A copy of this explainer that starts from the raw input, and not from the embeddings."""
        return replace(self, subject=replace(self.subject, embedded=None))

    @property
    def _view(self) -> Subject:
        """The network and rows on which the attribution method is run.

        For a method that uses a baseline input, such as DeepLIFT, these are the embedded rows and
        the layers after the embeddings, if the model has any.
        """
        embedded = self.subject.embedded
        return embedded if embedded and method_for(self.method).uses_baseline else self.subject

    def _meaning(self, index: int) -> str:
        meanings = self.subject.outputs.meanings
        return meanings[index] if meanings else f"output {index}"

    def _name(self) -> str:
        if self.base:
            return self.base._name()
        if self.parts and self.method != "gradient":
            return "+".join(dict.fromkeys(part._name() for part in self.parts))
        if self.trees:
            return "shapley" if self.trees.is_exact else "approximate_shapley"
        return self.method

    def _how(self) -> str | None:
        if self.base:
            steps = "A claim's score is what it adds to the output, after the columns."
            if self.method == "gradient":
                steps = "These scores leave out what the model's claims do to the output."
            return " ".join(filter(None, [self.base._how(), steps]))
        if not self.parts or self.method == "occlusion":
            return self.trees.describe() if self.trees else None
        if self.method == "gradient":
            return "The model's trees are flat between their cuts, so these scores leave them out."
        return f"Each score is the network's plus the trees'. {self.parts[1]._how()}"

    def _baseline(self) -> str | None:
        if self.base:
            return self.base._baseline()
        if self.parts and method_for(self.method).uses_baseline:
            network, trees = (part._baseline() for part in self.parts)
            return network if network == trees else f"{network}; and for the trees, {trees}"
        return self._view.baseline if method_for(self.method).uses_baseline else None

    def _output(self) -> int | None:
        outputs = self.subject.outputs
        if self.label is None and outputs.is_embedding:
            raise GlassfoldError(
                "This model gives an embedding (a vector), and not a prediction to explain. Say "
                "what to compare each row with: give --similar-to with a text or a picture's "
                "path, to explain their cosine similarity. Or give --output N, to explain entry N "
                "of the vector."
            )
        if self.label is None:
            return outputs.default
        if not outputs.meanings:
            if not str(self.label).isdecimal():
                raise GlassfoldError(
                    "This network's outputs are numbered from 0, so --output takes a number, not "
                    f"{self.label!r}."
                )
            return int(str(self.label))
        if outputs.labels is None:
            raise GlassfoldError(
                "This model has one output, and no classes to choose among. Leave out --output."
            )
        return outputs.labels.named(self.label)

    def _problem(self, positions: np.ndarray, outputs: list[int] | None) -> Problem:
        xs, groups = self._view.inputs(positions)
        net, baselines_of = self._view.outputs.net, self._view.own_baselines
        background = None if baselines_of else self._view.background
        output = outputs or self._output()
        problem = Problem.of(net, xs, background=background, groups=groups, output=output)
        return problem.against_each(baselines_of(positions)) if baselines_of else problem

    def _method(self, problem: Problem) -> AttributionMethod:
        if self.method == "deeplift":
            return usual_method(problem)
        method = method_for(self.method, problem.baseline_count, self.seed, **self.options)
        if isinstance(method, Lrp):
            parts = (
                at for at, n in nodes(problem.net) if isinstance(n, Named) and n.is_preprocessing
            )
            return replace(method, preprocessing=tuple(parts))
        return method

    def _rows(self, positions: np.ndarray, outputs: list[int] | None = None) -> Iterator[_Row]:
        if self._usual:
            return map(self._sum, positions[:, None])
        rows = self._stepped(positions) if self.base else self._plain(positions, outputs)
        return self._with_progress(rows, len(positions))

    def _with_progress(self, rows: Iterable[_Row], count: int | None) -> Iterator[_Row]:
        with progress_bar(self.progress) as show:
            done = 0
            for row in rows:
                if (done := done + row.rows) % BATCH_SIZE < row.rows or done == count:
                    show(done, count, f"{done:,} of {count:,} rows" if count else f"{done:,} rows")
                yield row

    def _in_batches(self, positions: Ints) -> list[Ints]:
        assert self._usual
        return np.array_split(positions, max(1, len(positions) // self._usual.at_once))

    def _sum(self, positions: Ints) -> _Row:
        """Return one row's usual scores, or what several add to a ranking."""
        assert self._usual
        found = self._usual.explain(positions, self._output())
        scores = found.scores[0] if len(positions) == 1 else abs(found.scores).sum(0)
        sums = {
            "output": float(found.output.sum()),
            "baseline_output": float(found.baseline_output.sum()),
            "absorbed": None,
            "residual": float(found.residual[abs(found.residual).argmax()]),
        }
        index, deciding = int(found.chosen[0]), int(found.deciding[0])
        return _Row(int(positions[0]), scores, None, index, sums, deciding, len(positions))

    def _plain(self, positions: Ints, outputs: list[int] | None) -> Iterator[_Row]:
        return (self._blended if self.parts else self._in_parts)(positions, outputs)

    def _chosen(self, positions: Ints) -> list[int] | None:
        """Return the output that the whole network chooses for each row, unless one was named."""
        if self._output() is not None:
            return None
        ys = run_on_flat_graph(self.subject.outputs.net, self.subject.inputs(positions)[0])
        return [*np.argmax(ys, axis=1).tolist()]

    def _stepped(self, positions: Ints) -> Iterator[_Row]:
        """Explain the base network, and add what each step after it does to the output."""
        assert self.base and self.subject.stepped
        rows = self.base._plain(positions, self._chosen(positions))
        while some := list(itertools.islice(rows, _ADJUSTED_AT_ONCE)):
            at, scores, _, outputs, *_ = zip(*some, strict=True)
            adjusted = self.subject.stepped.adjust(*map(np.array, (at, outputs, scores)))
            for row, own, change, deciding in zip(some, *adjusted, strict=True):
                if self.method == "gradient":  # a slope is in other units than a step's change
                    own = np.pad(row.scores, (0, len(self._steps)))
                sums = row.sums | {"output": row.sums["output"] + float(change)}
                yield row._replace(scores=own, sums=sums, deciding=int(deciding))

    def _in_parts(self, positions: Ints, outputs: list[int] | None) -> Iterator[_Row]:
        for at in self.subject.in_parts(np.arange(len(positions))):
            yield from self._scored(positions[at], outputs and [outputs[i] for i in at])

    def _blended(self, positions: Ints, outputs: list[int] | None) -> Iterator[_Row]:
        """Explain the output that the whole blend chooses in each part, and add up the parts."""
        outputs = outputs or self._chosen(positions)
        each = (part._in_parts(positions, outputs) for part in self.parts or ())
        for network, trees in zip(*each, strict=True):
            more = trees.sums | {"absorbed": trees.sums["baseline_output"]}
            sums = {k: None if v is None else v + more[k] for k, v in network.sums.items()}
            scores = network.scores + trees.scores * (self.method != "gradient")
            yield network._replace(scores=scores, sums=sums)

    def _scored(self, positions: np.ndarray, outputs: list[int] | None) -> Iterator[_Row]:
        problem, origin = self._problem(positions, outputs), self.subject.outputs.origin
        for part in score_batches(problem, self._method(problem)):
            attribution = part.attribution
            scores = part.by_feature(problem, attribution.scores)
            errors = None if part.errors is None else part.by_feature(problem, part.errors)
            sinks = [a.astype(float) for a in (attribution.absorbed or {}).values()]
            absorbed = np.sum(sinks, axis=0) if sinks else None
            ends = {
                "output": attribution.output,
                "baseline_output": attribution.baseline_output,
                "absorbed": absorbed,
            }
            for i, row in enumerate(part.batch.rows):
                sums = {k: None if v is None else float(v[i]) + origin for k, v in ends.items()}
                sums["residual"] = None if part.residual is None else float(part.residual[i])
                error = errors[i] if errors else None
                yield _Row(int(positions[row]), scores[i], error, int(attribution.index[i]), sums)


def overall_of_parts(explainers: Iterator[Explainer]) -> Reasons:
    """Rank the features of a table by their usual scores, and hold few of its parts at a time."""
    first, *second = itertools.islice(explainers, 2)
    if not second:
        return first.overall(first.subject.usable())
    batches = (
        partial(part._sum, positions)
        for part in itertools.chain([first], second, explainers)
        for positions in part._in_batches(np.arange(len(part.subject.keys)))
    )
    return first._ranking(first._with_progress(map_in_threads(operator.call, batches), None))


def _as_used(feature: Feature, substitute: str) -> Feature:
    if not substitute:
        return feature
    return Feature(feature.name, f"{str(feature.value)[:24]} (taken as {substitute})")


def _marked(entries: list[dict[str, Any]], columns: int) -> list[dict[str, Any]]:
    """Mark the entries that follow the columns as claims, since a column may have the same name."""
    return entries[:columns] + [entry | {"is_claim": True} for entry in entries[columns:]]


def _gathered(picture: Picture, by_group: Scores) -> Scores:
    return picture.gathered(by_group) + 0.0


def _entries(picture: Picture, row: _Row) -> list[dict[str, Any]]:
    scores = _gathered(picture, row.scores)
    entries: list[dict[str, Any]] = [
        {"feature": name, "score": float(score), **({} if value is None else {"value": value})}
        for (name, value), score in zip(picture.features(), scores, strict=True)
    ]
    for entry, place in zip(entries, picture.places(), strict=False):
        entry |= place
    if row.errors is not None and row.errors.any():
        for entry, error in zip(entries, picture.gathered(row.errors), strict=True):
            entry["standard_error"] = float(error)
    return entries
