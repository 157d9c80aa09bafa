"""The exceptions that regraft raises, and its warnings."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterable


class RequestError(ValueError):
    """A call was refused before any work started. `indices` lists every prompt that is at fault."""

    def __init__(self, message: str, indices: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.indices = list(indices)


class UnsupportedModelError(Exception):
    """The model cannot be served as asked. The message names the module or feature."""


class CheckpointError(OSError):
    """A checkpoint is missing, damaged or incomplete. The message names the id, file or tensor."""


class RankError(RuntimeError):
    """Ranks that run one model together have lost each other, or were not given the same calls."""


def describe(error: BaseException) -> str:
    """One line about an error that other code raised, for use inside a message."""
    text = " ".join(str(error).split())
    if isinstance(error, UnsupportedModelError):
        return text
    return f"{type(error).__name__}: {text[:300]}"


def warn(message: str) -> None:
    """A warning that points at the nearest caller outside regraft."""
    frame, level, package = sys._getframe(1), 2, os.path.dirname(__file__) + os.sep  # noqa: SLF001
    while frame.f_back and frame.f_code.co_filename.startswith((package, contextlib.__file__)):  # and its decorators
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
