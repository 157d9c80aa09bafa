"""An engine changes no global state, takes on none of its caller's, and gives its memory back."""

import asyncio
import contextlib
import gc
import random
import sys
import weakref

import numpy as np
import psutil
import pytest
import torch

import regraft
from tests.engine.harness import (
    GREEDY,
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


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.fixture
def _no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def global_state():
    generators = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")
    children = [child.pid for child in psutil.Process().children()]
    return generators, modes, torch.get_num_threads(), torch.get_default_dtype(), children


def use(engine):
    """Replayed steps with and without the head, and a step through the model's own code."""
    embeddings = torch.ones(3, 64, dtype=torch.float32, device="cpu")
    completions = engine.generate([ids(9), embeddings], max_new_tokens=3, **GREEDY)
    engine.generate(ids(3), max_new_tokens=3, temperature=1, top_p=0.9, repetition_penalty=1.2)
    numbers = engine.score(ids(9)).logprobs + engine.embed(ids(9), "mean")[0].tolist()
    return numbers + completions[0].logprobs + completions[1].logprobs


MODES = {
    "none": contextlib.nullcontext,
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "float64": lambda: default_dtype(torch.float64),
    "bfloat16": lambda: default_dtype(torch.bfloat16),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("model_type", ["jamba", unpaged("bloom")])
def test_the_callers_modes_are_neither_changed_nor_taken_on(model_type, mode):
    model = shared_model(model_type)
    usual = shared_engine(model_type) if model_type == "jamba" else either_mode(model)
    expected = use(usual)
    with MODES[mode]():
        before = global_state()
        engine = either_mode(model)
        actual = use(engine)
        pieces = engine.stream(ids(9), max_new_tokens=3)
        next(pieces)
        assert global_state() == before
    assert len(list(pieces)) == 2
    assert gap(actual, expected) < 1e-4
    assert gap(use(engine), expected) < 1e-4
    assert engine.report.lines()[:4] == usual.report.lines()[:4]


def test_a_model_that_was_made_in_inference_mode():
    with torch.inference_mode():
        model = tiny_model("jamba")
    assert_matches(paged(model), shared_model("jamba"))


def test_two_engines_and_one_inside_the_other():
    inner, scores = shared_engine("jamba"), []
    outer = paged(model := tiny_model("llama"))
    with model.model.layers[1].register_forward_hook(lambda *args: scores.append(inner.score(ids(5)))):
        assert_matches(outer, shared_model("llama"), [ids(3)], 2)
    assert scores == [inner.score(ids(5))] * 2


@pytest.mark.usefixtures("_no_collector")
@pytest.mark.parametrize("ending", ["close", "del", "close after an error"])
@pytest.mark.parametrize("model_type", ["jamba", "deepseek_v3", "gpt_neo", unpaged("bloom")])
def test_nothing_waits_for_the_cycle_collector(model_type, ending, tmp_path):
    shared_model(model_type).save_pretrained(tmp_path)

    def tensors():
        return {id(each): each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)}

    before = tensors()
    with pytest.warns(UserWarning, match="regraft runs") if model_type == "bloom" else contextlib.nullcontext():
        engine = regraft.load(tmp_path)
    use(engine)
    asyncio.run(engine.agenerate([5], max_new_tokens=2))
    engine._loop._worker.submit(int).result()  # the worker lets go of a step just after it has answered
    if ending == "close after an error":
        with contextlib.suppress(TypeError):
            engine.generate([5], logits_processor=lambda given, scores: None)
    model = weakref.ref(engine.model)
    if ending == "del":
        del engine
    else:
        engine.close()
    assert not model()
    assert sum(each.nbytes for key, each in tensors().items() if key not in before) < 10_000


@pytest.mark.usefixtures("_no_collector")
@pytest.mark.skipif(sys.platform != "linux", reason="other allocators keep freed memory")
def test_loading_again_and_again_keeps_memory_flat(tmp_path):
    tiny_model("llama", num_hidden_layers=1, intermediate_size=1 << 14).save_pretrained(tmp_path)  # 12 MiB
    resident = []
    for _ in range(10):
        engine = regraft.load(tmp_path)
        engine.generate(ids(9), max_new_tokens=2)
        resident.append(psutil.Process().memory_info().rss)
    assert resident[-1] - resident[2] < 20 << 20


def test_a_closed_engine_says_so():
    with paged(shared_model("llama")) as engine:
        pieces = engine.stream([5])
        next(pieces)
    for call in (lambda: engine.generate([5]), lambda: next(pieces), engine.refresh, lambda: engine.report):
        with pytest.raises(RuntimeError, match=r"closed\. Make a new one"):
            call()
    engine.release()
    engine.close()
    assert (engine.model, engine.stats.pages_in_use, "closed" in repr(engine)) == (None, 0, True)
