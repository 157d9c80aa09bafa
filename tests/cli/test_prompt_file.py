import codecs
import json

import pytest

from regraft.cli import prompt_file
from regraft.cli.messages import CommandError

TEXTS = ["the cat", "  中文 🙂 \u2028 \x0c kept ", "[1] {last}"]


@pytest.fixture
def read(tmp_path):
    def read(data, name="prompts.jsonl", layout="auto"):
        (tmp_path / name).write_bytes(data)
        with prompt_file.open_prompts(str(tmp_path / name), layout) as prompts:
            entries = list(prompts)
            assert list(prompts) == entries
        return entries

    return read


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
