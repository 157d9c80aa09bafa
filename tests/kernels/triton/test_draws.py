import math

import pytest

from regraft.kernels.draws import DrawRow
from tests.kernels.draws import assert_references_tokens, every_size
from tests.kernels.triton.harness import DEVICE, REFERENCE, noise, own_kernels


@every_size
def test_rows_of_every_kind_get_the_references_tokens(size, dtype):
    assert_references_tokens(own_kernels(), size, dtype, 24 if DEVICE.type == "cpu" else 96)


@pytest.mark.parametrize("row", [DrawRow(), DrawRow(0.5, top_k=5, top_p=0.9), DrawRow(0.5, 1e30), DrawRow(0.5, 1e-30)])
def test_rows_that_are_not_finite_show_it_and_still_give_a_token(row):
    logits = noise(5, 300)
    logits[0, 7], logits[1, 7], logits[2], logits[3, :290], logits[4, :290] = (
        math.nan,
        math.inf,
        -math.inf,
        -math.inf,
        -3e38,
    )
    draws = own_kernels().draw(logits, [row] * 5)
    assert [str(numbers[1]) for numbers in draws.wait()[:3]] == ["nan", "inf", "-inf"]
    assert all(0 <= token < 300 for token in draws.ids.tolist())
    assert draws.ids[3:].tolist() == REFERENCE.draw(logits, [row] * 5).ids[3:].tolist()
