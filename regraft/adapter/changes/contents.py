"""What tensors hold, as checksums. PyTorch has no sign of a write through `.data` or NumPy, or in inference mode."""

import collections
import functools
import operator
import zlib
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from regraft import torch_compat
from regraft.kernels import choose_backend
from regraft.kernels.backend import Backend
from regraft.kernels.reference.checksum import span
from regraft.torch_compat import version_of

_LAYOUT = operator.attrgetter("dtype", "device", "shape")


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


def array_content(array: np.ndarray) -> Content:
    return Content(None, (array.dtype, array.shape), zlib.crc32(array.tobytes()))


@functools.cache
def _backend_on(device: torch.device) -> Backend:
    return choose_backend("auto", device)


def tensor_contents(tensors: Mapping[str, Tensor], unread: Collection[int] = ()) -> dict[str, Content]:
    """By the same names. Tensors whose ids are in `unread` are known by their version."""
    contents: dict[str, Content] = {}
    to_read: dict[torch.device, list[tuple]] = collections.defaultdict(list)
    with torch_compat.DisableTorchFunction():
        for name, tensor in tensors.items():
            if not has_memory(tensor):
                contents[name] = Content(None, (tensor.dtype,), None)
                continue
            is_dense = tensor.layout is torch.strided
            alias = tensor.detach() if is_dense else tensor.to_dense()  # should another thread replace the memory
            place, layout = alias.data_ptr() if is_dense else None, (*_LAYOUT(alias), alias.stride())
            if id(tensor) in unread:
                contents[name] = Content(place, layout, 0 if tensor.is_inference() else version_of(tensor))
            elif holds_its_elements(alias):
                to_read[layout[1]].append((name, alias, place, layout))
            else:
                contents[name] = Content(place, layout, None)
        for device, rows in to_read.items():
            names, aliases, places, layouts = zip(*rows, strict=True)
            checksums = _backend_on(device).checksums(aliases)
            contents.update(zip(names, map(Content, places, layouts, checksums), strict=True))
    return contents
