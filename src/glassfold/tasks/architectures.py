"""Finds the network that the user asked for: by name, in a Python file, or as an architecture."""

import inspect
import re
import runpy
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from glassfold.core.term import Architecture, BuildSite, Network, Term, label_of, place
from glassfold.core.types import Array, Tree, Type
from glassfold.core.wiring import Wire, graph
from glassfold.data.notes import note
from glassfold.errors import GlassfoldError, choose, counted
from glassfold.files import existing
from glassfold.formats.term_json import encode
from glassfold.layers.dense import dense
from glassfold.layers.recurrent import gru, lstm, rnn
from glassfold.layers.schemes import fold, map_
from glassfold.layers.shapes import concat
from glassfold.tasks.options import Choice

Maker = Callable[[int], Term]
_FROM_FILE = re.compile(r"(.+\.py)(?::(\w*))?")


def resolve_term(
    choice: Choice, named: Mapping[str, Maker], outputs: int, task: str
) -> Architecture:
    """Return the architecture that `choice` gives: a name, Python file, function or architecture.

    `named` has the task's built-in networks, with the default first.
    """
    choice = next(iter(named)) if choice is None else choice
    from_file = _FROM_FILE.fullmatch(choice) if isinstance(choice, str) else None
    if from_file:
        term = _from_file(from_file[1], from_file[2], outputs)
    elif isinstance(choice, Architecture | Network):
        term = choice
    elif callable(choice):
        term = _call_maker(choice, outputs)
    else:
        term = choose(f"{task} network named", choice, named)(outputs)

    def build(dom: Type, site: BuildSite) -> Network:
        net = place(term, dom, site)
        if from_file:
            encode(net, "net", {})  # refuse now what could not be saved after training
        return net

    return Architecture(label_of(term), build)


def resolve_network(
    choice: Choice, named: Mapping[str, Maker], outputs: int, task: str, quietly: bool = False
) -> Architecture:
    """Return the chosen architecture, adding a dense layer to `outputs` numbers if needed."""
    term = resolve_term(choice, named, outputs, task)
    return Architecture(
        term.name, lambda dom, site: _with_readout(place(term, dom, site), outputs, site, quietly)
    )


def _with_readout(net: Network, outputs: int, site: BuildSite, quietly: bool) -> Network:
    cod = net.cod
    last = cod.item if isinstance(cod, Tree) else cod
    if last == Array(outputs):
        return net
    if not isinstance(last, Array) or len(last.shape) != 1:
        raise GlassfoldError(
            f"The network given as --net must end in a vector, such as Array({outputs}), but its "
            f"output is {cod}."
        )
    if not quietly:
        note(
            f"The network gives {cod}, so a dense layer to {counted(outputs, 'output')} was added."
        )
    return net >> place(
        map_(dense(outputs)) if isinstance(cod, Tree) else dense(outputs), cod, site
    )


def _call_maker(function: Callable[..., Any], outputs: int) -> Term:
    first = next(iter(inspect.signature(function).parameters.values()), None)
    takes_outputs = first is not None and (first.default is first.empty or first.name == "outputs")
    term = function(outputs) if takes_outputs else function()
    if not isinstance(term, Architecture | Network):
        raise GlassfoldError(
            "The function given as --net must return an architecture, such as gf.dense(3), but "
            f"it returned {term!r}."
        )
    return term


def _from_file(path: str, name: str | None, outputs: int) -> Term:
    if not name:
        raise GlassfoldError(f"Name the function that makes the network, as in {path}:build.")
    try:
        defined = runpy.run_path(str(existing(path)))
        maker = choose(f"function in {path} named", name, _callables(defined))
        return maker if isinstance(maker, Architecture | Network) else _call_maker(maker, outputs)
    except GlassfoldError:
        raise
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        lines = [line for frame, line in frames if frame.f_code.co_filename == path]
        line = f", line {lines[-1]}" if lines else ""
        raise GlassfoldError(f"{path}{line}: {type(error).__name__}: {error}") from error


def _callables(defined: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in defined.items() if callable(value)}


def sequence_readers(units: int) -> dict[str, Architecture]:
    """Return the recurrent networks by name. Each maps a sequence to a vector."""
    forward, backward = fold(rnn(units)), fold(rnn(units), reverse=True)

    def brnn(xs: Wire) -> Wire:
        return concat(forward(xs), backward(xs))

    return {
        "lstm": fold(lstm(units)),
        "gru": fold(gru(units)),
        "rnn": fold(rnn(units)),
        "brnn": graph(brnn),
    }
