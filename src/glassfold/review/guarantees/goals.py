"""Translates the prediction that a counterfactual should get, for the verifier."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy  # its `special` is slow to import, and is loaded on first use

from glassfold.data.schema.targets import Quantity
from glassfold.errors import GlassfoldError
from glassfold.ndarrays import Floats
from glassfold.review.certificates.drafts import Json, finite, output_of
from glassfold.review.guarantees.proof_model import ProofModel, parse_range, range_in_words
from glassfold.tasks.spaces.space import Space
from glassfold.verification import specifications
from glassfold.verification.specifications import Specification

_LOG_ODDS, _SHARE_OF_SPREAD = 0.1, 0.02  # the usual margin, for classes and for a quantity


class Goal(NamedTuple):
    """A wanted prediction. Exactly the outputs that give it violate `exact`, and those that give it
    with the `margin` to spare violate `cleared`."""

    words: str
    decides: bool  # whether the outputs are those of the network that applies the threshold
    exact: Specification
    cleared: Specification
    margin: float  # in log-odds, or in the units of a quantity
    shortfall: Callable[[Floats], Floats]  # falls as the outputs move from the row's to the goal
    stated: Json  # as a certificate has it


def goal_of(model: ProofModel, space: Space, to: Any, margin: float | None) -> Goal:
    """Return the goal `to` for the row in `space`. It is a class, a range, or None for any other
    class."""
    if isinstance(target := model.target, Quantity):
        if to is None:
            raise GlassfoldError(
                "This model predicts a number, so a counterfactual needs the range that the "
                "prediction should reach. Give it with --to LOW:HIGH."
            )
        usual = float(f"{_SHARE_OF_SPREAD * target.scale:.0e}")
        return _range(model, space, to, usual if margin is None else margin)
    margin = _LOG_ODDS if margin is None else margin
    if (np.ndim(to) > 0 or ":" in str(to)) and str(to) not in target.labels:
        return _range(model, space, to, margin)
    if to is None:
        label = int(model.encoded_net(space.encoders[0], decides=True).run(space.rows).argmax())
        words, exact = "another decision", specifications.always(label, target.outputs)
    else:
        label = target.named(to)
        words = f"the decision {target.labels[label]!r}"
        exact = specifications.never(label, target.outputs)
    cleared = Specification(exact.coefficients, exact.constants + margin, exact.needed, True)

    def shortfall(ys: Floats) -> Floats:
        return exact.of_each_clause(ys).min(0)

    stated = {"class": target.labels[label], "is_wanted": to is not None}
    return Goal(words, True, exact, cleared if margin else exact, margin, shortfall, stated)


def _range(model: ProofModel, space: Space, to: Any, margin: float) -> Goal:
    (low, high), positive = parse_range(to), model.label(None)
    if (ends := model.to_scores(low, high)) == (-np.inf, np.inf):
        raise GlassfoldError(
            "Every prediction is in the range given with --to, so no change is needed. Give a "
            "narrower range."
        )
    scores, inner = model.scores(positive), np.array(ends)
    are_probabilities = model.classes is not None and not model.has_odds
    if are_probabilities:
        inner = scipy.special.logit(inner.clip(0, 1))
    margin = min(margin, float(f"{np.ptp(inner) / 4:.0e}"))  # a narrow range keeps its middle
    inner += [margin, -margin]
    if are_probabilities:
        inner = np.where(np.isinf(ends), ends, scipy.special.expit(inner))
    exact = specifications.outside(scores, *ends)
    cleared = specifications.outside(scores, *inner) if margin else exact
    now = model.encoded_net(space.encoders[0]).run(space.rows)[0] @ scores
    away = scores if now > ends[1] or ends[0] == -np.inf else -scores
    words = f"{model.measure(positive)} {range_in_words(low, high)}"
    stated = {"output": output_of(model.task, positive), "low": finite(low), "high": finite(high)}
    return Goal(words, False, exact, cleared, margin, lambda ys: ys @ away, stated)
