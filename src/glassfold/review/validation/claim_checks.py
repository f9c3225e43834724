"""Proves a model's claims afresh for a report, and finds those that do not hold."""

import hashlib
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from glassfold.data.readers.sources import is_path
from glassfold.data.readers.toml import Entries
from glassfold.review.guarantees.guarantee import Guarantee
from glassfold.review.origin import fingerprint, name_of
from glassfold.review.parts import ModelParts
from glassfold.review.policy.claims import claims_of, read_claims, trained_apart_from
from glassfold.review.validation.evidence import Finding
from glassfold.review.verifying import VerifyOptions, verify_model
from glassfold.tasks.policy import Reference
from glassfold.verification.result import PROVED, REFUTED


class ClaimChecks(NamedTuple):
    guarantees: list[Guarantee]  # the named claims, and then those of training's options
    effects: dict[str, Mapping[str, Any]]  # by name, of the claims that the model was made to keep
    checksums: dict[str, str]  # by what each is of

    @staticmethod
    def of(
        model: ModelParts, source: Entries | None, load: Callable[[Any], Reference]
    ) -> "ClaimChecks":
        """Prove the claims of `source`, or else those that the model remembers."""
        named = claims_of(model.policy) if source is None else read_claims(source, load)
        trained = trained_apart_from(model.task, named)
        has_trained = any(trained.values())
        if source is None:
            requests = [VerifyOptions()] * bool(named or has_trained)
        else:
            requests = [VerifyOptions(claims=source, already_read=named)]
            requests += [VerifyOptions(**trained)] * has_trained
        results: list[Any] = [verify_model(model, None, each, load) for each in requests]
        stated, recorded = [dict(claim.values) for claim in named], model.policy.effects
        kept = (claim["name"] for claim in model.policy.claims if claim in stated)
        checksums = {}
        if is_path(source):
            checksums[f"the claims file, {name_of(source)}"] = fingerprint(source)
        if stated:
            content = json.dumps(stated, sort_keys=True).encode()
            checksums["the claims themselves"] = hashlib.sha256(content).hexdigest()
        return ClaimChecks(
            [guarantee for result in results for guarantee in result.guarantees],
            {name: recorded[name] for name in kept if name in recorded},
            checksums,
        )

    def findings(self) -> list[Finding]:
        return [_finding(each) for each in self.guarantees if each.verdict != PROVED]


def _finding(guarantee: Guarantee) -> Finding:
    is_refuted = guarantee.verdict == REFUTED
    outcome = "an input breaks that" if is_refuted else "that was not proved in the time allowed"
    message = f"The model was trained so that {guarantee.claim}, but {outcome}."
    if guarantee.name is not None:
        message = (
            f"The claim {guarantee.name!r} is {guarantee.verdict}. It says that {guarantee.claim}, "
            f"for {guarantee.region[0]}, but {outcome}."
        )
    return Finding("guarantee", [], message, "high" if is_refuted else "medium")
