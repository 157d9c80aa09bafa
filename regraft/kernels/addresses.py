"""What some dictionaries hold, by identity. A look for changes compares the tables of thousands of modules."""

import itertools
from array import array

from regraft.kernels.cpu import levels


def addresses(tables: list[dict]) -> bytes:
    """The same bytes for the same keys and values in the same order, for as long as those are alive."""
    native = levels.module("portable")  # unlike Python it does not touch the objects, most of which are in no cache
    return native.addresses(tables) if native else reference(tables)


def reference(tables: list[dict]) -> bytes:
    words = array("Q")
    for table in tables:
        words.extend([*map(id, itertools.chain.from_iterable(table.items())), 0])
    return words.tobytes()
