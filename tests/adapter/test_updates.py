"""New values in old tensors are repacked. The probe, the recordings and the cache's memory stay."""

import gc
import sys

import peft
import psutil
import pytest
import torch
from torch import nn

import regraft
from regraft.runtime.executor import Executor
from tests.conform import deviation
from tests.engine.harness import (
    GREEDY,
    assert_matches,
    assert_scores_match,
    either_mode,
    gap,
    ids,
    outcome,
    paged,
    scores_of,
)
from tests.gpu.harness import executor_of
from tests.zoo import HIDDEN, tiny_model

_WINDOWED = {"layer_types": ["sliding_attention", "full_attention"]}
TWO_LAYERS = {
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "qwen3_next": {"layer_types": ["linear_attention", "full_attention"]},
    "gpt_oss": _WINDOWED,
    "gemma3_text": _WINDOWED,
}


def small(model_type, **overrides):
    return tiny_model(model_type, **{"num_hidden_layers": 2} | TWO_LAYERS.get(model_type, {}) | overrides)


@torch.no_grad()
def train(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for parameter in (each for each in model.parameters() if each.requires_grad):
        noise = torch.randn(parameter.shape, generator=generator).to(parameter)
        parameter.data.add_(noise * (0.3 * parameter.float().square().mean().sqrt().item() or 0.1))


def with_lora(model, **config):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | config))


def forbid_rebuilds(monkeypatch):
    monkeypatch.setattr("regraft.engine.lifecycle.Lifecycle.build", lambda *args: pytest.fail("it was built again"))
    monkeypatch.setattr(Executor, "_record", lambda *args: pytest.fail("it was recorded again"))


def results(engine):
    return outcome(engine.generate([ids(3), ids(21)], max_new_tokens=3, ignore_eos=True, **GREEDY))


# Between them: biases, a table of positions, sinks, routers, experts, scans, latent attention and computed norms.
@pytest.mark.parametrize("model_type", ["gpt2", "gpt_oss", "jamba", "deepseek_v3", "gemma3_text", "qwen3_next"])
def test_an_update_of_all_weights(model_type, monkeypatch):
    engine = paged(model := small(model_type), page_size=4)
    stale, storage = assert_matches(engine, model)[1], executor_of(engine).storage
    forbid_rebuilds(monkeypatch)
    train(model)
    assert deviation(model, ids(29), stale) > 0.01
    assert assert_matches(engine, model, tolerance=1e-4)[1].cached_tokens == 0
    assert engine.report.replayed
    assert executor_of(engine).storage is storage


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.bfloat16, {}),
        (torch.float32, {"quantization": "int4", "calibration": [ids(300)]}),  # else a new engine writes a new text
        (torch.float32, {"quantization": "int8", "backend": "torch"}),
    ],
)
def test_an_update_gives_the_bits_of_a_new_engine(dtype, options):
    engine = paged(model := small("jamba").to(dtype), **options)
    before = results(engine)
    train(model)
    assert before != results(engine) == results(paged(model, **options))
    assert engine._loop.lifecycle.builds == 1


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("llama", {"use_dora": True, "modules_to_save": ["norm"]}),
        (
            "qwen3_moe",
            {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "experts.down_proj", "gate.weight"]},
        ),
        ("gpt_oss", {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}),
    ],
)
def test_a_lora_step_repacks_only_the_adapter(model_type, config, monkeypatch):
    engine = paged(model := with_lora(small(model_type), **config))
    stale, backend, packed = assert_matches(engine, model)[1], engine._loop.stepper.prepared.backend, []
    repack = backend.repack
    monkeypatch.setattr(
        backend, "repack", lambda weights: (packed.extend(x.numel() for _, x in weights), repack(weights))
    )
    forbid_rebuilds(monkeypatch)
    train(model)
    assert deviation(model, ids(29), stale) > 0.01
    assert_matches(engine, model, tolerance=1e-4)
    assert engine.report.replayed
    assert 0 < sum(packed) <= 2 * model.get_nb_trainable_parameters()[0]  # for experts, in two layouts


def test_lora_on_experts_in_bfloat16_passes_the_self_check():
    config = {"target_modules": [], "target_parameters": ["experts.down_proj"], "init_lora_weights": False}
    model = with_lora(small("qwen3_moe"), lora_alpha=64, **config).bfloat16()
    scores = torch.tensor(paged(model).score(ids(40)).logprobs)
    adapted = scores_of(model, ids(40))
    with model.disable_adapter():
        assert (scores - adapted).abs().median() < (scores - scores_of(model, ids(40))).abs().median() / 3


def test_tensors_that_are_given_new_memory(monkeypatch):
    engine = paged(model := small("jamba"))
    forbid_rebuilds(monkeypatch)
    for parameter in model.parameters():
        old, parameter.data = parameter.data, parameter.data * 1.1
        old.fill_(7)
    assert_matches(engine, model)


@pytest.mark.never_paged
def test_an_update_in_fallback_mode(monkeypatch):
    engine = either_mode(model := tiny_model("bloom"))
    assert_matches(engine, model)
    forbid_rebuilds(monkeypatch)
    train(model)
    assert_matches(engine, model)


def test_a_self_check_on_nan_is_made_again():
    model = small("llama")
    (weight := model.model.norm.weight).data.fill_(torch.nan)
    engine = either_mode(model)
    weight.data.fill_(1)
    assert_matches(engine, model)
    assert engine.report.replayed
    assert engine._loop.lifecycle.builds == 2


class Scaled(nn.Module):
    def __init__(self, inner, how):
        super().__init__()
        self.inner, self.how, self.gain = inner, how, nn.Parameter(torch.linspace(0.5, 1.5, HIDDEN))

    def forward(self, x):
        return self.how(self, self.inner(x))


def written_in_place(self, y):
    gain = self.gain.clone()
    gain += 1
    return y * gain


def put_aside(self, y):
    if "twice" not in vars(self):
        self.twice = 2 * self.gain
    return y * self.twice


USES = {
    "as a number": lambda self, y: y * self.gain[0].item(),
    "as a mask": lambda self, y: y * self.gain[self.gain > 1].mean(),
    "written in place": written_in_place,
    "repeated for each token": lambda self, y: y * self.gain.repeat(y.shape[1], 1),
    "as a matrix": lambda self, y: y @ self.gain.diag(),
}


@pytest.mark.parametrize("use", USES)
def test_whatever_the_models_code_does_with_a_weight(use):
    model = small("llama", num_hidden_layers=1)
    model.model.norm = Scaled(model.model.norm, USES[use])
    engine = paged(model)
    train(model)
    assert_matches(engine, model, tolerance=1e-4)
    assert engine.report.replayed
    assert engine._loop.lifecycle.builds == 1


def test_a_copy_that_the_models_code_puts_aside():
    model = small("llama", num_hidden_layers=1)
    model.model.norm = Scaled(model.model.norm, put_aside)
    engine = paged(model)
    train(model)
    assert_matches(engine, model, tolerance=1e-4)


@pytest.mark.parametrize("gain", [0, 1e-6, -1])
def test_code_that_the_old_weights_hid_from_the_self_check(gain):
    model = small("llama", num_hidden_layers=1)
    layer = model.model.layers[0]
    layer.mlp = Scaled(layer.mlp, lambda self, y: y + self.gain.relu() * torch.arange(y.shape[1])[:, None])
    layer.mlp.gain.data.fill_(gain)
    engine = either_mode(model)
    layer.mlp.gain.data.fill_(0.5)
    with pytest.warns(UserWarning, match="in fallback mode"):
        assert_scores_match(engine, model, ids(20))


@pytest.mark.parametrize("trouble", ["an interrupt", "a write that is undone"])
def test_trouble_during_an_update(trouble, monkeypatch):
    engine = paged(model := small("llama"))
    backend, weight = engine._loop.stepper.prepared.backend, model.lm_head.weight.data
    repack = backend.repack

    def disturbed(weights):
        if trouble == "an interrupt":
            raise KeyboardInterrupt
        weight.neg_() if weights else None
        repack(weights)

    train(model)
    with monkeypatch.context() as patches:
        patches.setattr(backend, "repack", disturbed)
        try:
            engine.generate([5], max_new_tokens=1)
            weight.neg_()
        except KeyboardInterrupt:
            pass
    assert_matches(engine, model)


def test_a_draft_model_and_a_stream_go_on(monkeypatch):
    engine = paged(model := small("llama"), speculation=regraft.Draft(small("llama", num_hidden_layers=1)))
    stream = engine.stream(ids(5), max_new_tokens=12, temperature=0, ignore_eos=True, logprobs=True)
    next(stream)
    forbid_rebuilds(monkeypatch)
    train(model)
    engine.generate([5], max_new_tokens=1)
    completion = list(stream)[-1].completion
    assert gap(completion.logprobs[-3:], scores_of(model, ids(5) + completion.token_ids)[-3:]) < 1e-4
    assert engine.stats.proposed_tokens > 0


def test_200_updates_leave_memory_flat():
    engine = paged(model := small("jamba"))

    def after(updates):
        for _ in range(updates):
            torch._foreach_mul_([each.data for each in model.parameters()], 1.0001)
            engine.generate(ids(5), max_new_tokens=1)
        gc.collect()
        return psutil.Process().memory_info().rss, sys.getallocatedblocks()

    (resident, objects), (later_resident, later_objects) = after(10), after(200)
    assert engine._loop.stepper.prepared.watch.updates == 210
    assert later_objects - objects < 1000  # Python's own caches fill for a while
    assert later_resident - resident < 10 * sum(each.nbytes for each in model.parameters())
