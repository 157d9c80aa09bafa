"""Interrupts, and callers that share an engine."""

import asyncio
import contextlib
import gc
import multiprocessing
import os
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from regraft import RequestError, Sampling
from regraft.adapter.changes.watch import ModelWatch
from regraft.runtime.requests import Request
from tests.engine.harness import (
    assert_idle,
    assert_matches,
    either_mode,
    gap,
    ids,
    paged,
    shared_engine,
    shared_model,
    unpaged,
)
from tests.zoo import tiny_model

PROMPTS = [ids(3), ids(22) + ids(2), ids(22) + ids(5)]
SAMPLINGS = [
    Sampling(max_new_tokens=2, logprobs=True),
    Sampling(max_new_tokens=4, logprobs=True, temperature=1, seed=1, num_return_sequences=2),
    Sampling(max_new_tokens=5, logprobs=True, repetition_penalty=1.3),
]
PATIENCE = 120  # seconds, after which a test is taken to hang


class Interrupter:
    """Raises KeyboardInterrupt before the line with this number, counting those that run in the named files."""

    def __init__(self, line=0, files=("",)):
        self.line, self.files, self.count = line, files, 0

    def trace(self, frame, event, argument):
        if not any(name in frame.f_code.co_filename for name in self.files):
            return None
        self.count += event == "line"
        if event == "line" and self.count == self.line:
            raise KeyboardInterrupt
        return self.trace

    def run(self, work):
        """Whether it was interrupted."""
        before = sys.gettrace()
        try:
            sys.settrace(self.trace)
            work()
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(before)
        return False


def assert_same(actual, expected):
    assert [(each.index, each.token_ids) for each in actual] == [(each.index, each.token_ids) for each in expected]
    assert all(gap(one.logprobs, other.logprobs) < 1e-4 for one, other in zip(actual, expected, strict=True))


@pytest.mark.parametrize(
    ("model_type", "hooked", "count"), [("jamba", False, 150), ("jamba", True, 15), unpaged("bloom", False, 10)]
)
def test_an_interrupt_at_any_line_leaves_the_engine_usable(model_type, hooked, count):
    engine = either_mode(model := tiny_model(model_type), page_size=4, max_batch_tokens=16, cache_tokens=40)
    if hooked:  # the model's own code then runs in every step
        model.lm_head.register_forward_hook(lambda *args: None)
    # Most lines of a call look for changes in the model, and hold no state.
    layers = "engine", "runtime", "sampling", "text", "cache", "replay"
    files = ("",) if hooked or model_type == "bloom" else tuple(f"regraft/{name}/" for name in layers)

    def call():
        return engine.generate(PROMPTS, SAMPLINGS, progress=False)

    expected, finished, interrupted = call(), set(), 0
    (counter := Interrupter(files=files)).run(call)
    for line in random.Random(0).sample(range(1, counter.count), count):
        engine.partial_results = []
        interrupted += Interrupter(line, files).run(call)
        assert torch.is_grad_enabled()
        assert_idle(engine)
        partial = [each.token_ids for each in engine.partial_results]
        assert_same(engine.partial_results, [each for each in expected if each.token_ids in partial])
        finished.add(len(partial))
        assert_same(call(), expected)
    assert interrupted > 0.8 * count
    assert len(finished) > 1


def test_an_interrupt_in_one_callers_step_costs_the_others_nothing():
    engine, loop = shared_engine("jamba"), shared_engine("jamba")._loop
    sampling = Sampling(max_new_tokens=3, logprobs=True, temperature=1, seed=1)
    expected = engine.generate([5], sampling, num_return_sequences=2, progress=False)

    def others():
        """Submitted as by other threads, and not yet taken up."""
        builder = engine.request_builder()
        samples, _ = builder.generate([5], sampling, num_return_sequences=2)
        stream = builder.stream([5], sampling)
        loop.submit(samples)
        loop.submit([stream])
        return samples, stream

    files = ("engine/loop.py", "runtime/requests.py", "runtime/stepper.py")
    for line in range(1, 1000):
        samples, stream = others()
        interrupted = Interrupter(line, files).run(lambda: loop.advance(bool))
        for _ in range(5):
            loop.advance(bool)
        assert_same([request.result() for request in samples], expected)
        assert all(request in request.outbox for request in samples)
        assert [token for piece in stream.pieces for token in piece.token_ids] == expected[0].token_ids[:2]
        assert_idle(engine)
        if not interrupted:
            break
    assert 100 < line < 999


def test_an_interrupt_while_new_weights_are_taken_up():
    engine = paged(model := tiny_model("llama", num_hidden_layers=1))
    files = ("regraft/adapter/", "regraft/engine/", "regraft/runtime/", "regraft/replay/tracer.py")
    (counter := Interrupter(files=files)).run(engine.refresh)
    for line in random.Random(0).sample(range(1, counter.count), 8):
        with torch.no_grad():
            model.lm_head.weight.neg_()
        Interrupter(line, files).run(lambda: engine.generate([5], max_new_tokens=1))
        assert_matches(engine, model, [ids(3)], 2)


def test_a_dropped_stream_frees_its_memory_at_once():
    engine = shared_engine("jamba")
    pieces = engine.stream(ids(9))
    next(pieces)
    assert engine.stats.pages_in_use == 3
    del pieces
    assert_idle(engine)


def test_streams_in_one_thread_share_steps():
    engine = shared_engine("jamba")
    expected = [engine.generate([token], max_new_tokens=9).token_ids for token in (5, 6)]
    steps = engine.stats.steps
    pairs = list(zip(*(engine.stream([token], max_new_tokens=9) for token in (5, 6)), strict=True))
    assert [piece.completion.token_ids for piece in pairs[-1]] == expected
    assert engine.stats.steps - steps == 10


def test_coroutines_share_steps_and_a_blocking_call_works_among_them():
    engine, prompts = shared_engine("jamba"), [ids(2, seed) for seed in range(8)]
    options = {"max_new_tokens": 20, "logprobs": True}

    async def streamed(prompt):
        return [piece async for piece in engine.astream(prompt, **options)][-1].completion

    async def main():
        expected, steps = [engine.generate(prompt, **options) for prompt in prompts], engine.stats.steps
        calls = [*map(streamed, prompts[:4]), *(engine.agenerate(prompt, **options) for prompt in prompts[4:])]
        assert_same(await asyncio.gather(*calls), expected)
        assert engine.stats.steps - steps < 40

    asyncio.run(asyncio.wait_for(main(), PATIENCE))


def test_cancelling_a_coroutine_leaves_the_others_alone():
    engine = shared_engine("jamba")
    expected, engine.partial_results = engine.generate(ids(4), max_new_tokens=30).token_ids, []

    async def read_all():
        return [piece async for piece in engine.astream(ids(9))]

    async def main():
        doomed = [engine.agenerate([ids(5), ids(7)], [Sampling(), Sampling(max_new_tokens=1)]), read_all()]
        tasks, tokens = [asyncio.create_task(each) for each in doomed], []
        async for piece in engine.astream(ids(4), max_new_tokens=30):
            tokens += piece.token_ids
            if len(tokens) == 10:
                assert engine.stats.states_in_use >= 3
                for task in tasks:
                    task.cancel()
        assert tokens == expected
        assert all(task.cancelled() for task in tasks)
        assert [completion.index for completion in engine.partial_results] == [1]
        async with contextlib.aclosing(engine.astream(ids(4))) as pieces:
            await anext(pieces)

    asyncio.run(asyncio.wait_for(main(), PATIENCE))
    assert_idle(engine)


def test_coroutines_that_arrive_together_share_one_look_for_changes(monkeypatch):
    engine, looks, changed = shared_engine("llama"), [], ModelWatch.changes

    def noting(*args, **kwargs):
        looks.append(threading.current_thread())
        return changed(*args, **kwargs)

    async def main():
        await asyncio.gather(*(engine.agenerate(ids(3, seed), max_new_tokens=2) for seed in range(16)))
        return threading.current_thread()

    monkeypatch.setattr(ModelWatch, "changes", noting)
    event_loops_thread = asyncio.run(asyncio.wait_for(main(), PATIENCE))
    assert len(looks) == 1
    assert looks[0] is not event_loops_thread


def test_a_failed_step_fails_only_the_call_that_caused_it():
    engine, poison = paged(model := tiny_model("llama")), 2
    prompts = [ids(5), [9, poison], ids(7)]

    def refuse(module, args):
        if poison in args[0]:
            raise KeyError("poison")

    async def main():
        calls = (engine.agenerate(prompt, max_new_tokens=5, logprobs=True) for prompt in prompts)
        return await asyncio.gather(*calls, return_exceptions=True)

    with model.get_input_embeddings().register_forward_pre_hook(refuse):
        expected = [engine.generate(prompt, max_new_tokens=5, logprobs=True) for prompt in prompts[::2]]
        first, failed, last = asyncio.run(asyncio.wait_for(main(), PATIENCE))
    assert isinstance(failed, KeyError)
    assert_same([first, last], expected)
    assert_idle(engine)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_can_use_the_engine():
    engine, threads = shared_engine("llama"), torch.get_num_threads()

    def both_ways():
        waited = asyncio.run(engine.agenerate(ids(99), max_new_tokens=4))
        return waited.token_ids, engine.generate(ids(98), max_new_tokens=4).token_ids

    torch.set_num_threads(2)
    try:
        expected = both_ways()
        child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(both_ways() != expected))
        child.start()
        child.join(PATIENCE)
        child.kill()
    finally:
        torch.set_num_threads(threads)
    assert child.exitcode == 0


def test_closing_ends_the_calls_of_other_threads():
    engine, started = paged(shared_model("llama")), threading.Event()

    def wait_for_close(given, scores):
        started.set()
        while engine.model is not None:
            threading.Event().wait(0.001)
        return scores

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(engine.generate, [5], logits_processor=wait_for_close)
        assert started.wait(PATIENCE)
        assert engine.rows == []
        engine.close()
        with pytest.raises(RuntimeError, match="closed"):
            running.result(PATIENCE)


def test_a_soak_of_5000_requests_from_8_threads():
    engine = paged(shared_model("jamba"), page_size=4, cache_tokens=160, max_batch_tokens=64)
    prompts = [ids(9, seed % 3)[: 1 + seed % 9] + ids(2, seed) for seed in range(40)]
    expected = [each.token_ids for each in engine.generate(prompts, max_new_tokens=4, progress=False)]

    def caller(seed, calls):
        choices = random.Random(seed)
        for _ in range(calls):
            numbers, action = choices.choices(range(40), k=5), choices.randrange(10)
            given, wanted = [prompts[number] for number in numbers], [expected[number] for number in numbers]
            if action == 0:
                with pytest.raises(RequestError):
                    engine.generate([*given[:4], [-1]])
            elif action == 1:
                completion = next(engine.as_completed(given, max_new_tokens=4))
                assert completion.token_ids == wanted[completion.index]
            elif action == 2:
                assert all(score.is_greedy for score in engine.score(given, wanted, progress=False))
            elif action == 3:
                assert [next(engine.stream(prompt)).token_ids for prompt in given] == [each[:1] for each in wanted]
            else:
                assert [each.token_ids for each in engine.generate(given, max_new_tokens=4, progress=False)] == wanted

    resident = []
    with ThreadPoolExecutor(8) as pool:
        for turn, calls in enumerate((25, 100)):
            for future in [pool.submit(caller, 8 * turn + thread, calls) for thread in range(8)]:
                future.result(PATIENCE)
            assert_idle(engine)
            gc.collect()
            requests = sum(issubclass(type(each), Request) for each in gc.get_objects())
            resident.append((psutil.Process().memory_info().rss, requests))
    assert resident[1][0] - resident[0][0] < 16 << 20
    assert resident[1][1] <= resident[0][1]
