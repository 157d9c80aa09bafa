import contextlib
import json
import socket
import time
from typing import NamedTuple

import httpx2
import openai

import regraft

HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"prompt": "the", "max_tokens": 4000, "ignore_eos": True}


class Served(NamedTuple):
    engine: regraft.Engine
    server: regraft.Server
    client: openai.OpenAI
    http: httpx2.Client

    @property
    def name(self):
        return self.server.name

    def refusal(self, path, status=400, **request):
        """The error, which must have OpenAI's form."""
        response = self.http.post(path, **request)
        assert response.status_code == status, response.text
        assert set(response.json()["error"]) == {"message", "type", "param", "code"}
        return response.json()["error"]

    def open_requests(self):
        return float(self.http.get("/metrics").text.partition("\nregraft_open_requests ")[2].split()[0])


@contextlib.contextmanager
def serving(engine, **options):
    with (
        regraft.serve(engine, port=0, **options) as server,
        openai.OpenAI(base_url=server.base_url, api_key=options.get("api_key", "none"), max_retries=0) as client,
        httpx2.Client(base_url=server.url, timeout=60, trust_env=False) as http,
    ):
        yield Served(engine, server, client, http)


def sent(port, body, length=None, path="completions"):
    """A connection on which a completion has been asked for."""
    data = json.dumps(body).encode()
    connection = socket.create_connection(("127.0.0.1", port), timeout=60)
    head = f"POST /v1/{path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nConnection: close\r\n"
    connection.sendall(f"{head}Content-Length: {length or len(data)}\r\n\r\n".encode() + data)
    return connection


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextlib.contextmanager
def slow_steps(engine, seconds=0.01):
    """So that a request lasts for as long as a test needs, on any machine."""
    step = engine.step
    engine.step = lambda: (time.sleep(seconds), step())
    try:
        yield
    finally:
        del engine.step
