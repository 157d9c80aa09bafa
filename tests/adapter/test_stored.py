"""Weights stay in their file until they are packed, and a file that changes meanwhile is an error."""

import contextlib
import os
import sys
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import save_file
from transformers.models.llama.modeling_llama import LlamaMLP

import regraft
from regraft.adapter.checkpoint import stored, tensor_files
from regraft.kernels import choose_backend
from tests.adapter.packers import gptq, save_packed
from tests.conform import deviation
from tests.zoo import tiny_model

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads mappings from /proc")


def is_mapped(folder):
    return str(folder) in Path("/proc/self/maps").read_text()


def is_held(folder):
    return is_mapped(folder) or any(each.path.startswith(str(folder)) for each in psutil.Process().open_files())


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "model_type", ["llama", "gpt2", "granitemoe", "mixtral", "gpt_oss", "deepseek_v3", "jamba", "minimax"]
)
def test_an_engine_does_not_depend_on_its_file(model_type, tied, tmp_path):
    model, prompt = tiny_model(model_type, tie_word_embeddings=tied), list(range(5, 25))
    model.save_pretrained(tmp_path)
    with regraft.load(tmp_path, dtype="float32", device="cpu") as engine:
        assert not is_held(tmp_path)
        (tmp_path / "model.safetensors").write_bytes(b"")
        completion = engine.generate(prompt, max_new_tokens=8, temperature=0, ignore_eos=True, logprobs=True)
    assert deviation(model, prompt, completion) < 1e-3


def test_a_linear_that_the_model_also_holds_in_a_list_leaves_the_file(tmp_path, monkeypatch):
    model, prompt = tiny_model("llama"), list(range(5, 25))
    model.save_pretrained(tmp_path)
    build = LlamaMLP.__init__

    def build_with_list(self, config):
        build(self, config)
        self.steps = [self.down_proj]

    monkeypatch.setattr(LlamaMLP, "__init__", build_with_list)
    monkeypatch.setattr(
        LlamaMLP, "forward", lambda self, x: self.steps[0](self.act_fn(self.gate_proj(x)) * self.up_proj(x))
    )
    with regraft.load(tmp_path, dtype="float32", device="cpu") as engine:
        monkeypatch.undo()
        assert not is_held(tmp_path)
        completion = engine.generate(prompt, max_new_tokens=8, temperature=0, ignore_eos=True, logprobs=True)
    assert deviation(model, prompt, completion) < 1e-3


@contextlib.contextmanager
def at_read(number, change):
    """Calls `change` just before a read of tensors. Yields a list with an entry for each read."""
    reads, fill = [], tensor_files.OpenFile.fill

    def counted(self, spans):
        assert not is_mapped(self.path)  # a mapping of a file that shrinks is SIGBUS
        if len(reads) == number:
            change(self.path)
        reads.append(self.path)
        fill(self, spans)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensor_files.OpenFile, "fill", counted)
        yield reads


def truncate(path):
    os.truncate(path, 64)


def overwrite(path):
    status = path.stat()
    path.write_bytes(bytes(status.st_size))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns + 10**7))  # the file system's clock is coarse


@pytest.mark.parametrize(
    ("model_type", "options", "change"),
    [
        ("llama", {}, truncate),
        ("llama", {}, overwrite),
        ("llama", {"backend": "torch", "dtype": "bfloat16"}, truncate),
        ("mixtral", {"quantization": "int8"}, truncate),
        ("gptq", {}, truncate),
    ],
)
def test_a_file_that_changes_at_any_stage_of_load_is_named(model_type, options, change, tmp_path):
    if model_type == "gptq":
        folder, _ = save_packed(tiny_model("llama", num_hidden_layers=1), tmp_path, gptq(4, 32, False, True))
    else:
        tiny_model(model_type, num_hidden_layers=1).save_pretrained(folder := tmp_path)
    content = (folder / "model.safetensors").read_bytes()
    with at_read(-1, change) as reads:
        regraft.load(folder, device="cpu", **options).close()
    for number in (0, len(reads) // 3, 2 * len(reads) // 3, len(reads) - 1):
        (folder / "model.safetensors").write_bytes(content)
        with at_read(number, change), pytest.raises(regraft.CheckpointError, match=r"model\.safetensors changed"):
            regraft.load(folder, device="cpu", **options)


def test_adapters_and_medusa_heads_are_read_in_the_same_way(tmp_path):
    for name in ("adapter_model", "medusa_lm_head"):
        save_file({"0.0.weight": torch.ones(512, 64)}, tmp_path / f"{name}.safetensors")
    (tmp_path / "adapter_config.json").write_text("{}")
    model = tiny_model("llama", num_hidden_layers=1)
    with at_read(0, truncate), pytest.raises(regraft.CheckpointError, match=r"adapter_model\.safetensors changed"):
        regraft.wrap(model).load_adapter(tmp_path, "a")
    with at_read(0, truncate), pytest.raises(regraft.CheckpointError, match=r"medusa_lm_head\.safetensors changed"):
        regraft.wrap(model, speculation=regraft.Medusa(tmp_path))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_stacking_joining_and_cutting_in_the_file_equal_those_in_memory(dim, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "_STAGED", 256)
    monkeypatch.setattr(stored, "_FAR", 64)
    tensors = {f"{half}{expert}": torch.randn(7, 40) for half in "gu" for expert in range(5)}
    save_file(tensors, tmp_path / "tensors.safetensors")
    unread = {name: read() for name, read in tensor_files.open_tensors([tmp_path / "tensors.safetensors"]).items()}

    def joined(parts):
        return torch.cat(
            [torch.stack([stored.as_dtype(parts[f"{half}{n}"], dtype) for n in range(5)]) for half in "gu"], 1
        )

    whole, runs = joined(unread), [range(3, 5), range(1), range(2, joined(tensors).shape[dim])]
    assert torch.equal(stored.parts_of(whole, dim, runs), stored.parts_of(joined(tensors), dim, runs))
    assert stored.is_unread(whole)
    assert torch.equal(whole, joined(tensors))


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("shape", [(333, 71), (5, 200, 135)])
def test_a_matrix_is_packed_piece_by_piece(shape, transposed, backend, tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "_CACHED", 1)
    save_file({"weight": (weight := torch.randn(shape))}, tmp_path / "tensors.safetensors")
    unread = tensor_files.open_tensors([tmp_path / "tensors.safetensors"])["weight"]()
    backend, expected = choose_backend(backend, torch.device("cpu")), weight.mT if transposed else weight
    packed = backend.pack_pieces(expected, stored.Scratch().pieces(unread, transposed))
    assert torch.equal(backend.unpack(packed).reshape(expected.shape), expected)
