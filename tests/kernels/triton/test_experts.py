import pytest
import torch

from regraft.kernels import operations as ops
from tests.kernels.triton.harness import DEVICE, REFERENCE, assert_near, far_apart, noise, own_kernels


@pytest.fixture(autouse=True)
def _with_the_tiles_of_a_gpu(monkeypatch):
    monkeypatch.setattr("regraft.kernels.triton.products.FEWEST_COLUMNS_ON_A_CPU", 0)


def check(matrices, bias, x, ids):
    backend = own_kernels()
    op = ops.GroupedLinear(backend.pack(matrices), bias)
    assert op.weight.data.data_ptr() == matrices.data_ptr()
    assert_near(backend.run(op, x, ids), REFERENCE.run(op, x, ids))


@pytest.mark.parametrize(
    ("tokens", "groups", "choices", "shared", "dtype"),
    [
        (1, 4, 5, True, torch.float32),
        (1, 8, 3, False, torch.float16),
        (7, 5, 2, False, torch.float32),
        (19, 6, 3, True, torch.bfloat16),
        (90, 3, 2, True, torch.float32),
        (530, 3, 2, False, torch.float16),
    ],
)
def test_grouped_linear(tokens, groups, choices, shared, dtype):
    matrices = noise(groups, 45, 141, dtype=dtype) if shared else noise(groups, 141, 45, dtype=dtype).mT
    ids = noise(tokens, groups + 1).topk(choices).indices  # the last id names no group
    check(
        matrices, noise(groups, 45) if shared else None, noise(tokens, 1 if shared else choices, 141, dtype=dtype), ids
    )


def test_all_tokens_to_one_expert_in_float32_from_narrow_weights():
    check(
        noise(4, 30, 30, dtype=torch.bfloat16),
        None,
        noise(37, 1, 30),
        torch.tensor([[2, -1]], device=DEVICE).expand(37, 2),
    )


@pytest.mark.parametrize("tokens", [1, 2])
def test_experts_past_two_to_the_31_elements(tokens):
    matrices = far_apart(3, 20 * 24, torch.float16).unflatten(1, (20, 24)).copy_(noise(3, 20, 24))
    check(matrices, None, noise(tokens, 1, 24, dtype=torch.float16), torch.tensor([[2, 0]] * tokens, device=DEVICE))


@pytest.mark.parametrize("tokens", [9, 1500])
def test_pairs_are_listed_by_expert(tokens):
    op = pytest.importorskip("regraft.kernels.triton.fused_operations").SortByExpert(5)
    ids = noise(tokens, 7).topk(3).indices - 1
    assert torch.equal(own_kernels().run(op, ids), op.reference(ids))
