"""Linears and embeddings in the classes that a tensor-parallel plan names."""

from regraft.parallel_linear.modules import (
    ColumnParallelLinear,
    ParallelLinear,
    ReplicatedEmbedding,
    ReplicatedLinear,
    RowParallelLinear,
    VocabParallelEmbedding,
    embedding_class,
    linear_class,
)
from regraft.parallel_linear.packed_tensor import PackedTensor

__all__ = [
    "ColumnParallelLinear",
    "PackedTensor",
    "ParallelLinear",
    "ReplicatedEmbedding",
    "ReplicatedLinear",
    "RowParallelLinear",
    "VocabParallelEmbedding",
    "embedding_class",
    "linear_class",
]
