"""Resizes and crops pictures for a pretrained model, as was done when it was trained."""

from dataclasses import dataclass
from typing import final

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from glassfold.data.readers.images import Pictures, Shape


@final
@dataclass(frozen=True)
class Framing:
    """How a picture is resized and cropped to a pretrained model's input shape."""

    shape: Shape
    shorter_side: int | None  # before the centre is cut out; None to stretch the whole picture
    filter: int  # Pillow's number for the resampling filter
    rounds: bool  # whether an odd margin is halved to the nearest even number, or else downward

    def of(self, pictures: Pictures) -> NDArray[np.uint8]:
        pixels = np.empty((len(pictures), *self.shape), np.uint8)
        for row, picture in enumerate(pictures.opened()):
            fitted = self._resize(picture.convert("L" if self.shape[-1] == 1 else "RGB"))
            pixels[row] = np.asarray(fitted).reshape(self.shape)
        return pixels

    def _resize(self, picture: Image.Image) -> Image.Image:
        height, width, _ = self.shape
        if self.shorter_side is None:
            return picture.resize((width, height), self.filter)
        shorter, kept = min(picture.size), 256 * min(picture.size)
        if max(picture.size) > kept:  # a thin strip would grow huge, and only its centre is used
            picture = self._crop_centre(picture, *(min(side, kept) for side in picture.size))
        across, down = (int(self.shorter_side * side / shorter) for side in picture.size)
        return self._crop_centre(picture.resize((across, down), self.filter), width, height)

    def _crop_centre(self, picture: Image.Image, width: int, height: int) -> Image.Image:
        margins = picture.width - width, picture.height - height
        left, top = (round(each / 2) if self.rounds else each // 2 for each in margins)
        return picture.crop((left, top, left + width, top + height))

    def describe(self) -> str:
        size = "{} × {}".format(*self.shape)
        if self.shorter_side is None:
            return f"stretched to {size}"
        return f"the central {size}, once its shorter side is scaled to {self.shorter_side}"
