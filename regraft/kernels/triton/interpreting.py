"""Makes Triton's interpreter fast and quiet enough to run whole models, while one of this backend's kernels runs."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
from triton.runtime import interpreter

_prepared: set[str] = set()  # the modules whose functions have been called


@contextlib.contextmanager
def interpreting() -> Iterator[None]:
    """Leaves out two things that have no effect, and take most of the time.

    A launch patches the language, and so does every call inside it. And all integer arithmetic is done again in 64
    bits, for an assertion that is skipped.
    """
    functions, builder = interpreter.InterpretedFunction, interpreter.interpreter_builder
    call, options = functions.__call__, builder.options

    def call_prepared(function: Any, *args: Any, **kwargs: Any) -> Any:
        if function.fn.__module__ in _prepared:
            return function.rewrite()(*args, **kwargs)
        _prepared.add(function.fn.__module__)
        return call(function, *args, **kwargs)

    functions.__call__, builder.options = call_prepared, dataclasses.replace(options, sanitize_overflow=options.debug)
    try:
        with np.errstate(all="ignore"):  # a GPU does not warn of a NaN either
            yield
    finally:
        functions.__call__, builder.options = call, options
