import json
import re
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import regraft
from regraft.text import joins
from tests.conform import TOLERANCE, deviation
from tests.text.toy_tokenizers import byte_level
from tests.zoo import tiny_model

OPTIONS = {"temperature": 1.0, "seed": 0, "max_new_tokens": 200, "progress": False}
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "sizes": {"type": "array", "items": {"type": "integer", "minimum": -5, "maximum": 99}, "maxItems": 3},
    },
    "required": ["name", "sizes"],
    "additionalProperties": False,
}


class Pet(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat", "dög"]
    tame: bool


class Boat(pydantic.BaseModel):
    kind: Literal["boat"] = "boat"
    sails: bool = False


class Cart(pydantic.BaseModel):
    kind: Literal["cart", "wagon"] = "cart"
    tows: "Vehicle | None" = None


Vehicle = Annotated[Boat | Cart, pydantic.Field(discriminator="kind")]


class Trip(pydantic.BaseModel):
    by: Vehicle


@pytest.fixture(scope="module")
def tokenizer():
    """It has fewer tokens than the model, as many do."""
    tokens = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="<pad>")


@pytest.fixture(scope="module")
def engine(tokenizer):
    return regraft.wrap(tiny_model("jamba"), tokenizer)


def test_each_request_of_a_batch_follows_its_own_constraint(engine, tokenizer):
    choices = ['a "b"', "a|b\\", "né.*\n", "a"]
    constraints = [
        {"json_schema": SCHEMA},
        {"json_schema": Pet},
        {"regex": r"[0-9]{2}-[a-c]{1,4}"},
        {"choices": choices},
    ]
    samplings = [regraft.Sampling(**each) for each in constraints] * 12
    completions = engine.generate(["Go:"] * 48, samplings, **OPTIONS | {"seed": None, "temperature": 3.0})
    assert {completion.finish_reason for completion in completions} == {"eos"}
    texts = [completion.text for completion in completions]
    for text in texts[0::4]:
        jsonschema.validate(json.loads(text), SCHEMA)
    assert all(Pet.model_validate_json(text) for text in texts[1::4])
    assert all(re.fullmatch(r"[0-9]{2}-[a-c]{1,4}", text) for text in texts[2::4])
    assert set(texts[3::4]) <= set(choices)


def test_filters_choose_among_allowed_tokens_and_a_cut_is_marked(engine):
    assert engine.generate("Go:", choices=["yes", "no"], top_k=1, repetition_penalty=1.3, **OPTIONS).text in (
        "yes",
        "no",
    )
    cut = engine.generate("Go:", json_schema=SCHEMA, max_new_tokens=5)
    assert (cut.text, cut.finish_reason) == ('{"nam', "length")


def test_speculation_and_forks_change_nothing(engine, tokenizer):
    speculating = regraft.wrap(engine.model, tokenizer, speculation="ngram")
    prompt = '{"name": "x", "sizes": [1]}'
    results = [
        each.generate(prompt, json_schema=SCHEMA, num_return_sequences=3, **OPTIONS) for each in (engine, speculating)
    ]
    assert [each.text for each in results[0]] == [each.text for each in results[1]]
    assert speculating.stats.accepted_tokens


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"json_schema": {"type": "strnig"}}, "strnig"),
        ({"json_schema": {"$ref": "#/$defs/absent"}}, "absent"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "json_schema"),
        ({"json_schema": "{"}, "json_schema must be"),
        ({"regex": "(a"}, "regex is not valid"),
        ({"regex": "a\\"}, "lone backslash"),
        ({"json_schema": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "write anyOf"),
        ({"json_schema": {"const": "\ud800"}}, "json_schema is not valid"),
        ({"choices": []}, "choices must be"),
        ({"choices": "yes"}, "choices must be"),
        ({"choices": ["a"], "regex": "a"}, "exclude each other"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos"),
        ({"regex": "a", "min_new_tokens": 5}, "min_new_tokens"),
    ],
)
def test_a_bad_constraint_is_refused_before_any_work(engine, fields, cause):
    steps = engine.stats.steps
    with pytest.raises(regraft.RequestError, match=cause):
        engine.generate("Go:", **fields)
    assert engine.stats.steps == steps


def test_a_checkpoint_cannot_force_tokens_past_the_constraint(tokenizer):
    model = tiny_model("llama")
    model.generation_config.update(forced_eos_token_id=2, min_length=30, eos_token_id=2)
    engine = regraft.wrap(model, tokenizer)
    assert engine.generate("Go:", json_schema=SCHEMA, max_new_tokens=5).finish_reason == "length"
    assert engine.generate("Go:", choices=["yes"]).text == "yes"


@pytest.mark.parametrize("schema", [Trip, Vehicle, pydantic.TypeAdapter(Trip)], ids=["model", "union", "adapter"])
def test_a_pydantic_type_gives_its_tags_and_only_its_own_fields(engine, schema):
    reader = schema if isinstance(schema, pydantic.TypeAdapter) else pydantic.TypeAdapter(schema)
    for completion in engine.generate("Go:", json_schema=schema, num_return_sequences=8, **OPTIONS):
        value = reader.validate_json(completion.text)
        assert reader.dump_python(value, exclude_unset=True) == json.loads(completion.text)


def test_a_tagged_union_in_a_plain_schema_writes_its_tag(engine):
    schema = Trip.model_json_schema()
    assert engine.generate("Go:", json_schema=schema, max_new_tokens=16).text == '{"by": {"kind": '
    assert schema == Trip.model_json_schema()


def test_thousands_of_choices(engine):
    choices = [f"item {number}" for number in range(3000)]
    assert engine.generate("Go:", choices=choices).text in choices
    assert json.loads(engine.generate("Go:", json_schema={"enum": choices}).text) in choices


def test_an_interrupt_inside_llguidance_is_still_an_interrupt(engine, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patches:
        patches.setattr(joins, "encode", interrupt)
        with pytest.raises(KeyboardInterrupt):
            engine.generate("Go:", regex="[ab]interrupted")
    assert engine.generate("Go:", regex="[ab]interrupted").text.endswith("interrupted")


THINKING = {"open": "<think>", "close": "</think>"}


@pytest.mark.parametrize(
    ("opening", "fields", "added"),
    [
        ("<think>\n", {"thinking": THINKING, "content": {"close": "</s>"}}, "\n</think>\n\n"),
        ("<think>\n", None, "\n</think>\n\n"),
        ("<think>\n\n</think>\n\n", {"thinking": THINKING, "content": {"close": "</s>"}}, ""),
        ("(hm ", {"plan": {"open": "(hm", "close": ")"}, "content": {"open": "=", "close": "</s>"}}, ")="),
    ],
    ids=["open", "no response template", "closed", "other markers"],
)
def test_a_constrained_reply_is_content(opening, fields, added):
    tokenizer = byte_level()
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = "{{ messages[0].content }} assistant:{{ opening }}"
    tokenizer.response_template = fields and {"start_anchor": "assistant:", "fields": fields}
    chatting = regraft.wrap(tiny_model("llama", num_hidden_layers=1), tokenizer)
    options = {"chat_template_kwargs": {"opening": opening}, "json_schema": {"const": "<think> </s>"}, "logprobs": True}
    messages = [{"role": "user", "content": "cat"}]
    completion = chatting.chat(messages, **options)
    assert completion.message == {"role": "assistant", "content": '"<think> </s>"'}
    assert completion.text == completion.message["content"]
    assert tokenizer.decode(completion.prompt_token_ids) == f"cat assistant:{opening}{added}"
    assert deviation(chatting.model, completion.prompt_token_ids, completion, greedy=False) < TOLERANCE
    assert list(chatting.stream(messages, **options))[-1].completion.message == completion.message
    if fields and added.strip() == "</think>":
        options |= {"json_schema": None, "regex": "hm</think>yes"}
        assert chatting.chat(messages, **options).message == {"role": "assistant", "thinking": "hm", "content": "yes"}


def test_open_thinking_is_closed_in_each_format():
    tokenizer = byte_level()
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}:{% endfor %}{{ opening }}"
    chatting = regraft.wrap(tiny_model("llama", num_hidden_layers=1), tokenizer)
    question = {"role": "user", "content": "use <think>"}

    def prompt(opening, *replies):
        options = {"chat_template_kwargs": {"opening": opening}, "choices": ["a"]}
        return tokenizer.decode(chatting.chat([question, *replies], **options).prompt_token_ids)

    for opening, added in {
        "": "",
        "<think>\nOkay, ": "</think>",
        "◁think▷": "◁/think▷",
        "<|START_THINKING|>": "<|END_THINKING|><|START_RESPONSE|>",
        "<|START_THINKING|><|END_THINKING|>": "",
        "<|begin_of_thought|>": "<|end_of_thought|>\n\n<|begin_of_solution|>",
        "<|channel|>analysis<|message|>": "<|end|><|start|>assistant<|channel|>final<|message|>",
        "<|channel>thought\n<channel|>": "",
    }.items():
        assert prompt(opening) == f"use <think>:{opening}{added}"
    assert prompt("", {"role": "assistant", "content": "<think>So"}) == "use <think>:<think>So</think>"
    with pytest.raises(regraft.RequestError, match="ends inside the reply's thinking"):
        prompt("<|think|>")


def test_it_needs_a_tokenizer():
    with pytest.raises(regraft.RequestError, match="needs a tokenizer"):
        regraft.wrap(tiny_model("llama")).generate([5], regex="a")
