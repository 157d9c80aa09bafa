"""Make any Hugging Face model fast in one call."""

from importlib import metadata as _metadata

from regraft import collector as _collector

# torch and transformers make half a million objects, and searching those for cycles takes a sixth of the import.
with _collector.paused(making_lasting_objects=True):
    from regraft.adapter import switch as _switch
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
    from regraft.text.results import Completion, Piece, Score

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
    "Stats",
    "Submission",
    "UnsupportedModelError",
    "load",
    "patch",
    "unpatch",
    "wrap",
]
__version__ = _metadata.version("regraft")

_switch.register()
