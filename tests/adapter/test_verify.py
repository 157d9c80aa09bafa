"""Faults planted in the engine, each of which the self-check must catch."""

import dataclasses

import pytest
import torch

import regraft
from regraft.adapter import attention, mixers
from regraft.attention_backends import paged as paged_backend
from regraft.kernels import choose_backend
from regraft.kernels.batch import Batch
from regraft.kernels.operations import MaskSpec, PagedAttention, Scoring
from tests.engine.harness import assert_matches, either_mode, paged, shared_model
from tests.zoo import tiny_model


def drop_soft_cap(patch):
    patch.setattr(attention, "Scoring", lambda scale, cap, sinks: Scoring(scale, 0.0, sinks))


def drop_sinks(patch):
    patch.setattr(attention, "Scoring", lambda scale, cap, sinks: Scoring(scale, cap, None))


def use_default_scale(patch):
    patch.setattr(attention, "Scoring", lambda scale, cap, sinks: Scoring(16**-0.5, cap, sinks))


def change_reach(change):
    def plant(patch):
        def faulty(pages, scoring, mask_spec, *rest):
            return PagedAttention(pages, scoring, change(mask_spec), *rest)

        patch.setattr(paged_backend, "PagedAttention", faulty)

    return plant


def change_batch(change):
    def plant(patch):
        fill = Batch.fill
        patch.setattr(Batch, "fill", lambda self, segments, pages: fill(self, *change(segments, pages)))

    return plant


def drop_skip_connection(patch):
    patch.setitem(mixers.FUNCTIONS, "mamba_scan_forward", without_skip)


def without_skip(mixer, x, time_step, write, read, gate, *args, **kwargs):
    rate, bias = -mixer.A_log.float().exp(), mixer.dt_proj.bias
    return mixers._selective_scan(x, time_step, rate, write.mT, read.mT, 0 * mixer.D, gate, bias)


def in_first_slot(segments, pages):
    return [each._replace(source_slot=min(each.source_slot, 0), target_slot=0) for each in segments], pages


def with_no_past(segments, pages):
    return [each._replace(source_slot=-1) for each in segments], pages


FAULTS = {
    # The cap and the window have real sizes, at which they change nothing in a short text.
    "a dropped soft cap": ("gemma2", {"attn_logit_softcapping": 50.0}, drop_soft_cap, "paged attention"),
    "a dropped window": (
        "mistral",
        {"sliding_window": 4096},
        change_reach(lambda mask_spec: MaskSpec()),
        "paged attention",
    ),
    "a window one too long": (
        "mistral",
        {"sliding_window": 300},
        change_reach(lambda mask_spec: dataclasses.replace(mask_spec, window=mask_spec.window + 1)),
        "paged attention",
    ),
    "dropped sinks": ("gpt_oss", {}, drop_sinks, "paged attention"),
    "a dropped scale": ("gemma2", {}, use_default_scale, "paged attention"),
    "a wrong scan": ("mamba", {}, drop_skip_connection, "mamba_scan_forward"),
    "leaking state": ("mamba", {}, change_batch(in_first_slot), "leak"),
    "lost state": ("mamba", {}, change_batch(with_no_past), "packed output"),
    "leaking pages": ("llama", {}, change_batch(lambda segments, pages: (segments, [pages[0]] * len(pages))), "leak"),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault, dtype, monkeypatch):
    model_type, overrides, plant, message = FAULTS[fault]
    model = tiny_model(model_type, **overrides).to(dtype)
    assert paged(model, backend="torch").report.error < 1e-3
    plant(monkeypatch)
    with pytest.raises(regraft.UnsupportedModelError, match=message):
        paged(model)


def test_a_model_that_fails_the_check_is_still_right(monkeypatch):
    drop_soft_cap(monkeypatch)
    engine = either_mode(model := shared_model("gemma2"))
    assert engine.report.mode == "fallback"
    assert_matches(engine, model)


def test_a_faulty_product_leaves_the_module_as_it_is(monkeypatch):
    backend = type(choose_backend("auto", torch.device("cpu")))
    pack = backend.pack
    monkeypatch.setattr(backend, "pack", lambda self, matrices: pack(self, 1.01 * matrices))
    engine = either_mode(model := shared_model("mixtral"))
    assert all("differs" in engine.report.left[name] for name in ("Linear", "MixtralExperts"))
    assert_matches(engine, model)
