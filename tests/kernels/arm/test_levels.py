import subprocess

import pytest

from tests.kernels.arm import emulation


@pytest.mark.skipif(not emulation.backends(), reason="run scripts/build-arm")
@pytest.mark.parametrize(
    ("best", "cpu"),
    [pytest.param(*each, marks=pytest.mark.emulated(each)) for each in enumerate(emulation.CPUS.values())],
)
def test_a_cpu_is_offered_the_levels_that_it_has(best, cpu):
    for rank, level in enumerate(emulation.CPUS):
        command = ["qemu-aarch64", "-cpu", cpu, emulation.BUILT / "portable", level]
        reply = subprocess.run(command, input=b"", capture_output=True, check=True).stdout
        assert bool(reply[8]) == (rank <= best)
