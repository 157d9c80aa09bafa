"""A model's parameters from a GGUF file's tensors: their names, and the converter's changes undone.

A row is whole blocks, so rows are joined and reordered as bytes, before anything is decoded.
"""

import contextlib
import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from regraft.adapter.checkpoint.gguf.library import constants, quants, tensor_mapping
from regraft.adapter.checkpoint.gguf.reader import FLOATS, GgufFile
from regraft.adapter.checkpoint.stored import part_of, values_of
from regraft.errors import CheckpointError
from regraft.kernels.quantized import Codes
from regraft.kernels.quantized.gguf_blocks import GGUF_TYPES, from_blocks
from regraft.kernels.reference import ReferenceBackend
from regraft.parallel_linear import PackedTensor

_CHUNK = 1 << 22  # weights that are dequantised at a time
# `gguf` knows the names in checkpoints. These differ in transformers' classes, or are changed by the converter first.
_NAMES = {
    r"experts\.gate_up_proj": "ffn_gate_up_exps.weight",
    r"experts\.gate_up_proj_bias": "ffn_gate_up_exps.bias",
    r"experts\.down_proj": "ffn_down_exps.weight",
    r"experts\.down_proj_bias": "ffn_down_exps.bias",
    r"shared_mlp\.input_linear\.weight": "ffn_gate_up_shexp.weight",
    r"router\.weight": "ffn_gate_inp.weight",
    r"router\.scale": "ffn_gate_inp.scale",
    r"router\.per_expert_scale": "ffn_down_exps.scale",
    r"e_score_correction_bias": "exp_probs_b.bias",
    r"dt_bias": "ssm_dt.bias",
}
# Tensors that a converter may make of several, row after row.
_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
_PAIRED_ROPE = ("llama", "granite", "granitemoe")  # queries and keys have the halves of each head interleaved
_NORMS_PLUS_ONE = ("gemma", "gemma2", "gemma3", "nemotron", "qwen35", "qwen35moe")
_TILED_VALUE_HEADS = ("qwen35", "qwen35moe")


def _kind(name: str) -> str:
    """Such as "attn_q", for a tensor of a layer."""
    return name.split(".")[2] if name.startswith("blk.") else ""


def _regrouped(rows: Tensor, *sizes: int) -> Tensor:
    """With the rows seen as [outer, a, b, inner], and a and b swapped."""
    return rows.view(sizes).transpose(1, 2).flatten()


class Tensors:
    """Reads the tensors of `model`, which is empty. Those of the types in `GGUF_TYPES` stay codes, with `keep_codes`.

    Attributes:
        sources: The file's tensors that each of the model's is made of. One that the file lacks is in `missing`.
        dequantized: The type of each quantised tensor that has been read as floats.
    """

    def __init__(self, file: GgufFile, model: Any, device: torch.device, keep_codes: bool) -> None:
        self._file, self._model, self._config = file, model, model.config
        self._backend, self._keep_codes = ReferenceBackend(device), keep_codes
        self._architecture = file.metadata["general.architecture"]
        self.dequantized: dict[str, str] = {}
        kind = next(kind for kind, name in constants.MODEL_ARCH_NAMES.items() if name == self._architecture)
        layers = max(model.config.num_hidden_layers, getattr(model.config, "num_decoder_layers", 0))
        self._map = tensor_mapping.get_tensor_name_map(kind, layers)
        tied = set(model.all_tied_weights_keys) - ({"lm_head.weight"} if "output.weight" in file.tensors else set())
        self._empty = {name: each for name, each in model.state_dict().items() if name not in tied}
        self._names = {name: self._name_in_file(name) for name in self._empty}
        self.sources = {name: self._parts(own) for name, own in self._names.items()}
        self.missing = {self._names[name] for name, parts in self.sources.items() if not parts}

    def _name_in_file(self, name: str) -> str:
        for pattern, own in _NAMES.items():
            if match := re.search(rf"\.(\d+)\.(.*\.)?{pattern}$", name):
                return f"blk.{match[1]}.{own}"
        if name == "lm_head.weight":
            return "output.weight"
        names = (self._map.get_name(each, (".weight", ".bias")) for each in (name, name.partition(".")[2]))
        found = next(filter(None, names), name)
        return f"{found}.weight" if f"{found}.weight" in self._file.tensors else found

    def _parts(self, name: str) -> list[str]:
        """The tensor itself, its two halves, or the one that it has been fused into."""
        halves = [name.replace("_gate_up_", f"_{half}_") for half in ("gate", "up")]
        fused = ([name.replace(_kind(name), whole)] for whole, parts in _FUSED.items() if _kind(name) in parts)
        choices = [name], halves, *fused
        return next((parts for parts in choices if all(part in self._file.tensors for part in parts)), [])

    def read(self, name: str) -> Tensor:
        """A `PackedTensor`, or floats, which may still be in the file."""
        like, own, owner = self._empty[name], self._names[name], self._model.get_submodule(name.rpartition(".")[0])
        is_experts = hasattr(owner, "is_transposed")
        is_matrix = like.ndim == 3 if is_experts else isinstance(owner, nn.Linear | nn.Embedding | Conv1D)
        is_matrix = is_matrix and like.ndim > 1 and len(self._file.tensors[self.sources[name][0]].shape) == like.ndim
        transposed = is_matrix and (owner.is_transposed if is_experts else isinstance(owner, Conv1D))
        shape = like.mT.shape if transposed else like.shape
        types = [self._file.tensors[part].type for part in self.sources[name]]
        as_codes = self._keep_codes and is_matrix and len(set(types)) == 1 and types[0] in GGUF_TYPES
        tensor = self._joined(name, shape, owner if is_experts else None, as_codes)
        if (rows := self._row_order(own, shape[0] if shape else 1)) is not None:
            tensor = values_of(tensor)[rows]
        inputs = self._value_heads(shape[-1]) if self._has_value_heads and ".ssm_out." in own else None
        if as_codes:
            codes = self._codes(own, tensor, types[0])
            with contextlib.suppress(ValueError):  # the heads are not whole blocks
                codes = codes if inputs is None else codes.take_inputs(self._runs(inputs))
                return PackedTensor(codes, self._backend, like, transposed)
            self.dequantized[own] = types[0]
            tensor = codes.dequantized()[0].cpu()
        tensor = tensor if inputs is None else tensor[:, inputs]
        if self._architecture in _NORMS_PLUS_ONE and own.endswith("norm.weight") and ".ssm_norm." not in own:
            tensor = tensor.float() - 1
        elif own.endswith(".ssm_a"):
            tensor = tensor.float().neg().log()
        if transposed:
            return values_of(tensor).mT
        return tensor if tensor.shape == shape else values_of(tensor).reshape(shape)

    def _joined(self, name: str, shape: torch.Size, experts: Any, as_blocks: bool) -> Tensor:
        own, parts = self._names[name], self.sources[name]
        axis, wanted = int(experts is not None), list(shape)
        is_fused = len(parts) == 1 and parts[0] != own
        if is_fused:
            members = _FUSED[_kind(parts[0])]
            heights = [self._height(own.replace(_kind(own), each)) for each in members]
            wanted[0] = sum(heights)
        elif len(parts) == 2:
            wanted[axis] //= 2
        for part in parts:
            found = self._file.tensors[part].shape
            if [size for size in found if size != 1] != [size for size in wanted if size != 1]:
                raise CheckpointError(
                    f"Tensor {part} of {self._file.path} has shape {list(found)}, where its settings need {wanted}."
                )
        tensors = [self._file.tensors[part].stored() if as_blocks else self._floats(part) for part in parts]
        if is_fused:
            start = sum(heights[: members.index(_kind(own))])
            return part_of(tensors[0], 0, start, start + shape[0])
        if len(parts) == 1:
            return tensors[0]
        if getattr(experts, "is_concatenated", True):
            return torch.cat(tensors, axis)
        return values_of(torch.stack(tensors, axis + 1)).flatten(axis, axis + 1)

    def _height(self, own: str) -> int:
        return next((len(self._empty[name]) for name, each in self._names.items() if each == own), 0)

    def _floats(self, name: str) -> Tensor:
        tensor = self._file.tensors[name]
        if tensor.type in FLOATS:
            return tensor.stored()
        self.dequantized[name] = tensor.type
        # A vector may yet have 1 taken from it.
        dtype = self._config.dtype if len(tensor.shape) > 1 else torch.float32
        blocks, out = values_of(tensor.stored()).detach(), torch.empty(tensor.shape, dtype=dtype, device="cpu")
        height, kind = max(_CHUNK // tensor.shape[-1], 1), constants.GGMLQuantizationType[tensor.type]
        for rows, into in zip(*(each.view(-1, each.shape[-1]).split(height) for each in (blocks, out)), strict=True):
            into.copy_(self._finite(name, torch.from_numpy(quants.dequantize(rows.numpy(), kind))))
        return out

    def _codes(self, name: str, blocks: Tensor, type_name: str) -> Codes:
        codes = from_blocks(values_of(blocks).detach().to(self._backend.device), type_name)
        for part in codes.parts.values():
            if part.dtype == torch.float16:
                self._finite(name, part)
            elif part.dtype == torch.float8_e8m0fnu:
                self._finite(name, part.view(torch.uint8).max().view(part.dtype).float())
        return codes

    def _finite(self, name: str, values: Tensor) -> Tensor:
        """A file has no checksum, but random bytes soon make a scale that is no number."""
        if not all(each.isfinite() for each in values.aminmax()):
            raise CheckpointError(f"Tensor {name} of {self._file.path} is damaged. Download or convert it again.")
        return values

    def _row_order(self, name: str, count: int) -> Tensor | None:
        """Which of the file's rows each of the model's is, if the converter has moved them."""
        config, kind, rows = self._config, _kind(name), torch.arange(count, device="cpu")
        if self._architecture in _PAIRED_ROPE and kind in ("attn_q", "attn_k"):
            return _regrouped(rows, -1, config.head_dim // 2, 2, 1)
        if self._architecture in ("bloom", "falcon") and kind == "attn_qkv":  # all queries, all keys, all values
            heads = config.num_attention_heads
            groups, size = getattr(config, "num_kv_heads", heads), config.hidden_size // heads
            parts = rows.split([heads * size, groups * size, groups * size])
            return torch.cat([part.view(groups, -1) for part in parts], 1).flatten()
        if self._has_value_heads and kind in ("attn_qkv", "ssm_conv1d"):
            keys = 2 * config.linear_num_key_heads * config.linear_key_head_dim
            return torch.cat([rows[:keys], keys + self._value_heads(count - keys)])
        if self._has_value_heads and kind in ("attn_gate", "ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta"):
            return self._value_heads(count)
        return None

    @property
    def _has_value_heads(self) -> bool:
        """Whether several share a key head. The file then lists the first of each key head, then the second."""
        config = self._config
        return self._architecture in _TILED_VALUE_HEADS and config.linear_num_value_heads != config.linear_num_key_heads

    def _value_heads(self, count: int) -> Tensor:
        keys, values = self._config.linear_num_key_heads, self._config.linear_num_value_heads
        return _regrouped(torch.arange(count, device="cpu"), 1, values // keys, keys, -1)

    def _runs(self, inputs: Tensor) -> list[range]:
        size = self._config.linear_value_head_dim
        return [range(start, start + size) for start in inputs[::size].tolist()]
