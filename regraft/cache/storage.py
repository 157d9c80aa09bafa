"""The memory behind pages and state slots."""

import itertools
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from regraft.cache.manager import CacheManager
from regraft.cache.specs import CacheSpecs, PagedSpec, StateSpec
from regraft.cache.spill import HostPages
from regraft.kernels.backend import Backend
from regraft.kernels.batch import Batch
from regraft.kernels.device_memory import DeviceReservation, reserve
from regraft.kernels.memory import Reservation
from regraft.kernels.operations import Pages, States

SCRATCH_TOKENS = 8  # room past the pools, where a step can be recorded without touching a request
GROWS_FROM = 256 << 20  # bytes. A GPU gives a smaller pool its memory at once.


class Memory(Protocol):
    """Gives the memory of a step's `call`-th cached call."""

    batch: Batch

    def pages(self, call: int, spec: PagedSpec) -> Pages: ...
    def states(self, call: int, spec: StateSpec) -> States: ...


def _page_bytes(spec: PagedSpec, page_size: int, backend: Backend) -> int:
    return spec.page_elements(page_size, backend) * spec.dtype.itemsize


@dataclass(frozen=True)
class Record:
    """The bytes of one page or slot: a field for each call."""

    sizes: list[int]

    @property
    def offsets(self) -> list[int]:
        return list(itertools.accumulate((-(-size // 64) * 64 for size in self.sizes), initial=0))

    @property
    def stride(self) -> int:
        # With a multiple of a large power of two, one layer's pages would all compete for the same cache sets.
        size = self.offsets[-1]
        return size + 4096 if size and size % 16384 == 0 else size


class Layout:
    """Where each cached call's bytes lie in a page or a state slot."""

    def __init__(self, specs: CacheSpecs, page_size: int, backend: Backend) -> None:
        self.specs, self.page_size, self.backend = specs, page_size, backend
        self.pages = [
            Record([_page_bytes(spec, page_size, backend) for spec in specs.paged if spec.mask_spec == mask_spec])
            for mask_spec in specs.groups
        ]
        self.slot = Record([4 * backend.state_elements(spec.rows, spec.width) for spec in specs.states])

    @property
    def page_bytes(self) -> int:
        """Of one page in every group."""
        return sum(record.stride for record in self.pages)


class Storage:
    """Every page and slot that the pools can hand out. Memory is taken as they come into use."""

    def __init__(self, layout: Layout, pages: int, slots: int, max_segments: int, max_length: int) -> None:
        self._backend, self._device = layout.backend, layout.backend.device
        self._reservations: list[Reservation | DeviceReservation | None] = []
        self._strides = [record.stride for record in (*layout.pages, layout.slot)]
        self.page_size = page_size = layout.page_size
        groups = layout.specs.groups
        self.scratch_pages = list(range(pages, pages + -(-SCRATCH_TOKENS // page_size)))
        self.scratch_slot = slots
        self.batch = Batch(max_segments, -(-max(max_length, SCRATCH_TOKENS) // page_size), len(groups))
        self.page_pools = [self._allocate(pages, len(self.scratch_pages), record) for record in layout.pages]
        self.slot_pool = self._allocate(slots, 1, layout.slot)
        self._on_host = list(map(HostPages, self.page_pools))

        fields = [iter(self._fields(pool, record)) for pool, record in zip(self.page_pools, layout.pages, strict=True)]
        self._pages = []
        for spec in layout.specs.paged:
            group = groups.index(spec.mask_spec)
            data = next(fields[group]).view(spec.dtype)
            self._pages.append(spec.pages(data, page_size, self.batch, group))
        self._states = [
            States(data.view(torch.float32), self.batch) for data in self._fields(self.slot_pool, layout.slot)
        ]

    def pages(self, call: int, spec: PagedSpec) -> Pages:
        return self._pages[call]

    def states(self, call: int, spec: StateSpec) -> States:
        return self._states[call]

    def follow(self, cache: CacheManager) -> None:
        """Takes the memory of all pages and slots that have been handed out, and moves what is spilled or restored."""
        for reservation, stride, count in zip(self._reservations, self._strides, cache.extents, strict=True):
            if isinstance(reservation, DeviceReservation):
                if reservation.claim(count * stride):  # others may have taken memory since the cache was planned
                    cache.evict_before_growing()
            elif reservation:  # on all threads at once, in runs that are enough to share out and little to waste
                fresh = reservation.claim(count * stride, min(2 * torch.get_num_threads(), 16))
                if fresh is not None:
                    self._backend.touch(fresh)
        for on_host, spill in zip(self._on_host, cache.spills, strict=False):
            if spill.moves:
                on_host.carry_out(spill.moves)

    def discard(self) -> None:
        for reservation in self._reservations:
            if isinstance(reservation, Reservation):
                reservation.discard()

    def _allocate(self, count: int, scratch: int, record: Record) -> Tensor:
        shape, size, device = (count + scratch, record.stride), (count + scratch) * record.stride, self._device
        reservation: Reservation | DeviceReservation | None = None
        if device.type == "cpu":
            reservation = Reservation(size)
        elif size > GROWS_FROM:
            reservation = reserve(size, scratch * record.stride, device)
        self._reservations.append(reservation)
        return reservation.bytes.view(shape) if reservation else torch.empty(shape, dtype=torch.uint8, device=device)

    @staticmethod
    def _fields(pool: Tensor, record: Record) -> list[Tensor]:
        return [pool[:, offset : offset + size] for offset, size in zip(record.offsets, record.sizes, strict=False)]


class ProbeStorage:
    """A small cache that learns its specs from the calls it gets. Each request owns a fixed run of pages."""

    PAGE_SIZE = 16

    def __init__(self, backend: Backend, requests: int, tokens: int) -> None:
        self.specs = CacheSpecs()
        self._backend, self._requests, self._pages_each = backend, requests, -(-tokens // self.PAGE_SIZE)
        self.batch = Batch(requests, self._pages_each, 1)  # each call has memory of its own, so one table serves all
        self._pages: list[Pages] = []
        self._states: list[States] = []

    def table(self, request: int) -> list[range]:
        return [range(request * self._pages_each, (request + 1) * self._pages_each)]

    def pages(self, call: int, spec: PagedSpec) -> Pages:
        if call == len(self._pages):
            elements = spec.page_elements(self.PAGE_SIZE, self._backend)
            data = self._stale(self._requests * self._pages_each, elements, spec.dtype)
            self._pages.append(spec.pages(data, self.PAGE_SIZE, self.batch, 0))
            self.specs.paged.append(spec)
        return self._pages[call]

    def states(self, call: int, spec: StateSpec) -> States:
        if call == len(self._states):
            data = self._stale(self._requests, self._backend.state_elements(spec.rows, spec.width), torch.float32)
            self._states.append(States(data, self.batch))
            self.specs.states.append(spec)
        return self._states[call]

    def _stale(self, count: int, elements: int, dtype: torch.dtype) -> Tensor:
        """NaN, so that a read of something unwritten shows."""
        return torch.full(
            (count, elements), torch.nan if dtype.is_floating_point else -1, dtype=dtype, device=self._backend.device
        )
