"""Every operation in plain PyTorch, on any device. The other backends are tested against these."""

from collections.abc import Sequence

import torch
from torch import Tensor

from regraft.kernels import operations as ops
from regraft.kernels.backend import Backend
from regraft.kernels.draws import DrawRow, Draws
from regraft.kernels.reference import attention, checksum, draws, linear, recurrent, sparse
from regraft.kernels.sparse_operations import ChooseKeys, ReadRecent, SparseAttention

_KERNELS: dict = {
    ops.Linear: linear.linear,
    ops.GroupedLinear: linear.grouped_linear,
    ops.Gated: linear.gated,
    ops.Lookup: linear.lookup,
    ops.TakeRows: linear.take_rows,
    ops.CacheWrite: attention.cache_write,
    ops.PagedAttention: attention.paged_attention,
    ChooseKeys: sparse.choose_keys,
    SparseAttention: sparse.sparse_attention,
    ReadRecent: sparse.read_recent,
    ops.Convolution: recurrent.convolution,
    ops.SelectiveScan: recurrent.selective_scan,
    ops.MatrixScan: recurrent.matrix_scan,
}


class ReferenceBackend(Backend):
    """The kernels in plain PyTorch, on any device."""

    name = "torch"
    description = "PyTorch"

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def execute(self, operation: ops.Operation, *inputs: Tensor) -> Tensor:
        return _KERNELS[type(operation)](operation, *inputs).to(operation.output_dtype(*inputs))

    def checksums(self, tensors: Sequence[Tensor]) -> list[int]:
        return checksum.checksums(tensors)

    def draw(self, logits: Tensor, rows: Sequence[DrawRow]) -> Draws:
        return draws.draw(logits, rows)

    def plain_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scoring: ops.Scoring, causal: bool
    ) -> Tensor:
        return attention.plain_attention(queries, keys, values, mask, scoring, causal)
