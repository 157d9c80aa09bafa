"""Which request holds which pages and state slot. This is all plain integers."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from regraft.cache.pool import Pool
from regraft.cache.prefix import Branches, extend_keys
from regraft.cache.sources import CachedSource, SourcePages
from regraft.cache.spill import Spill
from regraft.kernels.operations import MaskSpec

GIVEN_BACK = -1
SHORTEST_PROMPT_TO_SNAPSHOT = 4  # in pages; a snapshot at a prompt's end costs a step, which a short one cannot repay


@dataclass(frozen=True)
class Capacity:
    """How many pages and state slots there are, and how many of them may hold prefixes that nobody uses."""

    page_size: int
    groups: Sequence[MaskSpec]
    pages: int  # in each group
    idle_pages: int
    slots: int  # 0 if the model has no recurrent state; otherwise two for each running request, or more
    idle_slots: int
    spilled_pages: int = 0  # of each group, on the host

    def pages_for(self, length: int, mask_spec: MaskSpec) -> int:
        """The fewest pages with which a request can get to `length` tokens."""
        pages = -(-length // self.page_size)
        span = mask_spec.causal and (mask_spec.window or mask_spec.chunk)
        return min(pages, -(-(span - 1) // self.page_size) + 1) if span else pages

    def longest(self, limit: int) -> int:
        """The most tokens, up to `limit`, that a request can have with the cache to itself."""
        fits = all(self.pages_for(limit, mask_spec) <= self.pages for mask_spec in self.groups if not mask_spec.cross)
        return limit if fits else self.pages * self.page_size


@dataclass(eq=False)
class CachedSequence:
    """One sequence's share of the cache."""

    tokens: list[int]  # the owner appends to it
    prompt_length: int
    salt: bytes | None = b""  # only sequences of the same salt share a prefix; None shares nothing
    reusable: int | None = None  # at most this many tokens may come from the prefix cache
    computed: int = 0
    tables: list[array] = field(default_factory=list)  # for each group, the pages from position 0 on
    first_held: list[int] = field(default_factory=list)  # for each group, how many of them were given back
    slot: int = -1
    next_slot: int = -1  # where the running step writes
    keys: list[bytes] = field(default_factory=list)
    shared_pages: int = 0  # how many pages of the prompt an earlier prompt had too
    marks: Mapping[int, bytes] = field(default_factory=dict)  # see `extend_keys`
    spans: Sequence[range] = ()  # no step may end inside one
    source: CachedSource | None = None

    @property
    def page_tables(self) -> list[array]:
        """For every group, that of the source included."""
        return [*self.tables, self.source.pages] if self.source else self.tables

    def span_around(self, end: int) -> range | None:
        """The one that a step would cut if it ended here."""
        return next((span for span in self.spans if span.start < end < span.stop), None)


class CacheManager:
    """Hands pages and state slots to sequences, shares them between equal prefixes, and takes them back."""

    def __init__(self, capacity: Capacity) -> None:
        self.capacity, self.page_size = capacity, capacity.page_size
        self.reset()

    def reset(self) -> None:
        """Forget all content and all sequences. Those that were open must be made anew, not released."""
        capacity = self.capacity
        own = (mask_spec for mask_spec in capacity.groups if not mask_spec.cross)
        spilled = capacity.spilled_pages
        self._pools = [(Pool(capacity.pages, capacity.idle_pages, Spill(spilled) if spilled else None), x) for x in own]
        self.spills = [pool.spill for pool, _ in self._pools if pool.spill]  # by group
        self.sources = SourcePages(Pool(capacity.pages, capacity.idle_pages), self.page_size)
        self._slots = Pool(capacity.slots, capacity.idle_slots)
        self._branches = Branches()
        self._local_groups = [group for group, mask in enumerate(capacity.groups) if mask.window or mask.chunk]

    @property
    def pages_in_use(self) -> int:
        return sum(pool.in_use for pool, _ in self._pools) + self.sources.pool.in_use

    @property
    def states_in_use(self) -> int:
        return self._slots.in_use

    @property
    def extents(self) -> list[int]:
        """How many pages of each group, and then slots, have ever been handed out."""
        pools = [*(pool for pool, _ in self._pools), self.sources.pool][: len(self.capacity.groups)]
        return [*(pool.extent for pool in pools), self._slots.extent]

    def evict_before_growing(self) -> None:
        """From now on, no new page is taken while one holds only a prefix that no request uses."""
        for pool, _ in self._pools:
            pool.idle_limit = 0

    def announce(self, sequence: CachedSequence) -> None:
        """Learn of a prompt before it runs, so that an earlier one can leave its state where the two part."""
        sequence.keys = []
        if sequence.salt is not None:
            sequence.shared_pages = self._branches.observe(self._keys(sequence, self._reusable_pages(sequence)))

    def will_provide(self, running: CachedSequence, waiting: CachedSequence) -> bool:
        """Whether `running` is about to compute a prefix that `waiting` could then reuse."""
        page = waiting.shared_pages - 1
        if not 0 <= page < len(running.keys) or running.computed >= waiting.shared_pages * self.page_size:
            return False
        return running.keys[page] == waiting.keys[page]

    def admit(self, sequence: CachedSequence, others: Sequence[CachedSequence]) -> bool:
        """Start a sequence on the longest cached prefix, if there is room for its tokens beside those of `others`."""
        if sequence.source and not self.sources.admit(sequence.source):
            return False
        pages = self._cached_pages(sequence)
        firsts = [mask_spec.first_visible(pages * self.page_size) // self.page_size for _, mask_spec in self._pools]
        if not all(pool.has_room_for(sequence.keys[x:pages]) for x, (pool, _) in zip(firsts, self._pools, strict=True)):
            pages, firsts = 0, [0] * len(firsts)
        sequence.computed = pages * self.page_size
        for first, (pool, _) in zip(firsts, self._pools, strict=True):
            held = pool.share_content(sequence.keys[first:pages])
            sequence.tables.append(array("i", [GIVEN_BACK] * first + held))
            sequence.first_held.append(first)
        if pages and self.capacity.slots:
            (sequence.slot,) = self._slots.share_content(sequence.keys[pages - 1 : pages])
        sequences = sequence, *others
        tokens = sum([len(each.tokens) for each in sequences])
        at_most = tokens // self.page_size + len(sequences)  # far quicker to count
        for group, (pool, _) in enumerate(self._pools):
            if at_most > pool.available and pool.available < sum(self._missing_pages(one, group) for one in sequences):
                self.release(sequence)
                return False
        return True

    def reserve(self, sequence: CachedSequence, count: int, keep_state: bool = False) -> int:
        """Make room for up to `count` more tokens, and return for how many. With `keep_state` they can be abandoned."""
        if count != 1 or sequence.computed % self.page_size == 0:  # otherwise the token's page is already there
            count = self._take_pages(sequence, count)
        if count and self.capacity.slots:
            in_place = not keep_state and sequence.slot >= 0 and self._slots.is_writable(sequence.slot)
            sequence.next_slot = sequence.slot if in_place else self._slots.take()
        return count

    def commit(self, sequence: CachedSequence, count: int) -> None:
        """The step has written `count` tokens."""
        first_new, sequence.computed = sequence.computed // self.page_size, sequence.computed + count
        full = sequence.computed // self.page_size
        if sequence.slot not in (-1, sequence.next_slot):
            self._slots.give_back(sequence.slot)
        sequence.slot, sequence.next_slot = sequence.next_slot, -1
        if sequence.salt is not None and full > first_new:
            self._keys(sequence, full)
            for table, (pool, _) in zip(sequence.tables, self._pools, strict=True):
                for page in range(first_new, full):
                    pool.publish(table[page], sequence.keys[page])
            if self.capacity.slots and sequence.computed % self.page_size == 0 and self._is_snapshot(sequence, full):
                self._slots.publish(sequence.slot, sequence.keys[full - 1])
        for group in self._local_groups:
            pool, mask_spec = self._pools[group]
            first = mask_spec.first_visible(sequence.computed) // self.page_size
            for page in range(sequence.first_held[group], first):
                pool.give_back(sequence.tables[group][page])
                sequence.tables[group][page] = GIVEN_BACK
            sequence.first_held[group] = first

    def commit_part(self, sequence: CachedSequence, right: int, count: int) -> None:
        """Only the first `right` of the step's `count` tokens stand. A recurrent state has all of them or none."""
        if right < count and self.capacity.slots:
            self.abandon(sequence)
        else:
            self.commit(sequence, right)

    def abandon(self, sequence: CachedSequence) -> None:
        """The step's tokens were wrong. Its pages will be written again, and the state from before it stands."""
        if sequence.next_slot >= 0:
            self._slots.give_back(sequence.next_slot)
        sequence.next_slot = -1

    def fork(self, parent: CachedSequence, child: CachedSequence) -> list[tuple[int, int, int]] | None:
        """Give `child` all that `parent` has computed, or return None if there is no room.

        Returns the (group, source, target) pages to copy: both will go on writing the last, partly filled one.
        """
        partial = parent.computed % self.page_size != 0
        if partial and not all(pool.available for pool, _ in self._pools):
            return None
        child.computed, child.first_held, copies = parent.computed, list(parent.first_held), []
        for group, (pool, _) in enumerate(self._pools):
            table = parent.tables[group][:]
            for page in table[child.first_held[group] : parent.computed // self.page_size]:
                pool.share(page)
            if partial:
                source, table[-1] = table[-1], pool.take()
                copies.append((group, source, table[-1]))
            child.tables.append(table)
        if parent.source and child.source:
            self.sources.fork(parent.source, child.source)
        if parent.slot >= 0:
            child.slot = self._slots.share(parent.slot)
        return copies

    def release(self, sequence: CachedSequence) -> None:
        """Takes back all that a sequence holds, whatever ended its request."""
        for table, first, (pool, _) in zip(sequence.tables, sequence.first_held, self._pools, strict=False):
            for page in reversed(table[first:]):  # so that a prefix outlives its continuations
                pool.give_back(page)
        if sequence.source:
            self.sources.release(sequence.source)
        for slot in {sequence.slot, sequence.next_slot} - {-1}:
            self._slots.give_back(slot)
        sequence.computed, sequence.tables, sequence.first_held, sequence.slot, sequence.next_slot = 0, [], [], -1, -1

    def _take_pages(self, sequence: CachedSequence, count: int) -> int:
        end = min(sequence.computed + count, self._next_snapshot(sequence, count))
        for table, (pool, _) in zip(sequence.tables, self._pools, strict=True):
            end = min(end, (len(table) + pool.available) * self.page_size)
        for table, (pool, _) in zip(sequence.tables, self._pools, strict=True):
            while len(table) * self.page_size < end:
                table.append(pool.take())
        return max(end - sequence.computed, 0)

    def _keys(self, sequence: CachedSequence, pages: int) -> list[bytes]:
        assert sequence.salt is not None
        extend_keys(sequence.keys, sequence.tokens, pages, self.page_size, sequence.salt, sequence.marks)
        return sequence.keys[:pages]

    def _reusable_pages(self, sequence: CachedSequence) -> int:
        """The last token is always computed, for its logits."""
        return (len(sequence.tokens) - 1 if sequence.reusable is None else sequence.reusable) // self.page_size

    def _cached_pages(self, sequence: CachedSequence) -> int:
        if sequence.salt is None or not (self._pools or self.capacity.slots):
            return 0
        best, last_missing = 0, [-1] * len(self._pools)
        for page, key in enumerate(self._keys(sequence, self._reusable_pages(sequence))):
            usable = not self.capacity.slots or self._slots.has(key)
            for group, (pool, mask_spec) in enumerate(self._pools):
                if not pool.has(key):
                    if not (mask_spec.window or mask_spec.chunk):
                        return best
                    last_missing[group] = page
                usable &= last_missing[group] < mask_spec.first_visible((page + 1) * self.page_size) // self.page_size
            if usable:
                best = page + 1
        return best

    def _missing_pages(self, sequence: CachedSequence, group: int) -> int:
        held = len(sequence.tables[group]) - sequence.first_held[group]
        return max(self.capacity.pages_for(len(sequence.tokens), self._pools[group][1]) - held, 0)

    def _is_snapshot(self, sequence: CachedSequence, pages: int) -> bool:
        prompt_pages = (sequence.prompt_length - 1) // self.page_size
        if pages > min(prompt_pages, len(sequence.keys)):
            return False
        return sequence.keys[pages - 1] in self._branches or SHORTEST_PROMPT_TO_SNAPSHOT <= pages == prompt_pages

    def _next_snapshot(self, sequence: CachedSequence, count: int) -> int:
        """State can be kept only where a step ends, so steps stop there."""
        if self.capacity.slots and sequence.salt is not None and not sequence.spans:
            full = sequence.computed // self.page_size
            for pages in range(full + 1, (sequence.computed + count) // self.page_size + 1):
                if self._is_snapshot(sequence, pages):
                    return pages * self.page_size
        return sequence.computed + count
