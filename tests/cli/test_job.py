import json
import subprocess
import sys
import time

import pytest
from PIL import Image

from regraft.cli.feed import feed
from regraft.cli.result_file import ResultFile, open_results
from tests.adapter.test_media_loading import llava
from tests.text.toy_processors import picture_processor

OPTIONS = ("-n", 6, "-t", 1, "--seed", 1)


def write(path, entries):
    path.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    return path


def records(text):
    return sorted(map(json.loads, text.split("\n")[:-1]), key=lambda record: record["line"])


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "prompts.jsonl", [{"prompt": "the cat " * (1 + index % 3)} for index in range(6)])


@pytest.fixture
def output(tmp_path):
    return tmp_path / "results.jsonl"


@pytest.fixture
def command(checkpoint, source, output):
    return "generate", checkpoint, "--input", source, "--output", output, *OPTIONS


def test_results_are_the_engines(run, checkpoint, engine, source):
    messages = [{"role": "user", "content": "dog"}]
    entries = [
        {"prompt": "the cat", "id": "é\ud800"},
        {"prompt": [5, 6, 7], "sampling": {"max_new_tokens": 2, "logprobs": True}},
        {"messages": messages},
        {"prompt": "mat", "sampling": {"num_return_sequences": 3, "temperature": 1, "seed": 4}},
    ]
    outcome = run("generate", checkpoint, "-i", write(source, entries), "-n", 5)
    assert (outcome.status, outcome.err) == (0, "")
    assert json.loads(outcome.out.split("\n")[0])["line"] == 2  # it finishes first
    text, ids, reply, sampled = results = records(outcome.out)
    assert [record["input"] for record in results] == entries
    assert text["text"] == engine.generate("the cat", max_new_tokens=5).text
    assert ids["logprobs"] == pytest.approx(engine.generate([5, 6, 7], max_new_tokens=2, logprobs=True).logprobs, 1e-4)
    assert reply["message"] == engine.chat(messages, max_new_tokens=5).message
    samples = engine.generate("mat", max_new_tokens=5, **entries[3]["sampling"])
    assert [each["text"] for each in sampled["samples"]] == [each.text for each in samples]


def test_text_from_standard_input(run, checkpoint, engine):
    outcome = run("generate", checkpoint, "-i", "-", "--chat", "-n", 3, stdin="cat\n\ndog")
    replies = engine.chat([[{"role": "user", "content": text}] for text in ("cat", "dog")], max_new_tokens=3)
    assert [(each["line"], each["text"]) for each in records(outcome.out)] == [
        (1, replies[0].text),
        (3, replies[1].text),
    ]


def test_a_table_gives_its_prompts_results_and_keeps_its_columns(run, checkpoint, engine, tmp_path):
    (tmp_path / "prompts.csv").write_bytes('id;prompt\r\n007;"café; cat"\r\n'.encode("cp1252"))
    outcome = run("generate", checkpoint, "-i", tmp_path / "prompts.csv", "--encoding", "cp1252", "-n", 3)
    (record,) = records(outcome.out)
    assert (record["line"], record["input"]) == (2, {"id": "007", "prompt": "café; cat"})
    assert record["text"] == engine.generate("café; cat", max_new_tokens=3).text


def test_a_prompt_file_cannot_have_a_picture_read(run, source, tmp_path, monkeypatch):
    (processor := picture_processor()).save_pretrained(tmp_path / "model")
    llava(processor).save_pretrained(tmp_path / "model")
    Image.new("RGB", (8, 8)).save(path := tmp_path / "cat.png")
    monkeypatch.setattr("regraft.text.media._opened", lambda *_: pytest.fail("the file was opened"))
    parts = [{"type": "image", "path": str(path)}, {"type": "image_url", "image_url": {"url": str(path)}}]
    entries = [{"messages": [{"role": "user", "content": each}]} for each in ("cat", parts[:1], parts[1])]
    outcome = run("generate", tmp_path / "model", "-i", write(source, entries), "-n", 2)
    assert (outcome.status, [each["line"] for each in records(outcome.out)]) == (1, [1])
    assert outcome.err.count("the command line reads only text") == 2


def test_what_would_have_no_effect_is_refused(refused, command, source):
    write(source, [{"prompt": "cat", "tools": [{"type": "function"}]}])
    assert 'line 1: "tools" need a conversation' in refused(*command)
    write(source, [[5, 6]])
    assert "--system applies to text" in refused(*command, "--system", "Be brief", status=2)


def test_resuming_from_any_cut_gives_the_unbroken_results(run, command, output):
    assert run(*command).status == 0
    whole = output.read_bytes()
    expected = records(whole.decode())
    assert len({record["text"] for record in expected}) == 6  # equal prompts draw different samples
    second = whole.index(b"\n") + 1
    cuts = [whole[:end] for end in (3, second - 1, second, second + 70, len(whole) - 2, len(whole) - 1)]
    for cut in [*cuts, whole[:second] + b"\0" * 200]:
        output.write_bytes(cut)
        assert run(*command).status == 0
        assert records(output.read_text()) == expected


def test_a_finished_job_loads_nothing_and_added_lines_are_run(run, command, source, output, monkeypatch):
    run(*command)
    before = output.read_bytes()
    with monkeypatch.context() as patches:
        patches.setattr("regraft.load", None)
        assert run(*command) == (0, "", f"Nothing to do: {output} has all 6 results.\n")
    source.write_bytes((source.read_text() + '"more"').replace("\n", "\r\n").encode("utf-16"))
    assert "has 6 of 7" in run(*command).err
    assert json.loads(output.read_bytes().removeprefix(before))["line"] == 7


def test_an_output_of_something_else_is_left_as_it_is(run, refused, command, source, output):
    run(*command)
    whole, prompts = output.read_bytes(), source.read_text()

    def cause(content, *more):
        output.write_bytes(content)
        line = refused(*command, *more)
        assert output.read_bytes() == content
        return line

    assert "other options" in cause(whole[:-9], "--top-k", 3)
    assert "two results for line" in cause(whole + whole)
    assert "line 1: this is not a result" in cause(b"my notes, with no newline")
    assert "line 1: this is not a result" in cause(b'{"line": 1}\n')
    assert "line 1: this is not a result" in cause(whole[:30] + b"\n" + whole)
    for other in (prompts.replace("cat", "dog"), prompts.split("\n")[0]):
        source.write_text(other)
        assert "belongs to another input" in cause(whole[:-9])


def test_paths_that_cannot_be_used(refused, command, source, output, tmp_path):
    assert "same file" in refused(*command, "--output", source, status=2)
    assert "Cannot write" in refused(*command, "--output", tmp_path / "absent" / "results.jsonl")
    assert "Cannot write" in refused(*command, "--output", tmp_path)
    with open_results(output):
        assert "Another job" in refused(*command)


def test_bad_input_is_refused_before_anything_is_written(refused, command, source, output):
    source.write_text('"good"\n{bad\n')
    assert "line 2" in refused(*command)
    source.write_text("\n")
    assert "no prompts" in refused(*command)
    assert not output.exists()


def test_a_fault_of_every_line_is_said_once(refused, checkpoint, source):
    assert "--do-sample" in refused("generate", checkpoint, "-i", source, "--num-return-sequences", 2)


def test_a_prompt_that_the_model_refuses_does_not_stop_the_others(run, command, source, output):
    write(source, ["cat", "x" * 99, [10_000], "dog"])
    outcome = run(*command, "--max-length", 32)
    assert outcome.status == 1
    long, outside, summary = outcome.err.splitlines()
    assert "line 2" in long
    assert "line 3" in outside
    assert "2 of 4 lines have no result" in summary
    write(source, ["cat", "x", [10], "dog"])
    assert run(*command, "--max-length", 32).status == 0
    assert [record["line"] for record in records(output.read_text())] == [1, 2, 3, 4]


def test_ctrl_c_says_how_to_resume(run, command, output, monkeypatch):
    def interrupt(self, record, write=ResultFile.write):
        write(self, record)
        raise KeyboardInterrupt

    monkeypatch.setattr(ResultFile, "write", interrupt)
    assert run(*command) == (130, "", "Interrupted. Run the same command to resume.\n")
    assert len(records(output.read_text())) == 1


def test_a_killed_job_resumes(run, command, source, output):
    write(source, [f"cat {index}" for index in range(300)])
    command = [*map(str, command), "--max-requests", "4"]
    with subprocess.Popen([sys.executable, "-m", "regraft", *command]) as process:
        while process.poll() is None and not (output.exists() and output.stat().st_size):
            time.sleep(0.002)
        process.kill()
    kept = output.read_bytes()
    assert kept
    assert run(*command).status == 0
    assert output.read_bytes().startswith(kept)
    assert [record["line"] for record in records(output.read_text())] == list(range(1, 301))


def test_prompts_are_read_only_as_room_frees(engine):
    read = []

    def groups():
        while True:
            read.append(len(read))
            yield read[-1], engine.request_builder().generate([5, 6], max_new_tokens=1 + len(read) % 3)[0]

    results = feed(engine, groups())
    for finished, _ in zip(range(700), results, strict=False):
        assert len(read) - finished <= 256
    results.close()
    assert engine.stats.pages_in_use == 0
