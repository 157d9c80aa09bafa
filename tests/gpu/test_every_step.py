"""Ordinary use stays on the fast path: graphs, overlap and one launch of the sampler."""

import collections
import copy
import functools
import re

import pytest
import torch

import regraft
from regraft import Sampling
from tests.conform import TOLERANCE, deviation
from tests.engine.harness import GREEDY, assert_idle, assert_matches, ids, paged
from tests.gpu.harness import ON_GPU, SMALL, executor_of, on_triton, reference
from tests.text.toy_tokenizers import byte_level
from tests.zoo import tiny_model

simulation = pytest.importorskip("tests.gpu.simulation")

PENALISED = {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1, "presence_penalty": 0.1, "logprobs": True}
SCHEMA = {"type": "array", "items": {"type": "boolean"}, "minItems": 9}


def arriving(engine, seed):
    """One more request comes with each piece of output. Some repeat themselves, so that proposals are right."""
    kinds = [
        (ids(21, seed), {}),
        (ids(2, seed) + [7] * 6, {"logit_bias": {7: 30}}),
        (ids(3, seed), {"json_schema": SCHEMA}),
        (ids(1, seed) + [9] * 5, {"logit_bias": {9: 6}, "frequency_penalty": 0.5}),
        (ids(13, seed), {"min_p": 0.05}),
    ]
    builder = engine.request_builder()
    requests = [
        builder.stream(prompt, Sampling(seed=1, max_new_tokens=7, **PENALISED | more)) for prompt, more in kinds
    ]
    waiting = iter(requests[1:])
    with engine.submit(requests[:1]) as submission:
        for _ in submission:
            submission.add([each for each in [next(waiting, None)] if each])
    return [request.result() for request in requests]


def count_steps(engine, monkeypatch):
    graphs, counts = executor_of(engine).replay(True).graphs, collections.Counter()

    def counted(name, function, *args):
        counts[name] += 1
        return function(*args)

    for name in ("run", "_run_and_capture"):
        monkeypatch.setattr(graphs, name, functools.partial(counted, name, getattr(graphs, name)))
    return counts


def test_arrivals_chunks_proposals_penalties_and_a_schema_come_from_graphs(monkeypatch):
    tokenizer, options = byte_level(), {"speculation": "ngram", "max_batch_tokens": 8, "max_requests": 4}
    model = tiny_model("llama", **SMALL["llama"], vocab_size=max(len(tokenizer), 512))
    engine = on_triton(model, tokenizer=tokenizer, **options)
    arriving(engine, 0)
    before, counts = engine.stats, count_steps(engine, monkeypatch)
    with simulation.without_reads_by_the_host():
        actual = arriving(engine, 1)
    assert counts["run"] - counts["_run_and_capture"] >= 0.95 * (engine.stats.steps - before.steps)
    assert engine.stats.accepted_tokens > before.accepted_tokens
    expected = arriving(paged(model, tokenizer, backend="torch"), 1)
    assert [each.token_ids for each in actual] == [each.token_ids for each in expected]
    assert max(deviation(model, each.prompt_token_ids, each, greedy=False) for each in actual) < TOLERANCE
    assert re.match(r"\[(true|false|, )+", actual[2].text)
    assert_idle(engine)


@pytest.mark.skipif(ON_GPU, reason="the simulation counts the calls")
def test_the_calls_in_a_step_do_not_grow_with_the_requests():
    tokenizer = byte_level()
    model = tiny_model("llama", **SMALL["llama"], vocab_size=max(len(tokenizer), 512))
    engine = on_triton(model, tokenizer=tokenizer, max_requests=8, prefix_cache=False, frozen=True)

    def calls(requests):
        settings = PENALISED | {"json_schema": SCHEMA, "logit_bias": {3: 1}, "top_logprobs": 2, "max_new_tokens": 2}
        run = functools.partial(engine.generate, [ids(2, seed) for seed in range(requests)], progress=False, **settings)
        run()
        with simulation.counting_calls() as found:
            run()
        return found

    assert calls(2) == calls(8)


def test_steps_with_prompts_overlap_too(monkeypatch):
    engine, depths = on_triton(reference("jamba"), max_batch_tokens=6, max_requests=2), []
    stepper = engine._loop.stepper
    launch = stepper._launch
    monkeypatch.setattr(stepper, "_launch", lambda plan: depths.append(len(stepper.tickets)) or launch(plan))
    sampling = [Sampling(max_new_tokens=count, temperature=0, logprobs=True) for count in (6, 1, 2)]
    for each in engine.generate([ids(2), ids(7), ids(9)], sampling, progress=False):
        assert deviation(reference("jamba"), each.prompt_token_ids, each) < TOLERANCE
    assert depths == [0] + [1] * (len(depths) - 1)


def test_all_proposals_of_a_step_are_judged_by_one_launch(monkeypatch):
    engine, rows = on_triton(reference("llama"), speculation="ngram"), []
    backend = engine._loop.stepper.model.backend
    draw = backend.draw
    monkeypatch.setattr(backend, "draw", lambda logits, given: rows.append(len(given)) or draw(logits, given))
    settings = PENALISED | {"seed": 3, "logit_bias": {7: 30}, "frequency_penalty": 2, "max_new_tokens": 16}
    actual, expected = (
        each.generate([7] * 9, **settings) for each in (engine, paged(reference("llama"), backend="torch"))
    )
    assert actual.token_ids == expected.token_ids
    assert actual.sampled_logprobs == pytest.approx(expected.sampled_logprobs, abs=TOLERANCE)
    assert 0 < engine.stats.accepted_tokens < engine.stats.proposed_tokens
    assert len(rows) <= engine.stats.steps


def test_longrope_changes_its_frequencies_beside_a_step_in_flight():
    factors = {"short_factor": [1.0] * 8, "long_factor": [3.0] * 8, "original_max_position_embeddings": 5}
    rope = {"rope_type": "longrope", "factor": 4.0, "rope_theta": 1e4, **factors}
    model = tiny_model("llama", **SMALL["llama"], head_dim=16, max_position_embeddings=20, rope_parameters=rope)
    engines = on_triton(model), paged(model, backend="torch")
    actual, expected = (each.generate([ids(3), ids(1)], max_new_tokens=6, **GREEDY) for each in engines)
    for own, right in zip(actual, expected, strict=True):
        assert own.logprobs == pytest.approx(right.logprobs, abs=TOLERANCE)


def test_samples_of_one_prompt_read_it_once(monkeypatch):
    monkeypatch.setattr("regraft.kernels.batch.LEAST_SAVED", 1)
    monkeypatch.setattr("regraft.kernels.batch.SHORTEST_SHARED", 8)
    engine, prompt = on_triton(reference("llama")), ids(13)
    for each in engine.generate(prompt, num_return_sequences=3, temperature=1, max_new_tokens=3, logprobs=True):
        assert deviation(reference("llama"), prompt, each, greedy=False) < TOLERANCE
    assert any(bucket.shares for bucket in executor_of(engine).replay(True).graphs._graphs)


def test_a_prefix_that_was_used_twice_comes_back_from_the_host():
    engine, model = on_triton(reference("llama"), cache_tokens=16), reference("llama")
    prompts = [ids(9), ids(9), ids(14), ids(9), ids(14)]
    assert [assert_matches(engine, model, [prompt], 1)[0].cached_tokens for prompt in prompts] == [0, 8, 0, 8, 4]


def test_a_cache_and_weights_in_fp8():
    model = copy.deepcopy(reference("llama")).bfloat16()
    engine, plain = on_triton(model, cache_dtype="fp8", quantization="fp8"), on_triton(model)
    assert engine.report.replaced["fp8 weights"] == 7
    assert 2 * executor_of(engine).storage.page_pools[0].shape[1] == executor_of(plain).storage.page_pools[0].shape[1]
    same = regraft.wrap(model, backend="torch", cache_dtype="fp8", quantization="fp8")
    actual, expected, exact = (torch.tensor(each.score(ids(12)).logprobs) for each in (engine, same, plain))
    assert (actual - expected).abs().mean() < (exact - expected).abs().mean() < 0.5
    with pytest.raises(ValueError, match='On a GPU, use "fp8"'):
        on_triton(model, cache_dtype="int8")
