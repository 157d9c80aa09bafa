import pytest
import torch

from regraft.kernels import operations as ops
from tests.kernels.triton.harness import REFERENCE, assert_near, far_apart, noise, own_kernels

fused = pytest.importorskip("regraft.kernels.triton.fused_operations")


@pytest.fixture(autouse=True)
def _with_several_tiles(monkeypatch):
    monkeypatch.setattr("regraft.kernels.triton.products.FEWEST_COLUMNS_ON_A_CPU", 16)


@pytest.mark.parametrize(
    ("rows", "depth", "widths", "biased", "activation", "dtype"),
    [
        (1, 2100, (21,), False, None, torch.bfloat16),
        (1, 51, (7, 1, 30), True, None, torch.float16),
        (1, 64, (19, 19), True, "gelu", torch.float16),
        (2, 300, (33, 5), False, None, torch.float16),
        (16, 7, (9, 40, 3), True, None, torch.bfloat16),
        (13, 528, (37, 37), False, "silu", torch.bfloat16),
        (27, 130, (45, 45), True, "relu", torch.float16),
    ],
)
def test_products(rows, depth, widths, biased, activation, dtype):
    backend = own_kernels()
    weights = tuple(backend.pack(noise(width, depth, dtype=dtype, seed=seed)) for seed, width in enumerate(widths))
    op = fused.Products(weights, noise(sum(widths)) if biased else None, activation)
    x = noise(rows, 2, depth, dtype=dtype, seed=7)[:, 1]
    assert_near(backend.run(op, x), op.reference(x))


@pytest.mark.parametrize(
    ("rows", "transposed", "dtype", "provider"),
    [
        (3, False, torch.float16, "Triton"),
        (300, False, torch.float16, "cuBLAS"),
        (3, True, torch.float16, "cuBLAS"),
        (3, False, torch.float32, "cuBLAS"),
    ],
)
def test_which_linears_the_kernel_takes(rows, transposed, dtype, provider):
    backend, matrix, x = own_kernels(), noise(24, 24, dtype=dtype), noise(rows, 24, dtype=dtype, seed=1)
    op = ops.Linear(backend.pack(matrix.T if transposed else matrix), noise(24))
    assert_near(backend.run(op, x), REFERENCE.run(op, x))
    assert backend.served == {"dense products": {provider}}


def test_rows_past_two_to_the_31_elements():
    x = far_apart(3, 32, torch.float16).copy_(noise(3, 32))
    op = fused.Products((own_kernels().pack(noise(20, 32, dtype=torch.float16)),))
    assert_near(own_kernels().run(op, x), op.reference(x))
