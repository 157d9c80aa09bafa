import shutil
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import regraft
from regraft.adapter.loading import load_model
from regraft.adapter.quantising import quantised_in
from regraft.errors import CheckpointError, UnsupportedModelError
from tests.adapter.packers import awq, compressed, edit_settings, gptq, save_packed
from tests.conform import TOLERANCE, deviation
from tests.zoo import tiny_model

PROMPT = list(range(20, 33))
UP = "model.layers.0.mlp.up_proj"
SIZES = {"llama": {}, "mixtral": {"num_local_experts": 3, "intermediate_size": 64}, "gpt2": {}, "falcon": {}}


def small(model_type):
    return tiny_model(model_type, num_hidden_layers=1, **SIZES[model_type])


def load(folder):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return load_model(folder, device=torch.device("cpu"))


def packed_as(bits, **weights):
    return compressed("pack-quantized", num_bits=bits, **weights)


CASES = {
    "gptq": ("llama", lambda: gptq(4, 32, False, True)),
    "gptq ordered": ("llama", lambda: gptq(4, 32, True, False)),
    "gptq ordered with a short last group": ("llama", lambda: gptq(4, 64, True, True)),
    "gptq 8 bits by column": ("llama", lambda: gptq(8, -1, False, False)),
    "gptq ordered experts": ("mixtral", lambda: gptq(4, 32, True, False)),
    "gptq ordered Conv1D": ("gpt2", lambda: gptq(8, 32, True, True)),
    "awq": ("llama", lambda: awq(32)),
    "awq experts": ("mixtral", lambda: awq(64)),
    "awq in a subclass of Linear": ("falcon", lambda: awq(32)),
    "compressed": ("llama", lambda: packed_as(4, group_size=32)),
    "compressed with zeros": ("mixtral", lambda: packed_as(4, group_size=32, symmetric=False)),
    "compressed 8 bits": ("llama", lambda: packed_as(8, strategy="channel", symmetric=False)),
    "compressed W8A8": ("llama", lambda: compressed("int-quantized", strategy="channel")),
    "compressed with one scale": ("llama", lambda: compressed("naive-quantized", strategy="tensor", symmetric=False)),
}


@pytest.mark.parametrize("case", CASES)
def test_weights_are_those_that_the_formats_library_reads(tmp_path, case):
    model_type, packer = CASES[case]
    packed, plain = save_packed(small(model_type), tmp_path, packer(), lambda name: len(name) + ("experts.1" in name))
    reference, engine = AutoModelForCausalLM.from_pretrained(plain), regraft.load(packed)
    held = dict(engine.model.named_parameters())
    for name, expected in reference.named_parameters():
        assert torch.equal(held[name].clone(), expected), name
    stored = [weight for weight in map(quantised_in, held.values()) if weight]
    assert len(stored) == {"llama": 7, "mixtral": 6, "gpt2": 4, "falcon": 1}[model_type]
    assert any(weight.order is not None for weight in stored) == ("ordered" in case)
    assert (engine.report.mode, engine.report.replayed) == ("paged", True)
    settings = {"max_new_tokens": 4, "temperature": 0, "logprobs": True}
    assert deviation(reference, PROMPT, engine.generate(PROMPT, **settings)) < 0.2  # the kernels round their inputs
    exact = regraft.load(packed, backend="torch", dtype="float32").generate(PROMPT, **settings)
    assert deviation(reference, PROMPT, exact) < TOLERANCE


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save_packed(small("llama"), tmp_path_factory.mktemp("gptq"), gptq(4, 32, True, False))[0]


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "copy")


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors")


def test_quantization_reaches_what_the_checkpoint_left(saved):
    replaced = regraft.load(saved, quantization="int8").report.replaced
    assert (replaced["int4 weights"], replaced["int8 weights"]) == (7, 1)


def test_gptq_v2_stores_its_zeros_as_they_are(saved, folder):
    edit_tensors(folder, lambda found: [found[name].add_(0x11111111) for name in found if name.endswith("qzeros")])
    edit_settings(folder, checkpoint_format="gptq_v2")
    assert torch.equal(*(load(each).get_parameter(f"{UP}.weight").clone() for each in (saved, folder)))


def test_a_packers_zero_bias_is_no_cause_for_a_warning(folder):
    edit_tensors(folder, lambda found: found.update({f"{UP}.bias": torch.zeros(96)}))
    assert load(folder).get_submodule(UP).bias is None
    edit_tensors(folder, lambda found: found.update({f"{UP}.bias": torch.ones(96)}))
    with pytest.raises(UserWarning, match=f"{UP}.bias"):
        load(folder)


def group(**weights):
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"0": {"weights": weights}},
    }


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"bits": 3}, "gptq with bits=3"),
        ({"group_size": 16}, "group_size=16"),
        ({"checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "awq", "version": "GEMV"}, "awq with version='gemv'"),
        ({"quant_method": "compressed-tensors", "format": "float-quantized"}, "float-quantized"),
        (group(num_bits=4, type="float"), "type='float'"),
        (group(num_bits=8, strategy="block"), "block"),
        (group(num_bits=4) | {"transform_config": {"config_groups": {}}}, "transform_config"),
    ],
)
def test_other_schemes_are_refused_by_name(folder, settings, named):
    edit_settings(folder, **settings)
    with pytest.raises(UnsupportedModelError, match=named):
        load(folder)


@pytest.mark.parametrize(
    "damage",
    [
        lambda found: found.pop(f"{UP}.scales"),
        lambda found: found.pop(f"{UP}.qweight"),
        lambda found: found.update({f"{UP}.scales": found[f"{UP}.scales"][:1]}),
        lambda found: found.update({f"{UP}.qweight": found[f"{UP}.qweight"][:, :32]}),
        lambda found: found.update({f"{UP}.qweight": found[f"{UP}.qweight"].float()}),
        lambda found: found[f"{UP}.g_idx"].__setitem__(0, 99),
        lambda found: found.update({name: found[name.replace("up_", "down_")].clone() for name in found if UP in name}),
    ],
)
def test_a_damaged_module_is_named(folder, damage):
    edit_tensors(folder, damage)
    with pytest.raises(CheckpointError, match=UP):
        load(folder)


def test_joined_matrices_must_agree_in_their_order(tmp_path):
    packed, _ = save_packed(small("mixtral"), tmp_path, gptq(4, 32, True, True), lambda name: int("w3" in name))
    with pytest.raises(UnsupportedModelError, match="gate_up_proj in different activation orders"):
        load(packed)
