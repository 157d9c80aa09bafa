"""Reference-counted numbers that stay findable by their content after their last user has left."""

from collections import OrderedDict
from collections.abc import Sequence

from regraft.cache.spill import Spill


class Pool:
    """Hands out the numbers below `capacity`.

    A number that has never been used costs new memory, so old content is evicted first once more than `idle_limit`
    numbers hold content that nobody uses. Content that has been found again then goes to the `spill`, if there is one.
    Copying all other content there too would slow down work that repeats nothing.
    """

    def __init__(self, capacity: int, idle_limit: int, spill: Spill | None = None) -> None:
        self.capacity, self.idle_limit, self.spill = capacity, idle_limit, spill
        self._reused: set[int] = set()
        self._users: dict[int, int] = {}
        self._free: list[int] = []
        self.extent = 0  # no number from here on has been handed out
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._number_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def in_use(self) -> int:
        return len(self._users)

    @property
    def available(self) -> int:
        return self.capacity - len(self._users)

    def take(self) -> int:
        if self._free:
            number = self._free.pop()
        elif self.extent < self.capacity and len(self._idle) <= self.idle_limit:
            number = self.extent
            self.extent += 1
        else:
            number, _ = self._idle.popitem(last=False)
            del self._number_of[key := self._key_of.pop(number)]
            if self.spill and number in self._reused:
                self.spill.store(key, number)
            self._reused.discard(number)
        self._users[number] = 1
        return number

    def share(self, number: int) -> int:
        self._idle.pop(number, None)
        self._users[number] = self._users.get(number, 0) + 1
        return number

    def give_back(self, number: int) -> None:
        self._users[number] -= 1
        if self._users[number]:
            return
        del self._users[number]
        if number in self._key_of:
            self._idle[number] = None
        else:
            self._free.append(number)

    def publish(self, number: int, key: bytes) -> None:
        """From now on the content must not change."""
        if key not in self._number_of and number not in self._key_of:
            self._number_of[key], self._key_of[number] = number, key

    def find(self, key: bytes) -> int | None:
        return self._number_of.get(key)

    def has(self, key: bytes) -> bool:
        return key in self._number_of or (self.spill is not None and key in self.spill)

    def has_room_for(self, keys: Sequence[bytes]) -> bool:
        """Whether `share_content` can be given these keys, all of which the pool has."""
        if self.spill is None:
            return True
        numbers = [self._number_of.get(key) for key in keys]
        # Each that is restored may evict another into the spill, which must not push out one that is still to come.
        return (
            sum(number not in self._users for number in numbers) <= self.available
            and 2 * numbers.count(None) <= self.spill.capacity
        )

    def share_content(self, keys: Sequence[bytes]) -> list[int]:
        numbers = {key: self.share(self._number_of[key]) for key in keys if key in self._number_of}
        if self.spill and (spilled := [key for key in keys if key not in numbers]):
            for key in spilled:
                self.spill.touch(key)
            for key in spilled:
                numbers[key] = self.take()
                self.spill.restore(key, numbers[key])
                self.publish(numbers[key], key)
        self._reused.update(numbers.values())
        return [numbers[key] for key in keys]

    def is_writable(self, number: int) -> bool:
        return self._users[number] == 1 and number not in self._key_of
