"""How tensors lie in memory: as kernels read and write them, and without their repeats."""

import torch
from torch import Tensor

from polyhead.cache.stored import Keys


def new_output(q: Tensor, v: Keys) -> Tensor:
    """An output laid out like q: tokens before heads if q came from a transposed projection."""
    (batch, heads, queries, dim), size = q.shape, v.shape[3]
    if size == dim and q.is_contiguous():
        return torch.empty_like(q)  # The quickest way to the same layout.
    _, by_head, by_query, _ = q.stride()
    if 0 < by_head < by_query:
        return q.new_empty_strided(
            (batch, heads, queries, size), (queries * heads * size, size, heads * size, 1)
        )
    return q.new_empty((batch, heads, queries, size))


def dense_rows(x: Tensor) -> Tensor:
    """`x` with each head's vector contiguous, as kernels read it. Other strides are left as they are."""
    return x if x.stride()[3] == 1 or x.shape[3] == 1 else x.contiguous()


def unexpanded(x: Tensor) -> Tensor:
    """`x` with a size of one for each dimension along which it was expanded."""
    return x[tuple([slice(1) if stride == 0 else slice(None) for stride in x.stride()])]
