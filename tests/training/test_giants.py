"""One very long example does not make every batch as long as itself."""

import numpy as np
import pytest
from terms import assert_close

import glassfold as gf
from glassfold.core.batches.packing import pack
from glassfold.core.batches.padding import chunks
from glassfold.training import steps

RANDOM = np.random.default_rng(0)
TEXTS = [RANDOM.integers(5, size=200_000 if row == 7 else 10) for row in range(300)]
TOTAL = sum(map(len, TEXTS))
NET = (gf.map(gf.embedding(2)) >> gf.reduce("mean")).init(gf.Seq(gf.Token(5)))


def test_padding_follows_the_total_of_words_when_running():
    batches = list(chunks(pack(NET.dom, TEXTS, np.dtype("float32")), len(TEXTS), 256))
    assert sum(x.values.size for _, _, x in batches) < 2 * TOTAL
    assert_close(NET.batch(TEXTS)[6:9], np.stack([NET(text) for text in TEXTS[6:9]]), 1e-3)


@pytest.mark.parametrize(("short", "lengths"), [(256, {64}), (2048, {8, 64})])
def test_a_shorter_length_is_compiled_only_if_it_saves_much_padding(short, lengths):
    texts = [RANDOM.integers(5, size=size) for size in [5] * short + [60] * 256]
    batches = chunks(pack(NET.dom, texts, np.dtype("float32")), len(texts), 256)
    assert {x.values.shape[1] for _, _, x in batches} == lengths


@pytest.mark.parametrize("shuffle", [True, False])
def test_padding_follows_the_total_of_words_in_training(monkeypatch, shuffle):
    taken, advance = [], steps.advance

    def watched(method, state, span):
        taken.append((span.reach, np.asarray(span.batches)[span.first : span.stop].ravel()))
        return advance(method, state, span)

    monkeypatch.setattr(steps, "advance", watched)
    gf.fit(NET, TEXTS, np.zeros(300, int), epochs=1, shuffle=shuffle)
    assert sum(reach * len(rows) for reach, rows in taken) < 2 * TOTAL
    assert sorted(row for _, rows in taken for row in rows if row >= 0) == list(range(300))
