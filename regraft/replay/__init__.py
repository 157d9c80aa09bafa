"""Records a model's step once, and replays it for any number of tokens without the model's Python."""

from collections.abc import Callable, Mapping

from torch import Tensor

from regraft.kernels.backend import Backend
from regraft.kernels.cpu import CpuBackend
from regraft.replay.cpu.program import CpuReplay
from regraft.replay.interface import Replay, as_tensors
from regraft.replay.tape import UnrecordableError
from regraft.replay.tracer import Forward, trace

__all__ = ["Replay", "UnrecordableError", "as_tensors", "record"]


def record(
    forward: Forward,
    example: Callable[[int, int], Mapping[str, Tensor]],
    backend: Backend,
    largest: tuple[int, int],
) -> Replay:
    """Traces `forward`, and has the backend lower the tape. Raises UnrecordableError if either cannot.

    `example(tokens, logit_rows)` gives inputs of that size: "logit_rows" has an integer for each of those, and every
    other one an integer or a row of floats for each token. `largest` is the greatest size.
    """
    if isinstance(backend, CpuBackend):
        inputs = example(3, 2)
        return CpuReplay(trace(forward, inputs), inputs, backend, largest)
    if backend.name != "triton":
        raise UnrecordableError(f"the {backend.name} backend has no replay")
    # These import Triton, which is optional.
    from regraft.replay.gpu.program import GpuReplay
    from regraft.replay.gpu.sizes import trace_any_size

    return GpuReplay(trace_any_size(forward, example, largest), backend)  # type: ignore[arg-type]
