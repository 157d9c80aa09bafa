import dataclasses

import gguf
import pytest
import torch
from torch.nn import functional

from regraft.kernels import operations as ops
from regraft.kernels.cpu.panels import CodePanels
from regraft.kernels.memory import Slabs
from regraft.kernels.quantized import ROUNDED, Codes, Feedback, floats, gather_rows, quantize
from regraft.kernels.quantized.gguf_blocks import GGUF_TYPES, from_blocks
from tests.kernels.codes import FORMS, INTEGER_FORMS, every_form, random_codes
from tests.kernels.harness import REFERENCE, assert_near, every_dtype, every_level, noise, with_any_threads

WITH_BYTE_DOTS = ("amx", "avx512", "avxvnni", "dotprod", "i8mm")
every_format = pytest.mark.parametrize("format", ROUNDED.values(), ids=ROUNDED)


def rounded(x, weight, backend, group=0):
    """What the native kernels make of their inputs."""
    format, has_byte_dots = weight.format, backend.description.split()[1] in WITH_BYTE_DOTS
    if format.float8:
        return x.bfloat16().float() if backend.rounds_inputs(torch.bfloat16) else x
    as_bytes = has_byte_dots if format.name in ("Q8_0", "IQ4_NL", "IQ4_XS") else format.name not in ("int8", "NF4")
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
@pytest.mark.parametrize(
    ("form", "columns", "depth"),
    [(form, 83, 300) for form in FORMS]
    + [(form, *size) for form in INTEGER_FORMS for size in [(5, 7), (16, 32), (83, 203), (160, 2100)]]
    + [(form, 5, 7) for form in ("Q6_K", "FP8 blocks", "NVFP4 divided")],
    ids=str,
)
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
@pytest.mark.parametrize("form", [*INTEGER_FORMS, "Q4_K", "NVFP4 divided", "FP8 blocks"], ids=str)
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
@pytest.mark.parametrize("form", ["Q4_K", "Q8_0", "FP8 blocks"])
@pytest.mark.parametrize("grouped", [False, True])
def test_a_gate_in_the_product(backend, form, grouped):
    weight = backend.pack_codes(random_codes(form, 3 if grouped else 1, 112, 300)[0])
    product = ops.GroupedLinear(weight) if grouped else ops.Linear(weight)
    inputs = [noise(15, 1, 300) / 99, noise(15, 3).topk(2).indices] if grouped else [noise(15, 300) / 99]
    gated = dataclasses.replace(product, weight=weight.gated(ops.Gated(product, product, 64, 16, 48, "silu")))
    out, both = with_any_threads(lambda: backend.run(gated, *inputs)), backend.run(product, *inputs)
    assert_near(out, functional.silu(both[..., 64:]) * both[..., 16:64])
    assert torch.equal(backend.run(gated, *(each[:1] for each in inputs)), out[:1])


@every_level
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_float8_has_its_value(backend, dtype):
    codes = torch.arange(256, dtype=torch.uint8)
    weight = codes.where(codes.view(dtype).float().isfinite(), 0).view(dtype).view(8, 32)
    op = ops.Linear(backend.pack_codes(floats.fp8(weight, torch.ones(1, 1), weight.shape)))
    assert torch.equal(backend.run(op, torch.eye(32)), weight.float().T)


@every_level
@pytest.mark.parametrize("name", GGUF_TYPES)
def test_no_sum_of_extreme_blocks_overflows(backend, name):
    kind = gguf.GGMLQuantizationType[name]
    length, size = gguf.GGML_QUANT_SIZES[kind]
    codes = from_blocks(torch.zeros(3, size, dtype=torch.uint8), name)
    for part, tensor in codes.parts.items():
        tensor.copy_(torch.tensor([[0], [0x77], [0xFF]]) if part == "data" else torch.ones(()))
    x = torch.tensor([[1.0, 1, 1, 1], [-1, -1, -1, -1], [1, 1, -1, -1]]).repeat(1, length // 4)
    assert_near(backend.run(ops.Linear(backend.pack_codes(codes)), x), x @ codes.dequantized()[0].T)


@every_level
@pytest.mark.parametrize("bits", [4, 8])
def test_no_integer_sum_overflows(backend, bits):
    half, alternate = 1 << bits - 1, torch.arange(64) // torch.tensor([64, 1, 2, 4])[:, None] % 2
    codes = torch.cat([alternate, 1 - alternate]) * (2 * half - 1) - half
    weight = Codes.of(codes.to(torch.int8)[None], bits, 64, torch.ones(1, 8, 1), None, None)
    x = torch.cat([2.0 * alternate - 1, 1 - 2.0 * alternate])
    assert_near(backend.run(ops.Linear(backend.pack_codes(weight)), x), x @ codes.float().T)


@every_level
@pytest.mark.parametrize("form", [*FORMS[:2], "Q6_K", "NF4"], ids=str)
def test_a_row_that_is_not_finite_shows_and_stays_apart(backend, form):
    op, x = ops.Linear(backend.pack_codes(random_codes(form, 1, 20, 70)[0])), noise(5, 70)
    clean = backend.run(op, x)
    x[0, 3], x[1, 69], x[2], x[3] = torch.nan, torch.inf, 0, x[3] * 1e-40
    out = backend.run(op, x)
    assert not out[:2].isfinite().any()
    assert not out[2:4].any()
    assert torch.equal(out[4], clean[4])


@every_form
def test_rows_are_gathered_and_inputs_taken(form):
    (codes, matrices), (other, more) = random_codes(form, 3, 21, 600), random_codes(form, 1, 5, 600)
    rows = torch.tensor([[41, 21, 30], [67, 63, 64]])
    expected = torch.cat([matrices.flatten(0, 1), more[0]])[rows]
    assert torch.equal(gather_rows([codes, other], rows).dequantized(), expected)
    if codes.order is not None:
        with pytest.raises(ValueError, match="in different activation orders"):
            gather_rows([codes], torch.tensor([[0, 21]]))
        with pytest.raises(ValueError, match="in activation order"):
            codes.take_inputs([range(64)])
        return
    for runs in [range(256, 512)], [range(288, 352), range(32), range(576, 600)]:
        taken = codes.take_inputs(runs).dequantized()
        assert torch.equal(taken, matrices[..., [at for run in runs for at in run]])


@pytest.mark.parametrize("name", GGUF_TYPES)
def test_blocks_keep_their_size(name):
    blocks = torch.zeros(16, 8 * gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]][1], dtype=torch.uint8)
    assert CodePanels.of(from_blocks(blocks, name), Slabs()).data.nbytes <= 1.04 * blocks.nbytes


def test_what_does_not_fit_is_refused():
    pairs, eight = torch.zeros(4, 16, dtype=torch.uint8), torch.zeros(4, 96).to(torch.float8_e4m3fn)
    first, second = (random_codes(name, 1, 5, 600)[0] for name in ("Q4_K", "Q6_K"))
    for cause, make in {
        "not whole blocks of Q4_0": lambda: from_blocks(pairs, "Q4_0"),
        "do not fit": lambda: floats.mxfp4(pairs, pairs),
        "do not fit .4, 96. codes": lambda: floats.fp8(eight, torch.ones(2, 2), (4, 64)),
        "for 48 inputs": lambda: floats.fp8(eight, torch.ones(1, 2), (4, 48)),
        "NaN in its codes": lambda: floats.fp8((eight.float() / 0).to(eight.dtype), torch.ones(1, 1), (4, 96)),
        "in different formats": lambda: gather_rows([first, second], torch.tensor([[0, 5]])),
        "multiples of 32": lambda: second.take_inputs([range(16, 64)]),
    }.items():
        with pytest.raises(ValueError, match=cause):
            make()


@every_format
def test_the_error_of_quantising(format):
    matrices = noise(2, 50, 256)
    error = (quantize(matrices, format).dequantized() - matrices).square().mean().sqrt()
    # Steps from the extreme value alone, with no search, give 0.095, 0.0473 and 0.0236.
    assert error < {4: 0.092, 5: 0.046, 6: 0.0232, 8: 0.0062}[format.bits]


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
    differs = actual != expected
    differs[0, 2] = False  # in a constant row, every stretch ties
    assert differs.float().mean() < 0.005  # sums in another order can break a tie the other way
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


@every_level
@every_format
@pytest.mark.parametrize(("rows", "columns", "depth"), [(1, 5, 70), (43, 83, 300)])
def test_products_with_rounded_weights(backend, format, rows, columns, depth):
    """Inputs that are whole steps in any block lose nothing to their rounding, whether that is to 8 bits or to 12."""
    op, x = ops.Linear(backend.quantize(noise(columns, depth), format), noise(columns)), noise(rows, depth).sign()
    out = with_any_threads(lambda: backend.run(op, x))
    assert_near(out, x @ backend.unpack(op.weight)[0].T + op.bias)
    assert torch.equal(backend.run(op, x[-1:]), out[-1:])
    x = noise(rows, depth, seed=1)
    assert_near(backend.run(op, x), x @ backend.unpack(op.weight)[0].T + op.bias, 0.02)


@every_level
@pytest.mark.parametrize("groups", [1, 2])
def test_weights_make_up_for_each_others_errors(backend, groups):
    matrices, x = noise(2, 40, 200), noise(groups, 900, 12) @ noise(12, 200) + noise(groups, 900, 200)
    blocks = functional.pad(x, (0, 56)).unflatten(2, (2, 128)).transpose(1, 2)
    feedback, weight = (
        Feedback.of(blocks.mT @ blocks, torch.full((groups,), 900)),
        backend.quantize(matrices, ROUNDED[4]),
    )

    def error(rounded):
        return (x @ (rounded - matrices).mT).norm().item()

    def again():
        backend.requantize(weight, matrices, feedback)
        return backend.unpack(weight)

    plain, expected = error(backend.unpack(weight)), error(quantize(matrices, ROUNDED[4], feedback).dequantized())
    assert error(with_any_threads(again)) == pytest.approx(expected, rel=0.03)
    assert expected < 0.6 * plain
