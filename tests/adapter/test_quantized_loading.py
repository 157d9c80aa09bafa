import json
import shutil
import warnings

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import regraft
from regraft.adapter.checkpoint.files import Checkpoint
from regraft.adapter.checkpoint.loading import load_model
from regraft.adapter.rewrite.quantizing import quantized_in
from regraft.errors import CheckpointError, UnsupportedModelError
from tests.adapter.packers import awq, compressed, edit_settings, edit_tensors, gptq, save_packed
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
        return load_model(Checkpoint(folder), device=torch.device("cpu"))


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
    stored = [weight for weight in map(quantized_in, held.values()) if weight]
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


def test_quantization_reaches_what_the_checkpoint_left(saved):
    replaced = regraft.load(saved, quantization="int8").report.replaced
    assert (replaced["int4 weights"], replaced["int8 weights"]) == (7, 1)


def test_gptq_v2_stores_its_zeros_as_they_are(saved, folder):
    edit_tensors(folder, lambda found: [found[name].add_(0x11111111) for name in found if name.endswith("qzeros")])
    edit_settings(folder, checkpoint_format="gptq_v2")
    assert torch.equal(*(load(each).get_parameter(f"{UP}.weight").clone() for each in (saved, folder)))


def test_a_packers_zero_bias_is_spare_and_any_other_is_an_error(folder):
    edit_tensors(folder, lambda found: found.update({f"{UP}.bias": torch.zeros(96)}))
    assert load(folder).get_submodule(UP).bias is None
    edit_tensors(folder, lambda found: found.update({f"{UP}.bias": torch.ones(96)}))
    with pytest.raises(CheckpointError, match=f"{UP}.bias"):
        load(folder)


def gap(folder, reference, **options):
    engine = regraft.load(folder, **{"backend": "torch", "dtype": "float32"} | options)
    assert engine.report.mode == "paged"
    return deviation(reference, PROMPT, engine.generate(PROMPT, max_new_tokens=4, temperature=0, logprobs=True))


@pytest.mark.parametrize(
    "key",
    [f"{UP}.pre_scale", "model.layers.0.self_attn.k_scale", "model.layers.1.mlp.up_proj.qweight", "rotation.weight"],
)
def test_a_tensor_that_nothing_uses_is_an_error(folder, key):
    edit_tensors(folder, lambda found: found.update({key: torch.ones(64)}))
    with pytest.raises(CheckpointError, match=f"nothing uses.*{key}"):
        load(folder)


def test_a_matrix_cannot_be_both_codes_and_floats(folder):
    edit_tensors(folder, lambda found: found.update({f"{UP}.weight": torch.ones(96, 64)}))
    with pytest.raises(CheckpointError, match=f"both {UP}.weight and codes"):
        load(folder)


def take_settings(folder):
    config = json.loads((folder / "config.json").read_text())
    settings = config.pop("quantization_config")
    (folder / "config.json").write_text(json.dumps(config))
    return {name: value for name, value in settings.items() if name != "quant_method"}


def test_gptq_with_its_settings_in_a_file_of_their_own(saved, folder):
    settings, reference = take_settings(folder), AutoModelForCausalLM.from_pretrained(saved.with_name("plain"))
    with pytest.raises(CheckpointError, match=r"is quantised.*quantize_config\.json"):
        load(folder)
    (folder / "quantize_config.json").write_text(json.dumps(settings))
    assert gap(folder, reference) < TOLERANCE
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-32g.safetensors")
    assert gap(folder, reference) < TOLERANCE
    (folder / "quantize_config.json").write_text(json.dumps(settings | {"checkpoint_format": "marlin"}))
    with pytest.raises(UnsupportedModelError, match="marlin"):
        load(folder)


def test_awq_with_its_settings_in_a_file_of_their_own(tmp_path):
    packed, plain = save_packed(small("llama"), tmp_path, awq(32))
    take_settings(packed)
    settings = {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}
    (packed / "quant_config.json").write_text(json.dumps(settings))
    assert gap(packed, AutoModelForCausalLM.from_pretrained(plain)) < TOLERANCE


@pytest.mark.parametrize(
    ("model_type", "name", "width"),
    [
        ("starcoder2", "model.layers.0.mlp.act", 96),
        ("falcon", "transformer.h.0.mlp.act", 96),
        ("gpt2", "transformer.h.0.mlp.act", 256),
    ],
)
def test_awq_divides_an_activation_by_its_scales(model_type, name, width, tmp_path):
    packed, plain = save_packed(tiny_model(model_type, num_hidden_layers=1), tmp_path, awq(32))
    reference, scales = AutoModelForCausalLM.from_pretrained(plain), torch.linspace(0.5, 2, width)
    edit_tensors(packed, lambda found: found.update({f"{name}.scales": scales}))
    reference.get_submodule(name).register_forward_hook(lambda module, args, out: out / scales)
    assert gap(packed, reference) < TOLERANCE
    assert gap(packed, reference, backend="cpu") < 0.2  # the kernels round their inputs


def test_static_scales_round_a_linears_inputs_as_the_formats_library_does(tmp_path):
    from compressed_tensors.quantization import QuantizationArgs
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize

    packed, plain = save_packed(small("llama"), tmp_path, compressed("int-quantized", strategy="channel"))
    reference, name = AutoModelForCausalLM.from_pretrained(plain), "model.layers.0.mlp.down_proj"
    scale, zero = torch.tensor([0.02]), torch.tensor([-100], dtype=torch.int8)  # it clips
    edit_tensors(packed, lambda found: found.update({f"{name}.input_scale": scale, f"{name}.input_zero_point": zero}))
    assert gap(packed, reference) > 0.3
    grid = QuantizationArgs(strategy="tensor", symmetric=False)
    reference.get_submodule(name).register_forward_pre_hook(lambda _, args: fake_quantize(args[0], scale, zero, grid))
    assert gap(packed, reference) < TOLERANCE
    assert gap(packed, reference, backend="cpu") < 0.2


def test_an_adapter_beside_quantised_weights_applies(saved, folder):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    reference = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(saved.with_name("plain")), config)
    reference.save_pretrained(folder)
    assert gap(folder, reference) < TOLERANCE


def group(**weights):
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"0": {"weights": weights}},
    }


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "hqq"}, "hqq"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "bitsandbytes with load_in_8bit=True"),
        ({"quant_method": "fp8", "weight_block_size": [128, 100]}, r"weight_block_size=\[128, 100\]"),
        ({"quant_method": "fp8", "scale_fmt": "ue4m3"}, "scale_fmt='ue4m3'"),
        ({"quant_method": "fp8", "activation_scheme": "smooth"}, "activation_scheme='smooth'"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ({"bits": 3}, "gptq with bits=3"),
        ({"group_size": 16}, "group_size=16"),
        ({"checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "awq", "version": "GEMV"}, "awq with version='gemv'"),
        ({"quant_method": "compressed-tensors", "format": "mxfp6-pack-quantized"}, "mxfp6"),
        (group(num_bits=4, type="codebook"), "type='codebook'"),
        (group(num_bits=8, type="float", symmetric=False), "symmetric=False"),
        (group(num_bits=4) | {"kv_cache_scheme": {"type": "int", "num_bits": 8}}, "kv_cache_scheme='int8'"),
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
