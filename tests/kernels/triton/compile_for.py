"""Compiles the kernels for a GPU that is not here: `python -m tests.kernels.triton.compile_for 90 llama-3.1-8b`.

The backend runs on meta tensors, and each launch becomes a compilation with the same arguments. Prints a JSON line for
each distinct binary. It needs a process of its own, because Triton chooses its interpreter as it is imported.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from torch.nn import functional
from triton.backends.compiler import GPUTarget

from regraft.cache.specs import PagedSpec
from regraft.kernels import operations as ops
from regraft.kernels.batch import Batch, Segment
from regraft.kernels.quantized import ROUNDED, Codes, Format
from regraft.kernels.quantized.format import E2M1
from regraft.kernels.quantized.gguf_blocks import GGUF_TYPES
from regraft.kernels.sparse_operations import ChooseKeys, ReadRecent, SparseAttention
from regraft.kernels.triton import TritonBackend, card, checksum, draws
from regraft.kernels.triton import fused_operations as fused
from regraft.replay import record

BACKEND = TritonBackend(torch.device("meta"))
MIXED_STEP = [1, 1, 7, 300]  # the lengths of its segments
SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 90: 227 << 10, 100: 227 << 10}  # that a program may have
STEPS = [[1], [1] * 16, [1] * 64, [1] * 256, MIXED_STEP, [8192]]


def half(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def full(*shape):
    return torch.empty(shape, dtype=torch.float32, device="meta")


def attention(
    batch, rows, query_heads, heads, key_dim, rotary=True, value_dim=None, scoring=None, make=half, cached=None
):
    sizes = 16, heads, key_dim, value_dim or key_dim
    pages = ops.Pages(make(9, BACKEND.page_elements(*sizes)).to(cached), *sizes, batch, 0)
    queries, keys, values = make(rows, query_heads, key_dim), make(rows, heads, key_dim), make(rows, heads, sizes[3])
    if rotary:
        BACKEND.run(fused.RotaryCacheWrite(pages), queries, keys, values, make(rows, key_dim), make(rows, key_dim))
    else:
        BACKEND.run(ops.CacheWrite(pages), keys, values)
    BACKEND.run(ops.PagedAttention(pages, scoring or ops.Scoring(0.1), ops.MaskSpec()), queries)


def attention_with_media(batch, rows):
    """One kernel with all that T5, ALiBi and pictures add, though no model has it all."""
    pages = ops.Pages(half(9, BACKEND.page_elements(16, 8, 64, 64)), 16, 8, 64, 64, batch, 0)
    operation = ops.PagedAttention(pages, ops.Scoring(1.0), ops.CROSS, full(8, 257), full(8), ("ahead", "sinks"))
    BACKEND.run(operation, half(rows, 8, 64), full(rows), half(rows, 8))


def chosen_keys(batch, rows):
    """The sizes of DeepSeek's indexer and latent, with all that other models add."""

    def pages(key_dim, value_dim, ratio):
        spec = PagedSpec(1, key_dim, value_dim, torch.bfloat16, ops.MaskSpec(), ops.RowLayout(ratio, value_dim > 0))
        return spec.pages(half(9, spec.page_elements(16, BACKEND)), 16, batch, 0)

    BACKEND.run(ops.CacheWrite(keys := pages(128, 0, 4)), half(rows, 1, 128))
    BACKEND.run(ReadRecent(pages(384, 0, 1), 4), half(rows, 384))
    pool = BACKEND.run(ChooseKeys(keys, 16, block=128, last=1), half(rows, 4, 128))[:, :1]
    chosen = BACKEND.run(ChooseKeys(keys, 2048, within_block=16), half(rows, 64, 128), full(rows, 64), pool)
    attend = SparseAttention(pages(576, 512, 4), ops.Scoring(0.1), 1, pages(576, 512, 1), 128)
    BACKEND.run(attend, half(rows, 128, 576), chosen)


def gated(rows, width, activation="silu"):
    BACKEND.run(fused.GatedActivation(activation), half(rows, width), half(rows, width))


def weight_of(format, columns, depth, groups=1):
    if format is None:
        return BACKEND.pack(half(groups, columns, depth))
    sizes = format.parts(depth).items()
    parts = {name: torch.empty(groups, columns, width, dtype=dtype, device="meta") for name, (dtype, width) in sizes}
    return Codes(parts.pop("data"), groups, columns, depth, format=format, **parts)


def products(rows, depth, *widths, activation=None, format=None):
    weights, x = tuple(weight_of(format, width, depth) for width in widths), half(rows, depth)
    if BACKEND.joins(weights[0], x):
        BACKEND.run(fused.Products(weights, None, activation), x)
    elif activation:
        gated(rows, widths[0], activation)


def experts(rows, count, choices, width, inner):
    ids = torch.empty(rows, choices, dtype=torch.int64, device="meta")
    BACKEND.run(fused.Products((weight_of(None, 2 * inner, width, count),), None, "silu"), half(rows, 1, width), ids)
    BACKEND.run(ops.GroupedLinear(weight_of(None, width, inner, count)), half(rows, choices, inner), ids)


def row_programs():
    """A router and the sum of its experts, with a norm, and every function that a row program may call."""

    def step(given):
        x = torch.embedding(table, given["ids"])
        scores = functional.softplus(x[:, :40].float()).tanh()
        weights, ids = scores.topk(8)
        kept = torch.zeros_like(scores).scatter(1, ids, weights.softmax(1))
        total = (x.view(-1, 8, 1536) * kept.gather(1, ids)[..., None]).sum(1)
        return functional.gelu(total * total.square().mean(1, keepdim=True).rsqrt()).bfloat16()

    def example(tokens, rows):
        return {
            name: torch.zeros(n, dtype=torch.long, device="meta") for name, n in (("ids", tokens), ("logit_rows", rows))
        }

    table = half(9, 8 * 1536)
    record(step, example, BACKEND, (16, 8)).run(example(5, 5), 1)


def dense(batch, rows, config):
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    rotary = config["model_type"] != "jamba"
    attention(batch, rows, config["num_attention_heads"], config["num_key_value_heads"], head_dim, rotary)
    products(rows, config["hidden_size"], config["hidden_size"])
    products(rows, config["hidden_size"], config["hidden_size"], *[config["num_key_value_heads"] * head_dim] * 2)
    if count := config.get("num_local_experts") or config.get("num_experts"):
        experts(rows, count, config["num_experts_per_tok"], config["hidden_size"], config["intermediate_size"])
    if config["model_type"] != "granitemoe":
        products(rows, config["hidden_size"], *[config["intermediate_size"]] * 2, activation="silu")
    if config["model_type"] == "jamba":
        channels, size = config["mamba_expand"] * config["hidden_size"], config["mamba_d_state"]
        states = ops.States(full(9, size * channels), batch)
        BACKEND.run(ops.Convolution(states, full(4, channels), full(channels)), half(rows, channels))
        inputs = full(rows, channels), full(rows, channels), half(rows, size), half(rows, size)
        BACKEND.run(ops.SelectiveScan(states, full(size, channels)), *inputs)


def other_kernels(batch, rows):
    """The kernels that no benchmark model launches."""
    attention_with_media(batch, rows)
    chosen_keys(batch, rows)
    scan = ops.MatrixScan(ops.States(full(9, 32 * 128 * 128), batch))
    BACKEND.run(scan, full(rows, 32, 64), half(rows, 1, 128), half(rows, 1, 128), full(rows, 32, 1))
    BACKEND.run(scan, *[full(rows, 32, 128)] * 3, full(rows, 32, 1), half(rows, 32))
    nvfp4 = Format(4, 16, torch.float8_e4m3fn, table=E2M1, super_size=4096, super_dtype=torch.float32)
    fp8 = Format(8, 128, torch.float8_e8m0fnu, float8=torch.float8_e4m3fn)
    for format, count in [*itertools.product([ROUNDED[4], fp8], (1, 8)), (GGUF_TYPES["Q5_K"][0], 1), (nvfp4, 1)]:
        products(count, 4096, 4096, format=format)
    products(256, 4096, 4096, 4096, activation="silu", format=ROUNDED[8])
    BACKEND.run(ops.Linear(weight_of(ROUNDED[4], 4096, 4096)), half(rows, 4096))
    attention(batch, rows, 16, 2, 256)
    if card.WITHOUT_GPU.capability >= 89:
        BACKEND.run(fused.RoundToFloat8(), half(rows, 4096))
        attention(batch, rows, 32, 8, 128, cached=torch.float8_e4m3fn)
    row_programs()
    tensors = half(rows, 128256), full(9).int(), full(9), full(9).double(), full(9).long()
    draws._draw[(rows,)](*tensors, 128256, 128256, 1 << 17, 5, draws.LANES, 512, num_warps=draws.WARPS)
    batch.fill([Segment(row, 1, 4096) for row in range(32)], [[range(300)]] * 32)
    batch.share_prefixes(16)
    attention(batch, 32, 32, 8, 128)
    mask = torch.empty(2, 1, 300, 300, dtype=torch.bool, device="meta")
    BACKEND.plain_attention(half(2, 8, 300, 64), *[half(2, 2, 300, 64)] * 2, mask, ops.Scoring(0.1, 50, full(8)), False)
    stretches = torch.empty(300, 3, dtype=torch.int64, device="meta")
    checksum._checksums[(900,)](stretches, stretches[:, 0], len(stretches), checksum.BLOCK, checksum.BLOCKS)


def extremes(batch, rows):
    """The shapes and dtypes that need the most shared memory. This takes over a minute, so no test runs it."""
    for make in (half, full):
        attention(batch, rows, 16, 2, 256, scoring=ops.Scoring(0.1, 50, full(16)), make=make)
        attention(batch, rows, 128, 1, 576, rotary=False, value_dim=512, make=make)
        attention(batch, rows, 8, 2, 512, make=make)
        attention(batch, rows, 32, 32, 96, make=make)
        attention(batch, rows, 32, 8, 128, make=make)
        attention(batch, rows, 32, 8, 64, make=make)
        for dim in (64, 128, 256):
            tensors = make(2, 8, 300, dim), make(2, 2, 300, dim), make(2, 2, 300, dim)
            BACKEND.plain_attention(*tensors, make(2, 1, 300, 300), ops.Scoring(0.1), False)
        ids = torch.empty(rows, 4, dtype=torch.int64, device="meta")
        for groups in (4, 32, 128):
            transposed = ops.GroupedLinear(BACKEND.pack(half(groups, 2880, 5760).mT), full(groups, 5760))
            BACKEND.run(transposed, make(rows, 1, 2880), ids)
    scan = ops.MatrixScan(ops.States(full(9, 32 * 256 * 128), batch))
    BACKEND.run(scan, full(rows, 32, 128), half(rows, 1, 256), half(rows, 1, 256), full(rows, 32, 1))
    BACKEND.run(scan, *[full(rows, 32, 128)] * 4, half(rows, 32))
    for activation in fused.ACTIVATIONS:
        gated(rows, 4096, activation)


def spilled_bytes(binary):
    """What each thread keeps in memory for lack of registers."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def compile_in_place_of_launching(capability):
    target, launch, seen = GPUTarget("cuda", capability, 32), triton.JITFunction.run, set()
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda device: 0
    )
    triton.runtime.driver.set_active(driver)

    def run(kernel, *args, grid, warmup, **kwargs):
        binary = launch(kernel, *args, grid=grid, warmup=True, **kwargs)
        assert all(0 < size <= most for size, most in zip(grid, (2**31 - 1, 65535, 65535), strict=False))
        if binary.hash not in seen:
            seen.add(binary.hash)
            found = {
                "kernel": f"{kernel.module.rpartition('.')[2]}.{kernel.__name__}",
                "shared": binary.metadata.shared,
                "products": "tt.dot" in binary.asm["ttir"],
                "tensor_cores": sorted(
                    set(re.findall(r"\b(?:wg)?mma(?=\.sync|\.mma_async|\.cta_group)", binary.asm["ptx"]))
                ),
                "spilled": spilled_bytes(binary),
            }
            print(json.dumps(found), flush=True)

    triton.JITFunction.run = run


def main(capability, *names):
    from benchmarks.gpu_models import CONFIGS

    card.WITHOUT_GPU = card.Card(int(capability), 132, SHARED_BYTES[int(capability)])
    compile_in_place_of_launching(int(capability))
    batch = Batch(256, 8192, 1)
    for name in names:
        for lengths in STEPS if name in CONFIGS else [MIXED_STEP]:
            batch.fill([Segment(sum(lengths[:index]), length, 0) for index, length in enumerate(lengths)], [])
            if name in CONFIGS:
                dense(batch, sum(lengths), CONFIGS[name])
            else:
                {"others": other_kernels, "extremes": extremes}[name](batch, sum(lengths))


if __name__ == "__main__":
    main(*sys.argv[1:])
