"""Makes a Click command of a function, from the types and the notes in its signature."""

import inspect
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, NamedTuple, final, get_args, get_origin

import click

from glassfold.cli.interrupts import INTERRUPTED
from glassfold.errors import GlassfoldError


class Argument(NamedTuple):
    metavar: str
    help: str


class Option(NamedTuple):
    """A flag. It is named after its parameter, unless `flag` is given."""

    metavar: str
    help: str
    flag: str | None = None


def switch(flag: str, help_: str) -> Option:
    """Describe a flag that takes no value, and has no form with --no-."""
    return Option("", help_, flag)


@final
class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Refuse a repeated option, of which Click would keep only the last."""
        *_, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(given).items():
            is_switch = getattr(option, "is_flag", False) and not option.secondary_opts
            if count > 1 and not (option.multiple or is_switch):
                name = " or ".join([*option.opts, *option.secondary_opts])
                raise GlassfoldError(f"{name} was given {count} times, but it takes one value.")
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:  # for which Click would exit with 1, as for a refuted claim
            ctx.exit(INTERRUPTED)


def as_command(function: Callable[..., None]) -> click.Command:
    """Each parameter must be `Annotated` with its type, and an `Argument` or an `Option`."""
    parameters = [*map(_as_parameter, inspect.signature(function).parameters.values())]
    name = function.__name__.rstrip("_")
    return _Command(name, callback=function, params=parameters, help=inspect.getdoc(function))


def _as_parameter(parameter: inspect.Parameter) -> click.Parameter:
    kind, described = get_args(parameter.annotation)
    if isinstance(kind, UnionType):
        (kind,) = set(get_args(kind)) - {NoneType}
    if is_list := get_origin(kind) is list:
        (kind,) = get_args(kind)
    settings: dict[str, Any] = {"required": parameter.default is parameter.empty}
    settings["type"] = click.Path(path_type=Path, readable=False) if kind is Path else kind
    if is_list:
        settings |= {"multiple": True, "callback": lambda _, __, values: list(values) or None}
    elif not settings["required"]:
        settings["default"] = parameter.default
    if isinstance(described, Argument):
        return click.Argument([parameter.name], **described._asdict(), **settings)
    word = parameter.name.replace("_", "-")
    flag = described.flag or (f"--{word}/--no-{word}" if kind is bool else f"--{word}")
    settings |= {"is_flag": True} if kind is bool else {"metavar": described.metavar}
    return click.Option([parameter.name, flag], help=described.help, **settings)
