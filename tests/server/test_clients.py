"""Real clients against real models."""

import base64
import io
import json
import wave
from pathlib import Path

import av
import numpy as np
import openai
import pydantic
import pytest
from langchain_openai import ChatOpenAI
from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model
from PIL import Image

import regraft
from tests.server.harness import serving

pytestmark = pytest.mark.checkpoint

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
SOUNDS = Path(__file__).parents[1] / "media" / "fixtures"


class Capital(pydantic.BaseModel):
    city: str


def test_openai_and_langchain_get_the_engines_reply(smollm2):
    expected = smollm2.engine.chat(QUESTION, max_new_tokens=20)
    request = {"model": smollm2.name, "temperature": 0, "max_tokens": 20}
    (choice,) = smollm2.client.chat.completions.create(messages=QUESTION, **request).choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, "stop")
    parsed = smollm2.client.chat.completions.parse(messages=QUESTION, **request, response_format=Capital)
    assert parsed.choices[0].message.parsed == Capital(city="Paris")
    model = ChatOpenAI(base_url=smollm2.server.base_url, api_key="none", **request)
    reply = model.invoke(QUESTION)
    assert (reply.content, reply.usage_metadata["output_tokens"]) == (expected.text, len(expected.token_ids))
    assert "".join(chunk.content for chunk in model.stream(QUESTION)) == expected.text
    assert model.with_structured_output(Capital).invoke(QUESTION) == Capital(city="Paris")


@pytest.mark.parametrize("options", [{"batch_size": 2}, {"num_concurrent": 2, "tokenized_requests": False}])
def test_lm_evals_local_completions(smollm2, options):
    kind = get_model("local-completions")
    model = kind(model=smollm2.name, base_url=f"{smollm2.server.base_url}/completions", **options)
    prompt, ends = "The capital of France is", [" Paris", " a large fish"]
    results = model.loglikelihood([Instance("loglikelihood", {}, (prompt, end), 0) for end in ends])
    scores = smollm2.engine.score(prompt, ends, progress=False)
    assert list(results) == [(pytest.approx(sum(each.logprobs)), each.is_greedy) for each in scores]
    (text,) = model.generate_until([Instance("generate_until", {}, (prompt, {"until": ["."], "max_gen_toks": 9}), 0)])
    assert text == smollm2.engine.generate(prompt, stop_strings=".", max_new_tokens=9).text


def test_granite_completes_a_tool_call():
    city = {
        "type": "object",
        "properties": {"city": {"type": "string", "description": "The city"}},
        "required": ["city"],
    }
    function = {"name": "get_weather", "description": "Get the current weather in a city", "parameters": city}
    messages, tools = (
        [{"role": "user", "content": "What is the weather in Paris?"}],
        [{"type": "function", "function": function}],
    )
    with regraft.load("ibm-granite/granite-3.1-1b-a400m-instruct") as engine, serving(engine) as served:
        request = {"model": served.name, "temperature": 0, "max_tokens": 60}
        (first,) = served.client.chat.completions.create(messages=messages, tools=tools, **request).choices
        (call,) = first.message.tool_calls
        assert (first.finish_reason, first.message.content, call.function.name) == ("tool_calls", None, "get_weather")
        assert json.loads(call.function.arguments) == {"city": "Paris"}
        model = ChatOpenAI(base_url=served.server.base_url, api_key="none", streaming=True, **request)
        assert model.bind_tools(tools, strict=True).invoke(messages).tool_calls[0]["args"] == {"city": "Paris"}
        messages += [first.message, {"role": "tool", "tool_call_id": call.id, "content": "18 degrees and raining"}]
        (second,) = served.client.chat.completions.create(messages=messages, tools=tools, **request).choices
        assert (second.finish_reason, second.message.tool_calls) == ("stop", None)
        assert "18 degrees" in second.message.content


def test_a_picture():
    Image.new("RGB", (64, 64), "red").save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What colour is it?"}]
    messages = [{"role": "user", "content": content}]
    with regraft.load("HuggingFaceTB/SmolVLM-256M-Instruct") as engine, serving(engine) as served:
        engine.processor.image_processor.do_image_splitting = False
        answer = served.client.chat.completions.create(
            model=served.name, messages=messages, temperature=0, max_tokens=8
        )
        assert answer.choices[0].message.content == engine.chat(messages, max_new_tokens=8).text
        assert "red" in answer.choices[0].message.content.lower()


def encoded(samples, format, codec):
    with av.open(file := io.BytesIO(), "w", format) as output:
        stream, frame = output.add_stream(codec, 48000), av.AudioFrame.from_ndarray(samples[None], "s16", "mono")
        frame.sample_rate = 16000
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return f"sound.{format}", file.getvalue()


def test_transcriptions():
    with wave.open(str(SOUNDS / "fox.wav")) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16)
    with regraft.load("openai/whisper-tiny") as engine, serving(engine) as served:
        features = engine.processor(samples / 32768, sampling_rate=16000, return_tensors="pt")
        expected, create = engine.generate(features)[0].text.strip(), served.client.audio.transcriptions.create
        request = {"model": served.name, "file": SOUNDS / "fox.wav"}
        assert create(**request).text == create(**request, language="en", response_format="text").strip() == expected
        assert list(create(**request, stream=True))[-1].text == expected
        assert "fox" in create(**request, prompt="Animals:").text.lower()
        assert "fox" in create(model=served.name, file=encoded(samples, "webm", "libopus")).text.lower()
        long = np.concatenate([samples, np.zeros(28 * 16000 - len(samples), np.int16), samples])
        assert create(model=served.name, file=encoded(long, "mp3", "mp3")).text.lower().count("fox") == 2
        for bad in ({"language": "xx"}, {"response_format": "srt"}, {"file": b"text"}, {"prompt": "a b " * 400}):
            with pytest.raises(openai.BadRequestError):
                create(**request | bad)
        with pytest.raises(openai.BadRequestError):
            served.client.completions.create(model=served.name, prompt="a")


def test_an_embedder_and_a_reranker():
    texts = ["Apples grow on trees.", "Paris is the capital of France.", "It rains."]
    with regraft.load("sentence-transformers/all-MiniLM-L6-v2") as engine, serving(engine) as served:
        answer = served.client.embeddings.create(model=served.name, input=texts)
        assert [each.embedding for each in answer.data] == engine.embed(texts, progress=False).tolist()
    with regraft.load("cross-encoder/ms-marco-MiniLM-L6-v2") as engine, serving(engine) as served:
        body = {"query": QUESTION[0]["content"], "documents": texts, "top_n": 2, "return_documents": True}
        best, _ = served.http.post("/v1/rerank", json=body).json()["results"]
        expected = engine.classify([{"text": body["query"], "text_pair": texts[1]}]).sigmoid().item()
        assert best == {"index": 1, "relevance_score": pytest.approx(expected), "document": {"text": texts[1]}}
