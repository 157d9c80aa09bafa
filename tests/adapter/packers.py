"""Quantised checkpoints, written by the formats' own libraries, with the weights that those libraries read back.

Each packer takes a linear, and returns its tensors and the dequantised [outputs, inputs] matrix.
"""

import contextlib
import copy
import importlib
import json
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

# AutoGPTQ and AutoAWQ fail to import beside a current transformers, and peft would try to. So .ci/run puts them here.
PACKERS = Path(sys.prefix) / "packers"


@contextlib.contextmanager
def _library(name, *bare):
    """Makes a library's modules importable without running the `__init__` of the `bare` packages."""
    if not (PACKERS / name).is_dir():
        pytest.skip(f"{name} is not in {PACKERS}; see .ci/run")
    for package in (name, *(f"{name}.{each}" for each in bare)):
        sys.modules[package] = types.ModuleType(package)
        sys.modules[package].__path__ = [str(PACKERS.joinpath(*package.split(".")))]
    try:
        yield lambda module: importlib.import_module(f"{name}.{module}")
    finally:
        for module in [each for each in sys.modules if each.partition(".")[0] == name]:
            del sys.modules[module]


@contextlib.contextmanager
def gptq(bits, group_size, desc_act, sym):
    with _library("auto_gptq", "quantization", "nn_modules", "nn_modules.qlinear") as module:
        solver_class, packed_class = (
            module("quantization.gptq").GPTQ,
            module("nn_modules.qlinear.qlinear_cuda").QuantLinear,
        )

    def pack(linear, seed):
        solver, depth = solver_class(linear), linear.in_features
        solver.quantizer.configure(bits, perchannel=True, sym=sym)
        inputs = torch.randn(1, 2 * depth, depth, generator=torch.Generator().manual_seed(seed))
        solver.add_batch(inputs, None)
        with mock.patch("torch.cuda.synchronize"):
            found = solver.fasterquant(group_size=group_size, actorder=desc_act)
        packed = packed_class(bits, group_size, depth, linear.out_features, False)
        packed.pack(linear.half(), *found)
        tensors = packed.state_dict()
        packed.scales = packed.scales.float()
        return tensors, packed(torch.eye(depth)).T

    yield pack, {"quant_method": "gptq", "bits": bits, "group_size": group_size, "desc_act": desc_act, "sym": sym}


@contextlib.contextmanager
def awq(group_size):
    with _library("awq", "modules", "modules.linear", "utils") as module:
        sys.modules["awq.modules.triton.gemm"] = None
        packed_class, dequantize = (
            module("modules.linear.gemm").WQLinear_GEMM,
            module("utils.packing_utils").dequantize_gemm,
        )

    def pack(linear, seed):
        low, high = linear.weight.unflatten(1, (-1, group_size)).aminmax(dim=2)
        scales = ((high - low) / 14).half().float()
        zeros = (-low / scales).round()
        packed = packed_class.from_linear(
            linear, 4, group_size, scales=scales.T.contiguous(), zeros=zeros.T.contiguous()
        )
        return packed.state_dict(), dequantize(packed.qweight, packed.qzeros, packed.scales.float(), 4, group_size).T

    yield pack, {"quant_method": "awq", "bits": 4, "group_size": group_size, "zero_point": True, "version": "gemm"}


@contextlib.contextmanager
def compressed(format, **weights):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    arguments = QuantizationArgs(**weights)
    inputs = QuantizationArgs(strategy="token", dynamic=True) if format == "int-quantized" else None
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments, input_activations=inputs)
    compressor = BaseCompressor.get_value_from_registry(format)

    def pack(linear, seed):
        size = arguments.group_size or linear.in_features
        shape = (1, -1) if arguments.strategy == "tensor" else (linear.out_features, -1, size)
        scales, zeros = calculate_qparams(*linear.weight.reshape(shape).aminmax(dim=-1), arguments)
        state = {"weight": linear.weight, "weight_scale": scales, "weight_zero_point": zeros}
        tensors = compressor.compress(state, scheme)
        return tensors, compressor.decompress(tensors, scheme)["weight"]

    config = QuantizationConfig(config_groups={"group_0": scheme}, format=format, quantization_status="compressed")
    yield pack, config.model_dump(mode="json")


@contextlib.contextmanager
def compressed_floats(preset, format, **changes):
    """One of compressed-tensors' preset schemes, with `changes` to that of the weights."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import dequantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme, compressor = preset_name_to_scheme(preset, ["Linear"]), BaseCompressor.get_value_from_registry(format)
    scheme.weights = arguments = scheme.weights.model_copy(update=changes)

    def pack(linear, seed):
        weight = linear.weight
        whole = len(weight) if arguments.strategy == "tensor" else 1, arguments.group_size or weight.shape[1]
        block = tuple(arguments.block_structure or whole)
        high = functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0]
        high = high[0] if arguments.strategy == "tensor" else high
        state = {"weight_global_scale": generate_gparam(*weight.aminmax())} if format.startswith("nvfp4") else {}
        scales, _ = calculate_qparams(-high, high, arguments, state.get("weight_global_scale"))
        tensors = compressor.compress(state | {"weight": weight, "weight_scale": scales}, scheme)
        # Its 4-bit floats come back in bfloat16, unless `dequantize` is asked for more.
        with mock.patch(
            "compressed_tensors.compressors.nvfp4.base.dequantize",
            lambda scale, dtype, **others: dequantize(scale=scale.float(), **others),
        ):
            return tensors, compressor.decompress(tensors, scheme)["weight"]

    config = QuantizationConfig(config_groups={"group_0": scheme}, format=format, quantization_status="compressed")
    yield pack, config.model_dump(mode="json")


def save_quantized(model, folder, settings):
    """Has transformers quantise and save the model. Returns the checkpoint and the quantised model."""
    model.save_pretrained(folder / "original")
    quantized = type(model).from_pretrained(folder / "original", quantization_config=settings)
    quantized.save_pretrained(folder / "packed")
    return folder / "packed", quantized


@torch.no_grad()
def save_fp8(model, folder, **settings):
    """The same, with a dequantised model. transformers' FP8 quantiser is plain PyTorch, though it asks for a GPU."""
    with mock.patch("transformers.quantizers.auto.FineGrainedFP8HfQuantizer.validate_environment"):
        packed, quantized = save_quantized(model, folder, FineGrainedFP8Config(**settings))
    reference, state = copy.deepcopy(model), quantized.state_dict()
    for name, parameter in reference.named_parameters():
        if f"{name}_scale_inv" in state:
            parts = {"weight": state[name], "weight_scale_inv": state[f"{name}_scale_inv"]}
            parameter.copy_(Fp8Dequantize(None).convert(parts, name, reference)[name])
    return packed, reference


@torch.no_grad()
def save_packed(model, folder, packer, seed_of=len):
    """Writes `folder / "packed"`, and `folder / "plain"` with the dequantised weights.

    Matrices with the same `seed_of(name)` have the same activation order.
    """
    for name in ("packed", "plain"):
        model.save_pretrained(folder / name)
    plain = load_file(folder / "plain" / "model.safetensors")
    packed, transposed = dict(plain), model.config.model_type == "gpt2"
    with packer as (pack, settings):
        for name, matrix in plain.items():
            module = name.removesuffix(".weight")
            if matrix.ndim == 2 and module.endswith(
                ("proj", "c_attn", "c_fc", "w1", "w2", "w3", "query_key_value", "mqa")
            ):
                linear = nn.Linear(1, 1, bias=False)
                linear.weight = nn.Parameter(matrix.T.clone() if transposed else matrix.clone(), requires_grad=False)
                linear.out_features, linear.in_features = linear.weight.shape
                tensors, values = pack(linear, seed_of(name))
                del packed[name]
                packed |= {f"{module}.{part}": tensor.contiguous() for part, tensor in tensors.items()}
                plain[name] = (values.T if transposed else values).float().contiguous()
    for name, tensors in {"packed": packed, "plain": plain}.items():
        save_file(tensors, folder / name / "model.safetensors", {"format": "pt"})
    edit_settings(folder / "packed", **settings)
    return folder / "packed", folder / "plain"


def edit_settings(folder, **settings):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = config.get("quantization_config", {}) | settings
    (folder / "config.json").write_text(json.dumps(config))


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors")
