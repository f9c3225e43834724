"""Implements `Model.draw`, which plots an additive model's shape functions or draws the network."""

from glassfold.data.kinds import Data
from glassfold.drawing.diagram import Diagram, make_diagram
from glassfold.drawing.shapes import as_svg, as_text
from glassfold.errors import GlassfoldError
from glassfold.review.explainer import Explainer
from glassfold.review.parts import ModelParts
from glassfold.tasks.capabilities import shapes_of


def draw_model(
    model: ModelParts,
    data: Data | None,
    row: int | None,
    depth: int | None,
    unroll: int | None,
    step: int | None,
) -> Diagram:
    if (data is None) != (row is None):
        raise GlassfoldError(
            "Only one of --data and --row was given. Give both to colour the diagram by what "
            "drives that row's prediction, or neither for a plain diagram."
        )
    if step is not None and row is None:
        raise GlassfoldError(
            "--step chooses the forecast step that colours the diagram, so it also needs the data "
            "and a row of it (--data and --row)."
        )
    if data is None or row is None:
        if depth is None and unroll is None and (shapes := shapes_of(model.task, model.net)):
            return Diagram(as_text(shapes), as_svg(shapes))
        return make_diagram(model.net, None, depth, unroll)
    subject = model.at_first_step(step, data, row).subject(data)
    inside = Explainer(subject).inside(subject.position_of(row))
    return make_diagram(subject.outputs.net, inside, depth, unroll)
