"""The CUDA backend: Triton kernels, cuBLAS for large dense products, and optional providers.

No operation reads a device value on the host, so a step can be captured as a CUDA graph.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence, Set
from typing import Any

import torch
from torch import Tensor

from regraft.kernels import operations as ops
from regraft.kernels.backend import Backend
from regraft.kernels.draws import DrawRow, Draws
from regraft.kernels.quantized import QuantizedWeight, has_quantized_weight
from regraft.kernels.reference import attention as torch_attention
from regraft.kernels.reference import draws as torch_draws
from regraft.kernels.reference import linear as torch_linear
from regraft.kernels.sparse_operations import ChooseKeys, ReadRecent, SparseAttention
from regraft.kernels.triton import (
    activation,
    cache_write,
    checksum,
    convolution,
    draws,
    experts,
    large_products,
    paged_attention,
    products,
    providers,
    row_programs,
    scans,
    sparse,
)
from regraft.kernels.triton import fused_operations as fused
from regraft.kernels.triton.card import card_of
from regraft.kernels.triton.common import INTERPRETED
from regraft.kernels.triton.interpreting import interpreting
from regraft.kernels.triton.long_prompts import CuDnn, LongPrompts
from regraft.kernels.triton.plain_attention import plain_attention
from regraft.kernels.triton.trials import TOLERANCE, Trials, on_noise, require_close, require_same_draws

Kernel = Callable[..., Any]

# For each operation: its name in the report, who provides it, and the function.
_KERNELS: dict[type, tuple[str, str, Kernel]] = {
    ops.Lookup: ("lookups", "PyTorch", torch_linear.lookup),
    ops.TakeRows: ("lookups", "PyTorch", torch_linear.take_rows),
    ops.CacheWrite: ("cache write", "Triton", cache_write.cache_write),
    ChooseKeys: ("choice of keys", "Triton", sparse.choose_keys),
    SparseAttention: ("sparse attention", "Triton", sparse.sparse_attention),
    ReadRecent: ("recent rows", "Triton", sparse.read_recent),
    ops.Convolution: ("convolution", "Triton", convolution.convolution),
    ops.SelectiveScan: ("selective scan", "Triton", scans.selective_scan),
    ops.MatrixScan: ("matrix scan", "Triton", scans.matrix_scan),
    fused.GatedActivation: ("gated activation", "Triton", activation.gated_activation),
    fused.RotaryCacheWrite: ("rotary with cache write", "Triton", cache_write.rotary_cache_write),
    fused.RoundToFloat8: ("rounding to FP8", "Triton", large_products.round_to_float8),
    fused.RowProgram: ("row programs", "Triton", row_programs.row_program),
    fused.SortByExpert: ("grouped products", "Triton", experts.sort_by_expert),
}
_LONG_PROMPTS = "mamba-ssm for long prompts, else Triton"
_COUNTERS = 1 << 14
_LONG_CONTEXTS = [(500, 40), (600, 1)]  # the first steps are too short for whole tiles, and for keys that are split


class TritonBackend(Backend):
    """The kernels for CUDA. They read the layouts of the PyTorch kernels, so a model's weights are never copied."""

    name = "triton"
    code_widths = (4, 8)

    def __init__(self, device: torch.device) -> None:
        indexed = device.type != "cuda" or device.index is not None
        self.device = device if indexed else torch.device("cuda", torch.cuda.current_device())
        self.served: dict[str, set[str]] = {}  # the providers of each operation that has run
        self._counters: dict[int | None, Tensor] = {}  # by stream
        self._allowed = providers.allowed() if device.type == "cuda" else set()
        self.trials = Trials(enabled=device.type == "cuda")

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

    @functools.cached_property
    def long_prompts(self) -> LongPrompts:
        third = "flash-attn-3" in self._allowed and providers.load("flash-attn-3")
        return LongPrompts([each for each in (self.flash, third, "cudnn" in self._allowed and CuDnn()) if each])

    def execute(self, operation: ops.Operation, *inputs: Any) -> Any:
        match operation:
            case ops.Linear() if not self.joins(operation.weight, inputs[0]):
                return self.large_products([operation], *inputs)[0]
            case ops.Linear() | ops.GroupedLinear():
                return self._products(fused.Products((operation.weight,), operation.bias), *inputs)
            case fused.Products():
                return self._products(operation, *inputs)
            case ops.PagedAttention():
                return self._paged_attention(operation, *inputs)
        name, provider, kernel = _KERNELS[type(operation)]
        provider, kernel = self._provided(operation, inputs) or (provider, kernel)
        return self._launch(name, provider, kernel, operation, *inputs)

    def joins(self, weight: ops.Weight, x: Tensor) -> bool:
        """Whether a dense product is best run as `Products`, and else by `large_products`."""
        return products.is_fastest(weight, x) and not large_products.multiplies_in_float8(weight, x)

    def large_products(self, linears: Sequence[ops.Linear], x: Tensor) -> list[Tensor]:
        if all(
            large_products.multiplies_in_float8(each.weight, x) and self._float8_passes(each, x) for each in linears
        ):
            name, kernel, inputs = "FP8 products", large_products.float8_linear, self.execute(fused.RoundToFloat8(), x)
        elif has_quantized_weight(linears[0]):
            name, kernel, inputs = "quantised products", large_products.decoded_linear, (x,)  # type: ignore[assignment]
        else:
            name, kernel, inputs = "dense products", torch_linear.linear, (x,)  # type: ignore[assignment]
        return [self._launch(name, "cuBLAS", kernel, each, *inputs) for each in linears]

    def shortest_provided(self, operations: Set[type]) -> int:
        """The fewest rows of one request that a provider may take, in a step of these operations that is not padded."""
        if self.mamba and not operations.isdisjoint((ops.SelectiveScan, ops.MatrixScan)):
            return self.mamba.SHORTEST
        return LongPrompts.SHORTEST if self.long_prompts.may_serve else scans.ANY_LENGTH

    def draw(self, logits: Tensor, rows: Sequence[DrawRow]) -> Draws:
        own = functools.partial(self._launch, "sampling", "Triton", draws.draw)
        trial = functools.partial(require_same_draws, logits, own, torch_draws.draw)
        if self.trials.passes("sampling", (logits.shape[1], logits.dtype), trial):
            return own(logits, rows)
        return self._launch("sampling", "PyTorch", torch_draws.draw, logits, rows)

    @property
    def can_capture(self) -> bool:
        """Whether steps may become graphs. PyTorch's stand-ins for these kernels follow the host's view of a step."""
        return self.trials.failed.isdisjoint(("grouped products", "paged attention"))

    def cache_dtype(self, name: str) -> torch.dtype:
        if name != "fp8":
            raise ValueError(f'cache_dtype="{name}" is for a CPU. On a GPU, use "fp8".')
        if not INTERPRETED and card_of(self.device).capability < 89:
            raise ValueError('cache_dtype="fp8" needs a GPU from Ada or Hopper on. Leave it out.')
        return super().cache_dtype(name)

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

    def _products(self, op: fused.Products, x: Tensor, *routing: Tensor) -> Tensor:
        if len(routing) == 1:
            routing += (self.execute(fused.SortByExpert(op.weights[0].groups), routing[0].contiguous()),)
        name = f"{'grouped' if routing else 'dense'} products"
        shown = "quantised products" if isinstance(op.weights[0], QuantizedWeight) else name
        own = functools.partial(self._launch, shown, "Triton", products.products, self._arrivals(), op, x, *routing)

        def trial() -> None:
            rows = slice(None, None, max(len(x) // 4, 1))
            require_close(own()[rows], op.reference(x[rows], *(ids[rows] for ids in routing[:1])))

        formats = tuple(getattr(weight, "format", None) for weight in op.weights)
        kind = op.widths, op.weights[0].depth, formats, x.dtype, len(x).bit_length()
        if self.trials.passes(name if routing else shown, kind, trial):
            return own()
        return self._launch(shown, "PyTorch", op.reference, x, *routing[:1])

    def _float8_passes(self, op: ops.Linear, x: Tensor) -> bool:
        def trial() -> None:
            actual = large_products.float8_linear(op, *self.execute(fused.RoundToFloat8(), x))
            with self._context():
                require_close(actual, large_products.decoded_linear(op, x), 4 * TOLERANCE)

        return self.trials.passes("FP8 products", op.bias is None, trial)

    def _paged_attention(self, op: ops.PagedAttention, queries: Tensor, *extras: Tensor) -> Tensor:
        own = functools.partial(paged_attention.paged_attention, self._arrivals())

        def trial() -> None:
            with self._context():
                require_close(own(op, queries, *extras), torch_attention.paged_attention(op, queries, *extras))
                long = on_noise(op, queries, _LONG_CONTEXTS)
                require_close(own(*long), torch_attention.paged_attention(*long))

        pages, batch = op.pages, op.pages.batch
        kind = queries.shape[1:], queries.dtype, pages.data.dtype, op.mask_spec, batch.single_rows, batch.shares
        if not self.trials.passes("paged attention", kind, trial):
            return self._launch("paged attention", "PyTorch", torch_attention.paged_attention, op, queries, *extras)
        with self._context():
            provider = None if extras else self.long_prompts.provider_for(op, queries, own)
        if provider:
            name = f"{provider.name} for long prompts, else Triton"
            return self._launch("paged attention", name, self.long_prompts.attend, provider, op, queries, own)
        return self._launch("paged attention", "Triton", own, op, queries, *extras)

    def _arrivals(self) -> Tensor:
        """Counters for `is_last_to_arrive`. Kernels that may run at the same time must not share them."""
        stream = None
        if self.device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
            stream = torch.cuda.current_stream(self.device).cuda_stream
        for key in {stream, None} - self._counters.keys():  # those for graphs are made before any capture
            self._counters[key] = torch.zeros(_COUNTERS, dtype=torch.int32, device=self.device)
        return self._counters[stream]

    def _provided(self, operation: ops.Operation, inputs: tuple[Tensor, ...]) -> tuple[str, Kernel] | None:
        if not isinstance(operation, ops.SelectiveScan | ops.MatrixScan) or operation.states.batch.is_padded:
            return None
        match operation:
            case ops.SelectiveScan() if self.mamba and self.mamba.serves_selective(operation):
                return _LONG_PROMPTS, self.mamba.selective_scan
            case ops.MatrixScan() if self.mamba and self.mamba.serves_matrix(*inputs):
                return _LONG_PROMPTS, self.mamba.matrix_scan
        return None

    def _launch(self, name: str, provider: str, kernel: Kernel, *arguments: Any) -> Any:
        self.served.setdefault(name, set()).add(provider)
        with self._context():
            return kernel(*arguments)

    def _context(self) -> contextlib.AbstractContextManager:
        if INTERPRETED:
            return interpreting()
        # Triton launches on the current device, wherever the tensors are.
        elsewhere = self.device.type == "cuda" and torch.cuda.current_device() != self.device.index
        return torch.cuda.device(self.device) if elsewhere else contextlib.nullcontext()
