"""Reads a file of prompts as people save them: text, JSON or a table."""

import codecs
import contextlib
import io
import itertools
import json
import re
import reprlib
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from regraft.cli.messages import CommandError, UsageError, note
from regraft.cli.prompt_entry import EXAMPLE, Entry, entry_of, fault_of, ignored_key, is_token_ids
from regraft.cli.prompt_table import HEADER_LINES, Table, find_header
from regraft.text.chat import is_conversation

LINE_LIMIT = 4_000_000  # characters

_SUFFIXES = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "tsv", ".tab": "tsv"}
_PREAMBLE = re.compile(r'\s*$|```|#|//|"?sep=')
_SURELY_JSON = re.compile(r'\s*(\{"|\[[ \t]*\n)')
_PERHAPS_JSON = re.compile(r'\s*(\[\s*["\[]|(\[\s*)*\{\s*")')
_OUR_KEY = re.compile(r'"(prompt|messages|role)"\s*:')
_NOT_TEXT = re.compile("[\0\u0a00]")  # no text has these, and a space or a line feed that is misread does
_SAVE_AGAIN = (
    "Save the file as UTF-8 (a spreadsheet as CSV UTF-8), or pass --encoding, such as cp1252. UTF-16 with no "
    "byte-order mark is recognised only if it begins in ASCII, and else needs --encoding utf-16-le or utf-16-be."
)


class PromptFile:
    """The entries of a file, each an object with "prompt" or "messages". It can be iterated again and again.

    Each comes with the number of its line or, in a JSON array, its place. Only an array is held in memory whole.

    `as_in_0_1` serves a job that version 0.1.0 began, whose results are tied to the entries as it read them: each a
    line of text or of JSON, with any keys.
    """

    def __init__(self, name: str, text: io.TextIOWrapper, layout: str, as_in_0_1: bool = False) -> None:
        self.name, self._text, self.as_in_0_1 = name, text, as_in_0_1
        self._table: Table | None = None
        self._items: list[Any] | None = None
        by_name = _SUFFIXES.get(Path(name).suffix.lower())
        if layout == "auto" and as_in_0_1:
            layout = "jsonl" if by_name == "jsonl" or self._first_line().startswith('{"') else "text"
        elif layout == "auto":
            layout = by_name or ("json" if self._looks_like_json() else "auto")
        if layout == "auto":
            self._table = self._guess_table()
        elif layout in ("csv", "tsv"):
            self._table = self._open_table()
        self._is_json = layout in ("json", "jsonl")
        if self._is_json and not as_in_0_1 and self._is_one_document():
            value = self._parse("".join(self._pieces()), 1)
            self._items = value if _holds_prompts(value) else [value]

    def __iter__(self) -> Iterator[tuple[int, Entry]]:
        for number, value in self._values():
            entry = entry_of(value)
            if fault := fault_of(entry) or (None if self.as_in_0_1 else ignored_key(entry)):
                raise self.error(number, fault)
            yield number, entry

    def error(self, number: int, cause: str) -> CommandError:
        return CommandError(f"{self.name}, {'line' if self._items is None else 'item'} {number}: {cause}")

    def _values(self) -> Iterator[tuple[int, Any]]:
        if self._items is not None:
            yield from enumerate(self._items, 1)
        elif self._table is not None:
            yield from self._table.entries(self._lines())
        else:
            for number, ended in enumerate(self._lines(), 1):
                if (line := ended.removesuffix("\n")).strip():
                    yield number, self._parse(line, number) if self._is_json else line

    def _looks_like_json(self) -> bool:
        head = self._head()
        preamble = list(itertools.takewhile(_PREAMBLE.match, head))
        start = "".join(head[len(preamble) :])
        # Entries that were pasted with a code fence or a comment must not pass for text. Other JSON there is text.
        if _PERHAPS_JSON.match(start) and _OUR_KEY.search(start):
            return True
        if "".join(preamble).strip():
            return False
        if _SURELY_JSON.match(start):
            return True
        if not _PERHAPS_JSON.match(start):
            return False
        is_object = isinstance(_parsed(self._first_line()), dict)
        return is_object or _parsed("".join(self._pieces())) is not None

    def _guess_table(self) -> Table | None:
        """Lines above a header would be lost, so a file that is not named as a table must begin with it."""
        header = find_header(self._head(), with_titles=False)
        if header is None or not header.is_unmistakable(is_first=True):
            return None
        note(f"{self.name} is read as a table, by its header. For one prompt on each line, pass --format text.")
        return Table(header, LINE_LIMIT, self.error)

    def _open_table(self) -> Table | None:
        head = self._head()
        if header := find_header(head, with_titles=True):
            if header.is_data:
                raise self.error(
                    header.first_line,
                    'it has a cell "prompt" but follows a full row, so it may be data. If it is the header, put a '
                    'blank row above it. If not, name the column of prompts "prompt".',
                )
            if not all(map(_PREAMBLE.match, head[: header.first_line - 1])):
                note(f"{self.name}, line {header.first_line} is the header. The lines above it are taken for titles.")
            return Table(header, LINE_LIMIT, self.error)
        if first := self._first_line():
            raise CommandError(
                f'{self.name} has no column named "prompt"; it begins {reprlib.repr(first)}. Give the column of '
                "prompts that name in a header row, or pass --format text to take each line as a prompt."
            )
        return None

    def _is_one_document(self) -> bool:
        """Whether the JSON is an array of prompts or spreads over lines, rather than a value on each line."""
        first = self._first_line()
        if not first.startswith("["):
            return first == "{"
        value = _parsed(first)
        return value is None or _holds_prompts(value)

    def _first_line(self) -> str:
        return next(filter(None, map(str.strip, self._pieces())), "")

    def _head(self) -> list[str]:
        """The first lines, of which the last may be cut short."""
        head, size = [], 0
        for piece in self._pieces():
            head.append(piece)
            size += len(piece)
            if size > LINE_LIMIT or (len(head) >= HEADER_LINES and piece.strip()):
                break
        return head

    def _lines(self) -> Iterator[str]:
        for number, line in enumerate(self._pieces(), 1):
            if len(line.removesuffix("\n")) > LINE_LIMIT:
                raise self.error(number, f"it has over {LINE_LIMIT:,} characters. Put each prompt on its own line.")
            yield line

    def _pieces(self) -> Iterator[str]:
        """The whole text: each line with its ending, as a line feed, and one over the limit in several parts."""
        self._text.seek(0)
        number = 1
        while piece := self._read(number):
            yield piece.removeprefix("\ufeff")  # files joined by `cat` have marks further down
            number += piece.endswith("\n")

    def _read(self, number: int) -> str:
        encoding = self._text.encoding
        try:
            text = self._text.readline(LINE_LIMIT + 2)
            text.encode()
        except UnicodeError:
            raise self.error(number, f"it is not valid {encoding}. {_SAVE_AGAIN}") from None
        if found := _NOT_TEXT.search(text):
            cause = f"it holds U+{ord(found[0]):04X}, so this is not a text file in {encoding}"
            raise self.error(number, f"{cause}. {_SAVE_AGAIN}")
        return text

    def _parse(self, text: str, number: int) -> Any:
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            number, cause = number + error.lineno - 1, f"{error.msg}, column {error.colno}"
        except (ValueError, RecursionError):
            cause = "too complex"
        remedy = f"Write one object on each line, such as {EXAMPLE}, or one array of them, or pass --format text."
        raise self.error(number, f"it is not JSON ({cause}). {remedy}")


def _parsed(text: str) -> Any:
    """None if the text is not JSON."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _holds_prompts(value: Any) -> bool:
    """Whether this is a list of prompts. Token ids and a conversation are lists too, of one prompt each."""
    if not isinstance(value, list) or (value and is_token_ids(value)):
        return False
    entries = any(isinstance(item, dict) and ("prompt" in item or "messages" in item) for item in value)
    return entries or not value or not is_conversation(value)


def _decoded(data: IO[bytes], encoding: str | None) -> io.TextIOWrapper:
    try:
        encoding = codecs.lookup(encoding or json.detect_encoding(data.read(4))).name
        # These let bad bytes through as far as their line, so that its number is known.
        errors = "surrogatepass" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
        return io.TextIOWrapper(data, encoding, errors)
    except LookupError:
        raise UsageError(f"--encoding {encoding} is not a text encoding. Try utf-8, cp1252 or utf-16-le.") from None


@contextlib.contextmanager
def open_prompts(name: str, layout: str, encoding: str | None = None, as_in_0_1: bool = False) -> Iterator[PromptFile]:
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
        yield PromptFile("standard input" if name == "-" else name, _decoded(data, encoding), layout, as_in_0_1)
