"""Places a call's queries and a cache's slots at their positions, on the graph. Kernels only see slots."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from polyhead.cache.stored import Contents, on_device
from polyhead.graph.expr import Expr
from polyhead.site import Shape

_NO_WINDOW = -(2**30)


class Places(NamedTuple):
    offsets: list[int]  # For each sequence, the position of its first query.
    table: Tensor | None  # What `locate` reads. None if slots are positions, and all queries may see all.


def place(contents: Contents, shape: Shape) -> Places:
    table, starts, lengths, ends, window, _, _ = contents
    offsets = [end - shape.queries for end in ends]
    if min(lengths, default=0) == shape.keys and (window is None or window >= shape.keys) and not any(starts):
        return Places(offsets, None)
    rows = []
    for offset, start, length in zip(offsets, starts, lengths, strict=True):
        oldest = _NO_WINDOW if window is None else offset - window + 1
        if start and oldest < start and offset < length:
            raise ValueError(
                f"{shape.queries} queries reach back to keys that the cache's window has dropped"
            )
        rows.append([offset, start, length - start, oldest - start, shape.keys - 1])
    return Places(offsets, on_device(rows, torch.int32, table.device))


def locate(table: Tensor, b: Expr, row: Expr, slot: Expr) -> tuple[Any, Any, Any]:
    """The positions of the first query and of the key in `slot`, and whether query `row` may see it."""
    tape = b.tape
    offset, start, used, oldest, last = (
        tape.load(table, [b, tape.const(column, torch.int64)]).cast(torch.int64) for column in range(5)
    )
    # An unused slot must not send a user's function past the end of a table.
    return offset, torch.minimum(slot + start, last), (slot < used) & (slot >= oldest + row)  # type: ignore[arg-type]
