"""Whatever a prompt or a conversation holds is used, or refused by name."""

import datetime
import json

import numpy as np
import pytest
import torch
import transformers

import regraft
from regraft import RequestError
from regraft.text.chat import render
from tests.conform import TOLERANCE, deviation
from tests.engine.harness import GREEDY, gap, ids, paged, shared_engine
from tests.text.toy_tokenizers import BOS, byte_level
from tests.zoo import tiny_model

STRINGS = "{% for m in messages if m.role != 'system' %}{{ m.role }}:{{ m.content }}\n{% endfor %}"
PARTS = (
    "{% for m in messages %}{{ m.role }}:{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}"
    "{% endif %}{% endfor %};{% endfor %}"
)
USER = {"role": "user", "content": "cat"}
CALL = {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "add", "arguments": {}}}]}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}]


@pytest.fixture(scope="module")
def tokenizer():
    return byte_level()


def rendered(tokenizer, template, messages, tools=None, **arguments):
    """The prompt's text, or the cause of its refusal."""
    arguments["chat_template"] = template
    (prompt,), _ = render(tokenizer, messages, tools=tools, chat_template_kwargs=arguments)
    return prompt if isinstance(prompt, str) else tokenizer.decode(prompt.token_ids)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("pixel_values", torch.zeros(1, 3, 4, 4)),
        ("input_features", np.ones((1, 2))),
        ("token_type_ids", [[0, 1, 1]]),
        ("position_ids", [[4, 5, 6]]),
        ("decoder_input_ids", [[0]]),
        ("max_new_tokens", 0),
        ("images", ["cat.png"]),
    ],
)
def test_another_key_of_a_prompt_is_refused_by_name(key, value):
    engine, inputs = shared_engine("llama"), {"input_ids": torch.tensor([ids(3)]), key: value}
    calls = [engine.generate, engine.stream, engine.score, lambda each: engine.embed(each, "mean")]
    for call in [*calls, lambda each: engine.score(ids(3), each), lambda each: engine.generate([each])]:
        with pytest.raises(RequestError, match=f"it has {key}, which"):
            call(inputs)


def test_ids_beside_embeddings_are_refused():
    with pytest.raises(RequestError, match="it has input_ids"):
        shared_engine("llama").generate({"input_ids": ids(3), "inputs_embeds": torch.zeros(3, 64)})


def test_keys_that_change_nothing_are_accepted_and_only_the_rows_at_fault_are_named():
    engine = shared_engine("llama")
    inputs = {"input_ids": [ids(3)], "token_type_ids": [[0] * 3], "pixel_values": None, "image_sizes": []}
    inputs |= {"length": [3], "special_tokens_mask": [[1, 0, 0]], "offset_mapping": [[(0, 0), (0, 1), (1, 2)]]}
    (completion,) = engine.generate(inputs, max_new_tokens=3, **GREEDY)
    assert deviation(engine.model, ids(3), completion) < TOLERANCE
    with pytest.raises(RequestError) as caught:
        engine.generate({"input_ids": [ids(2), ids(3)], "token_type_ids": [[0, 0], [0, 0, 1]]})
    assert caught.value.indices == [1]


def test_token_types_of_zero_are_berts_default_but_not_gpt2s():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    bert = transformers.BertModel(transformers.BertConfig(vocab_size=512, **sizes)).eval()
    inputs = {"input_ids": torch.tensor([ids(4)]), "token_type_ids": torch.zeros(1, 4, dtype=torch.long)}
    assert gap(regraft.wrap(bert).embed(inputs, None)[0], bert(**inputs).last_hidden_state[0]) < TOLERANCE
    with pytest.raises(RequestError, match="token_type_ids"):
        paged(tiny_model("gpt2", num_hidden_layers=1)).generate(inputs)


@pytest.mark.parametrize(
    ("template", "messages", "options", "cause"),
    [
        (STRINGS, [USER | {"images": ["cat.png"]}], {}, "the key 'images'"),
        (STRINGS, [USER | {"audio": "cat.wav"}], {}, "the key 'audio'"),
        (STRINGS, [USER | {"sources": [{"text": "dog"}]}], {}, "ignores 'sources' in message 0"),
        (STRINGS, [USER, CALL, USER], {}, "ignores 'tool_calls' in message 1"),
        (STRINGS, [{"role": "system", "content": "cat"}, USER], {}, "message 0, of the role 'system'"),
        (STRINGS, [USER | {"content": [{"type": "text", "text": "cat"}]}], {}, "reads only strings"),
        (STRINGS, [USER], {"tools": TOOLS}, "ignores tools"),
        ("{% if messages[0].role == 'system' %}{{ tools }}{% endif %}" + STRINGS, [USER], {"tools": TOOLS}, "tools"),
        (STRINGS, [USER], {"documents": [{"text": "dog"}]}, "['documents']"),
        (STRINGS, [USER], {"enable_thinking": True}, "['enable_thinking']"),
        (STRINGS + "<think>", [USER], {"enable_thinking": False}, "['enable_thinking']"),
        *((STRINGS, [USER | {key: "a"}], {}, f"the key {key!r}") for key in ("image_b64", "img", "image_file")),
        (PARTS, [USER | {"content": [{"image": "cat.png"}]}], {}, "the key 'image'"),
        (PARTS, [USER | {"content": [{"type": "document", "source": "a"}]}], {}, "of type 'document'"),
        (PARTS, [USER | {"content": [{"type": "input_text", "text": "user"}]}], {}, "ignores text in message 0"),
        (PARTS, [USER | {"content": [torch.zeros(3)]}], {}, "a Tensor"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) and "{" not in value else "",
)
def test_what_a_template_would_lose_is_refused_by_name(tokenizer, template, messages, options, cause):
    assert cause in rendered(tokenizer, template, messages, **options)


def test_what_a_template_may_pass_over(tokenizer):
    reply = {"role": "assistant", "content": "the", "thinking": "hm", "tool_calls": [], "refusal": None}
    messages = [USER | {"name": "Ann", "images": None}, reply, {"role": "tool", "content": "3", "tool_call_id": "a"}]
    messages[0] |= {"created": datetime.date(2020, 1, 1), "metadata": {"id": 1}}
    template = "{% if loud %}!{% endif %}" + STRINGS
    options = {"tools": [], "loud": False, "enable_thinking": False}
    assert rendered(tokenizer, template, messages, **options) == "user:cat\nassistant:the\ntool:3\n"


def test_a_template_that_reads_only_parts_gets_a_string_as_one(tokenizer):
    parts = np.array([{"type": "text", "text": "cat"}])
    assert rendered(tokenizer, PARTS, [USER | {"content": "user"}, USER | {"content": parts}]) == "user:user;user:cat;"


@pytest.mark.parametrize("template", [PARTS, "{{ bos_token }}" + PARTS])
@pytest.mark.parametrize("file", ["chat_template.jinja", "chat_template.json"])
def test_a_processors_template_applies(tmp_path, template, file):
    pytest.importorskip("PIL")
    tokenizer = byte_level()
    tokenizer.chat_template = STRINGS
    processor = transformers.LlavaProcessor(transformers.CLIPImageProcessorPil(), tokenizer, chat_template=template)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes),
        vision_config=transformers.CLIPVisionConfig(image_size=8, patch_size=4, **sizes),
    )
    model = transformers.LlavaForConditionalGeneration(config).eval()
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    if file.endswith(".json"):
        (tmp_path / "chat_template.jinja").write_text(STRINGS)
        (tmp_path / file).write_text(json.dumps({"chat_template": template}))
    messages = [{"role": "user", "content": [{"type": "text", "text": "cat"}]}]
    (expected,) = processor.apply_chat_template(messages, tokenize=True, return_dict=True)["input_ids"]
    assert list(expected).count(BOS) == 1
    engine = regraft.load(tmp_path) if file.endswith(".json") or "bos" in template else regraft.wrap(model, processor)
    for conversation in (messages, [USER]):
        completion = engine.chat(conversation, max_new_tokens=2, logprobs=True)
        assert completion.prompt_token_ids == list(expected)
        assert deviation(model, completion.prompt_token_ids, completion) < TOLERANCE
    assert tokenizer.chat_template == STRINGS


def test_a_processor_of_transformers_is_told_each_requests_row():
    processor = transformers.PrefixConstrainedLogitsProcessor(lambda row, _: [20 + row], 1)
    options = {"temperature": 1.0, "num_return_sequences": 2, "max_new_tokens": 1, "progress": False}
    completions = shared_engine("llama").generate([ids(2), ids(3)], logits_processor=processor, **options)
    assert [completion.token_ids for completion in completions] == [[20], [21], [22], [23]]
