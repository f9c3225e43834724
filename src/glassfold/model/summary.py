"""Describes a model as text, for `Model.show`."""

from collections.abc import Sequence

from glassfold.core.outline import outline
from glassfold.core.primitives.forest import forests_in
from glassfold.drawing.shapes import as_text
from glassfold.errors import aligned
from glassfold.model.cleaning import describe_kept
from glassfold.review.evaluation import Evaluation
from glassfold.review.makeup import base_and_steps, describe_inputs, describe_steps
from glassfold.review.parts import ModelParts
from glassfold.tasks.capabilities import shapes_of


def summarise(
    model: ModelParts, evaluation: Evaluation, notes: Sequence[str], depth: int | None
) -> str:
    task, net, _, origin, trained_for, policy = model
    base, steps = base_and_steps(task, net)
    shapes, has_trees = shapes_of(task, net), bool(forests_in(base))
    # Deep enough to show the forests, and not the lookups that make their features.
    usual = 1 + (len(base) == 1) if has_trees else task.default_depth
    sections = {
        f"Target of this {task.name} model": task.target.describe(),
        "Inputs": aligned([*map(list, describe_inputs(task, net))], left=2),
        "Not inputs": aligned([*map(list, task.describe_left_out())], left=2),
        "Shapes": as_text(shapes) if shapes else "",
        "Parts" if has_trees else "Network": outline(base, usual)
        if depth is None
        else outline(net, depth),
        "Steps that follow, in order": aligned(describe_steps(steps), left=2),
        "Trained to be provable when": "\n".join(
            model.perturbation(None).description if trained_for else []
        ),
        "Claims that it keeps": policy.describe(),
        "Kept from the training data": "\n".join(
            describe_kept(task, origin, bool(forests_in(net)))
        ),
        "Imported from": origin.imported,
        "Test": repr(evaluation),
        "Notes": "\n".join(notes),
    }
    return "\n\n".join(
        "\n".join([title, *(f"  {line}".rstrip() for line in body.split("\n"))])
        for title, body in sections.items()
        if body
    )
