"""The native CPU backend. Weights and cached keys keep their dtype; activations cross the boundary as float32."""

import functools
from array import array
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from regraft.kernels import operations as ops
from regraft.kernels.backend import Backend, dense_operands
from regraft.kernels.cpu import cores, encoding, levels
from regraft.kernels.cpu.draws import draw_instruction
from regraft.kernels.cpu.encoding import Opcode, Rows
from regraft.kernels.cpu.panels import DTYPE_CODES, PANEL, CodePanels
from regraft.kernels.draws import COLUMNS, DrawRow, Draws
from regraft.kernels.memory import Slabs
from regraft.kernels.quantized import Codes, Feedback, Format, QuantizedWeight, quantize
from regraft.kernels.reference.checksum import stretch_table

_CHECKSUM_TASK = 1 << 18  # bytes


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _strided(tensor: Tensor) -> list[int]:
    return [tensor.data_ptr(), *tensor.stride()[:3]]


class CpuBackend(Backend):
    """The C++ kernels of one instruction-set level, with weights packed into panels."""

    name = "cpu"
    device = torch.device("cpu")
    rounds_for_codes = True

    def __init__(self, level: str) -> None:
        module = levels.module(level)
        assert module is not None
        self.description, self._level = f"native {level}", level
        self.run_words = module.run  # see `run` in binding.cpp
        self._cores = cores.usable()
        # Any thread may read any weight, so all nodes' channels should serve each matrix.
        nodes = sum(1 << node for node in cores.memory_nodes() if node < 64)
        self._slabs = Slabs(functools.partial(module.interleave, nodes=nodes) if nodes.bit_count() > 1 else None)

    @property
    def threads(self) -> int:
        return cores.forced() or min(torch.get_num_threads(), self._cores)

    def run_program(self, words: array, segments: int = 0) -> None:
        self.run_words(*words.buffer_info(), 0, 0, 0, segments, self.threads, 0)

    def draw(self, logits: Tensor, rows: Sequence[DrawRow]) -> Draws:
        logits = logits if logits.dtype == torch.float32 and logits.stride(1) == 1 else logits.float().contiguous()
        top_count = max(row.top_count for row in rows)
        out = array("d", bytes(8 * len(rows) * (width := COLUMNS + 2 * top_count)))
        words = draw_instruction(logits, rows, out, top_count)
        self.run_words(*words.buffer_info(), 0, 0, 0, 0, self.threads if len(rows) > 1 else 1, 0)
        return Draws(lambda: [out[first : first + width].tolist() for first in range(0, len(out), width)])

    def rounds_inputs(self, dtype: torch.dtype) -> bool:
        return dtype == torch.bfloat16 and self._level in levels.WITH_BF16_PRODUCTS

    def execute(self, operation: ops.Operation, *inputs: Tensor) -> Tensor:
        staged = [tensor.float().contiguous() for tensor in inputs]
        out = staged[0].new_empty(len(inputs[0]), *operation.output_shape(*inputs))
        memory = getattr(operation, "pages", None) or getattr(operation, "states", None)
        segments = memory.batch.segments if memory else ()
        if segments and any(len(tensor) != segments[-1].rows.stop for tensor in inputs):
            raise ValueError(f"{type(operation).__name__} got {len(inputs[0])} rows in a step of other length")
        words = encoding.encode(operation, Rows.of(out), *map(Rows.of, staged))
        self.run_program(array("q", words), segments=len(segments))
        return out.to(operation.output_dtype(*inputs))

    def pack(self, matrices: Tensor) -> ops.Weight:
        return self.pack_pieces(matrices, [matrices])

    def pack_pieces(self, like: Tensor, pieces: Iterable[Tensor]) -> ops.Weight:
        groups, columns, depth = (1, *like.shape)[-3:]
        data = rest = self._slabs.empty(groups * _round_up(columns, PANEL) * _round_up(depth, 2), like.dtype)
        for piece in pieces:
            self.run_program(array("q", encoding.pack(piece, rest)))
            count, width = (1, *piece.shape)[-3:-1]
            rest = rest[count * _round_up(width, PANEL) * _round_up(depth, 2) :]
        return ops.Weight(data, groups, columns, depth, packed=True)

    def quantize(self, matrices: Tensor, format: Format) -> QuantizedWeight:
        if format.float8:
            return self.pack_codes(quantize(matrices, format))
        groups, columns, depth = (1, *matrices.shape)[-3:]
        weight = CodePanels.empty(self._slabs, groups, columns, depth, format)
        self.repack([(weight, matrices)])
        return weight

    def repack(self, weights: Sequence[tuple[ops.Weight, Tensor]]) -> None:
        words = array("q")  # one program, as an adapter has hundreds of small matrices
        for weight, matrices in weights:
            if isinstance(weight, QuantizedWeight) and weight.format.float8:
                super().repack([(weight, matrices)])
            elif weight.packed:
                words.extend(encoding.pack(matrices, weight.data, weight))
        self.run_program(words)

    def requantize(self, weight: QuantizedWeight, matrices: Tensor, feedback: Feedback | None) -> None:
        self.run_program(array("q", encoding.pack(matrices, weight.data, weight, feedback)))

    def pack_codes(self, codes: Codes) -> QuantizedWeight:
        return CodePanels.of(codes, self._slabs)

    def unpack(self, weight: ops.Weight) -> Tensor:
        if not weight.packed or isinstance(weight, QuantizedWeight):
            return super().unpack(weight)
        depth, run = _round_up(weight.depth, 2), 2 if weight.data.dtype == torch.bfloat16 else 1
        panels = weight.data.view(weight.groups, -1, depth // run, PANEL, run)
        return panels.transpose(2, 3).reshape(weight.groups, -1, depth)[:, : weight.columns, : weight.depth]

    def touch(self, memory: Tensor) -> None:
        self.run_program(array("q", encoding.instruction(Opcode.touch, memory.data_ptr(), memory.nbytes)))

    def checksums(self, tensors: Sequence[Tensor]) -> list[int]:
        (table, tasks), sums = stretch_table(tensors, _CHECKSUM_TASK), array("I", bytes(4 * len(tensors)))
        words = [table.buffer_info()[0], len(tensors), tasks, _CHECKSUM_TASK, sums.buffer_info()[0]]
        self.run_program(array("q", encoding.instruction(Opcode.checksum, *words)))
        return sums.tolist()

    def cache_dtype(self, name: str) -> torch.dtype:
        if name != "int8":
            raise ValueError(f'cache_dtype="{name}" is for a GPU. On a CPU, use "int8".')
        return super().cache_dtype(name)

    def page_elements(self, page_size: int, heads: int, key_dim: int, value_dim: int) -> int:
        return _round_up(page_size, PANEL) * heads * (_round_up(key_dim, 2) + _round_up(value_dim, PANEL))

    def state_elements(self, rows: int, width: int) -> int:
        return rows * _round_up(width, PANEL)

    def plain_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scoring: ops.Scoring, causal: bool
    ) -> Tensor:
        mask = mask if mask is None or mask.dtype == torch.bool else mask.float()
        operands = dense_operands(queries.float(), keys, values.to(keys.dtype), mask)
        (batch, heads, tokens, key_dim), (_, key_heads, length, value_dim) = operands[0].shape, values.shape
        out = operands[0].new_empty(batch, tokens, heads, value_dim)
        masking = [0] * 5 if mask is None else [*_strided(operands[3]), mask.dtype == torch.bool]
        sizes = [DTYPE_CODES[keys.dtype], heads, key_heads, key_dim, value_dim, batch, tokens, length]
        tensors = [word for tensor in (*operands[:3], out.transpose(1, 2)) for word in _strided(tensor)]
        words = [*sizes, *tensors, *masking, *encoding.scoring(scoring), causal]
        self.run_program(array("q", encoding.instruction(Opcode.plain_attention, *words)))
        return out.to(queries.dtype)
