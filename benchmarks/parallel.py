"""One model on several ranks against the same on one: throughput, bytes of weights, and log-probabilities.

OMP_NUM_THREADS=2 python -m benchmarks.parallel
OMP_NUM_THREADS=1 torchrun --nproc-per-node 2 -m benchmarks.parallel --tensor 2

Each rank prints a line of JSON. `--check` compares with transformers in float32 in place of timing.
"""

import argparse
import json
import os
import time
from statistics import fmean
from typing import Any

import torch

import regraft
from benchmarks.engines import generate
from benchmarks.models import model_path
from benchmarks.workloads import WARM_UP, WORKLOADS, requests
from regraft.parallel_linear import PackedTensor

CHECKED_TOKENS = 64


def weight_bytes(model: torch.nn.Module) -> int:
    tensors = (each.weight.data if isinstance(each, PackedTensor) else each for each in model.parameters())
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors}.values())


def speed(engine: regraft.Engine, path: str, workload: str) -> dict[str, float]:
    batch = requests(workload, path)
    generate(engine, WARM_UP)
    start = time.perf_counter()
    tokens = sum(map(len, generate(engine, batch)))
    seconds = time.perf_counter() - start
    return {"seconds": round(seconds, 2), "new_tokens_per_second": round(tokens / seconds, 1)}


def gaps(engine: regraft.Engine, path: str, rank: int) -> dict[str, float]:
    """In nats, over a prompt's tokens and the greedy ones after it."""
    from transformers import AutoModelForCausalLM

    prompt = requests("solo", path)[0].prompt[:CHECKED_TOKENS]
    completion = engine.generate(prompt, max_new_tokens=16, temperature=0, ignore_eos=True, logprobs=True)
    actual = torch.tensor(engine.score(prompt).logprobs + completion.logprobs)
    engine.close()
    if rank:
        return {}
    ids = torch.tensor([prompt + completion.token_ids])
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)(ids).logits[0, :-1]
    errors = (logits.log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0] - actual).abs().tolist()
    return {"mean_gap": fmean(errors), "largest_gap": max(errors)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="moe")
    parser.add_argument("--workload", default="batch", choices=WORKLOADS)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--tensor", type=int, default=1)
    parser.add_argument("--pipeline", type=int, default=1)
    parser.add_argument("--experts", action="store_true")
    parser.add_argument("--check", action="store_true")
    args = parser.parse_args()
    path, rank = model_path(args.model), int(os.environ.get("RANK", 0))
    split = {"tensor_parallel": args.tensor, "pipeline_parallel": args.pipeline, "expert_parallel": args.experts}
    with regraft.load(path, dtype=args.dtype, **split) as engine:
        result: dict[str, Any] = {"rank": rank, "threads": torch.get_num_threads(), **split}
        result |= {"weight_bytes": weight_bytes(engine.model), "replayed": engine.report.replayed}
        result |= gaps(engine, path, rank) if args.check else speed(engine, path, args.workload)
    print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
