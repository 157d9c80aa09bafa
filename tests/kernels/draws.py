"""Holds a backend's sampler to the PyTorch one, which `tests/sampling` holds to transformers."""

import random
from array import array

import pytest
import torch

from regraft.kernels.draws import DrawRow
from regraft.kernels.reference import ReferenceBackend
from tests.kernels.harness import noise

every_size = pytest.mark.parametrize(
    ("size", "dtype"), [(1025, torch.bfloat16), (5, torch.float32), (20011, torch.float32), (20480, torch.bfloat16)]
)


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


def assert_references_tokens(backend, size, dtype, count):
    rng, device = random.Random(size), backend.device
    logits = (noise(count, size) * torch.tensor([0.05, 1, 4]).repeat(count // 3)[:, None]).to(device, dtype)
    rows = [random_row(rng, size) for _ in logits]
    rows[0] = DrawRow(0.4, top_p=0.8, wants_logprobs=True, scores=noise(size, seed=1).to(device))
    actual, expected = (each.draw(logits, rows) for each in (backend, ReferenceBackend(device)))
    assert actual.ids is None or actual.ids.tolist() == expected.ids.tolist()
    for own, right, row in zip(actual.wait(), expected.wait(), rows, strict=True):
        assert own[0] == right[0], row
        assert own[1:5] + own[7:][: row.top_count] == pytest.approx(
            right[1:5] + right[7:][: row.top_count], abs=2e-4
        ), row
