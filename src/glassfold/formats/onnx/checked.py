"""The result of importing an ONNX file."""

from collections.abc import Mapping
from typing import NamedTuple

from glassfold.core.term import Network
from glassfold.formats.agreement import Agreement


class CheckedImport(NamedTuple):
    """An imported network, how closely it agrees with its source, and how it reads its inputs."""

    net: Network
    agreement: Agreement | None
    codes: Mapping[int, int] = {}  # for each input that indexes an embedding, that table's size
    blanks: Mapping[int, int] = {}  # for each input that may be blank, the input that flags that
    metadata: Mapping[str, str] = {}  # if glassfold wrote the file
