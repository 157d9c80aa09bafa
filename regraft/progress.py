"""One progress bar for all the stages of a load. Outside a load, the stages show nothing."""

import contextlib
import contextvars
from collections.abc import Collection, Iterator
from typing import Any, TypeVar

_Item = TypeVar("_Item")
_COUNTED, _UNCOUNTED = "{desc}: {percentage:3.0f}%|{bar}| [{elapsed}<{remaining}]", "{desc}"
_bar: contextvars.ContextVar[Any] = contextvars.ContextVar("progress bar", default=None)


@contextlib.contextmanager
def shown(wanted: bool | None) -> Iterator[None]:
    """With None, it shows if transformers' own bars would."""
    from tqdm.auto import tqdm
    from transformers.utils.logging import is_progress_bar_enabled

    if not (is_progress_bar_enabled() if wanted is None else wanted):
        yield
        return
    with tqdm(desc="Loading", total=1, leave=False, bar_format=_UNCOUNTED) as bar:
        token = _bar.set(bar)
        try:
            yield
        finally:
            _bar.reset(token)


def stage(name: str, total: int = 0) -> None:
    if (bar := _bar.get()) is not None:
        bar.bar_format = _COUNTED if total else _UNCOUNTED
        bar.set_description_str(f"Loading: {name}", refresh=False)
        bar.reset(total or 1)


def counted(name: str, items: Collection[_Item]) -> Iterator[_Item]:
    stage(name, len(items))
    for item in items:
        yield item
        if (bar := _bar.get()) is not None:
            bar.update()
