"""Collectives inside graphs. The functions that `World` is given run on every rank."""

import pytest
import torch
from torch import distributed as dist

import regraft
from regraft.cache.specs import CacheSpecs
from regraft.cache.storage import Layout, Storage
from regraft.kernels.batch import Segment
from regraft.kernels.operations import Callback
from regraft.parallel_linear.collectives import Group
from regraft.replay import record
from tests.conform import TOLERANCE, deviation
from tests.engine.harness import ids
from tests.gpu.harness import ON_GPU
from tests.kernels.triton.harness import DEVICE, assert_near, noise, own_kernels
from tests.parallel.ranks import World
from tests.zoo import tiny_model


def split_model():
    with regraft.wrap(
        tiny_model("llama", num_hidden_layers=1),
        backend="triton",
        tensor_parallel=2,
        max_batch_tokens=8,
        max_requests=2,
    ) as engine:
        stepper, ahead = engine._loop.stepper, []
        launch = stepper._launch
        stepper._launch = lambda plan: ahead.append(len(stepper.tickets)) or launch(plan)
        completions = engine.generate([ids(3), ids(9)], max_new_tokens=3, temperature=1, logprobs=True, progress=False)
        return completions, ahead, engine.report.kernels.rpartition(": ")[2]


@pytest.mark.skipif(ON_GPU, reason="its ranks are on the CPU")
def test_ranks_pad_their_steps_alike_and_run_ahead():
    with World(2) as two:
        completions, ahead, steps = two.same(split_model)
    model = tiny_model("llama", num_hidden_layers=1)
    assert max(deviation(model, each.prompt_token_ids, each, greedy=False) for each in completions) < TOLERANCE
    assert (ahead, steps) == ([0, 1, 1, 1], "padded replay")


def with_graphs(collective):
    """A step of one lookup and the collective. Returns its graphs, once it has given the right rows twice."""
    backend, table = own_kernels(), noise(9, 8)
    storage = Storage(Layout(CacheSpecs(), 4, backend), 1, 0, 5, 8)

    def step(tokens, logit_rows):
        storage.batch.fill([Segment(0, tokens, 0)], [[]])
        return {"ids": list(range(tokens)), "positions": [0] * tokens, "logit_rows": list(range(logit_rows))}

    def example(*size):
        return {name: torch.tensor(each, device=DEVICE) for name, each in step(*size).items()}

    def forward(given):
        return backend.run(Callback("sum", collective, place="device"), table[given["ids"]] * 2)[given["logit_rows"]]

    replay = record(forward, example, backend, (8, 5))
    replay.use_graphs(storage, (8, 5), lambda tokens: step(tokens, 1))
    for _ in range(2):
        assert_near(replay.run(step(7, 3), 1), 2 * table[:3])
    return replay.graphs


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_nccl_is_captured(tmp_path, monkeypatch):
    for name in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    dist.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        group = Group([[0]], torch.device("cuda", 0), 60)
        assert with_graphs(lambda x: group.gather(group.sum(x))[0]).description == "CUDA graphs"
        group.close("The test is over.")
    finally:
        dist.destroy_process_group()


def test_a_collective_that_a_graph_gets_wrong_gives_way_with_one_warning(monkeypatch):
    from regraft.replay.gpu import cuda_graphs

    class Lossy(cuda_graphs.Repeater):
        def capture(self, work, room):
            return lambda: graphs[0]._outputs[0].zero_()

    graphs, make = [], cuda_graphs.StepGraphs.__init__
    monkeypatch.setattr(cuda_graphs, "capturer_for", lambda device: Lossy())
    monkeypatch.setattr(cuda_graphs.StepGraphs, "__init__", lambda self, *x: graphs.append(self) or make(self, *x))
    with pytest.warns(UserWarning, match="gives another result") as caught:
        assert not with_graphs(torch.clone)._graphs
    assert len(caught) == 1


def waiting_for_a_step_that_never_ends():
    group = Group([[0, 1]], torch.device("cpu"), 60)
    group.await_device(lambda: True)
    group._timeout = 0.01
    with pytest.raises(regraft.RankError) as caught:
        group.await_device(lambda: False)
    return "a step has not ended" in str(caught.value)


def test_a_graph_that_waits_for_a_lost_rank_times_out():
    with World(2) as two:
        assert two.same(waiting_for_a_step_that_never_ends)
