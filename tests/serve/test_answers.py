"""What a worker answers, with no server: for every task, in each protocol, and to bad requests."""

import base64
import contextlib
import functools
import gzip
import io
import json

import numpy as np
import pytest
from PIL import Image
from samples import notes
from serving import STORED, rows_of

import glassfold as gf
from glassfold.cli import main
from glassfold.model.bare import bare_model
from glassfold.serve import limits
from glassfold.serve.answers import Answers
from glassfold.serve.log import DecisionLog
from glassfold.serve.messages import INFER, Settings
from glassfold.serve.worker import describe

SETTINGS = Settings("m", "abc", is_logged=True)
ROW = {"spend": 103.77, "colour": "blue", "age": 55}


@functools.cache
def served(name="table-limits", **settings):
    return Answers(gf.Model.load(STORED / f"{name}.gf"), SETTINGS._replace(**settings))


def ask(answers, body, route="/predict"):
    reply = answers.reply(route, body if isinstance(body, bytes) else json.dumps(body).encode())
    return reply.status, json.loads(reply.body)


def predicted(answers, data, **options):
    with notes():
        return json.loads(json.dumps(answers.model.predict(data, **options).to_dict()))


def assert_answers_as(answers, request, expected):
    status, answer = ask(answers, request)
    assert status == 200, answer
    answer.pop("notes", None)
    assert answer == expected | {"checksum": "abc"}


@pytest.mark.parametrize(
    "name, options",
    [
        ("table-agreement", {"reasons": 2}),
        ("table-regression", {"coverage": 0.5}),
        ("table-threshold", {}),
        ("table-columns", {"strict": True}),
        ("forecast-known", {}),
        ("text-regression", {}),
    ],
)
def test_rows_get_what_predict_gives_for_their_file(name, options):
    expected = predicted(served(name), STORED / f"{name}.csv", **options)
    assert_answers_as(served(name), {"rows": rows_of(name), **options}, expected)
    documented = describe(served(name)).openapi["paths"]["/predict"]["post"]["responses"]["200"]
    keys = documented["content"]["application/json"]["schema"]["properties"]
    assert set(expected) - {"ids"} <= set(keys)


def test_a_forecast_takes_its_future_inline():
    answers, rows = served("forecast-known"), rows_of("forecast-known")
    expected = predicted(answers, STORED / "forecast-known.csv")
    assert_answers_as(answers, {"rows": rows[:-2], "future": rows[-2:]}, expected)


@pytest.mark.parametrize(
    "name, key, options",
    [("tree-lstm", "tree", {}), ("translation-word-char", "source", {"best": 2})],
)
def test_lines_are_sent_alone_or_under_their_name(name, key, options):
    lines = (STORED / f"{name}.txt").read_text("utf-8").splitlines()[:2]
    first, second = (line.partition("\t")[0] for line in lines)
    expected = predicted(served(name), [first, second], **options)
    rows = [first.replace(" ", "\n"), {key: second.replace(" ", "\t"), "other": 1}]
    assert_answers_as(served(name), {"rows": rows, **options}, expected)


def test_a_blank_tree_is_refused_and_not_skipped():
    status, answer = ask(served("tree-lstm"), {"rows": [" ", "(_ a)"]})
    assert (status, answer["error"][:14]) == (422, "Row 1 is blank")


def test_a_picture_is_sent_in_base_64_or_as_pixels():
    answers, file = served("image-radius"), STORED / "image-radius.png"
    expected = predicted(answers, [file])
    del expected["files"]
    encoded, pixels = base64.b64encode(file.read_bytes()).decode(), np.array(Image.open(file))
    for row in (
        encoded,
        f"data:image/png;base64,{encoded}",
        pixels.tolist(),
        (pixels / 255).tolist(),
    ):
        assert_answers_as(answers, {"rows": [row]}, expected)
    for row in [[-1]], [[0.5, 2]], [[1], [1, 2]], [["a"]], encoded[:80], "":
        assert ask(answers, {"rows": [row]})[0] == 422
    Image.new("1", (6000, 6000)).save(huge := io.BytesIO(), "PNG")
    assert ask(answers, {"rows": [base64.b64encode(huge.getvalue()).decode()] * 2})[0] == 413


def test_a_bare_network_takes_lists_of_numbers():
    net = gf.dense(2, "tanh").init(gf.Array(3))
    answers, xs = Answers(bare_model(net), SETTINGS), [[1, 2, 3], [0.5, 0, -1]]
    found = ask(answers, {"rows": xs})[1]["predictions"]
    np.testing.assert_allclose(found, net.batch(np.array(xs)), atol=1e-6)
    tensor = {"name": "x", "shape": [2, 3], "datatype": "FP32", "data": xs}
    output = ask(answers, {"inputs": [tensor]}, INFER)[1]["outputs"][0]
    assert (output["shape"], output["data"]) == ([2, 2], [*found[0], *found[1]])
    assert "(1, 2)" in ask(answers, {"rows": [[1, 2]]})[1]["error"]


def test_no_text_of_a_request_is_taken_as_a_path(tmp_path):
    (wording := tmp_path / "w.toml").write_text('[[reason]]\ncolumns = ["age"]\ntext = "Old"\n')
    table, series = str(STORED / "table-limits.csv"), str(STORED / "forecast-known.csv")
    for name, request in [
        ("table-limits", {"rows": table}),
        ("table-limits", {"rows": [table]}),
        ("table-limits", {"rows": [ROW], "reasons": 1, "wording": str(wording)}),
        ("forecast-known", {"rows": rows_of("forecast-known")[:-2], "future": series}),
        ("image-radius", {"rows": [str(STORED / "image-radius.png")]}),
        ("image-radius", {"rows": [{"picture": str(STORED / "image-radius.png")}]}),
        ("tree-lstm", {"rows": [str(STORED / "tree-lstm.txt")]}),
    ]:
        assert ask(served(name), request)[0] == 422, request
    text = str(STORED / "text-regression.csv")
    assert len(ask(served("text-regression"), {"rows": [text]})[1]["predictions"]) == 1


def test_wording_is_inline_and_odd_cells_get_flags_and_notes():
    wording = [{"columns": ["age", "spend", "colour"], "text": "All of it", "code": "A"}]
    wording = [wording[0] | {"decision": decision} for decision in ("left", "stayed")]
    request = {"id": "r1", "rows": [ROW | {"colour": "pink"}], "reasons": 1, "wording": wording}
    _, answer = ask(served(), request)
    assert answer["id"] == "r1" and answer["reasons"][0][0]["code"] == "A"
    assert answer["flags"] == [["colour"]]
    assert "of the request" in answer["notes"][0] and "'pink'" in answer["notes"][0]


def test_a_strict_service_cannot_be_talked_out_of_it():
    strict, rows = served(strict=True), [ROW, ROW | {"colour": "pink"}]
    assert ask(strict, {"rows": rows, "strict": False})[1]["predictions"] == ["left", None]
    assert ask(strict, {"rows": rows[1:]}, "/what-if")[1]["predictions"] == [None]
    status, answer = ask(strict, {"rows": rows, "row": 2}, "/counterfactual")
    assert status == 422 and "colour" in answer["error"]


@pytest.mark.parametrize(
    "body, status, words",
    [
        (b"", 400, "not JSON"),
        (b'{"rows": [', 400, "line 1, column 11"),
        (b"[]", 400, "JSON object"),
        (b'{"rows": [{"colour": "\xe9"}]}', 400, "UTF-8"),
        (b'{"rows": [{"age": NaN}]}', 400, "null"),
        (b'{"rows": [{"age": -Infinity}]}', 400, "Infinity"),
        (b'{"rows": [{"age": 1e999}]}', 400, "too large"),
        (b'{"rows": [{"age": ' + b"9" * 5000 + b"}]}", 400, "too large"),
        (b'{"rows": [{"age": 1, "age": 2}]}', 400, "'age' twice"),
        (b'{"rows": [{"colour": "\\ud800"}]}', 400, "surrogate"),
        (b'{"rows": ' + b"[" * 100_000, 400, "nested"),
        ({}, 422, "rows"),
        (ROW, 422, '"rows"'),
        ({"rows": []}, 422, "at least 1"),
        ({"rows": [{}]}, 422, "request"),
        ({"rows": [{"age": 1}]}, 422, "'spend', 'colour'"),
        ({"rows": [ROW | {"age": [1]}]}, 422, "rows[0]['age']"),
        ({"rows": [ROW | {"spend": 1e300}]}, 422, "too large"),
        ({"rows": [ROW | {"spend": 10**200}]}, 422, "too large"),
        ({"rows": [ROW], "reason": 1}, 422, "Did you mean 'reasons'"),
        ({"rows": [ROW], "reasons": 0}, 422, "reasons"),
        ({"rows": [ROW], "reasons": True}, 422, "reasons"),
        ({"rows": [ROW], "strict": "no"}, 422, "strict"),
        ({"rows": [ROW], "best": 2}, 422, "translation"),
        ({"rows": [ROW], "coverage": 0.5}, 422, "predicts classes"),
        ({"rows": [{}] * (limits.ROWS + 1)}, 413, "100,000 rows"),
        ({"rows": [{str(n): 1} for n in range(2000)]}, 413, "cells"),
        ({"rows": [ROW | {"a" * 500_000: 1}]}, 413, "column names"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_told_its_fault(body, status, words):
    reply = served().reply(
        "/predict", body if isinstance(body, bytes) else json.dumps(body).encode()
    )
    assert reply.status == status and not reply.log_line
    assert words in json.loads(reply.body)["error"]


def test_a_byte_order_mark_a_null_option_and_any_character_are_fine():
    request = {"rows": [ROW | {"note": "😀"}], "reasons": None}
    assert ask(served(), json.dumps(request).encode("utf-8-sig")) == ask(served(), {"rows": [ROW]})


def test_a_counterfactual_gets_the_other_decision_within_the_time_limit():
    request = {"rows": [ROW], "fixed": ["age"], "timeout": 2}
    status, found = ask(served(), request, "/counterfactual")
    assert status == 200 and found["checksum"] == "abc" and found["counterfactual"]["age"] == 55
    assert served().model.predict([ROW, found["counterfactual"]]) == ["left", "stayed"]
    for change in {"timeout": 31}, {"timeout": 20, "count": 2}, {"rows": [ROW] * 2}, {"row": 2}:
        assert ask(served(), request | change, "/counterfactual")[0] == 422


def test_a_forecast_has_counterfactuals_but_a_text_model_does_not():
    request = {"rows": rows_of("forecast-known"), "row": 11, "to": [20, None], "timeout": 1}
    status, found = ask(served("forecast-known"), request, "/counterfactual")
    assert status == 200 and found["prediction"] >= 20 > found["original_prediction"]
    assert set(served("text-regression").routes) == {"/predict", INFER}


def test_a_row_is_inside_the_domain_where_proofs_cover_it_though_it_may_be_flagged():
    def standing(**cells):
        answer = ask(served(), {"rows": [ROW | cells]}, "/what-if")[1]
        return answer["flags"][0], answer["outside_domain"], answer["claims"]

    assert standing(age=None)[:2] == (["age"], [])  # training had blanks there
    assert standing(age=40.5, colour="pink", spend=None)[1] == ["spend", "colour", "age"]
    young = {"name": "The young stay", "where": ["age<30"]}
    assert standing(age=29)[2] == [young | {"covers_row": True}]
    for cells in {"age": 30}, {"age": None}, {"age": 29, "spend": 1e6}:
        assert standing(**cells)[2] == [young | {"covers_row": False}]


def test_an_order_that_was_trained_in_is_among_the_claims():
    _, answer = ask(served("table-forest"), {"rows": rows_of("table-forest")[:1]}, "/what-if")
    (claim,) = answer["claims"]
    assert claim["name"] == "The predicted spend never falls as age rises" and claim["covers_row"]


def tensors(rows):
    return [
        {"name": name, "shape": [len(rows)], "datatype": kind, "data": [row[name] for row in rows]}
        for name, kind in [("spend", "FP64"), ("colour", "BYTES"), ("age", "FP32")]
    ]


def test_the_inference_protocol_gives_the_same_answer_as_tensors():
    rows = rows_of("table-limits")
    expected = predicted(served(), rows, reasons=1)
    request = {"id": "42", "inputs": tensors(rows), "parameters": {"reasons": 1}}
    status, response = ask(served(), request, INFER)
    assert status == 200 and (response["model_name"], response["id"]) == ("m", "42")
    outputs = {output["name"]: output for output in response["outputs"]}
    assert outputs["predictions"]["data"] == expected["predictions"]
    assert outputs["probabilities"]["data"] == np.ravel(expected["probabilities"]).tolist()
    assert [*map(json.loads, outputs["reasons"]["data"])] == expected["reasons"]
    for promised in served().metadata["outputs"]:
        given = outputs[promised["name"]]
        assert (given["datatype"], given["shape"][1:]) == (
            promised["datatype"],
            promised["shape"][1:],
        )
        assert len(given["data"]) == np.prod(given["shape"])

    cells = [[str(row[name]) for name in ROW] for row in rows]
    matrix = {"name": "input-0", "shape": [len(rows), 3], "datatype": "BYTES", "data": cells}
    _, response = ask(served(), {"inputs": [matrix], "outputs": [{"name": "probabilities"}]}, INFER)
    assert response["outputs"] == [outputs["probabilities"]]


def test_undecided_rows_keep_their_tensors_types_and_shapes():
    _, response = ask(served(strict=True), {"inputs": tensors([ROW | {"age": 999}])}, INFER)
    outputs = {o["name"]: (o["datatype"], o["shape"], o["data"]) for o in response["outputs"]}
    assert outputs["predictions"] == ("BYTES", [1], [None])
    assert outputs["probabilities"] == ("FP64", [1, 2], [None, None])


@pytest.mark.parametrize(
    "change, words",
    [
        ({"shape": [2]}, "1 value, but its shape is [2]"),
        ({"shape": [-1]}, "sizes above 0"),
        ({"shape": [2], "data": [1, 2]}, "all of one length"),
        ({"datatype": "FLOAT"}, "FP64"),
        ({"datatype": "INT32"}, "not INT32"),
        ({"data": [{"a": 1}]}, "not FP64"),
        ({"name": "age"}, "same name"),
        ({"name": "cost"}, "'spend'"),
    ],
)
def test_a_bad_tensor_is_told_its_fault(change, words):
    first, *rest = tensors([ROW])
    status, answer = ask(served(), {"inputs": [first | change, *rest]}, INFER)
    assert status == 422 and words in answer["error"]


@pytest.mark.parametrize("name", ["table-columns", "table-classes", "image-radius"])
def test_each_example_in_the_openapi_document_is_answered(name):
    for path, methods in describe(served(name, timeout=0.1)).openapi["paths"].items():
        if "post" in methods:
            example = methods["post"]["requestBody"]["content"]["application/json"]["example"]
            route = INFER if path.endswith("/infer") else path
            assert ask(served(name, timeout=0.1), example, route)[0] == 200, path


@pytest.fixture
def log(tmp_path):
    """A log of each stored row, of a strict service's decision, and of a request in tensors."""
    kept, rows = DecisionLog(tmp_path / "log.jsonl"), rows_of("table-limits")
    for answers, route, request in [
        (served(), "/predict", {"rows": rows, "reasons": 2, "id": "all"}),
        (served(strict=True), "/predict", {"rows": [ROW | {"age": 999}]}),
        (served(), INFER, {"inputs": tensors([ROW])}),
    ]:
        kept.append(answers.reply(route, json.dumps(request).encode()).log_line)
    return kept.path


def test_a_log_is_replayed_to_the_same_answers(log):
    log.with_suffix(".gz").write_bytes(gzip.compress(log.read_bytes()))
    for file in log, log.with_suffix(".gz"):
        result = served().model.replay(file)
        assert (result.same, result.requests, result.predictions) == (True, 3, 10)
    assert "Every answer is the same" in str(result)


def test_a_line_in_the_logs_first_version_is_still_replayed(tmp_path):
    (log := tmp_path / "first.jsonl").write_text(
        '{"log_version":1,"time":"2027-01-02T07:00:00.000000+00:00","route":"/predict",'
        '"request":{"rows":[{"spend":103.77,"colour":"blue","age":55}],"strict":true},'
        '"answer":{"predictions":["left"],"classes":["left","stayed"],'
        '"probabilities":[[0.53873795,0.46126202]],"flags":[[]],"checksum":"abc"}}\n'
    )
    result = served().model.replay(log, within=1e-5)
    assert (result.same, result.logged_checksums) == (True, {"abc": 1})


def test_a_replay_lists_the_decisions_that_another_model_changes(log, capsys):
    other, rows = served("table-agreement"), rows_of("table-limits")
    both = zip(served().model.predict(rows), other.model.predict(rows), strict=True)
    expected = [(row, was, now) for row, (was, now) in enumerate(both, 1) if was != now]
    with pytest.raises(SystemExit) as stopped:
        main(["replay", str(STORED / "table-agreement.gf"), str(log), "--json"])
    found = json.loads(capsys.readouterr().out)["differences"]
    changed = [d for d in found if d["key"] == "predictions" and d["id"] == "all"]
    assert stopped.value.code == 1 and expected
    assert [(d["row"], d["was"], d["now"]) for d in changed] == expected
    assert "probabilities" in str(other.model.replay(log))
    assert len(served("text-regression").model.replay(log).refused) == 3


def test_a_replay_finds_an_edited_number_unless_it_is_within_the_allowance(log):
    entries = [*map(json.loads, log.read_text().splitlines())]
    entries[0]["answer"]["probabilities"][3][0] += 1e-4
    log.write_text("\n".join(map(json.dumps, entries)))
    (found,) = served().model.replay(log).differences
    assert (found["line"], found["row"], found["key"]) == (1, 4, "probabilities")
    assert served().model.replay(log, within=1e-3).same


def test_a_torn_line_spoils_no_later_one_and_is_reported(log):
    first, *_ = lines = log.read_bytes().splitlines(keepends=True)
    log.write_bytes(b"".join(lines)[:-20])
    DecisionLog(log).append(first)
    result = served().model.replay(log)
    assert (result.same, result.requests, result.damaged) == (False, 3, [3])


def test_other_files_are_neither_added_to_nor_replayed(log):
    log.write_text('{"log_version":2}\n')
    with pytest.raises(gf.GlassfoldError, match="newer glassfold"):
        served().model.replay(log)
    log.write_text('{"my": "data"}\n')
    for use in DecisionLog, served().model.replay:
        with pytest.raises(gf.GlassfoldError, match="not a log"):
            use(log)
    assert log.read_text() == '{"my": "data"}\n'


def test_the_command_has_the_options_that_its_errors_advise(monkeypatch):
    started = []
    monkeypatch.setattr("glassfold.serve.service.Service.__init__", lambda *a: started.append(a[2]))
    monkeypatch.setattr("glassfold.serve.service.Service.wait", lambda _: None)
    options = ["--dates", "day-first", "--decimal", "comma"]
    with contextlib.suppress(SystemExit):
        main(["serve", str(STORED / "table-parts.gf"), *options])
    row, unsettled = rows_of("table-parts")[0], served("table-parts")
    request = {"rows": [row | {"joined": "01/02/2021", "spend": "1.200"}]}
    assert "--dates" in ask(unsettled, request)[1]["error"]
    expected = predicted(unsettled, [row | {"joined": "2021-02-01", "spend": 1200}])
    _, answer = ask(Answers(unsettled.model, *started), request)
    assert answer["probabilities"] == expected["probabilities"]


def test_an_empty_log_does_not_pass_for_one_whose_answers_are_the_same(tmp_path):
    (log := tmp_path / "empty.jsonl").touch()
    with pytest.raises(gf.GlassfoldError, match="no decision to replay"):
        served().model.replay(log)
