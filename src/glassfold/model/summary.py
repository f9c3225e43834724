"""Describes a model as text, for `Model.show`."""

from collections.abc import Sequence

from glassfold.core.outline import outline
from glassfold.drawing.shapes import as_text
from glassfold.errors import aligned
from glassfold.model.cleaning import describe_kept
from glassfold.review.evaluation import Evaluation
from glassfold.review.parts import ModelParts
from glassfold.tasks.capabilities import shapes_of


def summarise(
    model: ModelParts, evaluation: Evaluation, notes: Sequence[str], depth: int | None
) -> str:
    task, net, _, origin, trained_for = model
    shapes = shapes_of(task, net)
    sections = {
        f"Target of this {task.name} model": task.target.describe(),
        "Inputs": aligned([*map(list, task.describe_inputs())], left=2),
        "Not inputs": aligned([*map(list, task.describe_left_out())], left=2),
        "Shapes": as_text(shapes) if shapes else "",
        "Network": outline(net, task.default_depth if depth is None else depth),
        "Trained to be provable when": "\n".join(
            model.perturbation(None).description if trained_for else []
        ),
        "Kept from the training data": "\n".join(describe_kept(task, origin)),
        "Imported from": origin.imported,
        "Test": repr(evaluation),
        "Notes": "\n".join(notes),
    }
    return "\n\n".join(
        "\n".join([title, *(f"  {line}".rstrip() for line in body.split("\n"))])
        for title, body in sections.items()
        if body
    )
