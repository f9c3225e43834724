"""Reads VNN-LIB 1 and 2.0, the property format of the verification competition VNN-COMP.

A file states bounds on the inputs, and the unsafe outputs that must not occur within them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, final

from glassfold.errors import GlassfoldError
from glassfold.formats.vnnlib.assertions import Assertions, SizeLimit
from glassfold.formats.vnnlib.declarations import Variables, read_declarations
from glassfold.formats.vnnlib.expressions import expressions
from glassfold.formats.vnnlib.unsafe import Unsafe, group_by_box

if TYPE_CHECKING:
    from glassfold.formats.vnnlib.relations import Links


@final
@dataclass(frozen=True)
class Property:
    """A VNN-LIB property: a union of input boxes, each with the outputs that are unsafe there."""

    variables: Variables
    boxes: list[Unsafe]
    links: "Links | None" = None  # if it has several networks, or compares inputs

    def __iter__(self) -> Iterator[Unsafe]:
        return iter(self.boxes)


def parse(text: str, source: str, inputs: int, outputs: int) -> Property:
    """Parse a VNN-LIB property for a network with `inputs` input and `outputs` output numbers.
    If it has several networks, those are the first's."""
    try:
        variables, formulas = read_declarations(expressions(text), inputs, outputs)
        limit = SizeLimit(text.count("("))
        shared, cases = (assertions := Assertions(variables, limit)).normal_form(formulas)
        if not variables.networks and not assertions.compares_inputs:
            return Property(variables, group_by_box(shared, cases, variables, limit))
        from glassfold.formats.vnnlib.relations import relate  # which most properties need not load

        shared, cases, links = relate(shared, cases, variables)
        appended = replace(variables, outputs=variables.outputs + variables.inputs)
        return Property(variables, group_by_box(shared, cases, appended, limit), links)
    except GlassfoldError as error:
        raise type(error)(f"Cannot read {source} as VNN-LIB: {error}") from None
