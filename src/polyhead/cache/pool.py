"""The tensors of a cache, and the pages that they are cut into."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from polyhead.cache import rows
from polyhead.cache.pages import Pages, Tokens
from polyhead.cache.stored import on_device
from polyhead.huge_pages import in_huge_pages


class CacheFullError(RuntimeError):
    """An append would pass the cache's capacity. The cache is as it was."""


class Form(NamedTuple):
    """What all keys and values in one cache have in common."""

    kv_heads: int
    dim: int
    v_dim: int
    dtype: torch.dtype
    device: torch.device


class Pool:
    """`data` holds keys and values, each as (pages, kv_heads, page_size, row). In memory heads come first, so
    that neighbouring pages make one stream."""

    def __init__(self, page_size: int, capacity: int | None, int8: bool) -> None:
        self.capacity, self.int8 = capacity, int8
        self.pages = Pages(page_size, 0)
        self.sequences: list[Tokens] = []
        self.form: Form | None = None
        self.data: list[Tensor] = []
        self._slots: list[Tensor] = []  # The same memory as (kv_heads, slots, row).
        self.changes = 0
        self._table: tuple[list[list[int]], Tensor] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """For copies and pickles. Slots that hold no token become zeros: they may hold any freed memory."""
        size = self.pages.size
        held = torch.zeros(self.pages.count, size, dtype=torch.bool, device="cpu")
        for tokens in self.sequences:
            held[tokens.pages[:-1]] = True
            held[tokens.pages[-1:], : tokens.length % size or size] = True
        slots = [x.where(held.view(-1, 1).to(x.device), 0) for x in self._slots]
        return {**vars(self), "_slots": slots, "data": [], "_table": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._slots = [_room(x, x.shape[1]).copy_(x) for x in self._slots]
        self.data = self._by_page(self._slots)

    def _by_page(self, slots: list[Tensor]) -> list[Tensor]:
        size = self.pages.size
        return [x.unflatten(1, (x.shape[1] // size, size)).transpose(0, 1) for x in slots]

    def append(
        self, form: Form, appends: Sequence[tuple[Tokens, int]], kept: int, k: Tensor, v: Tensor
    ) -> None:
        """Adds so many tokens to each sequence, whose last `kept` stay. k and v: (kv_heads, tokens, dim)."""
        pages, encoded = self.pages, (rows.encode(k, self.int8), rows.encode(v, self.int8))
        needed = pages.used_after(appends, kept)
        count = self._pages_for(needed)
        # Nothing changes before all that can fail has worked.
        fresh = (
            [_room(x, count * pages.size) for x in encoded] if count != pages.count or not self.data else []
        )
        self.form, self.changes = form, self.changes + 1
        for tokens, _ in appends:
            pages.forget(tokens, kept)
        if fresh:
            self._move_to(fresh, count)
        copies: list[tuple[int, int, int]] = []
        slots = [slot for tokens, n in appends for slot in pages.extend(tokens, n, copies)]
        index = on_device(slots, torch.int64, form.device)
        for data, by_slot, x in zip(self.data, self._slots, encoded, strict=True):
            for source, target, filled in copies:
                data[target, :, :filled] = data[source, :, :filled]
            by_slot.index_copy_(1, index, x)

    def _pages_for(self, needed: int) -> int:
        """The pool's size for so many pages in use. It changes seldom, so moving costs a token little."""
        size, count = self.pages.size, self.pages.count
        if self.capacity is None:
            return count if count // 4 <= needed <= count else needed + needed // 2 + 1
        most = -(-self.capacity // size)
        if needed > most:
            raise CacheFullError(
                f"the cache would need {needed} pages of {size} tokens, but its capacity of "
                f"{self.capacity} tokens gives it {most}"
            )
        return most

    def _move_to(self, fresh: list[Tensor], count: int) -> None:
        moved = self._by_page(fresh)
        if used := self.pages.in_use(self.sequences):
            for old, new in zip(self.data, moved, strict=True):
                for head in range(old.shape[1]):  # Each target is then contiguous, and needs no temporary.
                    torch.index_select(
                        old[:, head], 0, on_device(used, torch.int64, old.device), out=new[: len(used), head]
                    )
        self.pages.renumber(self.sequences, count)
        self._slots, self.data = fresh, moved

    def table(self, sequences: Sequence[Tokens]) -> Tensor:
        lists = [tokens.pages for tokens in sequences]
        if self._table is None or self._table[0] != lists:
            width = max(map(len, lists), default=0)
            filled = [pages + [0] * (width - len(pages)) for pages in lists]
            table = on_device(filled, torch.int32, self.data[0].device).view(len(lists), width)
            self._table = [list(pages) for pages in lists], table
        return self._table[1]


def _room(like: Tensor, slots: int) -> Tensor:
    shape = like.shape[0], slots, like.shape[2]
    with torch.inference_mode(False):  # An inference tensor could not be appended to outside that mode.
        # A GPU's kernels are slower beside NaN, even hidden ones.
        return in_huge_pages(like.new_empty(shape)) if like.is_cpu else like.new_zeros(shape)
