"""Certified training with IBP (Gowal et al., 2018; Mirman, Gehr and Vechev, 2018).

The bounds over each example's neighbourhood go into the loss.
"""

from dataclasses import dataclass
from typing import NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np

from glassfold.core.batches.entries import flat, live_entries, over
from glassfold.core.precision import Float
from glassfold.core.primitives.families import Rows
from glassfold.core.term import Network
from glassfold.core.types import Array
from glassfold.core.values import Numeric, Value, select
from glassfold.errors import GlassfoldError
from glassfold.flat_graph.boxes import Rounding
from glassfold.training.mode import Statistics
from glassfold.training.objectives import OBJECTIVES, Objective
from glassfold.verification.bounds import check_boundable
from glassfold.verification.inputs import Neighbourhood
from glassfold.verification.traced.boxed import boxed
from glassfold.verification.traced.ibp import Setting, ibp
from glassfold.verification.traced.margins import ibp_margins

# A classifier's loss is partly that of its worst case. Any other loss gains a penalty on the width
# of the bounds. With a much larger penalty, the network learns to ignore its input.
WORST_CASE_SHARE, WIDTH_WEIGHT = 0.5, 0.02
OVERSHOOT = 1.1  # training on a slightly larger box proves more of the new examples


class GrowingBoxes(NamedTuple):
    """The perturbation intervals around the examples in certified training, which grow from 0."""

    near: Neighbourhood
    ramp: Numeric  # the steps in which the boxes grow from points to their full size


def _is_class(net: Network, objective: Objective) -> bool:
    is_vector = isinstance(net.cod, Array) and len(net.cod.shape) == 1
    return is_vector and objective.check is OBJECTIVES["cross_entropy"].check


@final
@dataclass(frozen=True)
class CertifiedLoss:
    """A training loss that also rewards tight output bounds around each example.

    The bounds come from interval bound propagation (IBP).
    """

    objective: Objective
    setting: Setting
    weight: float

    @staticmethod
    def of(
        net: Network, objective: Objective, radius: Value, weight: float | None, dtype: Float
    ) -> tuple["CertifiedLoss", Neighbourhood]:
        """Return the certified loss for `net`, and the input perturbations that `radius` allows."""
        near = radius if isinstance(radius, Neighbourhood) else Neighbourhood(radius)
        near = near.spread(check_boundable(net).dom, dtype)
        tokens_vary = any(r.dtype.kind == "i" and r.any() for r in jax.tree.leaves(near.radius))
        is_class = _is_class(net, objective)
        if weight is None:
            weight = WORST_CASE_SHARE if is_class else WIDTH_WEIGHT
        if not 0 <= weight <= (1 if is_class else np.inf):
            raise GlassfoldError(
                f"proof_weight must be at least 0, and at most 1 for a classifier, not {weight}."
            )
        setting = Setting(Rounding(dtype, dtype), tokens_vary)
        return CertifiedLoss(objective, setting, float(weight)), near

    def loss(
        self,
        plain: jax.Array,
        model: tuple[Network, Statistics],
        batch: tuple[Value, Value, Rows],
        boxes: GrowingBoxes,
        step: Numeric,
    ) -> jax.Array:
        """Return the certified loss of a batch.

        `plain` is the loss at the examples themselves. The bounds are computed with the network in
        inference mode.
        """
        (net, statistics), (x, target, rows) = model, batch
        grown = jnp.minimum(step / boxes.ramp, 1).astype(rows.dtype)
        grown = grown * grown * (3 - 2 * grown)
        box = boxed(net.dom, *boxes.near.ends(net.dom, x, OVERSHOOT * grown))
        if _is_class(net, self.objective):
            units = jnp.eye(net.cod.size, dtype=rows.dtype)  # type: ignore[union-attr]
            labels = target.argmax(1) if target.ndim == 2 else target.astype(jnp.int32)
            margins = units[labels][:, None] - units[None]
            worst = -ibp_margins(net, box, margins, self.setting, statistics)
            robust = self.objective.mean(worst, target, rows.live)[0]
            # At a weight of 1 the plain pass is never used, and so never computed.
            return robust if self.weight == 1 else plain + self.weight * (robust - plain)
        y = ibp(net, box, rows, self.setting, statistics=statistics).y
        widths = over(net.cod, lambda _, box: (box.upper - box.lower).astype(rows.dtype), y)
        entries = flat(net.cod, widths)
        live = select(rows.live, jnp.broadcast_to(live_entries(net.cod, widths), entries.shape))
        return plain + self.weight * jnp.where(live, entries, 0).sum() / jnp.maximum(live.sum(), 1)
