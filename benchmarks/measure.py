"""Measure what the race does not, each in a fresh process, and append to the results."""

import random
import re
import timeit
from functools import partial
from pathlib import Path
from statistics import median

import torch
from torch import Tensor
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import regraft
from benchmarks.engines import SAMPLED, generate
from benchmarks.models import GGUF_MODELS, gguf_path, model_path
from benchmarks.results import Cell, command_line, in_fresh_process
from benchmarks.workloads import WARM_UP, Request, passage, requests

Figures = dict[str, float]
load = partial(regraft.load, device="cpu")


def _resident_gigabytes(field: str) -> float:
    """Not `ru_maxrss`, which starts from the parent's."""
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9


def memory(path: str) -> Figures:
    idle = _resident_gigabytes("VmRSS")
    load(path, dtype="bfloat16").close()
    peak = _resident_gigabytes("VmHWM") - idle
    weights = sum(file.stat().st_size for file in Path(path).glob("*.safetensors")) / 1e9
    return {"weights, GB": weights, "peak over an idle import, GB": peak, "peak / weights": peak / weights}


def codes(path: str) -> Figures:
    """Resident memory once a GGUF file has loaded."""
    idle = _resident_gigabytes("VmRSS")
    with load(path):
        held = _resident_gigabytes("VmRSS") - idle
    size = Path(path).stat().st_size / 1e9
    return {"file, GB": size, "over an idle import, GB": held, "held / file": held / size}


def scale(path: str) -> Figures:
    batches = [requests("batch", path, seed) for seed in range(13)]
    tenfold = [request for batch in batches[3:] for request in batch]
    with load(path, dtype="bfloat16") as engine:
        generate(engine, WARM_UP)
        once = median(timeit.timeit(partial(generate, engine, batch), number=1) for batch in batches[:3])
        peak_once = _resident_gigabytes("VmHWM")
        ten_times = timeit.timeit(partial(generate, engine, tenfold), number=1)
    return {
        "batch, seconds": once,
        "ten times batch, seconds": ten_times,
        "ratio": ten_times / once,
        "peak after batch, GB": peak_once,
        "peak after ten times batch, GB": _resident_gigabytes("VmHWM"),
    }


def scheduling(path: str) -> Figures:
    """Requests are short, so that the scheduler has the most to do for each token."""
    rng = random.Random(0)
    queue = [Request(passage(path, rng, rng.randint(4, 12)), rng.randint(2, 6)) for _ in range(10_000)]
    with load(path, dtype="bfloat16") as engine:
        generate(engine, queue)
        total, part = engine.stats.seconds, engine.stats.scheduling_seconds
    return {"10,000 requests, seconds": total, "scheduling, seconds": part, "scheduling, %": 100 * part / total}


def sampling(path: str) -> Figures:
    """64 requests in int8 with short prompts, so that choosing tokens has its greatest share. The sides take turns."""
    rng, times = random.Random(0), []
    with load(path, dtype="bfloat16", quantization="int8") as engine:
        for _ in range(8):
            batches = [([Request(passage(path, rng, 16), 64) for _ in range(64)], fields) for fields in ({}, SAMPLED)]
            times.append([timeit.timeit(partial(generate, engine, x, **fields), number=1) for x, fields in batches])
    greedy, sampled = map(median, zip(*times[1:], strict=True))
    return {"greedy, seconds": greedy, "top_p and a penalty, seconds": sampled, "ratio": sampled / greedy}


def watching(path: str) -> Figures:
    """What the look for changes adds to a call of a wrapped model. Short and long calls take turns."""
    model, steps = AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16), 32

    def call_over_step(frozen: bool) -> float:
        with regraft.wrap(model, frozen=frozen) as engine:

            def seconds(tokens: int) -> float:
                call = partial(engine.generate, [5], max_new_tokens=tokens, temperature=0, ignore_eos=True)
                return timeit.timeit(call, number=1)

            short, long = map(median, zip(*[(seconds(1), seconds(1 + steps)) for _ in range(21)], strict=True))
        return short / ((long - short) / steps)

    return {"one-token call, decode steps": call_over_step(False), "frozen, decode steps": call_over_step(True)}


def embed(path: str) -> Figures:
    """transformers takes padded batches of 32, both in the order given and sorted by length, its best case."""
    tokenizer, model = AutoTokenizer.from_pretrained(path), AutoModel.from_pretrained(path, dtype=torch.float32)
    rng = random.Random(0)
    texts = [tokenizer.decode(passage(path, rng, round(2 ** rng.uniform(3, 8)))) for _ in range(512)]
    by_length = sorted(texts, key=lambda text: len(tokenizer.tokenize(text)))

    @torch.inference_mode()
    def padded(ordered: list[str]) -> Tensor:
        means = []
        for start in range(0, len(ordered), 32):
            batch = tokenizer(ordered[start : start + 32], padding=True, return_tensors="pt")
            mask = batch["attention_mask"][..., None]
            means.append((model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1))
        return torch.cat(means)

    with load(path, dtype="float32") as engine:
        packed = partial(engine.embed, pooling="mean", progress=False)
        difference = (packed(texts[:64]) - padded(texts[:64])).abs().max().item()  # and both are now warm
        runs = {
            "regraft": partial(packed, texts),
            "transformers": partial(padded, texts),
            "transformers, sorted by length": partial(padded, by_length),
        }
        seconds = {f"{name}, seconds": median(timeit.repeat(run, number=1, repeat=3)) for name, run in runs.items()}
    return seconds | {"largest difference": difference}


def accuracy(path: str) -> Figures:
    """Errors in nats on 1,024 sampled tokens, against an uncached float32 forward pass with eager attention."""
    rng = random.Random(0)
    prompts = [passage(path, rng, rng.randint(2, 128)) for _ in range(16)]

    def sample(dtype: str) -> list:
        sampling = regraft.Sampling(max_new_tokens=64, temperature=1.0, seed=0, ignore_eos=True, logprobs=True)
        with load(path, dtype=dtype) as engine:
            return engine.generate(prompts, sampling, progress=False)

    @torch.inference_mode()
    def score(completions: list, **options: object) -> Tensor:
        model, scores = AutoModelForCausalLM.from_pretrained(path, **options), []
        for prompt, completion in zip(prompts, completions, strict=True):
            ids = torch.tensor([*prompt, *completion.token_ids])
            logits = model(ids[None], use_cache=False).logits[0, len(prompt) - 1 : -1]
            scores.append(logits.float().log_softmax(-1).gather(1, ids[len(prompt) :, None])[:, 0])
        return torch.stack(scores)

    def reported(completions: list) -> Tensor:
        return torch.tensor([list(completion.logprobs) for completion in completions])

    exact = partial(score, dtype=torch.float32, attn_implementation="eager")
    full, half = sample("float32"), sample("bfloat16")
    expected = exact(half)
    ours = (reported(half) - expected).abs().mean().item()
    theirs = (score(half, dtype=torch.bfloat16) - expected).abs().mean().item()
    return {
        "float32, largest error": (reported(full) - exact(full)).abs().max().item(),
        "bfloat16, mean error": ours,
        "transformers' bfloat16, mean error": theirs,
        "ratio": ours / theirs,
    }


MEASURES = {
    "memory": (memory, ["moe"]),
    "codes": (codes, list(GGUF_MODELS)),
    "scale": (scale, ["dense"]),
    "scheduling": (scheduling, ["dense"]),
    "sampling": (sampling, ["dense"]),
    "watching": (watching, ["dense"]),
    "embed": (embed, ["minilm"]),
    "accuracy": (accuracy, ["dense", "moe", "gpt2"]),
}


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("measures", nargs="*", help=f"any of {', '.join(MEASURES)}; default: all")
    parser.add_argument("--models", nargs="+", help="only these of each measure's models")
    args = parser.parse_args()
    if not set(args.measures) <= set(MEASURES):
        parser.error(f"the measures are {', '.join(MEASURES)}")
    for name in args.measures or MEASURES:
        measure, models = MEASURES[name]
        for model in models:
            if model in (args.models or models):
                figures = in_fresh_process(
                    measure, str(gguf_path(model)) if model in GGUF_MODELS else model_path(model)
                )
                args.results.record(Cell("measure", model, name, "regraft"), figures=figures)


if __name__ == "__main__":
    main()
