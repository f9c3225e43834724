"""Laws of the parsers that glassfold has of its own. Each reads back what an independent writer
wrote, and gives a value or a glassfold error for any damaged text."""

import contextlib
import csv
import datetime
import hashlib
import io
import itertools
import json
import math
from decimal import Decimal
from fractions import Fraction

import jax
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import frame_of, notes, read_dates

import glassfold as gf
from glassfold.data.readers.arrays import read_array
from glassfold.data.readers.pairs import read_pairs
from glassfold.data.readers.tables import read_table
from glassfold.data.readers.trees import read_trees
from glassfold.formats import term_json, vnnlib

pytestmark = pytest.mark.law
many = settings(max_examples=10 * settings().max_examples)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("parsers") / "file"


@st.composite
def damaged(draw, texts, pieces):
    """A text with a few stretches cut out, doubled or replaced. `pieces` are the likely slips."""
    text = draw(texts)
    junk = st.binary(max_size=3) if isinstance(text, bytes) else st.text(max_size=3)
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(text)))
        stop = start + draw(st.integers(0, 6))
        piece = draw(st.sampled_from([text[:0], 2 * text[start:stop], *pieces]) | junk)
        text = text[:start] + piece + text[stop:]
    return text


@contextlib.contextmanager
def unless_refused():
    with notes(), contextlib.suppress(gf.GlassfoldError):
        yield


# VNN-LIB: a formula is nested tuples, which are written as text and also evaluated directly.

decimals = st.integers(-300, 300).map(lambda n: Decimal(n) / 100)
outputs = st.sampled_from(["Y_0", "Y_1"])
sums = st.recursive(
    outputs | decimals,
    lambda inner: (
        st.tuples(st.sampled_from("+-"), inner, inner)
        | st.tuples(st.just("-"), inner)
        | st.tuples(st.just("*"), decimals, outputs)
    ),
    max_leaves=3,
)
formulas = st.recursive(
    st.tuples(st.sampled_from(["<=", "<", ">=", ">", "="]), sums, sums),
    lambda inner: st.tuples(st.sampled_from(["and", "or"]), inner, inner),
    max_leaves=5,
)
boxes = st.lists(st.lists(decimals, min_size=2, max_size=2).map(sorted), min_size=2, max_size=2)
MEANINGS = {
    "+": lambda a, b: a + b,
    "-": lambda a, b=None: -a if b is None else a - b,
    "*": lambda a, b: a * b,
    "<=": lambda a, b: a <= b,
    "<": lambda a, b: a < b,
    ">=": lambda a, b: a >= b,
    ">": lambda a, b: a > b,
    "=": lambda a, b: a == b,
    "and": lambda a, b: a and b,
    "or": lambda a, b: a or b,
}


def evaluated(formula, y):
    if isinstance(formula, tuple):
        return MEANINGS[formula[0]](*(evaluated(part, y) for part in formula[1:]))
    return Fraction(y[int(formula[2:])] if isinstance(formula, str) else formula)


@st.composite
def properties(draw):
    """The text, its boxes and its formula."""
    union, formula = draw(st.lists(boxes, min_size=1, max_size=2)), draw(formulas)
    space, style = draw(st.sampled_from([" ", "\n", "\t ", " ; (note\n"])), draw(st.integers(0, 2))

    def spelt(part):
        if isinstance(part, tuple):
            return f"({space.join(map(spelt, part))})"
        if isinstance(part, str):
            return part
        return [f"{part:f}", f"{part:e}", f"(- {-part:f})" if part < 0 else f"{part:f}"][style]

    def inside(box):
        ends = [("and", (">=", f"X_{i}", a), (">=", b, f"X_{i}")) for i, (a, b) in enumerate(box)]
        return ("and", *ends)

    commands = [("declare-const", name, "Real") for name in ("X_0", "X_1", "Y_0", "Y_1")]
    commands += [("assert", ("or", *map(inside, union))), ("assert", formula)]
    return "\n".join(map(spelt, commands)), union, formula


@many
@given(properties(), st.lists(st.integers(-8, 8).map(lambda n: n / 4), min_size=2, max_size=2))
def test_a_property_means_what_was_written(written, y):
    text, union, formula = written
    found = vnnlib.parse(text, "p", 2, 2)
    distinct = [box for i, box in enumerate(union) if box not in union[:i]]
    for unsafe, box in zip(found, distinct, strict=True):
        for i, (low, high) in enumerate(box):
            assert unsafe.outer[0][i] <= Fraction(low) <= unsafe.inner[0][i]
            assert unsafe.inner[1][i] <= Fraction(high) <= unsafe.outer[1][i]
        np.testing.assert_allclose(unsafe.outer, unsafe.inner, rtol=1e-15)
        assert unsafe.holds_at(y) == evaluated(formula, y)
        slack = (unsafe.coefficients @ y + unsafe.constants).max(1).min()
        assert slack <= 1e-9 if evaluated(formula, y) else slack >= -1e-9


SLIPS = [*"()-.e0 ", "1e999", "X_1", "Y_2", "(or)", "(and)", "(* Y_0 Y_1)", "(/ 1 0)", "()", "nan"]


@many
@given(damaged(properties().map(lambda written: written[0]), SLIPS))
def test_a_damaged_property_is_boxes_or_is_refused(text):
    with unless_refused():
        for unsafe in vnnlib.parse(text, "p", 2, 2):
            assert (unsafe.outer[0] <= unsafe.outer[1]).all()
            assert np.isfinite(unsafe.coefficients).all()


# Bracketed trees: (label, word) or (label, left, right).

labels, words = st.sampled_from(["0", "pos", "_"]), st.text("abé.'", min_size=1, max_size=3)
trees = st.recursive(st.tuples(labels, words), lambda t: st.tuples(labels, t, t), max_leaves=8)


def bracketed(tree, space=" "):
    return tree if isinstance(tree, str) else f"({space.join(bracketed(t, space) for t in tree)})"


@many
@given(trees, st.sampled_from([" ", "  ", "\t"]))
def test_a_tree_is_read_as_it_was_written(tree, space):
    (found,), _ = read_trees([bracketed(tree, space)])

    def rebuilt(node):
        rest = [found.words[node]] if found.words[node] else map(rebuilt, found.children[node])
        return (found.labels[node] or "_", *rest)

    assert rebuilt(-1) == tree


@many
@given(damaged(trees.map(bracketed), "() \t"))
def test_a_damaged_tree_is_a_tree_or_is_refused(text):
    with unless_refused():
        (found,), _ = read_trees([text])
        below = sorted(child for pair in found.children for child in pair if child >= 0)
        assert below == list(range(len(found.words) - 1))


# The model file's terms, written here as docs/reference/model-file.md describes them.


@st.composite
def perceptrons(draw):
    """A term, its tensors, and the same network made in the usual way."""
    sizes, links, tensors = draw(st.lists(st.integers(1, 3), min_size=2, max_size=3)), [], {}
    net = gf.identity(gf.Array(sizes[0]))
    for i, (inputs, units) in enumerate(itertools.pairwise(sizes)):
        matrix = np.random.default_rng(i).normal(size=(units, inputs + 1)).astype("float32")
        function = draw(st.sampled_from(["relu", "tanh"]))
        tensors |= {f"w{i}": matrix[:, :-1], f"b{i}": matrix[:, -1]}
        dom, cod = ({"is": "Array", "shape": [size]} for size in (inputs, units))
        weight, bias = ({"is": "weights", "tensor": f"{letter}{i}"} for letter in "wb")
        linear = {"dom": dom, "double": False, "units": units, "weight": weight, "bias": bias}
        links += [{"is": "dense", **linear}, {"is": "pointwise", "dom": cod, "function": function}]
        net = (
            net
            >> gf.layer(matrix).astype("float32")
            >> gf.activation(function).init(gf.Array(units))
        )
    return {"is": "chain", "links": links, "dom": links[0]["dom"]}, tensors, net


def model_file(term, tensors):
    document = {"format": 1, "networks": {"net": term}, "model": None}
    digest = hashlib.sha256(json.dumps(document, separators=(",", ":")).encode())
    for name, array in sorted(tensors.items()):
        digest.update(f"{name} {array.dtype} {list(array.shape)}".encode() + array.tobytes())
    metadata = {"glassfold": json.dumps(document | {"checksum": digest.hexdigest()})}
    return safetensors.numpy.save({k: v.copy() for k, v in tensors.items()}, metadata)


@given(perceptrons())
def test_a_term_is_read_as_it_was_written(file, written):
    term, tensors, net = written
    file.write_bytes(model_file(term, tensors))
    assert gf.load(file) == net


def places_in(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places_in(value[key])


@many
@given(perceptrons(), st.data())
def test_a_damaged_term_is_a_network_that_runs_or_is_refused(file, written, data):
    term, tensors, _ = written
    places = list(places_in(term))
    parent, key = places[data.draw(st.integers(0, len(places) - 1))]
    others = [json.loads(json.dumps(part[at])) for part, at in places]
    odd = st.sampled_from([..., None, True, -1, 0, 2.5, 10**30, "", [], {}, *term_json.RECORDS])
    parent[key] = data.draw(odd | st.sampled_from(others))
    if parent[key] is ...:
        del parent[key]
    file.write_bytes(model_file(term, tensors))
    with unless_refused():
        net = gf.load(file)
        assert jax.eval_shape(net, np.zeros(net.dom.shape, "float32")).shape == net.cod.shape


# Cells and tables.


def column_of(texts):
    return read_table(pd.DataFrame({"a": pd.Series(texts, dtype=object)})).column("a")


@st.composite
def amounts(draw):
    """A number, its text, and its decimal mark."""
    number = Decimal(draw(st.integers(-(10**9), 10**9))) / 10 ** draw(st.integers(0, 4))
    mark, group = draw(st.sampled_from([".,", ",.", ", ", ".'", ".\u202f", (".", ""), (",", "")]))
    digits = f"{abs(number):,f}".translate(str.maketrans({",": group, ".": mark}))
    text = draw(st.sampled_from(["{}", "${}", "{} €", "{}%", "EUR {}"])).format(digits)
    sign = draw(st.sampled_from(["-{}", "−{}", "({})"] if number < 0 else ["{}", "+{}"]))
    return float(number), sign.format(text), {".": "point", ",": "comma"}[mark]


@many
@given(amounts())
def test_a_number_is_read_as_it_was_written(amount):
    number, text, mark = amount
    with gf.reading(decimal=mark):
        assert column_of([text]).numbers().tolist() == [number]


@many
@given(
    st.lists(damaged(amounts().map(lambda a: a[1]), [*".,-e(٣²", "e999"]), min_size=1, max_size=3)
)
def test_a_damaged_number_is_finite_or_missing_or_is_refused(texts):
    with unless_refused():
        found = column_of(texts).numbers()
        assert len(found) == len(texts) and not np.isinf(found).any()


moments = st.datetimes(datetime.datetime(1900, 1, 1), datetime.datetime(2100, 1, 1))
DAYS = ["%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%d.%m.%Y", "%d %B %Y", "%b %d, %Y", "%d-%b-%Y"]
TIMES = ["", " %H:%M", " %H:%M:%S", " %I:%M %p"]
patterns = st.builds(str.__add__, st.sampled_from(DAYS), st.sampled_from(TIMES))


@many
@given(moments, patterns)
def test_a_date_is_read_as_it_was_written(moment, pattern):
    text = moment.strftime(pattern)
    with gf.reading(dates="day-first"):
        (found,) = read_dates(column_of([text]))
    assert found == np.datetime64(datetime.datetime.strptime(text, pattern))


@many
@given(damaged(st.builds(datetime.datetime.strftime, moments, patterns), [*"09:/-+TZ٣", " UTC+"]))
def test_a_damaged_date_is_a_date_or_missing_or_is_refused(text):
    with unless_refused():
        (found,) = read_dates(column_of([text]))
        assert np.isnat(found) or np.datetime64("0000") <= found <= np.datetime64("10001")


@st.composite
def tables(draw):
    """The rows, and the text that Python's own writer makes of them."""
    cells = st.text('ab ,;"\n', max_size=4).map(lambda inner: f"x{inner}y")
    rows = draw(st.lists(st.tuples(cells, st.integers(0, 99).map(str)), min_size=2, max_size=4))
    style = {"delimiter": draw(st.sampled_from(",;\t|")), "quoting": draw(st.integers(0, 1))}
    csv.writer(text := io.StringIO(), **style).writerows([("name", "count"), *rows])
    return rows, text.getvalue()


@many
@given(tables())
def test_a_table_is_read_as_it_was_written(file, written):
    file.write_bytes(written[1].encode())
    found = read_table(file)
    assert list(frame_of(found)) == ["name", "count"]
    assert [tuple(row) for row in frame_of(found).to_numpy()] == written[0]


@many
@given(damaged(tables().map(lambda written: written[1]), [*'",;\r\n\0', "sep=;\n"]))
def test_a_damaged_table_is_a_table_of_text_or_is_refused(file, text):
    file.write_bytes(text.encode())
    with unless_refused():
        assert {type(cell) for cell in frame_of(read_table(file)).to_numpy().ravel()} == {str}


sides = st.lists(words, min_size=1, max_size=3).map(" ".join)
pairs = st.lists(st.tuples(sides, sides), min_size=1, max_size=3)


def tabbed(rows):
    return "".join(f"{source}\t{target}\n" for source, target in rows)


@many
@given(pairs, damaged(pairs.map(tabbed), '\t\n"'))
def test_pairs_are_read_as_they_were_written_and_damaged_ones_have_both_sides(file, rows, text):
    file.write_bytes(tabbed(rows).encode())
    assert [pair[:2] for pair in read_pairs(file)[0]] == rows
    file.write_bytes(text.encode())
    with unless_refused():
        assert all(pair.source and pair.target for pair in read_pairs(file)[0])


# NumPy's files.


@st.composite
def arrays(draw):
    """An array, and the bytes that NumPy's own writer makes of it."""
    shape = draw(st.lists(st.integers(1, 3), max_size=3))
    dtype = draw(st.sampled_from(["<f4", ">f8", "<f2", ">i2", "u1", "?"]))
    array = np.arange(math.prod(shape)).reshape(shape).astype(dtype, draw(st.sampled_from("CF")))
    np.lib.format.write_array(file := io.BytesIO(), array, (draw(st.integers(1, 3)), 0))
    return array, file.getvalue()


@many
@given(arrays())
def test_an_array_is_read_as_it_was_written(file, written):
    file.write_bytes(written[1])
    found, _ = read_array(file)
    assert found.tolist() == written[0].tolist() and found.dtype.isnative


HEADER_SLIPS = [b"(", b"{", b"'", b"-1", b"9" * 20, b"[]", b"O", b"L", b"\\", b"\n"]


@many
@given(damaged(arrays().map(lambda written: written[1]), HEADER_SLIPS))
def test_a_damaged_array_is_finite_numbers_or_is_refused(file, raw):
    file.write_bytes(raw)
    with unless_refused():
        found, _ = read_array(file)
        assert found.size and np.isfinite(found).all()
