"""The groups of values that the host passes to kernels."""

from typing import Any, NamedTuple

ALIGNMENT = 8  # Elements. Rows that start at such multiples can be read 16 bytes at a time.


class Wide(tuple[Any, ...]):
    """Values whose integers have 64 bits. Elsewhere they have 32."""


class Aligned(tuple[Any, ...]):
    """Values whose tensors start at a multiple of 16 bytes and whose integers are multiples of ALIGNMENT."""


class View(NamedTuple):
    """A (batch, heads, length, dim) tensor with dense rows. It is both wide and aligned."""

    data: Any
    by_batch: Any
    by_head: Any
    by_row: Any


class Call(NamedTuple):
    batch: Any
    heads: Any
    group: Any  # Query heads to a K/V head.
    queries: Any
    keys: Any
    scale: Any
    keep_scale: Any
    captured: Any  # What the generated functions read: integers, reals and tensors.
    faults: Any  # Where to report a fault, and the number of this call.
    ticket: Any


class Schedule(NamedTuple):
    """The tiles that one launch owns, and the table with a row for each that lists the tiles it meets."""

    table: Any
    width: Any
    first: Any
    tiles: Any


class Walk(NamedTuple):
    """The tiles that a program visits: `count` entries of a list or, with no mask, every `step`-th tile."""

    entries: Any
    count: Any
    first: Any
    step: Any
