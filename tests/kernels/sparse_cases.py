"""Cases for the kernels that read pages row by row, which every backend runs against the reference."""

import dataclasses
import random

import torch

from regraft.cache.specs import PagedSpec
from regraft.kernels import operations as ops
from regraft.kernels.batch import Batch
from regraft.kernels.sparse_operations import ChooseKeys, ReadRecent, SparseAttention
from tests.kernels import harness
from tests.kernels.harness import noise


@dataclasses.dataclass(frozen=True)
class Case:
    """Requests that go through some kernels under any schedule, on pages in random order that start as NaN."""

    lengths: tuple[int, ...] = (1, 37, 290)
    page_size: int = 16
    ratio: int = 1

    def run(self, backend, dtype, schedule=harness.all_at_once):
        counts = [-(-length // self.page_size) for length in self.lengths]
        free = random.Random(0).sample(range(sum(counts)), sum(counts))
        tables, batch = [[free.pop() for _ in range(count)] for count in counts], Batch(len(counts), max(counts), 1)

        def pages(heads, key_dim, value_dim, ratio=1, values_in_keys=False):
            spec = PagedSpec(heads, key_dim, value_dim, dtype, ops.MaskSpec(), ops.RowLayout(ratio, values_in_keys))
            shape = sum(counts), spec.page_elements(self.page_size, backend)
            return spec.pages(
                torch.full(shape, torch.nan, dtype=dtype, device=backend.device), self.page_size, batch, 0
            )

        calls = [
            (op, [x.to(backend.device) for x in inputs]) for op, *inputs in self.calls(pages, dtype, backend.device)
        ]

        def step(requests, segments, rows):
            batch.fill(segments, [[tables[request]] for request in requests])
            return [backend.run(op, *(x[rows] for x in inputs)) for op, inputs in calls][-1].cpu()

        return harness.run_schedule(schedule(self.lengths), self.lengths, step)

    def noise(self, *shape, dtype=torch.bfloat16, seed=0):
        return noise(sum(self.lengths), *shape, dtype=dtype, seed=seed)

    def choice(self, lists, count, entries):
        """For each token and list, `count` of the numbers below `entries(position)`, with -1 here and there."""
        rng, rows = random.Random(1), []
        for position in (at for length in self.lengths for at in range(length) for _ in range(lists)):
            row = sorted(rng.sample(range(entries(position)), min(count, entries(position))))
            while len(row) <= count:
                row.insert(rng.randint(0, len(row)), -1)
            rows.append(row)
        return torch.tensor(rows, dtype=torch.int32).view(-1, lists, count + 1)


@dataclasses.dataclass(frozen=True)
class Choice(Case):
    """Small whole numbers, so that sums are exact and scores often tie."""

    heads: int = 3
    dim: int = 16
    weighted: bool = True
    within: int = 0
    settings: tuple = (("count", 9),)

    def calls(self, pages, dtype, device):
        keys = pages(1, self.dim, 0, self.ratio)
        op, inputs = ChooseKeys(keys, **dict(self.settings)), [self.noise(self.heads, self.dim, seed=1).round()]
        inputs += [self.noise(self.heads).round()] * self.weighted
        if self.within:
            inputs.append(self.choice(1, self.within, lambda at: at // op.within_block + 1))
        return (ops.CacheWrite(keys), self.noise(1, self.dim).round()), (op, *inputs)


@dataclasses.dataclass(frozen=True)
class Attention(Case):
    query_heads: int = 4
    heads: int = 2
    key_dim: int = 16
    value_dim: int = 16
    values_in_keys: bool = False
    lists: int = 1
    count: int = 9  # 0 is all
    block: int = 1
    window: int = 0
    dense: ops.MaskSpec | None = None
    reach: int = 0  # of a bias that each token has, beside sinks of its own and slopes

    def calls(self, pages, dtype, device):
        calls, scoring = (
            [],
            ops.Scoring(self.key_dim**-0.5, 2.0 * bool(self.window), noise(self.query_heads).to(device)),
        )
        for seed, ratio in enumerate([self.ratio] + [1] * bool(self.window)):
            written = pages(self.heads, self.key_dim, self.value_dim, ratio, self.values_in_keys)
            values = [] if self.values_in_keys else [self.noise(self.heads, self.value_dim, dtype=dtype, seed=seed + 2)]
            calls.append(
                (ops.CacheWrite(written), self.noise(self.heads, self.key_dim, dtype=dtype, seed=seed), *values)
            )
        main, recent = calls[0][0].pages, written if self.window else None
        queries = self.noise(self.query_heads, self.key_dim, dtype=dtype, seed=4)
        if self.reach:
            slopes, extras = noise(self.query_heads).abs().to(device) / 8, ("sinks", "bias")
            own = self.noise(self.query_heads), self.noise(self.query_heads, self.reach + 1)
            return *calls, (ops.PagedAttention(main, scoring, ops.MaskSpec(), None, slopes, extras), queries, *own)
        if self.dense:
            return *calls, (ops.PagedAttention(main, scoring, self.dense), queries)
        chosen = self.choice(self.lists, self.count, lambda at: at // self.ratio // self.block + 1)
        return *calls, (
            SparseAttention(main, scoring, self.block, recent, self.window),
            queries,
            *[chosen] * bool(self.count),
        )


@dataclasses.dataclass(frozen=True)
class Recent(Case):
    width: int = 21
    count: int = 4

    def calls(self, pages, dtype, device):
        written, rows = pages(1, self.width, 0), self.noise(1, self.width, dtype=dtype)
        return (ops.CacheWrite(written), rows), (ReadRecent(written, self.count), rows)


CHOICES = {
    "tokens": Choice(),
    "many heads": Choice(heads=21, dim=70, page_size=5),
    "groups": Choice(ratio=4, settings=(("count", 3),)),
    "groups and their tail": Choice(ratio=4, settings=(("count", 3), ("tail", True))),
    "groups longer than a page": Choice(ratio=7, page_size=5, settings=(("count", 2),)),
    "unfinished group": Choice(ratio=3, settings=(("count", 5), ("counts_unfinished", True))),
    "blocks for each head": Choice(weighted=False, settings=(("count", 3), ("block", 5), ("last", 1))),
    "one number for a key": Choice(weighted=False, dim=1),
    "nothing to choose": Choice(settings=(("count", 4), ("first", 1), ("last", 3))),
    "from a pool": Choice(within=3, settings=(("count", 12), ("first", 2), ("last", 2), ("within_block", 4))),
    "recent rows": Recent(),
    "recent rows of several pages": Recent(width=64, count=13, page_size=5),
}
ATTENTION = {
    "tokens": Attention(),
    "odd sizes": Attention(query_heads=6, key_dim=7, value_dim=21, page_size=5),
    "latent": Attention(query_heads=19, heads=1, key_dim=72, value_dim=64, values_in_keys=True, count=270),
    "blocks for each head": Attention(lists=2, count=3, block=5),
    "compressed and a window": Attention(heads=1, values_in_keys=True, ratio=4, count=3, window=6),
    "all compressed and a window": Attention(ratio=20, count=0, window=19),
    "dense latent": Attention(
        query_heads=7, heads=1, key_dim=72, value_dim=64, values_in_keys=True, dense=ops.MaskSpec()
    ),
    "biases of each token": Attention(reach=11, page_size=5),
    "dense window": Attention(key_dim=35, value_dim=18, values_in_keys=True, page_size=24, dense=ops.MaskSpec(19)),
}
