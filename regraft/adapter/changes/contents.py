"""What tensors hold, as checksums. PyTorch has no sign of a write through `.data` or NumPy, or in inference mode."""

import functools
import operator
import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from regraft import torch_compat
from regraft.adapter.rewrite.twin import is_plain
from regraft.kernels import choose_backend
from regraft.kernels.backend import Backend
from regraft.kernels.reference.checksum import span
from regraft.torch_compat import version_of

_LAYOUT = operator.attrgetter("dtype", "device", "layout", "shape")


class Content(NamedTuple):
    place: int | None  # a recording on a GPU holds the address
    layout: tuple
    checksum: int | None  # for the engine's own weights, a version; None if it is not known


def holds_its_elements(tensor: Tensor) -> bool:
    """FSDP and offloading tools free a tensor's memory and keep its shape. To read it then would end the process."""
    return tensor.storage_offset() * tensor.itemsize + span(tensor) <= tensor.untyped_storage().nbytes()


def has_memory(tensor: Tensor) -> bool:
    """False on the meta device, and for a subclass that only wraps other tensors."""
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not (is_wrapper or tensor.is_meta or nn.parameter.is_lazy(tensor))


def is_dense(tensor: Any) -> bool:
    return is_plain(tensor) and tensor.layout is torch.strided and holds_its_elements(tensor)


def array_content(array: np.ndarray) -> Content:
    return Content(None, (array.dtype, array.shape), zlib.crc32(array.tobytes()))


@functools.cache
def _backend_on(device: torch.device) -> Backend:
    return choose_backend("auto", device)


def checksums(tensors: Sequence[Tensor]) -> list[int]:
    """Of dense tensors that hold their elements, on any devices."""
    aliases = list(map(Tensor.detach, tensors))  # they keep the memory, should another thread replace it
    devices = [alias.device for alias in aliases]
    found = {}
    for device in set(devices):
        found[device] = iter(
            _backend_on(device).checksums([x for x, at in zip(aliases, devices, strict=True) if at == device])
        )
    return [next(found[device]) for device in devices]


def tensor_contents(tensors: Mapping[str, Tensor], unread: Collection[int] = ()) -> dict[str, Content]:
    """By the same names. Tensors whose ids are in `unread` are known by their version."""
    contents: dict[str, Content] = {}
    to_read: list[tuple] = []
    with torch_compat.DisableTorchFunction():
        for name, tensor in tensors.items():
            if not has_memory(tensor):
                contents[name] = Content(None, (tensor.dtype,), None)
                continue
            dense = tensor if tensor.layout is torch.strided else tensor.to_dense()
            place, layout = dense.data_ptr() if dense is tensor else None, (_LAYOUT(tensor), dense.stride())
            if id(tensor) in unread:
                contents[name] = Content(place, layout, 0 if tensor.is_inference() else version_of(tensor))
            elif holds_its_elements(dense):
                to_read.append((name, place, layout, dense))
            else:
                contents[name] = Content(place, layout, None)
        for (name, place, layout, _), checksum in zip(to_read, checksums([row[3] for row in to_read]), strict=True):
            contents[name] = Content(place, layout, checksum)
    return contents
