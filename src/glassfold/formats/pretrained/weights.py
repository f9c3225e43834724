"""Turns a checkpoint's tensors into layers.

A tensor that no layer uses is an error, since the model then does something that its configuration
does not say.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, final

import jax
import numpy as np
import safetensors

import glassfold.limits as limits
from glassfold.core.primitives.weighted import BatchNorm, Conv, Dense, Embedding, ScaleShift
from glassfold.core.primitives.windows import Sliding
from glassfold.core.term import Architecture, Network
from glassfold.core.types import Array, Token, Type, expect_array
from glassfold.core.values import Fixed
from glassfold.errors import GlassfoldError, listed
from glassfold.formats.pretrained.checkpoint import Checkpoint
from glassfold.layers.transformer import normalising
from glassfold.ndarrays import Floats

_OLD_NAMES = {"gamma": "weight", "beta": "bias"}
_NO_WEIGHTS = re.compile(r"(position_ids|token_type_ids|num_batches_tracked)$")


@final
@dataclass(frozen=True)
class Weights:
    """A checkpoint's tensors that no layer has used yet, under the name prefix `prefix`.

    `weights / "name"` extends the prefix.
    """

    checkpoint: Checkpoint
    unread: dict[str, Callable[[], Any]]
    prefix: str = ""

    @staticmethod
    def of(checkpoint: Checkpoint) -> "Weights":
        readers: dict[str, Callable[[], Any]] = {}
        files = checkpoint.weight_files()
        size = sum(path.stat().st_size for path in files)
        limits.check_limit(checkpoint.name, size, limits.FILE_BYTES, "bytes of weights")
        for path in files:
            try:
                opened = safetensors.safe_open(path, "numpy")
            except (safetensors.SafetensorError, OSError) as error:
                raise GlassfoldError(f"{path} is damaged or cut short: {error}.") from None
            for key in opened.keys():  # noqa: SIM118
                *within, last = key.split(".")
                name = ".".join([*within, _OLD_NAMES.get(last, last) if "Norm" in key else last])
                readers[name] = lambda opened=opened, key=key: opened.get_tensor(key)  # type: ignore[misc]
        return Weights(checkpoint, readers)

    def __truediv__(self, name: object) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        path = self.prefix + name
        return any(key == path or key.startswith(f"{path}.") for key in self.unread)

    def within(self, name: str) -> "Weights":
        """Return the weights under the prefix `name` if there are any, and otherwise all of these.

        A model with a classification head keeps its encoder under such a prefix.
        """
        return self / name if name in self else self

    def array(self, name: str) -> Floats:
        """Return a tensor in float32, and mark it as read."""
        if (read := self.unread.pop(self.prefix + name, None)) is None:
            raise self.checkpoint.refusal(f"the model has no weights named {self.prefix + name!r}")
        if (array := read()).dtype.kind in "iub":
            raise self.checkpoint.refusal("the model's weights are quantised")
        return array.astype(np.float32, copy=False)

    def check_all_read(self, besides: str = "$^") -> None:
        """Refuse a checkpoint with unread tensors, unless their names match `besides`."""
        if left := [k for k in self.unread if not (_NO_WEIGHTS.search(k) or re.match(besides, k))]:
            problem = (
                f"the model has weights that its architecture does not use: {listed(left, most=3)}"
            )
            raise self.checkpoint.refusal(problem)

    def weight_and_bias(self, name: str) -> tuple[Floats, Floats | None]:
        bias = f"{name}.bias"
        return self.array(f"{name}.weight"), self.array(bias) if bias in self else None

    def dense(self, name: str) -> Network:
        return linear(*self.weight_and_bias(name))

    def layer_norm(self, name: str, epsilon: float) -> Architecture:
        scale, shift = jax.device_put(self.weight_and_bias(name))
        return normalising(float(epsilon), ScaleShift(Array(*scale.shape), False, scale, shift))

    def conv(self, name: str, stride: int = 1, is_padded: bool = True) -> Architecture:
        kernel, bias = self.weight_and_bias(name)
        channels, per_group, *size = kernel.shape
        padding = tuple((n // 2 * is_padded,) * 2 for n in size)
        sliding = Sliding(tuple(size), (stride,) * len(size), padding)
        weights = jax.device_put((np.ascontiguousarray(np.moveaxis(kernel, 1, -1)), bias))

        def build(dom: Type, _: object) -> Network:
            groups = expect_array(dom).shape[-1] // per_group
            return Conv(dom, False, channels, sliding, groups, *weights)

        return Architecture("conv", build)

    def batch_norm(self, name: str) -> Architecture:
        scale, shift = jax.device_put(self.weight_and_bias(name))
        mean, variance = (
            Fixed(self.array(f"{name}.running_{moment}").astype(float))
            for moment in ("mean", "var")
        )
        return Architecture(
            "batch_norm",
            lambda dom, _: BatchNorm(dom, False, scale, shift, mean, variance, 0.1, 1e-5),
        )


def linear(weight: Floats, bias: Floats | None) -> Network:
    units, inputs = weight.shape
    return Dense(Array(inputs), False, units, *jax.device_put((weight, bias)))


def lookup(table: Floats) -> Network:
    return Embedding(Token(len(table)), False, table.shape[1], jax.device_put(table))
