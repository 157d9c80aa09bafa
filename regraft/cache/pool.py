"""Reference-counted numbers that stay findable by their content after their last user has left."""

from collections import OrderedDict


class Pool:
    """Hands out the numbers below `capacity`.

    A number that has never been used costs new memory, so old content is evicted first once more than `idle_limit`
    numbers hold content that nobody uses.
    """

    def __init__(self, capacity: int, idle_limit: int) -> None:
        self.capacity, self.idle_limit = capacity, idle_limit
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
            del self._number_of[self._key_of.pop(number)]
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

    def is_writable(self, number: int) -> bool:
        return self._users[number] == 1 and number not in self._key_of
