"""Which build of the native kernels this CPU runs."""

import ctypes
import functools
import importlib
import os
from types import ModuleType

SETTING = "REGRAFT_CPU_LEVEL"
WITH_BF16_PRODUCTS = ("amx", "avx512", "i8mm")
_OMP_PAUSE_SOFT = 1
NOT_BUILT = "Its native kernels were not built: install a C++ compiler and Python's headers, then reinstall regraft."


@functools.cache
def module(level: str) -> ModuleType | None:
    # torch must be loaded first, so that the kernels bind to its OpenMP runtime; this package's parent imports it.
    try:
        loaded = importlib.import_module(f"regraft.kernels.cpu._{level}")
    except ImportError:
        return None
    if level == "portable" and hasattr(os, "register_at_fork"):
        _end_threads_before_forks(loaded)
    return loaded


def _end_threads_before_forks(loaded: ModuleType) -> None:
    """A forked child would wait for ever for OpenMP threads that it does not have. They start again when needed."""
    if pause := getattr(ctypes.CDLL(loaded.__file__), "omp_pause_resource_all", None):
        os.register_at_fork(before=functools.partial(pause, _OMP_PAUSE_SOFT))


def available() -> list[str]:
    """The levels that are built and that this CPU can run, fastest first."""
    portable = module("portable")
    if portable is None:
        return []
    # Intel's cores multiply pairs of bfloat16 at half the rate of float32.
    wide = ["avx512f", "avx512"] if portable.is_intel() else ["avx512", "avx512f"]
    order = ["amx", *wide, "avxvnni", "avx2", "i8mm", "dotprod", "portable"]
    return [level for level in order if portable.can_run(level) and module(level)]


def chosen() -> str:
    level = os.environ.get(SETTING) or available()[0]
    if level not in available():
        raise ValueError(f"{SETTING} is {level!r}, but this machine offers only {', '.join(available())}")
    return level
