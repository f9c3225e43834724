"""What an import has loaded from another library, before it is scored and made into a Model."""

from typing import NamedTuple

from glassfold.core.term import Network
from glassfold.formats.agreement import Agreement
from glassfold.tasks.protocol import Setup, Task


class LoadedSource(NamedTuple):
    net: Network
    agreement: Agreement | None  # None if the source is a network already
    task: Task | None = None  # None if nothing says what its inputs are
    setup: Setup | None = None  # the rows and the baselines, if there is data
