"""Who may call, what a request may reach, the limits, and how requests and the server end."""

import base64
import contextlib
import functools
import http.server
import io
import json
import multiprocessing
import re
import signal
import socket
import subprocess
import sys
import threading
import wave
from types import SimpleNamespace

import numpy as np
import openai
import pytest
from PIL import Image

import regraft
from regraft.server.errors import ApiError
from regraft.server.media import MediaReader
from regraft.server.protocol import ImagePart
from regraft.server.settings import Settings
from tests.server.harness import ENDLESS, HELLO, sent, serving, slow_steps, until

FLOOD = {"prompt": [[5] * 4000] * 6, "echo": True, "logprobs": 20, "max_tokens": 1}  # its answer has 16 MB
PROCESSOR = SimpleNamespace(image_processor=object(), feature_extractor=SimpleNamespace(sampling_rate=16000))


def test_another_address_needs_a_key(tiny):
    with pytest.raises(ValueError, match="give api_key"):
        regraft.serve(tiny, host="127.0.0.2", port=0)
    with pytest.raises(ValueError, match="not empty"):
        regraft.serve(tiny, port=0, api_key="")
    with serving(tiny, api_key="secret") as served:
        assert served.server.url.startswith("http://127.0.0.1:")
        assert served.client.models.list().data
        with pytest.raises(openai.AuthenticationError):
            served.client.with_options(api_key="secrets").models.list()
        statuses = {path: served.http.get(path).status_code for path in ("/health", "/metrics", "/openapi.json")}
        assert statuses == {"/health": 200, "/metrics": 401, "/openapi.json": 401}
        assert served.http.get("/v1/models", headers={"Authorization": "Bearer secret", "Host": "a.test"}).is_success
        with pytest.raises(OSError, match="already in use"):
            regraft.serve(tiny, port=served.server.port)


def test_web_pages_are_kept_out(served):
    for headers in ({"Host": "a.test"}, {"Host": "localhost.a.test"}, {"Origin": "https://a.test"}, {"Origin": "null"}):
        served.refusal("/v1/completions", 403, json={"prompt": "a"}, headers=headers)
    asking = {"Origin": "http://localhost:3000", "Access-Control-Request-Method": "POST"}
    assert not [name for name in served.http.options("/v1/completions", headers=asking).headers if "access" in name]


def test_a_client_cannot_bring_a_template_or_name_a_file(served):
    variables = {"chat_template": "{{ 1 }}"}
    error = served.refusal("/v1/chat/completions", json={"messages": HELLO, "chat_template_kwargs": variables})
    assert "cannot set chat_template" in error["message"]
    for role in ("user", "tool"):
        message = {"role": role, "content": [{"type": "image", "path": __file__}]}
        assert served.refusal("/v1/chat/completions", json={"messages": [message]})["param"] == "messages[0].content[0]"


def picture(format="PNG", size=(8, 6)):
    Image.new("1" if size[0] > 1000 else "RGB", size).save(file := io.BytesIO(), format)
    return file.getvalue()


def as_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def read(*urls, detail=None, **options):
    """The last picture's size, or the status that refuses it."""
    reader = MediaReader(Settings(**options), PROCESSOR)
    try:
        parts = [ImagePart(type="image_url", image_url={"url": url, "detail": detail}) for url in urls]
        return [reader.read(part) for part in parts][-1]["image"].size
    except ApiError as error:
        return error.status


def test_pictures_come_only_as_data_unless_an_option_says_otherwise(tmp_path):
    (inside := tmp_path / "inside").mkdir()
    for path in (tmp_path / "a.png", inside / "b c.png"):
        path.write_bytes(picture())
    (inside / "link.png").symlink_to(tmp_path / "a.png")
    asked = []

    class Files(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Files, directory=tmp_path)) as files:
        threading.Thread(target=files.serve_forever, args=[0.01], daemon=True).start()
        url, file = f"http://127.0.0.1:{files.server_port}/a.png", (inside / "b c.png").as_uri()
        assert [read(each) for each in (url, file, str(tmp_path / "a.png"), as_url(picture()))] == [400] * 3 + [(8, 6)]
        assert (read(url, media_folder=inside), read(file, allow_media_urls=True), asked) == (400, 400, [])
        assert read(url, allow_media_urls=True) == read(file, media_folder=inside) == (8, 6)
        assert (
            read(url, allow_media_urls=True, max_body_bytes=9)
            == read(file, media_folder=inside, max_body_bytes=9)
            == 413
        )
        files.shutdown()
    assert [read(f"{inside.as_uri()}/{name}", media_folder=inside) for name in ("../a.png", "link.png")] == [400] * 2


def test_limits_of_media(monkeypatch, tmp_path):
    large = as_url(picture(size=(6000, 6000)))
    assert read(as_url(picture(size=(9000, 9000)))) == read(large, large) == read(*[as_url(picture())] * 33) == 413
    assert read(as_url(picture(size=(1024, 512))), detail="low") == (512, 256)
    assert [read(as_url(data)) for data in (picture("TIFF"), picture("JPEG")[:-40], b"text")] == [400] * 3

    def sound(seconds):
        with wave.open(file := io.BytesIO(), "wb") as writer:
            writer.setparams((2, 2, 44100, 0, "NONE", ""))
            writer.writeframes(np.tile(np.int16([8192, 0]), int(seconds * 44100)).tobytes())
        return file.getvalue()

    samples = MediaReader(Settings(), PROCESSOR).sound(sound(1))
    assert (len(samples), samples[8000]) == (16000, pytest.approx(0.125, abs=1e-3))
    monkeypatch.setattr("regraft.server.settings.MAX_SECONDS", 2)
    (tmp_path / "a.wav").write_bytes(sound(1))
    monkeypatch.chdir(tmp_path)
    for data, status in ((sound(3), 413), (sound(0.01), 400), (b"", 400), (b"ffconcat version 1.0\nfile a.wav\n", 400)):
        with pytest.raises(ApiError) as caught:
            MediaReader(Settings(), PROCESSOR).sound(data)
        assert caught.value.status == status


def test_limits_of_bodies_and_of_the_queue(tiny):
    with serving(tiny, max_body_bytes=200, max_queue=2) as served, slow_steps(tiny):
        served.refusal("/v1/completions", 413, json={"prompt": "a" * 200})
        served.refusal("/v1/completions", 413, content=iter([b" " * 150] * 2))  # of no stated length
        with sent(served.server.port, ENDLESS), sent(served.server.port, ENDLESS):
            until(lambda: served.open_requests() == 2)
            with pytest.raises(openai.RateLimitError):
                served.client.completions.create(model=served.name, prompt="a")
            assert served.http.get("/health").is_success
        until(lambda: not served.open_requests())
        assert served.client.completions.create(model=served.name, prompt="a").choices


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_frees_its_request(served, stream):
    with slow_steps(served.engine):
        before = served.engine.stats.generated_tokens
        with sent(served.server.port, ENDLESS | {"stream": stream, "n": 2}):
            until(lambda: served.engine.stats.generated_tokens > before + 4)
        until(lambda: not served.engine.stats.pages_in_use and not served.open_requests())
    assert served.engine.stats.generated_tokens < before + 4000


def test_clients_that_stall_are_let_go(served, monkeypatch):
    monkeypatch.setattr("regraft.server.settings.PATIENCE", 0.2)
    with sent(served.server.port, {}, length=99) as connection:
        assert b" 408 " in connection.recv(100)
    with sent(served.server.port, FLOOD) as connection:
        assert b" 200 " in connection.recv(100)
        until(lambda: not served.open_requests())
        assert not connection.makefile("rb").read().endswith(b"}}}")


def test_cancelling_does_not_wait_for_a_client_to_read(tiny):
    with serving(tiny) as served, sent(served.server.port, FLOOD) as connection:
        assert b" 200 " in connection.recv(100)
        assert served.open_requests() == 1
        served.server.close(cancel=True)


def test_a_hang_up_ends_an_embedding(served, monkeypatch):
    parts, embed = [], served.engine.embed

    def noting(inputs, **options):
        parts.append(len(inputs))
        until(lambda: not served.open_requests())
        return embed(inputs, **options)

    monkeypatch.setattr(served.engine, "embed", noting)
    with sent(served.server.port, {"input": [[5] * 1024] * 64}, path="embeddings"):
        until(lambda: parts)
    until(lambda: not served.open_requests())
    assert parts == [2]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_keep_the_port(tiny):
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(2)
    child = context.Process(target=lambda: (barrier.wait(60), barrier.wait(60)))
    with regraft.serve(tiny, port=0) as server:
        child.start()
        barrier.wait(60)
    regraft.serve(tiny, port=server.port).close()
    barrier.wait(60)
    child.join()


def test_a_failed_step_fails_only_its_request_and_no_prompt_is_logged(tiny, caplog):
    def refuse(module, inputs):
        if (inputs[0] == 77).any():
            raise RuntimeError(f"cannot take {tiny.tokenizer.decode(inputs[0].flatten())}")

    caplog.set_level("DEBUG", "uvicorn")
    with serving(tiny) as served, tiny.model.model.embed_tokens.register_forward_pre_hook(refuse), slow_steps(tiny):
        request = {
            "model": served.name,
            "max_tokens": 30,
            "logit_bias": {"77": -100},
            "extra_body": {"ignore_eos": True},
        }
        innocent = served.client.completions.create(prompt=[5], **request, stream=True)
        guilty = [*tiny.tokenizer.encode("SECRET"), 77]
        assert served.refusal("/v1/completions", 500, json={"prompt": guilty})["type"] == "server_error"
        with pytest.raises(openai.APIError, match="cannot take"):
            list(served.client.completions.create(prompt=guilty, **request, stream=True))
        assert list(innocent)[-1].choices[0].finish_reason == "length"
    assert "RuntimeError" in caplog.text
    assert "SECRET" not in caplog.text


def test_cancelling_answers_those_that_wait(tiny):
    with serving(tiny) as served, slow_steps(tiny), sent(served.server.port, ENDLESS) as connection:
        until(lambda: tiny.stats.pages_in_use)
        served.server.close(cancel=True)
        assert b" 503 " in connection.recv(100)
    assert not tiny.stats.pages_in_use


def test_the_command_finishes_what_is_running_on_sigterm(checkpoint):
    command = [sys.executable, "-m", "regraft", "serve", checkpoint, "--port", "0", "--name", "mine"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process, contextlib.ExitStack() as stack:
        stack.callback(process.kill)
        port = int(next(filter(None, (re.search(r":(\d+)/v1", line) for line in process.stderr)))[1])
        body = ENDLESS | {"model": "mine", "prompt": "SECRET", "max_tokens": 2000, "n": 4, "stream": True}
        with sent(port, body | {"stream_options": {"include_usage": True}}) as connection:
            answer = connection.makefile("rb")
            assert b" 200 " in answer.readline()
            process.send_signal(signal.SIGTERM)
            *_, usage, done = re.findall(rb"^data: (.*)$", answer.read(), re.MULTILINE)
        assert (json.loads(usage)["usage"]["completion_tokens"], done) == (8000, b"[DONE]")
        assert (process.wait(60), process.stderr.read()) == (0, "")
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))
