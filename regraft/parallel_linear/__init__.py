"""Linears and embeddings in the classes that a tensor-parallel plan names."""

from regraft.parallel_linear.modules import ParallelLinear, ReplicatedEmbedding, ReplicatedLinear
from regraft.parallel_linear.packed_tensor import PackedTensor

__all__ = ["PackedTensor", "ParallelLinear", "ReplicatedEmbedding", "ReplicatedLinear"]
