"""What a checkpoint's settings say about its quantisation. Each scheme's conversion to `Codes` is exact."""

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from regraft.adapter.checkpoint.files import GPTQ_SETTINGS, Checkpoint, read_json
from regraft.adapter.checkpoint.quantized import bitsandbytes, floats, integers
from regraft.adapter.checkpoint.quantized.floats import CHANNEL, TENSOR, Block
from regraft.adapter.checkpoint.quantized.matrices import Parts
from regraft.adapter.checkpoint.quantized.own import GROUP_PREFIX
from regraft.errors import CheckpointError, UnsupportedModelError, describe
from regraft.kernels.quantized import GROUP_UNIT, Codes

_AWQ_SETTINGS, _AWQ_NAMES = "quant_config.json", {"w_bit": "bits", "q_group_size": "group_size"}
_MODELOPT_SETTINGS = "hf_quant_config.json"
_COMPRESSED_FORMATS = (
    *(f"{kind}-quantized" for kind in ("pack", "int", "naive", "float", "mxfp8", "mxfp4-pack", "nvfp4-pack")),
    "mixed-precision",
)
_MODELOPT_BLOCKS: dict[str, list[Block]] = {
    "FP8": [TENSOR],
    "FP8_PER_CHANNEL_PER_TOKEN": [CHANNEL],
    "FP8_PB_WO": [(128, 128)],
    **{name: [] for name in ("MXFP8", "NVFP4", "W4A16_NVFP4", "MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8")},
}


@dataclass(frozen=True)
class Scheme:
    """How a checkpoint stores a matrix. Parts are named as a linear's are: `weight_scale` is also `up_proj_scale`."""

    marker: str | tuple[str, ...]  # the part that only a quantised module has, or several of which it has one
    parts: tuple[str, ...]
    decode: Callable[[Parts], Codes]  # raises KeyError for a part that is missing, ValueError for one that misfits
    has_grids: bool = False  # whether static scales of activations are those of 8-bit integers
    input_limit: Callable[[Parts], Tensor | None] = floats.input_limit
    quantizes_cache: bool = False
    own_bits: frozenset[int] = frozenset()  # the widths of the codes that regraft itself has rounded

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.marker,) if isinstance(self.marker, str) else self.marker


def unreadable(checkpoint: str, scheme: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{checkpoint!r} is quantised ({scheme}), which regraft.load cannot read. It reads the usual settings of "
        f"{', '.join(_METHODS)}. Load others with transformers' from_pretrained, and use regraft.wrap."
    )


def take_scheme(checkpoint: str, config: Any) -> Scheme | None:
    """Removes `quantization_config`, since the model that is built has ordinary modules."""
    found = [vars(part).pop("quantization_config", None) for part in (config, config.get_text_config(decoder=True))]
    if not (settings := found[0] or found[1]):
        return None
    return _scheme(checkpoint, settings)


def scheme_beside(checkpoint: Checkpoint, keys: Collection[str]) -> Scheme | None:
    """For a config that says nothing of quantisation. AutoGPTQ, AutoAWQ and ModelOpt also write a file of their own."""
    if any(key.endswith("weight_scale") for key in keys) and (path := checkpoint.find(_MODELOPT_SETTINGS)):
        return _scheme(checkpoint.name, read_json(path) | {"quant_method": "modelopt"})
    if not (key := next((key for key in keys if key.endswith(".qweight")), None)):
        return None
    if path := checkpoint.find(GPTQ_SETTINGS):
        settings = read_json(path)
        return _scheme(checkpoint.name, settings | {"quant_method": settings.get("quant_method") or "gptq"})
    if path := checkpoint.find(_AWQ_SETTINGS):
        settings = {_AWQ_NAMES.get(name, name): value for name, value in read_json(path).items()}
        return _scheme(checkpoint.name, {"quant_method": "awq"} | settings)
    raise CheckpointError(
        f"{checkpoint.name!r} is quantised, as it has {key}, but nothing says how. It needs a quantization_config in "
        f"its config.json, a {GPTQ_SETTINGS} or a {_AWQ_SETTINGS}."
    )


def _scheme(checkpoint: str, settings: Any) -> Scheme:
    method = settings.get("quant_method") if isinstance(settings, Mapping) else None
    if method is None and isinstance(settings, Mapping):  # older versions of these two do not name themselves
        method = "modelopt" if "quant_algo" in settings else "bitsandbytes" if "load_in_4bit" in settings else None
    if not isinstance(method, str) or method.lower() not in _METHODS:
        raise unreadable(checkpoint, str(method or settings))

    def require(name: str, value: Any, *allowed: Any) -> None:
        if value not in allowed:
            raise unreadable(checkpoint, f"{method} with {name}={value!r}")

    try:
        return _METHODS[method.lower()](settings, require)
    except (AttributeError, TypeError) as error:
        raise CheckpointError(f"The {method} settings of {checkpoint!r} are malformed. {describe(error)}") from error


def _gptq(settings: Mapping, require: Callable) -> Scheme:
    layout = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    require("checkpoint_format", layout, "gptq", "gptq_v2")
    require("is_marlin_format", settings.get("is_marlin_format"), None, False)
    require("bits", settings.get("bits"), *integers.BITS)
    require("pack_dtype", settings.get("pack_dtype"), None, "int32")
    for extra in ("adapter", "rotation"):
        require(extra, settings.get(extra), None)
    decode = functools.partial(integers.decode_gptq, sizes=[_group_size(settings, require)], less_one=layout == "gptq")
    return Scheme("qweight", ("qweight", "qzeros", "scales", "g_idx"), decode)


def _awq(settings: Mapping, require: Callable) -> Scheme:
    require("version", str(settings.get("version") or settings.get("format") or "gemm").lower(), "gemm")
    require("backend", settings.get("backend") if settings.get("backend") == "llm-awq" else None, None)
    require("bits", settings.get("bits", 4), 4)
    require("zero_point", settings.get("zero_point", True), True)
    decode = functools.partial(integers.decode_awq, sizes=[_group_size(settings, require)])
    return Scheme("qweight", ("qweight", "qzeros", "scales"), decode)


def _compressed_tensors(settings: Mapping, require: Callable) -> Scheme:
    require("transform_config", settings.get("transform_config") or None, None)
    require("sparsity_config.format", (settings.get("sparsity_config") or {}).get("format"), None, "dense")
    require("format", settings.get("format"), *_COMPRESSED_FORMATS)
    require("kv_cache_scheme", _type(settings.get("kv_cache_scheme")), None, "float8")
    sizes, blocks, rounded, static = [], [], set(), set()
    for group in (settings.get("config_groups") or {}).values():
        weights = group.get("weights") or {}
        kind, strategy = weights.get("type", "int"), weights.get("strategy")
        require("format", group.get("format"), None, *_COMPRESSED_FORMATS)
        require("type", kind, "int", "float")
        require("num_bits", weights.get("num_bits"), *(integers.COMPRESSED_BITS if kind == "int" else (4, 8)))
        others = ("block", "tensor_group") if kind == "float" else ()
        require("strategy", strategy, None, "tensor", "channel", "group", *others)
        if kind == "int":
            sizes.append(_group_size(weights, require))
        else:
            require("symmetric", weights.get("symmetric", True), True)
            if weights["num_bits"] == 8:
                blocks.append(_compressed_block(weights, require))
            else:
                require("group_size", weights.get("group_size"), 16, 32)
        for side, allowed in (("input_activations", ("float8", "float4")), ("output_activations", ())):
            require(side, name := _type(group.get(side)), None, "int8", *allowed)
            rounded.add(name)
            static.add(name if name and group[side].get("dynamic") is not True else None)
    if "int8" in static:  # their scales have the same name
        require("static int8 and float8 activations", "float8" in static, False)
    has_grids = "int8" in static or ("int8" in rounded and "float8" not in rounded)

    def decode(parts: Parts) -> Codes:
        codes = parts["weight" if "weight" in parts else "weight_packed"]
        if codes.is_floating_point() or codes.dtype == torch.uint8:
            return floats.decode_floats(parts, blocks)
        return integers.decode_compressed(parts, sizes)

    own = ("weight", "weight_packed", "weight_shape", "weight_scale", "weight_zero_point", "weight_g_idx")
    inputs = ("input_global_scale", *(() if has_grids else ("input_scale", "input_zero_point")))
    parts, cache = (*own, "weight_global_scale", *inputs), bool(settings.get("kv_cache_scheme"))
    groups = (settings.get("config_groups") or {}).items()
    own_bits = frozenset(group["weights"]["num_bits"] for name, group in groups if name.startswith(GROUP_PREFIX))
    return Scheme("weight_scale", parts, decode, has_grids, quantizes_cache=cache, own_bits=own_bits)


def _fp8(settings: Mapping, require: Callable) -> Scheme:
    """transformers' and DeepSeek's, and vLLM's older one with a scale for each tensor."""
    require("activation_scheme", str(settings.get("activation_scheme") or "dynamic").lower(), "dynamic", "static")
    require("fmt", settings.get("fmt"), None, "e4m3", "e5m2", "float8_e4m3fn")
    require("scale_fmt", settings.get("scale_fmt"), None, "float", "ue8m0")
    require("expert_dtype", settings.get("expert_dtype"), None, "fp8", "fp4")
    if (size := settings.get("weight_block_size")) is not None:
        blocks = [_block("weight_block_size", size, require)]
    else:
        blocks = [TENSOR, CHANNEL, *([] if "weight_block_size" in settings else [(128, 128)])]

    def decode(parts: Parts) -> Codes:  # an embedding has one weight_scale, even where linears have blocks
        return floats.decode_floats(parts, [*blocks, TENSOR] if "weight_scale" in parts else blocks)

    parts = ("weight", "weight_scale_inv", "weight_scale", "input_scale", "activation_scale")
    return Scheme(floats.SCALES, parts, decode, quantizes_cache=_quantizes_cache(settings))


def _fbgemm_fp8(settings: Mapping, require: Callable) -> Scheme:
    bound = torch.tensor(settings.get("activation_scale_ub") or 1200.0, device="cpu")
    decode = functools.partial(floats.decode_floats, blocks=[CHANNEL])
    parts = ("weight", "weight_scale", "input_scale_ub")
    return Scheme("weight_scale", parts, decode, input_limit=lambda parts: parts.get("input_scale_ub", bound))


def _mxfp4(settings: Mapping, require: Callable) -> Scheme:
    return Scheme(("weight_blocks", "weight_scales"), ("weight_blocks", "weight_scales"), floats.decode_blocks)


def _modelopt(settings: Mapping, require: Callable) -> Scheme:
    settings = settings.get("quantization") or settings
    is_mixed, blocks = settings.get("quant_algo") == "MIXED_PRECISION", []
    for layer in settings.get("quantized_layers", {}).values() if is_mixed else [settings]:
        require("quant_algo", layer.get("quant_algo"), *_MODELOPT_BLOCKS)
        blocks += _MODELOPT_BLOCKS[layer["quant_algo"]]
    decode = functools.partial(floats.decode_floats, blocks=list(dict.fromkeys(blocks)))
    parts = ("weight", "weight_scale", "weight_scale_inv", "weight_scale_2", "input_scale")
    return Scheme(("weight_scale", "weight_scale_inv"), parts, decode, quantizes_cache=_quantizes_cache(settings))


def _bitsandbytes(settings: Mapping, require: Callable) -> Scheme:
    require("load_in_8bit", settings.get("load_in_8bit"), None, False)
    require("load_in_4bit", settings.get("load_in_4bit"), True)
    require("bnb_4bit_quant_type", settings.get("bnb_4bit_quant_type"), None, "nf4", "fp4")
    return Scheme(("weight.absmax", *bitsandbytes.STATES), bitsandbytes.PARTS, bitsandbytes.decode_bitsandbytes)


_METHODS = {
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "mxfp8": _fp8,
    "fbgemm_fp8": _fbgemm_fp8,
    "mxfp4": _mxfp4,
    "modelopt": _modelopt,
    "bitsandbytes": _bitsandbytes,
}


def _group_size(settings: Mapping, require: Callable) -> int:
    size = settings.get("group_size") or -1
    if not isinstance(size, int) or size % GROUP_UNIT:
        require("group_size", size, -1)
    return size


def _block(name: str, size: Any, require: Callable) -> Block:
    match size:
        case [int(rows), int(inputs)] if min(rows, inputs) > 0 and inputs % GROUP_UNIT == 0:
            return rows, inputs
    return require(name, size)


def _compressed_block(weights: Mapping, require: Callable) -> Block:
    if size := weights.get("block_structure"):
        return _block("block_structure", size, require)
    if (size := weights.get("group_size") or 0) > 0:
        return _block("group_size", (1, size), require)
    return CHANNEL if size or weights.get("strategy") == "channel" else TENSOR


def _type(rounding: Mapping | None) -> str | None:
    return f"{rounding.get('type')}{rounding.get('num_bits')}" if rounding else None


def _quantizes_cache(settings: Mapping) -> bool:
    return any(settings.get(name) not in (None, "none") for name in ("kv_cache_scheme", "kv_cache_quant_algo"))
