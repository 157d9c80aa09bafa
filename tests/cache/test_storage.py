import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

from regraft.cache.specs import CacheSpecs, PagedSpec, StateSpec
from regraft.cache.step import Step
from regraft.cache.storage import Layout, ProbeStorage, Storage
from regraft.kernels.cpu import CpuBackend, levels
from regraft.kernels.memory import HUGE_PAGE, Reservation
from regraft.kernels.operations import MaskSpec
from regraft.kernels.reference import ReferenceBackend

BACKEND = ReferenceBackend(torch.device("cpu"))
SPECS = CacheSpecs(
    [
        PagedSpec(2, 16, 16, torch.bfloat16, MaskSpec()),
        PagedSpec(1, 5, 3, torch.float32, MaskSpec(window=8)),
        PagedSpec(3, 24, 8, torch.float32, MaskSpec()),
    ],
    [StateSpec(3, 10), StateSpec(16, 7)],
)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="other systems keep discarded pages until they need them")


def storage(specs=SPECS, pages=6, slots=3, backend=BACKEND):
    return Storage(Layout(specs, 4, backend), pages, slots, max_segments=2, max_length=64)


def resident_megabytes():
    return psutil.Process().memory_info().rss >> 20


def step(memory):
    return Step(BACKEND, memory, *torch.zeros(3, 1, dtype=torch.int64))


def fields(memory):
    running = step(memory)
    pages = [running.next_pages(spec).data for spec in SPECS.paged]
    return pages + [running.next_states(spec.rows, spec.width).data for spec in SPECS.states]


def test_calls_with_one_reach_share_a_group():
    running = step(storage())
    assert [running.next_pages(spec).group for spec in SPECS.paged] == [0, 1, 0]


def test_every_call_has_memory_of_its_own_with_scratch_room():
    memory = storage()
    tensors = fields(memory)
    assert (memory.scratch_pages, memory.scratch_slot) == ([6, 7], 3)
    assert [len(data) for data in tensors] == [8, 8, 8, 4, 4]
    assert [data.dtype for data in tensors] == [torch.bfloat16] + [torch.float32] * 4
    marks = [10 * call + torch.arange(len(data))[:, None].to(data.dtype) for call, data in enumerate(tensors)]
    for data, mark in zip(tensors, marks, strict=True):
        data.copy_(mark)
    assert all((data == mark).all() for data, mark in zip(tensors, marks, strict=True))
    assert all(data[1].data_ptr() % 64 == 0 for data in tensors)


@on_linux
def test_memory_is_taken_when_written_and_given_back_when_discarded():
    spec, before = PagedSpec(8, 128, 128, torch.float32, MaskSpec()), resident_megabytes()
    memory = storage(CacheSpecs([spec]), pages=1 << 15, slots=0)  # a gigabyte
    data = memory.pages(0, spec).data
    data[:4096] = 1
    written = resident_megabytes()
    assert 100 < written - before < 200
    memory.discard()
    assert written - resident_megabytes() > 100


@on_linux
@pytest.mark.parametrize("level", levels.available())
def test_preparing_takes_the_memory_in_use_and_keeps_what_it_holds(level):
    spec = PagedSpec(2, 128, 128, torch.float32, MaskSpec())
    memory = storage(CacheSpecs([spec]), pages=1 << 15, slots=0, backend=CpuBackend(level))  # a gigabyte
    data = memory.pages(0, spec).data
    for _ in range(2):
        data[:8] = 1 / 3  # a fork copies its page before the step
        before = resident_megabytes()
        memory.follow(SimpleNamespace(extents=[4096, 0], spills=[]))
        assert 100 < resident_megabytes() - before < 200
        assert (data[:8] == 1 / 3).all()
        memory.discard()


def test_claims_cover_a_reservation_once():
    reservation = Reservation(5 * HUGE_PAGE + 7)
    claims = [reservation.claim(size, 2) for size in (0, 1, 2 * HUGE_PAGE, 4 * HUGE_PAGE + 1, 5 * HUGE_PAGE + 7)]
    assert [claim is None for claim in claims] == [True, False, True, False, True]
    first, rest = claims[1], claims[3]
    assert (first.storage_offset() - reservation.bytes.storage_offset(), len(first)) == (0, 2 * HUGE_PAGE)
    assert (rest.data_ptr() - first.data_ptr(), len(rest)) == (2 * HUGE_PAGE, 3 * HUGE_PAGE + 7)


def test_a_probe_learns_the_specs_and_keeps_its_memory():
    probe = ProbeStorage(BACKEND, requests=2, tokens=20)
    first, second = fields(probe), fields(probe)
    assert probe.specs == SPECS
    assert all(a is b and a.isnan().all() for a, b in zip(first, second, strict=True))
    assert [list(probe.table(request)[0]) for request in range(2)] == [[0, 1], [2, 3]]


def test_steps_nest_and_end_on_an_error():
    outer, inner = step(None), step(None)

    def fail():
        with inner.running():
            assert Step.current() is inner
            raise KeyboardInterrupt

    with outer.running():
        with pytest.raises(KeyboardInterrupt):
            fail()
        assert Step.current() is outer
    with pytest.raises(LookupError):
        Step.current()
