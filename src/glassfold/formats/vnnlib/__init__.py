"""VNN-LIB 1 and 2.0, the competition's properties. A file describes the unsafe case."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import final

from glassfold.errors import GlassfoldError
from glassfold.formats.vnnlib.assertions import Assertions
from glassfold.formats.vnnlib.declarations import Variables, read_declarations
from glassfold.formats.vnnlib.expressions import expressions
from glassfold.formats.vnnlib.unsafe import Unsafe, group_by_box


@final
@dataclass(frozen=True)
class Property:
    """A VNN-LIB property: a union of input boxes, each with the outputs that are unsafe there."""

    variables: Variables
    boxes: list[Unsafe]

    def __iter__(self) -> Iterator[Unsafe]:
        return iter(self.boxes)


def parse(text: str, source: str, inputs: int, outputs: int) -> Property:
    """Parse a property for a network with so many input entries and output entries in all."""
    try:
        variables, formulas = read_declarations(expressions(text), inputs, outputs)
        shared, cases = Assertions(variables, inputs).normal_form(formulas)
        return Property(variables, group_by_box(shared, cases, variables))
    except GlassfoldError as error:
        raise type(error)(f"Cannot read {source} as VNN-LIB: {error}") from None
