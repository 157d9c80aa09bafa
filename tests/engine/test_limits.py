"""Input that is too large is refused at once, by the name of its limit."""

from unittest.mock import Mock

import pytest

from regraft import RequestError
from regraft.engine.request_builder import MAX_SAMPLES_IN_CALL
from regraft.sampling import schemas
from regraft.sampling.parameters import MAX_SAMPLES
from regraft.text.prompts import ModelLimits, PromptReader
from tests.engine.harness import paged
from tests.saved import TEMPLATE
from tests.text.toy_tokenizers import byte_level, word_piece
from tests.zoo import tiny_model


@pytest.fixture(scope="module")
def engine():
    tokenizer = byte_level()
    tokenizer.chat_template = TEMPLATE
    return paged(tiny_model("llama", num_hidden_layers=1), tokenizer)


def test_a_huge_text_is_refused_without_being_tokenised(engine, monkeypatch):
    text, seen, encode = "the cat " * 1_000_000, [], type(engine.tokenizer)._encode_plus

    def counting(self, text, *args, **options):
        seen.append(len(text if isinstance(text, str) else "".join(text)))
        return encode(self, text, *args, **options)

    monkeypatch.setattr(type(engine.tokenizer), "_encode_plus", counting)
    calls = [
        lambda: engine.generate(["the", text]),
        lambda: engine.chat([{"role": "user", "content": text}]),
        lambda: engine.score(text, ["the", "cat"]),
        lambda: engine.score("the", text),
        lambda: engine.embed(text, "mean"),
    ]
    for call in calls:
        with pytest.raises(RequestError, match=r"8,000,0\d\d characters.*engine\.max_length"):
            call()
    assert 0 < sum(seen) < 200_000


def test_a_huge_conversation_is_rendered_once(engine, monkeypatch):
    render = Mock(wraps=engine.tokenizer.apply_chat_template)
    monkeypatch.setattr(engine.tokenizer, "apply_chat_template", render)
    with pytest.raises(RequestError, match=r"characters.*engine\.max_length"):
        engine.chat([{"role": "user", "content": "the cat"}] * 10_000)
    assert render.call_count == 1


def test_a_long_text_with_few_tokens_is_read():
    tokenizer = word_piece()
    (prompt,), _ = PromptReader(tokenizer, ModelLimits(len(tokenizer), 4, max_length=8)).read(
        "the" + " " * 100_000 + "cat"
    )
    assert prompt.token_ids == tokenizer.encode("the cat")


def test_the_number_of_samples(engine):
    with pytest.raises(RequestError, match="num_return_sequences must be an integer from 1 to 16,384"):
        engine.generate("the", temperature=1.0, num_return_sequences=MAX_SAMPLES + 1)
    with pytest.raises(RequestError, match=r"num_return_sequences .* limit for a call is 1,048,576"):
        engine.generate([[5]] * (MAX_SAMPLES_IN_CALL // 1000 + 1), temperature=1.0, num_return_sequences=1001)


def chain(length, link=lambda reference: {"type": "array", "items": reference}, name="#/$defs/d{}".format, mark=None):
    steps = [*(link({"$ref": name(at + 1)}) for at in range(length)), {"const": 1}]
    return {"$ref": name(0), "$defs": {f"d{at}": step | (mark(at) if mark else {}) for at, step in enumerate(steps)}}


def nested(depth):
    schema = {"const": 1}
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return schema


def reached_from_its_end(length):
    """Each link is also one step from the root, so a search can visit them all without going deep."""
    schema = chain(length)
    return {"anyOf": [{"$ref": f"#/$defs/d{at}"} for at in range(length)], "$defs": schema["$defs"]}


DEEP = {
    "properties": lambda: chain(1000, lambda reference: {"properties": {"a": reference}, "required": ["a"]}),
    "unions": lambda: chain(1000, lambda reference: {"anyOf": [reference, {"$ref": "#"}]}),
    "anchors": lambda: chain(1000, name="#d{}".format, mark=lambda at: {"$anchor": f"d{at}"}),
    "ids": lambda: chain(1000, name="urn:d:{}".format, mark=lambda at: {"$id": f"urn:d:{at}"}),
    "shortcuts": lambda: reached_from_its_end(1000),
    "past JSON's limit": lambda: nested(200),
    "past Python's limit": lambda: nested(5000),
}


@pytest.mark.parametrize("kind", DEEP)
def test_a_deep_schema_is_refused(engine, kind):
    with pytest.raises(RequestError, match=r"json_schema.* too deep"):
        engine.generate("the", json_schema=DEEP[kind]())


def test_a_schema_at_the_limit_and_a_recursive_one_compile(engine):
    for schema in (chain(schemas.MAX_DEPTH // 2 - 1), {"type": "array", "items": {"$ref": "#"}}):
        assert engine.generate("the", json_schema=schema, max_new_tokens=1).text == "["


def test_a_wide_recursive_union_is_not_deep(engine):
    unions = ("expression", "statement")
    kinds = {
        f"{union}{at}": {"properties": {"kind": {"const": at}} | {each: {"$ref": f"#/$defs/{each}"} for each in unions}}
        for union in unions
        for at in range(200)
    }
    kinds |= {union: {"anyOf": [{"$ref": f"#/$defs/{union}{at}"} for at in range(200)]} for union in unions}
    schema = {"type": "array", "items": {"$ref": "#/$defs/statement"}, "$defs": kinds}
    assert engine.generate("the", json_schema=schema, max_new_tokens=1).text == "["
