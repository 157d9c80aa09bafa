"""Make any Hugging Face model fast in one call."""

import importlib as _importlib
import typing as _typing

from regraft import collector as _collector
from regraft import import_hook as _import_hook

if _typing.TYPE_CHECKING:
    from regraft.api import load, wrap
    from regraft.engine.engine import Engine
    from regraft.engine.report import Report, Stats
    from regraft.engine.request_builder import RequestBuilder
    from regraft.engine.submission import Submission
    from regraft.errors import CheckpointError, RankError, RequestError, UnsupportedModelError
    from regraft.options import Draft, Medusa
    from regraft.patching import patch, unpatch
    from regraft.runtime.requests import Request
    from regraft.sampling.parameters import Sampling
    from regraft.server import Server, serve
    from regraft.text.results import Completion, Piece, Score

    __version__: str

__all__ = [
    "CheckpointError",
    "Completion",
    "Draft",
    "Engine",
    "Medusa",
    "Piece",
    "RankError",
    "Report",
    "Request",
    "RequestBuilder",
    "RequestError",
    "Sampling",
    "Score",
    "Server",
    "Stats",
    "Submission",
    "UnsupportedModelError",
    "load",
    "patch",
    "serve",
    "unpatch",
    "wrap",
]
# Each name is imported on first use, so that the command line can answer without torch.
_MODULES = {
    "api": ("load", "wrap"),
    "engine.engine": ("Engine",),
    "engine.report": ("Report", "Stats"),
    "engine.request_builder": ("RequestBuilder",),
    "engine.submission": ("Submission",),
    "errors": ("CheckpointError", "RankError", "RequestError", "UnsupportedModelError"),
    "options": ("Draft", "Medusa"),
    "patching": ("patch", "unpatch"),
    "runtime.requests": ("Request",),
    "sampling.parameters": ("Sampling",),
    "server": ("Server", "serve"),
    "text.results": ("Completion", "Piece", "Score"),
}

if not _typing.TYPE_CHECKING:  # or a misspelt name would pass

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return _importlib.import_module("importlib.metadata").version("regraft")
        if not (module := next((module for module, names in _MODULES.items() if name in names), None)):
            raise AttributeError(f"module 'regraft' has no attribute {name!r}")
        # torch and transformers make half a million objects, and searching those for cycles takes a sixth of the time.
        with _collector.paused(making_lasting_objects=True):
            return globals().setdefault(name, getattr(_importlib.import_module(f"regraft.{module}"), name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__, "__version__"})


_import_hook.import_after("transformers.modeling_utils", "regraft.adapter.switch")
