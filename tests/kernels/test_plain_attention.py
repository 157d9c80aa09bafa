import pytest
import torch

from regraft.kernels.operations import Scoring
from tests.kernels.harness import REFERENCE, assert_near, every_dtype, every_level, noise, with_any_threads

pytestmark = [every_level, every_dtype]


def inputs(dtype, batch, heads, key_heads, tokens, length, key_dim, value_dim):
    """With the strides that transformers gives them."""
    shapes = (tokens, heads, key_dim), (length, key_heads, key_dim), (length, key_heads, value_dim)
    return [noise(batch, *shape, dtype=dtype, seed=seed).transpose(1, 2) for seed, shape in enumerate(shapes)]


def check(backend, dtype, tensors, mask, scoring, causal):
    queries, keys, values = tensors
    out = with_any_threads(
        lambda: backend.plain_attention(queries, keys.to(dtype), values.to(dtype), mask, scoring, causal)
    )
    expected = REFERENCE.plain_attention(*tensors, mask, scoring, causal)
    assert_near(out, expected, 3e-3 if dtype == torch.bfloat16 else 2e-5)


@pytest.mark.parametrize(
    "sizes",
    [
        (1, 1, 1, 1, 1, 1, 1),
        (1, 9, 3, 1, 700, 64, 64),
        (2, 8, 1, 1, 259, 33, 70),
        (3, 4, 2, 3, 520, 16, 16),  # cut by span with two threads or more, and not with one
        (3, 2, 2, 2, 31, 128, 128),
        (2, 6, 2, 45, 45, 7, 21),
        (1, 4, 2, 530, 530, 32, 16),
        (1, 2, 2, 40, 17, 80, 80),
        (1, 2, 1, 40, 300, 64, 48),
    ],
)
@pytest.mark.parametrize("causal", [False, True])
def test_shapes(backend, dtype, sizes, causal):
    check(backend, dtype, inputs(dtype, *sizes), None, Scoring(sizes[5] ** -0.5), causal)


@pytest.mark.parametrize("tokens", [1, 23])
@pytest.mark.parametrize("leading", [(1, 1), (2, 1), (2, 4)])
@pytest.mark.parametrize("kind", ["boolean", "least", "infinite", "bias"])
def test_masks(backend, dtype, tokens, leading, kind):
    bias = noise(*leading, tokens, 300)
    visible = bias > 0
    visible[0, ..., :270] = False  # left padding that hides a whole span
    masks = {
        "boolean": visible,
        "least": torch.where(visible, 0, torch.finfo(dtype).min).to(dtype),
        "infinite": torch.where(visible, 0, -torch.inf),
        "bias": bias,
    }
    check(backend, dtype, inputs(dtype, 2, 4, 2, tokens, 300, 24, 24), masks[kind], Scoring(0.2), False)


@pytest.mark.parametrize("tokens", [1, 300])
@pytest.mark.parametrize("scoring", [Scoring(0.3, softcap=1.5), Scoring(0.3, sinks=noise(4))], ids=["softcap", "sinks"])
def test_scoring(backend, dtype, tokens, scoring):
    check(backend, dtype, inputs(dtype, 2, 4, 2, tokens, 300, 24, 24), None, scoring, tokens > 1)


def test_a_query_that_sees_nothing_gives_zeros(backend, dtype):
    tensors = [tensor.to(dtype) for tensor in inputs(dtype, 1, 2, 2, 3, 20, 8, 8)]
    out = backend.plain_attention(*tensors, torch.zeros(1, 1, 3, 20, dtype=torch.bool), Scoring(1.0), False)
    assert out.dtype == dtype
    assert not out.any()


def test_shapes_that_do_not_fit_are_refused(backend, dtype):
    with pytest.raises(ValueError, match="do not fit"):
        backend.plain_attention(*inputs(dtype, 1, 3, 2, 4, 4, 8, 8), None, Scoring(1.0), False)
