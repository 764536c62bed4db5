"""`KVCache`: the keys and values of a batch of sequences, for one attention layer."""

import copy
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from polyhead import modes, validate
from polyhead.cache.checks import Counts, check_appended, checked_counts
from polyhead.cache.pages import Tokens
from polyhead.cache.pool import Form, Pool
from polyhead.cache.stored import Contents, Stored

PAGE_SIZE = 256  # A CPU reads on past the end of a page, which wastes a fifth of its time on pages of 64.
_LEAST_PAGE = 16  # Kernels look up one page for so many keys.


class KVCache:
    """Keys and values in pages, which `attention` reads in place. Each batch row is one sequence.

        k, v = cache.append(k, v)
        out = attention(q, k, v, mask=masks.causal())

    Heads, sizes, dtype and device are those of the first append. Masks, scores and `bias` see every token at
    its position in its sequence, as if nothing had been cached or dropped.

    Args:
        window: A query sees no key that is so many positions behind it, and such keys are dropped.
        history: With a window, how many tokens more to keep, so that earlier appends can be rolled back.
        capacity: Room for so many tokens in all, taken at once. Without it, memory follows the need.
        int8: Store 8-bit integers, with a scale for each head's vector.
        page_size: Tokens in a page, a power of two. Sequences take and share whole pages.
    """

    def __init__(
        self,
        *,
        window: int | None = None,
        history: int = 0,
        capacity: int | None = None,
        int8: bool = False,
        page_size: int = PAGE_SIZE,
    ) -> None:
        self._window = (
            None if window is None else min(validate.positive("window", window), validate.MAX_LENGTH)
        )
        self.history = validate.positive("history", history, least=0)
        if history and window is None:
            raise ValueError(
                f"history is {history}, expected it only with a window: without one, all is kept"
            )
        size = validate.positive("page_size", page_size, least=_LEAST_PAGE)
        if size & (size - 1):
            raise ValueError(f"page_size is {size}, expected a power of two")
        if not isinstance(int8, bool):
            raise TypeError(f"int8 is {int8!r}, expected True or False")
        self._pool = Pool(size, None if capacity is None else validate.positive("capacity", capacity), int8)
        self._selected: list[Tokens] | None = None

    @property
    def _sequences(self) -> list[Tokens]:
        if self._selected is not None and any(tokens.freed for tokens in self._selected):
            raise RuntimeError("a sequence in this selection has been freed: select again")
        return self._pool.sequences if self._selected is None else self._selected

    @property
    def window(self) -> int | None:
        return self._window

    @property
    def lengths(self) -> tuple[int, ...]:
        """The number of tokens in each sequence, those that a window has dropped included."""
        return tuple([tokens.length for tokens in self._sequences])

    @property
    def nbytes(self) -> int:
        """The size of the pages in use. A shared page counts once."""
        return self._pool.pages.used * sum(data[:1].nbytes for data in self._pool.data)

    @modes.uncompiled
    def append(self, k: Tensor, v: Tensor, lengths: Counts | None = None) -> tuple[Stored, Stored]:
        """Adds (batch, kv_heads, tokens, dim) keys and values, and returns all that it holds for `attention`.

        For a batch that is padded on the right, `lengths` counts each row's real tokens. The result serves
        until the cache next changes. An empty cache gets a sequence for each batch row.
        """
        k, v = modes.autocast(k), modes.autocast(v)
        pool, form = self._pool, self._form_of(k, v)
        batch, _, new, _ = k.shape
        sequences = self._sequences
        if self._selected is None and not sequences:
            sequences = [Tokens() for _ in range(batch)]
        if batch != len(sequences):
            raise ValueError(f"k has {batch} batch rows, expected the cache's {len(sequences)}; see `select`")
        counts = [new] * batch if lengths is None else checked_counts("lengths", lengths, [new] * batch)
        ends = [tokens.length + new for tokens in sequences]
        if max(ends, default=0) > validate.MAX_LENGTH:
            raise ValueError(
                f"a sequence would have {max(ends)} tokens, expected at most {validate.MAX_LENGTH}"
            )

        flat = [x.transpose(0, 1).flatten(1, 2) for x in (k, v)]
        if sum(counts) < batch * new:
            real = torch.cat([torch.arange(n, device=k.device) + row * new for row, n in enumerate(counts)])
            flat = [x[:, real] for x in flat]
        kept = validate.MAX_LENGTH if self._window is None else self._window - 1 + self.history
        pool.append(form, [pair for pair in zip(sequences, counts, strict=True) if pair[1]], kept, *flat)
        if self._selected is None:
            pool.sequences = sequences
        return self._stored(ends)

    def _form_of(self, k: Tensor, v: Tensor) -> Form:
        check_appended(k, v)
        form = Form(k.shape[1], k.shape[3], v.shape[3], k.dtype, k.device)
        if self._pool.form not in (None, form):
            raise ValueError(f"k and v have {form}, expected the cache's {self._pool.form}")
        if modes.transformed():
            raise RuntimeError("a cache cannot be appended to inside vmap or another torch.func transform")
        if torch.is_grad_enabled() and (k.requires_grad or v.requires_grad):
            raise RuntimeError("no gradient flows through a cache: decode under torch.no_grad(), or detach")
        return form

    @modes.uncompiled
    def read(self) -> tuple[Stored, Stored]:
        """All that it holds, for `attention`. The last query stands at each sequence's last token."""
        return self._stored(list(self.lengths))

    def _stored(self, ends: list[int]) -> tuple[Stored, Stored]:
        pool, sequences = self._pool, self._sequences
        if pool.form is None:
            raise RuntimeError("the cache has never been appended to, so it has no heads or dtype yet")
        starts, lengths = [tokens.start for tokens in sequences], [tokens.length for tokens in sequences]
        contents = Contents(pool.table(sequences), starts, lengths, ends, self._window, pool, pool.changes)
        kv_heads, dim, v_dim, dtype, _ = pool.form
        rows = (
            len(sequences),
            kv_heads,
            max([tokens.length - tokens.start for tokens in sequences], default=0),
        )
        return (
            Stored(pool.data[0], torch.Size((*rows, dim)), dtype, contents),
            Stored(pool.data[1], torch.Size((*rows, v_dim)), dtype, contents),
        )

    def roll_back(self, count: int | Counts) -> None:
        """Takes the last tokens off again: so many from every sequence, or one count for each.

        With a window, that reaches to `history` tokens before the start of the furthest append so far.
        """
        lengths = self.lengths_without(count)
        self._pool.changes += 1
        for tokens, length in zip(self._sequences, lengths, strict=True):
            self._pool.pages.truncate(tokens, length)

    def lengths_without(self, count: int | Counts) -> list[int]:
        """The lengths that `roll_back(count)` would leave. It raises if that would."""
        sequences, held = self._sequences, list(self.lengths)
        count = count.tolist() if isinstance(count, Tensor) else count
        if not isinstance(count, Sequence):
            count = [validate.positive("roll_back's count", count, least=0)] * len(sequences)
        lengths = [
            old - n for old, n in zip(held, checked_counts("roll_back's count", count, held), strict=True)
        ]
        for tokens, length in zip(sequences, lengths, strict=True):
            if tokens.start and length and length - (self._window or 0) + 1 < tokens.start:
                raise ValueError(
                    f"after rolling back to {length} tokens, the window would need some of the "
                    f"{tokens.start} that it has dropped: give the cache a longer `history`"
                )
        return lengths

    def select(self, rows: Counts) -> Self:
        """A cache of just these sequences, to append to some while the others wait. It copies nothing, and
        what is appended to it or rolled back in it is so in this one."""
        part, chosen = copy.copy(self), self._rows(rows)
        if len(set(chosen)) < len(chosen):
            raise ValueError(f"rows is {rows}, expected each sequence at most once; see `fork`")
        part._selected = [self._sequences[row] for row in chosen]
        return part

    def add(self) -> int:
        """Adds an empty sequence as the last row, and returns its number."""
        self._whole().append(Tokens())
        return len(self._sequences) - 1

    def fork(self, row: int) -> int:
        """Adds a sequence that shares all that `row` holds, as the last row, and returns its number."""
        self.reorder([*range(len(self._sequences)), row])
        return len(self._sequences) - 1

    def free(self, row: int) -> None:
        """Removes a sequence. The rows after it move up."""
        (gone,) = self._rows([row])
        self.reorder([other for other in range(len(self._sequences)) if other != gone])

    def reorder(self, rows: Counts) -> None:
        """Makes these the sequences, as beam search does, without copying. Rows may repeat or be left out."""
        old, pages, chosen = self._whole(), self._pool.pages, self._rows(rows)
        first = {row: at for at, row in reversed(list(enumerate(chosen)))}
        new = [old[row] if first[row] == at else pages.share(old[row]) for at, row in enumerate(chosen)]
        for row in set(range(len(old))) - set(chosen):
            pages.truncate(old[row], 0)
            old[row].freed = True
        self._pool.sequences = new
        self._pool.changes += 1

    def _whole(self) -> list[Tokens]:
        if self._selected is not None:
            raise TypeError("a selection cannot add, free or reorder sequences: do that on the whole cache")
        return self._pool.sequences

    def _rows(self, rows: Counts) -> list[int]:
        numbers, count = validate.integers("rows", rows, dims=(1,)).tolist(), len(self._sequences)
        for row in numbers:
            if not -count <= row < count:
                raise IndexError(f"row {row} is not among the cache's {count} sequences")
        return [row % count for row in numbers]
