"""How GPTQ, AWQ and compressed-tensors checkpoints store a matrix, and its conversion to `Codes`, which is exact."""

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from regraft.adapter.checkpoint.files import GPTQ_SETTINGS, Checkpoint, read_json
from regraft.errors import CheckpointError, UnsupportedModelError
from regraft.kernels.backend import FLOAT_DTYPES
from regraft.kernels.quantized import GROUP_UNIT, Codes, split_bytes

Parts = dict[str, Tensor]  # the tensors of one module, by the last part of their names

_BITS = (4, 8)
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of eight columns lies
_AWQ_SETTINGS, _AWQ_NAMES = "quant_config.json", {"w_bit": "bits", "q_group_size": "group_size"}
_INTEGER_FORMATS = ("pack-quantized", "int-quantized", "naive-quantized")


@dataclass(frozen=True)
class Scheme:
    """How a checkpoint stores a matrix. Parts are named as a linear's are: `weight_scale` is also `up_proj_scale`."""

    marker: str | tuple[str, ...]  # the part that only a quantised module has, or several of which it has one
    parts: tuple[str, ...]
    decode: Callable[[Parts], Codes]  # raises KeyError for a part that is missing, ValueError for one that misfits

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.marker,) if isinstance(self.marker, str) else self.marker


def unreadable(checkpoint: str, scheme: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{checkpoint!r} is quantised ({scheme}), which regraft.load cannot read. It reads 4-bit and 8-bit integers "
        "from GPTQ, AWQ and compressed-tensors. Load others with transformers' from_pretrained, and use regraft.wrap."
    )


def take_scheme(checkpoint: str, config: Any) -> Scheme | None:
    """Removes `quantization_config`, since the model that is built has ordinary modules."""
    found = [vars(part).pop("quantization_config", None) for part in (config, config.get_text_config(decoder=True))]
    if not (settings := found[0] or found[1]):
        return None
    return _scheme(checkpoint, settings)


def scheme_beside(checkpoint: Checkpoint, keys: Collection[str]) -> Scheme | None:
    """For a config that says nothing of quantisation. AutoGPTQ and AutoAWQ also write a file of their own."""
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
    if not isinstance(method, str) or method.lower() not in _METHODS:
        raise unreadable(checkpoint, str(method or settings))

    def require(name: str, value: Any, *allowed: Any) -> None:
        if value not in allowed:
            raise unreadable(checkpoint, f"{method} with {name}={value!r}")

    return _METHODS[method.lower()](settings, require)


def _gptq(settings: Mapping, require: Callable) -> Scheme:
    layout = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    require("checkpoint_format", layout, "gptq", "gptq_v2")
    require("is_marlin_format", settings.get("is_marlin_format"), None, False)
    require("bits", settings.get("bits"), *_BITS)
    require("pack_dtype", settings.get("pack_dtype"), None, "int32")
    for extra in ("adapter", "rotation"):
        require(extra, settings.get(extra), None)
    decode = functools.partial(_decode_gptq, sizes=[_group_size(settings, require)], less_one=layout == "gptq")
    return Scheme("qweight", ("qweight", "qzeros", "scales", "g_idx"), decode)


def _awq(settings: Mapping, require: Callable) -> Scheme:
    require("version", str(settings.get("version") or settings.get("format") or "gemm").lower(), "gemm")
    require("backend", settings.get("backend") if settings.get("backend") == "llm-awq" else None, None)
    require("bits", settings.get("bits", 4), 4)
    require("zero_point", settings.get("zero_point", True), True)
    decode = functools.partial(_decode_awq, sizes=[_group_size(settings, require)])
    return Scheme("qweight", ("qweight", "qzeros", "scales"), decode)


def _compressed_tensors(settings: Mapping, require: Callable) -> Scheme:
    for extra in ("kv_cache_scheme", "transform_config"):
        require(extra, settings.get(extra) or None, None)
    require("sparsity_config.format", (settings.get("sparsity_config") or {}).get("format"), None, "dense")
    require("format", settings.get("format"), *_INTEGER_FORMATS, "mixed-precision")
    sizes = []
    for group in (settings.get("config_groups") or {}).values():
        weights = group.get("weights") or {}
        require("format", group.get("format"), None, *_INTEGER_FORMATS)
        require("type", weights.get("type", "int"), "int")
        require("num_bits", weights.get("num_bits"), *_BITS)
        require("strategy", weights.get("strategy"), None, "tensor", "channel", "group")
        for side in ("input_activations", "output_activations"):
            rounding = group.get(side) or {"type": "int", "num_bits": 8}
            require(side, f"{rounding.get('type')}{rounding.get('num_bits')}", "int8")
        sizes.append(_group_size(weights, require))
    own = ("weight", "weight_packed", "weight_shape", "weight_scale", "weight_zero_point", "weight_g_idx")
    return Scheme("weight_scale", own, functools.partial(_decode_compressed, sizes=sizes))


_METHODS = {"gptq": _gptq, "awq": _awq, "compressed-tensors": _compressed_tensors}


def _group_size(settings: Mapping, require: Callable) -> int:
    size = settings.get("group_size") or -1
    if not isinstance(size, int) or size % GROUP_UNIT:
        require("group_size", size, -1)
    return size


def _fields(words: Tensor, bits: int) -> Tensor:
    """int32 [rows, n] -> uint8 [rows, n * 32 / bits], from each word's lowest bits up."""
    if words.dtype != torch.int32 or words.ndim != 2 or bits not in _BITS:
        raise ValueError(f"{words.dtype} {list(words.shape)} is not a matrix of packed 4-bit or 8-bit codes")
    data = words.contiguous().view(-1).view(torch.uint8).view(len(words), -1)
    return split_bytes(data) if bits == 4 else data


def _signed(fields: Tensor, bits: int) -> Tensor:
    return (fields - (1 << bits - 1)).view(torch.int8)


def _decode_gptq(parts: Parts, sizes: list[int], less_one: bool) -> Codes:
    """Codes are packed along the depth, and zeros along the columns. A module may have bits of its own."""
    scales, zeros = parts["scales"].T, parts["qzeros"]
    bits = 32 * zeros.shape[1] // len(scales)
    if less_one:  # subtracted from whole words, so that a zero of 0 borrows from its neighbour
        zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)
    codes, zeros = (_signed(_fields(words, bits), bits) for words in (parts["qweight"].T, zeros))
    return _codes(codes, bits, scales, zeros.T, parts.get("g_idx"), sizes)


def _decode_awq(parts: Parts, sizes: list[int]) -> Codes:
    """Codes and zeros are both packed along the columns."""

    def unpacked(words: Tensor) -> Tensor:
        return _signed(_fields(words, 4).T.unflatten(0, (-1, 8))[:, _AWQ_PLACES].flatten(0, 1), 4)

    return _codes(unpacked(parts["qweight"]), 4, parts["scales"].T, unpacked(parts["qzeros"]), None, sizes)


def _decode_compressed(parts: Parts, sizes: list[int]) -> Codes:
    scales, zeros = parts["weight_scale"], parts.get("weight_zero_point")
    if "weight" in parts:
        if "weight_packed" in parts:
            raise ValueError("it has both a weight and a weight_packed")
        codes, bits = parts["weight"], 8
    else:
        words, (columns, depth) = parts["weight_packed"], parts["weight_shape"].tolist()
        bits = 4 if words.shape[1] == -(-depth // 8) else 8
        codes = _signed(_fields(words, bits)[:, :depth], bits)
        if zeros is not None and zeros.dtype == torch.int32:
            zeros = _signed(_fields(zeros.T, bits)[:, :columns], bits).T
    if scales.numel() == 1:
        scales, zeros = (None if each is None else each.reshape(1, 1).expand(len(codes), 1) for each in (scales, zeros))  # type: ignore[assignment]
    runs = parts.get("weight_g_idx")
    return _codes(codes, bits, scales, zeros, None if runs is None or (runs < 0).all() else runs, sizes)


def _codes(
    codes: Tensor, bits: int, scales: Tensor, zeros: Tensor | None, run_of: Tensor | None, sizes: list[int]
) -> Codes:
    """`run_of` gives each input's scale. With activation order they are scattered, and sorting makes runs of them."""
    if codes.dtype != torch.int8 or scales.dtype not in FLOAT_DTYPES:
        raise ValueError(f"its codes are {codes.dtype} and its scales {scales.dtype}")
    (columns, depth), runs = codes.shape, scales.shape[-1]
    fitting = [size for size in (*sizes, depth // runs) if size > 0 and -(-depth // size) == runs]
    size = depth + -depth % GROUP_UNIT if runs == 1 else next(iter(fitting), 1)
    if size % GROUP_UNIT or scales.shape != (columns, runs) or (zeros is not None and zeros.shape != scales.shape):
        raise ValueError(f"its scales {list(scales.shape)} or its zeros do not fit {columns} x {depth} codes")
    order, in_runs = None, torch.arange(depth, device=codes.device) // size
    if run_of is not None and not torch.equal(run_of.long(), in_runs):
        in_order, order = run_of.long().sort(stable=True)
        if not torch.equal(in_order, in_runs):
            raise ValueError(f"its g_idx does not make groups of {size}")
        codes, order = codes[:, order], order.int()[None]
    return Codes.of(
        codes[None], bits, size, scales[None], zeros[None] if zeros is not None and zeros.any() else None, order
    )
