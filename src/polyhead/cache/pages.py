"""Which pages of a pool hold which tokens. It knows nothing of tensors."""

import collections
import dataclasses
import heapq
from collections.abc import Sequence


@dataclasses.dataclass(eq=False)
class Tokens:
    """One sequence. Its pages hold the positions from `start`, a multiple of the page size, to `length`."""

    length: int = 0
    start: int = 0
    pages: list[int] = dataclasses.field(default_factory=list)
    freed: bool = False


class Pages:
    """Sequences share pages until one of them writes. The lowest free page is taken first, so that a
    sequence's pages tend to be neighbours."""

    def __init__(self, size: int, count: int) -> None:
        self.size = size
        self._users, self._free = [0] * count, list(range(count))

    @property
    def count(self) -> int:
        return len(self._users)

    @property
    def used(self) -> int:
        return len(self._users) - len(self._free)

    def _for(self, tokens: int) -> int:
        return -(-tokens // self.size)

    def _take(self) -> int:
        page = heapq.heappop(self._free)
        self._users[page] = 1
        return page

    def _release(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._users[page] -= 1
            if not self._users[page]:
                heapq.heappush(self._free, page)

    def share(self, tokens: Tokens) -> Tokens:
        for page in tokens.pages:
            self._users[page] += 1
        return Tokens(tokens.length, tokens.start, list(tokens.pages))

    def truncate(self, tokens: Tokens, length: int) -> None:
        kept = self._for(max(length - tokens.start, 0))
        self._release(tokens.pages[kept:])
        del tokens.pages[kept:]
        tokens.length, tokens.start = length, min(tokens.start, length)

    def _outdated(self, tokens: Tokens, kept: int) -> int:
        """The number of pages that hold none of the last `kept` tokens."""
        return max(tokens.length - kept - tokens.start, 0) // self.size

    def forget(self, tokens: Tokens, kept: int) -> None:
        if count := self._outdated(tokens, kept):
            self._release(tokens.pages[:count])
            del tokens.pages[:count]
            tokens.start += count * self.size

    def used_after(self, appends: Sequence[tuple[Tokens, int]], kept: int) -> int:
        """What `used` would be if these sequences all forgot, and then were extended by their counts."""
        used, released = self.used, collections.defaultdict[int, int](int)
        for tokens, _ in appends:
            for page in tokens.pages[: self._outdated(tokens, kept)]:
                released[page] += 1
                used -= released[page] == self._users[page]
        for tokens, count in appends:
            used += self._for(tokens.length + count) - self._for(tokens.length)
            if tokens.length % self.size and self._users[last := tokens.pages[-1]] > released[last] + 1:
                released[last] += 1
                used += 1
        return used

    def extend(self, tokens: Tokens, count: int, copies: list[tuple[int, int, int]]) -> list[int]:
        """The slots for `count` more tokens. `copies` gets what to copy first: from, to, how many."""
        if tokens.length % self.size and self._users[shared := tokens.pages[-1]] > 1:
            self._release([shared])
            tokens.pages[-1] = self._take()
            copies.append((shared, tokens.pages[-1], tokens.length % self.size))
        slots: list[int] = []
        while len(slots) < count:
            filled = (tokens.length + len(slots)) % self.size
            if not filled:
                tokens.pages.append(self._take())
            first = tokens.pages[-1] * self.size + filled
            slots += range(first, first + min(self.size - filled, count - len(slots)))
        tokens.length += count
        return slots

    def in_use(self, sequences: Sequence[Tokens]) -> list[int]:
        return list(dict.fromkeys(page for tokens in sequences for page in tokens.pages))

    def renumber(self, sequences: Sequence[Tokens], count: int) -> None:
        """For a new pool of `count` pages, which starts with those `in_use`."""
        numbers = {page: number for number, page in enumerate(self.in_use(sequences))}
        for tokens in sequences:
            tokens.pages = [numbers[page] for page in tokens.pages]
        self._users = [self._users[page] for page in numbers] + [0] * (count - len(numbers))
        self._free = list(range(len(numbers), count))
