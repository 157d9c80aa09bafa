"""The one entry point through which every kernel is called."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar

import torch
from torch import Tensor

from regraft.kernels.draws import DrawRow, Draws
from regraft.kernels.operations import Callback, Operation, Scoring, Weight
from regraft.kernels.quantized import Codes, Feedback, Format, QuantizedWeight, quantize

# While a step is recorded, this gets each call, with the function that would have run it.
recorder: ContextVar[Callable[..., Tensor] | None] = ContextVar("recorder", default=None)

PIECE_COLUMNS = 64
FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Backend(ABC):
    """The kernels for one device, and the layouts that they want for weights, pages and states."""

    name: str
    description: str  # for the report
    device: torch.device
    rounds_for_codes = False  # whether a product with a quantised weight rounds its inputs to integers
    code_widths: tuple[int, ...] = (4, 5, 6, 8)  # the bits of integer codes that its products are fast with

    def run(self, operation: Operation, *inputs: Tensor) -> Tensor:
        execute = operation.function if isinstance(operation, Callback) else lambda *x: self.execute(operation, *x)
        record = recorder.get()
        return execute(*inputs) if record is None else record(operation, execute, inputs)

    @property
    def threads(self) -> int:
        """On which the kernels run, on a CPU."""
        return torch.get_num_threads()

    def rounds_inputs(self, dtype: torch.dtype) -> bool:
        """Whether a product with a weight of this dtype first rounds float32 inputs to it."""
        return False

    @abstractmethod
    def execute(self, operation: Operation, *inputs: Tensor) -> Tensor: ...

    def pack(self, matrices: Tensor) -> Weight:
        """[columns, depth] or [groups, columns, depth], with any strides, in the form that products read best."""
        return Weight.plain(matrices)

    def pack_pieces(self, like: Tensor, pieces: Iterable[Tensor]) -> Weight:
        """As `pack`, for matrices of the shape and dtype of `like` that come in order, each piece valid until the next.

        A piece is some whole groups, or some columns of one group, which start at a multiple of `PIECE_COLUMNS`.
        """
        return self.pack(torch.cat([piece.flatten(0, -2).clone() for piece in pieces]).view(like.shape))

    def quantize(self, matrices: Tensor, format: Format) -> QuantizedWeight:
        """As `pack`, to one of `ROUNDED`."""
        return quantize(matrices, format)

    def pack_codes(self, codes: Codes) -> QuantizedWeight:
        return codes

    def repack(self, weights: Sequence[tuple[Weight, Tensor]]) -> None:
        """Writes new matrices over weights from `pack` or `quantize`. One that only views them is left as it is."""
        for weight, matrices in weights:
            new = self.quantize(matrices, weight.format) if isinstance(weight, QuantizedWeight) else self.pack(matrices)
            _overwrite(weight, new)

    def requantize(self, weight: QuantizedWeight, matrices: Tensor, feedback: Feedback | None) -> None:
        """Rounds the matrices of a weight from `quantize` again, in place."""
        _overwrite(weight, quantize(matrices, weight.format, feedback))

    def unpack(self, weight: Weight) -> Tensor:
        """[groups, columns, depth]"""
        return weight.dequantized() if isinstance(weight, QuantizedWeight) else weight.data

    def touch(self, memory: Tensor) -> None:  # noqa: B027
        """A hint that these bytes of a `Reservation` are about to be written. Their content stays."""

    @abstractmethod
    def checksums(self, tensors: Sequence[Tensor]) -> list[int]:
        """32 bits for each plain tensor on this device. They change with any element, and with the elements' order."""

    @abstractmethod
    def draw(self, logits: Tensor, rows: Sequence[DrawRow]) -> Draws:
        """Chooses a token for each row of logits [rows, vocabulary]. The next step may then overwrite them."""

    def cache_dtype(self, name: str) -> torch.dtype:
        """That of pages for the option `cache_dtype`. Raises if the kernels cannot read such pages."""
        return {"int8": torch.int8, "fp8": torch.float8_e4m3fn}[name]

    def page_elements(self, page_size: int, heads: int, key_dim: int, value_dim: int) -> int:
        return page_size * heads * (key_dim + value_dim)

    def state_elements(self, rows: int, width: int) -> int:
        return rows * width

    @abstractmethod
    def plain_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scoring: Scoring, causal: bool
    ) -> Tensor:
        """[batch, heads, tokens, dim] -> [batch, tokens, heads, value_dim], with no cache.

        The mask is 4-D, and boolean or additive. With `causal`, query i sees keys 0 to i.
        """


def _overwrite(weight: Weight, new: Weight) -> None:
    for name, tensor in vars(new).items():
        if isinstance(tensor, Tensor) and tensor.data_ptr() != vars(weight)[name].data_ptr():
            vars(weight)[name].copy_(tensor)


def dense_operands(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> list[Tensor]:
    """The tensors of `plain_attention` for a kernel that reads by strides: broadcast, and with contiguous rows."""
    (batch, heads, tokens, key_dim), (_, key_heads, length, _) = queries.shape, values.shape
    if heads % key_heads or keys.shape[1:] != (key_heads, length, key_dim):
        raise ValueError(f"queries {queries.shape}, keys {keys.shape} and values {values.shape} do not fit")
    batch = max(batch, len(keys))
    sized = [(tensor, (batch, -1, -1, -1)) for tensor in (queries, keys, values)]
    sized += [] if mask is None else [(mask.expand(-1, -1, -1, length), (batch, heads, tokens, length))]
    return [(tensor if tensor.stride(-1) == 1 else tensor.contiguous()).expand(shape) for tensor, shape in sized]
