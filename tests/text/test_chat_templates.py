import math

import numpy as np
import pytest

from regraft.errors import RequestError
from regraft.text.chat import is_conversation, render, reply_format
from regraft.text.messages import Reply, ReplyRules
from regraft.text.results import Completion
from tests.text.toy_tokenizers import BOS, EOS, byte_level

TEMPLATE = (
    "{{ bos_token }}{{ note }}{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}{% if m.role == 'robot' %}{{ raise_exception('no robots') }}{% endif %}"
    "{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
USER, ASSISTANT = {"role": "user", "content": "cat"}, {"role": "assistant", "content": "the"}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}]


@pytest.fixture
def tokenizer():
    tokenizer = byte_level()
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def test_what_counts_as_a_conversation():
    assert all(map(is_conversation, [[USER], (USER, ASSISTANT), np.array([USER])]))
    assert not any(map(is_conversation, ["role", [], [1], [[USER]], USER, [{"input_ids": [1]}], None, np.array(1)]))


def test_rendering(tokenizer):
    def text(messages, **options):
        (prompt,), single = render(tokenizer, messages, **options)
        assert single
        assert prompt.token_ids.count(BOS) == 1
        return tokenizer.decode(prompt.token_ids)

    assert text([USER]) == "<s>user:cat</s>assistant:"
    assert text([USER], tools=TOOLS, chat_template_kwargs={"note": "!"}) == "<s>![add]user:cat</s>assistant:"
    assert text([USER, ASSISTANT]) == "<s>user:cat</s>assistant:the"
    assert text([USER, ASSISTANT], continue_final_message=False) == "<s>user:cat</s>assistant:the</s>assistant:"
    assert render(tokenizer, []) == ([], False)


def test_a_bad_conversation_is_replaced_by_its_cause(tokenizer):
    bad = {
        "list of messages": "cat",
        "it is []": [],
        "message 1 has no role": [USER, {"content": "cat"}],
        'no "content"': [{"role": "user", "text": "cat"}],
        "NaN": [{"role": "user", "content": math.nan}],
        "only text": [{"role": "user", "content": [{"type": "image"}]}],
        "no robots": [{"role": "robot", "content": "cat"}],
    }
    (good, *causes), single = render(tokenizer, iter([np.array([USER]), *bad.values()]))
    assert not single
    assert good.token_ids[0] == BOS
    for expected, cause in zip(bad, causes, strict=True):
        assert expected in cause


def test_calls_that_cannot_work(tokenizer):
    with pytest.raises(RequestError, match="needs a tokenizer"):
        render(None, [USER])
    with pytest.raises(RequestError, match="no chat template"):
        render(byte_level(), [USER])
    with pytest.raises(RequestError, match="cannot set tokenize"):
        render(tokenizer, [USER], chat_template_kwargs={"tokenize": False})


def reply(tokenizer, output, cut="", finish_reason="eos"):
    ids = tokenizer.encode(output, add_special_tokens=False) + [EOS] * (finish_reason == "eos")
    text = tokenizer.decode(ids, skip_special_tokens=True).removesuffix(cut)
    prompt, rules = render(tokenizer, [USER])[0][0], ReplyRules(tokenizer, reply_format(tokenizer, TOOLS, None), TOOLS)
    reader = Reply(rules, prompt, lambda ids: tokenizer.decode(ids, skip_special_tokens=True), is_content=False)
    return reader.with_message(Completion(0, prompt.token_ids, ids, text, finish_reason)).message


def test_messages(tokenizer):
    assert reply(tokenizer, "the") == ASSISTANT
    tokenizer.add_special_tokens({"extra_special_tokens": ["<call>", "</call>"]})
    tokenizer.response_template = {
        "defaults": {"role": "assistant"},
        "start_anchor": "assistant:",
        "fields": {
            "content": {"close": "</s>", "content": "text"},
            "tool_calls": {"open": "<call>", "close": "</call>", "content": "json", "repeats": True},
        },
    }
    call, parsed = '<call>{"name": "add"}</call>', {**ASSISTANT, "tool_calls": [{"name": "add"}]}
    assert reply(tokenizer, "the" + call) == parsed
    assert reply(tokenizer, call + "theSTOP", "STOP", "stop") == parsed
    assert reply(tokenizer, 'the<call>{"na', finish_reason="length") == {"role": "assistant", "content": 'the{"na'}
