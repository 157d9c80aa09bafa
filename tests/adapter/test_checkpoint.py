"""The files of a checkpoint: the forms that load, and the error for each that cannot."""

import json
import os
import pickle
import re
import shutil
from unittest import mock

import huggingface_hub
import pytest
import torch
from huggingface_hub import errors as hub_errors
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.utils import hub

import regraft
from regraft.adapter.checkpoint.files import Checkpoint
from regraft.adapter.checkpoint.loading import load_model
from regraft.adapter.checkpoint.tokenizer import load_tokenizer
from regraft.errors import CheckpointError, UnsupportedModelError
from tests.zoo import tiny_model

IDS = torch.arange(3, 23)[None]
UP = "model.layers.1.mlp.up_proj.weight"


def load(folder, revision=None, token=None, trust_remote_code=False, **options):
    return load_model(Checkpoint(folder, revision, token, trust_remote_code), device=torch.device("cpu"), **options)


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def edit_tensors(folder, changes):
    """None removes a tensor."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()} | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, folder / "model.safetensors")


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama", tie_word_embeddings=True)


@pytest.fixture
def folder(model, tmp_path):
    model.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@torch.no_grad()
def assert_loads_as(folder, model):
    loaded = load(folder)
    loaded.set_attn_implementation("eager")
    assert torch.equal(loaded(IDS).logits, model(IDS).logits)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight


def test_shards(model, tmp_path):
    model.save_pretrained(tmp_path, max_shard_size="150KB")
    shards = sorted(tmp_path.glob("*.safetensors"))
    assert len(shards) > 2
    assert_loads_as(tmp_path, model)
    shards[1].unlink()
    with pytest.raises(CheckpointError, match=shards[1].name):
        load(tmp_path)


@pytest.mark.parametrize("shards", [1, 2])
def test_pickles(model, folder, shards):
    (folder / "model.safetensors").unlink()
    tensors = model.state_dict()
    names = ["pytorch_model.bin"] if shards == 1 else ["first.bin", "second.bin"]
    places = {key: names[index % shards] for index, key in enumerate(tensors)}
    for name in names:
        torch.save({key: tensors[key] for key in tensors if places[key] == name}, folder / name)
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    assert_loads_as(folder, model)


def test_a_pickle_cannot_run_code(folder):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    (folder / "model.safetensors").unlink()
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(MakesFolder(), protocol=2))
    with pytest.raises(CheckpointError, match=r"pytorch_model\.bin"):
        load(folder)
    assert not (folder / "ran").exists()


def test_a_path_with_spaces_and_accents(model, folder, monkeypatch):
    moved = folder.rename(folder.with_name("mon modèle à moi"))
    assert_loads_as(str(moved), model)
    monkeypatch.chdir(moved.parent)
    assert_loads_as(moved.name, model)


@pytest.mark.parametrize(("mark", "newline"), [(b"", b"\r\n"), (b"\xef\xbb\xbf", b"\n")])
def test_json_saved_on_windows(model, folder, mark, newline):
    for path in folder.glob("*.json"):
        path.write_bytes(mark + path.read_bytes().replace(b"\n", newline))
    assert_loads_as(folder, model)


def test_the_model_outlives_its_files(model, folder):
    loaded = load(folder)
    (folder / "model.safetensors").write_bytes(bytes((folder / "model.safetensors").stat().st_size))
    shutil.rmtree(folder)
    assert torch.equal(loaded.get_parameter(UP), model.get_parameter(UP))


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "generation_config.json"])
@pytest.mark.parametrize("share", [0, 0.001, 0.9])
def test_a_truncated_file_is_named(folder, name, share):
    content = (folder / name).read_bytes()
    (folder / name).write_bytes(content[: int(share * len(content))])
    with pytest.raises(CheckpointError, match=re.escape(str(folder / name))):
        load(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_missing_file_is_named(folder, name):
    (folder / name).unlink()
    with pytest.raises(CheckpointError, match=f"Found no {name}"):
        load(folder)


@pytest.mark.parametrize("name", [UP, "model.norm.weight", "model.embed_tokens.weight"])
@pytest.mark.parametrize("replacement", [None, torch.zeros(3, 5)])
def test_a_missing_or_misshapen_tensor_is_named(folder, name, replacement):
    edit_tensors(folder, {name: replacement})
    with pytest.raises(CheckpointError, match=name):
        load(folder)


@pytest.mark.parametrize(("expert", "parts"), [(3, ["w1"]), (3, ["w1", "w2", "w3"]), (7, ["w1", "w2", "w3"])])
def test_a_missing_expert_is_named(tmp_path, expert, parts):
    tiny_model("mixtral").save_pretrained(tmp_path)
    prefix = f"model.layers.0.block_sparse_moe.experts.{expert}"
    edit_tensors(tmp_path, {f"{prefix}.{part}.weight": None for part in parts})
    with pytest.raises(CheckpointError, match=f"lacks {prefix}"):
        load(tmp_path)


def test_tensors_that_the_config_leaves_out_get_a_warning(folder):
    with pytest.warns(UserWarning, match=r"model\.layers\.1\."):
        load(folder, config_overrides={"num_hidden_layers": 1})


def test_an_index_cannot_point_outside_the_checkpoint(folder):
    (folder / "model.safetensors").rename(folder.parent / "model.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {UP: "../model.safetensors"}}))
    with pytest.raises(CheckpointError, match="not one of its files"):
        load(folder)


def test_quantised_checkpoints_are_refused_by_name(folder):
    edit_tensors(folder, {UP: torch.zeros(96, 64, dtype=torch.int8)})
    with pytest.raises(UnsupportedModelError, match=f"{UP} is torch.int8"):
        load(folder)
    edit_config(folder, quantization_config={"quant_method": "hqq"})
    with pytest.raises(UnsupportedModelError, match=r"hqq.*regraft\.wrap"):
        load(folder)


def test_an_unknown_architecture_is_named(folder):
    edit_config(folder, model_type="llama9")
    with pytest.raises(UnsupportedModelError, match="llama9"):
        load(folder)


def test_an_adapter_needs_its_base_model(tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "some/base"}))
    with pytest.raises(CheckpointError, match=r"adapter.*some/base"):
        load(tmp_path)


def test_sources_that_are_not_checkpoints(model, folder):
    with pytest.raises(CheckpointError, match="is a file"):
        load(folder / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"no folder .*absent"):
        load(str(folder / "absent"))
    with pytest.raises(TypeError, match="wrap"):
        load(model)


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (hub_errors.RepositoryNotFoundError, "spelling"),
        (hub_errors.RemoteEntryNotFoundError, "spelling"),
        (hub_errors.GatedRepoError, "gated"),
        (hub_errors.RevisionNotFoundError, "no revision 'v9'"),
    ],
)
def test_refusals_of_the_hub_name_the_id(monkeypatch, error, advice):
    monkeypatch.setattr(hub, "resolve_revision", lambda name, revision, **options: revision)
    monkeypatch.setattr(hub, "hf_hub_download", mock.Mock(side_effect=error("refused", response=mock.MagicMock())))
    with pytest.raises(CheckpointError, match=f"someone/modle.*{advice}"):
        load("someone/modle", revision="v9", token="secret")
    assert hub.hf_hub_download.call_args.kwargs["token"] == "secret"


@pytest.fixture
def repository(folder, tmp_path, monkeypatch):
    """Serves `folder` as the Hub's "some/model". The download of a file in the returned dict raises its value."""
    cache, commit, failures = tmp_path / "cache", "c" * 40, {}
    snapshot = cache / "models--some--model" / "snapshots" / commit
    snapshot.mkdir(parents=True)

    def download(name, filename, local_files_only, **options):
        if local_files_only or filename in failures:
            raise failures.get(filename, hub_errors.LocalEntryNotFoundError("offline"))
        if not (folder / filename).exists():
            raise hub_errors.RemoteEntryNotFoundError("404", response=mock.MagicMock())
        shutil.copy(folder / filename, snapshot)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(hub, "resolve_revision", lambda *args, **options: commit)
    monkeypatch.setattr(hub, "hf_hub_download", download)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 7}))
    return failures


@pytest.mark.parametrize("name", ["generation_config.json", "adapter_config.json", "model.safetensors"])
@pytest.mark.parametrize(
    "error", [hub_errors.LocalEntryNotFoundError("503"), ConnectionResetError("reset"), RuntimeError("cut short")]
)
def test_a_failed_download_is_not_an_absent_file(repository, name, error):
    repository[name] = error
    with pytest.raises(CheckpointError, match=f"Cannot fetch {name}"):
        load("some/model")
    repository.clear()
    assert load("some/model").generation_config.eos_token_id == 7


def test_a_mirrors_bare_404_is_an_absent_file(repository):
    error = repository["adapter_config.json"] = hub_errors.LocalEntryNotFoundError("not cached")
    error.__cause__ = hub_errors.HfHubHTTPError("404", response=mock.MagicMock(status_code=404))
    assert load("some/model").generation_config.eos_token_id == 7


def test_a_cached_model_loads_without_the_hub(repository, monkeypatch):
    load("some/model")
    repository["adapter_config.json"] = hub_errors.LocalEntryNotFoundError("no connection")
    assert load("some/model").generation_config.eos_token_id == 7
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert load("some/model", trust_remote_code=True).generation_config.eos_token_id == 7


def test_settings_that_a_partial_download_left_out_are_missed_offline(repository, tmp_path, monkeypatch):
    load("some/model")
    next(tmp_path.glob("cache/**/generation_config.json")).unlink()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    listing = [mock.Mock(path="generation_config.json")]
    monkeypatch.setattr(huggingface_hub, "get_cached_repo_tree", lambda *args, **options: listing)
    with pytest.raises(CheckpointError, match=r"generation_config\.json.*The Hub has it"):
        load("some/model")


def test_a_broken_link_is_not_an_absent_file(folder):
    (folder / "generation_config.json").unlink()
    (folder / "generation_config.json").symlink_to(folder / "gone")
    with pytest.raises(CheckpointError, match=r"generation_config\.json is a link"):
        load(folder)


@torch.no_grad()
def test_the_config_for_this_version_of_transformers_is_the_one_read(model, folder):
    config = json.loads((folder / "config.json").read_text())
    for version, epsilon in [("4.0.0", 0.5), ("99.0.0", 9.0)]:
        (folder / f"config.{version}.json").write_text(json.dumps(config | {"rms_norm_eps": epsilon}))
    edit_config(folder, configuration_files=["config.4.0.0.json", "config.99.0.0.json"])
    expected = AutoModelForCausalLM.from_pretrained(folder)(IDS).logits
    torch.testing.assert_close(load(folder)(IDS).logits, expected)
    assert not torch.allclose(model(IDS).logits, expected, atol=0.1)
    (folder / "config.4.0.0.json").unlink()
    with pytest.raises(CheckpointError, match=r"config\.4\.0\.0\.json"):
        load(folder)


def test_a_decoding_loop_that_transformers_would_run_is_refused(model, folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path)
    (folder / "custom_generate").mkdir()
    (folder / "custom_generate/generate.py").write_text("def generate(*args, model, **kwargs):\n    return 'own'\n")
    assert_loads_as(folder, model)  # untrusted, transformers leaves it alone too
    with pytest.raises(UnsupportedModelError, match="custom_generate"):
        load(folder, trust_remote_code=True)
    live = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    assert live.generate(IDS) == "own"
    with pytest.raises(UnsupportedModelError, match="custom_generate"):
        regraft.wrap(live)
    del live.generate
    assert regraft.wrap(live).report.mode == "paged"


@pytest.fixture
def tokenizer_folder(folder):
    vocabulary = {"<|endoftext|>": 0, "a": 1, "b": 2, "ab": 3}
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    (folder / "merges.txt").write_text("#version: 0.2\na b\n")
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "GPT2Tokenizer"}))
    return folder


def test_a_tokenizer_is_optional(folder):
    assert load_tokenizer(Checkpoint(folder)) is None


def test_a_tokenizer_loads(tokenizer_folder):
    assert load_tokenizer(Checkpoint(tokenizer_folder)).encode("abb") == [3, 2]


def test_a_damaged_tokenizer_is_named(tokenizer_folder):
    (tokenizer_folder / "tokenizer.json").write_text('{"model": ')
    with pytest.raises(CheckpointError, match=r"Cannot read .*tokenizer\.json"):
        load_tokenizer(Checkpoint(tokenizer_folder))


def test_a_tokenizer_needs_its_vocabulary(tokenizer_folder):
    (tokenizer_folder / "vocab.json").unlink()
    (tokenizer_folder / "merges.txt").unlink()
    with pytest.raises(CheckpointError, match=r"vocab\.json"):
        load_tokenizer(Checkpoint(tokenizer_folder))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_large_tensors_are_read_in_pieces(tmp_path, dtype):
    model = tiny_model("llama", vocab_size=20_001, num_hidden_layers=1)
    model.save_pretrained(tmp_path)
    loaded = load(tmp_path, dtype=dtype)
    torch.testing.assert_close(loaded.state_dict(), model.to(dtype).state_dict(), rtol=0, atol=0)
    assert loaded.lm_head.weight.untyped_storage().nbytes() == loaded.lm_head.weight.nbytes
