"""Quantised weights against bfloat16, and against llama.cpp's Q8_0 and Q4_0. docs/quantisation.md has the method.

python -m benchmarks.quantisation --text FILE     # perplexity
python -m benchmarks.quantisation                 # speed
"""

import argparse
import math
import os
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median

from benchmarks.models import gguf_path, model_path
from benchmarks.results import in_fresh_process
from benchmarks.worker import Worker
from benchmarks.workloads import WARM_UP, Request, requests

WINDOW = 512  # tokens that are scored together
MODELS = ("dense", "moe")
PEERS = {"int8": "Q8_0", "int4": "Q4_0"}


def round_as_llama_cpp(model, format: str) -> None:
    """Puts the values of llama.cpp's format into the weights. Routers stay, and the head has 8 bits."""
    import gguf
    import torch

    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and "router" not in name:
            kind = gguf.GGMLQuantizationType["Q8_0" if parameter is model.get_output_embeddings().weight else format]
            values = gguf.dequantize(gguf.quantize(parameter.detach().float().numpy(), kind), kind)
            parameter.data = torch.from_numpy(values).to(parameter.dtype)


def losses(path: str, format: str, text: str, tokens: int) -> list[float]:
    """The negative log-probability of each token."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    import regraft

    ids = AutoTokenizer.from_pretrained(path)(text, verbose=False)["input_ids"][:tokens]
    if len(ids) < tokens:
        raise ValueError(f"the text has {len(ids)} tokens; give a longer one, or lower --tokens")
    if format.startswith("Q"):
        model = AutoModelForCausalLM.from_pretrained(path, dtype="bfloat16")
        round_as_llama_cpp(model, format)
        engine = regraft.wrap(model)
    else:
        engine = regraft.load(path, dtype="bfloat16", quantization=None if format == "bfloat16" else format)
    scores = engine.score([ids[at : at + WINDOW] for at in range(0, tokens - 1, WINDOW)], progress=False)
    return [-logprob for score in scores for logprob in score.logprobs]


def perplexity(model: str, text: str, tokens: int) -> None:
    base = in_fresh_process(losses, model_path(model), "bfloat16", text, tokens)
    print(f"{model:6} bfloat16  perplexity {math.exp(sum(base) / len(base)):.3f}", flush=True)
    for format in ("int8", "int4", "Q4_0"):
        ours = in_fresh_process(losses, model_path(model), format, text, tokens)
        gaps = [mine - theirs for mine, theirs in zip(ours, base, strict=True)]
        mean = sum(gaps) / len(gaps)
        error = math.dist(gaps, [mean] * len(gaps)) / len(gaps)
        print(f"{model:6} {format:9} rise {math.expm1(mean):+.2%}, standard error {error:.2%}", flush=True)


def start(stack: ExitStack, engine: str, name: str, path: str) -> Worker:
    worker = stack.enter_context(closing(Worker(engine, name, path, sys.executable, {})))
    worker.time(WARM_UP[:1])
    return worker


def solo(workers: dict[str, Worker], path: str, runs: int) -> dict[str, str]:
    """Decoding takes what a request takes beyond one that ends at its first token. The formats take turns."""
    times: dict[str, list[tuple[float, float]]] = {format: [] for format in workers}
    for seed in range(runs):
        (request,), (other,) = requests("solo", path, seed), requests("solo", path, runs + seed)
        for format, worker in workers.items():
            times[format].append((worker.time([request]), worker.time([Request(other.prompt, 1)])))
    medians = {format: [median(column) for column in zip(*pairs, strict=True)] for format, pairs in times.items()}
    return {
        format: f"{whole:.2f} s, decoding {(request.new_tokens - 1) / (whole - first):.1f} tokens/s"
        for format, (whole, first) in medians.items()
    }


def speed(model: str, runs: int, give_up: float) -> None:
    path = model_path(model)
    files = {format: f"{model}-{format}" for format in PEERS.values()}
    files = {
        format: name for format, name in files.items() if os.environ.get("LLAMA_SERVER") and gguf_path(name).exists()
    }
    if len(files) < len(PEERS):
        print(f"llama.cpp needs LLAMA_SERVER, and files such as {gguf_path(f'{model}-Q4_0')}", file=sys.stderr)

    def show(workload: str, figures: dict[str, str]) -> None:
        for format, text in figures.items():
            print(f"{model:6} {workload:6} {format:9} {text}", flush=True)

    with ExitStack() as stack:
        ours = {"bfloat16": start(stack, "regraft", model, path)}
        ours |= {format: start(stack, f"regraft-{format}", model, path) for format in PEERS}
        show("start", {format: f"{worker.start_seconds:.1f} s" for format, worker in ours.items()})
        show("solo", solo(ours, path, runs))
        for format, name in files.items():
            with ExitStack() as peer:
                show("solo", solo({format: start(peer, "llama.cpp-1", name, path)}, path, 1))
        for format, rival in PEERS.items():
            seconds = ours[format].time(requests("batch", path))
            show("batch", {format: f"{seconds:.1f} s"})
            if rival in files:
                with ExitStack() as peer:
                    taken = start(peer, "llama.cpp", files[rival], path).time(
                        requests("batch", path), give_up * seconds
                    )
                show("batch", {rival: f"{'over ' * (taken >= give_up * seconds)}{taken:.1f} s"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--runs", type=int, default=3, help="of regraft on solo; default: %(default)s")
    parser.add_argument(
        "--give-up", type=float, default=math.inf, metavar="K", help="stop llama.cpp's batch at K times ours"
    )
    parser.add_argument("--text", type=Path, help="measure perplexity on this file, and not speed")
    parser.add_argument("--tokens", type=int, default=4096, help="of the text; default: %(default)s")
    args = parser.parse_args()
    if args.runs < 1 or args.tokens < 2 or not args.give_up > 0:
        parser.error("--runs and --give-up must be positive, and --tokens at least 2")
    for model in args.models:
        if args.text:
            perplexity(model, args.text.read_text(encoding="utf-8"), args.tokens)
        else:
            speed(model, args.runs, args.give_up)


if __name__ == "__main__":
    main()
