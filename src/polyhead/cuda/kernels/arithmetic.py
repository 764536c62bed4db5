"""The graph's operations that Triton lacks, with PyTorch's meanings. Generated functions call them."""

import triton.language as tl

from polyhead.cuda.kernels.language import anywhere, inline


@inline
def floordiv(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """A zero divisor, which the caller reports, counts as one."""
    safe = tl.where(b == 0, 1, b)
    quotient = a // safe
    rest = a - quotient * safe
    return tl.where((rest != 0) & ((rest ^ safe) < 0), quotient - 1, quotient)


@inline
def mod(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a - floordiv(a, b) * b


@inline
def shl(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    last: tl.constexpr = a.dtype.primitive_bitwidth - 1
    return tl.where((b < 0) | (b > last), 0, a << (b & last))


@inline
def shr(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    last: tl.constexpr = a.dtype.primitive_bitwidth - 1
    return a >> tl.where((b < 0) | (b > last), last, b)


@inline
def power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """Of integers, by squaring. A negative exponent gives zero unless the base is 1 or -1."""
    square = base + exponent * 0
    result = tl.where((exponent < 0) & (tl.abs(base) != 1), 0, square * 0 + 1)
    left = tl.where(exponent < 0, exponent & 1, exponent)
    while anywhere(left != 0):
        result = tl.where((left & 1) != 0, result * square, result)
        square *= square
        left >>= 1
    return result


@inline
def along(x: tl.tensor) -> tl.tensor:
    """`x` as rows, each of which runs along a side of a tile."""
    return x + tl.full([1, 1], 0, x.dtype)
