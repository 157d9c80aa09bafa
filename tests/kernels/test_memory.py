"""Reserved host memory."""

import os
import sys

import psutil
import pytest

from regraft.kernels.memory import HUGE_PAGE, Reservation


@pytest.mark.skipif(sys.platform != "linux", reason="Linux joins neighbouring mappings")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_process_can_fork_with_more_reserved_than_the_machine_has():
    half = (psutil.virtual_memory().total + psutil.swap_memory().total) // 2 // HUGE_PAGE * HUGE_PAGE
    reservations = [Reservation(half) for _ in range(8)]
    if not (child := os.fork()):
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert [len(each.bytes) for each in reservations] == [half] * 8
