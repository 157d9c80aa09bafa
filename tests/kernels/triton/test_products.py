import pytest
import torch

from regraft.kernels import operations as ops
from tests.kernels.codes import INTEGER_FORMS, random_codes
from tests.kernels.triton.harness import DEVICE, REFERENCE, assert_near, far_apart, noise, own_kernels

fused = pytest.importorskip("regraft.kernels.triton.fused_operations")
products = pytest.importorskip("regraft.kernels.triton.products")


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


@pytest.mark.parametrize(("rows", "splits"), [(5, 2), (40, 4)])
def test_a_depth_that_is_split(rows, splits, monkeypatch):
    monkeypatch.setattr("regraft.kernels.triton.products._tile", lambda *_: products.Tile(32, 32, 64, 4, 2, splits))
    backend, x = own_kernels(), noise(rows, 300, dtype=torch.float16)
    op = fused.Products(tuple(backend.pack(noise(n, 300, dtype=torch.float16, seed=n)) for n in (50, 9)), noise(59))
    for _ in range(2):  # the counters must be left at zero
        assert_near(backend.run(op, x), op.reference(x))


@pytest.mark.parametrize("form", [None, INTEGER_FORMS[0], INTEGER_FORMS[4], "FP8 channels"], ids=str)
@pytest.mark.parametrize("tokens", [1, 2, 9])
@pytest.mark.parametrize("with_experts", [False, True])
def test_a_gate_between_the_halves_of_one_weight(form, tokens, with_experts):
    groups, backend = 9 if with_experts else 1, own_kernels()
    weight = (
        random_codes(form, groups, 38, 200, DEVICE)[0]
        if form
        else backend.pack(noise(groups, 38, 200, dtype=torch.bfloat16))
    )
    op = fused.Products((weight,), noise(groups, 38).squeeze(0), "silu")
    x = noise(tokens, 200, dtype=torch.bfloat16) / 8
    inputs = (x[:, None], noise(tokens, 10).topk(2).indices) if with_experts else (x,)
    assert_near(backend.run(op, *inputs), op.reference(*inputs))
