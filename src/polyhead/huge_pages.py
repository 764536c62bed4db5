"""Huge pages for large tensors in the CPU's memory."""

import ctypes
import mmap

from torch import Tensor

_HUGE_PAGE = 2**21
_MADV_HUGEPAGE = getattr(mmap, "MADV_HUGEPAGE", None)
_madvise = None if _MADV_HUGEPAGE is None else ctypes.CDLL(None).madvise


def in_huge_pages(fresh: Tensor) -> Tensor:
    """Asks Linux to back a new, dense tensor with huge pages. Faulting small ones in can cost as much as
    the arithmetic that fills them."""
    if fresh.nbytes >= 2 * _HUGE_PAGE and _madvise is not None:
        start = -(-fresh.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
        size = (fresh.data_ptr() + fresh.nbytes - start) // _HUGE_PAGE * _HUGE_PAGE
        _madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), _MADV_HUGEPAGE)
    return fresh
