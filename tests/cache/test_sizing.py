import contextlib
import gc
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

import regraft
from regraft.cache import sizing
from regraft.cache.specs import CacheSpecs, PagedSpec, StateSpec
from regraft.cache.storage import Layout
from regraft.kernels.memory import Reservation
from regraft.kernels.operations import MaskSpec
from regraft.kernels.reference import ReferenceBackend
from tests.zoo import tiny_model

CPU, GIB = torch.device("cpu"), 1 << 30
ATTENTION, STATE = [PagedSpec(8, 64, 64, torch.bfloat16, MaskSpec())] * 24, [StateSpec(1024, 256)] * 12


def headroom(root, membership, files):
    for name, text in ({"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{n}": t for n, t in files.items()}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return sizing.container_headroom(root)


def group(folder, limit, usage, reclaimable=0):
    files = {"memory.max": limit, "memory.current": usage, "memory.stat": f"anon 1\ninactive_file {reclaimable}"}
    return {f"{folder}/{name}": text for name, text in files.items()}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        pytest.param(group("a/b", 1000, 600, reclaimable=200), 600, id="the file cache is free"),
        pytest.param(group("a/b", 1000, 100) | group("a", 500, 300), 200, id="a tighter ancestor"),
        pytest.param(group("a/b", "max", 100) | group("a", 500, 300), 200, id="a limit only on an ancestor"),
        pytest.param(group(".", 500, 100), 400, id="the container sees its group as the root"),
        pytest.param(group("a/b", 500, 600), 0, id="over the limit"),
        pytest.param(group("a/b", "max", 100), None, id="no limit"),
        pytest.param(group("a/b", 1000, 100) | {"a/b/memory.high": 400}, 300, id="memory.high is lower"),
        pytest.param(group("a/b", 1000, 100) | {"a/b/memory.high": "max"}, 900, id="memory.high is not set"),
        pytest.param(group("a", "max", 100) | {"a/memory.high": 400}, 300, id="memory.high alone, on an ancestor"),
        pytest.param(
            group("a/b", 1000, 990) | {"a/b/memory.stat": "file 800\nshmem 100\nactive_file 650\ninactive_file 50"},
            710,
            id="a file that was read twice is free, and shared memory is not",
        ),
    ],
)
def test_headroom_under_control_groups_v2(tmp_path, files, expected):
    assert headroom(tmp_path, "0::/a/b", files) == expected


def test_headroom_under_control_groups_v1(tmp_path):
    files = {"limit_in_bytes": 1000, "usage_in_bytes": 600, "stat": "total_inactive_file 50\ntotal_active_file 100"}
    files = {f"memory/job/memory.{name}": text for name, text in files.items()}
    assert headroom(tmp_path, "5:cpu,cpuacct:/other\n4:memory:/job", files) == 550


def test_no_control_groups(tmp_path):
    assert sizing.container_headroom(tmp_path) is None


@pytest.mark.parametrize(("container", "expected"), [(None, 100), (0, 0), (40, 40), (400, 100)])
def test_free_memory_is_the_lesser_of_machine_and_container(monkeypatch, container, expected):
    monkeypatch.setattr(sizing.psutil, "virtual_memory", lambda: SimpleNamespace(available=100))
    monkeypatch.setattr(sizing, "container_headroom", lambda: container)
    assert sizing.free_memory(CPU) == expected


@contextlib.contextmanager
def ulimit(name, field, room):
    """Leaves this process so many bytes to map."""
    resource = pytest.importorskip("resource")
    kind = getattr(resource, name)
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (getattr(psutil.Process().memory_info(), field) + room, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux holds a mapping to these limits")
@pytest.mark.parametrize(("name", "field"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_an_engine_runs_under_ulimit(name, field):
    model, options = tiny_model("llama", max_position_embeddings=1 << 20), {"max_new_tokens": 4, "temperature": 0}
    with regraft.wrap(model) as engine:
        expected = engine.generate([5, 6, 7], **options).token_ids
    gc.collect()
    with ulimit(name, field, GIB):
        with regraft.wrap(model) as engine:
            assert engine.generate([5, 6, 7], **options).token_ids == expected
        with pytest.raises(MemoryError, match=r"Cannot reserve 1,048,576 MiB.*ulimit -v"):
            Reservation(1 << 40)


def layout(paged=(), states=()):
    return Layout(CacheSpecs(list(paged), list(states)), 16, ReferenceBackend(CPU))


@pytest.fixture
def plan(monkeypatch):
    def plan(layout, free=GIB, cache_tokens=None, max_requests=None):
        monkeypatch.setattr(sizing, "free_memory", lambda device: free)
        return sizing.plan_capacity(layout, cache_tokens, max_requests, default_requests=64, max_length=4096)

    return plan


@pytest.mark.parametrize("specs", [(ATTENTION, []), ([], STATE), (ATTENTION, STATE)])
def test_the_default_takes_a_good_share_of_free_memory(plan, specs):
    sizes = layout(*specs)
    capacity, requests = plan(sizes)
    assert 0.5 * GIB < capacity.pages * sizes.page_bytes + capacity.slots * sizes.slot.stride < 0.8 * GIB
    assert capacity.slots >= 2 * requests if specs[1] else (capacity.slots, requests) == (0, 64)


def test_no_more_is_reserved_than_requests_and_prefixes_can_use(plan):
    capacity, _ = plan(layout(ATTENTION), free=1000 * GIB)
    assert capacity.pages * 16 == 64 * 4096 + sizing.IDLE_TOKENS


def test_one_request_can_run_however_little_is_free(plan):
    capacity, requests = plan(layout(ATTENTION, STATE), free=16 << 20)
    assert (requests, capacity.slots) == (1, 2)
    assert capacity.pages >= 1


def test_explicit_sizes_are_kept(plan):
    capacity, requests = plan(layout(ATTENTION, STATE), cache_tokens=33, max_requests=3)
    assert (capacity.pages, requests) == (3, 3)


@pytest.mark.parametrize("option", ["cache_tokens", "max_requests"])
def test_an_explicit_size_that_cannot_fit_is_named(plan, option):
    with pytest.raises(ValueError, match=f"{option}=1000000 needs .* 1.0 GiB is free"):
        plan(layout(ATTENTION, STATE), **{option: 10**6})
