"""The Triton sampler against the PyTorch one, which `tests/sampling` holds to transformers."""

import math
import random
from array import array

import pytest
import torch

from regraft.kernels.draws import DrawRow
from tests.kernels.triton.harness import DEVICE, REFERENCE, noise, own_kernels


def random_row(rng, size):
    row = DrawRow(wants_logprobs=True, top_count=rng.choice([0, 2]), target=rng.choice([-1, 3]))
    if rng.random() < 0.8:
        row.uniform, row.inverse_temperature = (
            rng.choice([0.0, 1 - 2**-53, *[rng.random()] * 6]),
            rng.choice([0.5, 1, 3]),
        )
        row.top_k, row.top_p = rng.choice([0, 0, 1, 3, 50, 700]), rng.choice([1, 0.0, 0.31, 0.93])
        row.min_p = rng.choice([0, 0, 0.02, 1])
    if rng.random() < 0.5:
        row.history = array("i", rng.choices([*range(min(size, 40)), size - 1, size + 3], k=rng.choice([5, 5000])))
        row.first_new, row.repetition, row.presence, row.frequency = 2, 1.25, rng.choice([0, 0.5]), 2**-7
    if rng.random() < 0.3:
        row.biased, row.biases = array("i", [4, 1]), array("f", [3, -0.5])
    if rng.random() < 0.3:
        row.ruled_out = array("i", [2, size + 1])
    if rng.random() < 0.3:
        row.allowed = array("B", [255, *rng.randbytes(max(size // 8 - 2, 0))])
    return row


@pytest.mark.parametrize(
    ("size", "dtype"), [(5, torch.float32), (1025, torch.bfloat16), (20011, torch.float32), (20480, torch.bfloat16)]
)
def test_rows_of_every_kind_get_the_references_tokens(size, dtype):
    rng, count = random.Random(size), 24 if DEVICE.type == "cpu" else 96
    logits = (noise(count, size) * torch.tensor([0.05, 1, 4], device=DEVICE).repeat(count // 3)[:, None]).to(dtype)
    rows = [random_row(rng, size) for _ in logits]
    rows[0] = DrawRow(0.4, top_p=0.8, wants_logprobs=True, scores=noise(size, seed=1))
    actual, expected = (backend.draw(logits, rows) for backend in (own_kernels(), REFERENCE))
    assert actual.ids.tolist() == expected.ids.tolist()
    for own, right, row in zip(actual.wait(), expected.wait(), rows, strict=True):
        assert own[:5] + own[7:] == pytest.approx(right[:5] + right[7:], abs=2e-4), row


@pytest.mark.parametrize("row", [DrawRow(), DrawRow(0.5, top_k=5, top_p=0.9), DrawRow(0.5, 1e30), DrawRow(0.5, 1e-30)])
def test_rows_that_are_not_finite_show_it_and_still_give_a_token(row):
    logits = noise(5, 300)
    logits[0, 7], logits[1, 7], logits[2], logits[3, :290], logits[4, :290] = (
        math.nan,
        math.inf,
        -math.inf,
        -math.inf,
        -3e38,
    )
    draws = own_kernels().draw(logits, [row] * 5)
    assert [str(numbers[1]) for numbers in draws.wait()[:3]] == ["nan", "inf", "-inf"]
    assert all(0 <= token < 300 for token in draws.ids.tolist())
    assert draws.ids[3:].tolist() == REFERENCE.draw(logits, [row] * 5).ids[3:].tolist()
