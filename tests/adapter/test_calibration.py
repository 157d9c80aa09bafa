import contextlib
import copy
import math

import pytest
import torch

import regraft
from regraft.adapter import prepared_model
from regraft.adapter.rewrite.quantizing import quantized_in
from tests.adapter.test_quantizing import dequantized, loaded
from tests.adapter.test_updates import forbid_rebuilds
from tests.engine.harness import all_logprobs, either_mode, ids
from tests.text.toy_tokenizers import byte_level
from tests.zoo import tiny_model

WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}


def with_correlated_inputs(model_type="llama", **sizes):
    """A trained model's activations lie near few directions, and random ones do not."""
    model, generator = tiny_model(model_type, **WIDE | sizes), torch.Generator().manual_seed(0)
    table = model.get_input_embeddings().weight.data
    table.copy_(table[:, :6] @ torch.randn(6, table.shape[1], generator=generator) + table / 8)
    return model


def divergence(model, engine, tokens):
    exact, own = all_logprobs(model, tokens), all_logprobs(dequantized(model, engine), tokens)
    return float((exact.exp() * (exact - own)).sum(1).mean())


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("model_type", ["llama", "granitemoe", "gpt2"])
def test_calibration_brings_the_model_nearer_and_the_report_says_how_near(model_type, backend, tmp_path, monkeypatch):
    model = with_correlated_inputs(model_type, **{"num_experts_per_tok": 8} if "moe" in model_type else {})
    engine = loaded(model, tmp_path, quantization="int4", backend=backend)
    told = loaded(model, tmp_path, quantization="int4", backend=backend, calibration=[ids(900, seed=1)])
    monkeypatch.setattr(prepared_model, "calibrate", lambda *_: None)
    plain = loaded(model, tmp_path, quantization="int4", backend=backend)
    measured = divergence(model, engine, ids(100))
    assert measured < 0.7 * divergence(model, plain, ids(100))
    assert 0.5 < told.report.divergence / divergence(model, told, ids(100)) < 2
    assert "divergence" in repr(engine.report)
    engine.refresh()
    assert engine.report.divergence > 0


def test_it_is_the_same_every_time_and_leaves_the_random_state_alone():
    model, state = with_correlated_inputs(), torch.get_rng_state()
    first, second = (regraft.wrap(model, quantization="int4").score(ids(20)).logprobs for _ in range(2))
    assert first == second
    assert torch.equal(state, torch.get_rng_state())


def test_a_weight_has_at_most_five_bits(tmp_path):
    engine = loaded(
        tiny_model("llama", **WIDE | {"num_hidden_layers": 6}), tmp_path, quantization="int4", backend="torch"
    )
    weights = list(filter(None, map(quantized_in, engine.model.model.layers.parameters())))
    bits = 8 * sum(part.nbytes for each in weights for part in each.parts.values())
    assert 4.85 < bits / sum(each.columns * each.depth for each in weights) <= 5


def test_the_callers_text_is_what_counts():
    tokenizer = byte_level()
    model, text = tiny_model("llama", **WIDE, vocab_size=max(len(tokenizer), 512)), "ab ba " * 200
    tokens = tokenizer(text)["input_ids"]
    engines = [regraft.wrap(model, tokenizer, quantization="int4", calibration=x) for x in (text, iter([tokens]), None)]
    exact, *scores = (torch.tensor(each.score(tokens[:50]).logprobs) for each in (regraft.wrap(model), *engines))
    assert torch.equal(scores[0], scores[1])
    assert (scores[0] - exact).norm() < 0.8 * (scores[2] - exact).norm()


def test_new_weights_are_calibrated_in_place(monkeypatch):
    model, options = with_correlated_inputs(), {"quantization": "int4", "calibration": [ids(300)]}
    engine = regraft.wrap(model, **options)
    model.model.layers[0].mlp.up_proj.weight.data.neg_()
    fresh = regraft.wrap(copy.deepcopy(model), **options)
    forbid_rebuilds(monkeypatch)
    assert engine.score(ids(20)).logprobs == fresh.score(ids(20)).logprobs
    assert engine.report.divergence == fresh.report.divergence


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"calibration": ["a text"], "quantization": "int8"}, ValueError, 'set quantization="int4"'),
        ({"calibration": ["a text"]}, ValueError, "no tokenizer"),
        ({"calibration": []}, ValueError, "has 0 tokens"),
        ({"calibration": [ids(9)]}, ValueError, "has 9 tokens, and needs 256"),
        ({"calibration": iter(lambda: [5] * 100, None)}, ValueError, "at most 32768 tokens"),
        ({"calibration": [{"text": "a"}]}, TypeError, "takes texts, or lists of token ids"),
        ({"calibration": 7}, TypeError, "takes texts"),
        ({"calibration": [[9999] * 300]}, regraft.RequestError, "has the token 9999"),
    ],
)
def test_what_cannot_be_used_is_refused(options, error, cause):
    with pytest.raises(error, match=cause):
        regraft.wrap(tiny_model("llama", num_hidden_layers=1), **{"quantization": "int4"} | options)


def test_a_model_that_cannot_write_text_is_rounded_plainly_with_a_warning(monkeypatch):
    monkeypatch.setattr(prepared_model, "sampled_rows", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="cannot be calibrated.*rounded to the nearest"):
        assert regraft.wrap(tiny_model("llama"), quantization="int4").report.divergence is None


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "deepseek_v3", "jamba"])
def test_a_cache_of_int8(model_type):
    model, tokens = tiny_model(model_type, **{"num_experts_per_tok": 8} if model_type == "jamba" else {}), ids(70)
    plain, *narrow = (
        regraft.wrap(model, strict=True, **each)
        for each in ({}, {"cache_dtype": "int8"}, {"cache_dtype": "int8", "backend": "torch"})
    )
    exact, native, reference = (torch.tensor(each.score(tokens).logprobs) for each in (plain, *narrow))
    assert narrow[0].report.replayed
    assert all(0 < (each - exact).abs().median() < 0.08 for each in (native, reference))
    sizes = [each._loop.stepper.executor.storage.page_pools[0].shape[1] for each in (plain, narrow[0])]
    assert sizes[1] < 0.3 * sizes[0]


@pytest.mark.parametrize(
    ("model_type", "cache_dtype", "cause"),
    [
        ("llama", "fp8", "is for a GPU"),
        ("llama", "int4", "must be 'int8' or 'fp8'"),
        ("mamba", "int8", "caches no keys"),
        pytest.param("llama", "int8", "needs the paged cache", marks=pytest.mark.never_paged),
    ],
)
def test_a_cache_dtype_that_cannot_be_had_is_refused(model_type, cache_dtype, cause):
    with pytest.raises((ValueError, regraft.UnsupportedModelError), match=cause):
        either_mode(tiny_model(model_type), cache_dtype=cache_dtype)


@pytest.mark.parametrize("default", [torch.float64, torch.bfloat16])
def test_the_default_dtype_has_no_say(default):
    model = with_correlated_inputs()
    expected = regraft.wrap(model, quantization="int4").score(ids(20)).logprobs
    torch.set_default_dtype(default)
    try:
        assert regraft.wrap(model, quantization="int4").score(ids(20)).logprobs == expected
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_divergence_is_never_that_of_other_values():
    engine = regraft.wrap(model := with_correlated_inputs(), quantization="int4")
    model.model.norm.weight.data *= 4
    engine.score(ids(3))
    assert engine.report.divergence is None
    model.model.layers[0].mlp.up_proj.weight.data[0, 0] = torch.nan
    with contextlib.suppress(FloatingPointError):
        engine.score(ids(3))
    assert math.isnan(engine.report.divergence)


def test_texts_are_refused_when_nothing_is_left_to_round(tmp_path):
    engine = loaded(with_correlated_inputs(), tmp_path, quantization="int4", calibration=[ids(300)])
    engine.refresh()
    with pytest.raises(regraft.UnsupportedModelError, match="calibration has no use"):
        regraft.wrap(engine.model, quantization="int4", calibration=[ids(300, seed=1)])


def test_patching_again_takes_the_new_texts():
    model, texts = with_correlated_inputs(), torch.tensor([ids(300)])
    first = regraft.patch(model, quantization="int4", calibration=texts).report.divergence
    texts[0] = torch.tensor(ids(300, seed=1))
    assert regraft.patch(model, quantization="int4", calibration=texts).report.divergence != first
