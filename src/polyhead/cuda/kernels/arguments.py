"""The groups of values that the host passes to kernels."""

from typing import Any, NamedTuple


class Wide(tuple[Any, ...]):
    """Values whose integers have 64 bits. Elsewhere they have 32."""


class Aligned(tuple[Any, ...]):
    """Values whose tensors start at a multiple of 16 bytes and whose integers are multiples of 8."""


class View(NamedTuple):
    """A (batch, heads, length, dim) tensor with dense rows. It is both wide and aligned."""

    data: Any
    by_batch: Any
    by_head: Any
    by_row: Any


class Paged(NamedTuple):
    """Keys or values in a cache. The batch dimension of `view` counts its pages."""

    view: View
    table: Any  # For each batch row, `width` page numbers.
    width: Any
    bits: Any  # Of the size of a page.
    like: Any  # A tensor of the dtype that integers stand for.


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
