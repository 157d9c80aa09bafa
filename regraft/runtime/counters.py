"""The totals behind `engine.stats`."""

from dataclasses import dataclass


@dataclass(kw_only=True)
class Counters:
    """Totals since the engine was made. A prompt's tokens count once its request has ended."""

    preemptions: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    proposed_tokens: int = 0  # by speculation
    accepted_tokens: int = 0
    steps: int = 0  # forward passes
    seconds: float = 0.0
    scheduling_seconds: float = 0.0
