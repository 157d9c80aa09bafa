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
long_prompts = pytest.importorskip("regraft.kernels.triton.long_prompts")

FLASH = Case(2, 1, dtype=torch.float16, spans=((0, 1), (50, 29), (30, 2)))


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


def with_long_prompts(monkeypatch, provider, wins=True):
    monkeypatch.setattr(long_prompts.LongPrompts, "SHORTEST", 20)
    monkeypatch.setattr(long_prompts, "LEAST_GAIN", 1e-9 if wins else 1e9)
    return backend_with(long_prompts=long_prompts.LongPrompts([provider]))


@pytest.mark.parametrize(
    ("changes", "is_served"),
    [
        ({}, True),
        ({"softcap": 1.5, "dtype": torch.bfloat16, "page_size": 5}, True),
        ({"mask_spec": ops.MaskSpec(window=17), "query_heads": 6, "heads": 2}, True),
        ({"mask_spec": ops.MaskSpec(window=5, causal=False), "spans": ((0, 20), (0, 2))}, True),
        ({"spans": ((0, 19), (0, 19))}, False),
        ({"dtype": torch.float32}, False),
        ({"sinks": True}, False),
        ({"scale": -0.3}, False),
        ({"mask_spec": ops.MaskSpec(chunk=24)}, False),
        ({"value_dim": 24}, False),
        ({"key_dim": 12, "value_dim": 12}, False),
        ({"key_dim": 264, "value_dim": 264}, False),
    ],
    ids=str,
)
def test_flash_attn_serves_the_long_prompts_that_it_can(flash, changes, is_served, monkeypatch):
    case, backend = dataclasses.replace(FLASH, **changes), with_long_prompts(monkeypatch, flash)
    assert_near(case.run(backend)[0], case.run(REFERENCE)[0])
    assert ("flash-attn for long prompts" in backend.description) == is_served


def test_a_provider_that_is_slower_is_not_used(flash, monkeypatch):
    FLASH.run(backend := with_long_prompts(monkeypatch, flash, wins=False))
    assert "flash-attn" not in backend.description


def test_a_provider_that_is_wrong_gives_way_with_one_warning(monkeypatch):
    library = types.SimpleNamespace(flash_attn_func=lambda queries, *_, **__: queries)
    backend = with_long_prompts(monkeypatch, providers.FlashAttention(library))
    with pytest.warns(UserWarning, match="not using flash-attn for long prompts") as caught:
        outputs = [FLASH.run(backend)[0] for _ in range(2)]
    assert [each.category for each in caught].count(UserWarning) == 1
    assert_near(outputs[0], FLASH.run(REFERENCE)[0])


@pytest.mark.skipif(DEVICE.type == "cpu", reason="needs a GPU")
@pytest.mark.parametrize("position", [0, 7])
def test_cudnn_serves_a_prompt_with_nothing_cached(position, monkeypatch):
    case = Case(4, 2, 64, 64, scale=0.125, dtype=torch.bfloat16, spans=((9, 1), (position, 300)))
    backend = with_long_prompts(monkeypatch, long_prompts.CuDnn())
    assert_near(case.run(backend)[0], case.run(REFERENCE)[0])
    assert ("cuDNN" in backend.description) == (position == 0)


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
