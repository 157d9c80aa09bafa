"""Turns TF32 off for the self-check, whose tolerance is less than TF32's rounding."""

import contextlib
import functools
import threading
from collections.abc import Iterator

import torch

from regraft.torch_compat import get_fp32_precision, set_fp32_precision

_BACKENDS = ("cuda", "mkldnn")
# A setting that has no value of its own reads as its parent's. With parents first, only those that have one are set.
_SETTINGS = [("generic", "all"), *((backend, name) for name in ("all", "matmul") for backend in _BACKENDS)]

# PyTorch's settings are the whole process's, so the last check to end puts them back.
_lock, _checks, _undo = threading.Lock(), set[object](), contextlib.ExitStack()


def _turn_off() -> None:
    older = "highest"
    with contextlib.suppress(RuntimeError):  # the older setting cannot be read once it differs from the newer ones
        older = torch.get_float32_matmul_precision()
    for setting in _SETTINGS:
        if (precision := get_fp32_precision(*setting)) not in ("none", "ieee"):
            _undo.callback(functools.partial(set_fp32_precision, *setting, precision))
            set_fp32_precision(*setting, "ieee")
        elif setting[1] == "matmul" and older != "highest":  # to put the older one back sets this too
            _undo.callback(functools.partial(set_fp32_precision, *setting, precision))
    if older != "highest":
        _undo.callback(torch.set_float32_matmul_precision, older)
        torch.set_float32_matmul_precision("highest")


@contextlib.contextmanager
def true_float32() -> Iterator[None]:
    """Float32 matmuls keep all their bits. If they do already, no setting is touched."""
    check = object()
    try:
        with _lock:
            _checks.add(check)
            _turn_off()
        yield
    finally:
        with _lock:
            _checks.discard(check)
            if not _checks:
                _undo.close()
