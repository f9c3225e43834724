"""Reads VNN-LIB 1 and 2.0, the property format of the verification competition VNN-COMP.

A file states bounds on the inputs, and the unsafe outputs that must not occur within them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import final

from glassfold.errors import GlassfoldError
from glassfold.formats.vnnlib.assertions import Assertions, SizeLimit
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
    """Parse a VNN-LIB property for a network with `inputs` input and `outputs` output numbers."""
    try:
        variables, formulas = read_declarations(expressions(text), inputs, outputs)
        limit = SizeLimit(text.count("("))
        shared, cases = Assertions(variables, inputs, limit).normal_form(formulas)
        return Property(variables, group_by_box(shared, cases, variables, limit))
    except GlassfoldError as error:
        raise type(error)(f"Cannot read {source} as VNN-LIB: {error}") from None
