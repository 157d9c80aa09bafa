"""What users of transformers expect of loading, importing and `datasets.map`."""

import pickle
import shutil
import subprocess
import sys

import datasets
import peft
import pytest
import torch
import transformers
from datasets.fingerprint import Hasher

import regraft
from tests.engine.harness import ids
from tests.saved import save_checkpoint
from tests.zoo import tiny_model

TOKENS, COMMIT = [token % 280 for token in ids(12)], "0123456789" * 4


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def expected(folder):
    return regraft.load(folder).score(TOKENS)


def in_cache(cache, name, source, subfolder=""):
    """A repository as the Hub's client keeps it."""
    repository = cache / f"models--{name.replace('/', '--')}"
    shutil.copytree(source, repository / "snapshots" / COMMIT / subfolder)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)


def save_adapter(folder, target):
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(folder), config).save_pretrained(target)


def test_a_subfolder_and_a_variant(folder, expected, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.save_pretrained(tmp_path / "step" / "5", variant="fp16", max_shard_size="20KB")
    (tmp_path / "model.safetensors").unlink()
    engine = regraft.load(tmp_path, subfolder="step/5", variant="fp16")
    assert engine.score(TOKENS) == expected
    assert engine.tokenizer.chat_template  # the root's
    with pytest.raises(regraft.CheckpointError, match=r"step/5/model\.bf16\.safetensors"):
        regraft.load(tmp_path, subfolder="step/5", variant="bf16")


def test_a_cache_of_ones_own_with_no_network(folder, expected, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("it goes online"))
    in_cache(tmp_path, "some/model", folder, "inner")
    engine = regraft.load("some/model", cache_dir=tmp_path, local_files_only=True, subfolder="inner")
    assert (engine.score(TOKENS), engine.tokenizer is None) == (expected, False)
    with pytest.raises(regraft.CheckpointError, match="some/other"):
        regraft.load("some/other", cache_dir=tmp_path, local_files_only=True)


def test_an_adapter_by_revision_and_subfolder(folder, expected, tmp_path, monkeypatch):
    save_adapter(folder, tmp_path / "adapter")
    in_cache(tmp_path, "some/adapter", tmp_path / "adapter", "best")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    engine = regraft.load(folder)
    engine.load_adapter(tmp_path / "adapter", "plain")
    engine.load_adapter("some/adapter", "chosen", revision=COMMIT, token="secret", subfolder="best")
    assert engine.score(TOKENS, adapter="chosen") == engine.score(TOKENS, adapter="plain") != expected
    with pytest.raises(regraft.CheckpointError):
        engine.load_adapter("some/adapter", "other", revision="f" * 40, subfolder="best")


@pytest.mark.parametrize(
    ("options", "ours"),
    [
        ({"device_map": "auto"}, "device.*tensor_parallel"),
        ({"torch_dtype": "auto"}, "load's dtype"),
        ({"load_in_4bit": True}, "Use quantization"),
        ({"num_labels": 3}, "config_overrides"),
        ({"sub_folder": "a"}, "Did you mean subfolder"),
        ({"subfolder": "../a"}, "inside the checkpoint"),
        ({"code_revision": "main"}, "trust_remote_code"),
        ({"gguf_file": "a.gguf", "variant": "fp16"}, "variant has no meaning"),
    ],
)
def test_other_arguments_name_ours(folder, options, ours):
    with pytest.raises((TypeError, ValueError), match=ours):
        regraft.load(folder, **options)


def test_loading_shows_progress(folder, capsys):
    regraft.load(folder, progress=True)
    shown = capsys.readouterr().err
    assert all(stage in shown for stage in ("reading weights", "packing linears", "checking"))
    regraft.load(folder, progress=False)
    assert not capsys.readouterr().err


def test_a_fingerprint_follows_all_that_decides_results(folder, tmp_path):
    engine = regraft.load(folder)
    seen = [Hasher.hash(engine)]
    engine.chat([{"role": "user", "content": "Hi"}], max_new_tokens=2)
    assert Hasher.hash(engine) == Hasher.hash(regraft.load(folder)) == seen[0]
    save_adapter(folder, tmp_path)
    for change in (
        lambda: setattr(engine.model.generation_config, "repetition_penalty", 1.5),
        lambda: setattr(engine.tokenizer, "chat_template", "{{ messages }}"),
        lambda: engine.load_adapter(tmp_path, "one"),
    ):
        change()
        seen.append(Hasher.hash(engine))
    seen += [Hasher.hash(regraft.load(folder, dtype="bfloat16")), Hasher.hash(regraft.load(folder, max_length=20))]
    assert len(set(seen)) == len(seen)
    copy = pickle.loads(pickle.dumps(engine))
    options = {"max_new_tokens": 6, "adapter": "one", "logprobs": True}
    assert copy.generate(TOKENS, **options).logprobs == engine.generate(TOKENS, **options).logprobs


def test_a_pickle_that_would_be_another_model_is_refused(tmp_path):
    engine = regraft.load(save_checkpoint(tmp_path), token="secret")
    pickled = pickle.dumps(engine)
    assert b"secret" not in pickled
    save_checkpoint(tmp_path, seed=1)
    with pytest.raises(pickle.UnpicklingError, match="has changed"):
        pickle.loads(pickled)
    with engine.model.model.norm.register_forward_hook(lambda *_: None), pytest.raises(pickle.PicklingError):
        pickle.dumps(engine)
    engine.model.model.norm.weight.data.mul_(2)
    with pytest.raises(pickle.PicklingError, match="has been edited"):
        pickle.dumps(engine)


def test_map_reuses_its_cache_until_a_live_model_changes(tmp_path):
    datasets.Dataset.from_dict({"ids": [TOKENS]}).save_to_disk(tmp_path)
    model, table = tiny_model("llama"), datasets.load_from_disk(tmp_path)
    engine = regraft.patch(model)

    def mapped():
        return table.map(lambda row: {"scores": engine.score(row["ids"]).logprobs})["scores"][0], engine.stats.steps

    first = mapped()
    assert mapped() == first
    model.lm_head.weight.data.mul_(2)
    assert mapped()[0] != first[0]
    assert pickle.loads(pickle.dumps(engine)).score(TOKENS) == engine.score(TOKENS)


def test_help_and_bad_usage_need_no_torch_and_the_switch_still_comes():
    program = """
import sys
from regraft.cli import main
calls = ["--help", "--version", "serve --help", "generate m", "chat", "check m --dtype x", "serve m --host 192.0.2.1"]
print([main(call.split()) for call in calls], {"torch", "transformers", "fastapi"} & set(sys.modules))
from transformers import AttentionInterface
print("regraft" in AttentionInterface())
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.stdout.splitlines()[-2:] == ["[0, 0, 0, 2, 2, 2, 2] set()", "True"], run.stderr
    assert all(getattr(regraft, name) for name in regraft.__all__)
