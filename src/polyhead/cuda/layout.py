"""Presents tensors to kernels: as views with aligned rows, or as TMA descriptors."""

from typing import Any

from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from polyhead.cache.rows import ALIGNMENT, padded
from polyhead.cache.stored import Keys, Stored
from polyhead.cuda.kernels.arguments import Paged, View
from polyhead.cuda.kernels.memory import tile_width
from polyhead.cuda.spec import Spec

_LONGEST_STEP = 2**23  # From row to row. Offsets within a tile then fit in 32 bits.


def _strides(x: Tensor) -> tuple[int, int, int]:
    """A dimension of one element has no stride to speak of, so it gets one that is valid."""
    (batch, heads, rows, dim), (by_batch, by_head, by_row, _) = x.shape, x.stride()
    return by_batch if batch > 1 else dim, by_head if heads > 1 else dim, by_row if rows > 1 else dim


def is_aligned(x: Tensor) -> bool:
    by_batch, by_head, by_row = _strides(x)
    odd = (by_batch | by_head | by_row | x.shape[3]) % ALIGNMENT or x.data_ptr() % 16
    return not odd and by_row < _LONGEST_STEP


def aligned(x: Tensor) -> Tensor:
    """`x` or, if kernels cannot read it in place, a copy with its head size padded by zeros."""
    if is_aligned(x):
        return x
    copy = x.new_zeros((*x.shape[:3], padded(x.shape[3])))
    copy[..., : x.shape[3]] = x
    return copy


def view(x: Tensor) -> View:
    return View(x, *_strides(x))


def keys(x: Keys, like: Tensor) -> View | Paged:
    """What `load_some` reads aligned keys or values from."""
    if not isinstance(x, Stored):
        return view(x)
    table = x.contents.table
    return Paged(view(x.data), table, table.shape[1], x.data.shape[2].bit_length() - 1, like)


def describable(*tensors: Tensor) -> bool:
    """Whether TMA can read these aligned tensors: it is not known to take a broadcast dimension."""
    return all(0 not in _strides(x) for x in tensors)


def source(x: Tensor, height: int, spec: Spec) -> Any:
    """What `load_tile` reads tiles of this height from."""
    if spec.tma:
        return TensorDescriptor(x, list(x.shape), [*_strides(x), 1], [1, 1, height, tile_width(x.shape[3])])
    return view(x)
