"""`SpreadCache`: a K/V cache whose pages are dealt out to the ranks."""

from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from polyhead import modes, validate
from polyhead.cache.checks import Counts, check_appended, checked_counts
from polyhead.cache.kv_cache import PAGE_SIZE, KVCache
from polyhead.cache.stored import Stored, on_device
from polyhead.cache.undo import undone_on_error
from polyhead.distributed.ranks import Group, Ranks
from polyhead.distributed.zigzag import Zigzag, within


class Deal(NamedTuple):
    """Page p of every sequence lies on rank `p % ranks`. Positions and slots may be numbers or tensors."""

    page: int
    rank: int
    ranks: int

    def held(self, length: int) -> int:
        """How many of a sequence's first tokens this rank holds."""
        rounds, rest = divmod(length, self.page * self.ranks)
        return rounds * self.page + min(max(rest - self.rank * self.page, 0), self.page)

    def position(self, slot: Any) -> Any:
        return (slot // self.page * self.ranks + self.rank) * self.page + slot % self.page


class Spread(NamedTuple):
    """The keys or the values in a `SpreadCache`, for `spread_attention`."""

    own: Stored
    ranks: Ranks
    deal: Deal
    lengths: tuple[int, ...]
    ends: tuple[int, ...]  # The position after that of each sequence's last query.


class SpreadCache(KVCache):
    """A `KVCache` of which each rank holds an equal share. All make the same calls with the same tokens.

        out = spread_attention(q, *cache.append(k, v), mask=masks.causal())

    `lengths` counts the tokens on all ranks. `capacity` and `nbytes` are this rank's.
    """

    def __init__(
        self,
        *,
        group: Group = None,
        capacity: int | None = None,
        int8: bool = False,
        page_size: int = PAGE_SIZE,
    ) -> None:
        super().__init__(capacity=capacity, int8=int8, page_size=page_size)
        ranks = Ranks(group)
        self.group, self._deal = group, Deal(self._pool.pages.size, ranks.rank, ranks.size)
        self._lengths: list[int] = []

    @property
    def lengths(self) -> tuple[int, ...]:
        return tuple(self._lengths)

    def ranks(self) -> Ranks:
        """Those that hold its pages."""
        ranks = Ranks(self.group)
        if (ranks.rank, ranks.size) != self._deal[1:]:
            raise RuntimeError(
                f"the cache was made on rank {self._deal.rank} of {self._deal.ranks}, "
                f"but is used on rank {ranks.rank} of {ranks.size}"
            )
        return ranks

    @modes.uncompiled
    def append(self, k: Tensor, v: Tensor, lengths: Counts | None = None) -> tuple[Spread, Spread]:  # type: ignore[override]
        """As `KVCache.append`. Each rank keeps the tokens of its own pages. If one raises, all do."""
        ranks, k, v = self.ranks(), modes.autocast(k), modes.autocast(v)
        with undone_on_error(cache=self), ranks.agreement() as notes:
            check_appended(k, v)
            batch, _, new, _ = k.shape
            starts = self._lengths or [0] * batch
            if batch != len(starts):
                raise ValueError(f"k has {batch} batch rows, expected the cache's {len(starts)}")
            counts = [new] * batch if lengths is None else checked_counts("lengths", lengths, [new] * batch)
            if max(starts, default=0) + new > validate.MAX_LENGTH:
                raise ValueError(f"a sequence would have more than {validate.MAX_LENGTH} tokens")
            after = [start + count for start, count in zip(starts, counts, strict=True)]
            own = super().append(*self._own_tokens(k, v, starts, after))
            self._lengths = after
            notes.tensor("k", k)
            notes.tensor("v", v)
            notes.digest("the cache's lengths and page size", (starts, after, self._deal.page))
        return self._spread(own, ranks, [start + new for start in starts])

    def _own_tokens(
        self, k: Tensor, v: Tensor, starts: list[int], stops: list[int]
    ) -> tuple[Tensor, Tensor, list[int]]:
        """Of the tokens from `starts` to `stops`, those that are dealt to this rank, and their counts."""
        firsts = [self._deal.held(start) for start in starts]
        counts = [self._deal.held(stop) - first for first, stop in zip(firsts, stops, strict=True)]
        most = max(counts, default=0)
        if most == 0 or min(counts) == k.shape[2]:
            return k[:, :, :most], v[:, :, :most], counts
        first, start = on_device([firsts, starts], torch.int64, k.device).unsqueeze(-1)
        at = (self._deal.position(first + torch.arange(most, device=k.device)) - start).clamp(
            max=k.shape[2] - 1
        )
        rows = torch.arange(len(counts), device=k.device).unsqueeze(-1)
        return k[rows, :, at].transpose(1, 2), v[rows, :, at].transpose(1, 2), counts

    @modes.uncompiled
    def append_shards(self, k: Tensor, v: Tensor, lengths: Counts | None = None) -> None:
        """Appends a prompt of which each rank has only its `shard`. `lengths` counts in the whole prompt."""
        ranks, k, v = self.ranks(), modes.autocast(k), modes.autocast(v)
        with ranks.agreement() as notes:
            self._form_of(k, v)
            notes.tensor("k", k, split=2)
            notes.tensor("v", v, split=2)
            notes.own = k.shape[2]
        layout, sizes = Zigzag.of("k", notes.all), [k.shape[3], v.shape[3]]
        with ranks.agreement():
            whole = [layout.length] * len(k)
            counts = whole if lengths is None else checked_counts("lengths", lengths, whole)
        with undone_on_error(cache=self):
            for rank, chunk in layout.in_order():
                if rank == ranks.rank:
                    pairs = torch.cat([x[:, :, within(layout.chunks(rank), chunk)] for x in (k, v)], dim=3)
                else:
                    pairs = k.new_empty((*k.shape[:2], len(chunk), sum(sizes)))
                ranks.broadcast(pairs := pairs.contiguous(), rank)
                keys, values = pairs.split_with_sizes(sizes, dim=3)
                self.append(keys, values, [len(chunk[: max(count - chunk.start, 0)]) for count in counts])

    @modes.uncompiled
    def read(self) -> tuple[Spread, Spread]:  # type: ignore[override]
        return self._spread(super().read(), self.ranks(), self._lengths)

    def _spread(self, own: tuple[Stored, Stored], ranks: Ranks, ends: list[int]) -> tuple[Spread, Spread]:
        k, v = (Spread(x, ranks, self._deal, self.lengths, tuple(ends)) for x in own)
        return k, v

    def roll_back(self, count: int | Counts) -> None:
        self._lengths = self.lengths_without(count)
        self._pool.changes += 1
        for tokens, length in zip(self._sequences, self._lengths, strict=True):
            self._pool.pages.truncate(tokens, self._deal.held(length))

    def add(self) -> int:
        self._lengths.append(0)
        return super().add()

    def reorder(self, rows: Counts) -> None:
        lengths = [self._lengths[row] for row in self._rows(rows)]
        super().reorder(rows)
        self._lengths = lengths

    def select(self, rows: Counts) -> NoReturn:
        raise TypeError("a SpreadCache has no selections: give the rows that wait a length of 0 in `append`")
