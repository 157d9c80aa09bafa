"""Quantised weights against bfloat16, and against llama.cpp's Q8_0 and Q4_0. docs/quantisation.md has the method.

python -m benchmarks.quantisation --text FILE     # perplexity
python -m benchmarks.quantisation                 # speed
"""

import argparse
import math
import os
import sys
from pathlib import Path
from statistics import median

from benchmarks.models import gguf_path, model_path
from benchmarks.results import in_fresh_process
from benchmarks.worker import Worker
from benchmarks.workloads import WARM_UP, Request, requests

WINDOW = 512  # tokens that are scored together
FORMATS = ("bfloat16", "int8", "Q8_0", "int4", "Q4_0")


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


def perplexity(model: str, formats: list[str], text: str, tokens: int) -> None:
    base = in_fresh_process(losses, model_path(model), "bfloat16", text, tokens)
    print(f"{model:6} bfloat16  perplexity {math.exp(sum(base) / len(base)):.3f}", flush=True)
    for format in (each for each in formats if each != "bfloat16"):
        ours = in_fresh_process(losses, model_path(model), format, text, tokens)
        gaps = [mine - theirs for mine, theirs in zip(ours, base, strict=True)]
        mean = sum(gaps) / len(gaps)
        error = math.dist(gaps, [mean] * len(gaps)) / len(gaps)
        print(f"{model:6} {format:9} rise {math.expm1(mean):+.2%}, standard error {error:.2%}", flush=True)


def start(model: str, format: str, workload: str) -> Worker:
    engine, name = "regraft" if format == "bfloat16" else f"regraft-{format}", model
    if format.startswith("Q"):
        engine, name = "llama.cpp" if workload == "batch" else "llama.cpp-1", f"{model}-{format}"
    worker = Worker(engine, name, model_path(model), sys.executable, {})
    worker.time(WARM_UP)
    return worker


def solo(worker: Worker, path: str, runs: int) -> str:
    """Decoding takes what the whole request takes beyond one that ends at its first token."""
    whole, first = [], []
    for seed in range(runs):
        (request,), (other,) = requests("solo", path, seed), requests("solo", path, runs + seed)
        whole.append(worker.time([request]))
        first.append(worker.time([Request(other.prompt, 1)]))
    rate = (request.new_tokens - 1) / (median(whole) - median(first))
    return f"{median(whole):.2f} s, decoding {rate:.1f} tokens/s"


def batch(worker: Worker, path: str, runs: int) -> str:
    return f"{median(worker.time(requests('batch', path, seed)) for seed in range(runs)):.2f} s"


def speed(model: str, formats: list[str], workload: str, runs: int) -> None:
    for format in formats:
        if format.startswith("Q") and not ("LLAMA_SERVER" in os.environ and gguf_path(f"{model}-{format}").exists()):
            print(f"Skipping {format}: it needs LLAMA_SERVER and {gguf_path(f'{model}-{format}')}", file=sys.stderr)
            continue
        worker = start(model, format, workload)
        try:
            figures = {"solo": solo, "batch": batch}[workload](worker, model_path(model), runs)
        finally:
            worker.close()
        print(f"{model:6} {workload:6} {format:9} {figures}; started in {worker.start_seconds:.1f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, choices in {"models": ("dense", "moe"), "formats": FORMATS, "workloads": ("solo", "batch")}.items():
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=choices)
    parser.add_argument("--runs", type=int, default=3, help="the median is reported; default: %(default)s")
    parser.add_argument("--text", type=Path, help="measure perplexity on this file, and not speed")
    parser.add_argument("--tokens", type=int, default=8192, help="of the text; default: %(default)s")
    args = parser.parse_args()
    if args.runs < 1 or args.tokens < 2:
        parser.error("--runs must be at least 1, and --tokens at least 2")
    for model in args.models:
        if args.text:
            perplexity(model, args.formats, args.text.read_text(encoding="utf-8"), args.tokens)
        for workload in [] if args.text else args.workloads:
            speed(model, args.formats, workload, args.runs)


if __name__ == "__main__":
    main()
