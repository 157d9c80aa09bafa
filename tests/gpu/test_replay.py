"""Recording and fusion, on small functions of one tensor."""

import functools

import pytest
import torch
from torch.nn import functional

from regraft.kernels import operations as ops
from regraft.replay import UnrecordableError, record
from tests.engine.harness import ids
from tests.gpu.harness import ON_GPU, SMALL, executor_of, on_triton
from tests.kernels.triton.harness import DEVICE, assert_near, filled_pages, noise, own_kernels
from tests.zoo import tiny_model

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


def router(x, y, z):
    scores = x[0].flatten(1).sigmoid()
    ids = (scores + WEIGHT.repeat(2)).topk(3, sorted=True).indices
    weights = scores.gather(1, ids)
    weights /= weights.sum(-1, keepdim=True)
    return torch.zeros_like(scores).scatter_(1, ids, weights)


def written_through_a_view(x, y, z):
    total = x + y
    total[0].mul_(2)
    total[..., 0].add_(1)
    return total * z


# Each with its number of row programs. A 0 leaves all of it to PyTorch.
ROWS = {
    "norm": (lambda x, y, z: norm(x, 0.3), 1),
    "norm by 1 + weight": (lambda x, y, z: norm(x, offset=1) * 2, 1),
    "norm by division": (lambda x, y, z: x / ((x * x).sum(-1, keepdim=True) + 1e-6).sqrt(), 1),
    "norm of transposed heads": (lambda x, y, z: norm(x.transpose(1, 2)).transpose(1, 2), 1),
    "sum used twice": (lambda x, y, z: (total := x + y) * z - norm(total), 1),
    "scaled sum": (lambda x, y, z: norm(torch.add(x, y, alpha=2)), 1),
    "broadcast sum": (lambda x, y, z: norm(x + y[:, :, :1]), 1),
    "layer norm": (lambda x, y, z: functional.layer_norm(x[..., :7], (7,), WEIGHT[:7], WEIGHT[1:]), 1),
    "norm across heads": (lambda x, y, z: x * torch.rsqrt(x.pow(2).mean(-2, keepdim=True)), 1),
    "weighted sum": (lambda x, y, z: (x[0] * y[0, :, :, 0].softmax(1)[..., None]).sum(1), 1),
    "router": (router, 1),
    "best one": (lambda x, y, z: (best := x[..., :5].max(-1, keepdim=True)).values * best.indices.float(), 1),
    "masks": (lambda x, y, z: x.masked_fill((y > 0) & ~(z <= 0), -2).where(x != y, z).clamp(-1, 0.5), 1),
    "functions": (lambda x, y, z: functional.softplus(9 * x) + y.tanh() - functional.logsigmoid(z) + x.cos(), 1),
    "log-sum-exp": (lambda x, y, z: x[..., :3].logsumexp(-1) - y.log_softmax(-1).amax(-1), 1),
    "nearly silu": (lambda x, y, z: x * torch.sigmoid(1.001 * x) * y, 1),
    "silu with a far clamp": (lambda x, y, z: functional.silu(x).clamp(max=1e6) * y, 1),
    "norm after a write": (norm_after_a_write, 1),
    "written through a view": (written_through_a_view, 2),
    "epsilon by the step's size": (lambda x, y, z: norm(x, x.shape[1]), 2),
    "cut in the middle": (lambda x, y, z: (x + y)[..., 1:] * z[..., :7], 2),
    "cut among programs": (lambda x, y, z: (x.flatten(2).repeat(1, 1, 70) * 3).tanh(), 1),
    "too wide for a program": (lambda x, y, z: x.flatten(2).repeat(1, 1, 3000).mean(-1), 0),
    "across tokens": (lambda x, y, z: x.sum(1, keepdim=True).expand_as(x), 0),
    "large integers": (lambda x, y, z: ((x.long() + 2**40) % 7).cumsum(-1).float(), 1),
}


@pytest.mark.parametrize(("function", "count"), ROWS.values(), ids=ROWS)
def test_small_operations_become_row_programs(function, count):
    assert recorded(function) == ({"row programs": count} if count else {})


def test_a_row_program_rounds_where_the_model_does():
    assert recorded(lambda x, y, z: (norm(x + y) * 60000).isinf().half(), torch.float16)["row programs"]


@pytest.mark.parametrize("function", [lambda x, y, z: functional.silu(x) * y, lambda x, y, z: y * tanh_gelu(x)])
def test_gated_activations(function):
    assert recorded(function) == {"gated activation": 1}


@pytest.mark.parametrize("shape", [(8,), ()])
def test_a_bias_that_is_still_zero_is_not_fused_away(shape):
    bias = torch.zeros(shape, device=DEVICE)

    def forward(given):
        return (norm(TABLE[given["ids"], :8]) + bias)[given["logit_rows"]]

    program = record(forward, inputs, own_kernels(), (12, 9))
    bias.add_(1)
    assert program.renew({id(bias)})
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
    "gated halves": (
        lambda x: functional.silu((halves := linear(x, 12, 0, True).chunk(2, -1))[0]) * halves[1],
        {"gated activation": 1, "gated products": 1},
    ),
    "halves the other way": (
        lambda x: functional.silu((halves := linear(x, 12).chunk(2, -1))[1]) * halves[0],
        {"gated activation": 1},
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
    found = recorded(lambda x, y, z: function((x + y).flatten(2)), torch.float16, [(1, 1), (6, 2), (150, 3)])
    assert found == expected | {"row programs": found["row programs"]}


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


def launches_in_a_step(layers, requests):
    """Kernels and PyTorch's operators alike, in a decode step of a Granite in bfloat16."""
    sizes = {"num_hidden_layers": layers, "residual_multiplier": 0.22, "num_local_experts": 5, "num_experts_per_tok": 2}
    engine = on_triton(tiny_model("granitemoe", **SMALL["llama"] | sizes).bfloat16())
    engine.generate([ids(1, seed) for seed in range(requests)], max_new_tokens=2, progress=False)
    return len(executor_of(engine).replay(True).graphs._graphs[requests, requests, requests, True, False].steps)


@pytest.mark.skipif(ON_GPU, reason="the simulated graph lists its launches")
@pytest.mark.parametrize(("requests", "launches"), [(1, 10), (4, 11)])
def test_a_granite_layer_takes_few_launches(requests, launches):
    assert launches_in_a_step(2, requests) - launches_in_a_step(1, requests) == launches
