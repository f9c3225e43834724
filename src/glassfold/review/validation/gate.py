"""Turns findings into a pass or a failure, for `--fail-on`."""

from dataclasses import dataclass, replace
from typing import Any, final

from glassfold.errors import choose
from glassfold.review.validation.evidence import SEVERITIES


@final
@dataclass(frozen=True)
class Gate:
    severities: tuple[str, ...]  # those that fail it

    @staticmethod
    def of(fail_on: str | None) -> "Gate":
        if fail_on is None:
            return Gate(())
        gates = {str(name): Gate(SEVERITIES[: i + 1]) for i, name in enumerate(SEVERITIES)}
        return choose("severity", str(fail_on).casefold(), gates)

    def applied(self, result: Any) -> Any:
        """Return a result that has `findings`, with its `failed` set."""
        is_failed = any(finding["severity"] in self.severities for finding in result.findings)
        return replace(result, failed=is_failed)
