"""Reads pictures from IDX files or folders, as numbers from 0 to 1 with the channels last."""

import contextlib
import math
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, final

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, SAMPLEFORMAT

from glassfold.data.notes import note
from glassfold.errors import GlassfoldError, counted, listed
from glassfold.files import STANDARD_INPUT, existing, read_unzipped, source_name
from glassfold.limits import PICTURE_PIXELS, check_limit
from glassfold.ndarrays import Ints

LONGEST_SIDE = 64
Shape = tuple[int, int, int]

_IDX_TYPES = {0x08: ">u1", 0x09: ">i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_IDX_IMAGES = re.compile(r"images[-._]idx[34]")
_IS_TEST = re.compile(r"t10k|test")
_UNSIGNED = 1  # of a TIFF's sample formats


@final
@dataclass(frozen=True)
class Pictures:
    """A set of pictures with their names and any labels.

    `content` is one array of all their pixels, or an object array of paths, images or arrays.
    """

    content: np.ndarray
    names: np.ndarray
    labels: np.ndarray | None
    source: str

    def __len__(self) -> int:
        return len(self.content)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.content.shape

    def rows(self, positions: Ints) -> "Pictures":
        labels = None if self.labels is None else self.labels[positions]
        return Pictures(self.content[positions], self.names[positions], labels, self.source)

    def opened(self) -> Iterator[Image.Image]:
        return map(_open, self.content)

    def usual_shape(self) -> Shape:
        """Return the pictures' commonest (height, width, channels).

        Picture files are scaled down to `LONGEST_SIDE`, and have one channel if they are all grey.
        """
        if self.content.dtype != object:
            height, width, channels = self.content.shape[1:]
            return height, width, channels
        sizes, coloured = Counter[tuple[int, int]](), False
        for picture in self.opened():
            sizes[picture.size] += 1
            coloured = coloured or len({band.tobytes() for band in picture.split()}) > 1
        width, height = sizes.most_common(1)[0][0]
        shrink = max(1, max(width, height) / LONGEST_SIDE)
        return max(1, round(height / shrink)), max(1, round(width / shrink)), 3 if coloured else 1

    def pixels(self, shape: Shape) -> NDArray[np.float32]:
        if self.content.dtype == object:
            return _load_pixels(self.content, shape, self.source)
        if self.content.shape[1:] != shape:
            raise GlassfoldError(
                f"The pictures in {self.source} are {_format_shape(self.content.shape[1:])}, but "
                f"the model takes {_format_shape(shape)} (height × width × channels). Convert them "
                "to that shape."
            )
        if self.content.dtype == np.uint8:
            return np.asarray(np.divide(self.content, np.float32(255), dtype=np.float32))
        if not (self.content.min() >= 0 and self.content.max() <= 1):
            raise GlassfoldError(
                f"Pixels in {self.source} must be bytes (uint8), or from 0 to 1, but some are "
                "outside that range. If they run from 0 to 255, divide them by 255."
            )
        return self.content.astype(np.float32)


def _format_shape(shape: tuple[int, ...]) -> str:
    return " × ".join(map(str, shape))


def read_idx(path: Path) -> np.ndarray:
    raw = read_unzipped(path)
    if len(raw) < 8 or raw[:2] != b"\0\0" or raw[2] not in _IDX_TYPES or not 1 <= raw[3] <= 4:
        raise GlassfoldError(
            f"{path} is neither an IDX file nor a picture. Give a picture, a folder of pictures, "
            "or a file in MNIST's IDX format."
        )
    start, dtype = 4 + 4 * raw[3], np.dtype(_IDX_TYPES[raw[2]])
    shape = tuple(int.from_bytes(raw[i : i + 4]) for i in range(4, start, 4))
    if not all(shape) or len(raw) != start + math.prod(shape) * dtype.itemsize:
        raise GlassfoldError(
            f"{path} is damaged: its header promises {_format_shape(shape)} values, but it holds "
            f"{max(0, len(raw) - start) // dtype.itemsize:,}."
        )
    return np.frombuffer(raw, dtype, offset=start).reshape(shape)


def read_pictures(data: Any) -> tuple[Pictures, Pictures | None]:
    """Read pictures from a path, an array or a list. Also return the folder's test set, if any."""
    if isinstance(data, Pictures):
        return data, None
    if isinstance(data, np.ndarray):
        return _from_array(data, None, "the array"), None
    if isinstance(data, list | tuple | Image.Image):
        return _from_list([data] if isinstance(data, Image.Image) else data), None
    if not isinstance(data, str | os.PathLike):
        raise GlassfoldError(
            f"Pictures must be given as a path, an array or a list, not {type(data).__name__}."
        )
    if str(data) == STANDARD_INPUT:
        return _from_array(read_idx(Path(data)), None, source_name(data)), None
    path = existing(data)
    if path.is_file():
        is_picture = path.suffix.lower() in _picture_suffixes()
        return _from_paths([path], path.parent) if is_picture else _read_idx_with_labels(path), None
    entries = sorted(entry for entry in path.iterdir() if not entry.name.startswith("."))
    idx = [entry for entry in entries if entry.is_file() and _IDX_IMAGES.search(entry.name)]
    idx = [entry for entry in idx if entry.suffix != ".gz" or entry.with_suffix("") not in idx]
    if idx:
        tests = [entry for entry in idx if _IS_TEST.search(entry.name)]
        trains = [entry for entry in idx if entry not in tests]
        if len(tests) > 1 or len(trains) > 1:
            raise GlassfoldError(
                f"{path} holds several sets of pictures: {listed(e.name for e in idx)}. Give the "
                "path of one of those files."
            )
        first, *second = map(_read_idx_with_labels, trains + tests)
        return first, second[0] if second else None
    if (path / "train").is_dir() and (path / "test").is_dir() and _has_classes(path / "train"):
        return _read_folder(path / "train"), _read_folder(path / "test")
    return _read_folder(path), None


def _has_classes(folder: Path) -> bool:
    return any(entry.is_dir() and not entry.name.startswith(".") for entry in folder.iterdir())


def _read_idx_with_labels(images: Path) -> Pictures:
    stem = re.sub(r"images([-._]idx)[34]", r"labels\g<1>1", images.name.removesuffix(".gz"))
    label_files = [
        path for path in (images.with_name(stem + end) for end in ("", ".gz")) if path.exists()
    ]
    pixels = read_idx(images)
    labels = read_idx(label_files[0]) if label_files and label_files[0] != images else None
    if labels is not None and labels.shape != pixels.shape[:1]:
        raise GlassfoldError(
            f"{images} has {counted(len(pixels), 'picture')}, but {label_files[0].name} has "
            f"{counted(labels.size, 'label')}. There must be one label for each picture."
        )
    return _from_array(pixels, labels, str(images))


def _from_array(pixels: np.ndarray, labels: np.ndarray | None, source: str) -> Pictures:
    if pixels.ndim not in (3, 4) or not pixels.size or pixels.dtype.kind not in "fiub":
        raise GlassfoldError(
            f"{source} must be numbers in the shape pictures × height × width, with or without "
            f"channels, but it is {_format_shape(pixels.shape)}."
        )
    pixels = pixels.reshape(*pixels.shape[:3], -1)
    return Pictures(pixels, np.arange(1, len(pixels) + 1), labels, source)


def _from_list(given: Sequence[Any]) -> Pictures:
    """Build a set of pictures from a list of files, Pillow images or arrays of any sizes."""
    if not given:
        raise GlassfoldError("The list holds no pictures. Give at least one.")
    kinds = {(each.shape, each.dtype) if isinstance(each, np.ndarray) else None for each in given}
    if len(kinds) == 1 and None not in kinds:
        return _from_array(np.stack(given), None, "the list")
    content = np.empty(len(given), object)
    for row, each in enumerate(given):
        if not isinstance(each, str | os.PathLike | Image.Image | np.ndarray):
            raise GlassfoldError(
                "Each picture in the list must be a file, a Pillow image or an array, not "
                f"{type(each).__name__}."
            )
        content[row] = existing(each) if isinstance(each, str | os.PathLike) else each
    are_files = all(isinstance(each, Path) for each in content)
    names = np.array([*map(str, content)], object) if are_files else np.arange(1, len(given) + 1)
    return Pictures(content, names, None, "the list")


def _as_image(pixels: np.ndarray) -> Image.Image:
    if pixels.shape[2:] not in [(), (1,), (3,), (4,)] or pixels.ndim < 2 or not pixels.size:
        raise ValueError(
            "the array must be height × width × channels (1, 3 or 4), but it is "
            f"{_format_shape(pixels.shape)}"
        )
    if pixels.dtype != np.uint8:
        if pixels.dtype.kind not in "fiub" or not 0 <= pixels.min() <= pixels.max() <= 1:
            raise ValueError("the pixels must be bytes (uint8), or from 0 to 1")
        pixels = np.round(255 * pixels.astype(float)).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _picture_suffixes() -> set[str]:
    return {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm"}


def _walk_files(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the files under a folder, following links unless they form a cycle."""
    above = (*above, folder.resolve())
    for name in sorted(os.listdir(folder), key=os.path.normcase):  # noqa: PTH208, paths sort slowly
        if name.startswith((".", "__MACOSX")):
            continue
        if (path := folder / name).is_file():
            yield path
        elif not path.exists():
            raise GlassfoldError(f"The link {path} leads nowhere. Mend it or remove it.")
        elif path.is_dir() and not any(one.is_relative_to(path.resolve()) for one in above):
            yield from _walk_files(path, above)


def _read_folder(folder: Path) -> Pictures:
    files = list(_walk_files(folder))
    pictures = [path for path in files if path.suffix.lower() in _picture_suffixes()]
    if not pictures:
        raise GlassfoldError(
            f"{folder} holds no pictures. It needs IDX files, or a folder of pictures per class."
        )
    if others := sorted(set(files) - set(pictures)):
        names = listed((path.name for path in others), most=3)
        note(
            f"Skipped {counted(len(others), 'file')} in {folder} with no picture's ending (such as "
            f".png or .jpg): {names}."
        )
    return _from_paths(pictures, folder)


def _from_paths(files: list[Path], folder: Path) -> Pictures:
    """A picture's class is the subfolder of `folder` that it lies in, if any."""
    parts = [path.parts[len(folder.parts) :] for path in files]
    labels = [part[0] if len(part) > 1 else "" for part in parts]
    classes = np.array(labels, object) if any(labels) else None
    names = np.array([*map("/".join, parts)], object)
    return Pictures(np.fromiter(files, object), names, classes, str(folder))


def _open(given: Path | Image.Image | np.ndarray) -> Image.Image:
    """Open a picture upright and in 8-bit colour, with white where it is transparent."""
    path = given if isinstance(given, Path) else "that was given"
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.ExitStack() as files:
            opened = _as_image(given) if isinstance(given, np.ndarray) else given
            if isinstance(opened, Path):
                opened = files.enter_context(Image.open(opened))
                _scale_transparent_colour(opened)
            check_limit(f"The picture {path}", math.prod(opened.size), PICTURE_PIXELS, "pixels")
            picture = ImageOps.exif_transpose(opened)
            tags = getattr(opened, "tag_v2", {})
        picture = _to_8_bits(picture, tags) if picture.mode[0] in "IF" else picture
        if not picture.has_transparency_data:
            return picture.convert("RGB")
        white = Image.new("RGBA", picture.size, "white")
        return Image.alpha_composite(white, picture.convert("RGBA")).convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise GlassfoldError(f"Cannot read the picture {path}: {error}.") from None


def _scale_transparent_colour(opened: ImageFile.ImageFile) -> None:
    """Scale a PNG's transparent colour to 8 bits, which Pillow does only for the pixels."""
    if opened.format == "PNG" and "transparency" in opened.info and opened.tile:
        colour, stored = opened.info["transparency"], str(opened.tile[0].args)
        if stored == "RGB;16B":
            opened.info["transparency"] = tuple(part >> 8 for part in colour)
        elif stored in ("L;2", "L;4"):
            opened.info["transparency"] = colour * 255 // (2 ** int(stored[-1]) - 1)


def _to_8_bits(picture: Image.Image, tags: Mapping[int, Any]) -> Image.Image:
    """Scale a grey picture of over 8 bits down to 8. Pillow would clip it at 255."""
    (bits, *_), (form, *_) = tags.get(BITSPERSAMPLE, [16]), tags.get(SAMPLEFORMAT, [_UNSIGNED])
    deep = np.asarray(picture, float) % 2**32 if form == _UNSIGNED else np.asarray(picture, float)
    white = 1 if picture.mode == "F" else 2 ** (bits - (form != _UNSIGNED)) - 1
    # Programs often keep pixels of 8 or 16 bits in 32, where they would all look alike.
    if bits == 32 and (2 if picture.mode == "F" else 0) < deep.max() < 2**24:
        white = next(2**n - 1 for n in (8, 16, 20, 24) if deep.max() < 2**n)
        note(
            f"Some 32-bit pictures have no pixel above {white:,}, so {white:,} was taken as white."
        )
    if not -0.1 * white <= deep.min() <= deep.max() <= 2 * white:
        raise ValueError("some pixels are negative, huge or NaN, so they are no shade of grey")
    grey = np.round(255 * np.clip(deep / white, 0, 1))
    grey = 255 - grey if tags.get(PHOTOMETRIC_INTERPRETATION) == 0 else grey
    is_clear = deep == picture.info.get("transparency", np.nan)
    return Image.fromarray(np.where(is_clear, 255, grey).astype(np.uint8))


def _load_pixels(files: np.ndarray, shape: Shape, source: str) -> NDArray[np.float32]:
    height, width, channels = shape
    pixels, resized = np.empty((len(files), *shape), np.float32), 0
    for row, picture in enumerate(map(_open, files)):
        resized += picture.size != (width, height)
        fitted = picture.convert("L" if channels == 1 else "RGB").resize((width, height))
        pixels[row] = np.asarray(fitted).reshape(shape) / np.float32(255)
    if resized:
        note(
            f"Pictures in {source} were resized to {height} × {width} where they had another size."
        )
    return pixels
