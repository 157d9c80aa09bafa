"""A kernel that is wrong on some card gives way to the plain one, with one warning."""

import copy
import functools
import warnings

import pytest
import torch

from tests.engine.harness import assert_matches, ids
from tests.gpu.harness import executor_of, on_triton, reference
from tests.kernels.triton.harness import DEVICE

kernels = pytest.importorskip("regraft.kernels.triton")


@pytest.fixture(autouse=True)
def _trials_run_without_a_gpu(monkeypatch):
    monkeypatch.setattr(kernels, "Trials", lambda enabled, trials=kernels.Trials: trials(True))


def spoil(monkeypatch, module, name, change):
    kernel = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args, **kwargs: change(functools.partial(kernel, **kwargs), *args))


def check(model):
    engine = on_triton(model)
    assert_matches(engine, model, [ids(5), ids(2), ids(1)], new_tokens=3)
    return engine


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_right_kernels_pass(dtype):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "regraft")
        engine = on_triton(copy.deepcopy(reference("jamba")).to(dtype))
        engine.generate([ids(5), ids(2), ids(1)], max_new_tokens=3)
    assert executor_of(engine).replay(True).graphs.failure is None


@pytest.mark.parametrize(
    ("model_type", "module", "name", "change"),
    [
        ("llama", "paged_attention", "paged_attention", lambda kernel, *args: kernel(*args).flip(-1)),
        ("jamba", "products", "products", lambda kernel, *args: kernel(*args) * torch.nan),
        ("llama", "draws", "draw", lambda kernel, logits, rows: kernel(-logits, rows)),
        ("llama", "draws", "draw", lambda kernel, *args: kernel()),
    ],
)
def test_a_wrong_kernel_gives_way(model_type, module, name, change, monkeypatch):
    spoil(monkeypatch, getattr(kernels, module), name, change)
    with pytest.warns(UserWarning, match="not using its kernel") as caught:
        check(reference(model_type))
    assert len([each for each in caught if "regraft" in str(each.message)]) == 1


def test_attention_that_is_wrong_only_in_padded_steps_gives_way_and_is_not_captured(monkeypatch):
    def change(kernel, arrivals, op, *inputs):
        return kernel(arrivals, op, *inputs) + (op.pages.batch.is_padded and op.pages.batch.single_rows[1])

    spoil(monkeypatch, kernels.paged_attention, "paged_attention", change)
    with pytest.warns(UserWarning, match="not using its kernel for paged attention"):
        check(reference("llama"))


def test_a_graph_that_gives_another_result_is_dropped(monkeypatch):
    from regraft.replay.gpu import cuda_graphs

    def capture(self, work, room):
        return lambda: [each.fill_(torch.nan) for each in graphs[-1]._outputs]

    graphs = []
    spoil(monkeypatch, cuda_graphs.StepGraphs, "run", lambda run, self, *args: graphs.append(self) or run(self, *args))
    monkeypatch.setattr(type(cuda_graphs.capturer_for(DEVICE)), "capture", capture)
    with pytest.warns(UserWarning, match="another result from a graph"):
        check(reference("llama"))


def test_attention_that_is_wrong_only_on_long_contexts_gives_way_at_once(monkeypatch):
    def change(kernel, arrivals, op, *inputs):
        return kernel(arrivals, op, *inputs) + any(each.position > 100 for each in op.pages.batch.segments)

    spoil(monkeypatch, kernels.paged_attention, "paged_attention", change)
    with pytest.warns(UserWarning, match="not using its kernel for paged attention"):
        on_triton(reference("llama"))
