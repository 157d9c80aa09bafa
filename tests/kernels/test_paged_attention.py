import dataclasses
import random

import pytest
import torch

from regraft.kernels import operations as ops
from regraft.kernels.batch import Batch, Segment
from regraft.kernels.memory import Reservation
from tests.kernels import harness
from tests.kernels.harness import REFERENCE, assert_near, every_dtype, every_level, noise, with_any_threads

pytestmark = [every_level, every_dtype]


@dataclasses.dataclass(frozen=True)
class Case:
    query_heads: int = 4
    heads: int = 2
    key_dim: int = 16
    value_dim: int = 16
    page_size: int = 16
    mask_spec: ops.MaskSpec = dataclasses.field(default_factory=ops.MaskSpec)
    scale: float = 0.3
    softcap: float = 0.0
    sinks: bool = False
    reach: int = 0  # of a bias by distance
    slopes: bool = False
    lengths: tuple[int, ...] = (1, 37, 290)

    def inputs(self, dtype):
        shapes = (self.query_heads, self.key_dim), (self.heads, self.key_dim), (self.heads, self.value_dim)
        return [noise(sum(self.lengths), *shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


class Cache:
    """Pages in random order. Free ones, and the one that stands for those given back, are full of NaN."""

    def __init__(self, backend, dtype, case, allocate=None):
        counts = [-(-length // case.page_size) for length in case.lengths]
        sizes = case.page_size, case.heads, case.key_dim, case.value_dim
        elements = backend.page_elements(*sizes)
        data = allocate(elements) if allocate else torch.full((sum(counts) + 1, elements), torch.nan, dtype=dtype)
        free = random.Random(0).sample(range(len(data) - sum(counts), len(data)), sum(counts))
        self.tables = [[free.pop() for _ in range(count)] for count in counts]
        self.pages = ops.Pages(data, *sizes, Batch(len(counts), max(counts), 2), group=1)
        self.scoring = ops.Scoring(case.scale, case.softcap, noise(case.query_heads) if case.sinks else None)
        bias = noise(case.query_heads, 2 * case.reach + 1) if case.reach else None
        slopes = noise(case.query_heads).abs() / 8 if case.slopes else None
        self.backend, self.case = backend, case
        self.attention = ops.PagedAttention(self.pages, self.scoring, case.mask_spec, bias, slopes)

    def step(self, requests, segments, queries, keys, values, *ahead):
        tables = []
        for request, segment in zip(requests, segments, strict=True):
            given_back = self.case.mask_spec.first_visible(segment.position) // self.case.page_size
            tables.append([[], [-1] * given_back + self.tables[request][given_back:]])
        self.pages.batch.fill(segments, tables)
        self.backend.run(ops.CacheWrite(self.pages), keys, values)
        return self.backend.run(self.attention, queries, *ahead)


def attend(backend, dtype, case, schedule=harness.all_at_once, inputs=None, allocate=None):
    cache, inputs = Cache(backend, dtype, case, allocate), inputs or case.inputs(dtype)

    def step(requests, segments, rows):
        return cache.step(requests, segments, *(tensor[rows] for tensor in inputs))

    return harness.run_schedule(schedule(case.lengths), case.lengths, step)


def tolerance(dtype):
    return 3e-3 if dtype == torch.bfloat16 else 2e-5  # the softmax's weights may be rounded to bfloat16


CAUSAL = {
    "plain": Case(),
    "three spans": Case(9, 3, 64, 64, scale=0.125, lengths=(530, 20)),
    "one head each": Case(3, 3, 80, 80, scale=0.1),
    "one key head": Case(13, 1, 8, 8),
    "odd sizes": Case(6, 2, 7, 21),
    "wide keys": Case(2, 1, 192, 128, scale=0.07),
    "wide values": Case(2, 2, 34, 150),
    "window": Case(mask_spec=ops.MaskSpec(window=19)),
    "window of one": Case(mask_spec=ops.MaskSpec(window=1)),
    "window over spans": Case(mask_spec=ops.MaskSpec(window=270), lengths=(600,)),
    "chunk": Case(mask_spec=ops.MaskSpec(chunk=24)),
    "window and chunk": Case(mask_spec=ops.MaskSpec(window=10, chunk=50), page_size=5),
    "softcap": Case(softcap=1.5),
    "sinks": Case(sinks=True, mask_spec=ops.MaskSpec(window=40)),
    "bias": Case(reach=20),
    "bias on pages of 5": Case(reach=3, page_size=5),
    "alibi": Case(slopes=True, page_size=24),
    "sharp": Case(scale=4.0),
    "negative scale": Case(scale=-0.3),
    "pages of 1": Case(page_size=1, lengths=(1, 37, 70)),
    "pages of 5": Case(page_size=5),
    "pages of 24": Case(page_size=24),
    "pages of 32": Case(page_size=32, mask_spec=ops.MaskSpec(window=50)),
}


@pytest.mark.parametrize("case", CAUSAL.values(), ids=CAUSAL)
def test_causal_attention_under_any_schedule(backend, dtype, case):
    out = with_any_threads(lambda: attend(backend, dtype, case))
    assert_near(out, attend(REFERENCE, dtype, case), tolerance(dtype))
    assert torch.equal(attend(backend, dtype, case, harness.one_by_one), out)
    assert torch.equal(attend(backend, dtype, case, harness.in_random_chunks), out)


@pytest.mark.parametrize("name", ["three spans", "odd sizes", "window over spans", "sinks", "pages of 5"])
def test_decoding_gives_the_bits_of_a_prompt(backend, dtype, name):
    case = CAUSAL[name]
    assert torch.equal(attend(backend, dtype, case, harness.token_by_token), attend(backend, dtype, case))


@pytest.mark.parametrize(("window", "chunk"), [(0, 0), (21, 0), (0, 24), (5, 24)])
@pytest.mark.parametrize("page_size", [5, 16])
def test_bidirectional_attention(backend, dtype, window, chunk, page_size):
    case = Case(mask_spec=ops.MaskSpec(window, chunk, causal=False), page_size=page_size)
    out = with_any_threads(lambda: attend(backend, dtype, case))
    assert_near(out, attend(REFERENCE, dtype, case), tolerance(dtype))


@pytest.mark.parametrize("window", [0, 400])
def test_requests_that_share_a_prefix_get_what_they_get_alone(backend, dtype, window):
    shared, tails = 544, [1, 1, 2, 30, 250, *range(3, 28)]
    case = Case(mask_spec=ops.MaskSpec(window), lengths=tuple(shared + tail for tail in tails))
    inputs = [tensor.split(case.lengths) for tensor in case.inputs(dtype)]
    cache, requests = Cache(backend, dtype, case), range(len(tails))
    cache.step([0], [Segment(0, shared, 0)], *(parts[0][:shared] for parts in inputs))
    expected = []
    for request, tail in enumerate(tails):
        cache.tables[request][: shared // 16] = cache.tables[0][: shared // 16]
        out = cache.step([request], [Segment(0, tail, shared)], *(parts[request][shared:] for parts in inputs))
        expected.append(out[-1])
    segments = [Segment(request, 1, case.lengths[request] - 1) for request in requests]
    last_tokens = [torch.stack([part[-1] for part in parts]) for parts in inputs]
    assert torch.equal(with_any_threads(lambda: cache.step(requests, segments, *last_tokens)), torch.stack(expected))


def test_a_nan_stays_in_its_request(backend, dtype):
    case = Case(lengths=(20, 20))
    inputs = case.inputs(dtype)
    inputs[1][0] = torch.nan
    out = attend(backend, dtype, case, inputs=inputs)
    assert out[:20].isnan().all()
    assert torch.equal(out[20:], attend(backend, dtype, case)[20:])


def test_pages_past_two_to_the_31_elements(backend, dtype):
    def allocate(elements):
        pages = 2**31 // elements + 100
        return Reservation(pages * elements * dtype.itemsize).bytes.view(dtype).view(pages, elements)

    assert torch.equal(attend(backend, dtype, Case(), allocate=allocate), attend(backend, dtype, Case()))


@pytest.mark.parametrize("page_size", [5, 16])
def test_spans_that_see_ahead(backend, dtype, page_size):
    case, ahead = Case(mask_spec=ops.MaskSpec(window=40), page_size=page_size, lengths=(20, 300)), torch.zeros(320)
    for start, end in ((3, 9), (9, 20), (30, 300)):
        ahead[start:end] = torch.arange(end - start - 1, -1, -1)
    inputs = [*case.inputs(dtype), ahead]
    out = with_any_threads(lambda: attend(backend, dtype, case, inputs=inputs))
    assert_near(out, attend(REFERENCE, dtype, case, inputs=inputs), tolerance(dtype))
    differs = (out != attend(backend, dtype, case)).flatten(1).any(1)
    assert torch.equal(differs, ahead > 0)


@pytest.mark.parametrize("page_size", [5, 16])
def test_cross_attention_sees_the_whole_source_from_any_position(backend, dtype, page_size):
    case = Case(mask_spec=ops.CROSS, page_size=page_size, lengths=(7, 290))
    cache, (queries, keys, values) = Cache(backend, dtype, case), case.inputs(dtype)
    tables = [[[], table] for table in cache.tables]
    cache.pages.batch.fill([Segment(0, 7, 0), Segment(7, 290, 0)], tables)
    backend.run(ops.CacheWrite(cache.pages), keys, values)
    cache.pages.batch.fill([Segment(0, 3, 500, source_length=7), Segment(3, 1, 2, source_length=290)], tables)
    expected = []
    for rows, source in ((slice(3), slice(7)), (slice(3, 4), slice(7, None))):
        tensors = (each.float().transpose(0, 1)[None] for each in (queries[rows], keys[source], values[source]))
        expected.append(REFERENCE.plain_attention(*tensors, None, cache.scoring, False)[0])
    assert_near(backend.run(cache.attention, queries[:4].float()), torch.cat(expected), tolerance(dtype))
