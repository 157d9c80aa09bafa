"""Which calls reach the backend's kernel, and that all of them agree with the definition."""

from unittest import mock

import pytest
import torch
from torch import nn

from regraft.attention_backends import plain
from regraft.kernels.operations import Scoring
from regraft.kernels.reference.attention import attention_weights, repeat_heads


@pytest.mark.parametrize(
    ("tokens", "dtype", "sinks", "gradients", "native"),
    [
        (5, torch.float32, False, False, True),
        (5, torch.float32, True, False, True),
        (5, torch.float32, True, True, False),
        (5, torch.float64, False, False, False),
        (1, torch.float32, False, False, False),
        (1, torch.float32, True, False, True),
        (1, torch.bfloat16, False, False, True),
        (0, torch.float32, False, False, False),
    ],
)
def test_routes(tokens, dtype, sinks, gradients, native, monkeypatch):
    backend = mock.Mock(wraps=plain._backend_on(torch.device("cpu")))
    monkeypatch.setattr(plain, "_backend_on", lambda device: backend)
    generator = torch.Generator().manual_seed(0)
    shapes = [(2, 4, tokens, 16), (2, 2, 7, 16), (2, 2, 7, 16)]
    queries, keys, values = (torch.randn(shape, generator=generator).to(dtype) for shape in shapes)
    mask = torch.randint(-3, 1, (2, 1, tokens, 7), generator=generator)  # integers are added, as in eager attention
    scoring = Scoring(0.3, sinks=nn.Parameter(torch.arange(4.0)) if sinks else None)
    with torch.set_grad_enabled(gradients):
        out = plain.plain_attention(queries, keys, values, mask, scoring, False, 0.0)
    weights = attention_weights(queries.float(), keys.float(), mask.float(), scoring, False)
    expected = (weights @ repeat_heads(values.float(), queries)).transpose(1, 2)
    torch.testing.assert_close(out, expected.to(dtype), rtol=0, atol=2e-2 if dtype == torch.bfloat16 else 1e-5)
    assert (backend.plain_attention.called, out.requires_grad) == (native, gradients)
