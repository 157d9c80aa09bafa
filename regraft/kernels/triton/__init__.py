"""The CUDA backend: Triton kernels, cuBLAS for large dense products, and optional providers.

No operation reads a device value on the host, so a step can be captured as a CUDA graph.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from regraft.kernels import operations as ops
from regraft.kernels.backend import Backend
from regraft.kernels.quantized import has_quantized_weight
from regraft.kernels.reference import attention as torch_attention
from regraft.kernels.reference import linear as torch_linear
from regraft.kernels.sparse_operations import ChooseKeys, ReadRecent, SparseAttention
from regraft.kernels.triton import (
    cache_write,
    checksum,
    convolution,
    experts,
    paged_attention,
    products,
    providers,
    quantized,
    rowwise,
    scans,
    sparse,
)
from regraft.kernels.triton import fused_operations as fused
from regraft.kernels.triton.common import INTERPRETED
from regraft.kernels.triton.interpreting import interpreting
from regraft.kernels.triton.plain_attention import plain_attention

Kernel = Callable[..., Tensor]

# For each operation: its name in the report, who provides it, and the function.
_KERNELS: dict[type, tuple[str, str, Kernel]] = {
    ops.Linear: ("dense products", "cuBLAS", torch_linear.linear),
    ops.Lookup: ("lookups", "PyTorch", torch_linear.lookup),
    ops.TakeRows: ("lookups", "PyTorch", torch_linear.take_rows),
    ops.GroupedLinear: ("grouped products", "Triton", experts.grouped_linear),
    ops.CacheWrite: ("cache write", "Triton", cache_write.cache_write),
    ops.PagedAttention: ("paged attention", "Triton", paged_attention.paged_attention),
    ChooseKeys: ("choice of keys", "Triton", sparse.choose_keys),
    SparseAttention: ("sparse attention", "Triton", sparse.sparse_attention),
    ReadRecent: ("recent rows", "Triton", sparse.read_recent),
    ops.Convolution: ("convolution", "Triton", convolution.convolution),
    ops.SelectiveScan: ("selective scan", "Triton", scans.selective_scan),
    ops.MatrixScan: ("matrix scan", "Triton", scans.matrix_scan),
    fused.RMSNorm: ("add with RMSNorm", "Triton", rowwise.rms_norm),
    fused.GatedActivation: ("gated activation", "Triton", rowwise.gated_activation),
    fused.Products: ("dense products", "Triton", products.products),
    fused.WeightedSum: ("weighted sum", "Triton", rowwise.weighted_sum),
    fused.RotaryCacheWrite: ("rotary with cache write", "Triton", cache_write.rotary_cache_write),
}
_QUANTIZED_KERNELS: dict[type, tuple[str, str, Kernel]] = _KERNELS | {
    ops.Linear: ("quantised products", "Triton", quantized.linear),
    ops.GroupedLinear: ("quantised products", "Triton", quantized.grouped_linear),
}
_LONG_PROMPTS = "mamba-ssm for long prompts, else Triton"


class TritonBackend(Backend):
    """The kernels for CUDA. They read the layouts of the PyTorch kernels, so a model's weights are never copied."""

    name = "triton"

    def __init__(self, device: torch.device) -> None:
        indexed = device.type != "cuda" or device.index is not None
        self.device = device if indexed else torch.device("cuda", torch.cuda.current_device())
        self.served: dict[str, set[str]] = {}  # the providers of each operation that has run
        self._allowed = providers.allowed() if device.type == "cuda" else set()

    @property
    def description(self) -> str:  # type: ignore[override]
        title = "Triton interpreter" if INTERPRETED else "Triton"
        served = "; ".join(f"{name}: {' and '.join(sorted(by))}" for name, by in sorted(self.served.items()))
        return f"{title} ({served})" if served else title

    @functools.cached_property
    def flash(self) -> providers.FlashAttention | None:
        return providers.load("flash-attn") if "flash-attn" in self._allowed else None

    @functools.cached_property
    def mamba(self) -> providers.MambaSsm | None:
        return providers.load("mamba-ssm") if "mamba-ssm" in self._allowed else None

    def execute(self, operation: ops.Operation, *inputs: Tensor) -> Tensor:
        name, provider, kernel = (_QUANTIZED_KERNELS if has_quantized_weight(operation) else _KERNELS)[type(operation)]
        provider, kernel = self._provided(operation, inputs) or (provider, kernel)
        return self._launch(name, provider, kernel, operation, *inputs)

    def checksums(self, tensors: Sequence[Tensor]) -> list[int]:
        with self._context():
            return checksum.checksums(tensors)

    def plain_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scoring: ops.Scoring, causal: bool
    ) -> Tensor:
        tensors = queries, keys, values
        if mask is None and self.flash and self.flash.serves_plain(*tensors, scoring, causal):
            return self._launch("plain attention", "flash-attn", self.flash.plain_attention, *tensors, scoring, causal)
        # PyTorch has a fused kernel for this case. For the others it would hold all the scores at once.
        simple = mask is None and not scoring.softcap and scoring.sinks is None and keys.shape == values.shape
        if simple and queries.is_cuda and keys.dtype == queries.dtype in providers.HALF_DTYPES and keys.shape[3] <= 256:
            kernel = torch_attention.plain_attention
            return self._launch("plain attention", "PyTorch", kernel, *tensors, mask, scoring, causal)
        return self._launch("plain attention", "Triton", plain_attention, *tensors, mask, scoring, causal)

    def _provided(self, operation: ops.Operation, inputs: tuple[Tensor, ...]) -> tuple[str, Kernel] | None:
        match operation:
            case ops.Linear() if products.tile_for(len(inputs[0])) and products.can_read(operation, inputs[0].dtype):
                return "Triton", products.linear
            case ops.PagedAttention() if (
                self.flash and len(inputs) == 1 and self.flash.serves_pages(operation, inputs[0].dtype)
            ):
                return "flash-attn", self.flash.paged_attention
            case ops.SelectiveScan() if self.mamba and self.mamba.serves_selective(operation):
                return _LONG_PROMPTS, self.mamba.selective_scan
            case ops.MatrixScan() if self.mamba and self.mamba.serves_matrix(*inputs):
                return _LONG_PROMPTS, self.mamba.matrix_scan
        return None

    def _launch(self, name: str, provider: str, kernel: Kernel, *arguments: Any) -> Tensor:
        self.served.setdefault(name, set()).add(provider)
        with self._context():
            return kernel(*arguments)

    def _context(self) -> contextlib.AbstractContextManager:
        if INTERPRETED:
            return interpreting()
        # Triton launches on the current device, wherever the tensors are.
        elsewhere = self.device.type == "cuda" and torch.cuda.current_device() != self.device.index
        return torch.cuda.device(self.device) if elsewhere else contextlib.nullcontext()
