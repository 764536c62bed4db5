"""Adds a tile's contributions to the gradient of a captured tensor.

Atomic float additions land in any order, and so round differently from run to run. The deterministic form
takes two rounds: the first finds each element's largest contribution, and the second adds all of them as
integers scaled to it, whose sum has no order.
"""

import triton.language as tl

from polyhead.cuda.kernels.language import inline

FRACTION_BITS = tl.constexpr(36)  # Kept below the largest contribution's leading bit.
LEAST_EXPONENT = tl.constexpr(40)  # Biased. Smaller ones are raised to it, so that the scale is a float32.


@inline
def _add(sums: tl.tuple, offset: tl.tensor, value: tl.tensor) -> None:
    wanted = value != 0
    if len(sums) == 1:
        tl.atomic_add(sums[0] + offset, value, wanted, sem="relaxed")
    else:
        exponents, totals, second_round = sums
        if second_round == 0:
            exponent = (value.to(tl.int32, bitcast=True) >> 23) & 255
            tl.atomic_max(exponents + offset, exponent, wanted, sem="relaxed")
        else:
            exponent = tl.load(exponents + offset, wanted, other=LEAST_EXPONENT)
            scale = ((254 - exponent + FRACTION_BITS) << 23).to(tl.float32, bitcast=True)
            tl.atomic_add(totals + offset, (value * scale).to(tl.int64), wanted, sem="relaxed")


@inline
def add_gradient(sums: tl.tuple, offset: tl.tensor, value: tl.tensor, distinct: tl.constexpr) -> None:
    """`value` is a tile, zero wherever `offset` must not be used. Unless the offsets are known to be
    `distinct`, what goes to one place is summed first: atomics on one address take turns."""
    offset += tl.full([1, 1], 0, offset.dtype)
    if offset.shape[0] == 1:
        value = tl.sum(value, 0, keep_dims=True)
    if offset.shape[1] == 1:
        value = tl.sum(value, 1, keep_dims=True)
    if distinct or offset.shape[0] == 1 or offset.shape[1] == 1:
        _add(sums, offset, value)
    else:
        least = tl.min(tl.min(offset, 1), 0)
        if least == tl.max(tl.max(offset, 1), 0):
            _add(sums, least, tl.sum(tl.sum(value, 1), 0))
        else:
            _add(sums, offset, value)
