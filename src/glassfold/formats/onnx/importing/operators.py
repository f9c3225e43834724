"""The table of operators. A rule's keyword-only parameters are the attributes that it knows."""

import inspect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, final

import numpy as np

from glassfold.formats.onnx.importing.views import Operand, Refusal, View, World

Given = Operand | None  # an input that a node may leave out
Wholes = Sequence[int]
F = TypeVar("F", bound=Callable[..., Any])


@final
@dataclass(frozen=True)
class Call:
    world: World
    wanted: list[bool]  # for each output of the node, whether anything reads it
    evaluate: Callable[[Any, list[Any]], list[Any]]  # a subgraph, on inputs
    tie: Hashable = None  # the same for the nodes that have the same weights
    is_computed: Sequence[bool] = ()  # for each input, whether a node makes it


@final
@dataclass(frozen=True)
class Operator:
    rule: Callable[..., Any]
    allowed: dict[str, Callable[[Any], Any]]  # for the attributes that may not have every value
    takes_tokens: bool

    def complaints(self, attributes: dict[str, Any]) -> list[str]:
        parameters = inspect.signature(self.rule).parameters.values()
        known = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}
        return [
            f"{name}={value}" if name in self.allowed else name
            for name, value in attributes.items()
            if not (self.allowed[name](value) if name in self.allowed else name in known)
        ]

    def __call__(
        self, at: Call, inputs: list[Operand | None], attributes: dict[str, Any]
    ) -> list[Any]:
        known = inspect.signature(self.rule).parameters
        results = self.rule(at, *inputs, **{k: v for k, v in attributes.items() if k in known})
        return results if isinstance(results, list) else [results]


OPERATORS: dict[str, Operator] = {}


def operator(name: str, *, takes_tokens: bool = False, **allowed: Any) -> Callable[[F], F]:
    def register(rule: F) -> F:
        OPERATORS[name] = Operator(rule, allowed, takes_tokens)
        return rule

    return register


def is_off(value: object) -> bool:
    return not value


def fixed(value: Given, what: str) -> np.ndarray:
    if isinstance(value, View):
        raise Refusal(f"its {what} must be constant, and not depend on the input")
    return np.asarray(value)


def wholes(value: Operand, what: str) -> list[int]:
    return [int(number) for number in fixed(value, what).ravel()]
