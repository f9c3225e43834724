"""Proves a reviewer's claims, which are written in the model's own columns."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, final

import numpy as np

from glassfold.data.kinds import Data
from glassfold.errors import GlassfoldError, listed
from glassfold.review.guarantees.guarantee import Guarantee, combine_guarantees
from glassfold.review.guarantees.proof_model import ProofModel, parse_range, range_in_words
from glassfold.review.guarantees.regions import ClaimRegion, Group, region_of
from glassfold.review.guarantees.results import EVERY_RUN, summarise
from glassfold.review.origin import name_of
from glassfold.tasks.capabilities import trained_claims_of
from glassfold.tasks.options import names_in
from glassfold.tasks.spaces.conditions import ColumnCondition, conditions_of
from glassfold.tasks.spaces.space import Space
from glassfold.tasks.variation import amount
from glassfold.verification import specifications
from glassfold.verification.clock import Clock
from glassfold.verification.guarantees import jobs, pairs
from glassfold.verification.guarantees.jobs import ProofJob
from glassfold.verification.result import UNKNOWN, Result

Columns = str | Sequence[str] | None
Proof = Callable[[Clock], Guarantee]
_EXACT = "Proved for exact arithmetic: rounding can still swap two nearly equal predictions."


@final
@dataclass(frozen=True)
class Claims:
    """The claims given to `Model.verify`, with their options: a tolerance (`within`), conditions on
    the inputs (`where`), and the class whose probability is meant (`output`)."""

    increasing: Columns = None
    decreasing: Columns = None
    ignores: Columns = None
    range: Any = None
    always: Any = None
    agrees_with: ProofModel | None = None
    within: Any = None
    where: Columns = None
    output: Any = None

    def __bool__(self) -> bool:
        columns = self.increasing, self.decreasing, self.ignores
        others = self.range, self.always, self.agrees_with
        return any(map(names_in, columns)) or any(claim is not None for claim in others)


def prove_claims(
    model: ProofModel, claims: Claims, data: Data | None, row: int | None, clock: Clock, seed: int
) -> Guarantee:
    """Prove or refute the claims, sharing the time limit among them. If none is given, check those
    that the model was trained to satisfy, such as monotone columns."""
    if claims.within is not None and not (names_in(claims.ignores) or claims.agrees_with):
        raise GlassfoldError(
            "`within` goes only with the claims `ignores` and `agrees_with`, where it says how far "
            "two predictions may differ. Leave it out, or add one of those."
        )
    is_measured = (
        names_in(claims.increasing) + names_in(claims.decreasing) or claims.range is not None
    )
    if claims.output is not None and not is_measured:
        raise GlassfoldError(
            "`output` goes only with the claims `increasing`, `decreasing` and `range`, where it "
            "names the class whose probability is meant. Leave it out, or add one of those."
        )
    if row is not None and data is None:
        raise GlassfoldError(
            "--row was given without data. To prove a claim about one row, give the data that "
            "holds it."
        )
    if not claims and not (claims := replace(claims, **trained_claims_of(model.task))):
        raise GlassfoldError(
            "No claim was given to prove. Give --increasing, --decreasing, --ignores, --range, "
            "--always or --agrees-with. Or give DATA with --vary or --radius, to prove that its "
            "predictions hold when the inputs change."
        )
    source, proofs = None if data is None else name_of(data), list[Proof]()
    data = None if data is None else model.task.read(data)

    def prover(other: ProofModel | None) -> _ClaimProver:
        space = model.space(data, row, other)
        return _ClaimProver(model, claims, space, conditions_of(space, claims.where), source, seed)

    if replace(claims, agrees_with=None):
        proofs += prover(None).proofs()
    if (other := claims.agrees_with) is not None:
        _check_comparable(model, other, data)
        proofs.append(prover(other).agreement(other))
    results = list[Guarantee]()
    clock.restart()
    for done, prove in enumerate(proofs):
        results.append(prove(clock.share(1 / (len(proofs) - done))))
    return combine_guarantees(results)


def _check_comparable(model: ProofModel, other: ProofModel, data: Data | None) -> None:
    if not getattr(data, "has_header", True) and list(model.trained_on) != list(other.trained_on):
        raise GlassfoldError(
            "The data has no header, and the two models would name its columns differently. Name "
            "them with --columns."
        )
    kinds = [each.classes.labels if each.classes else () for each in (model, other)]
    if type(model.task) is not type(other.task) or kinds[0] != kinds[1]:
        descriptions = (
            f"a {m.task.name} model of {listed(labels) or 'a number'}"
            for m, labels in zip((model, other), kinds, strict=True)
        )
        raise GlassfoldError(
            "These models cannot be compared: one is {}, and the other {}.".format(*descriptions)
        )


@final
@dataclass(frozen=True)
class _ClaimProver:
    """Prepares a proof for each claim, so that all are validated before any proof starts."""

    model: ProofModel
    claims: Claims
    space: Space
    conditions: list[ColumnCondition]
    source: str | None
    seed: int

    def proofs(self) -> Iterator[Proof]:
        claims, model = self.claims, self.model
        for sign, columns in (1, claims.increasing), (-1, claims.decreasing), (0, claims.ignores):
            for column in map(self.space.free_column, names_in(columns)):
                if column in self.space.unread:
                    yield partial(self._prove_unread, column, sign)
                elif sign:
                    label = model.label(claims.output)
                    yield partial(self._prove_order, self._in_order(column), column, sign, label)
                else:
                    yield partial(self._prove_ignored, self._region(column), column, self._within)
        if claims.range is not None:
            ends = parse_range(claims.range)
            model.to_scores(*ends)
            yield partial(self._prove_range, self._region(), *ends, model.label(claims.output))
        if claims.always is not None:
            yield partial(self._prove_class, self._region(), model.label(claims.always) or 0)

    def agreement(self, other: ProofModel) -> Proof:
        return partial(self._prove_agreement, self._region(), other, self._within)

    @property
    def _within(self) -> float | None:
        """How far two predictions may differ, or None if only the predicted class must match."""
        if self.claims.within is None:
            return None if self.model.classes else 0.0
        return amount("within", self.claims.within)

    def _region(self, free: str | None = None, is_ordered: bool = False) -> ClaimRegion:
        return region_of(self.space, self.conditions, free, self.source, is_ordered)

    def _in_order(self, column: str) -> ClaimRegion:
        places = self.space.columns[column]
        field = self.space.fields[places[0]]
        if field.seconds or (field.labels and not field.is_flag):
            why = "a date, whose month and weekday repeat" if field.seconds else "a category"
            raise GlassfoldError(
                "--increasing and --decreasing must name a column with ordered values, but "
                f"{column!r} is {why}, so it has no order."
            )
        return self._region(column, is_ordered=True)

    def _answer(
        self,
        region: ClaimRegion,
        clock: Clock,
        ask: Callable[[ProofJob], Result],
        decides: bool = False,
    ) -> Result:
        """Run the proof `ask` over the whole region, and return one merged result.

        Rows in which the varied column has the same range are proved together, as one group. The
        first group usually has most of the rows, so it may take most of the time.
        """
        network, groups = self.model.encoded_net(region.space.encoders[0], decides), region.groups

        def of_group(group: Group, clock: Clock) -> Result:
            return ask(ProofJob(group.region, network, clock, self.seed, len(groups) > 1))

        if len(groups) == 1:
            return of_group(groups[0], clock)
        answer = Result.unknown(region.size)
        for done, group in enumerate(groups):
            if not clock.is_up:
                share = min(1, 4 / (len(groups) - done)) if done else 0.75
                answer.copy_in(group.positions, of_group(group, clock.share(share)))
        return answer

    def _claim(self, column: str, sign: int) -> str:
        if sign:
            measure = self.model.measure(self.model.label(self.claims.output))
            return f"{measure} never {'falls' if sign > 0 else 'rises'} as {column} rises"
        if (within := self._within) is None:
            return f"{column} never changes the decision"
        return f"{column} never moves {self._compared}" + f" by more than {within:g}" * (within > 0)

    @property
    def _compared(self) -> str:
        if self.model.classes is None or self.model.has_odds:
            return self.model.measure(self.model.label(None))
        return "any class's probability"

    def _prove_unread(self, column: str, sign: int, _: Clock) -> Guarantee:
        """Return the trivial proof of a claim about a column that the model never reads, with a
        warning of any inputs that are proxies for it."""
        region, proxies = self._region(), self.model.proxies.get(column)
        names = [name for name, _ in proxies or ()]
        remark = (
            f"But {listed(names)} {'stands' if len(names) == 1 else 'stand'} in for it, so people "
            f"who differ in {column} may still be treated differently."
            if names
            else "No single input was found to stand in for it in training."
            if proxies is not None
            else "Other inputs may stand in for it: `report --protected` names them."
        )
        claim = f"{column} is not an input, so with all inputs fixed, {self._claim(column, sign)}"
        rounding = f"The model never reads {column}. {remark}"
        result = summarise([self.model], claim, region, Result.no_difference(region.size), rounding)
        strengths = [{"column": name, "strength": strength} for name, strength in proxies or ()]
        return replace(result, _details={"is_input": False, "proxies": strengths})

    def _prove_order(
        self, region: ClaimRegion, column: str, sign: int, label: int | None, clock: Clock
    ) -> Guarantee:
        model, places = self.model, region.space.columns[column]
        prove = partial(pairs.prove_monotone, variables=places, scores=sign * model.scores(label))
        answer = self._answer(region, clock, prove)
        result = summarise([self.model], self._claim(column, sign), region, answer, _EXACT, label)
        if result.verdict != UNKNOWN or answer.greatest_difference is None:
            return result
        # A probability's slope is at most a quarter of that of its log-odds.
        width = max(np.ptp(region.groups[0].region.domain.variables[i].ends) for i in places)
        width /= 4 if model.has_odds else 1
        most = min(
            answer.greatest_difference[1] * float(width), np.inf if model.classes is None else 1.0
        )
        measure = f"in the wrong direction, {result._measure}"
        return replace(result, proved_difference=most, found_difference=0.0, _measure=measure)

    def _prove_ignored(
        self, region: ClaimRegion, column: str, within: float | None, clock: Clock
    ) -> Guarantee:
        def ask(within: float | None, clock: Clock) -> Result:
            places, tolerance = region.space.columns[column], self.model.tolerance(within)
            prove = partial(pairs.prove_ignored, variables=places, tolerance=tolerance)
            return self._answer(region, clock, prove, within is None)

        return self._prove_close(self._claim(column, 0), region, ask, within, clock)

    def _prove_agreement(
        self, region: ClaimRegion, other: ProofModel, within: float | None, clock: Clock
    ) -> Guarantee:
        def ask(within: float | None, clock: Clock) -> Result:
            if self.model.is_same_as(other):
                return Result.no_difference(region.size)
            theirs, tolerance = region.space.encoders[1], self.model.tolerance(within)
            network = other.from_origin_of(self.model).encoded_net(theirs, within is None)
            prove = partial(pairs.prove_agreement, other=network, tolerance=tolerance)
            return self._answer(region, clock, prove, within is None)

        claim = f"{other.name} makes the same decision"
        if within is not None:
            claim = f"{self._compared} is within {within:g} of that of {other.name}"
        return self._prove_close(claim, region, ask, within, clock, other)

    def _prove_close(
        self,
        claim: str,
        region: ClaimRegion,
        ask: Callable[[float | None, Clock], Result],
        within: float | None,
        clock: Clock,
        *others: ProofModel,
    ) -> Guarantee:
        """Prove or refute that two predictions are the same class, or at most `within` apart.

        If the claim is about the whole domain or just one row, also bound their greatest
        difference.
        """
        is_one = region.size == 1
        answer = sized = ask(within, clock.share(0.9) if is_one and within is None else clock)
        if is_one and within is None:
            sized = ask(np.inf, clock.share(1, is_chosen=False))
        result = summarise([self.model, *others], claim, region, answer, EVERY_RUN)
        if result.breach is not None:
            result = replace(result, breach=None if within is None else result.breach - within)
        if not is_one or sized.greatest_difference is None:
            return result
        seen, most = np.clip(
            sized.greatest_difference, 0, 1 if self.model.classes else np.inf
        ).tolist()
        return replace(
            result, found_difference=seen, proved_difference=most, _measure=self._compared
        )

    def _prove_range(
        self, region: ClaimRegion, low: float, high: float, label: int | None, clock: Clock
    ) -> Guarantee:
        model = self.model
        spec = specifications.score_between(model.scores(label), *model.to_scores(low, high))
        answer = self._answer(region, clock, partial(jobs.prove_holds, specification=spec))
        claim = f"{model.measure(label)} is always {range_in_words(low, high)}"
        result = summarise([self.model], claim, region, answer, EVERY_RUN, label)
        if result.counterexample is not None:
            (value,) = result._answers[-1][1]
            result = replace(result, breach=max(low - value, value - high))
        if answer.found is None or answer.proved is None:
            return result
        seen, proved = (model.to_units(a[0] * [1, -1]) for a in (answer.found, answer.proved))
        proved = np.nextafter(proved, [-np.inf, np.inf]).clip(
            *(0, 1) if model.classes else (None, np.inf)
        )
        return replace(result, found_range=seen.tolist(), proved_range=proved.tolist())

    def _prove_class(self, region: ClaimRegion, label: int, clock: Clock) -> Guarantee:
        target: Any = self.model.target
        specification = specifications.always(label, target.outputs)
        prove = partial(jobs.prove_holds, specification=specification)
        answer = self._answer(region, clock.share(0.9), prove, decides=True)
        claim = f"the decision is always {target.labels[label]!r}"
        result = summarise([self.model], claim, region, answer, EVERY_RUN, label)
        if region.size > 1:
            return result
        sized = self._prove_range(region, -np.inf, np.inf, label, clock.share(1, is_chosen=False))
        return replace(result, found_range=sized.found_range, proved_range=sized.proved_range)
