import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu_models import CONFIGS

triton = pytest.importorskip("triton")

# What a program may have on sm_86, sm_89 and sm_120. sm_80 allows 163 KiB, and sm_90 227 KiB.
SHARED_BYTES = 99 << 10


def compiled(capability, *names):
    command = [sys.executable, "-m", "tests.kernels.triton.compile_for", str(capability), *names]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def launched_kernels():
    """A function that the source launches with a grid."""
    folder = Path(__file__).parents[3] / "regraft" / "kernels" / "triton"
    found = (
        (file, re.findall(r"^@triton.jit.*\ndef (\w+)\((?=[\s\S]*\b\1\[)", file.read_text(), re.MULTILINE))
        for file in folder.glob("*.py")
    )
    return {f"{file.stem}.{name}" for file, names in found for name in names}


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_in_bfloat16(capability):
    binaries = compiled(capability, *CONFIGS, "others")
    assert {binary["kernel"] for binary in binaries} == launched_kernels()
    for binary in binaries:
        assert binary["shared"] <= SHARED_BYTES, binary
        assert binary["spilled"] <= 256, binary
        assert bool(binary["tensor_cores"]) == binary["products"], binary
    on_warp_groups = {binary["kernel"] for binary in binaries if "wgmma" in binary["tensor_cores"]}
    assert ({"paged_attention._attend", "experts._multiply"} <= on_warp_groups) == (capability == 90)
