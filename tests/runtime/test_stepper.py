"""The cache under a real model: reuse, preemption, and results that do not depend on any of it."""

import pytest
import torch

import regraft
from regraft import Sampling
from regraft.kernels.cpu import levels
from tests.conform import TOLERANCE, deviation
from tests.engine.harness import (
    GREEDY,
    assert_idle,
    assert_matches,
    ids,
    outcome,
    paged,
    shared_engine,
    shared_model,
)
from tests.zoo import tiny_model


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("model_type", ["llama", "jamba"])
def test_free_memory_may_hold_nan(model_type, backend):
    engine = paged(model := shared_model(model_type), backend=backend, cache_tokens=256, max_requests=2)
    storage = engine._loop.stepper.executor.storage
    for pool in (*storage.page_pools, storage.slot_pool):
        pool.fill_(0xFF)
    assert_matches(engine, model, [ids(1), ids(17)])


@pytest.mark.parametrize("page_size", [1, 3, 64])
@pytest.mark.parametrize("model_type", ["gemma3_text", "jamba"])
def test_page_sizes(model_type, page_size):
    engine = paged(model := shared_model(model_type), page_size=page_size, max_batch_tokens=50)
    completions = assert_matches(engine, model, [ids(1), ids(70) + ids(2), ids(70) + ids(5)])
    assert completions[2].cached_tokens == 70 // page_size * page_size


@pytest.mark.parametrize("model_type", ["llama", "mistral", "gemma3_text", "llama4_text", "mamba", "jamba"])
def test_a_prefix_is_computed_once_within_a_call_and_across_calls(model_type):
    engine, model, shared = shared_engine(model_type), shared_model(model_type), ids(42, seed=model_type)
    within = assert_matches(engine, model, [shared + ids(5, seed) for seed in range(3)], 2)
    assert [completion.cached_tokens for completion in within] == [0, 40, 40]
    later = assert_matches(engine, model, [shared + ids(9), [7, *shared[1:]]], 2)
    assert [completion.cached_tokens for completion in later] == [40, 0]


def test_the_prefix_cache_can_be_turned_off():
    engine = paged(model := shared_model("llama"), prefix_cache=False)
    assert [completion.cached_tokens for completion in assert_matches(engine, model, [ids(40)] * 2)] == [0, 0]


def test_release_forgets_the_cache():
    engine, model = shared_engine("jamba"), shared_model("jamba")
    pieces = engine.stream(ids(30), max_new_tokens=9, logprobs=True)
    next(pieces)
    engine.release()
    assert_idle(engine)
    assert deviation(model, ids(30), list(pieces)[-1].completion) < TOLERANCE
    engine.release()
    assert assert_matches(engine, model, [ids(30)])[0].cached_tokens == 0


def test_a_window_gives_pages_back():
    engine = paged(model := shared_model("mistral"), page_size=4, cache_tokens=12)
    assert engine.max_length == 512
    assert_matches(engine, model, [ids(100), ids(50)], 30)
    roomy = shared_engine("mistral")
    assert max(roomy.stats.pages_in_use for _ in roomy.stream(ids(100), max_new_tokens=30)) == 3


def test_a_small_cache_bounds_the_length():
    engine = paged(shared_model("llama"), page_size=4, cache_tokens=24)
    assert engine.max_length == 24
    completions = engine.generate([ids(23), ids(5), ids(5)], **GREEDY)
    assert [len(completion.token_ids) for completion in completions] == [1, 19, 19]
    assert {completion.finish_reason for completion in completions} == {"length"}


def test_two_requests_at_a_time_through_many_cancellations():
    engine = paged(model := shared_model("jamba"), max_requests=2, max_length=20, page_size=4)
    for turn in range(50):
        completions = engine.as_completed([ids(18, turn), ids(3, turn), ids(17)])
        assert next(completions).finish_reason == "length"
        assert engine.stats.states_in_use in (1, 2)
        completions.close()
        assert_idle(engine)
    assert_matches(engine, model, [ids(3), ids(9), ids(14)])


@pytest.mark.parametrize("options", [{}, {"max_requests": 2}, {"cache_tokens": 32}], ids=str)
def test_samples_are_forked_from_one_prompt(options):
    engine, prompt = paged(model := shared_model("jamba"), page_size=4, **options), ids(21)
    sampling = Sampling(num_return_sequences=4, temperature=1.5, seed=3, max_new_tokens=8, logprobs=True)
    samples = engine.generate(prompt, sampling, progress=False)
    assert options or engine.stats.steps <= 9
    assert len({tuple(sample.token_ids) for sample in samples}) == 4
    assert max(deviation(model, prompt, sample, greedy=False) for sample in samples) < TOLERANCE
    again = shared_engine("jamba").generate(prompt, sampling, progress=False)
    assert [sample.token_ids for sample in again] == [sample.token_ids for sample in samples]
    assert_idle(engine)


@pytest.mark.skipif(not levels.available(), reason="only the native kernels have a fixed order of reduction")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("model_type", "page_size"), [("llama", 16), ("granitemoe", 16), ("jamba", 16), ("gemma3_text", 4)]
)
def test_results_are_bit_identical_however_they_are_scheduled(model_type, page_size, dtype):
    model = tiny_model(model_type).to(dtype)
    prompts = [ids(1), ids(9), ids(18), ids(33), ids(70) + ids(3), ids(70) + ids(8)]
    samplings = [Sampling(temperature=1, seed=seed, max_new_tokens=40, logprobs=True) for seed in range(6)]
    engine = paged(model, backend="cpu", page_size=page_size)
    assert engine.report.batch_invariant
    alone = []
    for prompt, sampling in zip(prompts, samplings, strict=True):
        engine.release()
        alone += outcome([engine.generate(prompt, sampling)])
    engine.release()
    assert outcome(engine.generate(prompts, samplings, progress=False)) == alone
    warm = engine.generate(prompts, samplings, progress=False)
    assert (outcome(warm), warm[4].cached_tokens) == (alone, 72 // page_size * page_size)
    assert [score.logprobs for score in engine.score(prompts, [tokens for tokens, _ in alone], progress=False)] == [
        logprobs for _, logprobs in alone
    ]
    for options in ({"max_batch_tokens": 1}, {"max_batch_tokens": 7}, {"cache_tokens": 128}):
        engine = paged(model, backend="cpu", page_size=page_size, **options)
        assert outcome(engine.generate(prompts, samplings, progress=False)) == alone
    assert engine.stats.preemptions > 0


def test_a_request_that_outgrows_a_rebuilt_cache_ends_with_an_error(monkeypatch):
    engine = regraft.wrap(tiny_model("llama"))
    pieces = engine.stream(list(range(3, 100)), max_new_tokens=50)
    next(pieces)
    monkeypatch.setattr("regraft.cache.sizing.free_memory", lambda device: 80_000)
    engine.refresh()
    with pytest.raises(MemoryError, match="The cache now holds only"):
        list(pieces)
    assert len(engine.generate([5], max_new_tokens=3).token_ids) == 3
    assert engine.stats.pages_in_use == 0
