import sys

import pytest

from benchmarks import gpu, gpu_worker
from tests.kernels.triton.harness import DEVICE


@pytest.mark.parametrize("engine", ["regraft", "generate"])
def test_an_engine_is_timed_on_tiny_shapes(engine):
    reports = []
    gpu_worker.measure(engine, "llama-3.2-1b", DEVICE.type, True, reports.append)
    assert [list(report) for report in reports] == [["solo"], ["solo", "batch"]]


def test_the_shapes_have_their_published_sizes():
    """In billions of parameters that a token reads. Llama 3.1 8B has 0.53 more in its embedding table."""
    names = "llama-3.2-1b", "llama-3.1-8b", "granite-3.1-3b-a800m"
    assert [round(gpu.bytes_per_token(name, False) / 2e9, 2) for name in names] == [1.24, 7.5, 0.88]


def test_the_roofline_of_the_batch():
    """By hand: 0.885 s for the prompts, 0.70 s for the weights and 0.22 s for the keys, of 26,976 tokens."""
    assert gpu.batch_limit("llama-3.1-8b", False, 4.1e12, 8e14) == pytest.approx(14900, rel=0.04)


def test_the_table_gives_shares_ratios_and_failures():
    failed = gpu.run_cell(sys.executable, ["too few arguments"], 60)
    results = {
        ("m", "regraft"): {"solo": 300, "batch": 9000},
        ("m", "generate"): {"batch": 1500},
        ("m", "vllm"): failed,
    }
    rows = gpu.table(results, {"m": 2e9}, 1e12, {"m": 12000}).splitlines()
    assert rows[2] == "| m | regraft | 300 | 60% | 9000 | 75% | 6.0 |  |"
    assert "failed: ValueError" in rows[4]
