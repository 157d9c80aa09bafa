"""Times regraft's features on one model for `benchmarks.gpu`, each beside plain greedy decoding."""

import asyncio
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

import regraft
from benchmarks.engines import SAMPLED, generate
from benchmarks.gpu_worker import BATCH, Work, random_model
from benchmarks.workloads import Request

LONG_PROMPT = 16384
TURNS = 2
Figures = Iterator[tuple[str, str]]


def speed_up(rate: Callable[[Any], float | None], plain: Any, other: Any) -> str:
    """The sides take turns, and the best run of each counts."""
    turns = [[rate(side) or 0 for side in (plain, other)] for _ in range(TURNS)]
    base, own = map(max, zip(*turns, strict=True))
    return f"{own / base:.2f}" if base else ""


def arrivals(engine: Any, work: Work, period: float) -> tuple[float, float]:
    """The batch's requests come evenly over `period`. The median and the longest wait for a first token."""

    async def first_token(request: Request, delay: float) -> float:
        due = time.perf_counter() + delay
        await asyncio.sleep(delay)
        pieces = engine.astream(request.prompt, max_new_tokens=request.new_tokens, temperature=0)
        return min([time.perf_counter() async for _ in pieces]) - due

    async def run() -> list[float]:
        requests = work.requests(work.mix)
        return await asyncio.gather(*(first_token(x, period * at / len(requests)) for at, x in enumerate(requests)))

    waits = asyncio.run(run())
    return statistics.median(waits), max(waits)


@torch.no_grad()
def make_it_recite(model: Any, passage: list[int]) -> None:
    """Random weights repeat nothing. With these rows, each token of the passage calls up the next, at the same cost."""
    embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    head[passage[1:] + passage[:1]] = embedding[passage]
    embedding[passage] *= 4096


def figures(name: str, device: str, tiny: bool) -> Figures:
    work = Work(name, tiny)
    model, long = random_model(work.config, device), LONG_PROMPT // work.shrink**2
    wrap = partial(regraft.wrap, model, strict=True, frozen=True, max_requests=BATCH, max_length=long + 1)
    with wrap() as engine:
        plain, sampled = partial(generate, engine), partial(generate, engine, **SAMPLED)
        work.batch_rate(sampled)
        yield "Sampled, one request", speed_up(work.solo_rate, plain, sampled)
        yield "Sampled, batch", speed_up(work.batch_rate, plain, sampled)
        period = 4 * work.seconds(plain, work.mix)
        median, longest = [arrivals(engine, work, period) for _ in range(2)][-1]
        yield "Arrivals, ms to a first token", f"{1000 * median:.0f} (at most {1000 * longest:.0f})"
        yield "Long prompt, tokens/s", f"{long / min(work.seconds(plain, [(long, 1)]) for _ in range(2)):.0f}"
        if work.config.tie_word_embeddings:  # it could not recite, and its head would be most of what is quantised
            return
        for quantization in ("int4", "fp8"):
            with wrap(quantization=quantization) as quantized:
                yield (
                    f"{quantization}, one request",
                    speed_up(work.solo_rate, plain, run := partial(generate, quantized)),
                )
                yield f"{quantization}, batch", speed_up(work.batch_rate, plain, run)
    make_it_recite(model, passage := list(range(1, work.solo // 2 + 1)))

    def reciting(engine: Any) -> float:
        started, (output,) = time.perf_counter(), generate(engine, [Request(passage * 2, 2 * len(passage))])
        if output != passage * 2:
            raise RuntimeError("the model did not recite its passage")
        return 1 / (time.perf_counter() - started)

    with wrap(prefix_cache=False) as engine, wrap(prefix_cache=False, speculation="ngram") as speculating:
        yield "n-gram speculation", speed_up(reciting, engine, speculating)


if __name__ == "__main__":
    out, name, device, *tiny = sys.argv[1:]
    found = {}
    for title, figure in figures(name, device, bool(tiny)):
        found[title] = figure
        Path(out).write_text(json.dumps(found))
