import csv
import io

import pytest

from regraft.cli.messages import CommandError

PROMPTS = ["The capital of Peru is", 'Say "hello", then stop; or\tnot', "Two\n\n\tlines", " Größe 中文 🙂 "]


def saved(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def prompts(entries):
    return [entry["prompt"] for _, entry in entries]


@pytest.mark.parametrize("name", ["prompts.CSV", "prompts.tsv", "prompts.txt"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_tables_as_spreadsheets_save_them(read, name, encoding, delimiter):
    rows = [["id", "prompt"], *([f"0{index}", text] for index, text in enumerate(PROMPTS))]
    expected = [{"id": id, "prompt": text} for id, text in rows[1:]]
    for dialect in ({}, {"quoting": csv.QUOTE_ALL, "lineterminator": "\r"}):
        data = saved(rows, delimiter=delimiter, **dialect).encode(encoding)
        assert read(data, name) == list(zip((2, 3, 4, 7), expected, strict=True))


@pytest.mark.parametrize("delimiter", ",;\t")
def test_one_column_keeps_every_delimiter(read, delimiter):
    assert prompts(read(saved([[each] for each in ("prompt", *PROMPTS)], delimiter=delimiter), "a.csv")) == PROMPTS


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(" Prompt ,id\na,1\nb,2\n", id="a header as people type it"),
        pytest.param('id, prompt\n1, a\n2, "b"\n', id="a space after each comma"),
        pytest.param("sep=;\nid;prompt\n1,5;a\n2,5;b\n", id="Excel's sep line"),
        pytest.param('Our "best, prompts,\n,\nid,prompt\n1,a\n2,b\n', id="a title"),
        pytest.param("Report,2026\nid,prompt\n1,a\n2,b\n", id="a title that fills its row"),
        pytest.param("Prompt,\n,\nid,prompt\n1,a\n2,b\n", id="a title that is the column's name"),
        pytest.param("id,prompt,,\n1,a,,\n,,,\n\n2,b,,\n,,,\n", id="empty rows and columns"),
        pytest.param(",prompt\n0,a\n1,b\n", id="an index with no name"),
        pytest.param("prompt,id\na\nb,2", id="a short row"),
        pytest.param("\ufeffid,prompt\n1,a\n\ufeffid,prompt\n2,b\n", id="two files joined"),
    ],
)
def test_untidy_tables(read, text):
    assert prompts(read(text, "prompts.csv")) == ["a", "b"]


def test_lines_that_are_passed_over_are_mentioned(read, capsys):
    read("Report\n\nid,prompt\n1,a\n", "prompts.csv")
    assert "line 3 is the header" in capsys.readouterr().err


def test_cells_of_json(read):
    rows = [
        ["prompt", "sampling", "messages"],
        ["a", '{"top_k": 2}', ""],
        ["", "", '[{"role": "user", "content": "b"}]'],
    ]
    assert read(saved(rows), "prompts.csv") == [
        (2, {"prompt": "a", "sampling": {"top_k": 2}}),
        (3, {"messages": [{"role": "user", "content": "b"}]}),
    ]


def test_a_cell_past_the_csv_modules_limit(read):
    limit = csv.field_size_limit()
    assert prompts(read(f"prompt,id\n{'a' * (limit + 1)},1\n", "prompts.csv")) == ["a" * (limit + 1)]
    assert csv.field_size_limit() == limit


def test_the_format_overrules_the_name(read):
    assert prompts(read("prompt\na\n", "prompts.csv", "text")) == ["prompt", "a"]
    assert prompts(read("prompt\na\n", "prompts.jsonl", "csv")) == ["a"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("id,question\n1,a\n", """no column named "prompt"; it begins 'id,question'"""),
        ("kind,text\nprompt,a\nreply,b\n", "line 2: .* so it may be data"),
        ('id\tprompt\n1\t"Open\n2\tsays 5"\n', "line 2: a quote joins it to line 3"),
        ("system,prompt\nBe brief,a\n", 'line 2: "system" would be ignored'),
        ("id,prompt\n1,Hello, world\n", "line 2: it has more cells than the header"),
        ('id,prompt\n1,a\n2,"b\n3,c\n', "line 3: a quote in it is never closed"),
        ('id,prompt\n1,"a" b\n', "line 2: .* text follows the closing one"),
        ("id,prompt\n1,a\nTotal,\n", 'line 3: its "prompt" cell is empty'),
        ("prompt,Prompt\na,b\n", 'line 1: it has two columns named "prompt"'),
        ("prompt,Max Tokens\na,5\n", 'line 1: the column "Max Tokens" would be ignored'),
        ("prompt,sampling\na,greedy\n", 'line 2: its "sampling" cell must be JSON'),
        ("```csv\nprompt\na\n```\n", "line 1: it is a Markdown code fence"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(read, text, cause):
    with pytest.raises(CommandError, match=cause):
        read(text, "prompts.csv")
