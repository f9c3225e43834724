"""No option and no column is dropped without a word."""

import numpy as np
import pandas as pd
import pytest
from samples import customers, notes, told

import glassfold as gf
from glassfold.cli import app, main
from glassfold.tasks.options import Options
from glassfold.tasks.rows import split_table


def refusal(line, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    return capsys.readouterr().err


def test_every_option_of_one_value_is_refused_twice(capsys):
    tried = 0
    for name, command in app.commands.items():
        for option in command.params:
            if option.opts[0].startswith("--") and not (option.multiple or option.is_flag):
                flag, tried = option.opts[0], tried + 1
                assert f"{flag} was given 2 times" in refusal(f"{name} {flag} 1 {flag}=2", capsys)
    assert tried > 100


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("verify a.onnx p.vnnlib --timeout 1 --timeout 2", "--timeout was given 2 times"),
        ("predict m.gf rows.csv --header --no-header", "--header or --no-header was given 2"),
        ("predict absent.gf rows.csv --json --json", "no file"),
        ("train absent.csv --target y --ignore a --ignore b --out m.gf", "no file"),
    ],
)
def test_what_may_be_repeated(line, message, capsys):
    assert message in refusal(line, capsys)


@pytest.mark.parametrize("name", ["target", "time", "weight", "split_by", "positive"])
@pytest.mark.parametrize("several", [list, tuple, set, np.array, pd.Index])
def test_train_refuses_several_values_where_it_takes_one(name, several):
    with pytest.raises(gf.GlassfoldError, match=f"{name} takes one"):
        gf.train(customers(30), **{"target": "churn", name: several(["churn", "member"])})


def test_only_a_pretrained_network_reads_two_texts():
    with pytest.raises(gf.GlassfoldError, match="Only a pretrained network reads two columns"):
        gf.train(customers(30), "churn", text=["churn", "member"])


def test_the_columns_that_a_text_model_leaves_out_are_named():
    rows = customers(30)
    with notes() as said:
        split_table(rows, Options(rows, "churn", text="Code"))
    assert told(said, "only the column 'code'", *map(repr, rows.columns.drop(["code", "churn"])))
    with notes() as said:
        split_table(rows[["code", "churn"]], Options(rows, "churn", text="code"))
    assert not said
