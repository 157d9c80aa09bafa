"""What the loop needs from a way of running a model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from regraft.adapter.adapted import Adapted
from regraft.engine.options import Options
from regraft.engine.requests import Request


class Row(NamedTuple):
    index: int  # type: ignore[assignment]  # of the prompt, in its call
    position: int


@dataclass
class Counters:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    proposed_tokens: int = 0
    accepted_tokens: int = 0
    preemptions: int = 0
    steps: int = 0
    seconds: float = 0.0
    scheduling_seconds: float = 0.0


class Runner(ABC):
    """Only the thread that holds the loop's lock calls these methods."""

    pages_in_use = 0
    states_in_use = 0

    def __init__(self, adapted: Adapted, options: Options, counters: Counters) -> None:
        self.adapted, self.options, self.counters = adapted, options, counters
        self.max_length = options.max_length or adapted.trained_length
        if self.max_length > adapted.trained_length and adapted.has_position_table:
            raise ValueError(
                f"max_length={self.max_length} is past the model's {adapted.trained_length} positions; lower it"
            )

    def try_adapters(self) -> None:  # noqa: B027
        """Raises if a step cannot run with them. An error later would reach other requests too."""

    @abstractmethod
    def add(self, request: Request) -> None: ...

    @abstractmethod
    def step(self) -> list[Request]:
        """Advance some requests, and return those that have ended."""

    @abstractmethod
    def drop_withdrawn(self) -> None: ...

    @abstractmethod
    def restart(self, give_back_memory: bool = False) -> None:
        """Forget every request and all that is cached, whatever state an interrupted step has left."""

    @abstractmethod
    def rows(self) -> list[Row]:
        """Of the forward pass that is running."""
