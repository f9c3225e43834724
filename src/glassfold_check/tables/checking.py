"""Checks a certificate about a table's model, one statement after another."""

import contextlib
from collections.abc import Iterator
from typing import Any

from glassfold_check.kernel.trees import Tree, replay
from glassfold_check.reading import Arrays, ModelFile, read_model, require
from glassfold_check.tables.claims import cases_of
from glassfold_check.tables.statements import Statement
from glassfold_check.tables.witnesses import good_witnesses
from glassfold_check.tables.wording import in_words

_OWN_COPY = (
    "The second model is the certificate's own copy, which shows nothing about any file of yours.\n"
    "To check the claim against your file, give it as --other FILE."
)


@contextlib.contextmanager
def _within(place: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(place)
        raise


def check_statement(statement: Statement) -> str:
    must_have = not statement.is_proved or "needed" in statement.claim
    require("witnesses" in statement.arrays or not must_have, "it has no witness")
    is_close = False
    if "witnesses" in statement.arrays:
        is_good, is_close = good_witnesses(statement)
        require(is_good.all(), f"witness {is_good.argmin() + 1} does not show what it should")
    for k, case in enumerate(cases_of(statement) if statement.is_proved else ()):
        with _within(f"in case {k + 1}"):
            replay(case, Tree.read(statement.arrays, f"{k}.", case))
    return in_words(statement, is_close)


def check_table(model: ModelFile, header: Any, arrays: Arrays, other: ModelFile | None) -> str:
    """`other` takes the place of any second model of which the certificate has a copy."""
    require(header["model"] == model.checksum, "it is about another model: the checksums differ")
    require(isinstance(header["statements"], list) and header["statements"], "it states nothing")
    by_statement, texts = dict[str, dict[str, Any]](), []
    for name, array in arrays.items():
        owner, _, rest = name.partition(".")
        by_statement.setdefault(owner, {})[rest] = array
    for i, given in enumerate(header["statements"]):
        with _within(f"in statement {i + 1}"):
            own, files = by_statement.get(str(i), {}), [model]
            if given["claim"]["kind"] == "agrees":
                files.append(other or read_model(own["other"].tobytes()))
            texts.append(check_statement(Statement(given, own, files)))
            if len(files) > 1 and other is None:
                texts[-1] += f"\n{_OWN_COPY}"
    return "\n\n".join(
        [f"The certificate is valid for the model file with the SHA-256\n{model.sha256}.", *texts]
    )
