"""Stored models to serve, and a plain client."""

import http.client
import json
from pathlib import Path

import pandas as pd

STORED = Path(__file__).parent / "released" / "format-3" / "options"
JSON = {"Content-Type": "application/json"}


def rows_of(name):
    """The rows that are stored with a model, as a client would send them."""
    return json.loads(pd.read_csv(STORED / f"{name}.csv").to_json(orient="records"))


def connect(url):
    return http.client.HTTPConnection(url.removeprefix("http://"), timeout=60)


def call(url, path, body=None, headers=JSON):
    """The status and the JSON of a reply. With a body, the request is a POST."""
    content = json.dumps(body).encode() if isinstance(body, dict) else body
    connection = connect(url)
    try:
        connection.request("GET" if body is None else "POST", path, content, headers)
        reply = connection.getresponse()
        return reply.status, json.loads(reply.read())
    finally:
        connection.close()
