"""Tool calls and reasoning, with each family's real chat template and a tiny model that writes what it is told."""

import asyncio
import functools
import json
from importlib import resources
from typing import Literal, NamedTuple

import jsonschema
import numpy as np
import pydantic
import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import regraft
from regraft import RequestError
from tests.text import toy_tokenizers


class Place(pydantic.BaseModel):
    floor: Literal[1, 2]


class Visit(pydantic.BaseModel):
    place: Place
    unit: Literal["C", "F"]
    early: bool


WEATHER = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
PING = {"type": "object", "properties": {"loud": {"type": "boolean"}}, "required": ["loud"]}
SCHEMAS = {"weather": WEATHER, "visit": Visit.model_json_schema(), "ping": PING}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Does it.", "parameters": schema}}
    for name, schema in SCHEMAS.items()
]
USER = {"role": "user", "content": "Hello"}
ARGUMENTS = {"city": "中文 123", "days": 3}
TEXT = json.dumps(ARGUMENTS, ensure_ascii=False)
OBJECT = f'{{"name": "weather", "arguments": {TEXT}}}'
CALL = {"type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
# As Granite 3's, which asks for calls in words and renders none.
GRANITE = (
    "{% if tools %}Respond with <|tool_call|> and a list. {{ tools | tojson }}{% endif %}"
    "{% for m in messages %}{{ '<s>' + m.role + ':' + m.content + '</s>' }}{% endfor %}<s>assistant:"
)
XML = "<tool_call>\n<function=weather>\n<parameter=city>\n中文 123\n</parameter>\n<parameter=days>\n3\n</parameter>\n"


class Family(NamedTuple):
    template: str
    call: str
    special: str = ""
    added: str = ""
    two_calls: str | None = None
    thinking: str | None = None  # around THOUGHT


HERMES_CALL, XML_CALL = f"<tool_call>\n{OBJECT}\n</tool_call>", f"{XML}</function>\n</tool_call>"
QWEN_TOKENS, MISTRAL_CALL = "<tool_call> </tool_call> <think> </think>", f"[TOOL_CALLS]weather[ARGS]{TEXT}"
FAMILIES = {
    "hermes": Family("qwen2_5", HERMES_CALL, two_calls=f"{HERMES_CALL}\n{HERMES_CALL}"),
    "qwen3": Family("qwen3", HERMES_CALL, added=QWEN_TOKENS, thinking="<think>\nTHOUGHT\n</think>\n\n"),
    "qwen3.5": Family("qwen3_5_think", XML_CALL, "", QWEN_TOKENS, f"{XML_CALL}\n{XML_CALL}", "THOUGHT\n</think>\n\n"),
    "llama": Family("llama3_1", f'{{"name": "weather", "parameters": {TEXT}}}', "<|python_tag|>"),
    "mistral": Family(
        "mistral_medium_3_5",
        MISTRAL_CALL,
        "[TOOL_CALLS] [ARGS] [THINK] [/THINK]",
        two_calls=MISTRAL_CALL * 2,
        thinking="[THINK]THOUGHT[/THINK]",
    ),
    "granite": Family(GRANITE, f"<|tool_call|>[{OBJECT}]", "<|tool_call|>", "", f"<tool_call>[{OBJECT}, {OBJECT}]"),
    "gpt-oss": Family(
        "gptoss",
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{TEXT}",
        "<|channel|> <|message|> <|constrain|> <|start|> <|end|>",
        thinking="<|channel|>analysis<|message|>THOUGHT<|end|><|start|>assistant",
    ),
}
each_family = pytest.mark.parametrize("name", FAMILIES)


@functools.cache
def engine_of(name):
    if name in FAMILIES:
        family, tokenizer = FAMILIES[name], toy_tokenizers.byte_level()
        file = resources.files("trl") / "chat_templates" / f"{family.template}.jinja"
        tokenizer.chat_template = family.template if "{" in family.template else file.read_text(encoding="utf-8")
        tokenizer.add_special_tokens({"extra_special_tokens": family.special.split()})
        tokenizer.add_tokens(family.added.split())
    else:
        tokenizer = getattr(toy_tokenizers, name)()
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 4096, "num_hidden_layers": 1}
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(hidden_size=16, intermediate_size=16, num_attention_heads=1, **sizes)).eval()
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    return regraft.wrap(model, tokenizer, frozen=True)


def writing(engine, output):
    """A processor that prefers this text or these tokens, and then EOS, wherever a constraint allows them."""
    tokens = engine.tokenizer.encode(output, add_special_tokens=False) if isinstance(output, str) else output
    script, starts = [*tokens, engine.tokenizer.eos_token_id], []

    def prefer(input_ids, scores):
        starts.append(input_ids.shape[1])
        scores[0, script[min(input_ids.shape[1] - starts[0], len(tokens))]] += 1e4
        return scores

    return prefer


def reply(name, output, messages=(USER,), **options):
    """The message, after a check that a stream adds up to it."""
    engine, options = engine_of(name), {"tools": TOOLS, "max_new_tokens": 400} | options
    message = engine.chat(list(messages), logits_processor=writing(engine, output), **options).message
    pieces = list(engine.stream(list(messages), logits_processor=writing(engine, output), **options))
    joined = {"role": "assistant", "content": ""}
    for key, part in (item for piece in pieces for item in piece.delta.items()):
        joined[key] = joined[key] + part if key in joined else part
    assert joined == message == pieces[-1].completion.message
    return message


def start_of(name, thought=""):
    """Qwen3.5's prompt leaves the thinking open."""
    return FAMILIES[name].thinking.replace("THOUGHT", thought) if thought or name == "qwen3.5" else ""


def answer(name, text):
    return "<|channel|>final<|message|>" * (name == "gpt-oss") + text


@each_family
def test_calls_are_parsed(name):
    family, start = FAMILIES[name], start_of(name)
    assert reply(name, start + family.call) == {"role": "assistant", "content": "", "tool_calls": [CALL]}
    if family.two_calls:
        expected = {"role": "assistant", "content": "On it.", "tool_calls": [CALL] * 2}
        assert reply(name, f"{start}On it.{family.two_calls}") == expected
        assert reply(name, start + family.two_calls, parallel_tool_calls=False)["tool_calls"] == [CALL]


@each_family
def test_content_is_kept_as_it_is(name):
    text = 'A {"name": "x"} <b> and a <think>\n tag. \n'
    assert reply(name, start_of(name) + answer(name, text)) == {"role": "assistant", "content": text}
    assert reply(name, start_of(name) + answer(name, "one two. three"), stop_strings="two.")["content"] == "one "


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.thinking])
def test_reasoning_is_parsed_and_streams_before_the_end(name):
    start, thought = start_of(name, "So it is."), {"role": "assistant", "reasoning_content": "So it is."}
    assert reply(name, start + answer(name, "Yes."), tools=None) == thought | {"content": "Yes."}
    assert reply(name, start + FAMILIES[name].call) == thought | {"content": "", "tool_calls": [CALL]}
    assert reply(name, start.partition(" it")[0]) == thought | {"reasoning_content": "So", "content": ""}
    engine = engine_of(name)
    *early, _ = engine.stream([USER], logits_processor=writing(engine, start + answer(name, "Yes.")))
    assert "".join(piece.delta.get("reasoning_content", "") for piece in early) == "So it is."
    assert "".join(piece.delta.get("content", "") for piece in early) == "Yes."


@each_family
def test_a_call_that_is_cut_off_is_content(name):
    family = FAMILIES[name]
    message = reply(name, start_of(name, "So." * bool(family.thinking)) + family.call.partition("123")[0])
    assert "tool_calls" not in message
    assert "weather" in message["content"]
    assert message["content"].endswith("中文 ")
    assert message.get("reasoning_content") == (family.thinking and "So.")


def test_other_spellings():
    assert reply("granite", f"<tool_call>[{OBJECT}}}] Done.") == reply("granite", f"Done.<tool_call>[{OBJECT}]")
    assert reply("granite", "<tool_call>[]") == {"role": "assistant", "content": ""}
    assert reply("granite", "<tool_call>[1]")["content"] == "<tool_call>[1]"
    assert reply("granite", "<tool_call>[]", tools=None)["content"] == "<tool_call>[]"
    assert reply("llama", f"<|python_tag|>{FAMILIES['llama'].call}")["tool_calls"] == [CALL]
    assert reply("gpt-oss", f" to=functions.weather<|channel|>commentary json<|message|>{TEXT}")["tool_calls"] == [CALL]


@pytest.mark.parametrize("name", ["mistral_v7", "tekken"])
def test_mistrals_own_tokenizer(name, monkeypatch):
    monkeypatch.setattr(toy_tokenizers, "mistral_v7", toy_tokenizers.mistral, raising=False)
    tokenizer = engine_of(name).tokenizer
    tokens = [
        tokenizer.convert_tokens_to_ids("[TOOL_CALLS]"),
        *tokenizer.encode(f"[{OBJECT}]", add_special_tokens=False),
    ]
    message = reply(name, tokens)
    assert message["tool_calls"] == [CALL]
    assert reply(name, "Sunny", [USER, message, {"role": "tool", "content": "sun"}])["content"] == "Sunny"
    assert reply(name, "No", tool_choice={"function": {"name": "ping"}})["tool_calls"][0]["function"]["name"] == "ping"


@each_family
def test_openais_history_renders_as_transformers_own(name):
    def prompt(assistant):
        result = {"role": "tool", "tool_call_id": "call_1", "content": "sun"}
        completion = engine_of(name).chat([USER, assistant, result], tools=TOOLS, max_new_tokens=1)
        return engine_of(name).tokenizer.decode(completion.prompt_token_ids)

    theirs = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": json.dumps(ARGUMENTS)}}
    text = prompt({"role": "assistant", "content": None, "tool_calls": [theirs], "refusal": None, "annotations": []})
    assert text == prompt({"role": "assistant", "content": "", "tool_calls": [CALL]})
    assert text.count("中文 123") == 1
    assert "None" not in text.partition("Hello")[2]


def test_a_template_that_wants_arguments_as_text():
    template = (resources.files("trl") / "chat_templates" / "deepseekv3.jinja").read_text(encoding="utf-8")
    call = {"type": "function", "function": {"name": "weather", "arguments": TEXT}}
    messages = [USER, {"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": "sun"}]
    engine = engine_of("hermes")
    completion = engine.chat(messages, chat_template_kwargs={"chat_template": template}, max_new_tokens=1)
    assert TEXT in engine.tokenizer.decode(completion.prompt_token_ids)


@each_family
def test_tool_choice_is_enforced_on_random_weights(name):
    engine, sampling = engine_of(name), {"temperature": 1.0, "seed": 0, "num_return_sequences": 6}
    named = {"type": "function", "function": {"name": "visit"}}
    for choice, tools, expected in ((named, TOOLS, {"visit"}), ("required", TOOLS[1:], {"visit", "ping"})):
        completions = engine.chat([USER], tools=tools, tool_choice=choice, **sampling, progress=False)
        calls = [call["function"] for each in completions for call in each.message["tool_calls"]]
        assert {call["name"] for call in calls} <= expected
        assert choice == "required" or len(calls) == 6
        assert not any(each.message["content"] for each in completions)
        for call in calls:
            jsonschema.validate(call["arguments"], SCHEMAS[call["name"]])


@each_family
def test_auto_leaves_prose_and_good_calls_alone_and_mends_bad_ones(name):
    family = FAMILIES[name]
    start = start_of(name, "So." * bool(family.thinking))
    for output in (start + answer(name, "Hi {there} <b>"), start + family.call, f"{start}{family.call}\n"):
        assert reply(name, output, tool_choice="auto") == reply(name, output)
    bad = start + family.call.replace("weather", "ping" if name == "llama" else "weather")
    (call,) = reply(name, bad, tools=TOOLS[2:], tool_choice="auto", parallel_tool_calls=False)["tool_calls"]
    assert call["function"]["name"] == "ping"
    jsonschema.validate(call["function"]["arguments"], PING)


@each_family
def test_auto_with_a_schema_gives_a_call_or_that_json(name):
    options = {"tool_choice": "auto", "json_schema": PING | {"additionalProperties": False}}
    assert reply(name, answer(name, '{"loud": true}'), **options) == {"role": "assistant", "content": '{"loud": true}'}
    assert reply(name, FAMILIES[name].call, **options)["tool_calls"] == [CALL]


def test_llamas_json_answers_are_no_calls():
    person, text = {"type": "object", "properties": {"name": {"type": "string"}}}, '{"name": "weather", "age": 3}'
    for options in ({}, {"tool_choice": "auto"}, {"tool_choice": "auto", "json_schema": person}):
        assert reply("llama", text, **options) == {"role": "assistant", "content": text}
    assert "tool_calls" not in reply("llama", '{"name":"other","parameters":{}}', tool_choice="auto")
    assert reply("llama", "; ".join([FAMILIES["llama"].call] * 2))["tool_calls"] == [CALL] * 2


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "gpt-oss"])
def test_auto_lets_thinking_mention_a_call(name):
    start = start_of(name, thought := "Use <tool_call> or to=functions.x here.")
    for rest in (answer(name, "No."), FAMILIES[name].call):
        assert reply(name, start + rest, tool_choice="auto") == reply(name, start + rest)
    message = reply(name, start + FAMILIES[name].call, tools=TOOLS[2:], tool_choice="auto", parallel_tool_calls=False)
    assert (message["reasoning_content"], message["tool_calls"][0]["function"]["name"]) == (thought, "ping")


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Tree(pydantic.BaseModel):
    value: Cat | Dog = pydantic.Field(discriminator="kind")
    child: "Tree | None" = None


def holding(schema, **others):
    return {"type": "object", "properties": {"value": schema, **others}, "required": ["value"]}


@pytest.mark.parametrize("choice", [None, "required"])
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (Tree.model_json_schema(), {"kind": "dog"}),
        (holding({"enum": [1, 2]}), 2),
        (holding({"anyOf": [{"enum": ["a"]}, {"type": "null"}]}), None),
        (holding({}), [1]),
        (holding({"type": "integer", "nullable": True}), None),
        (holding({"anyOf": [{"type": "integer"}, {"type": "array"}], "nullable": True}), None),
        ({"type": "object", "allOf": [holding({"type": "integer"})]}, 3),
        (holding({"$ref": "#/properties/other"}, other={"type": "integer"}), 3),
        (holding({"type": "string", "pattern": r"^(?!\.)a"}), "a </parameter> </tool_call> <tool_call> b"),
        ({"type": "object", "additionalProperties": {"type": "string"}}, "a"),
    ],
)
def test_arguments_have_their_schemas_types(schema, value, choice):
    options = {"tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}], "tool_choice": choice}
    text = value if isinstance(value, str) else json.dumps(value)
    as_xml = f"<tool_call>\n<function=f>\n<parameter=value>\n{text}\n</parameter>\n</function>\n</tool_call>"
    as_json = json.dumps({"name": "f", "arguments": {"value": value}})
    outputs = {"hermes": f"<tool_call>\n{as_json}\n</tool_call>", "granite": f"<tool_call>[{as_json}]"}
    for name, output in (outputs | {"qwen3.5": start_of("qwen3.5") * (not choice) + as_xml}).items():
        (call,) = reply(name, output, **options)["tool_calls"]
        assert call["function"]["arguments"] == {"value": value}


def test_a_call_that_would_lose_arguments_is_content():
    unclosed = XML_CALL.replace("3\n</parameter>", "3")
    assert reply("qwen3.5", start_of("qwen3.5") + unclosed)["content"] == unclosed
    assert "tool_calls" not in reply("hermes", '<tool_call>\n{"name": "weather", "city": "x"}\n</tool_call>')
    assert reply("hermes", f"Before.\n{HERMES_CALL}\nAfter.")["content"] == "Before.\nAfter."
    assert reply("qwen3", "<think>\nSo.\n</think>\n\n    code")["content"] == "    code"


def test_a_regex_may_lay_out_the_thinking():
    message = reply("qwen3.5", "So.</think>yes", tools=None, regex=r"[^<]{0,50}</think>(yes|no)")
    assert message == {"role": "assistant", "content": "yes", "reasoning_content": "So."}


@each_family
def test_a_history_with_two_calls_keeps_both(name):
    calls = [{"id": x, "function": {"name": "weather", "arguments": {"city": x}}} for x in ("Paris", "Rome")]
    results = [
        {"role": "tool", "tool_call_id": city, "content": [{"type": "text", "text": text}]}
        for city, text in (("Paris", "SUN"), ("Rome", "RAIN"))
    ]
    tools = np.array([{"type": "function", "function": {"name": "weather", "parameters": WEATHER}}])
    messages = [USER, {"role": "assistant", "content": None, "tool_calls": calls}, *results]
    text = engine_of(name).tokenizer.decode(
        engine_of(name).chat(messages, tools=tools, max_new_tokens=1).prompt_token_ids
    )
    assert text.index("Paris") < text.index("Rome") < text.index("RAIN") > text.index("SUN")
    assert "'text'" not in text


def test_none_rules_calls_out():
    engine = engine_of("qwen3")
    completion = engine.chat([USER], tools=TOOLS, tool_choice="none", logits_processor=writing(engine, HERMES_CALL))
    assert engine.tokenizer.convert_tokens_to_ids("<tool_call>") not in completion.token_ids
    assert "tool_calls" not in completion.message


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tool_choice": "any"}, "tool_choice must be"),
        ({"tool_choice": {"function": {"name": "other"}}}, "'other', and tools has no such"),
        ({"tool_choice": "required", "tools": None}, "asks for a call"),
        ({"tool_choice": "required", "regex": "a"}, "Leave one out"),
        ({"tool_choice": "required", "num_beams": 2}, "beam search"),
        ({"parallel_tool_calls": 1}, "True or False"),
        ({"tool_choice": "required", "tools": [{"name": "f", "parameters": {"type": "no"}}]}, "tool's schema"),
        ({"tool_choice": "required", "tools": [{"name": "f", "parameters": [1]}]}, "must be a JSON schema"),
        ({"tool_choice": "required", "tools": [{"name": 'f"'}]}, "name may have"),
        ({"tool_choice": "required", "chat_template_kwargs": {"chat_template": "{{ tools }}"}}, "cannot be enforced"),
    ],
)
def test_choices_that_cannot_be_met(options, cause):
    with pytest.raises(RequestError, match=cause):
        engine_of("hermes").chat([USER], **{"tools": TOOLS} | options)


def test_a_tokenizers_own_response_template_streams(monkeypatch):
    from trl.chat_template_utils import qwen3_template

    engine = engine_of("qwen3")
    monkeypatch.setattr(engine.tokenizer, "response_template", qwen3_template, raising=False)
    output = f"<think>\n So it is.\n</think>\n\n On it. \n{HERMES_CALL}END"
    pieces = list(engine.stream([USER], tools=TOOLS, stop_strings="END", logits_processor=writing(engine, output)))
    message = pieces[-1].completion.message
    assert message["tool_calls"] == [CALL] == pieces[-1].delta["tool_calls"]
    for key in ("reasoning_content", "content"):
        assert "".join(piece.delta.get(key, "") for piece in pieces) == message[key]
    assert "".join(piece.delta.get("reasoning_content", "") for piece in pieces[:-1]) == "So it is."
    cut_off = reply("qwen3", output.partition("123")[0])
    assert cut_off["reasoning_content"] == "So it is."
    assert cut_off["content"].startswith("On it. \n" + HERMES_CALL.partition("123")[0])


def test_a_cut_off_call_under_an_own_template_with_special_markers(monkeypatch):
    from trl.chat_template_utils import gptoss_template

    def joined(key, output):
        pieces = list(engine.stream([USER], tools=TOOLS, max_new_tokens=99, logits_processor=writing(engine, output)))
        text = "".join(piece.delta.get(key, "") for piece in pieces)
        assert text == pieces[-1].completion.message.get(key, "")
        return text

    engine = engine_of("gpt-oss")
    monkeypatch.setattr(engine.tokenizer, "response_template", gptoss_template, raising=False)
    output = start_of("gpt-oss", "So it is.") + FAMILIES["gpt-oss"].call.partition("123")[0]
    assert (joined("thinking", output), joined("content", output)) == ("So it is.", "")

    calls = {"open": "<|start|>", "close": "<|end|>", "content": "json", "repeats": True}
    fields = {"content": {"close": "</s>", "content": "text"}, "tool_calls": calls}
    monkeypatch.setattr(engine.tokenizer, "response_template", {"start_anchor": "assistant", "fields": fields})
    assert joined("content", 'A<|start|>{"na') == 'A{"na'
    assert joined("content", 'A<|end|>B<|start|>{"na') == 'A<|end|>B{"na'


def test_achat_and_the_logprobs_of_pieces():
    engine, options = engine_of("hermes"), {"max_new_tokens": 12, "top_logprobs": 2}
    expected, pieces = engine.chat([USER], **options), list(engine.stream([USER], **options))
    assert asyncio.run(engine.achat([USER], **options)).token_ids == expected.token_ids
    assert [each.index for each in asyncio.run(engine.achat([[USER], [USER]], **options))] == [0, 1]
    assert [value for piece in pieces for value in piece.logprobs] == expected.logprobs
    assert [top for piece in pieces for top in piece.top_logprobs] == expected.top_logprobs


def test_scores_name_the_likeliest_tokens():
    engine, tokens = engine_of("hermes"), [5, 9, 200, 31, 7]
    with torch.no_grad():
        values, ids = engine.model(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1).topk(3)
    score = engine.score(tokens, top_logprobs=3)
    assert [list(top) for top in score.top_logprobs] == ids.tolist()
    assert torch.allclose(torch.tensor([list(top.values()) for top in score.top_logprobs]), values, atol=2e-3)
    assert engine.score(tokens).top_logprobs is None
    with pytest.raises(RequestError, match="top_logprobs must be"):
        engine.score(tokens, top_logprobs=-1)
