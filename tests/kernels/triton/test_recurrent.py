import pytest
import torch
from torch.nn import functional

from regraft.kernels import operations as ops
from regraft.kernels.batch import Batch
from tests.kernels.triton.harness import DEVICE, REFERENCE, assert_near, far_apart, noise, own_kernels, segments_of

# The (length, source slot, target slot) of each request: fresh, in place, and two that fork from one snapshot.
MIXED = (1, -1, 2), (37, 0, 0), (2, 1, 3), (1, 1, 4), (3, -1, 5)
DECODING = (1, 0, 0), (1, -1, 2), (1, 1, 5)


def convolution(channels, taps):
    make = lambda states: ops.Convolution(states, noise(taps, channels), noise(channels))  # noqa: E731
    return make, (taps - 1) * channels, lambda rows: [noise(rows, channels + 3)[:, 3:]]


def selective_scan(channels, size, longest_step=1.0):
    def inputs(rows):
        step = noise(rows, channels, seed=1).sigmoid() * longest_step
        return [noise(channels, rows).T, step, *noise(rows, 2 * size).chunk(2, 1)]

    return lambda states: ops.SelectiveScan(states, -noise(size, channels).exp()), size * channels, inputs


def matrix_scan(heads, key_heads, key_dim, value_dim, decay_width=1, delta=False, edit=lambda *inputs: None):
    def inputs(rows):
        queries, keys = (functional.normalize(noise(rows, key_heads, key_dim, seed=seed), dim=-1) for seed in (1, 2))
        tensors = [noise(rows, heads, value_dim), queries, keys, (noise(rows, heads, decay_width) + 2).sigmoid()]
        tensors += [noise(rows, heads).sigmoid()] * delta
        edit(*tensors)
        return tensors

    return ops.MatrixScan, heads * key_dim * value_dim, inputs


def forget_at_times(values, queries, keys, decay):
    decay[::5], decay[1::5] = 0, 1


def repeat_one_key(values, queries, keys, decay, strength):
    """The worst case for solving a chunk's writes together."""
    keys[1:], decay[:], strength[:] = keys[0], 1, 1


def scan(backend, case, requests, dtype=torch.float32, allocate=None):
    """The outputs and all slots. Those that hold no state are NaN."""
    make, elements, inputs = case
    data = allocate(6, elements, torch.float32) if allocate else torch.empty(6, elements, device=DEVICE)
    data.fill_(torch.nan)[:2] = noise(2, elements)
    states, segments = ops.States(data, Batch(len(requests), 0, 0)), segments_of([(0, each[0]) for each in requests])
    states.batch.fill(
        [s._replace(source_slot=a, target_slot=b) for s, (_, a, b) in zip(segments, requests, strict=True)], []
    )
    return backend.run(make(states), *(x.to(dtype) for x in inputs(segments[-1].rows.stop))), data


def check(backend, case, requests, dtype=torch.float32, allocate=None, tolerance=None):
    (out, slots), (expected, expected_slots) = (
        scan(backend, case, requests, dtype, allocate),
        scan(REFERENCE, case, requests, dtype),
    )
    assert_near(out, expected, tolerance)
    assert torch.equal(slots.isnan(), expected_slots.isnan())
    if slots.numel():
        assert_near(slots.nan_to_num(), expected_slots.nan_to_num(), tolerance)


CASES = {
    "convolution": convolution(131, 4),
    "convolution, one tap": convolution(5, 1),
    "convolution, long": convolution(9, 19),
    "mamba": selective_scan(37, 5),
    "mamba, steps that forget everything": selective_scan(8, 16, 1e4),
    "mamba-2": matrix_scan(4, 2, 7, 21),
    "mamba-2, wide, forgetting": matrix_scan(1, 1, 130, 37, edit=forget_at_times),
    "delta net": matrix_scan(2, 1, 11, 20, delta=True),
    "delta net, one key": matrix_scan(1, 1, 16, 16, delta=True, edit=repeat_one_key),
    "delta net, decay for each key": matrix_scan(1, 1, 11, 9, decay_width=11, delta=True),
}
ONE_OF_EACH = ["convolution", "mamba", "delta net"]


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_mixed_step(case):
    check(own_kernels(), case, MIXED)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_decoding_in_float16(name):
    check(own_kernels(), CASES[name], DECODING, torch.float16)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_slots_past_two_to_the_31_elements(name):
    check(own_kernels(), CASES[name], [(2, 1, 5)], allocate=far_apart)
