"""What kernels use beside `triton.language`, for the card or for the interpreter."""

import triton
import triton.language as tl

INTERPRETED = triton.knobs.runtime.interpret

if INTERPRETED:
    from polyhead.cuda.kernels.emulation import (
        add_tile,
        condition,
        convert,
        dot,
        fast_tanh,
        inline,
        libdevice,
    )
else:
    from polyhead.cuda.kernels.intrinsics import (
        add_tile,
        condition,
        convert,
        dot,
        fast_tanh,
        inline,
        libdevice,
    )

__all__ = [
    "INF",
    "LOG2E",
    "add_tile",
    "anywhere",
    "condition",
    "convert",
    "dot",
    "fast_tanh",
    "inline",
    "libdevice",
]

INF = tl.constexpr(float("inf"))
LOG2E = tl.constexpr(1.4426950408889634)


@inline
def anywhere(flags: tl.tensor) -> tl.tensor:
    """Whether any element of a scalar, a vector or a tile is true."""
    found = flags.to(tl.int32)
    for _ in tl.static_range(len(flags.shape)):
        found = tl.max(found, 0)
    return found != 0


@inline
def ceil_div(count: tl.tensor, size: tl.tensor) -> tl.tensor:
    return (count + (size - 1)) // size
