"""Make any Hugging Face model fast in one call."""

from importlib import metadata as _metadata

from regraft.adapter import switch as _switch
from regraft.api import load, wrap
from regraft.engine.engine import Engine
from regraft.engine.report import Report, Stats
from regraft.engine.results import Completion, Piece, Score
from regraft.engine.sampling import Sampling
from regraft.engine.speculation.choices import Draft, Medusa
from regraft.errors import CheckpointError, RankError, RequestError, UnsupportedModelError
from regraft.patching import patch, unpatch

__all__ = [
    "CheckpointError",
    "Completion",
    "Draft",
    "Engine",
    "Medusa",
    "Piece",
    "RankError",
    "Report",
    "RequestError",
    "Sampling",
    "Score",
    "Stats",
    "UnsupportedModelError",
    "load",
    "patch",
    "unpatch",
    "wrap",
]
__version__ = _metadata.version("regraft")

_switch.register()
