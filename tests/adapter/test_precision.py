"""With TF32 on, the self-check still runs in float32, and PyTorch's settings end as they were."""

import pytest
import torch
from torch import Tensor, backends
from torch.overrides import TorchFunctionMode

import regraft
from regraft.adapter.check.precision import true_float32
from tests.engine.harness import assert_matches
from tests.zoo import tiny_model

SETTINGS = backends, backends.cudnn, backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul
SWITCHES = {
    "set_float32_matmul_precision": lambda: torch.set_float32_matmul_precision("medium"),
    "allow_tf32": lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
    "fp32_precision": lambda: setattr(backends, "fp32_precision", "tf32"),
}


def settings():
    return [each.fp32_precision for each in SETTINGS]


@pytest.fixture(autouse=True)
def _default_settings():
    before = settings()
    yield
    torch.set_float32_matmul_precision("highest")
    backends.fp32_precision = backends.cuda.matmul.fp32_precision = backends.mkldnn.matmul.fp32_precision = "none"
    assert settings() == before


class Obeying(TorchFunctionMode):
    """Rounds as a GPU does while TF32 is on. Most CPUs ignore the setting."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.matmul, Tensor.matmul) and backends.cuda.matmul.fp32_precision == "tf32":
            args = [each.bfloat16().to(each.dtype) for each in args]
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("switch", SWITCHES)
def test_the_self_check_passes(switch):
    model = tiny_model("llama")
    SWITCHES[switch]()
    before = settings()
    with Obeying():
        engine = regraft.patch(model, strict=True)
        model.generate(torch.tensor([[5, 6]]), max_new_tokens=3)
    assert (engine.stats.generated_tokens, engine.report.replayed, settings()) == (3, True, before)
    with true_float32():
        assert_matches(engine, model)
        assert switch == "fp32_precision" or (backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32) == (
            False,
            True,
        )
    assert switch == "fp32_precision" or backends.cuda.matmul.allow_tf32


def test_settings_still_follow_their_parent_after_checks_that_overlap():
    before, first, second = settings(), true_float32(), true_float32()
    backends.fp32_precision = "tf32"
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    # In torch 2.11, convolutions have a setting of their own.
    assert {each.fp32_precision for each in SETTINGS if each is not backends.cudnn.conv} == {"ieee"}
    second.__exit__(None, None, None)
    assert set(settings()) == {"tf32"}
    backends.fp32_precision = "none"
    assert settings() == before
