"""Speed of the native kernels, on the shapes of small real models.

    python -m benchmarks.kernels [PATTERN] [--float32]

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
from itertools import product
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
LINEARS = {  # columns and depth of the merged gate and up projections, and of the down projection
    "smollm2": [(3072, 576), (576, 1536)],
    "jamba": [(4096, 512), (512, 2048)],
    "qwen3": [(6144, 1024), (1024, 3072)],
    "gemma3": [(13824, 1152), (1152, 6912)],
}
EXPERTS = {  # groups, choices, columns, depth, and whether the choices have the same input
    "granite up": (32, 8, 1024, 1024, True),
    "granite down": (32, 8, 1024, 512, False),
    "jamba down": (8, 2, 512, 2048, False),
}


class Heads(NamedTuple):
    queries: int
    keys: int
    dim: int


HEADS = {
    "smollm2": Heads(9, 3, 64),
    "granite": Heads(16, 8, 64),
    "qwen3": Heads(16, 8, 128),
    "gemma3": Heads(4, 1, 256),
}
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


def weights(dtype: torch.dtype, *shape: int) -> list[ops.Weight]:
    weight = backend.pack(torch.randn(shape[-2:]).to(dtype).expand(shape))
    return [replace(weight, data=data) for data in layers_of(weight.data, most=400)]


def packing(dtype: torch.dtype, columns: int, depth: int) -> Case:
    """Into fresh memory, as when a model is loaded."""
    matrix = torch.randn(columns, depth).to(dtype)
    return Case(lambda: backend.pack(matrix), 1, matrix.nbytes, 0)


def linear(dtype: torch.dtype, columns: int, depth: int, rows: int) -> Case:
    operations = [ops.Linear(weight) for weight in weights(dtype, columns, depth)[: 2 if rows > 32 else None]]
    return program(operations, [torch.randn(rows, depth)], dtype.itemsize * columns * depth, 2 * rows * columns * depth)


def experts(dtype: torch.dtype, groups: int, choices: int, columns: int, depth: int, shared: bool, tokens: int) -> Case:
    ids = torch.rand(tokens, groups).topk(choices).indices.float()
    x, size = torch.randn(tokens, 1 if shared else choices, depth), columns * depth
    layers = [layer for _ in range(2 if tokens == 1 else 1) for layer in weights(dtype, groups, columns, depth)]
    operations = [*map(ops.GroupedLinear, layers[: 2 if tokens > 32 else None])]
    return program(operations, [x, ids], dtype.itemsize * size * len(ids.unique()), 2 * size * ids.numel())


def paged(
    dtype: torch.dtype, heads: Heads, requests: int, tokens: int, length: int, shared: int = 0
) -> list[ops.Pages]:
    common, own = shared // PAGE, -(-(length - shared) // PAGE)
    batch = Batch(requests, common + own, 1)
    batch.fill(
        [Segment(i * tokens, tokens, length - tokens) for i in range(requests)],
        [[[*range(common), *range(common + i * own, common + (i + 1) * own)]] for i in range(requests)],
    )
    sizes = PAGE, heads.keys, heads.dim, heads.dim
    data = torch.randn(common + requests * own, backend.page_elements(*sizes)).to(dtype)
    return [ops.Pages(layer, *sizes, batch, 0) for layer in layers_of(data, 2 if tokens > 1 else 1000)]


def attention(dtype: torch.dtype, heads: Heads, requests: int, tokens: int, length: int, shared: int = 0) -> Case:
    layers = paged(dtype, heads, requests, tokens, length, shared)
    operations = [ops.PagedAttention(pages, ops.Scoring(0.125), ops.MaskSpec()) for pages in layers]
    queries = torch.randn(requests * tokens, heads.queries, heads.dim)
    flops = 4 * queries.numel() * (length - (tokens - 1) / 2)
    return program(operations, [queries], layers[0].data.nbytes, flops, requests)


def cache_write(dtype: torch.dtype, heads: Heads, requests: int, tokens: int) -> Case:
    operations = [*map(ops.CacheWrite, paged(dtype, heads, requests, tokens, 520))]
    keys = torch.randn(requests * tokens, heads.keys, heads.dim)
    return program(operations, [keys, keys], 2 * dtype.itemsize * keys.numel(), 0, requests)


def recurrent(make: Callable, state: tuple[int, int], shapes: list[tuple], requests: int, tokens: int) -> Case:
    batch = Batch(requests, 0, 0)
    batch.fill([Segment(i * tokens, tokens, 1, i, i) for i in range(requests)], [])
    data = torch.zeros(requests, backend.state_elements(*state))
    operations = [make(ops.States(layer, batch)) for layer in layers_of(data, 4 if tokens > 1 else 1000)]
    inputs = [torch.rand(requests * tokens, *shape) / 8 for shape in shapes]
    return program(operations, inputs, 2 * data.nbytes, 4 * data.numel() * tokens, requests)


def plain(dtype: torch.dtype, attend: Callable, tokens: int, length: int) -> Case:
    queries, (keys, values) = torch.randn(1, 9, tokens, 64).to(dtype), torch.randn(2, 1, 3, length, 64).to(dtype)
    flops = 4 * 64 * 9 * tokens * (length - (tokens - 1) / 2)
    return Case(lambda: attend(queries, keys, values, tokens > 1), 1, 2 * keys.nbytes, flops)


def native_attention(queries: Tensor, keys: Tensor, values: Tensor, causal: bool) -> Tensor:
    return backend.plain_attention(queries, keys, values, None, ops.Scoring(0.125), causal)


def torch_attention(queries: Tensor, keys: Tensor, values: Tensor, causal: bool) -> Tensor:
    out = functional.scaled_dot_product_attention(queries, keys, values, is_causal=causal, enable_gqa=True)
    return out.transpose(1, 2).contiguous()


def cases(dtype: torch.dtype) -> dict[str, Callable[[], Case]]:
    found = {"packing 3072x576": partial(packing, dtype, 3072, 576)}
    for model, shapes in LINEARS.items():
        for (columns, depth), rows in product(shapes, (1, 2, 4, 8, 32, 512)):
            found[f"linear {model} {columns}x{depth}, {rows} rows"] = partial(linear, dtype, columns, depth, rows)
    for (name, sizes), tokens in product(EXPERTS.items(), (1, 8, 32, 512)):
        found[f"experts {name}, {tokens} tokens"] = partial(experts, dtype, *sizes, tokens)
    steps = {
        "prompt of 256": (1, 256, 256),
        "prompt 512 on 4096": (1, 512, 4096),
        "decode 1 on 200": (1, 1, 200),
        "decode 1 on 4096": (1, 1, 4096),
        "decode 32 on 300": (32, 1, 300),
        "decode 16 sharing 1024": (16, 1, 1072, 1024),
    }
    for (model, heads), (name, step) in product(HEADS.items(), steps.items()):
        found[f"attention {model}, {name}"] = partial(attention, dtype, heads, *step)
    convolution = partial(ops.Convolution, weight=torch.randn(4, 1024), bias=torch.randn(1024))
    scan = partial(ops.SelectiveScan, rate=-16 * torch.rand(16, 1024))
    mixers = {
        "convolution": (convolution, (3, 1024), [(1024,)]),
        "selective scan": (scan, (16, 1024), [(1024,), (1024,), (16,), (16,)]),
        "mamba-2 scan": (ops.MatrixScan, (24 * 128, 64), [(24, 64), (1, 128), (1, 128), (24, 1)]),
        "delta net scan": (ops.MatrixScan, (16 * 128, 128), [(16, 128)] * 3 + [(16, 1), (16,)]),
    }
    for name, step in {"1 token": (1, 1), "32 requests": (32, 1), "512 tokens": (1, 512)}.items():
        found[f"cache write, {name}"] = partial(cache_write, dtype, HEADS["smollm2"], *step)
        found |= {f"{mixer}, {name}": partial(recurrent, *sizes, *step) for mixer, sizes in mixers.items()}
    for tokens, length in (1, 256), (1, 4096), (4096, 4096):
        for name, attend in {"native": native_attention, "torch": torch_attention}.items():
            found[f"plain {tokens} on {length}, {name}"] = partial(plain, dtype, attend, tokens, length)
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
    parser.add_argument("--float32", action="store_true", help="for weights and the cache, in place of bfloat16")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    print(f"{f'{backend.description}, {torch.get_num_threads()} threads':42}{'us':>10}{'GB/s':>8}{'GFLOP/s':>9}")
    for name, make in cases(torch.float32 if arguments.float32 else torch.bfloat16).items():
        if re.search(arguments.pattern, name):
            case = make()
            seconds = seconds_per_call(case)
            print(f"{name:42}{seconds * 1e6:10.1f}{case.bytes / seconds / 1e9:8.1f}{case.flops / seconds / 1e9:9.0f}")


if __name__ == "__main__":
    main()
