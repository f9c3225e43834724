"""A packed column gives back each text, and the numbers that the cells' own reader finds."""

import functools

import numpy as np
import pytest

from glassfold.data.readers import tables
from glassfold.data.readers.cells import Cells, _parse_numbers
from glassfold.data.readers.packed import Packed
from glassfold.data.readers.tables import PART_CELLS, read_table

ODD = (
    "0 -0 -0.0 0.000 00 007 01.5 1. .5 -.5 - --1 1-1 1.2.3 1e5 +1 1,5 1.234 -999.999 1000.000 "
    "0.234 ٣ é NaN inf 1_0 9007199254740993 0.99999999999999999 -9.999999999999999999 "
    "0.10000000000000001 1.0000000000000000001 0.0000000000000000000001 1234567890123456789012345"
)


def texts_from(seed, count=3000):
    random = np.random.default_rng(seed)

    def digits(most):
        return "".join(random.choice(list("0123456789009999"), random.integers(1, most)))

    def number():
        fraction = f".{digits(random.choice([5, 22]))}" * (random.random() < 0.8)
        return "-" * (random.random() < 0.3) + digits(random.choice([2, 5, 20])) + fraction

    shortest = map(
        repr, (random.normal(size=count) * 10.0 ** random.integers(-5, 9, count)).tolist()
    )
    return random.permutation(
        np.array([*(number() for _ in range(count)), *shortest, *ODD.split(), ""], object)
    )


def assert_holds(packed, texts):
    places, distinct = packed.distinct()
    assert distinct[places].tolist() == texts.tolist()
    assert distinct.tolist() == list(dict.fromkeys(texts))
    np.testing.assert_array_equal(
        packed.readings(_parse_numbers(packed.words)), _parse_numbers(texts)
    )


@pytest.mark.parametrize("seed", range(4))
def test_nothing_is_lost(seed):
    texts = texts_from(seed)
    packed = Packed.of(texts)
    assert packed.are_words.mean() < 0.4
    assert_holds(packed, texts)
    some = np.random.default_rng(seed).integers(len(texts), size=50)
    assert_holds(packed[some], texts[some])


def test_parts_of_different_kinds_join():
    short, names = ([f"{form}{n}" for n in range(999)] for form in ("1.", "name "))
    parts = [np.array(own, object) for own in (["a", "1", "a"], texts_from(0), short, names, [""])]
    assert_holds(Packed.joined([*map(Packed.of, parts)]), np.concatenate(parts))


def test_a_long_file_takes_a_few_bytes_a_cell_and_reads_as_its_texts_do(tmp_path):
    random, rows = np.random.default_rng(0), PART_CELLS // 2 + 5
    numbers, kinds = (
        [*map(repr, random.normal(size=rows).tolist())],
        random.choice(["a", "b"], rows),
    )
    (path := tmp_path / "long.csv").write_text(
        "x,kind\n" + "\n".join(map(",".join, zip(numbers, kinds, strict=True)))
    )
    table = read_table(path)
    assert table.column("x").texts().tolist() == numbers
    assert np.array_equal(table.column("x").numbers(), Cells.of("x", numbers, "").numbers())
    assert table.column("kind").texts().tolist() == kinds.tolist()
    held = [a for column in table.writing.columns.values() for a in vars(column).values()]
    assert sum(array.nbytes for array in held if array is not None) < 13 * rows


def test_a_file_that_is_gathered_many_times_on_the_way_keeps_its_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "read_parts", functools.partial(tables.read_parts, cells=6))
    numbers, names = [f"{n / 8}" for n in range(200)], [f"name {n % 7}" for n in range(200)]
    lines = map(",".join, zip(numbers, names, strict=True))
    (path := tmp_path / "parts.csv").write_text("\n".join(["x,name", *lines]))
    table = read_table(path)
    assert table.index.tolist() == [*range(1, 201)]
    assert [table.column(name).texts().tolist() for name in table.names] == [numbers, names]
