import sys

import pytest
import torch

from regraft import kernels
from regraft.kernels import choose_backend

triton = pytest.importorskip("triton")

GPU = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def _an_ampere_gpu(monkeypatch):
    choose_backend("triton", torch.device("cpu" if triton.knobs.runtime.interpret else "cuda"))  # defines the kernels
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "this GPU")
    kernels._warn_without_triton.cache_clear()


def test_auto_takes_triton_on_a_gpu_only():
    assert choose_backend("auto", GPU).name == "triton"
    assert choose_backend("torch", GPU).name == "torch"
    with pytest.raises(RuntimeError, match=r"on cpu.*TRITON_INTERPRET=1"):
        choose_backend("triton", torch.device("cpu"))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda patch: patch.setitem(sys.modules, "triton", None), "pip install triton"),
        (lambda patch: patch.setattr(triton, "__version__", "3.5.1"), r"3\.6 or later"),
        (lambda patch: patch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5)), "Ampere.*this GPU"),
    ],
)
def test_auto_warns_and_an_explicit_choice_raises(monkeypatch, spoil, cause):
    spoil(monkeypatch)
    with pytest.warns(UserWarning, match=cause):
        assert choose_backend("auto", GPU).name == "torch"
    with pytest.raises(RuntimeError, match=cause):
        choose_backend("triton", GPU)
