"""Weights view their file only while they are packed."""

import gc
import sys
from pathlib import Path

import psutil
import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaMLP

import regraft
from regraft.adapter.file_views import MappedFile, leave_file
from tests.conform import deviation
from tests.zoo import tiny_model

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads mappings from /proc")


def resident_bytes(path):
    return sum(each.rss for each in psutil.Process().memory_maps() if each.path == str(path))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "model_type", ["llama", "gpt2", "granitemoe", "mixtral", "gpt_oss", "deepseek_v3", "jamba", "minimax"]
)
def test_an_engine_does_not_depend_on_its_file(model_type, tied, tmp_path):
    model, prompt = tiny_model(model_type, tie_word_embeddings=tied), list(range(5, 25))
    model.save_pretrained(tmp_path)
    with regraft.load(tmp_path, dtype="float32", device="cpu") as engine:
        assert str(tmp_path) not in Path("/proc/self/maps").read_text()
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
        assert str(tmp_path) not in Path("/proc/self/maps").read_text()
        completion = engine.generate(prompt, max_new_tokens=8, temperature=0, ignore_eos=True, logprobs=True)
    assert deviation(model, prompt, completion) < 1e-3


def test_a_view_leaves_memory_when_it_is_freed_and_its_neighbour_stays(tmp_path):
    path, half = tmp_path / "floats", (8 << 20) + 100
    path.write_bytes(torch.ones(half // 2).numpy().tobytes())
    with path.open("rb") as file:
        whole = MappedFile(file)
        first, second = whole.view(0, half, torch.float32), whole.view(half, 2 * half, torch.float32)
        assert whole.view(2, 10, torch.float32) is None
    second[0] = 5
    assert first.sum() == half // 4
    before = resident_bytes(path)
    del first
    gc.collect()
    assert before - resident_bytes(path) > 7 << 20
    leave_file(second)
    assert str(path) not in Path("/proc/self/maps").read_text()
    assert second[:2].tolist() == [5, 1]
