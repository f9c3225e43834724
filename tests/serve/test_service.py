"""The service over real sockets: its guards, its workers, its log, and how it starts and stops."""

import contextlib
import hashlib
import json
import os
import resource
import select
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from samples import notes
from serving import JSON, STORED, call, connect, rows_of

import glassfold as gf
from glassfold.serve import limits
from glassfold.serve.log import DecisionLog

FILE = STORED / "table-limits.gf"
ROWS = rows_of("table-limits")
ONE, MANY = {"rows": ROWS[:1]}, {"rows": ROWS * 100}
CHECKSUM = hashlib.sha256(FILE.read_bytes()).hexdigest()


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("service") / "log.jsonl"


@pytest.fixture(scope="module")
def url(log):
    model = gf.Model.load(FILE)
    with model.serve(port=0, log=log, timeout=3, allow_host="scores.test", wait=False) as service:
        yield service.url
    assert workers() == []


def workers():
    """This process's workers, in the order of their start: two for predictions, and then one
    for questions."""
    children = [child for child in psutil.Process().children() if child.status() != "zombie"]
    found = [child for child in children if "glassfold.serve.worker" in child.cmdline()]
    return sorted(found, key=lambda child: (child.create_time(), child.pid))


def has_input(worker):
    """Whether a request is in a worker's pipe."""
    pipe = os.open(f"/proc/{worker.pid}/fd/0", os.O_RDONLY | os.O_NONBLOCK)
    try:
        return bool(select.select([pipe], [], [], 0)[0])
    finally:
        os.close(pipe)


@contextlib.contextmanager
def raw(url):
    host, port = url.removeprefix("http://").split(":")
    with socket.create_connection((host, int(port)), timeout=30) as connection:
        yield connection


def head(length):
    return f"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode()


def test_it_listens_on_loopback_and_answers_as_predict_does(url):
    assert url.startswith("http://127.0.0.1:")
    for request in ONE, MANY:
        expected = gf.Model.load(FILE).predict(request["rows"]).to_dict()
        assert call(url, "/predict", request) == (200, expected | {"checksum": CHECKSUM})
    assert call(url, "/health") == (200, {"ready": True, "task": "table", "checksum": CHECKSUM})
    row = call(url, "/openapi.json")[1]["components"]["schemas"]["Row"]
    assert row["required"] == ["spend", "colour", "age"]
    assert (call(url, "/predict")[0], call(url, "/nothing")[0]) == (405, 404)


def test_the_inference_protocols_routes(url):
    assert call(url, "/v2/health/live") == (200, {"live": True})
    assert call(url, "/v2/health/ready")[0] == 200
    assert set(call(url, "/v2")[1]) == {"name", "version", "extensions"}
    cells = {"name": "x", "shape": [1, 3], "datatype": "BYTES", "data": ["103.77", "blue", "55"]}
    for model in "/v2/models/table-limits", f"/v2/models/table-limits/versions/{CHECKSUM}":
        assert call(url, f"{model}/ready") == (200, {"name": "table-limits", "ready": True})
        assert set(call(url, model)[1]) == {"name", "versions", "platform", "inputs", "outputs"}
        assert call(url, f"{model}/infer", {"inputs": [cells]})[1]["outputs"][0]["data"] == ["left"]
    for model in "/v2/models/other", "/v2/models/table-limits/versions/1":
        status, answer = call(url, f"{model}/infer", {"inputs": [cells]})
        assert status == 404 and "There is no model" in answer["error"]


@pytest.mark.parametrize(
    "headers, status",
    [
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "[::1]:1", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Host": "Scores.test"}, 200),
        ({"Origin": "https://scores.test", "Sec-Fetch-Site": "same-origin"}, 200),  # by a proxy
        ({"Content-Type": "Application/JSON; charset=utf-8"}, 200),
        ({"Origin": "https://other.test"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ({"Origin": "https://scores.test:2", "Sec-Fetch-Site": "same-site"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 403),
        ({"Host": "rebound.test:1", "Origin": "http://rebound.test:1"}, 403),
        ({"Host": "127.0.0.1.rebound.test"}, 403),
        ({"Content-Type": "text/plain"}, 415),
        ({"Content-Type": "application/x-www-form-urlencoded"}, 415),
        ({"Content-Encoding": "gzip"}, 415),
    ],
    ids=str,
)
def test_other_sites_pages_are_refused(url, headers, status):
    assert call(url, "/predict", ONE, JSON | headers)[0] == status


def test_another_site_may_link_to_the_service_but_not_read_or_frame_it(url):
    for use, status in ("document", 200), ("iframe", 403), ("script", 403), ("empty", 403):
        headers = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": use}
        assert call(url, "/openapi.json", None, headers)[0] == status


def test_an_oversized_body_is_refused_whether_it_is_declared_sent_or_chunked(url):
    for length in 10**12, f"{10**12:05000}":
        with raw(url) as connection:
            connection.sendall(head(length))
            assert connection.recv(12) == b"HTTP/1.1 413"
    body = b" " * (limits.BODY_BYTES + 1)
    for given in body, iter([body]):
        status, answer = call(url, "/predict", given, JSON | {"Connection": "close"})
        assert status == 413 and "16,777,216 bytes" in answer["error"]


def test_endless_headers_are_refused_and_an_offer_of_http_2_is_passed_over(url):
    with raw(url) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nCookie: " + b"a" * limits.HEADER_BYTES)
        assert connection.recv(12) == b"HTTP/1.1 400"
    as_java_does = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c"}
    assert call(url, "/predict", ONE, JSON | as_java_does)[0] == 200


def test_a_slow_client_is_cut_off_and_holds_up_no_other(url, monkeypatch):
    monkeypatch.setattr(limits, "PAUSE_SECONDS", 0.3)
    monkeypatch.setattr(limits, "HEADER_SECONDS", 1)
    with raw(url) as in_body, raw(url) as in_head:
        in_body.sendall(head(100) + b"{")
        in_head.sendall(b"POST /predict HTTP/1.1\r\nHost: loc")
        assert call(url, "/predict", ONE)[0] == 200
        assert (in_body.recv(12), in_head.recv(12)) == (b"HTTP/1.1 408", b"")


def test_each_decision_is_in_a_private_log_before_it_is_sent_and_can_be_replayed(url, log):
    def decide(number):
        _, answer = call(url, "/predict", {"id": str(number), **[ONE, MANY][number % 2]})
        assert f'"id":"{number}"' in log.read_text()
        return answer

    log.rename(log.with_name("earlier.jsonl"))
    with ThreadPoolExecutor(8) as threads:
        answers = list(threads.map(decide, range(16)))
    assert call(url, "/predict", {"rows": []})[0] == 422
    logged = [json.loads(line)["answer"] for line in log.read_text().splitlines()]
    assert sorted(logged, key=lambda answer: int(answer["id"])) == answers
    assert log.stat().st_mode & 0o777 == 0o600
    replayed = gf.Model.load(FILE).replay(log)
    assert replayed.same and replayed.logged_checksums == {CHECKSUM: 16}


def test_no_decision_is_given_while_the_log_cannot_be_written(url, log):
    log.unlink()
    log.mkdir()
    status, answer = call(url, "/predict", ONE)
    assert (status, list(answer), call(url, "/health")[0]) == (503, ["error"], 503)
    log.rmdir()
    assert (call(url, "/predict", ONE)[0], call(url, "/health")[0]) == (200, 200)


def test_a_line_that_does_not_fit_on_the_disk_leaves_no_part_of_itself(tmp_path):
    kept, before = DecisionLog(tmp_path / "log.jsonl"), resource.getrlimit(resource.RLIMIT_FSIZE)
    kept.append(b"first\n")
    resource.setrlimit(resource.RLIMIT_FSIZE, (10, before[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            kept.append(b"second line\n")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    kept.append(b"third\n")
    assert kept.path.read_text() == "first\nthird\n"


@pytest.mark.skipif(sys.platform != "linux", reason="it looks in /proc")
def test_work_that_never_ends_is_stopped_and_blocks_no_prediction(url, monkeypatch):
    monkeypatch.setattr(limits, "GRACE_SECONDS", 0)
    monkeypatch.setitem(limits.WAITING, "question", 1)
    first, second, searching = workers()
    for worker in first, second, searching:
        worker.suspend()
    with ThreadPoolExecutor(8) as threads:
        asked = ONE | {"timeout": 0.1}
        questions = [threads.submit(call, url, "/counterfactual", asked) for _ in range(3)]
        batches = [threads.submit(call, url, "/predict", MANY) for _ in range(2)]
        while not (stuck := [worker for worker in (first, second) if has_input(worker)]):
            time.sleep(0.01)
        (second if stuck == [first] else first).resume()
        assert (call(url, "/predict", ONE)[0], call(url, "/health")[0]) == (200, 200)
        assert not any(batch.done() for batch in batches)  # the second left that worker free
        answered, overrun = sorted(batch.result() for batch in batches)
        assert answered[0] == 200 and "over 3 seconds" in overrun[1]["error"]
        # One overran, one had no room to wait, and a new worker answered the one that waited.
        assert sorted(question.result()[0] for question in questions) == [200, 422, 429]
    assert not any(worker.is_running() for worker in [*stuck, searching])


def test_a_worker_that_dies_is_replaced_and_no_request_is_lost(url):
    (worker := workers()[0]).kill()
    while worker.is_running():
        time.sleep(0.05)
    time.sleep(0.1)
    assert [call(url, "/predict", ONE)[0] for _ in range(3)] == [200] * 3
    while len(workers()) < 3:
        time.sleep(0.05)


def test_bad_options_are_refused_before_anything_starts(url, tmp_path):
    for name, options, words in [
        ("table-limits", {"port": int(url.rpartition(":")[2])}, "is in use"),
        ("table-limits", {"port": 70000}, "at most 65535"),
        ("table-limits", {"host": ""}, "must be an address"),
        ("table-limits", {"timeout": 0}, "above 0"),
        ("table-limits", {"name": "a/b"}, "part of an address"),
        ("table-limits", {"log": FILE}, ".jsonl"),
        ("table-limits", {"log": tmp_path / "no" / "log.jsonl"}, "no folder"),
        ("forecast-known", {"strict": True}, "for a model of a table"),
    ]:
        with notes(), pytest.raises(gf.GlassfoldError, match=words):
            gf.Model.load(STORED / f"{name}.gf").serve(**{"port": 0, "wait": False} | options)


@pytest.mark.parametrize(
    "name, sent", [("table-limits", signal.SIGINT), ("text-regression", signal.SIGTERM)]
)
def test_the_command_finishes_its_requests_when_it_is_told_to_stop(name, sent):
    command = [sys.executable, "-m", "glassfold", "serve", STORED / f"{name}.gf", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = process.stderr.readline().split()[3]
            children = psutil.Process(process.pid).children()
            body = json.dumps({"rows": rows_of(name)}).encode()
            with contextlib.closing(connect(address)) as connection:
                connection.request("POST", "/predict", body[:9], {"Content-Length": len(body)})
                assert call(address, "/health")[0] == 200
                for each in process, *children:  # as a service manager does
                    os.kill(each.pid, sent)
                with pytest.raises(ConnectionError):
                    while call(address, "/health"):
                        time.sleep(0.05)
                connection.send(body[9:])
                answer = json.load(connection.getresponse())
            assert len(answer["predictions"]) == len(rows_of(name))
            assert (process.wait(30), process.stderr.read()) == (0, "")
            assert children and not any(child.is_running() for child in children)
        finally:
            process.kill()


def test_the_workers_and_a_replay_read_dates_as_was_declared(tmp_path):
    model, rows = gf.Model.load(STORED / "table-columns.gf"), rows_of("table-columns")[1:2]
    with notes():
        as_trained = model.predict(rows).to_dict()["predictions"]
    log = tmp_path / "log.jsonl"
    with notes(), gf.reading(dates="month-first"):
        expected = model.predict(rows).to_dict()["predictions"]
        with model.serve(port=0, log=log, wait=False) as service:
            _, answer = call(service.url, "/predict", {"rows": rows})
    assert answer["predictions"] == expected != as_trained
    assert model.replay(log).same
    with gf.reading(dates="day-first"):
        assert model.replay(log).same
