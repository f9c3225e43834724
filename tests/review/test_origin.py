"""Saved models hold checksums of their training rows, so a row's bytes may never change."""

import numpy as np
import pytest

from glassfold.review import origin


@pytest.mark.parametrize("at_once", [1, 200, 2**22])
def test_rows_in_blocks_have_the_bytes_of_rows_one_by_one(monkeypatch, at_once):
    monkeypatch.setattr(origin, "_BYTES_AT_ONCE", at_once)
    random = np.random.default_rng(0)
    parts = [
        np.asfortranarray(random.normal(size=(9, 2, 3)).astype(np.float32)),
        random.integers(99, size=(9, 4), dtype=np.int32)[:, ::2],
        np.zeros((9, 0), np.float32),
        random.normal(size=9),
        random.random(9) < 0.5,
    ]
    expected = [b"".join(part[row].tobytes() for part in parts) for row in range(9)]
    assert [*origin._contents(parts)] == expected
    assert [*origin._contents([*map(list, parts)])] == expected
