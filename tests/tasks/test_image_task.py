"""The image task."""

import gzip
import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from samples import notes, told, trained

import glassfold as gf
from glassfold.data.readers.images import read_pictures

RANDOM = np.random.default_rng(0)


def stripes(labels):
    """A bright row for class 0, and a bright column for class 1."""
    pixels = RANDOM.integers(0, 60, (len(labels), 12, 12), np.uint8)
    for picture, label in zip(pixels, labels, strict=True):
        (picture.T if label else picture)[RANDOM.integers(12)] = 255
    return pixels


def write_idx(path, array):
    raw = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()
    path.write_bytes(gzip.compress(raw) if path.suffix == ".gz" else raw)


@pytest.fixture
def idx(tmp_path):
    for part, count, ending in [("train", 300, ".gz"), ("t10k", 50, "")]:
        labels = RANDOM.integers(2, size=count).astype(np.uint8)
        write_idx(tmp_path / f"{part}-images-idx3-ubyte{ending}", stripes(labels))
        write_idx(tmp_path / f"{part}-labels-idx1-ubyte{ending}", labels)
    return tmp_path


def test_idx_files_with_the_t10k_pair_as_the_test_set(idx):
    model = trained(idx, epochs=15)
    assert (model.task, model.evaluation.rows) == ("image", 50)
    assert model.evaluation.metrics["accuracy"] > 0.95 and model.evaluate(idx) == model.evaluation
    assert model.predict(stripes([1, 0])) == [1, 0]
    with pytest.raises(gf.GlassfoldError, match="12 × 12 × 1"):
        model.predict(np.zeros((2, 5, 5), np.uint8))
    with pytest.raises(gf.GlassfoldError, match="from 0 to 1"):
        model.predict(stripes([1]).astype(float))


def test_a_folder_of_pictures_for_each_class(tmp_path):
    for label, name in enumerate(["across", "down"]):
        (tmp_path / "set" / name).mkdir(parents=True)
        for number, pixels in enumerate(stripes([label] * 60)):
            picture = Image.fromarray(pixels).resize((24, 24) if number < 5 else (12, 12))
            picture.convert("RGBA" if number % 2 else "L").save(
                tmp_path / "set" / name / f"{number}.png"
            )
    (tmp_path / "set" / "down" / "readme.txt").write_text("not a picture")
    (fresh := trained(tmp_path / "set", epochs=30)).save(tmp_path / "m.gf")
    model = gf.Model.load(tmp_path / "m.gf")
    assert model.net.dom == gf.Array(12, 12, 1) and model.evaluation.metrics["accuracy"] > 0.9
    assert told(fresh.notes, "readme.txt") and told(model.notes, "resized")
    one = model.predict(tmp_path / "set" / "down" / "7.png").to_frame()
    assert one[["file", "prediction"]].to_numpy().tolist() == [["7.png", "down"]]
    (tmp_path / "set" / "down" / "7.png").write_bytes(b"broken")
    with notes(), pytest.raises(gf.GlassfoldError, match=r"7\.png"):
        model.evaluate(tmp_path / "set")
    with notes():  # one row needs no other picture
        alone = model.explain(tmp_path / "set" / "across" / "0.png", row=1)
        assert model.explain(tmp_path / "set", row=1).scores == alone.scores


def test_deep_transparent_and_turned_pictures_read_as_they_look(tmp_path):
    Image.fromarray(np.array([[0, 65535]], np.uint16)).save(tmp_path / "a.png")
    Image.fromarray(np.array([[[0, 0, 0, 255], [0, 0, 0, 0]]], np.uint8)).save(tmp_path / "b.png")
    turned = Image.Exif()
    turned[0x0112] = 3
    Image.fromarray(np.array([[255, 0]], np.uint8)).save(tmp_path / "c.png", exif=turned)
    assert read_pictures(tmp_path)[0].pixels((1, 2, 1)).reshape(3, 2).tolist() == [[0, 1]] * 3


def png(path, bits, colour, row, clear=()):
    """Three pixels, at depths that Pillow cannot write."""
    chunks = {
        b"IHDR": struct.pack(">2I5B", 3, 1, bits, colour, 0, 0, 0),
        b"tRNS": np.array(clear, ">u2").tobytes(),
        b"IDAT": zlib.compress(b"\0" + np.array(row, ">u2" if bits == 16 else "u1").tobytes()),
    }
    parts = (
        len(body).to_bytes(4) + name + body + zlib.crc32(name + body).to_bytes(4)
        for name, body in chunks.items()
        if body
    )
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(parts))


def tiff(path, row, dtype, black_is_zero=True):
    pixels = np.array(row, dtype)
    tags = {256: 3, 257: 1, 258: 8 * pixels.itemsize, 262: black_is_zero, 273: 8}
    tags |= {279: pixels.nbytes, 339: " uif".index(pixels.dtype.kind)}
    entries = b"".join(struct.pack("<2HI2H", tag, 3, 1, value, 0) for tag, value in tags.items())
    start = b"II*\0" + struct.pack("<I", 8 + pixels.nbytes) + pixels.tobytes()
    path.write_bytes(start + struct.pack("<H", len(tags)) + entries + bytes(4))


@pytest.mark.parametrize(
    ("write", "stored"),
    [
        (tiff, ([0, 2**32 // 3, 2**32 - 1], "<u4")),
        (tiff, ([0, 2**31 // 3, 2**31 - 1], "<i4")),
        (tiff, ([0, 21845, 65535], "<i4")),
        (tiff, ([0, 85, 255], "<i4")),
        (tiff, ([0, 1 / 3, 1], "<f4")),
        (tiff, ([0, 85, 255], "<f4")),
        (tiff, ([0, 10922, 32767], "<i2")),
        (tiff, ([65535, 43690, 0], "<u2", False)),
        (png, (16, 0, [0, 21845, 21846], [21846])),
        (png, (16, 2, [0] * 3 + [21845] * 3 + [0x1255] * 3, [0x1255] * 3)),
        (png, (16, 4, [0, 65535, 21845, 65535, 0, 0])),
        (png, (16, 6, [0, 0, 0, 65535, 0, 0, 0, 43690, 0, 0, 0, 0])),
        (png, (4, 0, [0x05, 0x20], [2])),
    ],
)
def test_every_depth_shows_black_a_third_and_white(tmp_path, write, stored):
    path = tmp_path / f"a.{write.__name__}"
    write(path, *stored)
    with notes():
        pixels = read_pictures(path)[0].pixels((1, 3, 1))
    assert np.round(255 * pixels.ravel()).tolist() == [0, 85, 255]


def test_a_range_that_is_guessed_is_named_and_pixels_with_no_shade_are_refused(tmp_path):
    tiff(tmp_path / "a.tif", [0, 85, 200], "<i4")
    with notes() as said:
        read_pictures(tmp_path)[0].pixels((1, 3, 1))
    assert told(said, "255 was taken as white")
    for row in ([0, np.nan, 1], [-1, 0, 1], [0, 1, np.inf]):
        tiff(tmp_path / "a.tif", row, "<f4")
        with pytest.raises(gf.GlassfoldError, match=r"a\.tif.*no shade"):
            read_pictures(tmp_path)[0].pixels((1, 3, 1))


def test_a_class_folder_may_be_a_link(tmp_path):
    for folder in (tmp_path / "set" / "cats", tmp_path / "elsewhere"):
        folder.mkdir(parents=True)
        Image.new("L", (2, 2)).save(folder / "a.png")
    (tmp_path / "set" / "dogs").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere" / "circle").symlink_to(tmp_path / "set")
    assert read_pictures(tmp_path / "set")[0].labels.tolist() == ["cats", "dogs"]
    (tmp_path / "set" / "mice").symlink_to(tmp_path / "gone")
    with pytest.raises(gf.GlassfoldError, match="mice leads nowhere"):
        read_pictures(tmp_path / "set")


def test_damaged_idx_files_are_refused(idx):
    write_idx(idx / "t10k-labels-idx1-ubyte", np.zeros(49, np.uint8))
    with pytest.raises(gf.GlassfoldError, match=r"50 pictures, but .* 49 labels"):
        gf.train(idx)
    (idx / "t10k-images-idx3-ubyte").write_bytes(struct.pack(">4I", 0x803, 2**31, 2**31, 28))
    with pytest.raises(gf.GlassfoldError, match="damaged"):
        gf.train(idx)
