import json
import re
from typing import Literal

import jsonschema
import pydantic
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import regraft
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


def test_it_needs_a_tokenizer():
    with pytest.raises(regraft.RequestError, match="needs a tokenizer"):
        regraft.wrap(tiny_model("llama")).generate([5], regex="a")
