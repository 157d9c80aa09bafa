"""Reads the metadata of a GGUF file, and leaves its tensors in it.

The readers of `gguf` and transformers map the file, which ends the process if it shrinks. The first also takes seconds
over a vocabulary, and the second knows only some types.
"""

import functools
import math
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from regraft.adapter.checkpoint.gguf.files import MAGIC
from regraft.adapter.checkpoint.gguf.library import constants, quants
from regraft.adapter.checkpoint.stored import Block, StoredTensor
from regraft.adapter.checkpoint.tensor_files import OpenFile, open_files
from regraft.errors import CheckpointError, UnsupportedModelError

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64}
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_MOST_DIMENSIONS = 4


class GgufTensor(NamedTuple):
    type: str  # such as "Q4_K"
    shape: tuple[int, ...]  # in PyTorch's order
    file: OpenFile
    offset: int

    def stored(self) -> Tensor:
        """Floats, or else rows of whole blocks as uint8."""
        layout = self.layout()
        return StoredTensor(
            layout.shape, layout.dtype, [Block(self.file.fill, self.offset, layout, (0,) * layout.ndim)]
        )

    def layout(self) -> Tensor:
        if self.type in FLOATS:
            return torch.empty(self.shape, dtype=FLOATS[self.type], device="meta")
        shape = quants.quant_shape_to_byte_shape(self.shape, constants.GGMLQuantizationType[self.type])
        return torch.empty(shape, dtype=torch.uint8, device="meta")


class GgufFile:
    """A file, or all parts of a split one, checked to be whole."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.path, self.metadata, self.tensors = paths[0], dict[str, Any](), dict[str, GgufTensor]()
        for number, file in enumerate(open_files(paths)):
            with file.unchanged():
                metadata, tensors = _Header(file).read()
                if (place := (metadata.get("split.no", 0), metadata.get("split.count") or 1)) != (number, len(paths)):
                    raise CheckpointError(
                        f"{file.path} is part {place[0] + 1} of {place[1]}, which its name does not say. "
                        "The parts of a split file need their names, such as model-00001-of-00002.gguf."
                    )
            self.metadata = metadata | self.metadata
            if repeated := self.tensors.keys() & tensors:
                raise CheckpointError(f"{file.path} repeats {min(repeated)}, so it is a part of another split file.")
            self.tensors |= tensors
        if (count := self.metadata.get("split.tensors.count", len(self.tensors))) != len(self.tensors):
            raise CheckpointError(f"The parts of {self.path} have {len(self.tensors)} tensors, and it says {count}.")

    def unsupported(self, what: str) -> UnsupportedModelError:
        return _unsupported(self.path, what)


def _unsupported(path: Path, what: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{path} has {what}, which regraft cannot use. Load another file, or the checkpoint that it was converted from."
    )


@functools.cache
def _can_dequantize(kind: Any) -> bool:
    try:
        quants.dequantize(numpy.zeros((1, constants.GGML_QUANT_SIZES[kind][1]), numpy.uint8), kind)
    except NotImplementedError:
        return False
    return True


class _Header:
    """Every length is checked against the file's size first, so a damaged one costs no memory."""

    def __init__(self, file: OpenFile) -> None:
        self._file, self._left = file, file.status.st_size

    def read(self) -> tuple[dict[str, Any], dict[str, GgufTensor]]:
        if self._left < len(MAGIC) or self._bytes(len(MAGIC)) != MAGIC:
            raise ValueError("it does not start as a GGUF file does")
        if (version := self._number("I")) not in (2, 3):
            raise _unsupported(self._file.path, f"GGUF version {version}" if version % 65536 else "big-endian numbers")
        tensor_count, key_count = self._numbers("Q", 2)
        metadata = self._table(key_count, lambda key: self._value(self._number("I")))
        tensors = self._table(tensor_count, self._tensor)
        alignment, size = metadata.get("general.alignment", constants.GGUF_DEFAULT_ALIGNMENT), self._file.status.st_size
        start = end = reached = math.ceil((size - self._left) / alignment) * alignment
        for name, tensor in sorted(tensors.items(), key=lambda item: item[1].offset):
            if start + tensor.offset != reached:
                raise ValueError(f"the offset of {name} does not fit the tensors before it")
            tensors[name], end = tensor._replace(offset=reached), reached + tensor.layout().nbytes
            reached = end + -end % alignment
        if tensors and end > size:
            raise ValueError(f"it has {size} bytes, and its header says {end}")
        return metadata, tensors

    def _table(self, count: int, read: Any) -> dict[str, Any]:
        table = {}
        for _ in range(count):
            if (name := self._string()) in table or not name:
                raise ValueError(f"it has {name} twice" if name else "its header has an empty name")
            table[name] = read(name)
        return table

    def _tensor(self, name: str) -> GgufTensor:
        if not 0 < (dimensions := self._number("I")) <= _MOST_DIMENSIONS:
            raise ValueError(f"{name} has {dimensions} dimensions")
        shape, number, offset = self._numbers("Q", dimensions)[::-1], self._number("I"), self._number("Q")
        kind = constants.GGMLQuantizationType(number) if number in constants.GGML_QUANT_SIZES else None
        if kind is None or not (kind.name in FLOATS or _can_dequantize(kind)):
            raise _unsupported(self._file.path, f"{name} in the type {number if kind is None else kind.name}")
        return GgufTensor(kind.name, shape, self._file, offset)

    def _value(self, kind: int) -> Any:
        if kind == _ARRAY:
            kind, count = self._number("I"), self._number("Q")
            if kind in _NUMBERS:
                return list(self._numbers(_NUMBERS[kind], count))
            self._require(8 * count)
            return [self._value(kind) for _ in range(count)]
        if kind == _STRING:
            return self._string()
        if kind not in _NUMBERS:
            raise ValueError(f"its header has a value of the unknown type {kind}")
        value = self._number(_NUMBERS[kind])
        return float(str(numpy.float32(value))) if _NUMBERS[kind] == "f" else value  # 1e-05, as the converter read it

    def _string(self) -> str:
        return self._bytes(int.from_bytes(self._bytes(8), "little")).decode()

    def _number(self, code: str) -> Any:
        return self._numbers(code, 1)[0]

    def _numbers(self, code: str, count: int) -> tuple:
        data = self._bytes(count * struct.calcsize(f"<{code}"))
        return struct.unpack(f"<{count}{code}", data)

    def _bytes(self, count: int) -> bytes:
        self._require(count)
        self._left -= count
        return self._file.raw.read(count)

    def _require(self, count: int) -> None:
        if count > self._left:
            raise EOFError("it ends inside its header")
