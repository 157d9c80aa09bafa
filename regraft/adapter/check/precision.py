"""Turns TF32 off for the self-check, whose tolerance is less than TF32's rounding."""

import contextlib
import threading
from collections.abc import Iterator

from regraft.torch_compat import get_fp32_precision, set_fp32_precision

_BACKENDS = ("cuda", "mkldnn")
# A setting that has no value of its own reads as its parent's. With parents first, only those that have one are set.
_SETTINGS = [("generic", "all"), *((backend, name) for name in ("all", "matmul", "conv") for backend in _BACKENDS)]

# PyTorch's settings are the whole process's, so the last check to end puts them back.
_lock, _checks, _users_settings = threading.Lock(), set[object](), dict[tuple[str, str], str]()


@contextlib.contextmanager
def true_float32() -> Iterator[None]:
    """Float32 matmuls keep all their bits. If they do already, no setting is touched."""
    check = object()
    try:
        with _lock:
            _checks.add(check)
            if any(get_fp32_precision(backend, "matmul") not in ("none", "ieee") for backend in _BACKENDS):
                for setting in _SETTINGS:
                    if (precision := get_fp32_precision(*setting)) != "ieee":
                        _users_settings[setting] = precision
                        set_fp32_precision(*setting, "ieee")
        yield
    finally:
        with _lock:
            _checks.discard(check)
            while _users_settings and not _checks:
                setting, precision = _users_settings.popitem()
                set_fp32_precision(*setting, precision)
