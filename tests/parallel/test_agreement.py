"""Ranks take the same decisions, or raise. The functions without `test_` run on every rank."""

import asyncio
import importlib.util
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import distributed as dist

import regraft
from tests.conform import TOLERANCE, deviation
from tests.parallel.ranks import World
from tests.zoo import tiny_model

PROMPTS = [list(range(10 + 3 * at, 20 + 7 * at)) for at in range(6)]
GREEDY = {"max_new_tokens": 6, "temperature": 0, "logprobs": True, "progress": False}
TENSOR, STAGES = {"tensor_parallel": 2}, {"pipeline_parallel": 2}
both = pytest.mark.parametrize("options", [TENSOR, STAGES], ids=["tensor", "pipeline"])


def small(model_type="llama", seed=0):
    return tiny_model(model_type, seed, num_hidden_layers=2)


def tokens(completions):
    return [each.token_ids for each in completions]


def all_kinds(**options):
    """In a cache so small that requests are preempted."""
    sampled = {"max_new_tokens": 20, "temperature": 1, "num_return_sequences": 2, "progress": False}
    model = small("jamba")
    embeddings = model.get_input_embeddings()(torch.tensor(PROMPTS[1])).detach()
    with regraft.wrap(model, cache_tokens=96, max_batch_tokens=16, **options) as engine:
        results = {
            "seeded": tokens(engine.generate(PROMPTS, seed=3, **sampled)),
            "unseeded": tokens(engine.generate(PROMPTS[:2], **sampled)),
            "embedded": engine.generate(embeddings, **GREEDY).token_ids,
            "streamed": [piece.token_ids for piece in engine.stream(PROMPTS[0], max_new_tokens=4, temperature=0)],
            "scores": [logprob for each in engine.score(PROMPTS, progress=False) for logprob in each.logprobs],
            "pooled": engine.embed(PROMPTS, "mean", progress=False).flatten().tolist(),
        }
        engine.release()
        engine.refresh()
        results["again"] = tokens(engine.generate(PROMPTS, seed=3, **sampled))
        stats = engine.stats
        assert stats.preemptions
        assert stats.pages_in_use == stats.states_in_use == 0
        return results


@both
def test_every_kind_of_call_gives_what_one_rank_gives(two, options):
    split, alone = two.same(all_kinds, **options), all_kinds()
    assert split["unseeded"] != alone["unseeded"]
    for kind in ("seeded", "again", "embedded", "streamed"):
        assert split[kind] == alone[kind]
    for kind in ("scores", "pooled"):
        assert split[kind] == pytest.approx(alone[kind], abs=TOLERANCE)


def unruly_callers(**options):
    """Calls arrive in another order on each rank, and a stream is left at another token."""
    rank = dist.get_rank()
    with regraft.wrap(small(), **options) as engine:

        def call(at):
            time.sleep(0.02 * (at if rank else 3 - at))
            return engine.generate(PROMPTS[at], **GREEDY)

        async def gathered():
            order = [0, 1] if rank else [1, 0]
            results = await asyncio.gather(*(engine.agenerate(PROMPTS[4 + at], **GREEDY) for at in order))
            return [results[at] for at in order]

        with ThreadPoolExecutor(4) as threads:
            completions = list(threads.map(call, range(4)))
        for count, _ in enumerate(engine.stream(PROMPTS[0], max_new_tokens=400)):
            if count == 2 + 3 * rank:
                break
        completions += asyncio.run(gathered())
        assert engine.stats.pages_in_use == 0
        assert engine.stats.generated_tokens < 100
        return completions


@both
def test_threads_coroutines_and_withdrawals(two, options):
    completions = two.same(unruly_callers, **options)
    assert max(deviation(small(), *each) for each in zip(PROMPTS, completions, strict=True)) < TOLERANCE


def seed_sweep(**options):
    """Calls on one prompt that differ in one setting, in another order on each rank."""
    variants = [{"seed": 1}, {"seed": 2}, {"seed": 2, "repetition_penalty": 0.01}]
    with regraft.wrap(small(), **options) as engine:

        async def gathered(order):
            calls = (engine.agenerate(PROMPTS[0], temperature=1, max_new_tokens=6, **variants[at]) for at in order)
            return sorted(zip(order, tokens(await asyncio.gather(*calls)), strict=True))

        return asyncio.run(gathered([2, 1, 0] if options and dist.get_rank() else [0, 1, 2]))


@both
def test_concurrent_calls_on_one_prompt_get_their_own_answers(two, options):
    assert two.same(seed_sweep, **options) == seed_sweep()


def seeded(seeds, **options):
    with regraft.wrap(small(), **options) as engine:
        seed = seeds[dist.get_rank() if options else 0]
        return engine.generate(PROMPTS[0], temperature=1, max_new_tokens=6, seed=seed).token_ids


def test_of_different_seeds_the_sampling_ranks_counts(two):
    assert two.same(seeded, [1, 2], **TENSOR) == seeded([1])


def batches_in_flight(begun):
    """The last stage does not finish its first batch until the first stage has begun a second."""
    model, starts, ends = small(), [], []

    def start(*_):
        starts.append(time.time())
        if len(starts) == 2:
            begun.touch()

    def end(*_):
        while not begun.exists() and time.time() < starts[0] + 30:
            time.sleep(0.01)
        ends.append(time.time())

    model.model.layers[dist.get_rank()].mlp.register_forward_pre_hook(start)
    model.model.layers[1].mlp.register_forward_hook(end)
    with regraft.wrap(model, **STAGES) as engine:
        engine.generate(PROMPTS, **GREEDY)
    return starts, ends


def test_a_pipeline_has_several_batches_in_flight(two, tmp_path):
    (first_starts, _), (_, last_ends) = two(batches_in_flight, tmp_path / "begun")
    assert first_starts[1] < last_ends[0] < first_starts[2]


def hook_inside_the_last_layer():
    model = small()
    model.model.layers[1].mlp.register_forward_hook(lambda module, args, out: -out)
    with regraft.wrap(model, **STAGES) as engine:
        return deviation(model, PROMPTS[0], engine.generate(PROMPTS[0], **GREEDY))


def test_every_stage_may_have_a_hook_that_only_one_runs(two):
    assert two.same(hook_inside_the_last_layer) < TOLERANCE


def outputs_of_layers(**options):
    model, seen = small(), {}
    for at, layer in enumerate(model.model.layers):
        layer.register_forward_hook(lambda module, args, out, at=at: seen.update({at: out.flatten(0, 1)}))
    model(torch.tensor([PROMPTS[0]]))
    expected = dict(seen)
    with regraft.wrap(model, **options) as engine:
        seen.clear()
        engine.generate(PROMPTS[0], max_new_tokens=1)
    return {at: (out - expected[at]).abs().max().item() < TOLERANCE for at, out in seen.items()}


def test_a_hook_on_a_layer_runs_on_that_layers_stage_alone(two):
    assert two(outputs_of_layers, **STAGES) == [{0: True}, {1: True}]


def hook_on_an_absorbed_module(**options):
    model = tiny_model("deepseek_v3")
    with regraft.wrap(model, **options) as engine:
        absorbed = model.model.layers[-1].self_attn.kv_b_proj
        with absorbed.register_forward_hook(lambda *_: None), pytest.raises(regraft.UnsupportedModelError) as caught:
            engine.generate(PROMPTS[0], **GREEDY)
        return str(caught.value), deviation(model, PROMPTS[0], engine.generate(PROMPTS[0], **GREEDY))


@both
def test_a_hook_that_a_kernel_would_pass_over_is_refused(two, options):
    message, gap = two.same(hook_on_an_absorbed_module, **options)
    assert "kv_b_proj has a hook" in message
    assert gap < TOLERANCE


def shrunk_cache(**options):
    with regraft.wrap(small(), **options) as engine, pytest.MonkeyPatch.context() as patch:
        pieces = engine.stream(list(range(3, 300)), max_new_tokens=50, ignore_eos=True)
        next(pieces)
        patch.setattr("regraft.runtime.ranks.free_memory", lambda device: 1 << 17)
        engine.refresh()
        with pytest.raises(MemoryError, match="holds only"):
            list(pieces)
        return deviation(small(), PROMPTS[0], engine.generate(PROMPTS[0], **GREEDY))


@both
def test_a_request_that_no_longer_fits_the_cache_is_refused(two, options):
    assert two.same(shrunk_cache, **options) < TOLERANCE


def cache_size():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("regraft.runtime.ranks.free_memory", lambda device: 1 << (30 if dist.get_rank() else 18))
        with regraft.wrap(small(), **TENSOR) as engine:
            return engine.max_length


def test_the_rank_with_least_memory_sizes_the_cache(two):
    assert 16 <= two.same(cache_size) < 512


def speculating():
    with regraft.wrap(small(), speculation=regraft.Draft(small()), **TENSOR) as engine:
        sampled = engine.generate([5, 6, 7] * 6, max_new_tokens=20, temperature=0.3, logprobs=True)
        return sampled, engine.stats.proposed_tokens


def test_speculation(two):
    completion, proposed = two.same(speculating)
    assert proposed
    assert deviation(small(), [5, 6, 7] * 6, completion, greedy=False) < TOLERANCE


def patched(**options):
    model, ids = small(), torch.tensor([PROMPTS[1]])
    settings = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(ids, **settings)
    with regraft.patch(model, **options) as engine:
        actual = model.generate(ids, **settings)
        model.generate(ids, **settings, max_time=60.0 * dist.get_rank())  # left to transformers
        assert engine.stats.generated_tokens == 4
    return (torch.stack(actual.logits) - torch.stack(expected.logits)).abs().max().item()


@both
def test_a_patched_generate_gets_its_logits_on_every_rank(two, options):
    assert two.same(patched, **options) < TOLERANCE


def different_prompts(**options):
    with regraft.wrap(small(), **options) as engine:
        with pytest.raises(regraft.RankError, match="different prompts"):
            engine.generate(PROMPTS[dist.get_rank()], **GREEDY)
        with pytest.raises(regraft.RankError, match="different prompts or settings"):
            engine.generate(PROMPTS[0], repetition_penalty=1.0 + dist.get_rank(), **GREEDY)
        with pytest.raises(ZeroDivisionError):
            engine.generate(PROMPTS[0], logits_processor=[lambda ids, scores: 1 / 0], **GREEDY)
        return deviation(small(), PROMPTS[0], engine.generate(PROMPTS[0], **GREEDY))


@both
def test_different_prompts_raise_and_the_engine_goes_on(two, options):
    assert two.same(different_prompts, **options) < TOLERANCE


def different_models(what):
    rank = dist.get_rank()
    with pytest.raises(regraft.RankError) as caught:
        regraft.wrap(small(seed=rank * (what == "weights")), page_size=16 << rank * (what == "options"), **TENSOR)
    return str(caught.value)


@pytest.mark.parametrize("what", ["weights", "options"])
def test_different_models_are_refused(two, what):
    assert f"Ranks 0 and 1 have different {what}" in two.same(different_models, what)


def one_rank_fails(how, **options):
    """Returns what each rank raised. Only a rank that is silent makes the others wait for the time-out."""
    model, steps, is_culprit = small(), [], dist.get_rank() == 1

    def hook(*_):
        steps.append(None)
        if is_culprit and len(steps) == 3 and how == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        if is_culprit and len(steps) == 3 and how == "raises":
            raise ZeroDivisionError

    if is_culprit or how != "has a hook":
        model.model.layers[1].register_forward_pre_hook(hook)
    dist.barrier()
    engine = regraft.wrap(model, **options)
    errors = []
    for _ in range(0 if is_culprit and how == "is silent" else 2):
        with pytest.raises((regraft.RankError, ZeroDivisionError)) as caught:
            engine.generate(PROMPTS, **GREEDY)
        errors.append(repr(caught.value))
    if how != "dies":
        dist.barrier()  # so that nobody learns of the failure from the culprit's closing
    engine.close()
    return errors


@both
def test_a_killed_rank_gives_the_others_an_error(options):
    with World(2, may_die=True) as world:
        survivor, killed = world(one_rank_fails, "dies", **options)
    assert killed is None
    assert all("Rank 0 has lost another rank" in error for error in survivor)


@both
def test_an_error_on_one_rank_reaches_the_others(two, options):
    other, (own, later) = two(one_rank_fails, "raises", **options)
    assert all("Rank 0 has lost another rank" in error for error in other)
    assert "ZeroDivisionError" in own
    assert "This engine has stopped" in later


def test_a_hook_on_one_rank_is_refused(two):
    assert all("out of step" in error for errors in two(one_rank_fails, "has a hook", **TENSOR) for error in errors)


def test_a_silent_rank_is_given_up_after_the_time_out(two):
    waiting, _ = two(one_rank_fails, "is silent", rank_timeout=5, **TENSOR)
    assert "rank_timeout=5 seconds" in waiting[0]


def steps_on_unlike_gpus():
    os.environ["TRITON_INTERPRET"] = "1"
    from regraft.runtime import sizing

    sizing.default_step_tokens = lambda device: 8 << dist.get_rank()
    with regraft.wrap(tiny_model("llama", num_hidden_layers=1), backend="triton", cache_tokens=64, **TENSOR) as engine:
        return engine.generate(PROMPTS[0], max_new_tokens=1, temperature=0).token_ids, engine.stats.steps


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
def test_the_smallest_gpu_sizes_the_steps_of_all_ranks():
    with World(2) as world:
        assert world.same(steps_on_unlike_gpus)[1] == 2
