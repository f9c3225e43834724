"""The program and its commands. Each is a call on `gf.train` or on a Model."""

from typing import Annotated, Any

import typer

from glassfold.cli.cache import use_cache
from glassfold.cli.importing import import_
from glassfold.cli.learning import demo, train
from glassfold.cli.printing import say
from glassfold.cli.reviewing import compare, drift, evaluate, explain, report, verify
from glassfold.cli.using import export, predict, show

_REVIEWING = evaluate, explain, verify, report, drift, compare
_COMMANDS: dict[str, Any] = {
    command.__name__.rstrip("_"): command
    for command in (demo, train, import_, predict, *_REVIEWING, show, export)
}


def app_for(name: str | None = None) -> typer.Typer:
    """With only the command of this name, if there is one, since each takes time to set up."""
    app = typer.Typer(
        help="Train neural networks that you can justify. Start with: glassfold demo",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for own in [name] if name in _COMMANDS else _COMMANDS:
        app.command(own)(_COMMANDS[own])
    app.callback()(_options)
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        say(f"glassfold {version('glassfold')}")
        raise typer.Exit


def _options(
    _: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    use_cache()


app = app_for()
