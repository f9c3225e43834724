"""The progress bar, on standard error."""

import contextlib
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar(wanted: bool | None) -> Iterator[Callable[[int, int | None, str], None]]:
    """Gives `update(done, total, caption)`. By default it shows in a terminal or a notebook."""
    if wanted is None:
        wanted = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not wanted:
        yield lambda *_: None
        return

    from rich.console import Console
    from rich.progress import (
        BarColumn,
        Progress,
        TextColumn,
        TimeElapsedColumn,
        TimeRemainingColumn,
    )

    times = TimeElapsedColumn(), TextColumn("left:"), TimeRemainingColumn()
    columns = BarColumn(), *times, TextColumn("{task.description}")
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task("compiling", total=None)
        yield lambda done, total, caption: bar.update(
            task, completed=done, total=total, description=caption
        )
