"""The image task."""

import gzip
import struct

import numpy as np
import pytest
from PIL import Image
from samples import notes, told, trained

import glassfold as gf
from glassfold.data.images import read_pictures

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
    trained(tmp_path / "set", epochs=30).save(tmp_path / "m.gf")
    model = gf.Model.load(tmp_path / "m.gf")
    assert model.net.dom == gf.Array(12, 12, 1) and model.evaluation.metrics["accuracy"] > 0.9
    assert told(model.notes, "readme.txt") and told(model.notes, "resized")
    one = model.predict(tmp_path / "set" / "down" / "7.png").to_frame()
    assert one[["file", "prediction"]].to_numpy().tolist() == [["7.png", "down"]]
    (tmp_path / "set" / "down" / "7.png").write_bytes(b"broken")
    with notes(), pytest.raises(gf.GlassfoldError, match=r"7\.png"):
        model.evaluate(tmp_path / "set")


def test_deep_transparent_and_turned_pictures_read_as_they_look(tmp_path):
    Image.fromarray(np.array([[0, 65535]], np.uint16)).save(tmp_path / "a.png")
    Image.fromarray(np.array([[[0, 0, 0, 255], [0, 0, 0, 0]]], np.uint8)).save(tmp_path / "b.png")
    turned = Image.Exif()
    turned[0x0112] = 3
    Image.fromarray(np.array([[255, 0]], np.uint8)).save(tmp_path / "c.png", exif=turned)
    assert read_pictures(tmp_path)[0].pixels((1, 2, 1)).reshape(3, 2).tolist() == [[0, 1]] * 3


def test_damaged_idx_files_are_refused(idx):
    write_idx(idx / "t10k-labels-idx1-ubyte", np.zeros(49, np.uint8))
    with pytest.raises(gf.GlassfoldError, match=r"50 pictures, but .* 49 labels"):
        gf.train(idx)
    (idx / "t10k-images-idx3-ubyte").write_bytes(struct.pack(">4I", 0x803, 2**31, 2**31, 28))
    with pytest.raises(gf.GlassfoldError, match="damaged"):
        gf.train(idx)
