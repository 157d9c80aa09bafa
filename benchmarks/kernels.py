"""Speed of the native kernels in bfloat16, on the shapes of small real models.

    python benchmarks/kernels.py [PATTERN]

Each case runs as one program over many layers, as a step does, so weights and cached keys come from memory.
Set REGRAFT_CPU_LEVEL to time a lower level, and OMP_NUM_THREADS for the number of threads.
"""

import argparse
import re
import time
from array import array
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from regraft.kernels import operations as ops
from regraft.kernels.batch import Batch, Segment
from regraft.kernels.cpu import CpuBackend, encoding, levels
from regraft.kernels.memory import Reservation

COLD_BYTES = 200 << 20  # well past the last cache level
PAGE = 16
backend = CpuBackend(levels.chosen())


class Case(NamedTuple):
    run: Callable[[], object]
    calls: int  # of the kernel in one run
    bytes: float  # of weights, cache or state in one call
    flops: float


def layers_of(data: Tensor, most: int = 64) -> list[Tensor]:
    count = max(2, min(COLD_BYTES // data.nbytes, most))
    return list(Reservation(count * data.nbytes).bytes.view(data.dtype).view(count, *data.shape).copy_(data))


def program(
    operations: list[ops.Operation], inputs: list[Tensor], size: float, flops: float, segments: int = 0
) -> Case:
    out = torch.empty(len(inputs[0]), *operations[0].output_shape(*inputs))
    rows = [encoding.Rows.of(tensor) for tensor in (out, *inputs)]
    words = array("q", [word for operation in operations for word in encoding.encode(operation, *rows)])

    def run(alive: object = (operations, inputs, out)) -> None:
        backend.run_program(words, segments=segments)

    return Case(run, len(operations), size, flops)


def weights(*shape: int) -> list[ops.Weight]:
    weight = backend.pack(torch.randn(shape[-2:]).bfloat16().expand(shape))
    return [replace(weight, data=data) for data in layers_of(weight.data, most=400)]


def linear(columns: int, depth: int, rows: int) -> Case:
    operations = [ops.Linear(weight) for weight in weights(columns, depth)]
    return program(operations, [torch.randn(rows, depth)], 2 * columns * depth, 2 * rows * columns * depth)


def experts(groups: int, choices: int, columns: int, depth: int, shared: bool, tokens: int) -> Case:
    ids = torch.rand(tokens, groups).topk(choices).indices.float()
    x, size = torch.randn(tokens, 1 if shared else choices, depth), 2 * columns * depth
    layers = weights(groups, columns, depth) + (weights(groups, columns, depth) if tokens == 1 else [])
    return program([*map(ops.GroupedLinear, layers)], [x, ids], size * len(ids.unique()), size * ids.numel())


def paged(heads: int, key_heads: int, requests: int, tokens: int, length: int, shared: int = 0) -> list[ops.Pages]:
    common, own = shared // PAGE, -(-(length - shared) // PAGE)
    batch = Batch(requests, common + own, 1)
    batch.fill(
        [Segment(i * tokens, tokens, length - tokens) for i in range(requests)],
        [[[*range(common), *range(common + i * own, common + (i + 1) * own)]] for i in range(requests)],
    )
    data = torch.randn(common + requests * own, backend.page_elements(PAGE, key_heads, 64, 64)).bfloat16()
    return [ops.Pages(layer, PAGE, key_heads, 64, 64, batch, 0) for layer in layers_of(data, 8 if tokens > 1 else 200)]


def attention(heads: int, key_heads: int, requests: int, tokens: int, length: int, shared: int = 0) -> Case:
    layers = paged(heads, key_heads, requests, tokens, length, shared)
    operations = [ops.PagedAttention(pages, ops.Scoring(0.125), ops.Reach()) for pages in layers]
    flops = 4 * 64 * heads * requests * tokens * (length - (tokens - 1) / 2)
    return program(operations, [torch.randn(requests * tokens, heads, 64)], layers[0].data.nbytes, flops, requests)


def cache_write(key_heads: int, requests: int, tokens: int) -> Case:
    operations = [*map(ops.CacheWrite, paged(key_heads, key_heads, requests, tokens, 520))]
    keys = torch.randn(requests * tokens, key_heads, 64)
    return program(operations, [keys, keys], keys.nbytes, 0, requests)


def recurrent(make: Callable, state: tuple[int, int], shapes: list[tuple], requests: int, tokens: int) -> Case:
    batch = Batch(requests, 0, 0)
    batch.fill([Segment(i * tokens, tokens, 1, i, i) for i in range(requests)], [])
    data = torch.zeros(requests, backend.state_elements(*state))
    operations = [make(ops.States(layer, batch)) for layer in layers_of(data, 4 if tokens > 1 else 1000)]
    inputs = [torch.rand(requests * tokens, *shape) / 8 for shape in shapes]
    return program(operations, inputs, 2 * data.nbytes, 4 * data.numel() * tokens, requests)


def plain(attend: Callable, tokens: int, length: int) -> Case:
    queries, (keys, values) = torch.randn(1, 9, tokens, 64).bfloat16(), torch.randn(2, 1, 3, length, 64).bfloat16()
    flops = 4 * 64 * 9 * tokens * (length - (tokens - 1) / 2)
    return Case(lambda: attend(queries, keys, values, tokens > 1), 1, 2 * keys.nbytes, flops)


def native_attention(queries: Tensor, keys: Tensor, values: Tensor, causal: bool) -> Tensor:
    return backend.plain_attention(queries, keys, values, None, ops.Scoring(0.125), causal)


def torch_attention(queries: Tensor, keys: Tensor, values: Tensor, causal: bool) -> Tensor:
    out = functional.scaled_dot_product_attention(queries, keys, values, is_causal=causal, enable_gqa=True)
    return out.transpose(1, 2).contiguous()


def cases() -> dict[str, Callable[[], Case]]:
    found = {}
    for columns, depth in (576, 576), (3072, 576), (576, 1536), (512, 2048):
        for rows in 1, 8, 16, 32, 512:
            found[f"linear {columns}x{depth}, {rows} rows"] = partial(linear, columns, depth, rows)
    for name, sizes in {"up": (32, 8, 1024, 1024, True), "down": (32, 8, 1024, 512, False)}.items():
        for tokens in 1, 16, 32, 512:
            found[f"experts {name}, {tokens} tokens"] = partial(experts, *sizes, tokens)
    steps = {
        "prompt of 256": (1, 256, 256),
        "prompt 512 on 4096": (1, 512, 4096),
        "decode 1 on 200": (1, 1, 200),
        "decode 1 on 4096": (1, 1, 4096),
        "decode 32 on 300": (32, 1, 300),
        "decode 16 sharing 1024": (16, 1, 1072, 1024),
    }
    for heads, key_heads in (9, 3), (16, 8):
        for name, step in steps.items():
            found[f"attention {heads}/{key_heads}, {name}"] = partial(attention, heads, key_heads, *step)
    convolution = partial(ops.Convolution, weight=torch.randn(4, 1024), bias=torch.randn(1024))
    scan = partial(ops.SelectiveScan, rate=-16 * torch.rand(16, 1024))
    mixers = {
        "convolution": (convolution, (3, 1024), [(1024,)]),
        "selective scan": (scan, (16, 1024), [(1024,), (1024,), (16,), (16,)]),
        "mamba-2 scan": (ops.MatrixScan, (24 * 128, 64), [(24, 64), (1, 128), (1, 128), (24, 1)]),
        "delta net scan": (ops.MatrixScan, (16 * 128, 128), [(16, 128)] * 3 + [(16, 1), (16,)]),
    }
    for name, step in {"1 token": (1, 1), "32 requests": (32, 1), "512 tokens": (1, 512)}.items():
        found[f"cache write, {name}"] = partial(cache_write, 3, *step)
        found |= {f"{mixer}, {name}": partial(recurrent, *sizes, *step) for mixer, sizes in mixers.items()}
    for tokens, length in (1, 256), (1, 4096), (4096, 4096):
        for name, attend in {"native": native_attention, "torch": torch_attention}.items():
            found[f"plain {tokens} on {length}, {name}"] = partial(plain, attend, tokens, length)
    return found


def seconds_per_call(case: Case) -> float:
    case.run()
    times: list[float] = []
    while len(times) < 3 or sum(times) < 0.1:
        start = time.perf_counter()
        case.run()
        times.append(time.perf_counter() - start)
    return median(times) / case.calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the cases to run")
    pattern = parser.parse_args().pattern
    torch.manual_seed(0)
    print(f"{f'{backend.description}, {torch.get_num_threads()} threads':42}{'us':>10}{'GB/s':>8}{'GFLOP/s':>9}")
    for name, make in cases().items():
        if re.search(pattern, name):
            case = make()
            seconds = seconds_per_call(case)
            print(f"{name:42}{seconds * 1e6:10.1f}{case.bytes / seconds / 1e9:8.1f}{case.flops / seconds / 1e9:9.0f}")


if __name__ == "__main__":
    main()
