"""The features that the other folders test on a CPU, each once on a GPU."""

import copy
import gc
import weakref

import pytest
import torch
from transformers import AutoModelForCausalLM

import regraft
from regraft.kernels import device_memory
from tests.adapter.test_quantizing import dequantized
from tests.conform import TOLERANCE, deviation
from tests.engine.harness import GREEDY, all_logprobs, assert_matches, assert_scores_match, either_mode, gap, ids
from tests.gpu.harness import ON_GPU, executor_of
from tests.kernels.triton.harness import DEVICE
from tests.zoo import tiny_model

pytestmark = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
SMALL = {"cache_tokens": 2048, "max_batch_tokens": 64}


def on_both(model_type):
    model = tiny_model(model_type)
    return model, copy.deepcopy(model).to(DEVICE)


def test_load_takes_the_gpu(tmp_path):
    model = tiny_model("granitemoe")
    model.save_pretrained(tmp_path)
    with regraft.load(tmp_path, **SMALL) as engine:
        assert engine.model.device.type == DEVICE.type
        assert_matches(engine, model)
        assert_scores_match(engine, model, ids(150))


def test_embeddings():
    model, moved = on_both("llama")
    with regraft.wrap(moved, **SMALL) as engine, torch.no_grad():
        expected = model.model(torch.tensor([ids(90)])).last_hidden_state[0].mean(0)
        assert gap(engine.embed([ids(90), ids(4)], pooling="mean", progress=False)[0].cpu(), expected) < TOLERANCE


@pytest.mark.parametrize("model_type", ["llama", "jamba"])
def test_speculation(model_type):
    model, moved = on_both(model_type)
    with regraft.wrap(moved, speculation="ngram", **SMALL) as engine:
        assert_matches(engine, model, [ids(5) * 6, ids(3)], new_tokens=40)


@pytest.mark.parametrize("quantization", ["int8", "int4", "fp8"])
def test_quantised_weights_give_what_they_stand_for(quantization, tmp_path):
    (model := tiny_model("llama")).save_pretrained(tmp_path)
    with regraft.load(tmp_path, quantization=quantization, **SMALL) as engine:
        assert_matches(engine, dequantized(model, engine))
        assert (engine.report.divergence is not None) == (quantization == "int4")


def test_a_patched_generate():
    _, moved = on_both("llama")
    given = {"input_ids": torch.tensor([ids(9), ids(9, 1)], device=DEVICE), "max_new_tokens": 8, "do_sample": False}
    expected = moved.generate(**given)
    regraft.patch(moved, **SMALL)
    assert torch.equal(moved.generate(**given), expected)
    regraft.unpatch(moved)


def test_the_attention_switch():
    model, moved = on_both("gemma2")
    moved.set_attn_implementation("regraft")
    assert gap(all_logprobs(moved, ids(150)), all_logprobs(model, ids(150))) < TOLERANCE


@pytest.mark.never_paged
def test_fallback_mode():
    model, moved = on_both("bloom")
    with either_mode(moved) as engine:
        assert engine.report.mode == "fallback"
        assert_matches(engine, model)


@pytest.mark.checkpoint
def test_a_real_checkpoint():
    name, prompts = "EleutherAI/pythia-14m", ["The capital of France is", "def main():", "It was a dark night. " * 30]
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with regraft.load(name, dtype="float32", strict=True, **SMALL) as engine:
        for each in engine.generate(prompts, max_new_tokens=40, **GREEDY):
            # Its attention scores reach tens of thousands, so float32 itself differs between devices.
            assert deviation(model, each.prompt_token_ids, each) < 0.05
        assert "decode steps: CUDA graphs" in engine.report.kernels
    with regraft.wrap(AutoModelForCausalLM.from_pretrained(name, device_map="cuda"), strict=True, **SMALL) as engine:
        assert "decode steps: CUDA graphs" in engine.report.kernels


def test_the_cache_takes_memory_as_it_grows_and_gives_it_back():
    model, moved = on_both("llama")
    with regraft.wrap(moved, cache_tokens=1 << 22, max_batch_tokens=64) as engine:
        storage, cache = executor_of(engine).storage, engine._loop.stepper.scheduler.cache
        (pool,), addresses = storage.page_pools, weakref.ref(storage._reservations[0]._addresses)
        assert len(addresses()._blocks) * device_memory.BLOCK < pool.nbytes / 4
        cache._pools[0][0].extent = len(pool) // 2  # as if half had been handed out
        assert_matches(engine, model)
        assert pool.nbytes / 2 < len(addresses()._blocks) * device_memory.BLOCK < pool.nbytes
        del storage, pool
        engine.release()
        gc.collect()
        assert addresses() is None
        assert_matches(engine, model)
