"""Places a call's queries and a cache's slots at their positions, on the graph. Kernels only see slots."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from polyhead import validate
from polyhead.cache.stored import Contents, on_device
from polyhead.graph.expr import Expr
from polyhead.shape import Shape
from polyhead.validate import MAX_LENGTH


class Places(NamedTuple):
    offsets: list[int]  # For each sequence, the position of its first query.
    table: Tensor  # What `locate` reads.


def place(contents: Contents, shape: Shape, q_offset: Any) -> int | Places:
    """A call's `q_offset`: a number if all queries are at the same positions and may see every slot."""
    table, starts, lengths, ends, window, _, _ = contents
    offsets = [end - shape.queries for end in ends] if q_offset is None else _for_each_row(q_offset, shape)
    reach = 2 * MAX_LENGTH if window is None else window - 1
    first = offsets[0] if offsets else 0
    whole = min(lengths, default=0) == shape.keys and not any(starts) and first + shape.queries <= reach + 1
    if whole and offsets.count(first) == len(offsets):
        return first
    rows = []
    for offset, start, length in zip(offsets, starts, lengths, strict=True):
        if start > 0 and offset - reach < start and offset < length:
            raise ValueError(f"a query at position {offset} needs keys that the cache's window has dropped")
        rows.append([offset, start, length - start, max(offset - reach - start, -MAX_LENGTH), shape.keys - 1])
    return Places(offsets, on_device(rows, torch.int32, table.device))


def _for_each_row(q_offset: Any, shape: Shape) -> list[int]:
    given = validate.q_offset(q_offset, shape)
    numbers = (
        [validate.q_offset(x, shape) for x in given.view(-1).tolist()]
        if isinstance(given, Tensor)
        else [given]
    )
    return [int(x) for x in (numbers * shape.batch if len(numbers) == 1 else numbers)]


def locate(table: Tensor, b: Expr, row: Expr, slot: Expr) -> tuple[Any, Any, Any]:
    """The positions of the first query and of the key in `slot`, and whether query `row` may see it."""
    tape = b.tape
    offset, start, used, oldest, last = (
        tape.load(table, [b, tape.const(column, torch.int64)]).cast(torch.int64) for column in range(5)
    )
    # An unused slot must not send a user's function outside a table.
    return offset, (slot + start).clamp(min=0).minimum(last), (slot < used) & (slot >= oldest + row)
