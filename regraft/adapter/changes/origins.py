"""Whose code a function or a class is, and which names it uses."""

import dis
import enum
import functools
import sys
import threading
from collections.abc import Iterator
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

_FRAMEWORKS = sys.stdlib_module_names | {"torch", "numpy", "packaging", "regraft"}
_ECOSYSTEM = frozenset({"transformers", "huggingface_hub", "kernels", "peft", "accelerate", "trl"})


class Origin(enum.Enum):
    FRAMEWORK = "Python's, its packaging library's, PyTorch's, NumPy's or ours"
    ECOSYSTEM = "from Hugging Face's libraries or PyTorch's layers"
    INSTALLED = "from any other installed package"
    USER = "from a script, a notebook or a checkpoint"


def origin(code: FunctionType | type | ModuleType) -> Origin:
    if isinstance(code, FunctionType):  # `functools.wraps` gives a function the `__module__` of another
        return _origin_of_module(str(code.__globals__.get("__name__")))
    return _origin_of_module(code.__name__ if isinstance(code, ModuleType) else str(code.__module__))


@functools.cache
def _origin_of_module(name: str) -> Origin:
    package = name.partition(".")[0]
    is_layer = name.startswith("torch.nn.modules.") and name != "torch.nn.modules.module"
    if is_layer or package in _ECOSYSTEM:
        return Origin.ECOSYSTEM
    if package in _FRAMEWORKS:
        return Origin.FRAMEWORK
    folders = PurePath(getattr(sys.modules.get(package), "__file__", None) or "").parts
    is_installed = package != "__main__" and ("site-packages" in folders or "dist-packages" in folders)
    return Origin.INSTALLED if is_installed else Origin.USER


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


@functools.lru_cache(1 << 12)
def names_mentioned(code: CodeType) -> tuple[str, ...]:
    """Globals, attributes, and strings that could be handed to `getattr`."""
    words = (word for each in _with_nested(code) for word in (*each.co_names, *each.co_consts))
    return tuple(dict.fromkeys(word for word in words if isinstance(word, str) and word.isidentifier()))


@functools.lru_cache(1 << 12)
def globals_read(code: CodeType) -> tuple[str, ...]:
    instructions = (instruction for each in _with_nested(code) for instruction in dis.get_instructions(each))
    return tuple(dict.fromkeys(each.argval for each in instructions if each.opname == "LOAD_GLOBAL"))


def own_fields(value: Any) -> dict[str, Any] | None:
    """`vars(value)`, without running any of its code."""
    try:
        return vars(value) if isinstance(value, threading.local) else object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None


def behind_proxy(proxy: Any) -> Any:
    """The object of a `weakref.proxy`, or None if it is gone."""
    try:
        return getattr(proxy.__repr__, "__self__", None)
    except ReferenceError:
        return None
