"""Everyday transformers code, timed as it stands and after the one added line `regraft.patch(model)`.

It prints a line of JSON for each job. Both sides are float32, so their results must agree.
"""

import argparse
import json
import random
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy
import torch
import transformers as hf
from torch import Tensor

import regraft
from benchmarks import specialists

WORDS = " ".join(topics[name] for name in sorted(topics)).split()
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Job(NamedTuple):
    model: Any  # the one to patch
    work: Callable[..., Tensor]  # for a seed. A specialist, if it is given too, takes the model's place
    specialist: Callable[[], specialists.Specialist] | None = None


def texts(count: int, least: int, most: int, seed: int) -> list[str]:
    """The lengths, in words, are the same for every seed."""
    starts, lengths = random.Random(seed), random.Random(0)
    spans = [(starts.randrange(len(WORDS) - most), lengths.randint(least, most)) for _ in range(count)]
    return [" ".join(WORDS[start : start + length]) for start, length in spans]


def exactly(tokens: int) -> dict[str, Any]:
    return {"max_new_tokens": tokens, "min_new_tokens": tokens, "do_sample": False}


def generating(name: str, auto: Any, count: int, **options: Any) -> Job:
    model = auto.from_pretrained(name, dtype=torch.float32)
    side = "right" if model.config.is_encoder_decoder else "left"
    tokenizer = hf.AutoTokenizer.from_pretrained(name, padding_side=side)

    def work(seed: int, generate: Any = None) -> Tensor:
        inputs = tokenizer(texts(count, 8, 80, seed), padding=True, return_tensors="pt")
        return (generate or model.generate)(**inputs, **exactly(32), **options)

    return Job(model, work)


def text() -> Job:
    return generating(CHAT, hf.AutoModelForCausalLM, 16)


def beams() -> Job:
    return generating(CHAT, hf.AutoModelForCausalLM, 4, num_beams=4)


def summaries() -> Job:
    job = generating(name := "google/flan-t5-small", hf.AutoModelForSeq2SeqLM, 16)
    return job._replace(specialist=lambda: specialists.ctranslate2_text(name))


def rollouts() -> Job:
    """As under a trainer: the weights change before every call. Only `generate` differs between the sides."""
    model, generate, _ = generating(CHAT, hf.AutoModelForCausalLM, 8)
    norm = model.model.norm.weight.detach().clone()

    @torch.no_grad()
    def work(seed: int) -> Tensor:
        for parameter in model.parameters():
            parameter.neg_().neg_()
        model.model.norm.weight.copy_(norm * torch.linspace(1, 1.2 + 0.1 * seed, len(norm)))
        return generate(seed)

    return Job(model, work)


def pictures() -> Job:
    """Four questions about each of two pictures."""
    from PIL import Image

    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    model = hf.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    processor = hf.AutoProcessor.from_pretrained(name, do_image_splitting=False)
    processor.tokenizer.padding_side = "left"

    def work(seed: int) -> Tensor:
        tiles = numpy.random.default_rng(seed).integers(0, 256, (2, 4, 4, 3), dtype=numpy.uint8)
        images = [[Image.fromarray(tiles[i // 4]).resize((512, 512))] for i in range(8)]
        parts = [[{"type": "image"}, {"type": "text", "text": each}] for each in texts(8, 4, 24, seed)]
        chats = [[{"role": "user", "content": content}] for content in parts]
        prompts = processor.apply_chat_template(chats, add_generation_prompt=True)
        inputs = processor(text=prompts, images=images, padding=True, return_tensors="pt")
        return model.generate(**inputs, **exactly(32))

    return Job(model, work)


def speech() -> Job:
    name = "openai/whisper-tiny"
    model = hf.AutoModelForSpeechSeq2Seq.from_pretrained(name, dtype=torch.float32)
    extractor = hf.AutoFeatureExtractor.from_pretrained(name)

    def work(seed: int, generate: Any = None) -> Tensor:
        pitches = numpy.random.default_rng(seed).uniform(100, 900, (4, 40)).repeat(4000, 1)
        sounds = list(numpy.sin(2 * numpy.pi * pitches.cumsum(1) / 16000))
        features = extractor(sounds, sampling_rate=16000, return_tensors="pt")
        return (generate or model.generate)(**features, language="en", **exactly(64))

    return Job(model, work, lambda: specialists.ctranslate2_speech(name))


def encoding(name: str, auto: Any, pairs: bool) -> Job:
    """In batches of 32 that are sorted by length, which is the stock code's best case."""
    model, tokenizer = auto.from_pretrained(name, dtype=torch.float32), hf.AutoTokenizer.from_pretrained(name)

    @torch.no_grad()
    def work(seed: int, forward: Any = model) -> Tensor:
        passages, results = sorted(texts(256, 6, 120, seed), key=len), []
        for first in range(0, 256, 32):
            batch = passages[first : first + 32]
            columns = (["How is a name looked up?"] * 32, batch) if pairs else (batch,)
            output = forward(**tokenizer(*columns, padding=True, truncation=True, return_tensors="pt"))
            results.append(output.logits if pairs else output.last_hidden_state[:, 0])
        return torch.cat(results)

    return Job(model, work)


def embeddings() -> Job:
    job = encoding("sentence-transformers/all-MiniLM-L6-v2", hf.AutoModel, pairs=False)
    return job._replace(specialist=lambda: specialists.onnx_runtime("Xenova/all-MiniLM-L6-v2"))


def reranking() -> Job:
    return encoding("cross-encoder/ms-marco-MiniLM-L6-v2", hf.AutoModelForSequenceClassification, pairs=True)


JOBS = {job.__name__: job for job in (text, rollouts, beams, summaries, pictures, speech, embeddings, reranking)}


def measure(name: str, runs: int, with_specialist: bool) -> dict[str, Any]:
    """The sides take turns, so that the machine's load meets all. Each run has other inputs; the first warms up."""
    stock, patched = JOBS[name](), JOBS[name]()
    engine, sides = regraft.patch(patched.model), {"stock": stock.work, "patched": patched.work}
    if with_specialist and stock.specialist:
        library, run = stock.specialist()
        sides[library] = lambda seed: stock.work(seed, run)
    seconds, same = {side: list[float]() for side in sides}, dict.fromkeys(list(sides)[1:], True)
    for seed in range(runs + 1):
        results = {}
        for side, work in sides.items():
            start = time.perf_counter()
            results[side] = work(seed).float()
            seconds[side].append(time.perf_counter() - start)
        for side in same:
            own, expected = results[side], results["stock"]
            same[side] &= own.shape == expected.shape and torch.allclose(own, expected, rtol=0, atol=1e-3)
    best = {side: min(times[1:]) for side, times in seconds.items()}
    figures = {
        "seconds": {side: round(each, 3) for side, each in best.items()},
        "times": {side: round(best["stock"] / best[side], 2) for side in same},
        "same": same,
        "engine": engine.stats.steps > 0,
    }
    regraft.unpatch(patched.model)
    return {"job": name} | figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--runs", type=int, default=2)
    parser.add_argument("--specialists", action="store_true", help="time CTranslate2 and ONNX Runtime too")
    args = parser.parse_args()
    hf.logging.disable_progress_bar()
    hf.logging.set_verbosity_error()
    for name in args.jobs or JOBS:
        print(json.dumps(measure(name, args.runs, args.specialists)), flush=True)


if __name__ == "__main__":
    main()
