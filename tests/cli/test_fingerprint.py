"""A job resumes on the checkpoint that began it, and on no other."""

import json
import os
import shutil
from pathlib import Path

import huggingface_hub.constants
import peft
import pytest
import transformers

import regraft

FIXTURES = Path(__file__).with_name("fixtures")
COMMIT = "a" * 40


@pytest.fixture
def folder(checkpoint, tmp_path):
    return Path(shutil.copytree(checkpoint, tmp_path / "model"))


@pytest.fixture
def repository(checkpoint, tmp_path, monkeypatch):
    """The checkpoint as "owner/model" in the cache of the Hub's client."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--owner--model"
    shutil.copytree(checkpoint, repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    return repository


@pytest.fixture
def begin(run, tmp_path):
    """Leaves a job with one of its two results, and gives its command and its output."""

    def begin(model):
        source, output = tmp_path / "prompts.txt", tmp_path / "results.jsonl"
        command = "generate", model, "-i", source, "-o", output, "-n", 2
        source.write_text("cat\n")
        assert run(*command).status == 0
        source.write_text("cat\ndog\n")
        return command, output

    return begin


def flip_a_bit(path):
    """As a write in place, which keeps the file's size and date."""
    stat, data = path.stat(), bytearray(path.read_bytes())
    data[-4] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def test_a_folder_is_known_by_its_content(run, refused, begin, folder, checkpoint):
    command, output = begin(folder)
    before = output.read_bytes()
    for name in ("model.safetensors", "chat_template.jinja", "tokenizer.json", "generation_config.json"):
        flip_a_bit(folder / name)
        assert "have changed since. Restore them" in refused(*command)
        assert output.read_bytes() == before
        shutil.copy(Path(checkpoint) / name, folder)
    (folder / "README.md").write_text("A model card")
    assert run(*command) == (0, "", f"Resuming: {output} has 1 of 2 results.\n")


def test_a_hub_model_is_known_by_its_commit(run, refused, begin, repository):
    command, _ = begin("owner/model")
    snapshots, later = repository / "snapshots", "b" * 40
    flip_a_bit(shutil.copytree(snapshots / COMMIT, snapshots / later) / "model.safetensors")
    (repository / "refs" / "main").write_text(later)
    assert f"Pass --revision {COMMIT}" in refused(*command)
    assert run(*command, "--revision", COMMIT).status == 0


def test_an_adapter_is_known_with_its_base(run, refused, begin, folder, tmp_path):
    model, adapter = transformers.AutoModelForCausalLM.from_pretrained(folder), tmp_path / "adapter"
    peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"])).save_pretrained(adapter)
    command, _ = begin(adapter)
    for path in (adapter / "adapter_model.safetensors", folder / "model.safetensors"):
        flip_a_bit(path)
        assert "have changed since" in refused(*command)
        flip_a_bit(path)
    assert run(*command).status == 0


def test_a_change_while_the_model_loads(run, begin, folder, monkeypatch):
    def load(*arguments, **options):
        with (folder / "config.json").open("a") as config:
            config.write("\n")
        return real_load(*arguments, **options)

    (command, output), real_load = begin(folder), regraft.load
    monkeypatch.setattr("regraft.load", load)
    assert "changed while it was loaded" in run(*command).err
    assert len(output.read_text().splitlines()) == 1


def test_results_of_version_0_1_0_resume(run, repository, tmp_path):
    """The fixture is the output of this command at commit fb785f2."""
    output, lines = tmp_path / "results.jsonl", (FIXTURES / "results-0.1.0.jsonl").read_bytes().splitlines(True)
    command = "generate", "owner/model", "-i", FIXTURES / "prompts.jsonl", "-o", output
    command += "-n", 4, "-t", 1, "--seed", 1, "--revision", "main"
    output.write_bytes(b"".join(lines[:2]) + lines[2][:40])
    assert "other options" in run(*command, "--top-k", 3).err
    outcome = run(*command)
    assert outcome.status == 0
    assert "has 2 of 5 results" in outcome.err
    resumed = output.read_bytes().splitlines(True)
    assert resumed[:2] == lines[:2]
    assert [json.loads(line) | {"digest": ""} for line in resumed] == [
        json.loads(line) | {"digest": ""} for line in lines
    ]
    assert "Nothing to do" in run(*command).err
    output.write_bytes(b"".join(lines))
    assert "Nothing to do" in run(*command).err


def test_a_table_that_version_0_1_0_read_as_text_resumes(run, repository, tmp_path):
    source, output = tmp_path / "prompts.csv", tmp_path / "results.jsonl"
    source.write_text("prompt\na dog\nthe,cat\n")
    output.write_bytes((FIXTURES / "results-0.1.0.jsonl").read_bytes().splitlines(True)[2])
    options = "-n", 4, "-t", 1, "--seed", 1, "--revision", "main"
    assert run("generate", "owner/model", "-i", source, "-o", output, *options).status == 0
    results = map(json.loads, output.read_text().rstrip().split("\n"))
    assert {each["line"]: each["input"]["prompt"] for each in results} == {1: "prompt", 2: "a dog", 3: "the,cat"}
