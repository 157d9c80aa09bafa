"""Reads prompts from CSV or TSV, as spreadsheets save them."""

import contextlib
import csv
import json
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from regraft.cli.messages import CommandError
from regraft.cli.prompt_entry import KEYS, Entry, is_option

HEADER_LINES = 100  # the header is among these
_DELIMITERS = ",;\t|"
# A table of one column does not show its delimiter, and has the others unquoted. No line holds this one.
_NO_DELIMITER = "\0"


class Header(NamedTuple):
    """A row that names a `prompt` column, if its line is cut at `delimiter`."""

    first_line: int
    cells: list[str]
    delimiter: str
    above: list[str]  # the cells of the row before it
    below: list[str]  # and of the next that is not blank

    @property
    def is_one_cell(self) -> bool:
        return not "".join(self.cells[1:]).strip()

    @property
    def is_prose(self) -> bool:
        """Whether it reads like "Prompt, polite service", which has spaces both after its commas and between words."""
        return any(cell.startswith(" ") for cell in self.cells) and any(" " in cell.strip() for cell in self.cells)

    @property
    def is_data(self) -> bool:
        """Whether it follows a full row, so that "prompt" may be only a cell's value.

        A row with a number or a date above one that has only names is a title.
        """
        is_full = len(self.above) == len(self.cells) > 1 and all(map(str.strip, self.above))
        return is_full and (_has_number(self.cells) or not _has_number(self.above))

    def is_unmistakable(self, is_first: bool) -> bool:
        """Whether it shows a file of any name to be a table."""
        is_tight = not any(cell.startswith(" ") for cell in self.cells)
        return (is_first and is_tight) or (len(self.below) == len(self.cells) > 1 and not self.is_prose)


def _key(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().lower())


def _has_number(cells: list[str]) -> bool:
    return any(re.fullmatch(r"\s*\d[\d\W]*", cell) for cell in cells)


def find_header(lines: list[str], with_titles: bool) -> Header | None:
    """The first row that could be a table's header. Unless there may be titles, only blank lines come before it."""
    declared = re.fullmatch(r'"?sep=([^"\s]|\t)"?\s*', lines[0]) if lines else None  # Excel's own convention
    if declared:
        lines = ["\n", *lines[1:]]
    found = [header for each in (declared[1] if declared else _DELIMITERS) for header in _headers(lines, each)]
    if not with_titles:
        found = [header for header in found if not "".join(lines[: header.first_line - 1]).strip()]
    if any(header.is_unmistakable(is_first=False) and not (header.is_one_cell or header.is_data) for header in found):
        found = [header for header in found if not header.is_one_cell]  # which is then a title
    header = min(found, key=lambda header: (header.first_line, -len(header.cells)), default=None)
    if header is None:
        return None
    return header._replace(delimiter=_NO_DELIMITER) if len(header.cells) == 1 else header


def _headers(lines: list[str], delimiter: str) -> Iterator[Header]:
    reader, first_line = csv.reader(lines, delimiter=delimiter), 1
    rows: list[tuple[int, list[str]]] = []
    with contextlib.suppress(csv.Error):  # a row too long for a header
        for cells in reader:
            rows.append((first_line, cells))
            first_line = reader.line_num + 1
    for index, (first_line, cells) in enumerate(rows):
        if "prompt" in (_key(cell).strip('"') for cell in cells):
            below = next((row for _, row in rows[index + 1 :] if "".join(row).strip()), [])
            yield Header(first_line, cells, delimiter, rows[index - 1][1] if index else [], below)


class Table:
    """The rows under a header, each as an entry with the number of the line on which it starts."""

    def __init__(self, header: Header, cell_limit: int, error: Callable[[int, str], CommandError]) -> None:
        self._header, self._cell_limit, self._error = header, cell_limit, error
        # A space in a prompt counts, unless the header shows that one follows every delimiter.
        self._spaced = {cell[0] for cell in header.cells[1:] if cell} == {" "}

    def entries(self, lines: Iterable[str]) -> Iterator[tuple[int, Entry]]:
        rows = self._rows(lines)
        _, heading = next(rows)
        columns = self._columns(heading)
        for number, cells in rows:
            if not "".join(cells).strip() or cells == heading:  # files joined by `cat` repeat the header
                continue
            if "".join(cells[len(columns) :]).strip():
                raise self._error(
                    number,
                    f"it has more cells than the header has names. Name the column, or put a cell that holds "
                    f"{self._header.delimiter!r} in double quotes.",
                )
            yield number, self._entry(number, dict(zip(columns, cells + [""] * len(columns), strict=False)))

    def _rows(self, lines: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
        """From the header on. Titles are passed over unparsed, as their quotes may be anyhow."""
        lines, above = iter(lines), self._header.first_line - 1
        for number, line in zip(range(1, above + 1), lines, strict=False):
            if line.startswith("```"):
                raise self._error(number, "it is a Markdown code fence. Remove it, and the one below the table.")
        taken: list[str] = []  # the lines of the current row

        def noting() -> Iterator[str]:
            for line in lines:
                taken.append(line)
                yield line

        reader = csv.reader(noting(), delimiter=self._header.delimiter, skipinitialspace=self._spaced, strict=True)
        while True:
            taken.clear()
            number = above + reader.line_num + 1
            usual_limit = csv.field_size_limit(self._cell_limit)  # it holds for the whole process
            try:
                cells = next(reader, None)
            except csv.Error as error:
                cause = "a quote in it is never closed, or text follows the closing one"
                if "limit" in str(error):
                    cause = f"a cell has over {self._cell_limit:,} characters, or its quote is never closed"
                remedy = 'Put the whole cell in double quotes, and write each of its own as "".'
                raise self._error(number, f"{cause}. {remedy}") from None
            finally:
                csv.field_size_limit(usual_limit)
            if cells is None:
                return
            if self._are_rows(taken):
                raise self._error(
                    number,
                    f"a quote joins it to line {number + len(taken) - 1}, though each line is a whole row. If the "
                    'quotes are part of the text, put those cells in double quotes and write each of their own as "". '
                    "If it is one cell, save the table with commas.",
                )
            yield number, cells

    def _are_rows(self, lines: list[str]) -> bool:
        """Whether the lines that a quote joins are each a row. Many programs write TSV with no quoting at all."""
        if len(lines) < 2 or self._header.delimiter != "\t":
            return False
        rows = [line.split("\t") for line in lines if line.strip()]
        return all(len(cells) == len(self._header.cells) and cells[0].strip() for cells in rows)

    def _columns(self, heading: list[str]) -> list[str]:
        """The key of each column, up to the last that has a name."""
        columns: list[str] = []
        last = max(index for index, cell in enumerate(heading) if cell.strip())
        for index, cell in enumerate(heading[: last + 1]):
            name = _key(cell) if _key(cell) in KEYS else cell.strip()
            if is_option(cell):
                raise self._error(
                    self._header.first_line,
                    f'the column "{name}" would be ignored. Options go in a column "sampling", as JSON such as '
                    '{"max_new_tokens": 20}. If it is your own data, rename it.',
                )
            if name in KEYS and name in columns:
                raise self._error(self._header.first_line, f'it has two columns named "{name}". Rename one.')
            columns.append(name if name and name not in columns else f"column {index + 1}")
        return columns

    def _entry(self, number: int, entry: dict[str, Any]) -> Entry:
        if not entry.get("prompt", "").strip():
            if not entry.get("messages", "").strip():
                raise self._error(number, 'its "prompt" cell is empty. Fill it in, or remove the row.')
            entry.pop("prompt", None)
        for key in KEYS[1:]:
            if text := entry.pop(key, "").strip():
                try:
                    entry[key] = json.loads(text)
                except (ValueError, RecursionError):
                    cause = f'its "{key}" cell must be JSON, not {reprlib.repr(text)}.'
                    raise self._error(number, f"{cause} If the column is your own data, rename it.") from None
        return entry
