"""A network without a schema, from `gf.save` or from ONNX, as the commands use it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, final

import jax
import numpy as np

from glassfold.core.batches.entries import as_numbers
from glassfold.core.outline import outline
from glassfold.core.term import Network
from glassfold.core.types import Array, Seq, Token
from glassfold.data.kinds import Data
from glassfold.drawing.pictures import Columns, Feature
from glassfold.errors import GlassfoldError
from glassfold.files import PathLike, is_onnx
from glassfold.formats.model_file import save
from glassfold.model.model import Model, load_either
from glassfold.model.reviewable import Reviewable
from glassfold.tasks import outputs
from glassfold.tasks.predictions import Predictions
from glassfold.tasks.subject import Outputs, Subject
from glassfold.tasks.variation import Perturbation, Variation


@final
@dataclass(frozen=True, eq=False)
class Bare(Reviewable):
    net: Network

    def predict(
        self,
        data: Data,
        *,
        best: int | None = None,
        alignment: bool = False,
        reasons: int | None = None,
        coverage: float | None = None,
        future: Data | None = None,
    ) -> Predictions:
        """Each example's output: a number, or all its numbers in a list."""
        if future is not None:
            raise GlassfoldError("A future is for a forecast, not for a bare network.")
        if best is not None or alignment:
            raise GlassfoldError("Only a translation model has an n best and an alignment.")
        if reasons is not None or coverage is not None:
            raise GlassfoldError(
                "Only a table's model gives reasons and intervals with predictions."
            )
        xs, _ = self._examples(data)
        parts = jax.tree.leaves(self.net.batch(xs))
        ys = np.hstack([np.reshape(part, (len(xs), -1)) for part in parts])
        return outputs.vectors(ys)

    def _predict_in_parts(
        self, data: Data, reasons: int | None = None, coverage: float | None = None
    ) -> Iterator[Predictions]:
        yield self.predict(data, reasons=reasons, coverage=coverage)

    def show(self, *, depth: int | None = None) -> str:
        return outline(self.net, depth)

    def save(self, path: PathLike) -> None:
        save(self.net, path)

    def export(self, path: PathLike, *, whole_horizon: bool = False) -> float | None:
        from glassfold.tasks.deployment import Deployment, deploy

        if whole_horizon:
            raise GlassfoldError("Only a forecast has a horizon, and this is a bare network.")
        return deploy(Deployment(self.net), path)

    def _subject(self, data: Data) -> Subject:
        xs, names = self._examples(data)
        names = names or [f"x[{', '.join(map(str, at))}]" for at in np.ndindex(xs.shape[1:])]
        has_tokens = as_numbers(self.net.dom) != self.net.dom

        def picture(row: int) -> Columns:
            return Columns(
                [Feature(n, f"{x:.6g}") for n, x in zip(names, xs[row].ravel(), strict=True)]
            )

        return Subject(
            Outputs(self.net, None),
            np.arange(1, len(xs) + 1),
            lambda rows: (xs[rows], None),
            picture,
            "every token blanked out" if has_tokens else "an input of zeros",
            None if has_tokens else np.zeros((1, *xs.shape[1:])),
            Columns([Feature(name) for name in names], is_signed=False),
        )

    def _perturbation(self, variation: Variation | None) -> Perturbation:
        from glassfold.verification.regions import Neighbourhood

        if variation is None:
            raise GlassfoldError("Say how far each input may move, with --radius AMOUNT.")
        radius = variation.only_radius("A bare network")
        if as_numbers(self.net.dom) != self.net.dom:
            raise GlassfoldError("This network reads tokens. Use gf.verify on it, from Python.")
        return Perturbation(Neighbourhood(radius), [f"each input moves by up to {radius:g}"])

    def _examples(self, data: Any) -> tuple[Any, list[str] | None]:
        from glassfold.data.readers.arrays import read_array

        dom = self.net.dom
        item = dom.item if isinstance(dom, Seq) else dom
        if not isinstance(item, Array | Token):
            raise GlassfoldError(
                f"This network takes {dom}, which one array cannot hold. Use it from Python."
            )
        (array, names), shape = read_array(data), item.shape if isinstance(item, Array) else ()
        rank = len(shape) + isinstance(dom, Seq)
        if names is None and array.ndim == rank and array.shape[rank - len(shape) :] == shape:
            return array[None], None  # one example
        width, size = math.prod(array.shape[1:]), math.prod(shape)
        is_flat = array.ndim == 2 and (width % size == 0 if isinstance(dom, Seq) else width == size)
        if not is_flat and (
            array.ndim != rank + 1 or array.shape[array.ndim - len(shape) :] != shape
        ):
            raise GlassfoldError(
                f"{data} has the shape {array.shape}, but this network takes {dom}. Give the "
                "examples along the first axis, or each example's numbers in one row."
            )
        return array.reshape(len(array), *[-1] * isinstance(dom, Seq), *shape), names


def opened(path: PathLike) -> Model | Bare:
    """A model file, or an ONNX file, which may be gzipped."""
    if is_onnx(path):
        from glassfold.formats.onnx import from_onnx_as_it_fits

        return Bare(from_onnx_as_it_fits(path))
    loaded = load_either(path)
    return loaded if isinstance(loaded, Model) else Bare(loaded)
