"""What quantising does to a model's perplexity, and what calibration costs. docs/quantisation.md has the method."""

import argparse
import math
import time
from pathlib import Path
from statistics import median
from unittest import mock

from benchmarks.models import model_path
from benchmarks.results import in_fresh_process

WINDOW = 512  # tokens that are scored together
MODELS = ("dense", "moe")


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
    for format in ("int8", "int4", "fp8", "Q4_0"):
        ours = in_fresh_process(losses, model_path(model), format, text, tokens)
        gaps = [mine - theirs for mine, theirs in zip(ours, base, strict=True)]
        mean = sum(gaps) / len(gaps)
        error = math.dist(gaps, [mean] * len(gaps)) / len(gaps)
        print(f"{model:6} {format:9} rise {math.expm1(mean):+.2%}, standard error {error:.2%}", flush=True)


def calibration_cost(path: str, runs: int = 3) -> float:
    """In prompts of 2,048 tokens in bfloat16. The two take turns."""
    import regraft
    from regraft.adapter.prepared_model import PreparedModel

    def timed(function, *args, **kwargs):
        started = time.perf_counter()
        function(*args, **kwargs)
        seconds.append(time.perf_counter() - started)

    engine, calibrate, seconds = regraft.load(path, dtype="bfloat16", prefix_cache=False), PreparedModel._calibrate, []
    with mock.patch.object(PreparedModel, "_calibrate", lambda *args: timed(calibrate, *args)):
        for _ in range(runs):
            regraft.load(path, dtype="bfloat16", quantization="int4").close()
            timed(engine.generate, list(range(100, 2148)), max_new_tokens=1)
    return median(seconds[::2]) / median(seconds[1::2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--tokens", type=int, default=4096, help="of the text; default: %(default)s")
    args = parser.parse_args()
    if args.tokens < 2:
        parser.error("--tokens must be at least 2")
    for model in args.models:
        perplexity(model, args.text.read_text(encoding="utf-8"), args.tokens)
        print(f"{model:6} calibration takes {in_fresh_process(calibration_cost, model_path(model)):.1f} prompts")


if __name__ == "__main__":
    main()
