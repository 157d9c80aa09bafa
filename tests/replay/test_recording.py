"""Each function is recorded on 3 tokens and 2 logit rows, and must then give PyTorch's result for any other step."""

import random

import pytest
import torch
from torch.nn import functional as F

import regraft
from regraft.kernels.cpu import CpuBackend, levels
from regraft.kernels.operations import Gated, Linear, Lookup, TakeRows, Weight
from regraft.replay import UnrecordableError, as_tensors, record
from tests.zoo import tiny_model

WIDTH = 36  # no multiple of a vector's length
generator = torch.Generator().manual_seed(0)
TABLE, MATRIX, VECTOR = (torch.randn(*shape, generator=generator) for shape in ((50, WIDTH), (WIDTH, WIDTH), (WIDTH,)))


def heads(x):
    return x.view(len(x), 3, 12)


def rotary(x, positions):
    angles = positions[:, None].float() * VECTOR[:6]
    cos, sin = (torch.cat([part, part], -1)[None] for part in (angles.cos(), angles.sin()))
    x = heads(x).transpose(0, 1)
    return (x * cos + torch.cat([-x[..., 6:], x[..., :6]], -1) * sin).transpose(0, 1)


def complex_rotary(x, positions):
    angles = positions[:, None].float() * VECTOR[:18]
    return torch.view_as_real(
        torch.view_as_complex(x.view(-1, 18, 2)) * (torch.polar(torch.ones_like(angles), angles) * 2)
    )


def in_place(x, positions):
    out = x.new_zeros(len(x), 50)
    out[:, 3:39] = x
    alias = out[:, 10:20]
    out.mul_(2).add_(1)
    alias.clamp_(min=0)
    out[:, 30:34] = VECTOR[:4]
    out[out < -1] = 7
    return out


def grouped_router(x, positions):
    scores = x.sigmoid()
    best = heads(scores + VECTOR).topk(2, dim=-1)[0].sum(-1).topk(2, dim=-1)[1]
    allowed = torch.zeros(len(x), 3).scatter_(1, best, 1)[..., None].expand(-1, 3, 12).reshape(-1, WIDTH)
    chosen = scores.masked_fill(~allowed.bool(), 0).topk(5, dim=-1)[1]
    return torch.cat([scores.gather(1, chosen), chosen.float()], 1)


def unused_mixing(x, positions):
    x.mean(0).cumsum(0)
    return x + 1


FUNCTIONS = {
    "rms norm": lambda x, _: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + VECTOR),
    "layer norm": lambda x, _: F.layer_norm(heads(x), (12,), VECTOR[:12], VECTOR[12:24]),
    "activations": lambda x, _: F.silu(x) + F.gelu(x) + F.gelu(x, approximate="tanh") + F.softplus(x, 2) + x.erf(),
    "arithmetic": lambda x, _: (3 - x).abs().sqrt().log1p() + x.tanh() ** 3 + 2**x + x.exp().reciprocal() - x.relu(),
    "logarithms": lambda x, _: F.logsigmoid(9 * x) + (40 * x).logsumexp(-1, keepdim=True),
    "rounding": lambda x, _: (4 * x).round() + (x * 4).to(torch.float8_e4m3fn).float(),
    "signs": lambda x, _: x.flip(1).copysign(x * 0) + x.copysign(x.flip(1)),
    "softmax": lambda x, _: heads(x).softmax(1) + heads(x).log_softmax(-1),
    "statistics": lambda x, _: torch.stack([x.var(-1), x.std(-1, correction=0), x.norm(dim=-1), x.amax(-1)], 1),
    "extremes": lambda x, _: torch.cat([x.sort(-1)[0], x.min(-1, keepdim=True)[0], x.argmax(-1)[:, None].float()], 1),
    "comparisons": lambda x, _: torch.where((x > 0) & (x <= 1) | (x != x.floor()) & (x < -1), x, -x),
    "integers": lambda x, at: x + (at // 3 + at % 4 + (x[:, 0] * 3).long())[:, None],
    "interleaved": lambda x, _: torch.stack([-x[:, 1::2], x[:, ::2]], -1).flatten(1) * x,
    "moves": lambda x, _: F.pad(x.flip(1).roll(5, 1), (2, 3), value=0.5).repeat(1, 2)[:, torch.tensor([80, 1, 7, 7])],
    "products": lambda x, _: (
        torch.addmm(VECTOR, x, MATRIX) + (MATRIX @ x.T).T + (heads(x) @ MATRIX[:12, :12]).flatten(1)
    ),
    "a matrix for each head": lambda x, _: torch.bmm(heads(x).transpose(0, 1), MATRIX.view(3, 12, -1)).transpose(0, 1),
    "weighted sums": lambda x, _: sum((heads(x) * w).sum(1) for w in (x[:, :3, None], heads(x), VECTOR.view(3, 12))),
    "two activations": lambda x, _: heads(x) @ heads(x).mT,
    "tables": lambda x, at: x + TABLE[at] + F.embedding(at + 1, TABLE),
    "float16": lambda x, _: ((x * 3e4).half() * 1.5).float().clamp(-1e5, 1e5) / 1e4,
    "no rule": lambda x, _: torch.atan(x) * 2,
    "rotary": rotary,
    "complex rotary": complex_rotary,
    "in place": in_place,
    "grouped router": grouped_router,
    "unused mixing": unused_mixing,
}


def recorded(function, level="portable"):
    backend = CpuBackend(level)

    def forward(inputs):
        out = function(backend.run(Lookup(Weight.plain(TABLE)), inputs["ids"]), inputs["positions"])
        return backend.run(TakeRows(), inputs["logit_rows"], out.reshape(len(inputs["ids"]), -1))

    example = as_tensors(named([4, 9, 2], [0, 1, 2], [0, 2]), backend.device)
    replay = record(forward, lambda tokens, rows: example, backend, (40, 40))
    return lambda inputs: forward(as_tensors(inputs, backend.device)), replay


def named(ids, positions, logit_rows):
    return {"ids": ids, "positions": positions, "logit_rows": logit_rows}


@pytest.mark.parametrize("level", levels.available())
@pytest.mark.parametrize("name", FUNCTIONS)
def test_replay_equals_pytorch(name, level):
    forward, program = recorded(FUNCTIONS[name], level)
    assert program.batch_invariant == (name != "no rule")
    rng = random.Random(0)
    for tokens, rows in ((1, 1), (40, 40), (17, 5), (2, 0)):
        inputs = named(*(rng.choices(range(49), k=tokens) for _ in range(2)), sorted(rng.sample(range(tokens), rows)))
        actual = program.run(inputs, 1)
        assert len(actual) == rows
        if rows:
            torch.testing.assert_close(actual, forward(inputs), atol=3e-5, rtol=3e-5)


GATES = {  # of the halves of one product and of two others; and whether it can be one kernel
    "halves": (lambda a, b, c, d: F.silu(a) * b, True),
    "the gate second": (lambda a, b, c, d: a * F.gelu(b), True),
    "two weights": (lambda a, b, c, d: F.gelu(c, approximate="tanh") * a, True),
    "one half twice": (lambda a, b, c, d: F.silu(a) * a, True),
    "another input": (lambda a, b, c, d: F.silu(c) * d, False),
    "the gate used again": (lambda a, b, c, d: F.silu(a) * b + a, False),
    "the activation used again": (lambda a, b, c, d: (gate := F.silu(a)) * b + gate, False),
    "parts of panels": (lambda a, b, c, d: F.silu(a[:, 8:24]) * b[:, :16], False),
    "interleaved": (lambda a, b, c, d: F.silu(a[:, ::2]) * a[:, 1::2], False),
    "reordered": (lambda a, b, c, d: F.silu(a).flip(1) * b, False),
}


@pytest.mark.parametrize("name", GATES)
def test_a_gate_joins_its_products_only_where_that_changes_nothing(name):
    function, joins = GATES[name]
    backend = CpuBackend("portable")
    both, *others = (
        Linear(backend.pack(matrix / 8)) for matrix in (torch.cat([TABLE, MATRIX[:14]]), MATRIX[:32], TABLE[:32])
    )
    forward, program = recorded(
        lambda x, _: function(*backend.run(both, x).chunk(2, 1), backend.run(others[0], x), backend.run(others[1], -x))
    )
    inputs = named(*[list(range(20))] * 3)
    torch.testing.assert_close(program.run(inputs, 1), forward(inputs))
    assert any(isinstance(bundle[0], Gated) for bundle in program.bundles) == joins


COUNTER = torch.zeros(())


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x, _: x - x.mean(0), "different tokens"),
        (lambda x, _: x + x.roll(1, 0), "different tokens"),
        (lambda x, _: x[:1].expand_as(x), "different tokens"),
        (lambda x, _: x + torch.arange(len(x))[:, None], "place in the row"),
        (lambda x, _: x if x[0, 0] > 0 else -x, "Python code reads"),
        (lambda x, at: x * at.tolist()[0], "Python code reads"),
        (lambda x, _: x + torch.rand(WIDTH), "random"),
        (lambda x, _: x + COUNTER.add_(1), "outlasts the step"),
        (lambda x, _: x.double().sin().float(), "float64"),
        (lambda x, at: x + ((at + 1) * 123456789 % 7)[:, None], "integers"),
        (lambda x, _: x.cumprod(1), "no rule for aten.cumprod"),
    ],
)
def test_what_a_recording_cannot_repeat_is_named(function, cause):
    with pytest.raises(UnrecordableError, match=cause):
        recorded(function)


def test_a_layer_is_nine_instructions():
    """Norm, Q/K/V, rotary, cache write, attention, output, norm, gate/up with the activation, down."""
    engines = [regraft.wrap(tiny_model("llama", num_hidden_layers=layers)) for layers in (2, 3)]
    fewer, more = (len(engine._loop.stepper.executor.replay(True).bundles) for engine in engines)
    assert more - fewer == 9


def test_a_step_that_depends_on_its_length_is_not_replayed():
    """The number is a constant to the recorder, so only running the recording on another length shows it."""

    class LengthScaled(torch.nn.Identity):
        def forward(self, x):
            return x * (2.0 if x.shape[1] == 3 else 1.0)

    model = tiny_model("llama")
    model.model.layers[0].mlp.act_fn = LengthScaled()
    report = regraft.wrap(model).report
    assert (report.mode, report.replayed) == ("paged", False)
    assert "the replayed step differs" in report.replay_reason
