"""Records a model's step once, and replays it for any number of tokens without the model's Python."""

from collections.abc import Callable, Sequence

from torch import Tensor

from regraft.kernels.cpu import CpuBackend
from regraft.replay.fusion import fuse
from regraft.replay.graph import UnrecordableError
from regraft.replay.program import Program
from regraft.replay.recorder import trace

__all__ = ["Program", "UnrecordableError", "record"]


def record(
    forward: Callable[..., Tensor],
    examples: Sequence[Tensor],
    backend: CpuBackend,
    max_tokens: int,
    max_logit_rows: int,
) -> Program:
    """`examples` are vectors of integers: each has one for every token, and the last one for every logit row."""
    graph = trace(forward, examples, backend)
    return Program(graph, fuse(graph), backend, max_tokens, max_logit_rows)
