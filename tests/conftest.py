import collections
import gc
import os
from importlib import metadata
from pathlib import Path

import huggingface_hub.constants
import hypothesis
import pytest
import torch

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None)
hypothesis.settings.load_profile("seeded")

# Triton reads this as it is first imported, which torch may do at any time.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

# Threads spin while they wait, so workers that each took every core would slow one another down many times.
if workers := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)):
    torch.set_num_threads(max(torch.get_num_threads() // workers, 1))

ONE_EMULATED_IN = 13
GPU_TESTS = [Path(__file__).resolve().parent / name for name in ("gpu", "kernels/triton")]


def pytest_configure(config):
    """Stops a run that lacks the native kernels, in which hundreds of tests would fail for that one cause."""
    chosen = [Path(each.partition("::")[0]).resolve() for each in config.args]
    if all(any(map(path.is_relative_to, GPU_TESTS)) for path in chosen) or _has_native_kernels():
        return
    raise pytest.UsageError(
        "The tests import regraft from this checkout, and it has no native kernels here. Run scripts/test, or "
        'install it with `pip install --editable ".[dev]"`. Either needs a C++ compiler and Python\'s headers.'
    )


def pytest_collection_modifyitems(config, items):
    """Emulation is slow, so each level takes a fixed sample of each test's cases, with the first among them."""
    seen, kept = collections.Counter(), []
    for item in items:
        if mark := item.get_closest_marker("emulated"):
            seen[key := (item.function, mark.args)] += 1
            if (seen[key] - 1) % (1 if os.environ.get("ALL_ARM_TESTS") else ONE_EMULATED_IN):
                continue
        kept.append(item)
    items[:] = kept


def pytest_collection_finish():
    """Spares every later run of the cycle collector the half a million objects that the imports have made."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or extension modules report their objects as leaked


def _has_native_kernels():
    try:
        from regraft.kernels.cpu import levels
    except metadata.PackageNotFoundError:
        return False
    return bool(levels.available())


@pytest.fixture(autouse=True)
def _offline_unless_marked(request, monkeypatch):
    """Some of transformers' models look for kernels on the Hub as they are imported."""
    if not request.node.get_closest_marker("checkpoint"):
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.fixture(autouse=True)
def _in_fallback_mode_if_marked(request, monkeypatch):
    if request.node.get_closest_marker("never_paged"):
        from regraft import UnsupportedModelError
        from regraft.adapter.prepared_model import PreparedModel

        def refuse(self, model):
            raise UnsupportedModelError("the test says so")

        monkeypatch.setattr(PreparedModel, "_paged", refuse)
