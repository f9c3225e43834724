"""Certificates of every release stay valid, and damaged ones are rejected quickly."""

import json
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from stored_certificates import FOLDER, stored
from tampering import Opened, reason

from glassfold_check import reading

pytest.importorskip("onnx")
PAIRS = st.sampled_from([[path.read_bytes() for path in pair] for pair in stored()])
NUMBERS = st.sampled_from([0, 1, -1, 0.5, 2**31, 2**63, 1e308, 1e-320, 10**400]) | st.floats()
JUNK = st.recursive(
    st.none() | st.booleans() | NUMBERS | st.text(max_size=3),
    lambda parts: (
        st.lists(parts, max_size=3) | st.dictionaries(st.text(max_size=3), parts, max_size=2)
    ),
    max_leaves=4,
)
many = settings(max_examples=5 * settings().max_examples)


@pytest.mark.parametrize(("model", "certificate"), stored(), ids=lambda path: path.name)
def test_a_stored_certificate_is_still_valid(model, certificate):
    assert reason(model, certificate) is None


def test_this_format_has_stored_certificates():
    assert sum(path.parent == FOLDER for path, _ in stored()) >= 13


def test_a_huge_certificate_is_rejected_unread(tmp_path):
    with (path := tmp_path / "huge.cert").open("wb") as file:
        file.truncate(reading.MOST_BYTES + 1)
    assert "is over" in reason(FOLDER / "forest.gf", path)
    nested = json.dumps({"__metadata__": {reading.KEY: "[" * 10**6}}).encode()
    assert reason(FOLDER / "forest.gf", len(nested).to_bytes(8, "little") + nested)


def assert_is_answered_soon(model, certificate):
    start = time.process_time()
    why = reason(model, certificate)
    assert time.process_time() - start < 10 and "MemoryError" not in str(why)


def with_junk(data, document):
    """Return a JSON document with one part replaced, removed, or repeated many times."""
    keys = (
        [*document]
        if isinstance(document, dict)
        else range(len(document))
        if isinstance(document, list)
        else []
    )
    if not keys or not data.draw(st.integers(0, 9)):
        return (
            document * 1000
            if isinstance(document, list) and data.draw(st.booleans())
            else data.draw(JUNK)
        )
    changed, key = document.copy(), data.draw(st.sampled_from(keys))
    if data.draw(st.integers(0, 19)):
        changed[key] = with_junk(data, document[key])
    else:
        del changed[key]
    return changed


def with_odd_tensor(data, arrays):
    name = data.draw(st.sampled_from(sorted(arrays) or ["0.rows"]))
    x, dtype = (
        arrays.get(name, np.ones(3)),
        data.draw(st.sampled_from(["f2", "f8", "i1", "i8", "u8", "?"])),
    )
    with np.errstate(all="ignore"):
        odd = (
            x.astype(dtype),
            x[None],
            x.T,
            x.ravel()[:-1],
            x.ravel()[:0],
            x.ravel()[::-1],
            x.repeat(50),
            -1 - x.astype(int),
        )
    return arrays | {name: data.draw(st.sampled_from(odd))}


@many
@given(PAIRS, st.booleans(), st.data())
def test_damaged_bytes_get_an_answer(files, is_model, data):
    files, raw = [*files], files[not is_model]
    start = data.draw(st.integers(0, len(raw)))
    stop = start + data.draw(st.sampled_from([0, 1, 1, 4, len(raw)]))
    size = stop - start if stop - start < 5 else 0
    files[not is_model] = (
        raw[:start] + data.draw(st.binary(min_size=size, max_size=size + 1)) + raw[stop:]
    )
    assert_is_answered_soon(*files)


@many
@given(PAIRS, st.data())
def test_a_certificate_with_odd_contents_gets_an_answer(files, data):
    header, arrays, _ = Opened.of(files[1])
    for _ in range(data.draw(st.integers(1, 3))):
        if data.draw(st.booleans()):
            header = with_junk(data, header)
        else:
            arrays = with_odd_tensor(data, arrays)
    assert_is_answered_soon(files[0], Opened(header, arrays).content)


@many
@given(PAIRS.filter(lambda files: b"glassfold" in files[0]), st.data())
def test_a_model_with_odd_contents_and_a_matching_checksum_gets_an_answer(files, data):
    (header, arrays, key), certificate = Opened.of(files[0], "glassfold"), Opened.of(files[1])
    if data.draw(st.booleans()):
        header["networks"]["net"] = with_junk(data, header["networks"]["net"])
    elif data.draw(st.booleans()):
        header["model"]["task"]["columns"] = with_junk(data, header["model"]["task"]["columns"])
    else:
        arrays |= with_odd_tensor(data, {n: x for n, x in arrays.items() if n.startswith("net")})
    model = Opened(header, arrays, key).with_checksum()
    certificate.header["model"] = model.header["checksum"]
    assert_is_answered_soon(model.content, certificate.content)


@many
@given(st.sampled_from([pair for pair in stored() if pair[0].suffix == ".onnx"]), st.data())
def test_a_damaged_property_gets_an_answer(files, data):
    opened = Opened.of(files[1].read_bytes())
    text = opened.arrays["property"].tobytes()
    start = data.draw(st.integers(0, len(text)))
    pieces = (
        b"(",
        b")",
        b"(or ",
        b"(* 1e999 ",
        b" X_0",
        b"e-999",
        b"[",
        b'"',
        b";",
        b"\xff",
        b"(" * 999,
    )
    text = (
        text[:start]
        + data.draw(st.sampled_from(pieces))
        + text[start + data.draw(st.integers(0, 5)) :]
    )
    opened.arrays["property"] = np.frombuffer(text, np.uint8)
    assert_is_answered_soon(files[0], opened.content)
