"""Which request holds which pages and state slot. This is all plain integers."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

from regraft.cache.pool import Pool
from regraft.cache.prefix import Branches, extend_keys
from regraft.kernels.operations import Reach

GIVEN_BACK = -1
SHORTEST_PROMPT_TO_SNAPSHOT = 4  # in pages; a snapshot at a prompt's end costs a step, which a short one cannot repay


@dataclass(frozen=True)
class Capacity:
    page_size: int
    groups: Sequence[Reach]
    pages: int  # in each group
    idle_pages: int
    slots: int  # 0 if the model has no recurrent state; otherwise two for each running request, or more
    idle_slots: int

    def pages_for(self, length: int, reach: Reach) -> int:
        """The fewest pages with which a request can get to `length` tokens."""
        pages = -(-length // self.page_size)
        span = reach.causal and (reach.window or reach.chunk)
        return min(pages, -(-(span - 1) // self.page_size) + 1) if span else pages

    def longest(self, limit: int) -> int:
        """The most tokens, up to `limit`, that a request can have with the cache to itself."""
        fits = all(self.pages_for(limit, reach) <= self.pages for reach in self.groups)
        return limit if fits else self.pages * self.page_size


@dataclass(eq=False)
class Lease:
    """One sequence's share of the cache."""

    tokens: list[int]  # the owner appends to it
    prompt_length: int
    salt: bytes | None = b""  # only leases of the same salt share a prefix; None shares nothing
    reusable: int | None = None  # at most this many tokens may come from the prefix cache
    computed: int = 0
    tables: list[array] = field(default_factory=list)  # for each group, the pages from position 0 on
    first_held: list[int] = field(default_factory=list)  # for each group, how many of them were given back
    slot: int = -1
    next_slot: int = -1  # where the running step writes
    keys: list[bytes] = field(default_factory=list)
    shared_pages: int = 0  # how many pages of the prompt an earlier prompt had too


class CacheManager:
    def __init__(self, capacity: Capacity) -> None:
        self.capacity, self.page_size = capacity, capacity.page_size
        self.reset()

    def reset(self) -> None:
        """Forget all content and all leases. Leases that were open must be cleared, not released."""
        capacity = self.capacity
        self._pools = [(Pool(capacity.pages, capacity.idle_pages), reach) for reach in capacity.groups]
        self._slots = Pool(capacity.slots, capacity.idle_slots)
        self._branches = Branches()
        self._local_groups = [group for group, reach in enumerate(capacity.groups) if reach.window or reach.chunk]

    @property
    def pages_in_use(self) -> int:
        return sum(pool.in_use for pool, _ in self._pools)

    @property
    def states_in_use(self) -> int:
        return self._slots.in_use

    @property
    def extents(self) -> list[int]:
        """How many pages of each group, and then slots, have ever been handed out."""
        return [*(pool.extent for pool, _ in self._pools), self._slots.extent]

    def announce(self, lease: Lease) -> None:
        """Learn of a prompt before it runs, so that an earlier one can leave its state where the two part."""
        lease.keys = []
        if lease.salt is not None:
            lease.shared_pages = self._branches.observe(self._keys(lease, self._reusable_pages(lease)))

    def will_provide(self, running: Lease, waiting: Lease) -> bool:
        """Whether `running` is about to compute a prefix that `waiting` could then reuse."""
        page = waiting.shared_pages - 1
        if not 0 <= page < len(running.keys) or running.computed >= waiting.shared_pages * self.page_size:
            return False
        return running.keys[page] == waiting.keys[page]

    def admit(self, lease: Lease, others: Sequence[Lease]) -> bool:
        """Open the lease on the longest cached prefix, if there is room for all its tokens beside those of `others`."""
        pages = self._cached_pages(lease)
        lease.computed = pages * self.page_size
        for pool, reach in self._pools:
            first = reach.first_visible(lease.computed) // self.page_size
            held = [pool.share(self._find(pool, key)) for key in lease.keys[first:pages]]
            lease.tables.append(array("i", [GIVEN_BACK] * first + held))
            lease.first_held.append(first)
        if pages and self.capacity.slots:
            lease.slot = self._slots.share(self._find(self._slots, lease.keys[pages - 1]))
        leases = lease, *others
        at_most = sum([len(each.tokens) for each in leases]) // self.page_size + len(leases)  # far quicker to count
        for group, (pool, _) in enumerate(self._pools):
            if at_most > pool.available and sum(self._missing_pages(each, group) for each in leases) > pool.available:
                self.release(lease)
                return False
        return True

    def reserve(self, lease: Lease, count: int, keep_state: bool = False) -> int:
        """Make room for up to `count` more tokens, and return for how many. With `keep_state` they can be abandoned."""
        if count != 1 or lease.computed % self.page_size == 0:  # otherwise the token's page is already there
            count = self._take_pages(lease, count)
        if count and self.capacity.slots:
            in_place = not keep_state and lease.slot >= 0 and self._slots.is_writable(lease.slot)
            lease.next_slot = lease.slot if in_place else self._slots.take()
        return count

    def commit(self, lease: Lease, count: int) -> None:
        """The step has written `count` tokens."""
        first_new, lease.computed = lease.computed // self.page_size, lease.computed + count
        full = lease.computed // self.page_size
        if lease.slot not in (-1, lease.next_slot):
            self._slots.give_back(lease.slot)
        lease.slot, lease.next_slot = lease.next_slot, -1
        if lease.salt is not None and full > first_new:
            self._keys(lease, full)
            for table, (pool, _) in zip(lease.tables, self._pools, strict=True):
                for page in range(first_new, full):
                    pool.publish(table[page], lease.keys[page])
            if self.capacity.slots and lease.computed % self.page_size == 0 and self._is_snapshot(lease, full):
                self._slots.publish(lease.slot, lease.keys[full - 1])
        for group in self._local_groups:
            pool, reach = self._pools[group]
            first = reach.first_visible(lease.computed) // self.page_size
            for page in range(lease.first_held[group], first):
                pool.give_back(lease.tables[group][page])
                lease.tables[group][page] = GIVEN_BACK
            lease.first_held[group] = first

    def abandon(self, lease: Lease) -> None:
        """The step's tokens were wrong. Its pages will be written again, and the state from before it stands."""
        if lease.next_slot >= 0:
            self._slots.give_back(lease.next_slot)
        lease.next_slot = -1

    def fork(self, parent: Lease, child: Lease) -> list[tuple[int, int, int]] | None:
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
        if parent.slot >= 0:
            child.slot = self._slots.share(parent.slot)
        return copies

    def release(self, lease: Lease) -> None:
        """The one place where a lease ends, whatever ended its request."""
        for table, first, (pool, _) in zip(lease.tables, lease.first_held, self._pools, strict=False):
            for page in reversed(table[first:]):  # so that a prefix outlives its continuations
                pool.give_back(page)
        for slot in {lease.slot, lease.next_slot} - {-1}:
            self._slots.give_back(slot)
        self.clear(lease)

    @staticmethod
    def clear(lease: Lease) -> None:
        lease.computed, lease.tables, lease.first_held, lease.slot, lease.next_slot = 0, [], [], -1, -1

    def _take_pages(self, lease: Lease, count: int) -> int:
        end = min(lease.computed + count, self._next_snapshot(lease, count))
        for table, (pool, _) in zip(lease.tables, self._pools, strict=True):
            end = min(end, (len(table) + pool.available) * self.page_size)
        for table, (pool, _) in zip(lease.tables, self._pools, strict=True):
            while len(table) * self.page_size < end:
                table.append(pool.take())
        return max(end - lease.computed, 0)

    def _keys(self, lease: Lease, pages: int) -> list[bytes]:
        assert lease.salt is not None
        extend_keys(lease.keys, lease.tokens, pages, self.page_size, lease.salt)
        return lease.keys[:pages]

    def _reusable_pages(self, lease: Lease) -> int:
        """The last token is always computed, for its logits."""
        return (len(lease.tokens) - 1 if lease.reusable is None else lease.reusable) // self.page_size

    @staticmethod
    def _find(pool: Pool, key: bytes) -> int:
        number = pool.find(key)
        assert number is not None
        return number

    def _cached_pages(self, lease: Lease) -> int:
        if lease.salt is None or not (self._pools or self.capacity.slots):
            return 0
        best, last_missing = 0, [-1] * len(self._pools)
        for page, key in enumerate(self._keys(lease, self._reusable_pages(lease))):
            usable = not self.capacity.slots or self._slots.find(key) is not None
            for group, (pool, reach) in enumerate(self._pools):
                if pool.find(key) is None:
                    if not (reach.window or reach.chunk):
                        return best
                    last_missing[group] = page
                usable &= last_missing[group] < reach.first_visible((page + 1) * self.page_size) // self.page_size
            if usable:
                best = page + 1
        return best

    def _missing_pages(self, lease: Lease, group: int) -> int:
        held = len(lease.tables[group]) - lease.first_held[group]
        return max(self.capacity.pages_for(len(lease.tokens), self._pools[group][1]) - held, 0)

    def _is_snapshot(self, lease: Lease, pages: int) -> bool:
        prompt_pages = (lease.prompt_length - 1) // self.page_size
        if pages > min(prompt_pages, len(lease.keys)):
            return False
        return lease.keys[pages - 1] in self._branches or SHORTEST_PROMPT_TO_SNAPSHOT <= pages == prompt_pages

    def _next_snapshot(self, lease: Lease, count: int) -> int:
        """State can be kept only where a step ends, so steps stop there."""
        if self.capacity.slots and lease.salt is not None:
            for pages in range(lease.computed // self.page_size + 1, (lease.computed + count) // self.page_size + 1):
                if self._is_snapshot(lease, pages):
                    return pages * self.page_size
        return lease.computed + count
