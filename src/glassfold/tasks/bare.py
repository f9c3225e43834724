"""The task for a network with no schema, from `gf.save` or ONNX: arrays in, and numbers out."""

import math
from dataclasses import dataclass
from typing import Any, final

import numpy as np

from glassfold.core.batches.entries import as_numbers
from glassfold.core.pytrees import leaves_of
from glassfold.core.term import Network
from glassfold.core.types import Array, Seq, Token, Type
from glassfold.data.kinds import Data
from glassfold.data.readers.arrays import read_array
from glassfold.drawing.pictures import Columns, Feature
from glassfold.errors import GlassfoldError
from glassfold.tasks import outputs
from glassfold.tasks.capabilities import Perturbable
from glassfold.tasks.features import FeatureValues
from glassfold.tasks.predictions import Predictions
from glassfold.tasks.protocol import Examples
from glassfold.tasks.subject import Outputs, Subject
from glassfold.tasks.variation import Perturbation, Variation, around_numbers


@final
@dataclass(frozen=True)
class BareTask(Perturbable):
    """The task for a network with no schema or target. It knows only the network's input type."""

    name = "bare"

    dom: Type

    @property
    def title(self) -> str:
        return "a bare network"

    @property
    def _has_tokens(self) -> bool:
        return as_numbers(self.dom) != self.dom

    def describe_inputs(self) -> list[tuple[str, str]]:
        return [("x", str(self.dom))]

    def examples(self, data: Data) -> Examples:
        raise GlassfoldError(
            "This network was saved or imported without a target column, so it cannot be scored. "
            "To get its outputs, use predict."
        )

    def unlabelled_examples(self, data: Data) -> Examples:
        xs, _ = self._read_inputs(data)
        return Examples(xs, None, np.arange(1, len(xs) + 1))

    def features(self, examples: Examples, data: Data) -> list[FeatureValues]:
        return []

    def predict(self, net: Network, data: Data) -> Predictions:
        """Return each example's output: one number, or a list of all its numbers."""
        xs, _ = self._read_inputs(data)
        parts = leaves_of(net.batch(xs))
        return outputs.vectors(np.hstack([np.reshape(part, (len(xs), -1)) for part in parts]))

    def subject(self, net: Network, data: Data) -> Subject:
        xs, names = self._read_inputs(data)
        names = names or [f"x[{', '.join(map(str, at))}]" for at in np.ndindex(xs.shape[1:])]

        def picture(row: int) -> Columns:
            return Columns(
                [Feature(n, f"{x:.6g}") for n, x in zip(names, xs[row].ravel(), strict=True)]
            )

        return Subject(
            Outputs(net, None),
            np.arange(1, len(xs) + 1),
            lambda rows: (xs[rows], None),
            picture,
            "every token blanked out" if self._has_tokens else "an input of zeros",
            None if self._has_tokens else np.zeros((1, *xs.shape[1:])),
            Columns([Feature(name) for name in names], is_signed=False),
        )

    def perturbation(self, variation: Variation) -> Perturbation:
        if variation == Variation():
            raise GlassfoldError("Say how far each input may move, with --radius AMOUNT.")
        radius = variation.only_radius("A bare network")
        if self._has_tokens:
            raise GlassfoldError(
                "This network reads tokens (integer indices), which a radius cannot move. To "
                "verify it, use gf.verify on it, from Python."
            )
        return around_numbers(radius)

    def _read_inputs(self, data: Any) -> tuple[Any, list[str] | None]:
        """Return a file's or an array's inputs in the network's shape, with any column names."""
        dom = self.dom
        item = dom.item if isinstance(dom, Seq) else dom
        if not isinstance(item, Array | Token):
            raise GlassfoldError(
                f"This network takes {dom}, which cannot be read from a file of one array. Load "
                "the network in Python and call it on such a value."
            )
        source = "The array" if isinstance(data, np.ndarray) else data
        array, names = (data, None) if isinstance(data, np.ndarray) else read_array(data)
        shape = item.shape if isinstance(item, Array) else ()
        rank = len(shape) + isinstance(dom, Seq)
        if names is None and array.ndim == rank and array.shape[rank - len(shape) :] == shape:
            return array[None], None  # one example
        width, size = math.prod(array.shape[1:]), math.prod(shape)
        is_flat = array.ndim == 2 and (width % size == 0 if isinstance(dom, Seq) else width == size)
        if not is_flat and (
            array.ndim != rank + 1 or array.shape[array.ndim - len(shape) :] != shape
        ):
            raise GlassfoldError(
                f"{source} has the shape {array.shape}, but this network takes {dom}. Give the "
                "examples along the first axis, or each example's numbers in one row."
            )
        return array.reshape(len(array), *[-1] * isinstance(dom, Seq), *shape), names
