"""The pages of cross-attention. They are written once, and all requests with the same source read them."""

from array import array
from dataclasses import dataclass, field

from regraft.cache.pool import Pool


@dataclass(eq=False)
class CachedSource:
    """One sequence's hold on the keys and values of its source."""

    length: int
    name: bytes | None = None  # None shares nothing, but with forks
    pages: array = field(default_factory=lambda: array("i"))
    is_written: bool = False

    def key(self, page: int) -> bytes:
        return repr((self.name, page)).encode()


class SourcePages:
    """Hands out the pages of one group. A source has all of its pages or none."""

    def __init__(self, pool: Pool, page_size: int) -> None:
        self.pool, self._page_size = pool, page_size

    def admit(self, source: CachedSource) -> bool:
        numbers = range(-(-source.length // self._page_size))
        found = [self.pool.find(source.key(page)) for page in numbers] if source.name else [None]
        source.is_written = None not in found
        if source.is_written:
            source.pages = array("i", map(self.pool.share, found))  # type: ignore[arg-type]
        elif len(numbers) <= self.pool.available:
            source.pages = array("i", (self.pool.take() for _ in numbers))
        return bool(source.pages)

    def commit(self, source: CachedSource) -> None:
        source.is_written = True
        for page, number in enumerate(source.pages) if source.name else ():
            self.pool.publish(number, source.key(page))

    def fork(self, parent: CachedSource, child: CachedSource) -> None:
        child.pages, child.is_written = array("i", map(self.pool.share, parent.pages)), parent.is_written

    def release(self, source: CachedSource) -> None:
        for number in source.pages:
            self.pool.give_back(number)
        source.pages, source.is_written = array("i"), False
