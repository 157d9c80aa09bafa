import pytest
import torch

from regraft.cache.specs import PagedSpec
from regraft.kernels import operations as ops
from regraft.kernels.batch import Batch
from tests.kernels import harness
from tests.kernels.harness import REFERENCE, assert_near, every_level, noise, with_any_threads

LENGTHS = (1, 37, 290)
SPECS = {
    "plain": PagedSpec(2, 64, 64, torch.int8, ops.MaskSpec(), ops.RowLayout()),
    "odd sizes": PagedSpec(3, 7, 40, torch.int8, ops.MaskSpec(window=19), ops.RowLayout()),
    "latent": PagedSpec(1, 80, 64, torch.int8, ops.MaskSpec(), ops.RowLayout(values_in_keys=True)),
}


def attend(backend, spec, schedule=harness.all_at_once):
    pages = spec.pages(torch.zeros(60, spec.page_elements(16, backend), dtype=torch.int8), 16, Batch(3, 20, 1), 0)
    shapes = (2 * spec.heads, spec.key_dim), (spec.heads, spec.key_dim), (spec.heads, spec.value_dim)
    queries, *written = (noise(sum(LENGTHS), *shape, seed=seed) for seed, shape in enumerate(shapes))

    def step(requests, segments, rows):
        pages.batch.fill(segments, [[range(20 * request, 20 * request + 20)] for request in requests])
        backend.run(ops.CacheWrite(pages), *(each[rows] for each in written[: 1 + spec.stores_values]))
        return backend.run(ops.PagedAttention(pages, ops.Scoring(0.1), spec.mask_spec), queries[rows])

    return harness.run_schedule(schedule(LENGTHS), LENGTHS, step), pages.data


@every_level
@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_pages_of_int8(backend, spec):
    (out, pages), (expected, expected_pages) = attend(backend, spec), attend(REFERENCE, spec)
    assert torch.equal(pages.sort().values, expected_pages.sort().values)  # the order of a page's rows is private
    assert_near(out, expected, 6e-3)  # the kernels widen them to bfloat16
    assert torch.equal(with_any_threads(lambda: attend(backend, spec, harness.in_random_chunks)[0]), out)
