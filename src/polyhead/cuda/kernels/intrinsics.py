"""The operations that Triton's interpreter lacks or gets wrong, in their form for the card."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

__all__ = ["add_tile", "condition", "convert", "dot", "fast_tanh", "inline", "libdevice"]

inline = triton.jit  # Marks a function that only kernels call.
condition = tl.condition


@inline
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor, tf32: tl.constexpr) -> tl.tensor:
    return tl.dot(a, b, acc, input_precision="tf32" if tf32 else "ieee")


@inline
def convert(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """From one float type to another, rounding to nearest."""
    return x.to(dtype)


@inline
def fast_tanh(x: tl.tensor) -> tl.tensor:
    """One instruction, good to 11 bits."""
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@inline
def add_tile(descriptor: tl.tensor_descriptor, row: tl.tensor, tile: tl.tensor) -> None:
    descriptor.atomic_add([row, 0], tile)
