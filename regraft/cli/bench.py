"""`regraft bench`: regraft against transformers' `generate`, on this machine."""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch

from regraft import torch_compat
from regraft.cli.messages import UsageError, visible
from regraft.cli.options import Loading
from regraft.cli.stock import Stock, name_of, passages

Prompts = list[list[int]]


def run(model: str, prompts: int, prompt_tokens: int, new_tokens: int, rounds: int, loading: Loading) -> int:
    mixed = [max(round(prompt_tokens * (1 - 0.75 * index / (prompts - 1))), 1) for index in range(prompts)]
    workloads = {"1 prompt": [prompt_tokens], f"{prompts} prompts": mixed}
    with loading.engine(model) as engine:
        if prompt_tokens + new_tokens > engine.max_length:
            raise UsageError(f"The model takes {engine.max_length} tokens. Lower --prompt-tokens or --new-tokens.")
        stock, report = Stock.like(engine, model, loading), engine.report
        warm_up = passages(engine, [min(8, prompt_tokens)] * 2, seed=-1)
        texts = {
            name: [passages(engine, lengths, seed=2 + 2 * run + index) for run in range(rounds)]
            for index, (name, lengths) in enumerate(workloads.items())
        }

        def measure(generate: Callable[[Prompts, int], Any]) -> list[float]:
            generate(warm_up, min(2, new_tokens))
            return [min(_seconds(generate, each, new_tokens) for each in runs) for runs in texts.values()]

        if engine.model.can_generate():
            engine.model.generation_config = _plain(engine.model.generation_config)
        ours = measure(lambda batch, count: engine.generate(batch, max_new_tokens=count, progress=False))

    # transformers gets its faster dtype: on most CPUs, PyTorch only emulates the narrow ones.
    is_native = stock.device.type != "cpu" or (stock.dtype == torch.bfloat16 and torch_compat.has_avx512_bf16())
    dtype = stock.dtype if is_native or not stock.fits(torch.float32) else torch.float32
    place = f"CPU (threads: {torch.get_num_threads()})" if stock.device.type == "cpu" else str(stock.device)
    print(visible(f"{model}, {place}: up to {prompt_tokens} tokens in, {new_tokens} out, greedy"))
    weights = stock.codes or loading.quantization or name_of(stock.dtype)
    print(f"regraft in {weights} ({report.mode}; {report.kernels}), transformers in {name_of(dtype)}\n")
    print(f"{'new tokens/s':<14}{'regraft':>10}{'transformers':>14}{'speed-up':>10}", flush=True)
    reference = stock.load(dtype)
    reference.generation_config = _plain(reference.generation_config)
    theirs = measure(functools.partial(_stock_generate, reference))
    for (name, lengths), own, other in zip(workloads.items(), ours, theirs, strict=True):
        tokens = len(lengths) * new_tokens
        print(f"{name:<14}{tokens / own:>10,.1f}{tokens / other:>14,.1f}{other / own:>9.1f}x")
    return 0


def _plain(config: Any) -> Any:
    """Greedy and with no EOS, so that both sides do the same work."""
    return type(config)(decoder_start_token_id=config.decoder_start_token_id, pad_token_id=0)


def _seconds(generate: Callable[[Prompts, int], Any], batch: Prompts, count: int) -> float:
    started = time.perf_counter()
    generate(batch, count)
    return time.perf_counter() - started


def _stock_generate(model: Any, batch: Prompts, count: int) -> torch.Tensor:
    width = max(map(len, batch))
    ids = torch.tensor([[0] * (width - len(each)) + each for each in batch], device=model.device)
    mask = torch.tensor([[0] * (width - len(each)) + [1] * len(each) for each in batch], device=model.device)
    return model.generate(input_ids=ids, attention_mask=mask, max_new_tokens=count).cpu()
