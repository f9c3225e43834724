"""`explain --sufficient`: the columns, or the pixels, whose values alone fix a prediction."""

from dataclasses import dataclass, field
from typing import Any, final

import numpy as np

from glassfold.core.term import Network
from glassfold.drawing.pictures import as_text
from glassfold.errors import GlassfoldError, aligned, counted, format_ids
from glassfold.ndarrays import Floats
from glassfold.review.certificates.drafts import Columns, Draft, Json, output_of
from glassfold.review.certificates.status import Status, in_words
from glassfold.review.guarantees.proof_model import ProofModel
from glassfold.review.proofs import as_json, cell
from glassfold.tasks.spaces.conditions import ColumnCondition, narrowed
from glassfold.tasks.spaces.space import Space
from glassfold.tasks.subject import Subject
from glassfold.tasks.variation import Perturbation, amount
from glassfold.verification import specifications
from glassfold.verification.claims import keeps_class
from glassfold.verification.clock import Clock
from glassfold.verification.guarantees.abduction import (
    SufficientSet,
    find_sufficient,
    free_features,
)
from glassfold.verification.guarantees.bounds.encoded import EncodedNet
from glassfold.verification.guarantees.bounds.frontier import Frontier
from glassfold.verification.guarantees.trails import take_guides
from glassfold.verification.inputs import around
from glassfold.verification.result import PROVED
from glassfold.verification.specifications import Specification
from glassfold.verification.verify import Verifier

SECONDS, SECONDS_FOR_A_PICTURE = 5.0, 60.0


@final
@dataclass(frozen=True, eq=False, repr=False)
class SufficientReason:
    """The result of `Model.explain` with `sufficient`: features whose values alone fix a
    prediction. While they keep those values, the statement about the prediction (`claim`) holds for
    all values of the other features, within the ranges that `region` describes."""

    sufficient: list[str]
    minimal: bool  # whether it is proved that none of them can be dropped
    needed: list[str]  # those that are proved necessary
    row: int
    prediction: Any
    claim: str
    region: list[str]
    values: dict[str, Any]  # of the sufficient features
    _features: int = 0
    _ids: dict[str, Any] = field(default_factory=dict)
    _picture: Floats | None = None  # with the sufficient pixels beside it
    _drafts: tuple[Draft, ...] = ()  # of its certificate
    certificate: Status | None = field(default=None, kw_only=True)

    def to_dict(self) -> dict[str, Any]:
        """Return what `glassfold explain --sufficient --json` prints."""
        public = {key: value for key, value in vars(self).items() if not key.startswith("_")}
        return as_json(public | ({"ids": self._ids} if self._ids else {}))

    def __repr__(self) -> str:
        return "\n\n".join(filter(None, [self._in_words(), in_words(self.certificate)]))

    def _in_words(self) -> str:
        noun = "column" if self._picture is None else "pixel"
        lines = [f"Row {self.row}{format_ids(self._ids)}: the model says {cell(self.prediction)}."]
        if not self.sufficient:
            return f"{lines[0]}\nIt is proved that {self.claim} for {self.region[0]}."
        lines.append(
            f"It is proved that {self.claim} while these {len(self.sufficient):,} of "
            f"{counted(self._features, noun)} keep their values, for {self.region[0]}:\n"
        )
        if self._picture is None:
            marks = ("" if name in self.needed else "  (may not be needed)" for name in self.values)
            table = aligned([[f"  {name}", cell(x)] for name, x in self.values.items()]).split("\n")
            lines += [line + mark for line, mark in zip(table, marks, strict=True)]
        else:
            lines += map("   ".join, zip(*map(as_text, self._picture), strict=True))
        ending = "None can be dropped: each has a counterexample."
        doubt = f"Proved necessary: {len(self.needed):,} of them. More time may drop others."
        return "\n".join([*lines, "", ending if self.minimal else doubt])


def stability_claim(
    model: ProofModel, space: Space, within: float | None
) -> tuple[EncodedNet, Specification]:
    """Return the network and specification for the claim that one row's prediction stays the same.

    The row is the one in `space`. Without `within`, its predicted class must not change. With it,
    the predicted number, or that class's probability, may move by at most `within`.
    """
    (encoder,), count = space.encoders, model.target.outputs
    deciding = model.encoded_net(encoder, decides=True)
    label = int(deciding.run(space.rows).argmax()) if model.classes else None
    if within is None and label is not None:
        return deciding, specifications.always(label, count)
    if within is None:
        raise GlassfoldError(
            "This model predicts a number, so the proof needs a tolerance. Say how far the "
            "prediction may move, with --within AMOUNT."
        )
    net, scores, within = model.encoded_net(encoder), model.scores(label), amount("within", within)
    value = float(model.to_units(net.run(space.rows)[0] @ scores))
    ends = value - within, min(value + within, 1 if model.classes else np.inf)
    return net, specifications.score_between(scores, *model.to_scores(*ends))


def include_row(space: Space) -> Space:
    """Widen the domain to include the values of the row being explained, even any unseen in
    training."""
    (row,) = space.rows
    return space.changed(range(len(row)), lambda i, f: f.variable.including(row[i]))


def _drafts(
    model: ProofModel, space: Space, within: float | None, found: SufficientSet
) -> tuple[Draft, ...]:
    if (columns := Columns.of(space, model.task)) is None:
        return ()
    kept, _, witnesses, columns.rankings = found
    names, arrays = list(space.columns), columns.rows()
    claim: Json = {
        "kind": "steady",
        "columns": [name for i, name in enumerate(names) if i not in kept],
    }
    labels = model.encoded_net(space.encoders[0], True).run(space.rows).argmax(1)
    claim |= {
        "within": None if within is None else float(within),
        "share": 0.0,
        "output": output_of(model.task, 0 if within is None else int(labels[0])),
    }
    if witnesses:
        claim["needed"] = [names[i] for i in witnesses]
        arrays["witnesses"] = columns.cells(np.array([*witnesses.values()]))[:, None]
    given = {"verdict": PROVED, "claim": claim, "region": columns.region(space.domain.variables)}
    return (Draft(given, arrays, guides=columns.guides(take_guides()), labels=labels),)


def sufficient_columns(
    model: ProofModel,
    space: Space,
    conditions: list[ColumnCondition],
    within: float | None,
    clock: Clock,
    seed: int,
) -> SufficientReason:
    (row,), number, columns = space.rows, int(space.numbers[0]), space.columns
    for condition in conditions:
        if not condition.holds(row[columns[condition.column]]).all():
            raise GlassfoldError(
                f"Row {number} does not meet {condition.text!r}. Give --where only conditions "
                "that hold for the row to explain."
            )
    space = narrowed(include_row(space), conditions)
    network, specification = stability_claim(model, space, within)
    (prediction,), _ = model.predict(space.encoders[0], space.rows)
    frontier, names = Frontier(space.domain, network), list(columns)
    clock.restart()
    if frontier.forests and not clock.is_chosen:  # listing the leaves is part of the wait
        clock = clock.share(0.85)
    found = find_sufficient(frontier, specification, row, [*columns.values()], clock, seed)
    kept, needed = found.kept, found.needed
    values = {
        names[i]: [space.fields[at].written(row[at]) for at in columns[names[i]]] for i in kept
    }
    claim = f"the decision is {prediction!r}"
    if within is not None:
        what = f"the probability of {prediction!r}" if model.classes else "the prediction"
        claim = f"{what} stays within {within:g} of what it is"
    others = space.described(name for name in names if name not in values)
    return SufficientReason(
        list(values),
        kept == needed,
        [names[i] for i in needed],
        number,
        prediction,
        claim,
        ["any values of the others in the model's domain", *others],
        {name: cells[0] if len(cells) == 1 else cells for name, cells in values.items()},
        len(names),
        space.ids(number),
        _drafts=_drafts(model, space, within, found),
    )


def sufficient_pixels(
    net: Network, subject: Subject, row: int, perturbation: Perturbation, clock: Clock, seed: int
) -> SufficientReason:
    """Find pixels whose values alone fix an image's class while all the others are perturbed. Those
    that matter least by the gradient are dropped first."""
    position, verifier = subject.position_of(row), Verifier(net)
    (picture,), (radius, *limits) = subject.inputs(np.array([position]))[0], perturbation.near
    scores, graph = np.asarray(net(picture)), verifier._graph()
    rival, label = np.argsort(scores, kind="stable")[-2], int(scores.argmax())
    lead = np.eye(len(scores))[[label]] - np.eye(len(scores))[[rival]]
    slopes = graph.gradient(graph.values(picture.reshape(1, -1).astype(float)), lead)
    slopes = slopes.reshape(picture.shape)
    harms = abs(slopes * (np.clip(picture - radius * np.sign(slopes), *limits) - picture)).sum(-1)

    def mask(pixels: list[int]) -> Floats:
        return 1.0 * np.isin(np.arange(harms.size), pixels).reshape(*harms.shape, 1)

    def ask(free: list[int], seconds: float) -> str:
        region = around(picture[None], radius * mask(free), limits=(limits[0], limits[1]))
        how: Any = {"timeout": seconds, "seed": seed, "progress": False}
        return str(verifier.verify(region, keeps_class(label), **how).verdict)

    order = np.argsort(harms, axis=None, kind="stable").tolist()
    kept, needed, *_ = free_features(order, ask, clock)
    features, classes = subject.picture(position).features(), subject.outputs.labels
    prediction = label if classes is None else classes.values()[label]
    return SufficientReason(
        [features[i].name for i in kept],
        kept == needed,
        [features[i].name for i in needed],
        row,
        prediction,
        f"the class is {prediction!r}",
        [f"any change of the others by up to {radius:g}"],
        {features[i].name: float(picture.reshape(harms.size, -1)[i].mean()) for i in kept},
        harms.size,
        _picture=np.array([picture, np.broadcast_to(mask(kept), picture.shape)]),
    )
