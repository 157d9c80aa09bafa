"""The request mixes on which every speed figure is taken."""

import functools
import random
from dataclasses import dataclass
from pydoc_data.topics import topics

WORKLOADS = ("solo", "batch", "prefix", "long")
SHARED_PREFIX = 1024


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    new_tokens: int


WARM_UP = [Request(list(range(200 + i, 264 + i)), 4) for i in range(4)]


@functools.cache
def _prose(path: str) -> list[int]:
    from transformers import AutoTokenizer

    text = "\n".join(topics[name] for name in sorted(topics))
    return AutoTokenizer.from_pretrained(path)(text, verbose=False)["input_ids"]


def passage(path: str, starts: random.Random, length: int) -> list[int]:
    """Token ids of English prose, so that experts are chosen as in use."""
    tokens = _prose(path)
    start = starts.randrange(len(tokens) - length)
    return tokens[start : start + length]


def requests(workload: str, path: str, seed: int = 0) -> list[Request]:
    """Each seed gives other text of the same lengths."""
    text, lengths = functools.partial(passage, path, random.Random(f"{workload}{seed}")), random.Random(0)
    if workload == "solo":
        return [Request(text(128), 128)]
    if workload == "batch":
        return [Request(text(lengths.randint(16, 384)), lengths.randint(16, 192)) for _ in range(32)]
    if workload == "prefix":
        shared = text(SHARED_PREFIX)
        return [Request(shared + text(32), 32) for _ in range(16)]
    if workload == "long":
        return [Request(text(4096), 32)]
    raise ValueError(f"unknown workload {workload!r}; choose from {WORKLOADS}")
