"""GPU memory that is reserved at once and taken only as it comes into use, through CUDA's virtual addresses."""

import ctypes
import functools
import sys
import weakref
from ctypes import byref, c_int, c_size_t, c_uint64
from typing import Any

import torch
from torch import Tensor

from regraft.errors import describe, warn

BLOCK = 64 << 20  # bytes that are taken at a time: a multiple of any card's granule
SCARCE = 0.1  # of a card's memory
_OUT_OF_MEMORY, _HAS_VIRTUAL_ADDRESSES = 2, 102
_PINNED, _ON_DEVICE, _READ_WRITE = 1, 1, 3


@functools.cache
def _driver() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    if (status := getattr(_driver(), name)(*arguments)) == _OUT_OF_MEMORY:
        raise torch.OutOfMemoryError("CUDA is out of memory.")
    if status:
        raise RuntimeError(f"CUDA's {name} failed with error {status}.")


def _can_reserve(device: torch.device) -> bool:
    if device.type != "cuda" or torch.version.hip:
        return False
    _call("cuDeviceGetAttribute", byref(found := c_int()), _HAS_VIRTUAL_ADDRESSES, device.index)
    return bool(found.value)


class _Addresses:
    """A range of addresses, and the blocks of it that have memory. The tensors that view it keep it alive."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._device, self._blocks, whole = device, set[int](), -(-size // BLOCK) * BLOCK
        _call("cuMemAddressReserve", byref(start := c_uint64()), c_size_t(whole), c_size_t(), c_uint64(), c_uint64())
        self._start = start.value
        self.__cuda_array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (start.value, False), "version": 2}
        weakref.finalize(self, _give_back, device, start.value, whole, self._blocks).atexit = False

    def hold(self, begin: int, end: int) -> None:
        for block in range(begin // BLOCK, -(-end // BLOCK)):
            if block not in self._blocks:
                try:
                    self._map(block)
                except torch.OutOfMemoryError:  # PyTorch may be keeping memory that a trainer has freed
                    torch.cuda.empty_cache()
                    self._map(block)

    def _map(self, block: int) -> None:
        address, size, index = c_uint64(self._start + block * BLOCK), c_size_t(BLOCK), self._device.index
        properties, access = (c_int * 8)(_PINNED, 0, _ON_DEVICE, index), (c_int * 3)(_ON_DEVICE, index, _READ_WRITE)
        _call("cuMemCreate", byref(memory := c_uint64()), size, properties, c_uint64())
        try:
            _call("cuMemMap", address, size, c_size_t(), memory, c_uint64())
            _call("cuMemSetAccess", address, size, access, c_size_t(1))
            self._blocks.add(block)
        finally:
            _call("cuMemRelease", memory)  # the mapping keeps it


def _give_back(device: torch.device, start: int, size: int, blocks: set[int]) -> None:
    torch.cuda.synchronize(device)
    for block in blocks:
        _call("cuMemUnmap", c_uint64(start + block * BLOCK), c_size_t(BLOCK))
    _call("cuMemAddressFree", c_uint64(start), c_size_t(size))


class DeviceReservation:
    """Bytes at a fixed address on a GPU. Only the last `tail` of them, and those that are claimed, may be touched."""

    def __init__(self, size: int, tail: int, device: torch.device) -> None:
        self._addresses, self._claimed, self._device = _Addresses(size, device), 0, device
        self._addresses.hold(size - tail, size)
        self.claim(1)  # CUDA is asked whose a tensor's first byte is
        self.bytes: Tensor = torch.as_tensor(self._addresses, device=device)

    def claim(self, size: int) -> bool:
        """The first `size` bytes. Returns whether that took memory, and has left the card with little."""
        if size <= self._claimed:
            return False
        self._addresses.hold(self._claimed, size)
        self._claimed = -(-size // BLOCK) * BLOCK
        free, total = torch.cuda.mem_get_info(self._device)
        return free < SCARCE * total


def reserve(size: int, tail: int, device: torch.device) -> DeviceReservation | None:
    """None where the card cannot, and the memory must be taken at once."""
    try:
        if not _can_reserve(device):
            return None
        reservation = DeviceReservation(size, tail, device)
        if reservation.bytes[:: size - 1].fill_(1).tolist() != [1, 1]:
            raise RuntimeError("reserved memory does not keep what is written to it")
    except torch.OutOfMemoryError:
        raise
    except (OSError, RuntimeError) as error:
        warn(f"regraft is not using a cache that grows, and takes its memory at once: {describe(error)}")
        return None
    return reservation
