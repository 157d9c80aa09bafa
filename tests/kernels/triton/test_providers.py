"""With a GPU these call the installed packages, and without one their stand-ins."""

import dataclasses
import sys
import types

import pytest
import torch

from regraft.kernels import operations as ops
from tests.kernels.triton import stand_ins, test_recurrent
from tests.kernels.triton.harness import DEVICE, REFERENCE, assert_near, own_kernels
from tests.kernels.triton.test_attention import Case, plain_inputs

providers = pytest.importorskip("regraft.kernels.triton.providers")

FLASH = Case(2, 1, page_size=256, dtype=torch.float16, spans=((0, 1), (250, 9), (300, 1)))


def installed(name):
    return providers.load(name) or pytest.skip(f"{name} is not installed")


@pytest.fixture(scope="module")
def flash():
    return installed("flash-attn") if DEVICE.type == "cuda" else providers.FlashAttention(stand_ins.flash_attn())


@pytest.fixture(scope="module")
def mamba():
    return installed("mamba-ssm") if DEVICE.type == "cuda" else providers.MambaSsm(*stand_ins.mamba_ssm())


def backend_with(**given):
    backend = own_kernels()
    vars(backend).update(given)
    return backend


@pytest.mark.parametrize(
    ("changes", "provider"),
    [
        ({}, "flash-attn"),
        ({"spans": ((0, 1), (300, 1)), "softcap": 1.5, "dtype": torch.bfloat16}, "flash-attn"),
        ({"mask_spec": ops.MaskSpec(window=70), "query_heads": 6, "heads": 2}, "flash-attn"),
        ({"mask_spec": ops.MaskSpec(window=1), "spans": ((3, 1),)}, "flash-attn"),
        ({"mask_spec": ops.MaskSpec(window=5, causal=False), "spans": ((0, 20), (0, 2))}, "flash-attn"),
        ({"page_size": 128}, "Triton"),
        ({"dtype": torch.float32}, "Triton"),
        ({"sinks": True}, "Triton"),
        ({"scale": -0.3}, "Triton"),
        ({"mask_spec": ops.MaskSpec(chunk=24)}, "Triton"),
        ({"value_dim": 24}, "Triton"),
        ({"key_dim": 12, "value_dim": 12}, "Triton"),
        ({"key_dim": 264, "value_dim": 264}, "Triton"),
    ],
    ids=str,
)
def test_flash_attn_serves_the_pages_that_it_can(flash, changes, provider):
    case = dataclasses.replace(FLASH, **changes, **({"spans": ((3, 2),)} if provider == "Triton" else {}))
    backend = backend_with(flash=flash)
    assert_near(case.run(backend)[0], case.run(REFERENCE)[0])
    assert f"paged attention: {provider}" in backend.description


@pytest.mark.parametrize(("tokens", "causal", "served"), [(30, True, True), (1, False, True), (7, True, False)])
def test_flash_attn_serves_the_switch(flash, tokens, causal, served):
    backend = backend_with(flash=flash)
    arguments = *plain_inputs(2, 4, 2, tokens, 30, 16, 16, torch.float16), None, ops.Scoring(0.2, 1.5), causal
    assert_near(backend.plain_attention(*arguments), REFERENCE.plain_attention(*arguments), 4e-3)
    assert ("flash-attn" in backend.description) == served


@pytest.mark.parametrize(
    ("case", "dtype", "served"),
    [
        (test_recurrent.selective_scan(37, 5), torch.float32, True),
        (test_recurrent.matrix_scan(4, 2, 16, 32), torch.float16, True),
        (test_recurrent.matrix_scan(1, 1, 16, 16, edit=test_recurrent.forget_at_times), torch.float16, True),
        (test_recurrent.matrix_scan(1, 1, 7, 9), torch.float32, False),
        (test_recurrent.matrix_scan(1, 1, 7, 9, delta=True), torch.float16, False),
    ],
)
def test_mamba_ssm_scans_long_prompts_from_their_states(mamba, case, dtype, served):
    backend, requests = backend_with(mamba=mamba), [(1, 1, 4), (256, 0, 0), (3, 1, 3), (300, -1, 2)]
    test_recurrent.check(backend, case, requests, dtype, tolerance=None if dtype == torch.float32 else 4e-3)
    assert ("mamba-ssm" in backend.description) == served


def test_a_provider_that_is_absent_is_silent_and_one_that_is_broken_warns(monkeypatch, tmp_path, recwarn):
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    assert providers.load("flash-attn") is None
    assert not recwarn
    monkeypatch.setitem(sys.modules, "flash_attn", types.SimpleNamespace(__version__="2.3.0"))
    with pytest.warns(UserWarning, match=r"not using flash-attn.*2\.3\.0"):
        assert providers.load("flash-attn") is None
    monkeypatch.delitem(sys.modules, "flash_attn")
    (tmp_path / "flash_attn.py").write_text("import an_extension_for_another_torch")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.warns(UserWarning, match="an_extension_for_another_torch"):
        assert providers.load("flash-attn") is None


def test_the_setting_chooses_providers(monkeypatch):
    for setting, names in {"none": set(), "mamba-ssm": {"mamba-ssm"}}.items():
        monkeypatch.setenv(providers.SETTING, setting)
        assert providers.allowed() == names
    monkeypatch.setenv(providers.SETTING, "flash")
    with pytest.raises(ValueError, match=r"REGRAFT_PROVIDERS is 'flash'.*flash-attn"):
        providers.allowed()
