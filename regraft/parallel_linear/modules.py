"""The modules. A plan's style says how a layer is split over ranks; on one rank every style computes the whole."""

from typing import Any

from torch import Tensor, nn

from regraft.kernels.backend import Backend
from regraft.kernels.operations import Linear, Weight
from regraft.parallel_linear.packed_tensor import READ_ONLY, PackedTensor, float_parameter, look_up, stand_in
from regraft.torch_compat import parameters_of


class _PackedModule(nn.Module):
    """A module whose `weight` stands for a packed one, and so cannot be replaced."""

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name == "weight":
            raise RuntimeError(READ_ONLY)
        super().register_parameter(name, param)


class ParallelLinear(_PackedModule):
    """A linear layer that runs on a backend's kernels."""

    weight: Tensor
    bias: Tensor | None

    def __init__(
        self, original: nn.Module, weight: Weight, backend: Backend, style: str | None, transposed: bool = False
    ) -> None:
        super().__init__()
        self.style, self.backend, self.transposed = style, backend, transposed
        self.in_features, self.out_features = weight.depth, weight.columns
        parameters: dict[str, Any] = parameters_of(original)
        self.operation = Linear(weight, float_parameter(parameters["bias"]))
        kept: dict[str, Any] = {"weight": stand_in(weight, backend, parameters["weight"], transposed)}
        parameters_of(self).update(parameters | kept)

    def make_weight_private(self) -> None:
        """Some models rescale their weights when they first run. That must not reach a model that shares them."""
        private = PackedTensor(self.operation.weight, self.backend, self.weight, self.transposed)
        private.writable = True
        parameters_of(self)["weight"] = private

    def take_weights(self, weight: Tensor, bias: Tensor | None) -> None:
        """For a module whose weight is private."""
        self.weight.copy_(weight)
        self.operation = Linear(self.operation.weight, float_parameter(bias))

    def forward(self, input: Tensor) -> Tensor:
        current = getattr(parameters_of(self)["weight"], "weight", self.operation.weight)
        if current is not self.operation.weight:
            self.operation = Linear(current, self.operation.bias)
        out = self.backend.run(self.operation, input.reshape(-1, input.shape[-1]))
        return out.view(*input.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, style={self.style}"


class ColumnParallelLinear(ParallelLinear):
    """Split by outputs."""


class RowParallelLinear(ParallelLinear):
    """Split by inputs."""


class ReplicatedLinear(ParallelLinear):
    """Whole on every rank."""


class ReplicatedEmbedding(_PackedModule):
    weight: Tensor

    def __init__(self, original: nn.Embedding, weight: Weight, backend: Backend, style: str | None) -> None:
        super().__init__()
        self.style, self.backend, self.table = style, backend, weight
        self.num_embeddings, self.embedding_dim, self.padding_idx = weight.columns, weight.depth, original.padding_idx
        parameters_of(self)["weight"] = stand_in(weight, backend, original.weight)

    def forward(self, input: Tensor) -> Tensor:
        return look_up(self.table, self.backend, input).to(self.weight.dtype)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, style={self.style}"


class VocabParallelEmbedding(ReplicatedEmbedding):
    """Split by vocabulary."""


_COLUMN_STYLES = {"colwise", "colwise_gather_output", "colwise_rep", "unit_colwise", "packed_colwise"}
_ROW_STYLES = {"rowwise", "rowwise_split_input", "rowwise_rep", "unit_rowwise", "packed_rowwise"}


def linear_class(style: str | None) -> type[ParallelLinear]:
    if style in _COLUMN_STYLES:
        return ColumnParallelLinear
    return RowParallelLinear if style in _ROW_STYLES else ReplicatedLinear


def embedding_class(style: str | None) -> type[ReplicatedEmbedding]:
    return VocabParallelEmbedding if style == "embedding_rowwise" else ReplicatedEmbedding
