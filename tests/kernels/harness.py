"""What the tests of the native kernels share."""

import os
import random
from unittest import mock

import pytest
import torch

from regraft.kernels.backend import FLOAT_DTYPES
from regraft.kernels.batch import Segment
from regraft.kernels.cpu import CpuBackend, cores, levels
from regraft.kernels.reference import ReferenceBackend
from tests.kernels.arm import emulation

REFERENCE = ReferenceBackend(torch.device("cpu"))
THREAD_COUNTS = (1, 2, 5)

_NATIVE = [pytest.param(CpuBackend(level), id=level) for level in levels.available()]
_EMULATED = [
    pytest.param(each, id=f"arm-{level}", marks=pytest.mark.emulated(level))
    for level, each in emulation.backends().items()
]
every_level = pytest.mark.parametrize("backend", _NATIVE + _EMULATED)
every_dtype = pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))


def noise(*shape, dtype=torch.float32, seed=0):
    """float32 values that `dtype` holds exactly, so that rounding an input loses nothing."""
    generator = torch.Generator().manual_seed(hash((*shape, seed)) % 2**31)
    return torch.randn(*shape, generator=generator).to(dtype).float()


def threads(count):
    return mock.patch.dict(os.environ, {cores.SETTING: str(count)})


def with_any_threads(compute):
    """The result, which must have the same bits for every number of threads."""
    results = []
    for count in THREAD_COUNTS:
        with threads(count):
            results.append(compute())
    for result in results[1:]:
        assert torch.equal(result, results[0])
    return results[0]


def assert_near(actual, expected, tolerance=2e-5):
    """The tolerance is a share of the greatest expected value."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * expected.abs().max().item())


def all_at_once(lengths):
    """A schedule is a list of steps, each a list of (request, tokens)."""
    return [list(enumerate(lengths))]


def one_by_one(lengths):
    return [[(request, length)] for request, length in enumerate(lengths)]


def token_by_token(lengths):
    return [[(request, 1) for request, length in enumerate(lengths) if length > at] for at in range(max(lengths))]


def in_random_chunks(lengths, seed=0):
    rng, left, steps = random.Random(seed), dict(enumerate(lengths)), []
    while left:
        requests = rng.sample(sorted(left), rng.randint(1, len(left)))
        steps.append([(request, min(rng.choice([1, 1, 2, 7, 45, 130]), left[request])) for request in requests])
        for request, tokens in steps[-1]:
            left[request] -= tokens
        left = {request: tokens for request, tokens in left.items() if tokens}
    return steps


def run_schedule(schedule, lengths, step):
    """Inputs and the result hold the requests one after another.

    `step(requests, segments, rows)` returns the output for those rows of the inputs.
    """
    starts = [sum(lengths[:request]) for request in range(len(lengths))]
    done, order, outputs = [0] * len(lengths), [], []
    for entries in schedule:
        segments, rows = [], []
        for request, tokens in entries:
            segments.append(Segment(len(rows), tokens, done[request]))
            rows += range(starts[request] + done[request], starts[request] + done[request] + tokens)
            done[request] += tokens
        outputs.append(step([request for request, _ in entries], segments, torch.tensor(rows)))
        order += rows
    return torch.cat(outputs)[torch.tensor(order).argsort()]
