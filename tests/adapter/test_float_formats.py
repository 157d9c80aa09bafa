"""Checkpoints in FP8, MXFP4, NVFP4 and NF4."""

import json
import shutil
import warnings

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Mxfp4Config
from transformers.quantizers.base import SequentialLlama4TextExperts

import regraft
from regraft.adapter.checkpoint.files import Checkpoint
from regraft.adapter.checkpoint.loading import load_model
from regraft.adapter.rewrite.quantizing import count_quantized
from regraft.errors import CheckpointError, UnsupportedModelError
from tests import media_zoo
from tests.adapter.packers import compressed_floats, edit_settings, edit_tensors, save_fp8, save_packed, save_quantized
from tests.conform import TOLERANCE, deviation
from tests.zoo import tiny_model

PROMPT = list(range(20, 33))
GREEDY = {"max_new_tokens": 4, "temperature": 0, "logprobs": True}
ROUNDED = 0.2  # the native kernels round their inputs
UP = "model.layers.0.mlp.up_proj"
SIZES = {
    "mixtral": {"num_local_experts": 3, "intermediate_size": 64},
    "gpt_oss": {"num_local_experts": 3, "intermediate_size": 64, "layer_types": ["full_attention"]},
    "deepseek_v3": {"first_k_dense_replace": 0, "moe_intermediate_size": 32, "q_lora_rank": 32, "kv_lora_rank": 32},
    "llama4_text": {"layer_types": ["full_attention"], "no_rope_layers": [1], "moe_layers": [0]},
}


def small(model_type="llama", **sizes):
    return tiny_model(model_type, num_hidden_layers=1, **SIZES.get(model_type, {}) | sizes)


def load(folder):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return load_model(Checkpoint(folder), device=torch.device("cpu"), dtype="float32")


def from_pretrained(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


def gap(folder, reference, backend="torch", **options):
    engine = regraft.load(folder, backend=backend, dtype="float32", **options)
    assert engine.report.mode == "paged"
    assert engine.report.replayed or backend == "torch"
    return deviation(reference, PROMPT, engine.generate(PROMPT, **GREEDY))


def check_weights(folder, reference, **counts):
    model = load(folder)
    for name, expected in reference.named_parameters():
        assert torch.equal(model.get_parameter(name).clone(), expected), name
    assert count_quantized(model) == {f"{name} weights": count for name, count in counts.items()}


def check(folder, reference, **counts):
    check_weights(folder, reference, **counts)
    assert gap(folder, reference) < TOLERANCE
    assert gap(folder, reference, "cpu") < ROUNDED


def fp8(preset, **changes):
    return compressed_floats(preset, "float-quantized", **changes)


def nvfp4():
    return compressed_floats("NVFP4A16", "nvfp4-pack-quantized")


def mxfp4():
    return compressed_floats("MXFP4", "mxfp4-pack-quantized")


def replace_settings(folder, settings):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def rename(folder, old, new):
    def change(found):
        found.update({name.removesuffix(old) + new: found.pop(name) for name in list(found) if name.endswith(old)})

    edit_tensors(folder, change)


COMPRESSED = {
    "tensor": ("mixtral", lambda: fp8("FP8"), {"FP8": 6}),
    "channel": ("llama", lambda: fp8("FP8_DYNAMIC"), {"FP8": 7}),
    "blocks that overhang": ("llama", lambda: fp8("FP8_BLOCK", block_structure=[64, 64]), {"FP8": 7}),
    "blocks in latent attention": ("deepseek_v3", lambda: fp8("FP8_BLOCK", block_structure=[32, 32]), {"FP8": 10}),
    "MXFP8": ("llama", lambda: compressed_floats("MXFP8", "mxfp8-quantized"), {"FP8": 7}),
    "MXFP4": ("llama", mxfp4, {"MXFP4": 7}),
    "NVFP4": ("mixtral", nvfp4, {"NVFP4": 6}),
}


@pytest.mark.parametrize("case", COMPRESSED)
def test_compressed_tensors(tmp_path, case):
    model_type, packer, counts = COMPRESSED[case]
    packed, plain = save_packed(small(model_type), tmp_path, packer())
    check(packed, from_pretrained(plain), **counts)


@pytest.mark.parametrize(
    ("model_type", "settings", "count"),
    [
        ("llama", {"weight_block_size": (32, 32), "modules_to_not_convert": ["lm_head", "o_proj"]}, 6),
        ("mixtral", {"weight_block_size": None}, 6),
        ("mixtral", {"weight_block_size": (16, 32), "scale_fmt": "ue8m0"}, 6),
        ("granitemoe", {"weight_block_size": (32, 32)}, 6),
    ],
)
def test_transformers_fp8(tmp_path, model_type, settings, count):
    check(*save_fp8(small(model_type), tmp_path, **settings), FP8=count)


def test_llama_4_keeps_its_experts_apart(tmp_path):
    model = small("llama4_text", num_local_experts=2)
    layer = model.model.layers[0].feed_forward
    layer.experts = SequentialLlama4TextExperts(model.config)
    packed, plain = save_packed(model, tmp_path, fp8("FP8_DYNAMIC"))
    model.load_state_dict(load_file(plain / "model.safetensors"))
    check(packed, model, FP8=13)


def test_a_quantised_embedding_is_the_head_that_is_tied_to_it(tmp_path):
    model = small(tie_word_embeddings=True)
    model.save_pretrained(tmp_path)
    with fp8("FP8") as (pack, _), torch.no_grad():
        tensors, model.lm_head.weight.data = pack(model.lm_head, 0)
    edit_tensors(tmp_path, lambda found: found.update({f"model.embed_tokens.{k}": v for k, v in tensors.items()}))
    replace_settings(tmp_path, {"quant_method": "fp8", "weight_block_size": [128, 128]})
    check(tmp_path, model, FP8=1)


@pytest.mark.parametrize("is_turned", [False, True])
def test_stacked_experts_that_transformers_may_transpose(tmp_path, is_turned):
    model = media_zoo.tiny_model("qwen3_vl_moe")
    packed, reference = save_fp8(
        model, tmp_path, weight_block_size=(32, 32), modules_to_not_convert=["lm_head", ".*visual"]
    )
    if is_turned:  # its other matrices are square, and transformers takes those as they are
        edit_tensors(packed, lambda found: found.update({k: v.mT for k, v in found.items() if "experts.down" in k}))
    assert gap(packed, reference) < TOLERANCE


@pytest.mark.parametrize(
    ("packer", "settings", "scale"),
    [
        (lambda: fp8("FP8_BLOCK", block_structure=[64, 64]), {"weight_block_size": [64, 64]}, "weight_scale_inv"),
        (lambda: fp8("FP8_BLOCK", block_structure=[64, 64]), {"weight_block_size": [64, 64]}, "scale"),
        (lambda: fp8("FP8"), {"activation_scheme": "static"}, "weight_scale"),
        (lambda: fp8("FP8_DYNAMIC"), {"quant_method": "fbgemm_fp8"}, "weight_scale"),
        (lambda: fp8("FP8"), {"quant_method": "modelopt", "quant_algo": "FP8"}, "weight_scale"),
        (lambda: compressed_floats("MXFP8", "mxfp8-quantized"), {"quant_method": "mxfp8"}, "weight_scale_inv"),
    ],
)
def test_other_names_for_fp8(tmp_path, packer, settings, scale):
    packed, plain = save_packed(small(), tmp_path, packer())
    rename(packed, "weight_scale", scale)
    replace_settings(packed, {"quant_method": "fp8"} | settings)
    check_weights(packed, from_pretrained(plain), FP8=7)


def test_fp4_experts_beside_fp8_attention(tmp_path):
    """As DeepSeek V4 has them."""
    model = small("mixtral")
    experts = load_file(save_packed(model, tmp_path / "4", mxfp4())[0] / "model.safetensors")
    packed, _ = save_fp8(model, tmp_path, weight_block_size=(32, 32))
    kinds = {"weight_packed": ("weight", torch.int8), "weight_scale": ("weight_scale_inv", torch.float8_e8m0fnu)}

    def change(found):
        for name in [name for name in found if name.endswith("proj_scale_inv")]:
            del found[name]
        for name in filter(lambda name: ".experts." in name, experts):
            module, _, part = name.rpartition(".")
            found[f"{module}.{kinds[part][0]}"] = experts[name].view(kinds[part][1])

    edit_tensors(packed, change)
    edit_settings(packed, expert_dtype="fp4")
    check(packed, from_pretrained(packed), FP8=4, MXFP4=2)


def pack_stacked(model, folder, packer, store):
    """Quantises experts that are [experts, inputs, outputs], and gives the model their dequantised values."""
    model.save_pretrained(folder)

    def change(found):
        for name in [name for name in found if name.endswith("_proj")]:
            linears = [torch.nn.Linear(1, 1) for _ in found[name]]
            for linear, matrix in zip(linears, found.pop(name), strict=True):
                linear.weight.data = matrix.T.contiguous()
            tensors, values = zip(*(pack(linear, 0) for linear in linears), strict=True)
            found |= store(name, {part: torch.stack([each[part] for each in tensors]) for part in tensors[0]})
            model.get_parameter(name).copy_(torch.stack(values).mT)

    with packer as (pack, _), torch.no_grad():
        edit_tensors(folder, change)


def as_gpt_oss(name, parts):
    return {f"{name}_blocks": parts["weight_packed"].unflatten(-1, (-1, 16)), f"{name}_scales": parts["weight_scale"]}


def test_gpt_oss(tmp_path):
    pack_stacked(small("gpt_oss"), tmp_path, mxfp4(), as_gpt_oss)
    replace_settings(tmp_path, Mxfp4Config().to_dict())
    check(tmp_path, from_pretrained(tmp_path, quantization_config=Mxfp4Config(dequantize=True)), MXFP4=2)
    edit_tensors(tmp_path, lambda found: found.pop("model.layers.0.mlp.experts.down_proj_scales"))
    with pytest.raises(CheckpointError, match=r"lacks model\.layers\.0\.mlp\.experts\.down_proj_scales"):
        load(tmp_path)


def test_modelopt_with_square_transposed_experts_and_its_own_file(tmp_path):
    def store(name, parts):
        assert parts["weight_global_scale"].unique().numel() == 3
        scales = {"": "weight_packed", "_weight_scale": "weight_scale"}
        factor = {f"{name}_weight_scale_2": 1 / parts["weight_global_scale"].flatten()}
        return {name + suffix: parts[part].mT for suffix, part in scales.items()} | factor

    pack_stacked(reference := small("gpt_oss"), tmp_path, nvfp4(), store)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    assert gap(tmp_path, reference) < TOLERANCE


def dequantized(folder):
    pytest.importorskip("bitsandbytes")
    return from_pretrained(folder).dequantize()


def nf4(**settings):
    return BitsAndBytesConfig(load_in_4bit=True, **{"bnb_4bit_quant_type": "nf4"} | settings)


@pytest.mark.parametrize(
    ("model_type", "settings", "counts"),
    [
        ("llama", {}, {"NF4": 7}),
        ("llama", {"bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": "bfloat16"}, {"NF4": 7}),
        ("mixtral", {"bnb_4bit_quant_type": "fp4"}, {"FP4": 4}),
    ],
)
def test_bitsandbytes(tmp_path, model_type, settings, counts):
    packed = save_quantized(small(model_type), tmp_path, nf4(**settings))[0]
    check(packed, dequantized(packed), **counts)


def test_nf4_blocks_that_cut_rows_anywhere_are_refused(tmp_path):
    packed = save_quantized(small(intermediate_size=72), tmp_path, nf4())[0]
    with pytest.raises(UnsupportedModelError, match=r"rows of 72 inputs.*use regraft\.wrap"):
        load(packed)


def test_bitsandbytes_stores_a_conv1d_as_a_linear(tmp_path):
    packed = save_quantized(small("gpt2"), tmp_path, nf4())[0]
    assert gap(packed, from_pretrained(packed).train().apply(no_dropout)) < TOLERANCE


def no_dropout(module):
    """In eval mode, bitsandbytes may multiply in bfloat16."""
    if not type(module).__name__.endswith("4bit"):
        module.training = False


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, folder = small(), tmp_path_factory.mktemp("formats")
    return {
        "fp8": save_fp8(model, folder / "fp8", weight_block_size=(32, 32))[0],
        "nf4": save_quantized(model, folder / "nf4", nf4(bnb_4bit_use_double_quant=True))[0],
        "static": save_packed(model, folder / "static", fp8("FP8"))[0],
        "nvfp4": save_packed(model, folder / "nvfp4", nvfp4())[0],
        "mxfp4": save_packed(model, folder / "mxfp4", mxfp4())[0],
    }


def test_an_adapter_on_nf4(saved, tmp_path):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    reference = peft.get_peft_model(dequantized(saved["nf4"]), config)
    reference.save_pretrained(tmp_path)
    assert gap(tmp_path, reference) < TOLERANCE
    engine = regraft.load(saved["nf4"], dtype="float32")
    engine.load_adapter(tmp_path, "tuned")
    assert deviation(reference, PROMPT, engine.generate(PROMPT, adapter="tuned", **GREEDY)) < ROUNDED
    assert deviation(reference, PROMPT, engine.generate(PROMPT, **GREEDY)) > ROUNDED


@pytest.mark.parametrize(
    ("format", "part", "scale"),
    [
        ("static", "input_scale", 0.5 / 448),
        ("fp8", "activation_scale", 0.5 / 448),
        ("nvfp4", "input_global_scale", 448 * 6 / 0.5),
    ],
)
def test_a_static_scale_clips_a_linears_inputs(saved, tmp_path, format, part, scale):
    folder = shutil.copytree(saved[format], tmp_path / "copy")
    reference = from_pretrained(saved[format] if format == "fp8" else saved[format].with_name("plain"))
    edit_tensors(folder, lambda found: found.update({f"{UP}.{part}": torch.tensor([scale])}))
    assert gap(folder, reference) > ROUNDED
    reference.get_submodule(UP).register_forward_pre_hook(lambda _, args: args[0].clamp(-0.5, 0.5))
    assert gap(folder, reference) < TOLERANCE
    assert gap(folder, reference, "cpu") < ROUNDED


def test_scales_that_are_not_applied_are_named(tmp_path):
    packed, plain = save_packed(small("mixtral"), tmp_path, fp8("FP8"))
    keys = "block_sparse_moe.experts.1.w2.input_scale", "self_attn.k_scale", "self_attn.v_scale"
    edit_tensors(packed, lambda found: found.update({f"model.layers.0.{key}": torch.ones(1) for key in keys}))
    with pytest.raises(CheckpointError, match=r"nothing uses.*k_scale"), pytest.warns(match="static scales"):
        regraft.load(packed)
    edit_settings(packed, kv_cache_scheme={"type": "float", "num_bits": 8})
    with pytest.warns(match="key-value cache"), pytest.warns(match=r"static scales.*experts\.down_proj"):
        assert gap(packed, from_pretrained(plain)) < TOLERANCE


def first_byte(value):
    return lambda tensor: (
        tensor.view(torch.uint8).flatten().index_fill(0, torch.tensor(0), value).view(tensor.dtype).view(tensor.shape)
    )


def text(content):
    return lambda _: torch.tensor(list(content), dtype=torch.uint8)


STATE = "weight.quant_state.bitsandbytes__nf4"
DAMAGE = {
    "fp8": {"weight": [first_byte(0x7F), first_byte(0xFF), torch.Tensor.float], "weight_scale_inv": [torch.Tensor.t]},
    "static": {"weight": [], "weight_scale": [lambda scale: scale * torch.nan]},
    "nvfp4": {"weight_packed": [], "weight_scale": [first_byte(0x7F)], "weight_global_scale": [torch.zeros_like]},
    "mxfp4": {"weight_packed": [], "weight_scale": [first_byte(0xFF)]},
    "nf4": {
        **{f"weight{part}": [] for part in ("", ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")},
        STATE: [text(b"[]"), text(b'{"blocksize": 64, "shape": [96, 64]}'), text(b"\xff")],
    },
}


@pytest.mark.parametrize("format", DAMAGE)
def test_a_damaged_matrix_is_named(saved, tmp_path, format):
    for part, changes in DAMAGE[format].items():
        for change in (None, lambda tensor: tensor[:-1], *changes):
            folder, key = shutil.copytree(saved[format], tmp_path, dirs_exist_ok=True), f"{UP}.{part}"
            edit_tensors(folder, lambda found: found.update({key: change(found[key])}) if change else found.pop(key))  # noqa: B023
            with pytest.raises(CheckpointError, match=UP):
                load(folder)


def test_scales_must_have_the_blocks_that_the_settings_give(saved, tmp_path):
    folder = shutil.copytree(saved["fp8"], tmp_path / "copy")
    edit_settings(folder, weight_block_size=[64, 64])
    with pytest.raises(CheckpointError, match=r"do not fit.*\(64, 64\)"):
        load(folder)
    edit_settings(folder, quant_method="fp_quant")
    with pytest.raises(UnsupportedModelError, match="fp_quant"):
        load(folder)


def test_wrap_runs_what_compressed_tensors_has_yet_to_decompress(tmp_path):
    packed, _ = save_packed(small(), tmp_path, fp8("FP8_DYNAMIC"))
    edit_settings(packed, ignore=["lm_head"])
    engine = regraft.wrap(from_pretrained(packed))
    assert deviation(from_pretrained(packed), PROMPT, engine.generate(PROMPT, **GREEDY)) < TOLERANCE
