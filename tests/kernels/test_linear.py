from array import array

import pytest
import torch

from regraft.kernels import operations as ops
from regraft.kernels.cpu import encoding
from tests.kernels.harness import REFERENCE, assert_near, every_dtype, every_level, noise, with_any_threads

pytestmark = [every_level, every_dtype]


@pytest.mark.parametrize("shape", [(1, 1), (16, 2), (37, 51), (3, 70, 33), (2, 64, 128)])
def test_packing_loses_nothing(backend, dtype, shape):
    matrices = noise(*shape).to(dtype)
    expected = matrices.reshape(-1, *shape[-2:])
    for source in (matrices, matrices.mT.contiguous().mT, matrices.repeat_interleave(2, -1)[..., ::2]):
        assert torch.equal(with_any_threads(lambda source=source: backend.unpack(backend.pack(source))), expected)


@pytest.mark.parametrize(
    ("rows", "columns", "depth"),
    [(1, 1, 1), (1, 200, 577), (2, 17, 3), (5, 96, 64), (7, 129, 31), (33, 70, 2051), (401, 83, 130), (20, 1100, 700)],
)
@pytest.mark.parametrize("biased", [False, True])
def test_linear(backend, dtype, rows, columns, depth, biased):
    matrix, x = noise(columns, depth).to(dtype), noise(rows, depth, dtype=dtype, seed=1)
    bias = noise(columns) if biased else None
    op = ops.Linear(backend.pack(matrix), bias)
    expected = REFERENCE.run(ops.Linear(REFERENCE.pack(matrix), bias), x)
    assert_near(with_any_threads(lambda: backend.run(op, x)), expected)


def test_linear_keeps_the_dtype_of_its_input_and_takes_no_rows(backend, dtype):
    out = backend.run(ops.Linear(backend.pack(noise(5, 8).to(dtype))), torch.empty(0, 8, dtype=dtype))
    assert (out.shape, out.dtype) == ((0, 5), dtype)


def test_linear_refuses_rows_of_another_depth(backend, dtype):
    with pytest.raises(ValueError, match=r"shape \(8,\), and got \(9,\)"):
        backend.run(ops.Linear(backend.pack(noise(5, 8).to(dtype))), noise(2, 9))


@pytest.mark.parametrize("depth", [75, 2500])
def test_a_row_does_not_depend_on_its_batch(backend, dtype, depth):
    op, x = ops.Linear(backend.pack(noise(150, depth).to(dtype)), noise(150)), noise(230, depth)
    whole = backend.run(op, x)
    for size in (1, 2, 3, 4, 5, 6, 7, 8, 13, 32):
        assert torch.equal(backend.run(op, x[-size:]), whole[-size:])


def test_few_rows_reach_every_column(backend, dtype):
    """Few rows cut the panels into streams, differently for each number of panels."""
    matrix, x = noise(220, 10).to(dtype), noise(7, 10)
    whole = backend.run(ops.Linear(backend.pack(matrix)), x)
    for columns in range(8, 220, 8):
        op = ops.Linear(backend.pack(matrix[:columns]))
        for rows in (1, 2, 3):
            assert torch.equal(backend.run(op, x[:rows]), whole[:rows, :columns])


def test_a_nan_stays_in_its_row(backend, dtype):
    x = noise(9, 33)
    x[4, 0] = torch.nan
    out = backend.run(ops.Linear(backend.pack(noise(20, 33).to(dtype))), x)
    assert torch.equal(out.isnan(), (torch.arange(9) == 4)[:, None].expand(9, 20))


@pytest.mark.parametrize("rows", [1, 9, 300])
def test_siblings_give_what_each_gives_alone(backend, dtype, rows):
    siblings = [ops.Linear(backend.pack(noise(columns, 90).to(dtype)), noise(columns)) for columns in (100, 7, 64)]
    x = noise(rows, 90)

    def together():
        outs = torch.full((rows, 171), torch.nan).split([100, 7, 64], 1)
        words = encoding.linears(siblings, [encoding.Rows.of(out) for out in outs], encoding.Rows.of(x))
        backend.run_program(array("q", words))
        return torch.cat(outs, 1)

    assert torch.equal(with_any_threads(together), torch.cat([backend.run(op, x) for op in siblings], 1))


@pytest.mark.parametrize(("tokens", "groups", "choices"), [(1, 8, 3), (19, 32, 8), (330, 3, 2)])
@pytest.mark.parametrize("shared_input", [True, False])
def test_grouped_linear(backend, dtype, tokens, groups, choices, shared_input):
    matrices, bias = noise(groups, 75, 41).to(dtype), noise(groups, 75) if shared_input else None
    x = noise(tokens, 1 if shared_input else choices, 41, dtype=dtype)
    ids = noise(tokens, groups + 1).topk(choices).indices  # the last id names no group
    op = ops.GroupedLinear(backend.pack(matrices), bias)
    out = with_any_threads(lambda: backend.run(op, x, ids))
    assert_near(out, REFERENCE.run(ops.GroupedLinear(REFERENCE.pack(matrices), bias), x, ids))
    assert torch.equal(backend.run(op, x[-1:], ids[-1:]), out[-1:])


@pytest.mark.parametrize(
    ("rows", "columns", "depth", "activation"),
    [(1, 208, 77, "silu"), (4, 16, 3, "gelu"), (33, 80, 2051, "gelu_tanh"), (230, 1104, 130, "silu")],
)
def test_gated_linears(backend, dtype, rows, columns, depth, activation):
    matrices, x = noise(2, columns, depth).to(dtype) / 8, noise(rows, depth, dtype=dtype)

    def gated(backend):
        return ops.Gated(*(ops.Linear(backend.pack(matrix)) for matrix in matrices), 0, 0, columns, activation)

    op = gated(backend)
    out = with_any_threads(lambda: backend.run(op, x))
    assert_near(out, REFERENCE.run(gated(REFERENCE), x))
    assert torch.equal(backend.run(op, x[-1:]), out[-1:])


@pytest.mark.parametrize("tokens", [1, 150])
@pytest.mark.parametrize("firsts", [(0, 96), (96, 16)])
def test_gated_experts(backend, dtype, tokens, firsts):
    matrices, x = noise(5, 181, 41).to(dtype) / 8, noise(tokens, 1, 41, dtype=dtype)
    ids = noise(tokens, 6).topk(3).indices  # the last id names no group

    def gated(backend):
        experts = ops.GroupedLinear(backend.pack(matrices))
        return backend.run(ops.Gated(experts, experts, *firsts, 80, "silu"), x, ids)

    assert_near(with_any_threads(lambda: gated(backend)), gated(REFERENCE))


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("shape", [(1,), (50,), (4, 3)])
def test_lookup(backend, dtype, packed, shape):
    table = noise(37, 60).to(dtype)[:, :51]
    ids = (torch.arange(torch.Size(shape).numel()) * 36 % 37).view(shape)
    op = ops.Lookup(backend.pack(table) if packed else ops.Weight.plain(table))
    out = with_any_threads(lambda: backend.run(op, ids))
    torch.testing.assert_close(out, REFERENCE.run(ops.Lookup(REFERENCE.pack(table)), ids), rtol=0, atol=0)


def test_lookup_outside_the_table_gives_nan(backend, dtype):
    assert backend.run(ops.Lookup(backend.pack(noise(5, 8).to(dtype))), torch.tensor([-1, 5])).isnan().all()


def test_take_rows(backend, dtype):
    x, rows = noise(20, 35).to(dtype), torch.tensor([19, 0, 7, 7])
    out = with_any_threads(lambda: backend.run(ops.TakeRows(), rows, x))
    torch.testing.assert_close(out, REFERENCE.run(ops.TakeRows(), rows, x), rtol=0, atol=0)
