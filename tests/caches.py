"""What the tests of `KVCache` share."""

import math

import torch


def as_stored(x, int8):
    """`x` as a cache is meant to hold it: in int8, each vector in 127ths of its largest element."""
    if not int8:
        return x
    step = x.float().abs().amax(-1, keepdim=True) / 127
    return ((x / step).round() * step).to(x.dtype)


def spoil_unused_slots(cache):
    """Fills every slot that holds no sequence's token with NaN."""
    pool = cache._pool
    size = pool.pages.size
    for data in pool.data:
        unused = torch.ones(data.shape[0], size, dtype=torch.bool)
        for tokens in pool.sequences:
            for at, page in enumerate(tokens.pages):
                unused[page, : tokens.length - tokens.start - at * size] = False
        data.transpose(1, 2)[unused] = (
            -1 if data.dtype == torch.int8 else math.nan
        )  # A scale of all ones is NaN.
