"""Damaged and outsize files: each one loads correctly or is refused, under a memory cap."""

import gzip
import io
import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import onnx
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper
from PIL import Image
from samples import notes

import glassfold as gf
from glassfold import limits
from glassfold.data.images import read_idx, read_pictures
from glassfold.data.tables import read_table
from glassfold.data.trees import read_trees
from glassfold.formats import model_file, vnnlib

NET = (
    gf.conv(2, 2, "relu") >> gf.max_pool(2) >> gf.as_sequence() >> gf.fold(gf.gru(2)) >> gf.dense(2)
).init(gf.Array(7, 2))
PROPERTY = b"""(declare-const X_0 Real) (declare-const Y_0 Real) (declare-const Y_1 Real)
(assert (<= X_0 0.5)) (assert (>= X_0 -1e-1))
(assert (or (and (>= Y_0 Y_1) (< (* 2 Y_0) 3)) (<= (- Y_0 Y_1) -4.25)))"""
IDX = bytes([0, 0, 8, 3, *(0, 0, 0, 2) * 3, *range(8)])
TREES = b"(3 (2 not) (1 (2 so) (0 bad)))\n(1 (_ a) (_ b) (4 c))\n"
TABLE = b'Shop\nname;price;day\n"a;b";1,5;13.01.2020\nc;2;14.01.2020\n'
many = settings(max_examples=30 * settings().max_examples)


@pytest.fixture(scope="module", autouse=True)
def memory_cap():
    """Two gigabytes more than the process has asked for so far."""
    resource = pytest.importorskip("resource")
    before, pages = resource.getrlimit(resource.RLIMIT_DATA), Path("/proc/self/statm")
    if pages.exists():
        used = int(pages.read_text().split()[5]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_DATA, (used + 2**31, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_DATA, before)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("damage")
    gf.save(NET, folder / "net.gf")
    gf.to_onnx(NET, folder / "net.onnx")
    return folder


def damaged(raw, seed):
    random, raw = np.random.default_rng(seed), bytearray(raw)
    for _ in range(random.integers(1, 4)):
        at, length = int(random.integers(len(raw) or 1)), int(random.integers(1, 9))
        piece = [
            b"",
            random.bytes(length),
            b"\xff" * length,
            b"9" * length,
            raw[at // 2 :][:length],
        ]
        match random.integers(6):
            case 0:
                del raw[at:]
            case 1:
                raw[at:at] = piece[random.integers(1, 5)]
            case 2:
                raw[at : at + 1] = random.bytes(1)
            case _:
                raw[at : at + length] = piece[random.integers(5)]
    return bytes(raw)


def attempt(read, path, raw):
    """What was read, or None if it was refused. Running out of memory is no way to refuse."""
    path.write_bytes(raw)
    try:
        with notes():
            return read(path)
    except gf.GlassfoldError as error:
        cause = error
        while cause is not None:
            assert not isinstance(cause, MemoryError)
            cause = cause.__cause__
        return None


seeds = st.integers(0, 2**32 - 1)


@many
@given(seeds)
def test_a_damaged_model_file_is_the_same_network_or_is_refused(folder, seed):
    found = attempt(gf.load, folder / "x", damaged((folder / "net.gf").read_bytes(), seed))
    assert found is None or found == NET


def resealed(raw, change):
    """The file with its document changed, and a checksum that fits."""
    tensors = safetensors.numpy.load(raw)
    header = json.loads(raw[8 : 8 + int.from_bytes(raw[:8], "little")])
    document = json.loads(header["__metadata__"]["glassfold"])
    del document["checksum"]
    change(document)
    document["checksum"] = model_file._checksum(document, tensors)
    return safetensors.numpy.save(tensors, {"glassfold": model_file._text(document)})


@many
@given(seeds)
def test_a_forged_model_file_is_a_well_typed_network_or_is_refused(folder, seed):
    random = np.random.default_rng(seed)

    def slots(value):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            if isinstance(value[key], dict | list):
                yield from slots(value[key])

    def forge(document):
        every = list(slots(document["networks"]))
        (parent, key), (other, other_key) = (every[i] for i in random.integers(len(every), size=2))
        options = [
            None,
            -1,
            0,
            1,
            10**12,
            1.5,
            "x",
            [],
            {},
            json.loads(json.dumps(other[other_key])),
        ]
        parent[key] = options[random.integers(len(options))]

    net = attempt(gf.load, folder / "x", resealed((folder / "net.gf").read_bytes(), forge))
    if net is not None and net != NET:
        assert jax.eval_shape(net, np.zeros(net.dom.shape, np.float32)).shape == net.cod.shape


@many
@given(seeds)
def test_a_damaged_onnx_file_is_a_network_or_is_refused(folder, seed):
    found = attempt(gf.from_onnx, folder / "x", damaged((folder / "net.onnx").read_bytes(), seed))
    assert found is None or isinstance(found, gf.Network)


@settings(max_examples=15 * settings().max_examples)
@given(seeds)
def test_an_onnx_file_with_a_wrong_number_is_a_network_or_is_refused(folder, seed):
    random, model = np.random.default_rng(seed), onnx.load(folder / "net.onnx")
    number = int(random.choice([-1, 0, 1, 3, 10**4, 2**31, 2**40, -(2**40)]))
    wholes = [t for t in model.graph.initializer if t.data_type == onnx.TensorProto.INT64]
    lists = [a.ints for node in model.graph.node for a in node.attribute if a.ints]
    chosen = [*wholes, *lists, model.graph.input[0]][random.integers(len(wholes) + len(lists) + 1)]
    if isinstance(chosen, onnx.TensorProto):
        values = numpy_helper.to_array(chosen).copy()
        values.flat[random.integers(values.size)] = number
        chosen.CopyFrom(numpy_helper.from_array(values, chosen.name))
    elif isinstance(chosen, onnx.ValueInfoProto):
        chosen.type.tensor_type.shape.dim[random.integers(3)].dim_value = number
    else:
        chosen[random.integers(len(chosen))] = number
    found = attempt(gf.from_onnx, folder / "x", model.SerializeToString())
    assert found is None or isinstance(found, gf.Network)


@many
@given(seeds)
def test_a_damaged_idx_file_holds_what_its_header_says_or_is_refused(folder, seed):
    raw = damaged(IDX, seed)
    found = attempt(read_idx, folder / "x", raw)
    assert found is None or found.tobytes() == raw[4 + 4 * found.ndim :]
    found = attempt(read_idx, folder / "x", damaged(gzip.compress(IDX, mtime=0), seed))
    assert found is None or found.ravel().tolist() == list(range(8))


@many
@given(seeds)
def test_a_damaged_tree_is_a_tree_or_is_refused(folder, seed):
    found = attempt(read_trees, folder / "x", damaged(TREES, seed))
    for tree in found[0] if found else []:
        used = sorted(child for pair in tree.children for child in pair if child >= 0)
        assert used == list(range(len(tree.words) - 1))


@many
@given(seeds)
def test_a_damaged_property_is_a_box_or_is_refused(folder, seed):
    def read(path):
        return vnnlib.parse(path.read_text(encoding="utf-8", errors="replace"), "p", 1, 2)

    for unsafe in attempt(read, folder / "x", damaged(PROPERTY, seed)) or []:
        assert unsafe.outer[0] <= unsafe.outer[1] and np.isfinite(unsafe.coefficients).all()


@many
@given(seeds)
def test_a_damaged_table_is_a_table_or_is_refused(folder, seed):
    found = attempt(read_table, folder / "x", damaged(TABLE, seed))
    assert found is None or found.frame.size


def swelling(kind, *constants):
    names = [f"c{i}" for i in range(len(constants))]
    nodes = [helper.make_node(kind, names, ["big"]), helper.make_node("Add", ["x", "big"], ["y"])]
    ends = ([helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 1])] for name in "xy")
    tensors = [
        numpy_helper.from_array(np.array(c), n) for c, n in zip(constants, names, strict=True)
    ]
    return helper.make_model(helper.make_graph(nodes, "g", *ends, tensors)).SerializeToString()


def huge_picture():
    Image.new("1", (12_000, 12_000)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


OUTSIZE = {
    "gzip": (read_table, lambda: gzip.compress(b"a,b\n" * 2**18) * 2**8),
    "a line": (read_table, lambda: b"a" * (limits.LINE_CHARACTERS + 1)),
    "columns": (
        read_table,
        lambda: (b"a," * limits.COLUMNS + b"b\n") + b"1," * limits.COLUMNS + b"1\n",
    ),
    "a tree": (read_trees, lambda: b"(1 " * (limits.TREE_NODES + 2)),
    "a picture": (lambda path: read_pictures(path)[0].usual_shape(), huge_picture),
    "ConstantOfShape": (gf.from_onnx, lambda: swelling("ConstantOfShape", [10**6, 10**5])),
    "Tile": (gf.from_onnx, lambda: swelling("Tile", [1.0], [10**11])),
    "Range": (gf.from_onnx, lambda: swelling("Range", 0, 10**11, 1)),
    "Add": (gf.from_onnx, lambda: swelling("Add", np.ones((10**5, 1)), np.ones(10**5))),
}


@pytest.mark.parametrize("name", OUTSIZE)
def test_past_a_limit_a_file_is_refused_by_that_limit(name, tmp_path):
    read, make = OUTSIZE[name]
    (tmp_path / "x.png").write_bytes(make())
    with pytest.raises(gf.GlassfoldError, match="limit"):
        read(tmp_path / "x.png")


def test_a_network_that_would_not_open_is_not_saved(tmp_path):
    with pytest.raises(gf.GlassfoldError, match="limit"):
        gf.save(gf.unfold(gf.rnn(1), 10**7).init(gf.Array(1)), tmp_path / "net.gf")


def test_a_full_disk_leaves_the_old_file_whole(folder, tmp_path):
    (old := tmp_path / "old").write_bytes(b"old")
    script = f"""
import resource, signal
from glassfold.files import write_atomically
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
write_atomically({str(old)!r}, bytes(1000))"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=False
    )
    assert "GlassfoldError: Cannot write" in done.stderr
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]
