"""Implements `Model.check` and `glassfold check`, by calling the independent checker."""

from dataclasses import dataclass
from typing import Any, final

import glassfold_check
from glassfold.files import PathLike, existing
from glassfold_check.__main__ import outcome


@final
@dataclass(frozen=True, repr=False)
class CertificateCheck:
    """The result of `Model.check`. If the certificate is `valid`, `statement` is what it proves, in
    the checker's own words. If not, `reason` names the step that fails."""

    valid: bool
    statement: str | None = None
    reason: str | None = None

    def __bool__(self) -> bool:
        return self.valid

    def to_dict(self) -> dict[str, Any]:
        """Return what `glassfold check --json` prints."""
        return dict(vars(self))

    def __repr__(self) -> str:
        return outcome(self.statement, self.reason)


def check_certificate(
    model: PathLike | bytes, certificate: PathLike | bytes, other: PathLike | bytes | None = None
) -> CertificateCheck:
    files = [model, certificate] if other is None else [model, certificate, other]
    given = (each if isinstance(each, bytes) else existing(each) for each in files)
    try:
        return CertificateCheck(True, glassfold_check.check(*given))
    except glassfold_check.Rejected as error:
        return CertificateCheck(False, reason=str(error))
