"""Keeps Python's cycle collector out of work that it would slow down or spoil."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def paused(making_lasting_objects: bool = False) -> Iterator[None]:
    """Lasting objects join the oldest generation at once, and so are not searched on their way there."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if making_lasting_objects and not gc.get_freeze_count():  # what the user has frozen must stay so
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
