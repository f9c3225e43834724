"""Proves a reviewer's claims, which are written in the model's own columns."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, final

import numpy as np

from glassfold.data.kinds import Data
from glassfold.errors import GlassfoldError, in_prose, listed
from glassfold.review.certificates.drafts import Json, finite, output_of
from glassfold.review.guarantees.guarantee import Guarantee
from glassfold.review.guarantees.proof_model import ProofModel, parse_range, range_in_words
from glassfold.review.guarantees.regions import ClaimRegion, Group, region_of
from glassfold.review.guarantees.results import EVERY_RUN, summarise
from glassfold.review.origin import name_of
from glassfold.tasks.options import names_in
from glassfold.tasks.outputs import threshold_log_odds
from glassfold.tasks.spaces.conditions import ColumnCondition, conditions_of
from glassfold.tasks.spaces.space import Space
from glassfold.tasks.variation import amount
from glassfold.verification import specifications
from glassfold.verification.clock import Clock
from glassfold.verification.guarantees import jobs, pairs
from glassfold.verification.guarantees.cases import lattice
from glassfold.verification.guarantees.jobs import ProofJob
from glassfold.verification.result import PROVED, UNKNOWN, Result

Columns = str | Sequence[str] | None
Proof = Callable[[Clock], Guarantee]
FEW_POINTS = 4096  # of a domain, which can be tried one by one
_EXACT = "Proved for exact arithmetic: rounding can still swap two nearly equal predictions."

_SAME_STEPS = (
    "This proof allows for floating-point rounding. It takes a part that two runs share to give "
    "the same numbers in both."
)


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
    # Whether it is a claim of a file. Its ignored columns then vary together, and its result has a
    # verdict but need have no bounds.
    is_named: bool = False

    def __bool__(self) -> bool:
        columns = self.increasing, self.decreasing, self.ignores
        others = self.range, self.always, self.agrees_with
        return any(map(names_in, columns)) or any(claim is not None for claim in others)


def prepare_claims(
    model: ProofModel, claims: Claims, data: Data | None, row: int | None, seed: int
) -> list[Proof]:
    """Check the claims against the model, and return a proof to run for each."""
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
    if not claims:
        raise GlassfoldError(
            "No claim was given to prove. Give --increasing, --decreasing, --ignores, --range, "
            "--always, --agrees-with or --claims. Or give DATA with --vary or --radius, to prove "
            "that its predictions hold when the inputs change."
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
    return proofs


def prove_in_turn(proofs: Sequence[Proof], clock: Clock) -> list[Guarantee]:
    """Run the proofs, each with an equal share of the time that is left."""
    return [prove(clock.share(1 / (len(proofs) - done))) for done, prove in enumerate(proofs)]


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
            names = [*map(self.space.free_column, names_in(columns))]
            inputs = [*dict.fromkeys(name for name in names if name not in self.space.unread)]
            is_joint = claims.is_named and not sign
            for column in names:
                if column in self.space.unread:
                    yield partial(self._prove_unread, column, sign)
                elif sign:
                    label = model.label(claims.output)
                    yield partial(self._prove_order, self._in_order(column), column, sign, label)
                elif not is_joint or column == inputs[0]:
                    free = inputs if is_joint else [column]
                    yield partial(self._prove_ignored, self._region(free), free, self._within)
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

    def _region(self, free: Sequence[str] = (), is_ordered: bool = False) -> ClaimRegion:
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
        return self._region([column], is_ordered=True)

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

    def _by_cases(
        self,
        region: ClaimRegion,
        clock: Clock,
        prove: Callable[[ProofJob], bool],
        decides: bool = False,
    ) -> Result | None:
        """Try a proof by cases, if the network has steps that keep claims. Return None if that
        fails, which says nothing against the claim."""
        if not getattr(self.model.task, "steps", ()):
            return None
        model, encoder = self.model, region.space.encoders[0]
        network = model.encoded_net(encoder, True) if decides else model.encoded_logits(encoder)
        share = clock.share(0.4)
        if not all(prove(ProofJob(g.region, network, share, self.seed)) for g in region.groups):
            return None
        return Result(np.full(region.size, PROVED, object), np.ones(region.size))

    def _claim(self, column: str, sign: int) -> str:
        if sign:
            measure = self.model.measure(self.model.label(self.claims.output))
            return f"{measure} never {'falls' if sign > 0 else 'rises'} as {column} rises"
        if (within := self._within) is None:
            return f"{column} never changes the decision"
        return f"{column} never moves {self._compared}" + f" by more than {within:g}" * (within > 0)

    def _stated(self, columns: Sequence[str], sign: int = 0) -> Json:
        """Return an order as a certificate has it, or with no `sign`, that columns are ignored."""
        if not sign:
            return {"kind": "ignores", "columns": [*columns], "within": self._within}
        output = output_of(self.model.task, self.model.label(self.claims.output))
        return {"kind": "order", "columns": [*columns], "sign": sign, "output": output}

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
        answer, stated = Result.no_difference(region.size), self._stated([column], sign)
        result = summarise([self.model], claim, region, answer, rounding, stated=stated)
        strengths = [{"column": name, "strength": strength} for name, strength in proxies or ()]
        return replace(result, _details={"is_input": False, "proxies": strengths})

    def _prove_order(
        self, region: ClaimRegion, column: str, sign: int, label: int | None, clock: Clock
    ) -> Guarantee:
        model, places = self.model, region.space.columns[column]
        prove = partial(pairs.prove_monotone, variables=places, scores=sign * model.scores(label))
        by_cases = partial(lattice.never_falls, variables=places, label=label or 0, sign=sign)
        answer = self._by_cases(region, clock, by_cases) or self._answer(region, clock, prove)
        claim, stated = self._claim(column, sign), self._stated([column], sign)
        result = summarise([self.model], claim, region, answer, _EXACT, label, stated)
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
        self, region: ClaimRegion, columns: list[str], within: float | None, clock: Clock
    ) -> Guarantee:
        places = [place for column in columns for place in region.space.columns[column]]

        def ask(within: float | None, clock: Clock) -> Result:
            tolerance = self.model.tolerance(within)
            prove = partial(pairs.prove_ignored, variables=places, tolerance=tolerance)
            return self._answer(region, clock, prove, within is None)

        claim = self._claim("changing " * (len(columns) > 1) + in_prose(columns), 0)
        by_cases = partial(lattice.hardly_moves, variables=places, amount=within or 0)
        if within is None and self.model.classes:
            threshold = threshold_log_odds(self.model.classes)
            by_cases = partial(lattice.keeps_decision, variables=places, threshold=threshold)
        stated = self._stated(columns)
        if answer := self._by_cases(region, clock, by_cases):
            return summarise([self.model], claim, region, answer, _SAME_STEPS, stated=stated)
        return self._prove_close(claim, stated, region, ask, clock)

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

        def by_cases(job: ProofJob) -> bool:
            if not within or job.domain.counts(job.domain.box)[0] <= FEW_POINTS:
                return False
            theirs = other.from_origin_of(self.model).encoded_logits(region.space.encoders[1])
            return lattice.stays_near(job, theirs, within)

        stated = {"kind": "agrees", "within": within}
        if answer := self._by_cases(region, clock, by_cases):
            return summarise([self.model, other], claim, region, answer, _SAME_STEPS, stated=stated)
        return self._prove_close(claim, stated, region, ask, clock, other)

    def _prove_close(
        self,
        claim: str,
        stated: Json,
        region: ClaimRegion,
        ask: Callable[[float | None, Clock], Result],
        clock: Clock,
        *others: ProofModel,
    ) -> Guarantee:
        """Prove or refute that two predictions are the same class, or at most `within` apart.

        If the claim is about the whole domain or just one row, also bound their greatest
        difference.
        """
        is_one, within = region.size == 1, self._within
        answer = sized = ask(within, clock.share(0.9) if is_one and within is None else clock)
        if is_one and within is None and not self.claims.is_named:
            sized = ask(np.inf, clock.share(1, is_chosen=False))
        result = summarise([self.model, *others], claim, region, answer, EVERY_RUN, stated=stated)
        if result.breach is not None:
            result = replace(result, breach=None if within is None else result.breach - within)
        is_sized = is_one and (within is not None or sized is not answer)
        if not is_sized or sized.greatest_difference is None:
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
        ends = model.to_scores(low, high)
        spec = specifications.score_between(model.scores(label), *ends)
        prove = partial(jobs.prove_holds, specification=spec)
        scores = model.to_log_odds(ends) if model.target.outputs > 2 else ends
        by_cases = partial(lattice.stays_in_range, label=label or 0, low=scores[0], high=scores[1])
        of_cases = self._by_cases(region, clock, by_cases) if np.isfinite(ends).any() else None
        answer = of_cases or self._answer(region, clock, prove)
        claim = f"{model.measure(label)} is always {range_in_words(low, high)}"
        stated: Json = {"kind": "range", "output": output_of(model.task, label)}
        stated |= {"low": finite(low), "high": finite(high)}
        result = summarise([self.model], claim, region, answer, EVERY_RUN, label, stated)
        if result.counterexample is not None:
            (value,) = result._answers[-1][1]
            result = replace(result, breach=max(low - value, value - high))
        possible = (0, 1) if model.classes else (-np.inf, np.inf)
        if of_cases and region.size == 1:  # it proves the claim's own ends, and searches for none
            return replace(result, proved_range=np.clip([low, high], *possible).tolist())
        if answer.found is None or answer.proved is None:
            return result
        seen, proved = (model.to_units(a[0] * [1, -1]) for a in (answer.found, answer.proved))
        proved = np.nextafter(proved, [-np.inf, np.inf]).clip(*possible)
        if np.isinf([low, high]).all():  # then the range that was proved is all that is claimed
            result = replace(result, _drafts=tuple(d.with_range(*proved) for d in result._drafts))
        return replace(result, found_range=seen.tolist(), proved_range=proved.tolist())

    def _prove_class(self, region: ClaimRegion, label: int, clock: Clock) -> Guarantee:
        target: Any = self.model.target
        specification = specifications.always(label, target.outputs)
        prove = partial(jobs.prove_holds, specification=specification)
        by_cases = self._by_cases(region, clock, partial(lattice.always_chooses, label=label), True)
        answer = by_cases or self._answer(region, clock.share(0.9), prove, decides=True)
        claim = f"the decision is always {target.labels[label]!r}"
        stated = {"kind": "always", "class": target.labels[label]}
        result = summarise([self.model], claim, region, answer, EVERY_RUN, label, stated)
        if region.size > 1 or by_cases or self.claims.is_named:
            return result
        sized = self._prove_range(region, -np.inf, np.inf, label, clock.share(1, is_chosen=False))
        return replace(result, found_range=sized.found_range, proved_range=sized.proved_range)
