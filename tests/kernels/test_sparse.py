import dataclasses

import pytest
import torch

from tests.kernels import harness
from tests.kernels.harness import REFERENCE, assert_near, every_dtype, every_level, with_any_threads
from tests.kernels.sparse_cases import ATTENTION, CHOICES
from tests.kernels.test_paged_attention import tolerance

pytestmark = [every_level, every_dtype]


@pytest.mark.parametrize("case", CHOICES.values(), ids=CHOICES)
def test_choices_under_any_schedule(backend, dtype, case):
    out = with_any_threads(lambda: case.run(backend, dtype))
    assert torch.equal(out, case.run(REFERENCE, dtype))
    assert torch.equal(case.run(backend, dtype, harness.in_random_chunks), out)


@pytest.mark.parametrize("case", ATTENTION.values(), ids=ATTENTION)
def test_attention_under_any_schedule(backend, dtype, case):
    out = with_any_threads(lambda: case.run(backend, dtype))
    assert_near(out, case.run(REFERENCE, dtype), tolerance(dtype))
    assert torch.equal(case.run(backend, dtype, harness.in_random_chunks), out)


@pytest.mark.parametrize("case", [CHOICES["blocks for each head"], CHOICES["tokens"], ATTENTION["latent"]])
def test_threads_share_one_long_request(backend, dtype, case):
    def ends_in_single_tokens(lengths):
        return [[(0, lengths[0] - 2)], [(0, 1)], [(0, 1)]]

    case = dataclasses.replace(case, lengths=(600,))
    assert torch.equal(
        with_any_threads(lambda: case.run(backend, dtype, ends_in_single_tokens)), case.run(backend, dtype)
    )
