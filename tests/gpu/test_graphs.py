import copy

import pytest
import torch

from regraft import Sampling
from tests.adapter.test_updates import forbid_rebuilds, train, with_lora
from tests.conform import TOLERANCE, deviation
from tests.engine.harness import assert_idle, assert_matches, ids
from tests.gpu.harness import ON_GPU, SMALL, executor_of, on_triton, reference, shared_engine
from tests.zoo import tiny_model

cuda_graphs = pytest.importorskip("regraft.replay.gpu.cuda_graphs")
simulation = pytest.importorskip("tests.gpu.simulation")


def test_buckets_are_few_and_waste_little():
    buckets = [cuda_graphs.bucket_for(requests, 300) for requests in range(1, 301)]
    assert buckets[:9] == [1, 2, 4, 4, 8, 8, 8, 8, 16]
    assert len(set(buckets)) == 20
    assert buckets[-1] == 300
    assert all(count <= bucket <= max(1.25 * count, count + 7) for count, bucket in enumerate(buckets, 1))


@pytest.mark.parametrize("model_type", ["llama", "jamba", "qwen3_next"])
def test_a_graph_serves_later_steps_of_other_requests(model_type):
    """Four requests are captured. The graph then runs with three of them and a padding row, across a page's end."""
    engine, model, prompts = shared_engine(model_type), reference(model_type), [ids(2), ids(1), ids(3), ids(2, seed=1)]
    sampling = [Sampling(max_new_tokens=count, temperature=0, logprobs=True) for count in (2, 4, 4, 4)]
    for prompt, completion in zip(prompts, engine.generate(prompts, sampling, progress=False), strict=True):
        assert deviation(model, prompt, completion) < TOLERANCE
    assert_idle(engine)
    graph, batch = (
        executor_of(engine).replay(True).graphs._graphs[4, 4, 4, True, False],
        executor_of(engine).storage.batch,
    )
    assert batch.segments[-1].target_slot == executor_of(engine).storage.scratch_slot
    assert f"decode steps: {'CUDA' if ON_GPU else 'simulated'} graphs" in engine.report.kernels
    if not ON_GPU:
        assert graph.replays >= 2
        assert graph.addresses.isdisjoint({batch.segment_table.data_ptr(), batch.page_tables.data_ptr()})


def test_padding_rows_touch_only_the_scratch_page_and_slot():
    engine = shared_engine("jamba")
    storage = executor_of(engine).storage
    engine._loop.stepper.reset()
    for pool in (*storage.page_pools, storage.slot_pool):
        pool.fill_(255)  # NaN
    assert_matches(engine, reference("jamba"), [ids(1, seed) for seed in range(3)], new_tokens=2)
    for pool, scratch in ((storage.page_pools[0], storage.scratch_pages[0]), (storage.slot_pool, storage.scratch_slot)):
        written = (pool != 255).any(1).nonzero()[:, 0].tolist()
        assert (len(written), written[-1]) == (4, scratch)


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: x.numpy(),
        lambda x: bool(x[0] > 0),
        lambda x: x.nonzero(),
        lambda x: x.unique(),
        lambda x: x[x > 0],
        lambda x: x + torch.tensor([1.0, 2.0]),
    ],
)
def test_the_guard_fails_on_any_exchange_with_the_host(read):
    x = torch.ones(2)
    with pytest.raises(simulation.HostAccessError):
        simulation.Graph(lambda: read(x))


def test_a_capture_that_fails_costs_only_speed(monkeypatch):
    def refuse(work, room):
        raise RuntimeError("operation not permitted when stream is capturing")

    engine = on_triton(reference("llama"))
    monkeypatch.setattr(executor_of(engine).replay(True).graphs._capturer, "capture", refuse)
    with pytest.warns(UserWarning, match="without CUDA graphs.*not permitted") as caught:
        assert_matches(engine, reference("llama"), [ids(2)], new_tokens=3)
    assert [each.category for each in caught].count(UserWarning) == 1
    assert "a capture failed" in engine.report.kernels


TRAINED = {
    "jamba": lambda: reference("jamba"),
    "biases": lambda: tiny_model("qwen2", **SMALL["llama"], layer_types=["full_attention"]),
    "lora": lambda: with_lora(copy.deepcopy(reference("llama")), target_modules=["v_proj"]),
}


@pytest.mark.parametrize("kind", TRAINED)
def test_an_update_records_and_captures_nothing(kind, monkeypatch):
    engine = on_triton(TRAINED[kind]())
    (stale,) = assert_matches(engine, engine.model, [ids(2)], new_tokens=2)
    graphs = executor_of(engine).replay(True).graphs
    forbid_rebuilds(monkeypatch)
    monkeypatch.setattr(graphs._capturer, "capture", lambda *_: pytest.fail("it was captured again"))
    train(engine.model)
    versions = [parameter._version for parameter in engine.model.parameters()]
    assert deviation(engine.model, ids(2), stale) > 10 * TOLERANCE
    assert_matches(engine, engine.model, [ids(2)], new_tokens=3)
    assert versions == [parameter._version for parameter in engine.model.parameters()]
    assert ON_GPU or graphs._graphs[1, 1, 1, True, False].replays == 2


def test_a_capture_with_no_memory_costs_only_its_own_graph(monkeypatch):
    def refuse(work, room):
        raise torch.OutOfMemoryError

    engine = on_triton(reference("llama"), prefix_cache=False)
    assert_matches(engine, reference("llama"), [ids(2)], new_tokens=3)
    graphs = executor_of(engine).replay(True).graphs
    before = dict(graphs._graphs)
    monkeypatch.setattr(graphs._capturer, "capture", refuse)
    engine.generate(ids(7), max_new_tokens=1)
    with pytest.warns(UserWarning, match="8 tokens without a CUDA graph") as caught:
        [assert_matches(engine, reference("llama"), [ids(7)], new_tokens=2) for _ in range(2)]
    assert [each.category for each in caught].count(UserWarning) == 1
    assert before.items() < graphs._graphs.items()
