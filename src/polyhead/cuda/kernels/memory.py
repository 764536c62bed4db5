"""Moves tiles between tensors and registers. Rows and columns past the end read as zeros."""

import triton.language as tl

from polyhead.cuda.kernels.language import convert, inline


@inline
def row_pointers(x: tl.tuple, b: tl.tensor, h: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Where these rows of a view start. `h` is one head, or one for each row."""
    return x.data + b * x.by_batch + h * x.by_head + rows * x.by_row


@inline
def load_rows(pointers: tl.tensor, real: tl.tensor, side: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, side.padded)[None, :]
    return tl.load(pointers[:, None] + columns, real[:, None] & (columns < side.size), other=0.0)


@inline
def store_rows(pointers: tl.tensor, real: tl.tensor, tile: tl.tensor, side: tl.constexpr) -> None:
    columns = tl.arange(0, side.padded)[None, :]
    tile = convert(tile, pointers.dtype.element_ty)
    tl.store(pointers[:, None] + columns, tile, real[:, None] & (columns < side.size))


@inline
def load_tile(
    x: tl.tuple,
    at: tl.tuple,
    length: tl.tensor,
    height: tl.constexpr,
    side: tl.constexpr,
    spec: tl.constexpr,
) -> tl.tensor:
    """`height` rows from `at`, a batch row, head and row, of a TMA descriptor or a view."""
    b, h, start = at
    if spec.tma:
        tile = x.load([b, h, start, 0]).reshape(height, side.padded)
    else:
        rows = tl.arange(0, height)
        pointers = row_pointers(x, b, h, start) + rows * x.by_row.to(tl.int32)
        tile = load_rows(pointers, rows < length - start, side)
    return tile
