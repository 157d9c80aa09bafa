import pytest
import torch

from regraft.kernels import operations as ops
from regraft.kernels.quantized import float8_by_column
from tests.kernels.codes import FORMS, INTEGER_FORMS, every_form, random_codes
from tests.kernels.triton.harness import DEVICE, REFERENCE, assert_near, noise, own_kernels

fused = pytest.importorskip("regraft.kernels.triton.fused_operations")


def check(op, *inputs):
    assert_near(own_kernels().run(op, *inputs), REFERENCE.run(op, *inputs))


@pytest.mark.parametrize("form", INTEGER_FORMS)
@pytest.mark.parametrize(
    ("tokens", "dtype"), [(1, torch.bfloat16), (21, torch.float32), (150, torch.float16), (300, torch.float16)]
)
def test_linear(form, tokens, dtype):
    codes, _ = random_codes(form, 1, 45, 203, DEVICE)
    check(ops.Linear(codes, noise(45) if tokens > 1 else None), noise(tokens, 210, dtype=dtype)[:, :203])


@pytest.mark.parametrize("form", INTEGER_FORMS)
@pytest.mark.parametrize(("tokens", "shared"), [(1, True), (30, False)])
def test_grouped_linear(form, tokens, shared):
    codes, _ = random_codes(form, 3, 37, 141, DEVICE)
    ids = noise(tokens, 4).topk(3).indices  # the last id names no group
    check(ops.GroupedLinear(codes, noise(3, 37)), noise(tokens, 1 if shared else 3, 141), ids)


@every_form
def test_every_format_is_decoded_exactly(form):
    codes, matrices = random_codes(form, 2, 9, 300, DEVICE)
    inputs = torch.arange(5, 300, 19, device=DEVICE)
    x, ids = torch.eye(300, device=DEVICE)[inputs, None], torch.ones_like(inputs)[:, None]
    out = own_kernels().run(ops.GroupedLinear(codes), x, ids)
    torch.testing.assert_close(out[:, 0], matrices[1, :, inputs].T, rtol=1e-6, atol=0)


@every_form
def test_every_format_with_one_row(form):
    codes, _ = random_codes(form, 1, 9, 4400, DEVICE)
    check(ops.Linear(codes), noise(1, 4400, dtype=torch.float16) / 16)


@pytest.mark.skipif(
    DEVICE.type == "cpu" or torch.cuda.get_device_capability() < (8, 9), reason="needs FP8 tensor cores"
)
def test_many_rows_are_multiplied_in_fp8():
    backend, x = own_kernels(), noise(100, 256, dtype=torch.bfloat16)
    op = ops.Linear(backend.quantize(noise(48, 256), float8_by_column(256)), noise(48))
    rounded, scales = fused.RoundToFloat8().reference(x)
    assert_near(backend.run(op, x), REFERENCE.run(op, rounded.float() * scales).bfloat16())
    assert "FP8 products: cuBLAS" in backend.description


def test_rows_are_rounded_to_fp8():
    op, x = fused.RoundToFloat8(), noise(3, 100, dtype=torch.bfloat16) * torch.tensor([[0], [1], [900]], device=DEVICE)
    (actual, scales), (expected, expected_scales) = own_kernels().run(op, x), op.reference(x)
    assert_near(scales, expected_scales)
    assert (actual.float() != expected.float()).sum() < 5


def test_lookup():
    codes, matrices = random_codes(FORMS[2], 1, 45, 203, DEVICE)
    ids = torch.tensor([[44, 0, 7]], device=DEVICE)
    assert torch.equal(own_kernels().run(ops.Lookup(codes), ids), matrices[0][ids])
