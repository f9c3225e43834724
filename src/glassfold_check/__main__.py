"""The command `python -m glassfold_check MODEL CERTIFICATE`."""

import argparse
import json
import sys
from pathlib import Path

from glassfold_check import Rejected, check


def outcome(statement: str | None, reason: str | None) -> str:
    if reason is None:
        return f"{statement}\n\nThe certificate is valid."
    return f"The certificate is not valid: {reason}."


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m glassfold_check",
        description="Check a certificate, and print what it proves. The exit status is 0 if it is "
        "valid, and 1 if not.",
    )
    parser.add_argument("model", metavar="MODEL", type=Path, help="a model file, or an ONNX file")
    parser.add_argument("certificate", metavar="CERTIFICATE", type=Path)
    parser.add_argument(
        "--other", metavar="FILE", type=Path, help="the model that a claim says MODEL agrees with"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    given, statement, reason = parser.parse_args(), None, None
    for path in filter(None, (given.model, given.certificate, given.other)):
        if not path.exists():
            parser.error(f"there is no file {path}")
    try:
        statement = check(given.model, given.certificate, given.other)
    except Rejected as error:
        reason = str(error)
    if given.json:
        print(json.dumps({"valid": reason is None, "statement": statement, "reason": reason}))
    else:
        text, encoding = outcome(statement, reason), sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding))
    return int(reason is not None)


if __name__ == "__main__":
    sys.exit(main())
