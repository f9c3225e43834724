"""Loads models for the commands, importing the package `model` only when it is needed.

That package loads pandas and Arrow, which `--help` and a plain VNN-LIB query must not wait for.
"""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from glassfold.model.model import Model


def load_model(path: Path) -> "Model":
    """Open a model file. A bare network (from `gf.save`, with no columns or labels) is refused."""
    from glassfold.model.model import Model

    return Model.load(path)


def load_any_model(path: Path) -> "Model":
    """Open a model file, a bare network or an ONNX file."""
    from glassfold.model.bare import open_model

    return open_model(path)


def files_of_claims(claims: Path | None) -> list[Path]:
    """List a claims file and the models that it names, which no output may replace."""
    if claims is None:
        return []
    from glassfold.review.policy.files import claim_files

    return claim_files(claims)
