"""Scripts that have no spaces between their words."""

import numpy as np
import pandas as pd
import pytest

import glassfold as gf
from glassfold.data.schema.languages import pieces
from glassfold.data.schema.words import Vocabulary, split_words
from glassfold.tasks.records import from_json, to_json
from glassfold.tasks.text.task import TextTask

THAI = "อาหาร ร้าน วันนี้ เรา กิน ที่ นี่ มาก บริการ ราคา เพื่อน เมื่อวาน กาแฟ ข้าว โรงแรม ห้อง".split()  # noqa: SIM905


def test_one_thai_word_decides_the_label():
    random = np.random.default_rng(0)
    labels = random.integers(2, size=500)
    words = ([*random.choice(THAI, 5), ["แย่", "อร่อย"][label]] for label in labels)
    texts = ["".join(random.permutation(each)) for each in words]
    model = gf.train(pd.DataFrame({"text": texts, "y": labels}), "y", text="text")
    assert model.evaluation.metrics["accuracy"] > 0.9


@pytest.mark.parametrize(
    ("text", "clusters"),
    [
        ("เพื่อนกิน", ["เพื่", "อ", "น", "กิ", "น"]),
        ("ສະບາຍດີ", ["ສະ", "ບາ", "ຍ", "ດີ"]),
        ("ខ្មែរ", ["ខ្មែ", "រ"]),
        ("မြန်မာ", ["မြ", "န်", "မာ"]),
        ("𠮷野家", ["𠮷", "野", "家"]),
    ],
)
def test_a_letter_keeps_its_vowels_and_marks(text, clusters):
    assert split_words(f"Ok {text}!") == ["ok", *clusters, "!"]
    assert "".join(tokens := pieces(f"Ok {text} ok", "word")) == f" Ok {text} ok"
    assert [token.strip() for token in tokens] == ["Ok", *clusters, "ok"]


def test_a_model_that_was_saved_earlier_splits_as_it_did():
    saved = to_json(TextTask(None, "text", Vocabulary(()), True, by_cluster=True))
    del saved["by_cluster"]
    assert from_json(saved)._words("เพื่อนกิน ข้าว") == ["เพื่อนกิน", "ข้าว"]
