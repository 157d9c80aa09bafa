"""Makes Triton's interpreter fast and quiet enough to run whole models, while one of this backend's kernels runs."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
from triton.runtime import interpreter

_prepared: set[str] = set()  # the modules whose functions have been called
_DTYPES = {
    "fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn,
}  # fmt: skip


def _convert(data: np.ndarray, source: Any, target: Any, rounding: Any) -> np.ndarray:
    """Rounds to the nearest, as a GPU does. The interpreter cuts bits off, and loses the carry in FP8."""
    raw = torch.from_numpy(np.array(data).reshape(-1).view(np.uint8)).view(_DTYPES[source.name])
    converted = raw.to(_DTYPES[target.name]).view(torch.uint8).numpy()
    return converted.view(f"u{target.primitive_bitwidth // 8}").reshape(data.shape)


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
        with (
            mock.patch.object(interpreter, "_convert_float", _convert),
            np.errstate(all="ignore"),
        ):  # a GPU does not warn of a NaN either
            yield
    finally:
        functions.__call__, builder.options = call, options
