"""What the executor needs from a recorded step, on any backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from regraft.cache.storage import Storage
from regraft.kernels.backend import Backend
from regraft.kernels.transfers import to_device
from regraft.replay.tape import Tape

MOST_PADDING = 512  # rows that a replay may add to a step, as one more request


class Replay(ABC):
    """A step that runs for any number of tokens, without the model's Python."""

    batch_invariant = False  # whether a row's result has the same bits whatever else is in the step
    has_graphs = False  # whether a step is one launch, which the host need not wait for
    decode_steps: str | None = None  # how they run, for the report, where there is a choice

    def __init__(self, tape: Tape, backend: Backend) -> None:
        self._tape, self._backend = tape, backend

    def renew(self, changed: set[int]) -> bool:
        """See `Tape.renew`."""
        return self._tape.renew(changed, self._backend)

    def use_graphs(  # noqa: B027
        self, storage: Storage, largest: tuple[int, int], rehearse: Callable[[int], Mapping[str, Any]]
    ) -> None:
        """From now on, if the device has them. `rehearse` fills the batch for a step that needs no padding."""

    @abstractmethod
    def run(self, inputs: Mapping[str, Any], segments: int) -> Tensor:
        """[logit rows, width], valid until the next run. The batch must be filled with that many segments."""

    @abstractmethod
    def listing(self, model: nn.Module) -> list[str]:
        """The fused step as lines of text. `model` gives the tensors their names."""

    def release(self) -> None:  # noqa: B027
        """Gives the activations' memory back until the next run."""


def as_tensors(inputs: Mapping[str, Any], device: torch.device) -> dict[str, Tensor]:
    """A step's inputs on the device, in one upload. Code around the head may fail on no rows, so it gets the first."""
    lists = {name: each or [0] for name, each in inputs.items() if not isinstance(each, Tensor)}
    if not lists:
        return dict(inputs)
    joined = to_device([number for each in lists.values() for number in each], device)
    return {**inputs, **dict(zip(lists, joined.split(list(map(len, lists.values()))), strict=True))}
