import dataclasses

import pytest
import torch

from tests.kernels.sparse_cases import ATTENTION, CHOICES
from tests.kernels.triton.harness import DEVICE, REFERENCE, assert_near, own_kernels


def with_a_written_past(case, backend):
    """The interpreter is slow, so there `backend` runs only a short step, after a long one of the reference."""

    class Both:
        device, rows = DEVICE, 5

        def run(self, op, *inputs):
            return (backend if len(inputs[0]) == self.rows or DEVICE.type != "cpu" else REFERENCE).run(op, *inputs)

    case = dataclasses.replace(case, lengths=(1, 41, 560))
    return case.run(Both(), torch.float32, lambda lengths: [[(1, 38), (2, 559)], [(0, 1), (1, 3), (2, 1)]])


@pytest.mark.parametrize("case", CHOICES.values(), ids=CHOICES)
def test_choices(case, monkeypatch):
    monkeypatch.setattr("regraft.kernels.triton.sparse.MOST_RANKS", 2000)
    assert torch.equal(with_a_written_past(case, own_kernels()), with_a_written_past(case, REFERENCE))


@pytest.mark.parametrize("case", ATTENTION.values(), ids=ATTENTION)
def test_attention(case):
    assert_near(with_a_written_past(case, own_kernels()), with_a_written_past(case, REFERENCE))
