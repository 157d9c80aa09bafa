"""Tensors that stay in their file until they are used, and are then read straight to where they are needed.

A mapping would do the same, but a file that shrinks under one ends the process with SIGBUS.
"""

import contextlib
import math
import mmap
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from regraft import torch_compat
from regraft.kernels.backend import PIECE_COLUMNS
from regraft.torch_compat import parameters_of, tree_map_only

Span = tuple[int, memoryview]  # an offset in a file, and the memory to fill from there

_LARGE = 512 << 10  # bytes from which a tensor gets huge pages of its own
_STAGED = 8 << 20  # the most bytes that are read at a time to be cut or converted
_CACHED = 8 << 20  # bytes, for each thread, that are read and packed at a time
_FAR = 64 << 10  # bytes between rows, from which it pays to read them one by one
_aten = torch.ops.aten


class Block(NamedTuple):
    """A part of a tensor that comes from one place in one file."""

    fill: Callable[[Sequence[Span]], None]
    offset: int
    layout: Tensor  # on the meta device: the dtype, shape and strides of the elements from `offset` on
    corner: tuple[int, ...]  # where it starts in the tensor


@dataclass
class _Content:
    blocks: list[Block]
    values: nn.Parameter | None = None


class StoredTensor(Tensor):
    """A tensor that is still in its file. Any use but shape, dtype, `stack` and `cat` reads its values, once."""

    content: _Content
    __torch_function__ = torch_compat.disabled_torch_function

    @staticmethod
    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, blocks: list[Block]) -> "StoredTensor":
        self = torch_compat.make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))
        self.content = _Content(blocks)
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StoredTensor(shape={tuple(self.shape)}, dtype={self.dtype})"

    def read_into(self, out: Tensor) -> Tensor:
        spans: dict[Callable, list[Span]] = {}
        for block in self.content.blocks:
            place = tuple(slice(at, at + size) for at, size in zip(block.corner, block.layout.shape, strict=True))
            spans.setdefault(block.fill, []).extend(_copy_or_list(block, block.layout, out[place]))
        for fill, each in spans.items():
            fill(each)
        return out

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:  # type: ignore[override]
        if func is _aten.detach.default:
            same = cls(args[0].shape, args[0].dtype, [])
            same.content = args[0].content
            return same
        if func in (_aten.stack.default, _aten.cat.default) and all(map(is_unread, args[0])):
            return _joined(args[0], args[1] if len(args) > 1 else 0, stack=func is _aten.stack.default)
        args, kwargs = tree_map_only(cls, values_of, (args, kwargs or {}))
        return func(*args, **kwargs)


def is_unread(tensor: Any) -> bool:
    return isinstance(tensor, StoredTensor) and tensor.content.values is None


def values_of(tensor: Tensor) -> Tensor:
    """An ordinary tensor, which needs no file."""
    if not isinstance(tensor, StoredTensor):
        return tensor
    content = tensor.content
    if content.values is None:
        content.values = nn.Parameter(tensor.read_into(_empty(tensor.shape, tensor.dtype)), requires_grad=False)
        content.blocks = []  # the file closes with the last tensor that needs it
    return content.values


def as_dtype(tensor: Any, dtype: torch.dtype) -> Tensor:
    """`Tensor.to`, which leaves an unread tensor unread."""
    return StoredTensor(tensor.shape, dtype, tensor.content.blocks) if is_unread(tensor) else tensor.to(dtype)


def part_of(tensor: Any, dim: int, start: int, stop: int) -> Tensor:
    """`Tensor.narrow`, which leaves an unread tensor unread."""
    if not is_unread(tensor):
        return tensor.narrow(dim, start, stop - start)
    blocks, dim = [], dim % tensor.ndim
    for block in tensor.content.blocks:
        at = block.corner[dim]
        if (first := max(start, at)) < (last := min(stop, at + block.layout.shape[dim])):
            layout = block.layout.narrow(dim, first - at, last - first)
            blocks.append(block._replace(layout=layout, corner=_with(block.corner, dim, first - start)))
    return StoredTensor(_with(tensor.shape, dim, stop - start), tensor.dtype, blocks)


def parts_of(tensor: Tensor, dim: int, runs: Iterable[range]) -> Tensor:
    """The runs along `dim`, joined in memory of their own. Nothing else of an unread tensor is read."""
    return values_of(torch.cat([part_of(tensor, dim, run.start, run.stop) for run in runs], dim)).detach()


def leave_files(module: nn.Module) -> None:
    """Read those of the module's own parameters that are still in a file, so that it may be changed or deleted."""
    for name, parameter in parameters_of(module).items():
        if isinstance(parameter, StoredTensor):
            parameters_of(module)[name] = values_of(parameter)


class Scratch:
    """One buffer for tensors that are each read, copied and dropped. Fresh memory would cost as much as the read."""

    def __init__(self) -> None:
        self._bytes: Tensor | None = None

    def read(self, tensor: Any) -> Tensor:
        """The values, which are valid until the next call."""
        if not is_unread(tensor):
            return values_of(tensor)
        if self._bytes is None or len(self._bytes) < tensor.nbytes:
            self._bytes = _empty([tensor.nbytes], torch.uint8)
        return tensor.read_into(self._bytes[: tensor.nbytes].view(tensor.dtype).view(tensor.shape))

    def pieces(self, matrices: Tensor, transposed: bool) -> Iterator[Tensor]:
        """For `Backend.pack_pieces`. Each is still in the processor's cache when it is packed."""
        by_groups = matrices.ndim == 3 and len(matrices) > 1
        dim, unit = (0, 1) if by_groups else (-2, PIECE_COLUMNS)
        size = matrices.shape[dim]
        if matrices.nbytes <= _CACHED * torch.get_num_threads() or size < 2 * unit or (transposed and not by_groups):
            yield self.read(matrices).mT if transposed else self.read(matrices)
            return
        middle = size // (2 * unit) * unit
        for start, stop in ((0, middle), (middle, size)):
            yield from self.pieces(part_of(matrices, dim, start, stop), transposed)

    def release(self) -> None:
        self._bytes = None


def _with(sizes: Sequence[int], dim: int, size: int) -> tuple[int, ...]:
    return (*sizes[:dim], size, *sizes[dim + 1 :])


def _joined(parts: Sequence[StoredTensor], dim: int, stack: bool) -> Tensor:
    dim %= parts[0].ndim + stack
    shapes = [(*part.shape[:dim], 1, *part.shape[dim:]) if stack else tuple(part.shape) for part in parts]
    if len({(_with(shape, dim, 0), part.dtype) for shape, part in zip(shapes, parts, strict=True)}) > 1:
        return (torch.stack if stack else torch.cat)([values_of(part) for part in parts], dim)  # promotes, or objects
    blocks, at = [], 0
    for shape, part in zip(shapes, parts, strict=True):
        for fill, offset, layout, corner in part.content.blocks:
            if stack:
                layout, corner = layout.unsqueeze(dim), (*corner[:dim], 0, *corner[dim:])
            blocks.append(Block(fill, offset, layout, _with(corner, dim, at + corner[dim])))
        at += shape[dim]
    return StoredTensor(_with(shapes[0], dim, at), parts[0].dtype, blocks)


def _copy_or_list(block: Block, layout: Tensor, out: Tensor) -> Iterator[Span]:
    """Fills the parts of `out` that must be cut or converted on the way, and yields those that a read can fill."""
    if not layout.numel():
        return
    offset = block.offset + int(layout.storage_offset()) * layout.itemsize
    extent = 1 + sum((size - 1) * stride for size, stride in zip(layout.shape, layout.stride(), strict=True))
    if layout.is_contiguous() and out.is_contiguous() and layout.dtype == out.dtype:
        yield offset, _bytes_of(out)
    elif layout.ndim > 1 and (len(layout) == 1 or (not layout.is_contiguous() and layout[0].nbytes >= _FAR)):
        for row in range(len(layout)):
            yield from _copy_or_list(block, layout[row], out[row])
    elif extent * layout.itemsize > _STAGED:
        for half, into in zip(layout.chunk(2), out.chunk(2), strict=True):
            yield from _copy_or_list(block, half, into)
    else:
        staged = torch.empty(extent, dtype=layout.dtype, device="cpu")
        block.fill([(offset, _bytes_of(staged))])
        out.copy_(staged.as_strided(layout.shape, layout.stride()))


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data


def _empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Memory in huge pages where they fit, which goes back to the system, not to malloc, when it is freed."""
    size = math.prod(shape) * dtype.itemsize
    if size < _LARGE or not hasattr(mmap, "MAP_PRIVATE"):
        return torch.empty(shape, dtype=dtype, device="cpu")
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # not every system has them
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)
