"""VNN-LIB 1 and 2.0, the competition's properties. A file describes the unsafe case."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import final

from glassfold.errors import GlassfoldError
from glassfold.formats.vnnlib.assertions import Assertions
from glassfold.formats.vnnlib.declarations import Variables, declared
from glassfold.formats.vnnlib.expressions import expressions
from glassfold.formats.vnnlib.unsafe import Unsafe, by_box


@final
@dataclass(frozen=True)
class Property:
    """A union of boxes, each with what is unsafe there."""

    variables: Variables
    boxes: list[Unsafe]

    def __iter__(self) -> Iterator[Unsafe]:
        return iter(self.boxes)


def parse(text: str, source: str, inputs: int, outputs: int) -> Property:
    """For a network with so many entries in all its inputs, and in all its outputs."""
    try:
        variables, formulas = declared(expressions(text), inputs, outputs)
        shared, cases = Assertions(variables, inputs).normal_form(formulas)
        return Property(variables, by_box(shared, cases, variables))
    except GlassfoldError as error:
        raise type(error)(f"Cannot read {source} as VNN-LIB: {error}") from None
