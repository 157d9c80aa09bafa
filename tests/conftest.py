import os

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


@pytest.fixture(autouse=True)
def _offline_unless_marked(request, monkeypatch):
    """Some of transformers' models look for kernels on the Hub as they are imported."""
    if not request.node.get_closest_marker("checkpoint"):
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
