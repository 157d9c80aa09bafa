import io
from typing import NamedTuple

import pytest

import regraft
from regraft.cli import main
from regraft.cli.prompt_file import open_prompts
from tests.saved import save_checkpoint


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("model"), num_hidden_layers=1)


@pytest.fixture(scope="session")
def engine(checkpoint):
    with regraft.load(checkpoint) as engine:
        yield engine


@pytest.fixture
def run(capsys, monkeypatch):
    def run(*arguments, stdin=""):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        capsys.readouterr()
        return Outcome(main(list(map(str, arguments))), *capsys.readouterr())

    return run


@pytest.fixture
def refused(run):
    """Runs a command that must fail, and gives its one line of error."""

    def refused(*arguments, status=1):
        outcome = run(*arguments)
        assert (outcome.status, outcome.out) == (status, "")
        (line,) = outcome.err.splitlines()
        assert line.startswith("Error: ")
        return line

    return refused


@pytest.fixture
def read(tmp_path):
    """Saves text or bytes as a file of prompts, and gives the numbered entries that are read from it."""

    def read(data, name="prompts.jsonl", layout="auto", encoding=None):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        with open_prompts(str(tmp_path / name), layout, encoding) as prompts:
            entries = list(prompts)
            assert list(prompts) == entries
        return entries

    return read
