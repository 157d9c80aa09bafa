"""The commands on GGUF files."""

import shutil

import huggingface_hub.constants

from tests.gguf_files.writing import tensors_of, write


def test_check_and_bench_compare_with_the_dequantised_model(run, tmp_path):
    path = write(tmp_path / "model.gguf", tensors_of(["Q4_K", "IQ3_S"]))
    outcome = run("check", tmp_path, "--gguf-file", "model.gguf")
    assert (outcome.status, outcome.out.split()[-2:]) == (0, ["matches", "transformers"])
    assert "4 IQ3_S tensors" in outcome.out
    assert "regraft in Q4_K" in run("bench", path, "--prompts", 2, "--prompt-tokens", 8, "--new-tokens", 2).out


def test_a_job_knows_its_file(run, refused, tmp_path):
    path, source = write(tmp_path / "a.gguf"), tmp_path / "prompts.txt"
    job = "-i", source, "-o", tmp_path / "results.jsonl", "-n", 2
    source.write_text("cat\n")
    assert run("generate", path, *job).status == 0
    write(tmp_path / "b.gguf", tensors_of(["Q4_0"]))
    assert "Nothing to do" in run("generate", tmp_path, "--gguf-file", "a.gguf", *job).err
    assert "another model" in refused("generate", tmp_path, "--gguf-file", "b.gguf", *job)
    shutil.copy(tmp_path / "b.gguf", path)
    assert "have changed since" in refused("generate", path, *job)


def test_a_job_knows_a_file_on_the_hub_by_its_commit(run, refused, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    repository, source = tmp_path / "models--owner--model", tmp_path / "prompts.txt"
    (repository / "refs").mkdir(parents=True)

    def publish(commit):
        (folder := repository / "snapshots" / commit / "Q8_0").mkdir(parents=True)
        write(folder / "model.gguf", split_max_tensors=6)
        (repository / "refs" / "main").write_text(commit)

    command = "generate", "owner/model", "--gguf-file", "Q8_0/model-00001-of-00002.gguf", "-i", source, "-n", 2
    source.write_text("cat\n")
    publish("a" * 40)
    assert run(*command, "-o", tmp_path / "results.jsonl").status == 0
    publish("b" * 40)
    assert f"--revision {'a' * 40}" in refused(*command, "-o", tmp_path / "results.jsonl")
