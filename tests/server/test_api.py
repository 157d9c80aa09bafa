"""The routes, through the `openai` client, on a tiny model."""

import json
import math

import openai
import peft
import pytest
import torch
import transformers

import regraft
from regraft.adapter.check.comparison import MismatchError
from regraft.adapter.paged_model import PagedModel
from tests.server.harness import ENDLESS, HELLO, sent, serving, slow_steps, until
from tests.text import test_tool_calls as tools
from tests.text.toy_tokenizers import byte_level
from tests.zoo import tiny_model

GREEDY = {"model": "tiny", "temperature": 0, "max_tokens": 12}
SAMPLED = {"temperature": 0.8, "seed": 3, "top_p": 0.9, "presence_penalty": 0.5, "frequency_penalty": 1.0}


def test_chat_is_the_engines(served):
    expected = served.engine.chat(HELLO, max_new_tokens=12, top_logprobs=2)
    answer = served.client.chat.completions.create(messages=HELLO, **GREEDY, logprobs=True, top_logprobs=2)
    (choice,) = answer.choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, "length")
    assert [each.logprob for each in choice.logprobs.content] == expected.logprobs
    tops = [[each.logprob for each in token.top_logprobs] for token in choice.logprobs.content]
    assert tops == [list(top.values()) for top in expected.top_logprobs]
    assert b"".join(bytes(each.bytes) for each in choice.logprobs.content).decode(errors="replace") == expected.text
    usage, length = answer.usage, len(expected.prompt_token_ids)
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (length, 12, length + 12)
    assert usage.prompt_tokens_details.cached_tokens == 16
    type(answer).model_validate(answer.model_dump())  # the client itself does not check


def test_sampling_options_reach_the_engine_and_streams_add_up(served):
    options = SAMPLED | {"logit_bias": {"70": 6}}
    expected = served.engine.chat(HELLO, **options, num_return_sequences=3, max_new_tokens=30, logprobs=True)
    request = {"model": "tiny", "messages": HELLO, "n": 3, "max_completion_tokens": 30, "logprobs": True, **options}
    whole = served.client.chat.completions.create(**request)
    assert [each.message.content for each in whole.choices] == [each.text for each in expected]
    chunks = list(served.client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True}))
    assert (chunks[-1].choices, chunks[-1].usage.total_tokens) == ([], whole.usage.total_tokens)
    for at, completion in enumerate(expected):
        own = [choice for chunk in chunks for choice in chunk.choices if choice.index == at]
        assert own[0].delta.role == "assistant"
        assert "".join(choice.delta.content or "" for choice in own) == completion.text
        of_content = completion.logprobs[: -1 if completion.finish_reason == "eos" else None]
        assert [each.logprob for choice in own[1:-1] for each in choice.logprobs.content] == of_content
        assert [choice.finish_reason for choice in own] == [None] * (len(own) - 1) + [whole.choices[at].finish_reason]
    for chunk in chunks:
        type(chunk).model_validate(chunk.model_dump())
    with served.client.chat.completions.stream(
        **request | {"max_completion_tokens": None, "n": 8, "stop": "a"}
    ) as stream:
        choices = stream.get_final_completion().choices
    assert [each.logprobs.content[0].logprob for each in choices[:3]] == [each.logprobs[0] for each in expected]


def test_stops_and_repeated_greedy_choices(served):
    text = served.engine.generate("the cat", max_new_tokens=12).text
    stop = next(character for character in text[2:] if character.isascii())
    choices = served.client.completions.create(prompt=["the cat", "the cat"], **GREEDY, n=2, stop=[stop]).choices
    expected = [(at, text.partition(stop)[0], "stop") for at in range(4)]
    assert [(each.index, each.text, each.finish_reason) for each in choices] == expected


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_scores_the_prompt(served, stream, max_tokens):
    engine, prompt = served.engine, "the 中文 dog é"
    score, more = engine.score(prompt, top_logprobs=1), engine.generate(prompt, max_new_tokens=3, logprobs=True)
    answer = served.client.completions.create(
        prompt=prompt, **GREEDY | {"max_tokens": max_tokens}, echo=True, logprobs=1, stream=stream
    )
    choices = [chunk.choices[0] for chunk in (answer if stream else [answer])]
    assert "".join(each.text for each in choices) == prompt + (more.text if max_tokens else "")
    logprobs = [value for each in choices for value in each.logprobs.token_logprobs]
    assert logprobs == [None, *score.logprobs, *more.logprobs[:max_tokens]]
    best = [max(top.values()) for top in choices[0].logprobs.top_logprobs[1 : len(score.logprobs) + 1]]
    assert best == [max(top.values()) for top in score.top_logprobs]
    assert choices[0].logprobs.tokens[len(score.logprobs)] == "bytes:\\xa9"


def test_offsets_pass_over_what_the_tokenizer_adds():
    with serving(tools.engine_of("sentencepiece"), name="tiny") as served:
        request = GREEDY | {"prompt": "the cat sat", "echo": True, "logprobs": 0, "max_tokens": 1}
        logprobs = served.client.completions.create(**request).choices[0].logprobs
    assert (logprobs.tokens[:3], logprobs.text_offset[:3], logprobs.text_offset[-1]) == (
        ["<s>", " the", " cat"],
        [0, 0, 3],
        11,
    )


def test_a_large_job_is_whole_and_lets_a_later_one_in(checkpoint):
    with regraft.load(checkpoint, max_requests=4) as engine, serving(engine, name="tiny") as served:
        prompts = [[5 + at] * 300 for at in range(60)]
        expected = [each.text for each in engine.generate(prompts, max_new_tokens=12, progress=False) for _ in range(3)]
        assert [
            each.text for each in served.client.completions.create(prompt=prompts, **GREEDY, n=3).choices
        ] == expected
        before, large = engine.stats.generated_tokens, ENDLESS | {"prompt": ["a"] * 2000, "max_tokens": 50}
        with slow_steps(engine, 0.001), sent(served.server.port, large):
            until(lambda: engine.stats.generated_tokens > before)
            served.client.completions.create(prompt="b", **GREEDY)
            assert engine.stats.generated_tokens < before + 2000 * 50


def test_formats_hold_random_weights_to_json(served):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    format = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema | {"additionalProperties": False}}}
    answer = served.client.chat.completions.create(model="tiny", messages=HELLO, response_format=format)
    assert json.loads(answer.choices[0].message.content) in ({"ok": True}, {"ok": False})
    answer = served.client.chat.completions.create(messages=HELLO, **GREEDY, response_format={"type": "json_object"})
    assert answer.choices[0].message.content.startswith("{")


def test_parts_and_the_developers_role(served):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    answer = served.client.chat.completions.create(messages=[{"role": "developer", "content": parts}], **GREEDY)
    expected = served.engine.chat([{"role": "system", "content": "one\ntwo"}], max_new_tokens=12)
    assert answer.choices[0].message.content == expected.text


def test_embeddings(served):
    texts = [f"the cat {number}" for number in range(70)]
    expected = served.engine.embed(texts, "mean", normalize=True, progress=False)
    for format in (openai.omit, "float"):
        answer = served.client.embeddings.create(model="tiny", input=texts, encoding_format=format)
        assert torch.equal(torch.tensor([each.embedding for each in answer.data]), expected)
    assert answer.usage.prompt_tokens == sum(map(len, served.engine.tokenizer(texts).input_ids))
    (short,) = served.client.embeddings.create(model="tiny", input=[5, 6], dimensions=4).data
    assert (len(short.embedding), math.hypot(*short.embedding)) == (4, pytest.approx(1))


@pytest.mark.parametrize("name", ["qwen3", "gpt-oss"])
def test_a_named_tool_is_called_in_a_stream_too(name):
    choice = {"type": "function", "function": {"name": "visit"}}
    request = {"model": "m", "messages": HELLO, "tools": tools.TOOLS, "tool_choice": choice, "seed": 1}
    with serving(tools.engine_of(name), name="m") as served:
        (whole,) = served.client.chat.completions.create(**request).choices
        with served.client.chat.completions.stream(**request) as stream:
            (streamed,) = stream.get_final_completion().choices
        result = {"role": "tool", "tool_call_id": streamed.message.tool_calls[0].id, "content": "fine"}
        served.client.chat.completions.create(**request | {"messages": [*HELLO, streamed.message, result]})
    for each in (whole, streamed):
        (call,) = each.message.tool_calls
        assert (each.finish_reason, each.message.content, call.function.name) == ("tool_calls", None, "visit")
        assert call.function.arguments == whole.message.tool_calls[0].function.arguments
        tools.Visit.model_validate_json(call.function.arguments)


def test_adapters_are_models(served, checkpoint, tmp_path):
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(checkpoint), config).save_pretrained(tmp_path)
    served.engine.load_adapter(tmp_path, "org/tuned")
    assert [model.id for model in served.client.models.list()] == ["tiny", "org/tuned"]
    assert served.client.models.retrieve("org/tuned").id == "org/tuned"
    answer = served.client.completions.create(prompt="the", **GREEDY | {"model": "org/tuned"}, logprobs=0)
    expected = served.engine.generate("the", adapter="org/tuned", max_new_tokens=12, logprobs=True)
    assert (answer.model, answer.choices[0].logprobs.token_logprobs) == ("org/tuned", expected.logprobs)
    served.engine.unload_adapter("org/tuned")
    with pytest.raises(openai.NotFoundError) as caught:
        served.client.completions.create(prompt="the", model="org/tuned")
    assert caught.value.code == "model_not_found"


def test_it_follows_training_and_ends_with_its_engine():
    model, tokens = tiny_model("llama").train(), [5, 9, 200, 31]
    optimizer, engine = torch.optim.AdamW(model.parameters(), 0.01), regraft.wrap(model, byte_level())
    with serving(engine, name="tiny") as served:
        request = {"prompt": tokens, "echo": True, "logprobs": 0, **GREEDY | {"max_tokens": 0}}
        stream = served.client.completions.create(prompt="a", **GREEDY | {"max_tokens": 100}, stream=True)
        for _ in range(3):
            model(torch.tensor([tokens]), labels=torch.tensor([tokens])).loss.backward()
            optimizer.step()
            scores = served.client.completions.create(**request).choices[0].logprobs.token_logprobs[1:]
            expected = model(torch.tensor([tokens])).logits[0].log_softmax(-1)[range(3), tokens[1:]]
            assert scores == pytest.approx(expected.tolist(), abs=2e-3)
        assert list(stream)[-1].choices[0].finish_reason
        assert model.training
        engine.close()
        served.server.wait()


def test_a_write_during_the_self_check_is_no_mismatch_and_takes_no_rebuild(monkeypatch):
    model, check, writes = tiny_model("llama"), PagedModel.of, iter([0.5, 0.5])

    def across_a_step(*arguments):
        if change := next(writes, None):
            model.model.norm.weight.data += change
            raise MismatchError("the two sides differ")
        return check(*arguments)

    monkeypatch.setattr(PagedModel, "of", across_a_step)
    engine, tokens = regraft.wrap(model, strict=True), [5, 9, 200, 31]
    expected = model(torch.tensor([tokens])).logits[0].log_softmax(-1)[range(3), tokens[1:]]
    assert engine.score(tokens).logprobs == pytest.approx(expected.tolist(), abs=2e-3)
    assert (next(writes, None), engine._loop.lifecycle.builds, engine.report.replayed) == (None, 1, True)


@pytest.mark.parametrize(
    ("path", "body", "param", "cause"),
    [
        ("chat/completions", {}, "messages", "Missing required"),
        ("chat/completions", {"messages": []}, "messages", "at least 1"),
        ("chat/completions", {"messages": [{"role": "robot", "content": "a"}]}, "messages[0].role", "'user'"),
        ("chat/completions", {"messages": [{"role": "user"}]}, None, 'no "content"'),
        ("chat/completions", {"messages": HELLO, "temperature": 3}, "temperature", "less than or equal to 2"),
        ("chat/completions", {"messages": HELLO, "web_search_options": {}}, "web_search_options", "Unsupported"),
        ("chat/completions", {"messages": HELLO, "top_logprobs": 1}, "top_logprobs", "needs logprobs"),
        ("chat/completions", {"messages": HELLO, "tools": tools.TOOLS}, None, "ignores tools"),
        ("chat/completions", {"messages": HELLO, "reasoning_effort": "low"}, None, "ignores"),
        ("chat/completions", {"messages": HELLO, "logit_bias": {"999": 1}, "stream": True}, None, "vocabulary"),
        ("completions", {"prompt": [[1], "a"]}, "prompt[0]", "Invalid"),
        ("completions", {"prompt": [1, -1]}, "prompt[1]", "greater than"),
        ("completions", {"prompt": ["a"] * 2049}, "prompt", "at most 2048"),
        ("completions", {"prompt": "a", **dict.fromkeys(map(str, range(9999)))}, "0", "Unsupported"),
        (
            "chat/completions",
            {"messages": [{"role": "user", "content": [{"type": "text", "text": "a", "b": 1}]}]},
            "messages[0].content[0].b",
            "Unsupported",
        ),
        ("completions", {"prompt": [5] * 4096}, None, "context length is 4096"),
        ("completions", {"prompt": ["a"] * 17, "n": 128}, "n", "at most 2,048"),
        ("completions", {"prompt": "a", "suffix": "b"}, "suffix", "Invalid"),
        ("completions", {"prompt": "a", "best_of": 2}, "best_of", "equals n"),
        ("embeddings", {"input": "a", "dimensions": 9999}, "dimensions", "at most"),
        ("rerank", {"query": "a", "documents": ["b"]}, None, "no classification head"),
    ],
)
def test_refusals_name_the_cause(served, path, body, param, cause):
    error = served.refusal(f"/v1/{path}", json=body)
    assert (error["param"], error["type"]) == (param, "invalid_request_error")
    assert cause in error["message"]


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff\xfe", b"[" * 100_000, b'{"prompt": "\\ud800"}', b'{"prompt": "a", "top_p": NaN}']
)
def test_malformed_bodies(served, body):
    served.refusal("/v1/completions", content=body, headers={"Content-Type": "application/json"})


def test_other_routes(served):
    assert served.http.get("/health").json() == {"status": "ok"}
    served.refusal("/v1/nothing", 404)
    served.refusal("/v1/models", 405)
    assert "Content-Type" in served.refusal("/v1/completions", data={"prompt": "a"})["message"]
    served.client.completions.create(prompt="a", **GREEDY)
    metrics = served.http.get("/metrics").text
    assert 'regraft_requests_total{route="/v1/completions",status="200"}' in metrics
    assert f"regraft_generated_tokens_total {float(served.engine.stats.generated_tokens)}" in metrics
    assert "nothing" not in metrics
