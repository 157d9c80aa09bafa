"""Many clients at once, and generated requests."""

import asyncio
import gc
import json
import subprocess

import regraft
from benchmarks import load
from regraft.runtime.requests import Request
from regraft.server.driver import Job
from tests.server.harness import HELLO, serving, until
from tests.text import test_tool_calls as tools


def test_no_request_is_lost_crossed_or_kept(served, monkeypatch):
    monkeypatch.setattr(load, "_SLOW_READ", 0.01)
    calls = [
        (manner, {"messages": [{"role": "user", "content": f"{at} cats"}], "max_tokens": 4 + at % 9, "seed": at})
        for at, manner in enumerate(load.manners(2000))
    ]
    answered = [body for manner, body in calls if manner in load.ANSWERED]
    samplings = [regraft.Sampling(max_new_tokens=x["max_tokens"], seed=x["seed"], do_sample=True) for x in answered]
    texts = [each.text for each in served.engine.chat([x["messages"] for x in answered], samplings, progress=False)]
    assert len(set(texts)) > 0.95 * len(texts)
    assert asyncio.run(load.run(served.server.port, calls)) == load.expected(calls, texts)
    until(lambda: not served.open_requests() and not served.engine.stats.pages_in_use)
    gc.collect()
    ours = [each for each in gc.get_objects() if issubclass(type(each), Request | Job)]
    assert sum(getattr(each, "engine_key", served.engine._loop.key) is served.engine._loop.key for each in ours) <= 64


def test_schemathesis_finds_no_server_error(tmp_path):
    engine = regraft.wrap(tools.engine_of("qwen3").model, tools.engine_of("qwen3").tokenizer, max_length=800)
    with engine, serving(engine, pooling="mean") as served:
        # Any other model's name would end each request at once.
        schema = served.http.get("/openapi.json").json()
        for body in schema["components"]["schemas"].values():
            body.get("properties", {}).pop("model", None)
        bodies = schema["components"]["schemas"]
        bodies["ChatBody"]["examples"] = [{"messages": HELLO, "tools": tools.TOOLS[2:], "max_tokens": 3}]
        bodies["Message"]["required"].append("content")
        (tmp_path / "openapi.json").write_text(json.dumps(schema))
        command = ["schemathesis", "run", "openapi.json", "--url", served.server.url]
        options = [
            "--checks",
            "not_a_server_error",
            "--phases",
            "examples,fuzzing",
            "--max-examples",
            "40",
            "--seed",
            "0",
        ]
        run = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True)
        assert run.returncode == 0, run.stdout[-4000:]
        assert 'route="/v1/chat/completions",status="200"' in served.http.get("/metrics").text
