"""How one head's key or value at one position lies in a cache.

A row is the vector, padded with zeros to a multiple of ALIGNMENT. In int8 it is followed by TAIL bytes, which
start with the float32 that its integers are multiplied by.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

ALIGNMENT = 8  # Elements. GPUs then read rows with wide loads.
TAIL = 8
_LARGEST = 127


def padded(dim: int) -> int:
    return dim + -dim % ALIGNMENT


def encode(x: Tensor, int8: bool) -> Tensor:
    """Rows for the vectors in the last dimension of `x`."""
    dim = x.shape[-1]
    if not int8:
        return F.pad(x, (0, padded(dim) - dim)) if dim % ALIGNMENT else x
    rows = x.new_zeros((*x.shape[:-1], padded(dim) + TAIL), dtype=torch.int8)
    step = x.abs().amax(-1, keepdim=True).float().div_(_LARGEST).clamp_(min=torch.finfo(torch.float32).tiny)
    rows[..., :dim] = (x / step).round_()
    _steps(rows).copy_(step)
    return rows


def decode(rows: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return (rows[..., :dim] * _steps(rows)).to(dtype) if rows.dtype == torch.int8 else rows[..., :dim]


def _steps(rows: Tensor) -> Tensor:
    return rows.view(torch.float32)[..., -TAIL // 4, None]
