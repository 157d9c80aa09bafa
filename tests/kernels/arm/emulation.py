"""The Arm levels on an x86-64 machine: the cross-compiled kernels run under qemu, on the memory of this process.

A program is all addresses. The runner asks for each page as it first touches it, and hands back those that it changed.
It is built without OpenMP, so these tests also cover the pool of threads that macOS and Clang get.
"""

import ctypes
import functools
import os
import struct
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np

from regraft.kernels.cpu import CpuBackend, levels

BUILT = Path(sys.prefix) / "arm-kernels"  # by scripts/build-arm
CPUS = {"portable": "cortex-a53", "dotprod": "neoverse-n1", "i8mm": "max"}  # for each level, one with no more than it
PAGE, MARGIN = 4096, 64 << 30
WANTED, CHANGED, DONE = range(3)


def _mappings(process):
    lines = Path(f"/proc/{process}/maps").read_text().splitlines()
    spans = [
        [int(end, 16) for end in line.split()[0].split("-")]
        for line in lines
        if not line.endswith("]") or "heap" in line
    ]
    return np.array(spans)


def start(level, cpu):
    """The runner, and whether it finds that this CPU has the level."""
    command = ["qemu-aarch64", "-cpu", cpu, BUILT / level, level]
    runner = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    return runner, bool(struct.unpack("2q", runner.stdout.read(16))[1])


class Emulated:
    """In the place of a level's module."""

    def __init__(self, level):
        self._level = level

    @functools.cached_property
    def _runner(self):
        """One whose own memory is far from ours, so that an address can mean only one of the two."""
        while True:
            runner, _ = start(self._level, CPUS[self._level])
            ours, theirs = _mappings("self"), _mappings(runner.pid)
            ours = ours[ours[:, 0] > MARGIN]  # a fixed executable holds no tensor
            if not ((ours[:, :1] < theirs[:, 1] + MARGIN) & (theirs[:, 0] < ours[:, 1:] + MARGIN)).any():
                return runner
            runner.communicate()

    def interleave(self, address, size, nodes):
        return False

    def run(self, *arguments):
        runner = self._runner
        try:
            return self._serve(runner, arguments)
        except BaseException:
            runner.kill()
            del self._runner
            raise

    @staticmethod
    def _serve(runner, arguments):
        os.write(runner.stdin.fileno(), struct.pack("8q", *arguments))
        with open("/proc/self/mem", "rb", buffering=0) as memory:  # a wild address is an error here, and not a crash
            while (message := struct.unpack("2q", runner.stdout.read(16)))[0] != DONE:
                if message[0] == WANTED:
                    os.write(runner.stdin.fileno(), os.pread(memory.fileno(), PAGE, message[1]))
                else:  # the rest of the page may be Python's, and have changed meanwhile
                    old, new = np.frombuffer(runner.stdout.read(2 * PAGE), np.uint8).reshape(2, PAGE)
                    page = np.ctypeslib.as_array((ctypes.c_uint8 * PAGE).from_address(message[1]))
                    np.copyto(page, new, where=old != new)
        return message[1]


def backends():
    """By level, if they are built."""
    with mock.patch.object(levels, "module", Emulated):
        return {level: CpuBackend(level) for level in CPUS if (BUILT / level).exists()}
