"""A checkpoint's tokenizer, under whichever version of the tokenizers library is installed."""

import json

import checkpoints
import pytest

import glassfold as gf
from glassfold.data.schema.pieces import PretrainedTokenizer
from glassfold.formats.pretrained.checkpoint import Checkpoint
from glassfold.formats.pretrained.inputs import read_tokenizer

WORDS = checkpoints.WORDS.split()


def pieces_of(folder, longest=16):
    return PretrainedTokenizer(read_tokenizer(Checkpoint.at(folder)), longest)


def spelt(pieces, text, vocabulary=WORDS):
    ((tokens,), _) = pieces.encode([text])
    return " ".join(vocabulary[token] for token in tokens)


def test_word_pieces_come_from_a_bare_vocabulary(tmp_path):
    pieces, text = pieces_of(checkpoints.bert(tmp_path)), "Unhürried films isn't[MASK]"
    assert spelt(pieces, text) == "[CLS] un ##hurr ##ied film ##s [UNK] ' t [MASK] [SEP]"
    assert spelt(pieces, "") == "[CLS] [SEP]"
    words, owners = pieces.words("Unhürried  films.")
    assert (words, owners.tolist()) == (["Unhürried", "films", "."], [-1, 0, 0, 0, 1, 1, 2, -1])


def test_byte_pairs_come_from_a_vocabulary_and_merges(tmp_path):
    folder = checkpoints.roberta(tmp_path)
    vocabulary = list(json.loads((folder / "vocab.json").read_text()))
    assert spelt(pieces_of(folder), "good good..", vocabulary) == "<s> go od Ġgo od .. </s>"
    words, owners = pieces_of(folder).words("good good..")
    assert (words, owners.tolist()) == (["good", "good", ".."], [-1, 0, 0, 1, 1, 2, -1])
    checkpoints.change(folder, "tokenizer_config.json", add_prefix_space=True)
    assert spelt(pieces_of(folder), "good", vocabulary) == "<s> Ġgo od </s>"


def test_a_long_text_keeps_its_marks_and_its_first_words(tmp_path):
    pieces = pieces_of(checkpoints.bert(tmp_path), longest=5)
    assert spelt(pieces, "the unhurried film") == "[CLS] the un ##hurr [SEP]"
    assert pieces.encode(["the unhurried", "the good film"])[1] == [True, False]
    words, owners = pieces.words("the unhurried film")
    assert (words, owners.tolist()) == (["the", "unhurried"], [-1, 0, 1, 1, -1])


def test_a_huge_text_of_few_tokens_is_read_to_its_end(tmp_path):
    pieces = pieces_of(checkpoints.bert(tmp_path))
    assert spelt(pieces, f"good {'x' * 10_000} bad") == "[CLS] good [UNK] bad [SEP]"
    assert pieces.words(f"good {'x' * 10_000} bad")[0][-1] == "bad"


def test_only_the_start_of_a_huge_text_is_searched_for_words(tmp_path):
    found = pieces_of(checkpoints.bert(tmp_path), longest=5).whole_words("the film " * 10_000, 3)
    assert found.words == ["the", "film", "the"] and len(found.text) <= 1000


@pytest.mark.parametrize(
    "settings",
    [
        {"added_tokens_decoder": {"18": {"content": "<new>", "special": False}}},
        {"additional_special_tokens": ["<new>"]},
    ],
)
def test_a_token_that_only_the_settings_add_is_kept_whole(tmp_path, settings):
    folder = checkpoints.change(checkpoints.bert(tmp_path), "tokenizer_config.json", **settings)
    assert spelt(pieces_of(folder), "the <new>", [*WORDS, "<new>"]) == "[CLS] the <new> [SEP]"


def test_the_class_decides_whether_its_settings_overrule_the_file(tmp_path):
    folder = checkpoints.bert(tmp_path)
    checkpoints.change(folder, "tokenizer_config.json", do_lower_case=False)
    (folder / "tokenizer.json").write_text(pieces_of(folder).described)
    checkpoints.change(folder, "tokenizer_config.json", do_lower_case=True)
    assert spelt(pieces_of(folder), "Good") == "[CLS] good [SEP]"
    checkpoints.change(folder, "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    assert spelt(pieces_of(folder), "Good") == "[CLS] [UNK] [SEP]"


def test_the_stored_tokenizer_is_in_the_format_that_every_version_reads(tmp_path):
    assert json.loads(pieces_of(checkpoints.bert(tmp_path)).described)["version"] == "1.0"


def test_a_tokenizer_that_the_library_refuses_gives_its_reason():
    with pytest.raises(gf.GlassfoldError, match="cannot use this model's tokenizer"):
        PretrainedTokenizer('{"version": "1.0", "model": {"type": "Other"}}', 9).encode(["a"])


def test_a_pair_is_set_among_the_special_tokens_of_its_family(tmp_path):
    template = pieces_of(checkpoints.bert(tmp_path / "bert")).pair_template
    assert template.fill([7], [8, 6]).tolist() == [2, 7, 3, 8, 6, 3]
    assert template.fill_types([7], [8, 6]).tolist() == [0, 0, 0, 1, 1, 1]
    template = pieces_of(checkpoints.roberta(tmp_path / "roberta")).pair_template
    assert template.fill([7], [8, 6]).tolist() == [0, 7, 2, 2, 8, 6, 2]


def test_the_tokenizers_own_words_have_their_places_in_the_text(tmp_path):
    found = pieces_of(checkpoints.bert(tmp_path / "bert")).own_words(" Films  isn't 😀😀 😀")
    assert found.spans == [[1, 6], [8, 11], [11, 12], [12, 13], [14, 16], [17, 18]]
    assert found.owners.tolist() == [0, 0, 1, 2, 3, 4, 5]
    found = pieces_of(checkpoints.roberta(tmp_path / "roberta")).own_words("good\nbad.. go")
    assert found.words == ["good", "bad", "..", "go"]
    assert found.owners.tolist() == [0, 0, -1, 1, 1, 2, 3]
