"""Proves that a text's prediction holds when its words are swapped for listed substitutes."""

from dataclasses import replace
from typing import Any

import numpy as np

from glassfold.data.kinds import Data
from glassfold.errors import GlassfoldError, counted
from glassfold.review.guarantees.guarantee import Guarantee
from glassfold.review.guarantees.proof_model import ProofModel
from glassfold.review.guarantees.regions import ClaimRegion, whole_region
from glassfold.review.guarantees.results import EVERY_RUN, summarise
from glassfold.review.guarantees.sufficient import stability_claim
from glassfold.review.origin import name_of
from glassfold.tasks.capabilities import SwapsWords
from glassfold.tasks.spaces.space import Space
from glassfold.verification.clock import Clock
from glassfold.verification.guarantees.jobs import ProofJob, prove_holds
from glassfold.verification.result import PROVED, REFUTED, Result, overall

_TURNS = 10  # a text may take so many times its even share of the time that is left


def prove_substitutions(
    model: ProofModel,
    data: Data,
    row: int | None,
    vary: Any,
    within: float | None,
    clock: Clock,
    seed: int,
) -> Guarantee:
    if model.classes is None and within is None:
        raise GlassfoldError(
            "This model predicts a number, so the proof needs a tolerance. Say how far the "
            "prediction may move, with --within AMOUNT."
        )
    spaces = SwapsWords.require(model.task, "Swapping words").substitution_spaces(data, row, vary)
    clock.restart()
    varying = [space for space in spaces.values() if space is not None]
    answers: dict[int, tuple[Space, Result]] = {}
    for done, space in enumerate(varying):
        turn = clock.share(min(1, _TURNS / (len(varying) - done)), is_chosen=False)
        answers[int(space.numbers[0])] = space, _answer(model, space, within, turn, seed)
    verdicts = {n: answers[n][1].verdicts[0] if n in answers else PROVED for n in spaces}
    which = f"row {row}" if row else f"each of {counted(len(spaces), 'row')}"
    words = [f"{which} of {name_of(data)}, with any of its words swapped for listed substitutes"]
    words += [f"{len(varying):,} of them have such words"] * (row is None)
    claim = "the predicted class does not change"
    if within is not None:
        claim = f"the prediction moves by at most {within:g}"
    share = float(np.mean([answers[n][1].shares[0] if n in answers else 1 for n in spaces]))
    rows = [{"row": number, "verdict": verdict} for number, verdict in verdicts.items()]
    result = Guarantee(
        str(overall([*verdicts.values()])), claim, words, EVERY_RUN, share, rows, _named=1
    )
    if result.verdict != REFUTED:
        return result
    space, answer = next(each for each in answers.values() if each[1].counterexamples)
    answer.counterexamples[0] = np.vstack([space.rows, answer.counterexamples[0]])
    result = summarise([model], claim, ClaimRegion.whole(space, words), answer, EVERY_RUN)
    violation = None if within is None or result.breach is None else result.breach - within
    return replace(result, rows=rows, proved_share=share, breach=violation)


def _answer(
    model: ProofModel, space: Space, within: float | None, clock: Clock, seed: int
) -> Result:
    if clock.is_up:
        return Result.unknown(1)
    network, specification = stability_claim(model, space, within)
    job = ProofJob(whole_region(space), network, clock, seed)
    return prove_holds(job, replace(specification, slack=None))
