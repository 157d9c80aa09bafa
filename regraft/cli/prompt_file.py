"""Reads a file of prompts as people save them, one line in memory at a time."""

import codecs
import contextlib
import io
import itertools
import json
import reprlib
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from regraft.cli.messages import CommandError
from regraft.engine.chat import is_conversation
from regraft.engine.sampling import per_prompt
from regraft.errors import RequestError

LINE_LIMIT = 4_000_000  # characters

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",  # begins with the mark of UTF-16, so it comes first
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
# Other keys are the user's own data, but these are surely meant to have an effect.
_MISPLACED = ("max_new_tokens", "max_tokens", "do_sample", "temperature", "top_k", "top_p", "stop_strings")
_EXAMPLE = '{"prompt": "Hello"}'


class PromptFile:
    """Iterating gives each line's number and its entry: an object with "prompt" or "messages". It can be repeated."""

    def __init__(self, name: str, data: IO[bytes], layout: str) -> None:
        self.name, self._start = name, data.tell()
        encoding = _encoding(data.read(4096))
        errors = "surrogateescape" if encoding == "utf-8" else "surrogatepass"  # so that the line is known
        self._text = io.TextIOWrapper(data, encoding, errors)
        self._is_json = layout == "jsonl" or (layout == "auto" and self._looks_like_json())

    def __iter__(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for number, line in self._lines():
            yield number, self._entry(number, line) if self._is_json else {"prompt": line}

    def error(self, number: int, cause: str) -> CommandError:
        return CommandError(f"{self.name}, line {number}: {cause}")

    def _looks_like_json(self) -> bool:
        if Path(self.name).suffix.lower() in _JSON_SUFFIXES:
            return True
        return next((line.lstrip().startswith('{"') for _, line in self._lines()), False)

    def _lines(self) -> Iterator[tuple[int, str]]:
        self._text.seek(self._start)
        for number in itertools.count(1):
            try:
                line = self._text.readline(LINE_LIMIT + 2)
                line.encode()
            except UnicodeError:
                raise self.error(number, f"it is not valid {self._text.encoding}. Save the file as UTF-8.") from None
            if not line:
                return
            line = line.removesuffix("\n").removeprefix("\ufeff")  # files joined by `cat` have marks further down
            if len(line) > LINE_LIMIT:
                raise self.error(number, f"it has over {LINE_LIMIT:,} characters. Put each prompt on its own line.")
            if "\0" in line:
                raise self.error(number, "it holds a NUL, so this is not a text file. Save it as UTF-8.")
            if line.strip():
                yield number, line

    def _entry(self, number: int, line: str) -> dict[str, Any]:
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too complex"
            remedy = f"Write one object on each line, such as {_EXAMPLE}, or pass --format text."
            raise self.error(number, f"it is not JSON ({cause}). {remedy}") from None
        entry = value if isinstance(value, dict) else {"messages" if is_conversation(value) else "prompt": value}
        if fault := _fault(entry):
            raise self.error(number, fault)
        return entry


def _fault(entry: dict[str, Any]) -> str | None:
    prompt, messages, sampling = entry.get("prompt"), entry.get("messages"), entry.get("sampling")
    if prompt is None and messages is None:
        return f'it needs a "prompt" or "messages", as in {_EXAMPLE}, and has the keys {reprlib.repr(list(entry))}.'
    if prompt is not None and messages is not None:
        return 'it has both "prompt" and "messages". Keep one.'
    if messages is not None and not is_conversation(messages):
        return '"messages" must be a list such as [{"role": "user", "content": "Hello"}].'
    is_ids = isinstance(prompt, list) and all(type(item) is int for item in prompt)
    if prompt is not None and not (isinstance(prompt, str) or is_ids):
        return f'"prompt" must be a string or token ids, not {reprlib.repr(prompt)}. A conversation is "messages".'
    if misplaced := [key for key in _MISPLACED if key in entry]:
        return f'"{misplaced[0]}" would be ignored. Options go in an object: "sampling": {{"max_new_tokens": 20}}.'
    if sampling is not None and not isinstance(sampling, dict):
        return '"sampling" must be an object, such as {"max_new_tokens": 20}.'
    try:
        if sampling:
            per_prompt(None, sampling, 1)
    except RequestError as error:
        return str(error)
    return None


def _encoding(start: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    # UTF-16 with no mark: the high bytes of ASCII characters are NULs, and all fall on one side.
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > max(4 * min(even, odd), len(start) / 50):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


@contextlib.contextmanager
def open_prompts(name: str, layout: str) -> Iterator[PromptFile]:
    with contextlib.ExitStack() as stack:
        try:
            source = sys.stdin.buffer if name == "-" else stack.enter_context(open(name, "rb"))
        except OSError as error:
            raise CommandError(f"Cannot read {name}: {error.strerror}. Check the path after --input.") from None
        data: IO[bytes] = source
        if name == "-" or not source.seekable():  # a job reads its input twice
            data = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(source, data)
            data.seek(0)
        yield PromptFile("standard input" if name == "-" else name, data, layout)
