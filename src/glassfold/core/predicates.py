"""Claims as predicates, which go backward through a network as losses do."""

from dataclasses import dataclass
from typing import Any, final

from glassfold.errors import GlassfoldError


class Predicate:
    """Any claim that `gf.verify` takes. `claim(y)` tells whether it holds of the output `y`, and
    `net << claim` is the same claim, made of the network's input."""

    def __call__(self, y: Any) -> bool:
        raise GlassfoldError(
            "This claim compares an output with another, so it is not true or false of one value. "
            "Give it to gf.verify with a region."
        )


@final
@dataclass(frozen=True)
class PulledClaim(Predicate):
    """The claim about `x` that `claim` holds of `net(x)`."""

    net: Any
    claim: Predicate

    def __call__(self, x: Any) -> bool:
        return self.claim(self.net(x))


@final
@dataclass(frozen=True)
class AllOf(Predicate):
    claims: tuple[Predicate, ...]

    def __call__(self, y: Any) -> bool:
        return all(claim(y) for claim in self.claims)


def pull_claim(net: Any, claim: Predicate) -> Predicate:
    """Return `net << claim`, in a form that makes both functor laws equalities."""
    if isinstance(claim, PulledClaim):
        net, claim = net >> claim.net, claim.claim
    return PulledClaim(net, claim) if net.layers else claim
