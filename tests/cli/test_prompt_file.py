import codecs
import json

import pytest

from regraft.cli import prompt_file
from regraft.cli.messages import CommandError

TEXTS = ["the cat", "  中文 🙂 \u2028 \x0c kept ", "[1] {last}"]


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("as_json", [False, True])
def test_files_as_people_save_them(read, mark, newline, encoding, as_json):
    first, second, third = (json.dumps({"prompt": text}, ensure_ascii=False) if as_json else text for text in TEXTS)
    data = (mark + newline.join(["", first, " \t", second, third])).encode(encoding)
    assert read(data, "prompts") == [(line, {"prompt": text}) for line, text in zip((2, 4, 5), TEXTS, strict=True)]


def test_the_kinds_of_json_line(read):
    messages = [{"role": "user", "content": "Hi"}]
    lines = ["text", [1, 2], messages, {"messages": messages, "prompt": None, "id": 7}]
    data = b"".join(codecs.BOM_UTF8 + json.dumps(line).encode() + b"\n" for line in lines)
    expected = [{"prompt": "text"}, {"prompt": [1, 2]}, {"messages": messages}, lines[3]]
    assert [entry for _, entry in read(data)] == expected
    assert read(data, layout="text")[0] == (1, {"prompt": '"text"'})


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "a', "not JSON"),
        (b"[" * 100_000, "not JSON"),
        (b'{"text": "a"}', r"has the keys \['text'\]"),
        (b"12", "string or token ids"),
        (b'{"prompt": ["a", "b"]}', "string or token ids"),
        (b'{"messages": "a"}', "must be a list"),
        (b'{"prompt": "a", "messages": []}', "both"),
        (b'{"prompt": "a", "max_tokens": 5}', "would be ignored"),
        (b'{"prompt": "a", "sampling": 5}', "must be an object"),
        (b'{"prompt": "a", "sampling": {"max_tokens": 5}}', "max_new_tokens"),
        (b'{"prompt": "caf\xe9"}', "not valid utf-8"),
        (b'{"prompt": "\0"}', "not a text file"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_a_bad_line_is_named(read, line, cause):
    with pytest.raises(CommandError, match=f"prompts.jsonl, line 3002: .*{cause}"):
        read(b'"good"\n' * 3000 + b"\n" + line + b'\n"good"\n')


def test_utf16_that_is_cut_short(read):
    with pytest.raises(CommandError, match="line 2: it is not valid utf-16"):
        read("one\ntwo".encode("utf-16")[:-1], "prompts.txt")


def test_the_limit_on_a_line(read):
    longest = "é" * prompt_file.LINE_LIMIT
    assert read(f"\ufeff{longest}\r\nb".encode(), "a.txt") == [(1, {"prompt": longest}), (2, {"prompt": "b"})]
    with pytest.raises(CommandError, match="line 2: it has over 4,000,000 characters"):
        read(f"a\n{longest}é\n".encode(), "a.txt")


@pytest.mark.parametrize("start", ['{ "prompt"', '  {\t"prompt" ', '\n\n{ "id": null, "prompt"'])
def test_json_is_known_whatever_its_spaces(read, start):
    assert [entry["prompt"] for _, entry in read(f'{start}: "a" }}\n{{"prompt": "b"}}\n', "prompts.txt")] == ["a", "b"]


@pytest.mark.parametrize("name", ["prompts.json", "prompts.jsonl", "prompts"])
@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array(read, name, indent):
    messages = [{"role": "user", "content": "Hi"}]
    items = ["text", {"prompt": "a", "id": 7}, [1, 2], messages]
    expected = [{"prompt": "text"}, items[1], {"prompt": [1, 2]}, {"messages": messages}]
    assert read(json.dumps(items, indent=indent), name) == list(enumerate(expected, 1))
    assert read(json.dumps(items[1], indent=indent), name) == [(1, items[1])]


def test_a_line_of_token_ids_or_messages_is_one_prompt(read):
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    assert read("[1, 2]\n") == [(1, {"prompt": [1, 2]})]
    assert read(json.dumps(messages)) == [(1, {"messages": messages})]


def test_an_array_is_not_held_to_the_limit_on_a_line(read, monkeypatch):
    monkeypatch.setattr(prompt_file, "LINE_LIMIT", 50)
    assert len(read(json.dumps([{"prompt": "the cat"}] * 40))) == 40


def test_a_fault_in_an_array_is_named(read):
    with pytest.raises(CommandError, match='item 2: it needs a "prompt"'):
        read('[{"prompt": "a"}, {"text": "b"}]')
    with pytest.raises(CommandError, match="line 3: it is not JSON"):
        read('[\n"a"\n"b"\n]')


@pytest.mark.parametrize(
    "line", ["{name} is here", '["a"] is a list of', "[INST] Hello", "Prompt, polite service", "# prompt", '"a" or']
)
def test_text_that_resembles_json_or_a_table_stays_text(read, line):
    assert read(f"{line}\nyes, no\n", "prompts.txt") == [(1, {"prompt": line}), (2, {"prompt": "yes, no"})]


@pytest.mark.parametrize("key", ["temperature", "stop", "seed", "n", "logprobs", "json_schema", "response_format"])
def test_an_option_beside_the_prompt_is_refused(read, key):
    with pytest.raises(CommandError, match=f'line 1: "{key}" would be ignored'):
        read(json.dumps({"prompt": "a", key: 0}))


def test_another_encoding_must_be_named(read):
    for encoding, text in (("cp1252", "café"), ("utf-16-le", "Привет, мир"), ("utf-16-le", "一二")):
        data = f"{text}\n".encode(encoding)
        with pytest.raises(CommandError, match=r"line 1: .* pass --encoding"):
            read(data, "prompts.txt")
        assert read(data, "prompts.txt", encoding=encoding) == [(1, {"prompt": text})]
    for encoding in ("utf-9", "hex"):
        with pytest.raises(CommandError, match=f"--encoding {encoding} is not a text encoding"):
            read("a", encoding=encoding)


@pytest.mark.parametrize(
    "key",
    """images image img image_b64 imageUrl image_1 multi_modal_data audio documents continue_final_message system
    add_special_tokens Temperature maxTokens Sampling""".split(),
)
def test_input_that_would_be_dropped_is_refused(read, key):
    with pytest.raises(CommandError, match=f'line 1: "{key}" would be ignored'):
        read(json.dumps({"prompt": "a", key: ["b"]}))


def test_the_columns_of_a_data_set_are_the_users_own(read):
    entry = {"prompt": "2+2=", "choices": ["3", "4"], "answer": "4", "file": "a.py", "image_id": 3, "images": []}
    assert read(json.dumps(entry)) == [(1, entry)]


@pytest.mark.parametrize(
    "text",
    [
        "Define the word below.\n\nprompt\nName three colours",
        "Give synonyms\nfast,prompt,rapid\nslow,late,tardy",
        "# Write a function\nprompt\ndef f(x):",
        "Fill in the table\n|prompt|answer|\n|hi|there|",
        '# Fix this JSON\n{"a": 1,}',
        '{ "a": 1 } is an example of\nb',
    ],
)
def test_a_text_file_loses_no_line(read, text):
    assert [entry["prompt"] for _, entry in read(text, "prompts.txt")] == list(filter(None, text.split("\n")))


def test_entries_under_a_code_fence_do_not_pass_for_text(read):
    with pytest.raises(CommandError, match="line 1: it is not JSON"):
        read('```json\n{"prompt": "a"}\n```', "prompts.txt")
