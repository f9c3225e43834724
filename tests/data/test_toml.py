"""Files of TOML tables: as people save them, and with the mistakes that people make."""

import pytest

import glassfold as gf
from glassfold.data.readers.toml import read_entries

KEYS = ("text", "columns")
CLEAN = '# Reasons\n[[reason]]\ntext = "Año"\n\n[[reason]]\ncolumns = [\n"a",\n]\ntext = "b"\n'


def read(tmp_path, text, encoding="utf-8"):
    (path := tmp_path / "w.toml").write_bytes(text.encode(encoding))
    return read_entries(path, "reason", KEYS)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_is_saved(tmp_path, encoding, end):
    first, second = read(tmp_path, CLEAN.replace("\n", end).rstrip(), encoding)
    assert (first.values, second.values) == ({"text": "Año"}, {"columns": ["a"], "text": "b"})
    assert second.place.endswith("line 5") and second.place_of_key["text"].endswith("line 9")


@pytest.mark.parametrize("saved", ["utf-8", "cp1251"])
def test_the_encoding_of_the_data_does_not_garble_a_file_in_utf8(tmp_path, saved):
    with gf.reading(encoding="cp1251"):
        (entry,) = read(tmp_path, '[[reason]]\ntext = "Доход"', saved)
    assert entry.values == {"text": "Доход"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[[reason]]\n\ntxet = "a"', "line 3: There is no reason key 'txet'. Did you mean 'text'"),
        (CLEAN + '[[reasons]]\ntext = "c"', r"line 10: 'reasons' is not part.*\[\[reason\]\]"),
        ('\ntext = "a"\n[[reason]]', "line 2: 'text' is not part"),
        ("[[reason]]\ntext = “a”", "line 2 .*straight quotes"),
        ('[[reason]]\ntext = "It\u2019s" late', "line 2 .*Write key"),
        ('[[reason]]\ntext\xa0= "a"', "line 2 .*no-break space"),
        ('[reason]\ntext = "a"\n[reason]', "line 3 .*double brackets"),
        ('[[reason]]\ntext = "a"\ntext = "b"', "line 3 .*given twice"),
        ('[[reason]]\ncolumns = ["a" "b"]', "line 2 .*comma"),
        ('[[reason]]\ntext = "C:\\data"', "line 2 .*backslash"),
        ("[[reason]]\ntext = 0,5", "line 2 .*decimal point"),
        ("[[reason]]\ntext = late", "line 2 .*Write key"),
        ("[[reason]]\ntext = " + "9" * 5000, "too many digits"),
        ("[[reason]]\ntext = " + "[" * 5000, "too deeply"),
        (f"```toml\n{CLEAN}```", "line 1 .*backticks"),
        ("# nothing yet", "has no reason"),
        ("reason = 3", "has no reason"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_is_named_with_its_line(tmp_path, text, message):
    with pytest.raises(gf.GlassfoldError, match=message):
        read(tmp_path, text)


def test_a_list_of_dictionaries_is_blamed_by_position():
    with pytest.raises(gf.GlassfoldError, match=r"Reason 2: .*Did you mean 'columns'"):
        read_entries([{"text": "a"}, {"column": "a"}], "reason", KEYS)
    with pytest.raises(gf.GlassfoldError, match="list of dictionaries"):
        read_entries(["text"], "reason", KEYS)
