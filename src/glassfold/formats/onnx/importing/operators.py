"""The registry of import rules, one for each ONNX operator.

A rule's keyword-only parameters are the attributes that it supports. One with `**attributes` takes
all that its operator's specification has.
"""

import inspect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, final

import numpy as np

from glassfold.formats.onnx.importing.views import Operand, TraceContext, UnsupportedGraph, View

OptionalOperand = Operand | None  # an input that a node may leave out
Integers = Sequence[int]
F = TypeVar("F", bound=Callable[..., Any])


@final
@dataclass(frozen=True)
class NodeCall:
    """The context that an import rule gets for one ONNX node, besides its inputs and attributes."""

    trace: TraceContext
    wanted: list[bool]  # for each output of the node, whether anything reads it
    evaluate: Callable[[Any, list[Any]], list[Any]]  # runs a subgraph on inputs
    tie: Hashable = None  # the same for the nodes that have the same weights
    is_computed: Sequence[bool] = ()  # for each input, whether a node makes it


@final
@dataclass(frozen=True)
class ImportRule:
    """An import rule, with the limits on the attributes and inputs that it supports."""

    rule: Callable[..., Any]
    allowed: dict[str, Callable[[Any], Any]]  # by attribute, a test of whether a value is supported
    takes_tokens: bool

    def _known(self, attributes: dict[str, Any]) -> set[str]:
        parameters = inspect.signature(self.rule).parameters.values()
        if any(p.kind is p.VAR_KEYWORD for p in parameters):
            return set(attributes)
        return {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}

    def find_unsupported_attributes(self, attributes: dict[str, Any]) -> list[str]:
        """List the attributes, or the values of attributes, that the rule does not support."""
        known = self._known(attributes)
        return [
            f"{name}={value}" if name in self.allowed else name
            for name, value in attributes.items()
            if not (self.allowed[name](value) if name in self.allowed else name in known)
        ]

    def __call__(
        self, call: NodeCall, inputs: list[Operand | None], attributes: dict[str, Any]
    ) -> list[Any]:
        known = self._known(attributes)
        results = self.rule(call, *inputs, **{k: v for k, v in attributes.items() if k in known})
        return results if isinstance(results, list) else [results]


OPERATORS: dict[str, ImportRule] = {}


def operator(name: str, *, takes_tokens: bool = False, **allowed: Any) -> Callable[[F], F]:
    """Make a decorator that registers a function as the import rule of the ONNX operator `name`.

    Each keyword in `allowed` is an attribute, with a test of its supported values.
    """

    def register(rule: F) -> F:
        OPERATORS[name] = ImportRule(rule, allowed, takes_tokens)
        return rule

    return register


def is_off(value: object) -> bool:
    return not value


def require_constant(value: OptionalOperand, what: str) -> np.ndarray:
    """Return a node's operand as an array, or refuse it if it depends on the network's input.

    `what` names the operand in the message.
    """
    if isinstance(value, View):
        raise UnsupportedGraph(f"its {what} must be constant, and not depend on the input")
    return np.asarray(value)


def require_integers(value: Operand, what: str) -> list[int]:
    return [int(number) for number in require_constant(value, what).ravel()]
