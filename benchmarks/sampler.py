"""Times the choice of a token against what `generate` does. Run as `python -m benchmarks.sampler`."""

import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers.generation import logits_process as hf

from regraft.sampling.generation import Generation
from regraft.sampling.parameters import Sampling
from regraft.sampling.resolution import SamplingDefaults
from regraft.sampling.sampler import choose

ROWS = 8
SECONDS_PER_CELL = 0.3
VOCABULARIES = (49_152, 262_144)
CASES: dict[str, dict[str, Any]] = {
    "greedy": {},
    "`temperature=0.8`": {"temperature": 0.8},
    "with `top_k=50`": {"temperature": 0.8, "top_k": 50},
    "with `top_p=0.9`": {"temperature": 0.8, "top_p": 0.9},
}
WARPERS = {"temperature": hf.TemperatureLogitsWarper, "top_k": hf.TopKLogitsWarper, "top_p": hf.TopPLogitsWarper}


def as_generate_does(logits: torch.Tensor, options: dict[str, Any]) -> torch.Tensor:
    if not options:
        return logits.argmax(-1)
    for name, value in options.items():
        logits = WARPERS[name](value)(None, logits)
    return torch.multinomial(logits.softmax(-1), 1)


def microseconds_per_row(call: Callable[[], Any]) -> float:
    repeat = min(200, max(2, int(SECONDS_PER_CELL / timeit.timeit(call, number=1))))
    return min(timeit.repeat(call, number=1, repeat=repeat)) / ROWS * 1e6


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print("| Options | " + " | ".join(f"{size:,} tokens | transformers" for size in VOCABULARIES) + " |")
    print("|---" * (1 + 2 * len(VOCABULARIES)) + "|")
    for name, options in CASES.items():
        cells = []
        for size in VOCABULARIES:
            logits = 3 * torch.randn(ROWS, size)
            settings = SamplingDefaults(None, None, size).resolve(Sampling(**options))
            rows = [Generation(row, 0, [0], settings, None, room=1, shared_seed=True) for row in range(ROWS)]
            calls = (partial(choose, logits, rows), partial(as_generate_does, logits, options))
            cells += [f"{microseconds_per_row(call):,.0f}" for call in calls]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
