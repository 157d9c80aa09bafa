"""Stock `generate` with `attn_implementation="regraft"` against `"sdpa"`: `python -m benchmarks.switch`."""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from benchmarks.models import CHECKPOINTS, model_path
from benchmarks.workloads import Request, requests
from regraft.adapter import switch

IMPLEMENTATIONS = ("sdpa", switch.NAME)


class Clock:
    """A streamer that notes when the prompt and each new token are handed over."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def seconds(model: PreTrainedModel, request: Request) -> tuple[float, float, float]:
    """In all, to the first token, and for each later token."""
    clock, ids, count = Clock(), torch.tensor([request.prompt]), request.new_tokens
    options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
    model.generate(ids, attention_mask=torch.ones_like(ids), streamer=clock, **options)
    start, first, *_, last = clock.times
    return last - start, first - start, (last - first) / (count - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="dense", choices=CHECKPOINTS)
    parser.add_argument("--workloads", nargs="+", default=["solo", "long"], choices=["solo", "long"])
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--rounds", type=int, default=3, help="the fastest is reported")
    args = parser.parse_args()

    path = model_path(args.model)
    model = AutoModelForCausalLM.from_pretrained(path, dtype=args.dtype)
    print("| Workload | Attention | Total (s) | First token (s) | Later tokens (ms) |\n|---|---|---|---|---|")
    for workload in args.workloads:
        (request,) = requests(workload, path)
        results: dict[str, list[tuple[float, float, float]]] = {name: [] for name in IMPLEMENTATIONS}
        for name in IMPLEMENTATIONS * args.rounds:  # in turns, so that both meet the same noise
            model.set_attn_implementation(name)
            seconds(model, Request(request.prompt[:16], 3))
            results[name].append(seconds(model, request))
        for name, rounds in results.items():
            total, first, later = min(rounds)
            print(f"| {workload} | {name} | {total:.2f} | {first:.2f} | {1e3 * later:.1f} |", flush=True)


if __name__ == "__main__":
    main()
