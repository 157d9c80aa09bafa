import pytest
import torch
from torch.nn import functional

from regraft.kernels import operations as ops
from regraft.kernels.quantized import FORMATS, Codes, quantize
from tests.kernels.codes import FORMS, every_form, random_codes
from tests.kernels.harness import REFERENCE, assert_near, every_dtype, every_level, noise, with_any_threads

every_format = pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)


def rounded(x, weight, backend, group=0):
    """What the native kernels make of their inputs."""
    format, has_vnni = weight.format, backend.rounds_inputs(torch.bfloat16)
    if format.float8:
        return x.bfloat16().float() if has_vnni else x
    as_bytes = has_vnni if format.name in ("Q8_0", "IQ4_NL", "IQ4_XS") else format.name not in ("int8", "NF4")
    order = torch.arange(weight.depth) if weight.order is None else weight.order[group].long()
    blocks = functional.pad(x[..., order], (0, -weight.depth % 32)).unflatten(-1, (-1, 32))
    factor = torch.tensor(127 if as_bytes else 2047) / blocks.abs().amax(-1, keepdim=True)
    return ((blocks * factor).round() / factor).flatten(-2)[..., order.argsort()]


@every_form
def test_the_reference_multiplies_by_what_the_codes_stand_for(form):
    codes, matrices = random_codes(form, 3, 21, 200)
    assert torch.equal(REFERENCE.unpack(codes), matrices)
    x, ids, plain = noise(4, 2, 200), torch.tensor([[0, 2], [1, 3], [2, 0], [1, 1]]), ops.Weight.plain(matrices)
    for operation, inputs in [(ops.Linear, [x[:, 0]]), (ops.GroupedLinear, [x, ids]), (ops.Lookup, [ids])]:
        assert_near(REFERENCE.run(operation(codes), *inputs), REFERENCE.run(operation(plain), *inputs))


@every_level
@every_form
@pytest.mark.parametrize(("columns", "depth"), [(5, 7), (16, 32), (83, 203), (160, 2100)])
def test_linear(backend, form, columns, depth):
    codes, matrices = random_codes(form, 1, columns, depth)
    op, x = ops.Linear(backend.pack_codes(codes), noise(columns)), noise(130, depth)
    out = with_any_threads(lambda: backend.run(op, x))
    assert_near(out, rounded(x, codes, backend) @ matrices[0].T + op.bias)
    for rows in range(10):
        assert torch.equal(backend.run(op, x[rows : 2 * rows]), out[rows : 2 * rows])
    assert torch.equal(backend.unpack(op.weight), matrices)
    ids = torch.tensor([[0, columns - 1], [columns // 2, 1]])
    assert torch.equal(backend.run(ops.Lookup(op.weight), ids), matrices[0][ids])
    assert backend.run(ops.Lookup(op.weight), torch.tensor([columns])).isnan().all()


@every_level
@every_form
@pytest.mark.parametrize("shared", [True, False])
def test_grouped_linear(backend, form, shared):
    codes, matrices = random_codes(form, 5, 45, 141)
    op, x = ops.GroupedLinear(backend.pack_codes(codes), noise(5, 45)), noise(19, 1 if shared else 3, 141)
    ids = noise(19, 6).topk(3).indices  # the last id names no group
    expected = torch.zeros(19, 3, 45)
    for group in range(5):
        inputs = rounded(x.expand(-1, 3, -1)[ids == group], codes, backend, group)
        expected[ids == group] = inputs @ matrices[group].T + op.bias[group]
    out = with_any_threads(lambda: backend.run(op, x, ids))
    assert_near(out, expected)
    assert torch.equal(with_any_threads(lambda: backend.run(op, x[7:8], ids[7:8])), out[7:8])
    assert torch.equal(backend.unpack(op.weight.first(2)), matrices[:2])


@every_level
@pytest.mark.parametrize("bits", [4, 8])
def test_no_integer_sum_overflows(backend, bits):
    half, alternate = 1 << bits - 1, torch.arange(64) // torch.tensor([64, 1, 2, 4])[:, None] % 2
    codes = torch.cat([alternate, 1 - alternate]) * (2 * half - 1) - half
    weight = Codes.of(codes.to(torch.int8)[None], bits, 64, torch.ones(1, 8, 1), None, None)
    x = torch.cat([2.0 * alternate - 1, 1 - 2.0 * alternate])
    assert_near(backend.run(ops.Linear(backend.pack_codes(weight)), x), x @ codes.float().T)


@every_level
@pytest.mark.parametrize("form", FORMS[:2])
def test_a_row_that_is_not_finite_shows_and_stays_apart(backend, form):
    op, x = ops.Linear(backend.pack_codes(random_codes(form, 1, 20, 70)[0])), noise(5, 70)
    clean = backend.run(op, x)
    x[0, 3], x[1, 69], x[2], x[3] = torch.nan, torch.inf, 0, x[3] * 1e-40
    out = backend.run(op, x)
    assert not out[:2].isfinite().any()
    assert not out[2:4].any()
    assert torch.equal(out[4], clean[4])


@every_format
def test_the_error_of_quantising(format):
    matrices = noise(2, 50, 256)
    error = (quantize(matrices, format).dequantized() - matrices).square().mean().sqrt()
    assert error < {4: 0.073, 8: 0.0062}[format.bits]  # 15 steps from the least to the greatest value give 0.078


@every_level
@every_format
@every_dtype
@pytest.mark.parametrize("transposed", [False, True])
def test_native_quantising_is_the_references(backend, format, dtype, transposed):
    matrices = noise(3, 171, 37).to(dtype).mT if transposed else noise(3, 37, 171).to(dtype)
    matrices[1, 5], matrices[2, 7, 100] = 0, 30
    matrices[0, 2] = -0.375
    actual = with_any_threads(lambda: backend.unpack(backend.quantize(matrices, format)))
    expected = quantize(matrices, format).dequantized()
    assert (actual != expected).float().mean() < 0.005  # sums in another order can break a tie the other way
    assert (actual - matrices).norm() <= 1.001 * (expected - matrices).norm()
    assert not actual[1, 5].any()
    assert_near(actual[0, 2], matrices[0, 2].float(), 0.01)


@every_level
@every_format
def test_a_nan_in_a_weight_is_not_hidden(backend, format):
    matrix = noise(16, 64)
    matrix[3, 40] = torch.nan
    for each in (backend, REFERENCE):
        out = each.run(ops.Linear(each.quantize(matrix, format)), noise(1, 64))
        assert out[0].isnan().nonzero().tolist() == [[3]]
