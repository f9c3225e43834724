"""Writes a report's certificates into a folder, and checks each of them."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, final

from glassfold.data.notes import warn
from glassfold.errors import GlassfoldError
from glassfold.files import PathLike, check_writable, make_folder
from glassfold.review.certificates import status
from glassfold.review.certificates.checking import check_certificate
from glassfold.review.certificates.issuing import Issuer, write_for
from glassfold.review.validation.evidence import Finding
from glassfold_check.tables.wording import ONLY_REAL

NEAR_ROWS = "near-rows.cert"
_OURS = re.compile(rf"claim-\d+\.cert|{re.escape(NEAR_ROWS)}")


class Issued(NamedTuple):
    """What a report says of one verdict's certificate."""

    file: str | None  # its name in the folder
    left_out: Sequence[str]
    rejection: str | None = None  # why the checker did not accept it
    ignores_rounding: bool = False  # whether it confirmed some of it only in real arithmetic


@final
class CertificateFolder:
    """Making it refuses a folder that cannot be written, and a model that has no certificates."""

    def __init__(self, issuer: Issuer, path: PathLike, others: Sequence[PathLike]) -> None:
        """`others` are the report's inputs and its own file, which must not be replaced."""
        self.path, self.model_file = Path(path), issuer.checked_file()
        if not self.path.exists():
            check_writable(path)
        elif not self.path.is_dir():
            raise GlassfoldError(f"Cannot write certificates into {path}: it is not a folder.")
        self._earlier = [each for each in self.path.glob("*.cert") if _OURS.fullmatch(each.name)]
        for each in [*self._earlier, *[self.path / NEAR_ROWS] * self.path.exists()]:
            check_writable(each, others)
        if any(Path(other).resolve() == self.path.resolve() for other in others):
            raise GlassfoldError(
                f"Cannot write certificates into {path}: it is the report's own name."
            )

    def clear(self) -> None:
        """Make the folder, and remove an earlier report's certificates, which might mislead."""
        make_folder(self.path)
        for path in self._earlier:
            status.write_certificate(path, None)

    def issue(self, result: Any, name: str) -> Issued:
        written = write_for(result, self.model_file, self.path / name)
        if written["file"] is None:
            return Issued(None, written["left_out"])
        checked = check_certificate(self.model_file.content, self.path / name)
        said = " ".join((checked.statement or "").split())
        return Issued(name, written["left_out"], checked.reason, ONLY_REAL in said)


class ReportCertificates(NamedTuple):
    """The certificates of a report's guarantees, in their order, and of its proofs near rows."""

    folder: str | None = None
    of_claims: Sequence[Issued] = ()
    near_rows: Issued | None = None
    why_none: str | None = None  # if the model can have none

    @staticmethod
    def of(
        folder: CertificateFolder, claims: Sequence[Any], near_rows: Any
    ) -> "ReportCertificates":
        if not claims and near_rows is None:
            warn("There is no claim, and no variation was asked for, so there are no certificates.")
        folder.clear()
        of_claims = [folder.issue(each, f"claim-{i}.cert") for i, each in enumerate(claims, 1)]
        near = None if near_rows is None else folder.issue(near_rows, NEAR_ROWS)
        return ReportCertificates(folder.path.resolve().name, of_claims, near)

    def findings(self) -> list[Finding]:
        return [
            Finding("guarantee", [], f"The checker rejects {each.file}: {each.rejection}.", "high")
            for each in [*self.of_claims, self.near_rows]
            if each is not None and each.rejection is not None
        ]

    def command(self, issued: Issued) -> str:
        return f"python -I -m glassfold_check MODEL {shlex.quote(f'{self.folder}/{issued.file}')}"
