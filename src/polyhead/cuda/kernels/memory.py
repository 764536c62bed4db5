"""Moves tiles between tensors and registers. Rows and columns past the end read as zeros."""

import triton
import triton.language as tl

from polyhead.cuda.kernels.arguments import Paged
from polyhead.cuda.kernels.language import convert, inline

_PAGED_FIELDS = tl.constexpr(len(Paged._fields))


@triton.constexpr_function
def tile_width(dim: int) -> int:
    return max(16, 1 << (dim - 1).bit_length())


@inline
def row_pointers(x: tl.tuple, b: tl.tensor, h: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Where these rows of a view start. `h` is one head, or one for each row."""
    return x.data + b * x.by_batch + h * x.by_head + rows * x.by_row


@inline
def load_rows(pointers: tl.tensor, real: tl.tensor, dim: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, tile_width(dim))[None, :]
    return tl.load(pointers[:, None] + columns, real[:, None] & (columns < dim), other=0.0)


@inline
def store_rows(pointers: tl.tensor, real: tl.tensor, tile: tl.tensor, dim: tl.constexpr) -> None:
    columns = tl.arange(0, tile_width(dim))[None, :]
    tile = convert(tile, pointers.dtype.element_ty)
    tl.store(pointers[:, None] + columns, tile, real[:, None] & (columns < dim))


@inline
def _load_paged(
    x: tl.tuple, b: tl.tensor, h: tl.tensor, slots: tl.tensor, wanted: tl.tensor, dim: tl.constexpr
) -> tl.tensor:
    pages = tl.load(x.table + b.to(tl.int64) * x.width + (slots >> x.bits), wanted, other=0)
    pointers = row_pointers(x.view, pages, h, slots - ((slots >> x.bits) << x.bits))
    tile = load_rows(pointers, wanted, dim)
    if tile.dtype == tl.int8:
        steps = tl.load((pointers + dim).to(tl.pointer_type(tl.float32)), wanted, other=0.0)
        tile = convert(tile.to(tl.float32) * steps[:, None], x.like.dtype.element_ty)
    return tile


@inline
def load_some(x: tl.tuple, at: tl.tuple, wanted: tl.tensor, dim: tl.constexpr) -> tl.tensor:
    """Of the rows of a view or of pages from `at`, a batch row, head and row, those that are `wanted`."""
    b, h, start = at
    if len(x) == _PAGED_FIELDS:
        tile = _load_paged(x, b, h, start + tl.arange(0, wanted.shape[0]), wanted, dim)
    else:
        steps = tl.arange(0, wanted.shape[0]) * x.by_row.to(tl.int32)
        tile = load_rows(row_pointers(x, b, h, start) + steps, wanted, dim)
    return tile


@inline
def load_tile(
    x: tl.tuple, at: tl.tuple, length: tl.tensor, height: tl.constexpr, dim: tl.constexpr, tma: tl.constexpr
) -> tl.tensor:
    """`height` rows of a TMA descriptor or a view."""
    b, h, start = at
    if tma:
        tile = x.load([b, h, start, 0]).reshape(height, tile_width(dim))
    else:
        tile = load_some(x, at, tl.arange(0, height) < length - start, dim)
    return tile
