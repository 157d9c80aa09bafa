"""These tests run on the GPU where there is one, and otherwise in Triton's interpreter."""

import os
import random

import pytest
import torch

from regraft.kernels import choose_backend
from regraft.kernels import operations as ops
from regraft.kernels.batch import Batch, Segment
from regraft.kernels.memory import Reservation
from regraft.kernels.reference import ReferenceBackend
from tests.kernels import harness

pytest.importorskip("triton")

DEVICE = torch.device("cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda")
REFERENCE = ReferenceBackend(DEVICE)
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def own_kernels():
    backend = choose_backend("triton", DEVICE)
    backend.flash = backend.mamba = None
    backend.trials.enabled = False  # a wrong kernel must not give way
    return backend


def noise(*shape, dtype=torch.float32, seed=0):
    return harness.noise(*shape, seed=seed).to(DEVICE, dtype)


def assert_near(actual, expected, tolerance=None):
    assert actual.dtype == expected.dtype
    harness.assert_near(actual.float(), expected.float(), tolerance or TOLERANCES[expected.dtype])


def far_apart(rows, width, dtype):
    """[rows, width] whose last row starts past element 2^31. On a CPU only the rows themselves take memory."""
    stride = (2**31 // (rows - 1) // 64 + 1) * 64
    size = ((rows - 1) * stride + width) * dtype.itemsize
    memory = Reservation(size).bytes if DEVICE.type == "cpu" else torch.empty(size, dtype=torch.uint8, device=DEVICE)
    return memory.view(dtype).as_strided((rows, width), (stride, 1))


def segments_of(spans):
    """From the (position, length) of each."""
    rows = [sum(length for _, length in spans[:index]) for index in range(len(spans))]
    return [Segment(row, length, position) for row, (position, length) in zip(rows, spans, strict=True)]


def filled_pages(spans, sizes, dtype=torch.float32, mask_spec=ops.MaskSpec(), allocate=None):  # noqa: B008
    """A step's pages, in random order, with noise at every earlier position and NaN everywhere else.

    `sizes` are the page size, heads, key_dim and value_dim. Pages out of reach are given back.
    """
    page_size, heads, key_dim, value_dim = sizes
    counts = [-(-(position + length) // page_size) for position, length in spans]
    shape = sum(counts) + 1, page_size * heads * (key_dim + value_dim)
    data = allocate(*shape, dtype) if allocate else torch.empty(shape, dtype=dtype, device=DEVICE)
    slots, tables = data.fill_(torch.nan).unflatten(1, (page_size, heads, -1)), []
    free = random.Random(0).sample(range(1, len(data)), sum(counts))
    for (position, _), count in zip(spans, counts, strict=True):
        table, at = [free.pop() for _ in range(count)], torch.arange(position)
        slots[torch.tensor(table)[at // page_size], at % page_size] = noise(position, *slots.shape[2:], dtype=dtype)
        given_back = mask_spec.first_visible(position) // page_size
        tables.append([[], [-1] * given_back + table[given_back:]])
    batch = Batch(len(spans), max(counts), 2)
    batch.fill(segments_of(spans), tables)
    return ops.Pages(data, *sizes, batch, group=1)
