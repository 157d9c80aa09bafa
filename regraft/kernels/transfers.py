"""Copies between the host and a GPU that do not make either wait for the other."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def upload(target: Tensor, source: Tensor) -> None:
    """Copy from the host without waiting for the device. `source` may be overwritten as soon as this returns."""
    if target.is_cuda and source.is_cpu:
        # torch does not hand a pinned block out again before the copy from it has run.
        source = torch.empty(source.shape, dtype=source.dtype, device="cpu", pin_memory=True).copy_(source)
    target.copy_(source, non_blocking=True)


def upload_bytes(data: bytearray, device: torch.device) -> Tensor:
    upload(
        target := torch.empty(len(data), dtype=torch.uint8, device=device), torch.frombuffer(data, dtype=torch.uint8)
    )
    return target


def to_device(numbers: Sequence, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """`torch.tensor(numbers, device=device)`, which would wait for all that the device has been given to do."""
    return torch.tensor(numbers, dtype=dtype, device="cpu", pin_memory=device.type == "cuda").to(
        device, non_blocking=True
    )


def download(source: Tensor) -> Callable[[], Tensor]:
    """Starts a copy to the host. The result waits for that copy, and not for what the device is given after it."""
    if not source.is_cuda:
        return source.cpu
    target = torch.empty(source.shape, dtype=source.dtype, device="cpu", pin_memory=True)
    target.copy_(source, non_blocking=True)
    copied = torch.cuda.current_stream(source.device).record_event()

    def wait() -> Tensor:
        copied.synchronize()
        return target

    return wait
