from array import array

import pytest

from regraft.kernels.batch import Batch, Segment


def test_each_table_goes_to_its_group_and_segment():
    batch, segments = Batch(3, 4, 2), [Segment(0, 5, 2**40, 1, 2), Segment(5, 1, 7)]
    batch.fill(segments, [[array("i", [9, 8, 7, 6]), range(2)], [[], [-1, 3, 4]]])
    assert batch.segment_table[:2].tolist() == [list(segment) for segment in segments]
    assert batch.page_tables[0, 0].tolist() == [9, 8, 7, 6]
    assert batch.page_tables[1, 0, :2].tolist() == [0, 1]
    assert batch.page_tables[1, 1, :3].tolist() == [-1, 3, 4]


def test_a_table_cannot_spill_into_the_next():
    with pytest.raises(ValueError, match="5 pages, and the table has room for 4"):
        Batch(3, 4, 1).fill([Segment(0, 1, 70)], [[range(5)]])
