"""`python docs/reference.py` writes reference/api.md from the options and the signatures."""

import inspect
import re
from pathlib import Path

import glassfold as gf
from glassfold.cli import app

PAGE = Path(__file__).parent / "reference" / "api.md"
OPENING = """# Commands and Python names

This page lists every command and public name, and `python docs/reference.py` writes it. For a
name's arguments, result and an example, ask Python, as in `help(gf.fit)`.
"""
# A heading for the names from each package, in the order of the page.
TOPICS = {
    "Models": ("model", "data", "errors"),
    "Terms": ("core",),
    "Layers": ("layers",),
    "Training": ("training",),
    "Explaining and drawing": ("attribution", "drawing"),
    "Verifying": ("verification",),
    "Decoding": ("decoding",),
    "Files, and other libraries": ("formats",),
}
# These are layers as they stand, so they have no docstring.
LAYERS = {
    **dict.fromkeys(["gf.relu", "gf.sigmoid", "gf.tanh"], "The activation, as a layer."),
    "gf.concat": "A tuple of arrays, joined along the last axis.",
    "gf.root": "`Tree(a) → a`: the item at the root.",
    "gf.zip": "`(Seq(a), Seq(b), …) → Seq((a, b, …))`, as long as the shortest.",
}
MADE_FOR_YOU = (gf.Architecture, gf.Model, gf.Network)


def section(heading, rows):
    return "\n".join([f"{heading}\n", *(f"- `{name}`: {meaning}" for name, meaning in rows), ""])


def summary(text):
    return " ".join(inspect.cleandoc(text or "").split("\n\n")[0].split())


def call(name, value):
    if name in LAYERS or value in MADE_FOR_YOU or not callable(value):
        return name
    if isinstance(value, type) and issubclass(value, BaseException):
        return name
    signature = inspect.signature(value)
    bare = [
        p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"
    ]
    return re.sub(r"<function .*? at \w+>", "…", f"{name}{inspect.Signature(bare)}")


def entries(name, value):
    yield call(name, value), LAYERS.get(name) or summary(value.__doc__)
    for key, member in inspect.getmembers(value) if isinstance(value, type) else ():
        method = getattr(member, "fget", member)
        module = str(getattr(method, "__module__", ""))
        is_ours = inspect.isroutine(method) and "glassfold" in module
        if is_ours and not key.startswith("_") and method.__doc__:
            yield call(f"{name.removeprefix('gf.')}.{key}", member), summary(method.__doc__)


def options(command):
    for p in command.params:
        if p.param_type_name == "option":
            words = [" / ".join([*p.opts, *p.secondary_opts]), "" if p.is_flag else p.metavar]
            yield " ".join(words).strip(), p.help


def commands():
    by_name = app.commands
    reading = [row for row in options(by_name["drift"]) if row[0] != "--json"]
    for name, command in by_name.items():
        arguments = [p.metavar for p in command.params if p.param_type_name == "argument"]
        heading = f"### {' '.join(['glassfold', name, *arguments])}\n\n{summary(command.help)}"
        yield section(heading, [row for row in options(command) if row not in reading])
    yield section("### Wherever a table is read", reading)


def text():
    public = {f"gf.{name}": getattr(gf, name) for name in gf.__all__}
    sections = [OPENING, "## Commands\n", *commands(), "## Python\n"]
    for topic, packages in TOPICS.items():
        rows = []
        for name, value in public.items():
            if ("layers" if name in LAYERS else value.__module__.split(".")[1]) in packages:
                rows += entries(name, value)
        sections.append(section(f"### {topic}", rows))
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(text(), encoding="utf-8")
