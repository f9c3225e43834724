"""The hyperparameters with which a task's network is trained."""

import math
from dataclasses import dataclass
from typing import Any, final


@final
@dataclass(frozen=True)
class Recipe:
    """The training hyperparameters for AdamW. By default the learning rate decays to zero.

    With `patience`, the rate is constant until early stopping, and the weights are averaged.
    """

    rate: float
    weight_decay: float
    batch_size: int
    epochs: int
    fewest_steps: int = 0  # a small data set gets more epochs, to reach this many
    patience: int | None = None  # in epochs, stretched likewise
    average: float = 0.99  # the decay of that average
    clip: float | None = None  # the greatest norm of a gradient
    proof_weight: float | None = None
    # Whether the optimiser takes the weights as one vector. That copies them at each step, but for
    # a network of many small layers it takes a third off the time to compile.
    is_flat: bool = False

    def arguments(self, rows: int, epochs: int | None) -> dict[str, Any]:
        """Return the keyword arguments of `fit`. `epochs` is the user's choice, if any."""
        import optax

        per_epoch = math.ceil(rows / self.batch_size)
        stretch = max(1.0, self.fewest_steps / (per_epoch * self.epochs))
        epochs = epochs or math.ceil(self.epochs * stretch)
        rate, steps = self.rate, epochs * per_epoch
        if self.patience is None:
            rate = optax.warmup_cosine_decay_schedule(rate / 10, rate, steps // 20, steps + 1)
        optimizer = optax.adamw(rate, weight_decay=self.weight_decay)
        if self.clip is not None:
            optimizer = optax.chain(optax.clip_by_global_norm(self.clip), optimizer)
        return {
            "optimizer": optax.flatten(optimizer) if self.is_flat else optimizer,
            "epochs": epochs,
            "batch_size": self.batch_size,
            "patience": None if self.patience is None else math.ceil(self.patience * stretch),
            "average": None if self.patience is None else self.average,
            "proof_weight": self.proof_weight,
        }
