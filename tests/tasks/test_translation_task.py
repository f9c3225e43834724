"""The translation task."""

import csv

import numpy as np
import pytest
import sacrebleu
from samples import notes, told, trained

import glassfold as gf
from glassfold.data.readers.pairs import read_pairs, read_sources
from glassfold.data.schema.languages import pieces, split_pairs

NUMBERS = {"a": "eins", "b": "zwei", "c": "drei", "d": "vier"}


def pairs(count, seed):
    """Letters, and their names backward."""
    random = np.random.default_rng(seed)
    words = ["".join(random.choice(list(NUMBERS), random.integers(3, 7))) for _ in range(count)]
    return [(word, " ".join(NUMBERS[letter] for letter in word[::-1])) for word in words]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("translation") / "m.gf"
    net = gf.bahdanau(32, embedding=16)
    trained(pairs(1500, 0), task="translation", source_tokens="char", net=net, epochs=25).save(path)
    return gf.Model.load(path)


def test_it_learns_what_the_baselines_cannot(model):
    result = model.evaluation
    assert result.metrics["sequence_error"] < 0.05 and result.metrics["bleu"] > 0.95
    assert result.baselines["linear"]["sequence_error"] > 0.8
    assert result.baselines["copy"] == {"token_error": 1, "sequence_error": 1, "bleu": 0}
    assert model.predict(["abcd", "dda\tignored"]) == ["vier drei zwei eins", "eins vier vier"]


def test_the_metrics_are_edit_distance_and_sacrebleu(model):
    given = [
        ("abcd", "vier drei zwei eins"),
        ("abcd", "vier zwei eins"),
        ("ccda", "eins vier drei zwei zwei"),
    ]
    guesses = list(model.predict(given))
    assert guesses[2] == "eins vier drei drei"
    bleu = sacrebleu.corpus_bleu(guesses, [[target for _, target in given]]).score / 100
    assert model.evaluate(given).metrics == pytest.approx(
        {"token_error": 3 / 12, "sequence_error": 2 / 3, "bleu": bleu}
    )


def test_the_n_best_and_the_alignment(model):
    predictions = model.predict(["abcd"], best=3, alignment=True)
    result = predictions.to_dict()
    chances = [option["probability"] for option in result["best"][0]]
    assert (
        len(chances) == 3 and chances == sorted(chances, reverse=True) and 0.9 < sum(chances) <= 1
    )
    assert result["best"][0][0]["text"] == predictions[0] and result["optimal"] == [True]
    (aligned,) = result["alignments"]
    assert (aligned["source"], aligned["target"]) == ([*"abcd"], predictions[0].split())
    np.testing.assert_allclose(np.sum(aligned["weights"], axis=1), np.ones(4), atol=1e-3)
    assert {"prediction 3", "probability 3", "alignment"} < set(predictions.to_frame())


def test_empty_unknown_and_very_long_sources_get_a_result_and_a_note(model, tmp_path):
    (tmp_path / "sources.txt").write_text("abc\n\naxb\n" + "abcd" * 15 + "\n")
    with notes() as said:
        found = model.predict(tmp_path / "sources.txt", alignment=True)
    assert found[:2] == ["drei zwei eins", ""] and len(found) == 4 and all(found[2:])
    assert told(said, "empty source", "line 2") and told(said, "not known", "line 3")
    assert told(said, "longer than any in training", "line 4")


def test_a_line_with_no_tab_is_refused_by_its_number(model):
    with pytest.raises(gf.GlassfoldError, match=r"Line 3 .* no tab"):
        model.evaluate(["abc\tdrei zwei eins", "", "abc drei"])


def test_a_source_is_never_on_both_sides():
    lines = [(f"{hello} {n}", "x") for n in range(40) for hello in ["Hi", "hi", "HI "]]
    parts = split_pairs(lines, None, None, "word", 0)
    sides = [{pair.source.split()[1] for pair in part} for part in parts]
    assert all(sides) and sum(map(len, sides)) == 40
    with notes() as said:
        train, validation, test = split_pairs(lines, None, [("hI 7", "x")], "word", 0)
    assert len(test) == 1 and len(train + validation) == 117
    assert told(said, "3 pairs", "also in the validation or test file")


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_pairs_may_be_saved_by_a_spreadsheet(tmp_path, delimiter):
    typed = [("Go, Tom.", 'Sag "ja"; geh.'), ("a\tb", "c\nd"), ("Hi.", "Hallo.")]
    typed[1] = typed[1] if delimiter == "\t" else ("a b", "c\nd")
    with (tmp_path / "pairs.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(typed)
    with notes():
        read, sources = read_pairs(file.name)[0], read_sources(file.name)[0]
    assert [pair[:2] for pair in read] == [typed[0], ("a b", "c d"), typed[2]]
    assert sources == ["Go, Tom.", "a b", "Hi."]


def test_a_comma_in_a_file_of_sources_is_text(tmp_path):
    (tmp_path / "sources.txt").write_text("Go, Tom.\nHi, Tom.\n")
    assert read_sources(tmp_path / "sources.txt")[0] == ["Go, Tom.", "Hi, Tom."]


def test_a_whole_book_on_one_line_is_refused():
    with pytest.raises(gf.GlassfoldError, match=r"begins 'so so .* over 1,000 tokens"):
        gf.train([*pairs(50, 0), ("so " * 200_000, "so")], task="translation")


def test_tatoeba_reads_as_it_is_and_its_tokens_join_up_again(shared):
    read, _ = read_pairs(shared / "data" / "tatoeba" / "deu.txt.gz")
    assert len(read) == 169_197 and any('"' in pair.target for pair in read)
    assert all("".join(pieces(pair.target, "word"))[1:] == pair.target for pair in read[::10])
