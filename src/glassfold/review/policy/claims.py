"""Reads a claims file, and proves its claims."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, final

from glassfold.data.kinds import Data
from glassfold.data.readers.toml import Entries, Entry
from glassfold.errors import GlassfoldError, in_prose
from glassfold.review.guarantees.claims import Claims, Proof, prepare_claims, prove_in_turn
from glassfold.review.guarantees.guarantee import Guarantee, combine_guarantees
from glassfold.review.guarantees.proof_model import ProofModel, parse_range
from glassfold.review.origin import name_of
from glassfold.review.policy.files import KINDS, claim_entries, located
from glassfold.tasks.capabilities import trained_claims_of
from glassfold.tasks.options import names_in
from glassfold.tasks.policy import Policy, Reference
from glassfold.tasks.protocol import Task
from glassfold.tasks.spaces.conditions import conditions_of, narrowed
from glassfold.tasks.spaces.space import name_among
from glassfold.tasks.variation import amount
from glassfold.verification.clock import Clock
from glassfold.verification.result import PROVED

_LISTS = "increasing", "decreasing", "ignores", "where"


@final
@dataclass(frozen=True)
class NamedClaim:
    """One claim of a file. `values` has its keys as plain data, as a model file stores them."""

    entry: Entry
    values: Mapping[str, Any]
    reference: Reference | None = None

    @property
    def name(self) -> str:
        return str(self.values["name"])

    @property
    def options(self) -> Claims:
        """The claim as the options of `verify`."""
        given = {key: value for key, value in self.values.items() if key != "name"}
        if self.reference is not None:
            given["agrees_with"] = ProofModel(*self.reference, name=given["agrees_with"])
        return Claims(**given, is_named=True)

    def states(self, kind: str, column: str) -> bool:
        """Tell whether it claims this of a column everywhere, and of the usual class."""
        is_plain = not (self.values.get("where") or self.values.get("output"))
        return is_plain and name_among(column, self.values.get(kind, ())) is not None


def read_claims(source: Entries, load: Callable[[Any], Reference]) -> list[NamedClaim]:
    """Read a claims file, or a list of dictionaries. `load` opens a model that a claim names."""
    claims = dict[str, NamedClaim]()
    for entry in claim_entries(source):
        values, reference = {}, None
        for key, value in entry.values.items():
            with entry.blamed(key):
                if key == "agrees_with":
                    reference = load(value := located(value, source))
                values[key] = _plain(key, value)
        with entry.blamed():
            if not values.get("name"):
                raise GlassfoldError('This claim has no name. Add one, as in name = "Rule 1".')
            if not any(values.get(kind, []) != [] for kind in KINDS):
                raise GlassfoldError(f"This claim claims nothing. Add one of {in_prose(KINDS)}.")
        with entry.blamed("name"):
            if values["name"] in claims:
                raise GlassfoldError(f"Two claims are named {values['name']!r}. Rename one.")
        claims[values["name"]] = NamedClaim(entry, values, reference)
    return [*claims.values()]


def _plain(key: str, value: Any) -> Any:
    """Check a key's value, and return it in one spelling that JSON can hold."""
    if key == "range":
        return ":".join("" if abs(end) == float("inf") else repr(end) for end in parse_range(value))
    if key == "within":
        return amount(key, value)
    if key == "agrees_with":
        return name_of(value) if isinstance(value, str | os.PathLike) else "the other model"
    is_list = isinstance(value, list | tuple) and key in _LISTS
    if any(isinstance(item, Mapping | list | tuple) for item in (value if is_list else [value])):
        raise GlassfoldError(f"{key} must be a text{' or a list of texts' * (key in _LISTS)}.")
    return names_in(value) if key in _LISTS else str(value).strip()


def claims_of(policy: Policy) -> list[NamedClaim]:
    """Return the claims that a model remembers."""
    return [
        NamedClaim(
            Entry(c, f"The model's claim {c['name']!r}"), c, policy.references.get(c["name"])
        )
        for c in policy.claims
    ]


def trained_apart_from(task: Task, claims: Sequence[NamedClaim]) -> dict[str, Any]:
    """Return the claims of training's options, such as --increasing, that `claims` do not state."""
    return {
        kind: [name for name in names if not any(claim.states(kind, name) for claim in claims)]
        for kind, names in trained_claims_of(task).items()
    }


def policy_of(claims: Sequence[NamedClaim], effects: Mapping[str, Any]) -> Policy:
    references = {claim.name: claim.reference for claim in claims if claim.reference}
    return Policy(tuple(claim.values for claim in claims), references, effects)


def check_names(model: ProofModel, claims: Sequence[NamedClaim]) -> None:
    """Refuse a column, condition or class that the model lacks, with the line that names it."""
    own = model.space(None, None)
    for claim in claims:
        options = claim.options
        with claim.entry.blamed("agrees_with"):
            space = model.space(None, None, options.agrees_with) if claim.reference else own
        for key in claim.values:
            with claim.entry.blamed(key):
                if key == "where":
                    narrowed(space, conditions_of(space, options.where))
                elif key in _LISTS:
                    [*map(space.free_column, claim.values[key])]
                elif key in ("always", "output"):
                    model.label(claim.values[key])
                elif key == "range":
                    model.to_scores(*parse_range(options.range))


def prepare_named(
    model: ProofModel, claims: Sequence[NamedClaim], data: Data | None, row: int | None, seed: int
) -> list[Proof]:
    """Check the claims against the model, and return a proof to run for each."""
    check_names(model, claims)

    def prepared(claim: NamedClaim) -> Proof:
        with claim.entry.blamed():
            parts = prepare_claims(model, claim.options, data, row, seed)
        return lambda clock: _as_one(claim.name, prove_in_turn(parts, clock))

    return [*map(prepared, claims)]


def _as_one(name: str, parts: list[Guarantee]) -> Guarantee:
    """Return one result for a claim of several parts: the first that fails, or else all in one."""
    drafts = tuple(draft.named(name) for part in parts for draft in part._drafts)
    shown = replace(combine_guarantees(parts), name=name, _all=(), _drafts=drafts)
    if shown.verdict != PROVED:
        return shown
    rounding = " ".join(dict.fromkeys(part.rounding for part in parts))
    return replace(shown, claim="; and ".join(part.claim for part in parts), rounding=rounding)


def prove_named(model: ProofModel, claim: NamedClaim, seconds: float) -> Guarantee:
    (prove,) = prepare_named(model, [claim], None, None, 0)
    return prove(Clock(seconds))
