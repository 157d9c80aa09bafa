"""Recording and fusion, on small functions of one tensor."""

import functools

import pytest
import torch
from torch.nn import functional

from regraft.kernels import operations as ops
from regraft.replay import UnrecordableError, record
from tests.gpu.harness import executor_of, shared_engine
from tests.kernels.triton.harness import DEVICE, assert_near, filled_pages, noise, own_kernels

TABLE, WEIGHT = noise(150, 48), noise(8)


def inputs(tokens, rows):
    return {"ids": torch.arange(tokens, device=DEVICE), "logit_rows": torch.arange(rows, device=DEVICE) % tokens}


def recorded(function, dtype=torch.float32, sizes=((1, 1), (6, 2))):
    """`function` gets three tensors of [1, tokens, 2, 8]. Its replay must give what it gives."""

    def forward(given):
        ids, rows = given["ids"], given["logit_rows"]
        return function(*TABLE.to(dtype)[ids].view(1, -1, 6, 8).chunk(3, 2)).reshape(len(ids), -1)[rows]

    program = record(forward, inputs, own_kernels(), (12, 9))
    for size in sizes:
        assert_near(program.run(inputs(*size), 1), forward(inputs(*size)))
    return dict(program.fused)


def norm(x, epsilon=1e-5, offset=0):
    wide = x.float()
    return (offset + WEIGHT.to(x.dtype)) * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + epsilon)).to(
        x.dtype
    )


def norm_after_a_write(x, y, z):
    total = x + y
    scale = torch.rsqrt(total.pow(2).mean(-1, keepdim=True))
    total.mul_(2)
    return total * scale


def tanh_gelu(x):
    return 0.5 * x * (1 + torch.tanh(0.7978845608028654 * (x + 0.044715 * x**3)))


FUSED = {
    "norm": (lambda x, y, z: norm(x, 0.3), "RMSNorm"),
    "norm by 1 + weight": (lambda x, y, z: norm(x, offset=1) * 2, "RMSNorm"),
    "norm by division": (lambda x, y, z: x / ((x * x).sum(-1, keepdim=True) + 1e-6).sqrt(), "RMSNorm"),
    "norm of transposed heads": (lambda x, y, z: norm(x.transpose(1, 2)).transpose(1, 2), "RMSNorm"),
    "sum used twice": (lambda x, y, z: (total := x + y) * z - norm(total), "add with RMSNorm"),
    "scaled sum": (lambda x, y, z: norm(torch.add(x, y, alpha=2)), "RMSNorm"),
    "broadcast sum": (lambda x, y, z: norm(x + y[:, :, :1]), "RMSNorm"),
    "silu": (lambda x, y, z: functional.silu(x) * y, "gated activation"),
    "gelu, written out": (lambda x, y, z: y * tanh_gelu(x), "gated activation"),
    "layer norm": (lambda x, y, z: x - x.mean(-1, keepdim=True), None),
    "norm with a bias": (lambda x, y, z: x * (torch.rsqrt(x.pow(2).mean(-1, keepdim=True)) + 1e-3), None),
    "norm across heads": (lambda x, y, z: x * torch.rsqrt(x.pow(2).mean(-2, keepdim=True)), None),
    "epsilon outside the root": (lambda x, y, z: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-6), None),
    "epsilon by the step's size": (lambda x, y, z: norm(x, x.shape[1]), None),
    "norm after a write": (norm_after_a_write, None),
    "nearly silu": (lambda x, y, z: x * torch.sigmoid(1.001 * x) * y, None),
    "silu with a far clamp": (lambda x, y, z: functional.silu(x).clamp(max=1e6) * y, None),
}


@pytest.mark.parametrize(("function", "kind"), FUSED.values(), ids=FUSED)
def test_a_part_is_fused_only_if_it_behaves_as_the_kernel_does(function, kind):
    assert recorded(function) == ({kind: 1} if kind else {})


def test_casts_are_part_of_a_norm():
    assert recorded(lambda x, y, z: norm(x + y), torch.float16) == {"add with RMSNorm": 1}


@pytest.mark.parametrize(("shape", "needs_a_new_recording"), [((8,), False), ((), True)])
def test_a_bias_that_is_still_zero_is_not_fused_away(shape, needs_a_new_recording):
    bias = torch.zeros(shape, device=DEVICE)

    def forward(given):
        return (norm(TABLE[given["ids"], :8]) + bias)[given["logit_rows"]]

    program = record(forward, inputs, own_kernels(), (12, 9))
    bias.add_(1)
    assert program.renew({id(bias)}) != needs_a_new_recording
    if not needs_a_new_recording:
        assert_near(program.run(inputs(6, 2), 1), forward(inputs(6, 2)))


def halves(x, cos, sin):
    return x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin


def pairs_of_a_part(x, cos, sin):
    first, second = x[..., :4:2], x[..., 1:4:2]
    turned = torch.stack([first * cos - second * sin, second * cos + first * sin], -1)
    return torch.cat([turned.flatten(-2), x[..., 4:]], -1)


@pytest.mark.parametrize(
    ("turn", "angles", "found"),
    [(halves, 8, 1), (pairs_of_a_part, 2, 1), (lambda x, cos, sin: halves(x, cos, sin * 1.01), 8, 0)],
)
def test_rotary_embeddings(turn, angles, found):
    backend, pages = own_kernels(), filled_pages([(3, 6)], (4, 2, 8, 8))

    def attend(queries, keys, values):
        cos, sin = values[:, :, :1, :angles].cos(), values[:, :, :1, :angles].sin()
        queries, keys = (
            turn(x.transpose(1, 2), *tables)
            for tables in [(cos.transpose(1, 2), sin.transpose(1, 2))]
            for x in (queries, keys)
        )
        queries, keys = queries[0].transpose(0, 1), keys[0].transpose(0, 1)
        backend.run(ops.CacheWrite(pages), keys, values[0])
        return backend.run(ops.PagedAttention(pages, ops.Scoring(0.3), ops.MaskSpec()), queries)

    assert recorded(attend, sizes=[(6, 6)]).get("rotary with cache write", 0) == found


def test_sizes_constants_and_writes_replay_at_any_size():
    def function(x, y, z):
        total = torch.zeros(8, device=DEVICE)
        total[2:5] += WEIGHT[:3].exp() * float(WEIGHT[0])
        literal = torch.tensor([2.0], device=DEVICE).add_(1)
        return x * total * literal + torch.arange(2 * x.shape[1], device=DEVICE).view(1, -1, 2, 1)

    assert recorded(function, sizes=[(1, 1), (5, 7), (20, 1)]) == {}


@functools.cache
def linear_of(columns, seed, biased):
    weight = own_kernels().pack(noise(columns, 16, dtype=torch.float16, seed=seed) / 4)
    return ops.Linear(weight, noise(columns) if biased else None)


def linear(x, columns, seed=0, biased=False):
    return own_kernels().run(linear_of(columns, seed, biased), x.reshape(-1, 16)).view(1, -1, columns)


def side_by_side(*products):
    return torch.cat(products, -1)


def written_between(x):
    first = linear(x, 8)
    return side_by_side(first, linear(x.mul_(2), 8, 1))


PRODUCTS = {
    "three": (lambda x: side_by_side(linear(x, 8), linear(x, 3, 1, True), linear(x, 5, 2)), {"joined products": 1}),
    "five": (lambda x: side_by_side(*(linear(x, 4, seed) for seed in range(5))), {"joined products": 2}),
    "gated": (
        lambda x: linear(x, 8, 1, True) * functional.silu(linear(x, 8)),
        {"gated activation": 1, "gated products": 1},
    ),
    "gate read twice": (
        lambda x: functional.silu(gate := linear(x, 8)) * linear(x, 8, 1) + gate,
        {"gated activation": 1, "joined products": 1},
    ),
    "up read twice": (
        lambda x: functional.silu(linear(x, 8)) * (up := linear(x, 8, 1)) + up,
        {"gated activation": 1, "joined products": 1},
    ),
    "other rows": (lambda x: side_by_side(linear(x, 8), linear(2 * x, 8)), {}),
    "rows written between": (written_between, {}),
    "product written": (lambda x: side_by_side(linear(x, 8).mul_(2), linear(x, 8, 1)), {}),
}


@pytest.mark.parametrize(("function", "expected"), PRODUCTS.values(), ids=PRODUCTS)
def test_products_of_the_same_rows_are_joined(function, expected):
    function(TABLE.half()[None, :1, :16])  # makes the weights, outside the step
    assert recorded(lambda x, y, z: function((x + y).flatten(2)), torch.float16, [(1, 1), (6, 2), (150, 3)]) == expected


@pytest.mark.parametrize(("axis", "found"), [(1, 1), (2, 0)])
def test_weighted_sums(axis, found):
    def function(x, y, z):
        parts, weights = x[0, :, :, :2].exp(), y[0, :, 0, :2].tanh()
        return (parts.float() * weights.float()[..., None]).sum(axis).half()

    assert recorded(function, torch.float16).get("weighted sum", 0) == found


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, y, z: x * x.sum().item(), "Python code reads"),
        (lambda x, y, z: x * len(x.tolist()), "Python code reads"),
        (lambda x, y, z: x * x[x > 0].sum(), "Python code reads"),
        (lambda x, y, z: x * min(x.shape[1], 10), "change with the number of tokens"),
        (lambda x, y, z: x / x.shape[1] ** 0.5, "change with the number of tokens"),
        (lambda x, y, z: x + y if x.shape[1] < 10 else x, "change with the number of tokens"),
        (lambda x, y, z: x + torch.rand_like(x), "random"),
        (lambda x, y, z: x + WEIGHT.add_(1), "outlasts the step"),
    ],
)
def test_what_cannot_be_replayed_is_named(function, reason):
    with pytest.raises(UnrecordableError, match=reason):
        recorded(function)


@pytest.mark.parametrize(
    ("model_type", "expected"),
    [
        ("llama", {"RMSNorm": 1, "add with RMSNorm": 2, "gated activation": 1, "rotary with cache write": 1}),
        ("jamba", {"RMSNorm": 4, "add with RMSNorm": 4, "gated activation": 3, "weighted sum": 1}),
    ],
)
def test_whole_models_use_the_fused_kernels(model_type, expected):
    engine = shared_engine(model_type)
    assert executor_of(engine).replay(True).fused == expected
    assert all(f"{kind}: Triton" in engine.report.kernels for kind in expected if kind != "RMSNorm")
