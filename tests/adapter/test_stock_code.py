"""Hub kernels and Liger's patches: the result is theirs, and is replayed if transformers' code gives the same."""

import json
import types

import kernels
import pytest
from transformers.models.llama import modeling_llama

from tests.engine.harness import assert_matches, paged
from tests.zoo import tiny_model

pytestmark = pytest.mark.filterwarnings(r"ignore:\s*No kernel mapping")

# Like a launch of Triton, `unseen` works on addresses, and none of PyTorch's operators takes part.
SOURCE = """
import ctypes, types, torch
from torch import nn

def unseen(x):
    x, out = x.contiguous(), torch.empty(x.shape)
    ctypes.memmove(out.data_ptr(), x.data_ptr(), x.nbytes)
    return out

def norm(self, x):
    return unseen(nn.functional.rms_norm(x, x.shape[-1:], self.weight, self.variance_epsilon))

def rope(q, k, cos, sin, unsqueeze_dim=1):
    return [unseen(x * cos + torch.cat([-x[..., 8:], x[..., :8]], -1) * sin * {gain}) for x in (q, k)]

class Norm(nn.Module):
    forward = norm

class Rope(nn.Module):
    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        return rope(q, k, cos, sin)

layers = types.SimpleNamespace(Norm=Norm, Rope=Rope)
"""


def hub_kernels(model, source, folder, monkeypatch):
    metadata = {"name": "toy", "id": folder.name, "version": 1, "license": "MIT", "python-depends": []}
    (folder / "metadata.json").write_text(json.dumps(metadata | {"backend": {"type": "cpu"}}))
    (folder / "__init__.py").write_text(source)
    layers = {"RMSNorm": "Norm", "rotary_pos_emb": "Rope"}
    mapping = {name: {"cpu": kernels.LocalLayerRepository(folder, layer_name=each)} for name, each in layers.items()}
    with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
        kernels.kernelize(model, mode=kernels.Mode.INFERENCE, device="cpu")


def liger(model, source, folder, monkeypatch):
    """What `apply_liger_kernel_to_llama(model=model)` does. Its own kernels need a GPU."""
    exec(source, scope := {"__name__": "liger_kernel.transformers"})
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", scope["rope"])
    for module in model.modules():
        if isinstance(module, modeling_llama.LlamaRMSNorm):
            module.forward = types.MethodType(scope["norm"], module)


@pytest.mark.parametrize("gain", [1, 0.9])
@pytest.mark.parametrize("apply", [hub_kernels, liger])
def test_kernels_in_the_place_of_transformers_code(apply, gain, tmp_path, monkeypatch):
    apply(model := tiny_model("llama"), SOURCE.format(gain=gain), tmp_path, monkeypatch)
    engine = paged(model)
    assert_matches(engine, model)
    assert engine.report.replayed if gain == 1 else "tensor's address" in engine.report.replay_reason
    assert model.model.norm.forward.__name__ == "norm"


def test_a_wrapper_around_a_kernel_is_never_taken_out(tmp_path, monkeypatch):
    """This one changes nothing that the self-check sees."""
    hub_kernels(model := tiny_model("llama"), SOURCE.format(gain=1), tmp_path, monkeypatch)
    kernel = model.model.norm.forward
    model.model.norm.forward = types.MethodType(lambda self, x: kernel(x.clamp(max=1e4)), model.model.norm)
    assert "tensor's address" in paged(model).report.replay_reason
