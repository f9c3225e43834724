"""The program and its list of commands. Each command calls `gf.train` or a Model."""

from collections.abc import Callable
from typing import final

import click

from glassfold.cli.cache import use_cache
from glassfold.cli.circuits import circuit
from glassfold.cli.cleaning import clean
from glassfold.cli.importing import import_
from glassfold.cli.learning import demo, train
from glassfold.cli.parsing import as_command
from glassfold.cli.repairing import repair
from glassfold.cli.reviewing import check, compare, drift, evaluate, explain, report, verify
from glassfold.cli.serving import replay, serve
from glassfold.cli.using import export, predict, show

_REVIEWING = evaluate, explain, circuit, verify, check, report, drift, compare
_USING = show, export, serve, replay, clean
_COMMANDS: list[Callable[..., None]] = [demo, train, import_, repair, predict, *_REVIEWING, *_USING]


@final
class _Program(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # in the order of use, and not of the alphabet


@click.group(
    cls=_Program,
    commands=[*map(as_command, _COMMANDS)],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(
    package_name="glassfold", message="%(prog)s %(version)s", help="Print the version."
)
def app() -> None:
    """Train neural networks that you can justify. Start with: glassfold demo"""
    use_cache()
