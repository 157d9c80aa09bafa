"""Scores, replies and constraints under each family of tokenizers."""

import functools
import json
import re

import jsonschema
import pytest
import torch
import transformers

import regraft
from tests.conform import TOLERANCE, deviation
from tests.engine.harness import gap, paged, scores_of
from tests.text import toy_tokenizers as toy

FAMILIES = {
    "byte-level": toy.byte_level,
    "prepended space": toy.sentencepiece,
    "llama": toy.llama,
    "unigram": toy.unigram,
    "wordpiece": toy.bert,
    "byt5": transformers.ByT5Tokenizer,
    "mistral": toy.mistral,
    "tekken": toy.tekken,
}
WITH_A_FIRST_SPACE = ["llama", "unigram", "wordpiece", "mistral"]
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'user' %}[q] {{ m.content }} [a]"
    "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
QUESTION = [{"role": "user", "content": "is it wet"}]
SAMPLES = {"temperature": 1.0, "seed": 0, "max_new_tokens": 80, "progress": False}
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 3}, "end": {"const": "</s> x"}},
    "required": ["name", "end"],
    "additionalProperties": False,
}


@functools.cache
def engine_of(family):
    """The model has more ids than the tokenizer, as many do."""
    tokenizer = FAMILIES[family]()
    if family not in ("mistral", "tekken"):
        tokenizer.chat_template = TEMPLATE
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer) + 8, eos_token_id=tokenizer.eos_token_id, initializer_range=0.2, **sizes
    )
    torch.manual_seed(0)
    return paged(transformers.LlamaForCausalLM(config).eval(), tokenizer)


def saying(tokenizer, *tokens):
    """A processor that favours these tokens in turn, and then EOS."""
    start = []

    def favour(input_ids, scores):
        start.append(input_ids.shape[1])
        scores[:, [*tokens, tokenizer.eos_token_id][min(start[-1] - start[0], len(tokens))]] += 1000
        return scores

    return favour


def word(tokenizer, text):
    (token,) = tokenizer.encode(text, add_special_tokens=False)
    return token


@pytest.mark.parametrize("family", FAMILIES)
def test_a_continuation_is_scored_as_it_is_written(family):
    engine = engine_of(family)
    tokenizer = engine.tokenizer
    for prompt, continuation in [("it is ", "yes"), ("it is y", "es"), ("it i", "s no"), ("it", " is")]:
        before = tokenizer.encode(prompt)
        for given in (prompt, before) if not prompt.endswith(" ") else (prompt,):
            score = engine.score(given, continuation)
            assert tokenizer.decode(before + score.token_ids, skip_special_tokens=True) == prompt + continuation
            expected = scores_of(engine.model, before + score.token_ids)[len(before) - 1 :]
            assert gap(score.logprobs, expected) < TOLERANCE


def test_a_continuation_that_has_no_tokens_of_its_own_is_refused():
    tokenizer = toy.word_piece()
    tokenizer.add_tokens("cats")
    engine = paged(engine_of("wordpiece").model, tokenizer)
    with pytest.raises(regraft.RequestError, match="starts inside"):
        engine.score("the n", "t")


@pytest.mark.parametrize("family", WITH_A_FIRST_SPACE)
def test_a_reply_starts_without_a_space_and_a_continuation_keeps_it(family):
    engine = engine_of(family)
    yes = word(engine.tokenizer, "yes")

    def options():
        return {"logits_processor": saying(engine.tokenizer, yes, yes)}

    assert engine.chat(QUESTION, **options()).message == {"role": "assistant", "content": "yes yes"}
    assert "".join(piece.text for piece in engine.stream(QUESTION, **options())) == "yes yes"
    assert engine.chat([*QUESTION, {"role": "assistant", "content": "it is"}], **options()).text == " yes yes"
    assert engine.generate("it is", **options()).text == " yes yes"


@pytest.mark.parametrize("family", WITH_A_FIRST_SPACE)
@pytest.mark.parametrize(
    ("constraint", "in_chat", "continued"),
    [
        ({"choices": ["yes", "no"]}, "yes", "yes"),
        ({"choices": [" yes", "no"]}, " yes", " yes"),
        ({"regex": "[a-z ]+"}, "yes", " yes"),
    ],
)
def test_a_constraint_allows_a_words_usual_token(family, constraint, in_chat, continued):
    engine = engine_of(family)
    tokens = [word(engine.tokenizer, "yes"), engine.tokenizer.eos_token_id]
    for call, prompt, text in [(engine.chat, QUESTION, in_chat), (engine.generate, "it is", continued)]:
        completion = call(prompt, logits_processor=saying(engine.tokenizer, tokens[0]), logprobs=True, **constraint)
        assert (completion.token_ids, completion.text) == (tokens, text)
        assert deviation(engine.model, completion.prompt_token_ids, completion, greedy=False) < TOLERANCE


@pytest.mark.parametrize("family", FAMILIES)
def test_constrained_output_is_valid_and_streams_as_it_ends(family):
    engine = engine_of(family)
    choices = ["yes", "new york", "</s>", "a<unk>b", *(["中文🙂"] if family not in ("unigram", "wordpiece") else [])]
    checks = [
        ({"choices": choices}, choices.__contains__),
        ({"regex": "[0-9]{2} [a-c]{1,3}"}, re.compile("[0-9]{2} [a-c]{1,3}").fullmatch),
        ({"json_schema": SCHEMA}, lambda text: jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text))),
    ]
    for constraint, is_valid in checks:
        completions = engine.generate("it is", num_return_sequences=4, **SAMPLES, **constraint)
        assert all(each.finish_reason == "eos" and is_valid(each.text) for each in completions)
        pieces = engine.stream("it is", temperature=1.0, seed=0, **constraint)
        assert "".join(piece.text for piece in pieces) == completions[0].text
    for choice in choices[2:]:
        assert engine.chat(QUESTION, choices=[choice]).message["content"] == choice


def test_an_added_token_is_text_like_any_other():
    tokenizer = toy.byte_level()
    tokenizer.add_tokens("<yes>")
    engine, token = paged(engine_of("byte-level").model, tokenizer), word(tokenizer, "<yes>")
    completion = engine.generate("the", choices=["<yes>", "no"], logits_processor=saying(tokenizer, token))
    assert (completion.token_ids[0], completion.text) == (token, "<yes>")


@pytest.mark.parametrize(
    ("family", "constraint", "cause"),
    [
        ("unigram", {"choices": ["yes", "né"]}, "character 'é'"),
        ("unigram", {"json_schema": {"properties": {"É": {}}}}, "character 'É'"),
        ("wordpiece", {"choices": ["yes", "a  b"]}, "'a  b'"),
    ],
)
def test_a_text_that_the_tokenizer_cannot_write_is_refused(family, constraint, cause):
    with pytest.raises(regraft.RequestError, match=cause):
        engine_of(family).generate("it", **constraint)


@pytest.mark.parametrize("family", ["byt5", "mistral", "tekken"])
def test_an_id_that_the_tokenizer_lacks_adds_no_text(family):
    engine = engine_of(family)
    tokens = engine.tokenizer.encode("it is 42", add_special_tokens=False)
    favour = saying(engine.tokenizer, *tokens[:2], len(engine.tokenizer) + 1, *tokens[2:])
    assert "".join(piece.text for piece in engine.stream(QUESTION, logits_processor=favour)) == "it is 42"


@pytest.mark.parametrize("family", ["mistral", "tekken"])
def test_mistrals_class_chats(family):
    engine = engine_of(family)
    tool = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}}
    messages = [{"role": "system", "content": "Be brief."}, *QUESTION]
    completion = engine.chat(messages, tools=[tool], max_new_tokens=4, logprobs=True)
    expected = engine.tokenizer.apply_chat_template(messages, tools=[tool], return_dict=False)
    assert completion.prompt_token_ids == expected
    assert deviation(engine.model, expected, completion) < TOLERANCE
    with pytest.raises(regraft.RequestError, match="ignores chat_template_kwargs"):
        engine.chat(messages, chat_template_kwargs={"enable_thinking": False})
