"""Requests a second of `glassfold serve` beside `mlflow models serve`, and a soak of the former.

    python benchmarks/serving.py [--seconds 10] [--minutes 10] [--files FOLDER]

Both serve the same LightGBM model, of `long_table`. It needs lightgbm, mlflow and psutil. FOLDER
keeps 20k.csv, lightgbm.txt and lightgbm.gf, and those that are there already are used.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
import warnings
from collections import Counter
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import psutil
from large_tables import long_table

import glassfold as gf

CATEGORIES = [f"c{n}" for n in range(6)]
BAD_BODIES = [
    b"",
    b"[]",
    b'{"rows": []}',
    b'{"rows": [{"x0": 1}]}',
    b'{"rows": [{"x0": NaN}]}',
    b'{"rows": [{"x0": 1e999}]}',
    b'{"rows": [{"c0": "\\ud800"}]}',
    b'{"rows": "rows.csv"}',
    b'{"rows": ' + b"[" * 50_000,
    b'{"rows": [' + b"{}," * 100_000 + b"{}]}",
    b"\xff\xfe{\0",
]
BAD_HEADERS = ["Origin: https://other.test\r\n", "Sec-Fetch-Site: cross-site\r\n"]


def prepare(folder):
    """The rows, LightGBM's model, and the file of its import."""
    data, trees, imported = (folder / name for name in ("20k.csv", "lightgbm.txt", "lightgbm.gf"))
    if not data.exists():
        long_table(20_000).to_csv(data, index=False)
    table = pd.read_csv(data)
    inputs = table.drop(columns="y")
    if not trees.exists():
        coded = inputs.astype(dict.fromkeys(CATEGORIES, "category"))
        lightgbm.LGBMClassifier(verbose=-1).fit(coded, table.y).booster_.save_model(trees)
    if not imported.exists():
        gf.import_model(trees, data, "y").save(imported)
    return inputs[:2000], lightgbm.Booster(model_file=trees), imported


@contextlib.contextmanager
def running(*command, health):
    """Start a server on a free port of loopback, and yield the port and its processes."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    settings = os.environ | {"PATH": path, "MLFLOW_DISABLE_TELEMETRY": "true"}
    words = [sys.executable, "-m", *map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.TemporaryFile() as said:
        server = psutil.Popen(words, stdout=said, stderr=subprocess.STDOUT, env=settings)
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError):
                    urllib.request.urlopen(f"http://127.0.0.1:{port}{health}").close()
                    break
                time.sleep(0.5)
            else:
                said.seek(0)
                sys.exit(said.read().decode())
            yield port, server
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for process in (processes := family(server)):
                    process.terminate()
                psutil.wait_procs(processes, timeout=30)


def family(server):
    return [server, *server.children(recursive=True)]


def cpu_seconds(server):
    return sum(sum(process.cpu_times()[:2]) for process in family(server))


def post(path, body, headers=""):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n{headers}"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


async def exchange(connection, request):
    """The least that a client can do, so that the cores go to the server."""
    reader, writer = connection
    writer.write(request)
    head = await reader.readuntil(b"\r\n\r\n")
    length = int(head.lower().partition(b"content-length:")[2].partition(b"\r")[0])
    return int(head[9:12]), await reader.readexactly(length)


async def load(port, requests, clients, seconds):
    """The requests answered a second, and each one's time and body by its place."""
    places, times, bodies = itertools.cycle(range(len(requests))), [], {}

    async def client():
        connection = await asyncio.open_connection("127.0.0.1", port)
        while (sent := time.perf_counter()) < start + seconds:
            status, body = await exchange(connection, requests[place := next(places)])
            assert status == 200, body
            times.append(time.perf_counter() - sent)
            bodies[place] = body
        connection[1].close()

    start = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(clients)))
    return len(times) / (time.perf_counter() - start), times, bodies


def measure(name, served, requests, probability_of, expected, seconds):
    """Print and return the requests a second, for one client and for eight."""
    (port, server), rates = served, []
    asyncio.run(load(port, requests, 1, min(1, seconds)))
    for clients in 1, 8:
        before = cpu_seconds(server)
        rate, times, bodies = asyncio.run(load(port, requests, clients, seconds))
        spent = (cpu_seconds(server) - before) / len(times)
        found = [probability_of(json.loads(body)) for body in bodies.values()]
        np.testing.assert_allclose(found, expected[list(bodies)], atol=1e-5)
        middle, worst = 1000 * np.quantile(times, [0.5, 0.99])
        print(
            f"{name}, {clients} at once: {rate:,.0f} a second; median {middle:.2f} ms, "
            f"99th percentile {worst:.2f} ms; {1000 * spent:.2f} ms of CPU each",
            flush=True,
        )
        rates.append(rate)
    return np.array(rates)


def speed(inputs, booster, imported, scratch, seconds):
    import mlflow.lightgbm

    coded = inputs.copy()  # a served LightGBM model takes its categories only as codes
    for name, levels in zip(CATEGORIES, booster.pandas_categorical, strict=True):
        coded[name] = pd.Categorical(inputs[name], levels).codes.astype(int)
    expected, rows, theirs = booster.predict(coded.to_numpy()), inputs.to_dict("records"), {}
    booster.pandas_categorical = None
    for form, signature, bodies in [
        ("records", mlflow.models.infer_signature(coded), coded.to_dict("records")),
        ("arrays", False, coded.to_numpy().tolist()),  # its quickest, with no names to check
    ]:
        saving = {"signature": signature, "pip_requirements": ["lightgbm"]}
        mlflow.lightgbm.save_model(booster, scratch / form, **saving)
        peer = "mlflow", "models", "serve", "-m", scratch / form, "--env-manager", "local"
        with running(*peer, health="/ping") as served:
            key = "dataframe_records" if signature else "inputs"
            requests = [post("/invocations", {key: [body]}) for body in bodies]
            given = requests, lambda a: a["predictions"][0], expected, seconds
            theirs[form] = measure(f"MLflow on {form}", served, *given)
    for name, flags, keys in [
        ("glassfold", [], {}),
        ("with reasons and a log", ["--log", scratch / "speed.jsonl"], {"reasons": 4}),
    ]:
        with running("glassfold", "serve", imported, *flags, health="/health") as served:
            requests = [post("/predict", {"rows": [row], **keys}) for row in rows]
            given = requests, lambda a: a["probabilities"][0][1], expected, seconds
            ours = measure(name, served, *given)
        for form, rates in theirs.items():
            one, eight = ours / rates
            print(f"  over MLflow on {form}: {one:.1f} with one client, and {eight:.1f} with eight")


class Soak:
    """Random requests, good and bad. Each answer is held against `predict`."""

    def __init__(self, model, rows):
        self.model, self.rows, self.random = model, rows, random.Random(0)
        self.statuses, self.wrong = Counter(), Counter()

    def row(self):
        row = dict(self.random.choice(self.rows))
        if self.random.random() < 0.3:  # never the same twice, so that any cache must grow
            number = self.random.gauss(0, 50)
            odd = self.random.choice([None, "", number, f"{number:.6f}", f"new {number}", True])
            row[self.random.choice(list(row))] = odd
        return row

    def agrees(self, request, status, answer):
        try:
            options = {key: request[key] for key in request.keys() - {"rows"}}
            expected = self.model.predict(request["rows"], **options).to_dict()
        except gf.GlassfoldError:
            return status == 422
        return status == 200 and all(answer[key] == value for key, value in expected.items())

    def predicting(self, count, **options):
        request = {"rows": [self.row() for _ in range(count)], **options}
        return post("/predict", request), lambda *reply: self.agrees(request, *reply)

    def tensors(self):
        row = self.random.choice(self.rows)
        inputs = [
            {
                "name": k,
                "shape": [1],
                "datatype": "BYTES" if k in CATEGORIES else "FP64",
                "data": [v],
            }
            for k, v in row.items()
        ]

        def check(status, answer):
            return status == 200 and answer["outputs"][0]["data"] == list(self.model.predict([row]))

        return post("/v2/models/lightgbm/infer", {"inputs": inputs}), check

    def question(self):
        row = self.random.choice(self.rows)

        def check(status, answer):
            if status != 200 or answer["counterfactual"] is None:
                return status in (200, 429)
            before, after = self.model.predict([row, answer["counterfactual"]])
            return before != after == answer["prediction"]

        return post("/counterfactual", {"rows": [row], "timeout": 0.5}), check

    def damaged(self):
        body = bytearray(json.dumps({"rows": [self.row()]}).encode())
        for _ in range(self.random.randint(1, 3)):
            body[self.random.randrange(len(body))] = self.random.randrange(256)

        def check(status, answer):
            return status >= 400 or self.agrees(json.loads(body), status, answer)

        return post("/predict", bytes(body)), check

    def bad(self):
        path = self.random.choice(["/predict", "/counterfactual", "/what-if", "/nowhere"])
        choices = [(body, "") for body in BAD_BODIES]
        choices += [({"rows": self.rows[:1]}, header) for header in BAD_HEADERS]
        return post(path, *self.random.choice(choices)), self.is_refused

    def oversized(self):
        return post("/predict", b" " * (2**24 + 1)), self.is_refused

    @staticmethod
    def is_refused(status, answer):
        return status >= 400 and bool(answer["error"])

    async def client(self, port, end):
        kinds = {
            "one row": (50, lambda: self.predicting(1)),
            "reasons": (10, lambda: self.predicting(3, reasons=4)),
            "strict": (5, lambda: self.predicting(5, strict=True)),
            "batch": (0.5, lambda: self.predicting(self.random.randint(100, 1000))),
            "tensors": (5, self.tensors),
            "question": (0.1, self.question),
            "damaged": (15, self.damaged),
            "bad": (15, self.bad),
            "oversized": (0.1, self.oversized),
        }
        weights = [weight for weight, _ in kinds.values()]
        while time.monotonic() < end:
            connection = await asyncio.open_connection("127.0.0.1", port)
            for kind in self.random.choices(list(kinds), weights, k=20):
                request, check = kinds[kind][1]()
                status, body = await exchange(connection, request)
                self.statuses[status] += 1
                self.wrong.update([kind] * (not check(status, json.loads(body))))
            connection[1].write(self.predicting(1)[0][: self.random.randrange(600)])
            connection[1].close()  # it leaves in the middle of a request


def soak(inputs, imported, scratch, minutes):
    mixed, log = Soak(gf.Model.load(imported), inputs.to_dict("records")), scratch / "soak.jsonl"

    async def run(port, server):
        end, sizes = time.monotonic() + 60 * minutes, []
        clients = asyncio.gather(*(mixed.client(port, end) for _ in range(4)))
        while time.monotonic() < end:
            await asyncio.sleep(60 * minutes / 100)
            sizes.append(sum(process.memory_info().rss for process in family(server)) / 1e6)
        await clients
        return sizes

    with running("glassfold", "serve", imported, "--log", log, health="/health") as served:
        before = family(served[1])
        sizes = asyncio.run(run(*served))
        replaced = len(set(before) - set(family(served[1])))
    faults = sum(count for status, count in mixed.statuses.items() if status >= 500)
    print(f"{mixed.statuses.total():,} requests, by status: {dict(sorted(mixed.statuses.items()))}")
    print(f"5xx: {faults}; wrong: {mixed.wrong.total()} {dict(mixed.wrong)}; restarts: {replaced}")
    fifths = (f"{statistics.median(part):.0f}" for part in np.array_split(sizes, 5))
    print(f"MB of all its processes, the median of each fifth of the time: {', '.join(fifths)}")
    print(replayed := mixed.model.replay(log))
    return not (faults or mixed.wrong) and replayed.same


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10, help="of each load; 0 for none")
    parser.add_argument("--minutes", type=float, default=10, help="of the soak; 0 for none")
    parser.add_argument("--files", type=Path)
    options = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)  # notes on odd cells, and MLflow's hints
    with tempfile.TemporaryDirectory() as folder:
        inputs, booster, imported = prepare(options.files or Path(folder))
        if options.seconds:
            speed(inputs, booster, imported, Path(folder), options.seconds)
        if options.minutes and not soak(inputs, imported, Path(folder), options.minutes):
            sys.exit(1)


if __name__ == "__main__":
    main()
