"""The least time that each workload can take on this machine's CPU.

Prefill is charged its matrix arithmetic; each decode step the larger of its arithmetic and the bytes of weights and
cache it must read. Experts are taken as chosen uniformly, so a skewed router can do a little better. The limit's two
ceilings are measured through PyTorch, and hand-written kernels can exceed them. The tight limit's are the better
of those and ceilings.cpp's, which has no AMX loop.
"""

import os
import subprocess
import timeit
from functools import cache, partial
from pathlib import Path
from statistics import median

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.models import CACHE
from benchmarks.workloads import SHARED_PREFIX, Request, requests


def _matrix_rate(dtype: torch.dtype, size: int) -> float:
    square = torch.randn(size, size).to(dtype)
    return 2 * size**3 / median(timeit.repeat(partial(torch.matmul, square, square), number=1, repeat=15))


def ceilings() -> tuple[float, float]:
    """Bytes read per second, and the better of the bfloat16 and float32 matrix rates."""
    data = torch.ones(2**28)
    bandwidth = data.nbytes / median(timeit.repeat(data.sum, number=1, repeat=41))
    # Without bfloat16 instructions the full-size product takes minutes, so a small one rules out a hopeless dtype.
    trials = {dtype: _matrix_rate(dtype, 256) for dtype in (torch.bfloat16, torch.float32)}
    return bandwidth, max(_matrix_rate(dtype, 2048) for dtype in trials if 4 * trials[dtype] > max(trials.values()))


@cache
def _loops() -> Path:
    CACHE.mkdir(parents=True, exist_ok=True)
    flags, source = ["-O2", "-march=native", "-fopenmp"], Path(__file__).with_name("ceilings.cpp")
    subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", CACHE / "ceilings"], check=True)
    return CACHE / "ceilings"


def tight_ceilings() -> tuple[float, float]:
    bandwidth, rate = map(float, subprocess.check_output([_loops()]).split())
    by_torch = ceilings()
    return max(bandwidth, by_torch[0]), max(rate, by_torch[1])


def floor(path: str, batch: list[Request], shared: int, bandwidth: float, rate: float) -> tuple[float, float]:
    """The least seconds, and the bytes of weights that the decode steps read."""
    config = AutoConfig.from_pretrained(path)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    sizes = {name: p.numel() for name, p in model.named_parameters() if ".layers." in name}
    experts = sum(size for name, size in sizes.items() if ".experts." in name)
    always, head = sum(sizes.values()) - experts, config.vocab_size * config.hidden_size
    share = config.num_experts_per_tok / config.num_local_experts if experts else 0
    queries = sum(size for name, size in sizes.items() if "q_proj" in name) / config.hidden_size
    keys = sum(size for name, size in sizes.items() if "k_proj" in name) / config.hidden_size

    tokens = shared + sum(len(r.prompt) - shared for r in batch)
    pairs = (shared**2 + sum(len(r.prompt) ** 2 - shared**2 for r in batch)) / 2
    seconds = (2 * (always + experts * share) * tokens + 4 * queries * pairs) / rate
    weight_bytes = 0.0
    for step in range(max(r.new_tokens for r in batch)):
        lengths = [len(r.prompt) + step for r in batch if r.new_tokens > step]
        rows, context = len(lengths), sum(lengths)
        weights = 2 * (always + head + experts * (1 - (1 - share) ** rows))
        read = weights + 4 * keys * (context - shared * (rows - 1))
        work = 2 * (always + head + experts * share) * rows + 4 * queries * context
        seconds += max(read / bandwidth, work / rate)
        weight_bytes += weights
    return seconds, weight_bytes


def limit(path: str, workload: str, tight: bool) -> dict[str, float]:
    bandwidth, rate = tight_ceilings() if tight else ceilings()
    shared = SHARED_PREFIX if workload == "prefix" else 0
    seconds, weight_bytes = floor(path, requests(workload, path), shared, bandwidth, rate)
    return {"seconds": seconds, "weight_bytes": weight_bytes, "bandwidth": bandwidth, "flops": rate}
