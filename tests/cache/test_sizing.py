from types import SimpleNamespace

import pytest
import torch

from regraft.cache import sizing
from regraft.cache.specs import CacheSpecs, PagedSpec, StateSpec
from regraft.cache.storage import Layout
from regraft.kernels.operations import Reach
from regraft.kernels.reference import ReferenceBackend

CPU, GIB = torch.device("cpu"), 1 << 30
ATTENTION, STATE = [PagedSpec(8, 64, 64, torch.bfloat16, Reach())] * 24, [StateSpec(1024, 256)] * 12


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
    ],
)
def test_headroom_under_control_groups_v2(tmp_path, files, expected):
    assert headroom(tmp_path, "0::/a/b", files) == expected


def test_headroom_under_control_groups_v1(tmp_path):
    files = {"limit_in_bytes": 1000, "usage_in_bytes": 600, "stat": "total_inactive_file 50"}
    files = {f"memory/job/memory.{name}": text for name, text in files.items()}
    assert headroom(tmp_path, "5:cpu,cpuacct:/other\n4:memory:/job", files) == 450


def test_no_control_groups(tmp_path):
    assert sizing.container_headroom(tmp_path) is None


@pytest.mark.parametrize(("container", "expected"), [(None, 100), (0, 0), (40, 40), (400, 100)])
def test_free_memory_is_the_lesser_of_machine_and_container(monkeypatch, container, expected):
    monkeypatch.setattr(sizing.psutil, "virtual_memory", lambda: SimpleNamespace(available=100))
    monkeypatch.setattr(sizing, "container_headroom", lambda: container)
    assert sizing.free_memory(CPU) == expected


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
