"""Renders a chat template, as a program of its own that `chat.py` starts.

A template is a stranger's code. Jinja's sandbox keeps it from files and from Python, and this
process limits its time and memory. It imports nothing of glassfold, so that it starts quickly.
"""

import contextlib
import datetime
import json
import sys
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

_MOST_BYTES, _MOST_CHARACTERS = 2**30, 2**20


class _Generation(jinja2.ext.Extension):
    """The tag with which templates mark the assistant's words for training. It changes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def render(template: str, variables: list[dict[str, Any]]) -> list[str]:
    """Render a template once for each set of variables, with the settings of transformers."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    now = datetime.datetime.now()
    environment.globals |= {"raise_exception": _raise_exception, "strftime_now": now.strftime}
    texts = [*map(environment.from_string(template).render, variables)]
    if sum(map(len, texts)) > _MOST_CHARACTERS:
        raise jinja2.TemplateError(f"it writes over {_MOST_CHARACTERS:,} characters")
    return texts


if __name__ == "__main__":
    with contextlib.suppress(ImportError, ValueError, OSError):  # not every system has this limit
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (_MOST_BYTES, _MOST_BYTES))
    try:
        answer: dict[str, Any] = {"texts": render(**json.load(sys.stdin))}
    except Exception as error:  # a template can raise any
        answer = {"error": str(error)[:200] or type(error).__name__}
    json.dump(answer, sys.stdout)
