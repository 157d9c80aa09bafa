"""The functions without `test_` run on every rank."""

import torch
from torch import distributed as dist

from regraft.parallel_linear.collectives import Group


def exchanges():
    def given(rank):
        rows = torch.arange(12.0).view(3, 4) + 20 * rank
        return [rows[:0], rows, 2 * rows, rows[:, :2], rows.bfloat16(), rows[0, :1].half(), rows.repeat(50, 1), rows]

    group = Group([[0, 1]], torch.device("cpu"), timeout=30)
    own = given(dist.get_rank())
    with torch.inference_mode():
        group.sum(own[0]), group.sum(own[1])
    results = [(group.sum(x), group.gather(x)) for x in own]
    group.close("the test has ended")
    for (total, parts), *both in zip(results, given(0), given(1), strict=True):
        assert torch.equal(total, both[0] + both[1])
        assert all(map(torch.equal, parts, both))


def test_a_result_outlives_later_exchanges_of_any_shape(two):
    two(exchanges)


def uneven_columns():
    group, whole = Group([[0, 1]], torch.device("cpu"), timeout=30), torch.arange(42.0).view(2, 3, 7)
    splits = [[3, 4], [5, 2], [7, 0], [3, 4]]
    results = [group.gather_columns(whole.split(widths, -1)[group.rank], widths) for widths in splits]
    group.close("the test has ended")
    assert all(torch.equal(result, whole) for result in results)


def test_ranks_may_give_different_numbers_of_columns(two):
    two(uneven_columns)
