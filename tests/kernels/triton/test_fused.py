import pytest
import torch

from regraft.kernels import operations as ops
from tests.kernels.triton.harness import REFERENCE, assert_near, filled_pages, noise, own_kernels

fused = pytest.importorskip("regraft.kernels.triton.fused_operations")


@pytest.mark.parametrize("activation", fused.ACTIVATIONS)
@pytest.mark.parametrize(("shape", "dtype"), [((2, 1100), torch.float32), ((19, 3, 30), torch.float16)])
def test_gated_activation(activation, shape, dtype):
    op, inputs = fused.GatedActivation(activation), (3 * noise(*shape[:-1], 2 * shape[-1], dtype=dtype)).chunk(2, -1)
    assert_near(own_kernels().run(op, *inputs), op.reference(*inputs))


@pytest.mark.parametrize(
    ("query_heads", "sizes", "angles", "interleaved", "per_pair", "dtype"),
    [
        (4, (16, 2, 16, 16), 16, False, False, torch.float16),
        (3, (5, 3, 21, 9), 3, False, True, torch.float32),
        (18, (5, 9, 130, 130), 10, True, False, torch.float32),
        (2, (1, 1, 12, 12), 6, True, True, torch.bfloat16),
    ],
)
def test_rotary_with_cache_write(query_heads, sizes, angles, interleaved, per_pair, dtype):
    (_, heads, key_dim, value_dim), spans = sizes, [(14, 3), (40, 1)]
    shapes = (query_heads, key_dim), (heads, key_dim), (heads, value_dim), (angles,), (angles,)
    queries, keys, values, cos, sin = (noise(4, *shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes))
    op = fused.RotaryCacheWrite(filled_pages(spans, sizes, dtype), interleaved, per_pair)
    assert_near(own_kernels().run(op, queries, keys, values, cos, sin), op.turn(queries, cos, sin))
    expected = filled_pages(spans, sizes, dtype)
    REFERENCE.run(ops.CacheWrite(expected), op.turn(keys, cos, sin), values)
    assert_near(op.pages.data.nan_to_num(7), expected.data.nan_to_num(7))
