import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu_models import CONFIGS

triton = pytest.importorskip("triton")

from tests.kernels.triton.compile_for import SHARED_BYTES  # noqa: E402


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
        (file, re.findall(r"^@triton.jit(?:\([^)]*\))?\ndef (\w+)\((?=[\s\S]*\b\1\[)", file.read_text(), re.MULTILINE))
        for file in folder.glob("*.py")
    )
    return {f"{file.stem}.{name}" for file, names in found for name in names}


@pytest.mark.parametrize(("capability", "product"), [(80, "mma"), (90, "wgmma"), (100, "mma")])
def test_every_kernel_compiles_in_bfloat16(capability, product):
    """Compiling is slow, so only one card gets all models. A Jamba has attention, dense layers, experts and scans."""
    models = [name for name, config in CONFIGS.items() if capability == 90 or config["model_type"] == "jamba"]
    binaries = compiled(capability, *models, "others")
    absent = {"large_products._round_row"} if capability < 89 else set()  # there is no FP8
    assert {binary["kernel"] for binary in binaries} == launched_kernels() - absent | {"row_programs.run"}
    for binary in binaries:
        assert binary["shared"] <= SHARED_BYTES[capability], binary
        assert binary["spilled"] <= (512 if triton.__version__.startswith("3.6.") else 256), binary
        assert bool(binary["tensor_cores"]) == binary["products"], binary
    on_tensor_cores = {binary["kernel"] for binary in binaries if product in binary["tensor_cores"]}
    assert {"paged_attention._attend", "products._multiply_tile"} <= on_tensor_cores
