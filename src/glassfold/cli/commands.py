"""The program and its list of commands. Each command calls `gf.train` or a Model."""

from collections import Counter
from typing import Annotated, Any, final

import typer
from typer.core import TyperCommand

from glassfold.cli.cache import use_cache
from glassfold.cli.cleaning import clean
from glassfold.cli.importing import import_
from glassfold.cli.learning import demo, train
from glassfold.cli.printing import print_output
from glassfold.cli.repairing import repair
from glassfold.cli.reviewing import compare, drift, evaluate, explain, report, verify
from glassfold.cli.serving import replay, serve
from glassfold.cli.using import export, predict, show
from glassfold.errors import GlassfoldError

_REVIEWING = evaluate, explain, verify, report, drift, compare
_USING = show, export, serve, replay, clean
_COMMANDS: dict[str, Any] = {
    command.__name__.rstrip("_"): command
    for command in (demo, train, import_, repair, predict, *_REVIEWING, *_USING)
}


@final
class _Command(TyperCommand):
    """A command that refuses a repeated option, of which typer would keep only the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        *_, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(given).items():
            is_switch = getattr(option, "is_flag", False) and not option.secondary_opts
            if count > 1 and not (option.multiple or is_switch):
                name = " or ".join([*option.opts, *option.secondary_opts])
                raise GlassfoldError(f"{name} was given {count} times, but it takes one value.")
        return super().parse_args(ctx, args)


def build_app(name: str | None = None) -> typer.Typer:
    """Build the typer application. Given a command's name, add only that one, which is quicker."""
    app = typer.Typer(
        help="Train neural networks that you can justify. Start with: glassfold demo",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for command in [name] if name in _COMMANDS else _COMMANDS:
        app.command(command, cls=_Command)(_COMMANDS[command])
    app.callback()(_options)
    return app


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print_output(f"glassfold {version('glassfold')}")
        raise typer.Exit


def _options(
    _: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    use_cache()


app = build_app()
