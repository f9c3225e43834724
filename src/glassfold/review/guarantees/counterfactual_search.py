"""`explain --counterfactual`: finds the smallest change to a row that gives another prediction, and
proves a lower bound on the size of any such change."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, final

import numpy as np

from glassfold.errors import GlassfoldError, counted
from glassfold.ndarrays import Floats
from glassfold.review.certificates.drafts import Columns, Draft, finite
from glassfold.review.guarantees.counterfactual import Counterfactual
from glassfold.review.guarantees.goals import Goal
from glassfold.review.guarantees.guarantee import cells_of
from glassfold.review.guarantees.proof_model import ProofModel
from glassfold.review.guarantees.sufficient import include_row
from glassfold.review.guarantees.yardsticks import Yardsticks, yardsticks
from glassfold.tasks.features import OTHER
from glassfold.tasks.spaces.conditions import ColumnCondition, narrowed
from glassfold.tasks.spaces.fields import Field
from glassfold.tasks.spaces.space import Space
from glassfold.verification.clock import Clock
from glassfold.verification.domain import Variable
from glassfold.verification.guarantees.bounds.metric import CHARGE, Metric
from glassfold.verification.guarantees.nearest import find_nearest
from glassfold.verification.guarantees.steps import Steps
from glassfold.verification.guarantees.trails import Guide, take_guides
from glassfold.verification.result import PROVED

SECONDS = 10.0
_PATIENCE = (
    0.6  # the share of the time after which any change will do, if no practical one is found
)


class Constraints(NamedTuple):
    fixed: Sequence[str]
    only_up: Sequence[str]
    only_down: Sequence[str]
    conditions: Sequence[ColumnCondition]
    max_changes: int | None


def _constrain(space: Space, constraints: Constraints) -> tuple[Space, list[str]]:
    """Return the rows that a counterfactual may be, and the constraints in words."""
    (row,), words = space.rows, []
    is_hidden = [not f.is_shown for f in space.fields] & ~space.domain.is_tied
    space = space.changed(np.flatnonzero(is_hidden).tolist(), lambda i, _: Variable.among([row[i]]))
    space = include_row(space)
    ways = ("stays as it is", 0, 0), ("only goes up", 0, np.inf), ("only goes down", -np.inf, 0)
    for columns, (phrase, down, up) in zip(constraints[:3], ways, strict=True):
        for column in (name for name in map(space.column, columns) if name not in space.unread):
            entry = space.fields[space.columns[column][0]]
            if down != up and entry.labels and not entry.is_flag:
                raise GlassfoldError(
                    f"{column!r} is a category, so it has no up and down. Take it out of "
                    "--only-up and --only-down; --fixed keeps it as it is."
                )

            def kept(i: int, entry: Any, down: float = down, up: float = up) -> Variable:
                """Limit a field to one direction. A missing value has no order, so it stays."""
                if not entry.has_order_at(row[i]):
                    return Variable.among([row[i]])
                return entry.present.between(row[i] + down, row[i] + up)

            space = space.changed(space.columns[column], kept)
            words.append(f"{column} {phrase}")
    words += [each.text for each in constraints.conditions]
    if most := constraints.max_changes:
        words.append(f"at most {counted(most, 'value')} may change")
    return narrowed(space, constraints.conditions), words


def _without_blanks(space: Space) -> Space:
    """Let no value become missing or an unnamed category, which nobody could act on, unless it has
    no other choice."""
    (row,) = space.rows

    def named(i: int, field: Field) -> Variable:
        kept, places = field.present, field.variable.starts
        if field.labels:
            labels = (field.labels[int(place)].rstrip("*") for place in places)
            kept = Variable.among(places[[label not in ("", OTHER) for label in labels]])
        kept = kept.including(row[i]) if field.variable.contains(row[i]) else kept
        return field.variable if kept.is_empty else kept

    return space.changed(range(len(row)), named)


class _Answer(NamedTuple):
    search: "_Search"
    point: Floats | None
    least: float
    guides: tuple[Guide, ...] = ()

    @property
    def distance(self) -> float:
        return np.inf if self.point is None else self.search.metric.at(self.point)

    @property
    def columns(self) -> list[str]:
        """The columns that change."""
        space = self.search.space
        is_changed = space.rows[0] != (space.rows[0] if self.point is None else self.point)
        return [name for name, places in space.columns.items() if is_changed[places].any()]

    @property
    def against_trend(self) -> list[str]:
        metric, fields = self.search.metric, self.search.space.fields
        places = [] if self.point is None else metric.is_against(self.point[None])[0]
        return [fields[i].column for i in np.flatnonzero(places)]


@final
@dataclass(frozen=True)
class _Search:
    """The search for the nearest row of `space` that meets a goal. If it `is_practical`, the row
    must clear the goal by its margin, and have round values in the columns that change."""

    model: ProofModel
    space: Space
    words: list[str]
    goal: Goal
    sticks: Yardsticks
    metric: Metric
    seed: int
    is_practical: bool = False

    def practical(self) -> "_Search":
        return replace(self, space=_without_blanks(self.space), is_practical=True)

    def keeping(self, column: str) -> "_Search":
        space, words = self.space, [*self.words, f"{column} stays as it is"]
        kept = space.changed(space.columns[column], lambda i, _: Variable.among(space.rows[:, i]))
        return replace(self, space=kept, words=words)

    def allows_own(self, places: Sequence[int]) -> bool:
        return all(self.space.fields[i].variable.contains(self.metric.origin[i]) for i in places)

    @property
    def is_met(self) -> bool:
        """Whether the row itself is an answer."""
        network = self.model.encoded_net(self.space.encoders[0], self.goal.decides)
        is_allowed = self.allows_own(range(len(self.space.fields)))
        return is_allowed and bool(self.goal.exact.violates(network.run(self.space.rows))[0])

    @property
    def steps(self) -> Steps:
        return Steps(self.space.domain, self.sticks.steps * self.is_practical, self.metric.origin)

    def run(self, clock: Clock, patience: float = 1.0) -> _Answer:
        steps, goal = self.steps, self.goal
        network = steps.network(self.model.encoded_net(self.space.encoders[0], goal.decides))
        given = goal.cleared if self.is_practical else goal.exact, steps.metric(self.metric)
        counts, least = find_nearest(steps.domain, network, *given, clock, self.seed, patience)
        least /= self.space.most_copies  # the metric counts a cell once for each field it fills
        guides = (x._replace(values=steps.values(x.values, x.variables)) for x in take_guides())
        answer = _Answer(self, None if counts is None else steps.values(counts), least, (*guides,))
        # The row itself is no answer, so something must change.
        return answer._replace(least=min(max(least, CHARGE), answer.distance))


def _alternatives(answer: _Answer, clock: Clock) -> Iterator[_Answer]:
    """Yield further answers. Each is the nearest that keeps one more column as it is, among those
    that the answer before it changes. So none changes all the columns of an earlier one."""
    is_sensible = not answer.against_trend
    while True:
        search, tried = answer.search, list[_Answer]()
        columns = [name for name in answer.columns if search.allows_own(search.space.columns[name])]
        clock.restart()
        for done, column in enumerate(columns):
            tried.append(search.keeping(column).run(clock.share(1 / (len(columns) - done))))
        tried = [a for a in tried if a.point is not None and not (is_sensible and a.against_trend)]
        if not tried:
            return
        yield (answer := min(tried, key=lambda each: each.distance))


def _drafts(answer: _Answer) -> tuple[Draft, ...]:
    (search, point, least, guides), goal = answer, answer.search.goal.stated
    if (columns := Columns.of(search.space, search.model.task)) is None:
        return ()
    steps, metric, arrays = search.steps, search.metric, columns.rows()
    variables = [
        each._replace(starts=steps.values(each.starts, i), stops=steps.values(each.stops, i))
        for i, each in enumerate(steps.domain.variables)
    ]
    given = {"verdict": PROVED, "region": columns.region(variables, steps.sizes)}
    if not least:  # the row meets the goal as it is
        return (
            Draft(
                given | {"claim": goal | {"kind": "always" if "class" in goal else "range"}}, arrays
            ),
        )
    places, least = columns.places.items(), float(f"{least * (1 - 1e-6):.7g}")
    claim = {"kind": "nearest", "goal": goal, "margin": search.goal.margin * search.is_practical}
    claim |= {"least": finite(least), "most_changes": finite(metric.most_changes)}
    claim["scales"] = {
        name: metric.scales[i] * columns.unit(i) for name, i in places if metric.scales[i]
    }
    claim["trends"] = {
        name: int(metric.directions[i]) for name, i in places if metric.directions[i]
    }
    arrays |= {} if point is None else {"witnesses": columns.cells(point[None, None])}
    weaker = tuple({"least": min(least, len(places)) * share} for share in (0.95, 0.7, 0.4))
    if guides and (merges := guides[0].merges):
        rounds = (np.insert(pairs, 0, number, axis=1) for number, pairs in enumerate(merges))
        arrays["merges"] = np.vstack([*rounds]).astype(np.int32)
    return (Draft(given | {"claim": claim}, arrays, weaker=weaker, guides=columns.guides(guides)),)


def _result(answer: _Answer) -> Counterfactual:
    """Write an answer in the user's columns."""
    search, point, least, _ = answer
    model, space, sticks = search.model, search.space, search.sticks
    (row,), number = space.rows, int(space.numbers[0])
    points, ids = np.array([row, row if point is None else point]), space.ids(number)
    (before, after), chances = model.predict(space.encoders[0], points)
    old, new = map(space.written, points)
    both = zip(cells_of(old).items(), cells_of(new).values(), strict=True)
    probability = None
    if model.classes and point is not None:
        label = model.classes.positive_class
        label = int((chances[1] - chances[0]).argmax()) if label is None else label
        was, becomes = chances[:, label].tolist()
        probability = {"class": model.classes.values()[label], "was": was, "becomes": becomes}

    def by_column(values: Floats) -> dict[str, float]:
        each = {name: float(values[places[0]]) for name, places in space.columns.items()}
        return {name: value for name, value in each.items() if value}

    heading = "the rows of the model's domain"
    heading += f" where {', '.join(search.words)}" * bool(search.words)
    return Counterfactual(
        counterfactual=None if point is None else ids | new if ids else new,
        prediction=None if point is None else after,
        distance=None if point is None else answer.distance,
        least_distance=least,
        changes=[{"feature": name, "was": a, "becomes": b} for (name, a), b in both if a != b],
        row=number,
        original_prediction=before,
        goal=search.goal.words,
        region=[heading, *space.described()],
        probability=probability,
        margin=search.goal.margin * search.is_practical,
        steps=by_column(search.steps.sizes),
        spreads=by_column(sticks.spreads),
        trends={n: "up" if way > 0 else "down" for n, way in by_column(sticks.directions).items()},
        against_trend=answer.against_trend,
        _is_practical=search.is_practical,
        _ids=ids,
        _drafts=_drafts(answer),
    )


def find_counterfactual(
    model: ProofModel,
    space: Space,
    goal: Goal,
    constraints: Constraints,
    count: int,
    clock: Clock,
    seed: int,
) -> Counterfactual:
    """Find up to `count` counterfactuals for the row in `space`, with the clock's time for each."""
    allowed, words = _constrain(space, constraints)
    sticks, most = yardsticks(model, space, goal), constraints.max_changes or np.inf
    metric = Metric(space.rows[0], sticks.spreads, sticks.directions, most)
    search = _Search(model, allowed, words, goal, sticks, metric, seed)
    if search.is_met:
        return _result(_Answer(search, space.rows[0], 0.0))
    clock.restart()
    answer = search.practical().run(clock, _PATIENCE)
    ruled_out = answer.least == np.inf
    if answer.point is None:  # only a proof about every row can show that the goal is out of reach
        practical, answer = answer, search.run(clock)
        is_open = answer.point is None and answer.least < np.inf
        answer = practical if is_open and practical.least < np.inf else answer
    others = zip(range(count - 1), _alternatives(answer, clock), strict=False)
    alternatives = [_result(other) for _, other in others]
    result = replace(_result(answer), alternatives=alternatives, _count=count, _ruled_out=ruled_out)
    return replace(result, _drafts=sum((each._drafts for each in alternatives), result._drafts))
