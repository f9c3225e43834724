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
import reference
import safetensors.numpy
from forests import as_network, random_trees
from hypothesis import example, given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper
from PIL import Image
from samples import frame_of, notes
from terms import Maker, assert_close, numbers

import glassfold as gf
from glassfold import limits
from glassfold.core.batches.packing import pack, size
from glassfold.data.readers.arrays import read_array
from glassfold.data.readers.images import read_idx, read_pictures
from glassfold.data.readers.sources import read_text
from glassfold.data.readers.tables import read_table
from glassfold.data.readers.trees import read_trees
from glassfold.flat_graph.forests.trees import DecisionTree
from glassfold.formats import container, vnnlib
from glassfold.formats.onnx.exporting import trial

NET = (
    gf.conv(2, 2, "relu") >> gf.max_pool(2) >> gf.as_sequence() >> gf.fold(gf.gru(2)) >> gf.dense(2)
).init(gf.Array(7, 2))
FOREST = as_network(random_trees(np.random.default_rng(3), 3, 2), 3, [0, 1])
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
    gf.save(FOREST, folder / "forest.gf")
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
            cause = cause.__cause__ or cause.__context__
        assert str(path) in str(error)
        return None


def read_property(path):
    return vnnlib.parse(path.read_text(encoding="utf-8", errors="replace"), str(path), 1, 2)


seeds = st.integers(0, 2**32 - 1)


@many
@given(seeds)
def test_a_damaged_model_file_is_the_same_network_or_is_refused(folder, seed):
    found = attempt(gf.load, folder / "x", damaged((folder / "net.gf").read_bytes(), seed))
    assert found is None or found == NET


def resealed(raw, change=len, replaced=()):
    """The file with its document changed or some tensors replaced, and a checksum that fits."""
    tensors = safetensors.numpy.load(raw) | dict(replaced)
    header = json.loads(raw[8 : 8 + int.from_bytes(raw[:8], "little")])
    document = json.loads(header["__metadata__"]["glassfold"])
    del document["checksum"]
    change(document)
    document["checksum"] = container._checksum(document, tensors)
    return safetensors.numpy.save(tensors, {"glassfold": container._text(document)})


@pytest.mark.parametrize("name", ["net.gf", "forest.gf"])
@many
@given(seed=seeds)
@example(seed=404034687)  # the cell, in place of the whole
def test_a_forged_model_file_is_a_well_typed_network_or_is_refused(folder, name, seed):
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

    net = attempt(gf.load, folder / "x", resealed((folder / name).read_bytes(), forge))
    if net is not None and net != NET:
        y = net(Maker(seed).value(net.dom))  # it may now be any part of the network
        assert size(pack(net.cod, [y], np.dtype(float))) == 1  # which refuses another type


@many
@given(seeds)
def test_a_forest_with_a_forged_array_means_what_it_says_or_is_refused(folder, seed):
    random, raw = np.random.default_rng(seed), (folder / "forest.gf").read_bytes()
    tensors = safetensors.numpy.load(raw)
    array = tensors[name := random.choice(sorted(tensors))].copy()
    numbers_ = [-1, 0, 1, 2, 5, 2**31 - 1, -(2**31)] + [np.inf, np.nan] * ("trees.cuts" in name)
    array.flat[random.integers(array.size)] = numbers_[random.integers(len(numbers_))]
    others = [array.ravel()[1:], array[None], np.float32(array), np.int8(array > 0), array.T.copy()]
    forged = {name: np.asarray([*[array] * 5, *others][random.integers(10)])}
    if (net := attempt(gf.load, folder / "x", resealed(raw, replaced=forged))) is not None:
        x = random.normal(size=3)
        assert_close(net(x), reference.run(net, x))


def one_long_tree(levels):
    """Each split has a leaf on its left."""
    nodes = np.arange(2 * levels + 1)
    left = np.where((nodes % 2 == 0) & (nodes < 2 * levels), nodes + 1, -1)
    return as_network([DecisionTree(left, left + 1, 0 * nodes, nodes, nodes < 0, nodes)], 1, [0])


def test_a_forest_that_is_too_deep_or_too_wide_is_refused_by_its_limit(tmp_path, monkeypatch):
    gf.save(one_long_tree(limits.SPLIT_LEVELS), path := tmp_path / "x.gf")
    assert gf.load(path)([1e6]) == 2 * limits.SPLIT_LEVELS
    with pytest.raises(gf.GlassfoldError, match="over 4,095 levels of splits in one tree"):
        gf.save(one_long_tree(limits.SPLIT_LEVELS + 1), path)
    gf.save(FOREST, path)
    monkeypatch.setattr(limits, "ARRAY_ENTRIES", 3)
    with pytest.raises(gf.GlassfoldError, match="over 3 numbers in one value"):
        gf.load(path)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("trees.sizes", lambda a: a + np.int64(2**62), "splits of a forest have the wrong fields"),
        ("trees.cut_counts", lambda a: a * 2**28, "nodes of a forest do not form trees"),
        ("trees.features", np.sort, "nodes of a forest do not form trees"),
        ("trees.outputs", lambda a: a + 2**30, "parts of a forest do not fit together"),
        ("values", lambda a: a[1:], "parts of a forest do not fit together"),
    ],
)
def test_a_forged_forest_is_refused_with_its_fault(folder, name, change, cause):
    raw = (folder / "forest.gf").read_bytes()
    forged = {f"net.{name}": change(safetensors.numpy.load(raw)[f"net.{name}"])}
    (folder / "x").write_bytes(resealed(raw, replaced=forged))
    with pytest.raises(gf.GlassfoldError, match=f"is damaged: the {cause}"):
        gf.load(folder / "x")


def check_onnx(onnxruntime, folder, raw):
    """It is refused; or it is well typed, and computes what onnxruntime does if that takes it."""
    if (net := attempt(gf.from_onnx, folder / "x", raw)) is None:
        return "refused"
    xs = trial.made_up(net.dom, np.random.default_rng(0), (2,))
    assert jax.tree.leaves(jax.eval_shape(net.batch, xs))[0].shape[0] == 2
    onnxruntime.set_default_logger_severity(4)
    try:
        expected = trial.run(raw, xs)
    except Exception:  # it has a class for each kind of fault
        return "read"
    found, expected = numbers(net.batch(xs)), numbers(expected)
    if np.isfinite(expected).all() and all(np.abs(w).max() < 1e3 for w in jax.tree.leaves(net)):
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-3)
    return "agrees"


def test_each_sample_is_read_when_it_is_whole(folder, onnxruntime):
    """Or the laws here would hold of a reader that refuses everything."""
    path = folder / "x"
    assert attempt(gf.load, path, resealed((folder / "net.gf").read_bytes(), len)) == NET
    assert check_onnx(onnxruntime, folder, (folder / "net.onnx").read_bytes()) == "agrees"
    assert attempt(read_idx, path, IDX).ravel().tolist() == list(range(8))
    assert attempt(read_trees, path, TREES)[0][0].words == ["not", "so", "bad", "", ""]
    assert attempt(read_table, path, TABLE).column("price").numbers().tolist() == [1.5, 2]
    (unsafe,) = attempt(read_property, path, PROPERTY)
    assert np.ravel(unsafe.outer).tolist() == [-0.1, 0.5] and unsafe.holds_at([1, 0])


@many
@given(seeds)
def test_a_damaged_onnx_file_means_what_it_says_or_is_refused(folder, onnxruntime, seed):
    check_onnx(onnxruntime, folder, damaged((folder / "net.onnx").read_bytes(), seed))


@pytest.mark.parametrize("padding", [[-1, 1], [1]])
def test_padding_that_no_window_can_have_is_refused(folder, padding):
    def forge(document):
        conv = next(d for d in dicts_in(document) if d.get("is") == "Sliding")
        conv["padding"] = [padding]

    assert attempt(gf.load, folder / "x", resealed((folder / "net.gf").read_bytes(), forge)) is None
    model = onnx.load(folder / "net.onnx")
    pads = next(a for node in model.graph.node for a in node.attribute if a.name == "pads")
    pads.ints[:] = padding
    assert attempt(gf.from_onnx, folder / "x", model.SerializeToString()) is None


def dicts_in(value):
    yield from [value] * isinstance(value, dict)
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from dicts_in(part)


@settings(max_examples=15 * settings().max_examples)
@given(seeds)
def test_an_onnx_file_with_a_wrong_number_means_that_or_is_refused(folder, onnxruntime, seed):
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
    check_onnx(onnxruntime, folder, model.SerializeToString())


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
    for unsafe in attempt(read_property, folder / "x", damaged(PROPERTY, seed)) or []:
        assert unsafe.outer[0] <= unsafe.outer[1] and np.isfinite(unsafe.coefficients).all()


@many
@given(seeds)
def test_a_damaged_table_holds_only_what_the_file_does_or_is_refused(folder, seed):
    if (found := attempt(read_table, folder / "x", damaged(TABLE, seed))) is not None:
        text, cells = iter(read_text(folder / "x")), "".join(frame_of(found).to_numpy().ravel())
        assert frame_of(found).size and all(character in text for character in cells)  # in order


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


def spreading_property():
    """Each assertion alone is within the limits."""
    wide = b"(assert (and " + b"(or (<= Y_0 0) (<= Y_1 0))" * 12 + b"(<= Y_0 1)" * 1000 + b"))"
    return PROPERTY + wide * 100


ROW = b"1," + b"1" * 8189 + b"\n"
OUTSIZE = {
    "a property": (read_property, spreading_property),
    "gzip": (read_table, lambda: gzip.compress(b"a,b\n") + gzip.compress(ROW * 2**7) * 2**8),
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


def test_an_array_that_claims_more_than_it_holds_gets_no_memory(tmp_path):
    header = {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**4)}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    assert attempt(read_array, tmp_path / "x.npy", file.getvalue() + bytes(80)) is None


def test_weights_beside_an_onnx_file_are_within_the_limit_on_files(folder, tmp_path, monkeypatch):
    beside = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    onnx.save(onnx.load(folder / "net.onnx"), path := tmp_path / "net.onnx", **beside)
    (tmp_path / "weights").write_bytes(bytes(10_001))
    monkeypatch.setattr(limits, "FILE_BYTES", 10_000)
    with pytest.raises(gf.GlassfoldError, match=r"^\S*weights has over 10,000 bytes"):
        gf.from_onnx(path)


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
