import pytest
import torch
from torch.nn import functional

from regraft.kernels import operations as ops
from regraft.kernels.batch import Batch, Segment
from tests.kernels import harness
from tests.kernels.harness import REFERENCE, assert_near, every_dtype, every_level, noise, with_any_threads

pytestmark = every_level

LENGTHS = (1, 2, 19, 70)
TOKENS = sum(LENGTHS)


def convolution(channels, taps):
    parameters = noise(taps, channels), noise(channels)
    return lambda states: ops.Convolution(states, *parameters), (taps - 1, channels), [noise(TOKENS, channels)]


def selective_scan(channels, size, longest_step=1.0):
    rate = -noise(size, channels).exp()
    step = noise(TOKENS, channels, seed=1).sigmoid() * longest_step
    inputs = [noise(TOKENS, channels), step, noise(TOKENS, size), noise(TOKENS, size, seed=1)]
    return lambda states: ops.SelectiveScan(states, rate), (size, channels), inputs


def matrix_scan(heads, key_heads, key_dim, value_dim, decay_width=1, delta=False):
    queries, keys = (functional.normalize(noise(TOKENS, key_heads, key_dim, seed=seed), dim=-1) for seed in (1, 2))
    inputs = [noise(TOKENS, heads, value_dim), queries, keys, (noise(TOKENS, heads, decay_width) + 2).sigmoid()]
    return ops.MatrixScan, (heads * key_dim, value_dim), inputs + [noise(TOKENS, heads).sigmoid()] * delta


CASES = {
    "convolution": convolution(512, 4),
    "convolution, odd": convolution(301, 3),
    "convolution, one tap": convolution(5, 1),
    "convolution, long": convolution(40, 9),
    "mamba": selective_scan(256, 16),
    "mamba, odd": selective_scan(149, 5),
    "mamba, large state": selective_scan(20, 37),
    "mamba, steps that forget everything": selective_scan(32, 16, 1e4),
    "mamba-2": matrix_scan(4, 2, 32, 64),
    "mamba-2, odd": matrix_scan(3, 1, 7, 85),
    "decay for each key": matrix_scan(2, 2, 9, 20, decay_width=9),
    "delta net": matrix_scan(2, 1, 16, 128, delta=True),
    "delta net, odd": matrix_scan(3, 3, 11, 150, decay_width=11, delta=True),
}
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def stale_states(backend, shape, slots):
    return ops.States(torch.full((slots, backend.state_elements(*shape)), torch.nan), Batch(len(LENGTHS), 0, 0))


def scan(backend, case, schedule=harness.all_at_once, dtype=torch.float32):
    make, shape, inputs = case
    states = stale_states(backend, shape, 2 * len(LENGTHS))
    slots = [-1] * len(LENGTHS)

    def step(requests, segments, rows):
        for index, (request, segment) in enumerate(zip(requests, segments, strict=True)):
            target = 2 * request + segment.position % 2  # at times the source, and at times not
            segments[index] = segment._replace(source_slot=slots[request], target_slot=target)
            slots[request] = target
        states.batch.fill(segments, [])
        return backend.run(make(states), *(tensor[rows].to(dtype) for tensor in inputs))

    return harness.run_schedule(schedule(LENGTHS), LENGTHS, step)


@every_case
@every_dtype
def test_against_the_reference(backend, case, dtype):
    out = with_any_threads(lambda: scan(backend, case, dtype=dtype))
    assert_near(out, scan(REFERENCE, case, dtype=dtype), max(torch.finfo(dtype).eps, 2e-5))


@every_case
@pytest.mark.parametrize("schedule", [harness.one_by_one, harness.token_by_token, harness.in_random_chunks])
def test_the_schedule_changes_no_bit(backend, case, schedule):
    assert torch.equal(scan(backend, case, schedule), scan(backend, case))


@every_case
def test_two_requests_continue_from_one_snapshot(backend, case):
    make, shape, inputs = case
    states = stale_states(backend, shape, 3)

    def run(segments, rows):
        states.batch.fill(segments, [])
        return backend.run(make(states), *(tensor[rows] for tensor in inputs))

    whole = run([Segment(0, 15, 0, -1, 0)], list(range(15)))
    run([Segment(0, 10, 0, -1, 0)], list(range(10)))
    for _ in range(2):
        forks = run([Segment(0, 5, 10, 0, 1), Segment(5, 1, 10, 0, 2)], [*range(10, 15), 10])
        assert torch.equal(forks, torch.cat([whole[10:], whole[10:11]]))


def test_rows_that_are_not_the_steps_are_refused(backend):
    make, shape, inputs = CASES["convolution"]
    states = stale_states(backend, shape, 1)
    states.batch.fill([Segment(0, 3, 0)], [])
    with pytest.raises(ValueError, match="got 2 rows"):
        backend.run(make(states), inputs[0][:2])
