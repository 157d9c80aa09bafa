"""Names for prefixes, and where prompts have been seen to branch."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Mapping, Sequence


def extend_keys(
    keys: list[bytes], tokens: Sequence[int], pages: int, page_size: int, salt: bytes, marks: Mapping[int, bytes] = {}
) -> None:
    """Make `keys[i]` name the first i + 1 pages of `tokens`, for i below `pages`. Equal keys mean equal content.

    `marks` name what else goes into the model from a token on, such as a picture.
    """
    for page in range(len(keys), pages):
        start, end = page * page_size, (page + 1) * page_size
        content = array("q", tokens[start:end]).tobytes()
        if marks:
            content += b"".join(marks.get(at, b"") for at in range(start, end))
        keys.append(hashlib.sha256((keys[-1] if keys else salt) + content).digest())


class Branches:
    """Recurrent state cannot be truncated, so it is worth keeping only where prompts part ways."""

    LIMIT = 1 << 14

    def __init__(self) -> None:
        self._seen: OrderedDict[bytes, bool] = OrderedDict()  # whether prompts branch after this prefix

    def observe(self, keys: Sequence[bytes]) -> int:
        """Note a prompt, and return how many of its pages an earlier prompt had too."""
        shared = next((page for page, key in enumerate(keys) if key not in self._seen), len(keys))
        for key in reversed(keys):  # so that a prefix outlives its continuations
            self._seen.setdefault(key, False)
            self._seen.move_to_end(key)
        if shared:
            self._seen[keys[shared - 1]] = True
        while len(self._seen) > self.LIMIT:
            self._seen.popitem(last=False)
        return shared

    def __contains__(self, key: bytes) -> bool:
        return self._seen.get(key, False)
