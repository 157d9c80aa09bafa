"""What adapters, speculation and structured output gain or cost on SmolLM2, each against the same engine without."""

import argparse
import json
import random
import tempfile
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch

import regraft
from benchmarks.models import model_path
from benchmarks.workloads import passage, requests

RUNS = 3
QUESTIONS = [
    "Write a story about a lighthouse keeper who finds a map.",
    "Explain why the sky is blue and sunsets are red.",
    "What should I think about before moving to another country?",
]
FIELDS = {
    "name": {"type": "string", "maxLength": 24},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "height": {"type": "number", "minimum": 0, "maximum": 3},
    "active": {"type": "boolean"},
    "colour": {"enum": ["red", "green", "blue"]},
    "code": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    "born": {"type": "string", "format": "date"},
    "story": {"type": "string"},
    "tags": {"type": "array", "items": {"type": "string", "maxLength": 10}, "maxItems": 3},
    "parent": {"anyOf": [{"type": "null"}, {"type": "object", "properties": {"id": {"type": "integer"}}}]},
}


def timed(work: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work(*args, progress=False, **kwargs)
    return time.perf_counter() - start, result


def adapters(path: str) -> dict[str, float]:
    """Four adapters of rank 16 on every linear but the head, dealt out over the `batch` workload."""
    import peft
    from transformers import AutoModelForCausalLM

    engine, seconds = regraft.load(path, dtype="bfloat16", prefix_cache=False), {True: [], False: []}
    config = peft.LoraConfig(r=16, target_modules="all-linear")
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(path), config)
    for name in "abcd":
        for parameter in (each for each in model.parameters() if each.requires_grad):
            torch.nn.init.normal_(parameter, std=0.01)
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            engine.load_adapter(folder, name)
    for seed in range(RUNS):
        batch = requests("batch", path, seed)
        for adapted, times in seconds.items():
            samplings = [
                regraft.Sampling(max_new_tokens=each.new_tokens, adapter="abcd"[index % 4] if adapted else None)
                for index, each in enumerate(batch)
            ]
            times.append(timed(engine.generate, [each.prompt for each in batch], samplings, ignore_eos=True)[0])
    plain, adapted = median(seconds[False]), median(seconds[True])
    return {
        "none, seconds": plain,
        "four adapters, seconds": adapted,
        "throughput lost, %": 100 - 100 * plain / adapted,
    }


def speculation(path: str) -> dict[str, float]:
    """One greedy request for 192 tokens.

    After two copies of a passage and the start of a third, the model repeats it. After one, it often strays.
    """
    engines = [
        regraft.load(path, dtype="bfloat16", speculation=choice, prefix_cache=False) for choice in (None, "ngram")
    ]
    passages = [passage(path, random.Random(seed), 224) for seed in range(RUNS)]
    questions = [[{"role": "user", "content": question}] for question in QUESTIONS]
    templated = engines[0].tokenizer.apply_chat_template(questions, add_generation_prompt=True, return_dict=False)
    figures = {}
    texts = {
        "repeating": [each[:112] * 2 + each[:32] for each in passages],
        "partly repeating": [each + each[:32] for each in passages],
        "new": templated,
    }
    for name, prompts in texts.items():
        ratios = []
        for prompt in prompts:
            (plain, expected), (fast, actual) = (
                timed(engine.generate, prompt, max_new_tokens=192, ignore_eos=True) for engine in engines
            )
            if actual.token_ids != expected.token_ids:
                raise RuntimeError("speculation changed the output")
            ratios.append(plain / fast)
        figures[f"{name} text, speed-up"] = median(ratios)
    return figures


def structured(path: str) -> dict[str, float]:
    """200 sampled outputs under 40 schemas, against free outputs of the same lengths."""
    import jsonschema

    engine, rng = regraft.load(path, dtype="bfloat16", prefix_cache=False), random.Random(0)
    names = [rng.sample(sorted(FIELDS), rng.randint(1, 4)) for _ in range(40)] * 5
    schemas = [
        {"type": "object", "properties": {n: FIELDS[n] for n in each}, "required": each, "additionalProperties": False}
        for each in names
    ]
    prompts = [f"A person's {', '.join(each)} as JSON:\n" for each in names]
    engine.generate("JSON:", json_schema={"type": "null"})  # the first constraint prepares the vocabulary
    samplings = [regraft.Sampling(json_schema=schema, max_new_tokens=96) for schema in schemas]
    constrained, outputs = timed(engine.generate, prompts, samplings, temperature=1.0, seed=0)
    lengths = [regraft.Sampling(max_new_tokens=len(output.token_ids), ignore_eos=True) for output in outputs]
    free, _ = timed(engine.generate, prompts, lengths, temperature=1.0, seed=0)
    whole = [
        (output, schema) for output, schema in zip(outputs, schemas, strict=True) if output.finish_reason != "length"
    ]
    valid = sum(jsonschema.Draft202012Validator(schema).is_valid(json.loads(output.text)) for output, schema in whole)
    return {
        "valid": valid,
        "invalid": len(whole) - valid,
        "cut off": len(outputs) - len(whole),
        "throughput lost, %": 100 - 100 * free / constrained,
    }


def main() -> None:
    measures = {measure.__name__: measure for measure in (adapters, speculation, structured)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", metavar="|".join(measures), default=list(measures))
    for name in parser.parse_args().measures:
        figures = measures[name](model_path("dense"))
        print(json.dumps({"measure": name} | {key: round(value, 2) for key, value in figures.items()}), flush=True)


if __name__ == "__main__":
    main()
