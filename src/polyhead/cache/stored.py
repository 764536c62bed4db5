"""What a cache hands to `attention` in the place of k and v."""

from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from polyhead.cache import rows


class Contents(NamedTuple):
    """Where the keys and values of some sequences lay at one moment."""

    table: Tensor  # (batch, pages), int32. Rows are filled up with page 0.
    starts: list[int]  # For each sequence, the position in its first slot.
    lengths: list[int]
    ends: list[int]  # The position after that of its last query: in the padding, after a ragged append.
    window: int | None
    pool: Any  # All this holds while the pool's `changes` stay as they are.
    changes: int

    @property
    def current(self) -> bool:
        return bool(self.pool.changes == self.changes)

    def check_current(self) -> None:
        if not self.current:
            raise RuntimeError("the cache has changed since it gave out k and v: get them anew from `read()`")


class Stored:
    """The keys or the values in a cache. `shape` is (batch, kv_heads, slots, dim), where the slots are those
    of the sequence that holds the most. Slot s of sequence b is row `s % page_size` of `data[table[b, s //
    page_size]]`, in the format of `polyhead.cache.rows`."""

    layout = torch.strided

    def __init__(self, data: Tensor, shape: torch.Size, dtype: torch.dtype, contents: Contents) -> None:
        self.data = data  # (pages, kv_heads, page_size, row)
        self.shape, self.dtype, self.device = shape, dtype, data.device
        self.contents = contents

    def numel(self) -> int:
        return self.shape.numel()

    def extends(self, earlier: "Stored") -> bool:
        """Whether it surely starts with all the slots of `earlier`, as after one append to each sequence."""
        now, then = self.contents, earlier.contents
        added = self.shape[2] - earlier.shape[2]
        return (
            self.data is earlier.data
            and added >= 0
            and now.changes - then.changes == min(added, 1)
            and now.starts == then.starts
            and now.lengths == [start + self.shape[2] for start in now.starts]
            and now.lengths == [length + added for length in then.lengths]
            and (now.table is then.table or torch.equal(now.table[:, : then.table.shape[1]], then.table))
        )

    def dense(self, first: int = 0) -> Tensor:
        """A copy of the slots from `first` on. Those past a sequence's end hold anything."""
        self.contents.check_current()
        if first:
            slots, size = torch.arange(first, self.shape[2], device=self.device), self.data.shape[2]
            picked = self.data[self.contents.table[:, slots // size], :, slots % size].transpose(1, 2)
            return rows.decode(picked, self.shape[3], self.dtype)
        gathered = self.data.transpose(0, 1)[:, self.contents.table].flatten(2, 3).transpose(0, 1)
        return rows.decode(gathered[:, :, : self.shape[2]], self.shape[3], self.dtype)


Keys: TypeAlias = Tensor | Stored  # Or values.


def on_device(numbers: list[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A tensor of these numbers, without waiting for the device."""
    tensor = torch.tensor(numbers, dtype=dtype, device="cpu")
    return tensor if device.type == "cpu" else tensor.to(device, non_blocking=device.type == "cuda")
